"""Which of a table's columns are features, and which of its rows are examples."""

import re
from pathlib import Path

import pandas as pd

from ....analysis.wording import counted
from ...errors import UserError
from .columns import Columns, column_list, empty_cells
from .header import TEXT
from .numerals import DATE

# One-hot columns for more categories than this would make memory grow faster than the table.
MAX_CATEGORIES = 200
_ID_NAME = re.compile(r"(?i:|#|id|index|row|unnamed: 0|.*[ _.]id)|.*[a-z]I[dD]")


def features_and_target(
    columns: Columns, target: str, categorical: set[str], path: Path, notes: list[str]
) -> Columns:
    left_out: dict[str, list[str]] = {}
    kept = {}
    for name, column in columns.items():
        if name != target and name not in categorical and (why := _no_feature(name, column)):
            left_out.setdefault(why, []).append(name)
        else:
            kept[name] = column
    reasons = [f"left out as {why}: {column_list(names)}" for why, names in left_out.items()]
    if len(kept) < 2:
        raise UserError(
            f"{path} has no feature beside the target ({'; '.join(reasons) or 'see data.drop'}). "
            "Add columns of numbers or categories, or list text columns in data.categorical=[...]."
        )
    notes += reasons
    return kept


def _no_feature(name: str, column: pd.Series) -> str | None:
    """Why a column cannot serve as a feature, if it cannot."""
    values = column[~empty_cells(column)]
    if values.empty:
        return "empty"
    if column.dtype != TEXT:
        # In a table sorted by class, the row number gives the label away.
        numbered = _ID_NAME.fullmatch(name) and values.is_unique and not (values % 1).any()
        return "identifiers" if numbered else None
    if values.str.fullmatch(DATE).all():
        return "dates"
    distinct = values.nunique()
    if distinct > MAX_CATEGORIES or distinct > max(20, len(values) / 2) or distinct == len(column):
        return "text with too many different values"
    return None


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
