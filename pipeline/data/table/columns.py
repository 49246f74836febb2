"""From a table's cells to columns of numbers and columns of categories."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from ....analysis.wording import counted
from ...config.schema import DECIMALS, DataConfig
from ...support.errors import UserError
from .cells import Cells
from .numbers import TEXT, parse_numbers

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)

# For each text column, by name: the text of each of its categories.
Categories = dict[str, list[str]]


def typed_columns(
    cells: Cells,
    dropped: set[str],
    categorical: set[str],
    config: DataConfig,
    path: Path,
    notes: list[str],
) -> tuple[pd.DataFrame, Categories]:
    """The columns in use, by name, without the rows that hold only a remark.

    All are float64 with NaN for an empty cell. A text column holds places in its categories.
    """
    # Each text cell becomes a place in `words`, the distinct texts of the whole table.
    written = pd.Series(cells.text.to_numpy(object).ravel(), dtype=TEXT)
    codes, words = pd.factorize(written.str.strip())
    codes, words = codes.reshape(cells.text.shape), pd.Series(words)
    values = np.empty((len(codes), len(cells.names)), order="F")
    values[:, list(cells.numbers)] = cells.numbers
    values[:, list(cells.text)] = np.where((words == "").to_numpy(bool)[codes], np.nan, codes)
    present = ~np.isnan(values)

    names = pd.Index(cells.names, dtype=object)
    used = ~names.isin(dropped) & ((names != "") | present.any(0))
    is_text = np.isin(np.arange(len(names)), list(cells.text))
    if names[used].has_duplicates:
        name = names[used][names[used].duplicated()][0]
        raise UserError(
            f"{path} has two columns {f'named {name!r}' if name else 'without a name'}. "
            "Give each column a name of its own."
        )
    text = pd.DataFrame(codes, cells.text.index, names[is_text]).loc[:, used[is_text]]
    _refuse_total(text, words, path)
    remarks = _remarks(text, words, present, used)
    values, names = values[:, used], names[used]
    if config.missing != "error" and remarks.any() and not remarks.all():
        rows = text.index[remarks]
        notes.append(f"{counted(len(rows), 'row')} of one cell left out (first: row {rows[0]})")
        text, values = text[~remarks], values[~remarks]

    marks = DECIMALS.get(config.decimal or "", config.decimal) or ".,"
    proven = "." if used[list(cells.with_points)].any() else ""
    free = text.loc[:, ~text.columns.isin(categorical)]
    numbers = parse_numbers(free, words, marks, proven, cells.separator, path)
    values[:, names.get_indexer(numbers.columns)] = numbers
    too_large = np.abs(values) > np.finfo(np.float32).max
    if too_large.any():
        place, row = np.argwhere(too_large.T)[0]
        raise UserError(
            f"{values[row, place]} in row {text.index[row]}, column '{names[place]}' of {path} is "
            "no finite float32. Correct the cell, or leave it empty."
        )

    categories: Categories = {}
    vocabulary = words.to_numpy(object)
    for name, column in zip(text.columns, text.to_numpy().T, strict=True):
        if name in numbers:
            continue
        column, found = pd.factorize(column)
        spellings = vocabulary[found]
        if name not in categorical:
            spellings = _commonest_spellings(spellings, np.bincount(column), name, notes)
        merged, distinct = pd.factorize(spellings)
        values[:, names.get_loc(name)] = np.where(spellings == "", np.nan, merged)[column]
        categories[name] = distinct.tolist()
    return pd.DataFrame(values, text.index, names), categories


def _refuse_total(text: pd.DataFrame, words: pd.Series, path: Path) -> None:
    codes = text.to_numpy(np.intp)
    for last in words.iloc[codes[-1, (codes == codes[-1]).sum(0) == 1]]:
        if _TOTAL.fullmatch(last):
            raise UserError(
                f"Row {text.index[-1]} of {path} says '{last}', so it seems to sum up the table "
                "and is no example. Delete that row, or move it up if it is an example."
            )


def _remarks(
    text: pd.DataFrame, words: pd.Series, present: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """A (rows,) mask of the rows of one cell, such as a footnote."""
    filled = present.sum(1)
    if used.sum() != 2:
        return filled == 1
    # With two columns, a lone number or known category is an example with an empty cell.
    example = present[:, used].any(1)
    other = ((words != "") & ~words.str.fullmatch(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")).to_numpy(bool)
    for column in text.to_numpy().T:
        example &= ~other[column] | np.isin(column, column[filled > 1])
    return (filled == 1) & ~example


def _commonest_spellings(
    words: np.ndarray, counts: np.ndarray, name: str, notes: list[str]
) -> np.ndarray:
    """`Rose`, `rose` and `rose.` become the commonest of them. `a` and `A` stay two."""
    commonest: dict[str, str] = {}
    spellings = words.copy()
    for place in np.argsort(-counts, kind="stable"):
        normal = " ".join(unicodedata.normalize("NFC", words[place]).split())
        key = unicodedata.normalize("NFKC", normal).casefold().removesuffix(".")
        spellings[place] = commonest.setdefault(key if key[1:] else normal, normal)
    if len(commonest) < len(words):
        notes.append(f"spellings in {name} that differ only in case, spacing or a final dot merged")
    return spellings
