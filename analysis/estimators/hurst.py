"""Hurst exponents of many series at once, each with a status, and a test of their median.

The test compares the median with that of surrogates: copies of the series without their memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, as_float64
from ..status import Status
from . import rescaled_range
from .fbm import noise_autocovariance

KINDS = ("increments", "path")
MIN_LENGTH = {"whittle": 64, "rescaled_range": rescaled_range.MIN_LENGTH}

# The range in which Whittle's estimate is sought.
_LOWEST, _HIGHEST = 0.01, 0.99
# The candidates are H = ½ + ½·sin(angle) at even angles. They crowd towards 0 and 1, where the
# likelihood changes fastest.
_ANGLES = np.linspace(np.arcsin(2 * _LOWEST - 1), np.arcsin(2 * _HIGHEST - 1), 64)
# Series go through in chunks of this many values, so that the work stays in the cache.
_CHUNK_VALUES = 2**18
# How many standard errors from 0 a mean of increments must lie to count as a drift.
_DRIFT = 3
_DRIFTS = (
    "the increments have a mean other than 0, which the rescaled range takes for memory: "
    "subtract it, or use whittle"
)
_NO_ESTIMATE = {
    "whittle": f"the best fit is at the edge of the search range [{_LOWEST}, {_HIGHEST}]: "
    "the series has a trend, or is not of the given kind",
    "rescaled_range": "at some window size, the series is constant in every window",
}

# The significance level of the test against surrogates.
LEVEL = 0.01

# From series (time, series) and one random draw (time,), to series with no memory.
Surrogate = Callable[[Array, Array], Array]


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
    value, flags, least = np.full(count, np.nan), np.zeros((3, count), bool), MIN_LENGTH[method]
    if length >= least:
        width = max(1, _CHUNK_VALUES // length // 16 * 16)
        # glibc hands each chunk's scratch arrays back to the system, and faults them in again,
        # until it has seen a larger block freed. That would take up to three times as long.
        np.empty(8 * _CHUNK_VALUES)
        # Bad series run along as NaN, which costs less than taking them out, and get a status.
        with np.errstate(all="ignore"):
            for start in range(0, count, width):
                part = slice(start, start + width)
                value[part], flags[:, part] = _estimate(columns[:, part], kind, method)
    non_finite, constant, drifts = flags
    short = f"the series has {length} values, and {method} needs {least}"
    # A series gets the status and the reason of the first case that holds for it.
    holds, statuses, reasons = zip(
        (np.full(count, length < least), Status.NOT_APPLICABLE, short),
        (non_finite, Status.DIVERGED, "the series has non-finite values"),
        (constant, Status.NOT_APPLICABLE, "the series has constant increments"),
        (~np.isfinite(value), Status.FAILED, _NO_ESTIMATE[method]),
        ((value <= 0) | (value >= 1), Status.FAILED, "the estimate lies outside (0, 1)"),
        (drifts, Status.NOT_APPLICABLE, _DRIFTS),
        (np.full(count, True), Status.OK, ""),
        strict=True,
    )
    case = np.argmax(holds, axis=0)
    fields = value, np.array(statuses, str)[case], np.array(reasons, object)[case], constant
    return HurstEstimate(*(field.reshape(values.shape[1:]) for field in fields))


def shuffle_time(series: Array, order: Array) -> Array:
    return series[order]


def flip_signs(series: Array, signs: Array) -> Array:
    """A surrogate for noise that is symmetric about 0. It keeps bursts and decay in its size.

    Those widen the scatter of an estimate, so shuffled time would give a null that is too narrow.
    """
    return series * signs[:, None]


class MedianHurst(NamedTuple):
    """Of each seed. A median is over the series with an exponent, and NaN if there is none."""

    median: Array  # (seeds,)
    shuffled: Array  # (seeds, surrogates)
    constant: Array  # (seeds,) the number of constant series
    estimated: Array  # (seeds,) the number of series with an exponent


def hurst_with_surrogates(
    series: Array, draws: Array, kind: str, method: str, surrogate: Surrogate = shuffle_time
) -> tuple[Array, Array]:
    """The H of each of `series` (seeds, time, series), and whether it is constant (seeds, series).

    H is (seeds, 1 + surrogates, series), with the series itself first, and NaN where it has none.
    `draws` (seeds, surrogates, time) holds the random order or signs that make each surrogate.
    All series of a seed take the same draw. They come from the same batches, so they are far from
    independent, and only a joint surrogate scatters as their median does.
    """
    exponents = np.empty((len(series), 1 + draws.shape[1], series.shape[2]))
    constant = np.empty((len(series), series.shape[2]), bool)
    for seed, original in enumerate(series):
        for place, draw in enumerate([None, *draws[seed]]):
            estimate = hurst(original if draw is None else surrogate(original, draw), kind, method)
            exponents[seed, place] = np.where(estimate.ok, estimate.value, np.nan)
            if place == 0:
                constant[seed] = estimate.constant
    return exponents, constant


def median_hurst(exponents: Array, constant: Array) -> MedianHurst:
    """Each seed's medians over its series, from the results of `hurst_with_surrogates`."""
    found = ~np.isnan(exponents)
    medians = np.full(exponents.shape[:2], np.nan)
    medians[found.any(2)] = np.nanmedian(exponents[found.any(2)], axis=1)
    return MedianHurst(medians[:, 0], medians[:, 1:], constant.sum(1), found[:, 0].sum(1))


def null_p_value(values: Array, shuffled: Array) -> float:
    """A two-sided paired t test of `values` (seeds,) against their own `shuffled` (seeds, R ≥ 2).

    If order does not matter, a seed's value is one more draw among its shuffles. The mean paired
    difference then has variance s²·(1 + 1/R)/seeds, where s² is the variance among a seed's
    shuffles, pooled with seeds·(R − 1) degrees of freedom. So one seed is enough for a test.
    """
    from scipy.special import stdtr

    complete = np.isfinite(values) & np.isfinite(shuffled).all(1)
    values, shuffled = values[complete], shuffled[complete]
    seeds, shuffles = shuffled.shape
    difference = abs((values - shuffled.mean(1)).mean()) if seeds else 0
    if difference == 0:
        return 1.0
    error = np.sqrt(shuffled.var(1, ddof=1).mean() * (1 + 1 / shuffles) / seeds)
    return float(2 * stdtr(seeds * (shuffles - 1), -difference / error)) if error else 0.0


def _as_array(series: Any) -> Array:
    """`series` as a NumPy array, without a float64 copy of a large float32 one."""
    if hasattr(series, "detach"):
        is_float32 = series.is_floating_point() and series.element_size() == 4
        return series.detach().cpu().numpy() if is_float32 else as_float64(series)
    return np.asarray(series)


def _estimate(chunk: Array, kind: str, method: str) -> tuple[Array, Array]:
    """H for each column of `chunk` (time, series), and three flags: non-finite, constant, drift."""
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
        value, drifts = _whittle(steps), np.zeros_like(constant)
    else:
        value, drifts = rescaled_range.rescaled_range(steps, path), _drifts(steps)
    non_finite = ~np.isfinite(size)
    value[non_finite | constant] = np.nan
    return value, np.stack([non_finite, constant & ~non_finite, drifts])


def _whittle(steps: Array) -> Array:
    """Whittle's H for each column of `steps` (time, series), or NaN at the search range's edge.

    H minimizes Σ I(λ)/f_H(λ) over the Fourier frequencies in (0, π], where I is the periodogram
    and f_H is scaled to a geometric mean of 1, which profiles out the variance. f_H is the noise's
    exact expected periodogram at this length (the debiased Whittle likelihood of Sykulski et al.
    2019). One matrix product tries every candidate, and a parabola refines the best to about 1e-4.

    The arithmetic is float32, so each column must be scaled to magnitudes of about 1.
    """
    # Without its offset the series keeps its digits in float32. Frequency 0 is not used.
    shifted = (steps - steps[0]).astype(np.float32, copy=False)
    # With the default norm, NumPy transforms float32 several times more slowly.
    transform = np.fft.rfft(shifted, axis=0, norm="ortho")[1:]
    periodogram = np.square(transform.real)
    periodogram += np.square(transform.imag)
    misfit = periodogram.T @ _inverse_spectra(len(steps)).T
    best = misfit.argmin(axis=1).clip(1, len(_ANGLES) - 2)
    around = np.take_along_axis(misfit, best[:, None] + np.arange(-1, 2), axis=1)
    left, middle, right = np.log(around.T, dtype=np.float64)
    bend = left - 2 * middle + right
    offset = (left - right) / (2 * bend)
    angle = _ANGLES[best] + offset * (_ANGLES[1] - _ANGLES[0])
    return np.where((bend > 0) & (np.abs(offset) < 1), (1 + np.sin(angle)) / 2, np.nan)


@lru_cache(maxsize=8)
def _inverse_spectra(length: int) -> Array:
    """1/f_H, shaped (candidates, frequencies), for series of this length."""
    # Every frequency but π also stands for its negative, so π has half the weight.
    share = np.where(2 * np.arange(1, length // 2 + 1) == length, 0.5, 1)
    taper = 1 - np.arange(length) / length
    table = np.empty((len(_ANGLES), len(share)), dtype=np.float32)
    for row, hurst in zip(table, (1 + np.sin(_ANGLES)) / 2, strict=True):
        transform = np.fft.rfft(taper * noise_autocovariance(length, hurst))
        spectrum = 2 * transform.real[1:] - 1
        row[:] = share * np.exp(np.average(np.log(spectrum), weights=share)) / spectrum
    return table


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
        share = length ** (2 * np.nan_to_num(_whittle(suspects), nan=0.5) - 2)
        # The variance about the sample's own mean lacks that mean's share of σ².
        variance = suspects.var(0, dtype=np.float64) * share / (1 - share)
        drifts[drifts] = np.abs(suspects.mean(0, dtype=np.float64)) > _DRIFT * np.sqrt(variance)
    return drifts
