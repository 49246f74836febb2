"""The true generalization gaps, which every run measures."""

from dataclasses import dataclass, replace
from functools import partial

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


_of_training = partial(Measure, source="definition")
_of_test = partial(_of_training, held_out=True)
_of_test_loss = partial(_of_test, loss_units=True)
_LARGEST = "the largest loss_gap at the recorded points of training"

FAMILY = Family(
    "gap",
    (
        _of_training("train_loss", "mean loss on the labels that were trained on", loss_units=True),
        _of_test_loss("test_loss", "mean loss on the test set"),
        _of_test_loss("loss_gap", "test_loss − train_loss", label="loss gap"),
        _of_test_loss(LARGEST_GAP, _LARGEST, source="Tan et al., Section 4"),
        _of_training("train_error", "share of training examples misclassified"),
        _of_test("test_error", "share of test examples misclassified", label="test error"),
        _of_test("error_gap", "test_error − train_error", label="error gap"),
        _of_training(BASELINE, "1/√n, what knowing n alone earns"),
        _of_training("epochs_trained", "epochs until train.stop_loss or the cap"),
    ),
    probes=lambda facts: ("gap",),
    compute=compute,
    probe_settings={"gap": GapSettings, "snapshots": SnapshotSettings},
    omitted=_omitted,
)
