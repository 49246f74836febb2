"""A run's bounds held against what they bound: too small to be true, or too large to be of use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .record import Record
from .results import LARGEST_GAP, STANDARD, Measure, Result, join_notes
from .sampling_error import deviations_of
from .status import Status
from .wording import number, with_error

# What each kind of bound bounds, in words.
BOUNDED = {"loss": "loss gap", "error": "error gap", "squared_loss": "mean squared loss gap"}
# A difference of more than this many standard errors is clear.
CLEAR = 2


def gap_of(kind: str) -> str:
    """The measure that a kind of bound is set beside."""
    return "error_gap" if kind == "error" else "loss_gap"


def judged(results: Sequence[tuple[Measure, Result]], record: Record) -> list[Result]:
    """`results`, in which each bound with a number is `violated`, or has `vacuous` decided.

    Both variants are held against the standard gap. The published one, on clean test labels,
    compares two distributions, so no theorem speaks of it.
    """
    known = {r.measure: r for _, r in results if r.variant == STANDARD and _has_number(r)}
    found = []
    for measure, result in results:
        kind = measure.bounds
        if kind and _has_number(result):
            gap = known.get(LARGEST_GAP if measure.uniform else gap_of(kind))
            if gap and (shortfall := _shortfall(result, kind, gap, record)):
                note = join_notes(shortfall, result.note)
                result = replace(result, status=Status.VIOLATED, note=note, vacuous=False)
            elif result.vacuous is None:
                limit = _vacuous_above(kind, known.get("test_loss"), record)
                result = replace(result, vacuous=_final(result)[0] > limit)
        found.append(result)
    return found


def _has_number(result: Result) -> bool:
    return result.values is not None and bool(np.isfinite(result.final_values()).any())


def _final(result: Result) -> tuple[float, float]:
    """The last mean, and its standard error or else 0."""
    error = float(result.total_error().flat[-1])
    return float(result.statistics()[0].flat[-1]), 0.0 if np.isnan(error) else error


def _shortfall(bound: Result, kind: str, gap: Result, record: Record) -> str | None:
    """A sentence, if the bound is clearly below the gap of the seeds that it has a value for."""
    values = np.where(np.isfinite(bound.final_values()), gap.final_values(), np.nan)
    if not np.isfinite(values).any():
        return None
    shared = np.asarray(gap.shared_error).flat[-1]
    if kind == "squared_loss":
        shared *= 2 * abs(np.nanmean(values))
        # A measured gap's square is too large, on average, by the variance of its test loss.
        values = values**2 - deviations_of(record, "loss", "test")[:, -1] ** 2 / record.facts.n_test
    mean, error = _final(Result(gap.measure, values, shared_error=shared))
    value, own_error = _final(bound)
    if not value < mean - CLEAR * np.hypot(error, own_error):
        return None
    measured = " ± ".join(filter(None, with_error(mean, error)))
    what = "largest " * (gap.measure == LARGEST_GAP) + BOUNDED[kind]
    return f"At {number(value)} it is below the {what} of {measured}."


def _vacuous_above(kind: str, test_loss: Result | None, record: Record) -> float:
    if kind == "error":
        return 1.0
    # A model that came already trained has no untrained loss to compare with.
    if test_loss is None or not record.facts.steps:
        return np.inf
    return float(test_loss.statistics()[0][0]) ** (2 if kind == "squared_loss" else 1)
