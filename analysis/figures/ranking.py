"""How well each measure follows the gap: over the whole sweep, and along each key."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from ..results import BASELINE
from .chart import COLUMNS, Chart, Panel
from .labels import key_name, measure_name

# Any measure orders two runs perfectly or perfectly wrongly.
_FEWEST_RUNS = 3


def ranking_charts(table: pd.DataFrame, footer: str) -> list[Chart]:
    """The figures of a `rank_measures` table, or none if it ranks nothing."""
    if table.empty:
        return []
    ranked = table[table.kendall.notna() & (table.runs >= _FEWEST_RUNS)]
    if ranked.empty:
        return []
    if unranked := len(table) - len(ranked):
        footer += f" {unranked} of {len(table)} rows of ranking.csv cannot be ranked."
    fewer = [f", {runs} runs" if runs < ranked.runs.max() else "" for runs in ranked.runs]
    ranked = ranked.assign(x=ranked.measure + " (" + ranked.variant + fewer + ")")
    gap = measure_name(ranked.gap.iloc[0])
    return [
        chart
        for chart in (_ranking(ranked, gap, footer), _heatmap(ranked, gap, footer))
        if chart.panels
    ]


def _ranking(ranked: pd.DataFrame, gap: str, footer: str) -> Chart:
    panels = []
    for title, part in _by_access(ranked):
        rows = part.assign(
            series=np.where(part.measure == BASELINE, "baseline 1/√n", "measure"),
            y=part.kendall,
            low=part.kendall_low,
            high=part.kendall_high,
        )
        xlabel = f"Kendall τ with the {gap}, over runs"
        panels.append(Panel("correlations", title, xlabel, "", rows[COLUMNS]))
    caption = (
        f"Each measure's rank correlation with the {gap}. Lines are 95% bootstrap intervals over "
        "seeds. A measure that reads held-out data can follow the gap by construction."
    )
    return Chart("ranking", "Which measures follow the gap", caption, panels, 1, footer)


def _heatmap(ranked: pd.DataFrame, gap: str, footer: str) -> Chart:
    maps: list[tuple[Literal["agreement", "sign_error"], str, str]] = [
        ("agreement", "kendall", "Kendall τ (1 is best)"),
        ("sign_error", "sign_error", "robust sign error (0 is best)"),
    ]
    maps = [each for each in maps if ranked.filter(like=f"{each[1]}[").notna().any(axis=None)]
    panels = []
    for title, part in _by_access(ranked):
        for kind, statistic, label in maps:
            columns = [column for column in part if column.startswith(f"{statistic}[")]
            rows = part.melt(["measure", "variant", "x", "status"], columns, "series", "y")
            keys = rows.series.str.slice(len(statistic) + 1, -1).map(key_name)
            rows = rows.assign(series=keys, low=np.nan, high=np.nan)
            panels.append(Panel(kind, title, "key that changes", label, rows[COLUMNS]))
    caption = (
        f"How well each measure follows the {gap} between runs that differ in one key. Blue is "
        "right, red is wrong, and grey has no value. * marks a measure at its null."
    )
    return Chart("heatmap", "Measure by intervention", caption, panels, len(maps), footer)


def _by_access(ranked: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for held_out, part in ranked.groupby(ranked.held_out.astype(bool)):
        yield "reads held-out data" if held_out else "reads training data only", part
