"""A run's bounds held against what they bound: too small to be true, or too large to be of use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from .bound_kinds import BOUND_KINDS, RISK, BoundKind
from .record import Record
from .results import LARGEST_GAP, STANDARD, Measure, Result, join_notes
from .sampling_error import deviations_of
from .status import Status
from .wording import number, with_error

# A difference of more than this many standard errors is clear.
CLEAR = 2


def judged(results: Sequence[tuple[Measure, Result]], record: Record) -> list[Result]:
    """`results`, in which each bound with a number is `violated`, or has `vacuous` decided.

    Both variants are held against the standard gap. The published one, on clean test labels,
    compares two distributions, so no theorem speaks of it.
    """
    known = {r.measure: r for _, r in results if r.variant == STANDARD and _has_number(r)}
    found = []
    for measure, result in results:
        if measure.bounds and _has_number(result):
            kind = BOUND_KINDS[measure.bounds]
            gap = known.get(measure.target or kind.target)
            if gap and (shortfall := _shortfall(result, kind, gap, record)):
                # A certificate's note makes the claim that has just failed.
                note = join_notes(shortfall, None if measure.bounds == RISK else result.note)
                result = replace(result, status=Status.VIOLATED, note=note, vacuous=False)
            elif result.vacuous is None:
                limit = _vacuous_above(kind, known, record)
                result = replace(result, vacuous=_final(result)[0] > limit)
        found.append(result)
    return found


def _has_number(result: Result) -> bool:
    return result.values is not None and bool(np.isfinite(result.final_values()).any())


def _final(result: Result) -> tuple[float, float]:
    """The last mean, and its standard error or else 0."""
    error = float(result.total_error().flat[-1])
    return float(result.statistics()[0].flat[-1]), 0.0 if np.isnan(error) else error


def _shortfall(bound: Result, kind: BoundKind, gap: Result, record: Record) -> str | None:
    """A sentence, if the bound is clearly below the gap of the seeds that it has a value for."""
    values = np.where(np.isfinite(bound.final_values()), gap.final_values(), np.nan)
    if not np.isfinite(values).any():
        return None
    shared = np.asarray(gap.shared_error).flat[-1]
    if kind.squared:
        shared *= 2 * abs(np.nanmean(values))
        # A measured gap's square is too large, on average, by the variance of its test loss.
        values = values**2 - deviations_of(record, "loss", "test")[:, -1] ** 2 / record.facts.n_test
    mean, error = _final(Result(gap.measure, values, shared_error=shared))
    value, bound_error = _final(bound)
    if not value < mean - CLEAR * np.hypot(error, bound_error):
        return None
    measured = " ± ".join(filter(None, with_error(mean, error)))
    what = f"largest {kind.words}" if gap.measure == LARGEST_GAP else kind.words
    return f"At {number(value)} it is below the {what} of {measured}."


def _vacuous_above(kind: BoundKind, known: Mapping[str, Result], record: Record) -> float:
    if kind.vacuous_above is None:
        return record.facts.chance_error
    if not isinstance(kind.vacuous_above, str):
        return kind.vacuous_above
    # A model that came already trained has no untrained loss to compare with.
    if kind.vacuous_above not in known or not record.facts.steps:
        return np.inf
    untrained = float(known[kind.vacuous_above].statistics()[0][0])
    return untrained**2 if kind.squared else untrained
