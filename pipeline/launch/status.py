"""Where a job stands, from its record, its status file, its lock and the cluster's queue."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..store.job import Job, JobState, StatusFile, read_status
from ..support.lock import holder_of
from .slurm.queue import SlurmTask

_TAIL_BYTES = 4000
_DIED = "Its process ended without a word, as it does when killed, out of memory or on a lost node."


@dataclass(frozen=True)
class JobStatus:
    """`job` is a SLURM job's id. `detail` is a traceback, or the end of the file `log`."""

    status: StatusFile
    job: str | None
    state: JobState
    reason: str = ""
    log: Path | None = None
    detail: str = ""

    @property
    def progress(self) -> str:
        if self.state == JobState.DONE or not self.status.stage:
            return ""
        return f"{self.status.stage} {self.status.fraction:.0%}"


def job_status(job: Job, ticket: SlurmTask | None = None) -> JobStatus:
    """The queue must have been read first, so that a job which ends meanwhile is seen as done."""
    # The lock comes before the files for the same reason.
    holder, status = holder_of(job.folder.lock), read_status(job.folder)
    stands = partial(JobStatus, status, ticket.job if ticket else status.job)
    if job.is_done():
        return stands(JobState.DONE)
    entry, failure = ticket.entry if ticket else None, status.failure_of(job)
    # SLURM knows of a death on another node before the heartbeat shows it.
    gone = ticket and ticket.known and (entry is None or entry.waiting)
    if holder is not None and not (ticket and gone and holder.job == ticket.job):
        where = f"On {holder.host}, process {holder.pid}." if holder.host else ""
        return replace(stands(JobState.RUNNING, where), job=holder.job)
    started = ticket is not None and status.job == ticket.job
    if entry is not None and entry.waiting:
        return stands(JobState.PENDING, f"{'Requeued' if started else 'Queued'} ({entry.reason}).")
    if entry is not None and not (started and failure):
        return stands(JobState.RUNNING, f"Its job is {entry.state.lower()}.")
    if failure is not None:
        return stands(JobState.FAILED, failure.reason, job.folder.log, failure.traceback)
    if status.state == JobState.INTERRUPTED:
        return stands(JobState.INTERRUPTED, status.note)
    if ticket is not None and (ticket.known or started):
        reason = _DIED if started else "Its job was cancelled, or ended before it reached the run."
        return stands(JobState.INTERRUPTED, reason, ticket.log, _tail(ticket.log))
    if status.state == JobState.RUNNING:
        return stands(JobState.INTERRUPTED, _DIED)
    return stands(
        JobState.PENDING, "Submitted to a cluster that cannot be asked." if ticket else ""
    )


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""
