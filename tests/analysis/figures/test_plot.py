import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.figures import sweep, text
from gapscope.analysis.figures.chart import CLEAR, MIDDLE_HALF, STANDARD_ERROR, UNCLEAR, UNTESTED
from gapscope.analysis.figures.forest import forest_chart
from gapscope.analysis.figures.labels import Labels, Quantity
from gapscope.analysis.figures.panels import full_log_range
from gapscope.analysis.figures.plot import Plot, plot_chart
from gapscope.analysis.figures.render import figure_of
from gapscope.analysis.figures.study import StudyView
from gapscope.analysis.tables import Tables
from gapscope.analysis.wording import MATH
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.collections import PolyCollection
from typesetting import collisions, labels_on

SCALES = {"train_error": 0.01, "test_error": 0.02, "loss_gap": 0.1, "weight_norm": 1e7}
ERRORS = [Quantity("train_error"), Quantity("test_error")]
GAP = [Quantity("loss_gap")]
LONG = "a rather long description of the {} setting, with_an_identifier_that_never_seems_to_end"


def study_of(axes):
    """Run i has the value (i + 1) × scale, ± a tenth of the scale, at every step."""
    runs = pd.DataFrame(itertools.product(*axes.values()), columns=list(axes), dtype=object)
    runs = runs.rename(index="r{}".format)
    runs.insert(0, "run", runs.index)
    summary = pd.DataFrame(
        {"run": run, "measure": name, "mean": (place + 1) * scale, "stderr": scale / 10}
        for place, run in enumerate(runs.index)
        for name, scale in SCALES.items()
    ).assign(variant="standard", status="ok", vacuous=False)
    curves = pd.concat(summary.assign(step=step, epoch=step / 2) for step in (0, 2, 20, 200))
    return runs, Tables(summary, summary.assign(bounds=""), curves.reset_index(drop=True))


def legend_of(figure):
    return [each.get_text() for legend in figure.legends for each in legend.texts]


def test_every_run_keeps_its_own_points_though_no_key_was_assigned():
    study = study_of({"optimizer": ["sgd", "adam"], "model.width": [100, 20, 3]})
    chart = plot_chart(Plot("model.width", GAP), *study)
    assert chart.notes == ("The runs also differ in optimizer, which the colours show.",)
    figure = figure_of(chart)
    lines = [line.get_xydata() for line in figure.axes[0].lines if line.get_linestyle() == "-"]
    expected = [[[3, 0.3], [20, 0.2], [100, 0.1]], [[3, 0.6], [20, 0.5], [100, 0.4]]]
    np.testing.assert_allclose(lines, expected)
    assert list(chart.numbers.high - chart.numbers.low) == pytest.approx([0.02] * 6)
    assert legend_of(figure) == ["SGD", "Adam"]
    assert not figure.texts and not figure.axes[0].get_title()


def test_measures_of_another_unit_get_their_own_axis_and_all_share_the_logarithmic_epochs():
    y = [*ERRORS, Quantity("weight_norm")]
    plot = Plot("epoch", y, ["model.width"], "optimizer", logx=True, logy=["weight_norm"])
    chart = plot_chart(plot, *study_of({"optimizer": ["sgd", "adam"], "model.width": [16, 8]}))
    assert [(panel.title, panel.ylabel) for panel in chart.panels] == [
        (title, axis) for axis in ("error", "weight_norm") for title in ("SGD", "Adam")
    ]
    assert sorted(chart.numbers.x.unique()) == [1, 10, 100]
    assert "Step 0" in chart.notes[0]
    figure = figure_of(chart)
    assert legend_of(figure) == ["width = 8", "width = 16", "train_error", "test_error"]
    for axes, middle in zip(figure.axes, [None, None, 2e7, 2e7], strict=True):
        height = (axes.transData + axes.transAxes.inverted()).transform
        assert height((10, 1))[0] == pytest.approx(0.5)
        assert middle is None or height((10, middle))[1] == pytest.approx(0.5, abs=0.05)
    assert collisions(figure) == []


def test_zero_stays_on_a_logarithmic_axis_of_a_key():
    study = study_of({"optimizer.weight_decay": [0.0, 1e-4, 1e-3, 1e-2, 0.1]})
    chart = plot_chart(Plot("optimizer.weight_decay", GAP, logx=True), *study)
    axes = figure_of(chart).axes[0]
    assert (axes.get_xscale(), len(chart.numbers.dropna(subset="y"))) == ("symlog", 5)
    assert axes.get_xticklabels()[0].get_text() == "0"


def test_no_status_is_drawn_as_plain_or_dropped_in_silence():
    runs, tables = study_of({"model.width": range(1, 7)})
    gaps = tables.summary.index[tables.summary.measure == "loss_gap"]
    tables.summary.loc[gaps[:4], "status"] = ["violated", "at_null", "diverged", "ok"]
    tables.summary.loc[gaps[2:4], "mean"] = [np.nan, -1.0]
    tables = replace(tables, summary=tables.summary[tables.summary.run != "r5"])
    chart = plot_chart(Plot("model.width", GAP, logy=["loss_gap"]), runs, tables)
    assert [(note.split(":")[0], note[-3]) for note in chart.notes] == [
        ("No value (diverged)", "3"),
        ("No value (unfinished)", "6"),
        ("Violated", "1"),
        ("At its null", "2"),
        ("Not positive, and so marked below the logarithmic axis", "4"),
    ]
    figure = figure_of(chart)
    marks = {line.get_marker(): list(line.get_xdata()) for line in figure.axes[0].lines}
    assert (marks["x"], marks[7], marks["o"]) == ([3, 6], [4], [2])
    assert [each.xy[0] for each in figure.axes[0].texts] == [1]
    assert figure.axes[0].get_xlim()[1] > 6
    assert len(legend_of(figure)) == 5


def test_a_scatter_has_the_worse_status_of_its_two_measures_and_bars_both_ways():
    runs, tables = study_of({"model.width": [1, 2, 3]})
    norms = tables.summary.index[tables.summary.measure == "weight_norm"]
    tables.summary.loc[norms[:2], "status"] = ["failed", "at_null"]
    tables.summary.loc[norms[0], "mean"] = np.nan
    chart = plot_chart(Plot(Quantity("weight_norm"), GAP), runs, tables)
    assert list(chart.numbers.status) == ["failed", "at_null", "ok"]
    assert list(chart.numbers.x_high[1:]) == [2.1e7, 3.1e7]
    figure = figure_of(chart)
    assert "1 run: failed" in legend_of(figure)
    assert collisions(figure) == []


def test_two_kinds_of_loss_never_share_an_axis_even_in_an_overlay():
    runs, tables = study_of({"train.loss": ["a", "b"]})
    for table in (tables.summary, tables.curves):
        table["loss_kind"] = table.run.map(runs["train.loss"]).where(
            table.measure == "loss_gap", ""
        )
    chart = plot_chart(Plot("epoch", GAP, overlay=True), runs, tables)
    assert {panel.ylabel: set(panel.rows.run) for panel in chart.panels} == {
        "loss_gap (a)": {"r0"},
        "loss_gap (b)": {"r1"},
    }


def test_a_published_curve_is_the_standard_one_where_it_has_no_rows_of_its_own():
    rows = pd.DataFrame({"run": list("aab"), "variant": ["standard", "published", "standard"]})
    assert list(Quantity("m", "published").rows(rows.assign(measure="m")).index) == [1, 2]


@pytest.mark.parametrize(("count", "width"), [(3, None), (3, 5.5), (30, None)])
def test_long_labels_do_not_collide(count, width):
    names = [LONG.format(place) for place in range(count)]
    study = study_of({"data.target": names, "a.hue": names[:2], "a.col": names[1:3]})
    given = {name: LONG.format(name) for name in ("data.target", "train_error", "error")}
    given["a.hue"] = rf"{MATH}\frac{{\eta}}{{b}} \sum_i x_i{MATH} in $"
    plot = Plot("data.target", ERRORS, ["a.hue"], "a.col", labels=Labels(given))
    assert collisions(figure_of(replace(plot_chart(plot, *study), width=width))) == []


def test_long_labels_do_not_collide_in_the_default_figures():
    names = {
        "data": [LONG.format(place) for place in range(2)],
        "model": ["mlp"],
        "optimizer": ["sgd"],
    }
    runs, tables = study_of(names | {"data.n_train": [1000, 1100, 1200, 1300, 50000]})
    runs = runs.drop(columns="run").infer_objects()
    chart = sweep.gap_and_bounds(StudyView(runs, tables, LONG * 3, LONG, None))
    assert collisions(figure_of(replace(chart, title=LONG * 2))) == []


def test_the_forest_plot_has_a_row_for_each_comparison_with_or_without_a_number():
    paired = pd.DataFrame(
        {
            "value": [0.1, LONG, 0.3, 0.4],
            "difference": [-2.0, 1.0, 0.5, np.nan],
            "p_holm": [0.01, 0.2, np.nan, np.nan],
            "status": ["ok", "ok", "ok", "not_applicable"],
            "note": ["", "", "", "No pair."],
        }
    ).assign(key="model.dropout", baseline=0.0, measure="loss_gap", variant="standard")
    paired = paired.assign(low=paired.difference - 1.5, high=paired.difference + 1.5)
    chart = forest_chart(paired, [*GAP, ERRORS[0]], Labels({"0": "off"}))
    assert chart.notes == ("loss_gap, dropout = 0.4 vs off: No pair.",)
    figure = figure_of(chart)
    assert legend_of(figure) == [CLEAR, UNCLEAR, UNTESTED, "95% interval"]
    assert figure.axes[0].collections[0].get_segments()[0].tolist()[0][0] == -3.5
    shown = [each.get_text() for each in labels_on(figure)]
    assert (shown.count("not applicable"), shown.count("not measured")) == (1, 4)
    assert collisions(figure) == []


def test_the_forest_plot_has_a_panel_for_each_kind_of_loss_and_tells_alike_rows_apart():
    paired = pd.DataFrame({"key": list("abab"), "loss_kind": list("xxyy"), "difference": range(4)})
    paired = paired.assign(value=1, baseline=0, measure="loss_gap", variant="standard")
    paired = paired.assign(low=0, high=4, p_holm=1.0, status="ok", note="")
    chart = forest_chart(paired, GAP, Labels({"1": "on", "0": "off"}))
    assert [(p.xlabel[-3:], list(p.rows.y)) for p in chart.panels] == [
        ("(x)", [0, 1]),
        ("(y)", [2, 3]),
    ]
    assert list(chart.panels[0].rows.x) == ["a: on vs off", "b: on vs off"]


@given(st.text("aW_.$ \\", max_size=60), st.floats(0.2, 3))
def test_wrapping_keeps_every_character_within_the_width(words, inches):
    lines = text.lines_of(words, inches, 9)
    assert "".join(lines).replace(" ", "") == words.replace(" ", "")
    assert all(text.width(line, 9) <= inches for line in lines)


def test_the_quartiles_of_a_large_sweep_are_not_drawn_or_named_as_standard_errors():
    def drawn(keys):
        runs, tables = study_of({"data": ["a"], "model": ["mlp"], "optimizer": ["sgd"]} | keys)
        view = StudyView(runs.drop(columns="run").infer_objects(), tables, "", "nats", None)
        chart = sweep.gap_and_bounds(view)
        figure = figure_of(chart)
        bands = [each for each in figure.axes[0].collections if isinstance(each, PolyCollection)]
        banded = any(band.get_paths() for band in bands)
        return set(chart.numbers.spread), MIDDLE_HALF in legend_of(figure), banded

    assert drawn({"a.b": range(5)}) == ({STANDARD_ERROR}, False, True)
    assert drawn({"a.b": range(5), "a.c": range(5)}) == ({MIDDLE_HALF}, True, False)


@pytest.mark.parametrize("low", [1.5, np.nan, -1])
def test_a_logarithmic_axis_holds_the_lower_band_where_that_is_positive(low):
    ends = full_log_range(pd.DataFrame({"y": [1.64, 1.7], "low": low, "high": 1.8}))
    assert 1.4 < ends[0] < (1.5 if low > 0 else 1.64) and ends[1] > 1.8
