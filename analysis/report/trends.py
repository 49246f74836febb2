"""How a gap moves with one swept key while the other keys are held equal.

Each change is one of `differences.py`, from the same pairs of runs as in the table `paired`. Where
a pair of values is picked from several, Bonferroni's correction widens its interval.
"""

from dataclasses import dataclass, replace
from math import comb

import numpy as np
import pandas as pd

from ..arrays import Array
from ..differences import Samples, differences
from ..key_values import is_number, setting
from ..loss_kinds import by_loss_kind, kind_of_runs
from ..paired import SweptKey
from ..results import GAPS
from ..tables import Tables, standard_rows
from ..wording import listed, number, with_error
from .content import Content


@dataclass(frozen=True)
class _Change:
    """Two means over the same seeds. `margin` is half the interval, or NaN if there is none."""

    before: float
    after: float
    margin: float
    seeds: int
    other_data: bool

    @property
    def direction(self) -> int:
        difference = self.after - self.before
        return int(np.sign(difference)) if abs(difference) > self.margin else 0


def trends(content: Content) -> list[str]:
    """One sentence or two for each swept key and gap."""
    gaps = {name.replace("_", " "): _samples(content, name) for name in GAPS}
    errors = {kind: _test_errors(content, kind) for by_kind in gaps.values() for kind in by_kind}
    sentences = []
    for axis in (axis for axis in content.axes if axis.name != "run"):
        key = SweptKey(content.runs, content.axes, axis, axis.name)
        for gap, by_kind in gaps.items():
            measured = [np.isfinite(each.means[:, 0]) for each in by_kind.values()]
            if len(by_kind) > 1 and all(len({*axis.levels[runs]}) == 1 for runs in measured):
                sentences.append(
                    f"Along {key.name} the kind of loss changes, so the {gap}s do not compare."
                )
                continue
            for kind, each in by_kind.items():
                words = f"{gap} in {kind}" if kind else gap
                sentences.append(_trend(key, words, each, errors[kind]))
    return sentences


def _samples(content: Content, measure: str) -> dict[str, Samples]:
    """One measure of every run, for each kind of loss in which it has a number."""
    tables = content.tables
    summary, seeds = (standard_rows(table, measure) for table in (content.numbers, tables.seeds))
    return {
        kind: Samples.of(content.runs, Tables(rows, seeds, tables.curves))
        for kind, rows in by_loss_kind(summary)
    }


def _test_errors(content: Content, kind: str) -> Samples | None:
    """Those of the runs whose loss is of this kind, or of all runs for no kind."""
    tables = content.tables
    rows, seeds = (standard_rows(table, "test_error") for table in (content.numbers, tables.seeds))
    if kind:
        kinds = kind_of_runs(content.numbers)
        rows, seeds = (table[table["run"].map(kinds) == kind] for table in (rows, seeds))
    return Samples.of(content.runs, Tables(rows, seeds, tables.curves)) if len(rows) else None


def _trend(swept: SweptKey, gap: str, gaps: Samples, errors: Samples | None) -> str:
    key, axis = swept.name, swept.axis
    if len(axis.keys) > 1:
        key += f" (which changes together with {listed(axis.keys[1:])})"
    grid = _grid(swept, np.isfinite(gaps.means[:, 0]))
    if grid.shape[1] < 2:
        return f"No two runs with a measured {gap} differ in {key} alone."
    levels, means = axis.levels[grid[0]], gaps.means[grid, 0].mean(axis=0)
    ordered = all(map(is_number, swept.values[levels]))
    order = np.argsort(swept.values[levels].astype(float) if ordered else means)
    levels, means = levels[order], means[order]

    first, last = levels[[0, -1]]
    among = 1 if ordered else comb(len(levels), 2)
    change = _change(swept, gaps, first, last, among)
    ends = [
        f"{number(mean)} at {setting(swept.values[level])}"
        for mean, level in ((change.before, first), (change.after, last))
    ]
    if not change.seeds:
        return f"The runs that differ in {key} alone share no seed with a measured {gap}."
    if np.isnan(change.margin):
        doubt = "One seed cannot tell whether that is a real change."
        why = doubt if change.seeds == 1 else "The difference is the same for every seed."
        return f"Along {key}, the {gap} is {ends[0]} and {ends[1]}. {why}"
    difference = with_error(abs(change.after - change.before), change.margin)
    size = "a difference of " + " ± ".join(filter(None, difference))
    if change.other_data:
        size += ", on different data"
    turn = _turn(swept, gaps, levels, means) if ordered else ""
    mixed = _mixed(swept, gaps, first, last)
    if not change.direction:
        where = " between the ends" if turn else " on average" if mixed else ""
        claim = f"shows no clear change with {key}{where}: {ends[0]} and {ends[1]}"
    else:
        verb = ("rose" if change.direction > 0 else "fell") if ordered else "differs"
        claim = f"{verb} with {key}, from {ends[0]} to {ends[1]}"
    error, against = errors and _change(swept, errors, first, last, among), ""
    if error and error.direction * change.direction < 0:
        span = f"from {number(error.before)} to {number(error.after)}"
        against = f" The test error moves the other way, {span}."
    return f"The {gap} {claim} ({size}).{against}{turn}{mixed}"


def _grid(swept: SweptKey, measured: Array) -> Array:
    """Run numbers with no hole, shaped (settings of the other keys, values of this key)."""
    runs = np.arange(len(measured))
    cells = pd.DataFrame({"other": swept.contexts, "level": swept.axis.levels, "run": runs})
    cells = cells[measured].drop_duplicates(["other", "level"])
    fullest = cells["level"][cells["other"] == cells["other"].mode()[0]]
    block = cells[cells["level"].isin(fullest)].pivot(index="other", columns="level", values="run")
    return block.dropna().to_numpy(dtype=int)


def _change(swept: SweptKey, gaps: Samples, before: int, after: int, among: int) -> _Change:
    """The change between two levels of the key, which were picked `among` so many pairs of them."""
    found = differences(gaps, swept.pairs(before, [after])[1])
    parts = found.before, found.after, found.margin(among), found.seeds, found.other_data
    return _Change(*(each.item() for each in parts))


def _turn(swept: SweptKey, gaps: Samples, levels: Array, means: Array) -> str:
    """A sentence on any inner value at which the gap is clearly above or below both ends."""
    text, inner = "", len(levels) - 2
    for place, direction, word in ((means.argmax(), 1, "highest"), (means.argmin(), -1, "lowest")):
        if 0 < place <= inner:
            changes = [_change(swept, gaps, end, levels[place], inner) for end in levels[[0, -1]]]
            if all(change.direction == direction for change in changes):
                value = setting(swept.values[levels[place]])
                text += f" It is {word} in between, with {number(changes[0].after)} at {value}."
    return text


def _mixed(swept: SweptKey, gaps: Samples, first: int, last: int) -> str:
    """A warning where the average over the other keys hides changes in both directions."""
    pairs = swept.pairs(first, [last])[1]
    count = len(pairs.before)
    singly = differences(gaps, replace(pairs, starts=np.arange(count)))
    clear = singly.difference[np.abs(singly.difference) > singly.margin(count)]
    return " The direction depends on the other keys." if {-1, 1} <= {*np.sign(clear)} else ""
