"""The difference of each measure between runs, seed by seed, with its error.

A seed number fixes the same draws in every run, so a pair of runs is compared on the seeds that
both have. A comparison averages several pairs, one for each setting of the other keys. With d_cs
the difference at seed s in pair c, which has n_c seeds and the mean m_c, C pairs give

    difference = Σ_c m_c / C,      variance = Σ_s (Σ_c (d_cs − m_c) / (C·√(n_c(n_c − 1))))².

If all pairs have the same seeds, that is Student's paired t-test on each seed's mean difference.
Otherwise the pairs still count alike, and the degrees of freedom lie between their n_c − 1.

Runs on the same data share the sampling error of its test set and pool, which cancels. Between runs
on different data it is added for both, with Satterthwaite's (1946) degrees of freedom.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .arrays import Array
from .families import MEASURES
from .loss_kinds import LOSS_KIND
from .tables import Tables

LEVEL = 0.05
# Keys that change how the same examples look, and keys that choose among them or relabel them.
_RESHAPING = {"data.resize", "data.standardize"}
_DRAWING = {"data.n_train", "data.label_noise", "train.supersample", "train.supersample_seeds"}
# A spread below this share of the values is the rounding of float32.
_ROUNDING = 2e-7
# The error of a pooled estimate comes from groups of seeds, of which a jackknife has this many.
_MOST_GROUPS = 10


@dataclass(frozen=True)
class Samples:
    """The tables as dense arrays. `measures` names the columns.

    It has their `measure` and `variant`, and their `loss_kind` if the tables do. So runs are
    neither compared nor averaged across losses of different kinds.
    """

    measures: pd.DataFrame
    numbers: Array  # (seeds,) the seed numbers that several runs have
    values: Array  # (runs, seeds, measures), NaN where there is none
    sets: Array  # (runs, seeds, 2) hashes of the training and test sets, or 0
    sizes: Array  # (runs,) how many seeds were trained
    counts: Array  # (runs, measures) how many of them have a value
    means: Array  # (runs, measures) as in the summary
    errors: Array  # (runs, measures) standard errors from the seeds
    shared: Array  # (runs, measures) standard errors from the test set and the pool
    statuses: Array  # (runs, measures)
    pooled: Array  # (measures,) whether one estimate stands for many seeds

    @classmethod
    def of(cls, runs: pd.DataFrame, tables: Tables) -> "Samples":
        """Every measure that has a number, for the `runs` in their order."""
        index, summary = pd.Index(runs["run"]), tables.summary[tables.summary["mean"].notna()]
        names = ["measure", "variant", *summary.columns.intersection([LOSS_KIND])]
        measures = summary[names].drop_duplicates(ignore_index=True)
        columns = pd.MultiIndex.from_frame(measures)

        def places(rows: pd.DataFrame) -> tuple[Array, Array]:
            column = columns.get_indexer(pd.MultiIndex.from_frame(rows[names]))
            return index.get_indexer(pd.Index(rows["run"])), column

        statistics = np.full((len(index), len(columns), 4), np.nan)
        statuses = np.full(statistics.shape[:2], "", dtype=object)
        where = places(summary)
        statistics[where] = summary[["seeds", "mean", "stderr", "stderr_seeds"]]
        statuses[where] = summary["status"]
        counts, means, total, errors = np.moveaxis(statistics, 2, 0)
        shared = np.sqrt(np.fmax(total**2 - np.nan_to_num(errors) ** 2, 0))

        seeds = tables.seeds
        run, column = places(seeds)
        slot, numbers = pd.factorize(seeds["seed"], sort=True)
        trained = np.zeros((len(index), len(numbers)), dtype=bool)
        trained[run, slot] = True
        # A seed of one run alone has no partner, and a slot for each would take runs² of memory.
        common = trained.sum(0) > 1
        taken, slot = common[slot] & (column >= 0), (np.cumsum(common) - 1)[slot]
        values = np.full((len(index), common.sum(), len(columns)), np.nan)
        values[run[taken], slot[taken], column[taken]] = seeds["value"][taken]
        sets = np.zeros((*values.shape[:2], 2), np.int64)
        sets[run[taken], slot[taken]] = seeds[["train_set", "test_set"]][taken]
        pooled = [name in MEASURES and MEASURES[name].pooled for name in measures["measure"]]
        by_seed = np.asarray(numbers)[common], values, sets
        by_run = trained.sum(1), counts, means, errors, shared, statuses
        return cls(measures, *by_seed, *by_run, np.array(pooled, bool))


@dataclass(frozen=True)
class Pairs:
    """The (pairs,) numbers of the runs `before` and `after` a change of `keys`.

    The pairs of one comparison lie together, and `starts` has the place of each one's first.
    """

    keys: Collection[str]
    before: Array
    after: Array
    starts: Array

    @property
    def sides(self) -> tuple[Array, Array]:
        return self.before, self.after

    def total(self, values: Array) -> Array:
        """(comparisons, ...) sums of (pairs, ...) values."""
        return np.add.reduceat(values, self.starts, dtype=float)

    def repeated(self, values: Array) -> Array:
        """(pairs, ...) copies of (comparisons, ...) values."""
        return np.repeat(values, np.diff([*self.starts, len(self.before)]), axis=0)


@dataclass(frozen=True)
class Differences:
    """Each array is (comparisons, measures), unless it says otherwise.

    The means are NaN where no pair was `used`, and `stderr` where the seeds give no estimate of it.
    """

    before: Array
    after: Array
    stderr: Array
    freedom: Array
    seeds: Array
    other_data: Array  # whether the sampling error of the data is part of `stderr`
    used: Array  # (pairs, measures)
    paired: Array  # (pairs, seeds, measures) the seeds that were used

    @property
    def difference(self) -> Array:
        return self.after - self.before

    def margin(self, among: int = 1) -> Array:
        """Half the 95% interval. Bonferroni widens it for a comparison picked `among` several."""
        from scipy.special import stdtrit  # scipy.stats would take 0.6 s more to load

        return stdtrit(self.freedom, 1 - LEVEL / 2 / among) * self.stderr

    def p_value(self) -> Array:
        """Two-sided, against no difference."""
        from scipy.special import stdtr

        return 2 * stdtr(self.freedom, -np.abs(self.difference) / self.stderr)


def differences(samples: Samples, pairs: Pairs) -> Differences:
    """After less before, for every comparison and measure."""
    sides, pooled = (pairs.before, pairs.after), samples.pooled
    first, second = (samples.values[side] for side in sides)
    paired = np.isfinite(first) & np.isfinite(second)
    count = paired.sum(1)
    # A pair with one seed has no spread, so it counts only if no other pair has more.
    used = (count > 1) | ((count == 1) & (pairs.repeated(pairs.total(count > 1)) == 0))
    paired &= used[:, None]

    def average(values: Array) -> Array:
        return pairs.total(np.where(used, values, 0)) / pairs.total(used)

    with np.errstate(all="ignore"):
        means = [np.where(paired, each, 0).sum(1) / count for each in (first, second)]
        residuals = second - first - (means[1] - means[0])[:, None]
        scaled = np.where(paired, residuals / np.sqrt(count * (count - 1))[:, None], 0)
        stderr = np.linalg.norm(pairs.total(scaled), axis=1) / pairs.total(used)
        freedom = (average(1 / count) / average(1 / count / np.sqrt(count - 1))) ** 2
        if pooled.any():
            means = [
                np.where(pooled, samples.means[s], m) for s, m in zip(sides, means, strict=True)
            ]
            # One side's runs have the same seeds, so their errors are averaged, not shrunk.
            stderr = np.where(
                pooled, np.hypot(*(average(samples.errors[s]) for s in sides)), stderr
            )
            freedom[:, pooled] = average(_groups(first, count))[:, pooled] - 1
        before, after = map(average, means)
        stderr[stderr <= _ROUNDING * np.fmax(np.abs(before), np.abs(after))] = 0
        apart = ~_same_data(pairs.keys, *(samples.sets[side] for side in sides))[:, None]
        of_data = np.hypot(*(average(samples.shared[side] * apart) for side in sides))
        total = np.hypot(stderr, of_data)
        freedom = freedom * (total / stderr) ** 4
    total[(total == 0) | ~(freedom > 0)] = np.nan
    seeds = (pairs.total(paired) > 0).sum(1)
    return Differences(before, after, total, freedom, seeds, of_data > 0, used, paired)


def _groups(values: Array, count: Array) -> Array:
    """(pairs, measures) how many independent parts the error of a pooled estimate rests on.

    Seeds that share a value in the (pairs, seeds, measures) `values` are one part. If all do, the
    error comes from a jackknife.
    """
    distinct = 1 + (np.diff(np.sort(values, axis=1), axis=1) > 0).sum(1)
    return np.minimum(np.where(distinct > 1, distinct, count), _MOST_GROUPS)


def _same_data(keys: Collection[str], first: Array, second: Array) -> Array:
    """(pairs,) whether runs that differ in `keys` have one pool and one test set.

    The (pairs, seeds, 2) hashes of their sets decide, where the keys leave it open.
    """
    known = (first != 0) & (second != 0)
    other_train, other_test = (known & (first != second)).any(1).T
    if any(key.partition(".")[0] == "data" for key in {*keys} - _RESHAPING - _DRAWING):
        return known.any((1, 2)) & ~other_train & ~other_test
    # Loops with one test set have one pool, however they sample, relabel or augment it.
    return ~other_test | bool({*keys} & _RESHAPING)
