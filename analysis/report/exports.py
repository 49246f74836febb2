"""Tables as CSV, LaTeX and Markdown files. What a user wrote stays text in each."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from ..explanations import VARIANTS, label_noise_note
from ..status import NULL_MARK, PARTIAL_MARK, VACUOUS_MARK, legend_of
from ..tables import targets_of
from ..wording import MATH, PLUS_MINUS, counted
from .content import Cell, Content, Grid, grids, measured, split_grid, variants
from .findings import seed_warnings

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)

# What a page of LaTeX's article class holds in \footnotesize.
_WIDTH, _ROWS = 84, 45
# A variant whose measures need more tables than this shows only the main ones.
_MOST_TABLES = 4
# pandas' `escape="latex"` would leave < > | ` [ and * as they are.
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # At the start of a row, these would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", NULL_MARK: r"$^{\circ}$", PARTIAL_MARK: r"$^{\dagger}$"}
    | {"−": "$-$", "≤": r"$\le$", "≥": r"$\ge$", "≈": r"$\approx$", "√": r"$\surd$"}
    | {"∞": r"$\infty$", "‖": r"$\|$", "→": r"$\to$", "λ": r"$\lambda$", "Λ": r"$\Lambda$"}
    | {c: f"$\\{unicodedata.name(c).split()[-1].lower()}$" for c in "αβγδεζηθικμνξπρστυφχψω"}
    | {c: f"$\\{unicodedata.name(c).split()[-1].title()}$" for c in "ΓΔΘΞΠΣΦΨΩ"}
)
# What pdfLaTeX cannot set without further packages.
_BEYOND_PDFLATEX = re.compile("[^ -~¡-ª¬®-º¼-ÏÑ-Ýß-ïñ-ýÿ-ăĆ-ďĒ-ėĚ-ĥĨ-ĭİıĹ-ľŁ-ňŌ-ťŨ-űŴ-ž–—‘’“”…€]")
_LATEX_MARKS = {NULL_MARK: r"\circ", VACUOUS_MARK: r"\ast", PARTIAL_MARK: r"\dagger"}
_BOOKTABS = r"% Needs \usepackage{booktabs}."
_LATEX_START = r"\begin{center}\footnotesize\setlength{\tabcolsep}{4pt}"
# An underscore inside a word is never emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Sheet:
    """A table as it is printed. A row has its names, and then its cells.

    `header` has one line of headings, or a line for each key if the runs lie across.
    """

    header: list[list[str]]
    rows: list[tuple[Sequence[str], Sequence[Cell]]]
    title: str = ""

    @classmethod
    def of(cls, table: Grid, transposed: bool = False) -> "Sheet":
        """With a row for each run, or for each measure if `transposed`."""
        if not transposed:
            cells = list(zip(*table.measures.values(), strict=True))
            names = list(zip(*table.keys.values(), strict=True)) or [()] * len(cells)
            rows: list = list(zip(names, cells, strict=True))
            return cls([[*table.keys, *table.measures]], rows)
        header = [[key, *values] for key, values in table.keys.items()] or [["measure", "value"]]
        return cls(header, [([name], cells) for name, cells in table.measures.items()])

    @property
    def alignment(self) -> list[str]:
        names, cells = self.rows[0]
        return ["left"] * len(names) + ["right"] * len(cells)


def write_csv(frame: pd.DataFrame, path: Path | TextIO) -> None:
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


def latex_table(sheet: Sheet, legend: str) -> str:
    """A booktabs `tabular` with its legend below, for \\input into a `table` environment."""
    below = rf"\par\smallskip{{\footnotesize {_latex_text(legend)}\par}}"
    return f"{_BOOKTABS}\n{_tabular(sheet)}\n{below}\n"


def markdown_table(sheet: Sheet, legend: str) -> str:
    return f"{_pipe_table(sheet)}\n\n{_markdown_text(legend)}\n"


def summary_grids(content: Content) -> list[Grid]:
    """Each variant's grids, of every measure that has a number, or else of the main ones."""
    found = []
    for variant in variants(content):
        names = measured(content, variant)
        # The first test spares a large study the rounding of cells that it will not show.
        if len(content.runs) <= _MOST_TABLES * _ROWS:
            wholes = grids(content, variant, names, content.keys)
            if all(len(_pages(whole)) <= _MOST_TABLES for whole in wholes):
                found += wholes
                continue
        overview = content.tables.overview((variant,))
        main = {name for kind, bounds in overview for name in (*targets_of(kind, bounds), *bounds)}
        found += grids(content, variant, [name for name in names if name in main], content.keys)
    return found


def latex(content: Content, shown: Sequence[Grid]) -> str:
    """For \\input into a document that loads booktabs."""
    lines = [_BOOKTABS, *map(_latex_text, _legend(content, shown))]
    for sheet in (sheet for whole in shown for sheet in _pages(whole)):
        lines += ["", _LATEX_START, _tabular(sheet), r"\end{center}"]
    return "\n".join(lines) + "\n"


def markdown(content: Content, shown: Sequence[Grid]) -> str:
    """One pipe table for each variant, with its longer side down the page."""
    lines = [_markdown_text(" ".join(_legend(content, shown)))]
    for whole in shown:
        sheet = Sheet.of(whole, len(whole.measures) > _run_count(whole))
        lines += ["", f"## {_markdown_text(whole.title)}", "", _pipe_table(sheet)]
    return "\n".join(lines) + "\n"


def _pages(whole: Grid) -> list[Sheet]:
    """Tables that fit a page each. The runs lie across if that takes fewer."""
    title, runs = whole.title, range(_run_count(whole))
    down = [Sheet.of(part) for part in split_grid(whole, _WIDTH)]
    texts: list[list] = [*whole.keys.values(), *whole.measures.values()]
    widest = 2 + max(len(str(cell)) for column in texts for cell in column)
    count = max(1, (_WIDTH - max(map(len, [*whole.keys, *whole.measures]))) // widest)
    across = []
    for part in (slice(start, start + count) for start in runs[::count]):
        keys = {key: values[part] for key, values in whole.keys.items()}
        measures = {name: cells[part] for name, cells in whole.measures.items()}
        across.append(Sheet.of(Grid(whole.variant, keys, measures), True))

    def paged(sheets: Iterable[Sheet]) -> list[Sheet]:
        return [
            Sheet(sheet.header, sheet.rows[start : start + _ROWS], title)
            for sheet in sheets
            for start in range(0, len(sheet.rows), _ROWS)
        ]

    return min(paged(down), paged(across), key=len)


def _run_count(whole: Grid) -> int:
    return max(map(len, whole.measures.values()), default=0)


def _tabular(sheet: Sheet) -> str:
    columns = "".join(side[0] for side in sheet.alignment)
    header = [list(map(_latex_text, line)) for line in sheet.header]
    if sheet.title:
        header.insert(0, [rf"\multicolumn{{{len(columns)}}}{{l}}{{{_latex_text(sheet.title)}}}"])
    body = [[*map(_latex_text, names), *map(_latex_cell, cells)] for names, cells in sheet.rows]

    def lines(rows: list[list[str]]) -> str:
        # booktabs would read a parenthesis after a rule as that rule's option.
        return "".join(re.sub(r"^\(", "{}(", " & ".join(row)) + " \\\\\n" for row in rows)

    rules = f"\\toprule\n{lines(header)}\\midrule\n{lines(body)}\\bottomrule\n"
    return f"\\begin{{tabular}}{{{columns}}}\n{rules}\\end{{tabular}}"


def _pipe_table(sheet: Sheet) -> str:
    """Markdown has one line of headings, so several are joined."""
    from tabulate import tabulate

    header = [_markdown_text(", ".join(column)) for column in zip(*sheet.header, strict=True)]
    rows = [
        [*map(_markdown_text, names), *(str(cell).replace("*", r"\*") for cell in cells)]
        for names, cells in sheet.rows
    ]
    return tabulate(rows, header, "pipe", colalign=sheet.alignment, disable_numparse=True)


def _as_text(cell: Any) -> Any:
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def _legend(content: Content, shown: Sequence[Grid]) -> list[str]:
    cells = [cell for whole in shown for column in whole.measures.values() for cell in column]
    lines = [PLUS_MINUS, legend_of("".join({cell.marks for cell in cells}))]
    if any(cell.text == "n/a" for cell in cells):
        lines.append("n/a is not applicable.")
    if len(variants(content)) > 1:
        lines += [f"The {name} variant is {meaning}." for name, meaning in VARIANTS.items()]
    lines += [label_noise_note(content.tables.summary), *seed_warnings(content)]
    lines = list(filter(None, lines))
    if len(content.missing):
        lines.append(f"Failed or unfinished: {counted(len(content.missing), 'run')}.")
    if content.numbers.empty:
        lines.append("No run has a value.")
    present = {(name, each.variant) for each in shown for name in each.measures}
    if any((name, v) not in present for v in variants(content) for name in measured(content, v)):
        lines.append("Only the main measures fit. summary.csv and gapscope table have the others.")
    return lines


def _escaped(text: str, escape: Callable[[str], str]) -> str:
    """`text` on one line, escaped apart from the math that a user asked for."""
    parts = " ".join(text.split()).split(MATH)
    return "".join(f"${part}$" if place % 2 else escape(part) for place, part in enumerate(parts))


def _latex_text(text: str) -> str:
    def by_engine(found: re.Match[str]) -> str:
        """XeLaTeX and LuaLaTeX get the character, and pdfLaTeX its code point."""
        code = f"[U+{ord(found[0]):04X}]"
        if not found[0].isprintable():
            return f"{{{code}}}"
        return rf"{{\ifdefined\Umathchar {found[0]}\else {code}\fi}}"

    def escape(part: str) -> str:
        part = unicodedata.normalize("NFC", part).translate(_LATEX)
        return _BEYOND_PDFLATEX.sub(by_engine, re.sub("-(?=-)", "-{}", part))

    return _escaped(text, escape)


def _latex_cell(cell: Cell) -> str:
    if isnan(cell.value):
        return _latex_text(cell.text)
    text = r" \pm ".join(filter(None, [cell.text, cell.error]))
    text = re.sub(r"e(-?\d+)", r"{\\times}10^{\1}", text)
    marks = "".join(_LATEX_MARKS.get(mark, mark) for mark in cell.marks)
    return f"${text}{{}}^{{{marks}}}$" if marks else f"${text}$"


def _markdown_text(text: str) -> str:
    def escape(part: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", part.replace("&", "&amp;").replace("<", "&lt;"))

    # Even within math, a bare bar would end the cell.
    return re.sub(r"(?<!\\)\|", r"\\vert ", _escaped(text, escape))
