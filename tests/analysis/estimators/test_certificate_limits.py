import numpy as np
import pytest
from gapscope.analysis.estimators.certificates import binomial_limit, kl_inverse, pac_bayes_limit
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats


def kl(q, p):
    return stats.entropy([q, 1 - q], [p, 1 - p])


def test_reference_values():
    found = binomial_limit([100, 60, 0], [10_000, 1000, 100], 0.05)
    assert found == pytest.approx([0.0117972, 0.0738491, 1 - 0.05 ** (1 / 100)], abs=1e-7)
    assert kl_inverse([0.01, 0], [0.001, 0.1]) == pytest.approx([0.0151230, 0.0951626], abs=1e-7)
    assert binomial_limit(7, 7, 0.05) == kl_inverse(1, 0.3) == 1
    assert np.isnan(kl_inverse([np.nan, 0.1], [0.1, np.nan])).all()


@given(st.integers(1, 300), st.floats(0.001, 0.999), st.floats(1e-4, 0.5))
def test_the_binomial_limit_fails_with_probability_at_most_delta(size, risk, delta):
    errors = np.arange(size + 1)
    fails = binomial_limit(errors, size, delta) < risk
    assert stats.binom.pmf(errors[fails], size, risk).sum() <= delta * (1 + 1e-9)


@given(st.floats(0, 0.9), st.floats(1e-6, 1))
def test_kl_inverse_is_the_root_and_never_below_it(q, c):
    p = float(kl_inverse(q, c))
    assert kl(q, p) == pytest.approx(c, rel=1e-6)
    assert p > q and kl(q, p) >= c * (1 - 1e-9)


def test_the_pac_bayes_limit_spends_delta_once():
    def inverse(q, c):
        return optimize.brentq(lambda p: kl(q, p) - c, q, 1 - 1e-12, xtol=1e-14)

    error = inverse(0.08, np.log(1 / 0.01) / 5000)
    expected = inverse(error, (2500 + np.log(2 * 60_000**0.5 / 0.04)) / 60_000)
    assert pac_bayes_limit(0.08, 5000, 2500, 60_000, 0.05) == pytest.approx(expected, rel=1e-9)
