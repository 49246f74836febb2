"""A process that runs jobs for the local pool or for a SLURM job, and the handle on it.

It is a fresh interpreter that runs this module. Unlike `multiprocessing`, that does not import the
caller's script again, and does not fork a process that has threads. Unlike a worker of loky or
`concurrent.futures`, it can be asked for a checkpoint while it works, and it ends with the pool
even if that is killed.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ..store.job import Job
from ..store.status_file import JobState
from ..support.given_gpu import GPU_WORKERS
from .attempt import Requests, attempt, listening, record_death
from .status import JobStatus

_POLL_SECONDS = 0.05
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker:
    """Starts the process. `gpu` is the entry of CUDA_VISIBLE_DEVICES that it may use.

    Without `threads` or `gpu` it has this process's. `slurm_job` is the id of the job it works for.
    `sharing` counts the workers on its GPU, which each plan for a part of its memory.
    """

    def __init__(
        self, threads: int | None, gpu: str | None, slurm_job: str | None = None, sharing: int = 1
    ) -> None:
        self._connection, theirs = Pipe()
        self._slurm_job = slurm_job
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES if threads else (), str(threads))
        environment |= (
            {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu, GPU_WORKERS: str(sharing)}
        )
        with theirs:
            # In a session of its own, it hears of Ctrl-C only from the pool. -P keeps the user's
            # files from shadowing the modules that it starts with.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send((sys.path, slurm_job))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, wanted: Callable[[], bool]) -> bool:
        """Wait until it has loaded torch or has died. False if it is no longer `wanted` by then."""
        while self.alive and not self._connection.poll(_POLL_SECONDS):
            if not wanted():
                return False
        self._receive()
        return True

    def run(self, job: Job, requests: Requests) -> JobStatus:
        """Have it attempt the job, and pass on each new request until it answers or dies."""
        self._send(job)
        told = Requests(checkpoints=requests.checkpoints)
        # The pipe alone would not tell of its death, if the user's code has forked.
        while self.alive and not self._connection.poll(_POLL_SECONDS):
            if (now := replace(requests)) != told:
                self._send(Requests(now.stop, now.checkpoints - told.checkpoints))
                told = now
        if (result := self._receive()) is not None:
            return result
        code = self._process.wait()
        if job.is_done():
            return JobStatus(JobState.DONE)
        if self._slurm_job and code == -signal.SIGTERM:  # SLURM's signal reached the worker first
            requests.stop = requests.stop or "SIGTERM"
        if requests.stop:
            return JobStatus(JobState.INTERRUPTED)
        return record_death(job, _cause_of_death(code, self._slurm_job), self._slurm_job)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # its death shows when the answer is read
            self._connection.send(message)

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self._connection.recv() if self._connection.poll() else None
        return None


def _cause_of_death(code: int, slurm_job: str | None) -> str:
    if code == -signal.SIGKILL:
        key = "a higher launcher.mem_gb" if slurm_job else "a lower launcher.workers"
        return (
            "Its process was killed by SIGKILL, which is how a system ends one that is out of "
            f"memory. Repeat the command, if need be with {key}."
        )
    how = f"a signal ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    return f"Its process ended with {how}. Repeat the command to try again."


def _serve(connection: Connection) -> None:
    """The worker's side. It receives an import path and a SLURM id, then jobs and requests."""
    requests, (path, slurm_job) = Requests(), connection.recv()
    surveys: dict = {}
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                message = connection.recv()
                if isinstance(message, Job):
                    jobs.put(message)
                else:
                    requests.stop = requests.stop or message.stop
                    requests.checkpoints += message.checkpoints
        os._exit(1)  # the pool is gone, however it ended

    threading.Thread(target=listen, daemon=True).start()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    # Torch loads before "ready", and before the user's folders can shadow one of its imports.
    from ..jobs import execute  # noqa: F401

    sys.path[:] = path
    connection.send("ready")
    while True:
        job = jobs.get()
        with listening(requests):
            result = attempt(job, requests, surveys, slurm_job)
        sys.stdout.flush()
        if requests.stop:
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)
        connection.send(result)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
