"""The steps of plain SGD after training, projected on fixed random directions of each tensor."""

import math

import numpy as np
import torch
from torch import Tensor

from ..engine.network import Tensors, Traits
from ..engine.stack import Stack
from ..engine.state import as_stored, in_layout
from ..engine.streams import stream
from .base import Slot
from .series import MoveProbe, Moves, Reader


def weight_names(traits: Traits) -> list[str]:
    """The matrices and kernels, without biases and scales, or all tensors if there are none."""
    return [name for name, shape in traits.shapes.items() if len(shape) > 1] or list(traits.shapes)


def directions(place: int, shape: tuple[int, ...], count: int) -> Tensor:
    """(count, *shape) unit directions for the weight tensor at `place`. All seeds share them."""
    generator = stream("projection directions", place)
    draws = torch.from_numpy(generator.standard_normal((count, math.prod(shape)), np.float32))
    return draws.div_(draws.norm(dim=1, keepdim=True)).view(count, *shape)


class Projections(MoveProbe):
    name = "projections"

    def slots(self) -> dict[str, Slot]:
        tensors, count = len(weight_names(self.setup.traits)), self.settings()["directions"]
        return {"increments": Slot((self.steps, tensors, count), torch.float32)}

    def start(self) -> None:
        super().start()
        traits, count = self.setup.traits, self.settings()["directions"]
        self._directions: Tensors = {}
        for place, name in enumerate(weight_names(traits)):
            drawn = directions(place, traits.shapes[name], count).to(self.setup.device)
            self._directions[name] = as_stored(in_layout(name, drawn, traits))

    def reader(self, stack: Stack) -> Reader:
        moves = Moves([stack.weights[name] for name in self._directions])
        sizes = [each.shape[1] for each in self._directions.values()]

        def read() -> Tensors:
            pairs = zip(moves().float().split(sizes, 1), self._directions.values(), strict=True)
            return {"increments": torch.stack([move @ onto.T for move, onto in pairs], 1)}

        return read


PROBE = Projections
