"""A run's results as rows of the tables, each number with its status and note."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array
from .record import Record, Unavailable
from .results import DIVERGED, STANDARD, Measure, Result, join_notes
from .run_results import RunInput, results_of
from .sampling_error import set_hashes
from .status import Status
from .verdicts import judged
from .wording import seeds_named

_NAME = ["measure", "variant"]
_MEAN = ["mean", "stderr", "stderr_seeds"]
SUMMARY = [*_NAME, *_MEAN, "seeds", "null", "p_value", "status", "vacuous", "note"]
SEEDS = ["seed", *_NAME, "value", "status", "note", "n_test", "held_out", "reached_stop", "bounds"]
SEEDS += ["train_set", "test_set", "at_null"]
CURVES = [*_NAME, "step", "epoch", *_MEAN, "status"]

_IN_TRAINING = "The seed's loss or weights blew up in training."
_NOT_FINITE = "The value is not finite."
_ONE_SEED = "One seed gives no standard error."
_DATA_ONLY = "With one seed, the standard error lacks the randomness of training."

# Some rows of a table, column by column. A column is an array, or one value for all the rows.
Block = list[Any]


@dataclass(frozen=True)
class Rows:
    """One measure and variant of one run, in the columns `SUMMARY`, `SEEDS` and `CURVES`."""

    summary: Block
    seeds: Block | None = None
    curves: Block | None = None


def rows_of(run: RunInput) -> list[Rows]:
    results, sets = results_of(run), _sets(run.record)
    pairs = zip(results, judged(results, run.record), strict=True)
    return [
        _rows(run, measure, result, sets, unjudged.status == Status.AT_NULL)
        for (measure, unjudged), result in pairs
    ]


def failure_rows(reason: str) -> list[Rows]:
    """A run with no record, as one row, so that it is not silently absent."""
    known = {"measure": "loss_gap", "variant": STANDARD, "seeds": 0, "vacuous": False}
    known |= {"status": str(Status.FAILED), "note": reason}
    return [Rows([known.get(column, np.nan) for column in SUMMARY])]


def _rows(run: RunInput, measure: Measure, result: Result, sets: Array, at_null: bool) -> Rows:
    """`at_null` can hold for a bound whose status is `violated`."""
    facts, kept = run.record.facts, run.record.kept
    name = [result.measure, result.variant]
    values, statuses, notes = _by_seed(result, kept)
    count = int(np.isfinite(values).sum())
    status, note, final, curve = str(result.status), result.note, [np.nan] * len(_MEAN), None
    if result.values is not None:
        note = join_notes(note, _left_out(run, np.isnan(values), notes))
        if count == 0:
            status = statuses[kept][0]
        else:
            means, over_seeds = result.statistics()
            columns = np.broadcast_arrays(means, result.total_error(), over_seeds)
            final = [float(column.flat[-1]) for column in columns]
            note = join_notes(note, _missed_stop(run))
            if count == 1 and np.isnan(final[2]):
                note = join_notes(note, _ONE_SEED if np.isnan(final[1]) else _DATA_ONLY)
            if result.steps is not None:
                steps, shown = _steps_taken(result.steps, int(run.record.steps.max()))
                epochs = steps / facts.steps_per_epoch
                curve = [*name, steps, epochs, *(column[shown] for column in columns), status]
    null, p_value = (np.nan if each is None else each for each in (result.null, result.p_value))
    vacuous = bool(count and result.vacuous)
    about = [
        facts.n_test,
        measure.held_out or result.held_out,
        run.reached_stop,
        measure.bounds or "",
    ]
    return Rows(
        summary=[*name, *final, count, null, p_value, status, vacuous, note],
        seeds=[run.seeds, *name, values, statuses, notes, *about, *sets, at_null],
        curves=curve,
    )


def _sets(record: Record) -> Array:
    """(2, all seeds) hashes of the training and test sets, which are 0 where unknown."""
    sets = np.zeros((2, len(record.kept)), np.int64)
    with suppress(Unavailable):
        sets[:, record.kept] = set_hashes(record)
    return sets


def _by_seed(result: Result, kept: Array) -> tuple[Array, Array, Array]:
    """The final value, status and note of each of the run's seeds."""
    values = np.full(len(kept), np.nan)
    statuses = np.full(len(kept), str(result.status), dtype=object)
    notes = np.full(len(kept), "" if result.status == Status.OK else result.note, dtype=object)
    if result.values is not None:
        values[kept] = result.final_values()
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
        if result.diverged is not None:
            blown = np.flatnonzero(kept)[result.diverged]
            values[blown], statuses[blown], notes[blown] = np.nan, str(Status.DIVERGED), DIVERGED
    statuses[~kept], notes[~kept] = str(Status.DIVERGED), _IN_TRAINING
    return values, statuses, notes


def _left_out(run: RunInput, absent: Array, reasons: Array) -> str:
    """Which of the run's seeds are `absent` from a mean, and why."""

    def named(chosen: Array) -> str:
        return "" if chosen.all() else f" ({seeds_named(run.seeds[chosen])})"

    diverged, undefined, sentences = ~run.record.kept, run.record.kept & absent, []
    if diverged.any():
        count = f"{diverged.sum()} of {len(absent)} seeds"
        sentences.append(f"{count} diverged and are left out{named(diverged)}.")
    if undefined.any():
        count = f"{undefined.sum()} of {len(absent)} seeds"
        sentences.append(f"No value for {count}{named(undefined)}: {reasons[undefined][0]}")
    return join_notes(*sentences)


def _missed_stop(run: RunInput) -> str | None:
    missed = int((run.record.kept & ~run.reached_stop).sum())
    return f"{missed} of {len(run.seeds)} seeds never reached train.stop_loss." if missed else None


def _steps_taken(steps: Array, last: int) -> tuple[Array, Array]:
    """A curve's steps up to the last that any seed took, and their places in the curve."""
    shown = np.append(np.flatnonzero(steps[:-1] < last), len(steps) - 1)
    return np.minimum(steps[shown], last), shown
