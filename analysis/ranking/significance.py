"""Whether a measure follows the gap by more than luck, and by more than the training size explains.

Luck may draw a measure anew for each run, or once for each value of a key. In the second case the
runs that share a value are one observation, not many. Each kind of luck gets a test, and a measure
must pass them all, so its p-value is the largest (an intersection-union test).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .agreement import has_baseline, paired_means
from .axes import TRAINING_SIZE, joint_levels
from .correlation import count_pairs, midranks
from .evidence import (
    Evidence,
    combined,
    concordance,
    concordance_beyond,
    count_pairs_within,
    pairs_within,
)
from .resampling import ratio
from .sweep import Sweep

LEVEL = 0.05
BASELINE_TESTS = ("baseline_p", "baseline_p_resolved", "baseline_p_by_run", "baseline_p_along_n")
_NUMBERS = ("kendall_p", "kendall_p_best", *BASELINE_TESTS)
_KEYS = ("carried_by", "baseline_key")


@dataclass(frozen=True)
class _Runs:
    """Measures that rest on the same networks, and the runs that have them.

    `measure` is (runs, measures + 1) midranks. The gap itself is last, to show the best p-value
    that these runs allow. `keys` has the (runs,) levels of each key with a value that repeats.
    """

    measure: Array
    keys: dict[str, Array]

    @property
    def gap(self) -> Array:
        return self.measure[:, -1]


def significance(sweep: Sweep) -> dict[str, Array]:
    """(measures,) values by column name. Numbers are NaN and keys empty where τ is undefined."""
    count = len(sweep.measures)
    found: dict[str, Array] = {name: np.full(count, np.nan) for name in _NUMBERS}
    found |= {name: np.full(count, "", dtype=object) for name in _KEYS}
    found["gap_varies"] = np.zeros(count, dtype=bool)
    for columns in sweep.alike():
        means = paired_means(sweep, columns, np.ones((1, *sweep.gaps.shape)))
        measure, gap = (midranks(each[:, 0]) for each in means)
        kept = np.isfinite(gap[:, 0])
        if not _varies(gap):
            continue
        found["gap_varies"][columns] = True
        varies = _varies(measure)
        runs = _Runs(np.hstack([measure[:, varies], gap])[kept], dict(_keys(sweep, kept)))
        tests = _against_luck(runs)
        if has_baseline(sweep) and _varies(baseline := midranks(sweep.baseline[kept])):
            tests |= _against_size(runs, baseline)
            others = [axis.levels[kept] for axis in sweep.axes if TRAINING_SIZE not in axis.keys]
            lines = joint_levels(others, len(baseline))
            along_n = concordance_beyond(runs.measure, runs.gap, baseline, lines)
            tests["baseline_p_along_n"] = _p(along_n)
        for name, values in tests.items():
            found[name][columns[varies]] = values[:-1]
    return found


def holm(p: Array) -> Array:
    """Holm's step-down adjustment for testing all the finite `p` at once."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def _varies(ranks: Array) -> Array:
    return np.asarray(np.fmax.reduce(ranks) > np.fmin.reduce(ranks))


def _keys(sweep: Sweep, kept: Array) -> Iterator[tuple[str, Array]]:
    for axis in sweep.axes:
        levels = joint_levels([axis.levels[kept]], kept.sum())
        if 0 < levels.max() < len(levels) - 1:
            yield axis.name, levels


def _against_luck(runs: _Runs) -> dict[str, Array]:
    """Two-sided p-values: twice the one-sided one in the direction of τ.

    Were a key to draw the measure, both the order of its values and the order of the runs at each
    value would be random, and independent. The key's test joins the evidence of the two.
    """
    overall = count_pairs(runs.measure, runs.gap[:, None])
    c, g = runs.measure * np.where(overall.net < 0, -1, 1), runs.gap
    by_run = p = _p(concordance(c, g, _one_block(g)))
    carried_by, least = np.full(len(p), "", dtype=object), np.abs(overall.tau_b) / 2
    for key, levels in runs.keys.items():
        within = concordance(c, g, levels)
        means = _means(c, levels)
        p = np.maximum(p, _joined(within, concordance(means, means[:, -1], _one_block(means))))
        held = count_pairs_within(c, g, levels)
        left = np.nan_to_num(ratio(held.net, held.untied_gap))
        # A key whose values seldom repeat leaves too few pairs to tell what remains without it.
        carries = (2 * by_run < LEVEL) & (2 * _p(within) >= LEVEL) & _mostly_shared(levels)
        carries &= left < least
        carried_by[carries], least[carries] = key, left[carries]
    p = np.minimum(2 * p, 1)
    return {"kendall_p": p, "kendall_p_best": np.full(len(p), p[-1]), "carried_by": carried_by}


def _against_size(runs: _Runs, baseline: Array) -> dict[str, Array]:
    """One-sided p-values against a measure that is 1/√n blended with luck.

    `baseline_p_by_run` leaves out the luck of every key but the size, and `baseline_p_resolved`
    that of each key which a measure orders as well as the gap itself does. `baseline_key` is the
    key that leaves the most room for luck.
    """
    sizes = joint_levels([np.unique(baseline, return_inverse=True)[1]], len(baseline))
    p = resolved = by_run = _key_test(runs, baseline, sizes, sizes)
    weakest = np.full(len(p), "", dtype=object)
    for key, levels in runs.keys.items():
        if not np.array_equal(levels, sizes):
            own = _key_test(runs, baseline, sizes, levels)
            weakest[own > p] = key
            p = np.maximum(p, own)
            resolved = np.where(own > own[-1] * (1 + 1e-9), np.maximum(resolved, own), resolved)
    return {
        "baseline_p": p,
        "baseline_p_resolved": resolved,
        "baseline_p_by_run": by_run,
        "baseline_key": weakest,
    }


def _key_test(runs: _Runs, baseline: Array, sizes: Array, levels: Array) -> Array:
    """The evidence within a key's values and between them, apart from the training size.

    Each part compares at equal size where the sweep allows it. Otherwise, as in a random search
    over the size, it reads the pairs that 1/√n does not get right.
    """
    c, g = runs.measure, runs.gap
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
    return 2 * pairs_within(levels) >= len(levels)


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
