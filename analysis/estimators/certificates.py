"""Upper confidence limits on a classifier's true error. Each holds with probability 1 − δ.

All functions broadcast over their arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, as_float64

# The part of δ that `pac_bayes_limit` spends on its Monte Carlo estimate.
MONTE_CARLO_SHARE = 0.2
# The part that `allowing_for_repeats` spends on the share of repeated inputs, if there are any.
REPEATS_SHARE = 0.1


def binomial_limit(errors: Any, size: Any, delta: Any) -> Array:
    """Bin(k, m, δ): the largest p at which m trials give at most k errors with probability δ.

    It is Clopper and Pearson's exact limit, and the test-set bound of Langford 2005.
    """
    from scipy.special import betainccinv

    errors, size = as_float64(errors), as_float64(size)
    return np.where(errors >= size, 1.0, betainccinv(errors + 1, size - errors, delta))


def binary_kl(q: Any, p: Any) -> Any:
    """kl(q‖p), the Kullback-Leibler divergence between two Bernoulli laws, in nats."""
    from scipy.special import rel_entr

    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def kl_inverse(error: Any, divergence: Any) -> Array:
    """kl⁻¹(q, c): the largest p with kl(q‖p) ≤ c, as the upper end of a bisection."""
    q, c = np.broadcast_arrays(as_float64(error), as_float64(divergence))
    low, high = q, np.where(np.isnan(q + c), np.nan, 1.0)
    for _ in range(50):
        middle = (low + high) / 2
        within = binary_kl(q, middle) <= c
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return high


def pac_bayes_limit(error: Any, draws: Any, complexity: Any, size: Any, delta: Any) -> Array:
    """The PAC-Bayes-kl bound on a stochastic classifier (Maurer 2004; Langford and Caruana 2002).

        kl⁻¹(kl⁻¹(ê, ln(1/δ₂)/N), (complexity + ln(2√n/δ₁))/n),  δ₁ + δ₂ = δ

    `error` is ê, the mean training error of N = `draws` independent draws of the classifier.
    `complexity` is KL(posterior‖prior) plus the price of choosing the prior, and `size` is n.
    """
    size = as_float64(size)
    training_error = kl_inverse(error, -np.log(MONTE_CARLO_SHARE * delta) / as_float64(draws))
    confidence = np.log(2 * np.sqrt(size) / ((1 - MONTE_CARLO_SHARE) * delta))
    return kl_inverse(training_error, (complexity + confidence) / size)


def allowing_for_repeats(
    limit: Callable[[Array], Array], repeated: Array, total: Array, delta: float
) -> Array:
    """A limit on the whole error, from `limit(δ)` on the error on inputs that the data lack.

    Copies of an input are kept on one side of every split, so held-out examples say nothing of the
    inputs that were trained on. The chance that a new example has an input of the data is about the
    share of `repeated` examples among the `total` (Good 1953). All such examples count as errors.
    """
    seen = np.where(repeated > 0, binomial_limit(repeated, total, REPEATS_SHARE * delta), 0)
    return seen + (1 - seen) * limit(np.where(repeated > 0, (1 - REPEATS_SHARE) * delta, delta))
