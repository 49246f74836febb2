"""Numbers as people write them: 1,234.5, 1 234,5, $5, 5% or (5).

Each distinct text of a table is examined once, and its columns are then judged all at once.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ...support.errors import UserError
from .identifiers import are_codes

TEXT = "string[pyarrow]"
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


def marks_that_read(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "", ".", "," or ".,"."""
    return "".join([mark for mark, number in _NUMBER.items() if number.fullmatch(cell.strip())])


def parse_numbers(
    codes: pd.DataFrame, words: pd.Series, marks: str, known: str, separator: str | None, path: Path
) -> pd.DataFrame:
    """Those columns that hold numbers, as float64 with NaN for an empty cell.

    `codes` gives each cell as a place in the distinct texts `words`. A column's decimal mark is the
    one of `marks` that reads all of it. Where both do (1.234), it is the one that the other columns
    prove. `known` is the mark that columns outside `codes` have proved, or "".
    """
    cells, names = codes.to_numpy(np.intp), codes.columns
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
        _refuse_faulty(column, {m: fit[rows, place] for m, fit in fits.items()}, marks, path)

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
                    f"'{names[place]}' of {path} may mean {values['.'][at]:.10g} or "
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


def _refuse_faulty(cells: pd.Series, fits: dict[str, np.ndarray], marks: str, path: Path) -> None:
    """Raise if a column that no mark reads is meant as numbers, and not as dates, codes or words.

    `fits` says for each decimal mark which of the `cells` it reads.
    """
    numeric = fits["."] | fits[","]
    if cells.str.fullmatch(DATE).all():
        return
    if 2 * numeric.sum() >= len(cells) or cells[numeric].nunique() > 2 * cells[~numeric].nunique():
        mark = max(marks, key=lambda mark: fits[mark].sum())
        row = cells.index[fits[mark].argmin()]
        cause = "is not a number, though other cells of that column are"
        if numeric[fits[mark].argmin()]:
            cause = f"does not fit the column's decimal mark, which is '{mark}' (data.decimal)"
    elif cells.str.fullmatch(_WITH_UNIT).mean() > 0.5 and cells.nunique() > 10:
        row = cells.index[numeric.argmin()]
        cause = "looks like a number with a unit"
    else:
        return
    if are_codes(cells):
        return
    raise UserError(
        f"'{cells[row]}' in row {row}, column '{cells.name}' of {path} {cause}. Write a plain "
        "number or leave the cell empty, or list the column in data.categorical=[...] if it holds "
        "categories, or in data.drop=[...]."
    )
