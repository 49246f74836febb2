"""The figures that every study gets: the gaps beside their main bounds, and the ranking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from ..bound_kinds import BOUND_KINDS, RISK, BoundKind
from ..explanations import label_noise_note
from ..key_values import BASE_RUN, changed_keys
from ..loss_kinds import loss_kinds
from ..ranking.verdict import verdict
from ..results import BASELINE, PUBLISHED, STANDARD, join_notes
from ..status import NULL_MARK, NUMBERED, VIOLATED_MARK, Status
from ..tables import GROUPS, standard_rows, targets_of
from .chart import (
    COLUMNS,
    INTERVAL,
    MIDDLE_HALF,
    STANDARD_ERROR,
    VACUOUS,
    Chart,
    Panel,
    key_axis,
    key_name,
    setting_name,
)
from .study import BANDS, StudyView, curve_rows, final_rows, is_numeric, run_groups, swept

_VARIANTS = (STANDARD, PUBLISHED)
_NOISY = "Under label noise, the test error and the gaps use test labels that are as noisy."
_MOST_FACETS = 4
_MOST_KEYS = 6
_MOST_LEVELS = 12
_MOST_CURVES = 8

# Any measure orders two runs perfectly or perfectly wrongly.
_FEWEST_RUNS = 3
_VERDICTS = {
    "yes": "more than luck",
    "against": "more than luck",
    "unclear": "could be luck",
    "": "no verdict",
}


def gap_and_bounds(study: StudyView) -> Chart:
    """A row of panels for each kind of bound. Different losses never share a panel."""
    panels, captions, columns = [], [], 1
    for kind, bounds in study.tables.overview(_VARIANTS):
        for view in [study] if kind.unit else study.by_loss_kind():
            facets = _Facets.of(view.runs)
            captions.append(f"The final gap and the main bounds {facets.caption}")
            columns = max(columns, len(facets.parts))
            for title, part, key in facets.parts:
                rows = final_rows(study, part, [*targets_of(kind, bounds), *bounds], key)
                rows = _with_limit(study, _standard_target(rows, kind), kind)
                panels.append(facets.panel(title, key, view.axis_label(kind), rows))
    caption = join_notes(*captions, _NOISY if label_noise_note(study.tables.summary) else None)
    return Chart("gap_and_bounds", "Gap and bounds", caption, panels, columns, study.footer)


def true_error(study: StudyView) -> Chart:
    """Certificates and bounds on the error gap on one axis, for the runs that have both."""
    certificates, bounds = (study.tables.main_bounds(k, (STANDARD,)) for k in (RISK, "error"))
    numbers, runs = study.tables.summary.dropna(subset="mean"), study.runs
    for names in (certificates, bounds):
        runs = runs[runs.index.isin(standard_rows(numbers, *names).run)]
    if runs.empty:
        return Chart("true_error", "", "", [], 1, "")
    train_error = standard_rows(numbers, "train_error").set_index("run")["mean"]
    facets = _Facets.of(runs, ["optimizer"] if runs.optimizer.nunique() == 1 else [])
    kind, panels = BOUND_KINDS[RISK], []
    measures = [*targets_of(kind, certificates), *certificates, *bounds]
    for title, part, key in facets.parts:
        rows = final_rows(study, part, measures, key)
        rows = rows[rows.variant == STANDARD].copy()
        of_gap = rows.measure.isin(bounds)
        for column in ("y", "low", "high"):
            rows.loc[of_gap, column] += rows.run[of_gap].map(train_error)
        rows.loc[of_gap, "series"] = "train_error + " + rows.series[of_gap]
        rows = _with_limit(study, rows, replace(kind, vacuous_above=1.0))
        panels.append(facets.panel(title, key, "error (share of examples)", rows))
    caption = f"The test error and upper bounds on the true error {facets.caption}"
    return Chart(
        "true_error", "Bounds on the true error", caption, panels, len(panels), study.footer
    )


@dataclass(frozen=True)
class _Facets:
    """A small sweep shows every run. A large one is `pooled`, and shows medians along each key."""

    parts: list[tuple[str, pd.DataFrame, str]]  # each panel's title, runs and key on the x axis
    pooled: bool
    caption: str

    @classmethod
    def of(cls, runs: pd.DataFrame, keys_of_title: Sequence[str] = ()) -> "_Facets":
        keys = swept(runs)
        if (changed := changed_keys({k: runs[k].tolist() for k in keys})) and (
            len(runs) <= _MOST_LEVELS
        ):
            names = [
                setting_name(k, runs[k].iloc[place]) if k else BASE_RUN
                for place, k in enumerate(changed)
            ]
            caption = f"of each run, named by the key that it changes. {BANDS}"
            return cls([("", runs.assign(change=names), "change")], False, caption)
        key = max(keys, key=lambda k: (is_numeric(runs[k]), runs[k].nunique()), default="data")
        others = swept(runs, [key]) or keys_of_title
        parts = [(title, part, key) for title, part in run_groups(runs, others)]
        if len(parts) <= _MOST_FACETS:
            return cls(parts, False, f"of each run. {BANDS}")
        # In a random search the first key tells all runs apart, but the others matter as much.
        free = [
            k for k in runs if k in keys or (k not in GROUPS and k in swept(runs[[*GROUPS, k]]))
        ]
        caption = (
            "against each swept key. A point is the median over the runs that share a value or a "
            "range of the key, and a box is their middle half."
        )
        if len(free) > _MOST_KEYS:
            caption += f" These are the first {_MOST_KEYS} of {len(free)} keys."
        return cls([("", runs, each) for each in free[:_MOST_KEYS]], True, caption)

    def panel(self, title: str, key: str, ylabel: str, rows: pd.DataFrame) -> Panel:
        rows, spread = (_medians(rows), MIDDLE_HALF) if self.pooled else (rows, STANDARD_ERROR)
        return Panel("points", title, key_axis(key), ylabel, rows, spread=spread)


def curves(study: StudyView) -> Chart:
    """The loss gap and its main bounds against the epoch, with a panel for each run."""
    runs = study.runs[study.runs.index.isin(study.tables.curves.run.unique())]
    caption = f"The loss gap and the main bounds along training. {BANDS}"
    keys = swept(runs)
    if len(runs) > _MOST_CURVES:
        caption += (
            f" These are {_MOST_CURVES} of {len(runs):,} runs, evenly spaced through the sweep. "
            "curves.parquet has them all."
        )
        runs = runs.iloc[np.linspace(0, len(runs) - 1, _MOST_CURVES).round().astype(int)]
    kind, panels = BOUND_KINDS["loss"], []
    measures = [kind.target, *study.tables.main_bounds("loss", _VARIANTS)]
    for view in replace(study, runs=runs).by_loss_kind():
        for title, part in run_groups(view.runs, keys):
            rows = _standard_target(curve_rows(study, part, measures), kind)
            panels.append(Panel("curves", title, "epoch", view.axis_label(kind), rows))
    columns = len(panels) if len(panels) <= 3 else (len(panels) + 1) // 2
    return Chart("curves", "Gap and bounds along training", caption, panels, columns, study.footer)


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
    kinds = [kind and f", {kind}" for kind in loss_kinds(ranked)]
    ranked = ranked.assign(x=ranked.measure + " (" + ranked.variant + kinds + fewer + ends)
    charts = _ranking(ranked, footer), _heatmap(ranked, footer)
    return [replace(chart, lead=verdict(table)) for chart in charts if chart.panels]


def _standard_target(rows: pd.DataFrame, kind: BoundKind) -> pd.DataFrame:
    """Drop the target's published variant: it uses clean test labels, which no theorem covers."""
    return rows[(rows.measure != kind.target) | (rows.variant == STANDARD)]


def _with_limit(study: StudyView, rows: pd.DataFrame, kind: BoundKind) -> pd.DataFrame:
    """Add the level above which a bound is vacuous, if `rows` have a bound with a value."""
    is_target = rows.measure == kind.target
    if kind.vacuous_above is None or rows.y[~is_target].isna().all():
        return rows
    limit = rows[is_target & rows.y.notna()].assign(series=VACUOUS, low=np.nan, high=np.nan)
    if isinstance(kind.vacuous_above, str):
        curve = standard_rows(study.tables.curves, kind.vacuous_above)
        untrained = curve.drop_duplicates("run").set_index("run")["mean"]
        limit = limit.assign(measure=kind.vacuous_above, y=limit.run.map(untrained))
    else:
        limit = limit.assign(measure="", y=kind.vacuous_above)
    return pd.concat([rows, limit], ignore_index=True)


def _medians(rows: pd.DataFrame) -> pd.DataFrame:
    """One row for each series, variant and x, with the worst of its runs' statuses.

    The rows with no value stay, for their statuses.
    """
    if is_numeric(rows.x) and rows.x.nunique() > _MOST_LEVELS:
        ranges = pd.qcut(rows.x.rank(method="dense"), _MOST_LEVELS, duplicates="drop")
        rows = rows.assign(x=rows.x.groupby(ranges, observed=True).transform("median"))
    name = ["series", "measure", "variant", "x"]
    found = rows[rows.y.notna()]
    groups = found.assign(severity=found.status.map(NUMBERED.index)).groupby(name, sort=False)
    worst = groups.severity.max().map(lambda place: str(NUMBERED[place]))
    band = {"low": groups.y.quantile(0.25), "high": groups.y.quantile(0.75)}
    pooled = pd.DataFrame({"y": groups.y.median(), **band, "status": worst}).reset_index()
    return pd.concat([pooled, rows[rows.y.isna()].drop_duplicates([*name, "status"])])[COLUMNS]


def _ranking(ranked: pd.DataFrame, footer: str) -> Chart:
    panels = []
    for title, gap, part in _comparable(ranked):
        series = part.tracks_gap.map(_VERDICTS).mask(part.measure == BASELINE, BASELINE)
        rows = part.assign(y=part.kendall, low=part.kendall_low, high=part.kendall_high)
        xlabel = f"Kendall τ with {gap}, over runs"
        rows = rows.assign(series=series)[COLUMNS]
        panels.append(Panel("correlations", title, xlabel, "", rows, spread=INTERVAL))
    caption = (
        "Each measure's rank correlation with the gap under its panel. Bars are 95% bootstrap "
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
    """Groups of rows that compare, as (the data they read, the gap they follow, the rows)."""
    for held_out, rows in ranked.groupby(ranked.held_out.astype(bool)):
        access = "reads held-out data" if held_out else "reads training data only"
        for gap, part in rows.groupby("gap", sort=False):
            yield access, str(gap), part
