"""MERGED: write this module's docstring."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...analysis.wording import counted
from .examples import Examples
from .preprocess import fixed_subset

# MERGED: A data set as training sees it.


@dataclass(frozen=True)
class Dataset:
    """The pool that seeds draw their training sets from, and the test set.

    The tensors are shared between runs, so nothing may change them in place.

    x: (pool, ...) float32, or int64 for tokens. Images are (pool, channels, height, width).
    y: (pool,) int64 for classification, (pool, outputs) float32 for regression.
    classes: the name of each label; empty for regression.
    raw_scale: broadcasts to one example. A difference of x times it is in the data's own units.
    """

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    task: str
    num_outputs: int
    classes: tuple[str, ...]
    raw_scale: Tensor
    description: str

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])


# MERGED: The shift, scale and limits that standardize examples. They come from the pool alone.

# How far from 0 a standardized column may reach, and how far one that is nearly constant may.
LIMIT, NARROW_LIMIT = 50, 5
# A column is nearly constant if the middle half of its values spans less than this share of its
# standard deviation, which then measures how rare the other values are and not how large.
_NARROW = 0.1
# Up to here a rare value does no harm, and its column keeps the plain standardization.
_HARMLESS = 10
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
    if not standardize or examples.x.ndim != 2:
        return plain_scaling(examples.x, standardize)
    x_test = examples.x_test[fixed_subset(len(examples.x_test), n_test)]
    return _column_scaling(examples.x, x_test, examples.indicators)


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
        [~numeric, reach == 0, narrow & (reach > _HARMLESS), narrow],
        [np.inf, 0, NARROW_LIMIT, _HARMLESS],
        LIMIT,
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


# MERGED: From examples in their own units to the tensors that training takes.


def to_dataset(name: str, examples: Examples, n_test: int, standardize: bool) -> Dataset:
    """Cut the test set to `n_test`, and standardize by the pool."""
    x, y, kept = examples.x, examples.y, fixed_subset(len(examples.x_test), n_test)
    x_test, y_test = examples.x_test[kept], examples.y_test[kept]
    notes = list(examples.notes)

    scaling = input_scaling(examples, n_test, standardize)
    if examples.tokens and not standardize:
        inputs = [torch.tensor(part).contiguous() for part in (x, x_test)]
        notes.append("integers kept as tokens (data.standardize=true reads them as numbers)")
    else:
        inputs = [torch.from_numpy(scaling.apply(part)) for part in (x, x_test)]
    if scaling.limited:
        notes.append(
            f"{counted(scaling.limited, 'column')} nearly constant or with far outliers, held "
            "within limits when standardized"
        )

    if examples.classes:
        targets = [torch.tensor(part) for part in (y, y_test)]
    else:
        of_targets = plain_scaling(y, standardize)
        targets = [torch.from_numpy(of_targets.apply(part)) for part in (y, y_test)]
        if standardize:
            notes.append("targets standardized, so losses are in units of their variance")

    return Dataset(
        x=inputs[0],
        y=targets[0],
        x_test=inputs[1],
        y_test=targets[1],
        task=examples.task,
        num_outputs=len(examples.classes) or y.shape[1],
        classes=examples.classes,
        raw_scale=torch.tensor(scaling.scale, dtype=torch.float32),
        description=_describe(name, examples, n_test, notes),
    )


def _describe(name: str, examples: Examples, n_test: int, notes: list[str]) -> str:
    shape, classes = examples.x.shape[1:], examples.classes
    features = counted(shape[0], "feature") if len(shape) == 1 else "×".join(map(str, shape))
    if classes:
        shown = ", ".join(classes[:10]) + (", …" if len(classes) > 10 else "")
        task = f"classification into {len(classes):,} classes ({shown})"
    else:
        task = f"regression on {counted(examples.y.shape[1], 'output')}"
    rows = "rows" if name == "table" else "images" if len(shape) == 3 else "examples"
    pool = len(examples.x)
    size = f"{pool + len(examples.x_test):,} {rows} of {features}"
    parts = [f"{name}: {size}", task, f"{pool:,} in the training pool, {n_test:,} for testing"]
    return " ".join("; ".join(parts + notes).split())
