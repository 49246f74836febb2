"""The family `kernel`: mutual information across seeds (Dong et al. 2023, Section 3).

Independent variables read nearly as high as dependent ones, so every estimate is tested against
shuffles. Only the `published` recipe makes bounds of them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np

from ..arrays import Array, jackknife_error
from ..coverage import Coverage, Method, all_of
from ..estimators.information import expected_gap_bound
from ..estimators.kernel import (
    LEVEL,
    Statistic,
    entropy,
    gaussian_kernel,
    information_with,
    percentile_width,
    shuffle_test,
    without_ties,
)
from ..estimators.step_sums import interval_sums, running_total
from ..ranges import OneOf, Positive, Range, Steps
from ..record import Facts, Record
from ..results import (
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Measure,
    Result,
    mean_and_stderr,
    not_applicable,
    where_available,
)
from ..status import Status
from .shared import NO_RANGE, stopping_information, subgaussian_r

_MIN_SEEDS = 10
_TESTED_STEPS = 4
_JACKKNIFE_GROUPS = 10
_ESTIMATES = ("info_kernel_weights", "info_kernel_steps")
_BOUNDS = ("bound_kernel_weights", "bound_kernel_steps")
_PAPER = "Dong et al. 2023"
# I(W_T; S) ≤ Σ_t I(W_t; B_t | W_(t−1)) needs the weights to be a Markov chain, and no more.
_MARKOV = Coverage(
    "The sum over steps bounds the information only if a step depends on nothing but the weights "
    "and its own batch.",
    ("sgd", "sgld", "sam"),
    {
        Method.WEIGHT_DECAY,
        Method.CLIPPING,
        Method.LABEL_SMOOTHING,
        Method.MIXUP,
        Method.DROPOUT,
        Method.AUGMENTATION,
        Method.MIXING_AUGMENTATION,
        Method.COUPLED_LAYERS,
        Method.FULL_BATCH,
        Method.OWN_STEPS,
    },
)
_NO_BOUND = (
    "The estimate is mostly its estimator's floor, so it bounds nothing. Read the information "
    "against its null. The published variant has the paper's recipe."
)
_ABOVE_NULL = "The information exceeds its null by {:.2g}. The rest is the estimator's floor."
_AT_NULL = (
    "No dependence on the data is detected with {} seeds (p = {:.2g}), so the value is the "
    "estimator's floor."
)
_OUT_OF_RANGE = "The recipe divides by the product of all tensors' widths, which underflows."

# One squared kernel width for each part of a variable.
_Parts = tuple[float, ...]


@dataclass(frozen=True)
class _Widths:
    """s² for the inputs and the labels of a batch and of a training set, and for each tensor."""

    batch: _Parts
    training_set: _Parts
    tensors: _Parts


_CIFAR10 = (10, 0.02, 30, 0.02, 30, 0.02, 30, 0.02, 30, 0.01, 20, 0.002)
_PUBLISHED_WIDTHS = {
    "synthetic": _Widths((3_000, 15_000), (30_000, 150_000), (28, 0.1, 16, 0.03)),
    "mnist": _Widths((13_000, 85), (1_300_000, 8_500), (200, 0.02, 40, 0.003)),
    "cifar10": _Widths((100_000, 75), (10**7, 7_500), tuple(0.65 * width for width in _CIFAR10)),
}

# A kernel, and what its entropy is divided by.
_Variable = tuple[Array, float]


@dataclass
class SeedDistanceSettings:
    points: Steps = 100
    # Whether seeds of other records are trained again, so that all a run's seeds are compared.
    replay: bool = True


@dataclass
class KernelAnalysis(CommonSettings):
    kernel_percentile: Annotated[float, Range(above=0, most=100)] = 15.0
    renyi_order: Positive = 1.0
    published_widths: Annotated[str, OneOf(*_PUBLISHED_WIDTHS)] | None = None


@dataclass(frozen=True)
class PublishedRecipe:
    """The recipe behind the kernel curves in the figures of Dong et al., from their code (KRE).

    A variable's kernel is a product of one kernel for each of its parts, with fixed widths s², and
    its entropy is divided by the product of √(πs²) over those parts. The authors give widths for
    three tasks. On any other, a width is a percentile of the distances, as their Section 3 advises.

    `distances` gives the probe's arrays as (..., parts, seeds, seeds) squared distances.
    """

    distances: Callable[..., Array]
    widths: _Widths

    def weights(self, name: str, *place: Array) -> Statistic:
        """I(W; S)"""
        weights = _variable(self.distances(name, *place), self.widths.tensors)
        data = _variable(self.distances("training_set")[1:], self.widths.training_set)
        return _information(weights, data)

    def steps(self, places: Array) -> Statistic:
        """I((W_t, W_(t−1)); B_t)"""
        (before, divisor), (after, _) = (
            _variable(self.distances(name, places), self.widths.tensors)
            for name in ("before", "after")
        )
        batch = _variable(self.distances("batch", places)[:, 1:], self.widths.batch)
        return _information((before * after, divisor * divisor), batch)


def percentile_widths(distances: Callable[..., Array], percentile: float) -> _Widths:
    """From the first batches, the training sets and the final weights, for all of training."""

    def of(squared: Array) -> _Parts:
        widths = np.square(percentile_width(without_ties(squared), percentile))
        # A part that is the same for all seeds has a kernel of ones, and must divide by 1.
        return tuple(np.where(widths > 0, widths, 1 / np.pi))

    parts = distances("batch", 0)[1:], distances("training_set")[1:], distances("final")
    return _Widths(*map(of, parts))


def _variable(squared: Array, widths: _Parts) -> _Variable:
    exponent = np.einsum("...pij,p->...ij", squared, -0.5 / np.asarray(widths))
    return np.exp(exponent), np.exp(np.log(np.pi * np.asarray(widths)).sum() / 2)


def _information(x: _Variable, y: _Variable) -> Statistic:
    """S(X) + S(Y) − S(X, Y) as a function of Y's shuffled kernel. No shuffle changes S(Y)."""
    marginals = entropy(x[0]) / x[1] + entropy(y[0]) / y[1]
    return Statistic(lambda kernel: -entropy(x[0] * kernel), y[0], marginals, 1 / x[1] / y[1])


class _Distances:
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
class _StandardRecipe:
    """Matrix-based Rényi information, with each width a percentile of that variable's distances."""

    settings: KernelAnalysis
    distances: _Distances

    def weights(self, name: str, *place: Array) -> Statistic:
        """I(W; S)"""
        weights = self._kernel(self.distances(name, *place, summed=True))
        of = information_with(weights, None, self.settings.renyi_order)
        return Statistic(of, self._kernel(self.distances("training_set", 0)))

    def steps(self, places: Array) -> Statistic:
        """I(W_t − W_(t−1); B_t | W_(t−1))"""
        before = self._kernel(self.distances("before", places, summed=True))
        moves = self.distances("update", places)
        # Seeds that have stopped all stay put, and must not shrink the width to nothing.
        width = percentile_width(without_ties(moves), self.settings.kernel_percentile)
        update = gaussian_kernel(moves, width)
        of = information_with(update, before, self.settings.renyi_order)
        return Statistic(of, self._kernel(self.distances("batch", places, 0)))

    def _kernel(self, squared: Array) -> Array:
        return gaussian_kernel(squared, percentile_width(squared, self.settings.kernel_percentile))


# A variant's estimates from the distances among some seeds.
_Recipe = Callable[[_Distances], _StandardRecipe | PublishedRecipe]


def obstacle(facts: Facts) -> str | None:
    few = f"It needs at least {_MIN_SEEDS} seeds, one sample each. Raise seeds."
    same = f"All seeds share one training set. Set data.n_train below {facts.n_train}."
    return all_of(
        few if facts.seeds < _MIN_SEEDS else None, same if facts.one_training_set else None
    )


def uncovered(facts: Facts) -> dict[str, str | None]:
    return {"bound_kernel_steps": _MARKOV.obstacle(facts)}


def compute(record: Record, settings: KernelAnalysis) -> list[Result]:
    probe, kept = record.probes["seed_distances"], np.flatnonzero(record.kept)
    if len(kept) < _MIN_SEEDS:
        reason = f"Only {len(kept)} seeds did not diverge, and it needs {_MIN_SEEDS}."
        return [not_applicable(measure.name, reason) for measure in FAMILY.measures]
    if not np.isfinite(_Distances(probe, record.facts.seeds, kept)("final")).all():
        reason = "The distances between the seeds' weights overflow. Lower optimizer.lr."
        return [Result(m.name, None, status=Status.DIVERGED, note=reason) for m in FAMILY.measures]
    standard = _informations(record, settings, STANDARD, partial(_StandardRecipe, settings))
    published = _published(record, settings)
    bounds = where_available(lambda: [_bound(i, record) for i in published], _BOUNDS, PUBLISHED)
    return [*standard, *published, *(not_applicable(name, _NO_BOUND) for name in _BOUNDS), *bounds]


def _published(record: Record, settings: KernelAnalysis) -> list[Result]:
    task = settings.published_widths
    given = None if task is None else _PUBLISHED_WIDTHS[task]
    if given and len(given.tensors) != len(record.probes["seed_distances"]["shared.final"]):
        reason = (
            f"The {task} widths are for a model with other layers. Set "
            "analysis.published_widths=null for the paper's percentile rule."
        )
        return [not_applicable(name, reason, PUBLISHED) for name in _ESTIMATES]

    def recipe(some: _Distances) -> PublishedRecipe:
        return PublishedRecipe(some, given or percentile_widths(some, settings.kernel_percentile))

    return _informations(record, settings, PUBLISHED, recipe)


def _informations(
    record: Record, settings: KernelAnalysis, variant: str, recipe: _Recipe
) -> list[Result]:
    """I(W_t; S) and the sum of the steps' terms along training, each with its final test."""
    facts, probe = record.facts, record.probes["seed_distances"]
    kept, last = np.flatnonzero(record.kept), int(record.steps.max())
    reached = np.isfinite(probe["shared.update"]).any(1)
    places = np.flatnonzero(reached & (probe["shared.steps"] < last))
    steps = np.append(probe["shared.steps"][places], last)
    # The steps are taken in parts, to limit the memory of their (seeds, seeds) kernels.
    parts = np.array_split(places, min(len(places), 1 + len(places) * len(kept) ** 2 // 2**21))
    # Evenly spread over the steps, so that their mean stands for the sum's.
    middles = (np.arange(_TESTED_STEPS) + 0.5) / _TESTED_STEPS * last
    tested = np.unique(np.minimum(np.searchsorted(steps, middles), len(places) - 1))

    everyone = recipe(_Distances(probe, facts.seeds, kept))
    finals = everyone.weights("final"), everyone.steps(tested)
    weights = [everyone.weights("before", part).value for part in parts]
    terms = np.concatenate([everyone.steps(part).value for part in parts])
    total = running_total(interval_sums(steps, np.append(terms, terms[-1])))
    total += stopping_information(facts)
    curves = np.hstack([*weights, finals[0].value]), total

    groups = np.arange(len(kept)) % _JACKKNIFE_GROUPS
    subsets = [recipe(_Distances(probe, facts.seeds, kept[groups != g])) for g in np.unique(groups)]
    again = np.array([(s.weights("final").value, s.steps(tested).value.mean()) for s in subsets])

    results = []
    rows = zip(_ESTIMATES, curves, finals, jackknife_error(again), (1, last), strict=True)
    for name, curve, final, error, times in rows:
        if not np.isfinite(curve[-1]) and variant == PUBLISHED:
            results.append(not_applicable(name, _OUT_OF_RANGE, variant))
            continue
        stderr = np.append(np.full(len(places), np.nan), times * error)
        values = np.tile(curve, (len(kept), 1))
        result = Result(name, values, variant, steps, curve, stderr)
        results.append(_with_null(result, final, times, settings.shuffles))
    return results


def _with_null(result: Result, tested: Statistic, times: int, shuffles: int) -> Result:
    """`tested` is the result's own estimate, or the mean term of a sum over `times` steps."""
    null, p = shuffle_test(tested, shuffles, 0)
    excess, seeds = times * (tested.value.mean() - null), tested.kernel.shape[-1]
    result = replace(result, null=float(result.statistics()[0][-1] - excess), p_value=p)
    if p <= LEVEL:
        return replace(result, note=_ABOVE_NULL.format(excess))
    return replace(result, status=Status.AT_NULL, note=_AT_NULL.format(seeds, p))


def _bound(information: Result, record: Record) -> Result:
    """The paper's bound from a published estimate, whose test and status it shares."""
    name, facts = information.measure.replace("info_", "bound_"), record.facts
    if reason := uncovered(facts).get(name):
        return not_applicable(name, reason, PUBLISHED)
    if information.values is None or information.steps is None:
        return replace(information, measure=name)
    r, n = subgaussian_r(record, information.steps, PUBLISHED), facts.n_train
    (mean, stderr), (mean_r, stderr_r) = information.statistics(), mean_and_stderr(r)
    if not mean_r[-1] > 0:
        return not_applicable(name, NO_RANGE, PUBLISHED)
    value = expected_gap_bound(mean, mean_r, n)
    of_information = expected_gap_bound(mean + stderr, mean_r, n) - value
    return replace(
        information,
        measure=name,
        values=expected_gap_bound(information.values, r, n),
        mean=value,
        stderr=np.hypot(np.nan_to_num(of_information), expected_gap_bound(mean, stderr_r, n)),
        null=float(expected_gap_bound(np.array(information.null), mean_r[-1], n)),
    )


_SYMBOLS = {
    "I": (
        "mutual information, from the entropies of Gaussian kernel matrices over the seeds. Each "
        "kernel's width is the percentile analysis.kernel_percentile of its distances"
    ),
    "I_fixed": (
        "the same with the authors' kernels: one for each tensor, at fixed widths, and each "
        "entropy divided by the product of its kernels' normalizing constants"
    ),
    "S": "the training set",
    "w_t": "the weights after a step",
    "w_before": "the weights before that step",
    "B_t": "that step's batch",
    "Σ_t": (
        "the sum over the training steps. Under train.stop_loss it gains the log of train.epochs, "
        "for what the stopping time reveals"
    ),
}


def _measures() -> Iterator[Measure]:
    measure = partial(Measure, pooled=True, symbols=_SYMBOLS)
    weights, steps = _ESTIMATES
    yield measure(
        weights,
        "I(w; S)",
        f"{_PAPER}, Section 3",
        meaning="How much the trained weights depend on the training set, to set against its null.",
        published="I_fixed(w; S)",
    )
    yield measure(
        steps,
        "Σ_t I(w_t − w_before; B_t | w_before)",
        f"{_PAPER}, Theorem 2",
        meaning="How much the steps depend on their batches, in all, to set against its null.",
        published="Σ_t I_fixed((w_t, w_before); B_t)",
    )
    for name, estimate in zip(_BOUNDS, _ESTIMATES, strict=True):
        yield measure(
            name,
            "",
            _PAPER,
            "loss",
            meaning=f"The paper's recipe for a bound on the loss gap from {estimate}, which "
            "mostly reflects the estimator's floor.",
            published=f"√(2·R_batch²·{estimate}/n)",
        )


FAMILY = Family(
    "kernel",
    tuple(_measures()),
    probes=lambda facts: ("seed_distances", "loss_range"),
    compute=compute,
    obstacle=obstacle,
    probe_settings={"seed_distances": SeedDistanceSettings},
    analysis_settings=KernelAnalysis,
    uncovered=uncovered,
)
