"""The information bounds of Dong et al. 2023, Section 4.

A net has d parameters and trains on n examples in batches of b. At step t, c = η²/σ² is the squared
learning rate over the noise variance, and V is the covariance of the batch gradient. Information
is in nats.

    Theorem 1         gap ≤ √(2R²·I/n)                    expected_gap_bound
    Theorems 2 and 3  I ≤ Σ_t ½ log det(I + cV)           GradientInformation.logdet_sum
    Lemma 3           I ≤ Σ_t (d/2) log(1 + c·tr V/d)     variance_term
    Lemma 1           the same with max ‖g_i‖² for tr V   GradientInformation.lipschitz_sum
    Lemma 8           V's part from overfitting           GradientInformation.with_shift

One step's ½ log det(I + cV) needs the model. It is `half_logdet` in
`pipeline/probes/ops/logdet.py`, and `pipeline/probes/information.py` records it and names the
arrays that are read here.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import Array, ratio
from .step_sums import (
    WholeSetPoints,
    interval_noise,
    interval_sums,
    relative_roughness,
    roughness,
    running_total,
    smooth_interval_sums,
)

# Each log-det's measure and its array in the probes, from the loosest to the tightest. Each is an
# upper bound on the next (Proposition 5).
LOGDETS = {"logdet_diagonal": "diagonal", "logdet_layers": "layers", "logdet": "logdet"}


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
    """½·T·σ²·tr H, the second-order estimate of `loss_rise_term` (Lemma 3), floored at 0."""
    return steps * noise_var * np.maximum(hessian_trace, 0) / 2


@dataclass(frozen=True)
class Sum:
    """(variances, seeds, points) running totals, and (variances, points) errors of their mean.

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
        """Without the axis of variances: each of `points` at its index `noises` on that axis."""
        points = np.arange(self.totals.shape[2]) if points is None else points
        error, shared_error = self.error[noises, points], self.shared_error[noises, points]
        return Sum(self.totals[noises, :, points].T, error, shared_error, self.borrowed)


class _Shifts(NamedTuple):
    """(seeds, intervals) sums of c‖ḡ_train − ḡ_test‖², and two errors of those sums."""

    sums: Array
    # From measuring it at a few steps only, and from the test set that all seeds share.
    noise: Array
    shared_error: Array


class GradientInformation:
    """The sums over steps that bound the information, each under the NAME of its `info_NAME`.

    `batch` and `whole` are the arrays of the probes `batch_gradients` and `covariance`. The sums'
    first axis is that of `factors`, each of which multiplies the recorded c: SGD's bounds try
    several σ² at once. `stopping` is what the stopping time reveals, which every sum gains.
    """

    def __init__(
        self,
        batch: Mapping[str, Array],
        whole: Mapping[str, Array],
        parameters: int,
        factors: Array,
        stopping: float,
    ) -> None:
        self._batch, self._whole, self._parameters = batch, whole, parameters
        self._factors, self._stopping = factors[:, None, None], stopping
        self.steps, self.points = whole["shared.steps"], WholeSetPoints(batch, whole)

    def logdet_sum(self, name: str) -> Sum:
        """Theorem 2: Σ_t ½ log det(I + cV), with V = C/b over the whole training set.

        The terms were measured at a few steps, and are interpolated between them. `name` is
        `logdet`, or `layers` or `diagonal` to keep only those blocks of V.
        """
        points = self.points
        terms, widths, weights = points.half_logdets(name, self._factors)
        sums = smooth_interval_sums(points.steps, terms) * weights

        noise = interval_noise(relative_roughness(terms.mean(1)))
        if not points.borrowed and not widths.any():  # then an interval of one step is exact
            noise = np.where(points.lengths.max(0) > 1, noise, 0)
        random = np.sqrt(running_total(np.square(sums.mean(1) * noise)))
        # The truth lies somewhere in Lanczos's bracket, below the estimate.
        bias = running_total(interval_sums(points.steps, widths) * weights).mean(1)
        error = np.hypot(random, bias)
        return Sum(running_total(sums), error, np.zeros_like(error), points.borrowed)

    def batch_logdet_sum(self, name: str) -> Sum:
        """The sum as the paper's code takes it, with the covariance C of each step's batch for V.

        `layers` and `diagonal` were measured at each bin's first step only. Through the bin they
        keep that step's ratio to the whole log-det and to the variance term, respectively.
        """
        batch, base = self._batch, "variance" if name == "diagonal" else "logdet"
        sums = batch[base]
        if name != base:
            sums = sums * ratio(batch[f"first_{name}"], batch[f"first_{base}"], 1)
        return Sum.exact(self.points.binned.total(sums)[None])

    def lipschitz_sum(self) -> Sum:
        """Lemma 1: Σ_t (d/2) log(1 + cL/d), each point with the largest ‖g_i‖² until then as L."""
        points = self.points
        largest = points.binned.largest(self._batch["max_squared_norm"])
        # (seeds, points, intervals). A point sums the intervals before it.
        traces = largest[:, :, None] * points.interval_totals(self._batch["scale"])[:, None]
        terms = (self._variance(each * traces, points.lengths[:, None]) for each in self._factors)
        return Sum.exact(np.stack([np.tril(each, -1).sum(2) for each in terms]))

    def standard(self) -> dict[str, Sum]:
        """The sums with V = C/b, as the theorems state them."""
        return self._with_stopping_time(self._standard) | {"shift": self._shift}

    def published(self) -> dict[str, Sum]:
        """The sums with V = C of each step's own batch, as in the paper's figures."""
        total, batch = self.points.binned.total, self._batch
        trace, variance = total(batch["trace"]), total(batch["variance"])
        sums = self._sums(trace, variance, self._shifts_of("shift"), self.batch_logdet_sum)
        return self._with_stopping_time(sums)

    def with_shift(self) -> dict[str, Sum]:
        """The information that enters each standard `bound_NAME`.

        Once the weights depend on the training set, its mean gradient is no longer that of a fresh
        sample, and V gains a matrix D whose trace is at most ‖ḡ_train − ḡ_test‖² on average. Its
        directions are unknown, and log det(I + cV + cD) ≤ log det(I + cV) + d·log(1 + c·tr D/d).
        """
        plain = self._standard
        linear = self._sampled(*(self._factors * each / 2 for each in self._shifts))
        sums = {name: (plain[name] + self._shift).at_most(plain["dispersion"]) for name in LOGDETS}
        sums |= {"variance": plain["dispersion"], "trace": plain["trace"] + linear}
        return self._with_stopping_time(plain | sums)

    @cached_property
    def _standard(self) -> dict[str, Sum]:
        total, batch = self.points.binned.total, self._batch
        scaled = self._variance(self._factors * batch["batch_trace"], batch["steps"])
        variance = np.where(self._factors == 1, batch["batch_variance"], scaled)
        trace = total(batch["batch_trace"])
        return self._sums(trace, total(variance), self._shifts, self.logdet_sum)

    def _sums(
        self, trace: Array, variance: Array, shifts: _Shifts, logdet_sum: Callable[[str], Sum]
    ) -> dict[str, Sum]:
        """`trace` and `variance` are the running totals of c·tr V and of the variance term."""
        trace = self._factors * trace
        variances = Sum.exact(np.broadcast_to(variance, trace.shape))
        sums = {
            "variance": variances,
            "trace": Sum.exact(trace / 2),
            "lipschitz": self.lipschitz_sum(),
            "dispersion": variances + self._shift_term(np.diff(trace), shifts),
        }
        looser = variances
        for name, array in LOGDETS.items():
            looser = sums[name] = logdet_sum(array).at_most(looser)
        return sums

    def _with_stopping_time(self, sums: dict[str, Sum]) -> dict[str, Sum]:
        return {name: replace(s, totals=s.totals + self._stopping) for name, s in sums.items()}

    @cached_property
    def _shift(self) -> Sum:
        return self._shift_term(0.0, self._shifts)

    @cached_property
    def _shifts(self) -> _Shifts:
        """The first version of the probe `covariance` has only the published `shift`."""
        return self._shifts_of("squared_shift" if "squared_shift" in self._whole else "shift")

    def _shifts_of(self, name: str) -> _Shifts:
        """From the array `squared_shift`, or from `shift`, which is already multiplied by c."""
        points = self.points
        terms = points.filled(self._whole[name])
        deviations, c = np.zeros_like(terms), np.ones(())
        if name == "squared_shift":
            deviations = points.filled(self._whole["squared_shift_deviation"])
            c = ratio(points.interval_totals(self._batch["scale"]), points.lengths, 0)
        noise = interval_noise(roughness(terms.mean(0))) * points.lengths
        noise = np.where(points.borrowed | (points.lengths > 1), noise, 0)
        sums = np.maximum(interval_sums(points.steps, terms), 0)
        return _Shifts(c * sums, c * noise, c * interval_sums(points.steps, deviations))

    def _shift_term(self, traces: Array | float, shifts: _Shifts) -> Sum:
        """What the shift adds to the variance term of `traces`, the intervals' sums of c·tr V."""
        shift, noise, shared = (self._factors * each for each in shifts)
        base, total, noisy, moved = (
            self._variance(traces + each, self.points.lengths)
            for each in (0 * shift, shift, shift + noise, shift + shared)
        )
        return self._sampled(total - base, noisy - total, moved - total)

    def _sampled(self, sums: Array, noise: Array, shared: Array) -> Sum:
        """From intervals' sums. The test set's errors are taken to agree at all steps and seeds."""
        error = np.sqrt(running_total(np.square(noise.mean(1))))
        return Sum(running_total(sums), error, running_total(shared.mean(1)), self.points.borrowed)

    def _variance(self, traces: Array, lengths: Array) -> Array:
        """The variance term summed over stretches of `lengths` steps, from their sums of c·tr V."""
        return lengths * variance_term(traces / np.maximum(lengths, 1), self._parameters)
