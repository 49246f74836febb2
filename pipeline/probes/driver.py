"""Keeping one probe's trouble from the training and from the other probes."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ...analysis.wording import seeds_named
from ..engine.loop import Callback, Obstacle
from ..engine.network import Gradients
from ..engine.stack import Stack
from ..engine.state import State
from ..support.errors import UserError
from ..support.importing import explain
from .base import Probe

log = logging.getLogger("gapscope")


class ProbesFailed(UserError):
    """The rest of the run's work is in its record."""


class Guard(Callback):
    """Passes the hooks on to a probe until one raises. `failure` then says what happened.

    A probe with an `obstacle` does not apply, and is not called either.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe, self.obstacle, self.failure = probe, "", ""
        self.error: BaseException | None = None

    @property
    def active(self) -> bool:
        return not (self.obstacle or self.failure)

    @property
    def needs_examples(self) -> bool:  # type: ignore[override]
        return self.active and self.probe.needs_examples

    @property
    def per_example(self) -> bool:  # type: ignore[override]
        return self.active and self.probe.per_example

    def start(self) -> None:
        self.obstacle = self._call(self.probe.obstacle) or ""
        self._call(self.probe.start)

    def before_step(self, stack: Stack, lr: float) -> None:
        self._call(self.probe.before_step, stack, lr)

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        self._call(self.probe.on_gradients, stack, gradients, lr)

    def flush(self, stack: Stack) -> None:
        self._call(self.probe.flush, stack)

    def on_seed_end(self, stack: Stack) -> None:
        self._call(self.probe.on_seed_end, stack)

    def sync_steps(self) -> list[int]:
        return self._call(self.probe.sync_steps) or []

    def on_sync(self, state: State, step: int) -> None:
        self._call(self.probe.on_sync, state, step)

    def on_run_end(self, state: State) -> None:
        self._call(self.probe.on_run_end, state)

    def fail(self, error: BaseException, stack: Stack | None = None) -> None:
        if self.active and isinstance(error, Obstacle):
            self.obstacle = str(error)
            log.info("The probe %s does not apply. %s", self.probe.name, error)
        elif self.active:
            where = f" for {seeds_named(stack.seeds)} at step {stack.step}" if stack else ""
            why = str(error) if isinstance(error, UserError) else explain(error)
            self.failure, self.error = f"The probe {self.probe.name} failed{where}: {why}", error
            log.error("%s", self.failure, exc_info=error)

    def _call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        if self.obstacle or self.failure:
            return None
        try:
            return hook(*arguments)
        except Exception as error:
            self.fail(error, next((each for each in arguments if isinstance(each, Stack)), None))
            return None


def raise_failures(guards: Sequence[Guard]) -> None:
    if failed := [guard for guard in guards if guard.failure]:
        raise ProbesFailed(" ".join(guard.failure for guard in failed)) from failed[0].error
