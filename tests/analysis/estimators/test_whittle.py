import numpy as np
import pytest
from gapscope.analysis.estimators.fbm import fractional_noise
from gapscope.analysis.estimators.hurst import hurst
from scipy.linalg import toeplitz
from scipy.optimize import minimize_scalar
from scipy.special import zeta

pytestmark = pytest.mark.filterwarnings("error")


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
