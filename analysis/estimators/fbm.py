"""Fractional Brownian motion: exact samples, and the trajectory bounds of Tan et al.

The bounds model SGD's noise as fractional Brownian motion. Their arguments are numbers or arrays
that broadcast, and NaN stands for a missing estimate and gives NaN. The theorems' diameter spans
the loss vectors of all training sets, so that of one trajectory gives a lower estimate of a bound.
"""

import math
from typing import Any

import numpy as np

from ..arrays import Array, as_float64


def noise_autocovariance(length: int, hurst: float) -> Array:
    """γ(k) = ½(|k+1|^2H − 2|k|^2H + |k−1|^2H) of unit-variance noise, for k = 0, …, length − 1."""
    power = 2 * hurst
    lags = np.arange(2.0, length)
    # The three powers nearly cancel at long lags, so take k^2H out of them first.
    bracket = np.expm1(power * np.log1p(1 / lags)) + np.expm1(power * np.log1p(-1 / lags))
    return np.concatenate([[1.0, 2 ** (power - 1) - 1], lags**power * bracket / 2])[:length]


def fractional_noise(length: int, series: int, hurst: float, seed: int = 0) -> Array:
    """Independent series of unit-variance fractional Gaussian noise, shaped (length, series).

    The method of Davies and Harte (1987): the covariance matrix is a corner of a circulant one,
    whose square root is applied to white noise by FFT. Asking for more series keeps the first ones.
    """
    if not 0 < hurst < 1:
        raise ValueError(f"The Hurst exponent must lie strictly between 0 and 1, not {hurst}.")
    if length < 1 or series < 1:
        raise ValueError(f"length and series must be at least 1, not {length} and {series}.")
    eigenvalues = np.fft.hfft(noise_autocovariance(length + 1, hurst))
    # They are non-negative for every H; only rounding can take one below zero.
    root = np.sqrt(np.maximum(eigenvalues[: length + 1], 0))
    generator = np.random.default_rng(seed)
    noise = np.empty((length, series))
    chunk = max(1, 2**17 // length)
    for start in range(0, series, chunk):
        white = generator.standard_normal((min(chunk, series - start), 2 * length))
        noise[:, start : start + chunk] = np.fft.irfft(root * np.fft.rfft(white))[:, :length].T
    return noise


def fractional_brownian_motion(length: int, series: int, hurst: float, seed: int = 0) -> Array:
    """Paths B(1), …, B(length), shaped (length, series): the running sums of `fractional_noise`.

    Cov(B(s), B(t)) = ½(s^2H + t^2H − |t − s|^2H). The starting point B(0) = 0 is left out.
    """
    return np.cumsum(fractional_noise(length, series, hurst, seed), axis=0)


def rademacher_fbm(diameter: Any, n: Any, hurst: Any) -> Array:
    """Theorem 11: the Rademacher complexity is at most 12·diameter/n·√(log 4/H)."""
    diameter, n, hurst = as_float64(diameter), as_float64(n), as_float64(hurst)
    if np.any((hurst <= 0) | (hurst >= 1)):
        raise ValueError(
            "The bound needs a Hurst exponent strictly between 0 and 1. Leave out estimates whose "
            "status is not ok."
        )
    if np.any(diameter < 0) or np.any(n < 1):
        raise ValueError("The bound needs a diameter of at least 0, and n of at least 1.")
    return 12 * diameter / n * np.sqrt(math.log(4) / hurst)


def plotted_bound(diameter: Any, n: Any, hurst: Any) -> Array:
    """Twice `rademacher_fbm`: the part of Theorem 13 that the paper plots."""
    return 2 * rademacher_fbm(diameter, n, hurst)


def trajectory_bound(
    diameter: Any, n: Any, hurst: Any, zeta: Any, beta: Any, tau: Any = 0.05
) -> Array:
    """Theorem 13: 24ζ·diameter/n·√(log 4/H) + (ζ + 2βn)·√(log(1/τ)/2n).

    With probability at least 1 − τ it bounds the loss gap at every point of the trajectory, for a
    loss in [0, ζ] and a β-stable set of hypotheses.

    The paper derives it from Theorems 4 and 11, which give the first term without its ζ. That
    implies the theorem only for ζ ≥ 1, so a smaller ζ counts as 1 in the first term.
    """
    n, zeta, beta, tau = (as_float64(each) for each in (n, zeta, beta, tau))
    if np.any(zeta < 0) or np.any(beta < 0):
        raise ValueError("The largest loss zeta and the stability beta must be at least 0.")
    if np.any((tau <= 0) | (tau >= 1)):
        raise ValueError("The failure probability tau must lie strictly between 0 and 1.")
    complexity = np.maximum(zeta, 1) * plotted_bound(diameter, n, hurst)
    return complexity + (zeta + 2 * beta * n) * np.sqrt(-np.log(tau) / (2 * n))
