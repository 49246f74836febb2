"""Finding a table's header among its first rows, and lining up the rows below it."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from ....analysis.wording import counted
from ...errors import UserError, nearest

TEXT = "string[pyarrow]"
# How far down a title and notes may push the header.
HEAD_ROWS = 100
_CHUNK_ROWS = 5_000

# A row's number as an editor or a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]


def find_column(name: str | None, columns: Sequence[str], key: str, path: Path) -> str:
    """The column that `name` means, in whatever letter case."""
    if name is None:
        raise UserError(
            f"Name the column to predict with data.target=COLUMN. {path} has: "
            f"{', '.join(columns[:50])}."
        )
    matches = [column for column in columns if folded(column) == folded(name)]
    if name in matches or len(matches) == 1:
        return name if name in matches else matches[0]
    raise UserError(
        f"data.{key} names '{name}', but {path} has {'several such' if matches else 'no such'} "
        f"column{'s' if matches else ''} in its header row. {nearest(name, columns[:200])}"
    )


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(head: list[Row], target: str | None) -> Row | None:
    """The first of the fullest rows that name the target beside some other column."""
    if target is None:
        return None
    wanted = folded(target)
    rows = [row for row in head if _filled(row[1]) > 1 and wanted in map(folded, row[1])]
    # A first column of row numbers often has no name.
    return max(rows, key=lambda row: _filled(row[1][1:]), default=None)


def below_header(
    rows: Iterator[Row], target: str | None, path: Path, ragged: bool
) -> tuple[pd.DataFrame, list[str]]:
    rows = (row for row in rows if "".join(row[1]).strip())
    head = list(itertools.islice(rows, HEAD_ROWS))
    if not head:
        raise UserError(f"{path} is empty. Give a table with a header row and rows of data.")
    header = find_header(head, target) or max(head, key=lambda row: _filled(row[1]))
    names = [cell.strip() for cell in header[1]]
    if _filled(names) < 2:
        raise UserError(
            f"{path} has a single column. Give a target and at least one feature, separated by "
            "commas, semicolons, tabs or |."
        )
    find_column(target, [name for name in names if name], "target", path)
    above = head.index(header)
    for number, cells in head[:above]:
        numbers = sum(bool(re.fullmatch(r"[-+]?[\d.,]+", cell.strip())) for cell in cells)
        if _filled(cells) >= _filled(names) and 2 * numbers > _filled(cells):
            raise UserError(
                f"Row {number} of {path} looks like data but stands above the header, which is "
                f"row {header[0]}. Move the header to the top."
            )
    notes = [f"{counted(above, 'row')} above the header passed over"] if above else []
    while not names[-1]:
        names.pop()
    body = _even_rows(itertools.chain(head[above + 1 :], rows), header, len(names), path, ragged)
    chunks = []
    while chunk := dict(itertools.islice(body, _CHUNK_ROWS)):
        chunks.append(pd.DataFrame(list(chunk.values()), index=list(chunk), dtype=TEXT))
    if not chunks:
        raise UserError(f"{path} has no rows below its header. Add the data.")
    return pd.concat(chunks).set_axis(names, axis=1), notes


def _even_rows(
    rows: Iterable[Row], header: Row, width: int, path: Path, ragged: bool
) -> Iterator[Row]:
    """Rows of `width` cells. A sheet's short rows are padded, as are one-cell remarks."""
    for number, cells in rows:
        if len(cells) != width:
            short = len(cells) < width and not ragged and _filled(cells) > 1
            if short or _filled(cells[width:]):
                raise UserError(
                    f"Row {number} of {path} has {len(cells)} cells, but the header (row "
                    f"{header[0]}) names {width} columns. Give every column a name and every row "
                    "a cell for it, and put quotation marks around values that hold the separator."
                )
            cells = cells[:width] + [""] * (width - len(cells))
        # Files that were joined end to end repeat their header.
        if cells != header[1][:width]:
            yield number, cells


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
