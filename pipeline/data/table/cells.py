"""The cells of a CSV, TSV, xlsx or Parquet file, under their names and by their row numbers.

`pandas.read_csv` parses a text file. But it pads a short row in silence, lets a stray quotation
mark swallow rows, and keeps no line numbers, so `csv` first checks the rows and picks the table's.
"""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...config.schema import SEPARATORS, DataConfig
from ...support.errors import UserError, nearest
from .columns import Cells, marks_that_read
from .header import Row, column_names, filled, find_header, folded, trimmed

# How far down a title and notes may push the header.
_HEAD_ROWS = 100
# These first rows say which columns pandas should try as numbers. That changes only the speed.
_SAMPLE_ROWS = 10
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".npz", ".npy", ".gz", ".zip")
_CSV = {"skipinitialspace": True, "skip_blank_lines": False, "keep_default_na": False}
_CSV |= {"index_col": False, "low_memory": False}
# Before 3.1, pandas' default parser can miss the nearest float64.
_EXACT = {"float_precision": "round_trip"} if re.match(r"2\.|3\.0\.", pd.__version__) else {}


def read_cells(config: DataConfig, path: Path, notes: list[str]) -> Cells:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UserError(f"data=table cannot read {path}. Save it as CSV, TSV, Parquet or xlsx.")
    workbook = suffix in (".xlsx", ".xlsm")
    if config.sheet is not None and not workbook:
        raise UserError(f"data.sheet applies to xlsx files, and {path} is none. Remove it.")
    if suffix in (".parquet", ".pq"):
        if config.header is False:
            raise UserError(f"{path} is Parquet, whose columns have names. Remove data.header.")
        return _read_parquet(path)

    separator, rows = (None, _sheet_rows(config, path)) if workbook else _text_rows(config, path)
    rows = (row for row in rows if any(map(str.strip, row.cells)))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    names, start, headed = column_names(head, config, notes)
    below = itertools.chain(head[start + headed :], rows)
    body = _body(below, head[start], headed, len(names), path)
    if separator is not None:
        return _read_csv(body, names, separator, config)
    text = pd.DataFrame.from_dict({row.number: row.cells for row in body}, "index", dtype=object)
    return Cells(names, text[[]], text)


def _body(rows: Iterator[Row], first: Row, headed: bool, width: int, path: Path) -> Iterator[Row]:
    """The rows, with `width` cells each. A sheet's short rows are padded, as are remarks."""
    header = trimmed(first.cells)
    for row in rows:
        number, cells, text = row
        # Files that were joined end to end repeat their header.
        if headed and cells[0] == header[0] and trimmed(cells) == header:
            continue
        if len(cells) != width:
            if (text and len(cells) < width and filled(cells) > 1) or filled(cells[width:]):
                raise UserError(
                    f"Row {number} of {path} has {len(cells)} cells, but the table that starts in "
                    f"row {first.number} has {width} columns. Give every row, the header too, a "
                    "cell for each column, and put quotation marks around values that hold the "
                    "separator. A first column of row names needs only an empty cell."
                )
            row = Row(number, cells[:width] + [""] * (width - len(cells)), text)
        yield row


def _read_csv(body: Iterator[Row], names: list[str], separator: str, config: DataConfig) -> Cells:
    """Numbers that can be read in one way only are left to pandas. The rest stays text."""
    sample, places = list(itertools.islice(body, _SAMPLE_ROWS)), range(len(names))
    lines = {row.number: row.text for row in itertools.chain(sample, body)}
    index = pd.Index(np.array(list(lines)))
    data = "".join([separator.join(map(str, places)), "\n", *lines.values()]).encode()
    # pandas would end a cell at a NUL, and read half of a damaged number.
    data = data.replace(b"\0", "\ufffd".encode())

    def read(wanted: list[int], **options: Any) -> pd.DataFrame:
        if not wanted:
            return pd.DataFrame(index=index)
        frame = pd.read_csv(io.BytesIO(data), sep=separator, usecols=wanted, **_CSV, **options)
        frame.index, frame.columns = index, wanted
        return frame

    def has_cell(place: int, marks: str) -> bool:
        return any(marks_that_read(row.cells[place]) == marks for row in sample)

    categorical = set(map(folded, config.categorical))
    likely = [p for p in places if has_cell(p, ".") or (has_cell(p, ".,") and not has_cell(p, ","))]
    likely = [p for p in likely if folded(names[p]) not in categorical]
    parsed = read(likely, na_values=[""], **_EXACT)
    whole = list(parsed.select_dtypes("int64"))
    if whole and re.search(rb"-0+(?![\d.])", data):
        whole = []  # An integer would lose the sign of -0, which a run's id depends on.
    points = [p for p in parsed.select_dtypes("float64") if has_cell(p, ".")]
    points = [] if config.decimal == "," else points
    values = parsed[whole + points].to_numpy(np.float64)
    # pandas takes the word `inf` for a number too.
    numbers = pd.DataFrame(values, index, whole + points).loc[:, ~np.isinf(values).any(0)]
    text = read([p for p in places if p not in numbers], dtype=object, na_filter=False)
    return Cells(names, numbers, text, separator, tuple(p for p in points if p in numbers))


def _text_rows(config: DataConfig, path: Path) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
    except (OSError, UnicodeDecodeError) as error:
        remedy = "Save it as 'CSV UTF-8' or as xlsx."
        raise UserError(f"Cannot read {path} as UTF-8 text ({error}). {remedy}") from error
    separator = config.separator or _separator(lines[:_HEAD_ROWS], config.target, path)
    if separator == " ":
        lines = _with_whole_comments(lines)
    return separator, _split(lines, separator, path)


def _with_whole_comments(lines: list[str]) -> list[str]:
    """Quote each line that starts with `#`, unless it has a word for each column, as a header."""
    data = [line.strip() for line in lines[:_HEAD_ROWS] if line.strip()[:1] not in ("", "#")]
    widths = Counter(len(re.findall(r'"[^"]*"|\S+', line)) for line in data)
    width = max(widths, key=widths.__getitem__, default=0)

    def whole(line: str) -> str:
        if len(line[1:].split()) == width:
            return line[1:]
        return line if len(line.split()) == width else '"' + line.replace('"', "").strip() + '"\n'

    return [whole(line) if line.startswith("#") else line for line in lines]


def _separator(lines: list[str], target: str | None, path: Path) -> str:
    """The one under which a row names the target and most rows are as wide as that row."""
    fits, even = {}, {}
    # A target such as 0 may match a piece of any row.
    target = target if any(map(str.isalpha, target or "")) else None
    for name, mark in SEPARATORS.items():
        if not any(mark in line for line in lines):
            continue
        try:
            reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
            head = list(itertools.starmap(Row, enumerate(reader)))
        except csv.Error:
            continue
        widths = Counter(len(row.cells) for row in head if len(row.cells) > 1)
        # A comma may be a decimal mark, so it yields to another separator that fits as well.
        even[mark] = max(widths.values(), default=0), mark != ","
        if mark != " " and (header := find_header(head, target)):
            fits[name] = sum(len(row.cells) == len(header.cells) for row in head)
    best = [name for name, rows in fits.items() if rows == max(fits.values())]
    if len(best) > 1:
        raise UserError(
            f"The columns of {path} could be separated by {' or by '.join(best)}. "
            f"Say which, as in data.separator={best[0]}."
        )
    # Spaces also stand within cells, so they separate only where nothing else does.
    others = max((rows for mark, (rows, _) in even.items() if mark != " "), default=0)
    if " " in even and even[" "][0] <= 2 * others:
        del even[" "]
    # If no row names the target, take the separator that gives the most rows of one width.
    return SEPARATORS[best[0]] if best else max(even, key=even.__getitem__, default=",")


def _split(lines: list[str], separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = 0
    try:
        for cells in reader:
            yield Row(start + 1, cells, "".join(lines[start : reader.line_num]))
            start = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"Cannot read row {start + 1} of {path} ({error}). Check that each quotation mark that "
            "opens a cell is closed right before the next separator."
        ) from error


def _sheet_rows(config: DataConfig, path: Path) -> Iterator[Row]:
    """`pandas.read_excel` would not do: it makes an empty cell of an error such as #DIV/0!."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        # Some programs write a wrong size into the file.
        sheet.reset_dimensions()
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield Row(number, [_cell_text(value, config.decimal or ".") for value in values])

    try:
        with warnings.catch_warnings(action="ignore"):
            data = io.BytesIO(path.read_bytes())
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if config.sheet is None:
            heads = {n: list(itertools.islice(rows(s), _HEAD_ROWS)) for n, s in sheets.items()}
            names = [name for name, head in heads.items() if find_header(head, config.target)]
            names = names or [max(heads, key=lambda name: len(heads[name]))]
        else:
            names = [name for name in sheets if folded(name) == folded(config.sheet)]
        if len(names) == 1:
            yield from rows(sheets[names[0]])
            return
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        remedy = "Save it again as xlsx or CSV."
        raise UserError(f"Cannot read {path} as a workbook ({error}). {remedy}") from error
    if names:
        raise UserError(
            f"The sheets {', '.join(names)} of {path} all have a column '{config.target}'. "
            "Choose one with data.sheet=NAME."
        )
    hint = nearest(config.sheet or "", sheets)
    raise UserError(f"data.sheet={config.sheet} is no sheet of {path}. {hint}")


def _cell_text(value: object, decimal: str) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal keeps 1.234 from ever being taken for 1234.
    return (text + "0" if re.search(r"\.\d{3}$", text) else text).replace(".", decimal)


def _read_parquet(path: Path) -> Cells:
    """`pandas.read_parquet` would not do: it takes a named index out of the columns."""
    from pyarrow import parquet

    try:
        # Given a path, pyarrow would make a column of each folder named like year=2024.
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}). Save it again.") from error
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    numbers, text = {}, {}
    for place, column in enumerate(table.columns):
        kind = column.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            numbers[place] = column.cast(pa.float64(), safe=False).to_numpy()
        else:
            text[place] = [_cell_text(value, ".") for value in column.to_pylist()]
    index = range(1, table.num_rows + 1)
    frames = pd.DataFrame(numbers, index), pd.DataFrame(text, index, dtype=object)
    return Cells(table.column_names, *frames)
