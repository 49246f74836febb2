"""From a study's records to its tables."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ..analysis.record import ProbeOutputs, Record, Unavailable
from ..analysis.rows import Rows, failure_rows, rows_of
from ..analysis.run_results import RunInput
from ..analysis.settings import AnalysisSettings
from ..analysis.status import Status
from ..analysis.tables import Tables, join_rows
from .errors import UserError
from .launch.standing import standing_of
from .launch.submissions import Queue
from .measures import families_of
from .outcome import Outcome
from .store.arrays import SeedArrays, diverged_seeds, read_about, read_arrays
from .store.files import DamagedFile, read_versioned
from .store.job import Job
from .store.status import State
from .store.study import StudyIndex

_NOT_RUN = "The probe {} has not finished. Repeat the command that asked for it."
_NOT_ASKED = "The run was recorded before the probe {} existed. Repeat its command to add it."


@dataclass(frozen=True)
class Problem:
    """A run that the tables lack, in whole or in part. `failed` is False if it is yet to finish."""

    run: str
    failed: bool
    reason: str


def analyse(study: StudyIndex) -> tuple[Tables, list[Problem]]:
    """The tables of what is done, and what is missing from them."""
    rows: list[list[Rows]] = []
    problems = []
    queue = cache(lambda: Queue(study.folder))
    for job, labels in zip(study.jobs, study.labels, strict=True):
        name = labels["run"]
        problem = None if job.is_done() else _unfinished(job, name, queue())
        try:
            if job.is_trained():
                run, damage = _read(job, study.analysis_of(job))
                rows.append(rows_of(run))
                problem = Problem(name, True, damage) if damage else problem
            else:
                rows.append(failure_rows(problem.reason) if problem and problem.failed else [])
        except Exception as error:  # one run must not cost the study its tables
            reason = (
                str(error) if isinstance(error, UserError) else f"Its analysis failed: {error!r}"
            )
            problem = Problem(name, True, reason)
            rows.append(failure_rows(reason))
        if problem is not None:
            problems.append(problem)
    return join_rows(study.labels, rows), problems


def _unfinished(job: Job, run: str, queue: Queue) -> Problem:
    standing = standing_of(job, queue.ticket(job))
    if standing.state == State.FAILED:
        return Problem(run, True, standing.reason)
    where = f" at {standing.progress}" if standing.progress else ""
    if standing.state == State.INTERRUPTED:
        advice = "Repeat the command to go on."
        return Problem(run, False, f"It was interrupted{where}. {standing.reason} {advice}")
    if standing.state == State.RUNNING:
        return Problem(run, False, f"It has not finished: it was last seen running{where}.")
    return Problem(run, False, "It has not finished: it is waiting to start.")


def _read(job: Job, settings: AnalysisSettings) -> tuple[RunInput, str]:
    """The run as the analysis takes it, and what is wrong with any of its probes' files."""
    folder, config = job.folder, job.config
    read_versioned(folder.manifest)
    progress = read_arrays(folder.final, "progress.")
    kept = ~diverged_seeds(folder)
    families = families_of(config)
    paths, notes, absent, damage = {}, {}, {}, ""
    for name in {name for family in families for name in family.probes(job.facts)}:
        if name not in job.probes:
            absent[name] = Unavailable(Status.NOT_APPLICABLE, _NOT_ASKED.format(name))
            continue
        if not (path := folder.probe(job.probes[name])).exists():
            absent[name] = Unavailable(Status.FAILED, _NOT_RUN.format(name))
            continue
        try:
            about = read_about(path)
        except DamagedFile as error:
            absent[name] = Unavailable(Status.FAILED, damage := str(error))
            continue
        if obstacle := about.get("obstacle"):
            absent[name] = Unavailable(Status.NOT_APPLICABLE, obstacle)
            continue
        paths[name], notes[name] = path, about.get("note", "")
        if notes[name] and about["course"] == "training":  # a replay can diverge by itself
            kept &= read_arrays(path, "measured")[""]
    probes = ProbeOutputs({name: SeedArrays(path, kept) for name, path in paths.items()}, absent)
    seeds = np.array(config.seed_numbers)
    reached = (progress["outcome"] == Outcome.REACHED_LOSS) | (config.train.stop_loss is None)
    record = Record(job.facts, kept, seeds[kept], progress["step"][kept], probes)
    return RunInput(record, seeds, reached, families, settings, notes), damage
