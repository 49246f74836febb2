"""How the engine uses a machine: memory budgets, the size of a stack, and torch's settings.

Budgets and sizes depend on the machine and the config, never on the probes, so that a repeated or
resumed run rounds exactly as the first did. They fall, by halves, only if memory is short.
"""

import ctypes
import math
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..support.given_gpu import gpu_workers
from ..support.host_memory import memory_limit
from .network import Traits
from .precision import float32_precision
from .rng import CUDA_BLOCK, kept_randomness


@dataclass(frozen=True)
class Budget:
    """The share of a run's memory on a device that one use may take."""

    share: float

    def bytes(self, device: torch.device) -> int:
        return int(self.share * planned_memory(device))

    def values(self, device: torch.device) -> int:
        """In float32 numbers."""
        return self.bytes(device) // 4


# The weights and moments of all seeds, or one probe's arrays. More go to the CPU, or to a file.
STATE_BUDGET = Budget(1 / 8)
# The steps of all worker threads together.
WORKERS_BUDGET = Budget(1 / 4)
# On a GPU: a stack's step, a step that is kept as a CUDA graph, and a pass over part of a data set.
GPU_STACK_BUDGET = Budget(1 / 8)
CUDA_GRAPH_BUDGET = Budget(1 / 16)
GPU_PASS_BUDGET = Budget(1 / 32)
# What a probe may keep for each stack, in place of computing it again: the per-example gradients
# of a training set, the autograd graph behind Hessian products, and the noise and inputs of
# perturbed passes.
SET_GRADIENTS_BUDGET = Budget(1 / 10)
HESSIAN_GRAPH_BUDGET = Budget(1 / 32)
PERTURBATION_BUDGET = Budget(1 / 64)
# The Gram matrices that wait on a GPU to be factored together, with their float64 copies.
_PENDING_BUDGET = Budget(1 / 16)
# The budgets that can be in use at once come to about this share.
_SHARE_IN_USE = 3 / 4
# A run that is still short of memory after this many halvings needs it for something else.
_MOST_HALVINGS = 5
# On a CPU, a stack's step or a pass holds this many values: few enough to stay near the size of a
# cache, and enough to outweigh its Python calls.
_CPU_VALUES = 2**22


def total_memory(device: torch.device) -> int:
    """Bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()


@dataclass
class MemoryPlan:
    """The memory that the budgets of the run under way are shares of."""

    device: torch.device
    bytes: int
    # The seeds in the run's largest stack. After a halving, no stack may have more.
    seeds: int
    halvings: int = 0

    @property
    def can_shrink(self) -> bool:
        return self.seeds > 1 or self.halvings < _MOST_HALVINGS

    def shrink(self) -> None:
        """Halve the stacks and all budgets."""
        self.bytes //= 2
        self.seeds = math.ceil(self.seeds / 2)
        self.halvings += 1

    def fit(self, data_bytes: int) -> None:
        """Halve the budgets until they fit in what a GPU has free, beside the run's data."""
        if self.device.type == "cuda":
            # What torch has cached for an earlier run is free too.
            cached = torch.cuda.memory_reserved(self.device)
            free = torch.cuda.mem_get_info(self.device)[0] + cached - data_bytes
            least = total_memory(self.device) >> 8
            while _SHARE_IN_USE * self.bytes > max(free, least):
                self.bytes //= 2


# A process completes one run at a time. Outside a run, as under a `Recorder`, there is no plan.
_plan: MemoryPlan | None = None


@contextmanager
def memory_plan(device: torch.device, seeds: int) -> Iterator[MemoryPlan]:
    """The plan of one run. It starts from the device's memory, or this worker's part of a GPU's."""
    global _plan
    sharing = max(1, gpu_workers()) if device.type == "cuda" else 1
    earlier, _plan = _plan, MemoryPlan(device, total_memory(device) // sharing, seeds)
    try:
        yield _plan
    finally:
        _plan = earlier


def planned_memory(device: torch.device) -> int:
    """Bytes."""
    return _plan.bytes if _plan and _plan.device == device else total_memory(device)


def can_use_less_memory() -> bool:
    """Whether a run is under way that will go on with smaller stacks if memory runs out."""
    return _plan is not None and _plan.can_shrink


@cache
def keep_freed_memory() -> None:
    """Have glibc keep what one step frees for the next, which spares the page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


def pass_values(device: torch.device) -> int:
    """How many values one pass over a part of a data set may keep."""
    return max(1, GPU_PASS_BUDGET.values(device)) if device.type == "cuda" else _CPU_VALUES


def pending_values(device: torch.device) -> int:
    """How many entries of Gram matrices may wait to be factored together."""
    # An entry is held in float32, and twice in float64 while it is factored.
    return min(2**26, _PENDING_BUDGET.bytes(device) // 20) if device.type == "cuda" else 2**18


def step_values(traits: Traits, batch: int, examples: bool = True) -> int:
    """About how many values a step of one seed holds at once, with per-example gradients or not."""
    if not examples:
        return 2 * traits.size + 2 * batch * traits.activations
    gram = 0 if traits.coupled else 6 * min(batch, 3 * traits.size) ** 2
    return 2 * traits.size + batch * (traits.activations + traits.gradient_size) + gram


def stack_size(traits: Traits, batch: int, device: torch.device) -> int:
    """The most seeds that take a step together."""
    size = _fastest_stack(traits, batch, device) if traits.stackable else 1
    return min(size, _plan.seeds) if _plan and _plan.halvings else size


def fills_the_device(traits: Traits) -> bool:
    """Whether one seed's convolutions are so large that a stack's grouped ones would be slower."""
    return traits.size > 1e6 and any(len(shape) == 4 for shape in traits.shapes.values())


def _fastest_stack(traits: Traits, batch: int, device: torch.device) -> int:
    if device.type == "cuda":
        if fills_the_device(traits):
            return 1
        return max(1, GPU_STACK_BUDGET.values(device) // (step_values(traits, batch) + CUDA_BLOCK))
    # Kernels take linear maps seed by seed, so a larger stack of them only saves Python's calls.
    values = _CPU_VALUES * (2 if traits.linear == traits.shapes.keys() else 1)
    size = values // step_values(traits, batch)
    # On a CPU, vmap's copies around a convolution cost more than a small stack saves.
    return 1 if traits.channels_last and size < 16 else max(1, size)


@contextmanager
def numerics(device: torch.device, module: nn.Module, exact: bool) -> Iterator[None]:
    """Choose kernels that vmap and second derivatives support, and restore the caller's state.

    `exact` turns TF32 convolutions off, since they move a log-det by up to 0.6%.
    """
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with ExitStack() as stack:
        stack.enter_context(kept_randomness(device))
        # vmap loops over an operation that it has no rule for. The rest of the pass is still
        # mapped, and the warning's advice is for torch's developers. The second warning comes from
        # capturing a CUDA graph.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        if "torch._dynamo" in sys.modules:  # as it is once anything has used torch.compile
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        uses_cudnn = device.type == "cuda" and not recurrent
        stack.enter_context(
            float32_precision(("ieee" if exact else "tf32") if uses_cudnn else None)
        )
        if device.type == "cuda":
            # Not by `cudnn.flags`, which reads the older TF32 switch. See `precision.py`.
            flags = {"enabled": uses_cudnn, "deterministic": True, "benchmark": False}
            for name, value in flags.items():
                stack.callback(
                    setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name)
                )
                setattr(torch.backends.cudnn, name, value)
        yield


@contextmanager
def trial_numerics(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Exact `numerics` for a trial pass. Its warnings are dropped, since training repeats them."""
    with numerics(device, module, exact=True):
        warnings.simplefilter("ignore")
        yield
