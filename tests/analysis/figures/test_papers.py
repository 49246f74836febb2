import numpy as np
import pandas as pd
import pytest
from gapscope.analysis import hurst
from gapscope.analysis.figures import papers
from gapscope.analysis.figures.study import StudyView
from gapscope.analysis.tables import Tables
from scipy import stats


def test_figure_1_has_the_papers_exponents():
    panels, _ = papers.brownian_paths(None)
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
    row = papers.architecture_correlations(study)[0][0].rows.iloc[0]
    assert (row.y, row.status) == (pytest.approx(1), shown)


def test_pearson_reads_the_means_over_seeds_and_jackknifes_them():
    sizes, values = np.arange(5.0), np.random.default_rng(0).normal(size=(4, 5))
    without = [stats.pearsonr(sizes, np.delete(values, i, 0).mean(0)).statistic for i in range(4)]
    expected = stats.pearsonr(sizes, values.mean(0)).statistic, 3 * stats.sem(without)
    assert papers.pearson(sizes, values) == pytest.approx(expected)
    assert np.isnan(papers.pearson(sizes, np.ones((4, 5)))[0])
    assert np.isnan(papers.pearson(sizes[:2], values[:, :2])[0])


def test_white_noise_has_hurst_one_half_and_more_coordinates_narrow_the_band():
    noise = np.random.default_rng(0).normal(size=(8, 256, 256))
    exponents = np.stack([hurst(each).value for each in noise])
    counts, means, stderrs = zip(*papers.prefix_medians(exponents), strict=True)
    assert counts == (4, 16, 64, 256)
    assert means[-1] == pytest.approx(0.5, abs=0.015)
    assert stderrs[-1] < stderrs[0] / 2
