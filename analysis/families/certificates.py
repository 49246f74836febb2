"""Certificates of the trained network's true error, from a test set or from a twin.

The twin is the same seed trained without a fold of its training set. Its errors on the fold bound
its own true error, and the two networks' disagreements on unlabelled inputs bound how much worse
the trained network can be (Bazinet, Zantedeschi and Germain 2026, "Bound to Disagree").

Copies of an input are not independent draws. So each count is made twice, over all examples and
over distinct inputs, and the larger of the two limits is taken. Such arrays are (seeds, 2).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..coverage import all_of
from ..estimators.certificates import binomial_limit
from ..ranges import MAX_COUNT, Range
from ..record import Facts, Record
from ..results import CommonSettings, Family, Measure, Result, not_applicable, where_available
from .shared import certificate, needs_classes, without_diverged_twins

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
    return all_of(needs_classes(facts), _SMALL_TEST if facts.n_test < FEWEST_EXAMPLES else None)


def probes(facts: Facts) -> tuple[str, ...]:
    return ("holdout", "twin") if facts.n_train >= 3 * FEWEST_EXAMPLES else ("holdout",)


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    probe = record.probes["holdout"]
    if (probe["sizes"] < FEWEST_EXAMPLES).any():
        return [not_applicable(name, _SMALL_TEST) for name in ("risk_holdout", *_OF_TWIN)]
    errors, sizes = probe["errors"], probe["sizes"]
    test_error = errors[:, 0] / sizes[:, 0]
    limit, read = partial(_limit, errors, sizes), "from the test labels"
    return [
        certificate("risk_holdout", limit, probe["repeats"], test_error, settings.delta, read),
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
    large = twin["sizes"][:, 1] >= FEWEST_EXAMPLES

    def limit(delta: Array) -> Array:
        both = np.minimum(1, sum(_limit(*term, delta / 2) for term in terms))
        return np.where(large & twin["measured"], both, np.nan)

    read = "without test labels"
    results = [
        certificate("risk_twin", limit, network["repeats"], test_error, settings.delta, read)
    ]
    for name, (counts, sizes) in zip(_OF_TWIN[1:], terms, strict=True):
        results.append(Result(name, np.where(large, counts[:, 0] / sizes[:, 0], np.nan)))
    return [
        without_diverged_twins(replace(result, undefined=_SMALL_FOLD), twin["measured"])
        for result in results
    ]


def _limit(counts: Array, sizes: Array, delta: Array) -> Array:
    return binomial_limit(counts, sizes, delta[:, None]).max(1)


_SYMBOLS = {
    "Bin": (
        "the exact binomial upper limit, from a count of errors, a count of examples and a chance "
        "of failure. Examples that share their input with another count as errors"
    ),
    "k": "the number of test examples that the network gets wrong",
    "k_fold": (
        "the twin's errors on the fold. The twin is the same seed, trained without that fold of "
        "its training set"
    ),
    "m_fold": "the number of examples in the fold",
    "k_differ": (
        "the number of test inputs on which the network differs from its twin, the same seed "
        "trained without a fold of its training set"
    ),
}
_twin_measure = partial(
    Measure, source="after Bazinet et al. 2026", held_out=True, symbols=_SYMBOLS
)
FAMILY = Family(
    "certificates",
    (
        Measure(
            "risk_holdout",
            "Bin(k, m, δ)",
            "Langford 2005",
            bounds="risk",
            held_out=True,
            headline=True,
            meaning="An upper confidence limit on the true error, from the test labels.",
            symbols=_SYMBOLS,
        ),
        _twin_measure(
            "risk_twin",
            "min(1, Bin(k_fold, m_fold, δ/2) + Bin(k_differ, m, δ/2))",
            bounds="risk",
            headline=True,
            meaning="An upper confidence limit on the true error that needs no test labels.",
        ),
        _twin_measure(
            "twin_fold_error",
            "k_fold/m_fold",
            meaning="The error of a twin network on the training examples that it was denied.",
        ),
        _twin_measure(
            "twin_disagreement",
            "k_differ/m",
            meaning="How often the network and its twin predict different classes on test inputs.",
        ),
    ),
    probes=probes,
    compute=compute,
    obstacle=obstacle,
    probe_settings={"holdout": None, "twin": TwinSettings},
)
