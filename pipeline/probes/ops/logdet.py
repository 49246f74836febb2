"""½ log det(I + c·S), where S is the scatter matrix of per-example gradients.

    S = Σ_i (g_i − ḡ)(g_i − ḡ)ᵀ = AᵀA,    with the centred gradients as the rows of A.

The covariance is S/(examples − 1), and the caller's `scale` is c. There are three ways to it.

- Exactly (`half_logdet`). Since det(I + c·AᵀA) = det(I + c·AAᵀ), the cheaper of the two matrices
  stands for both. Its side, the number of parameters or of examples, is the axis `m`.
- From the diagonal of S, or from its diagonal blocks, one for each tensor. Both are upper bounds,
  by the inequalities of Hadamard and Fischer.
- By stochastic Lanczos quadrature (`half_logdet_bracket`), which needs only products with AAᵀ.

`SetGradients` gives the exact value and the quadrature for a whole data set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ...engine.hardware import SET_GRADIENTS_BUDGET, pass_values
from ...engine.per_example import Block, cholesky_diagonal, concatenate, log1p, product
from ...engine.regularizers import WHOLE_SET
from ...engine.rng import signs, stream
from ...engine.sampling import Split
from ...engine.stack import Stack
from .eigen import eigh, eigvalsh

# Up to this many parameters, AᵀA is used whenever it is the smaller matrix.
_FEW_PARAMETERS = 512
# A float32 has 8 bits of exponent, and a bin takes 3 more from the mantissa.
_BINS = 2**11
# Lanczos steps: the most, and the first after which the bracket is computed.
_MOST_STEPS, _FIRST_CHECK = 128, 4
# Just below zero, where no eigenvalue is, so that the Radau rule exists for a singular matrix.
_RADAU_NODE = -0.01
# Rademacher vectors that one seed may average.
_MOST_VECTORS = 8
# For this many examples in a chunk, a pass on a CPU may take up to four times its usual memory.
_LEAST_CHUNK = 512


@dataclass(frozen=True)
class GramMatrix:
    """Inner products of per-example gradients, over the examples or over the parameters.

    matrix: (seeds, m, m). If `centred`, it is AᵀA, with m the parameters. Otherwise it holds
        g_i·g_j for the raw gradients, with m the examples.
    squared_norms: (seeds, examples), ‖g_i‖².
    """

    matrix: Tensor
    squared_norms: Tensor
    centred: bool

    @staticmethod
    def is_over_examples(parameters: int, examples: int) -> bool:
        # Forming the covariance in float64 costs more than factoring a Gram matrix of like size.
        return (3 if parameters > _FEW_PARAMETERS else 1) * parameters >= examples

    @classmethod
    def of(cls, blocks: Sequence[Block], examples: int) -> "GramMatrix":
        """From the gradients of `examples` examples, as one block for each tensor."""
        if cls.is_over_examples(sum(block.size for block in blocks), examples):
            gram = blocks[0].gram if len(blocks) == 1 else blocks[0].gram + blocks[1].gram
            for block in blocks[2:]:
                gram += block.gram
            return cls(gram, gram.diagonal(dim1=1, dim2=2), centred=False)
        dense = torch.cat([block.dense() for block in blocks], 2).double()
        squared_norms = torch.linalg.vector_norm(dense, dim=2).square_()
        dense -= dense.mean(1, keepdim=True)
        return cls(product(dense.mT, dense), squared_norms, centred=True)

    @classmethod
    def of_trace(cls, blocks: Sequence[Block], examples: int) -> "GramMatrix":
        """A 1×1 stand-in with the trace of S = Σ_i g_i g_iᵀ − examples·ḡḡᵀ, in linear time."""
        squared_norms = torch.stack([block.squared_norms() for block in blocks]).sum(0).double()
        total = torch.cat([block.total() for block in blocks], 1).double()
        trace = squared_norms.sum(1) - total.square().sum(1) / examples
        return cls(trace.clamp_(min=0)[:, None, None], squared_norms, centred=True)

    def by_tensor(self, blocks: Sequence[Block], examples: int) -> list["GramMatrix"]:
        """One for each of the `blocks` that this was made of. Use only their `matrix`."""
        if not self.centred:
            return [GramMatrix.of([block], examples) for block in blocks]
        ends = accumulate((block.size for block in blocks), initial=0)
        return [replace(self, matrix=self.matrix[:, a:b, a:b]) for a, b in pairwise(ends)]


def scatter_matrices(parts: Sequence[GramMatrix]) -> Tensor:
    """New float64 matrices with the nonzero eigenvalues of each S, (parts, seeds, m, m).

    Raw inner products G are centred: AAᵀ = HGH, with H = I − 11ᵀ/examples. The side m may be one
    more than the parts', with zeros in the last row and column.
    """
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
    """½ log det(I + scale · scatter) = Σ_j log L_jj, with L the Cholesky factor.

    Takes (..., m, m) matrices, which it overwrites, and returns (...). A matrix that is not finite
    gives NaN, and leaves the others alone.
    """
    matrix = scatter.mul_(scale)
    matrix.diagonal(dim1=-2, dim2=-1).add_(1)
    value = cholesky_diagonal(matrix).log().sum(-1)
    if (failed := value.isnan()).any():
        # Rounding in a huge, nearly singular Gram matrix can push an eigenvalue below zero.
        retry = failed & matrix.isfinite().flatten(-2).all(-1)
        value[retry] = eigvalsh(matrix[retry]).clamp_(min=1).log().sum(-1) / 2
    return value


def half_logdets(scatter: Tensor, scales: Tensor) -> Tensor:
    """½ Σ_j log(1 + scale · λ_j), over the eigenvalues λ of (seeds, m, m) matrices.

    `scales` and the result are (seeds, scales). The matrices may be overwritten.
    """
    if scales.shape[1] == 1:  # factoring is several times cheaper than finding the eigenvalues
        return half_logdet(scatter, scales[..., None])[:, None]
    finite = scatter.sum((1, 2)).isfinite()
    eigenvalues = eigvalsh(scatter.nan_to_num_(0, 0, 0)).clamp_(min=0)
    values = log1p(scales[..., None] * eigenvalues[:, None]).sum(2) / 2
    return values.where(finite[:, None], torch.nan)


def mean_and_diagonal(batches: Iterable[tuple[Sequence[Block], int]]) -> tuple[Tensor, Tensor]:
    """The mean gradient ḡ and S_jj = Σ_i g_ij² − examples · ḡ_j², (seeds, parameters) each.

    Each of the `batches` is the blocks of some examples, and the number of those examples.
    """
    total, squares, count = torch.zeros(()), torch.zeros(()), 0
    for blocks, examples in batches:
        total = torch.cat([block.total() for block in blocks], 1).add_(total)
        squares = torch.cat([block.squares() for block in blocks], 1).add_(squares)
        count += examples
    return total / count, squares.addcmul_(total, total, value=-1 / count).clamp_(min=0)


def half_logdet_of_diagonal(diagonal: Tensor, scale: Tensor | float) -> Tensor:
    """½ Σ_j log(1 + scale · S_jj), (seeds,), from the (seeds, parameters) diagonal."""
    return log1p(diagonal * scale).sum(1, dtype=torch.float64) / 2


def half_logdets_of_diagonal(diagonal: Tensor, scales: Tensor) -> Tensor:
    """`half_logdet_of_diagonal` at each of (seeds, scales) scales, too high by 0.03% at most.

    Entries that share their exponent and three more bits are replaced by their mean.
    """
    bins = (diagonal.float().view(torch.int32) >> 20).long() % _BINS
    counts, sums = scales.new_zeros(2, len(diagonal), _BINS)
    counts.scatter_add_(1, bins, counts.new_ones(()).expand(bins.shape))
    sums.scatter_add_(1, bins, diagonal.to(sums))
    used = counts.any(0)
    counts, sums = counts[:, None, used], sums[:, None, used]
    return (counts * log1p(scales[..., None] * sums / counts.clamp(min=1))).sum(2) / 2


@dataclass(frozen=True)
class Bracket:
    """An estimate of ½ log det by quadrature. Each field is (seeds, factors, groups).

    upper: the estimate by the Gauss rule.
    width: how far below `upper` the exact value for the same random vector may lie.
    deviation: a bound on the standard deviation over random vectors.
    """

    upper: Tensor
    width: Tensor
    deviation: Tensor

    def anchored(self, known: Tensor, exact: Tensor) -> "Bracket":
        """These estimates, corrected by the (seeds, 1, groups) `exact` values at one factor.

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
        width, deviation = self.width.masked_fill(known, 0), self.deviation.masked_fill(known, 0)
        return Bracket(exact.where(known, upper), width, deviation)


def half_logdet_bracket(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    traces: Tensor,
    groups: Tensor,
    tolerance: float,
    factors: Tensor,
) -> Bracket:
    """Stochastic Lanczos quadrature of ½ log det(I + factor · M), for positive semi-definite M.

    With f(x) = log(1 + x) and a Rademacher vector z, zᵀf(M)z is unbiased for the log-det
    tr f(M) (Hutchinson). Lanczos steps from z bracket it: the Gauss rule lies above, and the
    Gauss-Radau rule with a node at the spectrum's lower end lies below (Golub and Meurant). A
    multiple of M has the same weights and that multiple of the nodes, so one pass serves all.

    multiply: applies each M to its vector, (seeds, matrices, size) to the same.
    start: (seeds, matrices, size), the vectors z.
    traces: (seeds, matrices), tr M.
    groups: (matrices, groups) of zeros and ones, which says whose log-dets are added up.
    tolerance: a seed ends once its widths at the first factor are within this share of its
        estimates, whatever the other seeds still need.
    factors: (seeds, factors).
    """
    squared_norm = start.square().sum(2).double()
    basis = (start / start.norm(dim=2, keepdim=True))[:, :, None]
    alphas: list[Tensor] = []
    betas: list[Tensor] = []
    result = squared_norm.new_full((3, *factors.shape, groups.shape[1]), torch.nan)
    unsettled = torch.ones(len(start), dtype=torch.bool, device=start.device)
    last = min(_MOST_STEPS, start.shape[2])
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
    """A `Bracket`'s fields, (3, seeds, factors, matrices). NaN where the inputs are not finite.

    `alphas` and `betas` are the Lanczos coefficients, (seeds, matrices, steps). The known trace is
    a control variate: with s the slope of f's chord up to the top node,

        tr f(M) ≈ s · tr M + ‖z‖² Σ_k weight_k · (f(node_k) − s · node_k).
    """
    alphas, betas, squared_norm = alphas[:, None], betas[:, None], squared_norm[:, None]
    finite = (alphas + betas).isfinite().all(-1, keepdim=True)
    alphas, betas = alphas.where(finite, 0), betas.where(finite, 0)
    nodes, weights, ends = _gauss(alphas, betas[..., :-1])
    corner = _RADAU_NODE + betas[..., -1:].square() * (ends / (nodes - _RADAU_NODE)).sum(-1, True)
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


def _gauss(diagonal: Tensor, off_diagonal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of a tridiagonal matrix, and its eigenvectors' first and last squared entries."""
    nodes, vectors = eigh(diagonal.diag_embed() + off_diagonal.diag_embed(-1))
    return nodes.clamp(min=0), vectors[..., 0, :].square(), vectors[..., -1, :].square()


class SetGradients:
    """The per-example gradients of a data set at a stack's weights.

    Iterating gives the blocks of each chunk of examples, and the number of those examples. The
    chunks are kept if they fit in memory. Otherwise each pass computes them again.

    They are gradients of the training objective. Each example gets one draw of the run's
    regularizers, from the streams of `purpose`.
    """

    def __init__(self, stack: Stack, split: Split, purpose: str = WHOLE_SET) -> None:
        self.stack, self.split, self.purpose = stack, split, purpose
        values = len(stack.seeds) * len(split) * stack.network.traits.gradient_size
        fits = values < SET_GRADIENTS_BUDGET.values(stack.device)
        self._kept = list(self._compute()) if fits else None

    def __iter__(self) -> Iterator[tuple[list[Block], int]]:
        return self._compute() if self._kept is None else iter(self._kept)

    def _compute(self) -> Iterator[tuple[list[Block], int]]:
        stack, traits = self.stack, self.stack.network.traits
        values = traits.activations + traits.gradient_size
        if stack.device.type == "cpu":  # every product makes Python calls for each chunk
            values = max(values // 4, min(values, pass_values(stack.device) // _LEAST_CHUNK))
        parts = stack.chunks(self.split, values)
        span = range(0)
        for number, part in enumerate(parts):
            span = range(span.stop, span.stop + len(part))
            batch = stack.training_batch(self.split, self.purpose, span)
            stack.seed_randomness(WHOLE_SET, stack.step, number)
            blocks = stack.network.example_gradients(
                stack.weights, stack.buffers | batch.masks, batch.x, batch.y
            )
            yield list(blocks.values()), len(part)

    def combination(self, weights: Tensor) -> Tensor:
        """Σ_i weights_i · g_i, from (seeds, examples) to (seeds, parameters)."""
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
        """½ log det(I + scale · S) at each of (seeds, scales) scales, as (seeds, scales, 2).

        The last axis holds the value for all of S, then the sum over the tensors' diagonal blocks.
        """
        blocks = [concatenate(list(same)) for same in zip(*(part for part, _ in self), strict=True)]
        products = GramMatrix.of(blocks, len(self.split))
        whole, *layers = (
            half_logdets(scatter_matrices([each])[0], scales)
            for each in (products, *products.by_tensor(blocks, len(self.split)))
        )
        return torch.stack([whole, torch.stack(layers).sum(0)], 2)

    def lanczos_half_logdets(
        self, scale: float, factors: Tensor, diagonal: Tensor, tolerance: float, target: float
    ) -> Bracket:
        """Estimates of `exact_half_logdets` at `scale` times the (seeds, factors) `factors`.

        `diagonal` is that of S, (seeds, parameters). Each seed averages as many random vectors as
        bring the relative standard deviation at its first factor under `target`. The
        quadrature runs on AAᵀ, whose heavy diagonal adds no variance with Rademacher vectors.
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
        rel_std = first.deviation[:, :1, :1] / first.upper[:, :1, :1]
        needed = (rel_std / target).square().ceil()
        needed = needed.nan_to_num(1).clamp(1, _MOST_VECTORS)
        upper, width, variance = first.upper, first.width, first.deviation.square()
        for number in range(1, int(needed.max())):
            another = draw()
            upper = upper + another.upper.where(needed > number, 0)
            width = width + another.width.where(needed > number, 0)
            variance = variance + another.deviation.square().where(needed > number, 0)
        return Bracket(upper / needed, width / needed, variance.sqrt() / needed)

    def _gram_times(self, vectors: Tensor) -> Tensor:
        """The raw gradients' Gram matrices times `vectors`, (seeds, 1 + tensors, examples).

        The whole matrix takes `vectors[:, 0]`, and tensor k's takes `vectors[:, 1 + k]`.
        """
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
