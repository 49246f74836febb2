"""The rows of an xlsx file's sheet, as text."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError, nearest
from ..config import DataConfig
from ..validation import DECIMALS
from .header import HEAD_ROWS, Row, find_header, folded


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
