"""How well each measure follows the gap: over the whole sweep, and along each key."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from ..results import BASELINE
from ..status import NULL_MARK, VIOLATED_MARK, Status
from .chart import COLUMNS, Chart, Panel
from .labels import key_name, measure_name

# Any measure orders two runs perfectly or perfectly wrongly.
_FEWEST_RUNS = 3
_VERDICTS = {
    "yes": "more than luck",
    "against": "more than luck",
    "unclear": "could be luck",
    "": "no verdict",
}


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
    # A row's status gives it one mark, and a bound at its null may deserve both.
    both = (ranked.status == Status.AT_NULL) & (ranked.runs_violated > 0)
    ends = np.where(both, f") {VIOLATED_MARK}", ")")
    ranked = ranked.assign(x=ranked.measure + " (" + ranked.variant + fewer + ends)
    return [chart for chart in (_ranking(ranked, footer), _heatmap(ranked, footer)) if chart.panels]


def _ranking(ranked: pd.DataFrame, footer: str) -> Chart:
    panels = []
    for title, gap, part in _comparable(ranked):
        rows = part.assign(
            series=np.where(
                part.measure == BASELINE, "baseline 1/√n", part.tracks_gap.map(_VERDICTS)
            ),
            y=part.kendall,
            low=part.kendall_low,
            high=part.kendall_high,
        )
        xlabel = f"Kendall τ with the {gap}, over runs"
        panels.append(Panel("correlations", title, xlabel, "", rows[COLUMNS]))
    caption = (
        "Each measure's rank correlation with the gap under its panel. Lines are 95% bootstrap "
        "intervals over seeds. A measure at its null, or on too few runs, has no verdict and comes "
        "last. One that reads held-out data can follow the gap by construction."
    )
    return Chart("ranking", "Which measures follow the gap", caption, panels, 1, footer)


def _heatmap(ranked: pd.DataFrame, footer: str) -> Chart:
    maps: list[tuple[Literal["agreement", "sign_error"], str, str]] = [
        ("agreement", "kendall", "Kendall τ (1 is best)"),
        ("sign_error", "sign_error", "robust sign error (0 is best)"),
    ]
    maps = [each for each in maps if ranked.filter(like=f"{each[1]}[").notna().any(axis=None)]
    panels = []
    for access, gap, part in _comparable(ranked):
        title = f"{gap}: {access}"
        for kind, statistic, label in maps:
            columns = [column for column in part if column.startswith(f"{statistic}[")]
            rows = part.melt(["measure", "variant", "x", "status"], columns, "series", "y")
            keys = rows.series.str.slice(len(statistic) + 1, -1).map(key_name)
            rows = rows.assign(series=keys, low=np.nan, high=np.nan)
            panels.append(Panel(kind, title, "key that changes", label, rows[COLUMNS]))
    caption = (
        "How well each measure follows the gap between runs that differ in one key. Blue is right, "
        f"red is wrong, and grey has no value. {NULL_MARK} marks a measure at its null, and "
        f"{VIOLATED_MARK} a bound that is below its gap in some run."
    )
    return Chart("heatmap", "Measure by intervention", caption, panels, len(maps), footer)


def _comparable(ranked: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The rows that read the same data and follow the same gap, after words for both."""
    for held_out, rows in ranked.groupby(ranked.held_out.astype(bool)):
        access = "reads held-out data" if held_out else "reads training data only"
        for gap, part in rows.groupby("gap", sort=False):
            yield access, measure_name(str(gap)), part
