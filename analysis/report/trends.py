"""How a gap moves with one swept key while the other keys are held equal.

A seed number fixes the same draws in every run, so runs are compared seed by seed. Each seed's
differences are averaged over the settings of the other keys, and the 95% interval is Student's over
seeds. Where a pair of values is picked from several, Bonferroni's correction widens it.
"""

from dataclasses import dataclass
from math import comb, nan
from numbers import Real

import numpy as np
import pandas as pd

from ..arrays import Array
from ..ranking.axes import Axis, joint_levels
from ..results import GAPS, STANDARD, mean_and_stderr
from ..wording import listed, number, with_error
from .content import Content
from .grids import setting

_LEVEL = 0.05


@dataclass(frozen=True)
class _Change:
    """Two means over the same seeds. `margin` is half the interval, or NaN with a single seed."""

    before: float
    after: float
    margin: float

    @property
    def direction(self) -> int:
        difference = self.after - self.before
        clear = abs(difference) > self.margin + 1e-12 * abs(self.before)
        return int(np.sign(difference)) if clear else 0


def trends(content: Content) -> list[str]:
    """One sentence or two for each swept key and gap."""
    gaps = {name: _gap_by_seed(content, name) for name in GAPS}
    return [
        _trend(content, axis, name.replace("_", " "), values)
        for axis in content.axes
        for name, values in gaps.items()
        if axis.name != "run" and np.isfinite(values).any()
    ]


def _gap_by_seed(content: Content, gap: str) -> Array:
    """(runs, seeds), NaN where a run has no value for a seed number."""
    seeds = content.tables.seeds
    rows = seeds[(seeds["measure"] == gap) & (seeds["variant"] == STANDARD)]
    wide = rows.pivot(index="run", columns="seed", values="value")
    return wide.reindex(content.runs["run"]).to_numpy(dtype=float)


def _trend(content: Content, axis: Axis, gap: str, values: Array) -> str:
    key = axis.name
    if len(axis.keys) > 1:
        key += f" (which changes together with {listed(axis.keys[1:])})"
    grid = _grid(content, axis, np.isfinite(values).sum(axis=1) > 0)
    if grid.shape[1] < 2:
        return f"No two runs with a measured {gap} differ in {key} alone."
    cube = values[grid]  # (settings of the other keys, values of this key, seeds)
    levels = content.runs[axis.name].to_numpy(dtype=object)[grid[0]]
    ordered = all(isinstance(v, Real) and not isinstance(v, bool) and v == v for v in levels)
    means = np.nanmean(cube, axis=2).mean(axis=0)
    order = np.argsort(levels if ordered else means)
    cube, means, names = cube[:, order], means[order], [setting(v) for v in levels[order]]

    change = _change(cube[:, 0], cube[:, -1], 1 if ordered else comb(len(names), 2))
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
    turn = _turn(cube, means, names) if ordered else ""
    mixed = _mixed(cube)
    if change.direction and ordered:
        verb = "rose" if change.direction > 0 else "fell"
        text = f"The {gap} {verb} with {key}, from {ends[0]} to {ends[1]} ({size})."
    elif change.direction:
        text = f"The {gap} differs with {key}, from {ends[0]} to {ends[1]} ({size})."
    else:
        where = " between the ends" if turn else " on average" if mixed else ""
        text = (
            f"The {gap} shows no clear change with {key}{where}: {ends[0]} and {ends[1]} ({size})."
        )
    return text + turn + mixed


def _grid(content: Content, axis: Axis, measured: Array) -> Array:
    """(settings of the other keys, values of this key) runs that form a complete block."""
    others = joint_levels([each.levels for each in content.axes if each is not axis], len(measured))
    cells = pd.DataFrame({"other": others, "level": axis.levels, "run": np.arange(len(measured))})
    cells = cells[measured].drop_duplicates(["other", "level"])
    fullest = cells["level"][cells["other"] == cells["other"].mode()[0]]
    block = cells[cells["level"].isin(fullest)].pivot(index="other", columns="level", values="run")
    return block.dropna().to_numpy(dtype=int)


def _change(before: Array, after: Array, comparisons: int) -> _Change:
    """From (settings, seeds) gaps at two values of the key, picked among `comparisons` pairs."""
    paired = np.isfinite(before + after)
    if not paired.any():
        return _Change(nan, nan, nan)
    first, second = (mean_and_stderr(np.where(paired, side, nan))[0] for side in (before, after))
    seeds, margin = int(paired.any(axis=0).sum()), nan
    if seeds > 1:
        from scipy.special import stdtrit

        quantile = stdtrit(seeds - 1, 1 - _LEVEL / 2 / comparisons)
        margin = float(quantile * mean_and_stderr(second - first)[1])
    return _Change(float(np.nanmean(first)), float(np.nanmean(second)), margin)


def _turn(cube: Array, means: Array, names: list[str]) -> str:
    """A value between the ends at which the gap is clearly beyond both."""
    text, inner = "", len(names) - 2
    for place, direction, word in ((means.argmax(), 1, "highest"), (means.argmin(), -1, "lowest")):
        if 0 < place <= inner and all(
            _change(cube[:, end], cube[:, place], inner).direction == direction for end in (0, -1)
        ):
            text += f" It is {word} in between, with {number(means[place])} at {names[place]}."
    return text


def _mixed(cube: Array) -> str:
    """A warning where the average over the other keys hides changes in both directions."""
    directions = {_change(row[None, 0], row[None, -1], len(cube)).direction for row in cube}
    return " The direction depends on the other keys." if {-1, 1} <= directions else ""
