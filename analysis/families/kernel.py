"""The family `kernel`: mutual information across seeds (Dong et al. 2023, Section 3)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array
from ..estimators.information_bounds import expected_gap_bound
from ..estimators.kernels import (
    gaussian_kernel,
    information_with,
    percentile_width,
    shuffle_test,
)
from ..estimators.step_sums import interval_sums, running_total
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
)
from ..settings import AnalysisSettings
from ..status import Status
from .kernel_published import PUBLISHED_WIDTHS, published_terms
from .subgaussian import NO_RANGE, subgaussian_r

MIN_SEEDS = 10
_TESTED_STEPS = 4
_JACKKNIFE_GROUPS = 10
_NAMES = ("kernel_weights", "kernel_steps")
_PAPER = "Dong et al. 2023"
_AT_NULL = "It does not exceed 99% of the shuffles of which data goes with which weights."
_SHARE_INIT = " Initial weights hide the data: try train.shared_init=true."


class Distances:
    """The probe's squared distances as (..., seeds, seeds) matrices among some seeds."""

    def __init__(self, probe: Mapping[str, Array], seeds: int, chosen: Array) -> None:
        self.probe, self.chosen = probe, chosen
        pair = np.zeros((seeds, seeds), int)
        pair[np.triu_indices(seeds, 1)] = np.arange(seeds * (seeds - 1) // 2)
        self._pairs = (pair + pair.T)[np.ix_(chosen, chosen)]

    def __call__(self, name: str, *place: int | Array, summed: bool = False) -> Array:
        """The array `name` at `place`. `summed` adds up the tensors."""
        condensed = self.probe[f"shared.{name}"][place].astype(np.float64)
        condensed = condensed.sum(-2) if summed else condensed
        return condensed[..., self._pairs] * (1 - np.eye(len(self.chosen)))


@dataclass(frozen=True)
class _Estimate:
    """A function of a data kernel, and that kernel."""

    of: Callable[[Array], Array]
    data: Array

    @property
    def value(self) -> Array:
        return self.of(self.data)


@dataclass(frozen=True)
class _Standard:
    distances: Distances
    settings: AnalysisSettings

    def weights(self, name: str, *place: Array) -> _Estimate:
        """I(W; S)"""
        weights = self._kernel(self.distances(name, *place, summed=True))
        of = information_with(weights, None, self.settings.renyi_order)
        return _Estimate(of, self._kernel(self.distances("training_set", 0)))

    def steps(self, places: Array) -> _Estimate:
        """I(W_t − W_(t−1); B_t | W_(t−1))"""
        before = self._kernel(self.distances("before", places, summed=True))
        moves = self.distances("update", places)
        # Seeds that have stopped all stay put, and must not shrink the width to nothing.
        apart = np.where(moves > 0, moves, np.nan)
        apart = np.where(np.isnan(apart).all((-2, -1), keepdims=True), 0, apart)
        update = gaussian_kernel(moves, percentile_width(apart, self.settings.kernel_percentile))
        of = information_with(update, before, self.settings.renyi_order)
        return _Estimate(of, self._kernel(self.distances("batch", places, 0)))

    def _kernel(self, squared: Array) -> Array:
        return gaussian_kernel(squared, percentile_width(squared, self.settings.kernel_percentile))


def obstacle(facts: Facts) -> str | None:
    few = f"It needs at least {MIN_SEEDS} seeds, one sample each. Raise seeds."
    same = f"All seeds share one training set. Set data.n_train below {facts.n_train}."
    return join_notes(few * (facts.seeds < MIN_SEEDS), same * facts.one_training_set) or None


def compute(record: Record, settings: AnalysisSettings) -> list[Result]:
    facts, probe = record.facts, record.probes["seed_distances"]
    kept, last = np.flatnonzero(record.kept), int(record.steps.max())
    if len(kept) < MIN_SEEDS:
        reason = f"Only {len(kept)} seeds did not diverge, and it needs {MIN_SEEDS}."
        return [not_applicable(measure.name, reason) for measure in FAMILY.measures]
    reached = np.isfinite(probe["shared.update"]).any(1)
    places = np.flatnonzero(reached & (probe["shared.steps"] < last))
    steps = np.append(probe["shared.steps"][places], last)
    everyone = Distances(probe, facts.seeds, kept)
    if not np.isfinite(everyone("final")).all():
        reason = "The distances between the seeds' weights overflow. Lower optimizer.lr."
        return [Result(m.name, None, status=Status.DIVERGED, note=reason) for m in FAMILY.measures]
    parts = np.array_split(places, min(len(places), 1 + len(places) * len(kept) ** 2 // 2**21))
    # Evenly spread over the steps, so that their mean stands for the sum's.
    middles = (np.arange(_TESTED_STEPS) + 0.5) / _TESTED_STEPS * last
    tested = np.unique(np.minimum(np.searchsorted(steps, middles), len(places) - 1))
    groups = np.arange(len(kept)) % _JACKKNIFE_GROUPS
    subsets = [Distances(probe, facts.seeds, kept[groups != g]) for g in range(_JACKKNIFE_GROUPS)]

    def results(variant: str, terms: Callable[[Distances, Array | None], Array]) -> list[Result]:
        """`terms` gives I(W; S) and the step's term at some places, or else the final I(W; S)."""
        weights, each_step = np.concatenate([terms(everyone, part) for part in parts], 1)
        weights = np.append(weights, terms(everyone, None))
        total = running_total(interval_sums(steps, np.append(each_step, each_step[-1])))
        total += 0 if facts.stop_loss is None else np.log(facts.epochs)
        again = [(terms(some, None), last * terms(some, tested)[1].mean()) for some in subsets]
        errors = np.std(again, axis=0) * np.sqrt(_JACKKNIFE_GROUPS - 1)
        return [
            Result(f"info_{name}", np.tile(curve, (len(kept), 1)), variant, steps, curve, stderr)
            for name, curve, error in zip(_NAMES, (weights, total), errors, strict=True)
            for stderr in [np.append(np.full(len(places), np.nan), error)]
        ]

    def standard_terms(distances: Distances, at: Array | None) -> Array:
        standard = _Standard(distances, settings)
        if at is None:
            return standard.weights("final").value
        return np.stack([standard.weights("before", at).value, standard.steps(at).value])

    standard = _Standard(everyone, settings)
    tests = (standard.weights("final"), 1), (standard.steps(tested), last)
    found = [
        _with_null(result, estimate, times, facts, settings)
        for result, (estimate, times) in zip(results(STANDARD, standard_terms), tests, strict=True)
    ]
    if settings.published_widths is not None:
        widths = PUBLISHED_WIDTHS[settings.published_widths]
        if len(widths.tensors) == len(probe["shared.final"]):
            found += results(PUBLISHED, lambda some, at: published_terms(some, at, widths))
        else:
            reason = f"The {settings.published_widths} widths are for a model with other layers."
            found += [not_applicable(f"info_{name}", reason, PUBLISHED) for name in _NAMES]
    return found + [_bound(result, record) for result in found]


def _with_null(
    result: Result, tested: _Estimate, times: int, facts: Facts, settings: AnalysisSettings
) -> Result:
    """`tested` is the result's own estimate, or the mean term of a sum over `times` steps."""
    null, above = shuffle_test(tested.of, tested.data, settings.shuffles, 0)
    null = float(result.statistics()[0][-1] - times * (tested.value.mean() - null))
    if above:
        return replace(result, null=null)
    note = _AT_NULL + ("" if facts.shared_init else _SHARE_INIT)
    return replace(result, null=null, status=Status.AT_NULL, note=note)


def _bound(information: Result, record: Record) -> Result:
    name, n = information.measure.replace("info_", "bound_"), record.facts.n_train
    if information.values is None or information.steps is None:
        return replace(information, measure=name)
    facts = record.facts
    if name == "bound_kernel_steps" and (facts.momentum or facts.optimizer not in ("sgd", "sgld")):
        reason = "It needs each step to depend on its own batch alone, which momentum breaks."
        return not_applicable(name, reason, information.variant)
    r = subgaussian_r(record, information.steps, information.variant)
    (mean, stderr), (mean_r, stderr_r) = information.statistics(), mean_and_stderr(r)
    value = expected_gap_bound(mean, mean_r, n)
    of_information = expected_gap_bound(mean + stderr, mean_r, n) - value
    null = information.null
    if not mean_r[-1] > 0:
        return not_applicable(name, NO_RANGE, information.variant)
    return replace(
        information,
        measure=name,
        values=expected_gap_bound(information.values, r, n),
        mean=value,
        stderr=np.hypot(np.nan_to_num(of_information), expected_gap_bound(mean, stderr_r, n)),
        null=None if null is None else float(expected_gap_bound(np.array(null), mean_r[-1], n)),
    )


FAMILY = Family(
    "kernel",
    (
        Measure("info_kernel_weights", "I(W_T; S), the paper's IWS", f"{_PAPER}, Section 3"),
        Measure(
            "info_kernel_steps",
            "Σ_t I(W_t; B_t | W_(t−1)), the paper's IWB|W",
            f"{_PAPER}, Theorem 2",
        ),
        *(
            Measure(f"bound_{name}", f"√(2R²·info_{name}/n)", f"{_PAPER}, Theorem 1", "loss")
            for name in _NAMES
        ),
    ),
    lambda facts: ("seed_distances", "loss_range"),
    compute,
    obstacle,
)
