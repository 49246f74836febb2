"""A few coordinates of the gradient: which ones, and how to read them without forming the rest."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ....analysis.arrays import Array
from ...engine.network import Gradients
from ...engine.per_example import Factored

# A matrix product computes about this many entries in the time that it takes to gather one.
_GATHER_COST = 24


def nested_subset(generator: np.random.Generator, size: int, count: int) -> Array:
    """`count` distinct numbers below `size`. A smaller count gives a prefix of a larger one."""
    found, block = np.empty(0, np.int64), 1024
    while len(found) < count:
        draws = np.concatenate([found, generator.integers(size, size=block)])
        found, block = draws[np.sort(np.unique(draws, return_index=True)[1])], 2 * block
    return found[:count]


class CoordinateReader:
    """Reads some coordinates of a batch's mean gradient.

    `coordinates`, (seeds, count), index the tensors of `shapes`, flattened and joined. A linear
    layer's summed gradient is G = Σ_i δ_i x_iᵀ, with x its inputs and δ its outputs' gradients. If
    few of its entries are wanted, each is computed as G_rc = Σ_i δ_ir x_ic, and G is not formed.
    """

    def __init__(
        self, coordinates: Tensor, shapes: Mapping[str, tuple[int, ...]], device: torch.device
    ) -> None:
        self._indices: dict[str, tuple[Tensor, ...]] = {}
        seeds = torch.arange(len(coordinates))[:, None].expand_as(coordinates).flatten()
        flat, start, places = coordinates.flatten(), 0, []
        for name, shape in shapes.items():
            size = math.prod(shape)
            inside = ((flat >= start) & (flat < start + size)).nonzero()[:, 0]
            if len(inside):
                seed, entry = seeds[inside], flat[inside] - start
                indices = [seed * size + entry]
                if len(shape) == 2 and len(coordinates) * size > _GATHER_COST * len(inside):
                    rows, columns = shape
                    indices += [seed * columns + entry % columns, seed * rows + entry // columns]
                self._indices[name] = tuple(index.to(device) for index in indices)
                places.append(inside)
            start += size
        self._order = torch.cat(places).argsort().to(device)

    def __call__(self, gradients: Gradients) -> Tensor:
        """The mean gradient at the coordinates, (seeds, count)."""
        parts = []
        for name, (entries, *factors) in self._indices.items():
            total = gradients.sums[name]
            if factors and isinstance(total, Factored):
                inputs, outputs = (
                    side.mT.flatten(0, 1).contiguous().index_select(0, index)
                    for side, index in zip(
                        (total.inputs, total.outputs.values), factors, strict=True
                    )
                )
                parts.append(inputs.mul_(outputs).sum(1))
            else:
                parts.append(gradients.sum(name).take(entries))
        seeds, batch = gradients.losses.shape
        return torch.cat(parts).index_select(0, self._order).div_(batch).view(seeds, -1)
