"""What `gapscope status` prints. It imports neither torch nor pandas."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from ...analysis.key_values import row_order
from ...analysis.wording import listed, seeds_named
from ..config.schema import differing
from ..launch.slurm.queue import Queue
from ..launch.status import JobStatus
from ..store.arrays import check_header
from ..store.job import Job
from ..store.record import damage_in, diverged_seeds
from ..store.status_file import JobState
from ..store.study import EXTEND, JOIN, REMOVE, StudyIndex, open_study
from ..support.errors import UserError

_TRACEBACK_LINES = 8
_MOST_NAMES = 5


def show_status(out: str | None) -> int:
    """Print a line for each run, then the failures and how to go on. Returns the exit status."""
    study = open_study(out)
    queue = Queue(study.folder)
    # A run whose seeds lie in several records has a line for each.
    lines: list[tuple[Job, dict[str, Any]]] = [
        (job, label | {"seeds": f"{job.seeds[0]}-{job.seeds[-1]}" if run.jobs[1:] else None})
        for run, label in ((study.runs[n], study.labels[n]) for n in row_order(study.labels))
        for job in run.jobs
    ]
    statuses = [_with_record_checked(study, job, queue.status_of(job)) for job, _ in lines]
    keys = [key for key in differing(study.labels) if key != "run"]
    keys = [*(keys or ["data", "model", "optimizer"]), "seeds"]
    rows = [["run", *keys, "state", "progress", "job", "note"]]
    titles = study.titles
    # The runs that ended badly, grouped by state and reason, so that each cause is told once.
    stopped: dict[tuple[JobState, str], dict[str, JobStatus]] = {}
    for (job, label), status in zip(lines, statuses, strict=True):
        settings = ["" if label[key] is None else str(label[key]) for key in keys]
        note = status.reason
        if status.state in (JobState.FAILED, JobState.INTERRUPTED, JobState.MISSING):
            name = f"{titles[label['run']]}, {seeds_named(job.seeds)}"
            stopped.setdefault((status.state, note), {})[name] = status
            note = ""
        rows.append(
            [label["run"], *settings, status.state, status.progress, status.slurm_job or "", note]
        )
    print_columns(rows)
    for group in stopped.values():
        _explain(list(group), next(iter(group.values())))
    counts = Counter(status.state for status in statuses)
    print(f"\n{study.folder.path}: " + ", ".join(f"{counts[s]} {s}" for s in JobState if counts[s]))
    for analysis in queue.analyses:
        print(f"The analysis is job {analysis}, which is {queue.entries[analysis].state.lower()}.")
    if counts[JobState.MISSING]:
        print("If the store is elsewhere, name it: `gapscope report OUT store=PATH`.")
    if queue.error and counts[JobState.DONE] < len(statuses):
        print(f"The queue is unknown. {queue.error}")
    idle = not counts[JobState.RUNNING] and not queue.entries
    if stopped or (idle and counts[JobState.PENDING]):
        _say_how_to_go_on(study)
    return int(counts[JobState.FAILED] + counts[JobState.MISSING] > 0)


def _say_how_to_go_on(study: StudyIndex) -> None:
    """Repeating every command would bring back the runs that one of them removed."""
    if any(command.startswith((REMOVE, JOIN)) for command in study.commands):
        command = EXTEND + shlex.quote(str(study.folder.path))
        print("To go on, run this with your device and launcher keys:", command, sep="\n  ")
    else:
        latest = {_work_of(command): command for command in study.commands}
        print("To go on, repeat:", *latest.values(), sep="\n  ")


def _work_of(command: str) -> tuple[str, ...]:
    """A command's words, without those that only say where it runs."""
    return tuple(w for w in command.split() if not re.match(r"'?(launcher[.=]|device=|site=)", w))


def _with_record_checked(study: StudyIndex, job: Job, status: JobStatus) -> JobStatus:
    """A run is done only if its files are whole, and its note names the seeds that diverged."""
    try:
        if status.state == JobState.PENDING and not status.submitted:
            lost = [str(loss) for loss in study.reported.losses(job)]
            if not Path(job.config.store).is_dir():
                lost = [f"Its store {job.config.store} is missing."]
            return replace(status, state=JobState.MISSING, reason=lost[0]) if lost else status
        if status.state != JobState.DONE:
            return status
        if damage := damage_in(job, study.reported.verified(job), check_header):
            raise damage[0]
        diverged = diverged_seeds(job)
    except UserError as error:
        return replace(status, state=JobState.FAILED, reason=str(error))
    if not diverged.any():
        return status
    if diverged.all():
        return replace(status, reason="Every seed diverged.")
    named = seeds_named(compress(job.config.seed_numbers, diverged))
    return replace(status, reason=f"{diverged.sum()} of {len(diverged)} seeds diverged: {named}.")


def print_columns(rows: list[list[str]], indent: str = "") -> None:
    """One line a run, however wide, so that grep works. Rich would take a second for 1,000 rows."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def _explain(names: list[str], status: JobStatus) -> None:
    print(f"\n{status.state.capitalize()}: {listed(names, _MOST_NAMES)}")
    print(f"  {status.reason}")
    if status.traceback:
        print(f"  From {status.log}:")
        for line in status.traceback.splitlines()[-_TRACEBACK_LINES:]:
            print(f"    {line}")
