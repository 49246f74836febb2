"""A study as the figures see it, and its tables as a panel's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..arrays import Array
from ..bound_kinds import BoundKind
from ..key_values import ordered, setting
from ..loss_kinds import kind_of_runs
from ..tables import Tables
from .chart import COLUMNS, setting_name, value_name

BANDS = "Bands and bars are ± one standard error. A gap's covers the sampling of the data too."


@dataclass(frozen=True)
class StudyView:
    """What the figures need to know of a study.

    `runs` is indexed by run, and has the columns `GROUPS` and dotted config keys.
    `footer` states the data and the seeds, and `loss_unit` is such as `nats`.
    `hurst_exponents(run, probe)` reads that probe's (seeds, coordinates) exponents.
    `replaced` names the built-in data sets that `stand_in` replaced.
    """

    runs: pd.DataFrame
    tables: Tables
    footer: str
    loss_unit: str
    hurst_exponents: Callable[[str, str], Array]
    replaced: tuple[str, ...] = ()

    def axis_label(self, kind: BoundKind) -> str:
        return f"{kind.words} ({kind.unit or self.loss_unit})"

    def by_loss_kind(self) -> list["StudyView"]:
        """This study, or else one for each kind of loss, which is then its unit."""
        kinds = kind_of_runs(self.tables.summary).reindex(self.runs.index)
        if kinds.nunique() < 2:
            return [self]
        groups = self.runs.groupby(kinds, sort=False)
        return [replace(self, runs=runs, loss_unit=str(kind)) for kind, runs in groups]


def swept(
    runs: pd.DataFrame, without: Sequence[str] = (), given: pd.DataFrame | None = None
) -> list[str]:
    """The keys that tell the runs apart, leaving out any that earlier keys determine.

    The columns of `given`, which has the same runs, count as earlier keys.
    """

    def refined(groups: Array, column: pd.Series) -> Array:
        return pd.factorize(groups * (len(runs) + 1) + pd.factorize(column)[0] + 1)[0]

    groups = np.zeros(len(runs), int)
    for _, column in () if given is None else given.items():
        groups = refined(groups, column)
    keys = []
    for key in runs.columns.drop(list(without), errors="ignore"):
        if (finer := refined(groups, runs[key])).max(initial=0) > groups.max(initial=0):
            keys.append(key)
            groups = finer
    return keys


def in_order(runs: pd.DataFrame) -> pd.DataFrame:
    """Sorted by its columns, from left to right. Numbers sort by size, and texts as they came."""
    ranks = []
    for _, column in runs.items():
        places = {setting(value): place for place, value in enumerate(ordered(column))}
        ranks.append([places[setting(value)] for value in column])
    return runs.iloc[np.lexsort(ranks[::-1])] if ranks else runs


def described(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """Each run's values of `keys` in words, or its data's name if there are no keys."""
    shown = list(keys) or ["data"]
    texts = [", ".join(map(setting_name, shown, row)) for row in runs[shown].itertuples(False)]
    return pd.Series(texts, runs.index, dtype=str)


def run_groups(runs: pd.DataFrame, keys: Sequence[str]) -> list[tuple[str, pd.DataFrame]]:
    """The groups of runs that agree on `keys`, each with its description."""
    return [(str(title), part) for title, part in runs.groupby(described(runs, keys), sort=False)]


def is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and bool(values.notna().all())


def final_rows(
    study: StudyView, runs: pd.DataFrame, measures: Sequence[str], key: str
) -> pd.DataFrame:
    """The final values against `key`, with one series for each measure."""
    rows = _rows(study.tables.summary, runs, measures)
    x = runs[key] if is_numeric(runs[key]) else runs[key].map(lambda v: value_name(key, v))
    return rows.assign(x=rows.run.map(x))[[*COLUMNS, "run"]]


def curve_rows(study: StudyView, runs: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
    """The values against the epoch. A measure with no value gets one empty row, for its status."""
    final = _rows(study.tables.summary, runs, measures)
    rows = _rows(study.tables.curves, runs, measures).rename(columns={"epoch": "x"})
    if final.y.isna().any():
        rows = pd.concat([rows, final[final.y.isna()]], ignore_index=True)
    return rows[[*COLUMNS, "run", "step"]].astype({"x": float, "step": float})


def _rows(table: pd.DataFrame, runs: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
    rows = table[table.measure.isin(measures) & table.run.isin(runs.index)]
    rows = rows.sort_values("measure", key=lambda names: names.map(measures.index), kind="stable")
    mean, stderr = rows["mean"].astype(float), rows["stderr"].astype(float)
    return rows.assign(series=rows.measure, y=mean, low=mean - stderr, high=mean + stderr)
