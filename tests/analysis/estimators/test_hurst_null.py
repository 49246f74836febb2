import numpy as np
import pytest
from gapscope.analysis import fractional_noise, hurst
from gapscope.analysis.estimators.hurst import flip_signs, median_hurst, null_p_value
from scipy import stats


def orders_for(generator, seeds, shuffles, steps):
    return generator.permuted(np.tile(np.arange(steps), (seeds, shuffles, 1)), axis=2)


def test_the_median_leaves_out_constant_and_broken_series():
    series = np.array(fractional_noise(512, 12, hurst=0.8), np.float32)
    expected = np.median(hurst(series[:, 3:]).value)
    series[:, :2], series[5, 2] = 0, np.nan
    orders = orders_for(np.random.default_rng(0), 1, 2, 512)
    found = median_hurst(series[None], orders, "increments", "whittle")
    assert found.median[0] == pytest.approx(expected, abs=1e-5)
    assert (found.constant[0], found.estimated[0]) == (2, 9)
    assert found.shuffled[0] == pytest.approx(0.5, abs=0.05)


def test_with_one_seed_the_test_is_students_for_a_new_draw():
    shuffled = np.array([0.49, 0.5, 0.52, 0.51])
    expected = stats.ttest_ind([0.55], shuffled).pvalue
    assert null_p_value(np.array([0.55]), shuffled[None]) == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "shuffles"), [(1, 9), (8, 2)])
def test_the_level_holds_when_all_series_of_a_seed_move_together(seeds, shuffles):
    generator, p_values = np.random.default_rng(0), []
    for _ in range(150):
        series = generator.normal(size=(seeds, 128, 1)) + generator.normal(0, 0.1, (seeds, 128, 4))
        orders = orders_for(generator, seeds, shuffles, 128)
        found = median_hurst(series, orders, "increments", "whittle")
        p_values.append(null_p_value(found.median, found.shuffled))
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_flipped_signs_keep_the_level_where_the_noise_dies_away():
    generator, flipped, shuffled = np.random.default_rng(0), [], []
    size = np.exp(-np.arange(256) / 40)[:, None]
    for _ in range(100):
        series = size * generator.normal(size=(8, 256, 1))
        signs, orders = generator.choice([-1, 1], (8, 2, 256)), orders_for(generator, 8, 2, 256)
        for p_values, found in (
            (flipped, median_hurst(series, signs, "increments", "whittle", flip_signs)),
            (shuffled, median_hurst(series, orders, "increments", "whittle")),
        ):
            p_values.append(null_p_value(found.median, found.shuffled))
    assert stats.kstest(flipped, "uniform").pvalue > 0.01
    assert np.mean(np.array(shuffled) < 0.05) > 0.2
