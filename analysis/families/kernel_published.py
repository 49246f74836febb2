"""The recipe behind the kernel curves in the figures of Dong et al., from their code (KRE).

A variable's kernel is a product of one kernel for each of its parts, with fixed widths, and its
entropy is divided by the product of √(πs²) over those parts. The authors give widths for three
tasks. On any other, a part's width is a percentile of its distances, as their Section 3 advises.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..estimators.kernels import Statistic, entropy, percentile_width, without_ties

Parts = tuple[float, ...]


@dataclass(frozen=True)
class Widths:
    """s² for the inputs and the labels of a batch and of a training set, and for each tensor."""

    batch: Parts
    training_set: Parts
    tensors: Parts


_CIFAR10 = (10, 0.02, 30, 0.02, 30, 0.02, 30, 0.02, 30, 0.01, 20, 0.002)
PUBLISHED_WIDTHS = {
    "synthetic": Widths((3_000, 15_000), (30_000, 150_000), (28, 0.1, 16, 0.03)),
    "mnist": Widths((13_000, 85), (1_300_000, 8_500), (200, 0.02, 40, 0.003)),
    "cifar10": Widths((100_000, 75), (10**7, 7_500), tuple(0.65 * width for width in _CIFAR10)),
}

# A kernel, and what its entropy is divided by.
Variable = tuple[Array, float]


@dataclass(frozen=True)
class PublishedRecipe:
    """`distances` gives the probe's arrays as (..., parts, seeds, seeds) squared distances."""

    distances: Callable[..., Array]
    widths: Widths

    def weights(self, name: str, *place: Array) -> Statistic:
        """I(W; S)"""
        weights = _variable(self.distances(name, *place), self.widths.tensors)
        data = _variable(self.distances("training_set")[1:], self.widths.training_set)
        return _information(weights, data)

    def steps(self, places: Array) -> Statistic:
        """I((W_t, W_(t−1)); B_t)"""
        (before, divisor), (after, _) = (
            _variable(self.distances(name, places), self.widths.tensors)
            for name in ("before", "after")
        )
        batch = _variable(self.distances("batch", places)[:, 1:], self.widths.batch)
        return _information((before * after, divisor * divisor), batch)


def percentile_widths(distances: Callable[..., Array], percentile: float) -> Widths:
    """From the first batches, the training sets and the final weights, for all of training."""

    def of(squared: Array) -> Parts:
        widths = np.square(percentile_width(without_ties(squared), percentile))
        # A part that is the same for all seeds has a kernel of ones, and must divide by 1.
        return tuple(np.where(widths > 0, widths, 1 / np.pi))

    parts = distances("batch", 0)[1:], distances("training_set")[1:], distances("final")
    return Widths(*map(of, parts))


def _variable(squared: Array, widths: Parts) -> Variable:
    exponent = np.einsum("...pij,p->...ij", squared, -0.5 / np.asarray(widths))
    return np.exp(exponent), np.exp(np.log(np.pi * np.asarray(widths)).sum() / 2)


def _information(x: Variable, y: Variable) -> Statistic:
    """As a function of Y's shuffled kernel. No shuffle changes S(Y)."""
    apart = entropy(x[0]) / x[1] + entropy(y[0]) / y[1]
    return Statistic(lambda kernel: -entropy(x[0] * kernel), y[0], apart, 1 / x[1] / y[1])
