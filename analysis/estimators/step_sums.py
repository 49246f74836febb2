"""Sums over all steps of training, from terms that were measured at a few steps or in bins.

A *point* is a step at which a term was measured, an *interval* is the steps between two points, and
a *bin* is a stretch of steps for which a probe kept only the sum of a term.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, ratio


def interval_sums(steps: Array, terms: Array) -> Array:
    """Σ over steps[k] ≤ t < steps[k + 1] of the linearly interpolated term, on the last axis.

    >>> interval_sums(np.array([0, 1, 4]), np.array([0.0, 1.0, 4.0]))
    array([0., 6.])
    """
    lengths = np.diff(steps)
    return lengths * terms[..., :-1] + np.diff(terms) * np.maximum(lengths - 1, 0) / 2


def smooth_interval_sums(steps: Array, terms: Array) -> Array:
    """`interval_sums` with a cubic through the points, in place of straight lines.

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
    """Reads running totals off sums over bins, taking a bin's steps to be alike.

    For each seed and point it holds the bin that the point lies in, and the share of that bin's
    steps that come before it.
    """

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
        """The (..., seeds, points) running totals of (..., seeds, bins) sums."""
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


def relative_roughness(curve: Array) -> Array:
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


def interval_noise(noise: Array) -> Array:
    """For each interval, the root mean square of the noise at its two points."""
    return np.sqrt((noise[..., :-1] ** 2 + noise[..., 1:] ** 2) / 2)


class WholeSetPoints:
    """Completes the terms of the probe `covariance`, with the bins of the probe `batch_gradients`.

    `covariance` measures the whole training set at a few points, and in a large run for only some
    of the seeds. `batch_gradients` sees every step of every seed, and so can fill in the rest.
    """

    def __init__(self, batch: Mapping[str, Array], whole: Mapping[str, Array]) -> None:
        self._batch, self._whole = batch, whole
        # (seeds, points): a point after a seed's last step falls on that step.
        self.steps = np.minimum(whole["shared.steps"], batch["steps"].sum(1, keepdims=True))
        self.lengths = np.diff(self.steps)
        self.binned = Binned.at(self.steps, batch["steps"])
        # Whether some seeds were not measured at some points.
        self.borrowed = not np.isfinite(whole["trace"]).all()

    def interval_totals(self, sums: Array) -> Array:
        """From (..., seeds, bins) sums over bins to (..., seeds, intervals) sums."""
        return np.diff(self.binned.total(sums))

    def filled(self, terms: Array) -> Array:
        """(..., seeds, points) terms, in which a seed that was not measured borrows the others'.

        It takes their mean, times the ratio of its batches' variance term to theirs. Only that
        ratio between seeds is used, since under epoch shuffling a batch holds examples that were
        not seen lately, and its trace is 5 to 15% above the whole set's.
        """
        if np.isfinite(terms).all():
            return terms
        control = _both_sides(self.interval_totals(self._batch["batch_variance"]))
        control = ratio(control, _both_sides(self.lengths), 0)
        sampled = np.isfinite(terms) & (self.steps == self._whole["shared.steps"])
        of_terms, of_control = (
            mean_of_sampled(np.where(sampled, each, np.nan)) for each in (terms, control)
        )
        return np.where(np.isfinite(terms), terms, ratio(of_terms, of_control, 0) * control)

    def half_logdets(self, name: str, factors: Array) -> tuple[Array, Array, Array | float]:
        """The array `name` with c multiplied by each of the (variances, 1, 1) `factors`.

        It returns the (variances, seeds, points) terms, the widths of their Lanczos brackets, and
        a weight for each interval's sum. Terms that were recorded at every scale c/b are read at
        the seed's mean scale, and the weights correct for the scales that the steps really had.
        Terms that were recorded at one scale serve only the factor 1.
        """
        whole, width = self._whole, f"{name}_width"
        if "first_scale" not in whole:
            terms = self.filled(whole[name][None])
            return terms, self.filled(whole[width][None]) if width in whole else 0 * terms, 1.0
        counts, scales = self._batch["octave_steps"], self._batch["octave_scale"]
        mean_scale = ratio(scales.sum((1, 2)), counts.sum((1, 2)), 1)[:, None]
        octaves = np.log2(factors * mean_scale / whole["first_scale"])
        curves = whole[f"{name}_by_scale"]
        terms = between_octaves(curves, octaves)
        widths = 0 * terms
        if width in whole:
            above = np.clip(np.ceil(np.nan_to_num(octaves) - 1e-9), 0, curves.shape[2] - 1)
            relative = ratio(whole[f"{width}_by_scale"], curves, 0)[None]
            widths = terms * np.take_along_axis(relative, above.astype(int)[..., None], 3)[..., 0]
        terms, widths = self.filled(terms), self.filled(widths)
        multiples = ratio(scales, counts * mean_scale[..., None], 1)
        if np.allclose(multiples, 1) and np.array_equal(counts.sum(2), self._batch["steps"]):
            return terms, widths, 1.0
        return terms, widths, self._scale_weights(curves, octaves, terms, multiples)

    def _scale_weights(
        self, curves: Array, octaves: Array, terms: Array, multiples: Array
    ) -> Array:
        """Each interval's sum at its steps' own scales, over its sum at the mean scale.

        A bin's steps are grouped by the octave of their scale, and `multiples` are those groups'
        (seeds, bins, groups) scales over the mean scale. A bin takes its terms from the two points
        around it.
        """
        steps, counts = self._batch["steps"], self._batch["octave_steps"]
        used = np.argsort(counts == 0, 2, kind="stable")[..., : (counts > 0).sum(2).max()]
        counts, multiples = (np.take_along_axis(each, used, 2) for each in (counts, multiples))
        shares, offsets = ratio(counts, steps[..., None], 0), np.log2(multiples)
        middles = running_total(steps)[:, :-1] + (steps - 1) / 2
        around = Binned.at(middles, self.lengths)
        seeds = np.arange(len(steps))[:, None]
        actual, plain = np.zeros((2, len(terms), *steps.shape))
        for points, share in ((around.bins, 1 - around.shares), (around.bins + 1, around.shares)):
            curve, at = curves[seeds, points], octaves[:, seeds, points]
            mean = np.zeros_like(at)
            for group in range(counts.shape[2]):
                mean += shares[..., group] * between_octaves(curve, at + offsets[..., group])
            gain = ratio(mean, between_octaves(curve, at), 1)
            borrowed = mean_of_sampled(np.where(steps > 0, gain, np.nan))
            weight = steps * share * terms[:, seeds, points]
            actual += weight * np.where(np.isfinite(gain), gain, borrowed)
            plain += weight
        return ratio(self.interval_totals(actual), self.interval_totals(plain), 1)


def _both_sides(intervals: Array) -> Array:
    """For each point, the sum of the (seeds, intervals) values on its two sides."""
    return np.pad(intervals, ((0, 0), (1, 0))) + np.pad(intervals, ((0, 0), (0, 1)))


def _logs(terms: Array) -> Array:
    """Logarithms that stay finite where a term vanishes, as at the end of a cosine schedule."""
    return np.log(np.maximum(terms, 1e-6 * terms.max(-1, keepdims=True) + 1e-300))
