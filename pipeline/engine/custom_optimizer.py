"""Any `torch.optim.Optimizer` on stacked seeds.

Each seed has an instance of its own, over ordinary parameters of its own, so the update need not be
elementwise. The passes stay stacked: a step hands each instance its seed's gradient, and copies the
new weights back into the stack. The passes of closures are stacked too, by `lockstep.py`.

An optimizer with `train()` and `eval()`, such as a schedule-free one, takes its gradients at other
weights than those that it wants evaluated. The stack always holds the latter, so that every measure
sees them. Each step goes to the former and back, and so takes a second pass.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config.schema import OptimizerConfig
from .hardware import STATE_BUDGET
from .lockstep import MOST_TASKS, ask, in_lockstep
from .network import Gradients, Tensors
from .optimizer_state import Snapshot, restore
from .optimizers import Repeat, clipped
from .out_of_memory import is_out_of_memory
from .per_example import Factored, product
from .rng import seed_generators, torch_seed
from .stack import Stack
from .state import State, StateAllocator, as_slice

# Under this key a parameter group keeps its rate from before the schedule.
_UNSCHEDULED = "lr_before_schedule"
# Odd and near 2⁶⁴ over the golden ratio, so that its multiples spread evenly.
_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class CustomOptimizer:
    """How to make a seed's optimizers, which is one unless the user splits the parameters.

    `packages` hold the user's code. `draws` says whether that may use the global generators, which
    torch's own optimizers never do. States that outgrow memory go to files under `spill`.
    """

    build: Callable[[Tensors], list[torch.optim.Optimizer]]
    packages: tuple[str, ...]
    draws: bool
    spill: Path | None = None


class Instance:
    """One seed's optimizers, over copies of its `weights`. `saved` is a state to go on from."""

    def __init__(
        self, custom: CustomOptimizer, weights: Tensors, seed: int, saved: Tensor | None = None
    ) -> None:
        layout = torch.contiguous_format
        self.parameters: Tensors = {
            name: nn.Parameter(value.clone(memory_format=layout)) for name, value in weights.items()
        }
        if custom.draws:
            seed_generators(torch_seed("optimizer", seed), next(iter(weights.values())).device)
        with torch.enable_grad():
            self.optimizers = custom.build(self.parameters)
        if saved is not None:
            restore(self.optimizers, self.parameters, saved, custom.packages)
        alone = len(self.optimizers) == 1
        self._closures = [_closure_argument(each, alone) for each in self.optimizers]
        self.with_modes = [found for each in self.optimizers for found in _with_modes(each)]
        self.takes_closure = any(self._closures) or bool(self.with_modes)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.optimizers, self.parameters)

    def set_gradients(self, gradients: Iterable[Tensor | None]) -> None:
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient

    def has_overflowed(self) -> bool:
        """Whether the square of a weight or of a gradient is no longer finite."""
        values = [each for p in self.parameters.values() for each in (p, p.grad)]
        return not all(each is None or each.square().sum().isfinite() for each in values)

    def scale_rates(self, factor: float) -> None:
        """As `LambdaLR` does. Without a schedule the rates are left to the optimizer."""
        for group in self.groups:
            if factor != 1 or _UNSCHEDULED in group:
                group["lr"] = group.setdefault(_UNSCHEDULED, group["lr"]) * factor

    @torch.enable_grad()
    def step(self, closure: Callable[[], Tensor], moved: Callable[[], object]) -> None:
        """`moved` is called where the gradients may no longer be those of the parameters."""
        if self.with_modes:
            for each in self.with_modes:
                each.train()
            moved()
        for optimizer, argument in zip(self.optimizers, self._closures, strict=True):
            if argument is None:
                optimizer.step()
            elif argument.kind is argument.KEYWORD_ONLY:
                optimizer.step(closure=closure)  # type: ignore[arg-type]
            else:
                optimizer.step(closure)  # type: ignore[arg-type]
        for each in self.with_modes:
            each.eval()


def nested(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """`optimizer`, and then those that it wraps."""
    found = [optimizer]
    for outer in found:
        inner = (each for each in vars(outer).values() if isinstance(each, torch.optim.Optimizer))
        found.extend(each for each in inner if each not in found)
    return found


def _with_modes(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The outermost optimizer in `optimizer` that has `train()` and `eval()`, if there is one."""
    return [
        each
        for each in nested(optimizer)
        if callable(getattr(each, "train", None)) and callable(getattr(each, "eval", None))
    ][:1]


def _closure_argument(optimizer: torch.optim.Optimizer, alone: bool) -> inspect.Parameter | None:
    """The argument of its `step` that is given the closure, if it gets one.

    An optional closure may change what a user's optimizer does, so it is passed. Torch's own would
    only call it for the gradient that they already have. And where several optimizers share a step,
    the later ones would take their gradient at weights that the first has moved.
    """
    arguments = inspect.signature(type(optimizer).step).parameters
    first = next(islice(arguments.values(), 1, None), None)
    if first is None or (first.default is first.empty and first.kind < first.VAR_POSITIONAL):
        return first
    if not alone or type(optimizer).step.__module__.startswith("torch.optim."):
        return None
    if "closure" in arguments:
        return arguments["closure"].replace(kind=first.KEYWORD_ONLY)
    return first if first.kind is first.VAR_POSITIONAL else None


@dataclass
class Instances:
    """The optimizers of a phase's seeds. Those in use stay alive, and `state` holds the rest."""

    custom: CustomOptimizer
    state: State
    _alive: dict[int, Instance] = field(default_factory=dict)

    def of(self, stack: Stack) -> list[Instance]:
        for place, seed in enumerate(stack.seeds):
            if seed not in self._alive:
                weights = {name: value[place] for name, value in stack.weights.items()}
                saved = self.state.instances.get(str(seed))
                self._alive[seed] = Instance(self.custom, weights, seed, saved)
        return [self._alive[seed] for seed in stack.seeds]

    def release(self, stack: Stack) -> None:
        """Save and drop the stack's instances, if those of all seeds would not fit in memory."""
        weights = sum(value[0].nbytes for value in stack.weights.values())
        size = len(self.state.step) * (self._alive[stack.seeds[0]].snapshot().nbytes + weights)
        cpu = torch.device("cpu")  # a checkpoint packs all live instances there
        if size > min(STATE_BUDGET.bytes(stack.device), STATE_BUDGET.bytes(cpu)):
            files = StateAllocator(
                cpu, self.custom.spill if size > STATE_BUDGET.bytes(cpu) else None
            )
            for seed in stack.seeds:
                packed = self._alive.pop(seed).snapshot().packed()
                self.state.instances[str(seed)] = files.keep(packed)

    def save(self) -> None:
        """Bring `state` up to date."""
        for seed, instance in self._alive.items():
            self.state.instances[str(seed)] = instance.snapshot().packed()


# One seed's mean loss, and its gradient for each trainable tensor that the pass reached.
_Answer = tuple[Tensor, list[Tensor | None]]


@dataclass(frozen=True)
class _Step:
    """An update under way. `factor` scales the rates, and `first` is each seed's first pass."""

    number: int
    factor: float
    first: list[_Answer]
    errors: list[BaseException] = field(default_factory=list)


class CustomUpdates:
    """Updates a stack's weights in place through its seeds' `instances`.

    `purpose` keys the random numbers that they draw. `config.lr` is their largest rate.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        stack: Stack,
        instances: list[Instance],
        purpose: str,
        draws: bool,
    ) -> None:
        self._config, self._stack, self._instances = config, stack, instances
        self._keys = [torch_seed(f"{purpose} optimizer", seed) for seed in stack.seeds if draws]
        # Views of the stack's weights, and the instances' parameters, seed after seed.
        by_seed = zip(*(value.unbind() for value in stack.weights.values()), strict=True)
        self._views = list(by_seed)
        self._flat_views = [view for views in self._views for view in views]
        self._parameters = [p for each in instances for p in each.parameters.values()]
        self._takes_closure = instances[0].takes_closure
        # The passes that each seed's last step took.
        self.passes = [0] * len(instances)

    def step(self, number: int, lr: float, gradients: Gradients, repeat: Repeat) -> None:
        """Make the update `number`, counted from 0."""
        if self._stack.network.traits.plain:  # its pass may itself change weights
            torch._foreach_copy_(self._parameters, self._flat_views)
        self.passes = [1] * len(self._instances)
        step = _Step(number, lr / self._config.lr, self._answers_from(gradients))
        task, serve = partial(self._update, step), partial(self._repeat, repeat)
        # A seed whose loss has blown up is over, and a line search might never end on it.
        places = gradients.losses.sum(1).isfinite().nonzero()[:, 0].tolist()
        if not self._takes_closure:
            for place in places:
                task(place)
        elif places:
            for group in np.array_split(places, math.ceil(len(places) / MOST_TASKS)):
                in_lockstep(task, group.tolist(), serve)
        if step.errors:
            raise step.errors[0]
        torch._foreach_copy_(self._flat_views, self._parameters)

    def _update(self, step: _Step, place: int) -> None:
        """One seed's step."""
        instance, known = self._instances[place], step.first[place]
        weights = list(instance.parameters.values())
        # The weights of the `known` pass, until a closure has handed that out.
        at: Sequence[Tensor] | None = self._views[place]

        def answer() -> _Answer:
            # Most optimizers begin by asking for the pass that the step has already made.
            if at is not None and all(map(torch.equal, weights, at)):
                return known
            found: _Answer = ask()
            self.passes[place] += 1
            self._seed_draws(step, place)
            return found

        def closure() -> Tensor:
            nonlocal at
            (loss, means), at = answer(), None
            instance.set_gradients(means)
            return loss

        def hand_over() -> None:
            # It may change the gradients in place before it asks the closure for them.
            copies = self._takes_closure
            instance.set_gradients(g.clone() if copies and g is not None else g for g in known[1])

        def moved() -> None:
            nonlocal known, at
            known, at = answer(), [each.detach().clone() for each in weights]
            hand_over()

        try:
            hand_over()
            instance.scale_rates(step.factor)
            self._seed_draws(step, place)
            instance.step(closure, moved)
        except BaseException as error:
            # Factorizations raise an error on infinite numbers. That ends one seed, not the run.
            numerical = isinstance(error, Exception) and not is_out_of_memory(error)
            if numerical and instance.has_overflowed():
                for parameter in instance.parameters.values():
                    parameter.detach().fill_(math.nan)
            else:
                step.errors.append(error)
        instance.set_gradients([None] * len(weights))

    @torch.no_grad()
    def _repeat(self, repeat: Repeat, places: list[int]) -> list[_Answer]:
        """One pass for the seeds at `places`, at the weights that their parameters now have."""
        each = [self._instances[place].parameters for place in places]
        if len(places) == 1:
            weights = {name: value.detach()[None] for name, value in each[0].items()}
        else:
            weights = {name: torch.stack([one[name] for one in each]) for name in each[0]}
        return self._answers_from(repeat(weights, as_slice(torch.tensor(places))))

    def _answers_from(self, gradients: Gradients) -> list[_Answer]:
        if self._config.clip is not None:
            gradients = clipped(gradients, self._config.clip)
        seeds, batch = gradients.losses.shape
        means = [
            [None] * seeds if name in gradients.unused else _mean(gradients.sums[name], batch)
            for name in self._stack.weights
        ]
        by_seed = map(list, zip(*means, strict=True))
        return list(zip(gradients.losses.mean(1).unbind(), by_seed, strict=True))

    def _seed_draws(self, step: _Step, place: int) -> None:
        """Key the seed's next draws by its step, and by the passes that it has had in that step."""
        if self._keys:
            draw = step.number * 1009 + self.passes[place]
            seed_generators((self._keys[place] + draw * _STRIDE) % 2**63, self._stack.device)


def _mean(total: Tensor | Factored, batch: int) -> tuple[Tensor, ...]:
    """Each seed's mean gradient, in new memory and in the ordinary layout."""
    if isinstance(total, Factored):
        return product((total.outputs.values / batch).mT, total.inputs).unbind()
    return (total / batch).contiguous().unbind()
