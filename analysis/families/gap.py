"""The true generalization gaps, which every run measures."""

import numpy as np

from ..record import Record
from ..results import BASELINE, PUBLISHED, STANDARD, Family, Measure, Result
from ..settings import AnalysisSettings

_DEFINITION = "definition"


def compute(record: Record, settings: AnalysisSettings) -> list[Result]:
    facts, probe = record.facts, record.probes["gap"]
    steps = probe["shared.steps"]
    tests = {STANDARD: "test"} | ({PUBLISHED: "clean_test"} if facts.label_noise else {})
    results = []
    for kind in ("loss", "error") if facts.task == "classification" else ("loss",):
        train = probe[f"train_{kind}"]
        results.append(Result(f"train_{kind}", train, steps=steps))
        for variant, split in tests.items():
            test = probe[f"{split}_{kind}"]
            note = _shared_error(record, kind) if variant == STANDARD else ""
            results.append(Result(f"test_{kind}", test, variant, steps, note=note))
            results.append(Result(f"{kind}_gap", test - train, variant, steps, note=note))
    results.append(Result(BASELINE, np.full(len(record.seeds), facts.n_train**-0.5)))
    if facts.stop_loss is not None:
        results.append(Result("epochs_trained", record.steps / facts.steps_per_epoch))
    return results


def _shared_error(record: Record, kind: str) -> str:
    """More seeds do not average out the luck of the test set, since they all use the same one."""
    probe, count = record.probes["gap"], record.facts.n_test
    error = probe["test_error"][:, -1] if kind == "error" else None
    spread = probe["test_loss_deviation"][:, -1] if error is None else np.sqrt(error * (1 - error))
    return (
        f"All seeds share the {count:,} test examples, whose sampling error of up to "
        f"{spread.mean() / np.sqrt(count):.2g} is not in stderr."
    )


FAMILY = Family(
    "gap",
    (
        Measure("train_loss", "mean loss on the labels that were trained on", _DEFINITION),
        Measure("test_loss", "mean loss on the test set", _DEFINITION, held_out=True),
        Measure("loss_gap", "test_loss − train_loss", _DEFINITION, held_out=True),
        Measure("train_error", "share of training examples misclassified", _DEFINITION),
        Measure("test_error", "share of test examples misclassified", _DEFINITION, held_out=True),
        Measure("error_gap", "test_error − train_error", _DEFINITION, held_out=True),
        Measure(BASELINE, "1/√n, what knowing n alone earns", _DEFINITION),
        Measure("epochs_trained", "epochs until train.stop_loss or the cap", _DEFINITION),
    ),
    probes=lambda facts: ("gap",),
    compute=compute,
)
