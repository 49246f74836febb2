"""The rows of a CSV or TSV file."""

import csv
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
    return separator, _parse(lines, separator, path)


def _separator(lines: list[str], target: str | None, path: Path) -> str:
    fits = {}
    for name, mark in SEPARATORS.items():
        try:
            reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
            head = list(enumerate(reader))
        except csv.Error:
            continue
        if header := find_header(head, target):
            fits[name] = sum(len(cells) == len(header[1]) for _, cells in head)
    best = [name for name, rows in fits.items() if rows == max(fits.values())]
    if len(best) > 1:
        raise UserError(
            f"The columns of {path} could be separated by {' or by '.join(best)}. "
            f"Say which, as in data.separator={best[0]}."
        )
    # If no row names the target, the likeliest separator gives the error its column names.
    return SEPARATORS[best[0]] if best else max(SEPARATORS.values(), key="".join(lines).count)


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
