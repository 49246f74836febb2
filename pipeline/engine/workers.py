"""Threads that each work on one stack at a time.

On a CPU, one stack a core beats one stack on all cores: random draws, factorizations and small
products then run in parallel too.
"""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from .graphs import GraphedNetwork, can_be_graphed
from .memory import stack_size, step_values, total_memory
from .network import Network

# Below this many values a step, threads mostly wait for the interpreter's lock.
_VALUES_PER_WORKER = 2**19
_MOST_WORKERS = 8


class Workers:
    """A context in which `map` runs a function of (network, rows) on each stack."""

    def __init__(self, network: Network, seeds: int, batch: int, device: torch.device) -> None:
        traits, self.cores = network.traits, torch.get_num_threads()
        self.size = stack_size(traits, batch, device)
        values = step_values(traits, batch)
        self.count = busy = 1
        # Dropout draws from torch's one global generator, which threads cannot share.
        if device.type == "cpu" and not traits.stochastic:
            fitting = total_memory(device) // 16 // (values * self.size)
            worthwhile = (seeds if traits.stackable else 1) * values // _VALUES_PER_WORKER
            self.count = busy = max(1, min(self.cores, seeds, fitting, worthwhile, _MOST_WORKERS))
            # Three seeds on two cores end sooner by sharing the cores than by taking turns.
            if self.size == 1 or seeds < 2 * busy:
                self.count = max(busy, min(busy + seeds % busy, fitting))
        self._network, self._local = network, threading.local()
        graphed = device.type == "cuda" and can_be_graphed(network)
        self._kind = GraphedNetwork if graphed else Network
        small = values * min(seeds, self.size) < _VALUES_PER_WORKER
        self._threads_each = 1 if small else self.cores // busy

    def __enter__(self) -> "Workers":
        self._limits = threadpool_limits({"libscipy_openblas": 1, "libopenblas": 1})
        self._pool = ThreadPoolExecutor(self.count, initializer=self._start_thread)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._limits.restore_original_limits()
        torch.set_num_threads(self.cores)

    def partition(self, rows: Tensor) -> list[Tensor]:
        """Stacks of even size, in a number that keeps every worker busy."""
        stacks = math.ceil(len(rows) / self.size / self.count) * self.count
        return list(rows.tensor_split(min(stacks, len(rows)))) if len(rows) else []

    def map(self, work: Callable[[Network, Tensor], None], stacks: Sequence[Tensor]) -> None:
        list(self._pool.map(lambda rows: work(self._local.network, rows), stacks))

    def _start_thread(self) -> None:
        torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
        torch.set_num_threads(self._threads_each)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        network = self._network
        module = copy.deepcopy(network.module)
        self._local.network = self._kind(module, network.loss, network.traits)
