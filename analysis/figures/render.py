"""From a chart to a PDF and a PNG.

The layout is worked out in inches from the lengths of the labels. With `layout="constrained"`
a report's figures take 40% longer, and their size and legend would still need these estimates.
"""

import math
import textwrap
import warnings
from pathlib import Path

import pandas as pd
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ..status import STATUS_MARKS
from . import panels
from .chart import Chart, Panel
from .panels import GREY, RC, Look, legend_entries, looks

_LINES = ("points", "curves")
_HEAT_MAPS = ("agreement", "sign_error")
# The kinds of panel that have a row for each measure.
_LISTS = ("correlations", *_HEAT_MAPS)
# In inches: a panel's size, and then the spaces around it.
_WIDTH, _HEIGHT, _LIST_ROW = 3.1, 2.3, 0.17
_BETWEEN, _BELOW, _LINE, _MARGIN = 0.8, 0.62, 0.16, 0.15
# The width of an average character at 8 points.
_CHARACTER = 0.064


def save(chart: Chart, pdf: Path, png: Path) -> None:
    with style.context(RC, after_reset=True), warnings.catch_warnings():
        # A user's name in a script that the font lacks shows as boxes, and is whole in the CSV.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = _render(chart)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figure.savefig(png, format="png", dpi=140, pil_kwargs={"compress_level": 3})


def _render(chart: Chart) -> Figure:
    grid = [chart.panels[i : i + chart.columns] for i in range(0, len(chart.panels), chart.columns)]
    names = [name for panel in chart.panels if panel.kind in _LISTS for name in panel.rows.x]
    left = max(_BETWEEN, 0.3 + _CHARACTER * max(map(len, names), default=0))
    between = 0.3 if names else _BETWEEN
    inner = max(_WIDTH, 5.4 - left if chart.columns == 1 else 0)
    width = left + chart.columns * (inner + between) - between + 0.4
    series = looks(chart)
    ends = _log_ranges(chart)
    clipped = any(panels.below(p.rows, ends.get(p.ylabel)).any() for p in chart.panels)
    entries = legend_entries(chart, series, clipped)
    longest = max((len(label) for label, _ in entries), default=0)
    across = max(1, min(len(entries), int(width / (0.62 + _CHARACTER * longest))))
    legend = 0.18 * math.ceil(len(entries) / across) + 0.1
    if any(panel.kind in _HEAT_MAPS for panel in chart.panels):
        legend += 0.45
    text = " ".join([chart.caption, chart.footer, chart.absences()])
    footer = textwrap.wrap(text, int((width - 2 * _MARGIN) / (0.9 * _CHARACTER)))
    above = [0.14 + _LINE * max(_title(panel).count("\n") + 1 for panel in row) for row in grid]
    heights = [max(map(_height, row)) for row in grid]
    bottom = _MARGIN + 0.135 * len(footer) + legend
    height = 0.42 + sum(above) + sum(heights) + _BELOW * len(grid) + bottom

    figure = Figure((width, height))
    figure.text(_MARGIN / width, 1 - 0.14 / height, chart.title, size=11, weight="bold", va="top")
    figure.text(_MARGIN / width, 0.1 / height, "\n".join(footer), size=7.5, color=GREY)
    top = height - 0.42
    first: dict[str, Axes] = {}
    for row, space, tall in zip(grid, above, heights, strict=True):
        top -= space + tall
        for column, panel in enumerate(row):
            start = (left + column * (inner + between)) / width
            box = (start, top / height, inner / width, tall / height)
            axes = figure.add_axes(box, projection="3d" if panel.kind == "path" else None)
            if panel.kind in _LINES and first.setdefault(panel.ylabel, axes) is not axes:
                axes.sharey(first[panel.ylabel])
            _draw(axes, panel, series, ends.get(panel.ylabel))
            if column == 0 and panel.kind in _LISTS:
                _name_rows(axes, panel)
            if row is grid[-1] and panel.kind in _HEAT_MAPS:
                place = (start, (bottom - 0.12) / height, inner / width, 0.09 / height)
                _colour_bar(figure.add_axes(place), panel)
        top -= _BELOW
    if entries:
        labels, handles = zip(*entries, strict=True)
        anchor = (0.5, (bottom + 0.08) / height)
        options = {"ncols": across, "fontsize": 8, "handlelength": 2.6, "columnspacing": 1.2}
        figure.legend(handles, labels, loc="upper center", bbox_to_anchor=anchor, **options)
    return figure


def _draw(
    axes: Axes, panel: Panel, series: dict[str, Look], ends: tuple[float, float] | None
) -> None:
    axes.set(title=_title(panel), xlabel=panel.xlabel)
    if panel.kind == "correlations":
        panels.draw_correlations(axes, panel, series)
    elif panel.kind in _LISTS:
        panels.draw_heatmap(axes, panel)
    elif panel.kind == "path":
        panels.draw_path(axes, panel)
    else:
        panels.draw_lines(axes, panel, series, ends)
    if panel.rows.y.isna().all() and panel.kind not in _HEAT_MAPS:
        axes.text(0.5, 0.5, "no values", transform=axes.transAxes, ha="center", color=GREY)


def _log_ranges(chart: Chart) -> dict[str, tuple[float, float] | None]:
    """Panels of one quantity share their axis, which is logarithmic if any of them needs it."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for place, panel in enumerate(chart.panels):
        if panel.kind in _LINES and len(rows := panel.rows):
            parts.setdefault(panel.ylabel, []).append(rows.assign(series=rows.series + str(place)))
    return {
        ylabel: panels.log_range(pd.concat(frames))
        for ylabel, frames in parts.items()
        if any(map(panels.log_range, frames))
    }


def _name_rows(axes: Axes, panel: Panel) -> None:
    """Write the measures' names beside a panel. Tick labels would be slower to draw."""
    is_map, beside = panel.kind in _HEAT_MAPS, axes.get_yaxis_transform()
    for place, (name, statuses) in enumerate(panel.rows.groupby("x", sort=False).status):
        earned = "".join(mark for status, mark in STATUS_MARKS.items() if status in set(statuses))
        text, y = (f"{name} {earned}".rstrip(), place + 0.5) if is_map else (str(name), place)
        axes.text(-0.02, y, text, transform=beside, size=8, ha="right", va="center")


def _colour_bar(axes: Axes, panel: Panel) -> None:
    ends, colours = ((-1, 1), "RdBu") if panel.kind == "agreement" else ((0, 1), "RdBu_r")
    shades = ScalarMappable(Normalize(*ends), colours)
    ticks = [ends[0], sum(ends) / 2, ends[1]]
    axes.figure.colorbar(shades, axes, orientation="horizontal", label=panel.ylabel, ticks=ticks)


def _title(panel: Panel) -> str:
    return textwrap.fill(panel.title, 42, max_lines=4)


def _height(panel: Panel) -> float:
    if panel.kind not in _LISTS:
        return _WIDTH - 0.3 if panel.kind == "path" else _HEIGHT
    crowded = panel.kind == "correlations" and panel.rows.x.duplicated().any()
    return (1.4 if crowded else 1) * _LIST_ROW * max(panel.rows.x.nunique(), 1)
