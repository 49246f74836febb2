"""`launcher=local`"""

import signal
from contextlib import suppress

from ..store.files import DamagedFile, digest, read_json, write_json
from ..store.job import Job
from ..store.layout import StudyFolder
from ..store.status import State, read_status
from ..terminal import say
from .capacity import divide
from .pool import Pool
from .progress import Display
from .signals import Requests, listening


def launch(study: StudyFolder, jobs: list[Job]) -> list[tuple[Job, str]]:
    """Run what is unfinished, and return the jobs that failed, with the reasons."""
    left = _unfinished(jobs)
    if not left:
        return []
    # Threads change rounding, so a resumed sweep divides the cores as it did at its start.
    size, runs = study.pool_size(digest([[job.id, job.probes] for job in jobs])), _runs(left)
    try:
        first_runs = read_json(size)
    except DamagedFile:
        first_runs = runs
        write_json(size, runs, durable=False)
    slots = divide(jobs, first_runs)[:runs]
    say(_describe(jobs, left, len(slots)), stderr=True)
    requests, mark = Requests(), _cancellation(study)
    with listening(requests), Display(left) as display:
        pool = Pool(left, requests, display)
        pool.run(slots, lambda: _cancellation(study) != mark)
    if requests.stop == "SIGTERM":
        say("Stopped by SIGTERM. Repeat the command to go on.", stderr=True)
        signal.raise_signal(signal.SIGTERM)
    if requests.stop:
        raise KeyboardInterrupt
    size.unlink(missing_ok=True)
    return [(job, result.reason) for job, result in pool.ended if result.state == State.FAILED]


def preview(study: StudyFolder, jobs: list[Job]) -> None:
    left = _unfinished(jobs)
    say(_describe(jobs, left, len(divide(jobs, _runs(left)))))


def _unfinished(jobs: list[Job]) -> list[Job]:
    """A job whose process was killed after its last output has only to tidy up."""
    return [j for j in jobs if not j.is_done() or read_status(j.folder).state == State.RUNNING]


def _runs(jobs: list[Job]) -> int:
    return len({job.id for job in jobs})


def _describe(jobs: list[Job], left: list[Job], slots: int) -> str:
    return f"Runs: {len(left)} to do, {slots} at a time; {len(jobs) - len(left)} done before."


def _cancellation(study: StudyFolder) -> bytes:
    with suppress(OSError):
        return study.cancelled.read_bytes()
    return b""
