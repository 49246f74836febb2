"""The shift, scale and limits that standardize examples. They come from the pool alone.

A run's id depends on whether the limits act, so this module must not import torch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .examples import Examples
from .preprocess import fixed_subset

# How far from 0 a standardized column may reach, and how far one that is nearly constant may.
_LIMIT, _NARROW_LIMIT = 50, 5
# A column is nearly constant if the middle half of its values spans less than this share of its
# standard deviation, which then measures how rare the other values are and not how large.
_NARROW = 0.1
# A nearly constant column keeps the plain standardization if its pool stays within this reach.
_NARROW_REACH = 10
_QUARTILE_ROWS = 2_000
_CHUNK_VALUES = 2**18


@dataclass(frozen=True)
class Scaling:
    """x ↦ (x − mean)/scale, cut off at ±limit. Each array broadcasts to one example.

    `limit` is None unless `limited` is more than 0. That counts the columns which come out
    otherwise than by their mean and standard deviation.
    """

    mean: np.ndarray
    scale: np.ndarray
    limit: np.ndarray | None = None
    limited: int = 0

    def apply(self, x: np.ndarray) -> np.ndarray:
        """As float32."""
        out = np.empty(x.shape, dtype=np.float32)
        for rows in _chunks(x):
            chunk = (x[rows] - self.mean) / self.scale
            out[rows] = chunk if self.limit is None else chunk.clip(-self.limit, self.limit)
        return out


@lru_cache(maxsize=4)
def input_scaling(examples: Examples, n_test: int, standardize: bool) -> Scaling:
    """The scaling of the inputs, from the whole pool."""
    x_test = examples.x_test[fixed_subset(len(examples.x_test), n_test)]
    return scaling_of(examples.x, x_test, examples.indicators, standardize)


def scaling_of(x: np.ndarray, others: np.ndarray, indicators: int, standardize: bool) -> Scaling:
    """From `x`, for it and for `others`. Only the columns of two-dimensional data have limits."""
    if not standardize or x.ndim != 2:
        return plain_scaling(x, standardize)
    return _column_scaling(x, others, indicators)


def plain_scaling(x: np.ndarray, standardize: bool) -> Scaling:
    """By the mean and standard deviation. What is constant keeps the scale 1.

    Images are standardized per channel, columns one by one, and other arrays as a whole.
    """
    axes = {2: (0,), 4: (0, 2, 3)}.get(x.ndim, tuple(range(x.ndim)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not standardize:
        return Scaling(np.zeros(shape[1:]), np.ones(shape[1:]))
    # Sums about one of the values lose no digits to a large mean, and are zero for a constant.
    origin = x[tuple(slice(size) for size in shape)].astype(np.float64)
    total, squares = np.zeros(shape), np.zeros(shape)
    for rows in _chunks(x):
        chunk = x[rows] - origin
        total += chunk.sum(axes, keepdims=True)
        squares += np.square(chunk, out=chunk).sum(axes, keepdims=True)
    count = x.size // origin.size
    variance = squares / count - (total / count) ** 2
    return Scaling((origin + total / count)[0], np.sqrt(np.where(variance > 0, variance, 1))[0])


def _column_scaling(x: np.ndarray, x_test: np.ndarray, indicators: int) -> Scaling:
    """For a pool `x` (examples, columns), whose last `indicators` columns stay as they are.

    A pixel that is lit in one image of 60,000 lies 245 deviations from its mean, and a test image
    can lie further out still. So a column's scale grows until the pool fits within its limit, and
    test values beyond the limit are cut off there. A column that is constant in the pool is 0
    throughout, since no weight on it was trained. `x_test` serves only to count `limited`.
    """
    plain = plain_scaling(x, standardize=True)
    mean, scale = plain.mean, plain.scale
    numeric = np.arange(x.shape[1]) < x.shape[1] - indicators
    mean[~numeric], scale[~numeric] = 0, 1
    reach, test_reach = (
        np.maximum(part.max(0) - mean, mean - part.min(0)) / scale for part in (x, x_test)
    )
    low, high = np.quantile(x[fixed_subset(len(x), _QUARTILE_ROWS)] + 0.0, [0.25, 0.75], axis=0)
    narrow = high - low < _NARROW * scale
    limit = np.select(
        [~numeric, reach == 0, narrow & (reach > _NARROW_REACH), narrow],
        [np.inf, 0, _NARROW_LIMIT, _NARROW_REACH],
        _LIMIT,
    )
    limited = int((np.maximum(reach, test_reach) > limit).sum())
    if not limited:
        return plain
    growth = np.divide(reach, limit, out=np.ones_like(reach), where=reach > limit)
    return Scaling(mean, scale * growth, limit, limited)


def _chunks(x: np.ndarray) -> Iterator[slice]:
    """Stretches of rows small enough that their float64 copies stay in the processor's cache."""
    step = max(1, _CHUNK_VALUES // x[0].size)
    return (slice(start, start + step) for start in range(0, len(x), step))
