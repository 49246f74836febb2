"""The results of one run: each family's own, or the reason that it has none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .arrays import Array
from .record import Facts, Record
from .results import Family, Measure, Result, join_notes, not_applicable, where_available
from .settings import AnalysisSettings
from .status import Status


@dataclass(frozen=True)
class RunInput:
    """One run of a study.

    `seeds` and `reached_stop` cover all its seeds, diverged or not. `probe_notes` hold what a
    reader must know about a probe's output. `on_error` is told the name of a family that raised and
    its exception, and returns the note for that family's rows.
    """

    record: Record
    seeds: Array
    reached_stop: Array
    families: Sequence[Family]
    settings: AnalysisSettings
    probe_notes: Mapping[str, str]
    on_error: Callable[[str, Exception], str] | None = None


def results_of(run: RunInput) -> list[tuple[Measure, Result]]:
    """Each measure and variant once. Where two families offer one, a number beats none."""
    found: dict[tuple[str, str], tuple[Measure, Result]] = {}
    for family in run.families:
        measures = {measure.name: measure for measure in family.measures}
        for result in _guarded_results(family, run):
            key = result.measure, result.variant
            if key not in found or found[key][1].values is None:
                found[key] = measures[result.measure], result
    return list(found.values())


def _guarded_results(family: Family, run: RunInput) -> list[Result]:
    """An exception in one family costs only its own rows."""
    try:
        results = _family_results(family, run)
        for result in results:
            _check(result, family, int(run.record.kept.sum()))
    except Exception as error:
        if run.on_error is None:
            raise
        note = run.on_error(family.name, error)
        names = _names(family, run.record.facts)
        return [Result(name, None, status=Status.FAILED, note=note) for name in names]
    return results


def _check(result: Result, family: Family, seeds: int) -> None:
    """Raise an error for a result that would fail later, among the rows of other families."""
    if all(result.measure != measure.name for measure in family.measures):
        raise ValueError(f"{result.measure} is not among the family's measures")
    shape = (seeds,) if result.steps is None else (seeds, len(result.steps))
    if result.values is not None and np.shape(result.values) not in (shape, ()):
        raise ValueError(f"{result.measure} has the shape {np.shape(result.values)}, not {shape}")


def _family_results(family: Family, run: RunInput) -> list[Result]:
    record, names = run.record, _names(family, run.record.facts)
    if obstacle := family.obstacle(record.facts):
        return [not_applicable(name, obstacle) for name in names]
    if not record.kept.any():
        note = "Every seed diverged. Lower optimizer.lr."
        return [Result(name, None, status=Status.DIVERGED, note=note) for name in names]
    probes = family.probes(record.facts)
    note = join_notes(*(run.probe_notes.get(probe) for probe in probes))
    with np.errstate(all="ignore"):  # what is not finite gets a status below
        results = where_available(lambda: family.compute(record, run.settings), names)
    return [replace(result, note=join_notes(result.note, note)) for result in results]


def _names(family: Family, facts: Facts) -> list[str]:
    """The measures that get a row when a family has no numbers."""
    absent = set() if facts.task == "classification" else {"train_error", "test_error", "error_gap"}
    if facts.stop_loss is None:
        absent.add("epochs_trained")
    return [measure.name for measure in family.measures if measure.name not in absent]
