"""MERGED: write this module's docstring."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..estimators.information import (
    Binned,
    between_octaves,
    expected_gap_bound,
    flatness_term,
    high_probability_bound,
    interval_sums,
    loss_rise_term,
    mean_of_sampled,
    relative_scatter,
    roughness,
    running_total,
    second_moment_bound,
    smooth_interval_sums,
    variance_term,
)
from ..ranges import Fraction, Range, Several
from ..record import Facts, Record, Unavailable
from ..results import (
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Measure,
    Result,
    join_notes,
    mean_and_stderr,
    not_applicable,
    where_available,
)
from ..status import Status
from .shared import (
    HESSIAN_TRACE,
    NO_RANGE,
    SUBGAUSSIAN_R,
    hessian_trace_results,
    loss_range,
    subgaussian_r,
)

# MERGED: The information sums of Dong et al., from the probes `batch_gradients` and `covariance`.
# MERGED: Arrays here have a leading axis of noise variances, since SGD's bounds try several at once.

# From the loosest to the tightest. Each is an upper bound on the next (Proposition 5).
_CHAIN = {"logdet_diagonal": "diagonal", "logdet_layers": "layers", "logdet": "logdet"}
# (seeds, intervals) sums of c‖ḡ_train − ḡ_test‖², their noise, and the test set's error in them.
_Shifts = tuple[Array, Array, Array]
_ONE_SCALE = "The log-dets were recorded at one σ² only. Repeat the run's command to add the rest."


@dataclass
class BatchGradientSettings:
    bins: Several = 200


@dataclass
class CovarianceSettings:
    points: Several = 20
    seeds_per_point: Several = 6
    exact_up_to: Annotated[int, Range(0, 20_000)] = 512
    tolerance: Fraction = 0.01


@dataclass
class NoisedLossSettings:
    # By default 4, or all of the covariance's if `optimizer.noise_var` is given.
    points: Several | None = None
    draws: Several = 4
    examples: Several = 256


@dataclass
class _Analysis(CommonSettings):
    delta: Fraction = 0.05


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


# MERGED: What turns information into a bound on the loss gap: R, and for SGD the price of its noise.
# MERGED: SGD has no noise, so its theorem is applied to W + Δ, the weights plus a virtual noise. Then
# MERGED:     gap(W) = gap(W + Δ) + rise of the training loss − rise of the test loss.
# MERGED: Lemma 3 of Dong et al. assumes that the test loss does not fall, and puts a second-order expansion
# MERGED: for the other rise. Here both are measured, and a test loss that does fall is paid for. This holds
# MERGED: for any noise variance σ², so a bound takes the best of those that were measured.

_NOT_FINITE = (
    "The losses are not finite once the weights have their virtual noise. Lower "
    "optimizer.noise_var, or leave it out."
)


@dataclass(frozen=True)
class Term:
    """Each seed's own (seeds, points) values, and the (points,) value that the run's bound takes.

    `error` is what the spread between seeds does not show, and `shared_error` is the test set's.
    """

    seeds: Array
    value: Array
    error: Array | float = 0.0
    shared_error: Array | float = 0.0

    @classmethod
    def mean(cls, seeds: Array) -> "Term":
        return cls(seeds, mean_and_stderr(seeds)[0])

    @classmethod
    def largest(cls, seeds: Array) -> "Term":
        """Of values that are maxima themselves, the largest scatters as much as any one does."""
        deviation = mean_and_stderr(seeds)[1] * np.sqrt(np.isfinite(seeds).sum(0))
        return cls(seeds, np.fmax.reduce(seeds), np.nan_to_num(deviation))


@dataclass(frozen=True)
class BoundTerms:
    """The terms of √(2R²·information/n) + flatness, at `steps`."""

    steps: Array
    information: Sum
    r: Term
    flatness: Term | None = None
    # For SGD's standard bounds: σ² at each point, and what a reader must know about the last.
    noise_vars: Array | None = None
    note: str = ""


def r_term(record: Record, steps: Array, variant: str) -> Term:
    """R at the weights that training passed through. The theorem needs one R for all of them."""
    seeds = subgaussian_r(record, steps, variant)
    return Term.mean(seeds) if variant == PUBLISHED else Term.largest(seeds)


def hessian_flatness(record: Record, points: Array) -> Term:
    """The paper's ½·t·σ²·tr H after each seed's (seeds, points) steps, with the last Hessian."""
    traces = {result.variant: result for result in hessian_trace_results(record)}
    found = traces.get(PUBLISHED, traces[STANDARD])
    if found.values is None:
        raise Unavailable(found.status, found.note)
    trace, noise_var = found.values, record.facts.noise_var
    mean = flatness_term(points.mean(0), noise_var, mean_and_stderr(trace)[0])
    return Term(flatness_term(points, noise_var, trace[:, None]), mean)


class VirtualNoise:
    """SGD's terms at each measured σ². Its arrays are (variances, seeds, points)."""

    def __init__(self, record: Record) -> None:
        probe, self.facts = record.probes["noised_losses"], record.facts
        self.steps = probe["shared.steps"][1:]  # there is no noise before the first step
        measured = np.isfinite(probe["train_rise"][:, 1:] + probe["test_rise"][:, 1:])
        if not measured.any(2).all():
            raise Unavailable(Status.NOT_APPLICABLE, _NOT_FINITE)
        used = np.flatnonzero(measured.any((0, 1)))
        self.noise_vars = probe["shared.noise_vars"][used]
        self.searched = len(probe["shared.noise_vars"]) > 1
        # Below a seed's lowest σ² its losses hardly change, and that σ² stands in for the rest.
        places = np.maximum(used, measured.argmax(2)[..., None])
        self.arrays = {
            name: np.take_along_axis(probe[name][:, 1:], places, 2).transpose(2, 0, 1).astype(float)
            for name in probe
            if probe[name].ndim == 3
        }
        lowest, highest = loss_range(record, self.steps, STANDARD)
        highest = np.maximum(highest, self.arrays["highest"])
        self.r = (highest - np.minimum(lowest, self.arrays["lowest"])) / 2
        information = GradientInformation(record, self.noise_vars)
        self.sums = information.with_shift()
        self.points = np.searchsorted(information.steps, self.steps)

    def best(self, name: str) -> BoundTerms:
        """The terms of `bound_NAME`, each point at the σ² that makes the run's bound least."""
        rises = self.arrays["train_rise"].mean(1), self.arrays["test_rise"].mean(1)
        information = mean_and_stderr(self.sums[name].totals[..., self.points].swapaxes(0, 1))[0]
        flatness = loss_rise_term(*rises)
        bounds = expected_gap_bound(information, self.r.max(1), self.facts.n_train) + flatness
        best, points = np.nan_to_num(bounds, nan=np.inf).argmin(0), np.arange(len(self.steps))
        at = {key: each[best, :, points].T for key, each in self.arrays.items()}
        # The spread between seeds holds the draws' error, where there is more than one seed.
        error = at["train_rise_error"][0] if len(at["train_rise"]) == 1 else 0.0
        shared = at["test_rise_deviation"].mean(0) / np.sqrt(self.facts.n_test)
        shared = np.where(rises[1][best, points] < 0, shared, 0)
        own = loss_rise_term(at["train_rise"], at["test_rise"])
        terms = BoundTerms(
            self.steps,
            self.sums[name].at(best, self.points),
            Term.largest(self.r[best, :, points].T),
            Term(own, flatness[best, points], error, shared),
            self.noise_vars[best],
        )
        how = "as optimizer.noise_var gives it"
        if self.searched:
            tried = self.noise_vars[np.isfinite(bounds[:, -1])]
            how = f"the best from {tried.min(initial=np.inf):.2g} to {tried.max(initial=0):.2g}"
        return replace(terms, note=f"At σ² = {self.noise_vars[best[-1]]:.3g}, {how}.")


# MERGED: The family `information`: bounds from the gradient covariance (Dong et al. 2023, Section 4).

# A bound as a function of the information and of R.
Formula = Callable[[Array, Array], Array]

# For each `info_NAME`: its term at one step, its source, and the label of `bound_NAME`.
_TERMS = {
    "logdet": ("½ log det(I + cV)", "Theorems 2 and 3", "log-det bound"),
    "logdet_layers": (
        "½ log det(I + cV), one block for each tensor",
        "Proposition 5",
        "log-det bound, by layer",
    ),
    "logdet_diagonal": ("½ Σ_j log(1 + cV_jj)", "Remark 3", "log-det bound, diagonal"),
    "variance": ("(d/2) log(1 + c·tr V/d)", "Lemma 3", "variance bound"),
    "trace": ("c·tr V/2", "Lemma 2", "trace bound"),
    "lipschitz": (
        "(d/2) log(1 + cL/d), L the largest squared gradient norm",
        "Lemma 1",
        "Lipschitz bound",
    ),
    "dispersion": (
        "(d/2) log(1 + c(tr V + ‖ḡ_train − ḡ_test‖²)/d)",
        "Wang and Mao 2021",
        "dispersion bound",
    ),
}
_PAPER = "Dong et al. 2023"
_ERROR_LIMIT = 0.02
_BORROWED = "Seeds took turns at the whole-set points, so single seeds' values are rough."
_NEEDS_NOISE = "It holds for SGLD only: SGD's virtual noise has no such bound."
_ONE_SEED = "With one seed, the standard error is the sampling error alone."
_ROUGH = (
    "The sum's sampling error is {:.1%}: raise probes.covariance.points, or lower "
    "probes.covariance.tolerance."
)
_MISCOUNTED = (
    "The loop was recorded when steps on a smaller batch were counted wrongly. Record it again."
)


def obstacle(facts: Facts) -> str | None:
    if facts.optimizer not in ("sgd", "sgld"):
        return f"The theorems cover SGD and SGLD, not {facts.optimizer}."
    if facts.momentum:
        return "The theorems do not cover momentum."
    if facts.coupled:
        return "The theorems do not cover layers that couple a batch's examples (batch norm)."
    if facts.departure:
        return f"The theorems do not cover this model's steps, since {facts.departure}."
    if facts.batch_size < 2:
        return "A batch of one example has no gradient covariance. Use train.batch_size=2 or more."
    return None


def probes(facts: Facts) -> tuple[str, ...]:
    flatness = ("hessian", "noised_losses") if facts.optimizer == "sgd" else ()
    return "batch_gradients", "covariance", "loss_range", "gap", *flatness


def compute(record: Record, settings: _Analysis) -> list[Result]:
    results = []
    if record.facts.optimizer == "sgd":
        results += hessian_trace_results(record)
    information = cache(partial(GradientInformation, record))
    for variant in (STANDARD, PUBLISHED):
        for measure, row in _Rows(record, information, variant, settings.delta).all().items():
            results += _if_available(row, measure, variant)
    return results


def _if_available(row: Callable[[str], Result], measure: str, variant: str) -> list[Result]:
    return where_available(lambda: [row(measure)], [measure], variant)


class _Rows:
    """One variant's results. Each reads only the probes that it needs."""

    def __init__(
        self,
        record: Record,
        information: Callable[[], GradientInformation],
        variant: str,
        delta: float,
    ) -> None:
        self.record, self.facts, self.variant = record, record.facts, variant
        self.information, self.delta = information, delta
        self.standard, self.sgd = variant == STANDARD, self.facts.optimizer == "sgd"
        self._known_terms: dict[str, BoundTerms] = {}

    def all(self) -> dict[str, Callable[[str], Result]]:
        """For each measure, the function that gives its result from its name."""
        rows: dict[str, Callable[[str], Result]] = {SUBGAUSSIAN_R.name: self._r}
        if self.sgd:
            rows["flatness_term"] = self._flatness
        if self.sgd and self.standard:
            rows["virtual_noise_var"] = self._noise_var
        for name in _TERMS:
            rows |= {f"info_{name}": self._sum, f"bound_{name}": self._expected_gap}
        if self.standard:
            rows |= {"info_shift": self._sum, "info_total": self._total}
        others = ("bound_second_moment", "bound_high_probability", "bound_error")
        return rows | dict.fromkeys(others, self._langevin_bound)

    def _r(self, measure: str) -> Result:
        if self.sgd and self.standard:
            terms = self._terms("logdet")
            steps, r, note = terms.steps, terms.r, terms.note
        else:
            steps, r, note = self.information().steps, self._path_r, ""
        if not self.standard:
            return Result(measure, r.seeds, self.variant, steps)
        stderr = r.error if len(r.seeds) > 1 else None
        note = join_notes("The largest over seeds.", note)
        return Result(measure, r.seeds, STANDARD, steps, r.value, stderr, note=note, held_out=True)

    def _flatness(self, measure: str) -> Result:
        terms = self._terms("logdet")
        nothing = Sum.exact(np.zeros_like(terms.information.totals))
        return self._result(measure, replace(terms, information=nothing), lambda i, r: i)

    def _noise_var(self, measure: str) -> Result:
        terms = self._terms("logdet")
        values = np.broadcast_to(np.asarray(terms.noise_vars), terms.r.seeds.shape)
        stderr = np.zeros(len(terms.steps))
        return Result(measure, values, STANDARD, terms.steps, stderr=stderr, note=terms.note)

    def _sum(self, measure: str) -> Result:
        name = measure.removeprefix("info_")
        if self.standard and name in self.information().miscounted():
            return not_applicable(measure, _MISCOUNTED)
        return self._result(measure, self._without_r(self._sums[name]), lambda i, r: i)

    def _total(self, measure: str) -> Result:
        if self.sgd:
            terms = replace(self._terms("logdet"), flatness=None)
        else:
            terms = self._without_r(self._bounding_sums["logdet"])
        return self._result(measure, terms, lambda i, r: i)

    def _expected_gap(self, measure: str) -> Result:
        formula = partial(expected_gap_bound, n=self.facts.n_train)
        return self._bound(measure, self._terms(measure.removeprefix("bound_")), formula)

    def _langevin_bound(self, measure: str) -> Result:
        n = self.facts.n_train
        if self.sgd:
            return not_applicable(measure, _NEEDS_NOISE, self.variant)
        if measure == "bound_second_moment":
            return self._bound(measure, self._terms("logdet"), partial(second_moment_bound, n=n))
        if measure == "bound_high_probability":
            formula = partial(high_probability_bound, n=n, delta=self.delta)
            note = f"A single run's gap is below it with probability {1 - self.delta:g} or more."
            return self._bound(measure, replace(self._terms("logdet"), note=note), formula)
        if self.facts.task != "classification":
            return not_applicable(measure, "Regression has no error rate.", self.variant)
        terms = self._without_r(self._bounding_sums["logdet"])
        result = self._result(measure, terms, lambda i, r: expected_gap_bound(i, 0.5, n))
        return replace(result, held_out=self.standard)

    def _bound(self, measure: str, terms: BoundTerms, formula: Formula) -> Result:
        if not terms.r.value[-1] > 0:
            return not_applicable(measure, NO_RANGE, self.variant)
        return replace(self._result(measure, terms, formula), held_out=self.standard or self.sgd)

    def _result(self, measure: str, terms: BoundTerms, formula: Formula) -> Result:
        """`formula` plus the flatness, of each seed's own terms and of the run's."""
        information, r = terms.information, terms.r
        flatness = terms.flatness or Term(np.zeros(()), np.zeros(()))
        mean = mean_and_stderr(information.totals)[0]
        values, value = formula(information.totals, r.seeds), formula(mean, r.value)
        # The largest R brings its own error, in place of the spread of the seeds' own.
        spread = formula(information.totals, r.value) if self.standard else values
        errors = (
            formula(mean + information.error, r.value) - value,
            formula(mean, r.value + r.error) - value,
            flatness.error,
        )
        sampling = np.sqrt(sum(np.square(each) for each in errors))
        stderr = np.hypot(mean_and_stderr(spread + flatness.seeds)[1], sampling)
        notes = [terms.note, _BORROWED if information.borrowed else ""]
        if len(values) == 1 and sampling[-1] > 0:
            stderr = sampling
            notes.append(_ONE_SEED)
        shared = formula(mean + information.shared_error, r.value) - value + flatness.shared_error
        # More points are of use only where their error is much of the whole.
        matters = not errors[0][-1] < np.hypot(stderr, shared)[-1] / 2
        if (error := information.error[-1] / mean[-1]) > _ERROR_LIMIT and matters:
            notes.append(_ROUGH.format(error))
        return Result(
            measure,
            values + flatness.seeds,
            self.variant,
            terms.steps,
            value + flatness.value,
            stderr,
            note=join_notes(*notes),
            shared_error=shared if shared.any() else None,
        )

    def _terms(self, name: str) -> BoundTerms:
        """The terms of `bound_NAME`."""
        if name not in self._known_terms:
            if self.sgd and self.standard:
                terms = self._virtual_noise.best(name)
            else:
                steps, information = self.information().steps, self._bounding_sums[name].at()
                flatness = self._hessian_flatness if self.sgd else None
                terms = BoundTerms(steps, information, self._path_r, flatness)
            self._known_terms[name] = terms
        return self._known_terms[name]

    def _without_r(self, information: Sum) -> BoundTerms:
        return BoundTerms(
            self.information().steps, information.at(), Term(np.ones(()), np.ones(()))
        )

    @cached_property
    def _sums(self) -> dict[str, Sum]:
        return self.information().standard() if self.standard else self.information().published()

    @cached_property
    def _bounding_sums(self) -> dict[str, Sum]:
        return self.information().with_shift() if self.standard else self._sums

    @cached_property
    def _path_r(self) -> Term:
        return r_term(self.record, self.information().steps, self.variant)

    @cached_property
    def _hessian_flatness(self) -> Term:
        return hessian_flatness(self.record, self.information().points)

    @cached_property
    def _virtual_noise(self) -> VirtualNoise:
        return VirtualNoise(self.record)


def _measures() -> tuple[Measure, ...]:
    theorem, lemma = f"{_PAPER}, Theorem 1", f"{_PAPER}, Lemma 3"
    rise = "the rise in training loss under SGD's virtual noise, plus any fall in test loss"
    measures = [
        SUBGAUSSIAN_R,
        HESSIAN_TRACE,
        Measure("flatness_term", rise, lemma, held_out=True),
        Measure("virtual_noise_var", "the σ² of bound_logdet (SGD)", lemma, held_out=True),
    ]
    for name, (term, place, label) in _TERMS.items():
        tested, headline = name == "dispersion", name in ("logdet", "variance")
        source = place if tested else f"{_PAPER}, {place}"
        shift = "" if tested or name == "lipschitz" else " with the shift"
        bound = f"√(2R²I/n), I being info_{name}{shift}, plus the flatness term for SGD"
        measures += [
            Measure(f"info_{name}", f"Σ_t {term}", source, held_out=tested),
            Measure(
                f"bound_{name}", bound, theorem, "loss", tested, label=label, headline=headline
            ),
        ]
    shift = "Σ_t (d/2) log(1 + c‖ḡ_train − ḡ_test‖²/d)"
    total = "the information in bound_logdet: info_logdet + info_shift, at that bound's σ²"
    return (
        *measures,
        Measure("info_shift", shift, f"{_PAPER}, Lemma 8", held_out=True),
        Measure("info_total", total, f"{_PAPER}, Theorems 2 and 3", held_out=True),
        Measure("bound_second_moment", "4R²(info_total + log 3)/n", theorem, "squared_loss"),
        Measure(
            "bound_high_probability", "√(bound_second_moment/δ)", f"{_PAPER}, Remark 1", "loss"
        ),
        Measure(
            "bound_error",
            "√(info_total/2n)",
            theorem,
            "error",
            label="log-det bound on the error",
            headline=True,
        ),
    )


FAMILY = Family(
    "information",
    _measures(),
    probes=probes,
    compute=compute,
    obstacle=obstacle,
    probe_settings={
        "batch_gradients": BatchGradientSettings,
        "covariance": CovarianceSettings,
        "noised_losses": NoisedLossSettings,
        "loss_range": None,
    },
    analysis_settings=_Analysis,
)
