"""A study's last report: its saved tables, and whether it still stands."""

import inspect
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from ..analysis.tables import Tables
from .store.files import DamagedFile, digest, read_json, reading, replacing, state_of, write_json
from .store.layout import StudyFolder
from .store.study import StudyIndex

_KEPT = ("summary", "ranking")
_SHARED = ("seeds", "curves")


class ReportCache:
    """Make it before reading the records: one that changes meanwhile then spoils the stamp."""

    def __init__(self, study: StudyIndex) -> None:
        self._folder = study.folder
        self._own = study.folder.report_cache
        self._stamp = self._own / "stamp.json"
        asked = [study.jobs, study.commands, study.analysis]
        place = [str(study.folder.path), str(study.folder.path.resolve())]
        self._inputs = digest(
            [repr(asked), place, _states(_records(study)), _states(_source())], 32
        )

    def load(self) -> tuple[Tables, pd.DataFrame] | None:
        """The tables and the ranking, if the last report still stands."""
        try:
            if read_json(self._stamp) != self._current():
                return None
        except DamagedFile:
            return None
        summary, ranking = (pd.read_parquet(self._own / f"{n}.parquet") for n in _KEPT)
        seeds, curves = (pd.read_parquet(self._folder.tables / f"{n}.parquet") for n in _SHARED)
        return Tables(summary, seeds, curves), ranking

    def save(self, tables: Tables, ranking: pd.DataFrame) -> None:
        # CSV would not give back the columns' types.
        for name, frame in zip(_KEPT, (tables.summary, ranking), strict=True):
            with replacing(self._own / f"{name}.parquet", durable=False) as temporary:
                frame.to_parquet(temporary, index=False)
        write_json(self._stamp, self._current(), durable=False)

    def _current(self) -> dict[str, str]:
        outputs = [*_outputs(self._folder), *(self._own / f"{n}.parquet" for n in _KEPT)]
        return {"inputs": self._inputs, "outputs": digest(_states(outputs), 32)}


def saved_tables(folder: StudyFolder) -> Tables:
    """The tables as the last report wrote them, with the types that the analysis gave them."""
    remedy = "Restore it from a copy, or restore the study's records and run `gapscope report`."
    shared = []
    for path in (folder.table(f"{name}.parquet") for name in _SHARED):
        with reading(path, remedy):
            shared.append(pd.read_parquet(path))
    seeds, curves = shared
    with reading(path := folder.table("summary.csv"), remedy):
        return Tables(_read_summary(path, seeds), seeds, curves)


def _read_summary(path: Path, seeds: pd.DataFrame) -> pd.DataFrame:
    """CSV has no types, so the columns that the table of seeds has too take theirs from it."""
    leading = list(seeds.columns[: list(seeds.columns).index("seed")])
    texts = ["measure", "variant", "status", "note"]
    texts += [name for name in leading if pd.api.types.is_string_dtype(seeds[name].dropna())]
    types = dict.fromkeys(texts, str)
    summary = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    for name in texts:  # `write_csv` guards text that a spreadsheet would take for a formula
        summary[name] = summary[name].str.replace(r"^'(?=[\t\r]|\s*[=+\-@])", "", regex=True)
    return summary.fillna({"note": ""})


def _records(study: StudyIndex) -> Iterator[Path]:
    for job in study.jobs:
        folder = job.folder
        yield from (folder.manifest, folder.initial, folder.final)
        yield from map(folder.probe, job.probes.values())


def _source() -> Iterator[Path]:
    for package in (Path(inspect.getfile(Tables)).parent, Path(__file__).parent):
        for folder, inner, names in os.walk(package):
            inner[:] = [name for name in inner if name != "__pycache__"]
            yield from (Path(folder, name) for name in names)


def _outputs(folder: StudyFolder) -> list[Path]:
    return [folder.report, *folder.tables.glob("*"), *folder.figures.glob("*")]


def _states(paths: Iterable[Path]) -> dict[str, list[int] | None]:
    return {str(path): state_of(path) for path in paths}
