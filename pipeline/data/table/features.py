"""A table's features and target: which columns and rows are used, and how they are encoded."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted, listed
from ...config.schema import DECIMALS, SEPARATORS, DataConfig
from ...support.errors import UserError
from ..dependence import Columns, leak_notes
from ..examples import Examples, check_size
from ..preprocess import are_classes, choose_test, encode_targets
from .cells import read_cells
from .columns import DATE, EMPTY_WORDS, Categories, typed_columns
from .header import find_column
from .identifiers import IDENTIFIERS, is_dense, is_identifier_name, numberings

# One-hot columns for more categories than this would make memory grow faster than the table.
_MAX_CATEGORIES = 200


def read_table(config: DataConfig, path: Path) -> Examples:
    # The other modules get a copy of `config` with marks in place of their names.
    decimal = DECIMALS.get(config.decimal or "", config.decimal)
    separator = SEPARATORS.get(config.separator or "", config.separator)
    config = replace(config, path=str(path), decimal=decimal, separator=separator)
    notes: list[str] = []
    cells = read_cells(config, path, notes)
    if not len(cells.text):
        raise UserError(f"{path} has no rows below its header. Add the data.")
    # From here on, the keys spell each column as the file does.
    config.target = target = find_column(config.target, cells.names, "target", config.path)
    for key in ("drop", "keep", "categorical"):
        names = [find_column(name, cells.names, key, config.path) for name in getattr(config, key)]
        setattr(config, key, names)
    if target in config.drop:
        raise UserError(f"data.drop lists the target '{target}'. Take it off that list.")
    if both := sorted(set(config.drop) & set(config.keep)):
        raise UserError(f"data.drop and data.keep both list '{both[0]}'. Take it off one list.")
    if target in config.categorical and config.task == "auto":
        config.task = "classification"

    table, categories = typed_columns(cells, config, notes)
    if target in categories and target not in config.categorical:
        table[target] = _without_empty_words(table[target], categories[target], config)
    table = table.drop(columns=_unused_columns(_by_name(table), categories, target, config, notes))
    table = _complete_rows(table, config, notes)

    columns = _by_name(table)
    y = columns.pop(target)
    if target in categories:
        y = np.array(categories[target], object)[y.astype(int)]
    y, classes = encode_targets(y, config.task, f"column '{target}' of {path}")
    # Categories are numbered as they first appear, so that their spelling does not matter.
    coded = {
        name: pd.factorize(column, use_na_sentinel=False)[0]
        for name, column in columns.items()
        if name in categories or name in config.categorical
    }
    for name in coded.keys() & categories.keys():
        columns[name] = np.where(np.isnan(columns[name]), np.nan, coded[name])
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
    empty = numeric.isna().to_numpy()
    masks = (empty[~test], empty[test]) if empty.any() else None
    examples = Examples(
        x[~test], y[~test], x[test], y[test], classes, indicators, tuple(notes), masks
    )
    return examples.filled_from(slice(None))


def column_list(names: list[str]) -> str:
    return listed([name or "the unnamed column" for name in names])


def _by_name(table: pd.DataFrame) -> Columns:
    return dict(zip(table.columns, table.to_numpy().T, strict=True))


def _without_empty_words(labels: pd.Series, words: list[str], config: DataConfig) -> pd.Series:
    unclear = labels.isin([code for code, word in enumerate(words) if word.lower() in EMPTY_WORDS])
    if unclear.any() and config.missing != "drop":
        row = unclear.idxmax()
        raise UserError(
            f"'{words[int(labels[row])]}' in row {row}, column '{labels.name}' of {config.path} "
            "may be a class or a missing label. Set data.missing=drop to leave such rows out, or "
            "list the column in data.categorical=[...] to make it a class."
        )
    return labels.mask(unclear)


def _unused_columns(
    columns: Columns, categories: Categories, target: str, config: DataConfig, notes: list[str]
) -> list[str]:
    """The columns to leave out. One that the user has listed as a feature stays."""
    chosen = {target, *config.keep, *config.categorical}
    unasked = {n: c for n, c in columns.items() if n not in chosen}
    causes = {n: why for n, c in unasked.items() if (why := _no_feature(n, c, categories.get(n)))}
    rows = ~np.isnan(columns[target])
    features = {name: column[rows] for name, column in columns.items() if name not in causes}
    y = features.pop(target)
    if target in categories or are_classes(y, config.task):
        y = pd.factorize(y)[0]
    whole = [name for name, x in features.items() if name in unasked and _is_whole(x)]
    found = numberings(features, y, whole, set(categories))
    # A lone feature stays: it is all that there is to learn from, as the x of a curve is.
    if len(features) > 1 or any(map(is_identifier_name, found)):
        causes |= found
    left_out: dict[str, list[str]] = {}
    for name in filter(causes.__contains__, columns):
        left_out.setdefault(causes[name], []).append(name)
    reasons = [f"left out as {why}: {column_list(names)}" for why, names in left_out.items()]
    if len(columns) - len(causes) < 2:
        why = "; ".join(reasons) or "see data.drop"
        raise UserError(
            f"{config.path} has no feature beside the target ({why}). Add columns of numbers or "
            "categories, or list columns in data.keep=[...]."
        )
    notes += reasons
    numeric = {n: c for n, c in unasked.items() if n not in causes and n not in categories}
    if doubtful := [n for n, c in numeric.items() if _is_whole(c) and is_dense(c[~np.isnan(c)])]:
        notes.append(
            f"kept, though a different whole number in each row: {column_list(doubtful)} "
            "(list a row number in data.drop=[...])"
        )
    return list(causes)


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
        return IDENTIFIERS if named and len(np.unique(known)) == len(known) else None
    if all(re.fullmatch(DATE, word, re.ASCII) for word in words if word):
        return "dates"
    distinct = len(words) - ("" in words)
    if distinct > _MAX_CATEGORIES or distinct > max(20, len(known) / 2) or distinct == len(column):
        return "text with too many different values"
    return None


def _complete_rows(table: pd.DataFrame, config: DataConfig, notes: list[str]) -> pd.DataFrame:
    """Apply `data.missing`. Empty features that remain are filled when they are encoded."""
    empty = table.isna()
    gaps = empty.any(axis=1)
    if not gaps.any():
        return table
    row = gaps.idxmax()
    where = f"row {row}, column '{empty.loc[row].idxmax()}'"
    if config.missing == "error":
        raise UserError(
            f"The cell in {where} of {config.path} is empty. Fill it in, or set data.missing=fill "
            "or data.missing=drop."
        )
    lost = gaps if config.missing == "drop" else empty[config.target]
    what = "an empty cell" if config.missing == "drop" else "no target"
    if lost.all():
        raise UserError(
            f"Every row of {config.path} has {what}, starting at {where}. Fill the cells in, or "
            "list the column in data.drop=[...]."
        )
    if count := lost.sum():
        notes.append(f"{counted(count, 'row')} with {what} left out (first: row {lost.idxmax()})")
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
    one_hot = [codes[:, None] == known for codes, known in zip(coded, categories, strict=True)]
    return np.concatenate([values, *one_hot], axis=1, out=np.empty((len(pool), width)))
