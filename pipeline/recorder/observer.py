"""MERGED: write this module's docstring."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ..builders.model import as_built
from ..builders.setup import Setup
from ..engine.attributes import ATTRIBUTE, changed, copy_module, outline
from ..engine.hardware import numerics, stack_size
from ..engine.network import Gradients, Network, Tensors
from ..engine.per_example import Block, Dense, Factored
from ..engine.rng import own_randomness
from ..engine.stack import Stack
from ..engine.state import State, in_layout
from ..probes.base import Probe, ScheduledProbe
from ..probes.driver import Guard
from ..support.errors import UserError
from .examples import plain
from .inputs import LoopSetup

# MERGED: Reading the tensors of a user's live model, which is never run or changed.


class LiveTensors:
    """Those weights, buffers and stored attributes of `model` that `network` knows by `names`."""

    def __init__(self, model: nn.Module, network: Network, names: Iterable[str]) -> None:
        self._model, self._network, self.names = model, network, list(names)
        layers = dict(model.named_modules(remove_duplicate=False))
        # A layer may replace a tensor, so only the layer is kept.
        self._holders = [
            (None, name) if name.startswith(ATTRIBUTE) else (layers[path], leaf)
            for name in self.names
            for path, _, leaf in [name.rpartition(".")]
        ]
        self._has_attributes = any(layer is None for layer, _ in self._holders)

    def read(self) -> list[Tensor]:
        """The tensors themselves, in the order of `names`."""
        stored = self._network.tensors_of(self._model)[1] if self._has_attributes else {}
        return [
            stored[name] if layer is None else getattr(layer, name) for layer, name in self._holders
        ]


def copied_tensors(
    model: nn.Module, network: Network, given: Mapping[str, Tensor] | None = None
) -> tuple[Tensors, Tensors]:
    """The weights and buffers of `model`, or of its state_dict `given`, as one seed's stack."""
    saved = model.state_dict().keys() if given is not None else ()
    groups: tuple[Tensors, Tensors] = {}, {}
    for group, templates in zip(groups, network.tensors_of(network.module), strict=True):
        values = LiveTensors(model, network, templates).read()
        for (name, like), value in zip(templates.items(), values, strict=True):
            if given is not None and name in saved:
                value = _earlier(given, name, value)
            group[name] = in_layout(name, value.detach().to(like)[None], network.traits)
    return groups


def unfollowed_change(model: nn.Module, first: dict[str, str], stack: Stack) -> str:
    """Why `stack`, a copy of the tensors of `model`, does not compute what `model` does, or "".

    `first` is the model's `outline` from when the stack's network was made.
    """
    stored = {name.removeprefix(ATTRIBUTE) for name in stack.buffers}
    paths = [path for path in changed(first, outline(model, False)) if path not in stored]
    if not paths:
        return ""
    part = stack.samples.train.part(slice(16))
    module = as_built(copy_module(model), x := part.inputs()[0])
    module.train(False)
    stack.seed_randomness("evaluation", stack.step)
    with torch.enable_grad():  # its forward pass may take gradients
        expected = module(x).detach()
    found = stack.outputs(part)[0]
    if not (found - expected).abs().max() > 1e-3 * expected.abs().max():
        return ""
    return (
        f"The loop changed the model's {paths[0].removesuffix('()')}, which the Recorder's copy "
        "does not follow. Keep what the loop changes in a buffer."
    )


def _earlier(given: Mapping[str, Tensor], name: str, live: Tensor) -> Tensor:
    if name not in given or given[name].shape != live.shape:
        raise UserError(
            f"`initial` has no tensor {name} of shape {tuple(live.shape)}. Give a copy of this "
            "model's state_dict() from before training."
        )
    if live.requires_grad and given[name].data_ptr() == live.data_ptr():
        raise UserError(
            "`initial` shares its memory with the model, so it holds the trained weights. Take "
            "copy.deepcopy(model.state_dict()) before training."
        )
    return given[name]


# MERGED: The probes that watch training, called for a user's loop as the engine's loop calls them.
# MERGED: A small net's pass costs little but its Python calls. So steps are held back, and the weights of
# MERGED: successive steps are stacked, as those of a run's seeds are, and share these calls.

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
        self.guards = {probe.name: Guard(probe) for probe in probes if probe.phase() is None}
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
                guard.on_seed_end(stack)
            guard.on_run_end(state)

    def rule_out(self, probes: Iterable[str], reason: str) -> None:
        """Do no more work for these probes."""
        for name in self.guards.keys() & probes:
            self.guards[name].obstacle = reason

    def _prepare(self, stack: Stack, lr: float) -> None:
        for guard in self.guards.values():
            guard.before_step(stack, lr)

    def _catch_up(self) -> None:
        if self._backlog is None or not any(guard.active for guard in self._stepwise):
            return
        try:
            for step, gradients in self._backlog.take(self._screen):
                self._empty.step = step.number
                for guard in self._stepwise:
                    guard.on_gradients(self._empty, gradients, step.rate)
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
