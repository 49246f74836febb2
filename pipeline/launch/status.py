"""A job's status, worked out from its record, its status file, its lock and SLURM's queue."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..store.job import Job
from ..store.status_file import JobState, StatusFile, read_status
from ..support.lock import holder_of

_TAIL_BYTES = 4000
_DIED = "Its process ended without a word, as it does when killed, out of memory or on a lost node."


@dataclass(frozen=True)
class JobStatus:
    """A job's state and the reason for it, as an attempt returns it or `job_status` finds it.

    `traceback` comes from the file `log`. For a SLURM job that died, it is that file's last lines.
    `submitted` is whether the study has handed the job to SLURM.
    """

    state: JobState
    reason: str = ""
    traceback: str = ""
    log: Path | None = None
    slurm_job: str | None = None
    submitted: bool = False
    file: StatusFile = field(default_factory=StatusFile)

    @property
    def progress(self) -> str:
        if self.state == JobState.DONE or not self.file.stage:
            return ""
        return f"{self.file.stage} {self.file.fraction:.0%}"


@dataclass(frozen=True)
class QueueEntry:
    """A job in SLURM's queue, with SLURM's words for its state and for why it waits."""

    state: str
    reason: str

    @property
    def waiting(self) -> bool:
        return self.state not in ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING")


@dataclass(frozen=True)
class SlurmTask:
    """The SLURM job that was submitted for a run.

    `known` is whether its cluster could be asked. If so, a job with no `entry` has ended, or is
    through with this run. `shared` is whether the job has other runs too.
    """

    id: str
    log: Path
    entry: QueueEntry | None
    known: bool
    shared: bool = False


def job_status(job: Job, task: SlurmTask | None = None) -> JobStatus:
    """Read the queue first, so that a job which ends in between is seen as done and not as lost."""
    if task is not None and task.entry is None and not job.is_done():
        look_afresh(job.folder.path.parent, job.folder.path, job.folder.probe("any").parent)
    # The lock is read before the files for the same reason.
    holder, file = holder_of(job.folder.lock), read_status(job.folder)
    slurm_job, entry = (task.id, task.entry) if task else (file.job, None)
    status = partial(JobStatus, slurm_job=slurm_job, submitted=task is not None, file=file)
    if job.is_done():
        return status(JobState.DONE)
    # SLURM knows of a death on another node before the lock's heartbeat shows it.
    stopped = task is not None and task.known and (entry is None or entry.waiting)
    if holder is not None and not (stopped and holder.job == slurm_job):
        where = f"On {holder.host}, process {holder.pid}." if holder.host else ""
        return status(JobState.RUNNING, where, slurm_job=holder.job)
    started, failure = task is not None and file.job == task.id, file.failure_of(job)
    if entry is not None and entry.waiting:
        return status(JobState.PENDING, f"{'Requeued' if started else 'Queued'} ({entry.reason}).")
    if entry is not None and not (started and failure):
        if task is not None and task.shared:
            return status(JobState.PENDING, "Its job has yet to reach it.")
        return status(JobState.RUNNING, f"Its job is {entry.state.lower()}.")
    if failure is not None:
        return status(JobState.FAILED, failure.reason, failure.traceback, job.folder.log)
    if file.state == JobState.INTERRUPTED:
        return status(JobState.INTERRUPTED, file.note)
    if task is not None and (task.known or started):
        reason = _DIED if started else "Its job was cancelled, or ended before it reached the run."
        return status(JobState.INTERRUPTED, reason, _tail(task.log), task.log)
    if file.state == JobState.RUNNING:
        return status(JobState.INTERRUPTED, _DIED)
    return status(JobState.PENDING, "Submitted to a cluster that cannot be asked." if task else "")


def look_afresh(*folders: Path) -> None:
    """NFS remembers for a minute that a file was absent, unless its folder is opened."""
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""
