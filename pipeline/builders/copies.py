"""Copies of a user's module for the trials before training, since its constructor may be slow.

A trial on an unfaithful copy would prove nothing. So a module is copied only if nothing tells the
copy from what another call of the constructor gives.
"""

import gc
import weakref
from itertools import pairwise
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.attributes import attributes_of, copy_module, is_scripted, outline
from ..engine.out_of_memory import tolerating
from ..engine.rng import fixed_seed
from .model import Build
from .rehearsal import SEEDS

_CONSTANTS = (type(None), int, float, complex, str, bytes, range, torch.dtype, torch.device)


def for_trials(build: Build, x: Tensor) -> Build:
    """`build`, or an equal that calls it once for each seed that trials share, and twice for 0.

    `x` (batch, ...) is a few inputs on the CPU.
    """
    kept: dict[int, nn.Module] = {}
    with tolerating(Exception):  # the trials will name a fault of the module itself
        if (module := _faithful_copy(build, x)) is not None:
            kept[0] = module

    def copied(seed: int) -> nn.Module:
        if seed in SEEDS and seed not in kept:
            module = build(seed)
            if outline(module) != outline(kept[0]):
                return module
            kept[seed] = module
        return _copy(kept[seed]) if seed in kept else build(seed)

    return copied if kept else build


def _faithful_copy(build: Build, x: Tensor) -> nn.Module | None:
    original = build(0)
    if is_scripted(original) or _has_views(original):
        return None
    copy, rebuilt = _copy(original), build(0)
    if outline(copy) != outline(rebuilt) or _shared(original, copy) != _shared(original, rebuilt):
        return None
    if not all(map(torch.equal, _behaviour(_copy(copy), x), _behaviour(rebuilt, x))):
        return None
    # A part that outlives the module is used from outside it, where no copy takes its place.
    parts = [
        weakref.ref(part)
        for module in (original, rebuilt)
        for part in (*module.modules(), *_tensors(module))
    ]
    del original, rebuilt
    if any(part() is not None for part in parts):
        gc.collect()
    return copy if all(part() is None for part in parts) else None


def _copy(module: nn.Module) -> nn.Module:
    """With the attributes of its parameters, which torch does not copy."""
    copy = copy_module(module)
    for given, parameter in zip(module.parameters(), copy.parameters(), strict=True):
        vars(parameter).update(vars(given))
    return copy


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _has_views(module: nn.Module) -> bool:
    """Whether two of its tensors overlap in memory, or one was computed from another."""
    others = (each.value for each in attributes_of(module).values())
    tensors = {id(t): t for t in (*_tensors(module), *others) if isinstance(t, Tensor)}.values()
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.element_size() * _extent(t)) for t in tensors if t.numel()
    )
    overlap = any(start < end for (_, end), (start, _) in pairwise(spans))
    return overlap or not all(each.is_leaf for each in tensors)


def _extent(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _shared(first: nn.Module, second: nn.Module) -> set[str]:
    """The paths at which both hold the same object, if it can have a state."""

    def held(module: nn.Module) -> dict[str, Any]:
        found = {path: each.value for path, each in attributes_of(module).items()}
        for name, parameter in module.named_parameters():
            found |= {f"{name}.{key}": value for key, value in vars(parameter).items()}
        return found

    others = held(second)
    return {
        path
        for path, value in held(first).items()
        if value is others.get(path) and not _is_constant(value)
    }


def _is_constant(value: Any) -> bool:
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not (value.__closure__ or vars(value)) and _is_constant(defaults)
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


@torch.enable_grad()
def _behaviour(module: nn.Module, x: Tensor) -> list[Tensor]:
    """Its tensors, its outputs in both modes, and its gradients. It changes the module."""
    found = []
    with fixed_seed(0):
        for training in (False, True):
            module.train(training)
            found.append((outputs := module(x.clone())).detach())
        (outputs * torch.randn(outputs.shape)).sum().backward()
    gradients = [torch.zeros(()) if p.grad is None else p.grad for p in module.parameters()]
    return [each.detach().to_dense() for each in (*found, *_tensors(module), *gradients)]
