"""How a gap moves with one swept key while the other keys are held equal.

A seed number fixes the same draws in every run, so runs are compared seed by seed. Each seed's
differences are averaged over the settings of the other keys, and the 95% interval is Student's over
seeds. Where a pair of values is picked from several, Bonferroni's correction widens it.

Runs on the same data share the sampling error of its test set and pool, which cancels in their
difference. Between runs on different data, the interval includes that error for both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import comb, nan
from numbers import Real

import numpy as np
import pandas as pd

from ..arrays import Array
from ..ranking.inputs import Axis, joint_levels
from ..results import GAPS, mean_and_stderr
from ..tables import standard_rows
from ..wording import listed, number, with_error
from .content import Content, setting

_LEVEL = 0.05
# Keys that change how the same examples look, and keys that choose among them or relabel them.
_RESHAPING = {"data.resize", "data.standardize"}
_DRAWING = {"data.n_train", "data.label_noise", "train.supersample", "train.supersample_seeds"}


@dataclass(frozen=True)
class _Change:
    """Two means over the same seeds. `margin` is half the interval, or NaN with a single seed."""

    before: float
    after: float
    margin: float
    unpaired: bool = False

    @property
    def direction(self) -> int:
        difference = self.after - self.before
        clear = abs(difference) > self.margin + 1e-12 * abs(self.before)
        return int(np.sign(difference)) if clear else 0


_Compare = Callable[[Array, Array, int], _Change]


@dataclass(frozen=True)
class _Gaps:
    """One gap of every run."""

    values: Array  # (runs, seeds), NaN where a run has no value for a seed number
    sets: Array  # (runs, seeds, 2) hashes of the training and test sets, or 0
    shared: Array  # (runs,) standard errors that come from the test set and the pool


def trends(content: Content) -> list[str]:
    """One sentence or two for each swept key and gap."""
    gaps = {name: _gaps(content, name) for name in GAPS}
    return [
        _trend(content, axis, name.replace("_", " "), each)
        for axis in content.axes
        for name, each in gaps.items()
        if axis.name != "run" and np.isfinite(each.values).any()
    ]


def _gaps(content: Content, gap: str) -> _Gaps:
    seeds, summary = (standard_rows(t, gap) for t in (content.tables.seeds, content.tables.summary))
    runs = pd.Index(content.runs["run"])
    column, numbers = pd.factorize(seeds["seed"])
    values = np.full((len(runs), len(numbers)), nan)
    sets = np.zeros((*values.shape, 2), np.int64)
    places = runs.get_indexer(pd.Index(seeds["run"])), column
    values[places], sets[places] = seeds["value"], seeds[["train_set", "test_set"]]
    errors = summary.set_index("run")[["stderr", "stderr_seeds"]].reindex(runs)
    total, of_seeds = np.nan_to_num(errors.to_numpy(float)).T
    return _Gaps(values, sets, np.sqrt(np.maximum(total**2 - of_seeds**2, 0)))


def _trend(content: Content, axis: Axis, gap: str, gaps: _Gaps) -> str:
    key = axis.name
    if len(axis.keys) > 1:
        key += f" (which changes together with {listed(axis.keys[1:])})"
    grid = _grid(content, axis, np.isfinite(gaps.values).sum(axis=1) > 0)
    if grid.shape[1] < 2:
        return f"No two runs with a measured {gap} differ in {key} alone."
    levels = content.runs[axis.name].to_numpy(dtype=object)[grid[0]]
    ordered = all(isinstance(v, Real) and not isinstance(v, bool) and v == v for v in levels)
    means = np.nanmean(gaps.values[grid], axis=2).mean(axis=0)
    order = np.argsort(levels if ordered else means)
    grid, means, names = grid[:, order], means[order], [setting(v) for v in levels[order]]
    compare = partial(_change, gaps, set(axis.keys))

    change = compare(grid[:, 0], grid[:, -1], 1 if ordered else comb(len(names), 2))
    ends = f"{number(change.before)} at {names[0]}", f"{number(change.after)} at {names[-1]}"
    if np.isnan(change.before):
        return f"The runs that differ in {key} alone share no seed with a measured {gap}."
    if np.isnan(change.margin):
        return (
            f"Along {key}, the {gap} is {ends[0]} and {ends[1]}. "
            "One seed cannot tell whether that is a real change."
        )
    difference = with_error(abs(change.after - change.before), change.margin)
    size = "a difference of " + " ± ".join(filter(None, difference))
    if change.unpaired:
        size += ", on different data"
    turn = _turn(compare, grid, means, names) if ordered else ""
    mixed = _mixed(compare, grid)
    if not change.direction:
        where = " between the ends" if turn else " on average" if mixed else ""
        claim = f"shows no clear change with {key}{where}: {ends[0]} and {ends[1]}"
    else:
        verb = ("rose" if change.direction > 0 else "fell") if ordered else "differs"
        claim = f"{verb} with {key}, from {ends[0]} to {ends[1]}"
    return f"The {gap} {claim} ({size}).{turn}{mixed}"


def _grid(content: Content, axis: Axis, measured: Array) -> Array:
    """Run numbers with no hole, shaped (settings of the other keys, values of this key)."""
    others = joint_levels([each.levels for each in content.axes if each is not axis], len(measured))
    cells = pd.DataFrame({"other": others, "level": axis.levels, "run": np.arange(len(measured))})
    cells = cells[measured].drop_duplicates(["other", "level"])
    fullest = cells["level"][cells["other"] == cells["other"].mode()[0]]
    block = cells[cells["level"].isin(fullest)].pivot(index="other", columns="level", values="run")
    return block.dropna().to_numpy(dtype=int)


def _change(gaps: _Gaps, keys: set[str], before: Array, after: Array, comparisons: int) -> _Change:
    """The change from the runs `before` to the runs `after`, which differ in `keys`.

    Both are (settings,) run numbers. The pair of values was picked among `comparisons` pairs.
    """
    paired = np.isfinite(gaps.values[before] + gaps.values[after])
    if not paired.any():
        return _Change(nan, nan, nan)
    first, second = (
        mean_and_stderr(np.where(paired, gaps.values[side], nan))[0] for side in (before, after)
    )
    unpaired = ~_same_data(keys, gaps.sets[before], gaps.sets[after])
    seeds, margin = int(paired.any(axis=0).sum()), nan
    if seeds > 1:
        from scipy.special import ndtri, stdtrit  # scipy.stats would take 0.6 s more to load

        level = 1 - _LEVEL / 2 / comparisons
        of_seeds = stdtrit(seeds - 1, level) * mean_and_stderr(second - first)[1]
        # One side's runs may all have the same data, so their errors are averaged, not shrunk.
        of_data = np.hypot(*((gaps.shared[side] * unpaired).mean() for side in (before, after)))
        margin = float(np.hypot(of_seeds, ndtri(level) * of_data))
    means = float(np.nanmean(first)), float(np.nanmean(second))
    return _Change(*means, margin, bool(unpaired.any()))


def _same_data(keys: set[str], first: Array, second: Array) -> Array:
    """(settings,) whether runs that differ in `keys` have one pool and one test set.

    The (settings, seeds, 2) hashes of their sets decide, where the keys leave it open.
    """
    known = (first != 0) & (second != 0)
    other_train, other_test = (known & (first != second)).any(1).T
    if any(key.partition(".")[0] == "data" for key in keys - _RESHAPING - _DRAWING):
        return known.any((1, 2)) & ~other_train & ~other_test
    # Loops with one test set have one pool, however they sample, relabel or augment it.
    return ~other_test | bool(keys & _RESHAPING)


def _turn(compare: _Compare, grid: Array, means: Array, names: list[str]) -> str:
    """A sentence on any inner value at which the gap is clearly above or below both ends."""
    text, inner = "", len(names) - 2
    for place, direction, word in ((means.argmax(), 1, "highest"), (means.argmin(), -1, "lowest")):
        if 0 < place <= inner and all(
            compare(grid[:, end], grid[:, place], inner).direction == direction for end in (0, -1)
        ):
            text += f" It is {word} in between, with {number(means[place])} at {names[place]}."
    return text


def _mixed(compare: _Compare, grid: Array) -> str:
    """A warning where the average over the other keys hides changes in both directions."""
    directions = {compare(row[:1], row[-1:], len(grid)).direction for row in grid}
    return " The direction depends on the other keys." if {-1, 1} <= directions else ""
