import pytest
from gapscope.analysis.wording import with_error
from hypothesis import given
from hypothesis import strategies as st


@given(st.floats(-1e12, 1e12), st.floats(1e-9, 1e9))
def test_rounding_keeps_a_mean_within_its_error_or_three_digits(mean, stderr):
    text, error = with_error(mean, stderr)
    assert abs(float(text) - mean) <= max(0.051 * stderr, 0.0051 * max(abs(mean), stderr))
    assert not error or float(error) == pytest.approx(stderr, rel=0.34)
