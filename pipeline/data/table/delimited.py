"""The rows of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...errors import UserError
from ..config import DataConfig
from ..validation import SEPARATORS
from .header import HEAD_ROWS, Row, find_header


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
