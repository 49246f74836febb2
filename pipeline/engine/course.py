"""What the loop is asked to do, and what it tells those who watch."""

from dataclasses import dataclass
from typing import Protocol

from ..config.schema import OptimizerConfig
from .network import Gradients
from .stack import Stack
from .state import State

TRAINING = "training"


@dataclass(frozen=True)
class Course:
    """A stretch of steps: training itself, or further steps on a copy of the final state.

    `name` keys its random streams. Without an optimizer the weights stay frozen.
    """

    name: str
    steps: int
    batch_size: int
    sampling: str = "iid"
    optimizer: OptimizerConfig | None = None
    stop_loss: float | None = None


class Obstacle(Exception):
    """Why a watcher does not apply to the model, found in the course of training."""


class Watcher:
    """The hooks that the loop calls. None may change the stack or the state.

    Stacks run in parallel threads, so a hook that gets one writes only to that stack's rows.
    """

    # Whether `observe` needs `gradients.examples`.
    needs_examples = False
    # Whether it takes an example's loss to be independent of the rest of its batch.
    per_example = False

    def prepare(self, stack: Stack, lr: float) -> None:
        """Called before each step's pass, which moves batch-norm statistics."""

    def observe(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        """Called for each update, at the weights before it: `stack.step` is 0, 1, 2 and so on.

        The next step may overwrite the tensors of `gradients`, other than its losses.
        """

    def flush(self, stack: Stack) -> None:
        """Called when a stack is put aside. Whatever `observe` held back must be written now."""

    def finish(self, stack: Stack) -> None:
        """Called once for each seed that did not diverge, at its last weights."""

    def meetings(self) -> list[int]:
        """The steps at which `meet` must see all seeds together."""
        return []

    def meet(self, state: State, step: int) -> None:
        """Called once every running seed has made `step` updates."""

    def conclude(self, state: State) -> None:
        """Called once every seed has ended."""

    def fail(self, error: BaseException, stack: Stack | None = None) -> None:
        """Called when the per-example gradients that it needs cannot be had, or do not exist."""
        raise error


class Control(Protocol):
    """The outside's hold on a run."""

    def pausing(self) -> bool:
        """Whether to write a checkpoint as soon as possible. Any thread may ask, at every step."""

    def paused(self) -> None:
        """Called after the checkpoint is written. It raises to stop the run."""

    def progress(self, stage: str, fraction: float) -> None: ...
