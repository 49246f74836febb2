"""The probes that watch training, called for a user's loop as the engine's loop calls them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..engine.numerics import numerics
from ..engine.stack import Stack
from ..engine.state import State
from ..own.randomness import own_randomness
from ..probes.base import Probe, ScheduledProbe
from ..run_setup import Setup
from .backlog import Backlog, Step
from .tensors import copied_tensors


class Watch:
    """It shows copies of the live `model` to those of `probes` that watch training."""

    def __init__(self, setup: Setup, model: nn.Module, probes: Sequence[Probe]) -> None:
        self._setup, self._model, network = setup, model, setup.network
        self.probes = [probe for probe in probes if probe.course() is None]
        for probe in self.probes:
            probe.start()
        # A copy, since a module that has run may keep activations, and then cannot be copied.
        network = network.copy()
        # For the hooks that read no weights, which are nearly all.
        seeds = [setup.config.first_seed]
        self._empty = Stack(torch.arange(1), seeds, 0, {}, {}, setup.samples, network)
        scheduled = [probe for probe in self.probes if isinstance(probe, ScheduledProbe)]
        self._due = {step for probe in scheduled for step in probe.steps}
        self._observing = [probe for probe in self.probes if probe not in scheduled]
        self._backlog = None
        if self._observing:
            examples = any(probe.needs_examples for probe in self._observing)
            self._backlog = Backlog(model, self.stack(0), setup.facts.batch_size, examples)

    def stack(self, step: int) -> Stack:
        """A copy of the model as it is now."""
        empty = self._empty
        tensors = copied_tensors(self._model, empty.network)
        return Stack(empty.rows, empty.seeds, step, *tensors, empty.samples, empty.network)

    def show(self, step: Step) -> None:
        """Before the step's update."""
        if step.number in self._due:
            with apart(self._setup):
                self._prepare(self.stack(step.number), step.rate)
        else:
            self._empty.step = step.number
            self._prepare(self._empty, step.rate)
        if self._backlog is not None:
            if not self._backlog.has_room(step):
                with apart(self._setup):
                    self._catch_up(self._backlog)
            self._backlog.add(step)

    def close(self, stack: Stack, state: State) -> None:
        """After the last update, within `apart`."""
        if self._backlog is not None:
            self._catch_up(self._backlog)
        for probe in self.probes:
            probe.flush(stack)
            if state.progress["closed"]:
                probe.finish(stack)
            probe.conclude(state)

    def _prepare(self, stack: Stack, rate: float) -> None:
        for probe in self.probes:
            probe.prepare(stack, rate)

    def _catch_up(self, backlog: Backlog) -> None:
        for step, gradients in backlog.take():
            self._empty.step = step.number
            for probe in self._observing:
                probe.observe(self._empty, gradients, step.rate)


@contextmanager
def apart(setup: Setup) -> Iterator[None]:
    """The engine's settings, with the caller's random state and modes restored afterwards."""
    with (
        own_randomness(setup.config.first_seed, setup.device),
        numerics(setup.device, setup.network.module, exact=not setup.traits.coupled),
        torch.autocast(setup.device.type, enabled=False),
        torch.no_grad(),
    ):
        yield
