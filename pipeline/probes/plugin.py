"""The probe behind a user's `@measure`, which also finds out whether it reads the test set.

A plugin that reads the test set may leave what it computed in a variable or a cache. Another plugin
that reaches that place depends on the test set too, although it never asks for it. So the places
that a function can reach, its *memos*, are compared before and after each call.
"""

import inspect
import logging
import math
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.measures import PROBE_PREFIX
from ..engine.network import Tensors
from ..engine.rng import fixed_seed, torch_seed
from ..engine.sampling import SeedData
from ..engine.stack import Stack
from ..store.arrays import read_arrays
from ..store.layout import RunFolder
from ..support.importing import explain, user_code, user_object
from ..support.sources import is_installed
from .base import ArraySpec, FinalProbe

log = logging.getLogger("gapscope")

_REASON_BYTES = 600
_WAYS_TO_THE_TEST_SET = {"x_test", "y_test", "__dict__", "__getstate__", "__reduce__"}
# The user's function may draw from the global generators, which threads cannot share.
_one_at_a_time = threading.Lock()

# How far the search for memos goes: through this many references, and into this many items each.
_DEPTH, _MOST_ITEMS = 8, 64
# An object's id, with the name of one of its variables or else "".
_Place = tuple[int, str]
# By place, its object and a value that changes when its contents do.
_Memos = dict[_Place, tuple[Any, Any]]

# What plugins changed when they read the test set. Holding the objects keeps their ids unique.
_test_set_memos: _Memos = {}


class _Value(NamedTuple):
    """One seed's entries in the probe's arrays."""

    value: float
    reason: str
    held_out: bool


class PluginProbe(FinalProbe):
    """`value` is NaN where the function failed, and `reason` then says why, in UTF-8.

    `held_out` says whether the function reached for the test set, or for what a plugin kept of it.
    """

    version = 2

    @property
    def target(self) -> str:
        return self.name.removeprefix(PROBE_PREFIX)

    def settings(self) -> dict[str, Any]:
        inputs = user_code(self.target, "plugins").inputs()
        return {"source": user_code(self.target, "plugins").digest()} | (
            {"inputs": inputs} if inputs else {}
        )

    def array_specs(self) -> dict[str, ArraySpec]:
        return {
            "value": ArraySpec(),
            "reason": ArraySpec((_REASON_BYTES,), torch.uint8, 0),
            "held_out": ArraySpec((), torch.bool, False),
        }

    def measure(self, stack: Stack) -> Tensors:
        with _one_at_a_time:
            found = [
                self._successes.get(row) or self._of_seed(stack.select([place]))
                for place, row in enumerate(stack.rows.tolist())
            ]
        values, reasons, held_out = zip(*found, strict=True)
        texts = [reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0") for reason in reasons]
        return {
            "value": torch.tensor(values, dtype=torch.float64),
            "reason": torch.tensor([list(text) for text in texts], dtype=torch.uint8),
            "held_out": torch.tensor(held_out),
        }

    @cached_property
    def _successes(self) -> dict[int, _Value]:
        """By row, the values of an earlier try that failed for other seeds."""
        initial = self.setup.initial_file
        if not (initial and (path := RunFolder(initial.parent).probe(self.key)).exists()):
            return {}
        arrays = read_arrays(path)
        return {
            row: _Value(value, "", bool(arrays["held_out"][row]))
            for row, value in enumerate(np.asarray(arrays.get("value", ())).tolist())
            if math.isfinite(value)
        }

    def _of_seed(self, stack: Stack) -> _Value:
        """The function gets copies, so that it may change them."""
        model, train, test = stack.module(0), stack.samples.train, stack.samples.test
        reads: list[str | _Place] = []  # its ways to the test set, by name or through a memo
        data = _watched(reads.append)(
            train.inputs()[0], train.labels[0].clone(), test.inputs()[0], test.labels[0].clone()
        )
        function = user_object(self.target, "plugins")
        memos = _memos_of(function)
        reads += _test_set_memos.keys() & memos.keys()
        try:
            seed = torch_seed("plugin", stack.seeds[0])
            with fixed_seed(seed, stack.device), torch.enable_grad():
                value = function(model, data)
        except (Exception, SystemExit) as error:
            log.exception("The plugin %s failed for seed %d", self.target, stack.seeds[0])
            return _Value(math.nan, f"{self.target} raised {explain(error)}", bool(reads))
        finally:
            if reads:
                _mark_changed(memos, _memos_of(function))
        if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            reason = f"{self.target} returned a {type(value).__name__}, not one number."
        elif not math.isfinite(value):
            reason = f"{self.target} returned {value}."
        else:
            return _Value(float(value), "", bool(reads))
        log.info("Seed %d: %s", stack.seeds[0], reason)
        return _Value(math.nan, reason, bool(reads))


def _watched(on_read: Callable[[str], None]) -> type[SeedData]:
    """A `SeedData` that tells of each way to its test set: by name, by `vars`, or by a copy."""

    class Watched(SeedData):
        def __getattribute__(self, name: str) -> Any:
            if name in _WAYS_TO_THE_TEST_SET:
                on_read(name)
            return super().__getattribute__(name)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return SeedData, tuple(vars(self).values())

    return Watched


def plugin_probe(name: str) -> type[PluginProbe]:
    return type("PluginProbe", (PluginProbe,), {"name": name})


def _memos_of(function: Callable[..., Any]) -> _Memos:
    """The variables, containers and caches that `function` reaches through the user's own code."""
    found: _Memos = {}
    level: list[Any] = [function]
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(each), each) for each in level if id(each) not in seen]
        level = [part for each in level for part in _visit(each, found)]
    return found


def _mark_changed(before: _Memos, after: _Memos) -> None:
    """Remember the places that a function changed in a call which read the test set."""
    for place, (holder, mark) in after.items():
        if place not in before or before[place][1] != mark:
            _test_set_memos[place] = holder, mark


def _visit(value: Any, found: _Memos) -> Iterator[Any]:
    """Add the places of `value` to `found`, and give the objects that it leads to."""
    if isinstance(value, dict | list | set | tuple):
        items = value.values() if isinstance(value, dict) else value
        found[id(value), ""] = value, (len(value), [*map(id, islice(items, _MOST_ITEMS))])
        yield from islice(items, _MOST_ITEMS)
    elif inspect.isfunction(value):
        if _is_user_module(value.__module__):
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
        if _is_user_module(value.__module__):
            found[id(value), ""] = value, [*map(id, vars(value).values())]
            yield from (getattr(each, "__func__", each) for each in vars(value).values())
    elif isinstance(value, SimpleNamespace) or _is_user_module(type(value).__module__):
        yield from (getattr(value, "__dict__", ()), type(value))


def _named(scope: dict[str, Any], names: Iterable[str], found: _Memos) -> Iterator[Any]:
    """`_visit` for the variables `names`, in `scope` and in the user's modules that it names."""
    names = set(names)
    modules = [each for name in names if inspect.ismodule(each := scope.get(name))]
    for variables in (scope, *(vars(each) for each in modules if _is_user_module(each.__name__))):
        for name in names & variables.keys():
            found[id(variables), name] = variables, id(variables[name])
            yield variables[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _is_user_module(module: str | None) -> bool:
    library = str(module).partition(".")[0] in ("gapscope", *sys.stdlib_module_names)
    return not library and not is_installed(getattr(sys.modules.get(str(module)), "__file__", None))
