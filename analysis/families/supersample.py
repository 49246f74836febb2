"""Conditional-mutual-information bounds on the error gap, from seeds that share paired examples."""

from collections.abc import Callable, Mapping

import numpy as np

from ..arrays import Array
from ..coverage import all_of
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
_NO_CLASSES = "These bounds are for the 0-1 loss, so they need a classification task."
_NO_PAIRS = "These bounds need paired sampling. Set train.supersample=true."
_ONE = "One supersample gives no standard error: train.supersample_seeds draws several."

# For each bound: the variable whose information I about the membership bits it reads, and its
# value from the training error, ⟨I⟩ and ⟨√(2I)⟩. ⟨·⟩ is the mean over pairs.
_BOUNDS: dict[str, tuple[str, Callable[[float, float, float], float]]] = {
    "bound_fcmi": ("predictions", lambda error, mean, root: root),
    "bound_ecmi": ("losses", lambda error, mean, root: root),
    "bound_loss_difference": ("difference", lambda error, mean, root: root),
    "bound_single_loss": ("single", lambda error, mean, root: 2 * root),
    "bound_binary_kl": ("losses", lambda error, mean, root: binary_kl_bound(error, mean)),
    "bound_fast_rate": ("single", lambda error, mean, root: fast_rate_bound(error, mean)),
    "bound_binary_js": ("single", lambda error, mean, root: binary_js_bound(error, mean)),
}


def obstacle(facts: Facts) -> str | None:
    return all_of(
        None if facts.task == "classification" else _NO_CLASSES,
        None if facts.supersample else _NO_PAIRS,
        _FEW if facts.seeds < _MIN_SEEDS else None,
    )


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
    note = join_notes("Uses held-out data.", _ONE if len(groups) == 1 else None)
    # A bound is vacuous once it allows the test error of a random guess. The usual limit of 1
    # would not do, since two of the bounds never pass it.
    chance = record.facts.chance_error
    for name, (variable, bound) in _BOUNDS.items():
        information = np.array([each[variable] for each in found])
        by_group = [bound(e, *each[0]) for e, each in zip(errors, information, strict=True)]
        pooled = information.mean(0)
        p = float(np.mean(pooled[:, 0] >= pooled[0, 0] - 1e-12))
        mean = bound(error, *pooled[0])
        at_null = f"The information does not exceed that of shuffled masks (p = {p:.2f})."
        result = Result(
            name,
            np.select(groups, by_group, np.nan),
            mean=mean,
            stderr=mean_and_stderr(np.array(by_group))[1] if len(groups) > 1 else np.nan,
            null=bound(error, *pooled[1:].mean(0)),
            status=Status.AT_NULL if p > _LEVEL else Status.OK,
            note=join_notes(at_null if p > _LEVEL else None, note),
            undefined=_FEW,
            p_value=p,
            vacuous=bool(error + mean >= chance),
        )
        results.append(result)
    return results


def _supersample(
    probe: Mapping[str, Array], seeds: Array, shuffles: int, generator: np.random.Generator
) -> tuple[float, dict[str, Array]]:
    """The training error, and ⟨I⟩ and ⟨√(2I)⟩ of each variable, as (1 + shuffles, 2).

    The first row is for the true membership bits of `seeds`, and the others for shuffled ones.
    """
    predictions = probe["predictions"][seeds].astype(np.int64)
    membership = probe["membership"][seeds]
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


_SYMBOLS = {
    "mean_i": "the mean over the pairs of examples, and over the supersamples",
    "U": "the bit that says which example of a pair a seed trained on",
    "I_predictions": "the mutual information, over seeds, between `U` and the pair's predictions",
    "I_errors": "the mutual information, over seeds, between `U` and the pair's two 0-1 losses",
    "I_difference": (
        "the mutual information, over seeds, between `U` and the two 0-1 losses' difference"
    ),
    "I_single": (
        "the mutual information, over seeds, between `U` and one example's 0-1 loss. Both examples "
        "of a pair count"
    ),
    "e": "the mean training error",
    "r": "a possible true error, up to 1",
    "js": "the Jensen-Shannon divergence between two coins, from their chances of heads",
    "min_c": "the least value over `0 < c < (log 2)/2`",
    "c": "a free constant",
}


def _bound(name: str, formula: str, source: str, read_from: str, headline: bool = False) -> Measure:
    return Measure(
        name,
        formula,
        source,
        "error",
        held_out=True,
        headline=headline,
        pooled=True,
        meaning=f"An estimated upper bound on the expected error gap, from {read_from}.",
        symbols=_SYMBOLS,
    )


_HELLSTROM, _WANG = "Hellström and Durisi 2022", "Wang and Mao 2023"
_TELLS = "of which examples were trained on"
_SMALL = "in a form that is tighter at a small training error"

FAMILY = Family(
    "supersample",
    (
        _bound(
            "bound_fcmi",
            "mean_i √(2·I_predictions)",
            "Harutyunyan et al. 2021",
            f"what the predictions tell {_TELLS}",
        ),
        _bound(
            "bound_ecmi",
            "mean_i √(2·I_errors)",
            _HELLSTROM,
            f"what the errors tell {_TELLS}",
            headline=True,
        ),
        _bound(
            "bound_loss_difference",
            "mean_i √(2·I_difference)",
            _WANG,
            f"what differences of errors tell {_TELLS}",
        ),
        _bound(
            "bound_single_loss",
            "2·mean_i √(2·I_single)",
            _WANG,
            f"what single errors tell {_TELLS}",
        ),
        _bound(
            "bound_binary_kl",
            "max{r: kl(e ‖ (e + r)/2) ≤ mean_i I_errors} − e",
            _HELLSTROM,
            f"what the errors tell {_TELLS}, {_SMALL}",
        ),
        _bound(
            "bound_fast_rate",
            "min_c ((−log(2 − exp(2·c))/(2·c) − 1)·e + mean_i I_single/c)",
            _WANG,
            f"what single errors tell {_TELLS}, {_SMALL}",
        ),
        _bound(
            "bound_binary_js",
            "max{r: js(e, r) ≤ mean_i I_single} − e",
            "Dong et al. 2025, Theorem 3.6",
            f"what single errors tell {_TELLS}, by a Jensen-Shannon divergence",
            headline=True,
        ),
    ),
    probes=lambda facts: ("pair_predictions",),
    compute=compute,
    obstacle=obstacle,
    probe_settings={"pair_predictions": None},
    main=("bound_binary_js",),
)
