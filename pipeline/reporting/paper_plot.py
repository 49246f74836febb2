"""`gapscope plot`: one figure for a paper. This module checks what the user asked for."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ...analysis.figures import render, text
from ...analysis.figures.chart import Chart
from ...analysis.figures.forest import forest_chart, usual_quantities
from ...analysis.figures.labels import Labels, Quantity
from ...analysis.figures.plot import MEASURE, TIMES, Plot, plot_chart
from ...analysis.key_values import is_number, setting
from ...analysis.loss_kinds import loss_kinds
from ...analysis.paired import paired_table
from ...analysis.wording import MATH, counted, listed
from ..support.errors import UserError
from ..support.files import replacing
from ..support.terminal import say
from .selection import Names, Selection, split_names, unknown, with_math

_FORMATS = ("pdf", "png", "svg")
_MOST_PANELS, _MOST_COLOURS, _MOST_STYLES, _MOST_COMPARISONS = 48, 24, 6, 200
_WIDEST = 40


def measures_chart(
    chosen: Selection,
    x: str,
    y: list[Quantity],
    hue: Names,
    col: str | None,
    row: str | None,
    logx: bool,
    logy: bool | Names,
    overlay: bool,
    labels: Labels,
) -> Chart:
    """The measures `y` against `x`. docs/paper.md describes the arguments."""
    against = _x_of(chosen, x, y, logx)
    hues = [key for key in split_names(hue) if key != MEASURE]
    named = [key for key in (*hues, col, row) if key and key != MEASURE]
    named += [against] if isinstance(against, str) and against not in TIMES else []
    runs = chosen.runs.assign(**{key: chosen.column(key) for key in named})
    if col is not None and col == row:
        raise UserError(f"The columns and the rows cannot both show {col}. Leave one of them out.")
    for key in filter(None, (col, row)):
        _check_count(1 if key == MEASURE else runs[key].nunique(), _MOST_PANELS, "panel")
    names = [each.measure for each in y]
    on_log = (names if logy else []) if isinstance(logy, bool) else split_names(logy)
    for name in set(on_log) - set(names):
        raise unknown("plotted measure", name, names)
    if len(set(map(labels.quantity, y))) < len(y):
        raise UserError("Two of the measures have the same label. Give one of them another.")
    plot = Plot(against, y, hues, col, row, logx, on_log, overlay, labels)
    chart = plot_chart(plot, runs, chosen.tables)
    _check_count(len(chart.panels), _MOST_PANELS, "panel")
    _check_count(chart.numbers.series.nunique(), _MOST_COLOURS, "colour")
    if len(chart.panels[0].styles) > _MOST_STYLES:
        raise UserError(f"Dashes can tell {_MOST_STYLES} measures apart. Add --row measure.")
    rows = pd.concat([each.rows(chosen.summary) for each in y])
    partial = rows.run[rows["mean"].notna() & chosen.lacks_seeds(rows)]
    notes = [*chart.notes, *chosen.caveats(rows)]
    if x == "params":
        notes.append("The measure params is √(weights/n). For the count, use --x parameters.")
    if len(partial):
        notes.append(f"In {counted(partial.nunique(), 'run')}, seeds with no value are left out.")
    return replace(chart, notes=tuple(notes))


def paired_chart(chosen: Selection, y: list[Quantity], labels: Labels) -> Chart:
    """The forest plot of the chosen runs, from the paired table that they alone would have."""
    index, seeds = chosen.index, chosen.tables.seeds
    tables = replace(
        chosen.tables, summary=chosen.summary, seeds=seeds[seeds.run.isin(chosen.runs.index)]
    )
    baseline = index.analysis_of(index.jobs[-1]).baseline
    # In the study's own order, whose first values are the baselines.
    runs = [label for label in index.labels if label["run"] in chosen.runs.index]
    paired = paired_table(pd.DataFrame(runs, dtype=object), tables, baseline)
    if paired.empty:
        raise UserError("These runs have no paired differences. That takes a swept key.")
    y = y or usual_quantities(paired) or [Quantity("loss_gap")]
    _check_count(len(y), _MOST_PANELS, "panel")
    _check_count(len(paired[["key", "value"]].drop_duplicates()), _MOST_COMPARISONS, "comparison")
    return forest_chart(paired, y, labels)


def paper_figure(
    chart: Chart,
    labels: Labels,
    math: bool,
    xlabel: str | None,
    ylabel: str | list[str] | None,
    width: float | None,
) -> Figure:
    """Draw the chart with the user's words for its axes, and say its notes on standard error."""
    if width is not None and not 0 < width <= _WIDEST:
        raise UserError(f"The width must be above 0 and at most {_WIDEST} inches, not {width}.")
    axes = list(dict.fromkeys(panel.ylabel for panel in chart.panels if panel.ylabel))
    ylabels = [
        with_math(each, math) for each in ([ylabel] if isinstance(ylabel, str) else ylabel or [])
    ]
    if ylabels and (len(ylabels) != len(axes) or len(set(ylabels)) < len(axes)):
        raise UserError(
            f"The figure has {len(axes)} y axes ({listed(axes) or 'its rows have names'}). Give "
            "one label for each, all different, or put the measures on one axis with --overlay."
        )
    renamed = dict(zip(axes, ylabels, strict=False))
    xlabels = [] if xlabel is None else [with_math(xlabel, math)]
    for label in (*labels.given.values(), *xlabels, *ylabels):
        _check_formulas(label)
    panels = [
        replace(
            each, xlabel=[*xlabels, each.xlabel][0], ylabel=renamed.get(each.ylabel, each.ylabel)
        )
        for each in chart.panels
    ]
    try:
        figure = render.figure_of(replace(chart, panels=panels, width=width))
    except render.TooNarrow as error:
        least = f"{error.args[0] + 0.1:.1f} inches"
        raise UserError(f"The panels need about {least}. Give more, or use rows.") from None
    words = [*labels.given.values(), *xlabels, *ylabels, *chart.numbers.series.unique()]
    words += [*chart.numbers.panel.unique(), *chart.numbers.x.unique(), *axes]
    lacking = text.without_glyph("".join(each for each in words if isinstance(each, str)))
    notes = [f"The font lacks {listed(lacking)}, which show as boxes."] if lacking else []
    for note in (*chart.notes, *notes):
        say(note.replace(MATH, "$"), stderr=True)
    return figure


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower().lstrip(".")) not in _FORMATS:
        raise UserError(f"{path} must end in .pdf, .png or .svg, which chooses its format.")
    return suffix


def save(figure: Figure, path: Path) -> None:
    with replacing(path, durable=False) as temporary:
        render.write(figure, temporary, format_of(path))


def _x_of(chosen: Selection, x: str, y: list[Quantity], logx: bool) -> str | Quantity:
    if x in TIMES:
        curves = list(chosen.tables.curves.measure.unique())
        for name in (each.measure for each in y if each.measure not in curves):
            if chosen.summary["mean"][chosen.summary.measure == name].notna().any():
                command = chosen.extension("probes.along_training=20")
                raise UserError(
                    f"{name} was measured only after training. Add the curves that there can be "
                    f"with `{command}`. These have one: {listed(curves, 12)}."
                )
        return x
    if x in chosen.measures or x.partition(":")[0] in chosen.measures:
        quantity = chosen.quantities([x])[0]
        kinds = list(loss_kinds(quantity.rows(chosen.summary).dropna(subset="mean")).unique())
        if len(kinds) > 1:
            raise UserError(
                f"{x} is in units of {listed(kinds)}, which cannot share an x axis. Choose the "
                "runs of one loss with --where."
            )
        return quantity
    if not chosen.is_key(x):
        raise unknown("key or measure", x, [*TIMES, *chosen.keys, *chosen.measures])
    if logx and (names := [v for v in chosen.column(x).unique() if not is_number(v)]):
        raise UserError(
            f"A logarithmic axis needs numbers, but {x} is '{setting(names[0])}' in some runs. "
            "Leave out --logx, or those runs with --where."
        )
    return x


def _check_count(count: int, most: int, noun: str) -> None:
    if count > most:
        raise UserError(
            f"The figure would have {counted(count, noun)}, and the limit is {most}. Runs are not "
            "averaged: choose fewer with --where, or give a key to --x, --col or --row."
        )


def _check_formulas(label: str) -> None:
    try:
        text.width(label, 1)
    except ValueError as error:
        cause = str(error).strip().splitlines()[-1].partition("Exception: ")[2].partition("  ")[0]
        raise UserError(
            f"Matplotlib cannot set the math in '{label.replace(MATH, '$')}' ({cause}). Correct "
            "it, or leave out --math."
        ) from None
