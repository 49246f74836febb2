"""Columns that only identify or count rows, told from measurements by their values.

In a table that is sorted by its target, a row number gives the target away, and the test error
then says nothing. Whole numbers are taken for a numbering if they repeat far less often than
measurements so close together would, or if they are spread as evenly as drawn codes are.

`values` are a column's (rows,) whole numbers in the file's order, without its empty cells.
"""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from ..dependence import Columns, follows, has_classes, is_related, is_smooth_along, is_sorted_along
from ..preprocess import input_groups

# The reasons for leaving a column out, as the user reads them.
IDENTIFIERS = "identifiers or row numbers (data.keep=[...] keeps one)"
_GROUPS = "identifiers of groups of rows (data.categorical=[...] or data.keep=[...] keeps one)"
_VARYING = (
    "row numbers, though the target varies along them (list a measurement in data.keep=[...])"
)
_ID_NAME = re.compile(r"(?i:|#?id|unnamed: 0|.*[ _.]id)|.*[a-z]I[dD]")
# These also name quantities: a price index, a row of a field, the votes against.
_COUNTER_NAME = re.compile(r"(?i:#|index|row)|[Nn][or]\.?")
_TIME_NAME = re.compile(r"(?i)(?<![a-z])(t|time|date|year|month|week|day|hour|step)s?(?![a-z])")
# Ages and years can come one to a row, as a numbering does.
_QUANTITIES = (10, 110), (1700, 2100)
# Fewer numbers than this that repeat are the codes of a category.
_MANY_GROUPS = 20


def is_identifier_name(name: str) -> bool:
    """Whether the name is empty, or like `user_id`, `No` or `index`."""
    return bool(_ID_NAME.fullmatch(name) or _COUNTER_NAME.fullmatch(name))


def numberings(
    features: Columns, y: np.ndarray, whole: list[str], text: set[str]
) -> dict[str, str]:
    """Which of the `whole` columns only number rows or groups of rows, each with the reason.

    `text` names the columns whose numbers stand for categories. `y` is the (rows,) target.
    """
    found: dict[str, str] = {}

    def others(name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (x[rows] for other, x in features.items() if other != name and other not in found)

    def numbers(name: str, rows: np.ndarray) -> bool:
        rows = rows & ~np.isnan(features[name])
        if name in text:
            return 20 < len(np.unique(features[name][rows])) == rows.sum()
        return _identifies_rows(name, features[name][rows], y[rows], others(name, rows))

    for name in whole:
        if numbers(name, np.ones(len(y), bool)):
            found[name] = IDENTIFIERS
    left = [x for name, x in features.items() if name not in found]
    # Where examples are repeated, a numbering of the examples shows among their first rows.
    if len(left) > 1 and len(y) and len(found) < len(whole):
        firsts = ~pd.Series(input_groups(np.column_stack([*left, y]))).duplicated().to_numpy()
        for name in whole if len(y) / 10 <= firsts.sum() < len(y) else []:
            if name not in found and numbers(name, firsts):
                # It adds nothing only if another feature tells the same examples apart.
                rest = list(others(name, firsts))
                if rest and input_groups(np.column_stack(rest)).max() >= 0.9 * firsts.sum():
                    found[name] = IDENTIFIERS
    for name in (name for name in whole if name not in text):
        known = ~np.isnan(features[name])
        x, target = features[name][known], y[known]
        if name not in found:
            if len(x) and _identifies_groups(name, x, target):
                found[name] = _GROUPS
        # Most row numbers count from 0 or 1. Another count that the target follows may be a sweep.
        elif (x.min() not in (0, 1) or _step(x) != 1) and follows(x, target):
            found[name] = _VARYING
    return found


def _identifies_groups(name: str, values: np.ndarray, target: np.ndarray) -> bool:
    """Whether whole numbers that repeat stand for subjects or the like, each with a few rows."""
    if _ID_NAME.fullmatch(name):
        return len(np.unique(values)) > min(_MANY_GROUPS, max(4, len(values) / 4))
    counts_up = values[0] in (0, 1) and np.isin(np.diff(values), (0, 1)).all()
    if not (counts_up and _MANY_GROUPS < values[-1] - values[0] + 1 < len(values)):
        return False
    # Under another name, it could be a dose or a day with replicates.
    return is_identifier_name(name) or (has_classes(target) and is_sorted_along(values, target))


def _identifies_rows(
    name: str, values: np.ndarray, target: np.ndarray, others: Iterable[np.ndarray]
) -> bool:
    """Whether `values` are a numbering and no measurement. `others` are the other features."""
    if not _may_number_rows(values):
        return False
    if any(low <= values.min() and values.max() <= high for low, high in _QUANTITIES):
        return False
    # Files that were joined end to end count from 0 or 1 a few times over.
    starts = values[np.append(True, np.diff(values) != 1)]
    restarts = len(starts) <= min(10, len(values) / 32) and np.isin(starts, (0, 1)).all()
    if not (restarts or is_dense(values)):
        return _are_drawn(values, target)
    # The x of a curve may count up too, but then the target depends on it and is not just sorted.
    depends = follows(values, target)
    measured = depends if _TIME_NAME.search(name) else _is_sweep(values, depends)
    if measured:
        return False
    # A count of the rows adds nothing to a feature that sorts or groups them.
    sorts = (_is_monotone(x) or is_related(values[~np.isnan(x)], x[~np.isnan(x)]) for x in others)
    if has_classes(target) or (_is_monotone(values) and any(sorts)):
        return True
    return not (depends or is_smooth_along(values, target))


def _is_sweep(values: np.ndarray, target_depends: bool) -> bool:
    """Whether they go through zero, or start away from it in steps other than 1: 200, 205, 210.

    Serial numbers start so too, at 100, 101 or from 1,000 on. There the target must depend on them.
    """
    step, start = _step(values), np.abs(values).min()
    through_zero = values.min() < -step and values.max() > step
    serial = start >= 1000 or start in (100, 101)
    return (through_zero or (step > 1 and start > 2 * step + 1)) and (target_depends or not serial)


def _step(values: np.ndarray) -> int:
    return int(np.gcd.reduce(np.diff(np.unique(values)).astype(np.int64)))


def _is_monotone(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def is_dense(values: np.ndarray) -> bool:
    """Whether whole numbers lie so close together that measurements would have repeated."""
    if not _may_number_rows(values):
        return False
    distinct = np.unique(values)
    repeats = len(values) - len(distinct)
    if repeats > len(values) / 20 or np.abs(distinct).max() >= 2**53:
        return False
    gaps = np.diff(distinct).astype(np.int64)
    if not repeats and (gaps == 1).all() and (distinct[0] in (0, 1) or len(values) >= 10):
        return True
    # The birthday problem, at the density of the typical gap. Gaps count in the numbers' own unit,
    # such as 10 for 10, 20, 40.
    expected = len(distinct) * math.log(2) / 2 / (np.median(gaps) / np.gcd.reduce(gaps))
    return bool(expected > 8 + 3 * repeats)


def are_codes(cells: pd.Series) -> bool:
    """Whether cells such as 4821-KQWZD or #17 are codes, and not numbers with a fault."""
    cells = cells.drop_duplicates()
    if cells.str.contains(r"\d[.,]\d{1,2}(?:\D|$)|^[^\d]*$").mean() > 0.5:
        return False
    # A unit is the same in most cells, and what a code has beside its digits is not.
    if cells.str.replace(r"[\d.,\s]+", "0", regex=True).nunique() > max(5, len(cells) ** 0.5):
        return True
    if not cells.str.fullmatch(r"[A-Z#]*\d+(?:[-_/]\d+)*[-_]?[A-Z]*").all():
        return False
    digits = cells.str.replace(r"\D", "", regex=True)
    one_width = digits.str.len().nunique() == 1 and len(digits.iloc[0]) >= 6
    return one_width or is_dense(digits.to_numpy(object).astype(np.float64))


def _may_number_rows(values: np.ndarray) -> bool:
    """A quick test, which spares sorting most columns of a large table."""
    return len(values) >= 4 and len(values[:32]) - len(np.unique(values[:32])) < 16


def _are_drawn(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether numbers that lie far apart are random codes, or a sample of a larger table's rows."""
    in_order, labels = _is_monotone(values), has_classes(target)
    # Codes all have as many digits: six or more, or four or five used over their whole range.
    top = 10.0 ** len(f"{values.max():.0f}")
    wide = top >= 1e6 or (top >= 1e4 and np.ptp(values) > 0.85 * top)
    one_width = wide and values.min() >= top / 10
    if not (in_order or one_width) or len(np.unique(values)) < max(20, len(values)):
        return False
    if not is_sorted_along(values, target):
        # Fewer rows could hide both an uneven spread and a relation to the target.
        return len(values) >= 100 and _is_even(values) and not is_related(values, target)
    if not labels and is_smooth_along(values, target):
        return False
    # Codes that were given out as the rows were written, perhaps in a block for each class.
    blocks = [values[target == label] for label in np.unique(target)] if labels else [values]
    written_so = in_order or is_sorted_along(np.arange(len(values)), target)
    return written_so and all(map(_is_even, blocks))


def _is_even(values: np.ndarray) -> bool:
    """Whether Kolmogorov's test at 0.1% lets them be uniform between their ends."""
    ordered = np.sort(values)
    distance = np.abs(ordered - np.linspace(ordered[0], ordered[-1], len(values))).max()
    return bool(distance <= 1.95 * np.ptp(values) / math.sqrt(len(values)))
