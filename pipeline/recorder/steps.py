"""Testing that a loop's steps are the ones that the measures assume.

A step must be the optimizer's own rule, applied to the gradient of the given loss on the observed
batch, and nothing else may move the weights. Where the probes take each step's gradient anyway,
every step is compared with it. A step that does not match, and a sample of all steps, is replayed
on a copy of the model as the loop ran it: in the same parts, precision and dropout masks.
"""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from ..engine.attributes import load_tensors
from ..engine.network import Gradients, Tensors
from ..own.importing import explain
from ..own.randomness import own_randomness
from .inputs import LoopSetup, plain_copy
from .observer import Step
from .tensors import LiveTensors

log = logging.getLogger("gapscope")

# A gradient's largest relative error, in float32 or float64 and in a 16-bit type.
_TOLERANCE, _SHORT_TOLERANCE = 1e-3, 4e-2
# Near a minimum a gradient is mostly rounding, so this share of the largest yet is added to it.
_FLOOR = 1e-2
# The steps that are all replayed, and the least share of the later ones: with the probes' own
# gradients at hand, and without.
_SAMPLED = {True: (2, 1 / 128), False: (32, 1 / 32)}
_MOST_PASSES = 256
_UNSEEN_PARTS = (
    "was not the observed batch's alone, and the batch before had no update. With gradient "
    "accumulation, give the Recorder the batch_size of a whole update."
)
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class _Pass:
    """One call of the model by the loop, with the generator's state and the buffers before it."""

    rows: int
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    random_state: Tensor | None = None
    buffers: Tensors | None = None


@dataclass
class _Update:
    """The weights are flat. The optimizer's `state` and `gradient` are kept at sampled steps."""

    step: Step
    before: Tensor
    sampled: bool
    passes: list[_Pass]
    groups: list[dict[str, Any]]
    after: Tensor | None = None
    state: list[dict[str, Any]] | None = None
    gradient: list[Tensor | None] | None = None
    optimizer_steps: int = 0
    evaluating: bool = False


@dataclass
class _Draws:
    """Sign tests for a model whose random draws cannot be repeated.

    The loop's gradient is then one draw among our own: as often the longer of two, and as often
    the further from a third.
    """

    count: int = 0
    wins: list[int] = field(default_factory=lambda: [0, 0])

    def stand_out(self, seen: Tensor, first: Tensor, second: Tensor) -> bool:
        self.count += 1
        self.wins[0] += _norm(seen) > _norm(second)
        self.wins[1] += _norm(seen - first) > _norm(second - first)
        return max(abs(2 * wins - self.count) for wins in self.wins) > 5 * math.sqrt(self.count)


class StepCheck:
    """`finding` says what was seen at the first step that is not as assumed, and ends the check.

    `multiple` is the loop's gradient over that of the loss on the whole batch. It is 1 unless the
    loop accumulates parts in another way. `screened` promises that `screen` will be shown every
    step, and `compiled` says that the model's passes cannot be seen.
    """

    def __init__(
        self,
        setup: LoopSetup,
        model: nn.Module,
        optimizer: Optimizer,
        screened: bool,
        compiled: bool,
    ) -> None:
        self.finding, self.multiple = "", 1.0
        self._setup, self._model, self._optimizer = setup, model, optimizer
        self._screened, self._names = screened, list(setup.traits.shapes)
        self._live = LiveTensors(model, setup.network, self._names).read
        # What a pass may change, unlike frozen weights.
        changing = setup.template[1].keys() - dict(model.named_parameters()).keys()
        self._buffers = LiveTensors(model, setup.network, changing)
        self._copy = plain_copy(model, optimizer)
        self._copy.train()
        self._own = LiveTensors(self._copy, setup.network, self._names).read()
        places = {id(weight): place for place, weight in enumerate(self._live())}
        self._groups = [
            [places[id(each)] for each in group["params"] if id(each) in places]
            for group in optimizer.param_groups
        ]
        groups = [{"params": [self._own[place] for place in group]} for group in self._groups]
        self._rule = type(optimizer)(groups, lr=1.0)  # type: ignore[call-arg]
        self._passes: deque[_Pass] = deque(maxlen=_MOST_PASSES)
        self._current: _Update | None = None
        self._waiting: dict[int, _Update] = {}
        self._largest, self._replays, self._has_matched, self._draws = 0.0, 0, False, _Draws()
        self._most_parts, self._needs_passes, self._skipped = 1, True, -2
        self._unhook = (lambda: None) if compiled else _watch_passes(self, model)

    def open(self, step: Step) -> None:
        """At the weights before the step. It closes the step before."""
        if self.finding:
            return
        with self._guarded():
            weights, sampled = self._close(), self._is_sampled(step.number)
            # A loop may take its pass before it shows the batch.
            self._needs_passes = self._screened or sampled or self._is_sampled(step.number + 1)
            if self._screened or sampled:
                weights = self._weights() if weights is None else weights
                self._current = update = _Update(step, weights, sampled, [], self._settings())
            if sampled:
                states = (self._optimizer.state.get(weight, {}) for weight in self._live())
                update.state = [{key: _cloned(v) for key, v in each.items()} for each in states]

    def after_update(self) -> None:
        if (update := self._current) is not None:
            with self._guarded():
                update.optimizer_steps += 1
                update.groups = self._settings()
                update.after, update.passes = self._weights(), list(self._passes)
                if update.sampled:
                    gradient = [_cloned(weight.grad) for weight in self._live()]
                    update.gradient = gradient if any(g is not None for g in gradient) else None
                    update.evaluating = not all(each.training for each in self._model.modules())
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
                sums = [gradients.sum(name).reshape(len(steps), -1) for name in self._names]
                total = torch.cat(sums, 1)
                matches = self._matches(doubtful, total if all(updates) else total[rows])
                doubtful = [each for each, ok in zip(doubtful, matches, strict=True) if not ok]
            for update in doubtful:
                self.finding = self.finding or self._replay(update)

    def close(self) -> None:
        """After the last step."""
        if not self.finding:
            with self._guarded():
                self._close()
                self.finding = self.finding or self._thawed()
        self._unhook()

    def note_pass(self, x: Tensor) -> None:
        if not self._needs_passes:
            return
        device = self._setup.device
        autocast = torch.is_autocast_enabled(device.type)
        self._passes.append(
            _Pass(
                len(x),
                x.dtype,
                torch.get_autocast_dtype(device.type) if autocast else None,
                _generator(device).get_state() if self._setup.traits.stochastic else None,
                self._copied_buffers(),
            )
        )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The check must never stop the user's training."""
        try:
            yield
        except Exception as error:
            log.exception("The Recorder could not check the loop's steps")
            self.finding = f"The loop's steps could not be checked: {explain(error)}"
        if self.finding:
            self._current = None
            self._waiting.clear()
            self._unhook()

    def _is_sampled(self, number: int) -> bool:
        """Ever fewer steps, spread so that no period of the loop can slip between them."""
        first, share = _SAMPLED[self._screened]
        return number * _GOLDEN_RATIO % 1 < max(share, first / (number + 1))

    def _close(self) -> Tensor | None:
        """Judge the open step or set it aside for `screen`, and give the weights that it left."""
        update, self._current = self._current, None
        if update is None or update.optimizer_steps > 1:  # the Recorder reports missed steps
            return None
        weights = self._weights()
        if update.after is None:
            if torch.equal(update.before, weights):  # skipped, as a gradient scaler may do
                update.step.lr, self._skipped = 0.0, update.step.number
                return weights
            update.after, update.passes = weights, list(self._passes)
        elif not torch.equal(update.after, weights) and weights.isfinite().all():
            moved, size = _norm(weights - update.after), _norm(weights)
            self.finding = (
                f"After step {update.step.number + 1:,} the weights moved by {moved / size:.2g} of "
                "their norm outside optimizer.step(), as by a projection, averaging or noise."
            )
            return weights
        if update.sampled:
            self.finding = self._thawed() or self._replay(update)
        elif self._screened:
            self._waiting[update.step.number] = update
        return weights

    def _matches(self, updates: list[_Update], sums: Tensor) -> list[bool]:
        """Whether each step is −η(g + λw), given its (steps, parameters) sums of gradients."""
        before = torch.stack([update.before for update in updates])
        moved = torch.stack([update.after for update in updates]).sub_(before)  # type: ignore[misc]
        factors = [[each.step.rate / len(each.step.inputs)] for each in updates]
        expected = sums.mul_(sums.new_tensor(factors))
        error = moved.add_(expected)
        for group, places in enumerate(self._groups):
            decays = [[each.step.lr * each.groups[group]["weight_decay"]] for each in updates]
            if any(decay for (decay,) in decays):
                factor = before.new_tensor(decays)
                sizes = [weight.numel() for weight in self._own]
                errors, weights = error.split(sizes, 1), before.split(sizes, 1)
                for place in places:
                    errors[place].addcmul_(weights[place], factor)
        rounding = torch.finfo(before.dtype).eps / 2 * before.norm(dim=1)
        return (error.norm(dim=1) <= _TOLERANCE * expected.norm(dim=1) + rounding).tolist()

    def _replay(self, update: _Update) -> str:
        """What is wrong with a step, if anything."""
        assert update.after is not None
        at, moved = f"At step {update.step.number + 1:,}", update.after - update.before
        if any(g.get("momentum") for g in update.groups) and not self._setup.facts.momentum:
            return f"{at} the optimizer had momentum, which it lacked when the Recorder was made."
        seen = moved if update.gradient is None else self._flat(update.gradient)
        if not (seen.isfinite().all() and moved.isfinite().all()):
            return ""  # it has diverged, or a gradient scaler has skipped the step
        rounding = torch.finfo(moved.dtype).eps * _norm(update.before)
        self._replays += 1
        with own_randomness(self._replays, self._setup.device):
            if update.gradient is None:
                fault = self._compare(update, seen, rounding)
                return fault and f"{at} the weights' change {fault}"
            if fault := self._compare(update, seen, 0.0):
                return f"{at} the gradient that the optimizer got {fault}"
            expected = self._stepped(update, update.gradient)
        if (error := _norm(moved - expected)) > _TOLERANCE * _norm(expected) + rounding:
            return (
                f"{at} the weights ended {error:.2g} away from where the rule of "
                f"{type(self._optimizer).__name__} at one learning rate takes them, in a step of "
                f"length {_norm(expected):.2g}."
            )
        return ""

    def _compare(self, update: _Update, seen: Tensor, rounding: float) -> str:
        """How `seen`, the loop's gradient or else its step, differs from that of a replay."""
        lr = update.step.lr if update.gradient is None else 1.0

        def replayed(passes: list[_Pass], share: float | None = None) -> Tensor:
            gradient = self._gradient(update, passes, share)
            flat = self._flat(gradient)
            self._largest = max(self._largest, _norm(flat.nan_to_num(0, 0, 0)))
            return flat if update.gradient is not None else self._stepped(update, gradient)

        def allowed(expected: Tensor, short: bool) -> float:
            size = _norm(expected) + _FLOOR * lr * self._largest
            return (_SHORT_TOLERANCE if short else _TOLERANCE) * size + rounding

        x = update.step.x
        whole = [_Pass(len(x), self._own[0].dtype if x.is_floating_point() else x.dtype)]
        runs = list(_runs(update.passes, len(x)))[:4]
        for passes in runs or [whole]:
            expected = replayed(passes)
            limit = allowed(expected, passes[0].autocast is not None or seen.itemsize < 4)
            if not _norm(seen - expected) > limit:  # a replay that overflows shows nothing
                self._has_matched, self._most_parts = True, max(self._most_parts, len(passes))
                return ""
        for parts in runs:
            most, short = max(self._most_parts, len(parts)), parts[0].autocast is not None
            for share in dict.fromkeys([1 / len(parts), 1 / most, 1.0] if most > 1 else []):
                other = replayed(parts, share)
                if _norm(seen - other) <= allowed(other, short or seen.itemsize < 4):
                    self._has_matched, self._most_parts = True, most
                    self._accumulated(update.step, parts, share)
                    return ""
        for _ in range(16):
            if _norm((other := replayed(passes)) - expected) > limit:
                if not self._draws.stand_out(seen, expected, other):
                    return ""
                return "was, as at most steps before, unlike the loss's under other random draws."
        if not runs and not self._has_matched:  # passes that cannot be seen may be in 16 bits
            other = replayed([replace(whole[0], autocast=torch.bfloat16)])
            if _norm(seen - expected) <= 4 * _norm(other - expected) + allowed(expected, True):
                return ""
        if self._skipped == update.step.number - 1:
            return _UNSEEN_PARTS
        return _difference(seen, expected, update.evaluating)

    def _accumulated(self, step: Step, parts: list[_Pass], share: float) -> None:
        """The step's gradient is `share` of the sum of its parts' gradients.

        With weights w on its b examples, it varies as their mean does at a factor of √(b Σw²).
        """
        loss, targets = self._setup.loss, step.y.split([each.rows for each in parts])
        squares = sum(int(loss.counted(y).sum()) * loss.batch_factor(y) ** 2 for y in targets)
        step.factor = share * math.sqrt(len(step.inputs) * squares)
        if step.number == 0:
            self.multiple = share * (1 if loss.summed else len(parts))

    def _gradient(
        self, update: _Update, passes: list[_Pass], share: float | None
    ) -> list[Tensor | None]:
        """Of the batch's loss, or else of `share` of each part's own, in the loop's parts."""
        step, device, loss = update.step, self._setup.device, self._setup.loss
        self._load(update.before)
        if self._buffers.names:
            load_tensors(self._copy, passes[0].buffers or self._copied_buffers())
        # Small gradients underflow in float16, so the loop scales its loss too.
        scale = 256.0 if torch.float16 in (passes[0].autocast, self._own[0].dtype) else 1.0
        rows = [each.rows for each in passes]
        self._copy.zero_grad()
        for each, x, y in zip(passes, step.x.split(rows), step.y.split(rows), strict=True):
            factor = loss.batch_factor(step.y) if share is None else share * loss.batch_factor(y)
            if each.random_state is not None:
                _generator(device).set_state(each.random_state)
            with torch.enable_grad(), torch.autocast(device.type, enabled=False):
                with torch.autocast(device.type, each.autocast, each.autocast is not None, False):
                    outputs = self._copy(x.to(each.dtype, copy=True))
                (scale * factor * loss(outputs.float(), y).sum()).backward()
        return [None if own.grad is None else own.grad / scale for own in self._own]

    def _stepped(self, update: _Update, gradient: list[Tensor | None]) -> Tensor:
        """The change of the weights that the optimizer's rule makes of `gradient`."""
        self._load(update.before)
        for own, settings in zip(self._rule.param_groups, update.groups, strict=False):
            own.update(settings, lr=update.step.lr, capturable=False)
        states = update.state or [{}] * len(self._own)
        for own, value, state in zip(self._own, gradient, states, strict=True):
            own.grad, self._rule.state[own] = value, {k: _cloned(v) for k, v in state.items()}
        self._rule.step()
        return self._flat(self._own) - update.before

    def _thawed(self) -> str:
        """Tensors that were frozen at the start are not measured."""
        held = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
        held -= set(map(id, self._live()))
        for name, weight in self._model.named_parameters():
            if id(weight) in held and weight.requires_grad:
                return f"The loop trains {name}, which was frozen when the Recorder was made."
        return ""

    def _settings(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{k: v for k, v in g.items() if k not in ("params", "param_names")} for g in groups]

    def _copied_buffers(self) -> Tensors:
        return dict(zip(self._buffers.names, map(_cloned, self._buffers.read()), strict=True))

    def _weights(self) -> Tensor:
        return self._flat(self._live())

    @torch.no_grad()
    def _flat(self, tensors: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(tensors, self._own, strict=True)
        parts = (torch.zeros_like(like) if each is None else each for each, like in pairs)
        return torch.cat([(p.to_dense() if p.is_sparse else p).reshape(-1) for p in parts])

    @torch.no_grad()
    def _load(self, weights: Tensor) -> None:
        parts = weights.split([own.numel() for own in self._own])
        for own, part in zip(self._own, parts, strict=True):
            own.copy_(part.view(own.shape))


def _watch_passes(check: StepCheck, model: nn.Module) -> Callable[[], object]:
    """Show `check` the model's training passes, until the result is called or `check` is dropped.

    The hook is torch's global one, since a hook on the model would go into its copies and pickles.
    """
    reference, watched = weakref.ref(check), id(model)

    def hook(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or id(module) != watched or not torch.is_grad_enabled():
            return
        ordinary = not torch._C._are_functorch_transforms_active() and not torch.jit.is_tracing()
        if ordinary and inputs and isinstance(x := inputs[0], Tensor) and x.dim():
            found = reference()
            if found is not None:
                found.note_pass(x)

    return weakref.finalize(check, register_module_forward_pre_hook(hook).remove)


def _runs(passes: list[_Pass], rows: int) -> Iterator[list[_Pass]]:
    """Successive passes that have a batch's rows between them, latest first."""
    for end in range(len(passes), 0, -1):
        start, total = end, 0
        while start and total < rows:
            start -= 1
            total += passes[start].rows
        if total == rows:
            yield passes[start:end]


def _difference(seen: Tensor, expected: Tensor, evaluating: bool) -> str:
    """The end of a sentence on how two gradients or steps differ."""
    size, sizes = _norm(expected), seen[seen != 0].abs()
    ratio = _norm(seen) / size if size else math.inf
    if size and _norm(seen - ratio * expected) <= _SHORT_TOLERANCE / 4 * _norm(seen):
        return f"was {ratio:.3g} times what the loss gives, as after clipping or scaling."
    if len(sizes) > 2 and sizes.min() > 0.99 * sizes.max():
        return "had entries of one size, as in a sign update."
    causes = "an added loss term, another loss or batch, clipping or noise"
    if evaluating:
        causes = f"layers in eval() mode, {causes}"
    share = _norm(seen - expected) / max(size, _norm(seen))
    return f"was {share:.1%} off what the loss gives on the observed batch, as with {causes}."


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _generator(device: torch.device) -> torch.Generator:
    return (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )
