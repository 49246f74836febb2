"""Reading a user's torch optimizer, and translating it into the engine's terms.

Nothing here changes the optimizer.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..config.schema import OptimizerConfig
from ..engine.network import Tensors
from ..engine.optimizers import moments_of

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
    return _largest(optimizer, "lr")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def hyperparameters(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    """Each parameter group's settings."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in ([] if optimizer is None else optimizer.param_groups)
    ]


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
    lr = max(map(_base_rate, groups))
    momentum, decay = _largest(optimizer, "momentum"), _largest(optimizer, "weight_decay")
    return OptimizerConfig(name, lr, "own", 0.0, momentum, decay, noise_var)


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
    decoupled = config.name == "adamw" or _largest(optimizer, "decoupled_weight_decay")
    decay = config.weight_decay / (1 if decoupled else multiple)
    lr *= multiple if isinstance(optimizer, SGD) else 1
    return replace(config, lr=lr, weight_decay=decay)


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


def _largest(optimizer: Optimizer | None, key: str) -> float:
    """Of a setting over the parameter groups. One that is absent counts as 0."""
    groups = [{}] if optimizer is None else optimizer.param_groups
    return max(float(group.get(key) or 0.0) for group in groups)


def _base_rate(group: Mapping[str, Any]) -> float:
    """The rate before a scheduler scales it."""
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0.0)
