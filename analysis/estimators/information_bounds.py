"""From information, in nats, to bounds on the gap (Dong et al. 2023, Section 4)."""

import math

import numpy as np

from ..arrays import Array


def variance_term(scaled_trace: Array, parameters: int) -> Array:
    """(d/2) log(1 + c·tr V/d), from c·tr V (Lemma 3)."""
    return parameters / 2 * np.log1p(scaled_trace / parameters)


def expected_gap_bound(information: Array, r: Array | float, n: int) -> Array:
    """√(2R²·I/n), for an R-subgaussian loss (Theorem 1). The 0-1 loss has R = ½."""
    return r * np.sqrt(2 * np.maximum(information, 0) / n)


def second_moment_bound(information: Array, r: Array | float, n: int) -> Array:
    """4R²(I + log 3)/n, on the mean squared gap (Theorem 1)."""
    return 4 * np.square(r) * (information + math.log(3)) / n


def high_probability_bound(information: Array, r: Array | float, n: int, delta: float) -> Array:
    """What a single run's gap exceeds with probability δ at most (Remark 1, by Chebyshev)."""
    return np.sqrt(second_moment_bound(information, r, n) / delta)


def loss_rise_term(train_rise: Array, test_rise: Array) -> Array:
    """What SGD pays for its virtual noise: the training loss's rise and the test loss's fall."""
    return np.maximum(train_rise, 0) + np.maximum(-test_rise, 0)


def flatness_term(steps: Array, noise_var: float, hessian_trace: Array) -> Array:
    """½·T·σ²·tr H, the second-order estimate of that rise (Lemma 3), floored at 0."""
    return steps * noise_var * np.maximum(hessian_trace, 0) / 2
