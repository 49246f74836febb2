"""A bound that a family declares, even of a new kind, reaches every output by itself."""

from dataclasses import replace

import pytest
from gapscope.analysis.bound_kinds import BOUND_KINDS, BoundKind
from gapscope.analysis.families import MEASURES
from gapscope.analysis.figures.chart import VACUOUS
from gapscope.analysis.figures.study import StudyView
from gapscope.analysis.figures.sweep import gap_and_bounds
from gapscope.analysis.report.page import page
from gapscope.analysis.results import Measure
from pages import text_of


@pytest.fixture
def content(make_content, monkeypatch):
    """`famous` is a headline, `tight` the tightest bound, and `loose` neither."""
    monkeypatch.setitem(BOUND_KINDS, "new", BoundKind("mass", "total mass", "kg", 7.0, "7 kg"))
    famous = Measure("famous", "", "", "new", headline=True)
    monkeypatch.setitem(MEASURES, "famous", famous)
    for name in ("tight", "loose"):
        monkeypatch.setitem(MEASURES, name, Measure(name, "", "", "new"))
    means = {"loss_gap": 1, "mass": 2, "tight": 3, "loose": 4, "famous": 5}
    runs = [({"a.x": x}, {name: [x * m] * 2 for name, m in means.items()}) for x in (1, 2)]
    return make_content(runs, bounds=dict.fromkeys(["tight", "loose", "famous"], "new"))


def figure_of(content):
    tables = replace(content.tables, curves=content.tables.summary)
    return gap_and_bounds(StudyView(content.runs.set_index("run"), tables, "", "nats", None))


def test_the_figure_has_a_panel_in_the_kinds_unit_with_its_limit(content):
    panel = figure_of(content).panels[-1]
    assert panel.ylabel == "total mass (kg)"
    assert list(panel.rows.series.unique()) == ["mass", "famous", "tight", VACUOUS]
    assert set(panel.rows.y[panel.rows.series == VACUOUS]) == {7}


def test_the_page_and_the_ranking_compare_it_with_its_target(content):
    html = text_of(page(content))
    assert "The tightest of 3 standard bounds on the total mass is tight" in html
    assert "vacuous above 7 kg for the total mass" in html
    assert content.ranking.set_index("measure").gap["famous"] == "mass"


def test_supersample_bounds_show_even_where_another_is_tighter(make_content):
    means = {"loss_gap": 1, "error_gap": 0.1, "bound_error": 0.2, "bound_ecmi": 0.3}
    kinds = dict.fromkeys(["bound_error", "bound_ecmi"], "error")
    content = make_content([({}, {name: [m, m] for name, m in means.items()})], bounds=kinds)
    assert "bound_ecmi" in set(figure_of(content).numbers.measure)
