"""Conditional-mutual-information bounds on the error gap, from seeds that share paired examples."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..estimators.supersample import (
    binary_js_bound,
    binary_kl_bound,
    fast_rate_bound,
    plug_in_information,
)
from ..record import Facts, Record
from ..results import (
    CommonSettings,
    Family,
    Measure,
    Result,
    join_notes,
    mean_and_stderr,
    not_applicable,
)
from ..status import Status

_MIN_SEEDS = 4
_LEVEL = 0.01
_FEW = (
    f"A supersample needs at least {_MIN_SEEDS} seeds that did not diverge, and about 30 for a "
    "useful value. Raise seeds, and train.supersample_seeds if it is set."
)
_ONE = "One supersample gives no standard error: train.supersample_seeds draws several."


class _Bound(NamedTuple):
    # The variable whose information I about the membership bits it reads.
    variable: str
    # Its value, from the training error, ⟨I⟩ and ⟨√(2I)⟩. ⟨·⟩ is the mean over pairs.
    value: Callable[[float, float, float], float]
    formula: str
    source: str
    label: str
    headline: bool = False


def _mean_root(error: float, mean: float, root: float) -> float:
    return root


_HELLSTROM, _WANG = "Hellström and Durisi 2022", "Wang and Mao 2023"
_BOUNDS = {
    "bound_fcmi": _Bound(
        "predictions", _mean_root, "⟨√(2·I^f)⟩", "Harutyunyan et al. 2021", "f-CMI bound"
    ),
    "bound_ecmi": _Bound(
        "losses", _mean_root, "⟨√(2·I^e)⟩", _HELLSTROM, "e-CMI bound", headline=True
    ),
    "bound_loss_difference": _Bound(
        "difference", _mean_root, "⟨√(2·I^Δ)⟩", _WANG, "loss-difference bound"
    ),
    "bound_single_loss": _Bound(
        "single", lambda error, mean, root: 2 * root, "2·⟨√(2·I^s)⟩", _WANG, "single-loss bound"
    ),
    "bound_binary_kl": _Bound(
        "losses",
        lambda error, mean, root: binary_kl_bound(error, mean),
        "max{R: kl(L_n ‖ (L_n + R)/2) ≤ ⟨I^e⟩} − L_n",
        _HELLSTROM,
        "binary KL bound",
    ),
    "bound_fast_rate": _Bound(
        "single",
        lambda error, mean, root: fast_rate_bound(error, mean),
        "min of C₁·L_n + ⟨I^s⟩/C₂",
        _WANG,
        "fast-rate bound",
    ),
    "bound_binary_js": _Bound(
        "single",
        lambda error, mean, root: binary_js_bound(error, mean),
        "max{R: js(L_n, R) ≤ ⟨I^s⟩} − L_n",
        "Dong et al. 2025, Theorem 3.6",
        "binary JS bound",
        headline=True,
    ),
}


def obstacle(facts: Facts) -> str | None:
    if facts.task != "classification":
        return "These bounds are for the 0-1 loss, so they need a classification task."
    if not facts.supersample:
        return "These bounds need paired sampling. Set train.supersample=true."
    return _FEW if facts.seeds < _MIN_SEEDS else None


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    probe = record.probes["pair_predictions"]
    numbers, sizes = np.unique(probe["supersample"], return_counts=True)
    groups = [probe["supersample"] == number for number in numbers[sizes >= _MIN_SEEDS]]
    if not groups:
        return [not_applicable(name, _FEW) for name in _BOUNDS]
    generator = np.random.default_rng(0)
    errors, found = zip(
        *(_supersample(probe, group, settings.shuffles, generator) for group in groups), strict=True
    )
    error, results = float(np.mean(errors)), []
    # A bound is vacuous once it allows the test error of a random guess. The usual limit of 1
    # would not do, since two of the bounds never pass it.
    chance = 1 - 1 / max(2, record.facts.num_outputs)
    for name, bound in _BOUNDS.items():
        information = np.array([each[bound.variable] for each in found])
        by_group = [bound.value(e, *each[0]) for e, each in zip(errors, information, strict=True)]
        pooled = information.mean(0)
        p = float(np.mean(pooled[:, 0] >= pooled[0, 0] - 1e-12))
        mean = bound.value(error, *pooled[0])
        verdict = f"The information does not exceed that of shuffled masks (p = {p:.2f})."
        results.append(
            Result(
                name,
                np.select(groups, by_group, np.nan),
                mean=mean,
                stderr=mean_and_stderr(np.array(by_group))[1] if len(by_group) > 1 else np.nan,
                null=bound.value(error, *pooled[1:].mean(0)),
                status=Status.AT_NULL if p > _LEVEL else Status.OK,
                note=join_notes(
                    verdict if p > _LEVEL else None,
                    "Uses held-out data.",
                    _ONE if len(by_group) == 1 else None,
                ),
                undefined=_FEW,
                p_value=p,
                vacuous=bool(error + mean >= chance),
            )
        )
    return results


def _supersample(
    probe: Mapping[str, Array], seeds: Array, shuffles: int, generator: np.random.Generator
) -> tuple[float, dict[str, Array]]:
    """The training error, and ⟨I⟩ and ⟨√(2I)⟩ of each variable, as (1 + shuffles, 2).

    The first row is for the true membership bits of `seeds`, and the others for shuffled ones.
    """
    predictions, membership = (
        probe["predictions"][seeds].astype(np.int64),
        probe["membership"][seeds],
    )
    first, second = np.moveaxis(predictions != probe["labels"][seeds], 2, 0).astype(np.int64)
    orders = np.tile(np.arange(len(membership)), (1 + shuffles, 1))
    orders[1:] = generator.permuted(orders[1:], axis=1)
    variables = {
        "predictions": [predictions[..., 0] * (predictions.max() + 1) + predictions[..., 1]],
        "losses": [2 * first + second],
        "difference": [second - first + 1],
        "single": [first, second],
    }
    found = {}
    for name, values in variables.items():
        information = np.hstack([plug_in_information(each, membership, orders) for each in values])
        found[name] = np.stack([information.mean(1), np.sqrt(2 * information).mean(1)], 1)
    return float(np.where(membership, second, first).mean()), found


FAMILY = Family(
    "supersample",
    tuple(
        Measure(
            name,
            bound.formula,
            bound.source,
            bounds="error",
            held_out=True,
            label=bound.label,
            headline=bound.headline,
        )
        for name, bound in _BOUNDS.items()
    ),
    probes=lambda facts: ("pair_predictions",),
    compute=compute,
    obstacle=obstacle,
    probe_settings={"pair_predictions": None},
)
