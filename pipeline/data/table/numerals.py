"""Which columns of text hold numbers, and what numbers."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import UserError
from .identifiers import are_codes

EMPTY_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4})(?:[ T].*)?"
_SPACERS = " \u00a0\u202f\u2009'’"
_SYMBOL = r"[$€£¥₹%]"
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_DECORATED = r"[^0-9A-Za-z]{0,3}[0-9][0-9., ]*[^0-9]{0,8}|[A-Z]{3} [-0-9., ]+"
_OTHER = {".": ",", ",": "."}


def is_empty(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(EMPTY_WORDS)


def parse_numbers(
    columns: dict[str, pd.Series], decimal: str | None, separator: str | None, path: Path
) -> dict[str, pd.Series]:
    """Those columns that hold numbers, as float64 with NaN for an empty cell.

    The decimal mark is `decimal` if that is given. Else it is the mark that reads the whole
    column, or, where both do (1.234), the one that the other columns prove.
    """
    marks = decimal or ".,"
    readings = {}
    for name, cells in columns.items():
        if found := _readings(cells[~is_empty(cells)], marks, name, path):
            readings[name] = found
    proven = {mark for found in readings.values() if len(found) == 1 for mark in found}

    numbers = {}
    for name, found in readings.items():
        values = next(iter(found.values()))
        if len(found) == 2 and (differs := found["."] != found[","]).any():
            row = differs.idxmax()
            cell = columns[name][row]
            # Between commas, a quoted "1,2" may well be a list, and is too little proof.
            if proven == {"."} or (proven == {","} and separator != ","):
                values = found[next(iter(proven))]
            elif separator == ";" or "," in cell or proven == {","}:
                raise UserError(
                    f"'{cell}' in row {row}, column '{name}' of {path} may mean "
                    f"{found['.'][row]:.10g} or {found[','][row]:.10g}. Set data.decimal=point "
                    "for the first or data.decimal=comma for the second."
                )
        numbers[name] = values.reindex(columns[name].index)
    return numbers


def _readings(cells: pd.Series, marks: str, name: str, path: Path) -> dict[str, pd.Series]:
    """The column's values under each decimal mark that reads all of it. Nothing if it is text."""
    bare = cells if cells.str.fullmatch(_PLAIN).all() else _undecorated(cells)
    fits = {mark: bare.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}
    if whole := [mark for mark in marks if fits[mark].all()]:
        return {mark: _values(bare, mark) for mark in whole}

    numeric = fits["."] | fits[","]
    if cells.str.fullmatch(DATE).all():
        return {}
    if 2 * numeric.sum() >= len(cells) or cells[numeric].nunique() > 2 * cells[~numeric].nunique():
        mark = max(marks, key=lambda mark: fits[mark].sum())
        row = cells.index[fits[mark].argmin()]
        cause = "is not a number, though other cells of that column are"
        if numeric[fits[mark].argmin()]:
            cause = f"does not fit the column's decimal mark, which is '{mark}' (data.decimal)"
    elif cells.str.fullmatch(_DECORATED).mean() > 0.5 and cells.nunique() > 10:
        row = cells.index[numeric.argmin()]
        cause = "looks like a number with a unit"
    else:
        return {}
    if are_codes(cells):
        return {}
    raise UserError(
        f"'{cells[row]}' in row {row}, column '{name}' of {path} {cause}. Write a plain number or "
        "leave the cell empty, or list the column in data.categorical=[...] if it holds "
        "categories, or in data.drop=[...]."
    )


def _undecorated(cells: pd.Series) -> pd.Series:
    """Without a currency or per cent sign that every cell has, and with (5) and −5 as -5."""
    cells = cells.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    first = cells.iloc[:1].str.extract(f"({_SYMBOL})").iloc[0, 0]
    if isinstance(first, str) and cells.str.contains(first, regex=False).all():
        return cells.str.replace(f"[{_SPACERS}]?[{first}][{_SPACERS}]?", "", regex=True)
    return cells


def _pattern(mark: str) -> str:
    """A number with `mark` before its decimals, its digits perhaps in groups (1,234 or 1 234)."""
    group = f"[{_OTHER[mark]}{_SPACERS}]"
    grouped = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"
    if mark == ",":
        grouped = grouped.partition("|")[0]
    return f"[-+]?(?:(?:{grouped}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _values(cells: pd.Series, mark: str) -> pd.Series:
    plain = cells.str.replace(f"[{_OTHER[mark]}{_SPACERS}]", "", regex=True).str.replace(mark, ".")
    return plain.astype("float64[pyarrow]").astype(np.float64)
