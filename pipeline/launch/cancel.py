"""`gapscope cancel`: stopping a study's SLURM jobs and local commands. It imports no torch."""

import time
import uuid

from ..store.study import open_study
from ..support.errors import UserError
from ..support.files import write_json
from ..support.lock import holder_of
from .slurm.queue import Queue, array_ids, call_slurm

_PATIENCE_SECONDS = 120
_POLL_SECONDS = 1.0


def cancel(out: str | None) -> None:
    """Stop the study at `out`, or the latest one. Its running jobs write a checkpoint first."""
    study = open_study(out)
    # A local pool on any machine stops when it sees that this file has changed, and so does a
    # command that waits for room in the queue.
    write_json(study.folder.cancelled, uuid.uuid4().hex, durable=False)
    queue = Queue(study.folder)
    if queue.entries:
        # The analysis goes first, or the end of the runs would start it.
        call_slurm("scancel", "--quiet", *array_ids([*queue.analyses, *queue.entries]))
        print(f"Cancelled SLURM jobs: {len(queue.entries)}. Those that run write a checkpoint.")
    holders = [holder_of(lock) for lock in {job.folder.lock for job in study.jobs}]
    if local := sum(holder is not None and holder.job is None for holder in holders):
        print(
            f"Runs that are active outside SLURM: {local}. Those that this study started write a "
            "checkpoint and stop at their next step."
        )
    if queue.error and not all(job.is_done() for job in study.jobs):
        raise UserError(f"The study's SLURM jobs were not cancelled. {queue.error}")
    if not queue.entries and not local:
        print(f"{study.folder.path} has nothing queued or running.")
        return
    # A job that is still ending would look queued to a command repeated at once.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while Queue(study.folder).entries and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    print("Repeat the command that launched them to go on.")
