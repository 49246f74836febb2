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
from ..wording import counted, listed, number, with_interval
from .content import Content


@dataclass(frozen=True)
class Change:
    """Two means over the same seeds. `margin` is half the interval, or NaN if there is none."""

    before: float
    after: float
    margin: float
    seeds: int
    other_data: bool
    pairs: int

    @property
    def direction(self) -> int:
        difference = self.after - self.before
        return int(np.sign(difference)) if abs(difference) > self.margin else 0


@dataclass(frozen=True)
class Trend:
    """How one measure changes along a key.

    `first` and `last` are the levels of the key that `change` compares: the ends if its values are
    `ordered` numbers, and else those with the lowest and the highest mean. `turns` has any inner
    level that is clearly the "highest" or "lowest", with its mean. `mixed` says that the direction
    depends on the other keys. `runs` counts the runs that take part.
    """

    swept: SweptKey
    ordered: bool
    first: int
    last: int
    among: int
    change: Change
    turns: dict[str, tuple[int, float]]
    mixed: bool
    runs: int

    def value(self, level: int) -> str:
        return setting(self.swept.values[level])


def trends_of(content: Content, measure: str, kind: str = "") -> list[Trend]:
    """Along each key in which two runs with a value differ, and in nothing else."""
    samples = _samples(content, measure)[kind]
    return [trend for key in _swept(content) if (trend := _trend(key, samples))]


def against_base(content: Content, measure: str, kind: str = "") -> dict[str, Change]:
    """In a one-at-a-time sweep, by run, the change from the base run. It needs both values."""
    samples, found = _samples(content, measure)[kind], {}
    base, swept = list(content.changed.values()).index(""), {k.name: k for k in _swept(content)}
    measured = np.isfinite(samples.means[:, 0])
    for place, (run, key) in enumerate(content.changed.items()):
        if key and measured[base] and measured[place]:
            levels = swept[key].axis.levels
            found[run] = _change(swept[key], samples, levels[base], levels[place], 1)
    return found


def trends(content: Content) -> list[str]:
    """One sentence or two for each swept key and gap."""
    gaps = {name.replace("_", " "): _samples(content, name) for name in GAPS}
    errors = {kind: _test_errors(content, kind) for by_kind in gaps.values() for kind in by_kind}
    sentences = []
    for key in _swept(content):
        for gap, by_kind in gaps.items():
            measured = [np.isfinite(each.means[:, 0]) for each in by_kind.values()]
            if len(by_kind) > 1 and all(len({*key.axis.levels[r]}) == 1 for r in measured):
                sentences.append(
                    f"Along {key.name} the kind of loss changes, so the {gap}s do not compare."
                )
                continue
            for kind, each in by_kind.items():
                words = f"{gap} in {kind}" if kind else gap
                sentences.append(_sentence(key, words, each, errors[kind]))
    return sentences


def _swept(content: Content) -> list[SweptKey]:
    axes = [axis for axis in content.axes if axis.name != "run"]
    return [SweptKey(content.runs, content.axes, axis, axis.name) for axis in axes]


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


def _trend(swept: SweptKey, samples: Samples) -> Trend | None:
    grid = _grid(swept, np.isfinite(samples.means[:, 0]))
    if grid.shape[1] < 2:
        return None
    levels, means = swept.axis.levels[grid[0]], samples.means[grid, 0].mean(axis=0)
    ordered = all(map(is_number, swept.values[levels]))
    order = np.argsort(swept.values[levels].astype(float) if ordered else means)
    levels, means = levels[order], means[order]
    first, last = levels[[0, -1]]
    among = 1 if ordered else comb(len(levels), 2)
    change = _change(swept, samples, first, last, among)
    tested = not np.isnan(change.margin)
    turns = _turns(swept, samples, levels, means) if ordered and tested else {}
    mixed = tested and _mixed(swept, samples, first, last)
    return Trend(swept, ordered, first, last, among, change, turns, mixed, grid.size)


def _sentence(swept: SweptKey, gap: str, gaps: Samples, errors: Samples | None) -> str:
    key = swept.name
    if together := swept.axis.keys[1:]:
        key += f" (which changes together with {listed(together)})"
    if not (trend := _trend(swept, gaps)):
        return f"No two runs with a measured {gap} differ in {key} alone."
    change = trend.change
    if not change.seeds:
        return f"The runs that differ in {key} alone share no seed with a measured {gap}."
    start = f"{number(change.before)} at {trend.value(trend.first)}"
    end = f"{number(change.after)} at {trend.value(trend.last)}"
    means = f", as means over {counted(change.pairs, 'run')} each" if change.pairs > 1 else ""
    if np.isnan(change.margin):
        doubt = "One seed cannot tell whether that is a real change."
        why = doubt if change.seeds == 1 else "The difference is the same for every seed."
        return f"Along {key}, the {gap} is {start} and {end}{means}. {why}"
    moved = change.after - change.before
    size = f"a change of {with_interval(moved, moved - change.margin, moved + change.margin)}"
    if change.other_data:
        size += ", on different data"
    if not change.direction:
        where = " between the ends" if trend.turns else " on average" if trend.mixed else ""
        claim = f"shows no clear change with {key}{where}: {start} and {end}"
    else:
        verb = ("rose" if change.direction > 0 else "fell") if trend.ordered else "differs"
        claim = f"{verb} with {key}, from {start} to {end}"
    sentences = [f"The {gap} {claim}{means} ({size})."]
    error = errors and _change(swept, errors, trend.first, trend.last, trend.among)
    if error and error.direction * change.direction < 0:
        span = f"from {number(error.before)} to {number(error.after)}"
        sentences.append(f"The test error moves the other way, {span}.")
    for word, (level, mean) in trend.turns.items():
        sentences.append(f"It is {word} in between, with {number(mean)} at {trend.value(level)}.")
    if trend.mixed:
        sentences.append("The direction depends on the other keys.")
    return " ".join(sentences)


def _grid(swept: SweptKey, measured: Array) -> Array:
    """Run numbers with no hole, shaped (settings of the other keys, values of this key)."""
    runs = np.arange(len(measured))
    cells = pd.DataFrame({"other": swept.contexts, "level": swept.axis.levels, "run": runs})
    cells = cells[measured].drop_duplicates(["other", "level"])
    fullest = cells["level"][cells["other"] == cells["other"].mode()[0]]
    block = cells[cells["level"].isin(fullest)].pivot(index="other", columns="level", values="run")
    return block.dropna().to_numpy(dtype=int)


def _change(swept: SweptKey, gaps: Samples, before: int, after: int, among: int) -> Change:
    """The change between two levels of the key, which were picked `among` so many pairs of them."""
    found = differences(gaps, swept.pairs(before, [after])[1])
    parts = found.before, found.after, found.margin(among), found.seeds, found.other_data
    return Change(*(each.item() for each in (*parts, found.used.sum())))


def _turns(
    swept: SweptKey, gaps: Samples, levels: Array, means: Array
) -> dict[str, tuple[int, float]]:
    """Any inner level at which the gap is clearly above or below both ends."""
    found, inner = {}, len(levels) - 2
    for place, direction, word in ((means.argmax(), 1, "highest"), (means.argmin(), -1, "lowest")):
        if 0 < place <= inner:
            changes = [_change(swept, gaps, end, levels[place], inner) for end in levels[[0, -1]]]
            if all(change.direction == direction for change in changes):
                found[word] = levels[place], changes[0].after
    return found


def _mixed(swept: SweptKey, gaps: Samples, first: int, last: int) -> bool:
    """Whether the average over the other keys hides changes in both directions."""
    pairs = swept.pairs(first, [last])[1]
    count = len(pairs.before)
    singly = differences(gaps, replace(pairs, starts=np.arange(count)))
    clear = singly.difference[np.abs(singly.difference) > singly.margin(count)]
    return {-1, 1} <= {*np.sign(clear)}
