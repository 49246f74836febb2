"""Exact statistics of the scatter matrix Σ_i (g_i − ḡ)(g_i − ḡ)ᵀ of per-example gradients.

With A the centred gradients, log det(I + c AᵀA) = log det(I + c AAᵀ), so whichever of the two
matrices is cheaper stands for both. The covariance is the scatter over (examples − 1).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..engine.blocks import Block
from ..engine.products import cholesky_diagonal, log1p, product

_SMALL = 512
_BINS = 2**11


@dataclass(frozen=True)
class Products:
    """The cheaper side's inner products, (seeds, m, m), and squared norms, (seeds, examples)."""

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
        squared_norms = torch.linalg.vector_norm(dense, dim=2).square_()
        dense -= dense.mean(1, keepdim=True)
        return cls(product(dense.mT, dense), squared_norms, centred=True)

    def by_tensor(self, blocks: Sequence[Block], examples: int) -> list["Products"]:
        """The products of each of the blocks that these are of. Only their matrices hold."""
        if not self.centred:
            return [Products.of([block], examples) for block in blocks]
        ends = accumulate((block.size for block in blocks), initial=0)
        return [replace(self, matrix=self.matrix[:, a:b, a:b]) for a, b in pairwise(ends)]


def scatter_matrices(parts: Sequence[Products]) -> Tensor:
    """New float64 matrices with the scatter matrices' nonzero eigenvalues, (parts, seeds, m, m)."""
    first = parts[0].matrix
    seeds, side = first.shape[:2]
    # Rows a large power of two apart evict each other from the cache. Zeros change no log-det.
    padded = side + (side % 128 == 0)
    whole = first.new_empty((len(parts), seeds, padded, padded), dtype=torch.float64)
    whole[..., side:, :] = whole[..., side:] = 0
    matrices = whole[..., :side, :side]
    for place, part in zip(matrices, parts, strict=True):
        place.copy_(part.matrix)
    if not parts[0].centred:
        means = matrices.mean(-1, keepdim=True)
        means -= means.mean(-2, keepdim=True) / 2
        matrices.sub_(means).sub_(means.mT)
    return whole


def half_logdet(scatter: Tensor, scale: Tensor | float) -> Tensor:
    """½ log det(I + scale · scatter) for (..., m, m) matrices, which it overwrites.

    A matrix that is not finite gives NaN, and leaves the others alone.
    """
    matrix = scatter.mul_(scale)
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    value = cholesky_diagonal(matrix).log().sum(-1)
    if (failed := value.isnan()).any():
        # Rounding in a huge, nearly singular Gram matrix can push an eigenvalue below zero.
        retry = failed & matrix.isfinite().flatten(-2).all(-1)
        value[retry] = torch.linalg.eigvalsh(matrix[retry]).clamp_(min=1).log().sum(-1) / 2
    return value


def half_logdets(scatter: Tensor, scales: Tensor) -> Tensor:
    """`half_logdet` of (seeds, m, m) matrices at each of their (seeds, scales) scales."""
    if scales.shape[1] == 1:  # factoring is several times cheaper than finding the eigenvalues
        return half_logdet(scatter, scales[..., None])[:, None]
    finite = scatter.sum((1, 2)).isfinite()
    eigenvalues = torch.linalg.eigvalsh(scatter.nan_to_num_(0, 0, 0)).clamp_(min=0)
    values = log1p(scales[..., None] * eigenvalues[:, None]).sum(2) / 2
    return values.where(finite[:, None], torch.nan)


def half_logdet_by_tensor(parts: Sequence[Sequence[Products]], scale: Tensor | float) -> Tensor:
    """The sum of `half_logdet` over each part's products `by_tensor`, (parts, seeds)."""
    terms = [half_logdet(scatter_matrices(same), scale) for same in zip(*parts, strict=True)]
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


def half_logdet_of_diagonal(diagonal: Tensor, scale: Tensor | float) -> Tensor:
    """½ Σ_j log(1 + scale · diagonal_j), (seeds,)."""
    return log1p(diagonal * scale).sum(1, dtype=torch.float64) / 2


def half_logdets_of_diagonal(diagonal: Tensor, scales: Tensor) -> Tensor:
    """The same at each of (seeds, scales) scales, too high by 0.03% at most.

    Entries that share their exponent and three more bits are replaced by their mean.
    """
    bins = (diagonal.float().view(torch.int32) >> 20).long() % _BINS
    counts, sums = scales.new_zeros(2, len(diagonal), _BINS)
    counts.scatter_add_(1, bins, counts.new_ones(()).expand(bins.shape))
    sums.scatter_add_(1, bins, diagonal.to(sums))
    used = counts.any(0)
    counts, sums = counts[:, None, used], sums[:, None, used]
    return (counts * log1p(scales[..., None] * sums / counts.clamp(min=1))).sum(2) / 2
