"""Probes that read something at every one of the steps after training."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.course import Course
from ..engine.network import Gradients, Tensors
from ..engine.stack import Stack
from ..engine.state import as_stored
from ..run_setup import Setup
from .base import Probe

Reader = Callable[..., Tensors]

# A stack's readings are written out once they have this many values.
_HELD_VALUES = 2**17


@dataclass
class _Held:
    read: Reader
    first_step: int
    readings: list[Tensors] = field(default_factory=list)


class SeriesProbe(Probe):
    """It holds readings back and stores many steps at once, which spares a GPU the waits.

    A shared course may be longer than its own `steps`, and it ignores the rest.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.steps: int = self.settings()["steps"]
        # By each running stack's first seed. It is empty whenever a checkpoint is written.
        self._held: dict[int, _Held] = {}

    def reader(self, stack: Stack) -> Reader:
        """A function from a step's gradients to (seeds, ...) values that no later step changes.

        They go to the arrays or scratch of the same names, whose axes are (seeds, steps, ...).
        """
        raise NotImplementedError

    def observe(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        if stack.step < self.steps:
            self._read(stack, gradients)

    def flush(self, stack: Stack) -> None:
        held = self._held.pop(stack.seeds[0], None)
        if held is not None and held.readings:
            self._store(stack, held)

    def _hold(self, stack: Stack) -> _Held:
        if stack.seeds[0] not in self._held:
            self._held[stack.seeds[0]] = _Held(self.reader(stack), stack.step)
        return self._held[stack.seeds[0]]

    def _read(self, stack: Stack, *arguments: Gradients) -> None:
        held = self._hold(stack)
        held.readings.append(reading := held.read(*arguments))
        if len(held.readings) * sum(map(Tensor.numel, reading.values())) >= _HELD_VALUES:
            self._store(stack, held)

    def _store(self, stack: Stack, held: _Held) -> None:
        steps = slice(held.first_step, held.first_step + len(held.readings))
        for name in held.readings[0]:
            parts = [each[name][:, None] for each in held.readings]
            values = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).cpu()
            array = (self.arrays | self.scratch)[name]
            array[:, steps].index_copy_(0, stack.rows, values.to(array.dtype))
        held.first_step, held.readings = steps.stop, []


class MoveProbe(SeriesProbe):
    """It watches plain SGD. Its reader is made before a step, and called, bare, after each."""

    def course(self) -> Course:
        return self.setup.further_steps(self.steps, plain=True)

    def observe(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        self._read_last_step(stack)
        if stack.step < self.steps:
            self._hold(stack)

    def flush(self, stack: Stack) -> None:
        self._read_last_step(stack)
        super().flush(stack)

    def _read_last_step(self, stack: Stack) -> None:
        if stack.seeds[0] in self._held and stack.step <= self.steps:
            self._read(stack)


class Moves:
    """Each call gives the (seeds, size) change of some of a stack's weights since the last."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._views = [as_stored(weight) for weight in weights]
        self._last = torch.cat(self._views, 1)

    def __call__(self) -> Tensor:
        before, self._last = self._last, torch.cat(self._views, 1)
        return torch.sub(self._last, before, out=before)
