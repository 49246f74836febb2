"""What training changes, for all seeds of a run, and how its tensors are laid out in memory."""

import math
import tempfile
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .network import Tensors, Traits


@dataclass(frozen=True)
class State:
    """Every tensor is (seeds, ...). Those of `progress` are on the CPU.

    A record's files hold a state as `flat` names it. That of the initial weights has no optimizer
    and no progress. Only `instances` differs: under each seed's number it has the bytes of that
    seed's custom optimizer, on the CPU. See `optimizer_state.py`.
    """

    weights: Tensors
    buffers: Tensors
    optimizer: Tensors = field(default_factory=dict)
    progress: Tensors = field(default_factory=dict)
    instances: Tensors = field(default_factory=dict)

    @classmethod
    def from_flat(cls, flat: Tensors) -> "State":
        """The reverse of `flat`. It copies nothing, and skips the names of other groups."""
        groups: dict[str, Tensors] = {each.name: {} for each in fields(cls)}
        for key, value in flat.items():
            group, _, name = key.partition(".")
            if group in groups:
                groups[group][name] = value
        return cls(**groups)

    @classmethod
    def at_start(cls, weights: Tensors, buffers: Tensors, optimizer: Tensors) -> "State":
        seeds = len(next(iter(weights.values())))
        progress = {
            "step": torch.zeros(seeds, dtype=torch.int64),
            "outcome": torch.zeros(seeds, dtype=torch.int64),
            # Whether the probes have seen the seed's last weights.
            "closed": torch.zeros(seeds, dtype=torch.bool),
            # The largest loss of a batch so far, and that at which the seed counts as diverged.
            "peak_loss": torch.zeros(seeds),
            "loss_limit": torch.full((seeds,), math.inf),
        }
        return cls(weights, buffers, optimizer, progress)

    @property
    def step(self) -> Tensor:
        return self.progress["step"]

    @property
    def outcome(self) -> Tensor:
        return self.progress["outcome"]

    def model_tensors(self, rows: Tensor | int) -> Tensors:
        """The weights and buffers of some seeds. One row's have no axis of seeds."""
        return {name: value[rows] for name, value in (self.weights | self.buffers).items()}

    def flat(self) -> Tensors:
        """All tensors, under names such as `weights.0.bias`."""
        return {
            f"{group}.{name}": value
            for group, tensors in vars(self).items()
            for name, value in tensors.items()
        }

    def restore(self, flat: Tensors) -> None:
        """Take the values of `flat`, which must hold every tensor."""
        self.instances.clear()
        for name, value in self.flat().items():
            value.copy_(flat[name])
        self.instances.update(State.from_flat(flat).instances)


@dataclass(frozen=True)
class StateAllocator:
    """Where the state of all seeds lives: on a device, or in files under `spill` if it is huge."""

    device: torch.device
    spill: Path | None = None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.spill is None or size == 0:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        with tempfile.TemporaryFile(dir=self.spill) as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=(size,))
        return torch.from_numpy(mapped).view(dtype).view(shape)

    def weight_zeros(
        self, name: str, shape: tuple[int, ...], traits: Traits, dtype: torch.dtype
    ) -> Tensor:
        """A (seeds, ...) weight in the layout that stacks use, which spares transposing it."""
        order = _memory_order(name, len(shape), traits)
        stored = self.zeros(tuple(shape[axis] for axis in order), dtype)
        return stored.permute(*np.argsort(order))

    def keep(self, value: Tensor) -> Tensor:
        """A copy of `value`."""
        return self.zeros(tuple(value.shape), value.dtype).copy_(value)


def _memory_order(name: str, dimensions: int, traits: Traits) -> tuple[int, ...]:
    """The axes of a stacked weight from slowest to fastest, in the order that runs best."""
    if dimensions == 3 and name in traits.linear:
        return 0, 2, 1
    if dimensions == 5 and traits.channels_last:
        return 0, 1, 3, 4, 2
    return tuple(range(dimensions))


def as_slice(rows: Tensor) -> Tensor | slice:
    """Rising rows as a slice where they have no gaps, since a slice needs no copy."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first + 1 == len(rows) else rows


def as_stored(weight: Tensor) -> Tensor:
    """A (seeds, size) view of a stacked weight, in its order in memory."""
    size = weight.shape[1:].numel()
    return weight.as_strided((len(weight), size), (size, 1))


def in_layout(name: str, value: Tensor, traits: Traits) -> Tensor:
    """A copy of a stacked weight in the memory layout that runs fastest."""
    order = _memory_order(name, value.dim(), traits)
    copy = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return copy.copy_(value)
