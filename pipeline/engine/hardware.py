"""How the engine uses a machine: memory budgets, the size of a stack, and torch's settings.

Budgets and sizes depend on the machine and the config, never on the probes or on what is free at
the moment, so that a repeated or resumed run rounds exactly as the first did.
"""

import ctypes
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

from ..support.host_memory import memory_limit
from .network import Traits
from .rng import CUDA_BLOCK, kept_randomness


@dataclass(frozen=True)
class Budget:
    """The share of a device's memory that one use may take."""

    share: float

    def bytes(self, device: torch.device) -> int:
        return int(self.share * total_memory(device))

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
# On a CPU, a stack's step or a pass holds this many values: few enough to stay near the size of a
# cache, and enough to outweigh its Python calls.
_CPU_VALUES = 2**22


def total_memory(device: torch.device) -> int:
    """Bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()


@cache
def keep_freed_memory() -> None:
    """Have glibc keep what one step frees for the next, which spares the page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


def pass_values(device: torch.device) -> int:
    """How many values one pass over a part of a data set may keep."""
    return GPU_PASS_BUDGET.values(device) if device.type == "cuda" else _CPU_VALUES


def step_values(traits: Traits, batch: int, examples: bool = True) -> int:
    """About how many values a step of one seed holds at once, with per-example gradients or not."""
    if not examples:
        return 2 * traits.size + 2 * batch * traits.activations
    gram = 0 if traits.coupled else 6 * min(batch, 3 * traits.size) ** 2
    return 2 * traits.size + batch * (traits.activations + traits.gradient_size) + gram


def stack_size(traits: Traits, batch: int, device: torch.device) -> int:
    """The most seeds that take a step together."""
    if not traits.stackable:
        return 1
    if device.type == "cuda":
        # Grouped convolutions lose to plain ones once a single net fills the GPU.
        if traits.channels_last and traits.size > 1e6:
            return 1
        return max(1, GPU_STACK_BUDGET.values(device) // (step_values(traits, batch) + CUDA_BLOCK))
    size = _CPU_VALUES // step_values(traits, batch)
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
        if device.type == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            stack.enter_context(
                torch.backends.cudnn.flags(
                    enabled=not recurrent, deterministic=True, allow_tf32=not exact
                )
            )
        yield


@contextmanager
def trial_numerics(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Exact `numerics` for a trial pass. Its warnings are dropped, since training repeats them."""
    with numerics(device, module, exact=True):
        warnings.simplefilter("ignore")
        yield
