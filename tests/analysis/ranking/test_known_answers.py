import numpy as np
import pytest
from gapscope.analysis.ranking.sign_error import hoeffding_weight
from gapscope.analysis.ranking.significance import holm
from gapscope.analysis.ranking.table import rank_measures
from pytest import approx
from scipy import stats


def only_row(frame, **options):
    return rank_measures(frame, **options).set_index("measure").loc["c"]


def test_correlations_have_their_known_values(table):
    row = only_row(table({"a.x": range(5)}, [1, 3, 2, 5, 40], c=[1, 2, 3, 4, 5]))
    assert [row.pearson, row.spearman, row.kendall] == approx([0.756334, 0.9, 0.8], abs=1e-6)


def test_ties_share_their_rank(table):
    row = only_row(table({"a.x": range(4)}, [1, 2, 3, 4], c=[1, 2, 2, 3]))
    assert [row.spearman, row.kendall] == approx([0.948683, 0.912871], abs=1e-6)


@pytest.mark.parametrize("runs", [127, 128, 129, 160, 161, 400])
def test_pair_counts_do_not_overflow(table, runs):
    row = only_row(table({"a.x": range(runs)}, np.arange(runs), c=np.arange(runs)))
    assert row.kendall == row.granulated_kendall == 1


def test_granulated_kendall_exposes_an_axis_that_the_measure_gets_backwards(table, grid):
    keys = grid(k__a=[0, 1], k__b=[0, 1])
    a, b = keys.values()
    row = only_row(table(keys, a + 10 * b, c=-a + 10 * b))
    assert [row["kendall[k.a]"], row["kendall[k.b]"], row.granulated_kendall] == [-1, 1, 0]
    assert row.kendall == approx(1 / 3)


@pytest.mark.parametrize("seeds", [1, 4])
def test_independence_is_one_for_the_gap_either_way_and_zero_for_one_axis(table, grid, seeds):
    keys = grid(k__a=range(3), k__b=range(3))
    gap = keys["k.a"][:, None] + np.random.default_rng(0).normal(size=(9, seeds))
    found = rank_measures(table(keys, gap, same=gap, opposite=-gap, axis=keys["k.a"]))
    scores = found.set_index("measure").conditional_independence
    assert list(scores[["same", "opposite", "axis"]]) == approx([1, 1, 0], abs=1e-12)


def test_hoeffding_weights_have_their_known_values():
    weights = hoeffding_weight(np.array([0.01, -0.02, 0.03]), np.array(10_000))
    assert weights == approx([0, 0.031921, 0.456058], abs=1e-6)


def test_sign_error_needs_four_seeds_a_side(table):
    gap, c = np.repeat([[0.1], [0.2]], 4, axis=1), np.array([[1, 1, 1, 1], [2, 2, 2, 0]])
    row = only_row(table({"a.x": [0, 1]}, gap, c=c))
    assert (row.sign_error, row.environments_kept, row.environments_dropped) == (0.25, 1, 0)
    row = only_row(table({"a.x": [0, 1]}, gap[:, 1:], c=c[:, 1:]))
    assert np.isnan(row.sign_error) and row.environments_dropped == 1
    assert "at least 4 seeds" in row.note


def test_exactly_twelve_effective_pairs_are_kept(table):
    gap = np.array([[0.1, 0.1, 0.1, np.nan], [0.127] * 4])
    assert only_row(table({"a.x": [0, 1]}, gap, c=[1, 1])).sign_error == 0.5


def test_the_smaller_held_out_set_decides_what_counts_as_a_difference(table):
    frame = table({"a.x": [0, 1]}, np.repeat([[0.1], [0.15]], 4, axis=1), c=[1, 2])
    assert only_row(frame).sign_error == 0
    frame.loc[frame.run == "run0", "n_test"] = 1_000
    assert np.isnan(only_row(frame).sign_error)


@pytest.mark.parametrize(("runs", "tolerance"), [(3, 1e-12), (8, 1e-12), (32, 1e-12), (33, 3e-3)])
def test_p_value_matches_the_exact_distribution(table, runs, tolerance):
    gap, noise = np.random.default_rng(runs).normal(size=(2, runs))
    c = gap + 3 * noise
    exact = stats.kendalltau(c, gap, method="exact").pvalue
    assert only_row(table({"a.x": range(runs)}, gap, c=c)).kendall_p == approx(exact, abs=tolerance)


def test_p_value_of_many_runs_is_just_above_scipys_under_ties(table):
    gap, noise = np.random.default_rng(0).integers(0, 5, size=(2, 60))
    c = gap + 3 * noise
    expected = stats.kendalltau(c, gap, method="asymptotic").pvalue
    # SciPy has no continuity correction, and allows for the ties of both sides.
    assert expected < only_row(table({"a.x": range(60)}, gap, c=c)).kendall_p < 1.1 * expected


def test_p_value_of_few_runs_is_exact_under_ties(table):
    # Of the 6 ways to pick the two runs with the larger c, 2 are as extreme as this one.
    assert only_row(table({"a.x": range(4)}, [1, 2, 3, 4], c=[0, 0, 1, 1])).kendall_p == 1 / 3


def test_holm_steps_down_and_skips_untested_measures():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03]))
    np.testing.assert_allclose(adjusted, [0.06, np.nan, 0.03, 0.06])
