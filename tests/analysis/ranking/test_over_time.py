"""The statistics of a measure against the gap over time, checked against SciPy's."""

import numpy as np
import pytest
from gapscope.analysis.ranking.over_time import following
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats


def rho(first, second):
    return stats.spearmanr(first, second, nan_policy="omit").statistic


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(2, 4), st.integers(9, 14))
def test_every_statistic_equals_scipys_with_ties_and_missing_points(draw, seeds, points):
    generator = np.random.default_rng(draw)
    values, gaps = generator.normal(size=(2, seeds, points)).cumsum(2).round(1)
    values[0, :2] = gaps[-1, -2] = np.nan
    found = following(values, gaps)

    levels = np.array([rho(*pair) for pair in zip(values, gaps, strict=True)])
    clock = np.array([rho(np.arange(points) + 0 * v, g) for v, g in zip(values, gaps, strict=True)])
    assert (found.spearman, found.spearman_stderr) == pytest.approx(
        (levels.mean(), stats.sem(levels))
    )
    assert found.baseline == pytest.approx(clock.mean())
    margin = levels - clock
    assert (found.margin, found.margin_stderr) == pytest.approx((margin.mean(), stats.sem(margin)))

    common = np.isfinite(values + gaps).all(0)
    table = np.array([[rho(np.diff(v[common]), np.diff(g[common])) for g in gaps] for v in values])
    own, others = np.diag(table), table[~np.eye(seeds, dtype=bool)]
    assert (found.changes, found.changes_stderr) == pytest.approx((own.mean(), stats.sem(own)))
    assert found.changes_null == pytest.approx(others.mean())
    test = stats.permutation_test(
        (np.arange(seeds),),
        lambda order: 1 + round(abs(table[np.arange(seeds), order].mean() - table.mean()), 10),
        permutation_type="pairings",
        alternative="greater",
    )
    assert found.p_value == pytest.approx(test.pvalue)


def test_a_clock_with_noise_correlates_almost_perfectly_and_does_not_pass_the_test():
    generator = np.random.default_rng(0)
    trend = 1 - np.exp(-np.arange(12) / 4)

    def noisy(curves):
        return curves + generator.normal(0, 0.01, (10, 12))

    gaps = noisy(trend)
    clocks = [following(noisy(trend**0.5), gaps) for _ in range(200)]
    assert min(each.spearman for each in clocks) > 0.9 and min(c.changes for c in clocks) > 0.6
    assert 0.01 < np.mean([each.p_value < 0.05 for each in clocks]) < 0.1
    assert following(np.exp(gaps), gaps).p_value < 0.001


def test_a_flat_or_short_curve_is_left_out():
    gaps = np.tile(np.arange(6.0), (3, 1))
    values = np.array([[5, 4, 3, 2, 1, 0], [1] * 6, [1, 2, 3, *[np.nan] * 3]])
    found = following(values, gaps)
    assert (found.seeds, found.spearman, found.baseline) == pytest.approx((1, -1, 1))
    assert following(values[1:], gaps[1:]).seeds == 0
