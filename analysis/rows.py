"""A run's results as rows of the tables, each number with its status and note."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array
from .results import DIVERGED, STANDARD, VACUOUS_NOTE, Measure, Result, join_notes
from .run_results import RunInput, results_of
from .status import Status

_NAME = ["measure", "variant"]
SUMMARY = [*_NAME, "mean", "stderr", "seeds", "null", "status", "note"]
SEEDS = ["seed", *_NAME, "value", "status", "note", "n_test", "held_out", "reached_stop", "bounds"]
CURVES = [*_NAME, "step", "epoch", "mean", "stderr", "status"]

_IN_TRAINING = "The seed's loss or weights blew up in training."
_NOT_FINITE = "The value is not finite."

# Some rows of a table, column by column. A column is an array, or one value for all the rows.
Block = list[Any]


@dataclass(frozen=True)
class Rows:
    """One measure and variant of one run, in the columns `SUMMARY`, `SEEDS` and `CURVES`."""

    summary: Block
    seeds: Block | None = None
    curves: Block | None = None


def rows_of(run: RunInput) -> list[Rows]:
    results = results_of(run)
    # A model that came already trained has no untrained loss to compare with.
    limits = _vacuous_above(results if run.record.facts.steps else [])
    return [_rows(run, measure, result, limits) for measure, result in results]


def failure_rows(reason: str) -> list[Rows]:
    """A run with no record, as one row, so that it is not silently absent."""
    return [Rows(["loss_gap", STANDARD, np.nan, np.nan, 0, np.nan, str(Status.FAILED), reason])]


def _rows(run: RunInput, measure: Measure, result: Result, limits: Mapping[str, float]) -> Rows:
    facts, kept = run.record.facts, run.record.kept
    name = [result.measure, result.variant]
    values, statuses, notes = _by_seed(result, kept)
    count = int(np.isfinite(values).sum())
    status, note, mean, stderr, curve = str(result.status), result.note, np.nan, np.nan, None
    if result.values is not None:
        note = join_notes(note, _left_out(notes[kept & np.isnan(values)], kept))
        if count == 0:
            status = statuses[kept][0]
        else:
            means, stderrs = result.statistics()
            mean, stderr = float(means.flat[-1]), float(stderrs.flat[-1])
            note = join_notes(note, _vacuous(mean, measure.bounds, limits), _missed_stop(run))
            if np.isnan(stderr) and count == 1:
                note = join_notes(note, "One seed gives no standard error.")
            if result.steps is not None:
                steps, shown = _steps_taken(result.steps, int(run.record.steps.max()))
                epochs = steps / facts.steps_per_epoch
                curve = [*name, steps, epochs, means[shown], stderrs[shown], status]
    null = np.nan if result.null is None else result.null
    about = [
        facts.n_test,
        measure.held_out or result.held_out,
        run.reached_stop,
        measure.bounds or "",
    ]
    return Rows(
        summary=[*name, mean, stderr, count, null, status, note],
        seeds=[run.seeds, *name, values, statuses, notes, *about],
        curves=curve,
    )


def _by_seed(result: Result, kept: Array) -> tuple[Array, Array, Array]:
    """The final value, status and note of each of the run's seeds."""
    values = np.full(len(kept), np.nan)
    statuses = np.full(len(kept), str(result.status), dtype=object)
    notes = np.full(len(kept), "" if result.status == Status.OK else result.note, dtype=object)
    if result.values is not None:
        values[kept] = result.values if result.steps is None else result.values[:, -1]
        undefined = kept & ~np.isfinite(values)
        if undefined.any():
            reasons = np.full(len(kept), "", dtype=object)
            reasons[kept] = "" if result.undefined is None else result.undefined
            explained = reasons != ""
            values[undefined] = np.nan
            statuses[undefined] = str(Status.FAILED)
            statuses[undefined & explained] = str(Status.NOT_APPLICABLE)
            statuses[undefined & (reasons == DIVERGED)] = str(Status.DIVERGED)
            notes[undefined] = np.where(explained, reasons, _NOT_FINITE)[undefined]
    statuses[~kept], notes[~kept] = str(Status.DIVERGED), _IN_TRAINING
    return values, statuses, notes


def _left_out(reasons: Array, kept: Array) -> str:
    seeds, diverged = len(kept), int((~kept).sum())
    return join_notes(
        f"{diverged} of {seeds} seeds diverged and are left out." if diverged else None,
        f"No value for {len(reasons)} of {seeds} seeds: {reasons[0]}" if len(reasons) else None,
    )


def _missed_stop(run: RunInput) -> str | None:
    missed = int((run.record.kept & ~run.reached_stop).sum())
    return f"{missed} of {len(run.seeds)} seeds never reached train.stop_loss." if missed else None


def _vacuous_above(results: list[tuple[Measure, Result]]) -> dict[str, float]:
    limits = {"error": 1.0}
    for _, result in results:
        if result.measure == "test_loss" and result.values is not None:
            untrained = float(result.statistics()[0][0])
            return limits | {"loss": untrained, "squared_loss": untrained**2}
    return limits


def _vacuous(mean: float, gap: str | None, limits: Mapping[str, float]) -> str | None:
    if gap is None or not mean > limits.get(gap, np.inf):
        return None
    if gap == "error":
        return f"{VACUOUS_NOTE} above 1."
    squared = " squared" if gap == "squared_loss" else ""
    return f"{VACUOUS_NOTE} above the{squared} untrained test loss of {limits[gap]:.3g}."


def _steps_taken(steps: Array, last: int) -> tuple[Array, Array]:
    """A curve's steps up to the last that any seed took, and their places in the curve."""
    shown = np.append(np.flatnonzero(steps[:-1] < last), len(steps) - 1)
    return np.minimum(steps[shown], last), shown
