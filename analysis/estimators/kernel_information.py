"""Kernelized Rényi entropy and mutual information of samples, as `kernels.py` defines them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, as_float64
from ..status import Status
from .kernels import LEVEL, Statistic, entropy, gaussian_kernel, information_with, shuffle_test
from .offsets import offsets_of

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
        of_y = _information_of_shuffles(kernels[0], kernels[1], order)
    else:
        of_y = information_with(kernels[0], kernels[2], order)
    value = float(of_y(kernels[1]))
    null, p = shuffle_test(Statistic(of_y, kernels[1]), shuffles, seed)
    status, reason = (Status.OK, "") if p <= LEVEL else (Status.AT_NULL, _AT_NULL)
    radius = _radius(len(kernels[0]), order, confidence, len(kernels) + 1)
    return KernelInformation(value, null, status, reason, radius, p)


def kernel_cmi(x: Any, y: Any, z: Any, **settings: Any) -> KernelInformation:
    """I(X;Y|Z) = I(X;Y,Z) − I(X;Z). It takes the settings of `kernel_mi`.

    Its null breaks Y's tie to X and to Z alike, so it is a floor for the estimator and no test of
    conditional independence.
    """
    return kernel_mi(x, y, given=z, **settings)


def _information_of_shuffles(x: Array, y: Array, order: float) -> Callable[[Array], Array]:
    """I(X;Y) as a function of Y's shuffled kernel. No shuffle changes S(Y)."""
    apart = entropy(x, order) + entropy(y, order)
    return lambda shuffled: apart - entropy(x * shuffled, order)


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
