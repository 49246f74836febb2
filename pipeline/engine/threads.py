"""MERGED: write this module's docstring."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from types import TracebackType
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .cuda_graphs import GraphedNetwork, can_be_graphed
from .hardware import stack_size, step_values, total_memory
from .network import Network, Traits
from .stack import Helpers

# MERGED: How a run divides the cores among its seeds.
# MERGED: On a CPU, one stack a core beats one stack on all cores: random draws, factorizations and small
# MERGED: products then run in parallel too.

# Below this many values a step, threads mostly wait for the interpreter's lock.
_VALUES_PER_WORKER = 2**19
_MOST_THREADS = 8


@dataclass(frozen=True)
class Team:
    threads: int
    cores_each: int


@dataclass(frozen=True)
class Division:
    stack_size: int
    workers: Team
    helpers: Team | None = None


def divide_cores(
    traits: Traits, seeds: int, batch: int, device: torch.device, cores: int
) -> Division:
    size, values = stack_size(traits, batch, device), step_values(traits, batch)
    small = values * min(seeds, size) < _VALUES_PER_WORKER
    # Dropout draws from torch's one global generator, which threads cannot share.
    if device.type != "cpu" or traits.draws:
        return Division(size, Team(1, 1 if small else cores))
    fitting = total_memory(device) // 16 // (values * size)

    def sharing(used: int) -> int:
        """Three seeds end sooner by sharing two cores than by taking turns on them."""
        return max(used, min(used + seeds % used * (seeds > used), fitting))

    # A convolution spends several times as long on a value as a linear map does.
    work = values * (3 if traits.channels_last and size == 1 else 1)
    worthwhile = (seeds if traits.stackable else 1) * work // _VALUES_PER_WORKER
    most = max(1, min(cores, fitting, _MOST_THREADS))
    busy = max(1, min(most, seeds, worthwhile))
    one_seed_each = size == 1 or seeds < min(2 * busy, worthwhile + 1)
    workers = Team(sharing(busy) if one_seed_each else busy, 1 if small else cores // busy)
    return Division(size, workers, Team(sharing(most), cores // most) if busy < most else None)


# MERGED: Threads that each work on one stack at a time.


class _Pool:
    """Threads with a network each. They start when first needed."""

    def __init__(self, network: Network, graphed: bool, team: Team) -> None:
        self._local = threading.local()
        start = partial(self._start_thread, network, graphed, team.cores_each)
        self.executor = ThreadPoolExecutor(team.threads, initializer=start)

    def map(self, work: Callable[[Network, Any], Any], items: Sequence[Any]) -> list[Any]:
        return list(self.executor.map(lambda item: work(self._local.network, item), items))

    def _start_thread(self, network: Network, graphed: bool, cores: int) -> None:
        torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
        torch.set_num_threads(cores)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        own = network.copy()
        self._local.network = GraphedNetwork(own.module, own.loss, own.traits) if graphed else own


class Workers:
    """A context in which `map` runs a function of (network, rows) on each stack.

    Where the stacks are too few or too small to fill the cores, `helpers` share a stack's passes
    over whole data sets.
    """

    def __init__(self, network: Network, seeds: int, batch: int, device: torch.device) -> None:
        self._cores = torch.get_num_threads()
        self._division = division = divide_cores(network.traits, seeds, batch, device, self._cores)
        graphed = device.type == "cuda" and can_be_graphed(network)
        self._pools = [_Pool(network, graphed, division.workers)]
        self.helpers: Helpers | None = None
        if division.helpers is not None:
            self._pools.append(_Pool(network, False, division.helpers))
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
        torch.set_num_threads(self._cores)

    def partition(self, rows: Tensor) -> list[Tensor]:
        """Stacks of even size, in a number that keeps every worker busy."""
        size, count = self._division.stack_size, self._division.workers.threads
        stacks = math.ceil(len(rows) / size / count) * count
        return list(rows.tensor_split(min(stacks, len(rows)))) if len(rows) else []

    def map(self, work: Callable[[Network, Tensor], None], stacks: Sequence[Tensor]) -> None:
        self._pools[0].map(work, stacks)

    def call(self, work: Callable[[], None]) -> None:
        """In a worker. The caller's own team of threads would go on spinning on their cores."""
        self.map(lambda network, rows: work(), [torch.arange(0)])


@cache
def _libraries() -> ThreadpoolController:
    """Finding them takes milliseconds, and NumPy's is always among the first to be loaded."""
    return ThreadpoolController()
