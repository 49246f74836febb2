"""The examples of a run's seeds, as rows of one shared pool, and the order of their batches."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .kernels.compiler import Queue, suits
from .kernels.rows import gather
from .regularizers import Regularizers
from .rng import stream

# The positions in a training set of up to this size fit in 16 bits.
_LONGEST_KEPT = 2**15


@dataclass(frozen=True)
class Split:
    """Examples as rows of a pool that all seeds share.

    `pool` is (examples, ...), `rows` is (seeds, count) and `labels` is (seeds, count, ...).
    """

    pool: Tensor
    rows: Tensor
    labels: Tensor
    # What the mean of its examples' losses is multiplied by, to give the loss of the whole set.
    loss_scale: float = 1.0

    def __len__(self) -> int:
        return self.rows.shape[1]

    @property
    def suits_kernels(self) -> bool:
        return suits(self.pool) and self.pool.is_contiguous() and self.rows.dtype == torch.int64

    def of_seeds(self, seeds: Tensor | slice) -> "Split":
        return replace(self, rows=_of_seeds(self.rows, seeds), labels=_of_seeds(self.labels, seeds))

    def part(self, positions: Tensor | slice) -> "Split":
        """The examples at a slice, or at each seed's own (seeds, count) positions."""
        if isinstance(positions, slice):
            rows, labels = self.rows[:, positions], self.labels[:, positions]
            return Split(self.pool, rows, labels, self.loss_scale)
        positions = positions.to(self.rows.device)
        if self.labels.dim() == 2:  # several times quicker than indexing
            rows, labels = (each.gather(1, positions) for each in (self.rows, self.labels))
            return replace(self, rows=rows, labels=labels)
        seeds = torch.arange(len(positions), device=positions.device)[:, None]
        return replace(self, rows=self.rows[seeds, positions], labels=self.labels[seeds, positions])

    def batches(self, size: int) -> list["Split"]:
        """The examples in order, `size` at a time."""
        parts = zip(self.rows.split(size, 1), self.labels.split(size, 1), strict=True)
        return [Split(self.pool, rows, labels, self.loss_scale) for rows, labels in parts]

    def inputs(self) -> Tensor:
        """(seeds, count, ...)"""
        if self.rows.stride(0) == 0:
            once = self.pool.index_select(0, self.rows[0])
            return once.expand(len(self.rows), *once.shape)
        if self.suits_kernels:
            queue = Queue(self.rows.shape[0])
            inputs = self.pool.new_empty((*self.rows.shape, *self.pool.shape[1:]))
            gather(queue, inputs, self.pool, self.rows)
            queue.run()
            return inputs
        return self.pool.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)


def _of_seeds(values: Tensor, seeds: Tensor | slice) -> Tensor:
    """What all seeds share, as they do a test set, stays one copy."""
    if values.stride(0) == 0 and isinstance(seeds, Tensor):
        return values[: len(seeds)]
    return values[seeds]


@dataclass(frozen=True)
class Samples:
    """The data of a run's seeds, on the device."""

    train: Split
    # Labels noised at the training rate, as the theorems need, and the labels as they came.
    test: Split
    clean_test: Split
    # Under `train.supersample`: the other member of each pair, and which member trains (0 or 1).
    held_out: Split | None = None
    membership: Tensor | None = None
    # What a training pass does to examples. Evaluation takes them as they are.
    regularizers: Regularizers = field(default_factory=Regularizers)

    def of_seeds(self, seeds: Tensor | slice) -> "Samples":
        held_out = None if self.held_out is None else self.held_out.of_seeds(seeds)
        membership = None if self.membership is None else self.membership[seeds]
        train, test, clean = (s.of_seeds(seeds) for s in (self.train, self.test, self.clean_test))
        return Samples(train, test, clean, held_out, membership, self.regularizers)


@dataclass(frozen=True)
class SeedData:
    """One seed's examples, as its model saw them: standardized, and with its label noise."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


@dataclass(frozen=True)
class SeedBatch:
    """One step of one seed. Every tensor is (batch, ...), and docs/regularizers.md describes them.

    `positions` index the seed's training set, and `draws` turned those examples into `x` and `y`.
    """

    positions: Tensor
    x: Tensor | dict[str, Tensor]
    y: Tensor
    masks: dict[str, Tensor]
    draws: dict[str, Tensor]


def epoch_order(purpose: str, sampling: str, seeds: list[int], epoch: int, size: int) -> Tensor:
    """(seeds, size) positions in the training set, which an epoch takes batch by batch."""
    draw = _kept_order if size <= _LONGEST_KEPT else _order
    return from_arrays([draw(purpose, sampling, seed, epoch, size) for seed in seeds]).long()


def _order(purpose: str, sampling: str, seed: int, epoch: int, size: int) -> np.ndarray:
    generator = stream(f"{purpose} batches", seed, epoch)
    return generator.integers(size, size=size) if sampling == "iid" else generator.permutation(size)


@lru_cache(maxsize=512)
def _kept_order(purpose: str, sampling: str, seed: int, epoch: int, size: int) -> np.ndarray:
    """The loop asks again after each stop within an epoch, and so do probes."""
    return _order(purpose, sampling, seed, epoch, size).astype(np.int16)


def random_part(split: Split, count: int, purpose: str, seeds: list[int]) -> Split:
    """At most `count` examples for each seed, the same ones at every call."""
    if count >= len(split):
        return split
    generators = [stream(purpose, seed) for seed in seeds]
    return split.part(
        from_arrays([each.choice(len(split), count, replace=False) for each in generators])
    )


def from_arrays(arrays: list[np.ndarray]) -> Tensor:
    """(seeds, ...) from each seed's draws."""
    return torch.from_numpy(np.stack(arrays))
