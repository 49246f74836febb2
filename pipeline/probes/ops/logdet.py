"""MERGED: write this module's docstring."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...engine.hardware import total_memory
from ...engine.per_example import Block, cholesky_diagonal, concatenate, log1p, product
from ...engine.rng import signs, stream
from ...engine.sampling import Split
from ...engine.stack import Stack

# MERGED: Exact statistics of the scatter matrix Σ_i (g_i − ḡ)(g_i − ḡ)ᵀ of per-example gradients.
# MERGED: With A the centred gradients, log det(I + c AᵀA) = log det(I + c AAᵀ), so whichever of the two
# MERGED: matrices is cheaper stands for both. The covariance is the scatter over (examples − 1).

_SMALL = 512
_BINS = 2**11


@dataclass(frozen=True)
class GramMatrix:
    """The cheaper side's inner products, (seeds, m, m), and squared norms, (seeds, examples)."""

    matrix: Tensor
    squared_norms: Tensor
    centred: bool

    @classmethod
    def of(cls, blocks: Sequence[Block], examples: int) -> "GramMatrix":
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

    def by_tensor(self, blocks: Sequence[Block], examples: int) -> list["GramMatrix"]:
        """The products of each of the blocks that these are of. Only their matrices hold."""
        if not self.centred:
            return [GramMatrix.of([block], examples) for block in blocks]
        ends = accumulate((block.size for block in blocks), initial=0)
        return [replace(self, matrix=self.matrix[:, a:b, a:b]) for a, b in pairwise(ends)]


def scatter_matrices(parts: Sequence[GramMatrix]) -> Tensor:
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


def half_logdet_by_tensor(parts: Sequence[Sequence[GramMatrix]], scale: Tensor | float) -> Tensor:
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


# MERGED: Stochastic Lanczos quadrature for ½ log det(I + A), with A positive semi-definite.
# MERGED: For a Rademacher vector z, zᵀ f(A) z is unbiased for tr f(A) (Hutchinson). Lanczos steps bracket it
# MERGED: for f = log(1 + x): the Gauss rule lies above, and the Gauss-Radau rule with a node at the
# MERGED: spectrum's lower end lies below (Golub and Meurant). The known tr A is a control variate: f's chord
# MERGED: up to the top eigenvalue is summed exactly, and only the rest is left to chance. A multiple of A has
# MERGED: the same weights and that multiple of the nodes, so one pass serves for all multiples.

MOST_STEPS = 128
_FIRST_CHECK = 4
# Just below zero, where no eigenvalue is, so that the Radau rule exists for a singular A.
_LOWER_END = -0.01


@dataclass(frozen=True)
class Bracket:
    """An upper estimate, how far below it the vector's exact value may lie, and a bound on the
    standard deviation over vectors."""

    upper: Tensor
    width: Tensor
    deviation: Tensor

    def anchored(self, known: Tensor, exact: Tensor) -> "Bracket":
        """These (seeds, factors, groups) estimates, given the `exact` values at one factor.

        The (seeds, factors) mask `known` marks that factor. The same vectors serve all factors, so
        the error there is a control variate for the rest.
        """
        known = known[..., None].expand_as(self.upper)
        place = known.int().argmax(1, keepdim=True)
        upper, width, deviation = (each.gather(1, place) for each in vars(self).values())
        # The quadrature's bias is taken off first, so that it is not mistaken for chance.
        bias = ((upper - exact) / width).nan_to_num(0).clamp(0, 1)
        chance = ((upper - exact - bias * width) / deviation).nan_to_num(0).clamp(-3, 3)
        upper = (self.upper - bias * self.width - chance * self.deviation).clamp(min=0)
        upper = exact.where(known, upper)
        return Bracket(
            upper, self.width.masked_fill(known, 0), self.deviation.masked_fill(known, 0)
        )


def half_logdet_bracket(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    traces: Tensor,
    groups: Tensor,
    tolerance: float,
    factors: Tensor,
) -> Bracket:
    """(seeds, factors, groups) estimates from the vectors `start`, (seeds, matrices, size).

    `multiply` applies each matrix to its vector, `traces` is (seeds, matrices), and the zero-one
    (matrices, groups) says whose log-dets are added up. The matrices are multiplied by each of the
    (seeds, factors) `factors`. A seed ends once the widths at its first factor are within
    `tolerance` of the estimates, whatever the other seeds still need.
    """
    squared_norm = start.square().sum(2).double()
    basis = (start / start.norm(dim=2, keepdim=True))[:, :, None]
    alphas: list[Tensor] = []
    betas: list[Tensor] = []
    result = squared_norm.new_full((3, *factors.shape, groups.shape[1]), torch.nan)
    unsettled = torch.ones(len(start), dtype=torch.bool, device=start.device)
    last = min(MOST_STEPS, start.shape[2])
    for step in range(1, last + 1):
        image = multiply(basis[:, :, -1])[:, :, None]
        overlaps = image @ basis.mT
        residual = image - overlaps @ basis
        beta = residual.norm(dim=3, keepdim=True)
        # Once the Krylov space is exhausted, what remains is rounding.
        beta = beta.where(beta > 1e-5 * image.norm(dim=3, keepdim=True), 0)
        alphas.append(overlaps[:, :, 0, -1].double())
        betas.append(beta[:, :, 0, 0].double())
        if step == last or (step >= _FIRST_CHECK and step % (1 + step // 16) == 0):
            tridiagonal = torch.stack(alphas, 2), torch.stack(betas, 2)
            found = _estimate(*tridiagonal, squared_norm, traces, factors)
            found = found @ groups.to(found)
            result[:, unsettled] = found[:, unsettled]
            unsettled &= (found[1, :, 0] > tolerance * found[0, :, 0]).any(1)
            if not unsettled.any():
                break
        residual -= (residual @ basis.mT) @ basis
        basis = torch.cat([basis, (residual / beta).where(beta > 0, 0)], 2)
    return Bracket(*result)


def _estimate(
    alphas: Tensor, betas: Tensor, squared_norm: Tensor, traces: Tensor, factors: Tensor
) -> Tensor:
    """A `Bracket`'s fields, (3, seeds, factors, matrices). NaN where the inputs are not finite."""
    alphas, betas, squared_norm = alphas[:, None], betas[:, None], squared_norm[:, None]
    finite = (alphas + betas).isfinite().all(-1, keepdim=True)
    alphas, betas = alphas.where(finite, 0), betas.where(finite, 0)
    nodes, weights, ends = _gauss(alphas, betas[..., :-1])
    corner = _LOWER_END + betas[..., -1:].square() * (ends / (nodes - _LOWER_END)).sum(-1, True)
    radau_nodes, radau_weights, _ = _gauss(torch.cat([alphas, corner], -1), betas)
    nodes, radau_nodes = (each * factors[..., None, None] for each in (nodes, radau_nodes))
    logs = nodes.log1p()
    width = (weights * logs).sum(-1) - (radau_weights * radau_nodes.log1p()).sum(-1)

    top = nodes[..., -1:].clamp(min=1e-300)
    slope = top.log1p() / top
    rest = logs - slope * nodes
    mean = (weights * rest).sum(-1)
    upper = squared_norm * mean + slope[..., 0] * traces[:, None] * factors[..., None]
    # Each node stands for an eigenvalue at least, even if this vector nearly missed it.
    counts = (squared_norm[..., None] * weights).clamp(min=1)
    variance = 2 * (counts * (rest - mean[..., None]).square()).sum(-1)
    fields = torch.stack([upper, squared_norm * width.clamp(min=0), variance.sqrt()]) / 2
    return fields.where(finite[..., 0], torch.nan)


def _gauss(diagonal: Tensor, beside: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of a tridiagonal matrix, and its eigenvectors' first and last squared entries."""
    nodes, vectors = torch.linalg.eigh(diagonal.diag_embed() + beside.diag_embed(-1))
    return nodes.clamp(min=0), vectors[..., 0, :].square(), vectors[..., -1, :].square()


# MERGED: The per-example gradients of a whole data set, at a stack's weights.

_MOST_VECTORS = 8


class SetGradients:
    """Iterates over (blocks, examples), part by part. Parts are kept if they fit, else redone."""

    def __init__(self, stack: Stack, split: Split, keep: bool = True) -> None:
        self.stack, self.split = stack, split
        values = len(stack.seeds) * len(split) * stack.network.traits.gradient_size
        fits = 4 * values < total_memory(stack.device) / 10
        self._kept = list(self._compute()) if keep and fits else None

    def __iter__(self) -> Iterator[tuple[list[Block], int]]:
        return self._compute() if self._kept is None else iter(self._kept)

    def _compute(self) -> Iterator[tuple[list[Block], int]]:
        stack, traits = self.stack, self.stack.network.traits
        parts = stack.chunks(self.split, traits.activations + traits.gradient_size)
        for number, part in enumerate(parts):
            stack.seed_randomness("whole set", stack.step, number)
            blocks = stack.network.example_gradients(
                stack.weights, stack.buffers, part.inputs(), part.labels
            )
            yield list(blocks.values()), len(part)

    def combination(self, weights: Tensor) -> Tensor:
        """The gradients' sum with (seeds, examples) weights, (seeds, parameters)."""
        total, start = torch.zeros(()), 0
        for blocks, count in self:
            part = weights[:, None, start : start + count]
            total = total + torch.cat([block.combine(part)[:, 0] for block in blocks], 1)
            start += count
        return total

    def projections(self, vector: Tensor) -> Tensor:
        """Each gradient's inner product with a (seeds, parameters) vector, (seeds, examples)."""
        found = []
        for blocks, _ in self:
            parts = vector[:, None].split([block.size for block in blocks], 2)
            terms = [block.project(part) for block, part in zip(blocks, parts, strict=True)]
            found.append(torch.cat(terms, 1).sum(1))
        return torch.cat(found, 1)

    def exact_half_logdets(self, scales: Tensor) -> Tensor:
        """½ log det(I + scale · scatter), whole and summed over tensors: (seeds, scales, 2)."""
        blocks = [concatenate(list(same)) for same in zip(*(part for part, _ in self), strict=True)]
        products = GramMatrix.of(blocks, len(self.split))
        whole, *layers = (
            half_logdets(scatter_matrices([each])[0], scales)
            for each in (products, *products.by_tensor(blocks, len(self.split)))
        )
        return torch.stack([whole, torch.stack(layers).sum(0)], 2)

    def lanczos_half_logdets(
        self, scale: float, factors: Tensor, diagonal: Tensor, tolerance: float, scatter: float
    ) -> Bracket:
        """Estimates of the same at `scale` times `factors`, given the scatter matrix's diagonal.

        Each seed averages as many random vectors as bring its relative deviation, at its first
        factor, under `scatter`.
        It works on the Gram side, whose heavy diagonal costs Rademacher vectors no variance.
        """
        stack, sizes = self.stack, [value[0].numel() for value in self.stack.weights.values()]
        parts = [diagonal, *diagonal.split(sizes, 1)]
        traces = scale * torch.stack([part.sum(1, dtype=torch.float64) for part in parts], 1)
        generators = [stream("lanczos", seed, stack.step) for seed in stack.seeds]
        groups = torch.zeros(len(parts), 2)
        groups[0, 0] = groups[1:, 1] = 1

        def multiply(vectors: Tensor) -> Tensor:
            return _centred(self._gram_times(_centred(vectors))) * scale

        def draw() -> Bracket:
            start = signs(generators, len(self.split)).to(diagonal)[:, None]
            start = start.expand(-1, len(parts), -1)
            return half_logdet_bracket(multiply, start, traces, groups, tolerance, factors)

        first = draw()
        needed = (first.deviation[:, :1, :1] / first.upper[:, :1, :1] / scatter).square().ceil()
        needed = needed.nan_to_num(1).clamp(1, _MOST_VECTORS)
        upper, width, variance = first.upper, first.width, first.deviation.square()
        for number in range(1, int(needed.max())):
            another = draw()
            upper = upper + another.upper.where(needed > number, 0)
            width = width + another.width.where(needed > number, 0)
            variance = variance + another.deviation.square().where(needed > number, 0)
        return Bracket(upper / needed, width / needed, variance.sqrt() / needed)

    def _gram_times(self, vectors: Tensor) -> Tensor:
        """The whole Gram matrix times `vectors[:, 0]`, and tensor k's times `vectors[:, 1 + k]`."""
        pairs = [vectors[:, [0, place]] for place in range(1, vectors.shape[1])]
        sums: list[Tensor] = []
        start = 0
        for blocks, count in self:
            for place, (block, pair) in enumerate(zip(blocks, pairs, strict=True)):
                combined = block.combine(pair[:, :, start : start + count])
                if start == 0:
                    sums.append(combined)
                else:
                    sums[place] += combined
            start += count
        parts = [
            torch.stack(
                [block.project(total) for block, total in zip(blocks, sums, strict=True)], 2
            )
            for blocks, _ in self
        ]
        images = torch.cat(parts, 3)
        return torch.cat([images[:, 0].sum(1, keepdim=True), images[:, 1]], 1)


def _centred(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(2, keepdim=True)
