"""The trajectory bounds of Tan et al., which model SGD's noise as fractional Brownian motion.

Arguments are numbers or arrays that broadcast. NaN stands for a missing estimate and gives NaN.
The theorems' diameter spans the loss vectors of all training sets, so the diameter of one
trajectory gives a lower estimate of each bound.
"""

import math
from typing import Any

import numpy as np

from ..arrays import Array, as_float64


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
