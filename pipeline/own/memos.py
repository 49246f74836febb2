"""The places where a user's function can keep something for later calls.

A plugin that reads the test set may leave what it computed in a cache. Another plugin that reaches
this cache depends on the test set too, although it never asks for it.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, SimpleNamespace
from typing import Any

from .sources import is_installed

_DEPTH, _MOST_ITEMS = 8, 64
# An object's id, with the name of one of its variables or else "".
_Place = tuple[int, str]
# By place, its object and a mark of what it holds.
Memos = dict[_Place, tuple[Any, Any]]

# What plugins changed while they read the test set. Keeping the objects keeps their ids apart.
_filled: Memos = {}


def memos_of(function: Callable[..., Any]) -> Memos:
    """The variables, containers and caches that `function` reaches through the user's own code."""
    found: Memos = {}
    level: list[Any] = [function]
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(each), each) for each in level if id(each) not in seen]
        level = [part for each in level for part in _visit(each, found)]
    return found


def note_test_set(before: Memos, after: Memos) -> None:
    """A function has read the test set between these two states."""
    for place, (holder, mark) in after.items():
        if place not in before or before[place][1] != mark:
            _filled[place] = holder, mark


def hold_test_set(memos: Memos) -> bool:
    return not _filled.keys().isdisjoint(memos)


def _visit(value: Any, found: Memos) -> Iterator[Any]:
    """Add the places of `value` to `found`, and give the objects that it leads to."""
    if isinstance(value, dict | list | set | tuple):
        items = value.values() if isinstance(value, dict) else value
        found[id(value), ""] = value, (len(value), [*map(id, islice(items, _MOST_ITEMS))])
        yield from islice(items, _MOST_ITEMS)
    elif inspect.isfunction(value):
        if _is_own(value.__module__):
            yield from _named(value.__globals__, _names(value.__code__), found)
        for cell in value.__closure__ or ():
            if "empty" not in repr(cell):
                found[id(cell), ""] = cell, id(cell.cell_contents)
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), vars(value))
    elif hasattr(type(value), "cache_info"):
        found[id(value), ""] = value, value.cache_info().misses
        yield value.__wrapped__
    elif inspect.isclass(value):
        if _is_own(value.__module__):
            found[id(value), ""] = value, [*map(id, vars(value).values())]
            yield from (getattr(each, "__func__", each) for each in vars(value).values())
    elif isinstance(value, SimpleNamespace) or _is_own(type(value).__module__):
        yield from (getattr(value, "__dict__", ()), type(value))


def _named(scope: dict[str, Any], names: Iterable[str], found: Memos) -> Iterator[Any]:
    """A name may also be that of a variable in a module of `scope`."""
    names = set(names)
    modules = [each for name in names if inspect.ismodule(each := scope.get(name))]
    for variables in (scope, *(vars(each) for each in modules if _is_own(each.__name__))):
        for name in names & variables.keys():
            found[id(variables), name] = variables, id(variables[name])
            yield variables[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _is_own(module: str | None) -> bool:
    library = str(module).partition(".")[0] in ("gapscope", *sys.stdlib_module_names)
    return not library and not is_installed(getattr(sys.modules.get(str(module)), "__file__", None))
