"""The tests' p-values against enumeration, and the paths for many runs against the plain ones."""

import itertools

import numpy as np
import pytest
from gapscope.analysis.ranking import correlation, independence, significance, table
from gapscope.analysis.ranking.inputs import Axis, read_sweeps
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

seeded = given(seed=st.integers(0, 10**6))
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def pair_signs(values, blocks):
    """(pairs, ...) signs of the differences within blocks."""
    first, second = np.nonzero(np.triu(blocks[:, None] == blocks, 1))
    return np.sign(values[first] - values[second])


def all_deals(values, blocks):
    """(units, deals) for sorted `blocks`."""
    parts = [itertools.permutations(values[blocks == block]) for block in np.unique(blocks)]
    return np.array([sum(deal, ()) for deal in itertools.product(*parts)], dtype=float).T


@quick
@seeded
@pytest.mark.parametrize("tied", ["measure", "gap"])
def test_concordance_is_the_share_of_deals_within_blocks_that_do_as_well(tied, seed):
    rng = np.random.default_rng(seed)
    blocks = np.repeat([0, 1, 2], [4, 3, 1])
    sides = rng.integers(0, 3, 8).astype(float), rng.normal(size=8)
    c, g = sides if tied == "measure" else sides[::-1]
    nets = pair_signs(g, blocks) @ pair_signs(all_deals(c, blocks), blocks)
    (found,) = significance.concordance(c[:, None], g, blocks)
    assert found.p == approx((nets >= nets[0]).mean())


@quick
@seeded
def test_ties_on_both_sides_keep_the_level(seed):
    c, g = np.random.default_rng(seed).integers(0, 4, (2, 6)).astype(float)
    blocks = np.zeros(6, dtype=int)
    p = np.array([each.p for each in significance.concordance(all_deals(c, blocks), g, blocks)])
    assert all((p < level).mean() <= level for level in (0.005, 0.025, 0.05))


@pytest.mark.parametrize("weight", [0, 1, 100])
def test_no_blend_of_the_rival_and_noise_goes_beyond_the_rival(weight):
    rng = np.random.default_rng(0)
    rival, blocks = rng.normal(size=40), np.arange(40) % 2
    gap = rival + rng.normal(size=40)
    measures = np.c_[weight * rival[:, None] + rng.normal(size=(40, 4000)), gap]
    *p, true = (each.p for each in significance.concordance_beyond(measures, gap, rival, blocks))
    share = np.mean(np.array(p) < 0.05)
    assert true < 1e-3 and (share == approx(0.05, abs=0.015) if weight == 0 else share < 0.05)


def test_combined_evidence_is_fishers_and_exact_for_a_coin():
    first, second = significance.Evidence(0.03), significance.Evidence(0.2)
    assert significance.combined(first, second) == approx(stats.combine_pvalues([0.03, 0.2]).pvalue)
    assert significance.combined(first, significance.NO_EVIDENCE) == approx(0.03)
    heads = significance.Evidence(0.5, np.array([0.5, 1]))
    assert significance.combined(first, heads) == approx(0.03 / 2 + 0.015 / 2)
    assert significance.combined(heads, heads) == 0.25


@quick
@seeded
def test_counting_by_sorting_equals_comparing_all_pairs(seed):
    rng = np.random.default_rng(seed)
    runs = rng.integers(2, 70)
    gap, measure = (rng.integers(0, 6, (runs, 2, count)).astype(float) for count in (1, 3))
    gap[rng.random(gap.shape) < 0.2] = np.nan
    ranks = [correlation.midranks(each + 0 * gap) for each in (measure, gap)]
    found, expected = correlation._count_by_sorting(*ranks), correlation.count_pairs(*ranks)
    np.testing.assert_equal(found._asdict(), expected._asdict())


def test_a_sample_of_environments_has_distinct_pairs_of_one_group():
    members = np.arange(60).reshape(20, 3)
    axis, rng = Axis(("a.x",), np.arange(60) // 3, (members,)), np.random.default_rng(0)
    every, some = ({*map(tuple, axis.pairs(most, rng))} for most in (1_000, 100))
    assert every == {pair for group in members.T for pair in itertools.combinations(group, 2)}
    assert len(some) == 100 and some < every


def test_sampled_cells_give_nearly_the_score_of_all_cells(rough, monkeypatch):
    frame, rng = rough(0, seeds=20), np.random.default_rng(0)
    (sweep,) = read_sweeps(frame, "auto")
    exact = independence.independence_score(sweep, rng)
    monkeypatch.setattr(independence, "_EXACT_RUNS", 0)
    assert independence.independence_score(sweep, rng) == approx(exact, abs=0.01)
    assert table.rank_measures(frame, bootstrap=0).note.str.contains("from a sample").all()
