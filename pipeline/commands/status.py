"""`gapscope status`. It imports neither torch nor pandas."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

from ...analysis.wording import listed, seeds_named
from .options import add_study

if TYPE_CHECKING:
    from ..launch.standing import Standing
    from ..store.job import Job
    from ..store.study import StudyIndex

_TRACEBACK_LINES = 8
_MOST_NAMES = 5


def configure(parser: ArgumentParser) -> None:
    add_study(parser)


def main(arguments: Namespace) -> int:
    from ..config.schema import differing
    from ..launch.standing import standing_of
    from ..launch.submissions import Queue
    from ..store.status import State
    from ..store.study import open_study

    study = open_study(arguments.out)
    queue = Queue(study.folder)
    standings = [_checked(study, job, standing_of(job, queue.ticket(job))) for job in study.jobs]
    labels = study.labels
    keys = [key for key in differing(labels) if key != "run"] or ["data", "model", "optimizer"]
    rows = [["run", *keys, "state", "progress", "job", "note"]]
    troubled: dict[tuple[str, str], list[tuple[str, Standing]]] = {}
    for job, label, standing in zip(study.jobs, labels, standings, strict=True):
        settings = ["" if label[key] is None else str(label[key]) for key in keys]
        note = standing.reason
        if standing.state in (State.FAILED, State.INTERRUPTED, State.MISSING):
            name = f"{label['run']} ({seeds_named(job.config.seed_numbers)})"
            troubled.setdefault((standing.state, note), []).append((name, standing))
            note = ""
        rows.append(
            [label["run"], *settings, standing.state, standing.progress, standing.job or "", note]
        )
    _print_columns(rows)
    for members in troubled.values():
        _explain([name for name, _ in members], members[0][1])
    counts = Counter(standing.state for standing in standings)
    print(f"\n{study.folder.path}: " + ", ".join(f"{counts[s]} {s}" for s in State if counts[s]))
    for analysis in queue.analyses:
        print(f"The analysis is job {analysis}, which is {queue.entries[analysis].state.lower()}.")
    if counts[State.MISSING]:
        print("If the store is elsewhere, name it: `gapscope report OUT store=PATH`.")
    if queue.trouble and counts[State.DONE] < len(standings):
        print(f"The queue is unknown. {queue.trouble}")
    if troubled or (counts[State.PENDING] and not counts[State.RUNNING] and not queue.entries):
        print("To go on, repeat:", *study.commands, sep="\n  ")
    return int(counts[State.FAILED] + counts[State.MISSING] > 0)


def _checked(study: "StudyIndex", job: "Job", standing: "Standing") -> "Standing":
    """A run is done only if its files are whole, and its note names the seeds that diverged."""
    from ..errors import UserError
    from ..store.arrays import check_header
    from ..store.record import damage_in, diverged_seeds
    from ..store.status import State

    try:
        if standing.state == State.PENDING and not standing.reason:
            lost = [str(loss) for loss in study.reported.losses(job)]
            if not Path(job.config.store).is_dir():
                lost = [f"Its store {job.config.store} is missing."]
            return replace(standing, state=State.MISSING, reason=lost[0]) if lost else standing
        if standing.state != State.DONE:
            return standing
        if damage := damage_in(job, study.reported.sound(job), check_header):
            raise damage[0]
        diverged = diverged_seeds(job)
    except UserError as error:
        return replace(standing, state=State.FAILED, reason=str(error))
    if not diverged.any():
        return standing
    if diverged.all():
        return replace(standing, reason="Every seed diverged.")
    named = seeds_named(compress(job.config.seed_numbers, diverged))
    return replace(standing, reason=f"{diverged.sum()} of {len(diverged)} seeds diverged: {named}.")


def _print_columns(rows: list[list[str]]) -> None:
    """One line a run, however wide, so that grep works. Rich would take a second for 1,000 rows."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _explain(names: list[str], standing: "Standing") -> None:
    """Runs that ended the same way are explained once, by the first of them."""
    print(f"\n{standing.state.capitalize()}: {listed(names, _MOST_NAMES)}")
    print(f"  {standing.reason}")
    if standing.detail:
        print(f"  From {standing.log}:")
        for line in standing.detail.splitlines()[-_TRACEBACK_LINES:]:
            print(f"    {line}")
