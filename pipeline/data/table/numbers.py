"""MERGED: write this module's docstring."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from ...support.errors import UserError
from ..dependence import follows, is_related, is_smooth_along, is_sorted_along

# MERGED: Columns that only identify or count rows, told from measurements by their values.
# MERGED: In a table that is sorted by its target, a row number gives the target away, and the test error
# MERGED: then says nothing. Whole numbers are taken for a numbering if they repeat far less often than
# MERGED: measurements so close together would, or if they are spread as evenly as drawn codes are.

_ID_NAME = re.compile(r"(?i:|#?id|unnamed: 0|.*[ _.]id)|.*[a-z]I[dD]")
# These also name quantities: a price index, a row of a field, the votes against.
_COUNTER_NAME = re.compile(r"(?i:#|index|row)|[Nn][or]\.?")
_TIME_NAME = re.compile(r"(?i)(?<![a-z])(t|time|date|year|month|week|day|hour|step)s?(?![a-z])")
# Ages and years can come one to a row, as a numbering does.
_QUANTITIES = (10, 110), (1700, 2100)
# Fewer numbers than this that repeat are the codes of a category.
_MANY_GROUPS = 20


def is_identifier_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name) or _COUNTER_NAME.fullmatch(name))


def is_named_as_identifier(name: str, values: np.ndarray) -> bool:
    """Whether different whole numbers stand under no name, or under one like `user_id`."""
    return is_identifier_name(name) and not (values % 1).any() and _repeats(values) == 0


def identifies_groups(name: str, values: np.ndarray, target: np.ndarray, labels: bool) -> bool:
    """Whether whole numbers that repeat stand for subjects or the like, each with a few rows."""
    if not len(values) or (values % 1).any():
        return False
    if _ID_NAME.fullmatch(name):
        return len(np.unique(values)) > min(_MANY_GROUPS, max(4, len(values) / 4))
    counts_up = values[0] in (0, 1) and np.isin(np.diff(values), (0, 1)).all()
    if not (counts_up and _MANY_GROUPS < values[-1] - values[0] + 1 < len(values)):
        return False
    # Under another name, it could be a dose or a day with replicates.
    return is_identifier_name(name) or (labels and is_sorted_along(values, target, labels))


def identifies_rows(
    name: str, values: np.ndarray, target: np.ndarray, labels: bool, others: Iterable[np.ndarray]
) -> bool:
    """Whether `values` (rows,), in the file's order, are a numbering and no measurement.

    With `labels` the target is a class. `others` are the other features.
    """
    if not _may_number_rows(values):
        return False
    if any(low <= values.min() and values.max() <= high for low, high in _QUANTITIES):
        return False
    if not (is_dense(values) or _restarts(values)):
        return _are_drawn(values, target, labels)
    # The x of a curve may count up too, but then the target depends on it and is not just sorted.
    depends = follows(values, target, labels)
    if _TIME_NAME.search(name):
        if depends:
            return False
    elif _steps_as_a_sweep(values) and (depends or _starts_as_a_sweep(values)):
        return False
    if labels or (_is_monotone(values) and any(_orders_rows(x, values) for x in others)):
        return True
    return not (depends or is_smooth_along(values, target))


def counts_from_one(values: np.ndarray) -> bool:
    """Whether they start at 0 or 1 and have a step of 1, as most row numbers do."""
    return values.min() in (0, 1) and _step(values) == 1


def _step(values: np.ndarray) -> int:
    return int(np.gcd.reduce(np.diff(np.unique(values)).astype(np.int64)))


def _steps_as_a_sweep(values: np.ndarray) -> bool:
    """Whether they go through zero, or start away from it in steps other than 1: 200, 205, 210."""
    step = _step(values)
    through_zero = values.min() < -step and values.max() > step
    return bool(through_zero or (step > 1 and np.abs(values).min() > 2 * step + 1))


def _starts_as_a_sweep(values: np.ndarray) -> bool:
    """Unlike serial numbers and time stamps, which start at 100 or have four digits or more."""
    start = np.abs(values).min()
    return bool(start < 1000 and start not in (100, 101))


def _orders_rows(feature: np.ndarray, count: np.ndarray) -> bool:
    """Whether the rows are sorted or grouped by it, so that a count of them only stands for it."""
    known = ~np.isnan(feature)
    return _is_monotone(feature) or is_related(count[known], feature[known], labels=False)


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
    return len(values) >= 4 and _repeats(values[:32]) < 16 and not (values % 1).any()


def _repeats(values: np.ndarray) -> int:
    return len(values) - len(np.unique(values))


def _restarts(values: np.ndarray) -> bool:
    """Whether they count from 0 or 1 a few times over, as in files that were joined end to end."""
    starts = values[np.append(True, np.diff(values) != 1)]
    return len(starts) <= min(10, len(values) / 32) and bool(np.isin(starts, (0, 1)).all())


def _are_drawn(values: np.ndarray, target: np.ndarray, labels: bool) -> bool:
    """Whether numbers that lie far apart are random codes, or a sample of a larger table's rows."""
    in_order = _is_monotone(values)
    if len(values) < 20 or _repeats(values) or not (in_order or _have_one_width(values)):
        return False
    if not is_sorted_along(values, target, labels):
        # Fewer rows could hide both an uneven spread and a relation to the target.
        return len(values) >= 100 and _is_even(values) and not is_related(values, target, labels)
    if not labels and is_smooth_along(values, target):
        return False
    # Codes that were given out as the rows were written, perhaps in a block for each class.
    blocks = [values[target == label] for label in np.unique(target)] if labels else [values]
    written_so = in_order or is_sorted_along(np.arange(len(values)), target, labels)
    return written_so and all(map(_is_even, blocks))


def _have_one_width(values: np.ndarray) -> bool:
    """Of six digits or more, or else of four or five and over all the range that these allow."""
    top = 10.0 ** len(f"{values.max():.0f}")
    wide = top >= 1e6 or (top >= 1e4 and np.ptp(values) > 0.85 * top)
    return bool(wide and values.min() >= top / 10)


def _is_even(values: np.ndarray) -> bool:
    """Whether Kolmogorov's test at 0.1% lets them be uniform between their ends."""
    ordered = np.sort(values)
    distance = np.abs(ordered - np.linspace(ordered[0], ordered[-1], len(values))).max()
    return bool(distance <= 1.95 * np.ptp(values) / math.sqrt(len(values)))


# MERGED: Which columns of text hold numbers, and what numbers.

EMPTY_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4})(?:[ T].*)?"
_SPACERS = " \u00a0\u202f\u2009'’"
_SYMBOL = r"[$€£¥₹%]"
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_DECORATED = r"[^0-9A-Za-z]{0,3}[0-9][0-9., ]*[^0-9]{0,8}|[A-Z]{3} [-0-9., ]+"
_OTHER = {".": ",", ",": "."}


def is_empty(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(EMPTY_WORDS)


def parse_numbers(
    columns: dict[str, pd.Series], decimal: str | None, separator: str | None, path: Path
) -> dict[str, pd.Series]:
    """Those columns that hold numbers, as float64 with NaN for an empty cell.

    The decimal mark is `decimal` if that is given. Else it is the mark that reads the whole
    column, or, where both do (1.234), the one that the other columns prove.
    """
    marks = decimal or ".,"
    readings = {}
    for name, cells in columns.items():
        if found := _readings(cells[~is_empty(cells)], marks, name, path):
            readings[name] = found
    proven = {mark for found in readings.values() if len(found) == 1 for mark in found}

    numbers = {}
    for name, found in readings.items():
        values = next(iter(found.values()))
        if len(found) == 2 and (differs := found["."] != found[","]).any():
            row = differs.idxmax()
            cell = columns[name][row]
            # Between commas, a quoted "1,2" may well be a list, and is too little proof.
            if proven == {"."} or (proven == {","} and separator != ","):
                values = found[next(iter(proven))]
            elif separator == ";" or "," in cell or proven == {","}:
                raise UserError(
                    f"'{cell}' in row {row}, column '{name}' of {path} may mean "
                    f"{found['.'][row]:.10g} or {found[','][row]:.10g}. Set data.decimal=point "
                    "for the first or data.decimal=comma for the second."
                )
        numbers[name] = values.reindex(columns[name].index)
    return numbers


def _readings(cells: pd.Series, marks: str, name: str, path: Path) -> dict[str, pd.Series]:
    """The column's values under each decimal mark that reads all of it. Nothing if it is text."""
    bare = cells if cells.str.fullmatch(_PLAIN).all() else _undecorated(cells)
    fits = {mark: bare.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}
    if whole := [mark for mark in marks if fits[mark].all()]:
        return {mark: _values(bare, mark) for mark in whole}

    numeric = fits["."] | fits[","]
    if cells.str.fullmatch(DATE).all():
        return {}
    if 2 * numeric.sum() >= len(cells) or cells[numeric].nunique() > 2 * cells[~numeric].nunique():
        mark = max(marks, key=lambda mark: fits[mark].sum())
        row = cells.index[fits[mark].argmin()]
        cause = "is not a number, though other cells of that column are"
        if numeric[fits[mark].argmin()]:
            cause = f"does not fit the column's decimal mark, which is '{mark}' (data.decimal)"
    elif cells.str.fullmatch(_DECORATED).mean() > 0.5 and cells.nunique() > 10:
        row = cells.index[numeric.argmin()]
        cause = "looks like a number with a unit"
    else:
        return {}
    if are_codes(cells):
        return {}
    raise UserError(
        f"'{cells[row]}' in row {row}, column '{name}' of {path} {cause}. Write a plain number or "
        "leave the cell empty, or list the column in data.categorical=[...] if it holds "
        "categories, or in data.drop=[...]."
    )


def _undecorated(cells: pd.Series) -> pd.Series:
    """Without a currency or per cent sign that every cell has, and with (5) and −5 as -5."""
    cells = cells.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    first = cells.iloc[:1].str.extract(f"({_SYMBOL})").iloc[0, 0]
    if isinstance(first, str) and cells.str.contains(first, regex=False).all():
        return cells.str.replace(f"[{_SPACERS}]?[{first}][{_SPACERS}]?", "", regex=True)
    return cells


def _pattern(mark: str) -> str:
    """A number with `mark` before its decimals, its digits perhaps in groups (1,234 or 1 234)."""
    group = f"[{_OTHER[mark]}{_SPACERS}]"
    grouped = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"
    if mark == ",":
        grouped = grouped.partition("|")[0]
    return f"[-+]?(?:(?:{grouped}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _values(cells: pd.Series, mark: str) -> pd.Series:
    plain = cells.str.replace(f"[{_OTHER[mark]}{_SPACERS}]", "", regex=True).str.replace(mark, ".")
    return plain.astype("float64[pyarrow]").astype(np.float64)
