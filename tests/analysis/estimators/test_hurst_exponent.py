import tracemalloc

import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.hurst import KINDS, MIN_LENGTH, hurst
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[(kind, method) for kind in KINDS for method in MIN_LENGTH], ids="-".join)
def how(request):
    return dict(zip(("kind", "method"), request.param, strict=True))


def sample(length, series, how):
    noise = np.random.default_rng(0).normal(size=(length, series))
    return noise.cumsum(axis=0) if how["kind"] == "path" else noise


def test_bad_series_get_a_reason_and_leave_their_neighbours_alone(how):
    clean = sample(300, 6, how)
    series = clean.copy()
    series[:, 1], series[:, 2], series[7, 3], series[-1, 4] = 0, 0.1, np.nan, -np.inf
    before = series.copy()
    estimate = hurst(series, **how)
    assert list(estimate.status) == ["ok", *["not_applicable"] * 2, *["diverged"] * 2, "ok"]
    assert list(estimate.constant) == [False, True, True, False, False, False]
    assert "constant" in estimate.reason[1]
    assert "non-finite" in estimate.reason[3]
    assert np.isnan(estimate.value[1:5]).all()
    np.testing.assert_allclose(estimate.value[[0, 5]], hurst(clean, **how).value[[0, 5]])
    np.testing.assert_array_equal(series, before)


def test_short_series_say_how_many_values_are_needed(how):
    needed = MIN_LENGTH[how["method"]]
    for length in (0, 1, needed - 1):
        estimate = hurst(sample(length, 2, how), **how)
        assert list(estimate.status) == ["not_applicable"] * 2
        assert f"needs {needed}" in estimate.reason[0]
    assert hurst(sample(needed, 2, how), **how).ok.all()


@pytest.mark.parametrize("method", MIN_LENGTH)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_straight_path_counts_as_constant(method, dtype):
    line = (0.3 + 0.1 * np.arange(1000)).astype(dtype)
    assert hurst(line, kind="path", method=method).constant


def test_a_series_reads_the_same_alone_or_among_many(how):
    series = sample(1000, 600, how)
    together = hurst(series, **how).value
    for column in (0, 255, 256, 599):
        alone = hurst(series[:, column], **how).value
        assert alone.shape == ()
        assert alone == pytest.approx(together[column], abs=2e-5)
    assert hurst(series[:, :0], **how).value.shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_tensors_read_as_their_values_do(how, dtype):
    tensor = torch.tensor(100 * sample(200, 3, how)).to(dtype)
    expected = hurst(tensor.tolist(), **how).value
    tensor.requires_grad_(tensor.is_floating_point())
    np.testing.assert_allclose(hurst(tensor, **how).value, expected, atol=2e-5)


def test_memory_stays_below_the_inputs_size(how):
    series = np.broadcast_to(sample(1000, 1, how).astype(np.float32), (1000, 10_000))
    tracemalloc.start()
    hurst(series, **how)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < series.nbytes / 2


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    series=arrays(st.sampled_from([np.float32, np.float64]), st.sampled_from([(100, 2), (131, 1)])),
    kind=st.sampled_from(KINDS),
    method=st.sampled_from(list(MIN_LENGTH)),
)
def test_any_series_gives_an_exponent_inside_the_unit_interval_or_a_reason(series, kind, method):
    estimate = hurst(series, kind, method)
    inside = (estimate.value > 0) & (estimate.value < 1)
    drifts = np.array(["a mean other" in reason for reason in estimate.reason])
    np.testing.assert_array_equal(estimate.ok, inside & ~drifts)
    np.testing.assert_array_equal(estimate.ok, estimate.reason == "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "random_walk"}, "increments, path"),
        ({"method": "dfa"}, "whittle, rescaled_range"),
        ({"series": np.ones((200, 2, 2))}, r"\(time, series\)"),
    ],
)
def test_wrong_arguments_name_the_right_ones(arguments, message):
    with pytest.raises(ValueError, match=message):
        hurst(**{"series": np.ones(200)} | arguments)
