"""From a study's records to its tables."""

import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

import numpy as np

from ...analysis.families import AnalysisSettings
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
from ..store.record import check_probe, read_progress
from ..store.status_file import JobState
from ..store.study import StudyIndex
from ..support.errors import UserError
from ..support.files import DamagedFile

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
    seeds: str = ""
    damage: tuple[DamagedFile, ...] = ()


@dataclass
class _Troubles:
    """What goes wrong while one run is analysed."""

    job: Job
    reasons: list[str] = field(default_factory=list)
    damage: list[DamagedFile] = field(default_factory=list)

    def add(self, subject: str, error: Exception) -> str:
        """Returns the reason, for the rows of `subject`: a family's name, or else `the run`."""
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
        troubles = _Troubles(job)
        failed, reason = (False, "") if job.is_done() else _unfinished(job, queue())
        try:
            if job.is_trained():
                run = _read(job, study.analysis_of(job), reason * failed, troubles)
                rows.append(rows_of(run))
            else:
                rows.append(failure_rows(reason) if failed else [])
        except Exception as error:  # one run must not cost the study its tables
            rows.append(failure_rows(troubles.add("the run", error)))
        if reason := join_notes(reason, *troubles.reasons):
            failed |= bool(troubles.reasons)
            seeds, damage = seeds_named(job.config.seed_numbers), tuple(troubles.damage)
            incomplete.append(IncompleteRun(labels["run"], failed, reason, seeds, damage))
    return join_rows(study.labels, rows), incomplete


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


def _read(job: Job, settings: AnalysisSettings, failure: str, troubles: _Troubles) -> RunInput:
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
            absent[name] = Unavailable(Status.FAILED, troubles.add(name, error))
            continue
        about = read_about(path)
        if obstacle := about.get("obstacle"):
            absent[name] = Unavailable(Status.NOT_APPLICABLE, obstacle)
            continue
        if reason := about.get("failure"):  # only a Recorder's probes leave a file when they fail
            absent[name] = Unavailable(Status.FAILED, reason)
            troubles.reasons.append(reason)
            continue
        paths[name], notes[name] = path, about.get("note", "")
        if notes[name] and about["course"] == "training":  # a replay can diverge by itself
            kept &= read_arrays(path, "measured")[""]
        if path.stem != job.probes[name]:
            notes[name] = join_notes(notes[name], _SUPERSEDED.format(name), why_missing)
    probes = ProbeOutputs({name: SeedArrays(path, kept) for name, path in paths.items()}, absent)
    seeds = np.array(config.seed_numbers)
    reached = (progress["outcome"] == Outcome.REACHED_LOSS) | (config.train.stop_loss is None)
    record = Record(
        job.facts, kept, seeds[kept], progress["step"][kept], probes, data=config.data.name
    )
    return RunInput(record, seeds, reached, families, settings, notes, troubles.add)


def _probes(family: Family, job: Job) -> tuple[str, ...]:
    with suppress(Exception):  # it is raised again, and reported, among the family's results
        return family.probes(job.facts)
    return ()
