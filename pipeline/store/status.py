"""A run's `status.json`: what the last holder of its lock had to say."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum

from .files import write_json
from .job import Job
from .layout import RunFolder


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    # The study's tables have results that the record no longer has. No status file says this.
    MISSING = "missing"


@dataclass(frozen=True)
class Failure:
    """`lacking` is the work that was left. It tells apart the jobs that share a run's folder."""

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
class RunStatus:
    """`running` stays here if the process dies, so only the lock says whether it is true."""

    state: str = State.PENDING
    stage: str = ""
    fraction: float = 0.0
    job: str | None = None
    note: str = ""
    updated: float = 0.0
    failures: list[Failure] = field(default_factory=list)

    def failure_of(self, job: Job) -> Failure | None:
        return next((each for each in reversed(self.failures) if each.concerns(job)), None)


_TRAINING = "training"


def lacking(job: Job) -> list[str]:
    """The keys of the probes that the job lacks, and `training` if it has no record."""
    keys = [job.probes[name] for name in job.missing_probes()]
    return keys if job.is_trained() else [*keys, _TRAINING]


def read_status(folder: RunFolder) -> RunStatus:
    """A missing or damaged file reads as a run that has not started: no result depends on it."""
    try:
        values = json.loads(folder.status.read_bytes())
        return RunStatus(**values | {"failures": [Failure(**each) for each in values["failures"]]})
    except (OSError, ValueError, TypeError, KeyError):
        return RunStatus()


def write_status(folder: RunFolder, status: RunStatus) -> None:
    """Only the holder of the run's lock may call this."""
    write_json(folder.status, asdict(replace(status, updated=time.time())), durable=False)
