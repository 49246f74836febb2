"""Keys that only some choices of a sweep take, as `optimizer.rho` under `optimizer=sgd,sam`.

Such a key applies to the choices that take it, and the other runs go without it. A key that no
choice takes stays in every config, so that the checks of a single run refuse it with their remedy.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..support.importing import refresh, user_object
from .schema import (
    DATA_THAT_TAKES,
    KEYS_OF_ANY_DATA,
    KEYS_OF_ANY_OPTIMIZER,
    OPTIMIZERS_THAT_TAKE,
    Config,
)

GROUPS = ("data", "model", "optimizer")
_THAT_TAKE = {"data": DATA_THAT_TAKES, "optimizer": OPTIMIZERS_THAT_TAKE}
_COMMON = {
    "data": (*KEYS_OF_ANY_DATA, "arguments"),
    "model": ("name", "_target_"),
    "optimizer": (*KEYS_OF_ANY_OPTIMIZER, "arguments"),
}


def with_keys_that_apply(configs: Sequence[Config]) -> list[Config]:
    """Each config without the keys that its choice does not take and another choice does."""
    for group in GROUPS:
        values = [getattr(config, group) for config in configs]
        if len(choices := set(map(_choice, values))) > 1:
            if any(name == "custom" for name, _ in choices):
                refresh()
            taken = [_keys_of(group, value) for value in values]
            for_any = set().union(*taken)
            configs = [
                replace(config, **{group: _without(group, value, for_any - keys)})
                for config, value, keys in zip(configs, values, taken, strict=True)
            ]
    return list(configs)


def _choice(value: Any) -> tuple[str, str | None]:
    """The option's name, and the target if that is the user's."""
    keys = value if isinstance(value, dict) else vars(value)
    return keys["name"], keys.get("_target_") if keys["name"] == "custom" else None


def _keys_of(group: str, value: Any) -> set[str]:
    """The keys that a choice takes. `value` is its part of a config."""
    name, target = _choice(value)
    if name != "custom":
        if group == "model":
            return set(value)
        return {key for key in vars(value) if name in _THAT_TAKE[group].get(key, (name,))}
    keys = {*_COMMON[group], *(value if group == "model" else value.arguments)}
    if not target:
        return keys
    parameters = inspect.signature(user_object(target, f"{group}._target_")).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keys
    return keys & {*_COMMON[group], *parameters}


def _without(group: str, value: Any, keys: set[str]) -> Any:
    """`value` with those keys removed, or at their defaults."""
    if group == "model":
        return {key: each for key, each in value.items() if key not in keys}
    if value.name == "custom":
        return replace(value, arguments={k: v for k, v in value.arguments.items() if k not in keys})
    return replace(value, **{k: v for k, v in vars(type(value)()).items() if k in keys})
