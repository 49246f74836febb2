"""The probes that watch training, called for a user's loop as the engine's loop calls them.

A small net's pass costs little but its Python calls. So steps are held back, and the weights of
successive steps are stacked, as those of a run's seeds are, and share these calls.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ..engine.blocks import Block, Dense, Factored
from ..engine.memory import stack_size
from ..engine.network import Gradients, Tensors
from ..engine.numerics import numerics
from ..engine.stack import Stack
from ..engine.state import State, in_layout
from ..own.randomness import own_randomness
from ..probes.base import Probe, ScheduledProbe
from ..probes.guard import Guard
from ..run_setup import Setup
from .examples import plain
from .inputs import LoopSetup
from .tensors import LiveTensors, copied_tensors

_MOST_STEPS = 64
_MOST_VALUES = 2**22


@dataclass
class Step:
    """One update. `x` and `y` are copies of the loop's batch, and `lr` is the optimizer's rate.

    `inputs` and `targets` are the examples whose labels count. The loop's gradient is `factor`
    times the mean of theirs.
    """

    number: int
    lr: float
    x: Tensor
    y: Tensor
    inputs: Tensor
    targets: Tensor
    factor: float

    @classmethod
    def of(cls, setup: LoopSetup, number: int, lr: float, x: Tensor, y: Tensor) -> "Step":
        inputs, targets = plain(x), y
        if not setup.loss.is_plain:
            counted = setup.loss.counted(y)
            inputs, targets = inputs[counted], y[counted]
        factor = setup.loss.batch_factor(y) * len(targets)
        if not len(targets):  # the step has no gradient, which any example gives at a factor of 0
            inputs, targets = setup.samples.train.pool[:1], setup.samples.train.labels[0, :1]
        return cls(number, lr, x, y, inputs, targets, factor)

    @property
    def rate(self) -> float:
        """The learning rate on the mean loss of the examples that count."""
        return self.lr * self.factor


# It is shown some steps with their (steps, ...) gradients, before the probes are.
Screen = Callable[[list[Step], Gradients], None]


class Observer:
    """It shows copies of the live `model` to those of `probes` that watch training.

    Their `guards` keep a probe's exception from the loop.
    """

    def __init__(
        self, setup: Setup, model: nn.Module, probes: Sequence[Probe], screen: Screen | None
    ) -> None:
        self._setup, self._model, self._screen = setup, model, screen
        self.guards = {probe.name: Guard(probe) for probe in probes if probe.course() is None}
        # For the hooks that read no weights, which are nearly all.
        seeds, network = [setup.config.first_seed], setup.network.copy()
        self._empty = Stack(torch.arange(1), seeds, 0, {}, {}, setup.samples, network)
        # By step, the guards of the scheduled probes that are due, and those that see every step.
        self._due: dict[int, list[Guard]] = {}
        self._stepwise: list[Guard] = []
        for guard in self.guards.values():
            guard.start()
            if isinstance(guard.probe, ScheduledProbe):
                for step in guard.probe.steps:
                    self._due.setdefault(step, []).append(guard)
            else:
                self._stepwise.append(guard)
        self._backlog: _Backlog | None = None
        if self._stepwise:
            examples = any(guard.needs_examples for guard in self._stepwise)
            self._backlog = _Backlog(model, self.stack(0), setup.facts.batch_size, examples)

    def stack(self, step: int) -> Stack:
        """A copy of the model as it is now."""
        empty = self._empty
        tensors = copied_tensors(self._model, empty.network)
        return Stack(empty.rows, empty.seeds, step, *tensors, empty.samples, empty.network)

    def before_step(self, step: Step, lr: float) -> None:
        """`lr` is the rate on the mean loss of a full batch."""
        if any(guard.active for guard in self._due.get(step.number, ())):
            with isolated(self._setup):
                self._prepare(self.stack(step.number), lr)
        else:
            self._empty.step = step.number
            self._prepare(self._empty, lr)
        if self._backlog is not None and any(guard.active for guard in self._stepwise):
            if self._backlog.is_full():
                with isolated(self._setup):
                    self._catch_up()
            self._backlog.add(step)

    def close(self, stack: Stack, state: State) -> None:
        """After the last update, within `isolated`."""
        self._catch_up()
        for guard in self.guards.values():
            guard.flush(stack)
            if state.progress["closed"]:
                guard.finish(stack)
            guard.conclude(state)

    def rule_out(self, probes: Iterable[str], reason: str) -> None:
        """Do no more work for these probes."""
        for name in self.guards.keys() & probes:
            self.guards[name].obstacle = reason

    def _prepare(self, stack: Stack, lr: float) -> None:
        for guard in self.guards.values():
            guard.prepare(stack, lr)

    def _catch_up(self) -> None:
        if self._backlog is None or not any(guard.active for guard in self._stepwise):
            return
        try:
            for step, gradients in self._backlog.take(self._screen):
                self._empty.step = step.number
                for guard in self._stepwise:
                    guard.observe(self._empty, gradients, step.rate)
        except Exception as error:  # the pass that they share
            for guard in self._stepwise:
                guard.fail(error, self._empty)


@contextmanager
def isolated(setup: Setup) -> Iterator[None]:
    """The engine's settings, with the caller's random state and modes restored afterwards."""
    with (
        own_randomness(setup.config.first_seed, setup.device),
        numerics(setup.device, setup.network.module, exact=not setup.traits.coupled),
        torch.autocast(setup.device.type, enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


class _Backlog:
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
        self._live = LiveTensors(model, first.network, tensors)
        self._slots = list(zip(*(value.unbind() for value in tensors.values()), strict=True))
        self._steps: list[Step] = []

    def is_full(self) -> bool:
        return len(self._steps) == len(self._slots)

    def add(self, step: Step) -> None:
        """Copy the model's tensors as they are now."""
        for slot, value in zip(self._slots[len(self._steps)], self._live.read(), strict=True):
            slot.copy_(value.detach())
        self._steps.append(step)

    def take(self, screen: Screen | None) -> Iterator[tuple[Step, Gradients]]:
        """Give up the steps in their order, each with the gradients of a stack of one seed."""
        held, self._steps = self._steps, []
        # Only batches of one size stack.
        for size, group in groupby(range(len(held)), lambda place: len(held[place].inputs)):
            places = list(group)
            for start in places[:: self._stacked]:
                rows = slice(start, min(start + self._stacked, places[-1] + 1))
                steps = held[rows]
                found = self._pass(steps, _rows(self._weights, rows), _rows(self._buffers, rows))
                if screen is not None:
                    screen(steps, found)
                # For a batch larger than the model, the probes use the covariance instead.
                grams = size <= self._first.network.traits.size
                yield from zip(steps, _one_by_one(found, grams), strict=True)

    def _pass(self, steps: list[Step], weights: Tensors, buffers: Tensors) -> Gradients:
        """The user's optimizer makes the update, so no pass is taken for `sums` alone."""
        network = self._first.network
        x = torch.stack([step.inputs for step in steps])
        y = torch.stack([step.targets for step in steps])
        self._first.seed_randomness("training", steps[0].number)
        if self._examples and network.traits.examples == "batch":
            return network.gradients(weights, buffers, x, y, examples=True)
        # A training pass may move the buffers, and the examples must meet them as the step did.
        moving = {name: value.clone() for name, value in buffers.items()}
        losses = network.losses(network.outputs(weights, moving, x, training=True), y)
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
