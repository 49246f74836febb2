"""Whether a measure follows the gap by more than luck, and than the training size explains.

A measure of pure noise may be drawn anew for each run, or once for each value of a key. In the
second case the runs that share a value are one observation, not many. Each such null hypothesis
gets a test, and a measure must pass all: its p-value is the largest (intersection-union test).

The `concordance` tests are one-sided. They take (units, measures) measures, (units,) gaps and
(units,) `blocks`, where a unit is a run or a value of a key. They compare only units of one block,
under the null hypothesis that every order of a block's measures is equally likely.

`ranks` are (runs, measures + 1) midranks. Their last column is the gap itself, whose p-value is the
best that these runs allow. `keys` has the (runs,) levels of each key with a value that repeats.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..arrays import Array, ratio
from .correlation import PairCounts, count_pairs, gap_means, midranks, run_means
from .inputs import TRAINING_SIZE, RankingData, joint_levels, varies

_EXACT_PAIRS = 500
_SMALLEST = 1e-150  # so that a product of two p-values is not rounded to 0

LEVEL = 0.05
BASELINE_TESTS = ("baseline_p", "baseline_p_resolved", "baseline_p_by_run", "baseline_p_along_n")
_NUMBERS = ("kendall_p", "kendall_p_best", *BASELINE_TESTS)
_KEYS = ("carried_by", "baseline_key")


@dataclass(frozen=True)
class Evidence:
    """A p-value, and all the values that it can take, in rising order. None stands for any."""

    p: float
    attainable: Array | None = None

    def chance_below(self, limits: Array) -> Array:
        """How often luck gives a p-value of at most each of `limits`."""
        if self.attainable is None:
            return np.minimum(limits, 1)
        place = np.searchsorted(self.attainable, limits * (1 + 1e-9), side="right")
        return np.append(0, self.attainable)[place]


NO_EVIDENCE = Evidence(1.0, np.ones(1))


def significance(sweep: RankingData) -> dict[str, Array]:
    """(measures,) values by column name. Numbers are NaN and keys empty where τ is undefined."""
    count = len(sweep.measures)
    found: dict[str, Array] = {name: np.full(count, np.nan) for name in _NUMBERS}
    found |= {name: np.full(count, "", dtype=object) for name in _KEYS}
    found["gap_varies"] = np.zeros(count, dtype=bool)
    weights = np.ones((1, *sweep.gaps.shape))
    for columns in sweep.alike():
        measure = midranks(run_means(sweep.values[..., columns], weights)[:, 0])
        gap = midranks(gap_means(sweep, columns, weights)[:, 0])
        kept = np.isfinite(gap[:, 0])
        if not varies(gap):
            continue
        found["gap_varies"][columns] = True
        tested = varies(measure)
        ranks = np.hstack([measure[:, tested], gap])[kept]
        levels = {axis.name: joint_levels([axis.levels[kept]], len(ranks)) for axis in sweep.axes}
        keys = {name: each for name, each in levels.items() if 0 < each.max() < len(each) - 1}
        tests = _against_luck(ranks, keys)
        if sweep.has_baseline and varies(baseline := midranks(sweep.baseline[kept])):
            tests |= _against_size(ranks, keys, baseline)
            others = [axis.levels[kept] for axis in sweep.axes if TRAINING_SIZE not in axis.keys]
            lines = joint_levels(others, len(baseline))
            along_n = concordance_beyond(ranks, ranks[:, -1], baseline, lines)
            tests["baseline_p_along_n"] = _p(along_n)
        for name, values in tests.items():
            found[name][columns[tested]] = values[:-1]
    return found


def holm(p: Array) -> Array:
    """Holm's step-down adjustment for testing all the finite `p` at once."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def combined(first: Evidence, second: Evidence) -> float:
    """The chance that two independent tests give so small a product of p-values.

    This is Fisher's method, exact for tests with few outcomes. So a coin toss costs the other test
    little, and `NO_EVIDENCE` nothing.
    """
    product = first.p * second.p
    for one, other in ((first, second), (second, first)):
        if one.attainable is not None:
            chances = np.diff(one.attainable, prepend=0)
            return min(1.0, float(chances @ other.chance_below(product / one.attainable)))
    return product * (1 - math.log(product))


def _pairs_within(blocks: Array) -> int:
    """The number of pairs of units that share a block."""
    sizes = np.bincount(blocks)
    return int(sizes @ (sizes - 1)) // 2


def concordance(measure: Array, gap: Array, blocks: Array) -> list[Evidence]:
    """Kendall's test: the chance of so many more concordant than discordant pairs.

    It allows for the ties of whichever side has more. The other side's ties only narrow the true
    distribution, and allowing for both would leave one too lumpy for a normal approximation.
    """
    c, g = _by_block(measure, blocks), _by_block(gap[:, None], blocks)
    counts, sizes = _count(c, g, blocks), _sizes(blocks)
    found = []
    for column, net in enumerate(counts.net):
        pairs = counts.untied_measure[column], counts.untied_gap[column]
        ties = _sizes(c[:, column] if pairs[0] < pairs[1] else g)
        found.append(_kendall_tail(net, int(min(pairs)), sizes, ties))
    return found


def concordance_beyond(measure: Array, gap: Array, rival: Array, blocks: Array) -> list[Evidence]:
    """Whether measures side with the gap on the pairs that `rival` (units,) does not order rightly.

    The statistic is Σ w·sign Δc over pairs, with w = sign Δg − sign Δrival. Adding a rising
    function of the rival to a measure can only lower it, so its distribution for pure noise holds
    for any blend of the two. That is nearly normal, with the variance
    (Σ_pairs w² + Σ_i (Σ_j w_ij)²) / 3.
    """
    c, g, r = (_by_block(each, blocks) for each in (measure, gap[:, None], rival[:, None]))
    shared = _count(r, g, blocks)
    squares = (shared.untied_measure + shared.untied_gap - 2 * shared.net).item()
    if not squares:
        return [NO_EVIDENCE] * measure.shape[1]
    variance = (squares + 4 * np.square(g - r, dtype=float).sum()) / 3
    leads = _count(c, g, blocks).net - _count(c, r, blocks).net
    return [_normal_tail(lead - 2, variance) for lead in leads]  # it moves in steps of up to 4


def _by_block(values: Array, blocks: Array) -> Array:
    """Midranks of (units, columns) values, with each block ranked above the one before."""
    return midranks(midranks(values) + blocks[:, None] * float(len(values)))


def _count(measure: Array, gap: Array, blocks: Array) -> PairCounts:
    """`count_pairs` within blocks, of `_by_block` ranks: pairs across blocks are concordant."""
    across = math.comb(len(blocks), 2) - _pairs_within(blocks)
    return PairCounts(*(count - across for count in count_pairs(measure, gap)))


def _sizes(values: Array) -> tuple[int, ...]:
    return tuple(np.sort(np.unique(values, return_counts=True)[1]).tolist())


def _kendall_tail(
    net: float, pairs: int, blocks: tuple[int, ...], ties: tuple[int, ...]
) -> Evidence:
    if pairs > _EXACT_PAIRS:
        whole, tied = (sum(m * (m - 1) * (2 * m + 5) for m in sizes) for sizes in (blocks, ties))
        return _normal_tail(net - 1, (whole - tied) / 18)
    chances = _discordant_at_most(pairs, blocks, ties)
    return Evidence(float(chances[math.ceil((pairs - net) / 2)]), chances)


def _normal_tail(value: float, variance: float) -> Evidence:
    return Evidence(max(math.erfc(value / math.sqrt(2 * variance)) / 2, _SMALLEST))


@lru_cache(maxsize=256)
def _discordant_at_most(pairs: int, blocks: tuple[int, ...], ties: tuple[int, ...]) -> Array:
    """The chance that at most 0, 1, ... of the untied `pairs` are discordant.

    The orders with d discordant pairs are counted by the coefficient of q^d in
    Π [block]! / Π [tie]!, where [m]! = Π_{j ≤ m} (1 − q^j) (MacMahon's q-multinomial).
    """
    powers = Counter(j for size in blocks for j in range(1, size + 1))
    powers.subtract(j for size in ties for j in range(1, size + 1))
    counts = np.array([1] + [0] * pairs, dtype=object)  # Python's integers do not overflow
    for j, power in powers.items():
        for _ in range(abs(power)):
            if power > 0:
                counts[j:] = counts[j:] - counts[:-j]
            else:
                for start in range(j):
                    counts[start::j] = np.cumsum(counts[start::j])
    return np.asarray(np.cumsum(counts) / counts.sum(), dtype=float)


def _against_luck(ranks: Array, keys: dict[str, Array]) -> dict[str, Array]:
    """Two-sided p-values: twice the one-sided one in the direction of τ.

    If a measure is noise drawn once for each value of a key, the order of those values and the
    order of the runs at each value are random and independent. The key's test combines the two.
    """
    overall = count_pairs(ranks, ranks[:, -1:])
    c, g = ranks * np.where(overall.net < 0, -1, 1), ranks[:, -1]
    by_run = p = _p(concordance(c, g, _one_block(g)))
    carried_by, least = np.full(len(p), "", dtype=object), np.abs(overall.tau_b) / 2
    for key, levels in keys.items():
        within = concordance(c, g, levels)
        means = _means(c, levels)
        p = np.maximum(p, _joined(within, concordance(means, means[:, -1], _one_block(means))))
        held = _count(_by_block(c, levels), _by_block(g[:, None], levels), levels)
        left = np.nan_to_num(ratio(held.net, held.untied_gap))
        # A key whose values seldom repeat leaves too few pairs to tell what remains without it.
        carries = (2 * by_run < LEVEL) & (2 * _p(within) >= LEVEL) & _mostly_shared(levels)
        carries &= left < least
        carried_by[carries], least[carries] = key, left[carries]
    p = np.minimum(2 * p, 1)
    return {"kendall_p": p, "kendall_p_best": np.full(len(p), p[-1]), "carried_by": carried_by}


def _against_size(ranks: Array, keys: dict[str, Array], baseline: Array) -> dict[str, Array]:
    """One-sided p-values under the null hypothesis that a measure is 1/√n times noise.

    `baseline_p` is the largest over the keys for whose values the noise may be drawn, and
    `baseline_key` names that key. `baseline_p_by_run` tests no key but the size.
    `baseline_p_resolved` skips each key that the measure orders as well as the gap itself does.
    """
    sizes = joint_levels([np.unique(baseline, return_inverse=True)[1]], len(baseline))
    p = resolved = by_run = _key_test(ranks, baseline, sizes, sizes)
    weakest = np.full(len(p), "", dtype=object)
    for key, levels in keys.items():
        if not np.array_equal(levels, sizes):
            of_key = _key_test(ranks, baseline, sizes, levels)
            weakest[of_key > p] = key
            p = np.maximum(p, of_key)
            worse_than_gap = of_key > of_key[-1] * (1 + 1e-9)
            resolved = np.where(worse_than_gap, np.maximum(resolved, of_key), resolved)
    return {
        "baseline_p": p,
        "baseline_p_resolved": resolved,
        "baseline_p_by_run": by_run,
        "baseline_key": weakest,
    }


def _key_test(ranks: Array, baseline: Array, sizes: Array, levels: Array) -> Array:
    """The p-value from within a key's values and between them, controlling for the training size.

    Each part compares at equal size where the sweep allows it. Otherwise, as in a random search
    over the size, it reads the pairs that 1/√n does not get right.
    """
    c, g = ranks, ranks[:, -1]
    cells = joint_levels([sizes, levels], len(g))
    if _mostly_shared(cells):
        within = concordance(c, g, cells)
    else:
        within = concordance_beyond(c, g, baseline, levels)

    present = np.zeros((sizes.max() + 1, levels.max() + 1), dtype=bool)
    present[sizes, levels] = True
    compared = present[present.sum(axis=1).argmax()]
    if compared.mean() > 0.5:
        complete = np.asarray(present[:, compared].all(axis=1))[sizes] & compared[levels]
        # Each size counts alike in a value's mean, however many runs it has there.
        means = _means(c[complete], levels[complete], 1 / np.bincount(cells)[cells[complete]])
        between = concordance(means, means[:, -1], _one_block(means))
    else:
        means, rival = _means(c, levels), _means(baseline[:, None], levels)[:, 0]
        between = concordance_beyond(means, means[:, -1], rival, _one_block(means))
    return _joined(within, between)


def _mostly_shared(levels: Array) -> bool:
    """Whether a run shares its level with at least one other, on average."""
    return 2 * _pairs_within(levels) >= len(levels)


def _one_block(units: Array) -> Array:
    return np.zeros(len(units), dtype=np.intp)


def _means(ranks: Array, levels: Array, weights: Array | None = None) -> Array:
    """(levels, columns) weighted means of (runs, columns) ranks, for the levels that occur."""
    total = np.bincount(levels, weights)
    weighted = ranks if weights is None else ranks * weights[:, None]
    sums = np.stack([np.bincount(levels, column) for column in weighted.T], axis=1)
    return np.asarray(sums[total > 0] / total[total > 0, None])


def _p(tests: list[Evidence]) -> Array:
    return np.array([test.p for test in tests])


def _joined(first: list[Evidence], second: list[Evidence]) -> Array:
    return np.array([combined(*pair) for pair in zip(first, second, strict=True)])
