"""The family `information`: bounds from the gradient covariance (Dong et al. 2023, Section 4)."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from ..arrays import Array
from ..estimators.information_bounds import (
    expected_gap_bound,
    high_probability_bound,
    second_moment_bound,
)
from ..record import Facts, Record
from ..results import (
    PUBLISHED,
    STANDARD,
    Family,
    Measure,
    Result,
    join_notes,
    mean_and_stderr,
    not_applicable,
    where_available,
)
from ..settings import AnalysisSettings
from .bound_terms import BoundTerms, Term, VirtualNoise, hessian_flatness, r_term
from .gradient_information import GradientInformation, Sum
from .hessian import HESSIAN_TRACE, hessian_trace_results
from .subgaussian import NO_RANGE, SUBGAUSSIAN_R

# A bound as a function of the information and of R.
Formula = Callable[[Array, Array], Array]

_TERMS = {
    "logdet": ("½ log det(I + cV)", "Theorems 2 and 3"),
    "logdet_layers": ("½ log det(I + cV), one block for each tensor", "Proposition 5"),
    "logdet_diagonal": ("½ Σ_j log(1 + cV_jj)", "Remark 3"),
    "variance": ("(d/2) log(1 + c·tr V/d)", "Lemma 3"),
    "trace": ("c·tr V/2", "Lemma 2"),
    "lipschitz": ("(d/2) log(1 + cL/d), L the largest squared gradient norm", "Lemma 1"),
    "dispersion": ("(d/2) log(1 + c(tr V + ‖ḡ_train − ḡ_test‖²)/d)", "Wang and Mao 2021"),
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


def compute(record: Record, settings: AnalysisSettings) -> list[Result]:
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
    for name, (term, place) in _TERMS.items():
        tested = name == "dispersion"
        source = place if tested else f"{_PAPER}, {place}"
        shift = "" if tested or name == "lipschitz" else " with the shift"
        bound = f"√(2R²I/n), I being info_{name}{shift}, plus the flatness term for SGD"
        measures += [
            Measure(f"info_{name}", f"Σ_t {term}", source, held_out=tested),
            Measure(f"bound_{name}", bound, theorem, "loss", tested),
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
        Measure("bound_error", "√(info_total/2n)", theorem, "error"),
    )


FAMILY = Family("information", _measures(), probes, compute, obstacle)
