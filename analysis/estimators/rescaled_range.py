"""The simplified rescaled-range (R/S) estimate of the Hurst exponent, as in the hurst package.

The windows of all sizes share one binary tree of partial minima, maxima and sums. That is 2.5 to 5
times as fast as reducing the series anew for each size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..arrays import Array

MIN_LENGTH = 100


def rescaled_range(steps: Array, path: Array | None = None) -> Array:
    """H for each column of `steps` (time, series), or NaN if all windows of some size are flat.

    Give `path` (time + 1, series) if the series is a path and `steps` are its differences. The
    series is cut into windows of about 10, 10^1.25, 10^1.5, … values, and of its whole length.
    In a window, R is the path's range and S the steps' standard deviation. H is the slope of
    log mean(R/S) against log size, leaving out windows where R or S is 0.

    The bulk of the arithmetic is in the series' own precision, so each column must be scaled to
    magnitudes of about 1. Windows where that loses digits are done again in float64.
    """
    plan = _plan(len(steps), path is not None)
    walk = _running_sum(steps) if path is None else path
    tree = np.empty((2 * len(walk), walk.shape[1]), dtype=walk.dtype)
    tree[: len(walk)] = walk
    extent = plan.points.reduce(np.maximum, -np.inf, tree)
    extent -= plan.points.reduce(np.minimum, np.inf, tree)
    np.square(steps, out=tree[: len(steps)], dtype=walk.dtype)
    squares = plan.steps.reduce(np.add, 0, tree[:-2])

    span = plan.span[:, None].astype(walk.dtype)
    scatter = squares - np.square(walk[plan.start + plan.span] - walk[plan.start]) / span
    ratio = extent * np.sqrt((span - 1) / scatter)

    # Digits go to cancellation where the steps share a drift, to underflow where they are tiny,
    # and to a running sum's rounding where the whole path's range dwarfs them.
    doubtful = scatter < squares / (4 if walk.dtype == np.float32 else 100)
    doubtful |= squares < (np.square(1e-7 * extent[-1]) if path is None else 1e-30)
    moving = (squares if path is None else extent) > 0
    ratio[~moving] = 0
    _recompute_exactly(ratio, doubtful & moving, plan, steps, path)

    totals = plan.by_size @ ratio.astype(np.float64)
    return plan.slope @ np.log(totals / (plan.by_size @ (ratio > 0).astype(np.float64)))


class Windows:
    """Windows of time, each written as the few aligned power-of-two blocks that tile it.

    The tree is one array. Its first rows are the series, then come the pairs, the pairs of pairs
    and so on. Its last row is neutral, and pads the windows that have fewer blocks than others.
    Each group of windows has an array (blocks, windows) of rows in the tree.
    """

    def __init__(self, length: int, starts: Sequence[Array], sizes: Sequence[int]) -> None:
        """For series of this length, a group of windows [start, start + size) for each size."""
        pairs = zip(starts, sizes, strict=True)
        self.groups = [_blocks(length, start, start + size) for start, size in pairs]

    def reduce(self, operation: np.ufunc, neutral: float, tree: Array) -> Array:
        """`operation` over each window, shaped (windows, series), group after group.

        `tree` is (2·time, series) with the series in its first half. The rest is overwritten.
        """
        tree[-1] = neutral
        level, count = 0, len(tree) // 2
        while count > 1:
            above, pairs = level + count, count // 2
            blocks = tree[level : level + 2 * pairs]
            operation(blocks[::2], blocks[1::2], out=tree[above : above + pairs])
            level, count = above, pairs
        return np.concatenate([operation.reduce(tree.take(rows, axis=0)) for rows in self.groups])


@dataclass(frozen=True)
class _Plan:
    """All that depends only on the series' length and kind. Windows are listed size by size."""

    start: Array  # (windows,) each window's first step
    span: Array  # (windows,) its number of steps
    by_size: Array  # (sizes, windows), 1 where a window has that size
    slope: Array  # (sizes,) least-squares weights that turn log R/S into H
    points: Windows
    steps: Windows


def _recompute_exactly(
    ratio: Array, chosen: Array, plan: _Plan, steps: Array, path: Array | None
) -> None:
    """Overwrite the chosen entries of `ratio` (windows, series) with R/S by its definition.

    With one window a row, `std` rounds as it does in the hurst package. So both agree even on
    whether a run of equal steps has S = 0.
    """
    windows, columns = np.divmod(np.flatnonzero(chosen), chosen.shape[1])
    for span in set(plan.span[windows].tolist()):
        same = plan.span[windows] == span
        window, column = windows[same], columns[same]
        times = plan.start[window, None] + np.arange(span + 1)
        if path is None:
            increments = steps[times[:, :-1], column[:, None]].astype(np.float64)
            walk = np.pad(increments, ((0, 0), (1, 0))).cumsum(axis=1)
        else:
            walk = path[times, column[:, None]].astype(np.float64)
            increments = np.diff(walk, axis=1)
        deviation = increments.std(axis=1, ddof=1)
        ratio[window, column] = np.where(deviation > 0, np.ptp(walk, axis=1) / deviation, 0)


def _running_sum(steps: Array, block: int = 16) -> Array:
    """The float64 path from 0, in blocks of rows: `cumsum` down columns is ten times slower."""
    length, series = len(steps) + 1, steps.shape[1]
    blocks = np.zeros((-(-length // block), block, series))
    walk = blocks.reshape(-1, series)[:length]
    walk[1:] = steps
    for row in range(1, block):
        blocks[:, row] += blocks[:, row - 1]
    blocks[1:] += blocks[:-1, -1:].cumsum(axis=0)
    return walk


@lru_cache(maxsize=8)
def _plan(steps: int, is_path: bool) -> _Plan:
    length = steps + is_path
    sizes = [int(10**power) for power in np.arange(1, math.log10(length - 1), 0.25)] + [length]
    starts = [size * np.arange(length // size) for size in sizes]
    counts = [len(start) for start in starts]
    # A window of a path has one step fewer than it has values.
    spans = [size - is_path for size in sizes]
    log_sizes = np.log(sizes) - np.log(sizes).mean()
    return _Plan(
        start=np.concatenate(starts),
        span=np.repeat(spans, counts),
        by_size=np.repeat(np.eye(len(sizes)), counts, axis=1),
        slope=log_sizes / (log_sizes @ log_sizes),
        points=Windows(steps + 1, starts, [span + 1 for span in spans]),
        steps=Windows(steps, starts, spans),
    )


def _blocks(length: int, start: Array, stop: Array) -> Array:
    """The tree's rows that tile each window [start, stop), shaped (blocks, windows)."""
    neutral = 2 * length - 1
    found = []
    level, count = 0, length
    while (start < stop).any():
        # A block at either end whose sibling lies outside the window is taken at this level.
        found.append(np.where((start < stop) & (start % 2 == 1), level + start, neutral))
        found.append(np.where((start < stop) & (stop % 2 == 1), level + stop - 1, neutral))
        start, stop = (start + 1) // 2, stop // 2
        level, count = level + count, count // 2
    rows = np.sort(found, axis=0)
    return rows[(rows != neutral).any(axis=1)]
