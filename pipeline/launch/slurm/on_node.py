"""What a SLURM job runs. Its arguments are plain values, frozen at submission."""

import os
import signal
import sys
import time
from typing import Any

from ...store.job import Job, JobState
from ..attempt import AttemptResult, Requests, attempt, listening
from . import queue as scheduler

_RETRY_SECONDS = 2.0
_REQUEUE_SECONDS = 60.0


def complete_run(frozen: list[dict[str, Any]], folder: str, path: list[str]) -> None:
    """Complete the jobs of one run, in the command's working `folder` and with its import `path`.

    The process exits with status 1 unless they are all done, so that SLURM shows a failure too.
    """
    from submitit import JobEnvironment

    _enter(folder, path)
    jobs, own_id = [Job.from_dict(values) for values in frozen], JobEnvironment().job_id
    requests, failed = Requests(), False
    with listening(requests, stop_on_usr2=True):
        for job in jobs:
            print(f"Run {job.id}. Its log is {job.folder.log}")
            result = _attempt_when_free(job, requests, own_id)
            print(result.traceback + (result.reason or f"It is {result.state}."))
            failed |= result.state == JobState.FAILED
            if result.state in (JobState.PENDING, JobState.INTERRUPTED):
                _requeue(own_id, requests.stop, job.config.launcher.max_requeues)
                sys.exit(1)
    if failed:
        sys.exit(1)


def report(out: str, folder: str, path: list[str]) -> None:
    from ...cli import main

    _enter(folder, path)
    # It has no checkpoint to write, so it works until SLURM ends it.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if status := main(["report", out]):
        sys.exit(status)


def _enter(folder: str, path: list[str]) -> None:
    os.chdir(folder)
    sys.path[:] = dict.fromkeys([*path, *sys.path])


def _attempt_when_free(job: Job, requests: Requests, own_id: str) -> AttemptResult:
    while not requests.stop:
        result = attempt(job, requests, {}, own_id)
        if result.state != JobState.PENDING:
            return result
        time.sleep(_RETRY_SECONDS)
    return AttemptResult(JobState.PENDING)


def _requeue(own_id: str, cause: str, most: int) -> None:
    """Go back to the queue, unless SLURM is already ending the job.

    It is doing so after `scancel`, which must stay cancelled, and after a preemption, which it
    requeues by itself. The job still counts as running after the warning of its time limit, and
    in a preemption's grace time.
    """
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= most:
        print(f"Not requeued: launcher.max_requeues is {most}. Repeat the command to go on.")
        return
    try:
        entry = scheduler.queued([os.environ["SLURM_JOB_NAME"]]).get(own_id)
        if entry is None or entry.state != "RUNNING":
            return
        print(f"Requeueing after {cause}.")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        scheduler.requeue(own_id)
        time.sleep(_REQUEUE_SECONDS)  # SLURM now ends the process
    except scheduler.SchedulerError as error:
        print(f"Not requeued. {error}")
