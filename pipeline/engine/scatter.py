"""Exact statistics of the scatter matrix Σ_i (g_i − ḡ)(g_i − ḡ)ᵀ of per-example gradients.

With A the centred gradients, log det(I + c AᵀA) = log det(I + c AAᵀ), so whichever of the two
matrices is cheaper stands for both. The covariance is the scatter over (examples − 1).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .blocks import Block
from .products import log1p

_SMALL = 512


@dataclass(frozen=True)
class Products:
    """The cheaper side's inner products, (..., m, m), and the squared norms, (..., examples)."""

    matrix: Tensor
    squared_norms: Tensor
    centred: bool

    @classmethod
    def of(cls, blocks: Sequence[Block], examples: int) -> "Products":
        size = sum(block.size for block in blocks)
        # Forming the covariance in float64 costs more than factoring a Gram matrix of like size.
        if size >= examples or (size > _SMALL and 3 * size >= examples):
            gram = blocks[0].gram if len(blocks) == 1 else blocks[0].gram + blocks[1].gram
            for block in blocks[2:]:
                gram += block.gram
            return cls(gram, gram.diagonal(dim1=1, dim2=2), centred=False)
        dense = torch.cat([block.dense() for block in blocks], 2).double()
        centred = dense - dense.mean(1, keepdim=True)
        return cls(centred.mT @ centred, dense.square().sum(2), centred=True)

    @classmethod
    def stack(cls, parts: Sequence["Products"]) -> "Products":
        """Several steps' products along a new first axis, to be factored in bulk."""
        first = parts[0].matrix
        matrix = first.new_empty((len(parts), *first.shape), dtype=torch.float64)
        for place, part in zip(matrix, parts, strict=True):
            place.copy_(part.matrix)
        return cls(matrix, torch.stack([part.squared_norms for part in parts]), parts[0].centred)

    def scatter(self) -> Tensor:
        """A new float64 matrix with the scatter matrix's nonzero eigenvalues."""
        if self.centred:
            return self.matrix.clone()
        matrix = self.matrix.double()
        means = matrix.mean(-1, keepdim=True)
        means -= means.mean(-2, keepdim=True) / 2
        return (matrix - means).sub_(means.mT)


def half_logdet(scatter: Tensor, scale: Tensor | float) -> Tensor:
    """½ log det(I + scale · scatter) for (..., m, m) matrices, which it overwrites.

    A matrix that is not finite gives NaN, and leaves the others alone.
    """
    matrix = scatter.mul_(scale)
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    # The transpose is the same matrix, already in the order that LAPACK wants.
    factor, failed = torch.linalg.cholesky_ex(matrix.mT)
    value = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if failed.any():
        value[failed > 0] = torch.nan
        # Rounding in a huge, nearly singular Gram matrix can push an eigenvalue below zero.
        retry = (failed > 0) & matrix.isfinite().flatten(-2).all(-1)
        value[retry] = torch.linalg.eigvalsh(matrix[retry]).clamp_(min=1).log().sum(-1) / 2
    return value


def half_logdet_by_tensor(blocks: Sequence[Block], examples: int, scale: float) -> Tensor:
    """The sum of `half_logdet` over one diagonal block for each tensor, (seeds,)."""
    terms = [half_logdet(Products.of([block], examples).scatter(), scale) for block in blocks]
    return torch.stack(terms).sum(0)


def mean_and_diagonal(batches: Iterable[tuple[Sequence[Block], int]]) -> tuple[Tensor, Tensor]:
    """The mean gradient and the scatter matrix's diagonal, (seeds, parameters).

    `batches` gives the blocks of some examples with their number.
    """
    total: Tensor | int = 0
    squares: Tensor | int = 0
    count = 0
    for blocks, examples in batches:
        total = torch.cat([block.total() for block in blocks], 1).add_(total)
        squares = torch.cat([block.squares() for block in blocks], 1).add_(squares)
        count += examples
    assert isinstance(total, Tensor) and isinstance(squares, Tensor)
    return total / count, squares.addcmul_(total, total, value=-1 / count).clamp_(min=0)


def half_logdet_of_diagonal(diagonal: Tensor, scale: float) -> Tensor:
    """½ Σ_j log(1 + scale · diagonal_j), (seeds,)."""
    return log1p(diagonal * scale).sum(1, dtype=torch.float64) / 2
