"""From a chart to a matplotlib figure and its files.

The layout is worked out in inches from the measured widths of the labels, which are wrapped to fit.
With `layout="constrained"` a report's figures take 40% longer, and it neither wraps a label nor
sizes the figure.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context, style
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ..status import STATUS_MARKS
from . import panels, text, ticks
from .chart import HEAT_MAPS, Chart, Panel
from .panels import GREY, RC, Look, legend_entries, looks

_LINES = ("points", "curves", "scatter")
# The kinds of panel that have a row for each name.
_LISTS = ("correlations", "forest", *HEAT_MAPS)
# In inches: a panel's size, the least that it may be, and the longest name beside it.
_WIDTH, _HEIGHT, _LIST_ROW, _NARROWEST, _NAME = 3.1, 2.3, 0.17, 0.9, 3.2
# In inches: the figure's edge, what a label may overhang, and a legend entry without its text.
_MARGIN, _OVERHANG, _HANDLE = 0.12, 0.25, 0.52
# In points.
_LABEL, _TITLE, _HEADING, _SMALL, _FOOTER = 9, 9.5, 11, 8, 7.5
# Without a date, the same figure gives the same file.
_FORMATS: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 300},
}


class TooNarrow(ValueError):
    """The width of a chart leaves no room for its panels. The argument is the least that would."""


class EmbeddingFigure(Figure):
    """A figure whose files embed TrueType fonts, whatever matplotlib's settings are by then."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        """How a notebook shows a figure that pyplot did not make."""
        self.savefig(picture := BytesIO(), format="png", dpi=140)
        return picture.getvalue()


def save(chart: Chart, pdf: Path, png: Path) -> None:
    """The two files of a report's figure."""
    with _own_style():
        figure = _render(chart)
        figure.savefig(pdf, format="pdf", **_FORMATS["pdf"])
        figure.savefig(png, format="png", dpi=140, pil_kwargs={"compress_level": 3})


def figure_of(chart: Chart) -> Figure:
    with _own_style():
        figure = _render(chart)
        figure.draw_without_rendering()  # ticks are made on first use, in the style of that moment
    return figure


def write(figure: Figure, path: Path, format: str) -> None:
    with _own_style():
        figure.savefig(path, format=format, **_FORMATS[format])


@contextmanager
def _own_style() -> Iterator[None]:
    with style.context(RC, after_reset=True), warnings.catch_warnings():
        # A user's name in a script that the font lacks shows as boxes, and is whole in the CSV.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@dataclass(frozen=True)
class _YAxis:
    """The rows of all panels of one quantity, and their axis's ends if it is logarithmic."""

    rows: pd.DataFrame
    ends: tuple[float, float] | None


class _Layout:
    """The sizes of a chart's panels and of the spaces around them, in inches, and their labels."""

    def __init__(self, chart: Chart, y_axes: dict[str, _YAxis]) -> None:
        self.chart, count = chart, chart.columns
        self.grid = [chart.panels[i : i + count] for i in range(0, len(chart.panels), count)]
        self.name_width = min(_NAME, 0.42 * (chart.width or np.inf))
        self.line_height = _HEIGHT if len(self.grid) == 1 or not chart.facets else 1.7
        if chart.width:
            self.line_height = min(self.line_height, max(1.2, 0.6 * chart.width / count))
        numbers = {name: ticks.y_label_width(axis.rows, axis.ends) for name, axis in y_axes.items()}
        spaces = np.zeros(count)
        for place, panel in enumerate(chart.panels):
            if panel.kind in _LINES:
                space = numbers[panel.ylabel] + 0.18 + text.height(self.ylabel(place), _LABEL)
            elif panel.kind in _LISTS and place % count == 0:
                lines = (line for name in self.row_names(panel) for line in name)
                space = 0.12 + max((text.width(line, _SMALL) for line in lines), default=0)
            else:
                space = 0.65 if panel.kind == "path" else 0.22
            spaces[place % count] = max(spaces[place % count], space)
        spaces += _MARGIN
        right = 0.55 if chart.panels[0].kind == "path" else _OVERHANG
        fixed = spaces.sum() + right
        self.inner = max(_WIDTH, 5.4 - spaces[0] if count == 1 and not chart.for_paper else 0)
        if chart.width:
            self.inner = (chart.width - fixed) / count
            if self.inner < _NARROWEST:
                raise TooNarrow(fixed + count * _NARROWEST)
        self.width = fixed + count * self.inner
        self.starts = spaces.cumsum() + self.inner * np.arange(count)

    def title(self, panel: Panel) -> str:
        return text.wrapped(panel.title, self.inner, _TITLE, 4)

    def xlabel(self, place: int) -> str:
        inner = self.chart.facets and place + self.chart.columns < len(self.chart.panels)
        return "" if inner else text.wrapped(self.chart.panels[place].xlabel, self.inner, _LABEL)

    def ylabel(self, place: int) -> str:
        label, is_first = self.chart.panels[place].ylabel, place % self.chart.columns == 0
        if self.chart.facets and not is_first and self.chart.panels[place - 1].ylabel == label:
            return ""
        if text.width(label, _LABEL) <= self.line_height:
            return text.literal(" ".join(label.split()))
        parts = label.replace(" (", "\n(").split("\n")  # a unit gets a line of its own
        return "\n".join(text.wrapped(part, self.line_height, _LABEL) for part in parts)

    def row_names(self, panel: Panel) -> list[list[str]]:
        """The lines of each name beside a list. A heat map's names carry their statuses' marks."""
        statuses: dict[str, set[str]] = {}
        for name, status in zip(panel.rows.x, panel.rows.status, strict=True):
            statuses.setdefault(name, set()).add(status if panel.kind in HEAT_MAPS else "")
        marked = (
            f"{name} {''.join(mark for status, mark in STATUS_MARKS.items() if status in seen)}"
            for name, seen in statuses.items()
        )
        return [text.lines_of(name, self.name_width, _SMALL, 4) for name in marked]

    def above(self, row: list[Panel]) -> float:
        return 0.14 + max(text.height(self.title(panel), _TITLE) for panel in row)

    def height(self, panel: Panel) -> float:
        if panel.kind not in _LISTS:
            return _WIDTH - 0.3 if panel.kind == "path" else self.line_height
        names = [text.literal("\n".join(lines)) for lines in self.row_names(panel)] or ["x"]
        roomy = panel.kind == "forest" or (
            panel.kind == "correlations" and panel.rows.x.duplicated().any()
        )
        tallest = max(text.height(name, _SMALL) for name in names) + 0.03
        return max((1.4 if roomy else 1) * _LIST_ROW, tallest) * len(names)

    def below(self, place: int) -> float:
        panel = self.chart.panels[place]
        if panel.kind == "path":
            return 0.6
        names = ticks.names_on(panel) if panel.kind in (*_LINES, *HEAT_MAPS) else []
        labels = ticks.fitted(names, self.inner).height if names else text.height("0", ticks.SIZE)
        return 0.2 + labels + text.height(self.xlabel(place), _LABEL)


def _render(chart: Chart) -> Figure:
    y_axes, series = _y_axes(chart), looks(chart)
    layout = _Layout(chart, y_axes)
    width, room, count = layout.width, layout.width - 2 * _MARGIN, chart.columns
    lines = [panel for panel in chart.panels if panel.kind in _LINES]
    clipped = any(panels.below(panel, y_axes[panel.ylabel].ends).any() for panel in lines)
    entries = legend_entries(chart, series, clipped)
    labels, across, legend = _fitted_legend([label for label, _ in entries], room)
    heading = text.wrapped(chart.title, room / 1.15, _HEADING)  # bold letters are wider
    words = "" if chart.for_paper else " ".join([chart.caption, chart.footer, chart.absences()])
    footer = text.wrapped(words, room, _FOOTER)
    has_map = chart.panels[0].kind in HEAT_MAPS
    under_legend = _MARGIN / 2 + text.height(footer, _FOOTER)
    bottom = under_legend + legend + 0.6 * has_map
    lead = text.wrapped(chart.lead, room, _LABEL)
    title = text.height(heading, _HEADING) + _MARGIN * bool(heading)
    head = title + (text.height(lead, _LABEL) + _MARGIN / 2) * bool(lead)
    above = list(map(layout.above, layout.grid))
    heights = [max(map(layout.height, row)) for row in layout.grid]
    places = np.split(np.arange(len(chart.panels)), range(count, len(chart.panels), count))
    below = [max(map(layout.below, row)) for row in places]
    height = head + sum(above) + sum(heights) + sum(below) + bottom

    figure = EmbeddingFigure((width, height))
    if heading:
        corner = _MARGIN / width, 1 - _MARGIN / height
        figure.text(*corner, heading, size=_HEADING, weight="bold", va="top")
    if lead:
        corner = _MARGIN / width, 1 - (title + _MARGIN / 2) / height
        figure.text(*corner, lead, size=_LABEL, va="top")
    if footer:
        figure.text(_MARGIN / width, 0.06 / height, footer, size=_FOOTER, color=GREY, va="bottom")
    top = height - head
    first: dict[str, Axes] = {}
    for row, over, tall, under in zip(places, above, heights, below, strict=True):
        top -= over + tall
        for start, place in zip(layout.starts / width, row, strict=False):
            panel, box = (
                chart.panels[place],
                (start, top / height, layout.inner / width, tall / height),
            )
            if panel.kind in _LINES:
                axes = _line_axes(figure, box, chart, panel, y_axes[panel.ylabel], first)
                axes.set_ylabel(layout.ylabel(place))
            else:
                axes = figure.add_axes(box, projection="3d" if panel.kind == "path" else None)
            axes.set(title=layout.title(panel), xlabel=layout.xlabel(place))
            _draw(axes, panel, series, y_axes)
            if place % count == 0 and panel.kind in _LISTS:
                _name_rows(axes, panel, layout.row_names(panel))
            if row is places[-1] and has_map:
                bar = (start, (bottom - 0.14) / height, layout.inner / width, 0.09 / height)
                _colour_bar(figure.add_axes(bar), panel)
        top -= under
    if entries:
        anchor = (0.5, (under_legend + legend) / height)
        options: dict[str, Any] = {"ncols": across, "fontsize": _SMALL, "handlelength": 2.6}
        options |= {"loc": "upper center", "bbox_to_anchor": anchor, "borderaxespad": 0}
        figure.legend([handle for _, handle in entries], labels, columnspacing=1.2, **options)
    return figure


def _fitted_legend(names: list[str], room: float) -> tuple[list[str], int, float]:
    """The wrapped labels, the most columns that fit in `room` inches, and the legend's height."""
    if not names:
        return [], 1, 0.0
    lines = [text.lines_of(name, room - _HANDLE, _SMALL) for name in names]
    labels = [text.literal("\n".join(each)) for each in lines]
    widths = [_HANDLE + max(text.width(line, _SMALL) for line in each) for each in lines]
    heights = [text.height(label, _SMALL) + 0.05 for label in labels]
    counts = range(1, len(names) + 1)
    fits = (n for n in counts if sum(map(max, np.array_split(widths, n))) <= room)
    rows = -(-len(names) // max(fits, default=1))
    across = -(-len(names) // rows)
    return labels, across, 0.1 + max(map(sum, np.array_split(heights, across)))


def _y_axes(chart: Chart) -> dict[str, _YAxis]:
    """Panels of one quantity share their axis, which is logarithmic if any of them needs it."""
    sharing: dict[str, list[Panel]] = {}
    for panel in chart.panels:
        if panel.kind in _LINES:
            sharing.setdefault(panel.ylabel, []).append(panel)
    found = {}
    for ylabel, group in sharing.items():
        parts = [
            each.rows.assign(series=each.rows.series + str(i))
            for i, each in enumerate(group)
            if len(each.rows)
        ]
        rows, ends = pd.concat(parts or [group[0].rows]), None
        if group[0].yscale == "log":
            ends = panels.full_log_range(rows)
        elif group[0].yscale == "auto" and any(map(panels.log_range, parts)):
            ends = panels.log_range(rows)
        found[ylabel] = _YAxis(rows, ends)
    return found


def _line_axes(
    figure: Figure, box: Any, chart: Chart, panel: Panel, y: _YAxis, first: dict[str, Axes]
) -> Axes:
    """Axes with their scales and ticks. `first` has the first axes of each quantity so far."""
    same_x = figure.axes[0] if chart.facets and figure.axes else None
    axes = figure.add_axes(box, sharex=same_x, sharey=first.get(panel.ylabel))
    if same_x is None or ticks.names_on(panel):
        ticks.set_x(axes, panel, chart.numbers.x if chart.facets else panel.rows.x)
    if first.setdefault(panel.ylabel, axes) is axes:
        ticks.set_y(axes, y.rows, y.ends)
    return axes


def _draw(axes: Axes, panel: Panel, series: dict[str, Look], y_axes: dict[str, _YAxis]) -> None:
    if panel.kind in _LINES:
        panels.draw_lines(axes, panel, series, y_axes[panel.ylabel].ends)
    elif panel.kind in HEAT_MAPS:
        panels.draw_heatmap(axes, panel)
    elif panel.kind in _LISTS:
        panels.draw_intervals(axes, panel, series)
    else:
        panels.draw_path(axes, panel)
    if panel.rows.y.isna().all() and panel.kind not in ("forest", *HEAT_MAPS):
        axes.text(0.5, 0.5, "no values", transform=axes.transAxes, ha="center", color=GREY)


def _name_rows(axes: Axes, panel: Panel, names: list[list[str]]) -> None:
    """Write the names beside a panel. Tick labels would be slower to draw."""
    beside = axes.get_yaxis_transform()
    for place, lines in enumerate(names):
        name, y = text.literal("\n".join(lines)), place + 0.5 * (panel.kind in HEAT_MAPS)
        axes.text(-0.02, y, name, transform=beside, size=_SMALL, ha="right", va="center")


def _colour_bar(axes: Axes, panel: Panel) -> None:
    ends, colours = ((-1, 1), "RdBu") if panel.kind == "agreement" else ((0, 1), "RdBu_r")
    shades = ScalarMappable(Normalize(*ends), colours)
    marks = [ends[0], sum(ends) / 2, ends[1]]
    axes.figure.colorbar(shades, axes, orientation="horizontal", label=panel.ylabel, ticks=marks)
