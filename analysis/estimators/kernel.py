"""Kernelized Rényi entropy and mutual information (Dong et al. 2023, Section 3).

For m samples, K_ij = exp(−‖x_i − x_j‖²/2s²)/m, and the entropy of order α is log tr(K^α)/(1 − α),
or −tr(K log K) at α = 1. A joint entropy takes the elementwise product of the kernels. The paper's
constant C_κ is left out, so no value exceeds log m.

`kernel_entropy`, `kernel_mi` and `kernel_cmi` take samples. The other functions take squared
distances or kernels, which is what a run's record holds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, as_float64
from ..status import Status
from .geometry import offsets_of

LEVEL = 0.01
_ROUND = 25  # shuffles between two checks of the stopping rule
_ENOUGH = 10  # shuffles that reach the value, after which the test ends
_CACHED_VALUES = 2**17  # kernel entries that are shuffled at once
_AT_NULL = f"No dependence is detected at the {LEVEL:.0%} level."
# With more features, inner products give the distances sooner than differences do.
_FEW_FEATURES = 64


@dataclass(frozen=True)
class KernelEntropy:
    """`radius` is Proposition 2's confidence radius, which is stated for order 1 only."""

    value: float
    width: float
    radius: float | None

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True)
class KernelInformation:
    """`null` is the mean value once the rows of y are shuffled, and `p_value` its test."""

    value: float
    null: float
    status: Status
    reason: str
    radius: float | None
    p_value: float

    def __float__(self) -> float:
        return self.value


def kernel_entropy(
    x: Any,
    *,
    order: float = 1.0,
    width: float | None = None,
    percentile: float = 15.0,
    confidence: float = 0.95,
) -> KernelEntropy:
    """The entropy of (samples, features), in nats.

    The width s defaults to a percentile of the pairwise distances.

    >>> round(kernel_entropy([[0.0], [0.0], [9.0], [9.0]], width=0.1).value, 4)  # log 2
    0.6931
    """
    if width is not None and not width > 0:
        raise ValueError(f"The kernel width must be above 0, not {width}.")
    kernel, width = _kernel(_samples(x, "x"), percentile, width)
    value = float(entropy(kernel, order))
    return KernelEntropy(value, width, _radius(len(kernel), order, confidence, 1))


def kernel_mi(
    x: Any,
    y: Any,
    *,
    given: Any = None,
    order: float = 1.0,
    percentile: float = 15.0,
    shuffles: int = 200,
    confidence: float = 0.95,
    seed: int = 0,
) -> KernelInformation:
    """I(X;Y) = S(X) + S(Y) − S(X,Y) of (samples, features) arrays, with its shuffled null."""
    named = {"x": x, "y": y} | ({} if given is None else {"the condition": given})
    samples = [_samples(values, name) for name, values in named.items()]
    if len({len(each) for each in samples}) > 1:
        counts = " and ".join(str(len(each)) for each in samples)
        raise ValueError(f"The variables need the same number of samples (rows), not {counts}.")
    if shuffles < 1:
        raise ValueError(f"The null needs at least one shuffle, not {shuffles}.")
    kernels = [_kernel(each, percentile)[0] for each in samples]
    if given is None:
        # No shuffle changes S(Y), which spares each of them one of its two spectra.
        marginals = entropy(kernels[0], order) + entropy(kernels[1], order)
        statistic = Statistic(lambda y: marginals - entropy(kernels[0] * y, order), kernels[1])
    else:
        statistic = Statistic(information_with(kernels[0], kernels[2], order), kernels[1])
    null, p = shuffle_test(statistic, shuffles, seed)
    status, reason = (Status.OK, "") if p <= LEVEL else (Status.AT_NULL, _AT_NULL)
    radius = _radius(len(kernels[0]), order, confidence, len(kernels) + 1)
    return KernelInformation(float(statistic.value), null, status, reason, radius, p)


def kernel_cmi(x: Any, y: Any, z: Any, **settings: Any) -> KernelInformation:
    """I(X;Y|Z) = I(X;Y,Z) − I(X;Z). It takes the settings of `kernel_mi`.

    Its null breaks Y's tie to X and to Z alike, so it is a floor for the estimator and no test of
    conditional independence.
    """
    return kernel_mi(x, y, given=z, **settings)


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
    positive = np.where(squared > 0, squared, np.nan)
    return np.where(np.isnan(positive).all((-2, -1), keepdims=True), 0, positive)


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
    samples, at_once = kernel.shape[-1], max(1, _CACHED_VALUES // kernel.size)
    nulls: list[float] = []
    reached = np.empty(0, int)
    while len(nulls) < shuffles and len(reached) < _ENOUGH:
        count = min(_ROUND, shuffles - len(nulls))
        for start in range(0, count, at_once):
            orders = [generator.permutation(samples) for _ in range(min(at_once, count - start))]
            shuffled = np.stack([kernel.take(order, -2).take(order, -1) for order in orders])
            nulls.extend(statistic.of(shuffled).reshape(len(orders), -1).mean(1))
        reached = np.flatnonzero(np.array(nulls) >= value - 1e-12 * max(1, abs(value)))
    null = float(np.mean(statistic.offset) + statistic.scale * np.mean(nulls))
    if len(reached) >= _ENOUGH:
        return null, _ENOUGH / (int(reached[_ENOUGH - 1]) + 1)
    return null, (len(reached) + 1) / (shuffles + 1)


def _samples(values: Any, name: str) -> Array:
    array = np.atleast_1d(as_float64(values))
    if len(array) < 2 or array.size == 0:
        raise ValueError(f"{name} needs two or more samples as rows, but has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity. Remove those samples.")
    return array.reshape(len(array), -1)


def _kernel(samples: Array, percentile: float, width: float | None = None) -> tuple[Array, float]:
    """The unit-diagonal kernel and its width. Each pair is worked out once."""
    from scipy.spatial.distance import squareform

    squared = _squared_distances(samples)
    width = float(np.percentile(np.sqrt(squared), percentile) if width is None else width)
    kernel = squareform(gaussian_kernel(squared[None], np.asarray(width))[0], checks=False)
    np.fill_diagonal(kernel, 1)
    return kernel, width


def _squared_distances(samples: Array) -> Array:
    """Condensed, as `pdist` gives them."""
    from scipy.spatial.distance import pdist, squareform

    if samples.shape[1] > _FEW_FEATURES:
        _, offsets, norms, scale = offsets_of(samples)
        sums = squareform(norms + norms[:, None], checks=False)
        squared = sums - 2 * squareform(offsets @ offsets.T, checks=False)
        # Close pairs would lose digits, and equal samples must lie at exactly 0.
        if (squared > sums / 1000).all():
            return squared * scale * scale
    return pdist(samples, "sqeuclidean")


def _radius(samples: int, order: float, confidence: float, entropies: int) -> float | None:
    """9√(2 log(2/δ))/∛m for each entropy, with δ shared among them."""
    if not 0 < confidence < 1:
        raise ValueError(f"The confidence must lie between 0 and 1, not {confidence}.")
    each = 9 * math.sqrt(2 * math.log(2 * entropies / (1 - confidence))) / samples ** (1 / 3)
    return entropies * each if order == 1 else None
