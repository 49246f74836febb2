"""The per-example gradients of a whole data set, at a stack's weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..engine.blocks import Block, concatenate
from ..engine.memory import total_memory
from ..engine.samples import Split
from ..engine.stack import Stack
from ..engine.streams import signs, stream
from .quadrature import Bracket, half_logdet_bracket
from .scatter import Products, half_logdets, scatter_matrices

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
        products = Products.of(blocks, len(self.split))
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
