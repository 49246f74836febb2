"""Each seed's training set, label noise and batch order."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..config.schema import Config
from ..data.dataset import Dataset
from .rng import stream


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

    def of_seeds(self, seeds: Tensor | slice) -> "Split":
        return replace(self, rows=_of_seeds(self.rows, seeds), labels=_of_seeds(self.labels, seeds))

    def part(self, positions: Tensor | slice) -> "Split":
        """The examples at a slice, or at each seed's own (seeds, count) positions."""
        if isinstance(positions, slice):
            return replace(self, rows=self.rows[:, positions], labels=self.labels[:, positions])
        positions = positions.to(self.rows.device)
        seeds = torch.arange(len(positions), device=positions.device)[:, None]
        return replace(self, rows=self.rows[seeds, positions], labels=self.labels[seeds, positions])

    def inputs(self) -> Tensor:
        """(seeds, count, ...)"""
        if self.rows.stride(0) == 0:
            once = self.pool.index_select(0, self.rows[0])
            return once.expand(len(self.rows), *once.shape)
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

    def of_seeds(self, seeds: Tensor | slice) -> "Samples":
        held_out = None if self.held_out is None else self.held_out.of_seeds(seeds)
        membership = None if self.membership is None else self.membership[seeds]
        train, test, clean = (s.of_seeds(seeds) for s in (self.train, self.test, self.clean_test))
        return Samples(train, test, clean, held_out, membership)


def draw_samples(dataset: Dataset, config: Config, device: torch.device) -> Samples:
    """Draw on the CPU, so that every device trains on the same data."""
    size, seeds, train = config.data.n_train, config.seed_numbers, config.train
    assert size is not None
    draws = list(seeds)
    if train.supersample:
        size *= 2
        draws = [supersample_of(seed, train.supersample_seeds) for seed in seeds]

    def noised(labels: Tensor, purpose: str) -> Tensor:
        if config.data.label_noise == 0:
            return labels
        # Two uniforms an example, so that a larger set or rate extends a smaller one.
        uniform = _stack([stream(purpose, draw).random((labels.shape[1], 2)) for draw in draws])
        classes = (uniform[..., 1] * dataset.num_outputs).long()
        return torch.where(uniform[..., 0] < config.data.label_noise, classes, labels)

    rows = _stack([stream("subset", d).permutation(len(dataset.x))[:size].copy() for d in draws])
    labels = noised(dataset.y[rows], "label noise")
    drawn = Split(dataset.x.to(device), rows.to(device), labels.to(device))

    test_rows = torch.arange(len(dataset.x_test), device=device).expand(len(seeds), -1)
    test_labels = dataset.y_test.expand(len(seeds), *dataset.y_test.shape)
    clean_test = Split(dataset.x_test.to(device), test_rows, test_labels.to(device))
    test = replace(clean_test, labels=noised(test_labels, "test label noise").to(device))
    if not train.supersample:
        return Samples(drawn, test, clean_test)
    member = _stack([stream("membership", seed).integers(2, size=size // 2) for seed in seeds])
    first = 2 * torch.arange(size // 2)
    held_out = drawn.part(first + 1 - member)
    return Samples(drawn.part(first + member), test, clean_test, held_out, member.to(device))


def supersample_of(seed: int, seeds_each: int | None) -> int:
    """The number of the supersample that a seed draws its training set from."""
    return 0 if seeds_each is None else seed // seeds_each


def epoch_order(purpose: str, sampling: str, seeds: list[int], epoch: int, size: int) -> Tensor:
    """(seeds, size) positions in the training set, which an epoch takes batch by batch."""
    generators = [stream(f"{purpose} batches", seed, epoch) for seed in seeds]
    if sampling == "iid":
        return _stack([each.integers(size, size=size) for each in generators])
    return _stack([each.permutation(size) for each in generators])


def random_part(split: Split, count: int, purpose: str, seeds: list[int]) -> Split:
    """At most `count` examples for each seed, the same ones at every call."""
    if count >= len(split):
        return split
    generators = [stream(purpose, seed) for seed in seeds]
    return split.part(
        _stack([each.choice(len(split), count, replace=False) for each in generators])
    )


def _stack(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))
