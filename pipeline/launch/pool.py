"""The bounded pool that runs a sweep on this machine.

Each slot has a thread, which hands jobs to a worker process. The first slot is the calling thread.
It runs small jobs itself, so that a few tiny runs are over before a worker has loaded torch.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from ...analysis.wording import seeds_named
from ..store.job import Job
from ..store.status import State, read_status
from .attempt import Result, attempt
from .capacity import Slot, is_harmless
from .progress import Display
from .signals import Requests
from .worker import Worker

_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.25
# How soon a run that another process holds is tried again.
_RETRY_SECONDS = 0.5


class Pool:
    def __init__(self, jobs: Sequence[Job], requests: Requests, display: Display) -> None:
        self._jobs, self._requests, self._display = jobs, requests, display
        self._waiting = list(jobs)
        self._active: dict[str, Job] = {}
        self._retry_at: dict[str, float] = {}
        self._workers: list[Worker] = []
        self._lock, self._over = threading.Lock(), threading.Event()
        self.ended: list[tuple[Job, Result]] = []

    def run(self, slots: Sequence[Slot], cancelled: Callable[[], bool]) -> None:
        """Return once every job has ended, or a stop has been asked for and answered."""
        with ThreadPoolExecutor(len(slots)) as threads:
            try:
                watching = threads.submit(self._watch, cancelled)
                others = [threads.submit(self._drive, slot) for slot in slots[1:]]
                self._work_here(slots[0])
                self._drive(slots[0])
                for other in others:
                    other.result()
            finally:
                self._over.set()
                for worker in self._workers:
                    worker.kill()
        watching.result()

    def _work_here(self, slot: Slot) -> None:
        alone = len({job.id for job in self._jobs}) == 1

        def suits(job: Job) -> bool:
            return alone or (slot.gpu is None and is_harmless(job))

        cores, work = torch.get_num_threads(), partial(attempt, surveys={})
        try:
            with threadpool_limits(slot.threads):
                torch.set_num_threads(slot.threads)
                while self._wanted(suits):
                    self._run_next(work, suits)
        finally:
            torch.set_num_threads(cores)

    def _drive(self, slot: Slot) -> None:
        while self._wanted():
            worker = Worker(slot.threads, slot.gpu)
            self._workers.append(worker)
            try:
                if not worker.start(self._wanted):
                    return
                # One that died at its start still fails a job, or it would be replaced forever.
                while self._wanted():
                    result = self._run_next(worker.run)
                    # An error on a GPU can spoil all that the process does there afterwards.
                    spoiled = slot.gpu is not None and result == State.FAILED
                    if spoiled or not worker.alive:
                        break
            finally:
                worker.close()

    def _wanted(self, suits: Callable[[Job], bool] = bool) -> bool:
        with self._lock:
            going_on = not self._requests.stop and not self._over.is_set()
            return going_on and any(map(suits, self._waiting))

    def _run_next(
        self, work: Callable[[Job, Requests], Result], suits: Callable[[Job], bool] = bool
    ) -> State | None:
        job = self._take(suits)
        if job is None:
            time.sleep(_POLL_SECONDS)
            return None
        started = time.monotonic()
        result = work(job, self._requests)
        with self._lock:
            del self._active[job.id]
            if result.state == State.PENDING:
                if job.id not in self._retry_at:
                    self._display.say(
                        f"Run {job.id} is held by another command. Coming back to it."
                    )
                self._retry_at[job.id] = time.monotonic() + _RETRY_SECONDS
                self._waiting.append(job)
            elif result.state != State.INTERRUPTED:
                self.ended.append((job, result))
                self._announce(job, result, time.monotonic() - started)
        return result.state

    def _take(self, suits: Callable[[Job], bool]) -> Job | None:
        with self._lock:
            now = time.monotonic()
            for index, job in enumerate(self._waiting):
                if (
                    job.id not in self._active
                    and self._retry_at.get(job.id, 0) <= now
                    and suits(job)
                ):
                    self._active[job.id] = self._waiting.pop(index)
                    return job
        return None

    def _announce(self, job: Job, result: Result, seconds: float) -> None:
        start = f"[{len(self.ended)}/{len(self._jobs)}] Run {job.id}"
        if result.state == State.DONE:
            self._display.say(f"{start} is done after {seconds:.1f} s.", routine=True)
        else:
            seeds, log = seeds_named(job.config.seed_numbers), job.folder.log
            self._display.say(f"{start} failed, with {seeds}. {result.reason} Its log is {log}")

    def _watch(self, cancelled: Callable[[], bool]) -> None:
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
