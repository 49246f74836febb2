"""Measures against training time, a key or another measure, with overlays and facets.

A point is always one run's mean over seeds. Nothing here averages over runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..families import MEASURES
from ..key_values import is_number
from ..loss_kinds import loss_kinds
from ..results import LARGEST_GAP
from ..status import Status
from ..tables import Tables
from ..wording import counted, listed
from .chart import COLUMNS, Chart, Panel, Scale
from .labels import Labels, Quantity
from .study import in_order, swept

TIMES = ("epoch", "step")
# As `col` or `row`, it gives each measure a panel of its own.
MEASURE = "measure"
# Every run has this key: the number of its model's parameters.
PARAMETERS = "parameters"
_ERRORS = ("train_error", "test_error", "error_gap", "twin_fold_error", "pacbayes_test_error")
_LOSSES = ("train_loss", "test_loss", "loss_gap", LARGEST_GAP)
_UNITS = {"risk": "error", "error": "error", "loss": "loss"}
_MOST_COLUMNS = 4
_SEVERITY = {str(status): place for place, status in enumerate(Status)}


@dataclass(frozen=True)
class Plot:
    """What to draw. `x` is one of `TIMES`, a key or a quantity. `hue`, `col` and `row` are keys.

    `logy` has the measures whose axes are logarithmic. Without `overlay`, only measures of one unit
    share an axis.
    """

    x: str | Quantity
    y: Sequence[Quantity]
    hue: Sequence[str] = ()
    col: str | None = None
    row: str | None = None
    logx: bool = False
    logy: Sequence[str] = ()
    overlay: bool = False
    labels: Labels = field(default_factory=Labels)


def plot_chart(plot: Plot, runs: pd.DataFrame, tables: Tables) -> Chart:
    """A chart with no title or caption, whose `notes` say what it does with awkward points.

    `runs` is indexed by run, and has `run`, the keys that vary, and those that `plot` names.
    """
    facets = [key for key in (plot.row, plot.col) if key not in (None, MEASURE)]
    leading = list(dict.fromkeys([*facets, *plot.hue]))
    runs = runs.loc[in_order(runs[[*leading, *runs.columns.drop(leading)]]).index]
    rows = pd.concat([_points(plot, runs, tables, each) for each in plot.y], ignore_index=True)
    kind: Any = "curves" if plot.x in TIMES else "points" if isinstance(plot.x, str) else "scatter"
    hue, notes = _colour_keys(plot, runs, kind, facets)
    rows, xscale, remarks = _on_x_axis(plot, rows)
    rows = rows.assign(axis=_axis_names(plot, rows))
    several = rows.groupby("axis").name.transform("nunique") > 1
    if hue:
        series = rows.run.map(_described(plot, runs, hue))
        rows = rows.assign(series=series, style=rows.name.where(several, ""))
    else:
        rows = rows.assign(series=rows.name.where(several, ""), style="")
    styles = tuple(name for name in rows["style"].unique() if name)
    xlabel = plot.labels.key(plot.x) if isinstance(plot.x, str) else plot.labels.quantity(plot.x)
    blank = Panel(kind, "", xlabel, "", rows, xscale, "linear", styles)
    panels, columns = _panels(plot, runs, blank)
    notes += [*remarks, *_notes_on_statuses(plot, runs, rows)]
    return Chart("plot", "", "", panels, columns, "", facets=True, notes=tuple(notes))


def _points(plot: Plot, runs: pd.DataFrame, tables: Tables, quantity: Quantity) -> pd.DataFrame:
    """One quantity's points. A run that lacks them gets one with no value, for its status."""
    final = _final(quantity, runs, tables)
    if plot.x in TIMES:
        curves = quantity.rows(tables.curves)
        curves = curves[curves.run.isin(runs.index)]
        without = final.drop(curves.run.unique()).assign(mean=np.nan, x=np.nan, step=np.nan)
        without.loc[final["mean"].notna(), "status"] = "without a curve"
        own = ["run", "mean", "stderr", "status"]
        curves = curves[[*own, "step"]].assign(x=curves[plot.x])
        rows = curves.join(final.drop(columns=own), "run")
        rows = pd.concat([each for each in (rows, without) if len(each)] or [rows])
        rows = rows.astype({"x": float, "step": float})
        rows = rows.iloc[np.argsort(runs.index.get_indexer(rows.run), kind="stable")]
    elif isinstance(plot.x, str):
        rows = final.assign(x=runs[plot.x])
    else:
        other = _final(plot.x, runs, tables)
        x, error = other["mean"], other.stderr
        worse = other.status.map(_SEVERITY).fillna(np.inf) > final.status.map(_SEVERITY)
        rows = final.assign(x=x, x_low=x - error, x_high=x + error)
        rows = rows.assign(mean=rows["mean"].where(x.notna()))
        rows = rows.assign(status=rows.status.mask(worse, other.status))
    y, error = rows["mean"].astype(float), rows.stderr.astype(float)
    return rows.assign(y=y, low=y - error, high=y + error, name=plot.labels.quantity(quantity))


def _final(quantity: Quantity, runs: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """A row for each of `runs`, with its final value or the reason that it has none."""
    summary = tables.summary
    rows = quantity.rows(summary)
    rows = rows[["run", "mean", "stderr", "status", "vacuous"]].assign(kind=loss_kinds(rows))
    rows = rows.set_index("run").reindex(runs.index).astype({"status": object, "kind": object})
    working = runs.index.isin(summary.run[summary.status != Status.FAILED].unique())
    absent = np.where(runs.index.isin(summary.run.unique()), str(Status.FAILED), "unfinished")
    reasons = pd.Series(np.where(working, "not measured", absent), runs.index)
    # A point with no value has no unit of its own, and is marked on the first axis of its measure.
    kinds = rows.kind.where(rows["mean"].notna()).ffill().bfill().fillna("")
    rows = rows.assign(
        status=rows.status.fillna(reasons), vacuous=rows.vacuous.eq(True), kind=kinds
    )
    return rows.assign(run=runs.index, measure=quantity.measure, variant=quantity.variant)


def _colour_keys(
    plot: Plot, runs: pd.DataFrame, kind: str, facets: list[str]
) -> tuple[list[str], list[str]]:
    """`plot.hue`, with the keys that it takes to give each run a point of its own, and notes."""
    hue = list(plot.hue)
    notes: list[str] = []
    if kind == "scatter":
        return hue, notes
    lines = runs[list(dict.fromkeys([*facets, *hue]))]
    keys = runs[[*runs.columns.drop("run"), "run"]]
    placed = pd.concat([lines, runs[plot.x]], axis=1) if kind == "points" else lines
    if others := swept(keys, given=placed):
        notes.append(f"The runs also differ in {listed(others)}, which the colours show.")
    lines = pd.concat([lines, runs[others]], axis=1)
    varying = [key for key in runs.columns.drop("run") if swept(runs[[key]], given=lines)]
    along = [key for key in varying if key != plot.x]
    # The number of parameters is expected to follow one key.
    if len(along) > (plot.x == PARAMETERS):
        notes.append(f"Along a line, the runs also differ in {listed(along)}.")
    return [*hue, *others], notes


def _on_x_axis(plot: Plot, rows: pd.DataFrame) -> tuple[pd.DataFrame, Scale, list[str]]:
    """The rows with x as numbers or as ordered names, the axis's scale, and notes."""
    is_key = isinstance(plot.x, str) and plot.x not in TIMES
    if is_key and not rows.x.map(is_number).all():
        levels = in_order(rows[["x"]].drop_duplicates()).x
        names = [plot.labels.value(str(plot.x), value) for value in levels]
        x = [plot.labels.value(str(plot.x), value) for value in rows.x]
        return rows.assign(x=pd.Categorical(x, list(dict.fromkeys(names)))), "linear", []
    rows = rows.astype({"x": float})
    outside = (rows.x <= 0) & plot.logx
    if not outside.any():
        return rows, "log" if plot.logx else "linear", []
    if is_key and rows.x.min() == 0 < rows.x.max():
        return (
            rows,
            "symlog",
            ["The x axis is linear from 0 to the next value, and then logarithmic."],
        )
    if plot.x in TIMES:
        return (
            rows[~outside],
            "log",
            ["Step 0 has no place on a logarithmic axis, and is left out."],
        )
    status = rows.status.mask(outside & rows.y.notna(), "x is not positive")
    return rows.assign(x=rows.x.mask(outside), y=rows.y.mask(outside), status=status), "log", []


def _axis_names(plot: Plot, rows: pd.DataFrame) -> pd.Series:
    """For each row, the label of its y axis. Different kinds of loss never share one."""

    def unit(measure: str) -> str:
        bounds = MEASURES[measure].bounds if measure in MEASURES else None
        plain = "error" if measure in _ERRORS else "loss" if measure in _LOSSES else measure
        return "value" if plot.overlay else _UNITS.get(bounds or "", plain)

    units = rows.name if MEASURE in (plot.col, plot.row) else rows.measure.map(unit)
    alone = rows.name.groupby(units).transform("nunique") == 1
    shared = units.map(lambda name: plot.labels.quantity(Quantity(name)))
    names = rows.name.where(alone, shared)
    mixed = (rows.kind != "") & (rows.kind[rows.kind != ""].nunique() > 1)
    return names.where(~mixed, names + " (" + rows.kind + ")")


def _described(plot: Plot, runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    values = runs[list(keys)].itertuples(index=False)
    return pd.Series([", ".join(map(plot.labels.setting, keys, v)) for v in values], runs.index)


def _panels(plot: Plot, runs: pd.DataFrame, blank: Panel) -> tuple[list[Panel], int]:
    """The grid's panels, row by row, and its number of columns. `blank` has all the rows."""
    rows = blank.rows

    def facet(key: str | None) -> list[tuple[str, Any]]:
        if key is None or key == MEASURE:
            return [("", True)]
        values = runs.loc[in_order(runs[[key]]).index].astype(object)
        groups = values.groupby(key, sort=False, dropna=False)
        return [(plot.labels.setting(key, v), rows.run.isin(part.index)) for v, part in groups]

    axes, down, across = rows.axis.unique(), facet(plot.row), facet(plot.col)
    cells = [(axis, row, col) for axis in axes for row in down for col in across]
    if plot.col == MEASURE:
        cells = [(axis, row, across[0]) for row in down for axis in axes]
    extra = [name for name in ("run", "step", "style", "x_low", "x_high") if name in rows]
    panels = []
    for axis, (row, in_row), (col, in_col) in cells:
        on_axis = rows.axis == axis
        yscale: Scale = "log" if rows.measure[on_axis].isin(plot.logy).any() else "linear"
        part = rows.loc[on_axis & in_row & in_col, [*COLUMNS, *extra]]
        title = ", ".join(filter(None, [row, col]))
        panels.append(replace(blank, title=title, ylabel=axis, rows=part, yscale=yscale))
    columns = len(axes) if plot.col == MEASURE else len(across)
    if columns == len(panels):  # a single row may wrap
        columns = -(-columns // -(-columns // _MOST_COLUMNS))
    return panels, columns


def _notes_on_statuses(plot: Plot, runs: pd.DataFrame, rows: pd.DataFrame) -> list[str]:
    found = rows.y.notna()
    on_log = rows.axis.isin(rows.axis[rows.measure.isin(plot.logy)])
    cases = {f"No value ({s})": ~found & (rows.status == s) for s in rows.status[~found].unique()}
    cases["Violated"] = found & (rows.status == Status.VIOLATED)
    cases["At its null"] = found & (rows.status == Status.AT_NULL)
    cases["Vacuous"] = found & rows.vacuous
    cases["Not positive, and so marked below the logarithmic axis"] = on_log & (rows.y <= 0)
    names, notes = _described(plot, runs, swept(runs.drop(columns="run")) or ["run"]), []
    for case, chosen in cases.items():
        if chosen.any():
            measures, which = list(rows.measure[chosen].unique()), rows.run[chosen].unique()
            examples = "; ".join([*names[which[:3]], *["…"] * (len(which) > 3)])
            notes.append(
                f"{case}: {listed(measures)}, in {counted(len(which), 'run')} ({examples})."
            )
    return notes
