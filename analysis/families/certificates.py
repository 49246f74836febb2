"""Certificates of the trained network's true error, from a test set or from a twin.

The twin is the same seed trained without a fold of its training set. Its errors on the fold bound
its own true error, and the two networks' disagreements on unlabelled inputs bound how much worse
the trained network can be (Bazinet, Zantedeschi and Germain 2026, "Bound to Disagree").

Copies of an input are not independent draws. So each count is made twice, over all examples and
over distinct inputs, and the larger of the two limits is taken. Such arrays are (seeds, 2).
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..estimators.certificates import binomial_limit
from ..ranges import MAX_COUNT, Range
from ..record import Facts, Record
from ..results import CommonSettings, Family, Measure, Result, not_applicable, where_available
from .shared import REPEATS, certificate, needs_classes, without_diverged_twins

# With fewer examples, even a classifier that makes no error could not be certified below 25%.
FEWEST_EXAMPLES = 10
_OF_TWIN = ("risk_twin", "twin_fold_error", "twin_disagreement")
_SMALL_FOLD = (
    f"The training set is too small to spare a fold of {FEWEST_EXAMPLES} distinct inputs. Raise "
    "data.n_train."
)
_SMALL_TEST = (
    f"The test set has fewer than {FEWEST_EXAMPLES} distinct inputs, too few to certify anything. "
    "Raise data.n_test or data.test_fraction."
)


@dataclass
class TwinSettings:
    fold: Annotated[int, Range(FEWEST_EXAMPLES, MAX_COUNT)] | None = None

    def fold_size(self, n_train: int) -> int:
        """By default 1.7·n^⅔, which balances the fold's limit against the twin's loss of data."""
        return self.fold or min(round(1.7 * n_train ** (2 / 3)), n_train // 3)


def obstacle(facts: Facts) -> str | None:
    return needs_classes(facts) or (_SMALL_TEST if facts.n_test < FEWEST_EXAMPLES else None)


def probes(facts: Facts) -> tuple[str, ...]:
    return ("holdout", "twin") if facts.n_train >= 3 * FEWEST_EXAMPLES else ("holdout",)


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    probe = record.probes["holdout"]
    if (probe["sizes"] < FEWEST_EXAMPLES).any():
        return [not_applicable(name, _SMALL_TEST) for name in ("risk_holdout", *_OF_TWIN)]
    errors, sizes = probe["errors"], probe["sizes"]
    test_error = errors[:, 0] / sizes[:, 0]
    holdout = Result("risk_holdout", _limit(errors, sizes, settings.delta), note=_repeats(sizes))
    return [
        certificate(holdout, settings, "from the test labels", test_error),
        *where_available(lambda: _of_twin(record, settings, test_error), _OF_TWIN),
    ]


def _of_twin(record: Record, settings: CommonSettings, test_error: Array) -> list[Result]:
    """R(f) ≤ Bin(the twin's errors on its fold, δ/2) + Bin(disagreements on test inputs, δ/2)"""
    if "twin" not in probes(record.facts):
        return [not_applicable(name, _SMALL_FOLD) for name in _OF_TWIN]
    network, twin = record.probes["holdout"], record.probes["twin"]
    differs = network["predictions"] != twin["predictions"]
    disagreements = np.stack([differs.sum(1), differs[:, twin["shared.distinct"]].sum(1)], 1)
    terms = (twin["errors"], twin["sizes"]), (disagreements, network["sizes"])
    risk = np.minimum(1, sum(_limit(*term, settings.delta / 2) for term in terms))
    rates = [counts[:, 0] / sizes[:, 0] for counts, sizes in terms]
    large = twin["sizes"][:, 1] >= FEWEST_EXAMPLES
    bound, *parts = (
        without_diverged_twins(
            Result(name, np.where(large, values, np.nan), undefined=_SMALL_FOLD), twin["measured"]
        )
        for name, values in zip(_OF_TWIN, (risk, *rates), strict=True)
    )
    note = REPEATS if twin["repeats"].any() else _repeats(network["sizes"])
    bound = replace(bound, note=bound.note or note)
    return [certificate(bound, settings, "without test labels", test_error), *parts]


def _limit(counts: Array, sizes: Array, delta: float) -> Array:
    return binomial_limit(counts, sizes, delta).max(1)


def _repeats(sizes: Array) -> str:
    return REPEATS if (sizes[:, 1] < sizes[:, 0]).any() else ""


_BAZINET = "after Bazinet et al. 2026"
FAMILY = Family(
    "certificates",
    (
        Measure(
            "risk_holdout",
            "Bin(test errors, δ), the exact binomial upper limit",
            "Langford 2005",
            bounds="risk",
            held_out=True,
            label="hold-out certificate",
            headline=True,
        ),
        Measure(
            "risk_twin",
            "Bin(twin's errors on its fold, δ/2) + Bin(disagreements on test inputs, δ/2)",
            _BAZINET,
            bounds="risk",
            held_out=True,
            label="twin certificate",
            headline=True,
        ),
        Measure(
            "twin_fold_error", "the twin's error on the fold that it lacks", _BAZINET, held_out=True
        ),
        Measure(
            "twin_disagreement",
            "share of test inputs on which the network and its twin differ",
            _BAZINET,
            held_out=True,
        ),
    ),
    probes=probes,
    compute=compute,
    obstacle=obstacle,
    probe_settings={"holdout": None, "twin": TwinSettings},
)
