"""Code that a module runs beyond its layers' own."""

from typing import Any

from torch import Tensor, nn


def copy_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A pre-hook. A batch is used more than once, so a module must not change it in place."""
    return tuple(each.clone() if isinstance(each, Tensor) else each for each in inputs)


def has_pre_hooks(layer: nn.Module) -> bool:
    return any(hook is not copy_input for hook in layer._forward_pre_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    return any(
        has_pre_hooks(layer)
        or layer._forward_hooks
        or layer._backward_hooks
        or "forward" in vars(layer)
        for layer in module.modules()
    )
