"""The family `information`: bounds from the gradient covariance (Dong et al. 2023, Section 4).

Each bound is √(2R²·I/n), and for SGD a flatness term is added. `estimators/information.py` has the
theorems' formulas and the sums that bound I. This module adds R and the flatness term, and gives
each row its errors and notes.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..coverage import Coverage, Method, all_of
from ..estimators.information import (
    LOGDETS,
    GradientInformation,
    Sum,
    expected_gap_bound,
    flatness_term,
    high_probability_bound,
    loss_rise_term,
    second_moment_bound,
)
from ..ranges import Fraction, Range, Several, Steps
from ..record import Facts, Record, Unavailable
from ..results import (
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Result,
    join_notes,
    mean_and_stderr,
    not_applicable,
    result_or_reason,
)
from ..status import Status
from .information_measures import TERMS, measures
from .shared import (
    NO_RANGE,
    hessian_trace_results,
    loss_range,
    stopping_information,
    subgaussian_r,
)

# A bound as a function of the information and of R.
_Formula = Callable[[Array, Array], Array]

# The theorems bound what a step reveals by the covariance of its gradient, whatever loss that is
# the gradient of. Draws that do not depend on the data reveal nothing of it.
_COVERAGE = Coverage(
    "The theorems are for steps of SGD or SGLD on the mean of single examples' gradients.",
    ("sgd", "sgld"),
    {
        Method.WEIGHT_DECAY,
        Method.LABEL_SMOOTHING,
        Method.DROPOUT,
        Method.AUGMENTATION,
        Method.FULL_BATCH,
    },
)
_ONE_EXAMPLE = "A batch of one example has no gradient covariance. Use train.batch_size=2 or more."
_ERROR_LIMIT = 0.02
# The largest matrix that is factored at every step of gradient descent.
_LARGEST_SIDE = 2048
_NO_BATCH_LOGDETS = (
    "The published log-dets would factor the whole training set's covariance at every step, which "
    f"is done up to {_LARGEST_SIDE:,} examples or parameters. The standard ones apply."
)
_OF_LOGDETS = tuple(f"{kind}_{name}" for kind in ("info", "bound") for name in LOGDETS)
_OF_LANGEVIN = ("bound_second_moment", "bound_high_probability", "bound_error")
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
_ONE_SCALE = "The log-dets were recorded at one σ² only. Repeat the run's command to add the rest."
_NOT_FINITE = (
    "The losses are not finite once the weights have their virtual noise. Lower "
    "optimizer.noise_var, or leave it out."
)


@dataclass
class BatchGradientSettings:
    bins: Steps = 200


@dataclass
class CovarianceSettings:
    points: Steps = 20
    seeds_per_point: Several = 6
    exact_up_to: Annotated[int, Range(0, 20_000)] = 512
    tolerance: Fraction = 0.01


@dataclass
class NoisedLossSettings:
    # By default 4, or all of the covariance's if `optimizer.noise_var` is given.
    points: Steps | None = None
    draws: Annotated[int, Range(2, 10_000)] = 4
    examples: Several = 256


def obstacle(facts: Facts) -> str | None:
    return all_of(_COVERAGE.obstacle(facts), _ONE_EXAMPLE if facts.batch_size < 2 else None)


def has_batch_logdets(facts: Facts) -> bool:
    return not facts.full_batch or min(facts.n_train, facts.parameters) <= _LARGEST_SIDE


def _probes(facts: Facts) -> tuple[str, ...]:
    flatness = ("hessian", "noised_losses") if facts.optimizer == "sgd" else ()
    return "batch_gradients", "covariance", "loss_range", "gap", *flatness


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    results = hessian_trace_results(record) if record.facts.optimizer == "sgd" else []
    information = cache(partial(_gradient_information, record))
    for variant in (STANDARD, PUBLISHED):
        for measure, row in _Rows(record, information, variant, settings.delta).all().items():
            results.append(result_or_reason(partial(row, measure), measure, variant))
    return results


def _gradient_information(record: Record, noise_vars: Array | None = None) -> GradientInformation:
    """The sums at each of `noise_vars`, or else at the run's own noise variance."""
    facts, probes = record.facts, record.probes
    batch, whole = probes["batch_gradients"], probes["covariance"]
    factors = np.ones(1) if noise_vars is None else facts.noise_var / noise_vars
    if "first_scale" not in whole and (factors != 1).any():
        raise Unavailable(Status.NOT_APPLICABLE, _ONE_SCALE)
    return GradientInformation(batch, whole, facts.parameters, factors, stopping_information(facts))


def _miscounted(record: Record) -> set[str]:
    """The standard sums in which the first version of the probes took b wrongly.

    It took the whole set's log-dets at the full b, and gave a batch of one a second example.
    """
    facts, batch = record.facts, record.probes["batch_gradients"]
    if "squared_shift" in record.probes["covariance"] or np.allclose(
        batch["batch_trace"] * facts.batch_size, batch["trace"], atol=0, equal_nan=True
    ):
        return set()
    single = facts.n_train % facts.batch_size == 1
    return {*LOGDETS, *(("variance", "trace", "dispersion") if single else ())}


@dataclass(frozen=True)
class _Term:
    """R or the flatness term: (seeds, points) values, and the (points,) value for the whole run.

    `error` is what the spread between seeds does not show, and `shared_error` is the test set's.
    """

    seeds: Array
    value: Array
    error: Array | float = 0.0
    shared_error: Array | float = 0.0

    @classmethod
    def largest(cls, seeds: Array) -> "_Term":
        """The seeds' values are maxima, so their largest is taken to vary as much as one does."""
        deviation = mean_and_stderr(seeds)[1] * np.sqrt(np.isfinite(seeds).sum(0))
        return cls(seeds, np.fmax.reduce(seeds), np.nan_to_num(deviation))


@dataclass(frozen=True)
class _BoundTerms:
    """The terms of √(2R²·information/n) + flatness, at `steps`."""

    steps: Array
    information: Sum
    r: _Term
    flatness: _Term | None = None
    # For SGD's standard bounds: σ² at each point, and what a reader must know about the last.
    noise_vars: Array | None = None
    note: str = ""


class _VirtualNoise:
    """SGD's terms at each measured σ². Its arrays are (variances, seeds, points).

    SGD has no noise, so its theorem is applied to W + Δ, the weights plus a virtual noise. Then

        gap(W) = gap(W + Δ) + rise of the training loss − rise of the test loss.

    Lemma 3 assumes that the test loss does not fall, and puts a second-order expansion for the
    other rise. Here both are measured, and a fall of the test loss is added to the bound. This
    holds for any noise variance σ², so a bound takes the best of those that were measured.
    """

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
        information = _gradient_information(record, self.noise_vars)
        self.sums = information.with_shift()
        self.points = np.searchsorted(information.steps, self.steps)

    def best(self, name: str) -> _BoundTerms:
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
        by_seed = loss_rise_term(at["train_rise"], at["test_rise"])
        terms = _BoundTerms(
            self.steps,
            self.sums[name].at(best, self.points),
            _Term.largest(self.r[best, :, points].T),
            _Term(by_seed, flatness[best, points], error, shared),
            self.noise_vars[best],
        )
        how = "as optimizer.noise_var gives it"
        if self.searched:
            tried = self.noise_vars[np.isfinite(bounds[:, -1])]
            how = f"the best from {tried.min(initial=np.inf):.2g} to {tried.max(initial=0):.2g}"
        return replace(terms, note=f"At σ² = {self.noise_vars[best[-1]]:.3g}, {how}.")


class _Rows:
    """One variant's results. Each is computed on demand, and reads only the probes it needs."""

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

    def all(self) -> dict[str, Callable[[str], Result]]:
        """For each measure, the function that gives its result from its name."""
        rows: dict[str, Callable[[str], Result]] = {"subgaussian_r": self._r}
        if self.sgd:
            rows["flatness_term"] = self._flatness
        if self.sgd and self.standard:
            rows["virtual_noise_var"] = self._noise_var
        for name in TERMS:
            rows |= {f"info_{name}": self._sum, f"bound_{name}": self._expected_gap}
        if self.standard:
            rows |= {"info_shift": self._sum, "info_total": self._total}
        rows |= dict.fromkeys(_OF_LANGEVIN, self._langevin_bound)
        if not self.standard and not has_batch_logdets(self.facts):
            absent = partial(not_applicable, reason=_NO_BATCH_LOGDETS, variant=self.variant)
            rows |= dict.fromkeys(_OF_LOGDETS + (() if self.sgd else _OF_LANGEVIN), absent)
        return rows

    def _r(self, measure: str) -> Result:
        if self.sgd and self.standard:
            terms = self._terms["logdet"]
            steps, r, note = terms.steps, terms.r, terms.note
        else:
            steps, r, note = self.information().steps, self._path_r, ""
        if not self.standard:
            return Result(measure, r.seeds, self.variant, steps)
        stderr = r.error if len(r.seeds) > 1 else None
        note = join_notes("The largest over seeds.", note)
        return Result(measure, r.seeds, STANDARD, steps, r.value, stderr, note=note, held_out=True)

    def _flatness(self, measure: str) -> Result:
        terms = self._terms["logdet"]
        nothing = Sum.exact(np.zeros_like(terms.information.totals))
        return self._result(measure, replace(terms, information=nothing), lambda i, r: i)

    def _noise_var(self, measure: str) -> Result:
        terms = self._terms["logdet"]
        values = np.broadcast_to(np.asarray(terms.noise_vars), terms.r.seeds.shape)
        stderr = np.zeros(len(terms.steps))
        return Result(measure, values, STANDARD, terms.steps, stderr=stderr, note=terms.note)

    def _sum(self, measure: str) -> Result:
        name = measure.removeprefix("info_")
        if self.standard and name in _miscounted(self.record):
            return not_applicable(measure, _MISCOUNTED)
        return self._result(measure, self._without_r(self._sums[name]), lambda i, r: i)

    def _total(self, measure: str) -> Result:
        if self.sgd:
            terms = replace(self._terms["logdet"], flatness=None)
        else:
            terms = self._without_r(self._bounding_sums["logdet"])
        return self._result(measure, terms, lambda i, r: i)

    def _expected_gap(self, measure: str) -> Result:
        formula = partial(expected_gap_bound, n=self.facts.n_train)
        return self._bound(measure, self._terms[measure.removeprefix("bound_")], formula)

    def _langevin_bound(self, measure: str) -> Result:
        n = self.facts.n_train
        if self.sgd:
            return not_applicable(measure, _NEEDS_NOISE, self.variant)
        if measure == "bound_second_moment":
            return self._bound(measure, self._terms["logdet"], partial(second_moment_bound, n=n))
        if measure == "bound_high_probability":
            formula = partial(high_probability_bound, n=n, delta=self.delta)
            note = f"A single run's gap is below it with probability {1 - self.delta:g} or more."
            return self._bound(measure, replace(self._terms["logdet"], note=note), formula)
        if self.facts.task != "classification":
            return not_applicable(measure, "Regression has no error rate.", self.variant)
        terms = self._without_r(self._bounding_sums["logdet"])
        result = self._result(measure, terms, lambda i, r: expected_gap_bound(i, 0.5, n))
        return replace(result, held_out=self.standard)

    def _bound(self, measure: str, terms: _BoundTerms, formula: _Formula) -> Result:
        if not terms.r.value[-1] > 0:
            return not_applicable(measure, NO_RANGE, self.variant)
        return replace(self._result(measure, terms, formula), held_out=self.standard or self.sgd)

    def _result(self, measure: str, terms: _BoundTerms, formula: _Formula) -> Result:
        """`formula(I, R)` plus the flatness term, for each seed and for the run, with errors."""
        information, r = terms.information, terms.r
        flatness = terms.flatness or _Term(np.zeros(()), np.zeros(()))
        mean = mean_and_stderr(information.totals)[0]
        values, value = formula(information.totals, r.seeds), formula(mean, r.value)
        # The standard R is one value for all seeds, whose error is among `errors`.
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
        # More points help only where the error of sampling steps is much of the whole error.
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

    def _without_r(self, information: Sum) -> _BoundTerms:
        unit = _Term(np.ones(()), np.ones(()))
        return _BoundTerms(self.information().steps, information.at(), unit)

    @cached_property
    def _terms(self) -> dict[str, _BoundTerms]:
        """The terms of each `bound_NAME`."""
        if self.sgd and self.standard:
            noise = _VirtualNoise(self.record)
            return {name: noise.best(name) for name in TERMS}
        steps, sums = self.information().steps, self._bounding_sums
        flatness = self._hessian_flatness() if self.sgd else None
        return {name: _BoundTerms(steps, sums[name].at(), self._path_r, flatness) for name in sums}

    @cached_property
    def _sums(self) -> dict[str, Sum]:
        """Each `info_NAME`."""
        return self.information().standard() if self.standard else self.information().published()

    @cached_property
    def _bounding_sums(self) -> dict[str, Sum]:
        """The I of each `bound_NAME`, at the run's own noise variance."""
        return self.information().with_shift() if self.standard else self._sums

    @cached_property
    def _path_r(self) -> _Term:
        """R at the weights that training passed through. The theorem needs one R for all seeds."""
        seeds = subgaussian_r(self.record, self.information().steps, self.variant)
        return _Term.largest(seeds) if self.standard else _Term(seeds, mean_and_stderr(seeds)[0])

    def _hessian_flatness(self) -> _Term:
        """The paper's ½·t·σ²·tr H at each point t, with the Hessian of the last weights."""
        steps = self.information().points.steps
        traces = {result.variant: result for result in hessian_trace_results(self.record)}
        found = traces.get(PUBLISHED, traces[STANDARD])
        if found.values is None:
            raise Unavailable(found.status, found.note)
        trace, noise_var = found.values, self.facts.noise_var
        mean = flatness_term(steps.mean(0), noise_var, mean_and_stderr(trace)[0])
        return _Term(flatness_term(steps, noise_var, trace[:, None]), mean)


def _columns(facts: Facts, probes: Collection[str]) -> dict[str, bool]:
    """SGD's bounds take the best σ², unless it was given."""
    return {"optimizer.noise_var_fixed": facts.noise_var_fixed} if "noised_losses" in probes else {}


FAMILY = Family(
    "information",
    tuple(measures()),
    probes=_probes,
    compute=compute,
    obstacle=obstacle,
    probe_settings={
        "batch_gradients": BatchGradientSettings,
        "covariance": CovarianceSettings,
        "noised_losses": NoisedLossSettings,
        "loss_range": None,
    },
    columns=_columns,
    main=("bound_logdet",),
)
