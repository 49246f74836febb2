"""Reading a user's torch optimizers, and translating them into the engine's terms.

Nothing here changes an optimizer.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...analysis.wording import listed
from ..config.schema import OptimizerConfig
from ..engine.network import Tensors
from ..engine.optimizers import moments_of
from ..support.errors import UserError

# The values that the engine's update rules assume.
_USUAL = {"dampening": 0, "maximize": False, "amsgrad": False}
# The engine has one value of each of these for all tensors.
_SHARED = ("momentum", "weight_decay", "nesterov", "betas", "eps")
_STATE = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


class LoopOptimizer:
    """A loop's optimizers, as one that has the parameter groups of all.

    `members` are in the order of the model's parameters, so the order in which the loop lists or
    steps them does not matter. `kind` is their class if they have one and share no parameter, since
    they then step exactly as one optimizer of that class would.
    """

    def __init__(self, given: Any, model: nn.Module) -> None:
        given = list(given.values()) if isinstance(given, Mapping) else given
        members = list(given) if isinstance(given, list | tuple) else [given]
        if not members or not all(isinstance(each, Optimizer) for each in members):
            raise UserError(
                "The Recorder needs the loop's torch optimizer, or a list of them, as its sixth "
                "argument."
            )
        places = {id(weight): place for place, weight in enumerate(model.parameters())}
        held = {
            each: sorted(places[id(w)] for w in parameters_of(each) if id(w) in places)
            for each in members
        }
        for each in (each for each in held if not held[each]):
            raise UserError(
                f"The optimizer holds none of this {type(model).__name__}'s parameters. Make a new "
                f"{type(each).__name__} for each new model."
            )
        self.members = sorted(held, key=lambda each: (held[each], type(each).__name__))
        # For each member, the places of its tensors among the model's.
        self.places = [held[each] for each in self.members]
        kinds, every = {type(each) for each in members}, [p for each in self.places for p in each]
        shares = len(held) > 1 and len(set(every)) < len(every)
        self.kind = None if shares or len(kinds) > 1 else kinds.pop()
        # The members whose `step` has begun, and those that have stepped in the current update.
        self._stepping: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        self._steps = dict.fromkeys(self.members, 0)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.members for group in each.param_groups]

    @property
    def updates(self) -> int:
        """The most steps that one member has taken while it was watched."""
        return max(self._steps.values())

    @property
    def is_stepping(self) -> bool:
        """Whether the caller is inside a `step`, as a closure is."""
        return bool(self._stepping)

    def state_of(self, weight: Tensor) -> Mapping[str, Any]:
        return next((each.state[weight] for each in self.members if weight in each.state), {})

    def watch(self, after_step: Callable[[Optimizer, bool, bool], None]) -> None:
        """Tell of each member's step, and whether it is the first and the last of its update."""

        def after(member: Optimizer, *arguments: object) -> None:
            # A subclass that calls `super().step()` may run the hooks twice.
            if member not in self._stepping:
                return
            self._stepping.remove(member)
            if member in self._stepped:
                self.begin_update()
            self._stepped.add(member)
            self._steps[member] += 1
            after_step(member, len(self._stepped) == 1, len(self._stepped) == len(self.members))

        self._hooks = [each.register_step_post_hook(after) for each in self.members]
        for each in self.members:
            self._hooks.append(each.register_step_pre_hook(lambda it, *_: self._stepping.add(it)))

    def begin_update(self) -> None:
        self._stepped.clear()

    def stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()


def current_rate(optimizer: LoopOptimizer | None) -> float:
    return _largest(optimizer, "lr")


def parameters_of(optimizer: LoopOptimizer | Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def hyperparameters(optimizer: LoopOptimizer | None) -> list[dict[str, Any]]:
    """Each parameter group's settings."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in ([] if optimizer is None else optimizer.param_groups)
    ]


def has_one_rate(optimizer: LoopOptimizer) -> bool:
    return len({_base_rate(group) for group in optimizer.param_groups}) == 1


def optimizer_config(optimizer: LoopOptimizer | None, noise_var: float) -> OptimizerConfig:
    if optimizer is None:
        return OptimizerConfig("none", 0.0, "own", noise_var=noise_var)
    names = [_name(each) for each in optimizer.members]
    name = names[0] if optimizer.kind and len(set(names)) == 1 else "+".join(sorted(names))
    lr = max(map(_base_rate, optimizer.param_groups))
    momentum, decay = _largest(optimizer, "momentum"), _largest(optimizer, "weight_decay")
    return OptimizerConfig(name, lr, "own", 0.0, momentum, decay, noise_var)


def cannot_continue(optimizer: LoopOptimizer) -> str | None:
    """What keeps the engine from taking further steps as this optimizer would, if anything."""
    kinds = [type(each).__name__ for each in optimizer.members]
    name, groups = kinds[0], optimizer.param_groups
    if optimizer.kind is None or len(set(map(_name, optimizer.members))) > 1:
        return f"mix of {listed(kinds)}"
    if optimizer.kind not in (SGD, Adam, AdamW):
        return name
    for key, usual in _USUAL.items():
        for value in (group.get(key, usual) for group in groups):
            if value != usual:
                return f"{name} with {key}={value}"
    for key in _SHARED:
        if len({_numbers(group.get(key, 0)) for group in groups}) > 1:
            return f"{name} with parameter groups that differ in {key}"
    return None


def on_mean_loss(
    config: OptimizerConfig, optimizer: LoopOptimizer | None, lr: float, multiple: float
) -> OptimizerConfig:
    """The rule that steps on the mean loss as `optimizer`, at `lr`, steps on a `multiple` of it.

    SGD's step grows with the loss, and that of Adam and its kin does not. A weight decay that is
    added to the gradient weighs less beside a larger one, and so does Adam's `eps`.
    """
    decoupled = config.name == "adamw" or _largest(optimizer, "decoupled_weight_decay")
    decay = config.weight_decay / (1 if decoupled else multiple)
    lr *= multiple if optimizer and all(isinstance(each, SGD) for each in optimizer.members) else 1
    config = replace(config, lr=lr, weight_decay=decay)
    if optimizer is None or cannot_continue(optimizer):
        return config
    group = optimizer.param_groups[0]
    if optimizer.kind is SGD:
        return replace(config, nesterov=bool(group["nesterov"]))
    return replace(config, betas=list(_numbers(group["betas"])), eps=float(group["eps"]) / multiple)


def moments(
    optimizer: LoopOptimizer | None,
    config: OptimizerConfig,
    weights: Mapping[str, Tensor],
    multiple: float,
) -> Tensors:
    """The optimizer's running averages of the live `weights`, as the engine keeps one seed's.

    They are those of the mean loss, where the optimizer saw a `multiple` of it.
    """
    if optimizer is None or cannot_continue(optimizer):
        return {}
    states = {name: optimizer.state_of(weight) for name, weight in weights.items()}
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


def _name(member: Optimizer) -> str:
    name = type(member).__name__.lower()
    if type(member) is Adam and member.param_groups[0].get("decoupled_weight_decay"):
        return "adamw"
    if name in ("sgd", "sgld", "adam", "adamw") and type(member) not in (SGD, Adam, AdamW):
        return f"own_{name}"  # the name alone does not say what it does
    return name


def _numbers(setting: Any) -> tuple[float, ...]:
    """Of a setting that is one number or several, each of which may be a tensor."""
    return tuple(map(float, setting if isinstance(setting, list | tuple) else [setting]))


def _largest(optimizer: LoopOptimizer | None, key: str) -> float:
    """Of a setting over the parameter groups. One that is absent counts as 0."""
    groups = [{}] if optimizer is None else optimizer.param_groups
    return max(float(group.get(key) or 0.0) for group in groups)


def _base_rate(group: Mapping[str, Any]) -> float:
    """The rate before a scheduler scales it."""
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0.0)
