"""A panel's scales and ticks, chosen so that their labels fit side by side."""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from ..wording import number
from . import text
from .chart import HEAT_MAPS, Panel, Scale
from .study import is_numeric

SIZE = 8
_MOST_TICKS = 8
# In inches: the least space between two labels, and the longest upright one.
_SPACE, _UPRIGHT = 0.07, 1.5


class Names(NamedTuple):
    """The labels of every `stride`-th name along an x axis, and the inches that they take below."""

    labels: list[str]
    stride: int
    upright: bool
    height: float


def names_on(panel: Panel) -> list[Any]:
    """The names along a panel's x axis, if it has names."""
    x = panel.rows.series if panel.kind in HEAT_MAPS else panel.rows.x.dropna()
    return [] if is_numeric(x) else _levels(x)


def fitted(names: Sequence[Any], inches: float) -> Names:
    """Labels lie flat if every word fits its share of the axis, and stand upright otherwise."""
    slot, words = inches / max(len(names), 1), list(map(str, names))
    widest = max((text.width(w, SIZE) for name in words for w in name.split()), default=0)
    flat = [text.wrapped(name, slot - _SPACE, SIZE) for name in words]
    tall = max((text.height(label, SIZE) for label in flat), default=0)
    if (widest <= slot - _SPACE or slot > 0.7) and tall <= 0.7:
        return Names(flat, 1, False, tall)
    line = text.height("x", SIZE) + 0.01
    stride = ceil(line / slot)
    lines = [text.lines_of(w, _UPRIGHT, SIZE, int(stride * slot / line)) for w in words[::stride]]
    tall = max(text.width(each, SIZE) for label in lines for each in label)
    return Names([text.literal("\n".join(label)) for label in lines], stride, True, tall)


def name_ticks(axes: Axes, names: Sequence[Any], offset: float = 0.0) -> None:
    labels, stride, upright, _ = fitted(names, size_of(axes)[0])
    axes.set_xticks(np.arange(0, len(names), stride) + offset, labels, rotation=90 * upright)


def positions(x: pd.Series) -> pd.Series:
    """Numbers are their own positions, and names are counted from 0."""
    return x if is_numeric(x) else x.astype(object).map(_levels(x).index)


def set_x(axes: Axes, panel: Panel, x: pd.Series) -> None:
    """`x` has the values of all the panels that share this axis."""
    if names := names_on(panel):
        name_ticks(axes, names)
        axes.set_xlim(-0.5, len(names) - 0.5)
        return
    levels, inches = np.unique(x.dropna().to_numpy(float)), size_of(axes)[0]
    if not len(levels):
        return
    scale, gaps = panel.xscale, np.diff(levels)
    if scale == "auto":
        growing = len(levels) > 2 and levels[0] > 0 and gaps[-1] > 1.9 * gaps[0]
        scale = "log" if panel.kind == "points" and growing else "linear"
    if scale == "linear":
        linear(axes.xaxis, levels[0], levels[-1], inches)
    else:
        _logarithmic_x(axes, scale, levels, inches)
    if panel.kind == "points" and len(levels) <= _MOST_TICKS:
        places = axes.xaxis.get_transform().transform(levels)
        labels = [_label(level) for level in levels]
        halves = np.array([text.width(label, SIZE) + _SPACE for label in labels]) / 2
        room = np.diff(places) / (1.1 * np.ptp(places) or 1) * inches
        if (room >= halves[1:] + halves[:-1]).all():
            axes.set_xticks(levels, labels)


def set_y(axes: Axes, rows: pd.DataFrame, ends: tuple[float, float] | None) -> None:
    """`rows` are those of all the panels that share this axis. `ends` make it logarithmic."""
    if ends is None:
        linear(axes.yaxis, rows.y.min(), rows.y.max(), None)
        return
    axes.set_yscale("log")
    axes.set_ylim(ends)
    _log_ticks(axes.yaxis, ends[1] / ends[0], 8)


def y_label_width(rows: pd.DataFrame, ends: tuple[float, float] | None) -> float:
    """The inches that the widest label on a y axis will take, or a little more."""
    values = rows[["y", "low", "high"]].to_numpy(float)
    if ends is None and np.isnan(values).all():
        return 0.35
    low, high = ends or (np.nanmin(values), np.nanmax(values))
    if ends is not None and high > 10 * low:
        marks = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high))
    else:
        marks = np.asarray(ticker.MaxNLocator(9).tick_values(low, high))
    return max(text.width(_label(mark, high - low), SIZE) for mark in marks) + 0.05


def linear(axis: Any, low: float, high: float, inches: float | None) -> None:
    """`inches` is the length of an x axis. No factor is put above it, where the title is."""
    largest = max(abs(low), abs(high))
    widest = text.width(number(largest, 2), SIZE) + 0.3
    axis.get_major_locator().set_params(
        nbins=5 if inches is None else max(2, min(5, inches // widest))
    )
    if largest > 5e5 or 0 < largest < 2e-4:
        axis.set_major_formatter(lambda value, _: _label(value, largest))


def size_of(axes: Axes) -> tuple[float, float]:
    """In inches."""
    return axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi


def _logarithmic_x(axes: Axes, scale: Scale, levels: np.ndarray, inches: float) -> None:
    least = levels[levels > 0][0]
    if scale == "log":
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, levels[-1] / least, max(2, min(8, int(inches / 0.48))))
        return
    axes.set_xscale("symlog", linthresh=least, linscale=0.6)
    powers = 10.0 ** np.arange(np.ceil(np.log10(least)), np.log10(levels[-1]) + 1e-9)
    marks = [0, *powers[:: -max(1, ceil((len(powers) + 1) * 0.55 / inches))]]
    axes.set_xticks(marks, list(map(_label, marks)))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _log_ticks(axis: Any, span: float, most: int) -> None:
    """Matplotlib's own labels are mathtext, and its minor ticks double the time to draw."""
    subs = (1, 3) if 2 * np.log10(span) <= most - 1 and span <= 300 else (1,)
    few = ticker.MaxNLocator(most // 2 + 1, steps=[1, 2, 5, 10])
    axis.set_major_locator(few if span < 10 else ticker.LogLocator(subs=subs, numticks=most))
    axis.set_major_formatter(lambda value, _: _label(value))
    axis.set_minor_locator(ticker.NullLocator())


def _label(value: float, scale: float = 0.0) -> str:
    """A tick that is zero but for rounding reads 0."""
    return number(0.0 if abs(value) <= 1e-9 * scale else value, 6).replace("-", "−")


def _levels(x: pd.Series) -> list[Any]:
    return list(x.cat.categories if x.dtype == "category" else dict.fromkeys(x))
