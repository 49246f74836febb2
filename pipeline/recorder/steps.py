"""Testing that a loop's steps are the ones that the measures assume.

A step must be the optimizer's own rule, applied to the gradient of the given loss on the observed
batch, and nothing else may move the weights. Where the probes take each step's gradient anyway,
every step is compared with it. A step that does not match, and a sample of all steps, is replayed.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from ..engine.network import Gradients
from ..support.importing import explain
from .inputs import LoopSetup
from .observer import LiveTensors, Step
from .optimizer import LoopOptimizer, current_rate, hyperparameters, parameters_of
from .replay import TOLERANCE, Pass, Replay, Update, cloned, norm

log = logging.getLogger("gapscope")

# By whether every step is screened with the probes' gradients: the number of first steps that are
# all replayed, and the least share of the later steps that are.
_SAMPLED = {True: (2, 1 / 128), False: (32, 1 / 32)}
_MOST_PASSES = 256
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# No schedule changes its curvature `_TURNS` times within `_WINDOW` new rates.
_TURNS, _WINDOW = 5, 12
_MOST_REMEMBERED = 4096


class StepCheck:
    """`finding` says what was seen at the first step that is not as assumed, and ends the check.

    `has_gradients` promises that `screen` will be shown every step with its gradients. `compiled`
    says that the model's passes cannot be seen.
    """

    def __init__(
        self,
        setup: LoopSetup,
        model: nn.Module,
        optimizer: LoopOptimizer,
        has_gradients: bool,
        compiled: bool,
    ) -> None:
        self.finding, self._needs_passes = "", True
        self._model, self._optimizer, self._devices = model, optimizer, setup.devices
        # A gradient alone predicts the step only for SGD without momentum.
        plain_sgd = setup.facts.optimizer == "sgd" and not setup.facts.momentum
        self._screened, self._names = has_gradients and plain_sgd, list(setup.traits.shapes)
        self._live = LiveTensors(model, setup.network, self._names).read
        self.replay = Replay(setup, model, optimizer)
        self._rates = _RateCheck(optimizer)
        self._passes: deque[Pass] = deque(maxlen=_MOST_PASSES)
        self._current: Update | None = None
        self._waiting: dict[int, Update] = {}
        # By a weight's id, the gradient that its optimizer got in a sampled step.
        self._gradients: dict[int, Tensor | None] = {}
        keywords = setup.dataset.layout is not None
        self._unhook = (lambda: None) if compiled else _hook_passes(self, model, keywords)

    def open(self, step: Step) -> None:
        """Begin to check a step, before its update. That ends the check of the previous step."""
        if self.finding:
            return
        with self._guarded():
            self._rates.at_step(step.number, len(step.x))
            weights, sampled = self._close(), self._is_sampled(step.number)
            # A loop may take its pass before it shows the batch.
            self._needs_passes = self._screened or sampled or self._is_sampled(step.number + 1)
            if self._screened or sampled:
                weights = self._weights() if weights is None else weights
                self._current = update = Update(step, weights, sampled)
            if sampled:
                states = (self._optimizer.state_of(weight) for weight in self._live())
                update.state = [{key: cloned(v) for key, v in each.items()} for each in states]

    def after_step(self, member: Optimizer, first: bool, last: bool) -> None:
        """After the step of one of the loop's optimizers, the `first` or `last` of its update.

        Between two of them, a loop may clear the first one's gradients or lower its rate.
        """
        if self.finding:
            return
        with self._guarded():
            if first:
                self.finding, self._gradients = self._rates.after_update(), {}
            if (update := self._current) is not None:
                if first:
                    update.groups = hyperparameters(self._optimizer)
                if update.sampled:
                    self._gradients |= {id(w): cloned(w.grad) for w in parameters_of(member)}
                if last:
                    self._note_end(update)
        if last:
            self._passes.clear()

    def screen(self, steps: list[Step], gradients: Gradients) -> None:
        """Compare closed steps of plain SGD with the probes' gradients, (steps, ...)."""
        updates = [self._waiting.pop(step.number, None) for step in steps]
        if self.finding or not any(updates):
            return
        with self._guarded():
            rows = [row for row, update in enumerate(updates) if update]
            doubtful = [update for update in updates if update]
            if gradients.sums:
                sums = [gradients.sum(name) for name in self._names]
                matches = self._matches(doubtful, sums if all(updates) else [s[rows] for s in sums])
                doubtful = [each for each, ok in zip(doubtful, matches, strict=True) if not ok]
            for update in doubtful:
                if fault := self.replay.fault(update):
                    self.finding = update.overwritten or fault
                    break

    def stop(self, finding: str) -> None:
        with self._guarded():
            self.finding = self.finding or finding

    def close(self) -> None:
        if not self.finding:
            with self._guarded():
                self._close(last=True)
                self.finding = self.finding or self._unfrozen()
        self._unhook()

    def note_pass(self, x: Tensor) -> None:
        self._rates.at_batch()
        if self._needs_passes:
            with self._devices.working():
                self._passes.append(self.replay.pass_on(x))

    def note_rows(self, rows: int) -> None:
        """The size of the latest pass, if it was not known as it began."""
        if self._passes and not self._passes[-1].rows:
            self._passes[-1] = replace(self._passes[-1], rows=rows)

    def _note_end(self, update: Update) -> None:
        update.writes, update.passes = self._writes(), list(self._passes)
        update.optimizer_steps += 1
        if update.sampled:
            update.after = self._weights()
            gradient = [self._gradients.get(id(weight)) for weight in self._live()]
            update.gradient = gradient if any(g is not None for g in gradient) else None
            update.evaluating = not all(each.training for each in self._model.modules())

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The check must never stop the user's training."""
        try:
            with self._devices.working():
                yield
        except Exception as error:
            log.exception("The Recorder could not check the loop's steps")
            self.finding = f"The loop's steps could not be checked: {explain(error)}"
        if self.finding:
            self._current = None
            self._waiting.clear()
            self._unhook()

    def _is_sampled(self, number: int) -> bool:
        """Whether to replay a step. The golden ratio keeps the choice from having any period."""
        first, share = _SAMPLED[self._screened]
        return number * _GOLDEN_RATIO % 1 < max(share, first / (number + 1))

    def _close(self, last: bool = False) -> Tensor | None:
        """Judge the open step or set it aside for `screen`, and give the weights that it left."""
        update, self._current = self._current, None
        if update is None or update.optimizer_steps > 1:  # the Recorder reports missed steps
            return None
        weights = self._weights()
        if not update.optimizer_steps:  # the loop may have made the update by hand
            if torch.equal(update.before, weights):  # skipped, as a gradient scaler may do
                update.step.lr, self.replay.skipped = 0.0, update.step.number
                return weights
            update.groups, update.passes = hyperparameters(self._optimizer), list(self._passes)
        if update.after is None:
            update.after = weights
            if update.writes not in (None, self._writes()):
                update.overwritten = _moved_outside(update.step, last)
        elif not torch.equal(update.after, weights) and weights.isfinite().all():
            share = norm(weights - update.after) / norm(weights)
            self.finding = _moved_outside(update.step, last, f" by {share:.2g} of their norm")
            return weights
        if update.sampled:
            self.finding = self._unfrozen() or self.replay.fault(update)
        elif self._screened:
            self._waiting[update.step.number] = update
        return weights

    def _matches(self, updates: list[Update], sums: list[Tensor]) -> list[bool]:
        """Whether each step is −η(g + λw), given each tensor's (steps, ...) sums of gradients."""
        before = torch.stack([update.before for update in updates])
        error = torch.stack([update.after for update in updates]).sub_(before)  # type: ignore[misc]
        rounding = torch.finfo(before.dtype).eps / 2 * before.norm(dim=1)
        allowed = TOLERANCE * error.norm(dim=1) + rounding
        rates = before.new_tensor([each.step.rate / len(each.step.inputs) for each in updates])
        sizes = [total[0].numel() for total in sums]
        errors, weights = error.split(sizes, 1), before.split(sizes, 1)
        for part, total in zip(errors, sums, strict=True):
            part.view(total.shape).addcmul_(total, rates.view(-1, *[1] * (total.dim() - 1)))
        for group, places in enumerate(self.replay.groups):
            decays = [[each.step.lr * each.groups[group]["weight_decay"]] for each in updates]
            for place in places if any(decay for (decay,) in decays) else ():
                errors[place].addcmul_(weights[place], before.new_tensor(decays))
        return (error.norm(dim=1) <= allowed).tolist()

    def _unfrozen(self) -> str:
        """Name a tensor that the loop now trains, and that the probes took for frozen."""
        held = set(map(id, parameters_of(self._optimizer))) - set(map(id, self._live()))
        for name, weight in self._model.named_parameters():
            if id(weight) in held and weight.requires_grad:
                return f"The loop trains {name}, which was frozen when the Recorder was made."
        return ""

    def _writes(self) -> int:
        return sum(weight._version for weight in self._live())

    def _weights(self) -> Tensor:
        return torch.cat([weight.detach().reshape(-1) for weight in self._live()])


class _RateCheck:
    """Tells a learning rate that depends on the step's own batch from a schedule.

    A rate that is set before the loop first touches the batch cannot depend on it. One that is set
    later may still be a schedule, which is smooth between a few breaks, or repeats its values.
    """

    def __init__(self, optimizer: LoopOptimizer) -> None:
        self._optimizer = optimizer
        self._early: float | None = None
        self._step = self._size = 0
        # The latest steps' rates and batch sizes, and whether each rate was late and new.
        self._latest: deque[tuple[float, int, bool]] = deque(maxlen=4)
        self._seen: set[str] = set()
        self._new: deque[float] = deque(maxlen=_WINDOW)
        # The product of rate and gradient norm, with the first rate and the count that gave it.
        self._length, self._first, self._count = 0.0, 0.0, 0

    def at_batch(self) -> None:
        """The loop shows a batch to its model or to the Recorder."""
        if self._early is None:
            self._early = current_rate(self._optimizer)

    def at_step(self, number: int, size: int) -> None:
        self._step, self._size = number, size
        self.at_batch()

    def after_update(self) -> str:
        """What shows that the rate follows the batch, if anything does."""
        rate, early, self._early = current_rate(self._optimizer), self._early, None
        is_new = rate != early and f"{rate:.9g}" not in self._seen
        self._latest.append((rate, self._size, is_new))
        if is_new:
            self._new.append(rate)
            if len(self._seen) < _MOST_REMEMBERED:
                self._seen.add(f"{rate:.9g}")
        if is_new and self._fixes_the_length(rate):
            how = "was inverse to the gradient's norm, which is clipping"
        elif (is_new and self._is_jagged()) or self._has_dipped():
            how = "jumped as no schedule does, so it may follow the batch's gradient or loss"
        else:
            return ""
        return (
            f"Up to step {self._step + 1:,} the learning rate was set after the loop had its "
            f"batch, and {how}."
        )

    def _fixes_the_length(self, rate: float) -> bool:
        weights = parameters_of(self._optimizer)
        norms = [weight.grad.norm().float() for weight in weights if weight.grad is not None]
        length = rate * float(torch.stack(norms).norm()) if norms else 0.0
        if not abs(length - self._length) < 1e-4 * length:
            self._length, self._first, self._count = length, rate, 0
        self._count += 1
        return self._count > 2 and abs(rate - self._first) > 0.1 * rate

    def _is_jagged(self) -> bool:
        slopes = [after - before for before, after in pairwise(self._new)]
        bends = [after - before for before, after in pairwise(slopes)]
        signs = [bend > 0 for bend in bends if abs(bend) > 1e-6 * max(self._new)]
        return sum(before != after for before, after in pairwise(signs)) >= _TURNS

    def _has_dipped(self) -> bool:
        """Whether a steady rate fell for one step, and not because its batch had another size."""
        if len(self._latest) < 4:
            return False
        (first, _, _), (before, usual, _), (low, size, is_new), (after, _, _) = self._latest
        steady = 4 * max(abs(before - first), abs(after - before)) < before - low
        return is_new and size == usual and steady


def _moved_outside(step: Step, last: bool, amount: str = "") -> str:
    moved = f"the weights moved{amount} outside optimizer.step(), as by"
    if last:
        return (
            f"After the last step {moved} restoring a checkpoint or averaging. Call finish() "
            "before that."
        )
    return f"After step {step.number + 1:,} {moved} a projection, averaging, noise or a checkpoint."


def _hook_passes(check: StepCheck, model: nn.Module, keywords: bool) -> Callable[[], object]:
    """Show `check` the model's training passes, until the result is called or `check` is dropped.

    The hooks are torch's global ones, since a hook on the model would go into its copies and
    pickles. Of these only the one after a pass sees inputs that come as `keywords`.
    """
    reference, model_id = weakref.ref(check), id(model)

    def watcher(module: nn.Module) -> StepCheck | None:
        if torch.compiler.is_compiling() or id(module) != model_id or not torch.is_grad_enabled():
            return None
        traced = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
        return None if traced else reference()

    def before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if (alive := watcher(module)) is not None:
            x = _first_batch(inputs[:1])
            if x is not None or keywords:
                alive.note_pass(torch.zeros(0) if x is None else x)

    def after(module: nn.Module, inputs: Any, named: Mapping[str, Any], output: Any) -> None:
        if (alive := watcher(module)) is not None and (x := _first_batch([named])) is not None:
            alive.note_rows(len(x))

    hooks = ExitStack()
    hooks.enter_context(register_module_forward_pre_hook(before))
    if keywords:
        hooks.enter_context(register_module_forward_hook(after, with_kwargs=True))
    return weakref.finalize(check, hooks.close)


def _first_batch(values: Iterable[Any]) -> Tensor | None:
    """The first tensor with an axis, among `values` or in a mapping among them."""
    flat = (v for each in values for v in (each.values() if isinstance(each, Mapping) else [each]))
    return next((each for each in flat if isinstance(each, Tensor) and each.dim()), None)
