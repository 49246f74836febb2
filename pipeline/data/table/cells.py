"""The cells of a table file, under their column names and by their row numbers."""

from pathlib import Path

import pandas as pd
import pyarrow as pa

from ...errors import UserError
from ..config import DataConfig
from .delimited import text_rows
from .header import TEXT, below_header
from .workbook import cell_text, sheet_rows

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
