import math

import numpy as np
import pytest
from gapscope.analysis.estimators.fbm import plotted_bound, rademacher_fbm, trajectory_bound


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
