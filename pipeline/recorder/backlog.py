"""Steps of a user's loop, held back until several can be measured in one pass.

A small net's pass costs little but its Python calls. So the weights of successive steps are
stacked, as those of a run's seeds are, and share these calls.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..engine.blocks import Block, Dense, Factored
from ..engine.memory import stack_size
from ..engine.network import Gradients, Tensors
from ..engine.stack import Stack
from ..engine.state import in_layout
from .tensors import holders

_MOST_STEPS = 64
_MOST_VALUES = 2**22


@dataclass(frozen=True)
class Step:
    """An update's batch, and the learning rate on that batch's mean loss."""

    number: int
    rate: float
    x: Tensor
    y: Tensor


class Backlog:
    """It holds at least one step, and otherwise no more than `_MOST_VALUES` values."""

    def __init__(self, model: nn.Module, first: Stack, batch: int, examples: bool) -> None:
        self._first, self._examples, traits = first, examples, first.network.traits
        values = sum(value.numel() for value in (first.weights | first.buffers).values())
        values += batch * first.samples.train.pool[0].numel()
        room = max(1, min(_MOST_STEPS, _MOST_VALUES // values))
        # As small on a GPU as on a CPU, since the user's training needs that memory.
        self._stacked = stack_size(traits, batch, torch.device("cpu"))
        # Transposing a linear map's weight pays off over many passes, and here it has one.
        layout = replace(traits, linear=frozenset())
        self._weights, self._buffers = (
            {name: in_layout(name, v.expand(room, *v.shape[1:]), layout) for name, v in own.items()}
            for own in (first.weights, first.buffers)
        )
        tensors = self._weights | self._buffers
        self._holders = holders(model, tensors)
        self._slots = list(zip(*(value.unbind() for value in tensors.values()), strict=True))
        self._device = first.device
        self._steps: list[Step] = []

    def has_room(self, step: Step) -> bool:
        """Only batches of one size stack."""
        held = self._steps
        return not held or (len(held) < len(self._slots) and held[0].x.shape == step.x.shape)

    def add(self, step: Step) -> None:
        """Copy the model's tensors as they are now, and the batch, which a loop may overwrite."""
        for slot, holder in zip(self._slots[len(self._steps)], self._holders, strict=True):
            slot.copy_(getattr(*holder).detach())
        x, y = step.x.to(self._device, copy=True), step.y.to(self._device, copy=True)
        self._steps.append(Step(step.number, step.rate, x, y))

    def take(self) -> Iterator[tuple[Step, Gradients]]:
        """Give up the steps in their order, each with the gradients of a stack of one seed."""
        held, self._steps = self._steps, []
        for start in range(0, len(held), self._stacked):
            steps = held[start : start + self._stacked]
            rows = slice(start, start + len(steps))
            found = self._pass(steps, _rows(self._weights, rows), _rows(self._buffers, rows))
            # For a batch larger than the model, the probes use the covariance instead.
            grams = len(steps[0].x) <= self._first.network.traits.size
            yield from zip(steps, _one_by_one(found, grams), strict=True)

    def _pass(self, steps: list[Step], weights: Tensors, buffers: Tensors) -> Gradients:
        """The user's optimizer makes the update, so no pass is taken for `sums` alone."""
        network = self._first.network
        x, y = torch.stack([step.x for step in steps]), torch.stack([step.y for step in steps])
        self._first.seed_randomness("training", steps[0].number)
        if self._examples and network.traits.examples == "batch":
            return network.gradients(weights, buffers, x, y, examples=True)
        losses = network.losses(network.outputs(weights, buffers, x, training=True), y)
        blocks = network.example_gradients(weights, buffers, x, y) if self._examples else None
        return Gradients(losses, {}, blocks)


def _rows(tensors: Tensors, rows: slice) -> Tensors:
    return {name: value[rows] for name, value in tensors.items()}


def _one_by_one(stacked: Gradients, grams: bool) -> Iterator[Gradients]:
    """With `grams`, the Gram matrices of all steps are multiplied out together."""
    if len(stacked.losses) == 1:
        yield stacked
        return
    parts = {name: _split(block) for name, block in (stacked.examples or {}).items()}
    for name, block in (stacked.examples or {}).items() if grams else ():
        for part, gram in zip(parts[name], block.gram.split(1), strict=True):
            part.known_gram = gram
    for row, losses in enumerate(stacked.losses.split(1)):
        yield Gradients(losses, {}, {name: each[row] for name, each in parts.items()} or None)


def _split(block: Block) -> list[Block]:
    if isinstance(block, Dense):
        return [Dense(values) for values in block.values.split(1)]
    pairs = zip(block.inputs.split(1), block.outputs.values.split(1), strict=True)
    return [Factored(inputs, Dense(outputs), block.positions) for inputs, outputs in pairs]
