"""The probes, attached to a user's own training loop."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..config.schema import TrainConfig
from ..data.config import absolute
from ..engine.loop import loss_limit
from ..engine.stack import Stack
from ..engine.state import State
from ..errors import UserError
from ..outcome import Outcome
from ..own import importing
from ..own.losses import ExampleLoss
from ..own.randomness import own_randomness
from ..planning import probe_key, probes_of
from ..store.files import digest
from ..terminal import say
from . import optimizer as loop_optimizer
from .arguments import check_arguments, check_batch, columns
from .backlog import Step
from .examples import plain, read_examples
from .identity import loop_code
from .inputs import LoopSetup, base_config, loop_config, network_and_dataset
from .joining import LOOP, join_study
from .observer import Watch, apart
from .obstacles import announce, obstacles
from .saving import FinishedLoop, write_record
from .tensors import copied_tensors


class Recorder:
    """Measures one seed of a user's own training into the study `out`. See docs/recorder.md.

    Call `observe(x, y)` before each `optimizer.step()`, and `finish()` after the last. Without
    `epochs` the model counts as trained, and `initial` may give its first `state_dict`. All work is
    done on copies, so training goes exactly as it would without the Recorder.
    """

    def __init__(
        self,
        out: str | Path,
        model: nn.Module,
        loss: Callable[..., Tensor],
        train: Any,
        test: Any,
        optimizer: Optimizer | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        measures: Sequence[str] | None = None,
        initial: Mapping[str, Tensor] | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        self._out, self._optimizer = absolute(out), optimizer
        self._model = model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        if isinstance(train, DataLoader):
            batch_size = batch_size or getattr(train.batch_sampler, "batch_size", None)
        check_arguments(optimizer, initial, epochs, batch_size, steps_per_epoch, seed)
        if measures is None:
            measures = ["information", "trajectory"] if epochs else ["norms", "flatness"]
        self._view, seed = columns(settings or {}), int(seed)
        device = next(model.parameters(), torch.zeros(())).device
        with own_randomness(seed, device), torch.enable_grad():
            base = base_config(overrides, measures)
            importing.refresh()
            parts = read_examples(train, "training"), read_examples(test, "test")
            network, dataset = network_and_dataset(model, loss, optimizer, *parts, device)
            size, example_loss = len(dataset.x), network.loss
            assert isinstance(example_loss, ExampleLoss)
            batch_size = min(int(batch_size or base.train.batch_size), size)
            training = TrainConfig(batch_size, int(epochs or 0), loss=example_loss.name)
            name = type(model).__name__
            config = loop_config(base, name, dataset, optimizer, training, seed, self._out)
        batches = len(train) if isinstance(train, DataLoader) else -(-size // batch_size)
        self._setup = setup = LoopSetup(
            config, dataset, network, device, batches=int(steps_per_epoch or batches)
        )
        with apart(setup):
            config.obstacles = obstacles(setup, optimizer)
            probes = probes_of(setup)
            self._watch = Watch(setup, model, probes)
            self._initial = copied_tensors(model, network, initial) if epochs or initial else None
            stack = self._watch.stack(0)
            self._loss_limit = float(loss_limit(stack))
            summed = example_loss.summed
        # Adam and its kin take the same step for a multiple of the loss.
        self._rate_grows_with_batch = summed and isinstance(optimizer, torch.optim.SGD)
        caller = inspect.currentframe().f_back.f_globals  # type: ignore[union-attr]
        config.setting = digest(
            [
                [asdict(replace(config, first_seed=0, numbers=[], store="")), self._view],
                [asdict(setup.facts), network.traits.shapes, bool(self._initial)],
                [loop_optimizer.hyperparameters(optimizer), loop_code(caller, model, loss)],
                [probe_key(probe) for probe in probes],
            ]
        )
        announce(self._out, setup)
        self._step = self._updates = 0
        self._peak_rate, self._had_smaller_batch = 0.0, False
        self._started, self._finished = time.perf_counter(), False
        if epochs and optimizer is not None:
            self._hook = optimizer.register_step_post_hook(self._count_update)

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Show the probes the batch of the coming update, at the weights before it."""
        setup, batch_size = self._setup, self._setup.facts.batch_size
        x, y = plain(x), plain(y)
        self._check_turn()
        check_batch(x, y, setup.dataset, batch_size)
        size = x.shape[0]
        self._peak_rate = max(self._peak_rate, full_rate := self._rate(batch_size))
        self._had_smaller_batch |= size < batch_size
        if size == 1:  # one example has no covariance, so it gets a companion
            other = [self._step % len(setup.dataset.x)]
            x = torch.cat([x, setup.dataset.x[other].to(x.device)])
            y = torch.cat([y, setup.dataset.y[other].to(y.device)])
        rate = full_rate if size == batch_size else self._rate(size)
        self._watch.show(Step(self._step, rate, x, y))
        self._step += 1

    def finish(self) -> None:
        """Measure the final weights, and add the record to the study."""
        if self._finished:
            return
        if self._setup.facts.steps and not self._step:
            raise UserError(
                "The Recorder saw no step. Call recorder.observe(x, y) before each update, or "
                "leave out epochs for a model that is already trained."
            )
        self._check_nothing_missed()
        with apart(self._setup):
            stack = self._watch.stack(self._step)
            state = self._final_state(stack)
            self._watch.close(stack, state)
            loop = FinishedLoop(
                self._setup,
                self._view,
                self._initial,
                state,
                self._watch.probes,
                self._peak_rate or self._rate(self._setup.facts.batch_size),
                self._had_smaller_batch,
                time.perf_counter() - self._started,
            )
            job = write_record(loop)
        run = join_study(self._out, job)
        self._finished = True
        if self._setup.facts.steps:
            self._hook.remove()
        if run.view[LOOP] > 1 and run.config.seeds == 1:
            say(
                f"{self._out} has another loop with these settings, so this one is {LOOP}="
                f"{run.view[LOOP]}. Give `settings` or `seed` to say how they differ."
            )

    def _final_state(self, stack: Stack) -> State:
        optimizer, moments = self._optimizer, {}
        if optimizer is not None and not loop_optimizer.cannot_continue(optimizer):
            live = {n: p for n, p in self._model.named_parameters() if n in stack.weights}
            moments = loop_optimizer.moments(optimizer, self._setup.config.optimizer, live)
        state = State.at_start(stack.weights, stack.buffers, moments)
        sound = all(weight.isfinite().all() for weight in stack.weights.values())
        sound = sound and bool(stack.losses(stack.samples.train).mean().abs() < self._loss_limit)
        state.step[:] = self._step
        state.outcome[:] = Outcome.COMPLETED if sound else Outcome.DIVERGED
        state.progress["closed"][:] = sound
        state.progress["loss_limit"][:] = self._loss_limit
        return state

    def _count_update(self, *step: object) -> None:
        self._updates += 1

    def _check_nothing_missed(self) -> None:
        if self._updates > self._step:
            raise UserError(
                f"The optimizer has made {self._updates} updates, but the Recorder saw only "
                f"{self._step}, so its sums would be too small. Call recorder.observe(x, y) before "
                "every optimizer.step()."
            )

    def _check_turn(self) -> None:
        facts = self._setup.facts
        if self._finished:
            raise UserError("This Recorder has finished. Make a new one for each seed.")
        if self._step >= facts.steps:
            raise UserError(
                f"The Recorder expects {facts.epochs} epochs of {facts.steps_per_epoch} steps, and "
                f"this is step {self._step + 1}. Raise its epochs or steps_per_epoch: ending "
                "earlier is fine."
            )
        if self._step == 0 and self._initial:
            weights = self._watch.stack(0).weights
            if not all(torch.equal(weights[name], self._initial[0][name]) for name in weights):
                raise UserError(
                    "The weights changed before the first recorder.observe(x, y). Call it before "
                    "optimizer.step(), and make the Recorder after the weights are initialized."
                )
        self._check_nothing_missed()

    def _rate(self, batch: int) -> float:
        """The learning rate on the batch's mean loss."""
        rate = 0.0 if self._optimizer is None else loop_optimizer.current_rate(self._optimizer)
        return rate * batch if self._rate_grows_with_batch else rate
