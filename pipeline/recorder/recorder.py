"""MERGED: write this module's docstring."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...analysis.record import Outcome
from ...analysis.results import join_notes
from ...analysis.wording import listed
from ..builders.model import gradient_path
from ..builders.setup import Setup
from ..config.measures import PROBE_PREFIX, families_of
from ..config.schema import RecordedConfig, TrainConfig, absolute
from ..engine.attributes import outline
from ..engine.loop import loss_limit
from ..engine.rng import own_randomness
from ..engine.stack import Stack
from ..engine.state import State
from ..jobs.plan import probes_of
from ..store.job import Job
from ..support import importing
from ..support.errors import UserError
from ..support.files import digest
from ..support.importing import explain
from ..support.terminal import say
from .examples import LoopExamples, plain, read_examples
from .identity import layers_of, loop_code
from .inputs import (
    LoopSetup,
    base_config,
    batch_fault,
    check_arguments,
    columns,
    has_shape_of,
    loop_config,
    what_is_measured,
)
from .observer import Observer, Step, copied_tensors, isolated, unfollowed_change
from .optimizer import (
    OF_THE_WEIGHTS,
    assuming_the_steps,
    current_rate,
    find_obstacles,
    hyperparameters,
    moments,
    on_mean_loss,
)
from .provenance import Tally, without_copies
from .saving import (
    FAILURE,
    LOOP,
    FinishedLoop,
    about_of,
    check_study,
    join_study,
    probe_saved_loop,
    save_loop,
    with_seed,
)
from .steps import StepCheck

# MERGED: The probes, attached to a user's own training loop.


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
        check_arguments(out, optimizer, initial, epochs, batch_size, steps_per_epoch, seed)
        self._out, self._optimizer, given = absolute(out), optimizer, model
        self._model = model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        check_study(self._out)
        if measures is None:
            measures = ["information", "trajectory"] if epochs else ["norms", "flatness"]
        self._view, seed = columns(settings or {}), int(seed)
        device = next(model.parameters(), torch.zeros(())).device
        with own_randomness(seed, device), torch.inference_mode(False), torch.enable_grad():
            base = base_config(overrides, measures)
            importing.refresh()
            train = read_examples(train, "training", int(epochs or 1))
            default = base.train.batch_size if optimizer is None else None
            self._batch_size, batches = _epoch(train, batch_size, default)
            test = read_examples(test, "test")
            train = without_copies(train, test)
            found = what_is_measured(model, loss, optimizer, train, test, device)
            # The examples of a batch that count, on average.
            counted = min(self._batch_size, len(train)) * len(found.train) / len(train)
            training = TrainConfig(math.ceil(counted), int(epochs or 0), loss=found.loss.name)
            name = type(model).__name__
            config = loop_config(base, name, found.dataset, optimizer, training, seed, self._out)
        batches = int(steps_per_epoch or batches)
        self._setup = setup = LoopSetup(
            config, found.dataset, found.network, device, batches=batches, test_scale=found.scale
        )
        self._check: StepCheck | None = None
        with isolated(setup):
            config.obstacles, self._obstacles = find_obstacles(setup, optimizer)
            probes = [probe for probe in probes_of(setup) if probe.name not in self._obstacles]
            self._assuming = assuming_the_steps(setup, probes)
            if self._assuming and optimizer is not None:
                screened = any(p.needs_examples and p.phase() is None for p in probes)
                self._check = StepCheck(setup, model, optimizer, screened, given is not model)
            screen = self._check.screen if self._check else None
            self._observer = Observer(setup, model, probes, screen)
            self._initial = None
            if epochs or initial:
                self._initial = copied_tensors(model, setup.network, initial)
            self._loss_limit = float(loss_limit(self._observer.stack(0)))
        config.setting, self._outline = self._setting(loss), outline(model, False)
        self._tally, self._note = Tally(found.train, found.test, self._batch_size), found.note
        at_start(self._out, setup, found.note, self._obstacles)
        self._steps = self._updates = 0
        # Why it has not seen all of training, and whether that went on after the last planned step.
        self._unseen, self._overran = "", False
        # The latest step until its update, and its weights if its batch may have further parts.
        self._coming: Step | None = None
        self._part_weights: list[Tensor] | None = None
        self._peak_rate, self._finding = 0.0, ""
        self._started, self._finished = time.perf_counter(), False
        self._loop: FinishedLoop | None = None
        if epochs and optimizer is not None:
            self._hook = optimizer.register_step_post_hook(self._after_update)

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Show the probes the batch of the coming update, or a part of it, before that update."""
        setup = self._setup
        if self._loop is not None:
            raise UserError("This Recorder has finished. Make a new one for each seed.")
        # Copies, since a loop may overwrite its batch.
        x = torch.as_tensor(x).detach().to(setup.device, copy=True)
        y = plain(y).to(setup.device, copy=True)
        if fault := batch_fault(x, y, setup.dataset, self._batch_size):
            self._lose_track(fault)
            if has_shape_of(setup.dataset, x, y):
                self._count(Step.of(setup, self._steps, 0.0, x, y))
            return
        step = Step.of(setup, self._steps, current_rate(self._optimizer), x, y)
        is_part = self._extend(step)
        is_watched = not is_part and self._take_turn()
        self._count(step)
        if not is_watched:
            return
        self._coming, self._part_weights = step, None
        if len(x) < self._batch_size:
            self._part_weights = [weight.detach().clone() for weight in self._model.parameters()]
        if self._check is not None:
            self._check.open(step)
            self._rule_out(self._check.finding)
        self._peak_rate = max(self._peak_rate, step.lr)
        self._observer.before_step(step, step.lr * self._multiple())
        self._steps += 1

    def finish(self) -> None:
        """Measure the final weights, and add the record to the study.

        Whatever stops a probe, the weights and the other probes' outputs are saved.
        """
        if self._finished:
            return
        if self._setup.facts.steps and not self._steps and not self._has_moved():
            raise UserError(
                "The Recorder saw no step. Call recorder.observe(x, y) before each update, or "
                "leave out epochs for a model that is already trained."
            )
        with isolated(self._setup):
            self._loop = loop = self._loop or self._close()
            job = save_loop(loop)
            try:
                probe_saved_loop(loop, job)
            finally:
                run = join_study(self._out, job)
        self._finished = True
        at_end(self._out, loop, job, run)

    def _setting(self, loss: Any) -> str:
        """A hash of how the loop trains. What is measured of it does not count."""
        setup, model = self._setup, self._model
        config, facts = setup.config, setup.facts
        rules = [config.model, asdict(config.optimizer), asdict(config.train), self._view]
        sizes = [asdict(facts), setup.traits.shapes]
        code = [layers_of(model), layers_of(loss), loop_code(type(self), model, loss)]
        return digest([rules, sizes, bool(self._initial), hyperparameters(self._optimizer), code])

    def _extend(self, part: Step) -> bool:
        """Add `part` to the coming step's batch, if the loop is accumulating their gradients."""
        step, weights = self._coming, self._part_weights
        if step is None or weights is None or len(step.x) + len(part.x) > self._batch_size:
            return False
        if not all(map(torch.equal, weights, self._model.parameters())):  # updated by hand
            return False
        x, y = torch.cat([step.x, part.x]), torch.cat([step.y, part.y])
        vars(step).update(vars(Step.of(self._setup, step.number, part.lr, x, y)))
        return True

    def _after_update(self, optimizer: Optimizer, *arguments: object) -> None:
        self._updates += 1
        if (step := self._coming) is not None:
            step.lr, self._coming = current_rate(optimizer), None  # it may be set after `observe`
            self._peak_rate = max(self._peak_rate, step.lr)
        if self._check is not None:
            self._check.after_update()

    def _count(self, step: Step) -> None:
        if step.factor:
            self._tally.add(
                step.x if len(step.inputs) == len(step.x) else step.inputs, step.targets
            )

    def _take_turn(self) -> bool:
        """Whether the probes have room for another step."""
        facts = self._setup.facts
        if self._steps >= facts.steps:
            self._overran = True
            self._lose_track(
                f"The Recorder expects {facts.epochs} epochs of {facts.steps_per_epoch} steps, and "
                "the loop took more. Raise its epochs or steps_per_epoch: ending earlier is fine."
            )
            return False
        if missed := self._missed():
            self._lose_track(missed)
        elif self._steps == 0 and self._has_moved():
            self._lose_track(
                "The weights changed before the first recorder.observe(x, y). Call it before "
                "optimizer.step(), and make the Recorder after the weights are initialized."
            )
        return True

    def _lose_track(self, reason: str) -> None:
        """An error before training. Once that has started, it goes on without some probes."""
        if not (self._steps or self._updates):
            raise UserError(reason)
        self._unseen, self._coming = self._unseen or reason, None
        self._rule_out(reason)

    def _has_moved(self) -> bool:
        assert self._initial is not None
        weights = self._observer.stack(0).weights
        return not all(torch.equal(weights[name], self._initial[0][name]) for name in weights)

    def _missed(self) -> str:
        advice = "Call recorder.observe(x, y) before every optimizer.step()."
        if self._updates > self._steps:
            return (
                f"The optimizer made {self._updates} updates, but the Recorder saw only "
                f"{self._steps}. {advice}"
            )
        return ""

    def _rule_out(self, finding: str) -> None:
        """Give up the probes that assume plain steps, at the first sign that these are not."""
        if finding and self._assuming and not self._finding:
            self._finding = finding
            self._observer.rule_out(self._assuming, finding)
            if self._check is not None:
                self._check.stop(finding)
            of_steps(self._setup, self._assuming, finding)

    def _multiple(self) -> float:
        """The loop's gradient on a full batch, over that of the mean loss."""
        summed = self._setup.facts.batch_size if self._setup.loss.summed else 1
        return summed * (self._check.multiple if self._check else 1.0)

    def _close(self) -> FinishedLoop:
        setup, observer, check = self._setup, self._observer, self._check
        missed = self._unseen or self._missed()
        if setup.facts.steps:
            self._hook.remove()
            self._rule_out(missed or ("" if self._steps else "The Recorder saw no step."))
        if check is not None:
            check.close()
        stack = observer.stack(self._steps)
        state, losses = self._final_state(stack)
        observer.close(stack, state)
        seen = self._tally.provenance(complete=not missed)
        self._rule_out((check.finding if check else "") or seen.other_draws)
        obstacles = dict.fromkeys(self._assuming if self._finding else (), self._finding)
        note = self._note
        if self._overran:
            obstacles |= dict.fromkeys(observer.guards.keys() - OF_THE_WEIGHTS, missed)
            note = join_notes(note, f"Step {self._steps:,} stands for the loop's later last step.")
        obstacles |= self._obstacles
        if wrong := seen.leak or seen.other_set or self._unfollowed(stack):
            names = (probe.name for probe in probes_of(setup))
            obstacles = {name: wrong for name in names if not name.startswith(PROBE_PREFIX)}
            of_everything(setup, wrong)
        lr = self._peak_rate or current_rate(self._optimizer)
        return FinishedLoop(
            setup,
            self._view,
            self._initial,
            state,
            losses,
            observer.guards,
            on_mean_loss(setup.config.optimizer, self._optimizer, lr, self._multiple()),
            obstacles,
            note,
            time.perf_counter() - self._started,
        )

    def _unfollowed(self, stack: Stack) -> str:
        try:
            return unfollowed_change(self._model, self._outline, stack)
        except Exception as error:
            return f"The trained model could not be compared with its copy: {explain(error)}"

    def _final_state(self, stack: Stack) -> tuple[State, Tensor]:
        """The state to go on from, and the training examples' losses."""
        live = {n: p for n, p in self._model.named_parameters() if n in stack.weights}
        averages = moments(self._optimizer, self._setup.config.optimizer, live, self._multiple())
        state = State.at_start(stack.weights, stack.buffers, averages)
        sound = all(weight.isfinite().all() for weight in stack.weights.values())
        try:
            losses = stack.losses(stack.samples.train)
            sound = sound and bool(losses.mean().abs() < self._loss_limit)
        except Exception as error:  # the weights are still worth saving
            losses = torch.zeros(0)
            self._observer.guards["gap"].fail(error, stack)
        state.step[:] = self._steps
        state.outcome[:] = Outcome.COMPLETED if sound else Outcome.DIVERGED
        state.progress["closed"][:] = sound
        state.progress["loss_limit"][:] = self._loss_limit
        return state, losses


def _epoch(train: LoopExamples, given: int | None, default: int | None) -> tuple[int, int]:
    """The size of a full batch, and the updates in an epoch."""
    size = given or train.batch_size or default
    if size is None:
        raise UserError(
            "The Recorder needs the loop's batch_size. Give it, or give the DataLoader."
        )
    if train.batches and train.batch_size:  # several of the loader's batches may make one update
        return int(size), math.ceil(train.batches / max(1, size // train.batch_size))
    return int(size), math.ceil((len(train) + train.repeats) / size)


# MERGED: What a Recorder tells its user.

_said: set[tuple[Path, str]] = set()


def at_start(out: Path, setup: Setup, note: str, obstacles: Mapping[str, str]) -> None:
    """Say what does not apply, once for each study. `obstacles` are those of single probes."""
    notices = [
        f"The family {family.name} does not apply. {reason}"
        for family in families_of(setup.config)
        if (reason := family.obstacle(setup.facts))
    ]
    notices += [f"A part of trajectory does not apply. {each}" for each in obstacles.values()]
    if setup.facts.steps and not setup.traits.coupled and setup.traits.examples == "loop":
        notices.append(gradient_path(setup.traits))
    for notice in filter(None, [note, *notices]):
        if (out, notice) not in _said:
            _said.add((out, notice))
            say(notice)


def of_steps(setup: Setup, probes: Collection[str], finding: str) -> None:
    families = [
        family.name
        for family in families_of(setup.config)
        if not family.obstacle(setup.facts) and set(family.probes(setup.facts)) & set(probes)
    ]
    say(
        f"Seed {setup.config.first_seed}: {finding} So the measures of {listed(families)} that "
        "assume plain steps do not apply."
    )


def of_everything(setup: Setup, finding: str) -> None:
    say(f"Seed {setup.config.first_seed} is saved, but has no gap or measure. {finding}")


def at_end(out: Path, loop: FinishedLoop, job: Job, run: Job) -> None:
    """Name a seed that failed, or that did not become the next seed of its run."""
    seed, config = job.config.first_seed, cast(RecordedConfig, run.config)
    if not loop.final.progress["closed"]:
        say(f"Seed {seed} diverged.")
    for key in job.probes.values():
        if reason := (about_of(job.folder.probe(key)) or {}).get(FAILURE):
            say(f"{with_seed(seed, reason)} The rest of its record is saved.")
    if (first := config.numbers[config.loops.index(job.id)]) != seed:
        say(
            f"Seed {seed} trained the very network of seed {first}, so it adds nothing to {out}. "
            "The Recorder's seed does not seed your loop: call torch.manual_seed with it."
        )
    elif run.view[LOOP] > 1 and config.seeds == 1:
        say(
            f"{out} has another loop with these settings, so this one is {LOOP}={run.view[LOOP]}. "
            "It differs in its code or its measures, or repeats a seed with another result. Give "
            "`settings` or `seed` to say how."
        )
