import numpy as np
from gapscope.analysis.estimators.supersample import plug_in_information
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
