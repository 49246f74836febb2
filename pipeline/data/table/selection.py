"""Which of a table's columns are features, and which of its rows are examples."""

from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted
from ...errors import UserError
from ..dependence import follows
from ..splitting import input_groups
from .columns import Columns, as_numbers, column_list, empty_cells
from .header import TEXT
from .identifiers import (
    counts_from_one,
    identifies_groups,
    identifies_rows,
    is_dense,
    is_identifier_name,
    is_named_as_identifier,
)
from .numerals import DATE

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
