"""`launcher=local`: the pool that runs a sweep on this machine.

The machine is divided into slots, each with room for one run at a time. A slot has a thread, which
hands jobs to a worker process. The first slot's thread is the caller's. It runs small jobs itself,
so that a few tiny runs are over before a worker has loaded torch.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from ...analysis.wording import seeds_named
from ..builders.model import user_targets
from ..builders.setup import choose_device
from ..config.measures import needs_this_process
from ..engine.hardware import total_memory
from ..store.job import Job
from ..store.layout import StudyFolder
from ..store.status_file import JobState, read_status
from ..support.files import DamagedFile, digest, read_json, write_json
from ..support.lock import describe, holder_of
from ..support.terminal import say
from .attempt import Requests, attempt, listening
from .progress import Display
from .status import JobStatus
from .worker import Worker

# A worker needs an interpreter with torch and a data set, and several copies of each weight.
_BYTES_PER_WORKER = 2 * 2**30
_BYTES_PER_WEIGHT = 32
# A small job takes a few seconds of one core, and little memory. Its state is parameters × seeds,
# and its work is that × the examples seen.
_SMALL_WORK = 2e10
_SMALL_STATE = 1e7
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.25
# How soon a run that another process holds is tried again.
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Slot:
    """Room for one run at a time. `gpu` is an entry of CUDA_VISIBLE_DEVICES."""

    threads: int
    gpu: str | None
    # How many slots have that GPU.
    sharing: int = 1


def launch(study: StudyFolder, jobs: list[Job]) -> list[tuple[Job, str]]:
    """Run what is unfinished, and return the jobs that failed, with the reasons."""
    left = _unfinished(jobs)
    if not left:
        return []
    # Threads change rounding, so a resumed sweep divides the cores as it did at its start.
    size_file = study.pool_size(digest([[job.id, job.probes] for job in jobs]))
    runs = _count_runs(left)
    try:
        first_runs = read_json(size_file)
    except DamagedFile:
        first_runs = runs
        write_json(size_file, runs, durable=False)
    slots = divide(jobs, first_runs)[:runs]
    say(_describe(jobs, left, len(slots)), stderr=True)
    requests, mark = Requests(), _cancellation(study)
    with listening(requests), Display(left, jobs) as display:
        pool = _Pool(left, requests, display)
        pool.run(slots, lambda: _cancellation(study) != mark)
    if requests.stop == "SIGTERM":
        say("Stopped by SIGTERM. Repeat the command to go on.", stderr=True)
        signal.raise_signal(signal.SIGTERM)
    if requests.stop:
        raise KeyboardInterrupt
    size_file.unlink(missing_ok=True)
    return [(job, result.reason) for job, result in pool.ended if result.state == JobState.FAILED]


def preview(jobs: list[Job]) -> None:
    left = _unfinished(jobs)
    say(_describe(jobs, left, len(divide(jobs, _count_runs(left)))))


def divide(jobs: Sequence[Job], runs: int) -> list[Slot]:
    """The slots for `runs` runs out of `jobs`. They share the threads that torch would use."""
    cores, gpus = torch.get_num_threads(), _gpus(jobs)
    state = max(map(_state_size, jobs))
    fitting = total_memory(torch.device("cpu")) // (_BYTES_PER_WORKER + _BYTES_PER_WEIGHT * state)
    count = jobs[0].config.launcher.workers or len(gpus) or min(cores, fitting)
    count = 1 if _stay_in_process(jobs) else max(1, min(count, runs))
    dealt = [gpus[i % len(gpus)] if gpus else None for i in range(count)]
    return [Slot(max(1, cores // count), gpu, dealt.count(gpu) if gpu else 1) for gpu in dealt]


def can_run_in_process(job: Job) -> bool:
    """Whether the job is small and has none of the user's code, so that it will not crash."""
    facts, config = job.facts, job.config
    state = _state_size(job)
    small = state < _SMALL_STATE and state * facts.steps * facts.batch_size < _SMALL_WORK
    return small and not (user_targets(config) or config.optimizer._target_ or config.plugins)


def _stay_in_process(jobs: Sequence[Job]) -> bool:
    """No worker can import the measures of a notebook, so its runs take turns on all the cores."""
    return any(needs_this_process(job.config) for job in jobs)


def _state_size(job: Job) -> int:
    """The weights that the job steps at once, with those of the seeds that it replays."""
    return job.facts.parameters * max(job.facts.seeds, len(job.config.compared_seeds))


def _gpus(jobs: Sequence[Job]) -> list[str]:
    if all(choose_device(name).type == "cpu" for name in {job.config.device for job in jobs}):
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


class _Pool:
    """Hands out the jobs. Those that share a run's folder go one after another."""

    def __init__(self, jobs: Sequence[Job], requests: Requests, display: Display) -> None:
        self._jobs, self._requests, self._display = jobs, requests, display
        self._waiting = list(jobs)
        self._active: dict[str, Job] = {}
        self._retry_at: dict[str, float] = {}
        self._workers: list[Worker] = []
        self._lock, self._over = threading.Lock(), threading.Event()
        self.ended: list[tuple[Job, JobStatus]] = []

    def run(self, slots: Sequence[Slot], cancelled: Callable[[], bool]) -> None:
        """Return once every job has ended, or a stop has been asked for and answered."""
        with ThreadPoolExecutor(len(slots)) as threads:
            try:
                watching = threads.submit(self._watch, cancelled)
                others = [threads.submit(self._work_in_worker, slot) for slot in slots[1:]]
                self._work_in_process(slots[0])
                self._work_in_worker(slots[0])
                for other in others:
                    other.result()
            finally:
                self._over.set()
                for worker in self._workers:
                    worker.kill()
        watching.result()

    def _work_in_process(self, slot: Slot) -> None:
        """Run in this process a sweep's only run, or else its small ones."""
        only_run = _count_runs(self._jobs) == 1 or _stay_in_process(self._jobs)

        def suits(job: Job) -> bool:
            return only_run or (slot.gpu is None and can_run_in_process(job))

        cores, work = torch.get_num_threads(), partial(attempt, surveys={})
        try:
            with threadpool_limits(slot.threads):
                torch.set_num_threads(slot.threads)
                while self._has_work(suits):
                    self._run_next(work, suits)
        finally:
            torch.set_num_threads(cores)

    def _work_in_worker(self, slot: Slot) -> None:
        """Keep a worker process busy with the waiting jobs, and replace it if it dies."""
        while self._has_work():
            worker = Worker(slot.threads, slot.gpu, sharing=slot.sharing)
            self._workers.append(worker)
            try:
                if not worker.start(self._has_work):
                    return
                # A worker that died at its start fails a job, or it would be replaced forever.
                while self._has_work():
                    result = self._run_next(worker.run)
                    # An error on a GPU can spoil all that the process does there afterwards.
                    spoiled = slot.gpu is not None and result == JobState.FAILED
                    if spoiled or not worker.alive:
                        break
            finally:
                worker.close()

    def _has_work(self, suits: Callable[[Job], bool] = bool) -> bool:
        with self._lock:
            going_on = not self._requests.stop and not self._over.is_set()
            return going_on and any(map(suits, self._waiting))

    def _run_next(
        self, work: Callable[[Job, Requests], JobStatus], suits: Callable[[Job], bool] = bool
    ) -> JobState | None:
        job = self._take(suits)
        if job is None:
            time.sleep(_POLL_SECONDS)
            return None
        started = time.monotonic()
        result = work(job, self._requests)
        with self._lock:
            del self._active[job.id]
            if result.state == JobState.PENDING:
                if job.id not in self._retry_at:
                    title = self._display.title(job)
                    who = describe(holder_of(job.folder.lock))
                    self._display.say(
                        f"Run {title} is held by another command. Coming back to it. {who}"
                    )
                self._retry_at[job.id] = time.monotonic() + _RETRY_SECONDS
                self._waiting.append(job)
            elif result.state != JobState.INTERRUPTED:
                self.ended.append((job, result))
                self._announce(job, result, time.monotonic() - started)
        return result.state

    def _take(self, suits: Callable[[Job], bool]) -> Job | None:
        with self._lock:
            now = time.monotonic()
            for index, job in enumerate(self._waiting):
                free = job.id not in self._active and self._retry_at.get(job.id, 0) <= now
                if free and suits(job):
                    self._active[job.id] = self._waiting.pop(index)
                    return job
        return None

    def _announce(self, job: Job, result: JobStatus, seconds: float) -> None:
        start = f"[{len(self.ended)}/{len(self._jobs)}] Run {self._display.title(job)}"
        if result.state == JobState.DONE:
            self._display.say(f"{start} is done after {seconds:.1f} s.", routine=True)
        else:
            seeds, log = seeds_named(job.config.seed_numbers), job.folder.log
            self._display.say(f"{start} failed, with {seeds}. {result.reason} Its log is {log}")

    def _watch(self, cancelled: Callable[[], bool]) -> None:
        """Show the progress, and look out for `gapscope cancel`."""
        told = False
        while not self._over.wait(_WATCH_SECONDS):
            if not self._requests.stop and cancelled():
                self._requests.stop = "gapscope cancel"
            if self._requests.stop and not told:
                self._display.say("Writing checkpoints. Ctrl-C stops without them.")
                told = True
            with self._lock:
                ended, active = len(self.ended), dict(self._active)
            self._display.update(ended, {run: read_status(j.folder) for run, j in active.items()})


def _unfinished(jobs: list[Job]) -> list[Job]:
    """With those whose process was killed after its last output, which must still tidy up."""
    return [j for j in jobs if not j.is_done() or read_status(j.folder).state == JobState.RUNNING]


def _count_runs(jobs: Sequence[Job]) -> int:
    return len({job.id for job in jobs})


def _describe(jobs: list[Job], left: list[Job], slots: int) -> str:
    return f"Runs: {len(left)} to do, {slots} at a time; {len(jobs) - len(left)} done before."


def _cancellation(study: StudyFolder) -> bytes:
    """A value that each `gapscope cancel` changes."""
    with suppress(OSError):
        return study.cancelled.read_bytes()
    return b""
