"""Asking and commanding SLURM, and what has become of the jobs that a study gave it.

Nothing here needs `sacct`, which clusters without accounting lack.
"""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from ...store.job import Job
from ...store.layout import StudyFolder, SubmissionFolder
from ...support.errors import UserError
from ...support.files import read_json, reading, write_json
from ..status import JobStatus, QueueEntry, SlurmTask, job_status

_ANSWER_SECONDS = 60


class SchedulerError(UserError):
    """A command of SLURM is missing, did not answer, or refused."""


@dataclass(frozen=True)
class Cluster:
    name: str = ""
    array_size: int = 1001  # SLURM's default


def this_cluster() -> Cluster:
    text = call_slurm("scontrol", "show", "config")
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", text, re.MULTILINE)
    names = re.findall(r"^ClusterName\s*= (\S+)", text, re.MULTILINE)
    # A size of 0 turns arrays off.
    return Cluster("".join(names), max(1, min(map(int, limits), default=Cluster.array_size)))


def squeue(names: Iterable[str]) -> dict[str, QueueEntry]:
    """The jobs with these names that have not ended, by id. An array's tasks are ID_INDEX."""
    named = f"--name={','.join(names)}"
    text = call_slurm("squeue", "-h", "--all", "--array", named, "-o", "%i|%T|%r")
    rows = (line.split("|", 2) for line in text.splitlines())
    return {job: QueueEntry(state, reason) for job, state, reason in rows}


def array_ids(jobs: Iterable[str]) -> list[str]:
    """The ids of the arrays that these tasks belong to."""
    return list(dict.fromkeys(job.partition("_")[0] for job in jobs))


@dataclass
class Submission:
    """One command's jobs. They share a unique `name`, since SLURM reuses job ids.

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


class Queue:
    """A study's submissions at one moment. SLURM is asked once, and only if there are any.

    `error` says why it could not be asked.
    """

    def __init__(self, study: StudyFolder) -> None:
        self._folders = study.submissions()
        self.submissions = [Submission.read(folder) for folder in self._folders]
        self.entries: dict[str, QueueEntry] = {}
        self.error, self.cluster = "", None
        if self.submissions:
            try:
                cluster = this_cluster().name
                self.entries = squeue(each.name for each in self.submissions)
                self.cluster = cluster
            except SchedulerError as error:
                self.error = str(error)

    def task_of(self, job: Job) -> SlurmTask | None:
        """The SLURM job that is to do all that `job` lacks, or else the last one that was."""
        if not any(job.id in each.tasks for each in self.submissions):
            return None
        needed = {job.probes[name] for name in job.missing_probes()}
        tasks = []
        for folder, each in zip(self._folders, self.submissions, strict=True):
            if job.id in each.tasks and needed <= set(each.probes[job.id]):
                task_id, known = each.tasks[job.id], each.cluster == self.cluster
                entry = self.entries.get(task_id) if known else None
                tasks.append(SlurmTask(task_id, folder.log(task_id), entry, known))
        return max(reversed(tasks), key=lambda task: task.entry is not None, default=None)

    def status_of(self, job: Job) -> JobStatus:
        return job_status(job, self.task_of(job))

    @property
    def analyses(self) -> list[str]:
        """The analysis jobs that have not ended."""
        return [job for each in self.submissions if (job := each.analysis) and job in self.entries]


def call_slurm(*command: str) -> str:
    # Such variables hold a user's own filters, which would hide jobs.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=kept, timeout=_ANSWER_SECONDS
        )
        if done.returncode == 0:
            return done.stdout
        cause = " ".join((done.stderr or done.stdout).split())
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise SchedulerError(
        f"SLURM's {command[0]} failed ({cause}). Try again on a login node, once `sinfo` answers."
    )
