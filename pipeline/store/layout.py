"""Every path that gapscope writes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..support.files import STUDY_INDEX

OUTPUTS = Path("outputs")
# Names the study that a command without OUT takes.
LATEST = OUTPUTS / "latest.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def lock(self) -> Path:
        """A folder of claims: see claim.py."""
        return self.path / "lock"

    @property
    def manifest(self) -> Path:
        """Written last: training is finished once it exists."""
        return self.path / "record.json"

    @property
    def fingerprints(self) -> Path:
        return self.path / "fingerprints.json"

    @property
    def initial(self) -> Path:
        return self.path / "initial.safetensors"

    @property
    def final(self) -> Path:
        return self.path / "final.safetensors"

    def probe(self, key: str) -> Path:
        return self.path / "probes" / f"{key}.safetensors"

    def checkpoint(self, phase: str) -> Path:
        return self.path / f"checkpoint-{re.sub(r'[^a-z0-9]+', '-', phase)}.safetensors"

    def damaged(self, file: Path) -> Path:
        """Where a damaged file is put, out of the way of its replacement."""
        return file.with_name(f"{file.name}.damaged")

    def leftovers(self) -> list[Path]:
        """Checkpoints, and the temporary files of writers that were killed."""
        return [*self.path.glob("checkpoint-*"), *self.path.glob("**/.tmp*")]


@dataclass(frozen=True)
class StudyFolder:
    TABLES: ClassVar = (
        *("summary.csv", "ranking.csv", "missing.csv", "seeds.parquet", "curves.parquet"),
        *("summary.tex", "summary.md", "analysis.json"),
    )

    path: Path

    @property
    def index(self) -> Path:
        return self.path / STUDY_INDEX

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def report_lock(self) -> Path:
        return self.path / ".report.lock"

    @property
    def report_cache(self) -> Path:
        return self.path / ".cache"

    @property
    def tables(self) -> Path:
        return self.path / "tables"

    def table(self, name: str) -> Path:
        return self.tables / name

    @property
    def reported(self) -> Path:
        """The probes' files that the tables were made from."""
        return self.report_cache / "reported.json"

    def earlier_results(self, date: str) -> "StudyFolder":
        """A copy of results that a later report could not give again."""
        return StudyFolder(self.path / f"results-before-{date}")

    def outputs(self) -> list[Path]:
        """The files and folders that commands write or replace, besides the index and the locks."""
        return [self.tables, self.figures, self.report, self.jobs, self.report_cache]

    @property
    def figures(self) -> Path:
        return self.path / "figures"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def jobs(self) -> Path:
        """What a cluster's scheduler needs and leaves."""
        return self.path / "jobs"

    @property
    def submitting(self) -> Path:
        """The lock that a command holds from its look at the queue to its last submission."""
        return self.jobs / "lock"

    @property
    def cancelled(self) -> Path:
        """Rewritten to stop the local commands that are running the study."""
        return self.jobs / "cancelled.json"

    def pool_size(self, sweep: str) -> Path:
        """How an unfinished local command divided the cores."""
        return self.jobs / f"pool-{sweep}.json"

    def submission(self, name: str) -> "SubmissionFolder":
        return SubmissionFolder(self.jobs / name)

    def submissions(self) -> list["SubmissionFolder"]:
        """Oldest first."""
        return [SubmissionFolder(p.parent) for p in sorted(self.jobs.glob("*/submission.json"))]


@dataclass(frozen=True)
class SubmissionFolder:
    """One command's SLURM jobs: their scripts, frozen configs and output."""

    path: Path

    @property
    def index(self) -> Path:
        return self.path / "submission.json"

    def log(self, job: str) -> Path:
        return self.path / f"{job}.log"
