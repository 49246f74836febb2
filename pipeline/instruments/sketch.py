"""Long vectors in fewer dimensions, with their lengths nearly kept."""

import math

import torch
from torch import Tensor

from ..engine.streams import signs, stream


class Sketch:
    """A count sketch: coordinates get random signs, and are summed in `width` random groups.

    Squared lengths are unbiased, and a length has a relative deviation of at most 1/√(2·width).
    """

    def __init__(self, size: int, width: int, device: torch.device) -> None:
        generator, padded = stream("iterate sketch"), math.ceil(size / width) * width
        order = torch.from_numpy(generator.permutation(padded))
        self._signs = (signs([generator], padded) * (order < size)).view(-1, width).to(device)
        self._order = order.clamp(max=size - 1).to(device)

    def __call__(self, vectors: Tensor) -> Tensor:
        """(seeds, size) to (seeds, width)."""
        grouped = vectors.index_select(1, self._order).unflatten(1, self._signs.shape)
        return grouped.mul_(self._signs).sum(1)
