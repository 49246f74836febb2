"""One attempt at one job, with its lock, log, status file and checkpoints.

Both launchers run jobs this way. Signals become `Requests`, which a run answers at its next step.
"""

import logging
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..store.job import Job
from ..store.status_file import FailedWork, JobState, lacking, read_status, write_status
from ..support.errors import UserError
from ..support.lock import Claim, try_claim
from .status import JobStatus

log = logging.getLogger("gapscope")

_STATUS_SECONDS = 1.0
# Torch's random state and thread count, and the logger, belong to the whole process.
_one_at_a_time = threading.Lock()


@dataclass
class Requests:
    """What a running job has been asked to do.

    `stop` says why the work should end, and `checkpoints` counts the checkpoints asked for. They
    are plain fields, since a signal handler must not take a lock.
    """

    stop: str = ""
    checkpoints: int = 0


@contextmanager
def listening(requests: Requests, stop_on_usr2: bool = False) -> Iterator[None]:
    """SIGTERM and Ctrl-C ask for a stop, and SIGUSR2 for a checkpoint. A second Ctrl-C raises.

    Only the main thread can have handlers. The earlier ones are put back.
    """

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGUSR2 and not stop_on_usr2:
            requests.checkpoints += 1
        elif number == signal.SIGINT and requests.stop:
            raise KeyboardInterrupt
        else:
            requests.stop = requests.stop or signal.Signals(number).name

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2) if in_main else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            # None stands for a handler that was set outside Python.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def attempt(job: Job, requests: Requests, surveys: dict, slurm_job: str | None = None) -> JobStatus:
    """Complete the job, unless it is stopped or fails.

    The state is `pending` if another process holds the run. `surveys` caches, from one job to the
    next, what the engine has found out about a model.
    """
    try:
        with _one_at_a_time:
            claim = try_claim(job.folder.lock, slurm_job)
            if claim is None:
                return JobStatus(JobState.PENDING)
            with claim, _logging_to(job.folder.log):
                control = _Control(job, requests, claim, slurm_job)
                control.write()
                log.info("Process %d on %s took the run", os.getpid(), socket.gethostname())
                result = _complete(job, control, requests, surveys)
                return JobStatus(JobState.PENDING) if claim.lost else control.end(result)
    except OSError as error:
        return _failure(job, error)


def record_death(job: Job, reason: str, slurm_job: str | None = None) -> JobStatus:
    """Fail a job whose process has died and so could not say it."""
    result = JobStatus(JobState.FAILED, reason)
    with suppress(OSError):
        if claim := try_claim(job.folder.lock, slurm_job):
            with claim:
                _Control(job, Requests(), claim, slurm_job).end(result)
                with job.folder.log.open("a", encoding="utf-8") as file:
                    print(reason, file=file)
    return result


class _Stopped(Exception):
    pass


class _Control:
    """The engine's `Control`: it tells the loop when to checkpoint, and writes its progress."""

    def __init__(self, job: Job, requests: Requests, claim: Claim, slurm_job: str | None) -> None:
        self._job, self._requests, self._claim = job, requests, claim
        earlier = read_status(job.folder)
        others = [failure for failure in earlier.failures if not failure.concerns(job)]
        self.status = replace(
            earlier, state=JobState.RUNNING, job=slurm_job, note="", failures=others
        )
        self._written = 0.0
        self._restart_timer()

    def pausing(self) -> bool:
        asked = self._requests.stop or self._requests.checkpoints != self._answered
        return bool(asked) or self._claim.lost or time.monotonic() >= self._due

    def paused(self) -> None:
        log.info("Wrote a checkpoint")
        if self._requests.stop or self._claim.lost:
            raise _Stopped
        self._restart_timer()

    def progress(self, phase: str, fraction: float) -> None:
        new = phase != self.status.stage
        self.status = replace(self.status, stage=phase, fraction=fraction)
        if new or time.monotonic() - self._written >= _STATUS_SECONDS:
            self.write()

    def write(self) -> None:
        self._written = time.monotonic()
        # A full disk must not fail the run here: writing its record will report it.
        with suppress(OSError):
            if not self._claim.lost:
                write_status(self._job.folder, self.status)

    def end(self, result: JobStatus) -> JobStatus:
        self.status = replace(self.status, state=result.state, note=result.reason)
        if result.state == JobState.FAILED:
            failure = FailedWork(result.reason, result.traceback, lacking(self._job))
            self.status = replace(self.status, failures=[*self.status.failures, failure])
        self.write()
        return result

    def _restart_timer(self) -> None:
        self._answered = self._requests.checkpoints
        self._due = time.monotonic() + self._job.config.launcher.checkpoint_seconds


def _complete(job: Job, control: _Control, requests: Requests, surveys: dict) -> JobStatus:
    try:
        # Imported this late so that a SLURM job hears signals while torch loads.
        from ..data import loading
        from ..jobs.execute import complete
        from ..support import importing

        loading.refresh()
        importing.refresh()
        complete(job, control, surveys)
    except _Stopped:
        reason = f"It was stopped by {requests.stop or 'another process'} and has a checkpoint."
        log.info(reason)
        return JobStatus(JobState.INTERRUPTED, reason)
    except (Exception, SystemExit) as error:
        log.exception("The run failed")
        return _failure(job, error)
    log.info("Done")
    return JobStatus(JobState.DONE)


def _failure(job: Job, error: BaseException) -> JobStatus:
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    reason = " ".join(reason.split()).rstrip(".") + "."
    if isinstance(error, OSError):
        reason += f" Check the free space, quota and permissions at {job.folder.path}."
    return JobStatus(JobState.FAILED, reason, "".join(traceback.format_exception(error)))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        with suppress(OSError):
            handler.close()
