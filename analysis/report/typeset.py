"""The summary as LaTeX and Markdown tables. What a user wrote stays text in both."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from ..status import NULL_MARK, VACUOUS_MARK
from ..wording import counted
from .content import Content
from .findings import seed_warnings
from .grids import LEGEND, Cell, Grid, grid, measured, split, variants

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
