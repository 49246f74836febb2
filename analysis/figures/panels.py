"""Drawing each kind of panel on its axes, and the colours, markers and legend that they share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patheffects import Normal, Stroke

from ..results import GAPS, PUBLISHED, STANDARD
from ..status import MARKS, NULL_MARK, VIOLATED_MARK, Status
from ..wording import counted
from . import ticks
from .chart import CLEAR, HEAT_MAPS, INTERVAL, MIDDLE_HALF, UNCLEAR, UNTESTED, VACUOUS, Chart, Panel
from .study import is_numeric
from .text import literal

# Okabe and Ito's colour-blind-safe palette, with Paul Tol's wine and indigo for its faint yellow.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288")
GREY = "#666666"
_DASHES = {STANDARD: "-", PUBLISHED: (0, (3.5, 1.8))}
_STYLES = (*_DASHES.values(), (0, (1, 1.3)), "-.", (0, (7, 2)), (0, (4, 1.2, 1, 1.2, 1, 1.2)))
_NO_VALUE: dict[str, Any] = {"marker": "x", "markersize": 5, "linestyle": "none"}
_BELOW_AXIS: dict[str, Any] = {"marker": 7, "markersize": 5, "linestyle": "none"}
_INTERVAL: dict[str, Any] = {"linewidth": 5, "alpha": 0.3}
_BOX: dict[str, Any] = {"marker": [(-1, -2), (1, -2), (1, 2), (-1, 2), (-1, -2)], "markersize": 9}
_BOX |= {"markerfacecolor": "none", "linestyle": "none"}
_VIOLATED: dict[str, Any] = {"color": "#C00000", "weight": "bold", "size": 11}
_VIOLATED["annotation_clip"] = False
RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "pdf.fonttype": 42,  # publishers reject Type 3
    "svg.hashsalt": "gapscope",  # the same figure gives the same file
}
_MARKERS = "os^DPX<>"
_MOST_ENTRIES = 24
_sample: Callable[..., Line2D] = partial(Line2D, [], [], color=GREY)  # a line for the legend

# Values that span this factor get a logarithmic axis.
_WIDE = 15
_MOST_PRINTED_CELLS = 160


class Look(NamedTuple):
    colour: Any
    marker: str


# These look the same in every figure, and like no other series.
_FIXED = {
    "test_error": Look("black", "D"),
    "loss_gap": Look("black", "o"),
    "error_gap": Look("#7F4F24", "p"),
    VACUOUS: Look(GREY, "none"),
    CLEAR: Look("#0072B2", "s"),
    UNCLEAR: Look(GREY, "o"),
    UNTESTED: Look(GREY, "d"),
}


def looks(chart: Chart) -> dict[str, Look]:
    """A look for each series that has a value."""
    shown = [p.rows for p in chart.panels if p.kind not in (*HEAT_MAPS, "path")]
    names = list(dict.fromkeys(name for rows in shown for name in rows.series[rows.y.notna()]))
    free = [name for name in names if name not in _FIXED]
    many = len(free) > len(_PALETTE)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(free))) if many else _PALETTE
    found = {name: Look(colours[i], _MARKERS[i % len(_MARKERS)]) for i, name in enumerate(free)}
    return {name: (found | _FIXED)[name] for name in sorted(names, key=VACUOUS.__eq__)}


def legend_entries(
    chart: Chart, series: dict[str, Look], clipped: bool
) -> list[tuple[str, Line2D]]:
    """The series, then the variants, then the marks. `clipped` says that a point is off an axis."""
    entries, first = [], chart.panels[0]
    joined = first.kind in ("points", "curves")
    for name, look in list(series.items())[:_MOST_ENTRIES]:
        line = ":" if name == VACUOUS else "-" if joined or first.styles else "none"
        marker = "none" if first.styles else look.marker
        if name:
            entries.append((name, _sample(color=look.colour, marker=marker, linestyle=line)))
    if len(series) > _MOST_ENTRIES:
        entries.append((f"and {len(series) - _MOST_ENTRIES} more", _sample(linestyle="none")))
    for name in first.styles:
        dashes, marker = _style(first, name)
        entries.append((name, _sample(marker=marker, linestyle=dashes if joined else "none")))
    drawn = chart.numbers[chart.numbers.y.notna()]
    for variant, dashes in _DASHES.items():
        # The other panels name the variant beside each measure.
        if (drawn.variant == variant).any() and joined and "style" not in drawn:
            entries.append((f"{variant} variant", _sample(linestyle=dashes)))
    for spread, shape in ((INTERVAL, _INTERVAL), (MIDDLE_HALF, _BOX)):
        if any(each.spread == spread and each.rows.low.notna().any() for each in chart.panels):
            entries.append((spread, _sample(**shape)))
    if chart.for_paper and first.kind != "forest":
        for status, rows in chart.numbers[chart.numbers.y.isna()].groupby("status", sort=False):
            mark = _NO_VALUE if rows.x.notna().any() else {"linestyle": "none"}
            words = "no value" if rows.x.notna().any() else counted(rows.run.nunique(), "run")
            entries.append((f"{words}: {str(status).replace('_', ' ')}", _sample(**mark)))
    if (drawn.status == Status.AT_NULL).any():
        if first.kind in HEAT_MAPS:
            entries.append((f"{NULL_MARK} {MARKS[NULL_MARK]}", _sample(linestyle="none")))
        else:
            hollow = _sample(marker="o", markerfacecolor="white", linestyle="none", markersize=6)
            entries.append((f"hollow: {MARKS[NULL_MARK]}", hollow))
    if (drawn.status == Status.VIOLATED).any():
        entries.append((f"{VIOLATED_MARK} {MARKS[VIOLATED_MARK]}", _sample(linestyle="none")))
    if clipped:
        entries.append(("below the axis", _sample(**_BELOW_AXIS)))
    return entries


def log_range(rows: pd.DataFrame) -> tuple[float, float] | None:
    """The ends of a logarithmic y axis, or None where a linear one serves.

    A gap starts at about zero, so the axis ends a little below where the lowest curve ends. Gaps
    with no bound beside them stay linear, since they may be negative.
    """
    positive = rows[rows.y > 0]
    if positive.measure.isin(GAPS).all():
        return None
    finals = positive.groupby(["series", "variant"]).y.last() if "step" in rows else positive.y
    if positive.y.max() < _WIDE * finals.min():
        return None
    return max(positive.y.min(), finals.min() / 10) / 1.4, positive.y.max() * 1.4


def full_log_range(rows: pd.DataFrame) -> tuple[float, float]:
    """The ends of a logarithmic y axis that was asked for. It holds every positive value.

    It holds their bands too, down to a tenth of the least value.
    """
    positive = rows.y[rows.y > 0]
    low, high = (positive.min(), max(positive.max(), rows.high.max())) if len(positive) else (1, 10)
    low = max(low / 10, min(low, rows.low[rows.low > 0].min()))
    margin = (high / low) ** 0.06 if high > low else 1.5
    return low / margin, high * margin


def below(panel: Panel, ends: tuple[float, float] | None) -> pd.Series:
    """The rows that fall under the axis, apart from those that `_untrained` leaves out."""
    return (panel.rows.y < (ends[0] if ends else -np.inf)) & ~_untrained(panel, ends)


def _untrained(panel: Panel, ends: tuple[float, float] | None) -> pd.Series:
    """A gap starts at about zero, so an automatic logarithmic axis starts after the first step."""
    hidden = ends is not None and panel.kind == "curves" and panel.yscale == "auto"
    return panel.rows.step == 0 if hidden else pd.Series(False, panel.rows.index)


def draw_lines(
    axes: Axes, panel: Panel, looks: dict[str, Look], ends: tuple[float, float] | None
) -> None:
    """Points, curves or a scatter. `ends` is the range of a logarithmic y axis, if it has one."""
    axes.grid(axis="y")
    rows = panel.rows.assign(off=below(panel, ends).to_numpy())
    named = not is_numeric(rows.x.dropna())
    rows = rows[rows.x.notna().to_numpy() & ~_untrained(panel, ends).to_numpy()]
    rows = rows.assign(x=ticks.positions(rows.x)).sort_values("x", kind="stable")
    styled = "style" in rows
    lines = rows.groupby(["series", "style" if styled else "variant"], sort=False)
    # Lines that the user chose stand side by side over a name, so that none hides another.
    room = min(0.16, 0.7 / max(lines.ngroups, 1)) if named and styled else 0.0
    for place, ((name, style), line) in enumerate(lines):
        x = line.x.to_numpy(float) + room * (place - (lines.ngroups - 1) / 2)
        look = looks.get(str(name), Look(GREY, "none"))
        if styled and line.y.isna().any():
            on_axis: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            lacking = x[line.y.isna()]
            axes.plot(lacking, 0 * lacking, color=look.colour, **on_axis, **_NO_VALUE)
            axes.update_datalim(np.c_[lacking, lacking], updatey=False)
        if name not in looks:
            continue
        dashes, marker = _style(panel, str(style)) if styled else (_DASHES[str(style)], "")
        look = look._replace(marker=marker or look.marker)
        y = line.y.where(~line.off).to_numpy(float)
        if panel.kind == "scatter" or (named and styled):
            axes.vlines(x, line.low, line.high, color=look.colour, linewidth=1)
            if panel.kind == "scatter":
                axes.hlines(y, line.x_low, line.x_high, color=look.colour, linewidth=1)
        else:
            if panel.spread == MIDDLE_HALF:
                _boxes(axes, x, line, look)
                line = line.assign(low=np.nan, high=np.nan)
            _line(axes, line.assign(y=y), look, ":" if name == VACUOUS else dashes, named)
        _marks(axes, panel, line.assign(x=x, y=y), look, ends, style == PUBLISHED and not styled)


def _line(axes: Axes, line: pd.DataFrame, look: Look, dashes: Any, named: bool) -> None:
    """One series with its band. A point with no neighbour gets a bar, since it can have no band."""
    x, y = line.x.to_numpy(float), line.y.to_numpy(float)
    is_limit = line.series.iloc[0] == VACUOUS
    gaps = np.pad(np.isnan(y), 1, constant_values=True)
    alone = (gaps[:-2] & gaps[2:] & ~gaps[1:-1]) | named
    if alone.any():
        axes.vlines(x[alone], line.low[alone], line.high[alone], color=look.colour, linewidth=1)
    if named:  # with no line to join them, a stub carries the dashes
        half = 0.5 if is_limit else 0.2
        x, y = (x[:, None] + [-half, half, np.nan]).ravel(), np.repeat(y, 3)
    elif not is_limit and len(x) > 1:
        axes.fill_between(x, line.low, line.high, color=look.colour, alpha=0.18, linewidth=0)
    axes.plot(x, y, color=look.colour, linestyle=dashes)


def _boxes(axes: Axes, x: Any, line: pd.DataFrame, look: Look) -> None:
    """An open box from `low` to `high` at each point, as in a box plot."""
    outline = [Stroke(linewidth=6, foreground=look.colour), Normal()]
    axes.vlines(x, line.low, line.high, "white", linewidth=4.4, path_effects=outline, zorder=1)
    for end in (line.low, line.high):
        axes.plot(x, end, "_", color=look.colour, markersize=6, markeredgewidth=0.8, zorder=1)


def _marks(
    axes: Axes, panel: Panel, line: pd.DataFrame, look: Look, ends: tuple | None, small: bool
) -> None:
    """The markers of one series, with those of its statuses. A long line gets only some."""
    x, y, status = line.x.to_numpy(float), line.y.to_numpy(float), line.status
    every = {"curves": len(x) // 4, "points": len(x) // 24}.get(panel.kind) or 1
    marked = (np.arange(len(x))[::-1] % every) == 0
    broken = (status == Status.VIOLATED).to_numpy() & (~np.isnan(y) | line.off.to_numpy())
    if panel.kind == "curves":  # a bound is judged where training ends
        broken = broken & (x == x[-1])
    else:
        marked |= (status != Status.OK).to_numpy()
    _markers(axes, x[marked], y[marked], status[marked], look, small)
    _mark_violated(axes, x[broken], np.fmax(y, ends[0] if ends else -np.inf)[broken])
    if ends is not None and line.off.any():
        floor = np.full(line.off.sum(), ends[0])
        axes.plot(x[line.off], floor, color=look.colour, clip_on=False, **_BELOW_AXIS)


def _style(panel: Panel, name: str) -> tuple[Any, str]:
    """The dashes and the marker of one of `panel.styles`. With no style, the series has its own."""
    if not name:
        return "-", _MARKERS[0] if panel.styles else ""
    place = panel.styles.index(name)
    return _STYLES[place % len(_STYLES)], _MARKERS[place % len(_MARKERS)]


def draw_intervals(axes: Axes, panel: Panel, looks: dict[str, Look]) -> None:
    """Correlations or differences, with a row for each name in `x`."""
    names = list(dict.fromkeys(panel.rows.x))
    rows = panel.rows.assign(place=panel.rows.x.map(names.index))
    # Series that share a measure's row get different heights within it.
    spread = 0.55 if rows.x.duplicated().any() else 0.0
    present = [name for name in looks if name in set(rows.series)]
    offsets = dict(zip(present, np.linspace(-spread / 2, spread / 2, len(present)), strict=True))
    bar = _INTERVAL if panel.spread == INTERVAL else {"linewidth": 1, "alpha": 0.6}
    for name, part in rows[rows.series.isin(looks)].groupby("series", sort=False):
        look, place = looks[str(name)], part.place.to_numpy() + offsets[str(name)]
        axes.hlines(place, part.low, part.high, color=look.colour, **bar)
        _markers(axes, part.y.to_numpy(float), place, part.status, look, False)
        broken = ((part.status == Status.VIOLATED) & part.y.notna()).to_numpy()
        _mark_violated(axes, part.y.to_numpy(float)[broken], place[broken])
    across = axes.get_yaxis_transform()
    stripes = [[(0, y - 0.5), (1, y - 0.5), (1, y + 0.5), (0, y + 0.5)] for y in range(len(names))]
    shade = PolyCollection(stripes[::2], color="#F3F3F3", linewidth=0, zorder=0, transform=across)
    axes.add_collection(shade, autolim=False)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(ylim=(max(len(names), 1) - 0.5, -0.5), yticks=[])
    if panel.kind == "correlations":
        axes.set(xlim=(-1.08, 1.08), xticks=[-1, -0.5, 0, 0.5, 1])
        return
    ends = np.append(rows[["y", "low", "high"]].to_numpy(float), 0)
    low, high = np.nanmin(ends), np.nanmax(ends)
    margin = 0.08 * (high - low) or 1
    axes.set_xlim(low - margin, high + margin)
    ticks.linear(axes.xaxis, low, high, ticks.size_of(axes)[0])
    for place, status in rows.loc[rows.y.isna(), ["place", "status"]].to_numpy():
        words = literal(status.replace("_", " "))
        axes.text(
            0.5, place, words, transform=across, size=7.5, color=GREY, ha="center", va="center"
        )


def draw_heatmap(axes: Axes, panel: Panel) -> None:
    rows = panel.rows
    names, keys = list(dict.fromkeys(rows.x)), list(dict.fromkeys(rows.series))
    cells = rows.pivot(index="x", columns="series", values="y").loc[names, keys].to_numpy(float)
    merit = cells if panel.kind == "agreement" else 1 - 2 * cells
    colours = colormaps["RdBu"].with_extremes(bad="#BBBBBB")
    axes.pcolormesh(merit, cmap=colours, vmin=-1, vmax=1, edgecolors="white", linewidth=0.5)
    if cells.size <= _MOST_PRINTED_CELLS:
        for row, column in np.argwhere(np.isfinite(cells)):
            ink = "white" if abs(merit[row, column]) > 0.65 else "black"
            text = f"{cells[row, column]:.2f}"
            axes.text(column + 0.5, row + 0.55, text, color=ink, size=7, ha="center", va="center")
    ticks.name_ticks(axes, keys, 0.5)
    axes.set(ylim=(len(names), 0), yticks=[])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def draw_path(axes: Any, panel: Panel) -> None:
    from mpl_toolkits.mplot3d.art3d import Line3DCollection

    points = panel.rows[["x", "y", "z"]].to_numpy(float)
    segments = np.stack([points[:-1], points[1:]], axis=1)
    line = Line3DCollection(segments, array=panel.rows.step[1:], cmap="viridis", linewidth=0.8)
    axes.add_collection(line)
    axes.auto_scale_xyz(*points.T)
    axes.set(ylabel=panel.ylabel, zlabel="z")
    axes.locator_params(nbins=3)
    axes.tick_params(pad=0, labelsize=7)


def _markers(axes: Axes, x: Any, y: Any, status: pd.Series, look: Look, small: bool) -> None:
    at_null = (status == Status.AT_NULL).to_numpy()
    for chosen, face in ((~at_null, look.colour), (at_null, "white")):
        if chosen.any():
            style = {"marker": look.marker, "markersize": 3.5 if small else 5, "color": look.colour}
            axes.plot(x[chosen], y[chosen], linestyle="none", markerfacecolor=face, **style)


def _mark_violated(axes: Axes, x: Any, y: Any) -> None:
    for point in zip(x, y, strict=True):
        axes.annotate(VIOLATED_MARK, point, (3, 1), textcoords="offset points", **_VIOLATED)
