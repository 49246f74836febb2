"""A study's three tables, joined from its runs' rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .results import STANDARD
from .rows import CURVES, SEEDS, SUMMARY, Block, Rows
from .status import Status

# The leading columns after `run`, which every study has. Dotted keys follow them.
GROUPS = ("data", "model", "optimizer")
# The bounds on each gap that a first look shows, wherever they apply.
_MAIN_BOUNDS = {"loss": ("bound_logdet", "bound_variance", "bound_fbm"), "error": ("bound_error",)}


@dataclass(frozen=True)
class Tables:
    summary: pd.DataFrame
    seeds: pd.DataFrame
    curves: pd.DataFrame

    def networks(self) -> pd.DataFrame:
        """One row for each seed of each trained run: `run`, `diverged` and `missed_stop`."""
        rows = self.seeds[(self.seeds.measure == "loss_gap") & (self.seeds.variant == STANDARD)]
        diverged = rows.status == Status.DIVERGED
        missed = ~diverged & ~rows.reached_stop.astype(bool)
        return rows[["run"]].assign(diverged=diverged, missed_stop=missed)

    def main_bounds(self, kind: str, variants: Sequence[str] = (STANDARD,)) -> list[str]:
        """The bounds on the `loss` or the `error` gap that a first look at `variants` shows.

        They are the usual ones that apply to some run, and the standard one that is tightest in
        most runs.
        """
        rows = self.summary[self.summary.variant.isin(variants)]
        applying = set(rows.measure[rows.status != Status.NOT_APPLICABLE].unique())
        usual = [name for name in _MAIN_BOUNDS[kind] if name in applying]
        names = self.seeds.measure[self.seeds.bounds == kind].unique()
        rows = rows[rows.measure.isin(names) & (rows.variant == STANDARD) & rows["mean"].notna()]
        rows = rows.assign(doubted=rows.status != Status.OK, other=~rows.measure.isin(usual))
        best = rows.sort_values(["doubted", "mean", "other"]).drop_duplicates("run").measure
        return list(dict.fromkeys([*usual, *best.mode()[:1]]))


def join_rows(labels: Sequence[Mapping[str, Any]], runs: Sequence[Sequence[Rows]]) -> Tables:
    """`labels` are each run's leading columns, and `runs` its rows, of which it may have none."""
    present = [(label, rows) for label, rows in zip(labels, runs, strict=True) if rows]
    leading = pd.DataFrame([label for label, _ in present], columns=list(labels[0]))
    for column in leading:  # a key that is a number for one model and text for another
        if leading[column].dropna().map(type).nunique() > 1 and leading[column].dtype == object:
            leading[column] = leading[column].map(str, na_action="ignore")
    found = [(place, each) for place, (_, rows) in enumerate(present) for each in rows]
    return Tables(
        _frame(leading, SUMMARY, [(place, each.summary) for place, each in found]),
        _frame(leading, SEEDS, [(place, each.seeds) for place, each in found if each.seeds]),
        _frame(leading, CURVES, [(place, each.curves) for place, each in found if each.curves]),
    )


def _frame(
    leading: pd.DataFrame, names: Sequence[str], blocks: list[tuple[int, Block]]
) -> pd.DataFrame:
    """The blocks one below the other, each after the row of `leading` that it names."""
    if not blocks:
        return pd.DataFrame(columns=[*leading, *names])
    places, cells = zip(*blocks, strict=True)
    columns = dict(zip(names, zip(*cells, strict=True), strict=True))
    arrays = [name for name in names if isinstance(columns[name][0], np.ndarray)]
    sizes = list(map(len, columns[arrays[0]])) if arrays else 1
    frame = leading.iloc[np.repeat(places, sizes)].reset_index(drop=True)
    for name, column in columns.items():
        if name in arrays:
            frame[name] = np.concatenate(column)
        else:
            frame[name] = pd.Series(column).repeat(sizes).reset_index(drop=True)
    return frame
