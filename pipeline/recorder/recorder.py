"""`Recorder`: follows a user's training loop, and decides which probes can be trusted with it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...analysis.families import ALWAYS
from ...analysis.record import Outcome
from ...analysis.results import join_notes
from ...analysis.wording import listed
from ..builders.model import gradient_path
from ..config.measures import PROBE_PREFIX, families_of
from ..config.schema import RecordedConfig, TrainConfig, absolute, hashed_fields
from ..engine.attributes import outline
from ..engine.loop import has_diverged, loss_limit
from ..engine.rng import fixed_seed
from ..engine.stack import Stack
from ..engine.state import State
from ..jobs.limits import check_free_disk, check_probe_sizes
from ..jobs.plan import obstacle_notices, probes_of
from ..probes.along_training import disk_bytes
from ..probes.driver import ProbeSet
from ..support import importing
from ..support.errors import UserError
from ..support.files import digest
from ..support.importing import explain
from ..support.terminal import say
from .devices import Devices
from .examples import read_examples
from .identity import layers_of, loop_code
from .inputs import LoopSetup, base_config, check_arguments, columns, epoch_sizes
from .observer import Observer, Step, copied_tensors, isolated, unfollowed_change
from .obstacles import find_obstacles
from .optimizer import LoopOptimizer, current_rate, hyperparameters, moments, on_mean_loss
from .provenance import Tally, without_copies
from .saving import FinishedLoop, check_study, save
from .step_weights import loop_weights
from .steps import StepCheck

# The notices that this process has given, with their studies, so that later seeds do not repeat.
_said: set[tuple[Path, str]] = set()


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
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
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
        counts = {"epochs": epochs, "batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
        check_arguments(out, initial, seed, **counts)
        self._out, compiled = absolute(out), hasattr(model, "_orig_mod")
        self._model = model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        has_optimizer = bool(epochs) or optimizer is not None
        self._optimizer = joint = LoopOptimizer(optimizer, model) if has_optimizer else None
        check_study(self._out)
        self._view, seed = columns(settings or {}), int(seed)
        self._devices = devices = Devices.of(model)
        with (
            devices.working(),
            fixed_seed(seed, devices.measuring),
            devices.kept_generator(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            base = base_config(overrides, measures, watched=bool(epochs))
            importing.refresh()
            with devices.as_in_loop():
                train = read_examples(train, "training", int(epochs or 1))
                test = read_examples(test, "test")
            train = replace(train, added=devices.as_in_loop()(train.added))
            default = base.train.batch_size if joint is None else None
            self._batch_size, batches = epoch_sizes(train, batch_size, default)
            train = without_copies(train, test)
            training = TrainConfig(self._batch_size, int(epochs or 0))
            base = replace(base, train=training, first_seed=seed, store=str(self._out / "runs"))
            setup = LoopSetup.from_module(
                model, loss, joint, train, test, base, int(steps_per_epoch or batches), devices
            )
        config = cast(RecordedConfig, setup.config)
        with devices.working(), isolated(setup):
            if epochs or initial:
                start = copied_tensors(model, setup.network, initial)
                unknown = tuple(name for name in start[1] if initial and name not in initial)
                setup = replace(setup, initial=start, unknown_at_start=unknown)
            self._setup = setup
            config.obstacles, of_probes = find_obstacles(setup, joint)
            probes = probes_of(setup)
            possible = [probe for probe in probes if probe.name not in of_probes]
            check_probe_sizes(setup, possible)
            check_free_disk(config.store, disk_bytes(possible))
            own_obstacles = {p.name: why for p in possible if (why := p.obstacle())}
            self._probes = ProbeSet([*probes, *loop_weights(setup)], dict(of_probes))
            self._in_training = self._probes.only(lambda probe: probe.phase() is None)
            # The probes to give up if the loop's steps turn out not to be plain.
            self._need_plain = self._probes.only(
                lambda probe: epochs and probe.assumes_plain_steps and probe.name not in of_probes
            )
            self._check: StepCheck | None = None
            if self._need_plain.probes and joint is not None:
                has_gradients = self._in_training.needs_examples
                self._check = StepCheck(setup, model, joint, has_gradients, compiled)
            screen = self._check.screen if self._check else None
            self._observer = Observer(setup, model, self._in_training, screen)
            self._loss_limit = loss_limit(self._observer.stack(0))
            self._tally = Tally(setup.train, setup.test, self._batch_size)
        config.setting, self._outline = self._setting(loss), outline(model, False)
        _say_at_start(self._out, setup, of_probes | own_obstacles)
        # The steps that `observe` has shown the probes.
        self._steps = 0
        # Why it has not seen all of training, and whether that went on after the last planned step.
        self._unseen, self._overran = "", False
        # The latest step until its update, and its weights if its batch may have further parts.
        self._open_step: Step | None = None
        self._part_weights: list[Tensor] | None = None
        # The highest rate so far, and the first sign that the steps are not plain.
        self._peak_rate, self._finding = 0.0, ""
        self._started, self._finished = time.perf_counter(), False
        self._loop: FinishedLoop | None = None
        if epochs and joint is not None:
            joint.watch(self._after_step)

    def observe(self, x: Tensor | Mapping[str, Any], y: Tensor | None = None) -> None:
        """Show the probes the batch of the coming update, or a part of it, before that update.

        `y` may be left out if `x` is a mapping that holds the labels.
        """
        if self._loop is not None:
            raise UserError("This Recorder has finished. Make a new one for each seed.")
        with self._devices.working():
            self._observe(x, y)

    def _observe(self, x: Tensor | Mapping[str, Any], y: Tensor | None) -> None:
        setup = self._setup
        try:
            x, y = setup.as_batch(x, y)  # copies, since a loop may overwrite its batch
        except ValueError as error:
            self._note_unseen(
                f"The Recorder cannot read a batch: {error}. Give it each batch in the form of the "
                "training data."
            )
            return
        if self._is_repeated(x):
            return
        is_batch = setup.is_batch(x, y)
        if not is_batch or len(x) > self._batch_size:
            self._note_unseen(
                f"A batch has the shapes {tuple(x.shape)} and {tuple(y.shape)}, but the Recorder "
                f"expects at most {self._batch_size} examples out of data of the shapes "
                f"{tuple(setup.train.x.shape)} and {tuple(setup.train.y.shape)}. Give it the "
                "batch_size, and the data as the model and the loss get it."
            )
            if is_batch:
                self._count(Step(setup, self._steps, 0.0, x, y))
            return
        step = Step(setup, self._steps, current_rate(self._optimizer), x, y)
        is_new_step = not self._extend(step) and self._admit_step()
        self._count(step)
        if not is_new_step:
            return
        self._open_step, self._part_weights = step, None
        if self._optimizer is not None:
            self._optimizer.begin_update()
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
        with self._devices.working(), self._devices.kept_generator(), isolated(self._setup):
            if self._setup.facts.steps and not self._steps and not self._has_moved():
                raise UserError(
                    "The Recorder saw no step. Call recorder.observe(x, y) before each update, or "
                    "leave out epochs for a model that is already trained."
                )
            self._loop = self._loop or self._close()
            save(self._out, self._loop)
        self._finished = True

    def _setting(self, loss: Any) -> str:
        """A hash of how the loop trains. What is measured of it does not count."""
        setup, model = self._setup, self._model
        config, facts = setup.config, setup.facts
        hashed = hashed_fields(config.optimizer), hashed_fields(config.train)
        rules = [config.model, *hashed, self._view]
        sizes = [hashed_fields(facts), setup.traits.shapes]
        code = [layers_of(model), layers_of(loss), loop_code(type(self), model, loss)]
        groups = [{k: repr(v) for k, v in g.items()} for g in hyperparameters(self._optimizer)]
        if self._optimizer is not None and len(self._optimizer.members) > 1:
            rules.append({"tensors": self._optimizer.places})
        return digest([rules, sizes, bool(self._setup.initial), groups, code])

    def _extend(self, part: Step) -> bool:
        """Add `part` to the open step's batch, if the loop is accumulating their gradients."""
        step, weights = self._open_step, self._part_weights
        if step is None or weights is None or len(step.x) + len(part.x) > self._batch_size:
            return False
        if not all(map(torch.equal, weights, self._model.parameters())):  # updated by hand
            return False
        step.lr = part.lr
        step.set_batch(torch.cat([step.x, part.x]), torch.cat([step.y, part.y]))
        return True

    @property
    def _updates(self) -> int:
        return 0 if self._optimizer is None else self._optimizer.updates

    def _is_repeated(self, x: Tensor) -> bool:
        """Whether a closure shows the open step's batch again, as each of its calls would."""
        step, optimizer = self._open_step, self._optimizer
        return bool(step and optimizer and optimizer.is_stepping and torch.equal(x, step.x))

    def _after_step(self, member: Optimizer, first: bool, last: bool) -> None:
        if (step := self._open_step) is not None:
            step.lr = current_rate(self._optimizer)  # the loop may set it after `observe`
            self._open_step = None
            self._peak_rate = max(self._peak_rate, step.lr)
        if self._check is not None:
            self._check.after_step(member, first, last)

    def _count(self, step: Step) -> None:
        if step.factor:
            inputs = step.x if len(step.inputs) == len(step.x) else step.inputs
            self._tally.add(inputs, step.targets)

    def _admit_step(self) -> bool:
        """Whether the probes have room for another step. It also notices updates that it missed."""
        facts = self._setup.facts
        if self._steps >= facts.steps:
            self._overran = True
            self._note_unseen(
                f"The Recorder expects {facts.epochs} epochs of {facts.steps_per_epoch} steps, and "
                "the loop took more. Raise its epochs or steps_per_epoch: ending earlier is fine."
            )
            return False
        if missed := self._missed():
            self._note_unseen(missed)
        elif self._steps == 0 and self._has_moved():
            self._note_unseen(
                "The weights changed before the first recorder.observe(x, y). Call it before "
                "optimizer.step(), and make the Recorder after the weights are initialized."
            )
        return True

    def _note_unseen(self, reason: str) -> None:
        """The probes have missed a part of training, for this reason.

        Before training that is an error. After its start the loop goes on, without some probes.
        """
        if not (self._steps or self._updates):
            raise UserError(reason)
        self._unseen, self._open_step = self._unseen or reason, None
        self._rule_out(reason)

    def _has_moved(self) -> bool:
        assert self._setup.initial is not None
        weights = self._observer.stack(0).weights
        return not all(torch.equal(weights[name], self._setup.initial[0][name]) for name in weights)

    def _missed(self) -> str:
        if self._updates <= self._steps:
            return ""
        return (
            f"The optimizer made {self._updates} updates, but the Recorder saw only {self._steps}. "
            "Call recorder.observe(x, y) before every optimizer.step()."
        )

    def _rule_out(self, finding: str) -> None:
        """Give up the probes that assume plain steps, at the first sign that these are not."""
        if not (finding and self._need_plain.probes) or self._finding:
            return
        self._finding = finding
        self._need_plain.rule_out(finding)
        if self._check is not None:
            self._check.stop(finding)
        config, facts, names = self._setup.config, self._setup.facts, set(self._need_plain.names)
        families = [
            family.name
            for family in families_of(config)
            if not family.obstacle(facts) and names.intersection(family.probes(facts))
        ]
        say(
            f"Seed {config.first_seed}: {finding} So the measures of {listed(families)} that "
            "assume plain steps do not apply."
        )

    def _multiple(self) -> float:
        """The loop's gradient on a full batch, over that of the mean loss."""
        summed = self._setup.facts.batch_size if self._setup.loss.summed else 1
        return summed * (self._check.replay.multiple if self._check else 1.0)

    def _close(self) -> FinishedLoop:
        """End the probes that watch training, and rule out those that the loop has spoiled."""
        setup, observer, check, probes = self._setup, self._observer, self._check, self._probes
        gap = probes.only(lambda probe: probe.name == ALWAYS)
        missed = self._unseen or self._missed()
        if setup.facts.steps and self._optimizer is not None:
            self._optimizer.stop_watching()
            self._rule_out(missed or ("" if self._steps else "The Recorder saw no step."))
        if check is not None:
            check.close()
        stack = observer.stack(self._steps)
        state, losses = self._final_state(stack, gap)
        observer.close(stack, state)
        seen = self._tally.provenance(complete=not missed)
        self._rule_out((check.finding if check else "") or seen.other_draws)
        note = setup.note
        if self._overran:
            self._in_training.only(lambda probe: probe not in gap.probes).rule_out(missed)
            note = join_notes(note, f"Step {self._steps:,} stands for the loop's later last step.")
        if note:
            probes.notes[ALWAYS] = note
        if wrong := seen.leak or seen.other_set or self._unfollowed(stack):
            probes.only(lambda probe: not probe.name.startswith(PROBE_PREFIX)).rule_out(wrong)
            say(f"Seed {setup.config.first_seed} is saved, but has no gap or measure. {wrong}")
        lr = self._peak_rate or current_rate(self._optimizer)
        further = on_mean_loss(setup.config.optimizer, self._optimizer, lr, self._multiple())
        seconds = time.perf_counter() - self._started
        return FinishedLoop(
            setup, self._view, self._setup.initial, state, losses, probes, further, seconds
        )

    def _unfollowed(self, stack: Stack) -> str:
        try:
            return unfollowed_change(self._model, self._outline, stack, self._devices)
        except Exception as error:
            return f"The trained model could not be compared with its copy: {explain(error)}"

    def _final_state(self, stack: Stack, gap: ProbeSet) -> tuple[State, Tensor]:
        """The state to go on from, and the training examples' losses."""
        live = {n: p for n, p in self._model.named_parameters() if n in stack.weights}
        averages = moments(self._optimizer, self._setup.config.optimizer, live, self._multiple())
        state = State.at_start(stack.weights, stack.buffers, averages)
        try:
            losses = stack.losses(stack.samples.train)
            loss = losses.mean(1).abs().cpu()
        except Exception as error:  # the weights are still worth saving
            losses, loss = torch.zeros(0), torch.zeros(1)
            gap.end(error, stack)
        diverged = has_diverged(stack, loss, self._loss_limit)
        state.step[:] = self._steps
        state.outcome[:] = Outcome.DIVERGED if diverged else Outcome.COMPLETED
        state.progress["closed"][:] = ~diverged
        state.progress["loss_limit"][:] = self._loss_limit
        return state, losses


def _say_at_start(out: Path, setup: LoopSetup, of_probes: Mapping[str, str]) -> None:
    """Say what is left out and what does not apply, once for each study."""
    notices = [setup.note, *obstacle_notices(setup, of_probes)]
    if setup.devices.moves:
        notices.append(
            f"The model trains on {setup.devices.live.type}, and is measured on the CPU."
        )
    if setup.facts.steps and not setup.traits.coupled and setup.network.loops_over_examples:
        notices.append(gradient_path(setup.network))
    for notice in filter(None, notices):
        if (out, notice) not in _said:
            _said.add((out, notice))
            say(notice)
