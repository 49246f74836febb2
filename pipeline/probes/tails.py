"""The probes of the family `tails`: SGD's steps after training, and the layers' spectra."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..engine.network import Tensors, Traits
from ..engine.rng import stream
from ..engine.stack import Stack
from ..engine.state import as_stored, in_layout
from .base import ArraySpec, Cost, FinalProbe, MoveProbe, Moves, Reader
from .ops.eigen import eigvalsh


def _weight_names(traits: Traits) -> list[str]:
    """The matrices and kernels, without biases and scales, or all tensors if there are none."""
    return [name for name, shape in traits.shapes.items() if len(shape) > 1] or list(traits.shapes)


def directions(place: int, shape: tuple[int, ...], count: int) -> Tensor:
    """(count, *shape) unit directions for the weight tensor at `place`. All seeds share them."""
    generator = stream("projection directions", place)
    draws = torch.from_numpy(generator.standard_normal((count, math.prod(shape)), np.float32))
    return draws.div_(draws.norm(dim=1, keepdim=True)).view(count, *shape)


class Projections(MoveProbe):
    """The steps of plain SGD after training, projected on fixed random directions of each tensor.

    `increments` is (seeds, steps, tensors, directions).
    """

    name = "projections"

    def array_specs(self) -> dict[str, ArraySpec]:
        tensors, count = len(_weight_names(self.setup.traits)), self.settings()["directions"]
        return {"increments": ArraySpec((self.steps, tensors, count), torch.float32)}

    def cost(self) -> Cost:
        memory = 4 * self.settings()["directions"] * self.setup.traits.size
        return replace(super().cost(), memory=memory)

    def start(self) -> None:
        super().start()
        traits, count = self.setup.traits, self.settings()["directions"]
        self._directions: Tensors = {}
        for place, name in enumerate(_weight_names(traits)):
            drawn = directions(place, traits.shapes[name], count).to(self.setup.device)
            self._directions[name] = as_stored(in_layout(name, drawn, traits))

    def reader(self, stack: Stack) -> Reader:
        moves = Moves([stack.weights[name] for name in self._directions])
        sizes = [each.shape[1] for each in self._directions.values()]

        def read() -> Tensors:
            pairs = zip(moves().float().split(sizes, 1), self._directions.values(), strict=True)
            return {"increments": torch.stack([move @ onto.T for move, onto in pairs], 1)}

        return read


def _eigenvalues(weight: Tensor) -> Tensor:
    """Of `weight` (seeds, out, in, ...), in ascending order, as (seeds, eigenvalues).

    A convolution pools the out × in slices of all its kernel positions and halves their values, as
    WeightWatcher does.
    """
    slices = weight.double().reshape(*weight.shape[:3], -1).movedim(3, 1)
    wide = slices if slices.shape[2] <= slices.shape[3] else slices.mT
    values = eigvalsh(wide @ wide.mT).clamp(min=0).flatten(1).sort().values
    return values if weight.dim() == 3 else values / 2


class Spectra(FinalProbe):
    """The squared singular values of each layer's final weights."""

    name = "spectra"

    def array_specs(self) -> dict[str, ArraySpec]:
        return {
            f"eigenvalues.{name}": ArraySpec((min(shape[:2]) * math.prod(shape[2:]),))
            for name, shape in self.setup.traits.shapes.items()
            if len(shape) > 1
        }

    def measure(self, stack: Stack) -> Tensors:
        return {
            f"eigenvalues.{name}": _eigenvalues(weight)
            for name, weight in stack.weights.items()
            if weight.dim() > 2
        }
