"""What all probes share."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..engine.course import Course, Watcher
from ..engine.network import Tensors
from ..engine.stack import Stack
from ..run_setup import Setup


@dataclass(frozen=True)
class Slot:
    """One of a probe's arrays for each seed. Until it is written it holds `fill`."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64
    fill: float = math.nan


class Probe(Watcher):
    """A watcher that writes arrays into the record.

    All its state is in `arrays`, which become its output, and `scratch`; both go into checkpoints.
    Its random draws come from `streams`. The constructor must be cheap: planning a sweep calls it.
    """

    name: ClassVar[str]
    # Raise it when the output changes, so that old outputs are not taken for new ones.
    version: ClassVar[int] = 1

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.arrays: Tensors = {}
        self.scratch: Tensors = {}

    def settings(self) -> dict[str, Any]:
        """Everything that its output depends on, other than the run itself."""
        own = getattr(self.setup.config.probes, self.name, None)
        return {} if own is None else asdict(own)

    def course(self) -> Course | None:
        """The steps that it watches on a copy of the final state, or None to watch training.

        Probes whose courses differ only in length share one, as long as the longest.
        """
        return None

    def obstacle(self) -> str | None:
        """Why it cannot measure this model, if that shows before training. Its rows then say so."""
        return None

    def slots(self) -> dict[str, Slot]:
        """Its arrays that have the seeds as their first axis."""
        return {}

    def shared(self) -> dict[str, Tensor | Slot]:
        """Its other arrays, such as its schedule. They are stored as `shared.NAME`."""
        return {}

    def size(self) -> int:
        """The bytes of its output."""

        def of(array: Tensor | Slot) -> int:
            return math.prod(array.shape) * array.dtype.itemsize

        own = sum(map(of, self.slots().values())) * self.setup.config.seeds
        return own + sum(map(of, self.shared().values()))

    def start(self) -> None:
        """Allocate `arrays` and `scratch`, on the CPU."""
        seeds = self.setup.config.seeds
        for name, slot in self.slots().items():
            self.arrays[name] = torch.full((seeds, *slot.shape), slot.fill, dtype=slot.dtype)
        for name, array in self.shared().items():
            if isinstance(array, Slot):
                array = torch.full(array.shape, array.fill, dtype=array.dtype)
            self.arrays[f"shared.{name}"] = array

    def write(self, name: str, rows: Tensor, values: Tensor, at: int | slice | None = None) -> None:
        """Store the values of some seeds, whole or at a place on the array's second axis."""
        array = self.arrays[name]
        values = values.detach().to("cpu", array.dtype)
        if at is None:
            array[rows] = values
        else:
            array[rows, at] = values[:, None] if isinstance(at, slice) else values


class FinalProbe(Probe):
    """A probe of each seed's last weights."""

    def measure(self, stack: Stack) -> Tensors:
        """A (seeds, ...) value for each slot."""
        raise NotImplementedError

    def course(self) -> Course:
        return Course(self.name, 0, self.setup.config.train.batch_size)

    def finish(self, stack: Stack) -> None:
        if stack.helpers is None:
            self._record(stack)
        else:
            values = len(stack.samples.train) * stack.network.traits.activations
            stack.in_groups(self._record, list(range(len(stack.seeds))), values)

    def _record(self, stack: Stack) -> None:
        for name, values in self.measure(stack).items():
            self.write(name, stack.rows, values)


class ScheduledProbe(Probe):
    """A probe of the weights at some steps of training. Its slots' first axis is `steps`.

    A seed that stops early keeps its last value at the later steps.
    """

    def __init__(self, setup: Setup, steps: list[int]) -> None:
        super().__init__(setup)
        self.steps = steps
        self._places = {step: place for place, step in enumerate(steps)}

    def measure(self, stack: Stack) -> Tensors:
        """A (seeds, ...) value for each slot, without the axis of steps."""
        raise NotImplementedError

    def shared(self) -> dict[str, Tensor | Slot]:
        return {"steps": torch.tensor(self.steps)}

    def prepare(self, stack: Stack, lr: float) -> None:
        if stack.step in self._places:
            self.record(stack, self._places[stack.step])

    def finish(self, stack: Stack) -> None:
        self.record(stack, slice(int(np.searchsorted(self.steps, stack.step)), None))

    def record(self, stack: Stack, at: int | slice) -> None:
        for name, values in self.measure(stack).items():
            self.write(name, stack.rows, values, at)


def spaced_steps(last: int, points: int, power: float | None) -> list[int]:
    """`points` distinct steps from 0 to `last`, or all of them if there are no more.

    They are spaced as a power of their rank, or geometrically if `power` is None: training changes
    fastest at its start.
    """
    if points > last:
        return list(range(last + 1))
    ranks = np.arange(max(2, points))
    if power is None:
        ideal = (last + 1.0) ** (ranks / ranks[-1]) - 1
    else:
        ideal = last * (ranks / ranks[-1]) ** power
    return np.maximum(np.rint(ideal).astype(int), ranks).tolist()
