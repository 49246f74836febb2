import numpy as np
import pytest
from gapscope.analysis.estimators.fbm import fractional_noise
from gapscope.analysis.estimators.hurst import KINDS, hurst
from gapscope.analysis.estimators.rescaled_range import Windows
from gapscope.pipeline.reference.trajectory import rescaled_range
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("error")


def assert_equals_package(series, kind):
    value = hurst(series, kind=kind, method="rescaled_range").value
    np.testing.assert_allclose(value, rescaled_range(series, kind), rtol=0, atol=1e-6)


def awkward_series(length, seed):
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=length)
    time = np.arange(length)
    stretch = (time > length // 5) & (time < length // 2)
    columns = [
        noise,
        noise.cumsum(),
        fractional_noise(length, 1, 0.9, seed)[:, 0].cumsum(),
        np.where(stretch, 0, noise),
        np.where(stretch, 0.1, noise),
        np.where(stretch, 3, noise),
        np.where(stretch, 0.1 * time, noise),
        np.where(stretch, 1e-25, 1) * noise,
        noise * (generator.random(length) < 0.03),
        noise * np.exp(-40 * time / length),
        noise + 1e5,
        noise + 100 * time,
        np.sign(noise).cumsum() / 10,
        noise * 1e-30,
        noise * 1e30,
        generator.standard_cauchy(length),
        time == length - 1,
        noise + 1e9 * (time == 14) - 1e9 * (time == 15),
    ]
    return np.column_stack(columns)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [100, 101, 1000, 1001, 1024, 3200])
def test_equals_the_hurst_package_on_awkward_series(length, dtype, kind):
    assert_equals_package(awkward_series(length, seed=length).astype(dtype), kind)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    length=st.integers(100, 400),
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_equals_the_hurst_package_at_any_length(length, seed, kind, dtype):
    assert_equals_package(awkward_series(length, seed).astype(dtype), kind)


def test_white_noise_taken_for_a_path_reads_far_below_one_half():
    noise = np.random.default_rng(0).normal(size=(1000, 500))
    value = hurst(noise, kind="path", method="rescaled_range").value
    assert np.median(value) == pytest.approx(0.153, abs=0.005)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0.1, -1, 1e4])
def test_a_mean_of_the_increments_is_not_taken_for_memory(kind, offset):
    noise = np.random.default_rng(0).normal(size=(4096, 20)) + offset
    series = noise.cumsum(0) if kind == "path" else noise
    estimate = hurst(series, kind, "rescaled_range")
    assert not estimate.ok.any() and any("a mean other" in reason for reason in estimate.reason)


@pytest.mark.parametrize("exponent", [0.2, 0.5, 0.9])
def test_memory_is_not_taken_for_a_mean(exponent):
    estimate = hurst(fractional_noise(1000, 1000, exponent), method="rescaled_range")
    assert (estimate.status == "not_applicable").mean() < 0.02


def test_a_slope_outside_the_unit_interval_is_kept_but_not_ok():
    series = np.random.default_rng(0).normal(size=1000)
    series[:100] = 0.1 * np.arange(100)
    estimate = hurst(series, kind="path", method="rescaled_range")
    assert estimate.value < 0
    assert estimate.status == "failed"
    assert "outside (0, 1)" in estimate.reason.item()


def test_a_series_that_moves_only_between_windows_has_no_estimate():
    estimate = hurst(np.arange(1000) >= 500, kind="path", method="rescaled_range")
    assert np.isnan(estimate.value)
    assert estimate.status == "failed"
    assert "every window" in estimate.reason.item()


@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
@pytest.mark.parametrize(("operation", "neutral"), [(np.add, 0), (np.maximum, -np.inf)])
def test_every_window_reduces_as_its_slice_does(length, operation, neutral):
    values = np.random.default_rng(0).normal(size=(length, 3))
    sizes = range(1, length + 1)
    windows = Windows(length, [np.arange(length - size + 1) for size in sizes], sizes)
    expected = [
        operation.reduce(values[start : start + size])
        for size in sizes
        for start in range(length - size + 1)
    ]
    tree = np.vstack([values, np.full_like(values, np.nan)])
    np.testing.assert_allclose(windows.reduce(operation, neutral, tree), expected, atol=1e-12)
