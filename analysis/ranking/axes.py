"""The hyperparameter axes of a sweep, and the runs that differ along one of them."""

from dataclasses import dataclass
from math import comb

import numpy as np
import pandas as pd

from ..arrays import Array
from ..tables import GROUPS

TRAINING_SIZE = "data.n_train"


@dataclass(frozen=True)
class Axis:
    """Config keys that only ever change together. The first one names the axis.

    `levels` (runs,) numbers each run's value. `groups` holds the sets of runs that agree on
    every other axis and not on this one, as one (members, groups) index array per group size.
    """

    keys: tuple[str, ...]
    levels: Array
    groups: tuple[Array, ...]

    @property
    def name(self) -> str:
        return self.keys[0]

    def pair_count(self) -> int:
        """The number of pairs of runs that share a group."""
        return sum(comb(len(members), 2) * members.shape[1] for members in self.groups)

    def pairs(self, most: int, rng: np.random.Generator) -> Array:
        """The (pairs, 2) runs that differ on this axis alone, or a sample of `most` of them."""
        found, share = [np.empty((0, 2), dtype=np.intp)], most / max(self.pair_count(), 1)
        for members in self.groups:
            count = comb(len(members), 2) * members.shape[1]
            chosen = rng.choice(count, round(share * count), False) if share < 1 else range(count)
            pair, group = np.divmod(chosen, members.shape[1])
            # Pairs are numbered (0, 1), (0, 2), (1, 2), (0, 3), ...
            second = ((1 + np.sqrt(1 + 8 * pair)) // 2).astype(np.intp)
            first = pair - second * (second - 1) // 2
            found.append(np.stack([members[first, group], members[second, group]], axis=1))
        pairs = np.concatenate(found)
        return pairs[self.levels[pairs[:, 0]] != self.levels[pairs[:, 1]]]


def joint_levels(levels: list[Array], runs: int) -> Array:
    """(runs,) numbers from 0 that are equal where all of `levels` are."""
    joint = np.zeros(runs, dtype=np.intp)
    for level in levels:
        joint = pd.factorize(joint * runs + level)[0]
    return joint


def find_axes(configs: pd.DataFrame) -> tuple[Axis, ...]:
    """The axes of `configs`, which has one row per run. A missing value is a level of its own."""
    leading = [key for key in (*GROUPS, TRAINING_SIZE) if key in configs]
    dotted = [key for key in configs if "." in str(key) and key not in leading]
    # Levels are numbered in order of appearance, so one-to-one columns get the same numbers.
    together: dict[tuple[int, ...], list[str]] = {}
    for key in leading + dotted:
        text = configs[key].map(str).where(configs[key].notna())  # a value may be a list
        level = pd.factorize(text, use_na_sentinel=False)[0]
        if level.any():
            together.setdefault(tuple(level), []).append(key)
    if not together and len(configs) > 1:
        together[tuple(range(len(configs)))] = ["run"]
    levels = [np.array(level) for level in together]
    return tuple(
        Axis(tuple(keys), levels[i], _groups(levels[i], levels[:i] + levels[i + 1 :]))
        for i, keys in enumerate(together.values())
    )


def _groups(level: Array, others: list[Array]) -> tuple[Array, ...]:
    context = joint_levels(others, len(level))
    by_size: dict[int, list[Array]] = {}
    order = np.argsort(context, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(context))[:-1]):
        if np.ptp(level[members]):
            by_size.setdefault(len(members), []).append(members)
    return tuple(np.stack(groups, axis=1) for groups in by_size.values())
