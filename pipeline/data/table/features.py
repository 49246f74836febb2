"""A table's features and target: which columns and rows are used, and how they are encoded."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted, listed
from ...config.schema import DataConfig
from ...support.errors import UserError
from ..dependence import follows, leak_notes
from ..examples import Examples, check_size
from ..preprocess import are_classes, choose_test, encode_targets, input_groups
from .cells import read_cells
from .columns import Categories, typed_columns
from .header import find_column
from .identifiers import (
    counts_from_one,
    identifies_groups,
    identifies_rows,
    is_dense,
    is_identifier_name,
)
from .numbers import DATE, EMPTY_WORDS

# One-hot columns for more categories than this would make memory grow faster than the table.
_MAX_CATEGORIES = 200
_IDENTIFIERS = "identifiers or row numbers (data.keep=[...] keeps one)"
_GROUPS = "identifiers of groups of rows (data.categorical=[...] or data.keep=[...] keeps one)"
_FOLLOWED = (
    "row numbers, though the target varies along them (list a measurement in data.keep=[...])"
)


def read_table(config: DataConfig, path: Path) -> Examples:
    notes: list[str] = []
    cells = read_cells(config, path, notes)
    target = find_column(config.target, cells.names, "target", path)
    dropped, kept, categorical = (
        {find_column(name, cells.names, key, path) for name in getattr(config, key)}
        for key in ("drop", "keep", "categorical")
    )
    if target in dropped:
        raise UserError(f"data.drop lists the target '{target}'. Take it off that list.")
    if both := sorted(dropped & kept):
        raise UserError(f"data.drop and data.keep both list '{both[0]}'. Take it off one list.")

    table, categories = typed_columns(cells, dropped, categorical, config, path, notes)
    if target in categories and target not in categorical:
        table[target] = _without_empty_words(
            table[target], categories[target], config.missing, path
        )
    task = "classification" if target in categorical and config.task == "auto" else config.task
    labels = target in categories or are_classes(table[target].dropna().to_numpy(), task)
    table = _features_and_target(table, categories, target, categorical | kept, labels, path, notes)
    table = _complete_rows(table, target, config.missing, path, notes)

    columns = _by_name(table)
    y = columns.pop(target)
    if target in categories:
        y = np.array(categories[target], object)[y.astype(int)]
    y, classes = encode_targets(y, task, f"column '{target}' of {path}")
    # Categories are numbered as they first appear, so that their spelling does not matter.
    coded = {
        name: pd.factorize(column, use_na_sentinel=False)[0]
        for name, column in columns.items()
        if name in categories or name in categorical
    }
    columns |= {
        n: np.where(np.isnan(columns[n]), np.nan, coded[n]) for n in coded if n in categories
    }
    remedy = "list a copy, or a numbering of rows sorted by the target, in data.drop=[...]"
    notes += leak_notes(columns, y, remedy)

    numeric = table.drop(columns=[target, *coded])
    inputs = np.column_stack([numeric, *coded.values()])
    test, split_notes = choose_test(inputs, y, config.test_fraction)
    x = _encode(numeric, list(coded.values()), ~test, path)
    if coded:
        notes.append(f"one-hot encoded: {column_list(list(coded))}")
    indicators = x.shape[1] - numeric.shape[1]
    notes += split_notes
    return Examples(x[~test], y[~test], x[test], y[test], classes, indicators, tuple(notes))


def column_list(names: list[str]) -> str:
    return listed([name or "the unnamed column" for name in names])


def _by_name(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """The columns as arrays, since making a Series of each is slow in a wide table."""
    return dict(zip(table.columns, table.to_numpy().T, strict=True))


def _without_empty_words(
    labels: pd.Series, words: list[str], missing: str, path: Path
) -> pd.Series:
    unclear = labels.isin([code for code, word in enumerate(words) if word.lower() in EMPTY_WORDS])
    if unclear.any() and missing != "drop":
        row = unclear.idxmax()
        raise UserError(
            f"'{words[int(labels[row])]}' in row {row}, column '{labels.name}' of {path} may be a "
            "class or a missing label. Set data.missing=drop to leave such rows out, or list the "
            "column in data.categorical=[...] to make it a class."
        )
    return labels.mask(unclear)


def _features_and_target(
    table: pd.DataFrame,
    categories: Categories,
    target: str,
    chosen: set[str],
    labels: bool,
    path: Path,
    notes: list[str],
) -> pd.DataFrame:
    """Without the columns that are no features, unless the user has `chosen` them.

    With `labels` the target is a class.
    """
    columns = _by_name(table)
    unasked = {n: c for n, c in columns.items() if n != target and n not in chosen}
    causes = {n: why for n, c in unasked.items() if (why := _no_feature(n, c, categories.get(n)))}
    kept = {name: column for name, column in columns.items() if name not in causes}
    numberings = _numberings(kept, categories, target, chosen, labels)
    # A lone feature stays: it is all that there is to learn from, as the x of a curve is.
    if len(kept) > 2 or any(map(is_identifier_name, numberings)):
        causes |= numberings
    left_out: dict[str, list[str]] = {}
    for name in filter(causes.__contains__, columns):
        left_out.setdefault(causes[name], []).append(name)
    reasons = [f"left out as {why}: {column_list(names)}" for why, names in left_out.items()]
    if len(columns) - len(causes) < 2:
        raise UserError(
            f"{path} has no feature beside the target ({'; '.join(reasons) or 'see data.drop'}). "
            "Add columns of numbers or categories, or list columns in data.keep=[...]."
        )
    notes += reasons
    numeric = {n: c for n, c in unasked.items() if n not in causes and n not in categories}
    if doubtful := [n for n, c in numeric.items() if _is_whole(c) and is_dense(c[~np.isnan(c)])]:
        notes.append(
            f"kept, though a different whole number in each row: {column_list(doubtful)} "
            "(list a row number in data.drop=[...])"
        )
    return table.drop(columns=list(causes))


def _is_whole(column: np.ndarray) -> bool:
    """Whether all numbers are whole, not counting NaN."""
    return not (np.floor(column) < column).any()


def _no_feature(name: str, column: np.ndarray, words: list[str] | None) -> str | None:
    """Why a column cannot be a feature, as far as it alone tells. `words` are its categories."""
    known = column[~np.isnan(column)]
    if not len(known):
        return "empty"
    if words is None:
        named = is_identifier_name(name) and _is_whole(known)
        return _IDENTIFIERS if named and len(np.unique(known)) == len(known) else None
    if all(re.fullmatch(DATE, word, re.ASCII) for word in words if word):
        return "dates"
    distinct = len(words) - ("" in words)
    if distinct > _MAX_CATEGORIES or distinct > max(20, len(known) / 2) or distinct == len(column):
        return "text with too many different values"
    return None


def _numberings(
    columns: dict[str, np.ndarray],
    categories: Categories,
    target: str,
    chosen: set[str],
    labels: bool,
) -> dict[str, str]:
    """The columns that only number rows, groups or the examples among repeated rows, and why."""
    rows = ~np.isnan(columns[target])
    features = {name: column[rows] for name, column in columns.items()}
    y = features.pop(target)
    y = pd.factorize(y)[0] if labels else y
    candidates = [name for name, x in features.items() if name not in chosen and _is_whole(x)]
    found: list[str] = []

    def identifies(name: str, rows: np.ndarray) -> bool:
        rows = rows & ~np.isnan(features[name])
        if name in categories:
            return 20 < len(np.unique(features[name][rows])) == rows.sum()
        others = (x[rows] for other, x in features.items() if other not in (name, *found))
        return identifies_rows(name, features[name][rows], y[rows], labels, others)

    for name in candidates:
        if identifies(name, np.ones(len(y), bool)):
            found.append(name)
    others = [x for name, x in features.items() if name not in found]
    # Where examples are repeated, a numbering of the examples shows among their first rows.
    if len(others) > 1 and len(y) and len(found) < len(candidates):
        firsts = ~pd.Series(input_groups(np.column_stack([*others, y]))).duplicated().to_numpy()
        for name in candidates if len(y) / 10 <= firsts.sum() < len(y) else []:
            if name not in found and identifies(name, firsts):
                # It adds nothing only if another feature tells the same examples apart.
                rest = [x[firsts] for other, x in features.items() if other not in (name, *found)]
                if rest and input_groups(np.column_stack(rest)).max() >= 0.9 * firsts.sum():
                    found.append(name)
    causes = dict.fromkeys(found, _IDENTIFIERS)
    for name in candidates:
        if name not in categories:
            known = ~np.isnan(features[name])
            x = features[name][known]
            if name not in found:
                if identifies_groups(name, x, y[known], labels):
                    causes[name] = _GROUPS
            elif not counts_from_one(x) and follows(x, y[known], labels):
                causes[name] = _FOLLOWED
    return causes


def _complete_rows(
    table: pd.DataFrame, target: str, missing: str, path: Path, notes: list[str]
) -> pd.DataFrame:
    """Apply `data.missing`. Empty features that remain are filled when they are encoded."""
    empty = table.isna()
    gaps = empty.any(axis=1)
    if not gaps.any():
        return table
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
    return table[~lost]


def _encode(
    numeric: pd.DataFrame, coded: list[np.ndarray], pool: np.ndarray, path: Path
) -> np.ndarray:
    """(rows, features): the numbers, then a 0/1 column for each category that the pool has."""
    categories = [np.unique(codes[pool]) for codes in coded]
    width = numeric.shape[1] + sum(map(len, categories))
    # These are float64, and are copied once more by the split.
    check_size(4 * len(pool) * width, f"The table {path}", "List columns in data.drop=[...].")
    values = numeric.to_numpy(np.float64)
    if (empty := np.isnan(values)).any():
        values = np.where(empty, numeric[pool].median().fillna(0), values)
    one_hot = [codes[:, None] == known for codes, known in zip(coded, categories, strict=True)]
    return np.concatenate([values, *one_hot], axis=1, out=np.empty((len(pool), width)))
