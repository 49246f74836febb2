"""The training loop. It steps all seeds of a run and calls a callback, and knows no measure.

Each stack advances on its own to the next step at which all seeds must stand together: one that the
callback asks for, or a review, which ends the seeds that are done or have diverged.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from ...analysis.record import Outcome
from ...analysis.wording import seeds_named
from ..config.schema import OptimizerConfig
from ..support.errors import UserError
from ..support.importing import explain
from .custom_optimizer import CustomOptimizer, CustomUpdates, Instances
from .network import ExampleGradientsFailed, Gradients, Network, Tensors
from .optimizers import Optimizer, learning_rate
from .sampling import Samples, Split, epoch_order
from .stack import Stack
from .state import State, as_slice, as_stored, in_layout
from .step import RecordedPass, StepPass
from .threads import Workers

TRAINING = "training"
# Steps between two looks for diverged seeds, where no stopping rule sets the pace.
_REVIEW_EVERY = 100
# A seed has diverged once a batch's loss is not finite or is this many times its untrained loss.
_DIVERGENCE_FACTOR = 1e4
_MIXES = (
    "At step {} an example's output depended on the rest of its batch. The theorems do not cover "
    "such a model."
)


@dataclass(frozen=True)
class Phase:
    """A stretch of steps: training itself, or further steps on a copy of the final state.

    `name` keys its random streams. Without an optimizer the weights stay frozen. A `twin`
    repeats training from the start on other data, with the random streams of training.
    """

    name: str
    steps: int
    batch_size: int
    sampling: str = "iid"
    optimizer: OptimizerConfig | None = None
    stop_loss: float | None = None
    twin: str = ""
    # A limit on the seeds in a stack, for slow probes: a pause waits for the stacks under way.
    largest_stack: int | None = None
    # The user's optimizer, if `optimizer` names one.
    custom: CustomOptimizer | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        """Its name in messages, checkpoints and records."""
        return self.twin or self.name


class Obstacle(Exception):
    """Why a callback does not apply to the model, found in the phase of training."""


class Callback:
    """The hooks that the loop calls. None may change the stack or the state.

    Stacks run in parallel threads, so a hook that gets one writes only to that stack's rows.
    """

    # Whether `on_gradients` needs `gradients.examples`.
    needs_examples = False
    # Whether it takes an example's loss to be independent of the rest of its batch.
    per_example = False

    def before_step(self, stack: Stack, lr: float) -> None:
        """Called before each step's pass, which moves batch-norm statistics."""

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        """Called for each update, at the weights before it: `stack.step` is 0, 1, 2 and so on.

        The next step may overwrite the tensors of `gradients`, other than its losses.
        """

    def flush(self, stack: Stack) -> None:
        """Called when a stack stops stepping. What `on_gradients` buffered must be written now."""

    def on_seed_end(self, stack: Stack) -> None:
        """Called once for each seed that did not diverge, at its last weights."""

    def sync_steps(self) -> list[int]:
        """The steps at which `on_sync` must see all seeds together."""
        return []

    def on_sync(self, state: State, step: int) -> None:
        """Called once every running seed has made `step` updates."""

    def on_run_end(self, state: State) -> None:
        """Called once every seed has ended."""

    def fail(self, error: BaseException, stack: Stack | None = None) -> None:
        """Called when the per-example gradients that it needs cannot be had, or do not exist."""
        raise error


class Control(Protocol):
    """Lets the launcher ask for a checkpoint, and receive progress."""

    def pausing(self) -> bool:
        """Whether to write a checkpoint as soon as possible. Any thread may ask, at every step."""

    def paused(self) -> None:
        """Called after the checkpoint is written. It raises to stop the run."""

    def progress(self, phase: str, fraction: float, /) -> None: ...


class PassFailed(UserError):
    """The model, the loss or the optimizer raised an error for some seeds."""

    def __init__(self, phase: Phase, stack: Stack, error: Exception) -> None:
        why = str(error) if isinstance(error, UserError) else explain(error)
        super().__init__(
            f"At step {stack.step} of {phase.label}, {seeds_named(stack.seeds)} failed: {why}"
        )


@dataclass(frozen=True)
class Loop:
    """Runs `phase` on `state`, in place. It calls `checkpoint` when `control` asks for a pause."""

    phase: Phase
    state: State
    seeds: Sequence[int]
    samples: Samples
    callback: Callback
    workers: Workers
    control: Control
    checkpoint: Callable[[], None]

    def run(self) -> None:
        """Take the phase's steps, from wherever `state` stands."""
        phase, state = self.phase, self.state
        sync_steps = set(self.callback.sync_steps())
        pace = _REVIEW_EVERY if phase.stop_loss is None else self._steps_per_epoch
        stops = sorted(sync_steps | {phase.steps})
        instances = self._instances  # made here, before any thread asks for it
        self._close()
        while len(running := (state.outcome == Outcome.RUNNING).nonzero()[:, 0]):
            step = int(state.step[running].min())
            if 0 in sync_steps and not state.step.any():
                self._sync(0)
            if step < phase.steps:
                step = min(stops[bisect.bisect_right(stops, step)], (step // pace + 1) * pace)
                self._advance_all(running, step)
                if step in sync_steps:
                    self._sync(step)
            if step % pace == 0 or step == phase.steps:
                self.workers.map(self._review, self.workers.partition(running))
                self._close()
        if instances is not None and phase.label == TRAINING:  # further steps go on from these
            instances.save()
        self.callback.on_run_end(state)

    def set_loss_limits(self) -> None:
        """Record each seed's `loss_limit`, before training."""

        def measure(network: Network, rows: Tensor) -> None:
            with self._naming(stack := self._stack(network, rows)):
                self.state.progress["loss_limit"][rows] = loss_limit(stack)

        self.workers.map(measure, self.workers.partition(torch.arange(len(self.seeds))))

    def _advance(self, until: int, network: Network, rows: Tensor) -> None:
        """Step one stack to `until`, or until a pause is asked for."""
        if self.control.pausing():
            return
        phase, config, state, callback = self.phase, self.phase.optimizer, self.state, self.callback
        stack = self._stack(network, rows)
        index = as_slice(rows)
        # A moment such as `mean.0.weight` takes its weight's layout.
        moments = {
            name: in_layout(name.partition(".")[2], value[index].to(stack.device), network.traits)
            for name, value in state.optimizer.items()
        }
        peak_loss = state.progress["peak_loss"][rows].to(stack.device)
        optimizer = self._optimizer(stack, moments)
        lr, losses, recorded = 0.0, [], None
        # A user's optimizer may keep a step's gradients, which the next step would overwrite.
        if phase.custom is None and RecordedPass.suits(stack):
            recorded = RecordedPass(stack, phase.batch_size, phase.name)

        for batch in self._batches(stack, until):
            if config is not None:
                lr = learning_rate(config, stack.step, phase.steps, self._steps_per_epoch)
            callback.before_step(stack, lr)
            if network.traits.custom and stack.step == until - 1 and callback.per_example:
                self._check_independence(stack, batch)
            with self._naming(stack):
                step = recorded.on(batch) if recorded else StepPass.of(stack, batch, phase.name)
            gradients = self._gradients(step)
            losses.append(gradients.losses)
            callback.on_gradients(stack, gradients, lr)
            if optimizer is not None:
                with self._naming(stack):
                    optimizer.step(stack.step, lr, gradients, step.repeat)
            stack.step += 1
            del step, gradients  # so that the next step gets their memory, which is in the cache
            if len(losses) == _REVIEW_EVERY:
                peak_loss, losses = _peak(peak_loss, losses), []
            if self.control.pausing():
                break

        callback.flush(stack)
        kept = state.weights, state.buffers, state.optimizer, state.progress
        new = stack.weights, stack.buffers, moments, {"peak_loss": _peak(peak_loss, losses).float()}
        for tensors, values in zip(kept, new, strict=True):
            for name, value in values.items():
                tensors[name][index] = value.to(tensors[name].device)
        state.step[rows] = stack.step
        if self._instances is not None:
            self._instances.release(stack)

    def _batches(self, stack: Stack, until: int) -> Iterator[Split]:
        """Those of the stack's steps from its present one to `until`."""
        phase, train, steps = self.phase, stack.samples.train, self._steps_per_epoch
        size = phase.batch_size
        while stack.step < until:
            epoch, first = divmod(stack.step, steps)
            last = min(steps, first + until - stack.step)
            order = epoch_order(phase.name, phase.sampling, stack.seeds, epoch, len(train))
            yield from train.part(order[:, first * size : last * size]).batches(size)

    def _optimizer(self, stack: Stack, moments: Tensors) -> Optimizer | CustomUpdates | None:
        config, name = self.phase.optimizer, self.phase.name
        if config is None:
            return None
        if self._instances is None:
            return Optimizer(config, stack.weights, moments, name, stack.seeds)
        with self._naming(stack):
            own = self._instances.of(stack)
        return CustomUpdates(config, stack, own, name, self._instances.custom.draws)

    def _check_independence(self, stack: Stack, batch: Split) -> None:
        """A user's module may mix its examples only in large batches, or after a warm-up."""
        with self._naming(stack):
            mixes = stack.mixes_examples(batch)
        if mixes:
            self.callback.fail(Obstacle(_MIXES.format(stack.step)), stack)

    def _gradients(self, step: StepPass) -> Gradients:
        with self._naming(step.stack):
            try:
                # Asked at every step, since a probe that has failed needs them no longer.
                return step.gradients(self.callback.needs_examples)
            except ExampleGradientsFailed as error:
                failure = error
        self.callback.fail(failure.__cause__ or failure, step.stack)
        return failure.gradients

    def _advance_all(self, running: Tensor, until: int) -> None:
        steps = self.state.step
        while (steps[running] < until).any():
            # After a pause on another machine, a stack's seeds may stand at different steps.
            behind = [
                rows[steps[rows] == step]
                for rows in self.workers.partition(running)
                for step in steps[rows].unique()
                if step < until
            ]
            self.workers.map(partial(self._advance, until), behind)
            # No pause once all have arrived: a resumed run would skip that step's sync and review.
            if (steps[running] < until).any():
                self._pause_if_asked()

    def _review(self, network: Network, rows: Tensor) -> None:
        """Decide which seeds go on."""
        stack, progress = self._stack(network, rows), self.state.progress
        outcome = torch.full_like(rows, Outcome.RUNNING)
        if stack.step == self.phase.steps:
            outcome[:] = Outcome.COMPLETED
        if self.phase.stop_loss is not None:
            with self._naming(stack):
                loss = stack.losses(stack.samples.train).mean(1).cpu()
            outcome[loss <= self.phase.stop_loss] = Outcome.REACHED_LOSS
        peak = progress["peak_loss"][rows]
        if self.phase.name == TRAINING and (outcome != Outcome.RUNNING).any():
            # No batch will see what the last update did.
            with self._naming(stack):
                peak = peak.maximum(_sample_loss(stack))
        outcome[has_diverged(stack, peak, progress["loss_limit"][rows])] = Outcome.DIVERGED
        self.state.outcome[rows] = outcome

    def _close(self) -> None:
        """Show the callback the last weights of the seeds that have just ended."""
        state, closed = self.state, self.state.progress["closed"]
        ended = (state.outcome == Outcome.COMPLETED) | (state.outcome == Outcome.REACHED_LOSS)
        while (waiting := ended & ~closed).any():
            latest = (ended & (state.step == state.step[waiting].max())).nonzero()[:, 0]
            stacks = [rows[waiting[rows]] for rows in self.workers.partition(latest)]
            self.workers.map(self._finish, [rows for rows in stacks if len(rows)])
            self._pause_if_asked()
        done = state.step.double().where(state.outcome == Outcome.RUNNING, self.phase.steps)
        self.control.progress(self.phase.label, float(done.mean()) / max(1, self.phase.steps))
        self._pause_if_asked()

    def _finish(self, network: Network, rows: Tensor) -> None:
        if not self.control.pausing():
            self.callback.on_seed_end(self._stack(network, rows))
            self.state.progress["closed"][rows] = True

    def _sync(self, step: int) -> None:
        self.workers.call(partial(self.callback.on_sync, self.state, step))

    def _pause_if_asked(self) -> None:
        if self.control.pausing():
            if self._instances is not None:
                self._instances.save()
            self.checkpoint()
            self.control.paused()

    @contextmanager
    def _naming(self, stack: Stack) -> Iterator[None]:
        """Add the step and the seeds to an error of the model, the loss or the optimizer."""
        try:
            yield
        except Exception as error:
            raise PassFailed(self.phase, stack, error) from error

    def _stack(self, network: Network, rows: Tensor) -> Stack:
        stack = Stack.of(self.state, rows, self.seeds, self.samples, network)
        stack.helpers = self.workers.helpers
        return stack

    @cached_property
    def _instances(self) -> Instances | None:
        return None if self.phase.custom is None else Instances(self.phase.custom, self.state)

    @property
    def _steps_per_epoch(self) -> int:
        return len(self.samples.train) // self.phase.batch_size


def _peak(peak: Tensor, losses: list[Tensor]) -> Tensor:
    """(seeds,) the largest of `peak` and the means of the steps' (seeds, batch) losses."""
    return peak.maximum(torch.stack(losses).mean(2).abs().amax(0)) if losses else peak


def _sample_loss(stack: Stack) -> Tensor:
    """(seeds,) mean absolute losses on the first few training examples."""
    return stack.losses(stack.samples.train.part(slice(64))).abs().mean(1).float().cpu()


def loss_limit(stack: Stack) -> Tensor:
    """(seeds,) losses above which the stack's untrained seeds will count as diverged."""
    return _DIVERGENCE_FACTOR * _sample_loss(stack).clamp(min=1.0)


def has_diverged(stack: Stack, losses: Tensor, limits: Tensor) -> Tensor:
    """(seeds,) on the CPU: whether a loss is not below its limit, or a weight is not finite."""
    sums = [as_stored(weight).sum(1) for weight in stack.weights.values()]
    return ~((losses < limits) & torch.stack(sums).isfinite().all(0).cpu())
