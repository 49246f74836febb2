"""Writing a study's figures."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..analysis.figures.chart import Chart
from ..analysis.report.exports import write_csv
from ..analysis.tables import Tables
from .charting import charts_of
from .store.files import DamagedFile, read_json, reading, replacing, write_json
from .store.study import StudyIndex

# Raise it when the same numbers would be drawn differently.
STYLE_VERSION = 2
# Each figure that was drawn here, with the fingerprint of its numbers and labels.
_LEDGER = ".drawn.json"
_SUFFIXES = (".pdf", ".png", ".csv")


@dataclass(frozen=True)
class Drawn:
    """The PDF and the CSV lie beside `png`."""

    name: str
    title: str
    caption: str
    png: Path


def draw_figures(study: StudyIndex, tables: Tables, ranking: pd.DataFrame) -> list[Drawn]:
    """Bring the study's figures up to date. A figure that would not change is not drawn again."""
    folder = study.folder.figures
    charts = charts_of(study, tables, ranking)
    try:
        with reading(folder / _LEDGER):
            earlier = dict(read_json(folder / _LEDGER))
    except DamagedFile:
        earlier = {}
    current = {chart.name: f"{STYLE_VERSION}-{chart.fingerprint()}" for chart in charts}
    # So that an interruption cannot leave a new picture under its old fingerprint.
    unchanged = {name: mark if earlier.get(name) == mark else "" for name, mark in current.items()}
    if current != earlier:
        write_json(folder / _LEDGER, earlier | unchanged, durable=False)
    for chart in charts:
        paths = [folder / f"{chart.name}{suffix}" for suffix in _SUFFIXES]
        if earlier.get(chart.name) != current[chart.name] or not all(map(Path.exists, paths)):
            _write(chart, *paths)
    # Last, so that a failure to draw takes nothing away.
    for path in folder.glob("*"):
        if path.stem in earlier.keys() - current.keys() and path.suffix in _SUFFIXES:
            path.unlink(missing_ok=True)
    if current != earlier:
        write_json(folder / _LEDGER, current, durable=False)
    return [Drawn(c.name, c.title, c.caption, folder / f"{c.name}.png") for c in charts]


def _write(chart: Chart, pdf: Path, png: Path, csv: Path) -> None:
    from ..analysis.figures.render import save

    with replacing(pdf, False) as new_pdf, replacing(png, False) as new_png:
        save(chart, new_pdf, new_png)
    with replacing(csv, False) as new_csv:
        write_csv(chart.numbers, new_csv)
