import pandas as pd
import pytest
from gapscope.analysis.figures import tan
from gapscope.analysis.figures.study import StudyView
from gapscope.analysis.tables import Tables


def test_figure_1_has_the_papers_exponents():
    panels, _ = tan.brownian_paths(None)
    assert [panel.title for panel in panels] == ["H = 0.3", "H = 0.5", "H = 0.7"]


@pytest.mark.parametrize(
    ("statuses", "shown"),
    [("ok ok ok", "ok"), ("ok at_null ok", "at_null"), ("at_null violated ok", "violated")],
)
def test_a_correlation_has_the_worst_status_of_its_runs(statuses, shown):
    runs = pd.DataFrame({"data": "digits", "model.width": [1, 2, 3]}, list("abc"))
    seeds = pd.DataFrame(
        {"run": run, "seed": seed, "value": 2.0 * width + seed, "status": status}
        for (run, width), status in zip(runs["model.width"].items(), statuses.split(), strict=True)
        for seed in range(2)
    ).assign(measure="bound_fbm", variant="published")
    study = StudyView(runs, Tables(seeds[:0], seeds, seeds[:0]), "", "nats", None)
    row = tan.architecture_correlations(study)[0][0].rows.iloc[0]
    assert (row.y, row.status) == (pytest.approx(1), shown)
