"""Correlations between a measure and the gap over runs, and their bootstrap over seeds.

A correlation runs down the first axis (runs), for every position on the other axes at once. NaN
marks a run that is left out, and must be in the same places in both arguments. A gap may have
length 1 on an axis, to stand for every position on it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..arrays import Array, ratio
from ..results import mean_and_stderr
from .inputs import TRAINING_SIZE, Axis, RankingData

# Means that differ by less than this share are equal but for the order of their sums.
_ROUNDING = 1e-13
# Up to this many runs, comparing all pairs is faster than sorting.
_FEW_RUNS = 160
_BLOCK = 2**18  # means held at once: few enough to stay in the processor's cache
_PAIR_BUDGET = 8_000_000  # runs² × resamples
_FEWEST_RESAMPLES = 50


def agreement(sweep: RankingData, weights: Array) -> dict[str, Array]:
    """(resamples, measures) values of every statistic of the runs' means, by its column name.

    The granulated Kendall coefficient Ψ (Jiang et al. 2019) is the mean of ψ over the axes. The
    baseline margin is [(C − D) of the measure − (C − D) of 1/√n] / (pairs not tied in the gap).
    A pair tied in the measure counts as a coin toss, so 1/√n neither gains nor loses by its ties.
    """
    runs, _, measures = sweep.values.shape
    weights = weights[: 1 + max(_FEWEST_RESAMPLES, _PAIR_BUDGET // runs**2)]
    found: dict[str, Array] = {}
    for alike in sweep.alike():
        for columns, block in _blocks(sweep, alike, weights):
            for name, values in block.items():
                found.setdefault(name, np.empty((len(weights), measures)))[:, columns] = values
    return found


def _blocks(
    sweep: RankingData, alike: Array, weights: Array
) -> Iterator[tuple[Array, dict[str, Array]]]:
    """(columns, statistics) for the measures `alike`, a few at a time.

    They have values for the same networks, so the gap and 1/√n are ranked once for all of them.
    """
    gap = gap_means(sweep, alike, weights)
    g = midranks(gap)
    size = midranks(sweep.baseline) if sweep.has_baseline else np.zeros(len(g), dtype=g.dtype)
    base = np.where(np.isnan(g), np.nan, size[:, None, None])
    rival = count_pairs(base, g)
    pairs = rival.untied_gap * (rival.untied_measure > 0)
    rivals_along = {
        axis.name: _count_pairs_along(axis, base, g)
        for axis in sweep.axes
        if TRAINING_SIZE in axis.keys and sweep.has_baseline
    }
    step = max(1, _BLOCK // gap.size)
    for columns in np.split(alike, range(step, len(alike), step)):
        measure = run_means(sweep.values[..., columns], weights)
        c = midranks(measure)
        overall = count_pairs(c, g)
        along = {axis.name: _count_pairs_along(axis, c, g) for axis in sweep.axes}
        by_axis = {f"kendall[{name}]": _axis_kendall(groups) for name, groups in along.items()}
        kendall = overall.tau_b
        stacked = np.reshape([*by_axis.values()], (-1, *kendall.shape))
        found = {
            "pearson": np.where(np.isnan(kendall), np.nan, _pearson(measure, gap)),
            "spearman": _pearson(c, g),
            "kendall": kendall,
            "granulated_kendall": mean_and_stderr(stacked)[0],
            "baseline_kendall": rival.tau_b,
            "baseline_margin": ratio(overall.net - rival.net, pairs),
            "baseline_margin_along_n": np.full(kendall.shape, np.nan),
        }
        for name, along_n in rivals_along.items():
            lead = (along[name].net - along_n.net).sum(axis=0)
            found["baseline_margin_along_n"] = ratio(lead, along_n.untied_gap.sum(axis=0))
        yield columns, found | by_axis


def seed_weights(seed_ids: Array, resamples: int, rng: np.random.Generator) -> Array:
    """(1 + resamples, runs, seeds) multiplicities. The first entry is the sweep as it is.

    A seed number fixes the same random draws in every run, so seed numbers are drawn with
    replacement for all runs at once (a cluster bootstrap).
    """
    count = seed_ids.max() + 1
    drawn = rng.multinomial(count, np.full(count, 1 / count), size=resamples)
    return np.vstack([np.ones(count), drawn])[:, seed_ids] * (seed_ids >= 0)


def run_means(values: Array, weights: Array) -> Array:
    """(runs, resamples, measures) means over the finite `values` (runs, seeds, measures)."""
    finite = np.isfinite(values)
    # Averaging offsets returns a value that is the same for every seed exactly, so ties survive.
    least = np.fmin.reduce(values, axis=1, keepdims=True)
    by_run = np.ascontiguousarray(weights.transpose(1, 0, 2))
    return least + ratio(by_run @ np.where(finite, values - least, 0), by_run @ finite)


def quantiles(values: Array, levels: list[float]) -> Array:
    """(levels, columns) linear quantiles down the first axis, without NaNs; NaN if none is left."""
    # `np.nanquantile` and pandas loop over the columns, which takes 30 times as long.
    if not len(values):
        return np.full((len(levels), values.shape[1]), np.nan)
    position = np.outer(levels, np.maximum(np.isfinite(values).sum(axis=0) - 1, 0))
    ordered = np.sort(values, axis=0)
    below = np.take_along_axis(ordered, np.floor(position).astype(int), axis=0)
    above = np.take_along_axis(ordered, np.ceil(position).astype(int), axis=0)
    return below + (position % 1) * (above - below)


def interval(draws: Array, lowest: float, highest: float) -> Array:
    """(2, measures) 95% limits. `draws` is (1 + resamples, measures), with the estimate first.

    The limits span the percentile interval and a copy moved so that its median lies on the
    estimate. Resampled means carry the seeds' noise twice, which shrinks correlations and raises
    maxima. So the former alone can miss the estimate, and the latter is too narrow for noisy data.
    """
    low, median, high = quantiles(draws[1:], [0.025, 0.5, 0.975])
    shift = draws[0] - median
    return np.clip([low + np.minimum(shift, 0), high + np.maximum(shift, 0)], lowest, highest)


def midranks(values: Array, tolerance: float = _ROUNDING) -> Array:
    """Ranks from 1 as float32, ties sharing their mean rank. NaN stays NaN.

    Unlike `scipy.stats.rankdata`, it ties neighbours that differ by at most the share `tolerance`.
    """
    rows = np.ascontiguousarray(np.moveaxis(values, 0, -1))
    missing = np.isnan(rows)
    # NumPy's fast sort falls back to a slow one when it meets a NaN.
    order = np.argsort(np.where(missing, np.inf, rows), axis=-1)
    ordered = np.take_along_axis(rows, order, axis=-1)
    edges = np.ones((*rows.shape[:-1], len(values) + 1), dtype=bool)
    edges[..., 1:-1] = ~(np.diff(ordered) <= tolerance * np.abs(ordered[..., 1:]))
    place = np.arange(1, len(values) + 1, dtype=np.int32)
    first = np.maximum.accumulate(edges[..., :-1] * place, axis=-1)
    ends = np.where(edges[..., 1:], place, len(values))
    last = np.minimum.accumulate(ends[..., ::-1], axis=-1)[..., ::-1]
    ranks = np.empty(rows.shape, dtype=np.float32)
    np.put_along_axis(ranks, order, (first + last) / 2, axis=-1)
    ranks[missing] = np.nan
    return np.ascontiguousarray(np.moveaxis(ranks, -1, 0))


def _pearson(measure: Array, gap: Array) -> Array:
    """cov(c, g) / (sd c · sd g), NaN for a constant input. On midranks it is Spearman's ρ."""
    c, g = _centred(measure), _centred(gap)
    cc, gg, cg = (np.einsum("r...,r...->...", x, y) for x, y in ((c, c), (g, g), (c, g)))
    return np.clip(ratio(cg, np.sqrt(cc * gg)), -1, 1)


def _centred(values: Array) -> Array:
    # Scaling to [0, 1] keeps the squares of huge norm bounds finite.
    shifted = np.subtract(values, np.fmin.reduce(values), dtype=float)
    scaled = ratio(shifted, np.fmax.reduce(shifted))
    finite = np.isfinite(scaled)
    scaled = np.fmax(scaled, 0)
    return (scaled - scaled.sum(axis=0) / np.maximum(finite.sum(axis=0), 1)) * finite


class PairCounts(NamedTuple):
    """Over all pairs of runs: concordant minus discordant, and those not tied on each side."""

    net: Array
    untied_measure: Array
    untied_gap: Array

    @property
    def tau_b(self) -> Array:
        """Kendall's τ-b = (C − D) / √((N − T_c)(N − T_g)), NaN for a constant input."""
        return ratio(self.net, np.sqrt(self.untied_measure * self.untied_gap))


def count_pairs(measure: Array, gap: Array) -> PairCounts:
    """Compare every run with every later one, given their midranks."""
    if len(measure) > _FEW_RUNS:
        return _count_by_sorting(measure, gap)
    totals = np.zeros((3, *measure.shape[1:]))
    # The narrowest type that holds a count of runs sums fastest.
    dtype = np.min_scalar_type(-len(measure))
    for run in range(len(measure) - 1):
        c, g = signs(measure[run], measure[run + 1 :]), signs(gap[run], gap[run + 1 :])
        for total, term in zip(totals, (c * g, c & 1, g & 1), strict=True):
            total += term.sum(axis=0, dtype=dtype)
    return PairCounts(*totals)


def _count_by_sorting(measure: Array, gap: Array) -> PairCounts:
    """Knight's method: in the gap's order, the discordant pairs are the measure's inversions."""
    runs = len(measure)
    last = 2 * runs + 1  # above any doubled rank, so runs that are left out tie at the end
    c, g = (
        np.fmin(2 * np.moveaxis(ranks, 0, -1), last).astype(np.int64, order="C")
        for ranks in (measure, gap)
    )
    shift = last.bit_length()
    both = np.sort((g << shift) | c)
    discordant, ordered = _merge_sort(both & ((1 << shift) - 1), last)
    absent = (g == last).sum(axis=-1)
    pairs = runs * (runs - 1) / 2 - absent * (runs - absent)
    untied_c, untied_g, untied = (pairs - _tied_pairs(x) for x in (ordered, np.sort(g), both))
    net = untied_c + untied_g - untied - 2 * discordant
    return PairCounts(net, untied_c, np.broadcast_to(untied_g, net.shape))


def _merge_sort(values: Array, largest: int) -> tuple[Array, Array]:
    """The number of inversions along the last axis of whole numbers, and the sorted numbers."""
    length = values.shape[-1]
    place = np.arange(1 << (length - 1).bit_length(), dtype=np.int32)
    tagged = np.full((*values.shape[:-1], len(place)), 2 * largest, dtype=np.int32)
    tagged[..., :length] = 2 * values
    moved = np.zeros_like(tagged)
    for level in range(len(place).bit_length() - 1):
        # In a merge, an entry of the right half moves left past each larger one of the left half.
        # The lowest bit marks the right half.
        right = (place >> level) & 1
        tagged &= ~1
        tagged |= right
        tagged.reshape(-1, 2 << level).sort()
        moved += right - (tagged & 1)
    return moved @ place.astype(float), tagged[..., :length] >> 1


def _tied_pairs(ordered: Array) -> Array:
    place = np.arange(1, ordered.shape[-1], dtype=np.int32)
    first = np.maximum.accumulate((ordered[..., 1:] != ordered[..., :-1]) * place, axis=-1)
    return np.asarray((place - first).sum(axis=-1))


def signs(first: Array, second: Array) -> Array:
    """sign(first − second) as int8, and 0 where either is NaN."""
    return (first > second).view(np.int8) - (first < second).view(np.int8)


def _count_pairs_along(axis: Axis, measure: Array, gap: Array) -> PairCounts:
    """`count_pairs` within each group of `axis`. The groups make the first axis of the result."""
    parts = [count_pairs(measure[members], gap[members]) for members in axis.groups]
    return PairCounts(*np.concatenate([np.empty((3, 0, *measure.shape[1:])), *parts], axis=1))


def _axis_kendall(groups: PairCounts) -> Array:
    """ψ of one axis (Jiang et al. 2019): the mean τ-b over its groups.

    A group with a constant gap is skipped, and one with a constant measure scores 0.
    """
    scores = groups.net / np.sqrt(np.maximum(groups.untied_measure * groups.untied_gap, 1))
    return ratio(scores.sum(axis=0), (groups.untied_gap > 0).sum(axis=0))


def gap_means(sweep: RankingData, columns: Array, weights: Array) -> Array:
    """(runs, resamples, 1) mean gaps over the networks that the measures `columns` all have."""
    gaps = np.where(np.isfinite(sweep.values[..., columns[0]]), sweep.gaps, np.nan)
    return run_means(gaps[..., None], weights)
