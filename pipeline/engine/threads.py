"""The threads that work on a run's stacks, and how the cores are divided among them.

On a CPU, one stack for each core beats one stack on all cores: random draws, factorizations and
small products then run in parallel too.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from .backends import FusedPerceptron
from .convnet import FusedConvNet
from .cuda_graphs import GraphedNetwork, can_be_graphed
from .hardware import WORKERS_BUDGET, stack_size, step_values
from .network import Network, Traits
from .stack import Helpers

# Below this many values a step, threads mostly wait for the interpreter's lock.
_VALUES_PER_WORKER = 2**19
_MOST_THREADS = 8
# The multiplications of one seed's forward pass.
_LARGE_STEP = 2**24


@dataclass(frozen=True)
class Team:
    """Python threads, and how many of torch's threads each one uses."""

    threads: int
    cores_each: int


@dataclass(frozen=True)
class Division:
    """`workers` take a stack each. `helpers` share one stack's passes over a whole data set."""

    stack_size: int
    workers: Team
    helpers: Team | None = None


def divide_cores(
    traits: Traits,
    seeds: int,
    batch: int,
    device: torch.device,
    cores: int,
    serial: bool = False,
    compiled: bool = False,
) -> Division:
    """With `serial`, one worker takes all steps. `compiled` passes run as kernels on one core."""
    size, values = stack_size(traits, batch, device), step_values(traits, batch)
    # On a small step, waking torch's own threads takes longer than the work that they share.
    small = values * min(seeds, size) < _VALUES_PER_WORKER
    # Until a step is large, kernels on one core beat torch on several.
    single = compiled and batch * traits.size < _LARGE_STEP
    small = small or single
    # A GPU needs one thread to feed it. Dropout draws from torch's one global generator, which
    # threads cannot share.
    if device.type != "cpu" or traits.draws:
        return Division(size, Team(1, 1 if small else cores))

    # The most threads: one for each core, as far as their stacks fit in memory.
    fitting = WORKERS_BUDGET.values(device) // (values * size)
    most = max(1, min(cores, fitting, _MOST_THREADS))
    # Each worker must have enough work in a step to outweigh its Python calls. Seeds that cannot
    # be stacked share no calls, so their work does not add up. A convolution spends several times
    # as long on a value as a linear map does.
    work = values * (3 if traits.channels_last and size == 1 else 1)
    worthwhile = (seeds if traits.stackable else 1) * work // _VALUES_PER_WORKER
    busy = 1 if serial else max(1, min(most, seeds, worthwhile))

    def with_remainder(threads: int) -> int:
        """A further thread for each seed that would be left for a last, partly idle round.

        Three seeds end sooner by sharing two cores than by taking turns on them.
        """
        left_over = seeds % threads if seeds > threads else 0
        return max(threads, min(threads + left_over, fitting))

    # Stacks of several seeds are cut to equal sizes, so only single seeds leave a remainder.
    one_seed_each = size == 1 or seeds < min(2 * busy, worthwhile + 1)
    workers = Team(with_remainder(busy) if one_seed_each else busy, 1 if small else cores // busy)
    # A pass over a whole data set is large, so it can use the cores that the steps leave idle.
    helpers = Team(with_remainder(most), 1 if single else cores // most) if busy < most else None
    return Division(size, workers, helpers)


def prepare_thread(cores: int) -> None:
    """Set up a new thread to compute, with `cores` of torch's own threads."""
    torch.get_num_threads()  # or torch's lazy set-up of the thread undoes the next line
    torch.set_num_threads(cores)
    for kind in (np.float32, np.float64):
        np.finfo(kind)  # NumPy before 2.4 finds its limits by trial at first use, and keeps them
    torch.set_flush_denormal(True)
    torch.set_grad_enabled(False)


class _Pool:
    """Threads with a network each. They start when first needed."""

    def __init__(self, network: Network, graphed: bool, team: Team) -> None:
        self._local = threading.local()

        def start() -> None:
            prepare_thread(team.cores_each)
            self._local.network = GraphedNetwork(network.copy()) if graphed else network.copy()

        self.executor = ThreadPoolExecutor(team.threads, initializer=start)

    def map(self, work: Callable[[Network, Any], Any], items: Sequence[Any]) -> list[Any]:
        return list(self.executor.map(lambda item: work(self._local.network, item), items))


class Workers:
    """A context in which `map` runs a function of (network, rows) on each stack.

    Where the stacks are too few or too small to fill the cores, `helpers` share a stack's passes
    over whole data sets.
    """

    def __init__(
        self,
        network: Network,
        seeds: int,
        batch: int,
        device: torch.device,
        most: int | None = None,
        serial: bool = False,
        stepping: bool = True,
    ) -> None:
        """`most` limits the seeds in a stack. With `serial`, the stacks take turns.

        Without `stepping` they only serve probes, whose large passes in torch can use any cores.
        """
        self._cores = torch.get_num_threads()
        fused = isinstance(network, FusedPerceptron | FusedConvNet)
        compiled = stepping and device.type == "cpu" and fused
        division = divide_cores(network.traits, seeds, batch, device, self._cores, serial, compiled)
        self._division = division
        self._stack_size = min(division.stack_size, most or seeds)
        graphed = device.type == "cuda" and can_be_graphed(network)
        self._pools = [_Pool(network, graphed, division.workers)]
        self.helpers: Helpers | None = None
        if division.helpers is not None:
            self._pools.append(_Pool(network, False, division.helpers))
            self.helpers = self._pools[1].map

    def __enter__(self) -> "Workers":
        self._limits = _libraries().limit(limits={"libscipy_openblas": 1, "libopenblas": 1})
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
        self._limits.restore_original_limits()
        torch.set_num_threads(self._cores)

    def close(self) -> None:
        """End the threads."""
        for pool in self._pools:
            pool.executor.shutdown(cancel_futures=True)

    def partition(self, rows: Tensor) -> list[Tensor]:
        """Stacks of even size, in a number that keeps every worker busy."""
        size, count = self._stack_size, self._division.workers.threads
        stacks = math.ceil(len(rows) / size / count) * count
        return list(rows.tensor_split(min(stacks, len(rows)))) if len(rows) else []

    def map(self, work: Callable[[Network, Tensor], None], stacks: Sequence[Tensor]) -> None:
        self._pools[0].map(work, stacks)

    def call(self, work: Callable[[], None]) -> None:
        """Run `work` in a worker.

        In the calling thread it would start a further team of torch's threads, which go on
        spinning afterwards on the workers' cores.
        """
        self.map(lambda network, rows: work(), [torch.arange(0)])


@cache
def _libraries() -> ThreadpoolController:
    """The loaded BLAS libraries. Finding them takes milliseconds, and NumPy's is loaded by now."""
    return ThreadpoolController()
