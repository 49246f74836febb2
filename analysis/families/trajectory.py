"""The bounds of Tan et al.: the loss vectors' diameter, and the gradient noise's Hurst exponent."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ..arrays import Array
from ..estimators.ball import enclosing_ball
from ..estimators.diameter import running_diameter
from ..estimators.fbm_bounds import bound_fbm, bound_fbm_full, rademacher_fbm
from ..estimators.hurst_exponent import MIN_LENGTH
from ..estimators.hurst_null import LEVEL, MedianHurst, median_hurst, null_p_value
from ..record import Record
from ..results import PUBLISHED, STANDARD, Family, Measure, Result, join_notes, not_applicable
from ..settings import AnalysisSettings
from ..status import Status
from .further_steps import where_measured

# How each probe's series are read, as (kind, method). The probe stores that reading beside them.
READINGS = {
    "gradient_series": ("increments", "whittle"),
    "frozen_series": ("path", "rescaled_range"),
}

_NOT_FINITE = "A training example's loss is not finite."
_NO_BETA = "Theorem 13 needs the stability β. Set analysis.beta."
_BY_CONSTRUCTION = (
    "At its null by construction: batches at frozen weights are independent, so their order "
    "carries nothing."
)


def compute(record: Record, settings: AnalysisSettings) -> list[Result]:
    probe = record.probes["loss_vectors"]
    losses = probe["losses"]
    finite = np.isfinite(losses).all((1, 2))
    curves, balls = np.full(losses.shape[:2], np.nan), np.full(len(losses), np.nan)
    for seed in np.flatnonzero(finite):
        curves[seed] = running_diameter(losses[seed])
        balls[seed] = 2 * enclosing_ball(losses[seed]).radius
    zeta = np.abs(losses).max((1, 2)) if settings.zeta is None else settings.zeta
    full = partial(bound_fbm_full, zeta=zeta, beta=settings.beta, tau=settings.tau)

    results = [
        Result("diameter", curves, steps=probe["shared.steps"], undefined=_NOT_FINITE),
        Result("diameter", balls, PUBLISHED, undefined=_NOT_FINITE),
    ]
    for variant, name, method, diameter in (
        (STANDARD, "gradient_series", settings.hurst_method, curves[:, -1]),
        (PUBLISHED, "frozen_series", "rescaled_range", balls),
    ):
        exponent, null = _hurst(record.probes[name], name, method, variant)
        built = partial(_built_on, exponent, null, diameter, record.facts.n_train)
        results += [
            exponent,
            built("rademacher_fbm", rademacher_fbm),
            built("bound_fbm", bound_fbm),
            not_applicable("bound_fbm_full", _NO_BETA, variant)
            if settings.beta is None
            else built("bound_fbm_full", full),
        ]
    order = [measure.name for measure in FAMILY.measures]
    return sorted(results, key=lambda result: order.index(result.measure))


def _hurst(
    probe: Mapping[str, Array], name: str, method: str, variant: str
) -> tuple[Result, Array]:
    """The exponent, and each seed's own null."""
    measured, (kind, stored) = probe["measured"], READINGS[name]
    steps, count = probe["orders"].shape[2], probe["coordinates"].shape[1]
    if steps < MIN_LENGTH[method]:
        short = (
            f"The series have {steps} values, and {method} needs {MIN_LENGTH[method]}. "
            f"Raise probes.{name}.steps."
        )
        return not_applicable("hurst", short, variant), np.full(len(measured), np.nan)
    if method == stored:
        found = MedianHurst(*(probe[field] for field in MedianHurst._fields))
    else:
        found = median_hurst(probe["series"], probe["orders"], kind, method)

    values = np.where(measured, found.median, np.nan)
    null = np.where(np.isfinite(values), found.shuffled.mean(1), np.nan)
    status, verdict = Status.OK, None
    if np.isfinite(values).any():
        if variant == PUBLISHED:
            status, verdict = Status.AT_NULL, _BY_CONSTRUCTION
        elif (p := null_p_value(values, found.shuffled)) > LEVEL:
            status = Status.AT_NULL
            verdict = (
                f"The Hurst exponent does not differ from that of shuffled time at the {LEVEL:.0%} "
                f"level (p = {p:.3f})."
            )
    reasons = np.where(
        found.constant == count,
        "Every sampled coordinate of the gradient is constant.",
        "No series gives an exponent inside (0, 1): they have a trend or are not finite.",
    )
    note = join_notes(verdict, _left_out(found, measured, count))
    result = Result(
        "hurst", values, variant, null=_mean(null), status=status, note=note, undefined=[*reasons]
    )
    return where_measured(result, measured), null


def _left_out(found: MedianHurst, measured: Array, count: int) -> str:
    total, constant = count * measured.sum(), found.constant[measured].sum()
    others = total - constant - found.estimated[measured].sum()
    return join_notes(
        f"{constant:,} of {total:,} coordinates are constant and left out." if constant else None,
        f"{others:,} of {total:,} coordinates give no exponent inside (0, 1)." if others else None,
    )


def _built_on(
    exponent: Result, null: Array, diameter: Array, n: int, name: str, formula: Callable[..., Array]
) -> Result:
    """A function of the exponent, which inherits its status and reasons."""
    if exponent.values is None:
        return replace(exponent, measure=name)
    reasons = np.where(np.isnan(diameter), _NOT_FINITE, np.asarray(exponent.undefined))
    values, at_null = (formula(diameter, n, each) for each in (exponent.values, null))
    return replace(
        exponent, measure=name, values=values, null=_mean(at_null), undefined=reasons.tolist()
    )


def _mean(values: Array) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


FAMILY = Family(
    "trajectory",
    (
        Measure("diameter", "largest distance between two training-loss vectors", "Tan et al."),
        Measure("hurst", "median Hurst exponent H of the gradient's coordinates", "Tan et al."),
        Measure("rademacher_fbm", "12·diameter/n·√(log 4/H)", "Tan et al., Theorem 11"),
        Measure("bound_fbm", "2·rademacher_fbm", "Tan et al., Theorem 13", bounds="loss"),
        Measure(
            "bound_fbm_full",
            "ζ·bound_fbm + (ζ + 2βn)·√(log(1/τ)/2n)",
            "Tan et al., Theorem 13",
            bounds="loss",
        ),
    ),
    probes=lambda facts: ("loss_vectors", "gradient_series", "frozen_series"),
    compute=compute,
)
