import numpy as np
import pytest
from gapscope.analysis.estimators.step_sums import (
    Binned,
    interval_sums,
    relative_roughness,
    smooth_interval_sums,
)
from gapscope.pipeline.probes.base import spaced_steps
from hypothesis import given
from hypothesis import strategies as st


@given(st.integers(1, 5000), st.integers(2, 300), st.sampled_from([None, 2, 2.5, 4]))
def test_schedules_rise_strictly_from_the_first_step_to_the_last(last, points, power):
    steps = spaced_steps(last, points, power)
    assert (steps[0], steps[-1], len(steps)) == (0, last, min(points, last + 1))
    assert (np.diff(steps) > 0).all()


@given(st.integers(1, 500), st.integers(2, 30), st.floats(-9, 9))
def test_a_linear_term_is_summed_exactly(last, points, slope):
    steps = np.array(spaced_steps(last, points, 2))
    total = interval_sums(steps, 3 + slope * steps).sum()
    assert total == pytest.approx((3 + slope * np.arange(last)).sum(), abs=1e-6)


@pytest.mark.parametrize("decay", [50, 200, 5000])
def test_twenty_points_sum_a_decaying_term_to_one_percent(decay):
    steps = np.array([spaced_steps(5000, 20, 2.5)])
    total = smooth_interval_sums(steps, 1 / (1 + steps / decay) ** 2).sum()
    assert total == pytest.approx((1 / (1 + np.arange(5000) / decay) ** 2).sum(), rel=0.01)


def test_totals_are_read_inside_bins_and_past_a_seeds_last_step():
    binned = Binned.at(np.array([[0, 2, 4, 5]]), np.array([[2.0, 3.0, 0.0]]))
    assert binned.total(np.array([[10.0, 30.0, 0.0]])).tolist() == [[0, 10, 30, 40]]
    assert binned.largest(np.array([[1.0, 7.0, 0.0]])).tolist() == [[1, 1, 7, 7]]


def test_scatter_recovers_the_noise_on_a_smooth_curve():
    curve = np.linspace(1, 2, 4000) * np.random.default_rng(0).normal(1, 0.05, 4000)
    assert np.sqrt(np.mean(relative_roughness(curve) ** 2)) == pytest.approx(0.05, rel=0.06)
