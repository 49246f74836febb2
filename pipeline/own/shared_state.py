"""Numbers that all of a class's modules share: its class attributes and its file's globals.

Seeds train in one process, so each would advance such a counter for all the others.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..engine.attributes import is_library
from .rehearsal import Rehearsal

# Values that a counter passes through, early and late in a run.
_COUNTS = (0, 1, 2, 10, 1_001, 1_000_000)


@dataclass(frozen=True)
class _Shared:
    value: float
    assign: Callable[[Any], object]


def shared_counter(rehearsal: Rehearsal) -> str:
    """The name of a shared number that a pass changes and that changes a pass, or ""."""
    module = rehearsal.build(0)
    before = dict(_shared_numbers(module))
    rehearsal.backward(module, 0)
    for name, now in dict(_shared_numbers(module)).items():
        if name in before and now.value != before[name].value:
            state, found = {key: v.clone() for key, v in module.state_dict().items()}, []
            for count in _COUNTS:
                now.assign(type(now.value)(count))
                module.load_state_dict(state)
                with suppress(ArithmeticError):
                    found.append(
                        torch.cat([g.flatten() for g in rehearsal.backward(module, 0).values()])
                    )
            now.assign(before[name].value)
            if any(not torch.equal(each, found[0]) for each in found):
                return name
    return ""


def _shared_numbers(module: nn.Module) -> Iterator[tuple[str, _Shared]]:
    classes = {kind for layer in module.modules() for kind in type(layer).__mro__}
    for kind in (each for each in classes if not is_library(each)):
        for name, value in vars(kind).items():
            yield from _numbers(f"{kind.__name__}.{name}", value, partial(setattr, kind, name))
            if isinstance(value, FunctionType):
                space = value.__globals__
                for each in space.keys() & set(value.__code__.co_names):
                    yield from _numbers(each, space[each], partial(space.__setitem__, each))


def _numbers(
    name: str, value: Any, assign: Callable[[Any], object]
) -> Iterator[tuple[str, _Shared]]:
    """The value itself, or the numbers in it if it is a dictionary or a list."""
    if isinstance(value, int | float):
        yield name, _Shared(value, assign)
    elif isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(value[key], int | float):
                yield f"{name}[{key!r}]", _Shared(value[key], partial(value.__setitem__, key))
