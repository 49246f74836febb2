"""Whether a loop trains on the training set that it gave, and keeps off its test set.

Examples are compared by a hash of their input and target. One that is in neither set is called
unknown: it is an augmentation of a training example, or it is other data.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .examples import Examples, is_uneven, plain

_HELD_BATCHES = 64
_HELD_VALUES = 2**20
# Unknown examples that are kept, to be compared with their nearest training examples.
_SAMPLE = 64
_GIVE_THE_SET = "Give the Recorder the examples that the loop trains on, as the model gets them."


@dataclass(frozen=True)
class Provenance:
    """Each field is a sentence on what was seen, or empty if it was not."""

    # The loop trained on test examples.
    leak: str = ""
    # It trained on another set than the one given.
    other_set: str = ""
    # Its batches are not plain, even draws from the set given.
    other_draws: str = ""


def in_both(train: Examples, test: Examples) -> Tensor:
    """(test examples,) which are training examples too, unless so many may coincide by chance."""
    own, others = _keys(train.x, train.y), _keys(test.x, test.y)
    shared = np.isin(others, own)
    # A fresh example equals some training example about as often as those equal one another.
    counts = np.unique(own, return_counts=True)[1]
    chance = len(others) * counts[counts > 1].sum() / len(own)
    beyond = shared.sum() > 2 * chance + 3 * math.sqrt(chance + 1)
    is_train = len(own) == len(others) and bool((own == others).all())
    return torch.from_numpy(shared & (beyond or is_train or (shared.all() and not chance)))


class Tally:
    """Counts the examples of a loop's batches. Its memory does not grow with the steps."""

    def __init__(self, train: Examples, test: Examples, batch_size: int) -> None:
        self._train, self._test, self._batch_size = train, test, batch_size
        self._held: list[tuple[Tensor, Tensor]] = []
        self._dtype = train.x.dtype
        self._counts = np.zeros(len(train), np.int64)
        self._draws = self._leaked = self._unknown = 0
        self._distinct: set[int] = set()
        self._sample: list[tuple[Tensor, Tensor]] = []
        self._first_targets: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor) -> None:
        """It keeps the tensors for a while, so they must not change."""
        self._held.append((x, y))
        if len(self._held) >= min(_HELD_BATCHES, _HELD_VALUES // max(1, x.numel())):
            self._count()

    def provenance(self, complete: bool) -> Provenance:
        """`complete` says that it was shown every batch."""
        self._count()
        train, draws, unknown = self._train, self._draws, self._unknown
        leak = other_set = other_draws = ""
        # Among many augmented examples, a few may equal a test example by chance.
        if self._leaked > unknown / 20:
            leak = (
                f"{self._leaked:,} of the {draws:,} examples in the loop's batches are test "
                "examples. Give the Recorder a test set that the loop does not train on."
            )
        if unknown and not train.augmented and not self._is_rounding():
            seen = f"{unknown / draws:.0%} of the examples in the loop's batches are not in the"
            if self._is_other_data():
                other_set = f"{seen} training set. {_GIVE_THE_SET}"
            other_draws = f"{seen} training set as given, as after augmentation in the loop."
        elif not unknown and complete and not train.uneven and (unused := self._unused()):
            other_set = (
                f"The loop never trained on {unused:,} of the {len(train):,} training examples. "
                f"{_GIVE_THE_SET}"
            )
        elif train.uneven or (not unknown and complete and self._is_uneven()):
            other_draws = "The loop's sampler draws some training examples more often than others."
        return Provenance(leak, other_set, other_draws)

    @cached_property
    def _known(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The training set's sorted keys, how often it has each, and the test set's sorted keys.

        A loop may round its inputs to a shorter type, so these are rounded alike.
        """
        train, test = (_keys(s.x.to(self._dtype), s.y) for s in (self._train, self._test))
        return *np.unique(train, return_counts=True), np.unique(test)

    def _count(self) -> None:
        if not self._held:
            return
        x, y = (torch.cat(parts) for parts in zip(*self._held, strict=True))
        self._held, self._dtype, y = [], x.dtype, y.to(self._train.y.dtype)
        keys, (train, _, test) = _keys(x, y), self._known
        places = np.searchsorted(train, keys).clip(max=len(train) - 1)
        known = train[places] == keys
        np.add.at(self._counts, places[known], 1)
        if self._draws < len(self._train):
            self._first_targets.append(y[: len(self._train) - self._draws].cpu())
        self._draws += len(keys)
        if known.all():
            return
        leaked = ~known & (test[np.searchsorted(test, keys).clip(max=len(test) - 1)] == keys)
        rows = np.flatnonzero(~known & ~leaked)
        if self._unknown < _SAMPLE:
            first = torch.from_numpy(rows[: _SAMPLE - self._unknown])
            self._sample.append((plain(x[first]).cpu(), y[first].cpu()))
        if len(self._distinct) <= 4 * len(self._train):
            self._distinct.update(keys[rows].tolist())
        self._leaked += int(leaked.sum())
        self._unknown += len(rows)

    def _unused(self) -> int:
        """The examples never drawn, if more than chance and a dropped last batch explain."""
        size = len(self._train)
        unused = int(self._known[1][self._seen == 0].sum()) if self._draws else 0
        chance = size * math.exp(-self._draws / size)
        allowed = chance + 5 * math.sqrt(chance) + max(2, min(self._batch_size, size / 10))
        return unused if unused > allowed else 0

    def _is_uneven(self) -> bool:
        drawn = self._seen > 0
        return bool(drawn.any()) and is_uneven(self._seen[drawn], self._known[1][drawn])

    @property
    def _seen(self) -> np.ndarray:
        return self._counts[: len(self._known[0])]

    def _is_rounding(self) -> bool:
        """Whether the unknown examples are training examples, prepared in another order of sums."""
        return bool((self._distances(*self._sampled) < 1e-2 * self._spacing).all())

    def _is_other_data(self) -> bool:
        """Other data comes again and again, and augmentation does so only if it moves entries."""
        if len(self._distinct) <= min(4 * len(self._train), self._unknown / 2):
            return bool(self._distances(*self._sampled, moved=True).median() > 1e-2 * self._spacing)
        if self._train.x.dim() > 2:  # a crop can be as far from its image as another image is
            return False
        first, targets = torch.cat(self._first_targets).flatten(), self._train.y.flatten()
        if torch.equal(first.sort().values, targets.sort().values):
            return False
        return bool(self._distances(*self._sampled).median() > 0.8 * self._spacing)

    @cached_property
    def _sampled(self) -> tuple[Tensor, Tensor]:
        x, y = map(torch.cat, zip(*self._sample, strict=True))
        return x, y

    @cached_property
    def _spacing(self) -> float:
        """How far a fresh example lies from the nearest training example."""
        distances = self._distances(self._test.x[:_SAMPLE], self._test.y[:_SAMPLE])
        return float(distances[distances > 0].median().nan_to_num(1.0))

    def _distances(self, x: Tensor, y: Tensor, moved: bool = False) -> Tensor:
        """To the nearest training example. With `moved`, entries' order and signs do not count."""

        def points(x: Tensor, y: Tensor) -> Tensor:
            x = x.reshape(len(x), -1).double()
            x = x.abs().sort(1).values if moved else x
            return torch.cat([x, y.reshape(len(y), -1).double()], 1)

        own, rows = points(x, y), max(1, _HELD_VALUES // x[0].numel())
        parts = zip(self._train.x.split(rows), self._train.y.split(rows), strict=True)
        return torch.stack([torch.cdist(own, points(*part)).amin(1) for part in parts]).amin(0)


def _keys(x: Tensor, y: Tensor) -> np.ndarray:
    """(examples,) 64-bit hashes: sums of the values' bits times fixed odd numbers, wrapping."""
    sizes = [math.prod(part.shape[1:]) for part in (x, y)]
    factors = np.random.default_rng(0).integers(2**63, size=sum(sizes)) | 1
    keys = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    for part, own in zip((x, y), torch.from_numpy(factors).split(sizes), strict=True):
        rows, own = max(1, _HELD_VALUES // len(own)), own.to(x.device)
        for values, total in zip(part.split(rows), keys.split(rows), strict=True):
            values = plain(values).reshape(len(values), -1).to(x.device)
            bits = values.contiguous().view(torch.int32) if values.is_floating_point() else values
            total += (bits * own).sum(1)
    return keys.cpu().numpy()
