"""From a table's cells to columns of categories, and of numbers such as 1 234,5, $5, 5% or (5).

Each distinct text of a table is examined once, and its columns are then judged all at once.
"""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ....analysis.wording import counted
from ...config.schema import DataConfig
from ...support.errors import UserError
from .identifiers import are_codes

EMPTY_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4})(?:[ T].*)?"
_SPACERS = " \u00a0\u202f\u2009'’"
_SYMBOLS = "$€£¥₹%"
_WITH_UNIT = r"[^0-9A-Za-z]{0,3}[0-9][0-9., ]*[^0-9]{0,8}|[A-Z]{3} [-0-9., ]+"
# By the decimal mark: what may stand between groups of digits, the digits before the mark (India's
# 1,23,456 among them), and the whole number.
_GROUPING = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}
_DIGITS = {m: f"[0-9]+|[1-9][0-9]{{0,2}}(?:{g}[0-9]{{3}})+" for m, g in _GROUPING.items()}
_DIGITS["."] += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
_NUMBER = {
    mark: re.compile(f"[-+]?(?:(?:{digits})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?")
    for mark, digits in _DIGITS.items()
}
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)

# For each text column, by name: the text of each of its categories.
Categories = dict[str, list[str]]
Mask = np.ndarray


@dataclass(frozen=True)
class Cells:
    """A table whose columns are labelled by their place in `names`, and its rows by their number.

    numbers: the columns that the file's parser has read, as float64 with NaN for an empty cell.
    text: the other columns, as written.
    with_points: the places of those `numbers` whose spelling proves the decimal mark a point.
    """

    names: list[str]
    numbers: pd.DataFrame
    text: pd.DataFrame
    separator: str | None = None
    with_points: tuple[int, ...] = ()


def typed_columns(
    cells: Cells, config: DataConfig, notes: list[str]
) -> tuple[pd.DataFrame, Categories]:
    """The columns in use, by name, without the rows that hold only a remark.

    All are float64 with NaN for an empty cell. A text column holds places in its categories.
    """
    # Each text cell becomes a place in `words`, the distinct texts of the whole table.
    written = pd.Series(cells.text.to_numpy(object).ravel(), dtype="string[pyarrow]")
    codes, words = pd.factorize(written.str.strip())
    codes, words = codes.reshape(cells.text.shape), pd.Series(words)
    values = np.empty((len(codes), len(cells.names)), order="F")
    values[:, list(cells.numbers)] = cells.numbers
    values[:, list(cells.text)] = np.where((words == "").to_numpy(bool)[codes], np.nan, codes)
    present = ~np.isnan(values)

    names = pd.Index(cells.names, dtype=object)
    used = ~names.isin(config.drop) & ((names != "") | present.any(0))
    is_text = np.isin(np.arange(len(names)), list(cells.text))
    if names[used].has_duplicates:
        name = names[used][names[used].duplicated()][0]
        raise UserError(
            f"{config.path} has two columns {f'named {name!r}' if name else 'without a name'}. "
            "Give each column a name of its own."
        )
    text = pd.DataFrame(codes, cells.text.index, names[is_text]).loc[:, used[is_text]]
    codes = text.to_numpy(np.intp)
    for last in words.iloc[codes[-1, (codes == codes[-1]).sum(0) == 1]]:
        if _TOTAL.fullmatch(last):
            raise UserError(
                f"Row {text.index[-1]} of {config.path} says '{last}', so it seems to sum up the "
                "table and is no example. Delete that row, or move it up if it is an example."
            )
    remarks = _remarks(codes, words, present, used)
    values, names = values[:, used], names[used]
    if config.missing != "error" and remarks.any() and not remarks.all():
        rows = text.index[remarks]
        notes.append(f"{counted(len(rows), 'row')} of one cell left out (first: row {rows[0]})")
        text, values = text[~remarks], values[~remarks]

    proven = "." if used[list(cells.with_points)].any() else ""
    free = text.loc[:, ~text.columns.isin(config.categorical)]
    numbers = parse_numbers(free, words, proven, cells.separator, config)
    values[:, names.get_indexer(numbers.columns)] = numbers
    too_large = np.abs(values) > np.finfo(np.float32).max
    if too_large.any():
        place, row = np.argwhere(too_large.T)[0]
        raise UserError(
            f"{values[row, place]} in row {text.index[row]}, column '{names[place]}' of "
            f"{config.path} is no finite float32. Correct the cell, or leave it empty."
        )

    categories: Categories = {}
    vocabulary = words.to_numpy(object)
    for name, column in zip(text.columns, text.to_numpy().T, strict=True):
        if name in numbers:
            continue
        column, found = pd.factorize(column)
        spellings = vocabulary[found]
        if name not in config.categorical:
            spellings = _commonest_spellings(spellings, np.bincount(column), name, notes)
        merged, distinct = pd.factorize(spellings)
        values[:, names.get_loc(name)] = np.where(spellings == "", np.nan, merged)[column]
        categories[name] = distinct.tolist()
    return pd.DataFrame(values, text.index, names), categories


def _remarks(codes: np.ndarray, words: pd.Series, present: Mask, used: Mask) -> Mask:
    """A (rows,) mask of the rows of one cell, such as a footnote."""
    filled = present.sum(1)
    if used.sum() != 2:
        return filled == 1
    # With two columns, a lone number or known category is an example with an empty cell.
    example = present[:, used].any(1)
    other = ((words != "") & ~words.str.fullmatch(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")).to_numpy(bool)
    for column in codes.T:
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


def marks_that_read(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "", ".", "," or ".,"."""
    return "".join([mark for mark, number in _NUMBER.items() if number.fullmatch(cell.strip())])


def parse_numbers(
    codes: pd.DataFrame, words: pd.Series, known: str, separator: str | None, config: DataConfig
) -> pd.DataFrame:
    """Those columns that hold numbers, as float64 with NaN for an empty cell.

    `codes` gives each cell as a place in the distinct texts `words`. A column's decimal mark is the
    one that reads all of it. Where both do (1.234), it is `data.decimal` or the one that the other
    columns prove. `known` is the mark that columns outside `codes` have proved, or "".
    """
    cells, names, marks = codes.to_numpy(np.intp), codes.columns, config.decimal or ".,"
    empty = words.str.lower().isin(EMPTY_WORDS).to_numpy(bool)[cells]
    decorated = words.where(words.str.contains(f"[−({_SYMBOLS}]"))
    bare = decorated.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    bare = bare.str.replace(f"[{_SPACERS}]?[{_SYMBOLS}][{_SPACERS}]?", "", regex=True).fillna(words)
    # A currency or per cent sign is dropped only if every cell of the column has that one.
    signs = decorated.str.replace(f"[^{_SYMBOLS}]+", "", regex=True).fillna("")
    sign = pd.Index(["", *_SYMBOLS]).get_indexer(signs).astype(np.int8)[cells]
    shared = (empty | (sign == sign.max(0))).all(0) & (sign > 0)
    readable = (sign == 0) | shared
    values = {mark: np.where(readable, _values(bare, mark)[cells], np.nan) for mark in ".,"}
    fits = {mark: ~np.isnan(found) for mark, found in values.items()}
    point, comma = ((fits[mark] | empty).all(0) & (mark in marks) for mark in ".,")

    with_unit = words.str.fullmatch(_WITH_UNIT).to_numpy(bool)[cells]
    for place in np.flatnonzero(~point & ~comma & (fits["."] | fits[","] | with_unit).any(0)):
        rows = ~empty[:, place]
        column = pd.Series(words.array[cells[rows, place]], codes.index[rows], name=names[place])
        _refuse_faulty(column, {m: fit[rows, place] for m, fit in fits.items()}, config)

    only = {".": point & ~comma, ",": comma & ~point}
    proven = {mark for mark in only if only[mark].any() or mark == known}
    differs = (values["."] != values[","]) & ~empty & point & comma
    # Between commas, a quoted "1,2" may well be a list, and is too little proof.
    if proven == {","} and separator != ",":
        point &= ~comma
    elif proven != {"."}:
        for place in np.flatnonzero(differs.any(0)):
            at = differs[:, place].argmax(), place
            if separator == ";" or "," in words[cells[at]] or proven == {","}:
                raise UserError(
                    f"'{words[cells[at]]}' in row {codes.index[at[0]]}, column "
                    f"'{names[place]}' of {config.path} may mean {values['.'][at]:.10g} or "
                    f"{values[','][at]:.10g}. Set data.decimal=point for the first or "
                    "data.decimal=comma for the second."
                )
    numbers = pd.DataFrame(np.where(point, values["."], values[","]), codes.index, names)
    return numbers.loc[:, point | comma]


def _values(words: pd.Series, mark: str) -> np.ndarray:
    """The value of each text under the decimal `mark`, or NaN if it is no number."""
    numbers = words.where(words.str.fullmatch(_NUMBER[mark].pattern))
    numbers = numbers.str.replace(_GROUPING[mark], "", regex=True).str.replace(mark, ".")
    return numbers.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def _refuse_faulty(cells: pd.Series, fits: dict[str, np.ndarray], config: DataConfig) -> None:
    """Raise if a column that no mark reads is meant as numbers, and not as dates, codes or words.

    `fits` says for each decimal mark which of the `cells` it reads.
    """
    numeric = fits["."] | fits[","]
    if cells.str.fullmatch(DATE).all():
        return
    if 2 * numeric.sum() >= len(cells) or cells[numeric].nunique() > 2 * cells[~numeric].nunique():
        mark = max(config.decimal or ".,", key=lambda mark: fits[mark].sum())
        first = fits[mark].argmin()
        cause = "is not a number, though other cells of that column are"
        if numeric[first]:
            cause = f"does not fit the column's decimal mark, which is '{mark}' (data.decimal)"
    elif cells.str.fullmatch(_WITH_UNIT).mean() > 0.5 and cells.nunique() > 10:
        first, cause = numeric.argmin(), "looks like a number with a unit"
    else:
        return
    if not are_codes(cells):
        raise UserError(
            f"'{cells.iloc[first]}' in row {cells.index[first]}, column '{cells.name}' of "
            f"{config.path} {cause}. Write a plain number or leave the cell empty, or list the "
            "column in data.categorical=[...] if it holds categories, or in data.drop=[...]."
        )
