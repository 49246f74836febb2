"""The curves of `probes.along_training`, and the table of how well they follow the gap.

A point is analysed as a record of its own, which has only the probes that read one set of weights.
So each family computes a point just as it computes its final values, and needs no code for curves.
A curve's last point is the final value itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from .arrays import Array
from .bound_kinds import BOUND_KINDS
from .families import ALWAYS
from .ranking.over_time import FEWEST_POINTS, Following, following, least_p
from .ranking.significance import LEVEL, holm
from .record import SHARED, ProbeOutputs, Unavailable, at_step, texts_of
from .results import GAPS, STANDARD, join_notes
from .status import Status
from .tables import Columns, Rows, RunInput, rows_of

# The measures of the family `gap` that depend on one set of weights.
_OF_GAP = (*GAPS, "train_loss", "test_loss", "train_error", "test_error")
_AT_POINTS = ("mean", "stderr", "stderr_seeds", "status", "seeds", "note")
_NOT_TAKEN = Unavailable(Status.NOT_APPLICABLE, "It is not taken at this step.")

# A measure and its variant.
_Name = tuple[str, str]


@dataclass
class _Curve:
    """By step: the summary's entries in `_AT_POINTS`, and the values of all the run's seeds."""

    points: dict[int, Columns] = field(default_factory=dict)
    values: dict[int, Array] = field(default_factory=dict)

    def add(self, step: int, rows: Rows) -> None:
        assert rows.seeds is not None
        point = {key: rows.summary[key] for key in _AT_POINTS}
        is_plain = point["status"] == Status.OK and np.isfinite(rows.seeds["value"]).all()
        self.points[step] = point | ({"note": ""} if is_plain else {})
        self.values[step] = rows.seeds["value"]


def rows_with_curves(run: RunInput) -> list[Rows]:
    """`rows_of(run)`, with the curves that `run.along` gives, and their rows of `over_time`."""
    rows = rows_of(run)
    if not run.along or not run.record.kept.any():
        return rows
    final = {(each.summary["measure"], each.summary["variant"]): each for each in rows}
    curves, last = _curves(run), int(run.record.steps.max())
    for name in list(curves):
        if name in final:
            curves[name].add(last, final[name])
        if name not in final or not any(point["seeds"] for point in curves[name].points.values()):
            del curves[name]
    over_time = _over_time(run, curves, final)
    for name, curve in curves.items():
        columns = _curve_columns(run, curve, final[name])
        final[name] = replace(final[name], curves=columns, over_time=over_time.get(name))
    return list(final.values())


def _curves(run: RunInput) -> dict[_Name, _Curve]:
    """The points before the last step that any seed took."""
    record, curves = run.record, dict[_Name, _Curve]()
    schedules = {name: set(a[f"{SHARED}steps"][:-1].tolist()) for name, a in run.along.items()}
    needs = {family.name: set(family.probes(record.facts)) for family in run.families}
    # Other families read the gap's probe as a curve, which one point is not.
    families = [f for f in run.families if (needs[f.name] - {ALWAYS}) & run.along.keys()]
    families.insert(0, gap := next(f for f in run.families if f.name == ALWAYS))
    without_curve = {measure.name for measure in gap.measures}.difference(_OF_GAP)
    for step in sorted(s for s in set().union(*schedules.values()) if s < record.steps.max()):
        absent = dict.fromkeys(set().union(*needs.values()), _NOT_TAKEN)
        present: dict[str, Mapping[str, Array]] = {}
        for name in (name for name, steps in schedules.items() if step in steps):
            point = _Point(run.along[name], step)
            if obstacle := next(filter(None, texts_of(point["obstacle"])), ""):
                absent[name] = Unavailable(Status.NOT_APPLICABLE, obstacle)
            else:
                present[name] = point
        steps = np.minimum(record.steps, step)
        at = replace(record, steps=steps, probes=ProbeOutputs(present, absent))
        stopped = np.ones_like(run.reached_stop)
        for rows in rows_of(replace(run, record=at, families=families, reached_stop=stopped)):
            measure, variant, note = (rows.summary[key] for key in ("measure", "variant", "note"))
            if measure not in without_curve and not note.startswith(_NOT_TAKEN.reason):
                curves.setdefault((measure, variant), _Curve()).add(step, rows)
    return curves


class _Point(Mapping[str, Array]):
    """One step's arrays of a probe along training, under the names that its family knows."""

    def __init__(self, arrays: Mapping[str, Array], step: int) -> None:
        self._arrays, self._step = arrays, step
        self._read: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self._arrays[at_step(name, self._step)]
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        own, shared = at_step("", self._step), at_step(SHARED, self._step)
        for name in self._arrays:
            if name.startswith(own):
                yield name.removeprefix(own)
            elif name.startswith(shared):
                yield SHARED + name.removeprefix(shared)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _curve_columns(run: RunInput, curve: _Curve, final: Rows) -> Columns:
    """A measure that has a curve of its own, as a gap does, keeps those points among the new."""
    points = dict(curve.points)
    if (own := final.by_point()) is not None:
        for place, step in enumerate(own["step"][:-1].tolist()):
            points[step] = {key: own[key][place] for key in _AT_POINTS}
    steps = np.array(sorted(points))
    columns: Columns = {key: final.summary[key] for key in ("measure", "variant")}
    columns |= {"step": steps, "epoch": steps / run.record.facts.steps_per_epoch}
    for key in _AT_POINTS:
        kind = object if key in ("status", "note") else None
        columns[key] = np.array([points[step][key] for step in steps], kind)
    return columns


def _over_time(
    run: RunInput, curves: Mapping[_Name, _Curve], final: Mapping[_Name, Rows]
) -> dict[_Name, Columns]:
    rows: dict[_Name, Columns] = {}
    for name in (name for name in curves if name[0] not in _OF_GAP):
        about = final[name].seeds
        assert about is not None
        gap = _gap_of(run, about["bounds"])
        found = Following()
        if (gap, STANDARD) in curves:
            found = following(*_paired(run, curves[name], curves[gap, STANDARD]))
        rows[name] = {"measure": name[0], "variant": name[1], "gap": gap} | asdict(found)
        rows[name] |= {"held_out": about["held_out"]} | _status(run, found, gap)
    adjusted = holm(np.array([row["p_value"] for row in rows.values()], float))
    tests = int(np.isfinite(adjusted).sum())
    for row, p in zip(rows.values(), adjusted.tolist(), strict=True):
        row |= {"p_holm": p, "follows_gap": ""}
        if np.isfinite(p) and least_p(row["seeds"]) * tests < LEVEL:
            along = "yes" if row["changes"] > row["changes_null"] else "against"
            row["follows_gap"] = along if p < LEVEL else "unclear"
        elif np.isfinite(row["changes"]):
            row["note"] = join_notes(row["note"], "Too few seeds for a verdict. 7 are enough.")
    return rows


def _gap_of(run: RunInput, bounds: str) -> str:
    if run.settings.gap != "auto":
        return run.settings.gap
    if bounds:
        return BOUND_KINDS[bounds].target
    return "error_gap" if run.record.facts.task == "classification" else "loss_gap"


def _paired(run: RunInput, curve: _Curve, gap: _Curve) -> list[Array]:
    """Both as (seeds, points). A seed that has stopped counts once, at the last point."""
    steps, kept = np.array(sorted(curve.values.keys() & gap.values.keys())), run.record.kept
    repeated = steps >= run.record.steps[:, None]
    repeated[:, -1] = False
    both = (np.stack([each.values[step][kept] for step in steps], 1) for each in (curve, gap))
    return [np.where(repeated, np.nan, values) for values in both]


def _status(run: RunInput, found: Following, gap: str) -> dict[str, Any]:
    seeds, words = len(run.record.seeds), gap.replace("_", " ")
    few = f"fewer than {FEWEST_POINTS} points with a value"
    if found.points < FEWEST_POINTS:
        note = f"It and the {words} share {few}. See its curve, or raise probes.along_training."
    elif not found.seeds:
        note = f"It or the {words} does not change in training."
    else:
        note = join_notes(
            f"{seeds - found.seeds} of {seeds} seeds have a flat curve or {few}, and are left out."
            if found.seeds < seeds
            else None,
            None if np.isfinite(found.changes) else f"The seeds share {few}, too few for changes.",
        )
    return {"status": str(Status.OK if found.seeds else Status.NOT_APPLICABLE), "note": note}
