"""What a study has handed to SLURM, and what has become of it."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from ..store.files import read_json, reading, write_json
from ..store.job import Job
from ..store.layout import StudyFolder, SubmissionFolder
from . import scheduler
from .scheduler import Entry


@dataclass
class Submission:
    """One command's jobs. They share a unique `name`, since SLURM uses an id again in time.

    `tasks` gives each run's SLURM job id, and `probes` the keys of the probes that job will run.
    """

    name: str
    cluster: str
    tasks: dict[str, str] = field(default_factory=dict)
    probes: dict[str, list[str]] = field(default_factory=dict)
    analysis: str | None = None

    @classmethod
    def read(cls, folder: SubmissionFolder) -> "Submission":
        remedy = "Restore it from a copy, or delete it once its SLURM jobs have ended."
        with reading(folder.index, remedy):
            return cls(**read_json(folder.index, remedy))

    def write(self, folder: SubmissionFolder) -> None:
        write_json(folder.index, asdict(self))


@dataclass(frozen=True)
class Ticket:
    """A job's place on the cluster. If `known`, an `entry` of None means that it has ended."""

    job: str
    log: Path
    entry: Entry | None
    known: bool


class Queue:
    """A study's submissions at one moment. SLURM is asked once, and only if there are any.

    `trouble` says why it could not be asked.
    """

    def __init__(self, study: StudyFolder) -> None:
        self._folders = study.submissions()
        self.submissions = [Submission.read(folder) for folder in self._folders]
        self.entries: dict[str, Entry] = {}
        self.trouble, self._cluster = "", None
        if self.submissions:
            try:
                cluster = scheduler.this_cluster().name
                self.entries = scheduler.queued(each.name for each in self.submissions)
                self._cluster = cluster
            except scheduler.SchedulerError as error:
                self.trouble = str(error)

    def ticket(self, job: Job) -> Ticket | None:
        """The SLURM job that is to do all that `job` lacks, or else the last one that was."""
        if job.id not in self._runs:
            return None
        needed = {job.probes[name] for name in job.missing_probes()}
        tickets = []
        for folder, each in zip(self._folders, self.submissions, strict=True):
            if job.id in each.tasks and needed <= set(each.probes[job.id]):
                task, known = each.tasks[job.id], each.cluster == self._cluster
                entry = self.entries.get(task) if known else None
                tickets.append(Ticket(task, folder.log(task), entry, known))
        return max(reversed(tickets), key=lambda ticket: ticket.entry is not None, default=None)

    @property
    def analyses(self) -> list[str]:
        """The analysis jobs that have not ended."""
        return [job for each in self.submissions if (job := each.analysis) and job in self.entries]

    @cached_property
    def _runs(self) -> set[str]:
        return {run for each in self.submissions for run in each.tasks}
