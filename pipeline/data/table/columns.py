"""From a table's cells to columns of numbers and columns of categories."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted, listed
from ...errors import UserError
from .header import TEXT
from .numerals import is_empty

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
