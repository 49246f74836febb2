import tracemalloc

import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.fbm import fractional_noise
from gapscope.analysis.estimators.hurst import (
    KINDS,
    MIN_LENGTH,
    flip_signs,
    hurst,
    hurst_with_surrogates,
    median_hurst,
    null_p_value,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.linalg import toeplitz
from scipy.optimize import minimize_scalar
from scipy.special import zeta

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


def expected_periodogram(length, frequencies, exponent):
    lags, power = np.arange(length), 2 * exponent
    covariance = toeplitz((lags + 1.0) ** power - 2 * lags**power + abs(lags - 1.0) ** power)
    waves = np.exp(1j * np.outer(frequencies, lags))
    return ((waves @ covariance) * waves.conj()).sum(axis=1).real


def spectral_density(length, frequencies, exponent):
    cycles, power = frequencies / (2 * np.pi), 2 * exponent + 1
    return (1 - np.cos(frequencies)) * (zeta(power, cycles) + zeta(power, 1 - cycles))


def maximize_likelihood(series, spectrum):
    length = len(series)
    harmonics = np.arange(1, length)
    periodogram = abs(np.fft.fft(series)[harmonics]) ** 2

    def misfit(exponent):
        density = spectrum(length, 2 * np.pi * harmonics / length, exponent)
        return np.log(np.mean(periodogram / density)) + np.mean(np.log(density))

    return minimize_scalar(misfit, bounds=(0.01, 0.99)).x


@pytest.mark.parametrize("exponent", [0.05, 0.2, 0.5, 0.8, 0.9])
def test_recovers_the_exponent_from_1000_points(exponent):
    estimate = hurst(fractional_noise(1000, 400, exponent))
    assert estimate.ok.mean() > 0.99
    assert abs(estimate.value[estimate.ok].mean() - exponent) < 0.005
    assert estimate.value[estimate.ok].std() < 0.025


@pytest.mark.parametrize("exponent", [0.15, 0.5, 0.8])
@pytest.mark.parametrize(
    ("spectrum", "length", "tolerance"),
    [
        (expected_periodogram, 128, 5e-4),
        (expected_periodogram, 151, 5e-4),
        (spectral_density, 2000, 5e-3),
    ],
)
def test_agrees_with_a_direct_float64_search(spectrum, length, tolerance, exponent):
    noise = fractional_noise(length, 3, exponent)
    expected = [maximize_likelihood(series, spectrum) for series in noise.T]
    np.testing.assert_allclose(hurst(noise).value, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("scale", "shift", "dtype"),
    [
        (1e-30, 0, np.float32),
        (1e-39, 0, np.float32),
        (-1e37, 0, np.float32),
        (1e-300, 0, np.float64),
        (1e300, 0, np.float64),
        (1, 1e10, np.float64),
    ],
)
def test_units_and_offset_do_not_matter(scale, shift, dtype):
    noise = fractional_noise(1024, 20, 0.7)
    moved = hurst((noise * scale + shift).astype(dtype))
    assert moved.ok.all()
    np.testing.assert_allclose(moved.value, hurst(noise).value, atol=5e-5)


def test_a_path_reads_as_its_increments():
    path = fractional_noise(500, 20, 0.3).cumsum(axis=0)
    expected = hurst(np.diff(path, axis=0)).value
    np.testing.assert_allclose(hurst(path, kind="path").value, expected, atol=1e-5)


def test_series_of_the_wrong_kind_fail_at_the_edge_of_the_search():
    noise = np.random.default_rng(0).normal(size=1002)
    estimate = hurst(np.column_stack([noise[:1000].cumsum(), np.diff(noise, 2)]))
    assert list(estimate.status) == ["failed", "failed"]
    assert np.isnan(estimate.value).all()
    assert all("edge" in reason for reason in estimate.reason)


def test_an_alternating_series_has_no_exponent():
    for length in (64, 100, 1000, 1001, 1024):
        assert hurst(np.arange(length) % 2).status == "failed"


def orders_for(generator, seeds, shuffles, steps):
    return generator.permuted(np.tile(np.arange(steps), (seeds, shuffles, 1)), axis=2)


def test_the_median_leaves_out_constant_and_broken_series():
    series = np.array(fractional_noise(512, 12, hurst=0.8), np.float32)
    expected = np.median(hurst(series[:, 3:]).value)
    series[:, :2], series[5, 2] = 0, np.nan
    orders = orders_for(np.random.default_rng(0), 1, 2, 512)
    found = median_hurst(*hurst_with_surrogates(series[None], orders, "increments", "whittle"))
    assert found.median[0] == pytest.approx(expected, abs=1e-5)
    assert (found.constant[0], found.estimated[0]) == (2, 9)
    assert found.shuffled[0] == pytest.approx(0.5, abs=0.05)


def test_with_one_seed_the_test_is_students_for_a_new_draw():
    shuffled = np.array([0.49, 0.5, 0.52, 0.51])
    expected = stats.ttest_ind([0.55], shuffled).pvalue
    assert null_p_value(np.array([0.55]), shuffled[None]) == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "shuffles"), [(1, 9), (8, 2)])
def test_the_level_holds_when_all_series_of_a_seed_move_together(seeds, shuffles):
    generator, p_values = np.random.default_rng(0), []
    for _ in range(150):
        series = generator.normal(size=(seeds, 128, 1)) + generator.normal(0, 0.1, (seeds, 128, 4))
        orders = orders_for(generator, seeds, shuffles, 128)
        found = median_hurst(*hurst_with_surrogates(series, orders, "increments", "whittle"))
        p_values.append(null_p_value(found.median, found.shuffled))
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_flipped_signs_keep_the_level_where_the_noise_dies_away():
    generator, flipped, shuffled = np.random.default_rng(0), [], []
    size = np.exp(-np.arange(256) / 40)[:, None]
    for _ in range(100):
        series = size * generator.normal(size=(8, 256, 1))
        signs, orders = generator.choice([-1, 1], (8, 2, 256)), orders_for(generator, 8, 2, 256)
        for p_values, found in (
            (
                flipped,
                median_hurst(
                    *hurst_with_surrogates(series, signs, "increments", "whittle", flip_signs)
                ),
            ),
            (
                shuffled,
                median_hurst(*hurst_with_surrogates(series, orders, "increments", "whittle")),
            ),
        ):
            p_values.append(null_p_value(found.median, found.shuffled))
    assert stats.kstest(flipped, "uniform").pvalue > 0.01
    assert np.mean(np.array(shuffled) < 0.05) > 0.2
