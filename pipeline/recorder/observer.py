"""Calling the probes' hooks for a user's loop, on copies of its model's tensors.

The live model is never run or changed. Probes that implement `on_gradients` need an extra pass at
every step, and a small net's pass costs little but its Python calls. So these probes see each step
late: the weights of successive steps wait in a backlog, and are then stacked, as those of a run's
seeds are, to share one pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ..builders.convention import convention_of
from ..builders.model import as_built
from ..builders.setup import Setup
from ..engine.attributes import ATTRIBUTE, changed, outline
from ..engine.hardware import numerics, stack_size
from ..engine.network import ExampleGradientsFailed, Gradients, Network, Tensors
from ..engine.per_example import Block, Dense, Factored
from ..engine.rng import fixed_seed
from ..engine.stack import Stack
from ..engine.state import State, in_layout
from ..probes.driver import ProbeSet
from ..support.errors import UserError
from .devices import Devices
from .examples import detached
from .inputs import LoopSetup

# The backlog holds no more steps than this, and no more values unless one step has more.
_MOST_STEPS = 64
_MOST_VALUES = 2**22


class Step:
    """One update. `x` and `y` are copies of the loop's batch, and `lr` is the optimizer's rate.

    `inputs` and `targets` are the examples whose labels count. The loop's gradient is `factor`
    times the mean of theirs.
    """

    def __init__(self, setup: LoopSetup, number: int, lr: float, x: Tensor, y: Tensor) -> None:
        self._setup, self.number, self.lr = setup, number, lr
        self.set_batch(x, y)

    def set_batch(self, x: Tensor, y: Tensor) -> None:
        loss, train = self._setup.loss, self._setup.samples.train
        self.x, self.y, self.inputs, self.targets = x, y, detached(x), y
        if not loss.is_plain:
            counted = loss.counted(y)
            self.inputs, self.targets = self.inputs[counted], y[counted]
        self.factor = loss.batch_factor(y) * len(self.targets)
        if not len(self.targets):  # no gradient, which any example gives at a factor of 0
            self.inputs, self.targets = train.pool[:1], train.labels[0, :1]

    @property
    def rate(self) -> float:
        """The learning rate on the mean loss of the examples that count."""
        return self.lr * self.factor


# Called with some steps and their (steps, ...) gradients, before the probes see them.
Screen = Callable[[list[Step], Gradients], None]


class Observer:
    """Starts `probes`, and calls their hooks with copies of the live `model`."""

    def __init__(
        self, setup: Setup, model: nn.Module, probes: ProbeSet, screen: Screen | None
    ) -> None:
        self._setup, self._model, self._probes, self._screen = setup, model, probes, screen
        # A stack without tensors, for the hooks that read none, which are nearly all.
        seeds, network = [setup.config.first_seed], setup.network.copy()
        self._empty = Stack(torch.arange(1), seeds, 0, {}, {}, setup.samples, network)
        probes.start()
        self._immediate = probes.only(lambda probe: not probe.implements("on_gradients"))
        self._delayed = probes.only(lambda probe: probe.implements("on_gradients"))
        self._reads_weights = any(probe.reads_weights for probe in self._delayed.active)

        first, batch = self.stack(0), setup.facts.batch_size
        values = sum(value.numel() for value in (first.weights | first.buffers).values())
        values += batch * first.samples.train.pool[0].numel()
        room = max(1, min(_MOST_STEPS, _MOST_VALUES // values)) if self._delayed.active else 0
        # As small on a GPU as on a CPU, since the user's training needs that memory.
        self._steps_per_pass = stack_size(network.traits, batch, torch.device("cpu"))
        # Transposing a linear map's weight pays off over many passes, and here it has one.
        layout = replace(network.traits, linear=frozenset())
        # The steps that the delayed probes have not seen, and the (room, ...) tensors before each.
        self._backlog: list[Step] = []
        self._held = _mapped(first, lambda n, v: in_layout(n, v.expand(room, *v.shape[1:]), layout))
        tensors = self._held.weights | self._held.buffers
        self._live = LiveTensors(model, network, tensors)
        self._slots = list(zip(*(value.unbind() for value in tensors.values()), strict=True))

    def stack(self, step: int) -> Stack:
        """A copy of the model as it is now."""
        weights, buffers = copied_tensors(self._model, self._empty.network)
        return replace(self._empty, step=step, weights=weights, buffers=buffers)

    def before_step(self, step: Step, lr: float) -> None:
        """`lr` is the rate on the mean loss of a full batch."""
        if any(probe.reads_weights_before(step.number) for probe in self._immediate.active):
            with isolated(self._setup):
                self._immediate.before_step(self.stack(step.number), lr)
        else:
            self._empty.step = step.number
            self._immediate.before_step(self._empty, lr)
        if not self._delayed.active:
            return
        # The newest step always waits, since its batch and its rate may change until its update.
        if len(self._backlog) == len(self._slots):
            with isolated(self._setup):
                self._catch_up()
        for slot, value in zip(self._slots[len(self._backlog)], self._live.read(), strict=True):
            slot.copy_(value.detach())
        self._backlog.append(step)

    def close(self, stack: Stack, state: State) -> None:
        """Call it after the last update, within `isolated`."""
        self._catch_up()
        self._probes.flush(stack)
        if state.progress["closed"]:
            self._probes.on_seed_end(stack)
        self._probes.on_run_end(state)

    def _catch_up(self) -> None:
        """Show the delayed probes the waiting steps in their order."""
        steps, self._backlog = self._backlog, []
        # Only batches of one size can be stacked.
        for _, group in groupby(range(len(steps)), lambda place: len(steps[place].inputs)):
            places = list(group)
            for start in places[:: self._steps_per_pass] if self._delayed.active else ():
                rows = slice(start, min(start + self._steps_per_pass, places[-1] + 1))
                self._empty.step = steps[start].number
                try:
                    self._show(steps[rows], rows)
                except Exception as error:  # of the pass that all the probes share
                    self._delayed.end(error, self._empty)

    def _show(self, steps: list[Step], rows: slice) -> None:
        # Copied before the pass, which may move the buffers.
        stacks = [self._held_stack(row) for row in range(rows.start, rows.stop)]
        gradients = self._pass(steps, _mapped(self._held, lambda name, value: value[rows]))
        if self._screen is not None:
            self._screen(steps, gradients)
        # For a batch larger than the model, the probes use the covariance instead.
        grams = len(steps[0].inputs) <= self._setup.traits.size
        by_step = _by_step(gradients, grams, self._reads_weights)
        for step, stack, found in zip(steps, stacks, by_step, strict=True):
            stack.step = step.number
            self._delayed.before_step(stack, step.rate)
            self._delayed.on_gradients(stack, found, step.rate)

    def _held_stack(self, row: int) -> Stack:
        """One step's tensors in the layout of the engine's loop, if a probe reads them."""
        if not self._reads_weights:
            return self._empty
        return _mapped(self._held, lambda n, v: in_layout(n, v[row, None], self._setup.traits))

    def _pass(self, steps: list[Step], held: Stack) -> Gradients:
        """The (steps, ...) gradients, or only the losses if no probe needs more."""
        network, examples = self._empty.network, self._delayed.needs_examples
        x = torch.stack([step.inputs for step in steps])
        y = torch.stack([step.targets for step in steps])
        self._empty.seed_randomness("training", steps[0].number)
        if not (examples or self._reads_weights):
            outputs = network.outputs(held.weights, held.buffers, x, training=True)
            return Gradients(network.losses(outputs, y), {}, None)
        try:
            return network.gradients(held.weights, held.buffers, x, y, examples)
        except ExampleGradientsFailed as failed:
            self._delayed.fail(failed.__cause__ or failed, self._empty)
            return failed.gradients


@contextmanager
def isolated(setup: Setup) -> Iterator[None]:
    """The engine's settings, with the caller's random state and modes restored afterwards."""
    with (
        fixed_seed(setup.config.first_seed, setup.device),
        numerics(setup.device, setup.network.module, exact=not setup.traits.coupled),
        torch.autocast(setup.device.type, enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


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
            if given is not None and (name in saved or name in given):
                value = _earlier(given, name, value)
            group[name] = in_layout(name, value.detach().to(like)[None], network.traits)
    return groups


def unfollowed_change(
    model: nn.Module, first: dict[str, str], stack: Stack, devices: Devices
) -> str:
    """Why `stack`, a copy of the tensors of `model`, does not compute what `model` does, or "".

    `first` is the model's `outline` from when the stack's network was made.
    """
    stored = {name.removeprefix(ATTRIBUTE) for name in stack.buffers}
    paths = [path for path in changed(first, outline(model, False)) if path not in stored]
    if not paths:
        return ""
    part = stack.samples.train.part(slice(16))
    module = as_built(devices.copy(model), x := part.inputs()[0])
    convention_of(stack.network.module).attach(module).train(False)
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
    if live.requires_grad and given[name].data_ptr() == live.data_ptr() != 0:
        raise UserError(
            "`initial` shares its memory with the model, so it holds the trained weights. Take "
            "copy.deepcopy(model.state_dict()) before training."
        )
    return given[name]


def _mapped(stack: Stack, change: Callable[[str, Tensor], Tensor]) -> Stack:
    weights = {name: change(name, value) for name, value in stack.weights.items()}
    buffers = {name: change(name, value) for name, value in stack.buffers.items()}
    return replace(stack, weights=weights, buffers=buffers)


def _by_step(stacked: Gradients, grams: bool, with_sums: bool) -> Iterator[Gradients]:
    """Each step's part, as one seed's. With `grams`, all Gram matrices come from one product."""
    if len(stacked.losses) == 1:
        yield stacked
        return
    sums = {name: stacked.sum(name).split(1) for name in stacked.sums if with_sums}
    blocks = {name: _split(block) for name, block in (stacked.examples or {}).items()}
    for name, block in (stacked.examples or {}).items() if grams else ():
        for part, gram in zip(blocks[name], block.gram.split(1), strict=True):
            part.known_gram = gram
    for row, losses in enumerate(stacked.losses.split(1)):
        examples = {name: each[row] for name, each in blocks.items()} or None
        totals = {name: each[row] for name, each in sums.items()}
        yield Gradients(losses, totals, examples, stacked.unused)


def _split(block: Block) -> list[Block]:
    if isinstance(block, Dense):
        return [Dense(values) for values in block.values.split(1)]
    pairs = zip(block.inputs.split(1), block.outputs.values.split(1), strict=True)
    return [Factored(inputs, Dense(outputs), block.positions) for inputs, outputs in pairs]
