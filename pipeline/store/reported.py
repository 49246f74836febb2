"""Which files a study's saved tables were made from, and which of those have since been lost.

A report may replace the tables only while none is lost. This module imports no pandas.
"""

import csv
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..support.files import DamagedFile, read_json, reading, state_of, write_json
from .job import Job
from .layout import StudyFolder
from .record import damage_in
from .status_file import JobState, read_status


@dataclass(frozen=True)
class Loss:
    """A file that the saved tables need. `damage` is None if it is absent."""

    job: Job
    path: Path
    damage: DamagedFile | None = None

    def __str__(self) -> str:
        return str(self.damage or f"{self.path} is missing.")


@dataclass(frozen=True)
class Reported:
    """`runs[id][key]` is the `state_of` a probe's file when it last passed its checks."""

    runs: dict[str, dict[str, list[int] | None]]

    @classmethod
    def read(cls, study: StudyFolder, jobs: Sequence[Job]) -> "Reported":
        """Nothing counts as reported once the user has removed the tables."""
        if not (study.table("summary.csv").exists() or study.table("seeds.parquet").exists()):
            return cls({})
        with suppress(DamagedFile), reading(study.reported):
            return cls({run: dict(keys) for run, keys in read_json(study.reported).items()})
        return cls._from_tables(study, jobs)

    @classmethod
    def of_records(cls, jobs: Iterable[Job], damaged: Iterable[Path]) -> "Reported":
        """What a report made now is made from, given the files that it found `damaged`."""
        runs: dict[str, dict[str, list[int] | None]] = {}
        unread = set(damaged)
        for job in jobs:
            if job.is_trained() and unread.isdisjoint(_essential_files(job)):
                states = {path.stem: state_of(path) for path in set(_inputs(job)) - unread}
                runs.setdefault(job.id, {}).update({k: s for k, s in states.items() if s})
        return cls(runs)

    @classmethod
    def _from_tables(cls, study: StudyFolder, jobs: Sequence[Job]) -> "Reported":
        """For the tables of 0.2.0, which left no list. In doubt a run counts as reported."""
        shown = _runs_in(study.table("summary.csv"), having="mean")
        incomplete = _runs_in(study.table("missing.csv"), having="reason") or set()
        runs: dict[str, dict[str, list[int] | None]] = {}
        for job in jobs:
            if shown is None or job.id in shown:
                ended = read_status(job.folder).state in (JobState.DONE, JobState.PENDING)
                complete = ended and job.id not in incomplete
                keys = [path.stem for path in _inputs(job) if complete or path.exists()]
                runs.setdefault(job.id, {}).update(dict.fromkeys(keys))
        return cls(runs)

    def write(self, study: StudyFolder) -> None:
        write_json(study.reported, self.runs, durable=False)

    def verified(self, job: Job) -> set[Path]:
        """The job's files that have not changed since they were checked."""
        states = {job.folder.probe(key): state for key, state in self.runs.get(job.id, {}).items()}
        return {path for path, state in states.items() if state and state == state_of(path)}

    def losses(self, job: Job, known: Iterable[DamagedFile] = ()) -> list[Loss]:
        """What the job's rows in the saved tables need and its record no longer has.

        `known` is damage that only the analysis can find.
        """
        if job.id not in self.runs:
            return []
        folder, keys = job.folder, self.runs[job.id]
        if not job.is_trained():
            absent = (path for path in (folder.path, folder.manifest) if not path.exists())
            return [Loss(job, next(absent, folder.final))]
        damage = {error.path: error for error in (*known, *damage_in(job, self.verified(job)))}
        paths = [path for path in _essential_files(job) if path in damage]
        for name, key in job.probes.items():
            if key in keys or job.superseded.get(name) in keys:
                path = folder.probe(key) if key in keys else job.output(name)
                paths += [path] if path in damage or not path.exists() else []
        return [Loss(job, path, damage.get(path)) for path in paths]


def _essential_files(job: Job) -> tuple[Path, ...]:
    """The files whose damage, if the analysis meets it, costs all the run's rows."""
    return job.folder.manifest, job.folder.fingerprints, job.folder.final


def _inputs(job: Job) -> list[Path]:
    """The probes' files that tables are made from. Snapshots are weights, and may be deleted."""
    return [job.output(name) for name in job.probes if name != "snapshots"]


def _runs_in(table: Path, having: str) -> set[str] | None:
    """The ids of the runs that have a value in a column, or None if the table is unreadable."""
    try:
        with table.open(encoding="utf-8", newline="") as file:
            return {row["run"].partition("-")[0] for row in csv.DictReader(file) if row[having]}
    except (OSError, ValueError, KeyError, AttributeError, csv.Error):
        return None
