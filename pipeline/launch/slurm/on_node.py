"""What a SLURM job does on its node: complete a run, or write the study's report.

The arguments are plain values, frozen at submission. `folder` and `path` are the working folder and
the import path of the command that submitted the job.
"""

import os
import signal
import sys
import time
from typing import Any

from ...store.job import Job
from ...store.status_file import JobState
from ..attempt import Requests, attempt, listening
from ..status import JobStatus
from .queue import SchedulerError, call_slurm, squeue

_RETRY_SECONDS = 2.0
_REQUEUE_SECONDS = 60.0


def complete_run(frozen: list[dict[str, Any]], folder: str, path: list[str]) -> None:
    """Complete the jobs of one run.

    The process exits with status 1 unless they are all done, so that SLURM shows a failure too.
    """
    from submitit import JobEnvironment

    _enter(folder, path)
    jobs, slurm_job = [Job.from_dict(values) for values in frozen], JobEnvironment().job_id
    requests, failed = Requests(), False
    with listening(requests, stop_on_usr2=True):
        for job in jobs:
            print(f"Run {job.id}. Its log is {job.folder.log}")
            result = _attempt_when_free(job, requests, slurm_job)
            print(result.traceback + (result.reason or f"It is {result.state}."))
            failed |= result.state == JobState.FAILED
            if result.state in (JobState.PENDING, JobState.INTERRUPTED):
                _requeue(slurm_job, requests.stop, job.config.launcher.max_requeues)
                sys.exit(1)
    if failed:
        sys.exit(1)


def report(out: str, folder: str, path: list[str]) -> None:
    """Replace this process with `gapscope report OUT`."""
    _enter(folder, path)
    # A report has no checkpoint to write, so it works until SLURM ends it. Both settings outlast
    # the exec.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout.flush()
    command = [sys.executable, "-P", "-m", "gapscope.pipeline", "report", out]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


def _enter(folder: str, path: list[str]) -> None:
    os.chdir(folder)
    sys.path[:] = dict.fromkeys([*path, *sys.path])


def _attempt_when_free(job: Job, requests: Requests, slurm_job: str) -> JobStatus:
    while not requests.stop:
        result = attempt(job, requests, {}, slurm_job)
        if result.state != JobState.PENDING:
            return result
        time.sleep(_RETRY_SECONDS)
    return JobStatus(JobState.PENDING)


def _requeue(slurm_job: str, cause: str, max_requeues: int) -> None:
    """Go back to the queue, unless SLURM is already ending the job.

    SLURM is ending it after `scancel`, and then it must stay cancelled, and after a preemption, and
    then SLURM requeues it. The queue tells these cases from the warning of a time limit and from a
    preemption's grace time, in which the job is still listed as running.
    """
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= max_requeues:
        print(
            f"Not requeued: launcher.max_requeues is {max_requeues}. Repeat the command to go on."
        )
        return
    try:
        entry = squeue([os.environ["SLURM_JOB_NAME"]]).get(slurm_job)
        if entry is None or entry.state != "RUNNING":
            return
        print(f"Requeueing after {cause}.")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        call_slurm("scontrol", "requeue", slurm_job)
        time.sleep(_REQUEUE_SECONDS)  # SLURM now ends the process
    except SchedulerError as error:
        print(f"Not requeued. {error}")
