"""Whether a loop trains on the training set that it gave, and keeps off its test set.

Examples are compared by a hash of their input and target. One that is in neither set is called
unknown: it is an augmentation of a training example, or it is other data. Where the data set itself
augments at random, no hash finds an example again, so they are compared by distance too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..support.errors import UserError
from .examples import SAMPLE, LoopExamples, detached, is_uneven, keys_of, sample_rows

# The unknown examples that are compared with every training example in full.
_COMPARED = 64
# A loop's batches are hashed together once this many of them, or of their values, are waiting.
_HELD_BATCHES, _HELD_VALUES = 64, 2**20
# `_Proximity` projects examples onto this many coordinates, and takes this many values at a time.
_COORDINATES, _MOST_VALUES = 128, 2**22
# Chance is judged at a longer distance, since examples lie closer together before augmentation.
_MARGIN = 1.5
# The most copies of one augmented example that are told from a cluster of distinct examples.
_MOST_COPIES = 10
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


def without_copies(train: LoopExamples, test: LoopExamples) -> LoopExamples:
    """`train` with equal examples once, if it has far more of them than the test set explains."""
    if train.augmented and train.stored is None:
        found = (each.originals() for each in _proximities(train, test))
        return next((train.once(keys) for keys in found if keys is not None), train)
    keys, others = train.keys(), test.keys()
    copies, counts = len(keys) - len(np.unique(keys)), np.unique(others, return_counts=True)[1]
    # The most that the test set allows for the chance of two examples to be equal.
    equal = ((counts * (counts - 1)).sum() + 4) / (len(others) * max(1, len(others) - 1))
    chance = len(keys) * max(equal * len(keys) / 2, np.isin(others, keys).mean())
    many = copies > len(keys) / 20 and _beyond_chance(copies, chance)
    return train.once(keys) if many else train


def in_both(train: LoopExamples, test: LoopExamples) -> Tensor:
    """(test examples,) which are training examples too, unless so many may coincide by chance."""
    shared = _equal_in_both(train, test)
    if train.origins is not None and test.origins is not None:
        same_rows = torch.from_numpy(np.isin(test.origins, train.origins))
        if same_rows.any():
            return shared | same_rows
    hashable = all(each.stored is not None or not each.augmented for each in (train, test))
    if hashable and shared.any():
        return shared
    found = [each.in_both(bool(shared.any())) for each in _proximities(train, test)]
    for alike in found:
        if alike is not None and alike.any():
            return shared | alike
    # A few equal examples are usual in real data, and do not stand for many more.
    if any(alike is None for alike in found) and not 0 < shared.sum() < len(test) / 100:
        raise UserError(
            "Some test examples are training examples too, and the augmentation hides which. Give "
            "a test set that the loop does not train on."
        )
    return shared


def _equal_in_both(train: LoopExamples, test: LoopExamples) -> Tensor:
    keys, others = train.keys(), test.keys()
    shared = np.isin(others, keys)
    # A fresh example equals some training example about as often as those equal one another.
    counts = np.unique(keys, return_counts=True)[1]
    chance = len(others) * counts[counts > 1].sum() / len(keys)
    beyond = _beyond_chance(shared.sum(), chance)
    is_train = len(keys) == len(others) and bool((keys == others).all())
    return torch.from_numpy(shared & (beyond or is_train or (shared.all() and not chance)))


class Tally:
    """Counts the examples of a loop's batches. Its memory does not grow with the steps."""

    def __init__(self, train: LoopExamples, test: LoopExamples, batch_size: int) -> None:
        self._train, self._test, self._batch_size = train, test, batch_size
        self._held: list[tuple[Tensor, Tensor]] = []
        self._dtype = train.x.dtype
        self._counts = np.zeros(len(train), np.int64)
        self._draws = self._leaked = self._unknown = 0
        self._distinct: set[int] = set()
        # The unknown examples with the least keys, which are a fair sample of them all.
        self._sample_keys = np.zeros(0, np.int64)
        self._sampled = train.x[:0], train.y[:0]
        # The targets of one epoch with unknown examples, which starts at the draw `_epoch_start`.
        self._epoch_targets: list[Tensor] = []
        self._epoch_start = 0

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
        if self._leaked > unknown / 20 + 3 * draws * self._share_by_chance():
            leak = (
                f"{self._leaked:,} of the {draws:,} examples in the loop's batches are test "
                "examples. Give the Recorder a test set that the loop does not train on."
            )
        elif unknown and any(each.has_test_examples(*self._sampled) for each in self._proximities):
            leak = (
                "The loop's batches hold augmented test examples. Give the Recorder a test set "
                "that the loop does not train on."
            )
        if unknown and (added := train.added()) > len(train) / 50:
            other_set = (
                f"The training loader gave {len(train):,} examples when the Recorder was made, and "
                f"{added:,} others by the end. {_GIVE_THE_SET}"
            )
        elif unknown and (share := self._outlier_share()):
            seen = f"{share * unknown / draws:.0%} of the examples in the loop's batches are not in"
            if self._is_other_data():
                other_set = f"{seen} the training set. {_GIVE_THE_SET}"
            other_draws = f"{seen} the training set as given, as after augmentation in the loop."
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
        train, test = (keys_of(s.x.to(self._dtype), s.y) for s in (self._train, self._test))
        return *np.unique(train, return_counts=True), np.unique(test)

    def _count(self) -> None:
        if not self._held:
            return
        x, y = (torch.cat(parts) for parts in zip(*self._held, strict=True))
        self._held, self._dtype, y = [], x.dtype, y.to(self._train.y.dtype)
        keys, (train, _, test) = keys_of(x, y), self._known
        places = np.searchsorted(train, keys).clip(max=len(train) - 1)
        known = train[places] == keys
        np.add.at(self._counts, places[known], 1)
        size, start = len(self._train), self._draws
        if not self._unknown and not known.all() and (first := start + known.argmin()) >= size:
            self._epoch_targets, self._epoch_start = [], -(-int(first) // size) * size
        if (end := self._epoch_start + size - start) > 0:
            self._epoch_targets.append(y[max(0, end - size) : end].cpu())
        self._draws += len(keys)
        if known.all():
            return
        leaked = ~known & (test[np.searchsorted(test, keys).clip(max=len(test) - 1)] == keys)
        rows = np.flatnonzero(~known & ~leaked)
        self._add_to_sample(x, y, keys, rows)
        if len(self._distinct) <= 4 * len(self._train):
            self._distinct.update(keys[rows].tolist())
        self._leaked += int(leaked.sum())
        self._unknown += len(rows)

    def _share_by_chance(self) -> float:
        """The share of the data set's augmentations that equal a test example and no other."""
        if not (self._leaked and self._train.augmented):
            return 0.0
        (x, y), (train, _, test) = self._train.draws[1], self._known
        keys = keys_of(x.to(self._dtype), y)
        return float((np.isin(keys, test) & ~np.isin(keys, train)).mean())

    def _add_to_sample(self, x: Tensor, y: Tensor, keys: np.ndarray, rows: np.ndarray) -> None:
        if len(self._sample_keys) == SAMPLE:
            rows = rows[keys[rows] < self._sample_keys[-1]]
        if len(rows):
            both = np.concatenate([self._sample_keys, keys[rows]])
            kept = np.unique(both, return_index=True)[1][:SAMPLE]
            self._sample_keys, (inputs, targets) = both[kept], self._sampled
            self._sampled = (
                torch.cat([inputs, detached(x[rows]).cpu()])[kept],
                torch.cat([targets, y[rows].cpu()])[kept],
            )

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

    @cached_property
    def _proximities(self) -> list["_Proximity"]:
        return _proximities(self._train, self._test)

    @cached_property
    def _outliers(self) -> tuple[Tensor, Tensor]:
        """The sampled examples that the data set's own augmentation does not explain."""
        x, y = self._sampled
        if not self._train.augmented:
            return x, y
        far = self._proximities[0].outliers(x, y)
        return x[far], y[far]

    def _outlier_share(self) -> float:
        """The share of the unknown examples that are outliers. Rounding alone does not count."""
        x, y = self._outliers
        if not len(x) or (self._distances(x, y) < 1e-2 * self._spacing).all():
            return 0.0
        return len(x) / len(self._sample_keys)

    def _is_other_data(self) -> bool:
        """Whether the unknown examples are another data set, and not augmentations.

        Other data recurs in every epoch. Augmentation recurs only if it permutes or flips entries.
        """
        if len(self._distinct) <= min(4 * len(self._train), self._unknown / 2):
            distances = self._distances(*self._outliers, unordered=True)
            return bool(distances.median() > 1e-2 * self._spacing)
        if self._train.x.dim() > 2:  # a crop can be as far from its image as another image is
            return False
        epoch, targets = torch.cat(self._epoch_targets).flatten(), self._train.y.flatten()
        if torch.equal(epoch.sort().values, targets.sort().values):
            return False
        return bool(self._distances(*self._outliers).median() > 0.8 * self._spacing)

    @cached_property
    def _spacing(self) -> float:
        """How far a fresh example lies from the nearest training example."""
        distances = self._distances(self._test.x, self._test.y)
        return float(distances[distances > 0].median().nan_to_num(1.0))

    def _distances(self, x: Tensor, y: Tensor, unordered: bool = False) -> Tensor:
        """To the nearest training example. `unordered` ignores the entries' order and signs."""

        def points(x: Tensor, y: Tensor) -> Tensor:
            x = x.reshape(len(x), -1).double()
            x = x.abs().sort(1).values if unordered else x
            return torch.cat([x, y.reshape(len(y), -1).double()], 1)

        some, rows = points(x[:_COMPARED], y[:_COMPARED]), max(1, _HELD_VALUES // x[0].numel())
        parts = zip(self._train.x.split(rows), self._train.y.split(rows), strict=True)
        return torch.stack([torch.cdist(some, points(*part)).amin(1) for part in parts]).amin(0)


def _beyond_chance(count: float, chance: float) -> bool:
    """Whether `count` is far above the number that chance gives on average."""
    return bool(count > 2 * chance + 3 * math.sqrt(chance + 1))


class _Proximity:
    """Distances between the examples of two sets, of which one at least is augmented.

    Two draws of one example show how far augmentation reaches. Whatever lies that close to an
    example is a draw of it, provided that distinct examples seldom do.

    With `unordered`, the order and the signs of an input's entries do not count, as flips require.
    """

    def __init__(self, train: LoopExamples, test: LoopExamples, unordered: bool) -> None:
        self._unordered, self._sets = unordered, (train, test)
        size = train.x[0].numel() + train.y[0].numel()
        self._projection = None
        if size > _COORDINATES:
            generator = torch.Generator().manual_seed(0)
            self._projection = torch.randn(size, _COORDINATES, generator=generator)
        self._train, self._test = self._points(train.x, train.y), self._points(test.x, test.y)
        self._train_sample = self._train[sample_rows(len(train))]
        self._rounding = 1e-4 * float((self._train - self._train.mean(0)).norm(dim=1).mean())

    def in_both(self, suspected: bool) -> Tensor | None:
        """(test examples,) which are draws of training examples, or None if some are, but distinct
        examples come as close. `suspected` says that some are known to be."""
        if not suspected and not self._are_closer(self._test_distances, self._neighbour_distances):
            return torch.zeros(len(self._test), dtype=torch.bool)
        if not self._separates(self._neighbour_distances):
            return None
        return _nearest(self._test, self._train) <= self._radius

    def originals(self) -> np.ndarray | None:
        """For each training example the first that it is a draw of, if many are another's draws."""
        near, distinct = self._neighbour_distances, self._test_distances
        if not (self._are_closer(near, distinct) and self._separates(distinct)):
            return None
        # Plain test examples may be far from all augmented ones, which lie close together.
        others = _nearest(self._train_sample, self._train, rank=min(len(self._train), _MOST_COPIES))
        if not self._separates(others / _MARGIN):
            return None
        close = (each <= self._radius for each in _distances(self._train, self._train))
        first = torch.cat([each.byte().argmax(1) for each in close])
        return first[first].numpy()

    def has_test_examples(self, x: Tensor, y: Tensor) -> bool:
        """Whether some of a loop's examples are draws of test examples."""
        distinct = _nearest(self._train_sample, self._test)
        return self._are_closer(_nearest(self._points(x, y), self._test), distinct)

    def outliers(self, x: Tensor, y: Tensor) -> Tensor:
        """(examples,) which are no draws of training examples, if there are too many for chance."""
        reach = self._reaches[0]
        far = _nearest(self._points(x, y), self._train) > _MARGIN * reach.max()
        return far & _beyond_chance(int(far.sum()), 3 * len(x) / len(reach))

    def _are_closer(self, distances: Tensor, distinct: Tensor) -> bool:
        """Whether more of `distances` are in reach than those of distinct examples explain."""
        shares = torch.tensor([0.5, 0.9], dtype=torch.float64)
        reaches = torch.stack([each.quantile(shares) for each in self._reaches if len(each)])
        for reach in reaches.amax(0):
            chance = (int((distinct <= _MARGIN * reach).sum()) + 1) / len(distinct)
            if _beyond_chance(int((distances <= reach).sum()), chance * len(distances)):
                return True
        return False

    def _separates(self, distinct: Tensor) -> bool:
        """Whether these distances between distinct examples are mostly beyond `_radius`."""
        return bool((distinct <= self._radius).double().mean() < 0.2)

    @cached_property
    def _radius(self) -> float:
        """The distance within which an example counts as a draw of another."""
        return 1.1 * float(torch.cat(self._reaches).max())

    @cached_property
    def _test_distances(self) -> Tensor:
        """From some test examples to the nearest training example."""
        return _nearest(self._test[sample_rows(len(self._test))], self._train)

    @cached_property
    def _neighbour_distances(self) -> Tensor:
        """From some training examples to the nearest other one."""
        return _nearest(self._train_sample, self._train, rank=2)

    @cached_property
    def _reaches(self) -> list[Tensor]:
        """For each set, the distances between two draws of an example. A plain set has none."""
        found = []
        for examples in self._sets:
            first, second = [self._points(*draw) for draw in examples.draws] or [self._test[:0]] * 2
            found.append((first - second).norm(dim=1) + self._rounding)
        return found

    def _points(self, x: Tensor, y: Tensor) -> Tensor:
        """Long examples are projected at random, which roughly keeps their distances."""
        rows, points = max(1, _MOST_VALUES // x[0].numel()), []
        for inputs, targets in zip(x.split(rows), y.split(rows), strict=True):
            part = inputs.reshape(len(inputs), -1).float().nan_to_num(0, 0, 0)
            if self._unordered:
                part = torch.from_numpy(np.sort(part.abs().numpy()))
            part = torch.cat([part, targets.reshape(len(part), -1).float().nan_to_num(0, 0, 0)], 1)
            points.append(part if self._projection is None else part @ self._projection)
        return torch.cat(points).double()


def _proximities(train: LoopExamples, test: LoopExamples) -> list[_Proximity]:
    """Both ways to compare the sets, or none if hashes are enough."""
    augmented = train.augmented or test.augmented
    return [_Proximity(train, test, unordered) for unordered in (False, True) if augmented]


def _nearest(points: Tensor, others: Tensor, rank: int = 1) -> Tensor:
    return torch.cat([d.topk(rank, largest=False)[0][:, -1] for d in _distances(points, others)])


def _distances(points: Tensor, others: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(part, others) for part in points.split(max(1, _MOST_VALUES // len(others))))
