"""The seven figures of Dong et al. 2023. Each function returns its panels and their columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..results import PUBLISHED, STANDARD
from .chart import Panel, measure_name
from .study import StudyView, by_run, curve_rows, run_groups, swept

_MAIN = ("loss_gap", "bound_kernel_steps", "bound_variance")
_ALL = (
    "loss_gap",
    "bound_logdet",
    "bound_variance",
    "bound_kernel_steps",
    "bound_kernel_weights",
    "bound_logdet_layers",
    "bound_lipschitz",
    "bound_dispersion",
)
_TERMS = {"info_logdet": "bound_logdet", "info_variance": "bound_variance"}
_LOGDETS = ("bound_logdet", "bound_logdet_layers")
_MOST_COLUMNS = 4


def main_bounds(study: StudyView) -> tuple[list[Panel], int]:
    panels = _bounds(study, _MAIN)
    return panels, min(len(panels), _MOST_COLUMNS)


def all_bounds(study: StudyView) -> tuple[list[Panel], int]:
    """A row of bounds for each variant, then what a step adds to the information."""
    bounds = _bounds(study, _ALL)
    panels = [_one_variant(panel, variant) for variant in (STANDARD, PUBLISHED) for panel in bounds]
    for title, runs in run_groups(study.runs, swept(study.runs)):
        rows = per_step(curve_rows(study, runs, list(_TERMS)))
        rows = rows.assign(series=rows.measure.map(_TERMS).map(measure_name))
        panels.append(Panel("curves", title, "epoch", "information per step (nats)", rows))
    return panels, min(len(study.runs), _MOST_COLUMNS)


def tightness(study: StudyView) -> tuple[list[Panel], int]:
    """One line for each run: the gap, three bounds, and how many times tighter the log-dets are."""
    keys, unit = swept(study.runs), study.loss_unit
    rows = {
        measure: by_run(curve_rows(study, study.runs, [measure]), study.runs, keys)
        for measure in ("loss_gap", *_LOGDETS, "bound_variance")
    }
    panels = []
    for measure, part in rows.items():
        ylabel = f"{'gap' if measure == 'loss_gap' else 'bound'} ({unit})"
        panels.append(Panel("curves", measure_name(measure), "epoch", ylabel, part))
    for measure in _LOGDETS:
        title = f"variance bound ÷ {measure_name(measure)}"
        ratios = _ratio_rows(rows["bound_variance"], rows[measure])
        panels.append(Panel("curves", title, "epoch", "ratio of the means", ratios))
    return panels, 3


def weight_information(study: StudyView) -> tuple[list[Panel], int]:
    keys = swept(study.runs)
    panels = []
    shown = (("info_kernel_weights", "I(W; S)", "nats"), ("loss_gap", "gap", study.loss_unit))
    for measure, short, unit in shown:
        rows = by_run(curve_rows(study, study.runs, [measure]), study.runs, keys)
        # The published widths put the estimate on a scale of its own.
        for variant, part in rows.groupby("variant", sort=False):
            ylabel = f"{short}, {variant} ({unit})"
            panels.append(Panel("curves", measure_name(measure), "epoch", ylabel, part))
    return panels, len(panels)


def per_step(rows: pd.DataFrame) -> pd.DataFrame:
    """Running sums as the mean term of the steps between two points, placed midway.

    The tables hold no standard error for a difference, so these have no band.
    """
    before = rows.groupby(["run", "measure", "variant"], sort=False)[["x", "y", "step"]].shift()
    before = before.fillna(0.0)
    terms = (rows.y - before.y) / (rows.step - before.step)
    found = rows.assign(x=(rows.x + before.x) / 2, y=terms, low=np.nan, high=np.nan)
    return found[rows.step != before.step]


def _ratio_rows(above: pd.DataFrame, below: pd.DataFrame) -> pd.DataFrame:
    """`above` over `below`, at the steps after the start that both have."""
    both = above.merge(below, on=["run", "variant", "step"], suffixes=("", "_below"))
    both = both[both.step != 0]
    measure = both.measure + " / " + both.measure_below
    return both.assign(y=both.y / both.y_below, low=np.nan, high=np.nan, measure=measure)[
        above.columns
    ]


def _one_variant(panel: Panel, variant: str) -> Panel:
    rows = panel.rows[(panel.rows.variant == variant) | (panel.rows.measure == "loss_gap")]
    return replace(panel, title=f"{panel.title}: {variant}", rows=rows)


def _bounds(study: StudyView, measures: Sequence[str]) -> list[Panel]:
    ylabel = f"loss gap ({study.loss_unit})"
    return [
        Panel("curves", title, "epoch", ylabel, curve_rows(study, runs, measures))
        for title, runs in run_groups(study.runs, swept(study.runs))
    ]
