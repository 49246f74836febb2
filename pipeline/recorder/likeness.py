"""Recognizing examples that random augmentation has changed, so that no hash finds them.

Two draws of one example show how far augmentation reaches. Whatever lies that close to an example
is a draw of it, provided that distinct examples seldom do.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .examples import Examples

SAMPLE = 256
_COORDINATES = 128
_MOST_VALUES = 2**22
# Chance is judged at a longer distance, since examples lie closer together before augmentation.
_MARGIN = 1.5
_MOST_COPIES = 10


def beyond_chance(count: float, chance: float) -> bool:
    """Whether `count` is far above the number that chance gives on average."""
    return bool(count > 2 * chance + 3 * math.sqrt(chance + 1))


class Likeness:
    """Distances between the examples of two sets, of which one at least is augmented.

    With `moved`, the order and the signs of an input's entries do not count, as flips require.
    """

    def __init__(self, train: Examples, test: Examples, moved: bool) -> None:
        self._moved, self._sets = moved, (train, test)
        size = train.x[0].numel() + train.y[0].numel()
        self._projection = None
        if size > _COORDINATES:
            generator = torch.Generator().manual_seed(0)
            self._projection = torch.randn(size, _COORDINATES, generator=generator)
        self._train, self._test = self._points(train.x, train.y), self._points(test.x, test.y)
        self._rounding = 1e-4 * float((self._train - self._train.mean(0)).norm(dim=1).mean())

    def in_both(self, suspected: bool) -> Tensor | None:
        """(test examples,) which are draws of training examples, or None if some are, but distinct
        examples come as close. `suspected` says that some are known to be."""
        near = _nearest(_some(self._test), self._train)
        if not suspected and not self._stand_out(near, self._apart):
            return torch.zeros(len(self._test), dtype=torch.bool)
        if not self._tells_apart(self._apart):
            return None
        return _nearest(self._test, self._train) <= self._most

    def originals(self) -> np.ndarray | None:
        """For each training example the first that it is a draw of, if many are another's draws."""
        apart = _nearest(_some(self._test), self._train)
        if not (self._stand_out(self._apart, apart) and self._tells_apart(apart)):
            return None
        # Plain test examples may be far from all augmented ones, which lie close together.
        others = _nearest(_some(self._train), self._train, rank=min(len(self._train), _MOST_COPIES))
        if not self._tells_apart(others / _MARGIN):
            return None
        close = (each <= self._most for each in _distances(self._train, self._train))
        first = torch.cat([each.byte().argmax(1) for each in close])
        return first[first].numpy()

    def has_test_examples(self, x: Tensor, y: Tensor) -> bool:
        """Whether some of a loop's examples are draws of test examples."""
        apart = _nearest(_some(self._train), self._test)
        return self._stand_out(_nearest(self._points(x, y), self._test), apart)

    def strangers(self, x: Tensor, y: Tensor) -> Tensor:
        """(examples,) which are no draws of training examples, if there are too many for chance."""
        reach = self._reaches[0]
        far = _nearest(self._points(x, y), self._train) > _MARGIN * reach.max()
        return far & beyond_chance(int(far.sum()), 3 * len(x) / len(reach))

    def _stand_out(self, distances: Tensor, apart: Tensor) -> bool:
        """Whether more of `distances` are in reach than those of distinct examples explain."""
        shares = torch.tensor([0.5, 0.9], dtype=torch.float64)
        reaches = torch.stack([each.quantile(shares) for each in self._reaches if len(each)]).amax(
            0
        )
        for reach in reaches:
            chance = (int((apart <= _MARGIN * reach).sum()) + 1) / len(apart)
            if beyond_chance(int((distances <= reach).sum()), chance * len(distances)):
                return True
        return False

    def _tells_apart(self, apart: Tensor) -> bool:
        return bool((apart <= self._most).double().mean() < 0.2)

    @cached_property
    def _most(self) -> float:
        return 1.1 * float(torch.cat(self._reaches).max())

    @cached_property
    def _apart(self) -> Tensor:
        """From some training examples to the nearest other one."""
        return _nearest(_some(self._train), self._train, rank=2)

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
            if self._moved:
                part = torch.from_numpy(np.sort(part.abs().numpy()))
            part = torch.cat([part, targets.reshape(len(part), -1).float().nan_to_num(0, 0, 0)], 1)
            points.append(part if self._projection is None else part @ self._projection)
        return torch.cat(points).double()


def likenesses(train: Examples, test: Examples) -> list[Likeness]:
    """Both ways to compare the sets, or none if hashes are enough."""
    augmented = train.augmented or test.augmented
    return [Likeness(train, test, moved) for moved in (False, True) if augmented]


def _some(points: Tensor) -> Tensor:
    return points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:SAMPLE]]


def _nearest(points: Tensor, others: Tensor, rank: int = 1) -> Tensor:
    return torch.cat([d.topk(rank, largest=False)[0][:, -1] for d in _distances(points, others)])


def _distances(points: Tensor, others: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(part, others) for part in points.split(max(1, _MOST_VALUES // len(others))))
