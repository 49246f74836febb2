"""Asking and commanding SLURM, and what has become of the jobs that a study gave it.

Nothing here needs `sacct`, which clusters without accounting lack.
"""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from ...store.job import Job
from ...store.layout import StudyFolder, SubmissionFolder
from ...support.errors import UserError
from ...support.files import read_json, reading, write_json
from ..status import JobStatus, QueueEntry, SlurmTask, job_status
from .shares import Progress, Run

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
    With `reports_itself`, the last of those jobs writes the report in place of an `analysis` job.
    """

    name: str
    cluster: str
    tasks: dict[str, str] = field(default_factory=dict)
    probes: dict[str, list[str]] = field(default_factory=dict)
    analysis: str | None = None
    reports_itself: bool = False

    @classmethod
    def read(cls, folder: SubmissionFolder) -> "Submission":
        remedy = "Restore it from a copy, or delete it once its SLURM jobs have ended."
        with reading(folder.index, remedy):
            return cls(**read_json(folder.index, remedy))

    def add(self, task: str, runs: Iterable[Run]) -> None:
        for run in runs:
            self.tasks[run[0].id] = task
            self.probes[run[0].id] = sorted({key for job in run for key in job.probes.values()})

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
        self._sizes = [Counter(each.tasks.values()) for each in self.submissions]
        self._ended: dict[str, set[str]] = {}

    def task_of(self, job: Job) -> SlurmTask | None:
        """The SLURM job that is to do all that `job` lacks, or else the last one that was."""
        if not any(job.id in each.tasks for each in self.submissions):
            return None
        needed = {job.probes[name] for name in job.missing_probes()}
        tasks = []
        for folder, each, sizes in zip(self._folders, self.submissions, self._sizes, strict=True):
            if job.id in each.tasks and needed <= set(each.probes[job.id]):
                task_id, known = each.tasks[job.id], each.cluster == self.cluster
                entry = self._entry_for(job.id, task_id, folder) if known else None
                shared = sizes[task_id] > 1
                tasks.append(SlurmTask(task_id, folder.log(task_id), entry, known, shared))
        return max(reversed(tasks), key=lambda task: task.entry is not None, default=None)

    def status_of(self, job: Job) -> JobStatus:
        return job_status(job, self.task_of(job))

    @property
    def analyses(self) -> list[str]:
        """The analysis jobs that have not ended."""
        return [job for each in self.submissions if (job := each.analysis) and job in self.entries]

    @property
    def will_report(self) -> bool:
        """Whether a job that has not ended is to write the report."""
        reporting = (each for each in self.submissions if each.reports_itself)
        tasks = (task for each in reporting for task in each.tasks.values())
        return bool(self.analyses) or any(task in self.entries for task in tasks)

    @property
    def has_runs_left(self) -> bool:
        """Whether a job that is to write the report has runs to do first."""
        return any(
            self._entry_for(run, task, folder)
            for folder, each in zip(self._folders, self.submissions, strict=True)
            if each.reports_itself
            for run, task in each.tasks.items()
        )

    def _entry_for(self, run: str, task: str, folder: SubmissionFolder) -> QueueEntry | None:
        """The job's entry, for as long as the job is not through with the run."""
        if task not in self.entries:
            return None
        if (key := str(folder.progress(task))) not in self._ended:
            self._ended[key] = set(Progress.read(folder.progress(task)).ended)
        return None if run in self._ended[key] else self.entries[task]


def call_slurm(*command: str, environment: Mapping[str, str] = os.environ) -> str:
    # Such variables hold a user's own filters, which would hide jobs.
    kept = {k: v for k, v in environment.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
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
