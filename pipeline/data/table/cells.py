"""MERGED: write this module's docstring."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ....analysis.wording import counted
from ...config.schema import DECIMALS, SEPARATORS, DataConfig
from ...support.errors import UserError, nearest
from .numbers import EMPTY_WORDS, is_identifier_name

# MERGED: Finding a table's header, if it has one, and lining up the rows below it.

TEXT = "string[pyarrow]"
# How far down a title and notes may push the header.
HEAD_ROWS = 100
_CHUNK_ROWS = 5_000
# A number or a date, however it is spelled.
_NUMERAL = re.compile(r"[\W_]*\d[\W\d]*(?:e[-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?")
_NUMBERED = re.compile(r"column\d+")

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
    hint = nearest(name, columns[:200])
    if _NUMBERED.fullmatch(folded(name)) and "column1" not in columns:
        hint += " If the file has no header, set data.header=false."
    raise UserError(
        f"data.{key} names '{name}', but {path} has {'several such' if matches else 'no such'} "
        f"column{'s' if matches else ''} in its header row. {hint}"
    )


def folded(name: str) -> str:
    """Without letter case, extra spaces, or the `#` that makes a comment of a header."""
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return plain.removeprefix("#").lstrip() or plain


def find_header(head: list[Row], target: str | None) -> Row | None:
    """The first of the fullest rows that name the target beside some other column."""
    if target is None:
        return None
    wanted = folded(target)
    rows = [row for row in head if _filled(row[1]) > 1 and wanted in map(folded, row[1])]
    # A first column of row numbers often has no name.
    return max(rows, key=lambda row: _filled(row[1][1:]), default=None)


def below_header(
    rows: Iterator[Row], config: DataConfig, path: Path, ragged: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The table and notes. Without a header, its columns are `column1`, `column2` and so on."""
    rows = (row for row in rows if "".join(row[1]).strip())
    head = list(itertools.islice(rows, HEAD_ROWS))
    if not head:
        raise UserError(f"{path} is empty. Give a table with one example in each row.")
    if all(_filled(cells) < 2 for _, cells in head):
        raise UserError(
            f"{path} has a single column. Give a target and at least one feature, separated by "
            "commas, semicolons, tabs, | or spaces."
        )
    start, headed = _first_row(head, config)
    first, notes = head[start], []
    if start:
        notes.append(
            f"{counted(start, 'row')} above the {'header' if headed else 'data'} passed over"
        )
    if headed:
        names = _header_names(head[: start + 1], config.target, path)
        if not ragged and _lacks_row_names(first[1], [cells for _, cells in head[start + 1 :]]):
            names.insert(0, "")
            notes.append("the header is one cell short, so the first column is read as row names")
    else:
        names = _numbered_names(head[start:], config, path)
        notes.append(f"no header row, so the columns are named column1 to {names[-1]}")
    body: Iterator[Row] = itertools.chain(head[start + headed :], rows)
    if headed:
        # Files that were joined end to end repeat their header.
        header = _trimmed(first[1])
        body = (row for row in body if _trimmed(row[1]) != header)
    body = _even_rows(body, first, len(names), path, ragged)
    chunks = []
    while chunk := dict(itertools.islice(body, _CHUNK_ROWS)):
        chunks.append(pd.DataFrame(list(chunk.values()), index=list(chunk), dtype=TEXT))
    if not chunks:
        raise UserError(f"{path} has no rows below its header. Add the data.")
    return pd.concat(chunks).set_axis(names, axis=1), notes


def _first_row(head: list[Row], config: DataConfig) -> tuple[int, bool]:
    """Where in `head` the table starts, and whether that row is a header."""

    def is_header(place: int) -> bool:
        return _holds_names(head[place][1], [row[1] for row in head[place + 1 :]], config.target)

    named = find_header(head, config.target)
    if named and (config.header or (config.header is None and is_header(head.index(named)))):
        return head.index(named), True
    start = max(range(len(head)), key=lambda place: _filled(head[place][1]))
    # The first rows of the table may have empty cells. A title has fewer cells, or just words.
    while start and not is_header(start):
        above = head[start - 1][1]
        lone = _filled(above) == 1 and not _NUMERAL.fullmatch("".join(above))
        if lone or (_filled(above) < _filled(head[start][1]) / 2 and is_header(start - 1)):
            break
        if len(above) < len(head[start][1]) - 1:
            break
        start -= 1
    return start, is_header(start) if config.header is None else config.header


def _holds_names(cells: list[str], below: list[list[str]], target: str | None) -> bool:
    """Whether a row's cells are the names of the columns `below`, and not more of their values."""
    below = [row for row in below if row != cells and _filled(row) > 1]
    numerals, words, above_numbers = [], [], 0
    for place, cell in enumerate(map(folded, cells)):
        if cell in EMPTY_WORDS:
            continue
        column = [folded(row[place]) for row in below if place < len(row)]
        column = [value for value in column if value not in EMPTY_WORDS]
        if _NUMERAL.fullmatch(cell):
            numerals.append((cell, cell in column))
        elif sum(bool(_NUMERAL.fullmatch(value)) for value in column) > 0.9 * len(column) > 0:
            above_numbers += 1
        else:
            words.append((cell, cell in column))
    wanted = folded(target or "")
    # Where the user counts columns, a stray word among a row's numbers is a faulty cell.
    counts = _NUMBERED.fullmatch(wanted) and wanted not in map(folded, cells)
    if above_numbers > (len(numerals) / 2 if counts else 0):
        return True
    if (wanted, False) in words:
        return True
    if not numerals:
        # A name does not come again in its column, and a category does.
        numbered = _NUMBERED.fullmatch(wanted) and any(again for _, again in words)
        return not numbered and 2 * sum(again for _, again in words) <= len(words)
    # Names may be numbers that count up evenly, as years and pandas' own names do.
    if not all(cell.isdecimal() for cell, _ in numerals) or all(again for _, again in numerals):
        return False
    steps = {int(b) - int(a) for (a, _), (b, _) in itertools.pairwise(numerals)}
    if len(numerals) == 2:
        return steps == {1} and not _NUMBERED.fullmatch(wanted)
    return len(steps) == 1 and min(steps) > 0


def _header_names(rows: list[Row], target: str | None, path: Path) -> list[str]:
    """From the header, which is the last of `rows`."""
    names = [cell.strip() for cell in rows[-1][1]]
    find_column(target, [name for name in names if name], "target", path)
    for number, cells in rows[:-1]:
        numbers = sum(bool(re.fullmatch(r"[-+]?[\d.,]+", cell.strip())) for cell in cells)
        if _filled(cells) >= _filled(names) and 2 * numbers > _filled(cells):
            raise UserError(
                f"Row {number} of {path} looks like data but stands above the header, which is "
                f"row {rows[-1][0]}. Move the header to the top."
            )
    return _trimmed(names)


def _lacks_row_names(header: list[str], below: list[list[str]]) -> bool:
    """Whether each row starts with a name of its own that the header has no cell for, as in R."""
    below = [cells for cells in below if cells != header and _filled(cells) > 1]
    if {len(cells) for cells in below} != {len(header) + 1}:
        return False
    if not (header[0].strip() and header[-1].strip() and any(row[-1].strip() for row in below)):
        return False
    # The header's first name may be the first column's after all, and another one be missing.
    claimed = is_identifier_name(header[0].strip()) or folded(header[0]) == "name"
    second = [cells[1].strip() for cells in below]
    if claimed and any(map(_FRACTION.fullmatch, second)):
        return False
    first = [cells[0].strip() for cells in below]
    if len(set(first)) < len(first):
        return False
    return sum(bool(_FRACTION.fullmatch(cell)) for cell in first) < len(first) / 2


def _numbered_names(rows: list[Row], config: DataConfig, path: Path) -> list[str]:
    """They are no plain numbers, which could be counted from 0 or 1, or be taken for a cell."""
    width = max(place for _, cells in rows for place, cell in enumerate(cells, 1) if cell.strip())
    names = [f"column{place}" for place in range(1, width + 1)]
    if folded(config.target or "") not in names:
        raise UserError(
            f"{path} has no header row, as row {rows[0][0]} ({', '.join(rows[0][1][:5])}) holds "
            f"values. Its columns are named column1 to {names[-1]}, so choose the target as in "
            f"data.target={names[-1]}. If that row does hold the names, set data.header=true."
        )
    return names


def _even_rows(
    rows: Iterable[Row], first: Row, width: int, path: Path, ragged: bool
) -> Iterator[Row]:
    """Rows of `width` cells. A sheet's short rows are padded, as are one-cell remarks."""
    for number, cells in rows:
        if len(cells) != width:
            short = len(cells) < width and not ragged and _filled(cells) > 1
            if short or _filled(cells[width:]):
                raise UserError(
                    f"Row {number} of {path} has {len(cells)} cells, but the table that starts in "
                    f"row {first[0]} has {width} columns. Give every row, the header too, a cell "
                    "for each column, and put quotation marks around values that hold the "
                    "separator. A first column of row names needs only an empty cell."
                )
            cells = cells[:width] + [""] * (width - len(cells))
        yield number, cells


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


# MERGED: The rows of a CSV or TSV file.


def text_rows(config: DataConfig, path: Path) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path} as UTF-8 text ({error}). Save it as 'CSV UTF-8' or as xlsx."
        ) from error
    separator = SEPARATORS.get(config.separator or "", config.separator)
    separator = separator or _separator(lines[:HEAD_ROWS], config.target, path)
    if separator == " ":
        lines = _with_whole_comments(lines)
    return separator, _parse(lines, separator, path)


def _with_whole_comments(lines: list[str]) -> list[str]:
    """A line after `#` is one cell, unless it has a word for each column, as a header has."""
    data = [line.strip() for line in lines[:HEAD_ROWS] if line.strip()[:1] not in ("", "#")]
    widths = Counter(len(re.findall(r'"[^"]*"|\S+', line)) for line in data)
    width = max(widths, key=widths.__getitem__, default=0)

    def whole(line: str) -> str:
        if len(line[1:].split()) == width:
            return line[1:]
        return line if len(line.split()) == width else '"' + line.replace('"', "").strip() + '"\n'

    return [whole(line) if line.startswith("#") else line for line in lines]


def _separator(lines: list[str], target: str | None, path: Path) -> str:
    fits, even = {}, {}
    # A target such as 0 may match a piece of any row.
    target = target if any(map(str.isalpha, target or "")) else None
    for name, mark in SEPARATORS.items():
        try:
            reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
            head = list(enumerate(reader))
        except csv.Error:
            continue
        widths = Counter(len(cells) for _, cells in head if len(cells) > 1)
        # A comma may be a decimal mark, so it yields to another separator that fits as well.
        even[mark] = max(widths.values(), default=0), mark != ","
        if mark != " " and (header := find_header(head, target)):
            fits[name] = sum(len(cells) == len(header[1]) for _, cells in head)
    best = [name for name, rows in fits.items() if rows == max(fits.values())]
    if len(best) > 1:
        raise UserError(
            f"The columns of {path} could be separated by {' or by '.join(best)}. "
            f"Say which, as in data.separator={best[0]}."
        )
    # Spaces also stand within cells, so they separate only where nothing else does.
    if even.get(" ", (0,))[0] <= 2 * max(
        (even[mark][0] for mark in even if mark != " "), default=0
    ):
        even.pop(" ", None)
    # If no row names the target, take the separator that gives the most rows of one width.
    return SEPARATORS[best[0]] if best else max(even, key=even.__getitem__, default=",")


def _parse(lines: list[str], separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Cannot read row {number} of {path} ({error}). Check that each quotation mark that "
            "opens a cell is closed right before the next separator."
        ) from error


# MERGED: The rows of an xlsx file's sheet, as text.


def sheet_rows(config: DataConfig, path: Path) -> Iterator[Row]:
    import openpyxl

    decimal = DECIMALS.get(config.decimal or "point", config.decimal or ".")

    def rows(sheet: Any) -> Iterator[Row]:
        # Some programs write a wrong size into the file.
        sheet.reset_dimensions()
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield number, [cell_text(value, decimal) for value in values]

    try:
        with warnings.catch_warnings(action="ignore"):
            data = io.BytesIO(path.read_bytes())
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if config.sheet is None:
            heads = {n: list(itertools.islice(rows(s), HEAD_ROWS)) for n, s in sheets.items()}
            names = [name for name, head in heads.items() if find_header(head, config.target)]
            names = names or [max(heads, key=lambda name: len(heads[name]))]
        else:
            names = [name for name in sheets if folded(name) == folded(config.sheet)]
        if len(names) == 1:
            yield from rows(sheets[names[0]])
            return
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read {path} as a workbook ({error}). Save it again as xlsx or CSV."
        ) from error
    if names:
        raise UserError(
            f"The sheets {', '.join(names)} of {path} all have a column '{config.target}'. "
            "Choose one with data.sheet=NAME."
        )
    raise UserError(
        f"data.sheet={config.sheet} is no sheet of {path}. {nearest(config.sheet or '', sheets)}"
    )


def cell_text(value: object, decimal: str) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal keeps 1.234 from ever being taken for 1234.
    return (text + "0" if re.search(r"\.\d{3}$", text) else text).replace(".", decimal)


# MERGED: The cells of a table file, under their column names and by their row numbers.

_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".npz", ".npy", ".gz", ".zip")


def read_cells(config: DataConfig, path: Path) -> tuple[pd.DataFrame, str | None, list[str]]:
    """The table, the separator if the file is text, and notes.

    Columns hold text with "" for an empty cell, except that Parquet's numbers are float64.
    """
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UserError(f"data=table cannot read {path}. Save it as CSV, TSV, Parquet or xlsx.")
    workbook = suffix in (".xlsx", ".xlsm")
    if config.sheet is not None and not workbook:
        raise UserError(f"data.sheet applies to xlsx files, and {path} is none. Remove it.")
    if suffix in (".parquet", ".pq"):
        if config.header is False:
            raise UserError(
                f"The columns of {path} have names, as Parquet's do. Remove data.header."
            )
        return _parquet(path), None, []
    separator, rows = (None, sheet_rows(config, path)) if workbook else text_rows(config, path)
    frame, notes = below_header(rows, config, path, ragged=workbook)
    return frame, separator, notes


def _parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    try:
        # Given a path, pyarrow would make a column of each folder named like year=2024.
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}). Save it again.") from error
    if not table.num_rows:
        raise UserError(f"{path} has no rows. Add the data.")
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = column.type
        if name.startswith("__index_level_"):
            continue
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            columns.append(pd.Series(values, name=name))
        else:
            cells = [cell_text(value, ".") for value in column.to_pylist()]
            columns.append(pd.Series(cells, name=name, dtype=TEXT))
    return pd.concat(columns, axis=1).set_axis(range(1, table.num_rows + 1))
