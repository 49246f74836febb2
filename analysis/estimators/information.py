"""MERGED: write this module's docstring."""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Array

# MERGED: From information, in nats, to bounds on the gap (Dong et al. 2023, Section 4).


def variance_term(scaled_trace: Array, parameters: int) -> Array:
    """(d/2) log(1 + c·tr V/d), from c·tr V (Lemma 3)."""
    return parameters / 2 * np.log1p(scaled_trace / parameters)


def expected_gap_bound(information: Array, r: Array | float, n: int) -> Array:
    """√(2R²·I/n), for an R-subgaussian loss (Theorem 1). The 0-1 loss has R = ½."""
    return r * np.sqrt(2 * np.maximum(information, 0) / n)


def second_moment_bound(information: Array, r: Array | float, n: int) -> Array:
    """4R²(I + log 3)/n, on the mean squared gap (Theorem 1)."""
    return 4 * np.square(r) * (information + math.log(3)) / n


def high_probability_bound(information: Array, r: Array | float, n: int, delta: float) -> Array:
    """What a single run's gap exceeds with probability δ at most (Remark 1, by Chebyshev)."""
    return np.sqrt(second_moment_bound(information, r, n) / delta)


def loss_rise_term(train_rise: Array, test_rise: Array) -> Array:
    """What SGD pays for its virtual noise: the training loss's rise and the test loss's fall."""
    return np.maximum(train_rise, 0) + np.maximum(-test_rise, 0)


def flatness_term(steps: Array, noise_var: float, hessian_trace: Array) -> Array:
    """½·T·σ²·tr H, the second-order estimate of that rise (Lemma 3), floored at 0."""
    return steps * noise_var * np.maximum(hessian_trace, 0) / 2


# MERGED: Sums over all steps of training, from terms that were measured at a few of them.


def interval_sums(steps: Array, terms: Array) -> Array:
    """Σ over steps[k] ≤ t < steps[k + 1] of the linearly interpolated term, on the last axis.

    >>> interval_sums(np.array([0, 1, 4]), np.array([0.0, 1.0, 4.0]))
    array([0., 6.])
    """
    lengths = np.diff(steps)
    return lengths * terms[..., :-1] + np.diff(terms) * np.maximum(lengths - 1, 0) / 2


def smooth_interval_sums(steps: Array, terms: Array) -> Array:
    """The same with a cubic through the points.

    Straight lines overstate a term that decays between few points, by several percent. A sum stays
    within what its two ends allow, so a jump does not spill into its neighbours.
    """
    lengths = np.diff(steps).astype(float)
    # Slopes of the logarithm follow a decay better than those of the term itself.
    chords = np.diff(_logs(terms)) / np.maximum(lengths, 1)
    before, after = lengths[..., :-1], lengths[..., 1:]
    inner = (chords[..., :-1] * after + chords[..., 1:] * before) / np.maximum(before + after, 1)
    inner = np.where(after > 0, inner, chords[..., :-1])
    slopes = terms * np.concatenate([chords[..., :1], inner, chords[..., -1:]], -1)
    sums = interval_sums(steps, terms) - np.diff(slopes) * np.maximum(lengths**2 - 1, 0) / 12
    ends = lengths * np.stack([terms[..., :-1], terms[..., 1:]])
    return np.clip(sums, ends.min(0), ends.max(0))


def running_total(sums: Array) -> Array:
    """Cumulative sums on the last axis, from a leading 0."""
    return np.concatenate([np.zeros_like(sums[..., :1]), sums.cumsum(-1)], -1)


@dataclass(frozen=True)
class Binned:
    """Reads running totals off sums over bins, taking a bin's steps to be alike."""

    bins: Array
    shares: Array

    @classmethod
    def at(cls, steps: Array, counts: Array) -> "Binned":
        """`steps` is (seeds, points), and `counts` the steps in each of a seed's bins."""
        edges = running_total(counts)
        bins = (edges[:, None, 1:-1] < steps[..., None]).sum(2)
        inside = steps - np.take_along_axis(edges, bins, 1)
        return cls(bins, inside / np.maximum(np.take_along_axis(counts, bins, 1), 1))

    def total(self, sums: Array) -> Array:
        """(..., seeds, bins) to (..., seeds, points)."""
        place = ..., np.arange(len(self.bins))[:, None], self.bins
        return running_total(sums)[place] + self.shares * sums[place]

    def largest(self, maxima: Array) -> Array:
        """The largest value up to the end of each point's bin."""
        return np.take_along_axis(np.maximum.accumulate(maxima, 1), self.bins, 1)


def mean_of_sampled(terms: Array) -> Array:
    """Means of (..., seeds, points) terms over the seeds that have one, keeping that axis.

    A point with none is interpolated.
    """
    sampled = np.isfinite(terms)
    counts = sampled.sum(-2, keepdims=True)
    means = np.where(sampled, terms, 0).sum(-2, keepdims=True) / np.maximum(counts, 1)
    for row in map(tuple, np.argwhere(~counts.all(-1))):
        known = np.flatnonzero(counts[row])
        points = np.arange(terms.shape[-1])
        means[row] = np.interp(points, known, means[row][known]) if len(known) else np.nan
    return means


def roughness(curve: Array) -> Array:
    """The noise at each point of a curve, from its fourth differences on the last axis.

    They vanish on a smooth curve, which `smooth_interval_sums` follows.
    """
    order = min(4, curve.shape[-1] - 1)
    noise = np.abs(np.diff(curve, order)) / math.sqrt(math.comb(2 * order, order))
    return noise[..., np.clip(np.arange(curve.shape[-1]) - order // 2, 0, noise.shape[-1] - 1)]


def relative_scatter(curve: Array) -> Array:
    """The relative noise at each point of a positive curve."""
    return roughness(_logs(curve))


def between_octaves(curves: Array, octaves: Array) -> Array:
    """Read (seeds, points, octaves) values at scales 1, 2, 4, ... at the scales 2^`octaves`.

    `octaves` is (..., seeds, points). The logarithm follows a cubic between the given scales and a
    line above them. Below them the value is in proportion to the scale.

    >>> between_octaves(np.array([[[3.0, 6, 12, 24]]]), np.log2([[[0.25]], [[3]]])).ravel()
    array([0.75, 9.  ])
    """
    logs = np.log(np.maximum(curves, 1e-300, dtype=np.float64))
    inside = np.clip(np.nan_to_num(octaves), 0, curves.shape[2] - 1)
    first = np.clip(inside.astype(int) - 1, 0, curves.shape[2] - 4)
    seeds, points = np.ogrid[: curves.shape[0], : curves.shape[1]]
    a, b, c, d = (logs[seeds, points, first + place] for place in range(4))
    x, beyond = inside - first, octaves - inside
    cubic = a + x * (b - a + (x - 1) / 2 * (c - 2 * b + a + (x - 2) / 3 * (d - a - 3 * (c - b))))
    values = np.exp(cubic + beyond * np.where(beyond < 0, math.log(2), d - c))
    return np.where(curves[..., -1] == 0, 0, values)


def _logs(terms: Array) -> Array:
    """Logarithms that stay finite where a term vanishes, as at the end of a cosine schedule."""
    return np.log(np.maximum(terms, 1e-6 * terms.max(-1, keepdims=True) + 1e-300))
