"""Getting a study's tables: from its records, or as the last report saved them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd

from ...analysis.loss_kinds import LOSS_KIND
from ...analysis.results import join_notes
from ...analysis.tables import Rows, Tables, failure_rows, join_rows
from ...analysis.wording import seeds_named
from ..config.schema import RecordedConfig
from ..launch.slurm.queue import Queue
from ..store.job import Job
from ..store.layout import StudyFolder
from ..store.runs import UNKNOWN, Run, unknown_versions
from ..store.status_file import JobState
from ..store.study import StudyIndex
from ..support.errors import UserError
from ..support.files import DamagedFile, reading
from .inputs import ErrorLog, rows_of_run
from .losses import loss_kinds_of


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


def analyse(study: StudyIndex) -> tuple[Tables, list[IncompleteRun]]:
    """The tables of what is done, and what is missing from them."""
    rows: list[list[Rows]] = []
    incomplete = []
    queue = cache(lambda: Queue(study.folder))
    for run, labels in zip(study.runs, study.labels, strict=True):
        errors = ErrorLog(run.jobs[0].folder.log)
        undone = [(job, *_unfinished(job, queue())) for job in run.jobs if not job.is_done()]
        failures = {job.id: reason for job, failed, reason in undone if failed}
        try:
            if any(job.is_trained() for job in run.jobs):
                rows.append(rows_of_run(run, study.analysis_of(run.merged), failures, errors))
            else:
                rows.append(failure_rows(join_notes(*failures.values())) if failures else [])
        except Exception as error:  # one run must not cost the study its tables
            rows.append(failure_rows(errors.add("the run", error)))
        if reason := join_notes(*_reasons(run, undone), *errors.reasons):
            failed, seeds = bool(failures or errors.reasons), seeds_named(run.seeds)
            incomplete.append(IncompleteRun(labels["run"], failed, reason, seeds, errors.damage))
    return join_rows(study.labels, rows, loss_kinds_of([r.merged for r in study.runs])), incomplete


def _reasons(run: Run, undone: list[tuple[Job, bool, str]]) -> list[str]:
    """Each reason once, with the seeds that it concerns unless those are all of the run's."""
    seeds: dict[str, set[int]] = {}
    for job, _, reason in undone:
        seeds.setdefault(reason, set()).update(job.seeds)
    return [
        reason if len(some) == len(run.seeds) else f"{seeds_named(some).capitalize()}: {reason}"
        for reason, some in seeds.items()
    ]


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
        tables = Tables(_read_summary(path, seeds), seeds, curves)
    if not (path := folder.table("over_time.csv")).exists():  # as in tables before release 0.5.0
        return tables
    with reading(path, remedy):
        return replace(tables, over_time=_read_summary(path, seeds).fillna({"follows_gap": ""}))


def _read_summary(path: Path, seeds: pd.DataFrame) -> pd.DataFrame:
    """CSV has no types, so the columns that the table of seeds has too take theirs from it."""
    leading = list(seeds.columns[: list(seeds.columns).index("seed")])
    texts = ["measure", "variant", "status", "note", *seeds.columns.intersection([LOSS_KIND])]
    texts += [name for name in leading if pd.api.types.is_string_dtype(seeds[name].dropna())]
    ordered = seeds.dtypes[seeds.dtypes == "category"].to_dict()
    types = dict.fromkeys(texts := list(dict.fromkeys([*texts, *ordered])), str)
    summary = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    for name in summary.columns.intersection(texts):
        # `write_csv` guards text that a spreadsheet would take for a formula.
        summary[name] = summary[name].str.replace(r"^'(?=[\t\r]|\s*[=+\-@])", "", regex=True)
    return summary.fillna({"note": "", LOSS_KIND: ""}).astype(ordered)
