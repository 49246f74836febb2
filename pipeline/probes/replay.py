"""Training some seeds again beside a record's own, for a probe that must see them all at once."""

import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..builders.setup import Setup
from ..config.schema import Config
from ..engine.loop import Callback, Loop
from ..engine.network import Tensors
from ..engine.state import State
from ..engine.threads import Workers


@dataclass
class _ListedSeeds(Config):
    """A config whose seeds need not be consecutive."""

    numbers: list[int] = field(default_factory=list)

    @property
    def seed_numbers(self) -> list[int]:  # type: ignore[override]
        return self.numbers


def with_seeds(setup: Setup, seeds: list[int]) -> Setup:
    """The setup of the same run for other seeds."""
    keys: dict[str, Any] = {"seeds": len(seeds), "first_seed": seeds[0], "numbers": seeds}
    return replace(setup, config=_ListedSeeds(**vars(setup.config) | keys))


class _Arrived(Exception):
    pass


class _Until(Callback):
    """A callback and a `Control`, which together stop a loop once it has made `step` updates."""

    def __init__(self) -> None:
        self.step, self.arrived = 0, False

    def sync_steps(self) -> list[int]:
        return [self.step]

    def on_sync(self, state: State, step: int) -> None:
        self.arrived = True

    def pausing(self) -> bool:
        return self.arrived

    def paused(self) -> None:
        raise _Arrived

    def progress(self, phase: str, fraction: float) -> None: ...


class Replay:
    """The training of `setup`, with no probes, which goes on only when it is told to."""

    def __init__(self, setup: Setup) -> None:
        phase, seeds = setup.training, setup.config.seed_numbers
        self.state, self._until = setup.initial_state(), _Until()
        limits = phase.largest_stack, phase.custom is not None
        workers = Workers(setup.network, len(seeds), phase.batch_size, setup.device, *limits)
        # A pause or an error ends a run without a word to its probes.
        self.close = weakref.finalize(self, workers.close)
        self._loop = Loop(
            phase, self.state, seeds, setup.samples, self._until, workers, self._until, lambda: None
        )

    def checkpointed(self) -> Tensors:
        """What a checkpoint must hold. With a custom optimizer, a resumed replay starts anew."""
        return {} if self._loop.phase.custom else self.state.flat()

    def advance(self, step: int) -> None:
        """Go on until every seed has made `step` updates, or has ended."""
        if step <= int(self.state.step.max()) and step < self._loop.phase.steps:
            return
        if not self.state.step.any():
            self._loop.set_loss_limits()
        self._until.step, self._until.arrived = step, False
        with suppress(_Arrived):
            self._loop.run()
