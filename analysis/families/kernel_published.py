"""The recipe behind the kernel curves in the figures of Dong et al., from their code (KRE).

A variable's kernel is a product of one kernel for each of its parts, with fixed widths, and its
entropy is divided by the product of √(πs²) over those parts.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..estimators.kernels import entropy


@dataclass(frozen=True)
class Widths:
    """s² for a batch's inputs and labels, its multiple for a training set, and s² by tensor."""

    batch: tuple[float, float]
    set_factor: float
    tensors: tuple[float, ...]


_CIFAR10 = (10, 0.02, 30, 0.02, 30, 0.02, 30, 0.02, 30, 0.01, 20, 0.002)
PUBLISHED_WIDTHS = {
    "synthetic": Widths((3_000, 15_000), 10, (28, 0.1, 16, 0.03)),
    "mnist": Widths((13_000, 85), 100, (200, 0.02, 40, 0.003)),
    "cifar10": Widths((100_000, 75), 100, tuple(0.65 * width for width in _CIFAR10)),
}

# A kernel, and what its entropy is divided by.
Variable = tuple[Array, float]


def published_terms(distances: Callable[..., Array], places: Array | None, widths: Widths) -> Array:
    """I(W; S) and I((W_t, W_(t−1)); B_t) at `places`, or else the final I(W; S)."""
    of_set = np.multiply(widths.batch, widths.set_factor)
    training_set = _variable(distances("training_set")[1:], of_set)
    if places is None:
        return _information(_variable(distances("final"), widths.tensors), training_set)
    before, after = (_variable(distances(n, places), widths.tensors) for n in ("before", "after"))
    batch = _variable(distances("batch", places)[:, 1:], widths.batch)
    return np.stack(
        [_information(before, training_set), _information(_joint(before, after), batch)]
    )


def _variable(squared: Array, widths: tuple[float, ...] | Array) -> Variable:
    """From (..., parts, seeds, seeds) squared distances."""
    exponent = np.einsum("...pij,p->...ij", squared, -0.5 / np.asarray(widths))
    return np.exp(exponent), float(np.sqrt(np.pi * np.asarray(widths)).prod())


def _joint(x: Variable, y: Variable) -> Variable:
    return x[0] * y[0], x[1] * y[1]


def _information(x: Variable, y: Variable) -> Array:
    of_x, of_y, of_both = (entropy(kernel) / divisor for kernel, divisor in (x, y, _joint(x, y)))
    return of_x + of_y - of_both
