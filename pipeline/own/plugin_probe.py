"""The probe behind a user's own measure."""

import logging
import math
import numbers
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.network import Tensors
from ..engine.stack import Stack
from ..engine.streams import torch_seed
from ..loaded import SeedData
from ..planning import probe_key
from ..probes.base import FinalProbe, Slot
from ..store.arrays import read_arrays
from ..store.layout import RunFolder
from .importing import explain, own_digest, own_inputs, own_object
from .memos import hold_test_set, memos_of, note_test_set
from .plugins import PROBE_PREFIX
from .randomness import own_randomness

log = logging.getLogger("gapscope")

_REASON_BYTES = 600
_WAYS_TO_THE_TEST_SET = {"x_test", "y_test", "__dict__", "__getstate__", "__reduce__"}
# The user's function may draw from the global generators, which threads cannot share.
_one_at_a_time = threading.Lock()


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
        inputs = own_inputs(self.target, "plugins")
        return {"source": own_digest(self.target, "plugins")} | (
            {"inputs": inputs} if inputs else {}
        )

    def slots(self) -> dict[str, Slot]:
        return {
            "value": Slot(),
            "reason": Slot((_REASON_BYTES,), torch.uint8, 0),
            "held_out": Slot((), torch.bool, False),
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
        if not (initial and (path := RunFolder(initial.parent).probe(probe_key(self))).exists()):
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
        reads: list[str] = []
        data = _watched(reads.append)(
            train.inputs()[0], train.labels[0].clone(), test.inputs()[0], test.labels[0].clone()
        )
        function = own_object(self.target, "plugins")
        memos = memos_of(function)
        kept = hold_test_set(memos)
        try:
            seed = torch_seed("plugin", stack.seeds[0])
            with own_randomness(seed, stack.device), torch.enable_grad():
                value = function(model, data)
        except (Exception, SystemExit) as error:
            log.exception("The plugin %s failed for seed %d", self.target, stack.seeds[0])
            return _Value(math.nan, f"{self.target} raised {explain(error)}", kept or bool(reads))
        finally:
            if reads or kept:
                note_test_set(memos, memos_of(function))
        if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            reason = f"{self.target} returned a {type(value).__name__}, not one number."
        elif not math.isfinite(value):
            reason = f"{self.target} returned {value}."
        else:
            return _Value(float(value), "", kept or bool(reads))
        log.info("Seed %d: %s", stack.seeds[0], reason)
        return _Value(math.nan, reason, kept or bool(reads))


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
