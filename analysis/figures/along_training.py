"""The figure of `probes.along_training`: the errors, the gap and some measures over time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..families import MEASURES
from ..results import STANDARD
from .chart import Chart
from .labels import Quantity
from .plot import MEASURE, Plot, plot_chart
from .study import BANDS, StudyView

_MOST_RUNS, _MOST_MEASURES = 8, 5
# Shown whenever they were taken, since they are the ones that papers plot.
_USUAL = ("weight_norm", "hessian_top_eigenvalue")


def along_training(study: StudyView) -> Chart:
    """A panel for each quantity, with a line for each run."""
    table, curves = study.tables.over_time, study.tables.curves
    if table.empty:
        return Chart("along_training", "", "", [], 1, "")
    table = table[table.variant == STANDARD]
    runs, measures = study.runs[study.runs.index.isin(table.run.unique())], _chosen(table)
    caption = (
        f"The gap along training, with {len(measures)} of {table.measure.nunique()} measures: "
        "plugins, the usual ones, and those that follow it best. curves.parquet has them all. "
    )
    if len(runs) > _MOST_RUNS:
        caption += f"These are {_MOST_RUNS} of {len(runs):,} runs, evenly spaced in the sweep. "
        runs = runs.iloc[np.linspace(0, len(runs) - 1, _MOST_RUNS).round().astype(int)]
    kind = "loss" if table.gap.mode()[0] == "loss_gap" else "error"
    names = [f"train_{kind}", f"test_{kind}", f"{kind}_gap", *measures]
    steps = curves.step[curves.measure.isin(measures) & (curves.run == runs.index[0])]
    is_log = bool(steps.median() < steps.max() / 4)
    plot = Plot("epoch", list(map(Quantity, names)), col=MEASURE, logx=is_log)
    chart = plot_chart(plot, runs.assign(run=runs.index), study.tables)
    chart = replace(chart, name="along_training", title="Measures along training", notes=())
    return replace(chart, caption=caption + BANDS, footer=study.footer)


def _chosen(table: pd.DataFrame) -> list[str]:
    ranked = table.groupby("measure", sort=False).agg(
        held_out=("held_out", "any"), points=("points", "mean"), spearman=("spearman", "mean")
    )
    # A curve that lacks some points gets a high correlation more easily.
    best = ranked.sort_values(list(ranked), ascending=[True, False, False], kind="stable").index
    plugins = [name for name in ranked.index if name not in MEASURES]
    usual = [name for name in _USUAL if name in ranked.index]
    return list(dict.fromkeys([*plugins, *usual, *best]))[:_MOST_MEASURES]
