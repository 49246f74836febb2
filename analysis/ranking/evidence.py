"""One-sided tests of whether measures order some units (runs, or a key's values) as the gap does.

Each test takes (units, measures) measures, (units,) gaps and (units,) `blocks`. It compares only
units of the same block, and holds if luck could have dealt a block's measures in any order.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..arrays import Array
from .correlation import PairCounts, count_pairs, midranks

_EXACT_PAIRS = 500
_SMALLEST = 1e-150  # so that a product of two p-values is not rounded to 0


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


def pairs_within(blocks: Array) -> int:
    """The number of pairs of units that share a block."""
    sizes = np.bincount(blocks)
    return int(sizes @ (sizes - 1)) // 2


def count_pairs_within(measure: Array, gap: Array, blocks: Array) -> PairCounts:
    """`count_pairs` over the pairs of units that share a block."""
    return _count(_by_block(measure, blocks), _by_block(gap[:, None], blocks), blocks)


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
    """Midranks of (units, columns) values, block after block."""
    return midranks(midranks(values) + blocks[:, None] * float(len(values)))


def _count(measure: Array, gap: Array, blocks: Array) -> PairCounts:
    # Under `_by_block`, every pair from two blocks is concordant.
    counts, across = count_pairs(measure, gap), math.comb(len(blocks), 2) - pairs_within(blocks)
    return PairCounts(
        counts.net - across, counts.untied_measure - across, counts.untied_gap - across
    )


def _sizes(values: Array) -> tuple[int, ...]:
    return tuple(np.sort(np.unique(values, return_counts=True)[1]).tolist())


def _kendall_tail(
    net: float, pairs: int, blocks: tuple[int, ...], ties: tuple[int, ...]
) -> Evidence:
    if pairs > _EXACT_PAIRS:
        spread = [
            np.polyval([2, 3, -5, 0], np.array(sizes, float)).sum() for sizes in (blocks, ties)
        ]
        return _normal_tail(net - 1, (spread[0] - spread[1]) / 18)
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
