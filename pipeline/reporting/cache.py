"""What a study's last report need not do again, as noted in `OUT/.cache/stamp.json`.

The stamp has a hash of all that the report read and wrote, and a hash of what each figure
shows. Both cover gapscope's source, so an edit of the analysis or the plotting code renews them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ...analysis.figures.chart import Chart
from ...analysis.tables import Tables
from ..store.study import StudyIndex
from ..support.files import DamagedFile, digest, read_json, reading, replacing, write_json
from ..support.states import state_of_files, state_of_source


class ReportCache:
    """Make it before reading the records: a record that changes meanwhile then spoils the stamp.

    `figures` has the `key_of` each figure in the study's folder, by name.
    """

    def __init__(self, study: StudyIndex) -> None:
        self._folder = folder = study.folder
        self._stamp = folder.report_stamp
        # The study has these tables only as CSV, which would not give back the columns' types.
        self._copies = [
            folder.report_cache / f"{name}.parquet"
            for name in ("summary", "ranking", "paired", "over_time")
        ]
        self._source = state_of_source()
        request = study.jobs, study.commands, study.analysis, folder.path.resolve()
        self._inputs = [repr(request), self._source, state_of_files(_records(study))]
        self._saved = self._saved_tables = None
        self.figures: dict[str, str] = {}
        with suppress(DamagedFile), reading(self._stamp):
            stamp = read_json(self._stamp)
            self.figures, self._saved = dict(stamp["figures"]), stamp["report"]
            self._saved_tables = stamp["tables"]

    def load(self) -> tuple[Tables, pd.DataFrame, pd.DataFrame] | None:
        """The last report's tables, ranking and paired table, if nothing has changed since."""
        if self._saved != self._report_key():
            return None
        others = [self._folder.table(f"{name}.parquet") for name in ("seeds", "curves")]
        summary, ranking, paired, over_time, seeds, curves = map(
            pd.read_parquet, self._copies + others
        )
        return Tables(summary, seeds, curves, over_time), ranking, paired

    def tables(self, seeds: Sequence[str] | None, curves: bool) -> Tables | None:
        """The last report's tables, if they and the records have not changed since.

        Only the columns `seeds` of that table are read, or all for None, and `curves` if wanted.
        """
        if self._saved_tables != self._tables_key():
            return None
        summary, of_seeds, of_curves = self._table_files()
        return Tables(
            pd.read_parquet(summary),
            pd.DataFrame() if seeds == () else pd.read_parquet(of_seeds, columns=seeds),
            pd.read_parquet(of_curves) if curves else pd.DataFrame(),
        )

    def save(
        self, tables: Tables, ranking: pd.DataFrame, paired: pd.DataFrame, complete: bool
    ) -> None:
        """Mark the tables as up to date, once all the report's files are written.

        The report as a whole is so only if `complete`, since a job can die or start without a
        change to its record. That changes no number.
        """
        for path, frame in zip(
            self._copies, (tables.summary, ranking, paired, tables.over_time), strict=True
        ):
            with replacing(path, durable=False) as temporary:
                frame.to_parquet(temporary, index=False)
        self._write(self._report_key() if complete else None, self._tables_key())

    def key_of(self, chart: Chart) -> str:
        """A hash that changes with the chart's numbers and labels, and with the code."""
        return digest([self._source, chart.fingerprint()], 32)

    def set_figures(self, keys: dict[str, str]) -> None:
        """Note the figures' keys. The report as a whole is then out of date until `save`."""
        self.figures = keys
        self._write(None)

    def _report_key(self) -> str:
        folder = self._folder
        outputs = [folder.report, *folder.tables.glob("*"), *folder.figures.glob("*")]
        # The page names the folder as it was typed.
        return digest([self._inputs, str(folder.path), state_of_files(outputs + self._copies)], 32)

    def _tables_key(self) -> str:
        return digest([self._inputs, state_of_files(self._table_files())], 32)

    def _table_files(self) -> list[Path]:
        others = (self._folder.table(f"{name}.parquet") for name in ("seeds", "curves"))
        return [path.resolve() for path in (self._copies[0], *others)]

    def _write(self, report: str | None, tables: str | None = None) -> None:
        stamp = {"report": report, "tables": tables, "figures": self.figures}
        write_json(self._stamp, stamp, durable=False)


def _records(study: StudyIndex) -> Iterator[Path]:
    for job in study.jobs:
        folder = job.folder
        yield from (folder.manifest, folder.initial, folder.final)
        yield from map(folder.probe, job.probes.values())
