"""Tables as CSV, LaTeX and Markdown files. What a user wrote stays text in each."""

import re
from collections.abc import Callable, Iterable
from math import isnan
from pathlib import Path
from typing import Any

import pandas as pd

from ..status import NULL_MARK, VACUOUS_MARK
from ..wording import counted
from .content import LEGEND, Cell, Content, Grid, grids, measured, split_grid, variants
from .findings import seed_warnings

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)

# What a page of LaTeX's article class holds in \footnotesize.
_WIDTH, _ROWS = 84, 45
# pandas' `escape="latex"` would leave < > | ` [ and * as they are.
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # At the start of a row, these would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", NULL_MARK: r"$^{\circ}$"}
)
_LATEX_START = r"\begin{center}\footnotesize\setlength{\tabcolsep}{4pt}"
# An underscore inside a word is never emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` without its index, with an apostrophe before text that reads as a formula.

    Numbers are untouched, also in a column that mixes them with text.
    """
    safe = frame.copy(deep=False)
    for place, (_, column) in enumerate(frame.items()):
        is_text = not pd.api.types.is_numeric_dtype(column)
        if is_text and any(_as_text(cell) is not cell for cell in column.unique()):
            safe.isetitem(place, column.astype(object).map(_as_text))
    # A cell is quoted only for the characters of the line ending, so this needs both.
    safe.to_csv(path, index=False, header=[_as_text(name) for name in frame], lineterminator="\r\n")


def summary_grids(content: Content) -> list[Grid]:
    """Every measure that has a number, in tables that fit a page and hold one variant each."""
    wholes = (
        whole
        for variant in variants(content)
        for whole in grids(content, variant, measured(content, variant), content.keys)
    )
    return [part for whole in wholes for part in split_grid(whole, _WIDTH)]


def latex(content: Content, grids: Iterable[Grid]) -> str:
    """For \\input into a document that loads booktabs."""
    lines = [r"% Needs \usepackage{booktabs}.", *map(_latex_text, _legend(content))]
    for part in grids:
        frame = _frame(part, _latex_text, _latex_cell)
        # A second level of headings puts the title above the names.
        frame.columns = pd.MultiIndex.from_product([[_latex_text(part.title)], frame.columns])
        columns = "l" * len(part.keys) + "r" * len(part.measures)
        for start in range(0, len(frame), _ROWS):
            page = frame[start : start + _ROWS].style.hide(axis="index")
            table = page.to_latex(column_format=columns, hrules=True, multicol_align="l")
            lines += ["", _LATEX_START, table + r"\end{center}"]
    return "\n".join(lines) + "\n"


def markdown(content: Content, grids: Iterable[Grid]) -> str:
    """Pipe tables, under a heading for each variant."""
    lines = [_markdown_text(" ".join(_legend(content)))]
    for part in grids:
        if (heading := f"## {_markdown_text(part.title)}") not in lines:
            lines += ["", heading]
        frame = _frame(part, _markdown_text, lambda cell: str(cell).replace("*", r"\*"))
        align = ["left"] * len(part.keys) + ["right"] * len(part.measures)
        lines += ["", frame.to_markdown(index=False, colalign=align, disable_numparse=True)]
    return "\n".join(lines) + "\n"


def _as_text(cell: Any) -> Any:
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def _frame(part: Grid, escape: Callable[[str], str], show: Callable[[Cell], str]) -> pd.DataFrame:
    rows = [[*map(escape, keys), *map(show, cells)] for keys, cells in part.rows()]
    return pd.DataFrame(rows, columns=[*map(escape, [*part.keys, *part.measures])], dtype=object)


def _legend(content: Content) -> list[str]:
    lines = [LEGEND, *seed_warnings(content)]
    if len(content.missing):
        lines.append(f"Failed or unfinished: {counted(len(content.missing), 'run')}.")
    if content.numbers.empty:
        lines.append("No run has a value.")
    return lines


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX).replace("--", "-{}-")


def _latex_cell(cell: Cell) -> str:
    if isnan(cell.value):
        return _latex_text(cell.text)
    text = r" \pm ".join(filter(None, [cell.text, cell.error]))
    text = re.sub(r"e(-?\d+)", r"{\\times}10^{\1}", text)
    marks = cell.marks.replace(NULL_MARK, r"\circ").replace(VACUOUS_MARK, r"\ast")
    return f"${text}{{}}^{{{marks}}}$" if marks else f"${text}$"


def _markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return _MARKDOWN.sub(r"\\\g<0>", text)
