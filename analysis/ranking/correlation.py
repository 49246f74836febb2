"""Correlations down the first axis (runs), for every position on the other axes at once.

NaN marks a run that is left out, and must be in the same places in both arguments. A gap may
have length 1 on an axis, to stand for every position on it.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .axes import Axis
from .resampling import ratio

# Means that differ by less than this share are equal but for the order of their sums.
_ROUNDING = 1e-13
# Up to this many runs, comparing all pairs is faster than sorting.
_FEW_RUNS = 160


def midranks(values: Array, tolerance: float = _ROUNDING) -> Array:
    """Ranks from 1 as float32, ties sharing their mean rank. NaN stays NaN."""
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


def pearson(measure: Array, gap: Array) -> Array:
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


@dataclass(frozen=True)
class PairCounts:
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


def count_pairs_along(axis: Axis, measure: Array, gap: Array) -> PairCounts:
    """`count_pairs` within each group of `axis`. The groups make the first axis of the result."""
    parts = [count_pairs(measure[members], gap[members]) for members in axis.groups]
    none = np.empty((0, *measure.shape[1:]))
    return PairCounts(
        np.concatenate([none, *(part.net for part in parts)]),
        np.concatenate([none, *(part.untied_measure for part in parts)]),
        np.concatenate([none, *(part.untied_gap for part in parts)]),
    )


def axis_kendall(groups: PairCounts) -> Array:
    """ψ of one axis (Jiang et al. 2019): the mean τ-b over its groups.

    A group with a constant gap is skipped, and one with a constant measure scores 0.
    """
    scores = groups.net / np.sqrt(np.maximum(groups.untied_measure * groups.untied_gap, 1))
    return ratio(scores.sum(axis=0), (groups.untied_gap > 0).sum(axis=0))


def finite_mean(values: Array) -> Array:
    """The mean down the first axis without NaNs; NaN if none is left."""
    return ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))
