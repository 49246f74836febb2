"""Repeating one step of a user's loop on a copy of the model, to tell how it differs.

The replay takes the batch as the loop did: in the same parts, precision and dropout masks, and
on the same device, since another's rounding may put a ReLU's input on the other side of 0.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..builders.convention import convention_of
from ..engine.attributes import copy_module, load_tensors
from ..engine.network import Tensors
from ..engine.rng import fixed_seed
from .inputs import LoopSetup, held_only
from .observer import LiveTensors, Step
from .optimizer import LoopOptimizer, cannot_continue, has_one_rate

# A gradient's largest relative error, in float32 or float64 and in a 16-bit type.
TOLERANCE, _SHORT_TOLERANCE = 1e-3, 4e-2
# Near a minimum a gradient is mostly rounding, so this share of the largest yet is added to it.
_FLOOR = 1e-2
_UNSEEN_PARTS = (
    "was not the observed batch's alone, and the batch before had no update. With gradient "
    "accumulation, give the Recorder the batch_size of a whole update."
)


@dataclass(frozen=True)
class Pass:
    """One call of the model by the loop, with the generators' states and the buffers before it."""

    rows: int
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    random_state: list[Tensor] | None = None
    buffers: Tensors | None = None


@dataclass
class Update:
    """What was seen of one step. `before` and `after` are all the weights as one vector.

    The optimizer's `state` and the `gradient` that it got are kept only at `sampled` steps.
    """

    step: Step
    before: Tensor
    sampled: bool
    passes: list[Pass] = field(default_factory=list)
    groups: list[dict[str, Any]] = field(default_factory=list)
    after: Tensor | None = None
    state: list[dict[str, Any]] | None = None
    gradient: list[Tensor | None] | None = None
    optimizer_steps: int = 0
    evaluating: bool = False
    # How often the weights had been written to by the end of `optimizer.step()`.
    writes: int | None = None
    # What to report in place of a fault, if they were written to again before the next step.
    overwritten: str = ""


@dataclass
class _SignTests:
    """Sign tests for a model whose random draws cannot be repeated.

    If the loop's gradient has the distribution of the replays', then in half of the steps it is
    longer than a replay's, and in half it is further than that replay's from another replay's.
    """

    count: int = 0
    wins: list[int] = field(default_factory=lambda: [0, 0])

    def reject(self, seen: Tensor, first: Tensor, second: Tensor) -> bool:
        self.count += 1
        self.wins[0] += norm(seen) > norm(second)
        self.wins[1] += norm(seen - first) > norm(second - first)
        return max(abs(2 * wins - self.count) for wins in self.wins) > 5 * math.sqrt(self.count)


class Replay:
    """Repeats steps with a copy of the model and a new optimizer of the loop's class.

    `multiple` is the loop's gradient over that of the loss on the whole batch. It is 1 unless the
    loop accumulates parts in another way. `groups` has the places of each parameter group's
    tensors, and `skipped` is the number of the latest step that had no update.
    """

    def __init__(self, setup: LoopSetup, model: nn.Module, optimizer: LoopOptimizer) -> None:
        self.multiple, self.skipped = 1.0, -2
        self._setup, names = setup, setup.traits.shapes
        # What a pass may change, unlike frozen weights.
        changing = setup.template[1].keys() - dict(model.named_parameters()).keys()
        self._buffers = LiveTensors(model, setup.network, changing)
        with setup.devices.as_in_loop():
            module = held_only(copy_module(model), model, optimizer)
        self._copy = convention_of(setup.network.module).attach(module)
        self._copy.train()
        self._copy_weights = LiveTensors(self._copy, setup.network, names).read()
        # What the rule steps, on the device that measures.
        self._weights = self._copy_weights
        if setup.devices.moves:
            self._weights = [weight.clone().requires_grad_() for weight in self._weights]
        live = LiveTensors(model, setup.network, names).read()
        places = {id(weight): place for place, weight in enumerate(live)}
        self.groups = [
            [places[id(each)] for each in group["params"] if id(each) in places]
            for group in optimizer.param_groups
        ]
        groups = [{"params": [self._weights[place] for place in group]} for group in self.groups]
        # No measure rests on the rule of another optimizer, so only its gradients are checked.
        self._rule: Any = None
        if optimizer.kind and has_one_rate(optimizer) and not cannot_continue(optimizer):
            self._rule = cast(Any, optimizer.kind)(groups, lr=1.0)
        self._largest, self._replays, self._has_matched, self._most_parts = 0.0, 0, False, 1
        self._sign_tests = _SignTests()

    def pass_on(self, x: Tensor) -> Pass:
        """The loop's call of its model on `x`, which is about to begin."""
        devices = self._setup.devices
        autocast = torch.is_autocast_enabled(devices.live.type)
        return Pass(
            len(x),
            x.dtype,
            torch.get_autocast_dtype(devices.live.type) if autocast else None,
            devices.random_state() if self._setup.traits.stochastic else None,
            self._copied_buffers(),
        )

    def fault(self, update: Update) -> str:
        """What is wrong with a step, if anything."""
        assert update.after is not None
        at, moved = f"At step {update.step.number + 1:,}", update.after - update.before
        if any(g.get("momentum") for g in update.groups) and not self._setup.facts.momentum:
            return f"{at} the optimizer had momentum, which it lacked when the Recorder was made."
        seen = moved if update.gradient is None else self._flat(update.gradient)
        if not (seen.isfinite().all() and moved.isfinite().all()):
            return ""  # it has diverged, or a gradient scaler has skipped the step
        rounding = torch.finfo(moved.dtype).eps * norm(update.before)
        self._replays += 1
        with fixed_seed(self._replays, self._setup.device), self._setup.devices.kept_generator():
            if update.gradient is None:
                fault = self._compare(update, seen, rounding) if self._rule else ""
                return fault and f"{at} the weights' change {fault}"
            if fault := self._compare(update, seen, 0.0):
                return f"{at} the gradient that the optimizer got {fault}"
            if self._rule is None:
                return ""
            expected = self._stepped(update, update.gradient)
        if (error := norm(moved - expected)) > TOLERANCE * norm(expected) + rounding:
            return (
                f"{at} the weights ended {error:.2g} away from where the rule of "
                f"{type(self._rule).__name__} at one learning rate takes them, in a step of "
                f"length {norm(expected):.2g}."
            )
        return ""

    def _compare(self, update: Update, seen: Tensor, rounding: float) -> str:
        """How `seen`, the loop's gradient or else its step, differs from that of a replay."""
        lr = update.step.lr if update.gradient is None else 1.0

        def replayed(passes: list[Pass], share: float | None = None) -> Tensor:
            gradient = self._gradient(update, passes, share)
            flat = self._flat(gradient)
            self._largest = max(self._largest, norm(flat.nan_to_num(0, 0, 0)))
            return flat if update.gradient is not None else self._stepped(update, gradient)

        def allowed(expected: Tensor, autocast: torch.dtype | None) -> float:
            size = norm(expected) + _FLOOR * lr * self._largest
            short = autocast is not None or seen.itemsize < 4
            return (_SHORT_TOLERANCE if short else TOLERANCE) * size + rounding

        x = update.step.x
        whole = [Pass(len(x), self._weights[0].dtype if x.is_floating_point() else x.dtype)]
        spans = list(_spans(update.passes, len(x)))[:4]
        for passes in spans or [whole]:
            expected = replayed(passes)
            limit = allowed(expected, passes[0].autocast)
            if not norm(seen - expected) > limit:  # a replay that overflows shows nothing
                self._has_matched, self._most_parts = True, max(self._most_parts, len(passes))
                return ""
        for parts in spans:
            most = max(self._most_parts, len(parts))
            for share in dict.fromkeys([1 / len(parts), 1 / most, 1.0] if most > 1 else []):
                other = replayed(parts, share)
                if norm(seen - other) <= allowed(other, parts[0].autocast):
                    self._has_matched, self._most_parts = True, most
                    self._accumulated(update.step, parts, share)
                    return ""
        for _ in range(16):
            if norm((other := replayed(passes)) - expected) > limit:
                if not self._sign_tests.reject(seen, expected, other):
                    return ""
                return "was, as at most steps before, unlike the loss's under other random draws."
        if not spans and not self._has_matched:  # passes that cannot be seen may be in 16 bits
            other = replayed([replace(whole[0], autocast=torch.bfloat16)])
            limit = 4 * norm(other - expected) + allowed(expected, torch.bfloat16)
            if norm(seen - expected) <= limit:
                return ""
        if self.skipped == update.step.number - 1:
            return _UNSEEN_PARTS
        return _difference(seen, expected, update.evaluating)

    def _accumulated(self, step: Step, parts: list[Pass], share: float) -> None:
        """The step's gradient is `share` of the sum of its parts' gradients.

        With weights w on its b examples, it varies as their mean does at a factor of √(b Σw²).
        """
        loss, targets = self._setup.loss, step.y.split([each.rows for each in parts])
        squares = sum(int(loss.counted(y).sum()) * loss.batch_factor(y) ** 2 for y in targets)
        step.factor = share * math.sqrt(len(step.inputs) * squares)
        if step.number == 0:
            self.multiple = share * (1 if loss.summed else len(parts))

    def _gradient(
        self, update: Update, passes: list[Pass], share: float | None
    ) -> list[Tensor | None]:
        """The gradient of the batch's loss or, with `share`, of that share of each pass's loss."""
        step, devices, loss = update.step, self._setup.devices, self._setup.loss
        kind = devices.live.type
        # Small gradients underflow in float16, so the loop scales its loss too.
        scale = 256.0 if torch.float16 in (passes[0].autocast, self._weights[0].dtype) else 1.0
        rows = [each.rows for each in passes]
        # Packed inputs get their types as they are unpacked.
        packed = self._setup.dataset.layout is not None
        with devices.as_in_loop():
            _load(update.before, self._copy_weights)
            if self._buffers.names:
                load_tensors(self._copy, passes[0].buffers or self._copied_buffers())
            self._copy.zero_grad()
        for each, x, y in zip(passes, step.x.split(rows), step.y.split(rows), strict=True):
            factor = loss.batch_factor(step.y) if share is None else share * loss.batch_factor(y)
            with torch.enable_grad(), torch.autocast(kind, enabled=False):
                with devices.as_in_loop():
                    if each.random_state is not None:
                        devices.set_random_state(each.random_state)
                    x = x.to(devices.live, x.dtype if packed else each.dtype, copy=True)
                    with torch.autocast(kind, each.autocast, each.autocast is not None, False):
                        outputs = self._copy(x).float().to(devices.measuring)
                (scale * factor * loss(outputs, y).sum()).backward()
        return [None if each.grad is None else each.grad / scale for each in self._copy_weights]

    def _stepped(self, update: Update, gradient: list[Tensor | None]) -> Tensor:
        """The change of the weights that the optimizer's rule makes of `gradient`."""
        _load(update.before, self._weights)
        for group, settings in zip(self._rule.param_groups, update.groups, strict=False):
            group.update(settings, lr=update.step.lr, capturable=False)
        states = update.state or [{}] * len(self._weights)
        for weight, value, state in zip(self._weights, gradient, states, strict=True):
            weight.grad, self._rule.state[weight] = value, {k: cloned(v) for k, v in state.items()}
        self._rule.step()
        return self._flat(self._weights) - update.before

    def _copied_buffers(self) -> Tensors:
        return dict(zip(self._buffers.names, map(cloned, self._buffers.read()), strict=True))

    @torch.no_grad()
    def _flat(self, tensors: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(tensors, self._weights, strict=True)
        parts = (torch.zeros_like(like) if each is None else each for each, like in pairs)
        return torch.cat([(p.to_dense() if p.is_sparse else p).reshape(-1) for p in parts])


@torch.no_grad()
def _load(vector: Tensor, weights: list[Tensor]) -> None:
    parts = vector.split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.copy_(part.view(weight.shape))


def _spans(passes: list[Pass], rows: int) -> Iterator[list[Pass]]:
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
    size, sizes = norm(expected), seen[seen != 0].abs()
    ratio = norm(seen) / size if size else math.inf
    if size and norm(seen - ratio * expected) <= norm(seen - expected) / 10:
        return f"was {ratio:.4g} times what the loss gives, as after clipping or scaling."
    if len(sizes) > 2 and sizes.min() > 0.99 * sizes.max():
        return "had entries of one size, as in a sign update."
    causes = "an added loss term, another loss or batch, clipping or noise"
    if evaluating:
        causes = f"layers in eval() mode, {causes}"
    share = norm(seen - expected) / max(size, norm(seen))
    return f"was {share:.1%} off what the loss gives on the observed batch, as with {causes}."


def norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
