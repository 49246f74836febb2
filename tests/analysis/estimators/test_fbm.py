import math

import numpy as np
import pytest
from gapscope.analysis.estimators.fbm import (
    fractional_brownian_motion,
    fractional_noise,
    noise_autocovariance,
    plotted_bound,
    rademacher_fbm,
    trajectory_bound,
)


def motion_covariance(length, hurst):
    t = np.arange(1.0, length + 1)
    return (t ** (2 * hurst) + t[:, None] ** (2 * hurst) - abs(t - t[:, None]) ** (2 * hurst)) / 2


@pytest.mark.parametrize("hurst", [0.05, 0.2, 0.5, 0.8, 0.98])
@pytest.mark.parametrize("length", [1, 2, 13])
def test_samples_have_the_closed_form_covariance(length, hurst):
    count = 40_000
    expected = motion_covariance(length, hurst)
    paths = fractional_brownian_motion(length, count, hurst, seed=1)
    stderr = np.sqrt((np.outer(expected.diagonal(), expected.diagonal()) + expected**2) / count)
    assert np.all(abs(paths @ paths.T / count - expected) < 4.5 * stderr)


@pytest.mark.parametrize("hurst", [0.05, 0.5, 0.9])
def test_autocovariance_is_that_of_the_motions_increments(hurst):
    expected = np.diff(motion_covariance(50, hurst)[0], prepend=0)
    np.testing.assert_allclose(noise_autocovariance(50, hurst), expected, atol=1e-11)


def test_a_seed_fixes_each_series_whatever_their_number():
    many = fractional_noise(1000, 300, 0.7, seed=3)
    np.testing.assert_allclose(fractional_noise(1000, 2, 0.7, seed=3), many[:, :2], atol=1e-12)
    assert len(np.unique(many[0])) == 300
    assert not np.allclose(fractional_noise(1000, 2, 0.7, seed=4), many[:, :2])


@pytest.mark.parametrize("arguments", [(9, 1, 0), (9, 1, 1), (9, 1, np.nan), (0, 1, 0.5)])
def test_impossible_requests_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        fractional_noise(*arguments)


def test_theorem_11_matches_a_worked_case():
    # At H = log(4)/4 the square root is 2.
    assert rademacher_fbm(50, 100, math.log(4) / 4) == pytest.approx(12)
    assert plotted_bound(50, 100, math.log(4) / 4) == pytest.approx(24)


def test_theorem_13_matches_a_worked_case():
    # At τ = e⁻² and n = 100 the second square root is 0.1.
    bound = trajectory_bound(50, 100, math.log(4) / 4, zeta=3, beta=0.01, tau=math.exp(-2))
    assert bound == pytest.approx(3 * 24 + (3 + 2) * 0.1)


def test_a_loss_below_one_gets_what_theorems_4_and_11_give():
    bound = trajectory_bound(50, 100, math.log(4) / 4, zeta=0.5, beta=0.01, tau=math.exp(-2))
    assert bound == pytest.approx(24 + (0.5 + 2) * 0.1)


def test_a_missing_exponent_spoils_only_its_own_seed():
    bounds = plotted_bound([1, 1, 1], 10, [0.2, np.nan, 0.8])
    assert np.isnan(bounds[1])
    assert bounds[0] == pytest.approx(2 * bounds[2])


@pytest.mark.parametrize(
    ("key", "value"),
    [("hurst", 0), ("hurst", [0.5, 1]), ("diameter", -1), ("n", 0), ("beta", -1), ("tau", 1)],
)
def test_arguments_outside_the_theorems_are_refused(key, value):
    arguments = {"diameter": 1, "n": 10, "hurst": 0.5, "zeta": 1, "beta": 0} | {key: value}
    with pytest.raises(ValueError, match=f"(?i){key}"):
        trajectory_bound(**arguments)
