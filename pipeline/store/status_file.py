"""A run's `status.json`: the state, progress and failures that its lock's last holder wrote."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum

from ..support.files import write_json
from .job import Job
from .layout import RunFolder

# Stands for the training itself among the keys of the probes that a job lacks.
_TRAINING = "training"


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    # The study's tables have results that the record no longer has. No status file says this.
    MISSING = "missing"


@dataclass(frozen=True)
class FailedWork:
    """An attempt that failed, and the work that it was still `lacking`.

    Several jobs can share a run's folder, and that work tells whose failure it is.
    """

    reason: str
    traceback: str
    lacking: list[str]

    def concerns(self, job: Job) -> bool:
        """Whether all that is still left of the failed work is the job's to do."""
        folder, trained = job.folder, job.is_trained()
        left = {key for key in self.lacking if not folder.probe(key).exists()}
        left -= {_TRAINING} if trained else set()
        return bool(left) and left <= set(lacking(job))


@dataclass(frozen=True)
class StatusFile:
    """The file's content. `job` is a SLURM job's id, and `fraction` is the progress of `stage`.

    The state stays `running` if the process dies, so only the lock says whether that is true.
    """

    state: str = JobState.PENDING
    stage: str = ""
    fraction: float = 0.0
    job: str | None = None
    note: str = ""
    updated: float = 0.0
    failures: list[FailedWork] = field(default_factory=list)

    def failure_of(self, job: Job) -> FailedWork | None:
        return next((each for each in reversed(self.failures) if each.concerns(job)), None)


def lacking(job: Job) -> list[str]:
    """The keys of the probes that the job lacks, and `training` if it has no record."""
    keys = [job.probes[name] for name in job.missing_probes()]
    return keys if job.is_trained() else [*keys, _TRAINING]


def read_status(folder: RunFolder) -> StatusFile:
    """A missing or damaged file reads as a run that has not started: no result depends on it."""
    try:
        values = json.loads(folder.status.read_bytes())
        values["failures"] = [FailedWork(**each) for each in values["failures"]]
        return StatusFile(**values)
    except (OSError, ValueError, TypeError, KeyError):
        return StatusFile()


def write_status(folder: RunFolder, status: StatusFile) -> None:
    """Only the holder of the run's lock may call this."""
    write_json(folder.status, asdict(replace(status, updated=time.time())), durable=False)
