"""How much memory there is, and how many seeds it lets the engine stack.

The answers depend on the machine and the config, never on the probes or on what is free at the
moment, so that a repeated or resumed run rounds exactly as the first did.
"""

import ctypes
import platform
from functools import cache

import torch

from ..host_memory import memory_limit
from .network import Traits
from .noise import CUDA_BLOCK

# A CPU stack is kept near the size of a cache, and past the cost of its Python calls.
_CPU_STACK_VALUES = 2**22


def total_memory(device: torch.device) -> int:
    """Bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()


@cache
def keep_freed_memory() -> None:
    """Have glibc keep what one step frees for the next, which would else fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


def pass_values(device: torch.device) -> int:
    """How many values one pass over a part of a data set may keep."""
    return total_memory(device) // 128 if device.type == "cuda" else 2**22


def step_values(traits: Traits, batch: int) -> int:
    """About how many values a measured step of one seed holds at once."""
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
        return max(1, total_memory(device) // 32 // (step_values(traits, batch) + CUDA_BLOCK))
    size = _CPU_STACK_VALUES // step_values(traits, batch)
    # On a CPU, vmap's copies around a convolution cost more than a small stack saves.
    return 1 if traits.channels_last and size < 16 else max(1, size)
