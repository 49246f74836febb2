"""From the records of one run to its rows.

Each family is computed from all the seeds for which its probes were recorded alike. That is all of
the run's seeds, unless its records were asked for different measures or are unfinished. A family
with fewer seeds is held against the gap of those same seeds, and its rows say which they are.
"""

import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from ...analysis.along_training import rows_with_curves
from ...analysis.arrays import Array
from ...analysis.families import ALWAYS, AnalysisSettings
from ...analysis.record import Outcome, ProbeOutputs, Record, Unavailable
from ...analysis.results import Family, join_notes
from ...analysis.status import Status
from ...analysis.tables import Rows, RunInput
from ...analysis.wording import seeds_named
from ..config.measures import ALONG_SUFFIX, families_of
from ..store.arrays import read_about, read_arrays
from ..store.job import ALL_SEEDS_PROBE, Job
from ..store.joined import (
    Share,
    compared_seeds,
    distances_among,
    joined_arrays,
    kind_of,
    seeds_of,
    shares_of,
    side_by_side,
)
from ..store.record import check_probe, read_progress
from ..store.runs import Run
from ..support.errors import UserError
from ..support.files import DamagedFile

_NOT_RUN = "The probe {} has not finished. Repeat the command that asked for it."
_NOT_ASKED = "The run has no output of the probe {}. Repeat its command to add it."
_SUPERSEDED = "From an earlier version or earlier settings of the probe {}."
_NOT_ALIKE = "The run's seeds differ in their settings of the probe {}."
_SOME_SEEDS = (
    "From {} only: the others were not measured with these probes and settings. "
    "`gapscope extend` adds them."
)
_NOT_TRAINED = "It lacks {}, whose training failed or has not finished."


@dataclass
class ErrorLog:
    """Collects the errors that are met while one run is analysed. Tracebacks go to `log`."""

    log: Path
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
        text = f"The analysis of {subject} failed\n{''.join(traceback.format_exception(error))}"
        try:
            with self.log.open("a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                if text not in file.read():
                    file.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S} {text}")
        except OSError:
            print(text, file=sys.stderr)
            return "Its traceback went to standard error, since the store is read-only."
        return f"Its traceback is in {self.log}."


@dataclass(frozen=True)
class _Part:
    """What one trained record has.

    `outputs` has, for each probe, why it has no arrays or else their kind, and `notes` what a
    reader must know about them. `kept` is False for a seed that diverged.
    """

    job: Job
    progress: dict[str, Array]
    kept: Array
    outputs: dict[str, str | Unavailable]
    notes: dict[str, str]

    def kinds(self, probes: Collection[str]) -> tuple[str, ...]:
        return tuple(kind if isinstance(kind := self.outputs[p], str) else "" for p in probes)


def rows_of_run(
    run: Run, settings: AnalysisSettings, failures: Mapping[str, str], errors: ErrorLog
) -> list[Rows]:
    """The rows of a run that has a trained record. `failures` has its failed jobs' reasons."""
    families = families_of(run.config)
    needs = {family.name: _probes(family, run) for family in families}
    probes = list(dict.fromkeys(name for names in needs.values() for name in names))
    curves = [name + ALONG_SUFFIX for name in probes]
    probes += [name for name in curves if any(name in job.probes for job in run.jobs)]
    parts = {
        job.id: _read_part(job, probes, failures.get(job.id, ""), len(run.jobs) > 1, errors)
        for job in run.jobs
        if job.is_trained()
    }
    trained = seeds_of(shares_of(part.job for part in parts.values()))
    distances = _widest_comparison(list(parts.values()), trained)
    # The families that have the same seeds from the same records are computed together.
    groups: dict[str, tuple[list[Share], list[Family]]] = {}
    for family in families:
        shares = _shares_for(needs[family.name], list(parts.values()), distances)
        key = repr([(share.job.id, share.seeds) for share in shares])
        groups.setdefault(key, (shares, [families[0]] if groups else []))[1].append(family)
    untrained = set(run.seeds) - set(trained)
    rows: dict[tuple[str, str], Rows] = {}
    for shares, members in groups.values():
        seeds = seeds_of(shares)
        note = join_notes(
            _SOME_SEEDS.format(seeds_named(seeds)) if seeds != trained else None,
            _NOT_TRAINED.format(seeds_named(untrained)) if untrained else None,
        )
        chosen = [parts[share.job.id] for share in shares]
        found = _input(shares, chosen, distances, note, members, settings, errors)
        for each in rows_with_curves(found):
            name = each.summary["measure"], each.summary["variant"]
            if name not in rows or rows[name].summary["seeds"] < each.summary["seeds"]:
                rows[name] = each
    return list(rows.values())


def _probes(family: Family, run: Run) -> tuple[str, ...]:
    with suppress(Exception):  # it is raised again, and reported, among the family's results
        return family.probes(run.facts)
    return ()


def _read_part(
    job: Job, probes: Sequence[str], failure: str, joining: bool, errors: ErrorLog
) -> _Part:
    """`failure` is why the job's missing probes are missing."""
    progress = read_progress(job)
    part = _Part(job, progress, progress["outcome"] != Outcome.DIVERGED, {}, {})
    for name in probes:
        why_missing = failure or _NOT_RUN.format(name)
        try:
            about = _about(job, name, why_missing, errors)
        except Unavailable as absence:
            part.outputs[name] = absence
            continue
        path, note = job.output(name), about.get("note", "")
        if note and about["course"] == "training":  # a replay can diverge by itself
            part.kept[~read_arrays(path, "measured")[""]] = False
        if path.stem != job.probes[name]:
            note = join_notes(note, _SUPERSEDED.format(name), why_missing)
        part.outputs[name] = kind_of(name, path) if joining and name != ALL_SEEDS_PROBE else name
        part.notes[name] = note
    return part


def _about(job: Job, probe: str, why_missing: str, errors: ErrorLog) -> dict[str, str]:
    """What the probe's file says of itself. Raises `Unavailable` if it has no arrays."""
    if probe not in job.probes:
        raise Unavailable(Status.NOT_APPLICABLE, _NOT_ASKED.format(probe))
    if not (path := job.output(probe)).exists():
        raise Unavailable(Status.FAILED, why_missing)
    try:
        check_probe(job, path)
    except DamagedFile as error:
        raise Unavailable(Status.FAILED, errors.add(probe, error)) from error
    about = read_about(path)
    if obstacle := about.get("obstacle"):
        raise Unavailable(Status.NOT_APPLICABLE, obstacle)
    if reason := about.get("failure"):  # only a Recorder's probes leave a file when they fail
        errors.reasons.append(reason)
        raise Unavailable(Status.FAILED, reason)
    return about


def _widest_comparison(parts: Sequence[_Part], seeds: list[int]) -> _Part | None:
    """The record whose distances are between the most of `seeds`, or else one that says why not."""
    asked = [part for part in reversed(parts) if ALL_SEEDS_PROBE in part.outputs]

    def rank(part: _Part) -> tuple[int, bool]:
        (present,) = part.kinds([ALL_SEEDS_PROBE])
        compared = set(seeds).intersection(compared_seeds(part.job) if present else ())
        return len(compared), ALL_SEEDS_PROBE in part.job.probes

    return max(asked, key=rank, default=None)


def _shares_for(
    probes: Sequence[str], parts: Sequence[_Part], distances: _Part | None
) -> list[Share]:
    """The records that have the most of `probes`, and of those the most seeds, alike."""
    among = None
    if ALL_SEEDS_PROBE in probes and distances and distances.kinds([ALL_SEEDS_PROBE])[0]:
        among = set(compared_seeds(distances.job))
    by_seed = [name for name in dict.fromkeys([ALWAYS, *probes]) if name != ALL_SEEDS_PROBE]
    alike: dict[tuple[str, ...], list[Job]] = {}
    for part in reversed(parts):
        alike.setdefault(part.kinds(by_seed), []).append(part.job)
    options = [(kinds, shares_of(jobs, among)) for kinds, jobs in alike.items()]
    return max(
        ((kinds, shares) for kinds, shares in options if shares),
        key=lambda option: (sum(map(bool, option[0])), len(seeds_of(option[1]))),
    )[1]


def _input(
    shares: Sequence[Share],
    parts: Sequence[_Part],
    distances: _Part | None,
    note: str,
    families: Sequence[Family],
    settings: AnalysisSettings,
    errors: ErrorLog,
) -> RunInput:
    """Some seeds as the analysis takes them. `parts` are their shares' records."""
    seeds, config = seeds_of(shares), parts[-1].job.config
    kept = side_by_side(shares, (part.kept for part in parts))
    steps, outcome = (
        side_by_side(shares, (part.progress[name] for part in parts))
        for name in ("step", "outcome")
    )
    present, absent, notes = {}, {}, {}
    for name in parts[0].outputs:
        sources = [distances] if name == ALL_SEEDS_PROBE and distances else parts
        outputs = [part.outputs[name] for part in sources]
        notes[name] = join_notes(*(part.notes.get(name) for part in sources), note)
        if absence := next((each for each in outputs if isinstance(each, Unavailable)), None):
            absent[name] = absence
        elif len(set(outputs)) > 1:
            absent[name] = Unavailable(Status.NOT_APPLICABLE, _NOT_ALIKE.format(name))
        elif name != ALL_SEEDS_PROBE:
            present[name] = joined_arrays(name, shares, kept)
        elif set(seeds) <= set(compared_seeds(sources[0].job)):
            present[name] = distances_among(sources[0].job, seeds)
    along = {}
    for name in [name for name in present if name + ALONG_SUFFIX in notes]:
        if absence := absent.get(curve := name + ALONG_SUFFIX):
            notes[name] = join_notes(notes[name], f"It has no curve along training. {absence}")
            continue
        along[name] = present.pop(curve)
        if (remark := notes[curve]) not in notes[name]:
            notes[name] = join_notes(notes[name], f"Its curve: {remark}")
    facts, numbers = replace(parts[-1].job.facts, seeds=len(seeds)), np.array(seeds)
    probes = ProbeOutputs(present, absent)
    record = Record(facts, kept, numbers[kept], steps[kept], probes, config.data.name)
    reached = (outcome == Outcome.REACHED_LOSS) | (config.train.stop_loss is None)
    return RunInput(record, numbers, reached, families, settings, notes, errors.add, along)
