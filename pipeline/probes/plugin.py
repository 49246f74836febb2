"""The probe behind a user's `@measure`, which also finds out whether it reads the test set.

A plugin that reads the test set may leave what it computed in a variable or a cache. Another plugin
that reaches that place depends on the test set too, although it never asks for it. So the places
that a function can reach, its *memos*, are compared before and after each call.
"""

import inspect
import logging
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..builders.convention import as_given, given_loss
from ..builders.measure_data import measure_data
from ..config.measures import USED_LOSS, PluginMeasure
from ..engine.network import Tensors
from ..engine.out_of_memory import raise_if_out_of_memory
from ..engine.rng import GENERATOR_LOCK, fixed_seed, torch_seed
from ..engine.stack import Stack
from ..engine.state import State
from ..store.arrays import read_arrays
from ..store.layout import RunFolder
from ..support.importing import explain, user_code
from ..support.live_code import code_objects, is_user_module, note_calls
from .base import TEXT_BYTES, ArraySpec, FinalProbe, text_array

log = logging.getLogger("gapscope")


# How far the search for memos goes: through this many references, and into this many items each.
_DEPTH, _MOST_ITEMS = 8, 64
# An object's id, with the name of one of its variables or else "".
_Place = tuple[int, str]
# By place, its object and a value that changes when its contents do.
_Memos = dict[_Place, tuple[Any, Any]]

# What plugins changed when they read the test set. Holding the objects keeps their ids unique.
_test_set_memos: _Memos = {}
# The versions of a notebook's measures that were seen to leave their own variables alone.
_stateless: set[str] = set()


class _Value(NamedTuple):
    """One seed's entries in the probe's arrays."""

    value: float
    reason: str
    held_out: bool


class PluginProbe(FinalProbe):
    """`value` is NaN where the function failed, and `reason` then says why, in UTF-8.

    `held_out` says whether the function reached for the test set, or for what a plugin kept of it.
    `shared.used_loss` is there if it reached for the run's loss.
    """

    version = 2

    @cached_property
    def plugin(self) -> PluginMeasure:
        entries = map(PluginMeasure.parse, self.setup.config.plugins)
        return next(each for each in entries if each.probe == self.name)

    @property
    def target(self) -> str:
        return f"{self.plugin.module}.{self.plugin.name}"

    def settings(self) -> dict[str, Any]:
        if self.plugin.version:
            return {"source": self.plugin.version}
        inputs = user_code(self.target, "plugins").inputs()
        return {"source": user_code(self.target, "plugins").digest()} | (
            {"inputs": inputs} if inputs else {}
        )

    def about(self) -> dict[str, str]:
        return {"docstring": self.plugin.docstring()}

    def array_specs(self) -> dict[str, ArraySpec]:
        return {
            "value": ArraySpec(),
            "reason": ArraySpec((TEXT_BYTES,), torch.uint8, 0),
            "held_out": ArraySpec((), torch.bool, False),
        }

    def start(self) -> None:
        super().start()
        self.scratch[USED_LOSS] = torch.tensor(False)

    def output(self) -> Tensors:
        return self.arrays | (self.scratch if self.scratch[USED_LOSS] else {})

    def measure(self, stack: Stack) -> Tensors:
        with GENERATOR_LOCK:
            found = [
                self._successes.get(row) or self._of_seed(stack.select([place]))
                for place, row in enumerate(stack.rows.tolist())
            ]
        values, reasons, held_out = zip(*found, strict=True)
        return {
            "value": torch.tensor(values, dtype=torch.float64),
            "reason": text_array(reasons),
            "held_out": torch.tensor(held_out),
        }

    def on_run_end(self, state: State) -> None:
        version = self.plugin.version
        if (
            version
            and version not in _stateless
            and not note_calls(self.plugin.function(), version)
        ):
            _stateless.add(version)

    @cached_property
    def _successes(self) -> dict[int, _Value]:
        """By row, the values of an earlier try that failed for other seeds."""
        (key, prefix), final = self.stored_as or (self.key, ""), self.setup.final_file
        if not (final and (path := RunFolder(final.parent).probe(key)).exists()):
            return {}
        arrays = read_arrays(path, prefix)
        self.scratch[USED_LOSS] |= USED_LOSS in arrays
        return {
            row: _Value(value, "", bool(arrays["held_out"][row]))
            for row, value in enumerate(np.asarray(arrays.get("value", ())).tolist())
            if math.isfinite(value)
        }

    def _of_seed(self, stack: Stack) -> _Value:
        """The function gets copies, so that it may change them."""

        def initial() -> nn.Module:
            weights, buffers = self.setup.initial_tensors(stack.rows)
            return as_given(replace(stack, weights=weights, buffers=buffers).module(0))

        uses: set[str] = set()
        model, function = as_given(stack.module(0)), self.plugin.function()
        loss = partial(given_loss, stack.network)
        data = measure_data(self.setup.dataset, stack.samples, initial, loss, uses.add)
        memos = _memos_of(function)
        if _test_set_memos.keys() & memos.keys():
            uses.add("test set")
        try:
            seed = torch_seed("plugin", stack.seeds[0])
            with fixed_seed(seed, stack.device), torch.enable_grad():
                value, reason = self._checked(function(model, data))
            if reason:
                log.info("Seed %d: %s", stack.seeds[0], reason)
        except (Exception, SystemExit) as error:
            raise_if_out_of_memory(error)
            log.exception("The plugin %s failed for seed %d", self.target, stack.seeds[0])
            value, reason = math.nan, f"{self.target} raised {explain(error)}"
        finally:
            if "test set" in uses:
                _mark_changed(memos, _memos_of(function))
        self.scratch[USED_LOSS] |= "loss" in uses
        return _Value(value, reason, "test set" in uses)

    def _checked(self, value: Any) -> tuple[float, str]:
        """What the function returned as a number, or else NaN and the reason."""
        what = f"a {type(value).__name__}"
        if isinstance(value, Tensor | np.ndarray):
            what += f" of shape {tuple(value.shape)}"
            value = value.item() if math.prod(value.shape) == 1 else value
        if not isinstance(value, numbers.Real):
            return math.nan, f"{self.target} returned {what}, not one number."
        if not math.isfinite(value):
            return math.nan, f"{self.target} returned {value}."
        return float(value), ""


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
        if is_user_module(value.__module__):
            names = (name for code in code_objects(value.__code__) for name in code.co_names)
            yield from _named(value.__globals__, names, found)
        for cell in value.__closure__ or ():
            if "empty" not in repr(cell):
                found[id(cell), ""] = cell, id(cell.cell_contents)
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), vars(value))
    elif hasattr(type(value), "cache_info"):
        found[id(value), ""] = value, value.cache_info().misses
        yield value.__wrapped__
    elif inspect.isclass(value):
        if is_user_module(value.__module__):
            found[id(value), ""] = value, [*map(id, vars(value).values())]
            yield from (getattr(each, "__func__", each) for each in vars(value).values())
    elif isinstance(value, SimpleNamespace) or is_user_module(type(value).__module__):
        yield from (getattr(value, "__dict__", ()), type(value))


def _named(scope: dict[str, Any], names: Iterable[str], found: _Memos) -> Iterator[Any]:
    """`_visit` for the variables `names`, in `scope` and in the user's modules that it names."""
    names = set(names)
    modules = [each for name in names if inspect.ismodule(each := scope.get(name))]
    for variables in (scope, *(vars(each) for each in modules if is_user_module(each.__name__))):
        for name in names & variables.keys():
            found[id(variables), name] = variables, id(variables[name])
            yield variables[name]
