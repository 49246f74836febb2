"""How well a measure follows the gap over the steps of training, seed by seed.

Any two curves that rise with training have a rank correlation of 1, so that number alone says
little. It is set beside the step count's, and beside the correlation of the curves' changes from
one point to the next. Changes share a trend too, since most curves move fast at first and then
level off. So the test asks whether a seed's measure changes with its own gap more than with the
other seeds' gaps. A function of the step plus independent noise does not.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..arrays import Array
from ..results import mean_and_stderr
from .correlation import midranks

FEWEST_POINTS = 4
# The test tries every pairing of up to 7 seeds, and otherwise this many, of the first 200 seeds.
_PAIRINGS, _MOST_SEEDS = math.factorial(7), 200


@dataclass(frozen=True)
class Following:
    """Means over `seeds` of Spearman's ρ with the gap, and their standard errors.

    `baseline` is the ρ of the step count, on the same points. `changes` is the ρ of the changes
    between points, and `changes_null` is that with the other seeds' gaps. `p_value` is the
    two-sided chance of such a difference if the seeds' measures and gaps were paired at random.
    """

    seeds: int = 0
    points: int = 0
    spearman: float = math.nan
    spearman_stderr: float = math.nan
    baseline: float = math.nan
    margin: float = math.nan
    margin_stderr: float = math.nan
    changes: float = math.nan
    changes_stderr: float = math.nan
    changes_null: float = math.nan
    p_value: float = math.nan


def following(values: Array, gaps: Array) -> Following:
    """From (seeds, points) arrays in the order of the steps. NaN marks a point without a value.

    A seed counts if it has `FEWEST_POINTS` values and neither of its curves is flat. The changes
    are those between the points that all such seeds have.
    """
    valid = np.isfinite(values) & np.isfinite(gaps)
    steps = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    ours, theirs, clock = (_unit_ranks(each, valid) for each in (values, gaps, steps))
    used = (valid.sum(1) >= FEWEST_POINTS) & ours.any(1) & theirs.any(1)
    if not used.any():
        return Following(points=int(valid.sum(1).max(initial=0)))
    rho, baseline = ((each * theirs).sum(1)[used] for each in (ours, clock))
    common = valid[used].all(0)
    changes = [math.nan] * 4
    if common.sum() >= FEWEST_POINTS:
        changes = _of_changes(*(np.diff(each[used][:, common]) for each in (values, gaps)))
    levels = *_mean(rho), float(baseline.mean()), *_mean(rho - baseline)
    return Following(int(used.sum()), int(valid[used].sum(1).max()), *levels, *changes)


def least_p(seeds: int) -> float:
    """The smallest p-value that so many seeds can give."""
    return 1 / math.factorial(min(seeds, 7))


def _mean(values: Array) -> tuple[float, float]:
    mean, stderr = mean_and_stderr(values)
    return float(mean), float(stderr)


def _unit_ranks(values: Array, valid: Array) -> Array:
    """Each row's centred ranks with a length of 1, or zeros if it is flat.

    The product of two such rows is their Spearman correlation.
    """
    ranks = midranks(np.where(valid, values, np.nan).T, tolerance=0).T
    ranks = np.where(valid, ranks - (valid.sum(1, keepdims=True) + 1) / 2, 0)
    return ranks / np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-300)


def _of_changes(values: Array, gaps: Array) -> list[float]:
    """The last four fields of `Following`, from (seeds, changes) arrays."""
    ours, theirs = (_unit_ranks(each, np.ones(each.shape, bool)) for each in (values, gaps))
    own, seeds = (ours * theirs).sum(1), len(values)
    if seeds == 1:
        return [*_mean(own), math.nan, math.nan]
    null = (ours.sum(0) @ theirs.sum(0) - own.sum()) / (seeds * (seeds - 1))
    table = ours[:_MOST_SEEDS] @ theirs[:_MOST_SEEDS].T
    excess = np.abs((table - table.mean())[np.arange(len(table)), _pairings(len(table))].sum(1))
    return [*_mean(own), float(null), float(np.mean(excess >= excess[0] - 1e-9))]


@cache
def _pairings(seeds: int) -> Array:
    """(pairings, seeds) orders of the seeds. The first is the true one."""
    if math.factorial(seeds) <= _PAIRINGS:
        return np.array(list(itertools.permutations(range(seeds))))
    orders = np.tile(np.arange(seeds), (_PAIRINGS, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    return orders
