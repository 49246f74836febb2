"""The median Hurst exponent of many series, and whether it differs from that of no memory.

The null comes from surrogates: copies of the series from which the memory has been removed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from .hurst_exponent import hurst

LEVEL = 0.01

# From series (time, series) and one random draw (time,), to series with no memory.
Surrogate = Callable[[Array, Array], Array]


def shuffle_time(series: Array, order: Array) -> Array:
    return series[order]


def flip_signs(series: Array, signs: Array) -> Array:
    """For noise that is symmetric about 0. It keeps the bursts and decay of the noise's size.

    Those widen the scatter of an estimate, so shuffled time would give a null that is too narrow.
    """
    return series * signs[:, None]


class MedianHurst(NamedTuple):
    """Of each seed. A median is over the series with an exponent, and NaN if there is none."""

    median: Array  # (seeds,)
    shuffled: Array  # (seeds, surrogates)
    constant: Array  # (seeds,) the number of constant series
    estimated: Array  # (seeds,) the number of series with an exponent


def median_hurst(
    series: Array, draws: Array, kind: str, method: str, surrogate: Surrogate = shuffle_time
) -> MedianHurst:
    """For `series` (seeds, time, series), and for each of `draws` (seeds, surrogates, time).

    All series of a seed take the same draw. They come from the same batches, so they are far from
    independent, and only a joint surrogate scatters as the median itself does.
    """
    medians = np.full((len(series), 1 + draws.shape[1]), np.nan)
    constant, estimated = np.zeros((2, len(series)), np.int64)
    for seed, own in enumerate(series):
        for place, draw in enumerate([None, *draws[seed]]):
            estimate = hurst(own if draw is None else surrogate(own, draw), kind, method)
            values = estimate.value[estimate.ok]
            if len(values):
                medians[seed, place] = np.median(values)
            if place == 0:
                constant[seed], estimated[seed] = estimate.constant.sum(), len(values)
    return MedianHurst(medians[:, 0], medians[:, 1:], constant, estimated)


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
