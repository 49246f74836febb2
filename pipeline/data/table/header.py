"""Finding a table's header among its first rows, and the columns that the user names.

pandas must be told which row is the header. Here that is found out, since a title may stand above
it, and a file may have none.
"""

import itertools
import re
import unicodedata
from functools import partial
from typing import NamedTuple

from ....analysis.wording import counted
from ...config.schema import DataConfig
from ...support.errors import UserError, nearest
from .columns import EMPTY_WORDS
from .identifiers import is_identifier_name

# A number or a date, however it is spelled.
_NUMERAL = re.compile(r"[\W_]*\d[\W\d]*(?:e[-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?")
_NUMBERED = re.compile(r"column\d+")


class Row(NamedTuple):
    """`number` is as an editor or a spreadsheet shows it. `text` is the row in a text file."""

    number: int
    cells: list[str]
    text: str = ""


def column_names(
    head: list[Row], config: DataConfig, notes: list[str]
) -> tuple[list[str], int, bool]:
    """The names, where in `head` the table starts, and whether that row is a header.

    `head` holds the first rows that are not blank. Without a header, the names are `column1`,
    `column2` and so on: plain numbers could be counted from 0 or 1, or be taken for a cell.
    """
    path = config.path
    if not head:
        raise UserError(f"{path} is empty. Give a table with one example in each row.")
    if all(filled(row.cells) < 2 for row in head):
        raise UserError(
            f"{path} has a single column. Give a target and at least one feature, separated by "
            "commas, semicolons, tabs, | or spaces."
        )
    start, headed = _first_row(head, config)
    first = head[start]
    if start:
        what = "header" if headed else "data"
        notes.append(f"{counted(start, 'row')} above the {what} passed over")
    if not headed:
        width = max(len(trimmed(row.cells)) for row in head[start:])
        names = [f"column{place}" for place in range(1, width + 1)]
        if folded(config.target or "") not in names:
            raise UserError(
                f"{path} has no header row, as row {first.number} ({', '.join(first.cells[:5])}) "
                f"holds values. Its columns are named column1 to {names[-1]}, so choose the target "
                f"as in data.target={names[-1]}. If that row does hold the names, set "
                "data.header=true."
            )
        notes.append(f"no header row, so the columns are named column1 to {names[-1]}")
        return names, start, False

    names = [cell.strip() for cell in trimmed(first.cells)]
    find_column(config.target, [name for name in names if name], "target", path)
    for row in head[:start]:
        numbers = sum(bool(re.fullmatch(r"[-+]?[\d.,]+", cell.strip())) for cell in row.cells)
        if filled(row.cells) >= filled(names) and 2 * numbers > filled(row.cells):
            raise UserError(
                f"Row {row.number} of {path} looks like data but stands above the header, which is "
                f"row {first.number}. Move the header to the top."
            )
    if first.text and _lacks_row_names(first.cells, head[start + 1 :]):
        names.insert(0, "")
        notes.append("the header is one cell short, so the first column is read as row names")
    return names, start, True


def find_column(name: str | None, columns: list[str], key: str, path: str | None) -> str:
    """The column that `name` means, in whatever letter case."""
    if name is None:
        raise UserError(
            f"Name the column to predict with data.target=COLUMN. {path} has: "
            f"{', '.join(columns[:50])}."
        )
    matches = [column for column in columns if folded(column) == folded(name)]
    if name in matches or len(matches) == 1:
        return name if name in matches else matches[0]
    hint = nearest(name, columns[:200])
    if _NUMBERED.fullmatch(folded(name)) and "column1" not in columns:
        hint += " If the file has no header, set data.header=false."
    has = "several such columns" if matches else "no such column"
    raise UserError(f"data.{key} names '{name}', but {path} has {has} in its header row. {hint}")


def folded(name: str) -> str:
    """Without letter case, extra spaces, or the `#` that makes a comment of a header."""
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return plain.removeprefix("#").lstrip() or plain


def find_header(head: list[Row], target: str | None) -> Row | None:
    """The first of the fullest rows that name the target beside some other column."""
    if target is None:
        return None
    wanted = folded(target)
    # Searching each row as a whole first spares folding most cells of a wide table.
    rows = (row for row in head if wanted in folded("," + ",".join(row.cells)))
    named = [row for row in rows if filled(row.cells) > 1 and wanted in map(folded, row.cells)]
    # A first column of row numbers often has no name.
    return max(named, key=lambda row: filled(row.cells[1:]), default=None)


def _first_row(head: list[Row], config: DataConfig) -> tuple[int, bool]:
    """Where in `head` the table starts, and whether that row is a header."""
    is_header = partial(_holds_names, head, target=config.target)
    named = find_header(head, config.target)
    if named and (config.header or (config.header is None and is_header(head.index(named)))):
        return head.index(named), True
    start = max(range(len(head)), key=lambda place: filled(head[place].cells))
    # The first rows of the table may have empty cells. A title has fewer cells, or just words.
    while start and not is_header(start):
        above, here = head[start - 1].cells, head[start].cells
        lone = filled(above) == 1 and not _NUMERAL.fullmatch("".join(above))
        short = len(above) < len(here) - 1
        if lone or short or (filled(above) < filled(here) / 2 and is_header(start - 1)):
            break
        start -= 1
    return start, is_header(start) if config.header is None else config.header


def _holds_names(head: list[Row], at: int, target: str | None) -> bool:
    """Whether a row's cells are the names of the columns below, and not more of their values."""
    below = [r.cells for r in head[at + 1 :] if r.cells != head[at].cells and filled(r.cells) > 1]
    wanted, cells = folded(target or ""), list(map(folded, head[at].cells))
    by_number = _NUMBERED.fullmatch(wanted)
    # Each numeral and each word, with whether it comes again in its column.
    numerals, words, above_numbers = [], [], 0
    # The target's cell usually settles the matter, so it comes first. Numerals keep their order.
    first = None if wanted.isdecimal() else wanted
    for place, cell in sorted(enumerate(cells), key=lambda item: item[1] != first):
        if cell in EMPTY_WORDS:
            continue
        column = [folded(row[place]) for row in below if place < len(row)]
        column = [value for value in column if value not in EMPTY_WORDS]
        if _NUMERAL.fullmatch(cell):
            numerals.append((cell, cell in column))
        elif sum(bool(_NUMERAL.fullmatch(value)) for value in column) > 0.9 * len(column) > 0:
            above_numbers += 1
            if not by_number or wanted in cells:
                return True
        elif cell == wanted and cell not in column:
            return True
        else:
            words.append(cell in column)
    # Where the user counts columns, a stray word among a row's numbers is a faulty cell.
    if above_numbers > len(numerals) / 2:
        return True
    if not numerals:
        # A name does not come again in its column, and a category does.
        return not (by_number and any(words)) and 2 * sum(words) <= len(words)
    # Names may be numbers that count up evenly, as years and pandas' own names do.
    if not all(cell.isdecimal() for cell, _ in numerals) or all(again for _, again in numerals):
        return False
    steps = {int(b) - int(a) for (a, _), (b, _) in itertools.pairwise(numerals)}
    if len(numerals) == 2:
        return steps == {1} and not by_number
    return len(steps) == 1 and min(steps) > 0


def _lacks_row_names(header: list[str], rows: list[Row]) -> bool:
    """Whether each row starts with a name of its own that the header has no cell for, as in R."""
    below = [row.cells for row in rows if row.cells != header and filled(row.cells) > 1]
    if {len(cells) for cells in below} != {len(header) + 1}:
        return False
    if not (header[0].strip() and header[-1].strip() and any(row[-1].strip() for row in below)):
        return False
    # The header's first name may be the first column's after all, and another one be missing.
    claimed = is_identifier_name(header[0].strip()) or folded(header[0]) == "name"
    if claimed and any(_FRACTION.fullmatch(cells[1].strip()) for cells in below):
        return False
    first = [cells[0].strip() for cells in below]
    fractions = sum(bool(_FRACTION.fullmatch(cell)) for cell in first)
    return len(set(first)) == len(first) and fractions < len(first) / 2


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def filled(cells: list[str]) -> int:
    """How many of the cells are not empty."""
    return len(list(filter(str.strip, cells)))
