"""The part of a loss's or a gap's standard error that more seeds do not average out.

The mean of K seeds' values has the variance E s²/K + C, where s² is their sample variance and C is
the mean covariance of two different seeds. Seeds covary through the examples that they share. To
first order a value is a·(mean over the test set) + b·(mean over the training set) of what each
example does to all seeds alike, scaled to unit variance. So, with m test and n training examples,

    C = a²·|T∩T'|/m² + b²·|S∩S'|/n² + 2ab·|T∩S'|/(mn),

for two seeds' test sets T, T' and training sets S, S'. When seeds draw from a pool of N and share
a test set, that is a²/m + b²/N. The last term is for seeds that split one data set anew.

Let σ_test and σ_train be the deviations over examples of what two seeds' losses have in common.
A hard training example raises the training loss by σ_train. As far as the net fits it, it also
lowers the loss of test examples like it. That is taken to be σ_fit = max(σ_test − σ_train, 0),
which is 0 for a net that does not overfit and σ_test for one that interpolates. Then (a, b) is
(0, σ_train) for the training loss, (σ_test, −σ_fit) for the test loss, and their difference for
the gap. `benchmarks/calibration.py` checks this against the scatter over fresh data.
"""

from dataclasses import dataclass

import numpy as np

from .arrays import Array
from .record import Record
from .results import mean_and_stderr

# The pools of the built-in data sets, for the records that hold no keys of their examples.
_POOLS = {"digits": 1_297, "synthetic": 100_000, "svhn": 70_000}
_POOLS |= {"mnist": 60_000, "fashion_mnist": 60_000, "cifar10": 50_000, "cifar100": 50_000}
# The variance that the examples' losses imply is trusted as much as this many seeds' variance.
_WORTH_IN_SEEDS = 3


@dataclass(frozen=True)
class SharedErrors:
    """The shared standard errors of one kind of loss, each (points,)."""

    train: Array
    test: Array
    gap: Array


@dataclass(frozen=True)
class Overlaps:
    """The share of a seed's examples that another seed has too, on average over pairs of seeds.

    `crossed` is the share of its test examples that the other trains on.
    """

    train: float = 1.0
    test: float = 1.0
    crossed: float = 0.0


def shared_errors(record: Record, kind: str, split: str = "test") -> SharedErrors:
    """Of the `loss` or the `error`, tested on the split `test` or `clean_test`.

    With one seed, whose scatter is unknown, this is all of the error that comes from its data.
    """
    return _data_errors(record, kind, split, overlaps_of(record))


def errors_beyond_seeds(record: Record, kind: str, split: str) -> SharedErrors:
    """The shared errors, and more where a few seeds agree by chance.

    Each seed's examples alone imply some variance between seeds. If the seeds' sample variance is
    below that, a share of the difference is added, which shrinks as the seeds grow in number.
    """
    shared, seeds = shared_errors(record, kind, split), len(record.seeds)
    alone, probe = _data_errors(record, kind, split, None), record.probes["gap"]
    train, test = probe[f"train_{kind}"], probe[f"{split}_{kind}"]
    weight = _WORTH_IN_SEEDS / (_WORTH_IN_SEEDS + seeds - 1)

    def widened(common: Array, whole: Array, values: Array) -> Array:
        lacking = (whole**2 - common**2) / seeds - mean_and_stderr(values)[1] ** 2
        return np.sqrt(common**2 + weight * np.fmax(lacking, 0))

    return SharedErrors(
        widened(shared.train, alone.train, train),
        widened(shared.test, alone.test, test),
        widened(shared.gap, alone.gap, test - train),
    )


def _data_errors(record: Record, kind: str, split: str, between: Overlaps | None) -> SharedErrors:
    """The error that seeds with the overlaps `between` share, or with None all of one seed's."""
    m, n, overlaps = record.facts.n_test, record.facts.n_train, between or Overlaps()

    def common(of: str, like: str) -> Array:
        deviations = deviations_of(record, kind, of)
        share = _correlation(record, kind, like, overlaps.test) if between else 1.0
        return np.sqrt(share * _pair_mean(deviations[..., None]))

    def error(a: Array | float, b: Array) -> Array:
        both = a**2 * overlaps.test / m + b**2 * overlaps.train / n
        return np.sqrt(np.maximum(both + 2 * a * b * overlaps.crossed / n, 0))

    train, test = common("train", "test"), common(split, split)
    fit = np.maximum(common("test", "test") - train, 0)
    if kind == "error":  # no mistake on m examples does not make the rate 0: Laplace's rule
        test = np.maximum(test, np.sqrt(m + 1) / (m + 2))
    return SharedErrors(error(0.0, train), error(test, -fit), error(test, -fit - train))


def deviations_of(record: Record, kind: str, split: str) -> Array:
    """(seeds, points) standard deviations of single examples' losses or errors."""
    probe = record.probes["gap"]
    mean = probe[f"{split}_{kind}"]
    if kind == "error":
        return np.sqrt(mean * (1 - mean))
    if f"{split}_loss_deviation" in probe:
        return probe[f"{split}_loss_deviation"]
    # Version 1 has the test set's alone. A rare loss's variance is in proportion to its mean.
    tested = probe["test_loss"]
    ratio = np.divide(mean, tested, out=np.ones_like(mean), where=(mean >= 0) & (tested > 0))
    return probe["test_loss_deviation"] * np.sqrt(ratio)


def overlaps_of(record: Record) -> Overlaps:
    """Where the record cannot tell, the most that its seeds can have shared."""
    probe, facts = record.probes["gap"], record.facts
    if len(record.seeds) == 1:
        return Overlaps()
    if "train_labels" in probe:
        train, test = probe["train_examples"], probe["test_examples"]
        # Random augmentation gives one training set new inputs in each loop, but no new labels.
        of_train = max(_overlap(train, train), _equal_share(probe["train_labels"]))
        return Overlaps(of_train, _overlap(test, test), _overlap(test, train))
    if facts.supersample:
        return Overlaps(train=0.5)
    return Overlaps(train=facts.n_train / _POOLS.get(record.data, facts.n_train))


def _overlap(first: Array, second: Array) -> float:
    """The share of a seed's `first` set that lies in another seed's `second` set.

    Each is (seeds, keys) and holds the sets' smallest keys in order. Up to the lowest key at which
    any of them ends they are all complete, so the keys below it are a fair sample.
    """
    ours = first[first <= min(first[:, -1].min(), second[:, -1].min())]
    if not len(ours):
        return 0.0
    theirs = np.sort(second, None)
    holders = theirs.searchsorted(ours, "right") - theirs.searchsorted(ours)
    return float(holders.mean() - (first is second)) / (len(first) - 1)


def _equal_share(values: Array) -> float:
    """The share of the pairs of seeds whose (seeds,) values are equal."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / (len(values) * (len(values) - 1))


def _correlation(record: Record, kind: str, split: str, overlap: float) -> Array:
    """(points,) how two seeds' losses correlate over the test examples that both have.

    It is 1, the most that it can be, where the record cannot tell.
    """
    probe, deviations = record.probes["gap"], deviations_of(record, kind, split)
    if len(deviations) == 1 or f"{split}_{kind}_sketch" not in probe:
        return np.ones(deviations.shape[1])
    covariance = _pair_mean(deviations[..., None] * probe[f"{split}_{kind}_sketch"])
    most = overlap * _pair_mean(deviations[..., None])
    return np.divide(covariance, most, out=np.ones_like(most), where=most > 0).clip(0, 1)


def _pair_mean(vectors: Array) -> Array:
    """(points,) mean products of two different seeds' (seeds, points, length) vectors.

    Seeds that are not finite are left out, and a lone seed is paired with itself.
    """
    finite = np.asarray(np.isfinite(vectors).all(2))
    vectors, count = np.where(finite[..., None], vectors, 0), finite.sum(0)
    products = np.einsum("spl,spl->p", vectors[1:], vectors.cumsum(0)[:-1])
    pairs = np.maximum(count * (count - 1) / 2, 1)
    return np.where(count > 1, products / pairs, np.square(vectors).sum((0, 2)))
