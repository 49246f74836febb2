"""The true generalization gaps, which every run measures."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..ranges import Steps
from ..record import Facts, Record
from ..results import (
    BASELINE,
    LARGEST_GAP,
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Measure,
    Result,
)
from ..sampling_error import errors_beyond_seeds


@dataclass
class GapSettings:
    points: Steps = 11


@dataclass
class SnapshotSettings:
    points: Steps | None = None

    @property
    def requested(self) -> bool:
        """No measure reads the snapshots, so a run takes them only if `points` is given."""
        return self.points is not None


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    facts, probe = record.facts, record.probes["gap"]
    steps = probe["shared.steps"]
    results = []
    for kind in ("loss", "error") if facts.task == "classification" else ("loss",):
        train = probe[f"train_{kind}"]
        for variant, split in splits_tested(facts).items():
            test, shared = probe[f"{split}_{kind}"], errors_beyond_seeds(record, kind, split)
            if variant == STANDARD:
                results += [Result(f"train_{kind}", train, steps=steps, shared_error=shared.train)]
            results += [
                Result(f"test_{kind}", test, variant, steps, shared_error=shared.test),
                Result(f"{kind}_gap", test - train, variant, steps, shared_error=shared.gap),
            ]
    results += [_largest(result) for result in results if result.measure == "loss_gap"]
    results.append(Result(BASELINE, np.full(len(record.seeds), facts.n_train**-0.5)))
    if facts.stop_loss is not None:
        results.append(Result("epochs_trained", record.steps / facts.steps_per_epoch))
    return results


def splits_tested(facts: Facts) -> dict[str, str]:
    """The split that each variant tests on. Only label noise makes `clean_test` differ."""
    return {STANDARD: "test"} | ({PUBLISHED: "clean_test"} if facts.label_noise else {})


def _largest(gap: Result) -> Result:
    """Each seed's largest gap so far. Its shared error is that of the points of those maxima."""
    assert gap.values is not None
    largest = np.maximum.accumulate(gap.values, 1)
    places = np.maximum.accumulate((gap.values == largest) * np.arange(largest.shape[1]), 1)
    shared = np.asarray(gap.shared_error)[places].mean(0)
    return replace(gap, measure=LARGEST_GAP, values=largest, shared_error=shared)


def _omitted(facts: Facts) -> list[str]:
    errors = [] if facts.task == "classification" else ["train_error", "test_error", "error_gap"]
    return [*errors, "epochs_trained"] if facts.stop_loss is None else errors


_SYMBOLS = {
    "mean_train": "the mean over the training examples, with the labels that were trained on",
    "mean_test": "the mean over the test examples, with labels as noisy as the training labels",
    "mean_clean": "the mean over the test examples, with their clean labels",
    "e": "1 if an example's predicted class is not its label, and 0 if it is",
    "max_t": "the largest value at the probes.gap.points recorded points of training",
    "T": "the number of steps that a seed took",
    "T_epoch": "the number of steps in an epoch",
}
_of_training = partial(Measure, source="definition", symbols=_SYMBOLS)


def _of_test(name: str, formula: str, meaning: str, **more: Any) -> Measure:
    """Its published variant, which only label noise brings, reads the clean test labels."""
    clean = formula.replace("mean_test", "mean_clean")
    return _of_training(name, formula, held_out=True, meaning=meaning, published=clean, **more)


_LOSS_GAP = "mean_test ℓ − mean_train ℓ"

FAMILY = Family(
    "gap",
    (
        _of_training(
            "train_loss",
            "mean_train ℓ",
            loss_units=True,
            meaning="The mean loss on the examples that the network was trained on.",
        ),
        _of_test(
            "test_loss",
            "mean_test ℓ",
            "The mean loss on examples that the network was not trained on.",
            loss_units=True,
        ),
        _of_test(
            "loss_gap",
            _LOSS_GAP,
            "How much higher the loss is on new examples than on the training set.",
            loss_units=True,
        ),
        _of_test(
            LARGEST_GAP,
            f"max_t ({_LOSS_GAP})",
            "The largest loss gap along training, which is what bound_fbm bounds.",
            loss_units=True,
            source="Tan et al., Section 4",
        ),
        _of_training(
            "train_error",
            "mean_train e",
            meaning="The share of the training examples that the network gets wrong.",
        ),
        _of_test(
            "test_error", "mean_test e", "The share of new examples that the network gets wrong."
        ),
        _of_test(
            "error_gap",
            "mean_test e − mean_train e",
            "How much more often the network errs on new examples than on the training set.",
        ),
        _of_training(
            BASELINE,
            "1/√n",
            meaning="What knowing only the training set's size earns, for other measures to beat.",
        ),
        _of_training(
            "epochs_trained",
            "T/T_epoch",
            meaning="The epochs that training took to reach train.stop_loss, or train.epochs.",
        ),
    ),
    probes=lambda facts: ("gap",),
    compute=compute,
    probe_settings={"gap": GapSettings, "snapshots": SnapshotSettings},
    omitted=_omitted,
)
