"""The stability index α of Mohammadi et al. 2015, from how sums of blocks grow."""

import numpy as np

from ..arrays import Array

BLOCK_SIZES = (2, 4, 8, 16, 32)
_TINY = 2.2e-16


def tail_index(series: Array) -> Array:
    """α of each centred series in `series` (..., time), as a median over the block sizes k.

    With Y the sums of k consecutive values X, 1/α = (mean ln|Y| − mean ln|X|)/ln k. It is not
    clipped at 2, it is infinite where the sums do not grow, and NaN for a series of zeros.
    """
    length = series.shape[-1] // BLOCK_SIZES[-1] * BLOCK_SIZES[-1]
    if length == 0:
        raise ValueError(f"A tail index needs {BLOCK_SIZES[-1]} values, not {series.shape[-1]}.")
    sums = np.asarray(series[..., -length:], np.float64)
    moving, single, inverses = sums.any(-1), _mean_log(sums), []
    for size in BLOCK_SIZES:
        sums = sums[..., ::2] + sums[..., 1::2]
        inverses.append((_mean_log(sums) - single) / np.log(size))
    with np.errstate(divide="ignore"):
        return np.where(moving, 1 / np.maximum(np.median(inverses, axis=0), 0), np.nan)


def increment_index(increments: Array) -> Array:
    """`tail_index` of `increments` (..., time) less their median, which is robust to outliers."""
    increments = np.asarray(increments, np.float64)
    return tail_index(increments - np.median(increments, axis=-1, keepdims=True))


def iterate_index(increments: Array) -> Array:
    """`tail_index` of their running sum less its mean, as Simsekli et al. 2020 feed it.

    Neighbouring iterates are nearly equal, so it reads about 1 whatever the noise.
    """
    path = np.cumsum(increments, axis=-1, dtype=np.float64)
    return tail_index(path - path.mean(-1, keepdims=True))


def _mean_log(values: Array) -> Array:
    return np.log(np.abs(values) + _TINY).mean(-1)
