"""The table `paired`: every measure at each value of a swept key, against that key's baseline.

Two runs are a pair if they agree in all other keys. `differences.py` compares them, and this
module chooses the pairs and says what each row rests on. docs/comparing.md defines the columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Array
from .differences import Differences, Pairs, Samples, differences
from .key_values import baselines_in, is_named, is_text, ordered, setting
from .loss_kinds import LOSS_KIND
from .ranking.inputs import Axis, find_axes, joint_levels
from .ranking.significance import holm
from .results import join_notes
from .status import Status
from .tables import Tables, key_column
from .wording import counted, listed, seeds_named

COLUMNS = ["key", "value", "baseline", "measure", "variant", "difference", "low", "high"]
COLUMNS += ["p_value", "p_holm", "seeds", "pairs", "status", "note"]

_NO_PAIR = "No two runs with these values agree in all other keys."
_NO_VALUE = "One side has no value of this measure."
_OTHER_LOSS = "The runs have losses of different kinds, and this measure is in their units."
_NO_SEED = "The runs have no seed with a value in common. `gapscope extend` adds seeds."
_ONE_SEED = "One seed gives no interval."
_NO_SPREAD = "The difference is the same for every seed, so it has no interval."
_NO_ERROR = "Each run has one estimate from all its seeds, with no error, so there is no interval."
_POOLED = "Each run has one estimate from all its seeds, so the interval adds the two runs' errors."
_OWN_VALUES = "Compares each seed's own value. The summary's estimate pools the seeds, and differs."
_OTHER_DATA = "The runs have different data, whose sampling error is in the interval."
_MARKS = {Status.AT_NULL: "at its null", Status.VIOLATED: "violated"}
_MOST_NAMED = 4


@dataclass(frozen=True)
class SweptKey:
    """One of the `axes` of `runs`, under the name of one of its keys."""

    runs: pd.DataFrame
    axes: Sequence[Axis]
    axis: Axis
    name: str

    @cached_property
    def values(self) -> Array:
        """(levels,) the key's value at each level of the axis. Level 0 came first."""
        firsts = np.unique(self.axis.levels, return_index=True)[1]
        return self.runs[self.name].to_numpy(dtype=object)[firsts]

    @cached_property
    def others(self) -> list[Axis]:
        return [each for each in self.axes if each is not self.axis]

    @cached_property
    def contexts(self) -> Array:
        """(runs,) a number for each setting of the other keys."""
        return joint_levels([each.levels for each in self.others], len(self.runs))

    def pairs(self, baseline: int, levels: Sequence[int]) -> tuple[list[int], Pairs]:
        """Those of `levels` that have a pair with the level `baseline`, and their pairs."""
        found = self._matches(self.contexts, baseline)
        if {*levels} - found.keys() and self._brought:
            rest = [each.levels for each in self.others if each.name not in self._brought]
            found = self._matches(joint_levels(rest, len(self.runs)), baseline) | found
        kept = [level for level in levels if level in found]
        both = np.array([pair for level in kept for pair in found[level]], int).reshape(-1, 2)
        starts = np.cumsum([0, *(len(found[level]) for level in kept)])[:-1]
        return kept, Pairs(self.axis.keys, both[:, 0], both[:, 1], starts)

    @cached_property
    def _brought(self) -> list[str]:
        """The keys that each value of this one fixes, if it is a name or some runs lack it.

        So a method that is named in one setting brings its parameters along.
        """
        if not any(is_text(value) or pd.isna(value) for value in self.values):
            return []
        joint = (joint_levels([self.axis.levels, o.levels], len(self.runs)) for o in self.others)
        fixed = (each.max() + 1 == len(self.values) for each in joint)
        return [each.name for each, is_fixed in zip(self.others, fixed, strict=True) if is_fixed]

    def _matches(self, contexts: Array, baseline: int) -> dict[int, list[tuple[int, int]]]:
        cells = zip(contexts.tolist(), self.axis.levels.tolist(), strict=True)
        runs = {cell: run for run, cell in enumerate(cells)}
        found: dict[int, list[tuple[int, int]]] = {}
        for (context, level), run in runs.items():
            if level != baseline and (context, baseline) in runs:
                found.setdefault(level, []).append((runs[context, baseline], run))
        return found


def paired_table(runs: pd.DataFrame, tables: Tables, baseline: str | None = None) -> pd.DataFrame:
    """`runs` has the leading columns of all runs, finished or not, as they were asked for.

    `baseline` is `analysis.baseline`. Holm's correction is over all the rows that have a p-value.
    """
    axes = [axis for axis in find_axes(runs) if axis.name != "run"]
    if not axes or tables.summary["mean"].isna().all():
        return pd.DataFrame(columns=COLUMNS)
    samples, named = Samples.of(runs, tables), baselines_in(baseline)
    parts = []
    for axis in axes:
        name = next((key for key in axis.keys if key in named), axis.name)
        parts.append(_rows(SweptKey(runs, axes, axis, name), samples, named.get(name)))
    table = pd.concat(parts, ignore_index=True)
    table["p_holm"] = holm(table["p_value"].to_numpy())
    for name in ("value", "baseline"):
        values = [setting(v) if pd.isna(v) else v for v in table[name]]
        # Beside a learning rate, a width must not turn into 32.0.
        mixed = {*map(type, values)} == {int, float}
        table[name] = pd.Series(values, dtype=object) if mixed else key_column(values)
    return table[[*COLUMNS, *table.columns.intersection([LOSS_KIND])]]


def _rows(key: SweptKey, samples: Samples, named: str | None) -> pd.DataFrame:
    """One key's rows. `named` is the baseline that the user chose for it."""
    chosen = [n for n, value in enumerate(key.values) if named and is_named(value, named)]
    baseline = chosen[0] if chosen else 0
    rank = {setting(value): place for place, value in enumerate(ordered(key.values))}
    levels = sorted(
        {*range(len(key.values))} - {baseline}, key=lambda n: rank[setting(key.values[n])]
    )
    shape = len(levels), len(samples.measures)
    numbers = {name: np.full(shape, np.nan) for name in ("difference", "margin", "p_value")}
    numbers |= {name: np.zeros(shape, int) for name in ("seeds", "pairs")}
    statuses = np.full(shape, str(Status.NOT_APPLICABLE), dtype=object)
    notes = np.full(shape, _NO_PAIR, dtype=object)
    concerned = np.zeros(shape, bool)
    kept, pairs = key.pairs(baseline, levels)
    if kept:
        found, places = differences(samples, pairs), np.isin(levels, kept)
        columns = found.difference, found.margin(), found.p_value(), found.seeds
        for array, column in zip(
            numbers.values(), (*columns, pairs.total(found.used)), strict=True
        ):
            array[places] = column
        statuses[places], notes[places] = _remarks(key, samples, pairs, found)
        before, after = (pairs.total(np.isfinite(samples.means)[r]) > 0 for r in pairs.sides)
        concerned[places] = before | (after & (notes[places] != _OTHER_LOSS))
    together = [each for each in key.axis.keys if each != key.name]
    common = join_notes(
        f"It changes together with {listed(together)}." if together else "",
        f"No run has the baseline {named}." if named and not chosen else "",
    )
    rows = pd.DataFrame({name: array.ravel() for name, array in numbers.items()})
    rows = rows.assign(
        key=key.name,
        value=pd.Series(np.repeat(key.values[levels], shape[1]), dtype=object),
        baseline=pd.Series([key.values[baseline]] * len(rows), dtype=object),
        **{name: np.tile(column, shape[0]) for name, column in samples.measures.items()},
        low=rows["difference"] - rows["margin"],
        high=rows["difference"] + rows["margin"],
        status=statuses.ravel(),
        note=[f"{note} {common}".strip() for note in notes.ravel()],
    )
    return rows[_of_own_losses(samples, concerned).ravel()]


def _of_own_losses(samples: Samples, concerned: Array) -> Array:
    """(comparisons, measures) the `concerned` kinds of loss, or else one row for the measure."""
    names = [samples.measures[name] for name in ("measure", "variant")]
    by_measure = pd.DataFrame(concerned.T).groupby(names)
    is_first = by_measure.cumcount().to_numpy() == 0
    return concerned | (is_first & ~by_measure.transform("max").to_numpy(bool).T)


def _remarks(
    key: SweptKey, samples: Samples, pairs: Pairs, found: Differences
) -> tuple[Array, Array]:
    """(comparisons, measures) statuses and notes."""
    sides, used = pairs.sides, found.used
    count, no_interval, pooled = pairs.total(used), np.isnan(found.stderr), samples.pooled
    statuses = np.where(count > 0, str(Status.OK), str(Status.NOT_APPLICABLE)).astype(object)
    has_value = np.isfinite(samples.means)
    measured = pairs.total(has_value[pairs.before] & has_value[pairs.after]) > 0
    # The same measure, in whichever kind of loss a run has.
    by_measure = pd.DataFrame(has_value.T).groupby(
        [samples.measures[n] for n in ("measure", "variant")]
    )
    in_any = by_measure.transform("max").to_numpy().T
    both = pairs.total(in_any[[*sides]].all(0) & has_value[[*sides]].any(0)) > 0
    reasons = {
        _OTHER_LOSS: ~measured & both,
        _NO_VALUE: ~measured,
        _NO_SEED: count == 0,
        _ONE_SEED: found.seeds == 1,
        _NO_ERROR: no_interval & pooled,
        _NO_SPREAD: no_interval,
        _POOLED: pooled,
    }
    first = np.select(list(reasons.values()), list(range(len(reasons))), -1)
    notes = np.array([*reasons, ""], dtype=object)[first]

    def add(where: Array, sentence: str) -> None:
        where = where & (count > 0)
        notes[where] += f" {sentence}"

    add(found.other_data & ~no_interval, _OTHER_DATA)
    add(pairs.total(used & (_pools_seeds(samples)[[*sides]].any(0))) * ~pooled > 0, _OWN_VALUES)
    for status, words in _MARKS.items():
        marked = pairs.total(((samples.statuses == status)[[*sides]] & used).sum(0))
        statuses[(marked == 2 * count) & (count > 0)] = str(status)
        add(marked == 2 * count, f"The measure is {words} in every run.")
        add((marked > 0) & (marked < 2 * count), f"The measure is {words} in some runs.")
    for place, columns, sentences in _scopes(key, samples, pairs, found):
        notes[place, columns] += f" {sentences}"
    return statuses, notes


def _pools_seeds(samples: Samples) -> Array:
    """(runs, measures) whether the summary's estimate is not the mean of the seeds' values."""
    count = np.isfinite(samples.values).sum(1)
    plain = np.nansum(samples.values, axis=1) / np.maximum(count, 1)
    return (count == samples.counts) & ~np.isclose(plain, samples.means, 1e-6, 1e-12)


def _scopes(
    key: SweptKey, samples: Samples, pairs: Pairs, found: Differences
) -> Iterator[tuple[int, Array, str]]:
    """A comparison, some of its measures, and which runs and seeds they used, if not all."""
    settings = {each.name: list(map(setting, key.runs[each.name])) for each in key.others}
    runs_at, levels = np.bincount(key.axis.levels), key.axis.levels
    for place, part in enumerate(np.split(np.arange(len(pairs.before)), pairs.starts[1:])):
        before, after = pairs.before[part], pairs.after[part]
        most = max(runs_at[levels[before[0]]], runs_at[levels[after[0]]])
        brought = [name for name, texts in settings.items() if texts[before[0]] != texts[after[0]]]
        used, paired = found.used[part], found.paired[part]
        fewer = paired.sum(1) < np.maximum(samples.sizes[before], samples.sizes[after])[:, None]
        partial = used.any(0) & ((used.sum(0) < most) | (fewer & used).any(0) | bool(brought))
        alike: dict[bytes, list[int]] = {}
        for column in np.flatnonzero(partial):
            alike.setdefault(paired[..., column].tobytes(), []).append(int(column))
        for columns in alike.values():
            taken, seeds = used[:, columns[0]], paired[..., columns[0]]
            held = {name: texts for name, texts in settings.items() if name not in brought}
            sentences = join_notes(
                f"These change too: {listed(brought)}." if brought else "",
                _settings_used(held, after, taken, most),
                _seeds_used(samples.numbers, seeds[taken])
                if fewer[taken, columns[0]].any()
                else "",
            )
            yield place, np.array(columns), sentences


def _settings_used(settings: dict[str, list[Any]], runs: Array, taken: Array, most: int) -> str:
    """Which of the `most` settings of the other keys were used: those of the `taken` `runs`."""
    if taken.sum() == most:
        return ""

    def named(chosen: Array) -> str:
        names = [
            " ".join(f"{key}={texts[run]}" for key, texts in settings.items()) for run in chosen
        ]
        return listed(names, _MOST_NAMED)

    count = f"Uses {taken.sum():,} of {counted(most, 'setting')} of the other keys"
    if len(runs) == most and taken.mean() > 0.5:
        return f"{count}: all but {named(runs[~taken])}."
    return f"{count}: {named(runs[taken])}."


def _seeds_used(numbers: Array, paired: Array) -> str:
    """Which of the seeds `numbers` were used, from (pairs, seeds) marks."""
    partly = paired.any(0) & ~paired.all(0)
    rest = f", and not every pair has {seeds_named(numbers[partly])}" if partly.any() else ""
    return f"Uses {seeds_named(numbers[paired.any(0)])}, which both sides have{rest}."
