"""MERGED: write this module's docstring."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ..status import NULL_MARK, VACUOUS_MARK
from ..wording import counted
from .content import LEGEND, Cell, Content, Grid, grid, measured, split, variants
from .findings import seed_warnings

# MERGED: Tables as files for other programs. What a user wrote stays text in each.

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` without its index, with an apostrophe before text that reads as a formula.

    Numbers are untouched, also in a column that mixes them with text.
    """
    safe = frame.copy(deep=False)
    for place, (_, column) in enumerate(frame.items()):
        is_text = not pd.api.types.is_numeric_dtype(column)
        if is_text and any(_inert(cell) is not cell for cell in column.unique()):
            safe.isetitem(place, column.astype(object).map(_inert))
    # A cell is quoted only for the characters of the line ending, so this needs both.
    safe.to_csv(path, index=False, header=[_inert(name) for name in frame], lineterminator="\r\n")


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


# MERGED: The summary as LaTeX and Markdown tables. What a user wrote stays text in both.

# What a page of LaTeX's article class holds in \footnotesize.
_WIDTH, _ROWS = 84, 45
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # At the start of a row, these would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", NULL_MARK: r"$^{\circ}$"}
)
# An underscore inside a word is never emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def summary_grids(content: Content) -> list[Grid]:
    """Every measure that has a number, in tables that fit a page and hold one variant each."""
    return [
        part
        for variant in variants(content)
        for part in split(grid(content, variant, measured(content, variant), content.keys), _WIDTH)
    ]


def latex(content: Content, grids: Iterable[Grid]) -> str:
    """For \\input into a document that loads booktabs."""
    lines = [r"% Needs \usepackage{booktabs}.", *map(_latex_text, _legend(content))]
    for part in grids:
        rows = (
            " & ".join([*map(_latex_text, keys), *map(_latex_cell, cells)]) + r" \\"
            for keys, cells in part.rows()
        )
        columns = "l" * len(part.keys) + "r" * len(part.measures)
        while page := list(islice(rows, _ROWS)):
            lines += [
                "",
                r"\begin{center}\footnotesize\setlength{\tabcolsep}{4pt}",
                rf"\begin{{tabular}}{{{columns}}}",
                r"\toprule",
                rf"\multicolumn{{{len(columns)}}}{{l}}{{{_latex_text(_title(part))}}} \\",
                " & ".join(map(_latex_text, [*part.keys, *part.measures])) + r" \\",
                r"\midrule",
                *page,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{center}",
            ]
    return "\n".join(lines) + "\n"


def markdown(content: Content, grids: Iterable[Grid]) -> str:
    lines = [_markdown_text(" ".join(_legend(content)))]
    variant = None
    for part in grids:
        if part.variant != variant:
            variant = part.variant
            lines += ["", f"## {_markdown_text(_title(part))}"]
        lines += ["", *_markdown_table(part)]
    return "\n".join(lines) + "\n"


def _legend(content: Content) -> list[str]:
    lines = [LEGEND, *seed_warnings(content)]
    if len(content.missing):
        lines.append(f"Failed or unfinished: {counted(len(content.missing), 'run')}.")
    return lines + ["No run has a value."] * content.numbers.empty


def _title(part: Grid) -> str:
    return f"{part.variant.capitalize()} variant"


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX).replace("--", "-{}-")


def _latex_cell(cell: Cell) -> str:
    if cell.value != cell.value:
        return _latex_text(cell.text)
    text = r" \pm ".join(filter(None, [cell.text, cell.error]))
    if "e" in text:
        text = re.sub(r"e(-?\d+)", r"{\\times}10^{\1}", text)
    marks = cell.marks.replace(NULL_MARK, r"\circ").replace(VACUOUS_MARK, r"\ast")
    return f"${text}{{}}^{{{marks}}}$" if marks else f"${text}$"


def _markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return _MARKDOWN.sub(r"\\\g<0>", text)


def _markdown_table(part: Grid) -> Iterator[str]:
    """Padded, so that it also reads as plain text."""
    columns = []
    for heading, keys in part.keys.items():
        texts = [_markdown_text(text) for text in (heading, *keys)]
        width = max(3, *map(len, texts))
        columns.append([t.ljust(width) for t in (texts[0], "-" * width, *texts[1:])])
    for heading, cells in part.measures.items():
        texts = [_markdown_text(heading), *(str(cell).replace("*", r"\*") for cell in cells)]
        width = max(4, *map(len, texts))
        columns.append([t.rjust(width) for t in (texts[0], "-" * (width - 1) + ":", *texts[1:])])
    return (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
