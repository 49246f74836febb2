"""Gaussian kernels of squared distances, their Rényi entropies, and a shuffle test.

For m samples, K_ij = exp(−‖x_i − x_j‖²/2s²)/m, and the entropy of order α is log tr(K^α)/(1 − α),
or −tr(K log K) at α = 1. A joint entropy takes the elementwise product of the kernels (Dong et al.
2023, Section 3). The paper's constant C_κ is left out, so no value exceeds log m.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Array

LEVEL = 0.01
_ROUND = 25  # shuffles between two looks at whether to go on
_ENOUGH = 10  # shuffles that reach the value, after which the test ends
_CACHED_VALUES = 2**17


def percentile_width(squared: Array, percentile: float) -> Array:
    """The percentile of the distances between distinct samples, for (..., m, m) squared ones.

    Pairs marked NaN are left out.
    """
    rows, columns = np.triu_indices(squared.shape[-1], 1)
    distances = np.sqrt(squared[..., rows, columns])
    of = np.nanpercentile if np.isnan(distances).any() else np.percentile
    return np.asarray(of(distances, percentile, axis=-1))


def without_ties(squared: Array) -> Array:
    """(..., m, m) squared distances with NaN for equal samples, unless all are equal."""
    apart = np.where(squared > 0, squared, np.nan)
    return np.where(np.isnan(apart).all((-2, -1), keepdims=True), 0, apart)


def gaussian_kernel(squared: Array, width: Array) -> Array:
    """Unit-diagonal kernels. A width of 0 is the limit, in which only equal samples are alike."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        kernel = np.exp(squared / (-2 * np.square(width))[..., None, None])
    return np.where(squared == 0, 1.0, kernel)


def entropy(kernel: Array, order: float = 1.0) -> Array:
    """The entropy of (..., m, m) kernels with a unit diagonal."""
    if not 0 < order < math.inf:
        raise ValueError(f"The Rényi order must be above 0 and finite, not {order}.")
    size = kernel.shape[-1]
    spectrum = np.linalg.eigvalsh(kernel) / size
    present = spectrum > 1e-14 * size  # below this is rounding, which low orders would magnify
    spectrum = np.where(present, spectrum, 1)
    if order == 1:
        return np.maximum(-(spectrum * np.log(spectrum)).sum(-1), 0)
    top = np.where(present, spectrum, 0).max(-1, keepdims=True)
    powers = (np.where(present, spectrum / top, 0) ** order).sum(-1)
    return np.maximum((order * np.log(top[..., 0]) + np.log(powers)) / (1 - order), 0)


def information_with(x: Array, given: Array | None, order: float) -> Callable[[Array], Array]:
    """I(X;Y|Z) as a function of Y's kernel, with what does not depend on Y worked out once."""
    joint = x if given is None else x * given
    fixed = entropy(joint, order) - (0 if given is None else entropy(given, order))
    return lambda y: (
        fixed + entropy(y if given is None else y * given, order) - entropy(joint * y, order)
    )


@dataclass(frozen=True)
class Statistic:
    """offset + scale·of(kernel), for one variable's (..., m, m) kernel and a scale above 0.

    Shuffles are compared by `of` alone, so a large offset cannot round their differences away.
    """

    of: Callable[[Array], Array]
    kernel: Array
    offset: Array | float = 0.0
    scale: float = 1.0

    @property
    def value(self) -> Array:
        return self.offset + self.scale * self.of(self.kernel)


def shuffle_test(statistic: Statistic, shuffles: int, seed: int) -> tuple[float, float]:
    """The mean of `statistic` over shuffles of its kernel's samples, and its one-sided p-value.

    A (steps, m, m) kernel is shuffled alike at every step, and its values are averaged. Shuffling
    ends once ten shuffles have reached the value, and p is then their share among those drawn so
    far. That is the sequential test of Besag and Clifford (1991), which keeps its level.
    """
    generator, kernel = np.random.default_rng(seed), statistic.kernel
    value = float(np.mean(statistic.of(kernel)))
    at_once = max(1, _CACHED_VALUES // kernel.size)
    nulls: list[float] = []
    reached = np.empty(0, int)
    while len(nulls) < shuffles and len(reached) < _ENOUGH:
        count = min(_ROUND, shuffles - len(nulls))
        for start in range(0, count, at_once):
            orders = [
                generator.permutation(kernel.shape[-1]) for _ in range(min(at_once, count - start))
            ]
            shuffled = np.stack([kernel.take(order, -2).take(order, -1) for order in orders])
            nulls.extend(statistic.of(shuffled).reshape(len(orders), -1).mean(1))
        reached = np.flatnonzero(np.array(nulls) >= value - 1e-12 * max(1, abs(value)))
    null = float(np.mean(statistic.offset) + statistic.scale * np.mean(nulls))
    if len(reached) >= _ENOUGH:
        return null, _ENOUGH / (int(reached[_ENOUGH - 1]) + 1)
    return null, (len(reached) + 1) / (shuffles + 1)
