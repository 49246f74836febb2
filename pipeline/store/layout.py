"""The names of the files and folders in a store, in a run's record and in a study.

Names are also made elsewhere: those of the figures, of the files in the report's cache and in a
lock, and of downloaded data, which lies outside both folders.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..support.files import STUDY_INDEX

OUTPUTS = Path("outputs")
# Names the study that a command without OUT takes.
LATEST = OUTPUTS / "latest.json"


@dataclass(frozen=True)
class _Folder:
    path: Path


class _Child:
    """A class attribute of a folder, which reads as the path of `name` in that folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: _Folder, owner: type) -> Path:
        return folder.path / self._name


class RunFolder(_Folder):
    """A run's record, `STORE/ID`."""

    config = _Child("config.yaml")
    status = _Child("status.json")
    log = _Child("log.txt")
    lock = _Child("lock")  # a folder: see support/lock.py
    manifest = _Child("record.json")  # written last: training is finished once it exists
    fingerprints = _Child("fingerprints.json")
    initial = _Child("initial.safetensors")
    final = _Child("final.safetensors")
    steps = _Child("steps")  # a folder: the weights at the points of `probes.along_training`

    def weights_at(self, step: int) -> Path:
        return self.steps / f"{step}.safetensors"

    def weights_file(self, step: int, last: int) -> Path:
        """The file with the weights after `step` updates, in a run that ended after `last`."""
        return self.final if step >= last else self.weights_at(step) if step else self.initial

    def saved_steps(self) -> list[int]:
        """The steps that have a `weights_at`."""
        return sorted(int(path.stem) for path in self.steps.glob("[0-9]*.safetensors"))

    def probe(self, key: str) -> Path:
        return self.path / "probes" / f"{key}.safetensors"

    def checkpoint(self, phase: str) -> Path:
        return self.path / f"checkpoint-{re.sub(r'[^a-z0-9]+', '-', phase)}.safetensors"

    def damaged(self, file: Path) -> Path:
        """Where a damaged file is put, out of the way of its replacement."""
        return file.with_name(f"{file.name}.damaged")

    def results(self) -> list[Path]:
        """The files that a copy of the record needs, in an order in which to write them."""
        arrays = sorted({*self.path.glob("**/*.safetensors")} - {*self.leftovers()})
        return [
            path
            for path in (*arrays, self.config, self.fingerprints, self.manifest)
            if path.exists()
        ]

    def weights(self) -> list[Path]:
        probes = self.probe("any").parent
        return [p for p in self.results() if p.suffix == ".safetensors" and p.parent != probes]

    def leftovers(self) -> list[Path]:
        """Checkpoints, and the temporary files of writers that were killed."""
        return [*self.path.glob("checkpoint-*"), *self.path.glob("**/.tmp*")]


def is_record_name(name: str) -> bool:
    """Whether gapscope would give a run's record, or a Recorder's loop, this name."""
    return re.fullmatch(r"(r|loop-)[0-9a-f]{12}(v\d+)?", name) is not None


class WriterFolder(_Folder):
    """The note of one command that is writing into a store."""

    lock = _Child("lock")
    records = _Child("records.json")


class StoreFolder(_Folder):
    """A store: the records, and what it knows of those who use them. See `registry.py`."""

    BOOKS: ClassVar = ".studies"

    registry = _Child(f"{BOOKS}/registry.json")
    registry_lock = _Child(f"{BOOKS}/lock")
    trash = _Child(f"{BOOKS}/trash")

    def records(self) -> list[RunFolder]:
        """A link to a record elsewhere is not one of the store's own."""
        paths = (path for path in self.path.iterdir() if is_record_name(path.name))
        return [RunFolder(path) for path in paths if path.is_dir() and not path.is_symlink()]

    def writer(self, name: str) -> WriterFolder:
        return WriterFolder(self.path / self.BOOKS / f"writer-{name}")

    def writers(self) -> list[WriterFolder]:
        return list(map(WriterFolder, (self.path / self.BOOKS).glob("writer-*")))


class SubmissionFolder(_Folder):
    """One command's SLURM jobs: their scripts, frozen configs and output."""

    index = _Child("submission.json")

    def log(self, job: str) -> Path:
        return self.path / f"{job}.log"

    def share(self, job: str) -> Path:
        """The frozen runs that a SLURM job is to complete."""
        return self.path / f"{job}.runs.json"

    def progress(self, job: str) -> Path:
        """How far the job has come through them."""
        return self.path / f"{job}.progress.json"


class StudyFolder(_Folder):
    """A study, `OUT`."""

    TABLES: ClassVar = (
        *("summary.csv", "ranking.csv", "missing.csv", "seeds.parquet", "curves.parquet"),
        *("paired.csv", "over_time.csv", "summary.tex", "summary.md", "analysis.json"),
    )

    index = _Child(STUDY_INDEX)
    lock = _Child(".lock")  # held while the index changes
    canary = _Child("canary.txt")  # never read: see registry.py
    own_store = _Child("runs")  # that of a Recorder, and of an export
    tables = _Child("tables")
    figures = _Child("figures")
    report = _Child("report.html")
    report_lock = _Child(".report.lock")
    report_cache = _Child(".cache")
    report_stamp = _Child(".cache/stamp.json")
    finished = _Child(".cache/finished.json")  # the last command that left nothing to do
    reported = _Child(".cache/reported.json")  # the probes' files that the tables were made from
    jobs = _Child("jobs")  # the launchers' files
    submitting = _Child("jobs/lock")  # held from a look at SLURM's queue to the last submission
    cancelled = _Child("jobs/cancelled.json")  # rewritten to stop the study's local commands

    def table(self, name: str) -> Path:
        return self.tables / name

    def earlier_results(self, date: str) -> "StudyFolder":
        """A copy of results that a later report could not give again."""
        return StudyFolder(self.path / f"results-before-{date}")

    def outputs(self) -> list[Path]:
        """The files and folders that commands write or replace, besides the index and the locks."""
        return [self.tables, self.figures, self.report, self.jobs, self.report_cache]

    def pool_size(self, sweep: str) -> Path:
        """Holds the number of runs among which an unfinished local command divided the cores."""
        return self.jobs / f"pool-{sweep}.json"

    def submission(self, name: str) -> SubmissionFolder:
        return SubmissionFolder(self.jobs / name)

    def submissions(self) -> list[SubmissionFolder]:
        """Oldest first."""
        return [SubmissionFolder(p.parent) for p in sorted(self.jobs.glob("*/submission.json"))]
