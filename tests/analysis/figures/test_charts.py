import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.figures import panels, papers, sweep
from gapscope.analysis.figures.render import save
from gapscope.analysis.figures.study import StudyView, swept
from gapscope.analysis.tables import Tables
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

ROWS = [("loss_gap", "standard"), ("bound_logdet", "standard"), ("bound_logdet", "published")]


def study_of(axes, value=lambda run, measure: 1.0, status="ok"):
    runs = pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))
    names = {"data": "digits", "model": "mlp", "optimizer": "sgd"}
    runs = pd.DataFrame(names | dict(runs.items())).rename(index=str).rename_axis("run")
    summary = pd.DataFrame(
        {"run": name, "measure": measure, "variant": variant, "mean": value(run, measure)}
        for name, run in runs.to_dict("index").items()
        for measure, variant in ROWS
    ).assign(stderr=0.1, status=status)
    curves = pd.concat(summary.assign(step=step, epoch=step / 2) for step in (0, 4))
    seeds = summary.assign(bounds=np.where(summary.measure == "loss_gap", "", "loss"))
    return StudyView(runs, Tables(summary, seeds, curves), "Data: digits.", "nats", None)


def saved(chart):
    save(chart, Path("chart.pdf"), Path("chart.png"))
    return Path("chart.png").read_bytes().startswith(b"\x89PNG")


def test_keys_that_follow_from_others_are_not_swept():
    runs = pd.DataFrame({"data": list("aabb"), "data.n_test": [5, 5, 7, 7], "x.y": [1, 2, 1, 2]})
    assert swept(runs) == ["data", "x.y"]


def test_a_small_sweep_is_drawn_against_its_numeric_key_with_a_panel_for_each_other_value():
    chart = sweep.gap_and_bounds(study_of({"optimizer": ["sgd", "sgld"], "model.width": [1, 2]}))
    assert [(panel.title, panel.xlabel[:5]) for panel in chart.panels] == [
        ("SGD", "width"),
        ("SGLD", "width"),
    ]


def test_a_thousand_runs_give_medians_along_each_key_and_eight_curves():
    axes = {key: range(1, 11) for key in ("model.width", "model.depth", "train.epochs")}
    study = study_of(axes, lambda run, _: run["model.width"] * run["model.depth"])
    chart = sweep.gap_and_bounds(study)
    width, _, epochs = (panel.rows.query("measure == 'loss_gap'") for panel in chart.panels)
    assert list(width.y) == [5.5 * k for k in range(1, 11)]
    assert epochs.y.nunique() == 1
    assert saved(chart)
    curves = sweep.curves(study)
    assert len(curves.panels) == 8
    assert "8 of 1,000 runs" in curves.caption


def test_users_text_is_never_read_as_math():
    names = ["a_b%$", r"$\nocommand{$", "_first", "=1+1"]
    study = study_of({"data": names, "data.n_train": [1, 2]})
    chart = papers.paper_chart("tan_fig3", study, "Scale: $x^$.")
    assert saved(chart)
    assert saved(sweep.gap_and_bounds(study))


def test_the_legend_tells_the_variants_apart_and_explains_the_null():
    chart = sweep.gap_and_bounds(study_of({"model.width": [1, 2]}, status="at_null"))
    entries = dict(panels.legend_entries(chart, panels.looks(chart), clipped=False))
    dashes = [entries[f"{variant} variant"].is_dashed() for variant in ("standard", "published")]
    assert dashes == [False, True]
    assert "hollow: at its null (no more than chance)" in entries


@pytest.mark.parametrize(("draw", "marks"), [(sweep.gap_and_bounds, 4), (sweep.curves, 2)])
def test_a_violated_bound_is_marked_and_the_legend_says_so(draw, marks):
    study = study_of({"model.width": [1, 2]})
    for table in (study.tables.summary, study.tables.curves):
        table["status"] = np.where(table.measure == "bound_logdet", "violated", "ok")
    chart, axes = draw(study), Figure().add_subplot()
    panels.draw_lines(axes, chart.panels[0], panels.looks(chart), None)
    assert [text.get_text() for text in axes.texts] == ["!"] * marks
    assert "! violated (clearly below what it should bound)" in dict(
        panels.legend_entries(chart, panels.looks(chart), False)
    )


def test_a_bound_that_applies_to_no_run_is_not_drawn():
    study = study_of({"model.width": [1]}, lambda _, m: 1 if m == "loss_gap" else np.nan)
    study.tables.summary.loc[1:, "status"] = "not_applicable"
    assert set(sweep.gap_and_bounds(study).numbers.measure) == {"loss_gap"}


def test_the_two_gaps_differ_in_colour_and_marker_from_each_other_and_from_the_bounds():
    study = study_of({"model.width": [1, 2]})
    summary = study.tables.summary
    errors = summary[summary.measure == "loss_gap"].assign(measure="error_gap")
    tables = replace(study.tables, summary=pd.concat([summary, errors], ignore_index=True))
    looks = panels.looks(sweep.gap_and_bounds(replace(study, tables=tables)))
    loss, error, bound = looks["loss_gap"], looks["error_gap"], looks["bound_logdet"]
    assert len({loss.colour, error.colour, bound.colour}) == 3
    assert error.marker not in (loss.marker, bound.marker)


def test_a_measure_with_no_value_is_named_on_the_figure():
    study = study_of({"model.width": [1]}, lambda _, m: 1 if m == "loss_gap" else np.nan, "failed")
    for chart in (sweep.gap_and_bounds(study), sweep.curves(study)):
        assert chart.absences() == "Points left out as failed: bound_logdet."


@settings(max_examples=6)
@given(st.lists(st.sampled_from([np.nan, 0, -3, 1e-30, 0.5, 1e30]), min_size=6, max_size=6))
def test_any_mix_of_values_can_be_drawn(values):
    values = iter(values)
    assert saved(sweep.gap_and_bounds(study_of({"model.width": [1, 2]}, lambda *_: next(values))))


def test_a_papers_figure_names_its_scale_and_only_the_data_that_was_replaced():
    chart = papers.paper_chart("dong_fig1", study_of({"data": ["MNIST", "copy"]}), "Scale: paper.")
    assert chart.footer == "Scale: paper. Data: digits. Stand-in: copy in place of CIFAR-10."
    half = replace(study_of({"data": ["copy", "copy"]}), replaced=("cifar10",))
    assert papers.paper_chart("dong_fig1", half, "").footer.endswith("copy in place of CIFAR-10.")
    real = papers.paper_chart("dong_fig1", study_of({"data": ["MNIST", "CIFAR-10"]}), "")
    assert "stand-in" not in (real.title + real.footer).lower()


def test_per_step_terms_are_the_slopes_of_the_running_sum():
    steps = np.array([0.0, 2, 6, 16])
    rows = pd.DataFrame({"run": "r", "measure": "m", "variant": "v", "step": steps})
    terms = papers.per_step(rows.assign(x=steps / 2, y=steps**2))
    assert list(terms.y) == [2, 8, 22]
    assert list(terms.x) == [0.5, 2, 5.5]
