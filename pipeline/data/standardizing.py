"""From examples in their own units to the tensors that training takes."""

from collections.abc import Iterator

import numpy as np
import torch

from ...analysis.wording import counted
from .dataset import Dataset
from .examples import Examples
from .splitting import fixed_order

_CHUNK_VALUES = 2**18


def to_dataset(name: str, examples: Examples, n_test: int, standardize: bool) -> Dataset:
    """Cut the test set to `n_test`, and standardize by the pool's mean and standard deviation.

    Images are standardized per channel, columns one by one, and other arrays as a whole.
    """
    x, y, x_test, y_test = examples.x, examples.y, examples.x_test, examples.y_test
    if n_test < len(x_test):
        kept = np.sort(fixed_order(len(x_test))[:n_test])
        x_test, y_test = x_test[kept], y_test[kept]
    notes = list(examples.notes)

    mean, scale = _moments(x, standardize)
    if examples.indicators:
        mean[-examples.indicators :], scale[-examples.indicators :] = 0, 1
    if examples.tokens and not standardize:
        inputs = [torch.tensor(part).contiguous() for part in (x, x_test)]
        notes.append("integers kept as tokens (data.standardize=true reads them as numbers)")
    else:
        inputs = [_scaled(part, mean, scale) for part in (x, x_test)]

    if examples.classes:
        targets = [torch.tensor(part) for part in (y, y_test)]
    else:
        moments = _moments(y, standardize)
        targets = [_scaled(part, *moments) for part in (y, y_test)]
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
        raw_scale=torch.tensor(scale, dtype=torch.float32),
        description=_describe(name, examples, n_test, notes),
    )


def _chunks(x: np.ndarray) -> Iterator[slice]:
    """Stretches of rows small enough that their float64 copies stay in the processor's cache."""
    step = max(1, _CHUNK_VALUES // x[0].size)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _moments(x: np.ndarray, standardize: bool) -> tuple[np.ndarray, np.ndarray]:
    """A mean and a scale that broadcast to one example. What is constant keeps the scale 1."""
    axes = {2: (0,), 4: (0, 2, 3)}.get(x.ndim, tuple(range(x.ndim)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not standardize:
        return np.zeros(shape[1:]), np.ones(shape[1:])
    # Sums about one of the values lose no digits to a large mean, and are zero for a constant.
    origin = x[tuple(slice(size) for size in shape)].astype(np.float64)
    total, squares = np.zeros(shape), np.zeros(shape)
    for rows in _chunks(x):
        chunk = x[rows] - origin
        total += chunk.sum(axes, keepdims=True)
        squares += np.square(chunk, out=chunk).sum(axes, keepdims=True)
    count = x.size // origin.size
    variance = squares / count - (total / count) ** 2
    return (origin + total / count)[0], np.sqrt(np.where(variance > 0, variance, 1))[0]


def _scaled(x: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> torch.Tensor:
    out = np.empty(x.shape, dtype=np.float32)
    for rows in _chunks(x):
        np.divide(x[rows] - mean, scale, out=out[rows], casting="same_kind")
    return torch.from_numpy(out)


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
