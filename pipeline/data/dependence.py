"""How a target follows a single column: not at all, somewhat, or so closely as to be given away.

A (rows,) `target` of integers holds class numbers, which have no order. Floats are a quantity.
"""

import itertools
import math

import numpy as np

from ...analysis.wording import listed
from .preprocess import fixed_order

# By name, each (rows,) with NaN for an empty cell. A Series for each is slow in a wide table.
Columns = dict[str, np.ndarray]
_SAMPLE_ROWS = 1_000
# For a copy of the target. Wider arrays are not put together from columns by hand.
MOST_COLUMNS_SEARCHED = 1_000


def leak_notes(columns: Columns, y: np.ndarray, remedy: str) -> list[str]:
    """The notice on columns that tell the target `y`: (rows,) labels or (rows, outputs) numbers."""
    rows = fixed_order(len(y))[:_SAMPLE_ROWS]
    targets = y[rows].reshape(len(rows), -1).T
    names = [
        name
        for name, column in columns.items()
        if any(is_sorted_along(column[rows], target) for target in targets)
    ]
    marks = [name for name in _one_hot_columns(columns, y, rows) if name not in names]
    sources = [f"{listed(names)} alone, as from a copy"] if names else []
    sources += [f"{listed(marks)}, as from a one-hot copy"] if marks else []
    if not sources:
        return []
    return [
        f"the target can be read off {' of it, or off '.join(sources)} of it, so expect almost "
        f"no error and no gap ({remedy})"
    ]


def _one_hot_columns(columns: Columns, y: np.ndarray, sample: np.ndarray) -> list[str]:
    """Columns of two values that each mark one class, if they leave at most one class unmarked."""
    if y.size > len(y):
        return []
    _, labels, sizes = np.unique(y.ravel(), return_inverse=True, return_counts=True)
    if not 2 < len(sizes) <= len(columns) + 1 or len(y) - sizes.max() < 6:
        return []
    marked = {}
    seen = np.nan_to_num(np.column_stack([column[sample] for column in columns.values()]))
    binary = ((seen == seen.min(0)) | (seen == seen.max(0))).all(0)
    for name in itertools.compress(columns, binary):
        column = np.nan_to_num(columns[name])
        high = np.bincount(labels[column > column.min()], minlength=len(sizes))
        for mark in (high, sizes - high):
            # For each class, the rows that have the mark or the class and not both.
            strays = mark.sum() + sizes - 2 * mark
            if (fits := strays <= 0.03 * np.minimum(sizes, len(y) - sizes)).any():
                marked[name] = fits.argmax()
    return list(marked) if len(set(marked.values())) >= len(sizes) - 1 else []


def has_classes(target: np.ndarray) -> bool:
    return target.dtype.kind == "i"


def is_sorted_along(column: np.ndarray, target: np.ndarray) -> bool:
    """Whether ordering the rows by `column` sorts `target`, but for a stray row or two.

    So it does if the column is the target under other names or in other units, or if the target
    was cut from it by thresholds.
    """
    column, target = _in_order(column, target)
    if len(target) < 10 or column[0] == column[-1]:
        return False
    counts = np.unique(target, return_counts=True)[1]
    # In a random order, neighbours would differ this often.
    by_chance = len(target) - counts @ counts / len(target)
    changes, fewest = np.count_nonzero(np.diff(target)), len(counts) - 1
    if by_chance >= 2 * fewest + 6 and changes <= fewest + 0.03 * (by_chance - fewest):
        return True
    if has_classes(target) or not fewest:
        return False
    pairs = (column, target), (_ranks(column), _ranks(target))
    return any(abs(np.corrcoef(*pair)[0, 1]) > 0.9999 for pair in pairs)


def is_related(column: np.ndarray, target: np.ndarray) -> bool:
    """Whether rows that are near in `column` have more alike targets than chance would give."""
    column, target = _in_order(column, target)
    if len(target) < 10 or np.ptp(target) == 0:
        return False
    if has_classes(target):
        common = np.argsort(-np.bincount(target))[:20]
        series = (target[:, None] == common[np.isin(common, target)]).astype(np.float64)
    else:
        series = _ranks(target)[:, None]
    series = (series - series.mean(0)) / series.std(0)
    # The correlations with a trend, with a bend, and with the next row.
    position = np.linspace(-1, 1, len(target))
    shapes = [(shape - shape.mean()) / shape.std() for shape in (position, position**2)]
    sums = [*(shape @ series for shape in shapes), (series[1:] * series[:-1]).sum(0)]
    return bool(np.abs(sums).max() > 3.5 * math.sqrt(len(target)))


def follows(column: np.ndarray, target: np.ndarray) -> bool:
    """Whether the target depends on `column` with some noise, and is not just sorted along it."""
    return is_related(column, target) and not is_sorted_along(column, target)


def is_smooth_along(column: np.ndarray, target: np.ndarray) -> bool:
    """Whether the target's slope changes as little as a formula's. Sorted samples are rougher."""
    column, target = _in_order(column, target)
    column, first = np.unique(column, return_index=True)
    slopes = np.diff(target[first]) / np.diff(column)
    return len(slopes) > 1 and np.median(np.abs(np.diff(slopes))) < np.median(np.abs(slopes)) / 4


def _in_order(column: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both sorted by `column`, without the rows where it is NaN."""
    order = np.argsort(column, kind="stable")[: np.count_nonzero(~np.isnan(column))]
    return column[order].astype(np.float64), target[order]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Midranks less ½. `scipy.stats` would take longer to import than most data takes to read."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse]
