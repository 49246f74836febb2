"""MERGED: write this module's docstring."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...analysis.families import ALWAYS, family
from ..builders.setup import Setup
from ..config.measures import families_of
from ..config.schema import OptimizerConfig
from ..engine.network import Tensors
from ..engine.optimizers import moments_of
from ..probes import probe_class
from ..probes.base import Probe

# MERGED: Reading a user's torch optimizer. Nothing here changes it.

# The values that the engine's update rules assume.
_USUAL = {
    "nesterov": False,
    "dampening": 0,
    "maximize": False,
    "amsgrad": False,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
}
_STATE = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


def current_rate(optimizer: Optimizer | None) -> float:
    groups = [{}] if optimizer is None else optimizer.param_groups
    return max(float(group.get("lr") or 0.0) for group in groups)


def has_one_rate(optimizer: Optimizer) -> bool:
    return len({_base_rate(group) for group in optimizer.param_groups}) == 1


def optimizer_config(optimizer: Optimizer | None, noise_var: float) -> OptimizerConfig:
    if optimizer is None:
        return OptimizerConfig("none", 0.0, "own", noise_var=noise_var)
    groups, name = optimizer.param_groups, type(optimizer).__name__.lower()
    if type(optimizer) is Adam and groups[0].get("decoupled_weight_decay"):
        name = "adamw"
    elif name in ("sgd", "sgld", "adam", "adamw") and type(optimizer) not in (SGD, Adam, AdamW):
        name = f"own_{name}"  # the name alone does not say what it does
    momentum, decay = (
        max(float(group.get(key) or 0.0) for group in groups)
        for key in ("momentum", "weight_decay")
    )
    return OptimizerConfig(
        name, max(map(_base_rate, groups)), "own", 0.0, momentum, decay, noise_var
    )


def hyperparameters(optimizer: Optimizer | None) -> list[dict[str, str]]:
    """Each group's settings as text."""
    return [
        {k: repr(v) for k, v in group.items() if k not in ("params", "param_names")}
        for group in ([] if optimizer is None else optimizer.param_groups)
    ]


def cannot_continue(optimizer: Optimizer) -> str | None:
    """What keeps the engine from taking further steps as this optimizer would, if anything."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if type(optimizer) not in (SGD, Adam, AdamW):
        return name
    for key, usual in _USUAL.items():
        for value in (group.get(key, usual) for group in groups):
            if (tuple(value) if isinstance(value, list) else value) != usual:
                return f"{name} with {key}={value}"
    for key in ("momentum", "weight_decay"):
        if len({group.get(key) for group in groups}) > 1:
            return f"{name} with parameter groups that differ in {key}"
    return None


def on_mean_loss(
    config: OptimizerConfig, optimizer: Optimizer | None, lr: float, multiple: float
) -> OptimizerConfig:
    """The rule that steps on the mean loss as `optimizer`, at `lr`, steps on a `multiple` of it.

    SGD's step grows with the loss, and that of Adam and its kin does not. A weight decay that is
    added to the gradient weighs less beside a larger one.
    """
    groups = [] if optimizer is None else optimizer.param_groups
    decoupled = config.name == "adamw" or any(g.get("decoupled_weight_decay") for g in groups)
    decay = config.weight_decay / (1 if decoupled else multiple)
    return replace(
        config, lr=lr * (multiple if isinstance(optimizer, SGD) else 1), weight_decay=decay
    )


def moments(
    optimizer: Optimizer | None,
    config: OptimizerConfig,
    weights: Mapping[str, Tensor],
    multiple: float,
) -> Tensors:
    """The optimizer's running averages of the live `weights`, as the engine keeps one seed's.

    They are those of the mean loss, where the optimizer saw a `multiple` of it.
    """
    if optimizer is None or cannot_continue(optimizer):
        return {}
    states = {name: optimizer.state.get(weight, {}) for name, weight in weights.items()}
    found = {}
    for moment in moments_of(config):
        for name, state in states.items():
            value = state.get(_STATE[moment])
            value = torch.zeros_like(weights[name]) if value is None else value
            value = value.detach().to_dense().to("cpu", torch.float32)
            found[f"{moment}.{name}"] = value[None] / multiple ** (2 if moment == "square" else 1)
    if "mean" in moments_of(config):
        count = max(float(state.get("step", 0)) for state in states.values())
        found["count"] = torch.tensor([count], dtype=torch.float64)
        for name, state in states.items():
            found[f"skipped.{name}"] = found["count"] - float(state.get("step", 0))
    return found


def _base_rate(group: Mapping[str, Any]) -> float:
    """The rate before a scheduler scales it."""
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0.0)


# MERGED: Telling a learning rate that follows the step's own batch from a schedule.
# MERGED: A rate that stands before the loop first touches the batch cannot depend on it. One that is set
# MERGED: later may still be a schedule, which is smooth between a few breaks, or repeats its values.

# So many changes of curvature, within so many new rates, are no schedule's.
_TURNS, _WINDOW = 5, 12
_MOST_REMEMBERED = 4096


class RateCheck:
    def __init__(self, optimizer: Optimizer) -> None:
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
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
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


# MERGED: Which families and probes a user's loop rules out.

_LOCKSTEP = "It compares all seeds at each step, and a Recorder sees one at a time."
_PAIRED = "It needs the paired sampling of `gapscope run train.supersample=true`."
_ASSUMING = ("information", "trajectory")
# They read only the weights, however these came about.
OF_THE_WEIGHTS = frozenset({"gap", "hessian"})


def find_obstacles(
    setup: Setup, optimizer: Optimizer | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Why a loop like this cannot have a family, and why it cannot have a probe of the others."""
    found, of_probes = {"kernel": _LOCKSTEP, "supersample": _PAIRED}, {}
    for each in families_of(setup.config):
        if each.name == ALWAYS or each.name in found:
            continue
        names = each.probes(setup.facts)
        phases = [probe_class(name)(setup).phase() for name in names]
        rules = [phase.optimizer for phase in phases if phase and phase.optimizer]
        if None in phases and not setup.facts.steps:
            found[each.name] = "It needs to watch training, and the model was already trained."
        elif not (rules or "batch_gradients" in names) or each.obstacle(setup.facts):
            continue
        elif optimizer is None:
            found[each.name] = "It takes further steps. Give the Recorder an optimizer."
        elif not has_one_rate(optimizer):
            found[each.name] = "It needs one learning rate, and the parameter groups have several."
        elif (what := cannot_continue(optimizer)) and any(
            rule.name != "sgd" or rule.momentum for rule in rules
        ):
            found[each.name] = (
                f"It takes further steps with the loop's optimizer, and gapscope has no {what}."
            )
        if each.name == "trajectory" and setup.facts.steps and each.name in found:
            # The diameter needs no further steps.
            stepping = (n for n, c in zip(names, phases, strict=True) if c and c.optimizer)
            of_probes = dict.fromkeys(stepping, found.pop(each.name))
    return found, of_probes


def assuming_the_steps(setup: Setup, probes: Sequence[Probe]) -> list[str]:
    """The probes that take the loop's steps to be its optimizer's rule on the given loss.

    Those of `information` sum over these steps, and those of `trajectory` go on taking them.
    """
    summing, continuing = (family(name).probes(setup.facts) for name in _ASSUMING)
    return [
        probe.name
        for probe in probes
        if setup.facts.steps
        and (
            probe.name in continuing and phase.optimizer
            if (phase := probe.phase())
            else probe.name in summing and probe.name not in OF_THE_WEIGHTS
        )
    ]
