"""Hurst exponents of many series at once, each with a status."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from ..arrays import Array, as_float64
from ..status import Status
from . import rescaled_range, whittle

KINDS = ("increments", "path")
MIN_LENGTH = {"whittle": whittle.MIN_LENGTH, "rescaled_range": rescaled_range.MIN_LENGTH}

# Series go through in chunks of this many values, so that the work stays in the cache.
_CHUNK_VALUES = 2**18
# How many standard errors from 0 a mean of increments must lie to count as a drift.
_DRIFT = 3


class _Outcome(IntEnum):
    OK = 0
    SHORT = 1
    CONSTANT = 2
    NON_FINITE = 3
    NO_ESTIMATE = 4
    OUT_OF_RANGE = 5
    DRIFT = 6


@dataclass(frozen=True)
class HurstEstimate:
    """One entry a series. Use a value only where `ok` holds.

    Attributes:
        value: the exponent, or NaN if there is none. An R/S slope is kept whatever its status.
        status: a `Status` string: `not_applicable` for a short or constant series, or for R/S on
            increments whose mean is not 0; `diverged` for a non-finite series; and `failed` if the
            method finds no exponent inside (0, 1).
        reason: why the status is not `ok`, and otherwise empty.
        constant: whether the series was left out for being constant.
    """

    value: Array
    status: Array
    reason: Array
    constant: Array

    @property
    def ok(self) -> Array:
        return np.asarray(self.status == Status.OK.value)


def hurst(series: Any, kind: str = "increments", method: str = "whittle") -> HurstEstimate:
    """Estimate the Hurst exponent H of each series.

    Args:
        series: an array or tensor, (time, series) or (time,). Results have shape (series,) or ().
        kind: "increments" for noise, such as gradients, or "path" for its running sum.
        method: "whittle" fits the spectrum of fractional Gaussian noise. It needs 64 values, and
            from 1,000 it is nearly unbiased with a standard deviation of 0.02. "rescaled_range"
            equals `hurst.compute_Hc` with kind "change" or "random_walk" on the series in float64.
            It needs 100 values, scatters more, and is biased towards ½. It would take a mean of the
            increments for memory, so a series that has one is not `ok`. "whittle" ignores the mean.

    Neither method tests whether a series is fractional noise at all: a trend or a short memory
    also moves H. Compare with the estimate after shuffling time.

    >>> from gapscope.analysis.estimators.fbm import fractional_noise
    >>> round(float(hurst(fractional_noise(1000, 100, hurst=0.8)).value.mean()), 1)
    0.8
    """
    for name, given, choices in (("kind", kind, KINDS), ("method", method, tuple(MIN_LENGTH))):
        if given not in choices:
            raise ValueError(f"Unknown {name} {given!r}. Choose from: {', '.join(choices)}.")
    values = _as_array(series)
    if values.ndim not in (1, 2):
        raise ValueError(f"series must have shape (time, series) or (time,), not {values.shape}.")
    columns = values if values.ndim == 2 else values[:, None]
    length, count = columns.shape
    value, outcome = np.full(count, np.nan), np.full(count, _Outcome.SHORT)
    if length >= MIN_LENGTH[method]:
        width = max(1, _CHUNK_VALUES // length // 16 * 16)
        # glibc hands each chunk's scratch arrays back to the system, and faults them in again,
        # until it has seen a larger block freed. That would take up to three times as long.
        np.empty(8 * _CHUNK_VALUES)
        # Bad series run along as NaN, which costs less than taking them out, and get a status.
        with np.errstate(all="ignore"):
            for start in range(0, count, width):
                part = slice(start, start + width)
                value[part], outcome[part] = _estimate(columns[:, part], kind, method)
    fields = (value, *_explain(outcome, length, method), outcome == _Outcome.CONSTANT)
    return HurstEstimate(*(field.reshape(values.shape[1:]) for field in fields))


def _as_array(series: Any) -> Array:
    """`series` as a NumPy array, without a float64 copy of a large float32 one."""
    if hasattr(series, "detach"):
        is_float32 = series.is_floating_point() and series.element_size() == 4
        return series.detach().cpu().numpy() if is_float32 else as_float64(series)
    return np.asarray(series)


def _estimate(chunk: Array, kind: str, method: str) -> tuple[Array, Array]:
    """The value and the outcome for each column of `chunk` (time, series)."""
    chunk = np.array(chunk, np.float32 if chunk.dtype == np.float32 else np.float64, order="C")
    precision = np.finfo(chunk.dtype)
    low, high = chunk.min(axis=0), chunk.max(axis=0)
    size = np.maximum(-low, high)
    # Scaling keeps squares from overflow and underflow, and a power of two changes no digit.
    exponent = np.frexp(size)[1].clip(min=precision.minexp)
    chunk *= np.ldexp(np.ones_like(size), -exponent)
    if kind == "path":
        path, steps = chunk, np.diff(chunk, axis=0)
        # The steps of a straight line differ by rounding alone.
        constant = np.ptp(steps, axis=0) <= 2 * precision.eps
    else:
        path, steps = None, chunk
        constant = low == high
    if method == "whittle":
        value, drifts = whittle.whittle(steps), np.zeros_like(constant)
    else:
        value, drifts = rescaled_range.rescaled_range(steps, path), _drifts(steps)
    non_finite = ~np.isfinite(size)
    value[non_finite | constant] = np.nan
    faults = {
        _Outcome.NON_FINITE: non_finite,
        _Outcome.CONSTANT: constant,
        _Outcome.NO_ESTIMATE: ~np.isfinite(value),
        _Outcome.OUT_OF_RANGE: (value <= 0) | (value >= 1),
        _Outcome.DRIFT: drifts,
    }
    return value, np.select(list(faults.values()), list(faults), _Outcome.OK)


def _drifts(steps: Array, blocks: int = 16) -> Array:
    """Whether the mean of each column of `steps` (time, series) is too large for noise about 0.

    The mean of n values of fractional noise has the deviation σ·n^(H−1), so long memory alone
    gives a large one. H is Whittle's, which ignores the mean. It is fitted only where the sums of
    a few blocks of time lean to one side.
    """
    length = len(steps)
    sums = steps[: length - length % blocks].reshape(blocks, length // blocks, -1).sum(1)
    drifts = np.abs(sums.mean(0)) > 2 * sums.std(0, ddof=1) / np.sqrt(blocks)
    if drifts.any():
        suspects = steps[:, drifts]
        share = length ** (2 * np.nan_to_num(whittle.whittle(suspects), nan=0.5) - 2)
        # The variance about the sample's own mean lacks that mean's share of σ².
        variance = suspects.var(0, dtype=np.float64) * share / (1 - share)
        drifts[drifts] = np.abs(suspects.mean(0, dtype=np.float64)) > _DRIFT * np.sqrt(variance)
    return drifts


def _explain(outcome: Array, length: int, method: str) -> tuple[Array, Array]:
    """The status and the reason for each outcome."""
    no_estimate = {
        "whittle": (
            f"the best fit is at the edge of the search range [{whittle.LOWEST}, {whittle.HIGHEST}]"
            ": the series has a trend, or is not of the given kind"
        ),
        "rescaled_range": "at some window size, the series is constant in every window",
    }
    meaning = {
        _Outcome.OK: (Status.OK, ""),
        _Outcome.SHORT: (
            Status.NOT_APPLICABLE,
            f"the series has {length} values, and {method} needs {MIN_LENGTH[method]}",
        ),
        _Outcome.CONSTANT: (Status.NOT_APPLICABLE, "the series has constant increments"),
        _Outcome.NON_FINITE: (Status.DIVERGED, "the series has non-finite values"),
        _Outcome.NO_ESTIMATE: (Status.FAILED, no_estimate[method]),
        _Outcome.OUT_OF_RANGE: (Status.FAILED, "the estimate lies outside (0, 1)"),
        _Outcome.DRIFT: (
            Status.NOT_APPLICABLE,
            "the increments have a mean other than 0, which the rescaled range takes for memory: "
            "subtract it, or use whittle",
        ),
    }
    statuses, reasons = zip(*(meaning[each] for each in _Outcome), strict=True)
    return np.array(statuses, dtype=str)[outcome], np.array(reasons, dtype=object)[outcome]
