"""Whether two imports of a module defined the same things."""

import re
from collections.abc import Mapping
from functools import cached_property
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_PLAIN = (str, bytes, int, float, complex, type(None))
# What Python notes on modules and classes as they are loaded and used.
_BOOKKEEPING = frozenset(
    ("__builtins__", "__cached__", "__loader__", "__path__", "__spec__", "__warningregistry__")
) | {"__annotations__", "__slotnames__"}


def define_the_same(first: ModuleType, second: ModuleType) -> bool:
    """Functions are compared by their code, and classes and other objects by their contents."""
    # A submodule becomes an attribute of its package only once it is imported.
    left, right = (
        {
            name: value
            for name, value in _names(module).items()
            if not (isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}")
        }
        for module in (first, second)
    )
    waiting: list[tuple[Any, Any]] = [(left, right)]
    seen = {}
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = a, b  # held, so that no id is used again
        if type(a) in _PLAIN or type(b) in _PLAIN:
            if repr(a) != repr(b):
                return False
        elif isinstance(a, CodeType):
            if a != b:
                return False
        else:
            parts = [type(a), *_contents(a)], [type(b), *_contents(b)]
            if len(parts[0]) != len(parts[1]):
                return False
            waiting.extend(zip(*parts, strict=True))
    return True


def _names(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def _contents(value: Any) -> list[Any]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [value.__qualname__, value.__bases__, _names(value)]
    if isinstance(value, FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, defaults, value.__closure__, vars(value)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    try:
        if isinstance(value, CellType):
            return [value.cell_contents]
        if hasattr(value, "tobytes") or hasattr(value, "numpy"):
            array = value.numpy(force=True) if hasattr(value, "numpy") else value
            return [array.shape, array.tobytes()]
        return [value.__reduce_ex__(4), getattr(value, "__wrapped__", None)]
    except Exception:  # such as a lock or an open file
        return [re.sub(r"0x[0-9a-f]+", "", repr(value))]
