"""What a module holds besides its parameters and buffers: its Python attributes and its hooks.

A step counter, a rate drawn by the constructor or a layer inside a closure is as much part of a
model as its weights, but neither `torch.func` nor `copy.deepcopy` looks after it.
"""

import copy
import pickle
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .out_of_memory import raise_if_out_of_memory

# An attribute's value is stored among the buffers, under its path with this prefix.
ATTRIBUTE = "attribute:"

_BOOKKEEPING = frozenset(vars(nn.Module()))
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_LIBRARIES = frozenset({"torch", "numpy", *sys.stdlib_module_names}) - {"__main__"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NUMBERS: tuple[Any, ...] = (int, float, np.number, np.bool_)
# A longer list or dictionary is data, such as a vocabulary, and is not looked into.
_MOST_ITEMS = 256


class Adapter:
    """Its methods are hooks by which gapscope calls a module. They are no part of the model."""

    def attach(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError

    @staticmethod
    def owns(hook: Any) -> bool:
        return isinstance(getattr(hook, "__self__", None), Adapter)


def adapter_of(module: nn.Module) -> Adapter | None:
    hooks: Any = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return next((hook.__self__ for hook in hooks if Adapter.owns(hook)), None)


@dataclass(frozen=True)
class Attribute:
    """The entry `key` of a dictionary or list, or the contents of a closure's cell."""

    holder: Any
    key: Any = None

    @property
    def value(self) -> Any:
        with suppress(LookupError, ValueError):
            return self.holder.cell_contents if self.key is None else self.holder[self.key]
        return None

    @property
    def is_computed(self) -> bool:
        """Whether it is a tensor that a pass has made from the weights."""
        return isinstance(self.value, Tensor) and not self.value.is_leaf

    def as_tensor(self) -> Tensor | None:
        """A copy of the value, if it is a number, an array or a torch generator that can be set."""
        value = self.value
        if isinstance(self.holder, tuple):
            return None
        if isinstance(value, torch.Generator):
            return value.get_state()
        if isinstance(value, Tensor):
            return None if value.requires_grad else value.clone()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return torch.tensor(value.copy())
        if isinstance(value, _NUMBERS):
            return torch.tensor(float(value), dtype=torch.float64)
        return None

    def restore(self, stored: Tensor) -> None:
        """The reverse of `as_tensor`."""
        value = self.value
        if isinstance(value, torch.Generator):
            value.set_state(stored.cpu().clone())
        elif isinstance(value, Tensor):
            self._set(stored.to(value, copy=True))
        elif isinstance(value, np.ndarray):
            self._set(stored.cpu().numpy().astype(value.dtype))
        elif isinstance(value, _NUMBERS) and (number := stored.item()) != float(value):
            # A counter that starts as the integer 0 may go on in fractions.
            self._set(type(value)(number) if float(number).is_integer() else number)

    def _set(self, value: Any) -> None:
        if self.key is None:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


def attributes_of(module: nn.Module) -> dict[str, Attribute]:
    """By path, all that the layers reach through attributes, containers, hooks and closures."""
    found: dict[str, Attribute] = {}
    seen = set(map(id, module.modules()))
    waiting: list[tuple[str, Any]] = list(module.named_modules())
    for path, owner in waiting:
        for name, attribute in _entries(owner):
            found[inner := f"{path}.{name}" if path else name] = attribute
            if id(value := attribute.value) not in seen:
                seen.add(id(value))
                waiting.append((inner, value))
    return found


def _entries(owner: Any) -> Iterator[tuple[str, Attribute]]:
    """By name, what `owner` holds directly."""

    def of(holder: Any, prefix: str = "") -> Iterator[tuple[str, Attribute]]:
        keys = holder if isinstance(holder, dict) else range(len(holder))
        plain = [key for key in keys if isinstance(key, str | int)]
        return ((f"{prefix}{key}", Attribute(holder, key)) for key in plain)

    if isinstance(owner, nn.Module):
        if not isinstance(owner, torch.jit.ScriptModule):
            # The sizes of torch's own layers never change. Their rates may.
            fixed = (int, tuple) if is_library(type(owner)) else ()
            for name, attribute in of(vars(owner)):
                if name not in _BOOKKEEPING and not isinstance(attribute.value, fixed):
                    yield name, attribute
            yield from of(_hooks(owner, _MODULE_HOOKS), "hook")
        for name, parameter in owner.named_parameters(recurse=False):
            yield from of(_hooks(parameter, _TENSOR_HOOKS), f"{name}.hook")
    elif isinstance(owner, dict | list | tuple):
        yield from of(owner) if len(owner) <= _MOST_ITEMS else ()
    elif isinstance(owner, FunctionType):
        cells = () if is_library(owner) else owner.__closure__ or ()
        yield from zip(owner.__code__.co_freevars, map(Attribute, cells), strict=False)
    elif isinstance(owner, MethodType):
        yield from of((owner.__self__, owner.__func__))
    elif isinstance(owner, partial):
        yield from of((owner.func, owner.args, owner.keywords))
    elif isinstance(owner, SimpleNamespace) or not (
        isinstance(owner, type | ModuleType) or is_library(type(owner))
    ):
        yield from of(getattr(owner, "__dict__", {}))


def is_library(kind: Any) -> bool:
    """Whether a class or function is torch's, NumPy's or Python's."""
    return (kind.__module__ or "").partition(".")[0] in _LIBRARIES


def _hooks(owner: Any, kinds: tuple[str, ...]) -> tuple[Any, ...]:
    hooks = (hook for kind in kinds for hook in (getattr(owner, kind) or {}).values())
    return tuple(hook for hook in hooks if not Adapter.owns(hook))


def has_gradient_hooks(module: nn.Module) -> bool:
    return any(_hooks(layer, _MODULE_HOOKS[2:]) for layer in module.modules()) or any(
        _hooks(parameter, _TENSOR_HOOKS) for parameter in module.parameters()
    )


def drop_parameter_hooks(module: nn.Module) -> None:
    for parameter in module.parameters():
        for kind in _TENSOR_HOOKS:
            (getattr(parameter, kind) or {}).clear()


def is_scripted(module: nn.Module) -> bool:
    return any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())


def outline(module: nn.Module, contents: bool = True) -> dict[str, str]:
    """Each layer's class, and each attribute's value if it is simple, or else its kind.

    With `contents`, an array or a random generator stands for a checksum of what it holds.
    """

    def described(attribute: Attribute) -> str:
        value = attribute.value
        if value is None or isinstance(value, bool | int | float | str | np.generic):
            return repr(value)
        if contents and isinstance(value, _GENERATORS):
            return str(zlib.crc32(pickle.dumps(value)))
        if contents and (tensor := attribute.as_tensor()) is not None:
            flat = tensor.to_dense().cpu().flatten().contiguous()
            return str(zlib.crc32(flat.view(torch.uint8).numpy().data))
        return getattr(value, "__qualname__", None) or type(value).__qualname__

    layers = {f"{path}()": type(layer).__name__ for path, layer in module.named_modules()}
    return layers | {path: described(each) for path, each in attributes_of(module).items()}


def changed(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The paths at which two outlines differ."""
    return [path for path in {**first, **second} if first.get(path) != second.get(path)]


def load_tensors(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    attributes: Mapping[str, Attribute] | None = None,
) -> nn.Module:
    """Give `module` one seed's weights, buffers and stored attributes, in place."""
    # Parameters come last, since a buffer may be a view of one. Through `data`, the copies do not
    # invalidate a graph that an earlier pass at the same weights has kept.
    for name, target in chain(module.named_buffers(), module.named_parameters()):
        if (value := tensors.get(name)) is not None:
            if target.shape != value.shape:  # a buffer that keeps the last batch's activations
                target.data = target.new_empty(value.shape)
            target.data.copy_(value.detach())
    if stored := [name for name in tensors if name.startswith(ATTRIBUTE)]:
        attributes = attributes_of(module) if attributes is None else attributes
        for name in stored:
            if (attribute := attributes.get(name.removeprefix(ATTRIBUTE))) is not None:
                attribute.restore(tensors[name])
    return module


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy that also has the parameters' hooks, and closures over its own layers.

    Computed tensors are detached, and what cannot be copied, such as an open file, is shared.
    """
    memo: dict[int, Any] = {}
    cells: dict[int, tuple[CellType, CellType]] = {}
    values = [each.value for each in attributes_of(module).values()]
    for value in (*values, *module.buffers()):
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__ and not is_library(value):
            for cell in value.__closure__:
                cells.setdefault(id(cell), (cell, CellType()))
            closure = tuple(cells[id(cell)][1] for cell in value.__closure__)
            memo[id(value)] = twin = FunctionType(
                value.__code__, value.__globals__, value.__name__, value.__defaults__, closure
            )
            twin.__kwdefaults__ = value.__kwdefaults__
        elif not isinstance(value, Tensor | nn.Module | np.ndarray) and not any(_entries(value)):
            try:
                copy.deepcopy(value)
            except Exception as error:
                raise_if_out_of_memory(error)
                memo[id(value)] = value
    with torch.no_grad():  # TorchScript clones its parameters, which would make them no leaves
        copied = copy.deepcopy(module, memo)
    for cell, new_cell in cells.values():
        new_cell.cell_contents = copy.deepcopy(Attribute(cell).value, memo)
    for given, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        parameter.requires_grad_(given.requires_grad).grad = None
        registers = parameter.register_hook, parameter.register_post_accumulate_grad_hook
        for kind, register in zip(_TENSOR_HOOKS, registers, strict=True):
            for hook in _hooks(given, (kind,)) if parameter.requires_grad else ():
                register(copy.deepcopy(hook, memo))
    if (adapter := adapter_of(module)) and not adapter_of(copied):  # TorchScript copies no hooks
        adapter.attach(copied)
    return copied


def copy_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A pre-hook. A batch is used more than once, so a module must not change it in place."""
    return tuple(each.clone() if isinstance(each, Tensor) else each for each in inputs)


def has_pre_hooks(layer: nn.Module) -> bool:
    return any(hook is not copy_input for hook in layer._forward_pre_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether any layer runs code besides its class's `forward`."""
    return any(
        has_pre_hooks(layer)
        or layer._forward_hooks
        or layer._backward_hooks
        or "forward" in vars(layer)
        for layer in module.modules()
    )
