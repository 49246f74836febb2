import numpy as np
import pytest
import torch
from gapscope.analysis import kernel_cmi, kernel_entropy, kernel_mi
from hypothesis import given
from hypothesis import strategies as st

SEEDS = st.integers(0, 999)
ORDERS = st.sampled_from([0.5, 1.0, 2.0, 500.0])


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def test_two_points_have_the_closed_form_entropy():
    k = np.exp(-0.5)
    p = np.array([1 + k, 1 - k]) / 2
    assert kernel_entropy([0, 1], width=1).value == pytest.approx(-(p * np.log(p)).sum())
    assert kernel_entropy([0, 1], width=1, order=2).value == pytest.approx(-np.log((p**2).sum()))


def test_discrete_variables_give_shannons_values():
    a, b = np.tile([0, 0, 1, 1], 10), np.tile([0, 1, 0, 1], 10)
    assert kernel_entropy(2 * a + b).value == pytest.approx(np.log(4))
    assert kernel_mi(a, a).value == pytest.approx(np.log(2))
    assert kernel_mi(a, b).value == pytest.approx(0, abs=1e-9)
    assert kernel_cmi(a, b, a ^ b).value == pytest.approx(np.log(2))


@given(ORDERS)
def test_a_constant_has_no_entropy_and_no_information(order):
    assert kernel_entropy(np.ones((20, 3)), order=order).value == pytest.approx(0, abs=1e-12)
    found = kernel_mi(np.ones((20, 3)), normal(0, 20, 2), order=order)
    assert (found.value, found.status) == (pytest.approx(0, abs=1e-9), "at_null")


@given(SEEDS, st.integers(2, 30), ORDERS, st.floats(1e-6, 1e6))
def test_entropy_lies_below_log_samples_and_ignores_scale_and_shift(seed, samples, order, scale):
    x = normal(seed, samples, 3)
    value = kernel_entropy(x, order=order).value
    assert 0 <= value <= np.log(samples) + 1e-9
    assert kernel_entropy(scale * (x + 5), order=order).value == pytest.approx(value, abs=1e-6)


@given(SEEDS)
def test_information_is_symmetric_and_not_negative(seed):
    x, y = normal(seed, 2, 15, 2)
    assert kernel_mi(x, y).value == pytest.approx(kernel_mi(y, x).value)
    assert kernel_mi(x, y).value >= 0


def test_the_null_tells_dependence_from_the_estimators_floor():
    x, other = normal(0, 2, 60, 4)
    dependent = kernel_mi(torch.tensor(x, requires_grad=True), x + other)
    assert dependent.status == "ok"
    assert dependent.value > dependent.null > 0.5
    alarms = [kernel_mi(*normal(seed, 2, 20, 4)).status == "ok" for seed in range(200)]
    assert sum(alarms) <= 7


def test_the_radius_is_that_of_proposition_2():
    expected = 9 * np.sqrt(2 * np.log(2 / 0.05)) / 2
    assert kernel_entropy(normal(0, 8, 2)).radius == pytest.approx(expected)
    assert kernel_entropy(normal(0, 8, 2), order=2).radius is None


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [([1, 2, 3], [1, 2], "same number"), ([1, np.nan], [1, 2], "NaN"), ([1], [1], "two or more")],
)
def test_bad_input_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        kernel_mi(x, y)


@pytest.mark.parametrize("spread", [0, 1e-9, 1])
def test_features_of_zeros_change_nothing_however_close_the_samples_lie(spread):
    x = np.repeat(100 + normal(0, 4, 5), 5, axis=0) + spread * normal(1, 20, 5)
    few, many = kernel_entropy(x), kernel_entropy(np.pad(x, ((0, 0), (0, 500))))
    assert (many.value, many.width) == pytest.approx((few.value, few.width), rel=1e-10, abs=0)


def test_p_values_of_independent_samples_keep_their_level():
    samples = np.random.default_rng(0).standard_normal((300, 2, 10, 3))
    p_values = np.array([kernel_mi(x, y, seed=seed).p_value for seed, (x, y) in enumerate(samples)])
    for level in (0.05, 0.25, 0.5):
        error = np.sqrt(level * (1 - level) / len(samples))
        assert np.mean(p_values <= level) == pytest.approx(level, abs=3 * error)
    assert kernel_mi(samples[0, 0], samples[0, 0]).p_value == 1 / 201
