"""Features and a target from a CSV, TSV, Parquet or xlsx file."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import UserError
from ..config import DataConfig
from ..dependence import leak_notes
from ..examples import Examples, check_size
from ..splitting import choose_test
from ..targets import are_classes, encode_targets
from ..validation import DECIMALS
from .cells import read_cells
from .columns import (
    as_numbers,
    check_finite,
    column_list,
    empty_cells,
    named_columns,
    one_spelling,
    without_empty_words,
)
from .header import TEXT, find_column
from .numerals import parse_numbers
from .selection import complete_rows, features_and_target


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
