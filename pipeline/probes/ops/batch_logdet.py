"""The log-det and the trace of the scatter matrix S of one step's per-example gradients.

A step gives a `Scatter`, and `statistics` turns those of many steps into numbers. On one CPU core,
kernels make and factor a small batch's matrix at once, while its gradients are in the cache.
Otherwise the Gram matrices wait to be factored together.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...engine.kernels import rows, streams
from ...engine.kernels.compiler import Queue, suits
from ...engine.kernels.products import can_multiply, multiply
from ...engine.kernels.symmetric import add_block_sums, centred_pivots, mirror
from ...engine.per_example import Block, Dense
from .eigen import eigvalsh
from .logdet import (
    GramMatrix,
    half_logdet,
    half_logdet_of_diagonal,
    mean_and_diagonal,
    scatter_matrices,
)

# A larger matrix is factored faster by LAPACK.
_LARGEST_BATCH = 256


@dataclass(frozen=True)
class Pivots:
    """What is left of I + scale·S once it is factored: (seeds, 3, examples) in float64.

    The rows are numbers whose product is its determinant, the diagonal of S, and the ‖g_i‖².
    """

    matrix: Tensor


Scatter = GramMatrix | Pivots


def scatter(blocks: Sequence[Block], examples: int, scale: float) -> Scatter:
    """From the gradients of `examples` examples, as one block for each tensor."""
    return scatter_of(blocks, examples, scale)()


def scatter_of(blocks: Sequence[Block], examples: int, scale: float) -> Callable[[], Scatter]:
    """A function that gives the `scatter` of what the blocks hold at the time."""
    if not _suits_kernels(blocks, examples):
        return partial(GramMatrix.of, blocks, examples)
    seeds = len(_factors(blocks[0])[0])
    queue, pivots = Queue(seeds), np.empty((seeds, 3, examples))
    gram = torch.empty((seeds, examples, examples))
    _add_grams(queue, gram, blocks)
    centred_pivots(queue, torch.from_numpy(pivots), gram, scale)
    program = queue.program()

    def factored() -> Pivots:
        program()
        found = torch.from_numpy(pivots.copy())
        if not pivots[:, 0].min() > 0:
            _repair(found[:, 0], gram, scale)
        return Pivots(found)

    return factored


def scatters_by_tensor(
    whole: Scatter, blocks: Sequence[Block], examples: int, scale: float
) -> list[Scatter]:
    """One for each of the `blocks` that `whole` was made of. Use only their log-dets."""
    if isinstance(whole, GramMatrix):
        return list(whole.by_tensor(blocks, examples))
    return [scatter([block], examples, scale) for block in blocks]


def diagonal_half_logdet(blocks: Sequence[Block], examples: int, scale: float) -> Tensor:
    """½ Σ_j log(1 + scale·S_jj), (seeds,)."""
    blocks = [Dense(each.dense()) if _positions(each) > 1 else each for each in blocks]
    factors = [each for block in blocks for each in _factors(block)]
    if not (_suits_kernels(blocks, examples) and all(each.stride(2) == 1 for each in factors)):
        return half_logdet_of_diagonal(mean_and_diagonal([(blocks, examples)])[1], scale)
    queue = Queue(len(factors[0]))
    total = torch.zeros((queue.seeds, 1), dtype=torch.float64)
    for block in blocks:
        plain = _factors(block)
        squared = [queue.shared(*each.shape[1:]) for each in plain]
        for pair in zip(squared, plain, strict=True):
            rows.square(queue, *pair)
        sums = [queue.shared(*(each.shape[2] for each in plain)) for _ in range(2)]
        for out, terms in zip(sums, (plain, squared), strict=True):
            if isinstance(block, Dense):
                rows.sum_rows(queue, out, *terms)
            else:
                multiply(queue, out, *terms, transposed="left")
        rows.add_log_scatters(queue, total, sums[0].flatten(1), sums[1].flatten(1), examples, scale)
    queue.run()
    return total[:, 0] / 2


@np.errstate(all="ignore")  # a diverged seed is marked, not warned about
def statistics(steps: Sequence[Scatter], scales: Sequence[float]) -> Tensor:
    """(3, steps, seeds): tr S, ½ log det(I + scale·S) and the largest ‖g_i‖².

    The `steps` are of one kind and size, and `scales` are those that they were made with.
    """
    grams = [each for each in steps if isinstance(each, GramMatrix)]
    if not grams:
        pivots, diagonal, norms = np.stack([each.matrix.numpy() for each in steps]).transpose(
            2, 0, 1, 3
        )
        return torch.from_numpy(
            np.stack([diagonal.sum(2), np.log(pivots).sum(2) / 2, norms.max(2)])
        )
    matrices = scatter_matrices(grams)
    trace = matrices.diagonal(dim1=2, dim2=3).sum(2)
    largest = torch.stack([gram.squared_norms for gram in grams]).amax(2)
    logdet = half_logdet(matrices, matrices.new_tensor(scales).view(-1, 1, 1, 1))
    return torch.stack([trace, logdet, largest.double()])


def _factors(block: Block) -> tuple[Tensor, ...]:
    return (block.values,) if isinstance(block, Dense) else (block.inputs, block.outputs.values)


def _positions(block: Block) -> int:
    return 1 if isinstance(block, Dense) else block.positions


def _suits_kernels(blocks: Sequence[Block], examples: int) -> bool:
    factors = [each for block in blocks for each in _factors(block)]
    return (
        suits(factors[0])
        and GramMatrix.is_over_examples(sum(block.size for block in blocks), examples)
        and all(each.shape[1] <= _LARGEST_BATCH and can_multiply(each, each) for each in factors)
    )


def _add_grams(queue: Queue, gram: Tensor, blocks: Sequence[Block]) -> None:
    """Write Σ J Jᵀ. A linear map's weight and bias together give (XXᵀ + 1) ∘ DDᵀ."""
    of_outputs = queue.shared(*gram.shape[1:])
    left_over = Counter(id(block) for block in blocks if isinstance(block, Dense))
    keep = 0

    def square(out: Tensor, factor: Tensor, offset: int, times: Tensor | None, keep: int) -> None:
        multiply(
            queue,
            out,
            factor,
            factor,
            transposed="right",
            lower=True,
            offset=offset,
            times=times,
            keep=keep,
        )

    for block in blocks:
        if isinstance(block, Dense):
            continue
        if block.positions == 1:
            square(of_outputs, block.outputs.values, 0, None, 0)
            square(gram, block.inputs, left_over.pop(id(block.outputs), 0), of_outputs, keep)
        else:
            side = block.inputs.shape[1]
            first, by_position = queue.shared(side, side), queue.shared(side, side)
            square(first, block.outputs.values, 0, None, 0)
            square(by_position, block.inputs, 0, first, 0)
            add_block_sums(queue, gram, by_position, bool(keep))
        keep = 1
    for block in blocks:
        if isinstance(block, Dense) and id(block) in left_over:
            if block.has_long_rows:
                streams.add_gram(queue, gram, block.values, bool(keep))
            else:
                square(gram, block.values, 0, None, keep)
            keep = 1
    mirror(queue, gram)


def _repair(pivots: Tensor, gram: Tensor, scale: float) -> None:
    """Rounding in a huge, nearly singular Gram matrix can push a pivot below zero.

    The eigenvalues then take the pivots' place. A matrix that is not finite gives NaN.
    """
    failed = ~(pivots > 0).all(1)
    pivots[failed] = torch.nan
    if (retry := failed & gram.isfinite().flatten(1).all(1)).any():
        side = gram.shape[1]
        raw = GramMatrix(gram[retry], gram[retry].diagonal(dim1=1, dim2=2), centred=False)
        matrices = scatter_matrices([raw])[0, :, :side, :side]
        pivots[retry] = (scale * eigvalsh(matrices)).clamp_(min=0) + 1
