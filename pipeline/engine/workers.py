"""Threads that each work on one stack at a time.

On a CPU, one stack a core beats one stack on all cores: random draws, factorizations and small
products then run in parallel too.
"""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import TracebackType
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .graphs import GraphedNetwork, can_be_graphed
from .memory import stack_size, step_values, total_memory
from .network import Network
from .stack import Helpers

# Below this many values a step, threads mostly wait for the interpreter's lock.
_VALUES_PER_WORKER = 2**19
_MOST_WORKERS = 8


class _Pool:
    """Threads with a network each, and `cores` cores each. They start when first needed."""

    def __init__(self, network: Network, kind: type[Network], size: int, cores: int) -> None:
        self._local = threading.local()
        self.executor = ThreadPoolExecutor(size, "", self._start_thread, (network, kind, cores))

    def map(self, work: Callable[[Network, Any], Any], items: Sequence[Any]) -> list[Any]:
        return list(self.executor.map(lambda item: work(self._local.network, item), items))

    def _start_thread(self, network: Network, kind: type[Network], cores: int) -> None:
        torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
        torch.set_num_threads(cores)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        self._local.network = kind(copy.deepcopy(network.module), network.loss, network.traits)


class Workers:
    """A context in which `map` runs a function of (network, rows) on each stack.

    Where the stacks are too few or too small to fill the cores, `helpers` share a stack's passes
    over whole data sets.
    """

    def __init__(self, network: Network, seeds: int, batch: int, device: torch.device) -> None:
        traits, self.cores = network.traits, torch.get_num_threads()
        self.size = stack_size(traits, batch, device)
        values = step_values(traits, batch)
        self.count = busy = most = fitting = 1
        # Dropout draws from torch's one global generator, which threads cannot share.
        if device.type == "cpu" and not traits.stochastic:
            fitting = total_memory(device) // 16 // (values * self.size)
            most = max(1, min(self.cores, fitting, _MOST_WORKERS))
            # A convolution spends several times as long on a value as a linear map does.
            work = values * (3 if traits.channels_last and self.size == 1 else 1)
            worthwhile = (seeds if traits.stackable else 1) * work // _VALUES_PER_WORKER
            self.count = busy = max(1, min(most, seeds, worthwhile))
            if self.size == 1 or seeds < min(2 * busy, worthwhile + 1):
                self.count = _sharing(busy, seeds, fitting)
        kind = GraphedNetwork if device.type == "cuda" and can_be_graphed(network) else Network
        small = values * min(seeds, self.size) < _VALUES_PER_WORKER
        self._pools = [_Pool(network, kind, self.count, 1 if small else self.cores // busy)]
        self.helpers: Helpers | None = None
        if busy < most:
            threads = _sharing(most, seeds, fitting)
            self._pools.append(_Pool(network, Network, threads, self.cores // most))
            self.helpers = self._pools[1].map

    def __enter__(self) -> "Workers":
        self._limits = _libraries().limit(limits={"libscipy_openblas": 1, "libopenblas": 1})
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for pool in self._pools:
            pool.executor.shutdown(cancel_futures=True)
        self._limits.restore_original_limits()
        torch.set_num_threads(self.cores)

    def partition(self, rows: Tensor) -> list[Tensor]:
        """Stacks of even size, in a number that keeps every worker busy."""
        stacks = math.ceil(len(rows) / self.size / self.count) * self.count
        return list(rows.tensor_split(min(stacks, len(rows)))) if len(rows) else []

    def map(self, work: Callable[[Network, Tensor], None], stacks: Sequence[Tensor]) -> None:
        self._pools[0].map(work, stacks)

    def call(self, work: Callable[[], None]) -> None:
        """In a worker. The caller's own team of threads would go on spinning on their cores."""
        self.map(lambda network, rows: work(), [torch.arange(0)])


def _sharing(cores: int, seeds: int, fitting: int) -> int:
    """Threads for `cores` cores. Three seeds end sooner by sharing two than by taking turns."""
    return max(cores, min(cores + seeds % cores * (seeds > cores), fitting))


@cache
def _libraries() -> ThreadpoolController:
    """Finding them takes milliseconds, and NumPy's is always among the first to be loaded."""
    return ThreadpoolController()
