"""Colours, markers and dashes, and the legend that explains them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D

from ..results import PUBLISHED, STANDARD
from ..status import VIOLATED_MARK, Status
from .chart import VACUOUS, Chart
from .labels import measure_name

# Okabe and Ito's colour-blind-safe palette, with Paul Tol's wine and indigo for its faint yellow.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288")
GREY = "#666666"
DASHES = {STANDARD: "-", PUBLISHED: (0, (3.5, 1.8))}
BELOW_AXIS = {"marker": 7, "markersize": 5, "linestyle": "none"}
VIOLATED: dict[str, Any] = {"color": "#C00000", "weight": "bold", "size": 11}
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


@dataclass(frozen=True)
class Look:
    colour: Any
    marker: str


# These look the same in every figure, and like no other series.
_FIXED = {
    measure_name("loss_gap"): Look("black", "o"),
    measure_name("error_gap"): Look("#7F4F24", "*"),
    VACUOUS: Look(GREY, "none"),
}


def looks(chart: Chart) -> dict[str, Look]:
    """A look for each series that has a value."""
    shown = [p.rows for p in chart.panels if p.kind in ("points", "curves", "correlations")]
    names = list(dict.fromkeys(name for rows in shown for name in rows.series[rows.y.notna()]))
    free = [name for name in names if name not in _FIXED]
    many = len(free) > len(PALETTE)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(free))) if many else PALETTE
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
        entries.append((name, _line(color=look.colour, marker=look.marker, linestyle=line)))
    if len(series) > _MOST_ENTRIES:
        entries.append((f"and {len(series) - _MOST_ENTRIES} more", _line(linestyle="none")))
    drawn = chart.numbers[chart.numbers.y.notna()]
    for variant, dashes in DASHES.items():
        # A panel of correlations names the variant beside each measure.
        if (drawn.variant == variant).any() and kinds != {"correlations"}:
            entries.append((f"{variant} variant", _line(linestyle=dashes)))
    if (drawn.status == Status.AT_NULL).any():
        hollow = _line(marker="o", markerfacecolor="white", linestyle="none", markersize=6)
        entries.append(("hollow: at its null (chance)", hollow))
    if (drawn.status == Status.VIOLATED).any():
        entries.append((f"{VIOLATED_MARK} violated: below its gap", _line(linestyle="none")))
    if clipped:
        entries.append(("below the axis", _line(**BELOW_AXIS)))
    return entries


def _line(**style: Any) -> Line2D:
    style.setdefault("color", GREY)
    return Line2D([], [], **style)
