"""Drawing each kind of panel on its axes, and the colours, markers and legend that they share."""

import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..results import GAPS, PUBLISHED, STANDARD
from ..status import VIOLATED_MARK, Status
from .chart import VACUOUS, Chart, Panel, measure_name
from .study import is_numeric

# Okabe and Ito's colour-blind-safe palette, with Paul Tol's wine and indigo for its faint yellow.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288")
GREY = "#666666"
_DASHES = {STANDARD: "-", PUBLISHED: (0, (3.5, 1.8))}
_BELOW_AXIS = {"marker": 7, "markersize": 5, "linestyle": "none"}
_VIOLATED: dict[str, Any] = {"color": "#C00000", "weight": "bold", "size": 11}
_VIOLATED["annotation_clip"] = False
RC: dict[Any, Any] = {
    "text.parse_math": False,  # labels hold users' text
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "pdf.fonttype": 42,  # publishers reject Type 3
}
_MARKERS = "os^DPX<>"
_MOST_ENTRIES = 24
_sample: Callable[..., Line2D] = partial(Line2D, [], [], color=GREY)  # a line for the legend

# Values that span this factor get a logarithmic axis.
_WIDE = 15
_MOST_TICKS = 8
_MOST_PRINTED_CELLS = 160


class Look(NamedTuple):
    colour: Any
    marker: str


# These look the same in every figure, and like no other series.
_FIXED = {
    measure_name("test_error"): Look("black", "D"),
    measure_name("loss_gap"): Look("black", "o"),
    measure_name("error_gap"): Look("#7F4F24", "*"),
    VACUOUS: Look(GREY, "none"),
}


def looks(chart: Chart) -> dict[str, Look]:
    """A look for each series that has a value."""
    shown = [p.rows for p in chart.panels if p.kind in ("points", "curves", "correlations")]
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
    if not series:
        return []
    kinds = {panel.kind for panel in chart.panels}
    entries = []
    for name, look in list(series.items())[:_MOST_ENTRIES]:
        line = ":" if name == VACUOUS else "none" if kinds == {"correlations"} else "-"
        entries.append((name, _sample(color=look.colour, marker=look.marker, linestyle=line)))
    if len(series) > _MOST_ENTRIES:
        entries.append((f"and {len(series) - _MOST_ENTRIES} more", _sample(linestyle="none")))
    drawn = chart.numbers[chart.numbers.y.notna()]
    for variant, dashes in _DASHES.items():
        # A panel of correlations names the variant beside each measure.
        if (drawn.variant == variant).any() and kinds != {"correlations"}:
            entries.append((f"{variant} variant", _sample(linestyle=dashes)))
    if (drawn.status == Status.AT_NULL).any():
        hollow = _sample(marker="o", markerfacecolor="white", linestyle="none", markersize=6)
        entries.append(("hollow: at its null (chance)", hollow))
    if (drawn.status == Status.VIOLATED).any():
        entries.append((f"{VIOLATED_MARK} violated: below its gap", _sample(linestyle="none")))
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


def below(rows: pd.DataFrame, ends: tuple[float, float] | None) -> pd.Series:
    """The rows that fall under the axis, apart from those taken before training."""
    trained = rows.step != 0 if "step" in rows else True
    return (rows.y < (ends[0] if ends else -np.inf)) & trained


def draw_lines(
    axes: Axes, panel: Panel, looks: dict[str, Look], ends: tuple[float, float] | None
) -> None:
    """A panel of points or curves. `ends` is the range of a logarithmic y axis, if it has one."""
    rows = panel.rows[panel.rows.x.notna()]
    axes.set_ylabel(panel.ylabel.replace(" (", "\n(") if len(panel.ylabel) > 34 else panel.ylabel)
    axes.grid(axis="y")
    if ends is not None:
        axes.set_yscale("log")
        axes.set_ylim(ends)
        _plain_log_ticks(axes.yaxis, ends[1] / ends[0])
    else:
        axes.locator_params(axis="y", nbins=5)
    joined = is_numeric(rows.x)
    rows = rows.assign(x=_place_x(axes, rows.x, panel.kind == "points"), off=below(rows, ends))
    if ends is not None and panel.kind == "curves":
        rows = rows[rows.step != 0]
    lines = rows[rows.series.isin(looks)].sort_values("x", kind="stable")
    for (name, variant), line in lines.groupby(["series", "variant"], sort=False):
        look = looks[str(name)]
        x, y = line.x.to_numpy(float), line.y.where(~line.off).to_numpy(float)
        drawn = x, y
        if not joined or len(x) == 1:  # with no line to join them, a stub carries the dashes
            half = 0.0 if joined else 0.5 if name == VACUOUS else 0.2
            drawn = (x[:, None] + [-half, half, np.nan]).ravel(), np.repeat(y, 3)
            axes.vlines(x, line.low, line.high, color=look.colour, linewidth=1)
        elif name != VACUOUS:
            axes.fill_between(x, line.low, line.high, color=look.colour, alpha=0.18, linewidth=0)
        dashes = ":" if name == VACUOUS else _DASHES[str(variant)]
        axes.plot(*drawn, color=look.colour, linestyle=dashes)
        every = max(1, len(x) // (4 if panel.kind == "curves" else 24))
        marked = (np.arange(len(x))[::-1] % every) == 0
        _markers(axes, x[marked], y[marked], line.status[marked], look, variant == PUBLISHED)
        broken = (line.status == Status.VIOLATED).to_numpy() & line.y.notna().to_numpy()
        if panel.kind == "curves":  # a bound is judged where training ends
            broken = broken & (x == x[-1])
        _mark_violated(axes, x[broken], np.fmax(y, ends[0] if ends else -np.inf)[broken])
        if ends is not None and line.off.any():
            floor = np.full(line.off.sum(), ends[0])
            axes.plot(x[line.off], floor, color=look.colour, clip_on=False, **_BELOW_AXIS)  # type: ignore[arg-type]


def draw_correlations(axes: Axes, panel: Panel, looks: dict[str, Look]) -> None:
    names = list(dict.fromkeys(panel.rows.x))
    rows = panel.rows.assign(place=panel.rows.x.map(names.index))
    # Series that share a measure's row get different heights within it.
    spread = 0.55 if rows.x.duplicated().any() else 0.0
    present = [name for name in looks if name in set(rows.series)]
    offsets = dict(zip(present, np.linspace(-spread / 2, spread / 2, len(present)), strict=True))
    for name, part in rows[rows.series.isin(looks)].groupby("series", sort=False):
        look, place = looks[str(name)], part.place.to_numpy() + offsets[str(name)]
        axes.hlines(place, part.low, part.high, color=look.colour, linewidth=1, alpha=0.6)
        _markers(axes, part.y.to_numpy(float), place, part.status, look, False)
        broken = ((part.status == Status.VIOLATED) & part.y.notna()).to_numpy()
        _mark_violated(axes, part.y.to_numpy(float)[broken], place[broken])
    stripes = range(0, len(names), 2)
    axes.barh(stripes, 2.2, 1, -1.1, color="#F3F3F3", zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(xlim=(-1.08, 1.08), xticks=[-1, -0.5, 0, 0.5, 1])
    axes.set(ylim=(max(len(names), 1) - 0.5, -0.5), yticks=[])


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
    axes.set_xticks(np.arange(len(keys)) + 0.5, [textwrap.fill(key, 9) for key in keys], size=7)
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


def _place_x(axes: Axes, x: pd.Series, tick_each: bool) -> pd.Series:
    """Set up the x axis for numbers or for names, and return the positions."""
    if not is_numeric(x):
        names = list(dict.fromkeys(x))
        every = -(-len(names) // _MOST_TICKS) or 1
        labels = [textwrap.fill(str(name), 40 // len(names[::every])) for name in names[::every]]
        axes.set_xticks(range(0, len(names), every), labels)
        axes.set_xlim(-0.5, max(len(names), 1) - 0.5)
        return x.map(names.index)
    levels = np.unique(x)
    gaps = np.diff(levels)
    if tick_each and len(levels) > 2 and levels[0] > 0 and gaps[-1] > 1.9 * gaps[0]:
        axes.set_xscale("log")
        _plain_log_ticks(axes.xaxis, levels[-1] / levels[0])
    else:
        axes.locator_params(axis="x", nbins=5)
    if tick_each and len(levels) <= _MOST_TICKS:
        axes.set_xticks(levels, [f"{level:g}" for level in levels])
    return x


def _plain_log_ticks(axis: Any, span: float) -> None:
    """Matplotlib's own labels are mathtext, and its minor ticks double the time to draw."""
    axis.set_major_locator(ticker.LogLocator(subs=(1,) if span > 300 else (1, 3), numticks=8))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
