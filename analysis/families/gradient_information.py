"""The information sums of Dong et al., from the probes `batch_gradients` and `covariance`.

Arrays here have a leading axis of noise variances, since SGD's bounds try several at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..estimators.information_bounds import variance_term
from ..estimators.step_sums import (
    Binned,
    between_octaves,
    interval_sums,
    mean_of_sampled,
    relative_scatter,
    roughness,
    running_total,
    smooth_interval_sums,
)
from ..record import Record, Unavailable
from ..status import Status

# From the loosest to the tightest. Each is an upper bound on the next (Proposition 5).
_CHAIN = {"logdet_diagonal": "diagonal", "logdet_layers": "layers", "logdet": "logdet"}
# (seeds, intervals) sums of c‖ḡ_train − ḡ_test‖², their noise, and the test set's error in them.
_Shifts = tuple[Array, Array, Array]
_ONE_SCALE = "The log-dets were recorded at one σ² only. Repeat the run's command to add the rest."


@dataclass(frozen=True)
class Sum:
    """(..., seeds, points) running totals, and (..., points) errors of their mean over seeds.

    `error` comes from the sampling of steps and from Lanczos, and `shared_error` from the test set.
    """

    totals: Array
    error: Array
    shared_error: Array
    # Whether some seeds' terms come from other seeds.
    borrowed: bool = False

    @classmethod
    def exact(cls, totals: Array) -> "Sum":
        zeros = np.zeros_like(totals[..., 0, :])
        return cls(totals, zeros, zeros)

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(
            self.totals + other.totals,
            np.hypot(self.error, other.error),
            self.shared_error + other.shared_error,
            self.borrowed or other.borrowed,
        )

    def at_most(self, looser: "Sum") -> "Sum":
        """Sampling may put an estimate above its own upper bound, which is then the better one."""
        return replace(self, totals=np.minimum(self.totals, looser.totals))

    def at(self, noises: Array | int = 0, points: Array | None = None) -> "Sum":
        """Some points, each at its own place on the axis of noise variances."""
        points = np.arange(self.totals.shape[2]) if points is None else points
        errors = (each[noises, points] for each in (self.error, self.shared_error))
        return Sum(self.totals[noises, :, points].T, next(errors), next(errors), self.borrowed)


class GradientInformation:
    """The sums at each of `noise_vars`, or else at the run's own noise variance."""

    def __init__(self, record: Record, noise_vars: Array | None = None) -> None:
        self.facts = facts = record.facts
        self.batch, self.whole = record.probes["batch_gradients"], record.probes["covariance"]
        self.steps = self.whole["shared.steps"]
        # Each seed's own points: those after its last step fall on that step.
        self.points = np.minimum(self.steps, self.batch["steps"].sum(1, keepdims=True))
        self.lengths = np.diff(self.points)
        self.binned = Binned.at(self.points, self.batch["steps"])
        # What the recorded c = η²/σ² is multiplied by.
        noise_vars = np.array([facts.noise_var]) if noise_vars is None else noise_vars
        self.factors = (facts.noise_var / noise_vars)[:, None, None]

    def published(self) -> dict[str, Sum]:
        """Each `info_NAME` by NAME, from each step's own batch, at the run's own noise variance."""
        total = self.binned.total
        trace, variance = total(self.batch["trace"]), total(self.batch["variance"])
        sums = self._without_logdets(trace, variance, self._shifts_of("shift"))
        looser = sums["variance"]
        for name, array in _CHAIN.items():
            looser = sums[name] = Sum.exact(self._own_batch(array)[None]).at_most(looser)
        return self._with_stopping_time(sums)

    def standard(self) -> dict[str, Sum]:
        """Each `info_NAME` by NAME, with V = C/b over the whole training set."""
        return self._with_stopping_time(self._standard) | {"shift": self._shift}

    def with_shift(self) -> dict[str, Sum]:
        """The information that enters each standard `bound_NAME`.

        Once the weights depend on the training set, its mean gradient is no longer that of a fresh
        sample, and V gains a matrix D whose trace is at most ‖ḡ_train − ḡ_test‖² on average. Its
        directions are unknown, and log det(I + cV + cD) ≤ log det(I + cV) + d·log(1 + c·tr D/d).
        """
        own, shift = self._standard, self._shift
        total, noise, shared = (self.factors * each / 2 for each in self._shifts)
        linear = self._sampled(total, noise, shared)
        sums = {name: (own[name] + shift).at_most(own["dispersion"]) for name in _CHAIN}
        sums |= {"variance": own["dispersion"], "trace": own["trace"] + linear}
        return self._with_stopping_time(own | sums)

    def miscounted(self) -> set[str]:
        """The standard sums in which the first version of the probes took b wrongly.

        It took the whole set's log-dets at the full b, and gave a batch of one a second example.
        """
        facts, batch = self.facts, self.batch
        if "squared_shift" in self.whole or np.allclose(
            batch["batch_trace"] * facts.batch_size, batch["trace"], atol=0, equal_nan=True
        ):
            return set()
        single = facts.n_train % facts.batch_size == 1
        return {*_CHAIN, *(("variance", "trace", "dispersion") if single else ())}

    @cached_property
    def _standard(self) -> dict[str, Sum]:
        batch, total = self.batch, self.binned.total
        scaled = self._variance(self.factors * batch["batch_trace"], batch["steps"])
        variance = np.where(self.factors == 1, batch["batch_variance"], scaled)
        sums = self._without_logdets(total(batch["batch_trace"]), total(variance), self._shifts)
        looser = sums["variance"]
        for name, array in _CHAIN.items():
            looser = sums[name] = self._whole_set(array).at_most(looser)
        return sums

    def _without_logdets(self, trace: Array, variance: Array, shifts: _Shifts) -> dict[str, Sum]:
        trace = self.factors * trace
        variances = Sum.exact(np.broadcast_to(variance, trace.shape))
        return {
            "variance": variances,
            "trace": Sum.exact(trace / 2),
            "lipschitz": Sum.exact(self._lipschitz()),
            "dispersion": variances + self._shift_term(np.diff(trace), shifts),
        }

    def _with_stopping_time(self, sums: dict[str, Sum]) -> dict[str, Sum]:
        revealed = 0.0 if self.facts.stop_loss is None else np.log(self.facts.epochs)
        return {name: replace(each, totals=each.totals + revealed) for name, each in sums.items()}

    def _own_batch(self, name: str) -> Array:
        """Within a bin, a finer log-det keeps the ratio that it had at the bin's first step."""
        if name == "logdet":
            return self.binned.total(self.batch["logdet"])
        base = "logdet" if name == "layers" else "variance"
        ratio = _ratio(self.batch[f"first_{name}"], self.batch[f"first_{base}"])
        return self.binned.total(self.batch[base] * ratio)

    def _whole_set(self, name: str) -> Sum:
        """Interpolate the whole-set term between its points."""
        terms, widths, weights = self._whole_set_terms(name)
        sums = smooth_interval_sums(self.points, terms) * weights
        scatter = _of_intervals(relative_scatter(terms.mean(1)))
        if not self._borrowed and not widths.any():
            scatter = np.where(self.lengths.max(0) > 1, scatter, 0)
        random = np.sqrt(running_total(np.square(sums.mean(1) * scatter)))
        # The truth lies somewhere in Lanczos's bracket, below the estimate.
        bias = running_total(interval_sums(self.points, widths) * weights).mean(1)
        error = np.hypot(random, bias)
        return Sum(running_total(sums), error, np.zeros_like(error), self._borrowed)

    def _whole_set_terms(self, name: str) -> tuple[Array, Array, Array | float]:
        """The terms and Lanczos's widths at the points, and a weight for each interval's sum.

        Where the terms are known at every scale c/b, they are read at the seed's mean scale, and
        the weights make up for the scales that the steps had.
        """
        whole, width = self.whole, f"{name}_width"
        if "first_scale" not in whole:
            if (self.factors != 1).any():
                raise Unavailable(Status.NOT_APPLICABLE, _ONE_SCALE)
            terms = self._filled(whole[name][None])
            return terms, self._filled(whole[width][None]) if width in whole else 0 * terms, 1.0
        counts, scales = self.batch["octave_steps"], self.batch["octave_scale"]
        mean_scale = _ratio(scales.sum((1, 2)), counts.sum((1, 2)))[:, None]
        octaves = np.log2(self.factors * mean_scale / whole["first_scale"])
        curves = whole[f"{name}_by_scale"]
        terms = between_octaves(curves, octaves)
        widths = 0 * terms
        if width in whole:
            above = np.clip(np.ceil(np.nan_to_num(octaves) - 1e-9), 0, curves.shape[2] - 1)
            relative = _ratio(whole[f"{width}_by_scale"], curves, 0)[None]
            widths = terms * np.take_along_axis(relative, above.astype(int)[..., None], 3)[..., 0]
        terms, widths = self._filled(terms), self._filled(widths)
        multiples = _ratio(scales, counts * mean_scale[..., None])
        if np.allclose(multiples, 1) and np.array_equal(counts.sum(2), self.batch["steps"]):
            return terms, widths, 1.0
        return terms, widths, self._scale_weights(curves, octaves, terms, multiples)

    def _scale_weights(
        self, curves: Array, octaves: Array, terms: Array, multiples: Array
    ) -> Array:
        """Each interval's sum at its steps' own scales, over its sum at the mean scale.

        `multiples` are the scales of each bin's groups of steps over the mean scale. A bin takes
        its terms from the two points around it.
        """
        steps, counts = self.batch["steps"], self.batch["octave_steps"]
        used = np.argsort(counts == 0, 2, kind="stable")[..., : (counts > 0).sum(2).max()]
        counts, multiples = (np.take_along_axis(each, used, 2) for each in (counts, multiples))
        shares, offsets = _ratio(counts, steps[..., None], 0), np.log2(multiples)
        middles = running_total(steps)[:, :-1] + (steps - 1) / 2
        around = Binned.at(middles, self.lengths)
        seeds = np.arange(len(steps))[:, None]
        actual, plain = np.zeros((2, len(terms), *steps.shape))
        for points, share in ((around.bins, 1 - around.shares), (around.bins + 1, around.shares)):
            own, at = curves[seeds, points], octaves[:, seeds, points]
            mean = np.zeros_like(at)
            for group in range(counts.shape[2]):
                mean += shares[..., group] * between_octaves(own, at + offsets[..., group])
            gain = _ratio(mean, between_octaves(own, at))
            borrowed = mean_of_sampled(np.where(steps > 0, gain, np.nan))
            weight = steps * share * terms[:, seeds, points]
            actual += weight * np.where(np.isfinite(gain), gain, borrowed)
            plain += weight
        return _ratio(np.diff(self.binned.total(actual)), np.diff(self.binned.total(plain)))

    @cached_property
    def _borrowed(self) -> bool:
        return not np.isfinite(self.whole["trace"]).all()

    def _filled(self, terms: Array) -> Array:
        """(..., seeds, points) terms. A seed not sampled at a point borrows the others' mean.

        Its own batches' variance term is the control variate. Only its ratio between seeds is used:
        under epoch shuffling a batch holds examples that were not seen lately, and its trace runs
        5 to 15% above the whole set's.
        """
        if np.isfinite(terms).all():
            return terms
        control = _around(np.diff(self.binned.total(self.batch["batch_variance"])))
        control = _ratio(control, _around(self.lengths), 0)
        sampled = np.isfinite(terms) & (self.points == self.steps)
        means = (mean_of_sampled(np.where(sampled, each, np.nan)) for each in (terms, control))
        return np.where(np.isfinite(terms), terms, _ratio(next(means), next(means), 0) * control)

    def _lipschitz(self) -> Array:
        """Each point with the largest squared norm seen until then."""
        largest = self.binned.largest(self.batch["max_squared_norm"])
        scales = np.diff(self.binned.total(self.batch["scale"]))
        traces = largest[:, :, None] * scales[:, None]
        return np.stack(
            [
                np.tril(self._variance(factor * traces, self.lengths[:, None]), -1).sum(2)
                for factor in self.factors
            ]
        )

    @cached_property
    def _shift(self) -> Sum:
        return self._shift_term(0.0, self._shifts)

    @cached_property
    def _shifts(self) -> _Shifts:
        return self._shifts_of("squared_shift" if "squared_shift" in self.whole else "shift")

    def _shifts_of(self, name: str) -> _Shifts:
        """The array `shift` holds each point's c already."""
        terms = self._filled(self.whole[name])
        deviations, c = np.zeros_like(terms), np.ones(())
        if name == "squared_shift":
            deviations = self._filled(self.whole["squared_shift_deviation"])
            c = _ratio(np.diff(self.binned.total(self.batch["scale"])), self.lengths, 0)
        noise = _of_intervals(roughness(terms.mean(0))) * self.lengths
        noise = np.where(self._borrowed | (self.lengths > 1), noise, 0)
        sums = np.maximum(interval_sums(self.points, terms), 0)
        return c * sums, c * noise, c * interval_sums(self.points, deviations)

    def _shift_term(self, traces: Array | float, shifts: _Shifts) -> Sum:
        """What the shift adds to the variance term of the intervals' sums of c·tr V."""
        shift, noise, shared = (self.factors * each for each in shifts)
        base, total, noisy, moved = (
            self._variance(traces + each, self.lengths)
            for each in (0 * shift, shift, shift + noise, shift + shared)
        )
        return self._sampled(total - base, noisy - total, moved - total)

    def _sampled(self, sums: Array, noise: Array, shared: Array) -> Sum:
        """From intervals' sums. The test set's errors are taken to agree at all steps and seeds."""
        error = np.sqrt(running_total(np.square(noise.mean(1))))
        return Sum(running_total(sums), error, running_total(shared.mean(1)), self._borrowed)

    def _variance(self, traces: Array, lengths: Array) -> Array:
        """The variance term summed over stretches of steps, from their sums of c·tr V."""
        return lengths * variance_term(traces / np.maximum(lengths, 1), self.facts.parameters)


def _ratio(above: Array, below: Array, otherwise: float = 1.0) -> Array:
    return np.where(below == 0, otherwise, above / np.where(below == 0, 1, below))


def _around(intervals: Array) -> Array:
    """For each point, the sum of the intervals on its two sides."""
    return np.pad(intervals, ((0, 0), (1, 0))) + np.pad(intervals, ((0, 0), (0, 1)))


def _of_intervals(noise: Array) -> Array:
    """The root mean square of the noise at each interval's two ends."""
    return np.sqrt((noise[..., :-1] ** 2 + noise[..., 1:] ** 2) / 2)
