"""Getting a study's tables: from its records, or as the last report saved them."""

import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from ...analysis.families import AnalysisSettings
from ...analysis.loss_kinds import LOSS_KIND
from ...analysis.record import Outcome, ProbeOutputs, Record, Unavailable
from ...analysis.results import Family, join_notes
from ...analysis.status import Status
from ...analysis.tables import Rows, RunInput, Tables, failure_rows, join_rows, rows_of
from ...analysis.wording import seeds_named
from ..config.measures import families_of
from ..config.schema import RecordedConfig
from ..launch.slurm.queue import Queue
from ..store.arrays import SeedArrays, read_about, read_arrays
from ..store.job import Job
from ..store.labels import UNKNOWN, unknown_versions
from ..store.layout import StudyFolder
from ..store.record import check_probe, read_progress
from ..store.status_file import JobState
from ..store.study import StudyIndex
from ..support.errors import UserError
from ..support.files import DamagedFile, reading
from .losses import loss_kinds_of

_NOT_RUN = "The probe {} has not finished. Repeat the command that asked for it."
_NOT_ASKED = "The run has no output of the probe {}. Repeat its command to add it."
_SUPERSEDED = "From an earlier version or earlier settings of the probe {}."


@dataclass(frozen=True)
class IncompleteRun:
    """A run that the tables lack, in whole or in part. `failed` is False if it is yet to finish.

    `seeds` names its seeds in words. `damage` has the files that could not be read.
    """

    run: str
    failed: bool
    reason: str
    seeds: str
    damage: list[DamagedFile]


@dataclass
class _ErrorLog:
    """Collects the errors that are met while one run is analysed."""

    job: Job
    reasons: list[str] = field(default_factory=list)
    damage: list[DamagedFile] = field(default_factory=list)

    def add(self, subject: str, error: Exception) -> str:
        """Returns the note for the failed rows. `subject` is a family, a probe or `the run`."""
        reason = str(error)
        if isinstance(error, DamagedFile):
            self.damage.append(error)
        if not isinstance(error, UserError):
            what = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            reason = f"The analysis of {subject} raised {what}. {self._log(subject, error)}"
        self.reasons.append(reason)
        return reason

    def _log(self, subject: str, error: Exception) -> str:
        """Add the traceback to the run's log, once, and say where it is."""
        log = self.job.folder.log
        text = f"The analysis of {subject} failed\n{''.join(traceback.format_exception(error))}"
        try:
            with log.open("a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                if text not in file.read():
                    file.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S} {text}")
        except OSError:
            print(text, file=sys.stderr)
            return "Its traceback went to standard error, since the store is read-only."
        return f"Its traceback is in {log}."


def analyse(study: StudyIndex) -> tuple[Tables, list[IncompleteRun]]:
    """The tables of what is done, and what is missing from them."""
    rows: list[list[Rows]] = []
    incomplete = []
    queue = cache(lambda: Queue(study.folder))
    for job, labels in zip(study.jobs, study.labels, strict=True):
        errors = _ErrorLog(job)
        failed, reason = (False, "") if job.is_done() else _unfinished(job, queue())
        try:
            if job.is_trained():
                run = _read(job, study.analysis_of(job), reason if failed else "", errors)
                rows.append(rows_of(run))
            else:
                rows.append(failure_rows(reason) if failed else [])
        except Exception as error:  # one run must not cost the study its tables
            rows.append(failure_rows(errors.add("the run", error)))
        if reason := join_notes(reason, *errors.reasons):
            failed |= bool(errors.reasons)
            seeds = seeds_named(job.config.seed_numbers)
            incomplete.append(IncompleteRun(labels["run"], failed, reason, seeds, errors.damage))
    return join_rows(study.labels, rows, loss_kinds_of(study.jobs)), incomplete


def _unfinished(job: Job, queue: Queue) -> tuple[bool, str]:
    """Whether the job has failed, and why it is not done."""
    status = queue.status_of(job)
    if status.state == JobState.FAILED:
        return True, status.reason
    if isinstance(job.config, RecordedConfig):  # nothing but the user's loop can complete it
        return True, f"Its record in {job.folder.path} is not whole. Run its loops again."
    where = f" at {status.progress}" if status.progress else ""
    if status.state == JobState.INTERRUPTED:
        return False, f"It was interrupted{where}. {status.reason} Repeat the command to go on."
    if status.state == JobState.RUNNING:
        return False, f"It has not finished: it was last seen running{where}."
    return False, "It has not finished: it is waiting to start."


def _read(job: Job, settings: AnalysisSettings, failure: str, errors: _ErrorLog) -> RunInput:
    """The run as the analysis takes it. `failure` is why its missing probes are missing."""
    config, progress = job.config, read_progress(job)
    kept = progress["outcome"] != Outcome.DIVERGED
    families = families_of(config)
    paths, notes, absent = {}, {}, {}
    for name in dict.fromkeys(name for family in families for name in _probes(family, job)):
        if name not in job.probes:
            absent[name] = Unavailable(Status.NOT_APPLICABLE, _NOT_ASKED.format(name))
            continue
        path, why_missing = job.output(name), failure or _NOT_RUN.format(name)
        if not path.exists():
            absent[name] = Unavailable(Status.FAILED, why_missing)
            continue
        try:
            check_probe(job, path)
        except DamagedFile as error:
            absent[name] = Unavailable(Status.FAILED, errors.add(name, error))
            continue
        about = read_about(path)
        if obstacle := about.get("obstacle"):
            absent[name] = Unavailable(Status.NOT_APPLICABLE, obstacle)
            continue
        if reason := about.get("failure"):  # only a Recorder's probes leave a file when they fail
            absent[name] = Unavailable(Status.FAILED, reason)
            errors.reasons.append(reason)
            continue
        paths[name], notes[name] = path, about.get("note", "")
        if notes[name] and about["course"] == "training":  # a replay can diverge by itself
            kept &= read_arrays(path, "measured")[""]
        if path.stem != job.probes[name]:
            notes[name] = join_notes(notes[name], _SUPERSEDED.format(name), why_missing)
    probes = ProbeOutputs({name: SeedArrays(path, kept) for name, path in paths.items()}, absent)
    seeds = np.array(config.seed_numbers)
    reached = (progress["outcome"] == Outcome.REACHED_LOSS) | (config.train.stop_loss is None)
    record = Record(job.facts, kept, seeds[kept], progress["step"][kept], probes, config.data.name)
    return RunInput(record, seeds, reached, families, settings, notes, errors.add)


def _probes(family: Family, job: Job) -> tuple[str, ...]:
    with suppress(Exception):  # it is raised again, and reported, among the family's results
        return family.probes(job.facts)
    return ()


def with_versions(study: StudyIndex) -> StudyIndex:
    """The study, with the versions of data and code that release 0.2.0 did not record.

    A run's id hashes its data and code, so today's versions are the run's if the id still fits.
    That takes reading the data and importing the model's module, so it is done only if the tables
    would otherwise show a version as unknown.
    """
    shown = (v for label in study.labels for key, v in label.items() if key.endswith(".version"))
    if not any(str(version).startswith(UNKNOWN) for version in shown):
        return study
    from ..data import loading
    from ..jobs.identity import run_id, versions_of
    from ..support import importing

    loading.refresh()
    importing.refresh()
    jobs = list(study.jobs)
    for place, job in enumerate(jobs):
        with suppress(UserError):  # the files are gone, or are not in this working folder
            if unknown_versions(job) and run_id(job.config) == job.id:
                jobs[place] = replace(job, versions=versions_of(job.config))
    return replace(study, jobs=jobs)


def saved_tables(folder: StudyFolder) -> Tables:
    """The tables as the last report wrote them, with the types that the analysis gave them."""
    remedy = "Restore it from a copy, or restore the study's records and run `gapscope report`."
    with reading(path := folder.table("seeds.parquet"), remedy):
        seeds = pd.read_parquet(path)
    with reading(path := folder.table("curves.parquet"), remedy):
        curves = pd.read_parquet(path)
    with reading(path := folder.table("summary.csv"), remedy):
        return Tables(_read_summary(path, seeds), seeds, curves)


def _read_summary(path: Path, seeds: pd.DataFrame) -> pd.DataFrame:
    """CSV has no types, so the columns that the table of seeds has too take theirs from it."""
    leading = list(seeds.columns[: list(seeds.columns).index("seed")])
    texts = ["measure", "variant", "status", "note", *seeds.columns.intersection([LOSS_KIND])]
    texts += [name for name in leading if pd.api.types.is_string_dtype(seeds[name].dropna())]
    types = dict.fromkeys(texts, str)
    summary = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    for name in texts:  # `write_csv` guards text that a spreadsheet would take for a formula
        summary[name] = summary[name].str.replace(r"^'(?=[\t\r]|\s*[=+\-@])", "", regex=True)
    return summary.fillna({"note": "", LOSS_KIND: ""})
