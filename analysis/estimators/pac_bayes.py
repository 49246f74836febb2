"""The PAC-Bayes measures of Dziugaite et al. 2020, and the search for their noise scale σ.

σ is the scale of weight noise at which the training accuracy moves by 0.1. The formulas take
(seeds,) arrays and give a measure's raw value x, of which the tables hold √(x/m) for m examples.
"""

from collections.abc import Generator
from enum import IntEnum

import numpy as np

from ..arrays import Array

LARGEST_SIGMA = 2.0
_BISECTIONS = 15
_TARGET = 0.1
_TOLERANCE = 0.01

# The standard deviation of the magnitude-aware noise at a weight of zero.
EPSILON = 1e-3


class Ending(IntEnum):
    """How a search ended."""

    MET = 0
    JUMPED = 1  # the accuracy steps over the tolerance at the last midpoint
    TOO_ROBUST = 2  # no midpoint moved the accuracy enough
    TOO_FRAGILE = 3  # every midpoint moved it too much


# Yields (σ, draw), is sent the accuracy under that perturbation, and returns (σ, its ending).
Search = Generator[tuple[float, int], float, tuple[float, Ending]]


def search_sigma(accuracy: float, draws: int) -> Search:
    """Bisect [0, 2] until |mean perturbed accuracy − `accuracy`| is within 0.01 of 0.1.

    It is a generator so that one pass of a stack can answer the searches of all its seeds.
    """
    lower, upper = 0.0, LARGEST_SIGMA
    for _ in range(_BISECTIONS):
        sigma, errors = (lower + upper) / 2, 0.0
        for draw in range(draws):
            errors += 1 - (yield sigma, draw)
            drop = accuracy - (1 - errors / draws)
            # Further draws can only add errors, so this midpoint is already known to be too large.
            if drop > _TARGET + _TOLERANCE:
                break
        if abs(abs(drop) - _TARGET) < _TOLERANCE:
            return sigma, Ending.MET
        lower, upper = (lower, sigma) if abs(drop) > _TARGET else (sigma, upper)
    if upper == LARGEST_SIGMA:
        return sigma, Ending.TOO_ROBUST
    return sigma, Ending.TOO_FRAGILE if lower == 0 else Ending.JUMPED


def isotropic(squared_norm: Array, sigma: Array, examples: int) -> Array:
    """‖v‖²/(4σ²) + ln(m/σ) + 10"""
    return squared_norm / (4 * sigma**2) + _remainder(sigma, examples)


def magnitude_aware(
    squared_norm: Array, log_variances: Array, weights: int, sigma: Array, examples: int
) -> Array:
    """¼ Σ_j ln[(ε² + (σ² + 1)‖v‖²/ω) / (ε² + σ²(w_j − w⁰_j)²)] + ln(m/σ) + 10

    `log_variances` is the sum of the logs of the denominators, and `weights` is ω.
    """
    prior = EPSILON**2 + (sigma**2 + 1) * squared_norm / weights
    return (weights * np.log(prior) - log_variances) / 4 + _remainder(sigma, examples)


def _remainder(sigma: Array, examples: int) -> Array:
    return np.log(examples / sigma) + 10
