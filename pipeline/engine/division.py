"""How a run divides the cores among its seeds.

On a CPU, one stack a core beats one stack on all cores: random draws, factorizations and small
products then run in parallel too.
"""

from dataclasses import dataclass

import torch

from .memory import stack_size, step_values, total_memory
from .network import Traits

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
