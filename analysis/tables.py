"""A study's three tables: the summary, each seed's value, and the curves along training.

`rows_of` computes one run's families and gives each number its standard error, status and note.
`join_rows` stacks the rows of all runs. docs/reports.md defines the columns.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Array
from .bound_kinds import BOUND_KINDS, RISK, BoundKind
from .families import MEASURES, AnalysisSettings
from .key_values import is_text, ordered, row_order, setting
from .loss_kinds import LOSS_KIND
from .record import Record, Unavailable
from .results import GAPS, STANDARD, Family, Measure, Result, join_notes, where_available
from .status import Status
from .verdicts import judged
from .wording import seeds_named

# The leading columns after `run`, which every study has. Dotted keys follow them.
GROUPS = ("data", "model", "optimizer")
_STATISTICS = ("mean", "stderr", "stderr_seeds")
_SUMMARY = ["measure", "variant", *_STATISTICS, "seeds", "null", "p_value"]
_SUMMARY += ["status", "vacuous", "note"]
_SEEDS = ["seed", "measure", "variant", "value", "status", "note", "n_test", "held_out"]
_SEEDS += ["reached_stop", "bounds", "train_set", "test_set", "at_null"]
_CURVES = ["measure", "variant", "step", "epoch", *_STATISTICS, "status"]
_OVER_TIME = ["measure", "variant", "gap", "spearman", "spearman_stderr", "baseline", "margin"]
_OVER_TIME += ["margin_stderr", "changes", "changes_stderr", "changes_null", "p_value", "p_holm"]
_OVER_TIME += ["follows_gap", "held_out", "seeds", "points", "status", "note"]

_IN_TRAINING = "The seed's loss or weights blew up in training."
_NOT_FINITE = "The value is not finite."
_ONE_SEED = "One seed gives no standard error."
_DATA_ONLY = "With one seed, the standard error lacks the randomness of training."

# Some rows of a table, by column name. A column is an array, or one value for all the rows.
Columns = dict[str, Any]


@dataclass(frozen=True)
class Tables:
    summary: pd.DataFrame
    seeds: pd.DataFrame
    curves: pd.DataFrame
    # How well each measure follows the gap along training. See `along_training.py`.
    over_time: pd.DataFrame = field(default_factory=pd.DataFrame)

    def networks(self) -> pd.DataFrame:
        """One row for each seed of each trained run: `run`, `diverged` and `missed_stop`."""
        rows = standard_rows(self.seeds, "loss_gap")
        diverged = rows.status == Status.DIVERGED
        missed = ~diverged & ~rows.reached_stop.astype(bool)
        return rows[["run"]].assign(diverged=diverged, missed_stop=missed)

    def overview(self, variants: Sequence[str] = (STANDARD,)) -> list[tuple[BoundKind, list[str]]]:
        """The kinds of bound that the terminal and the default figure show, with their main bounds.

        The loss gap is always shown, another gap if it was measured, and any other target if it
        was measured and has a bound.
        """
        measured = set(self.summary.measure[self.summary["mean"].notna()].unique()) | {"loss_gap"}
        found = [
            (kind, self.main_bounds(name, variants))
            for name, kind in BOUND_KINDS.items()
            if kind.target in measured and not kind.squared
        ]
        return [(kind, bounds) for kind, bounds in found if bounds or kind.target in GAPS]

    def main_bounds(self, kind: str, variants: Sequence[str]) -> list[str]:
        """The headline bounds of a kind that apply to some run, and the tightest in most runs.

        A plugin's bound counts as a headline. The tightest is sought in the standard variant,
        and a status of `ok` beats a lower value.
        """
        rows = self.summary[self.summary.variant.isin(variants)]
        applying = set(rows.measure[rows.status != Status.NOT_APPLICABLE].unique())
        headlines = [
            name
            for name, measure in MEASURES.items()
            if measure.headline and measure.bounds == kind and name in applying
        ]
        names = self.seeds.measure[self.seeds.bounds == kind].unique()
        headlines += [name for name in names if name in applying and name not in MEASURES]
        rows = standard_rows(rows, *names).dropna(subset="mean")
        rows = rows.assign(doubted=rows.status != Status.OK, other=~rows.measure.isin(headlines))
        tightest = rows.sort_values(["doubted", "mean", "other"]).drop_duplicates("run").measure
        return list(dict.fromkeys([*headlines, *tightest.mode()[:1]]))


def standard_rows(table: pd.DataFrame, *measures: str) -> pd.DataFrame:
    """The rows of `table` that hold the standard variant of one of `measures`."""
    return table[table["measure"].isin(measures) & (table["variant"] == STANDARD)]


def targets_of(kind: BoundKind, bounds: Sequence[str]) -> list[str]:
    """What to show `bounds` beside. A certificate of another network brings that one's error."""
    is_risk = kind is BOUND_KINDS[RISK]
    others = [MEASURES[name].target for name in bounds if is_risk and name in MEASURES]
    return list(dict.fromkeys([kind.target, *filter(None, others)]))


@dataclass(frozen=True)
class RunInput:
    """One run of a study.

    `seeds` and `reached_stop` cover all its seeds, diverged or not. `probe_notes` hold what a
    reader must know about a probe's output. `on_error` is told the name of a family that raised and
    its exception, and returns the note for that family's rows.
    """

    record: Record
    seeds: Array
    reached_stop: Array
    families: Sequence[Family]
    settings: AnalysisSettings
    probe_notes: Mapping[str, str]
    on_error: Callable[[str, Exception], str]
    # By a probe's name, its output along training, for the seeds of `record`.
    along: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)


@dataclass(frozen=True)
class Rows:
    """What one measure and variant of one run adds to each table."""

    summary: Columns
    seeds: Columns | None = None
    curves: Columns | None = None
    loss_units: bool = False
    over_time: Columns | None = None

    def by_point(self) -> Columns | None:
        """`curves`, with a status, a number of seeds and a note for each point."""
        if self.curves is None or "note" in self.curves:
            return self.curves
        size = len(self.curves["step"])
        texts = {"status": self.curves["status"], "note": ""}
        columns = {name: np.full(size, text, object) for name, text in texts.items()}
        return self.curves | columns | {"seeds": np.full(size, self.summary["seeds"])}


def rows_of(run: RunInput) -> list[Rows]:
    """The rows of every measure and variant that the run's families offer."""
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
    return [Rows(dict.fromkeys(_SUMMARY, np.nan) | known, loss_units=True)]


def join_rows(
    labels: Sequence[Mapping[str, Any]], runs: Sequence[Sequence[Rows]], losses: Sequence[str] = ()
) -> Tables:
    """`labels` has each run's leading columns, and `runs` each run's rows, which may be none.

    `losses` has the kind of each run's loss. If they differ, the tables get a column for them.
    The runs come in their `row_order`.
    """
    more = [LOSS_KIND] if len(set(losses)) > 1 else []
    if more:
        runs = _with_loss_kinds(runs, losses)
    present = [(labels[place], runs[place]) for place in row_order(labels) if runs[place]]
    leading = key_frame([label for label, _ in present], list(labels[0]))
    found = [(place, each) for place, (_, rows) in enumerate(present) for each in rows]
    curves, of_points = [(place, r.curves) for place, r in found if r.curves], []
    if any("note" in part for _, part in curves):
        curves = [(place, part) for place, r in found if (part := r.by_point())]
        of_points = ["seeds", "note"]
    return Tables(
        _frame(leading, _SUMMARY + more, [(place, each.summary) for place, each in found]),
        _frame(leading, _SEEDS + more, [(place, r.seeds) for place, r in found if r.seeds]),
        _frame(leading, _CURVES + of_points + more, curves),
        _frame(leading, _OVER_TIME, [(place, r.over_time) for place, r in found if r.over_time]),
    )


def key_frame(labels: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> pd.DataFrame:
    """A row for each run, with a `key_column` for each of `keys`."""
    return pd.DataFrame({key: key_column([label.get(key) for label in labels]) for key in keys})


def key_column(values: Sequence[Any]) -> pd.Series:
    """A key's values as a column that sorts numbers as numbers.

    A column with lists, or with numbers beside texts, holds text in ordered categories.
    """
    present = [value for value in values if value is not None]
    kinds = {type(value) for value in present}
    if kinds <= {int, float} or kinds == {bool} or (kinds == {str} and all(map(is_text, present))):
        return pd.Series(values)
    texts = [None if value is None else setting(value) for value in values]
    categories = list(map(setting, ordered(present)))
    return pd.Series(pd.Categorical(texts, categories, ordered=True))


def _with_loss_kinds(runs: Sequence[Sequence[Rows]], losses: Sequence[str]) -> list[list[Rows]]:
    """A measure that is in units of the loss in one run is taken to be so in all."""
    names = {each.summary["measure"] for rows in runs for each in rows if each.loss_units}

    def marked(rows: Rows, loss: str) -> Rows:
        kind = {LOSS_KIND: loss if rows.summary["measure"] in names else ""}
        seeds, curves = (part and part | kind for part in (rows.seeds, rows.curves))
        return replace(rows, summary=rows.summary | kind, seeds=seeds, curves=curves)

    return [[marked(each, loss) for each in rows] for rows, loss in zip(runs, losses, strict=True)]


def results_of(run: RunInput) -> list[tuple[Measure, Result]]:
    """Each measure and variant once. Of two families that offer it, the one with a number wins."""
    found: dict[tuple[str, str], tuple[Measure, Result]] = {}
    for family in run.families:
        measures = {measure.name: measure for measure in family.measures}
        for result in _family_results(family, run):
            key = result.measure, result.variant
            if key not in found or found[key][1].values is None:
                found[key] = measures[result.measure], result
    return list(found.values())


def _family_results(family: Family, run: RunInput) -> list[Result]:
    """An exception in one family costs only its own rows."""
    record, names = run.record, family.measure_names(run.record.facts)
    try:
        if obstacle := family.obstacle(record.facts):
            status, note = Status.NOT_APPLICABLE, obstacle
        elif not record.kept.any():
            status, note = Status.DIVERGED, "Every seed diverged. Lower optimizer.lr."
        else:
            note = join_notes(*map(run.probe_notes.get, family.probes(record.facts)))
            with np.errstate(all="ignore"):  # what is not finite gets a status in `_by_seed`
                results = where_available(lambda: family.compute(record, run.settings), names)
            results = [replace(result, note=join_notes(result.note, note)) for result in results]
            for result in results:
                _check(result, family, len(record.seeds))
            return results
    except Exception as error:
        status, note = Status.FAILED, run.on_error(family.name, error)
    return [Result(name, None, status=status, note=note) for name in names]


def _check(result: Result, family: Family, seeds: int) -> None:
    """Raise an error for a result that would fail later, among the rows of other families."""
    if all(result.measure != measure.name for measure in family.measures):
        raise ValueError(f"{result.measure} is not among the family's measures")
    shape = (seeds,) if result.steps is None else (seeds, len(result.steps))
    if result.values is not None and np.shape(result.values) not in (shape, ()):
        raise ValueError(f"{result.measure} has the shape {np.shape(result.values)}, not {shape}")


def _rows(run: RunInput, measure: Measure, result: Result, sets: Array, at_null: bool) -> Rows:
    """`at_null` is given separately, since the status `violated` replaces `at_null`."""
    facts, kept = run.record.facts, run.record.kept
    name: Columns = {"measure": result.measure, "variant": result.variant}
    values, statuses, notes = _by_seed(result, kept)
    count = int(np.isfinite(values).sum())
    status, note, curves = str(result.status), result.note, None
    final = dict.fromkeys(_STATISTICS, np.nan)
    if result.values is not None:
        note = join_notes(note, _left_out(run, np.isnan(values), notes))
        status = status if count else statuses[kept][0]
    if count:
        means, over_seeds = result.statistics()
        columns = np.broadcast_arrays(means, result.total_error(), over_seeds)
        statistics = dict(zip(_STATISTICS, columns, strict=True))
        final = {key: float(column.flat[-1]) for key, column in statistics.items()}
        if missed := int((kept & ~run.reached_stop).sum()):
            note = join_notes(note, f"{missed} of {len(kept)} seeds never reached train.stop_loss.")
        if count == 1 and np.isnan(final["stderr_seeds"]):
            note = join_notes(note, _ONE_SEED if np.isnan(final["stderr"]) else _DATA_ONLY)
        if result.steps is not None:
            steps, shown = _steps_taken(result.steps, int(run.record.steps.max()))
            curves = dict(name, step=steps, epoch=steps / facts.steps_per_epoch, status=status)
            curves |= {key: column[shown] for key, column in statistics.items()}
    summary = {
        "seeds": count,
        "null": np.nan if result.null is None else result.null,
        "p_value": np.nan if result.p_value is None else result.p_value,
        "status": status,
        "vacuous": bool(count and result.vacuous),
        "note": note,
    }
    seeds = {
        "seed": run.seeds,
        "value": values,
        "status": statuses,
        "note": notes,
        "n_test": facts.n_test,
        "held_out": measure.held_out or result.held_out,
        "reached_stop": run.reached_stop,
        "bounds": measure.bounds or "",
        "train_set": sets[0],
        "test_set": sets[1],
        "at_null": at_null,
    }
    return Rows(
        name | final | summary, name | seeds, curves, measure.loss_units or result.loss_units
    )


def _sets(record: Record) -> Array:
    """(2, all seeds) hashes of the training and test sets, which are 0 where unknown."""
    sets = np.zeros((2, len(record.kept)), np.int64)
    with suppress(Unavailable):
        if "train_examples" in (probe := record.probes["gap"]):
            for row, name in enumerate(("train_examples", "test_examples")):
                sets[row, record.kept] = np.bitwise_xor.reduce(probe[name], 1)
    return sets


def _by_seed(result: Result, kept: Array) -> tuple[Array, Array, Array]:
    """Each seed's final value, status and note. `kept` is False where training diverged."""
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
            notes[undefined] = np.where(explained, reasons, _NOT_FINITE)[undefined]
        if result.diverged is not None:
            blown = np.flatnonzero(kept)[result.diverged]
            values[blown], statuses[blown] = np.nan, str(Status.DIVERGED)
            notes[blown] = result.diverged_note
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


def _steps_taken(steps: Array, last: int) -> tuple[Array, Array]:
    """A curve's steps up to the last that any seed took, and their places in the curve."""
    shown = np.append(np.flatnonzero(steps[:-1] < last), len(steps) - 1)
    return np.minimum(steps[shown], last), shown


def _frame(
    leading: pd.DataFrame, names: Sequence[str], parts: list[tuple[int, Columns]]
) -> pd.DataFrame:
    """Stack `parts`. Each comes with the number of its run's row in `leading`."""
    if not parts:
        return pd.DataFrame(columns=[*leading, *names])
    columns = {name: [part[name] for _, part in parts] for name in names}
    arrays = [name for name in names if isinstance(columns[name][0], np.ndarray)]
    sizes = list(map(len, columns[arrays[0]])) if arrays else 1
    frame = leading.iloc[np.repeat([place for place, _ in parts], sizes)].reset_index(drop=True)
    for name, column in columns.items():
        if name in arrays:
            frame[name] = np.concatenate(column)
        else:
            frame[name] = pd.Series(column).repeat(sizes).reset_index(drop=True)
    return frame
