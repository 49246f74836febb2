"""MERGED: write this module's docstring."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted, listed
from ...config.schema import DECIMALS, DataConfig
from ...support.errors import UserError
from ..dependence import follows, leak_notes
from ..examples import Examples, check_size
from ..preprocess import are_classes, choose_test, encode_targets, input_groups
from .cells import TEXT, find_column, read_cells
from .numbers import (
    DATE,
    counts_from_one,
    identifies_groups,
    identifies_rows,
    is_dense,
    is_empty,
    is_identifier_name,
    is_named_as_identifier,
    parse_numbers,
)

# MERGED: From a table's cells to columns of numbers and columns of categories.

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)

# By name: float64 with NaN for an empty cell, or text with "" for one. The index numbers the rows.
Columns = dict[str, pd.Series]


def column_list(names: list[str]) -> str:
    return listed([name or "the unnamed column" for name in names])


def empty_cells(column: pd.Series) -> np.ndarray:
    return (column == "" if column.dtype == TEXT else column.isna()).to_numpy(bool)


def as_numbers(column: pd.Series) -> np.ndarray:
    """(rows,) float64 with NaN for an empty cell. Categories are numbered as they first appear."""
    if column.dtype != TEXT:
        return column.to_numpy(np.float64)
    return np.where(empty_cells(column), np.nan, pd.factorize(column)[0])


def named_columns(
    frame: pd.DataFrame, dropped: set[str], missing: str, path: Path, notes: list[str]
) -> Columns:
    """The columns in use, trimmed, without the rows that hold only a remark."""
    columns: Columns = {}
    filled = np.zeros(len(frame), dtype=int)
    for name, column in frame.items():
        column = column.str.strip() if column.dtype == TEXT else column
        present = ~empty_cells(column)
        filled += present
        if name in dropped or not (name or present.any()):
            continue
        if name in columns:
            raise UserError(
                f"{path} has two columns {f'named {name!r}' if name else 'without a name'}. "
                "Give each column a name of its own."
            )
        columns[name] = column
    for column in columns.values():
        last = column.iloc[-1]
        if isinstance(last, str) and _TOTAL.fullmatch(last) and (column == last).sum() == 1:
            raise UserError(
                f"Row {frame.index[-1]} of {path} says '{last}', so it seems to sum up the table "
                "and is no example. Delete that row, or move it up if it is an example."
            )
    remarks = filled == 1
    if len(columns) == 2:
        # Here a row of one cell may be an example with an empty cell.
        for column in columns.values():
            if column.dtype == TEXT:
                value = column.isin(column[filled > 1]) | column.str.fullmatch(r"[-+]?[\d.,]+")
                remarks &= empty_cells(column) | ~value.to_numpy(bool)
            else:
                remarks &= empty_cells(column)
    if missing != "error" and remarks.any() and not remarks.all():
        rows = frame.index[remarks]
        notes.append(f"{counted(len(rows), 'row')} of one cell left out (first: row {rows[0]})")
        return {name: column[~remarks] for name, column in columns.items()}
    return columns


def check_finite(column: pd.Series, name: str, path: Path) -> None:
    too_large = column.abs() > float(np.finfo(np.float32).max)
    if too_large.any():
        row = too_large.idxmax()
        raise UserError(
            f"{column[row]} in row {row}, column '{name}' of {path} is no finite float32. "
            "Correct the cell, or leave it empty."
        )


def one_spelling(column: pd.Series, name: str, notes: list[str]) -> pd.Series:
    """`Rose`, `rose` and `rose.` become the commonest of them. `a` and `A` stay two."""
    commonest: dict[str, str] = {}
    spelling = {}
    for word in column.value_counts().index.tolist():
        normal = " ".join(unicodedata.normalize("NFC", word).split())
        key = unicodedata.normalize("NFKC", normal).casefold().removesuffix(".")
        spelling[word] = commonest.setdefault(key if key[1:] else normal, normal)
    if len(commonest) < len(spelling):
        notes.append(f"spellings in {name} that differ only in case, spacing or a final dot merged")
    return column.map(spelling).astype(TEXT)


def without_empty_words(labels: pd.Series, missing: str, path: Path) -> pd.Series:
    unclear = is_empty(labels) & (labels != "")
    if unclear.any() and missing != "drop":
        row = unclear.idxmax()
        raise UserError(
            f"'{labels[row]}' in row {row}, column '{labels.name}' of {path} may be a class or a "
            "missing label. Set data.missing=drop to leave such rows out, or list the column in "
            "data.categorical=[...] to make it a class."
        )
    return labels.mask(unclear, "")


# MERGED: Which of a table's columns are features, and which of its rows are examples.

# One-hot columns for more categories than this would make memory grow faster than the table.
MAX_CATEGORIES = 200
_IDENTIFIERS = "identifiers or row numbers (data.keep=[...] keeps one)"
_GROUPS = "identifiers of groups of rows (data.categorical=[...] or data.keep=[...] keeps one)"
_FOLLOWED = (
    "row numbers, though the target varies along them (list a measurement in data.keep=[...])"
)


def features_and_target(
    columns: Columns, target: str, chosen: set[str], labels: bool, path: Path, notes: list[str]
) -> Columns:
    """Without the columns that are no features, unless the user has `chosen` them.

    With `labels` the target is a class.
    """
    causes = {name: _no_feature(name, column) for name, column in columns.items()}
    kept = {n: c for n, c in columns.items() if n == target or n in chosen or not causes[n]}
    numberings = _numberings(kept, target, chosen, labels)
    if len(numberings) == 1 and len(kept) == 2 and not is_identifier_name(*numberings):
        numberings = {}  # It is all that there is to learn from, as the x of a curve is.
    causes |= numberings
    kept = {name: column for name, column in kept.items() if name not in numberings}
    left_out: dict[str | None, list[str]] = {}
    for name in columns:
        if name not in kept:
            left_out.setdefault(causes[name], []).append(name)
    reasons = [f"left out as {why}: {column_list(names)}" for why, names in left_out.items()]
    if len(kept) < 2:
        raise UserError(
            f"{path} has no feature beside the target ({'; '.join(reasons) or 'see data.drop'}). "
            "Add columns of numbers or categories, or list columns in data.keep=[...]."
        )
    notes += reasons
    unasked = (n for n in kept if n != target and n not in chosen and kept[n].dtype != TEXT)
    if doubtful := [name for name in unasked if is_dense(kept[name].dropna().to_numpy())]:
        notes.append(
            f"kept, though a different whole number in each row: {column_list(doubtful)} "
            "(list a row number in data.drop=[...])"
        )
    return kept


def _no_feature(name: str, column: pd.Series) -> str | None:
    """Why a column cannot serve as a feature, as far as it alone tells."""
    values = column[~empty_cells(column)]
    if values.empty:
        return "empty"
    if column.dtype != TEXT:
        return _IDENTIFIERS if is_named_as_identifier(name, values.to_numpy()) else None
    if values.str.fullmatch(DATE).all():
        return "dates"
    distinct = values.nunique()
    if distinct > MAX_CATEGORIES or distinct > max(20, len(values) / 2) or distinct == len(column):
        return "text with too many different values"
    return None


def _numberings(columns: Columns, target: str, chosen: set[str], labels: bool) -> dict[str, str]:
    """The columns that only number rows, groups or the examples among repeated rows, and why."""
    rows = ~empty_cells(columns[target])
    features = {name: as_numbers(column)[rows] for name, column in columns.items()}
    y = features.pop(target)
    y = pd.factorize(y)[0] if labels else y
    candidates = [name for name in features if name not in chosen]
    found: list[str] = []

    def identifies(name: str, rows: np.ndarray) -> bool:
        rows = rows & ~np.isnan(features[name])
        if columns[name].dtype == TEXT:
            return 20 < len(np.unique(features[name][rows])) == rows.sum()
        others = (x[rows] for other, x in features.items() if other not in (name, *found))
        return identifies_rows(name, features[name][rows], y[rows], labels, others)

    for name in candidates:
        if identifies(name, np.ones(len(y), bool)):
            found.append(name)
    others = [x for name, x in features.items() if name not in found]
    if len(others) > 1 and len(y):
        firsts = ~pd.Series(input_groups(np.column_stack([*others, y]))).duplicated().to_numpy()
        for name in candidates if len(y) / 10 <= firsts.sum() < len(y) else []:
            if name not in found and identifies(name, firsts):
                # It adds nothing only if another feature tells the same examples apart.
                rest = [x[firsts] for other, x in features.items() if other not in (name, *found)]
                if rest and input_groups(np.column_stack(rest)).max() >= 0.9 * firsts.sum():
                    found.append(name)
    causes = dict.fromkeys(found, _IDENTIFIERS)
    for name in candidates:
        if columns[name].dtype != TEXT:
            known = ~np.isnan(features[name])
            x = features[name][known]
            if name not in found:
                if identifies_groups(name, x, y[known], labels):
                    causes[name] = _GROUPS
            elif not counts_from_one(x) and follows(x, y[known], labels):
                causes[name] = _FOLLOWED
    return causes


def complete_rows(
    columns: Columns, target: str, missing: str, path: Path, notes: list[str]
) -> Columns:
    """Apply `data.missing`. Empty features that remain are filled when they are encoded."""
    empty = pd.DataFrame(
        {n: empty_cells(c) for n, c in columns.items()}, index=columns[target].index
    )
    gaps = empty.any(axis=1)
    if not gaps.any():
        return columns
    row = gaps.idxmax()
    where = f"row {row}, column '{empty.loc[row].idxmax()}'"
    if missing == "error":
        raise UserError(
            f"The cell in {where} of {path} is empty. Fill it in, or set data.missing=fill or "
            "data.missing=drop."
        )
    lost = gaps if missing == "drop" else empty[target]
    what = "an empty cell" if missing == "drop" else "no target"
    if lost.all():
        raise UserError(
            f"Every row of {path} has {what}, starting at {where}. Fill the cells in, or list the "
            "column in data.drop=[...]."
        )
    if lost.any():
        notes.append(
            f"{counted(lost.sum(), 'row')} with {what} left out (first: row {lost.idxmax()})"
        )
    if (cells := empty[~lost].sum()).any():
        names = column_list(list(cells.index[cells > 0]))
        notes.append(
            f"{counted(cells.sum(), 'empty cell')} in {names} filled "
            "(numbers with the pool's median, text as a category of its own)"
        )
    return {name: column[~lost] for name, column in columns.items()}


# MERGED: Features and a target from a CSV, TSV, Parquet or xlsx file.


def read_table(config: DataConfig, path: Path) -> Examples:
    frame, separator, notes = read_cells(config, path)
    names = list(frame.columns)
    target = find_column(config.target, names, "target", path)
    dropped = {find_column(name, names, "drop", path) for name in config.drop}
    kept = {find_column(name, names, "keep", path) for name in config.keep}
    categorical = {find_column(name, names, "categorical", path) for name in config.categorical}
    if target in dropped:
        raise UserError(f"data.drop lists the target '{target}'. Take it off that list.")
    if both := sorted(dropped & kept):
        raise UserError(f"data.drop and data.keep both list '{both[0]}'. Take it off one list.")

    columns = named_columns(frame, dropped, config.missing, path, notes)
    text = {n: c for n, c in columns.items() if c.dtype == TEXT and n not in categorical}
    decimal = DECIMALS.get(config.decimal or "", config.decimal)
    columns |= parse_numbers(text, decimal, separator, path)
    for name, column in columns.items():
        if column.dtype != TEXT:
            check_finite(column, name, path)
        elif name not in categorical:
            columns[name] = one_spelling(column, name, notes)
    if columns[target].dtype == TEXT and target not in categorical:
        columns[target] = without_empty_words(columns[target], config.missing, path)

    task = "classification" if target in categorical and config.task == "auto" else config.task
    known = columns[target][~empty_cells(columns[target])]
    has_classes = known.dtype == TEXT or are_classes(known.to_numpy(), task)
    columns = features_and_target(columns, target, categorical | kept, has_classes, path, notes)
    columns = complete_rows(columns, target, config.missing, path, notes)
    labels = columns.pop(target)
    values = labels.to_numpy(object if labels.dtype == TEXT else np.float64)
    y, classes = encode_targets(values, task, f"column '{target}' of {path}")
    numbers = {name: as_numbers(column) for name, column in columns.items()}
    remedy = "list a copy, or a numbering of rows sorted by the target, in data.drop=[...]"
    notes += leak_notes(numbers, y, remedy)

    numeric = [c for n, c in columns.items() if c.dtype != TEXT and n not in categorical]
    coded = {n: _codes(c) for n, c in columns.items() if c.dtype == TEXT or n in categorical}
    test, split_notes = choose_test(
        np.column_stack([*numeric, *coded.values()]), y, config.test_fraction
    )
    x = _encode(numeric, list(coded.values()), ~test, path)
    if coded:
        notes.append(f"one-hot encoded: {column_list(list(coded))}")
    indicators = x.shape[1] - len(numeric)
    notes += split_notes
    return Examples(x[~test], y[~test], x[test], y[test], classes, indicators, tuple(notes))


def _codes(column: pd.Series) -> np.ndarray:
    """Categories numbered as they first appear, so that their spelling does not matter."""
    return pd.factorize(column, use_na_sentinel=False)[0]


def _encode(
    numeric: list[pd.Series], coded: list[np.ndarray], pool: np.ndarray, path: Path
) -> np.ndarray:
    """(rows, features): the numbers, then a 0/1 column for each category that the pool has."""
    categories = [np.unique(codes[pool]) for codes in coded]
    width = len(numeric) + sum(map(len, categories))
    # These are float64, and are copied once more by the split.
    check_size(4 * len(pool) * width, f"The table {path}", "List columns in data.drop=[...].")
    x = np.empty((len(pool), width))
    for index, column in enumerate(numeric):
        known = column[pool].dropna()
        x[:, index] = column.fillna(known.median() if len(known) else 0.0)
    start = len(numeric)
    for codes, known in zip(coded, categories, strict=True):
        x[:, start : start + len(known)] = codes[:, None] == known
        start += len(known)
    return x
