import math

import numpy as np
import pytest
from gapscope.analysis.estimators.supersample import (
    binary_js,
    binary_js_bound,
    binary_kl_bound,
    fast_rate_bound,
    plug_in_information,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score


@settings(max_examples=15)
@given(st.integers(2, 30), st.integers(1, 100))
def test_it_equals_scikit_learns_information_for_each_pair_and_order(runs, kinds):
    generator = np.random.default_rng(runs)
    values, bits = generator.integers(kinds, size=(runs, 4)), generator.integers(2, size=(runs, 4))
    orders = np.array([np.arange(runs), generator.permutation(runs)])
    expected = [[mutual_info_score(values[:, i], bits[o, i]) for i in range(4)] for o in orders]
    np.testing.assert_allclose(plug_in_information(values, bits, orders), expected, atol=1e-12)


@settings(max_examples=30)
@given(st.floats(0, 0.5), st.floats(0.01, 0.5))
def test_the_js_bound_of_the_pooled_information_is_the_gap(error, gap):
    assert binary_js_bound(error, binary_js(error, error + gap)) == pytest.approx(gap, abs=1e-8)


@pytest.mark.parametrize("error", [0, 0.3, 1])
@pytest.mark.parametrize("bound", [binary_kl_bound, binary_js_bound, fast_rate_bound])
def test_no_information_allows_no_gap(bound, error):
    assert bound(error, 0) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("bound", [binary_kl_bound, binary_js_bound])
def test_a_full_bit_allows_any_risk(bound):
    assert bound(0.1, math.log(2)) == 0.9
