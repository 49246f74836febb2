"""What several families use: a measure, a term of their bounds, or a way to read a probe."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..estimators.certificates import allowing_for_repeats
from ..record import Facts, Record, Unavailable
from ..results import (
    DIVERGED,
    PUBLISHED,
    Measure,
    Result,
    join_notes,
    mean_and_stderr,
    where_available,
)
from ..status import Status
from .gap import splits_tested

DZIUGAITE = "Dziugaite et al. 2020"
# `information` and `flatness` both report it.
HESSIAN_TRACE = Measure(
    "hessian_trace",
    "tr H",
    "Hutchinson 1990; Dong et al. 2023",
    held_out=True,
    loss_units=True,
    meaning="The total curvature of the test loss at the trained weights, from random directions.",
    published="tr H_clean",
    symbols={
        "H": "the Hessian of the mean test loss, with test labels as noisy as the training labels",
        "H_clean": "the Hessian of the mean test loss with the clean labels",
    },
)
NO_RANGE = "The losses seen in training have no range, so R is unknown. Train for more steps."
_NO_TEST_LOSSES = (
    "R needs the range of the test losses, and the run was recorded before that was kept. "
    "Repeat its command to add it."
)


def obstacles_of(probe: Mapping[str, Array]) -> dict[str, str]:
    """For each property that a measure may need, why the net lacks it, or "" if it has it."""
    prefix = "shared.obstacle."
    names = [name for name in probe if name.startswith(prefix)]
    return {name.removeprefix(prefix): probe[name].tobytes().decode() for name in names}


def unmet(needs: str, obstacles: Mapping[str, str]) -> str:
    """The reasons for all of the space-separated `needs` that are not met, or ""."""
    return join_notes(*(obstacles[need] for need in needs.split()))


def where_measured(result: Result, measured: Array, note: str = DIVERGED) -> Result:
    """`result` for the (seeds,) `measured`. The others blew up, by default after training."""
    if not measured.any():
        return Result(result.measure, None, result.variant, status=Status.DIVERGED, note=note)
    if result.values is None:
        return result
    values = np.where(measured, result.values.T, np.nan).T
    return replace(result, values=values, diverged=~measured, diverged_note=note)


def without_diverged_twins(result: Result, measured: Array) -> Result:
    return where_measured(result, measured, "The twin's training blew up. Lower optimizer.lr.")


def needs_classes(facts: Facts) -> str | None:
    if facts.task == "classification":
        return None
    return "A certificate bounds the share of wrong classes, so it needs a classification task."


def certificate(
    name: str,
    limit: Callable[[Array], Array],
    repeats: Array,
    test_error: Array,
    delta: float,
    read: str,
    subject: str = "True error",
) -> Result:
    """A certificate, with a note that says in words what it certifies and which data it `read`.

    `limit` maps each seed's δ to its limit. `repeats` is (seeds, 2): the examples that share their
    input with another, and all examples.
    """
    values = allowing_for_repeats(limit, repeats[:, 0], repeats[:, 1], delta)
    if not (valid := np.isfinite(values)).any():
        return Result(name, values)
    mean = values[valid].mean()
    digits = 2 if mean < 0.05 else 1
    shown = np.ceil(mean * 10 ** (2 + digits)) / 10 ** (2 + digits)
    claim = (
        f"{subject} at most {shown:.{digits}%}, with {100 * (1 - delta):.10g}% "
        f"confidence, {read}. Measured: {test_error[valid].mean():.{digits}%}."
    )
    means = "Both are means over seeds, each with its own certificate." if valid.sum() > 1 else ""
    repeated, total = repeats[valid].max(0).astype(int)
    copies = (
        f"Up to {repeated:,} of {total:,} examples share their input with another, and count as "
        "errors. If they are copies and not independent draws, remove them."
    )
    return Result(name, values, note=join_notes(claim, means, copies if repeated else None))


def hessian_trace_results(record: Record) -> list[Result]:
    """`standard` reads the test labels noised as in training, and `published` the clean ones."""
    splits = splits_tested(record.facts)
    return where_available(
        lambda: [_hessian_trace(record.probes["hessian"][split], v) for v, split in splits.items()],
        [HESSIAN_TRACE.name],
        *splits,
    )


def _hessian_trace(draws: Array, variant: str) -> Result:
    """The mean of (seeds, vectors) draws of vᵀHv."""
    finite = np.isfinite(draws.sum(1))
    traces, errors = mean_and_stderr(np.where(finite[:, None], draws, np.nan).T)
    # The spread between seeds holds the Hutchinson error already, but few seeds can understate it.
    hutchinson = np.linalg.norm(errors[finite]) / finite.sum() if finite.any() else np.nan
    stderr = float(np.fmax(mean_and_stderr(traces)[1], hutchinson))
    return Result(HESSIAN_TRACE.name, traces, variant, stderr=stderr)


def stopping_information(facts: Facts) -> float:
    """What the epoch at which `train.stop_loss` ends training can reveal of the data, in nats."""
    return 0.0 if facts.stop_loss is None else np.log(facts.epochs)


def subgaussian_r(record: Record, steps: Array, variant: str) -> Array:
    """(seeds, points): each seed's subgaussian constant R, from the losses seen until `steps`.

    A variable that lies in an interval is subgaussian with half its length (Hoeffding's lemma).
    """
    lowest, highest = loss_range(record, steps, variant)
    return (highest - lowest) / 2


def loss_range(record: Record, steps: Array, variant: str) -> tuple[Array, Array]:
    """The lowest and the highest losses until each of `steps`, (seeds, points).

    Theorem 1 of Dong et al. is about the loss of one fresh example, so `standard` takes single
    examples, held-out ones among them. The paper takes the means of training batches. Where the
    steps have another loss or other inputs than the gap, `standard` leaves their losses out.
    """
    facts, batches, kind = record.facts, record.probes["loss_range"], int(variant == PUBLISHED)
    bins = np.searchsorted(batches["shared.edges"][1:-1], steps)
    ends = []
    for name, extreme in (("lowest", np.minimum), ("highest", np.maximum)):
        end = extreme.accumulate(batches[name][..., kind], 1)[:, bins]
        if variant != PUBLISHED:
            sets = record.probes["gap"]
            if f"test_loss_{name}" not in sets:
                raise Unavailable(Status.NOT_APPLICABLE, _NO_TEST_LOSSES)
            both = extreme(sets[f"train_loss_{name}"], sets[f"test_loss_{name}"])
            points = np.searchsorted(sets["shared.steps"][:-1], steps)
            plain = extreme.accumulate(both, 1)[:, points]
            altered = facts.label_smoothing or facts.mixup or facts.augment or facts.dropout
            end = plain if altered else extreme(end, plain)
        ends.append(end)
    return ends[0], ends[1]
