"""The bounds of Tan et al.: the loss vectors' diameter, and the gradient noise's Hurst exponent."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..coverage import Coverage, Method, needs_batch_noise
from ..estimators.fbm import plotted_bound, rademacher_fbm, trajectory_bound
from ..estimators.geometry import enclosing_ball, running_diameter
from ..estimators.hurst import (
    LEVEL,
    MIN_LENGTH,
    MedianHurst,
    flip_signs,
    hurst_with_surrogates,
    median_hurst,
    null_p_value,
    shuffle_time,
)
from ..ranges import Fraction, NotNegative, OneOf, Positive, Several, Steps
from ..record import Facts, Record
from ..results import (
    LARGEST_GAP,
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Measure,
    Result,
    join_notes,
    not_applicable,
    result_or_reason,
)
from ..status import Status
from .shared import loss_range, where_measured
from .stability import loss_change

# A function of the diameter, n and the Hurst exponent.
_Formula = Callable[..., Array]

# The fewest coordinates that a seed records.
_LEAST_SERIES = 64
# The test against the null gets at least this many degrees of freedom, however few the seeds.
_FREEDOM = 8
_PAPER = "Tan et al."
_NOT_FINITE = "A training example's loss is not finite."
_NO_BETA = (
    "Theorem 13 needs the stability β, which is usually its largest term. Set analysis.beta, "
    "or have `gapscope run` measure it with the family stability."
)
_MEASURED_BETA = "That is the largest stability_loss of any seed, a lower estimate of the true β."
_UNSTABLE = "Training blew up when one example was swapped, so the stability β is not finite."
# Its model is SGD on the loss that it bounds. The net may be any.
_THEOREM_13 = Coverage(
    "Theorem 13, the standard bound_fbm, is for plain SGD on batches of the plain examples.",
    ("sgd",),
    {Method.DROPOUT, Method.COUPLED_LAYERS},
)
_OF_NOISE = ("hurst", "hurst_gradient", "rademacher_fbm", "bound_fbm")
_INDEPENDENT = (
    "The record drew independent batches at the frozen weights, and the authors draw shuffled "
    "epochs. Repeat the run's command to add those."
)
_ONE_BATCH = "Every batch is the whole training set, so it has no noise. Lower train.batch_size."
IS_CONSTANT = "is_constant"
_SURROGATES = {"orders": shuffle_time, "signs": flip_signs}


@dataclass
class LossVectorSettings:
    points: Steps = 24


@dataclass
class GradientSeriesSettings:
    steps: Steps = 1024
    series: Several = 4096
    # Whether the record keeps these series and those of the noise, beside their exponents.
    keep: bool = False


@dataclass
class NoiseSeriesSettings:
    # By default a quarter of `gradient_series.series`, whose steps it shares.
    series: Several | None = None


@dataclass
class FrozenSeriesSettings:
    steps: Steps = 1000
    series: Several = 4096
    keep: bool = False


@dataclass
class TrajectoryAnalysis(CommonSettings):
    hurst_method: Annotated[str, OneOf("whittle", "rescaled_range")] = "whittle"
    zeta: Positive | None = None
    beta: NotNegative | None = None
    tau: Fraction = 0.05


@dataclass(frozen=True)
class Reading:
    """How a probe's series give a Hurst exponent.

    The probe stores each series' exponent by each of `methods`, so no analysis needs the series.
    Up to release 0.4.0 it stored the series instead.

    `kind` and `method` are the arguments of `hurst`. `draws` names the probe's array of random
    numbers that make the null's surrogate series, and `steps_key` is the key that sets its length.
    """

    measure: str
    variant: str
    kind: str
    method: str
    draws: str
    steps_key: str

    def with_method(self, method: str) -> "Reading":
        """With `analysis.hurst_method`, which does not apply to the published recipe."""
        return self if self.variant == PUBLISHED else replace(self, method=method)

    @property
    def methods(self) -> list[str]:
        """All that `with_method` may choose, and its own first."""
        return list(dict.fromkeys([self.method, *(self.with_method(m).method for m in MIN_LENGTH)]))

    def exponents(self, probe: Mapping[str, Array]) -> tuple[Array, Array]:
        """The results of `hurst_with_surrogates`, as stored or else from the series."""
        if "series" in probe and IS_CONSTANT not in probe:
            series, draws, surrogate = probe["series"], probe[self.draws], _SURROGATES[self.draws]
            return hurst_with_surrogates(series, draws, self.kind, self.method, surrogate)
        return probe[self.method], probe[IS_CONSTANT]

    def estimate(self, probe: Mapping[str, Array]) -> MedianHurst:
        return median_hurst(*self.exponents(probe))

    def summary(self, probe: Mapping[str, Array]) -> dict[str, Array]:
        """By name, the arrays that follow from the series and the draws."""
        found = {method: self.with_method(method).exponents(probe) for method in self.methods}
        arrays = {method: exponents for method, (exponents, _) in found.items()}
        own = found[self.method]
        return arrays | {IS_CONSTANT: own[1]} | median_hurst(*own)._asdict()


_FURTHER, _FROZEN = "probes.gradient_series.steps", "probes.frozen_series.steps"
READINGS = {
    "noise_series": Reading("hurst", STANDARD, "increments", "whittle", "signs", _FURTHER),
    "frozen_series": Reading("hurst", PUBLISHED, "path", "rescaled_range", "orders", _FROZEN),
    "gradient_series": Reading(
        "hurst_gradient", STANDARD, "increments", "whittle", "orders", _FURTHER
    ),
}
# The probe behind each variant of `hurst`.
HURST_PROBES = {r.variant: name for name, r in READINGS.items() if r.measure == "hurst"}


def uncovered(facts: Facts) -> dict[str, str | None]:
    return dict.fromkeys(_OF_NOISE, needs_batch_noise(facts)) | {
        "bound_fbm": _THEOREM_13.obstacle(facts)
    }


def _probes(facts: Facts) -> tuple[str, ...]:
    if facts.full_batch:
        return ("loss_vectors",)
    return "gap", "loss_range", "loss_vectors", *READINGS


def series_sizes(series: int, seeds: int) -> tuple[int, int]:
    """The coordinates that each seed records, for `series` in all, and its surrogates of them."""
    return max(_LEAST_SERIES, math.ceil(series / seeds)), 1 + math.ceil(_FREEDOM / seeds)


def compute(record: Record, settings: TrajectoryAnalysis) -> list[Result]:
    diameter = cache(partial(_diameter, record))
    exponent = cache(partial(_hurst, record, settings))

    def of_both(name: str, variant: str, formula: _Formula) -> Result:
        """`formula` for each seed. An exponent with the status `at_null` is used like any other."""
        hurst, size = exponent(HURST_PROBES[variant]), diameter(variant).final_values()
        if hurst.values is None:
            return replace(hurst, measure=name)
        values = formula(size, record.facts.n_train, hurst.values)
        reasons = np.where(np.isnan(size), _NOT_FINITE, np.asarray(hurst.undefined))
        diverged = ~np.isnan(size) & np.asarray(hurst.diverged)
        return Result(name, values, variant, undefined=reasons.tolist(), diverged=diverged)

    bound_from = partial(of_both, "bound_fbm", STANDARD)
    rows: dict[tuple[str, str], Callable[[], Result]] = {
        ("diameter", STANDARD): lambda: diameter(STANDARD),
        ("diameter", PUBLISHED): lambda: diameter(PUBLISHED),
        **{(r.measure, r.variant): partial(exponent, name) for name, r in READINGS.items()},
        ("rademacher_fbm", STANDARD): lambda: of_both("rademacher_fbm", STANDARD, rademacher_fbm),
        ("rademacher_fbm", PUBLISHED): lambda: of_both("rademacher_fbm", PUBLISHED, rademacher_fbm),
        ("bound_fbm", STANDARD): lambda: _theorem_13(record, settings, bound_from),
        ("bound_fbm", PUBLISHED): lambda: of_both("bound_fbm", PUBLISHED, plotted_bound),
    }
    return [result_or_reason(row, *names) for names, row in rows.items()]


def _diameter(record: Record, variant: str) -> Result:
    probe = record.probes["loss_vectors"]
    losses, curve = probe["losses"], variant == STANDARD
    values = np.full(losses.shape[: 2 if curve else 1], np.nan)
    for seed in np.flatnonzero(np.isfinite(losses).all((1, 2))):
        vectors = losses[seed]
        values[seed] = running_diameter(vectors) if curve else 2 * enclosing_ball(vectors).radius
    steps = probe["shared.steps"] if curve else None
    return Result("diameter", values, variant, steps, undefined=_NOT_FINITE)


def _hurst(record: Record, settings: TrajectoryAnalysis, name: str) -> Result:
    """The median exponent of the probe `name`, tested against that of its surrogates."""
    facts, reading = record.facts, READINGS[name].with_method(settings.hurst_method)
    if reason := needs_batch_noise(facts) or _unreadable(record.probes[name], reading, facts):
        return not_applicable(reading.measure, reason, reading.variant)
    probe = record.probes[name]
    if reading == READINGS[name]:
        found = MedianHurst(*(probe[field] for field in MedianHurst._fields))
    else:
        found = reading.estimate(probe)

    measured, count = probe["measured"], probe["coordinates"].shape[1]
    values = np.where(measured, found.median, np.nan)
    reasons = np.where(
        found.constant == count,
        "Every sampled coordinate of the gradient is constant.",
        "No series gives an exponent: they drift or are not finite.",
    )
    note = _left_out(found, measured, count)
    result = Result(reading.measure, values, reading.variant, note=note, undefined=[*reasons])
    tested = np.isfinite(values) & np.isfinite(found.shuffled).all(1)
    if tested.any():
        p = null_p_value(values, found.shuffled)
        result = replace(result, null=float(found.shuffled[tested].mean()), p_value=p)
        if p > LEVEL:
            verdict = f"No memory is detected in the series at the {LEVEL:.0%} level (p = {p:.2g})."
            result = replace(result, status=Status.AT_NULL, note=join_notes(verdict, note))
    return where_measured(result, measured)


def _unreadable(probe: Mapping[str, Array], reading: Reading, facts: Facts) -> str | None:
    if reading.variant == PUBLISHED:
        if "shared.epoch_steps" not in probe:
            return _INDEPENDENT
        if facts.batch_size >= facts.n_train:
            return _ONE_BATCH
    steps, least = probe[reading.draws].shape[2], MIN_LENGTH[reading.method]
    if steps < least:
        short = f"The series have {steps} values, and {reading.method} needs {least}."
        return f"{short} Raise {reading.steps_key}."
    return None


def _left_out(found: MedianHurst, measured: Array, count: int) -> str:
    total, constant = count * measured.sum(), found.constant[measured].sum()
    others = total - constant - found.estimated[measured].sum()
    return join_notes(
        f"{constant:,} of {total:,} coordinates are constant and left out." if constant else None,
        f"{others:,} of {total:,} coordinates give no exponent." if others else None,
    )


def _theorem_13(
    record: Record, settings: TrajectoryAnalysis, bound_from: Callable[[_Formula], Result]
) -> Result:
    """`bound_from` applies a formula to the standard diameter, n and exponent."""
    if reason := _THEOREM_13.obstacle(record.facts):
        return not_applicable("bound_fbm", reason)
    beta, origin = settings.beta, ""
    parts = result_or_reason(lambda: bound_from(plotted_bound), "bound_fbm")
    if beta is None:
        if "swap_twin" not in record.probes or "path_losses" not in record.probes:
            return not_applicable("bound_fbm", join_notes(parts.note, _NO_BETA))
        changes = loss_change(record).values
        if changes is None or not np.isfinite(changes).all():
            return not_applicable("bound_fbm", _UNSTABLE)
        beta, origin = float(changes.max()), _MEASURED_BETA
    if parts.values is None:
        return parts
    seen = _least_zeta(record, np.isfinite(parts.values))
    if not np.isfinite(seen):
        return not_applicable("bound_fbm", "An example's loss is not finite, so ζ is not.")
    zeta = seen if settings.zeta is None else settings.zeta
    if zeta < seen:
        reason = (
            f"Theorem 13 needs a ζ that bounds every loss, and the losses reach {seen:.4g}. "
            f"Raise analysis.zeta={zeta:g}, or unset it."
        )
        return not_applicable("bound_fbm", reason)
    bound = bound_from(partial(trajectory_bound, zeta=zeta, beta=beta, tau=settings.tau))
    note = join_notes(f"With ζ = {zeta:.3g} and β = {beta:g}.", origin)
    return replace(bound, note=note, held_out=settings.zeta is None)


def _least_zeta(record: Record, seeds: Array) -> float:
    """The range of the training and test losses that `seeds` had along training.

    It is one constant for all seeds. A shift changes no gap, so negative losses widen it.
    """
    ends = loss_range(record, np.array([record.facts.steps]), STANDARD)
    parts = [record.probes["loss_vectors"]["losses"], *ends]
    extremes = [end(part[seeds], initial=0) for part in parts for end in (np.min, np.max)]
    return float(np.ptp(extremes))


_SYMBOLS = {
    "v": (
        "a loss vector: the losses of all training examples at one of the "
        "probes.loss_vectors.points recorded points of training"
    ),
    "v′": "another loss vector of the same seed",
    "radius": "that of the smallest ball that holds them all",
    "median_j": "the median over a random sample of the weights",
    "H": (
        "the Hurst exponent of a series, by analysis.hurst_method. It is ½ for a series with no "
        "memory"
    ),
    "H_path": (
        "the rescaled-range exponent of a series that is read as a path. It is about 0.16 for a "
        "series with no memory"
    ),
    "g_j": "one weight's batch gradient, step by step, as a copy of the network trains further",
    "g′_j": "its gradient on a second, independent batch at each of those steps",
    "f_j": "one weight's batch gradient at the frozen trained weights, over shuffled epochs",
    "ζ": "analysis.zeta, or else the range of single examples' losses along training",
    "β": "the stability: analysis.beta, or else the largest `stability_loss` of any seed",
    "τ": "the chance that the bound fails, analysis.tau",
}
_measure = partial(Measure, symbols=_SYMBOLS)
_RADEMACHER = "12·diameter·√(log 4/hurst)/n"

FAMILY = Family(
    "trajectory",
    (
        _measure(
            "diameter",
            "max ‖v − v′‖",
            _PAPER,
            loss_units=True,
            meaning="How far the training examples' losses travel in the course of training.",
            published="2·radius of v",
        ),
        _measure(
            "hurst",
            "median_j H((g_j − g′_j)/√2)",
            f"{_PAPER}, Section 4.1",
            meaning="How long a memory the gradient noise has, to set against its null.",
            published="median_j H_path(f_j)",
        ),
        _measure(
            "hurst_gradient",
            "median_j H(g_j)",
            "definition",
            meaning="How long a memory the batch gradient has, from its drift and its noise.",
        ),
        _measure(
            "rademacher_fbm",
            _RADEMACHER,
            f"{_PAPER}, Theorem 11",
            loss_units=True,
            meaning="The complexity of the path of training, if its noise is fractional Brownian.",
            published=_RADEMACHER,
        ),
        _measure(
            "bound_fbm",
            "2·max(ζ, 1)·rademacher_fbm + (ζ + 2·β·n)·√(log(1/τ)/(2·n))",
            f"{_PAPER}, Theorem 13",
            bounds="loss",
            target=LARGEST_GAP,
            headline=True,
            meaning="An estimated upper bound on the loss gap at every point of plain SGD's path.",
            published="2·rademacher_fbm",
        ),
    ),
    probes=_probes,
    compute=compute,
    probe_settings={
        "loss_vectors": LossVectorSettings,
        "gradient_series": GradientSeriesSettings,
        "noise_series": NoiseSeriesSettings,
        "frozen_series": FrozenSeriesSettings,
    },
    analysis_settings=TrajectoryAnalysis,
    uncovered=uncovered,
    main=("bound_fbm", "hurst"),
)
