"""The hyperparameter axes of a sweep, and the runs that differ along one of them."""

from dataclasses import dataclass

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

    def pairs(self) -> Array:
        """The (pairs, 2) runs that differ on this axis alone."""
        found = [np.empty((0, 2), dtype=np.intp)]
        for members in self.groups:
            first, second = np.triu_indices(len(members), 1)
            found.append(np.stack([members[first].ravel(), members[second].ravel()], axis=1))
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
