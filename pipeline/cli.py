"""MERGED: write this module's docstring."""

import argparse
import sys
import time
import uuid
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

from ..analysis.wording import listed, seeds_named
from .support.errors import UserError, nearest

# MERGED: The `gapscope` command.

COMMANDS = {
    "run": "train and measure a run or a sweep, then write its tables",
    "status": "show each run's state, progress and failure",
    "cancel": "stop a study's queued and running jobs",
    "report": "turn a study's records into tables, figures and report.html",
    "fetch": "download the data that a config needs",
    "verify": "set a config's numbers beside the reference libraries'",
    "measures": "list each measure with its formula, source and needs",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 for a failed run or lost record, 2 for bad input, 130 after Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(words)
    except UserError as error:
        print(f"gapscope: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(
            f"gapscope: {error}. Check the path, its permissions and free space.", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        print("gapscope: stopped. Repeat the command to go on.", file=sys.stderr)
        return 130


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: gapscope COMMAND [--help] ...\n\n{listing}")
        return 0
    name = words[0]
    if name == "--version":
        print(import_module("importlib.metadata").version("gapscope"))
        return 0
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {nearest(name, COMMANDS)}")
    parser = argparse.ArgumentParser(
        f"gapscope {name}", description=COMMANDS[name], conflict_handler="resolve"
    )
    globals()[f"_configure_{name}"](parser)
    return globals()[f"_{name}"](parser.parse_intermixed_args(words[1:]))


# MERGED: The arguments that several commands take.


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over listed values")
    parser.add_argument("-cd", "--config-dir", help="a folder with config groups of your own")


def add_study(parser: ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", metavar="OUT", help="the study (default: the latest)")


# MERGED: `gapscope run`


def _configure_run(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="accepted: --cfg always resolves")
    parser.add_argument("-h", "--help", action="store_true", help="show the groups and the keys")
    parser.set_defaults(usage=parser.format_help)


def _run(arguments: Namespace) -> int:
    if arguments.help or arguments.cfg:
        _show_config(arguments)
        return 0
    from .api.sweep import run_sweep

    report = run_sweep(arguments.overrides, arguments.multirun, arguments.config_dir)
    if report is None:
        return 0
    from .reporting.terminal import show_report

    return show_report(report)


def _show_config(arguments: Namespace) -> None:
    import yaml

    from .config.compose import compose_sweep, config_groups

    configs = compose_sweep(arguments.overrides, True, arguments.config_dir).configs
    if arguments.help:
        print(arguments.usage() + "\nGroups (choose with GROUP=OPTION):")
        for group, options in config_groups(arguments.config_dir).items():
            print(f"  {group}: {', '.join(options)}")
        print("\nKeys (set with KEY=VALUE, as in train.epochs=5):")
        configs = configs[:1]
    print(yaml.safe_dump_all(map(asdict, configs), sort_keys=False), end="")


# MERGED: `gapscope report`


def _configure_report(parser: ArgumentParser) -> None:
    add_study(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="an analysis. key, or store=PATH for the study's records; it holds from now on",
    )


def _report(arguments: Namespace) -> int:
    from .reporting.terminal import show_report
    from .reporting.write import report

    out, overrides = arguments.out, arguments.overrides
    if out is not None and "=" in out and not Path(out).is_dir():
        out, overrides = None, [out, *overrides]
    return show_report(report(out, overrides))


# MERGED: `gapscope cancel`

_PATIENCE_SECONDS = 120
_POLL_SECONDS = 1.0


def _configure_cancel(parser: ArgumentParser) -> None:
    add_study(parser)


def _cancel(arguments: Namespace) -> int:
    from .launch.slurm import queue as scheduler
    from .launch.slurm.queue import Queue
    from .store.study import open_study
    from .support.errors import UserError
    from .support.files import write_json
    from .support.lock import holder_of

    study = open_study(arguments.out)
    queue = Queue(study.folder)
    if queue.entries:
        # The analysis goes first, or the end of the runs would start it.
        scheduler.cancel(scheduler.whole([*queue.analyses, *queue.entries]))
        print(f"Cancelled SLURM jobs: {len(queue.entries)}. Those that run write a checkpoint.")
    write_json(study.folder.cancelled, uuid.uuid4().hex, durable=False)
    holders = [holder_of(lock) for lock in {job.folder.lock for job in study.jobs}]
    if local := sum(holder is not None and holder.job is None for holder in holders):
        print(
            f"Runs that are active outside SLURM: {local}. Those that this study started write a "
            "checkpoint and stop at their next step."
        )
    if queue.trouble and not all(job.is_done() for job in study.jobs):
        raise UserError(f"The study's SLURM jobs were not cancelled. {queue.trouble}")
    if not queue.entries and not local:
        print(f"{study.folder.path} has nothing queued or running.")
        return 0
    # A job that is still ending would look queued to a command repeated at once.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while Queue(study.folder).entries and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    print("Repeat the command that launched them to go on.")
    return 0


# MERGED: `gapscope fetch`


def _configure_fetch(parser: ArgumentParser) -> None:
    add_overrides(parser)


def _fetch(arguments: Namespace) -> int:
    from .config.compose import compose_sweep
    from .data.loading import fetch

    configs = compose_sweep(arguments.overrides, True, arguments.config_dir).configs
    for data in {(config.data.name, config.data.root): config.data for config in configs}.values():
        place = fetch(data)
        print(f"{data.name}: " + (f"in {place}" if place else "nothing to download"))
    return 0


# MERGED: `gapscope measures`


def _configure_measures(parser: ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="only these families")


def _measures(arguments: Namespace) -> int:
    from ..analysis.families import ALWAYS, NAMES, family
    from ..analysis.record import Facts
    from .support.errors import UserError, nearest
    from .support.terminal import say, show_table

    known = (ALWAYS, *NAMES)
    # A run to which everything applies, so that each family names all its probes.
    facts = Facts(
        100, 1000, 1000, "classification", 10, 1000, 50, 10, "sgd", 1e-5, supersample=True
    )
    for name in arguments.families or known:
        if name not in known:
            raise UserError(f"There is no family of measures '{name}'. {nearest(name, known)}")
        found = family(name)
        say(f"\nFamily {name}. Needs the probes: {', '.join(found.probes(facts))}")
        show_table(
            ("measure", "formula", "source"),
            ((measure.name, measure.formula, measure.source) for measure in found.measures),
        )
    return 0


# MERGED: `gapscope verify`


def _configure_verify(parser: ArgumentParser) -> None:
    add_overrides(parser)


def _verify(arguments: Namespace) -> int:
    from .config.compose import compose_sweep
    from .support.terminal import say, show_table

    sweep = compose_sweep(arguments.overrides, arguments.multirun, arguments.config_dir)
    from .reference.verify import verify

    failed = 0
    for config in sweep.configs:
        names = config.data.name, config.model["name"], config.optimizer.name
        say(f"{', '.join(names)}: two short epochs. Each row shows its worst pair of values.")
        checks = verify(config)
        made = [check for check in checks if not check.skipped]
        rows = (
            (
                *(c.name, c.library, f"{c.ours:.7g}", f"{c.reference:.7g}", f"{c.allowed:.1g}"),
                "ok" if c.passed else "DIFFERS",
            )
            for c in made
        )
        show_table(("quantity", "library", "gapscope", "reference", "allowed", ""), rows)
        for check in checks:
            if check.skipped:
                say(f"Skipped {check.name} ({check.library}). {check.skipped}")
        failed += sum(not check.passed for check in made)
    say(f"{failed} checks differ." if failed else "All checks agree.")
    return int(failed > 0)


# MERGED: `gapscope status`. It imports neither torch nor pandas.

if TYPE_CHECKING:
    from .launch.status import JobStatus
    from .store.job import Job
    from .store.study import StudyIndex

_TRACEBACK_LINES = 8
_MOST_NAMES = 5


def _configure_status(parser: ArgumentParser) -> None:
    add_study(parser)


def _status(arguments: Namespace) -> int:
    from .config.schema import differing
    from .launch.slurm.queue import Queue
    from .launch.status import job_status
    from .store.job import JobState
    from .store.study import open_study

    study = open_study(arguments.out)
    queue = Queue(study.folder)
    standings = [_checked(study, job, job_status(job, queue.task_of(job))) for job in study.jobs]
    labels = study.labels
    keys = [key for key in differing(labels) if key != "run"] or ["data", "model", "optimizer"]
    rows = [["run", *keys, "state", "progress", "job", "note"]]
    troubled: dict[tuple[str, str], list[tuple[str, JobStatus]]] = {}
    for job, label, standing in zip(study.jobs, labels, standings, strict=True):
        settings = ["" if label[key] is None else str(label[key]) for key in keys]
        note = standing.reason
        if standing.state in (JobState.FAILED, JobState.INTERRUPTED, JobState.MISSING):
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
    print(f"\n{study.folder.path}: " + ", ".join(f"{counts[s]} {s}" for s in JobState if counts[s]))
    for analysis in queue.analyses:
        print(f"The analysis is job {analysis}, which is {queue.entries[analysis].state.lower()}.")
    if counts[JobState.MISSING]:
        print("If the store is elsewhere, name it: `gapscope report OUT store=PATH`.")
    if queue.trouble and counts[JobState.DONE] < len(standings):
        print(f"The queue is unknown. {queue.trouble}")
    if troubled or (
        counts[JobState.PENDING] and not counts[JobState.RUNNING] and not queue.entries
    ):
        print("To go on, repeat:", *study.commands, sep="\n  ")
    return int(counts[JobState.FAILED] + counts[JobState.MISSING] > 0)


def _checked(study: "StudyIndex", job: "Job", standing: "JobStatus") -> "JobStatus":
    """A run is done only if its files are whole, and its note names the seeds that diverged."""
    from .store.arrays import check_header
    from .store.job import JobState
    from .store.record import damage_in, diverged_seeds
    from .support.errors import UserError

    try:
        if standing.state == JobState.PENDING and not standing.reason:
            lost = [str(loss) for loss in study.reported.losses(job)]
            if not Path(job.config.store).is_dir():
                lost = [f"Its store {job.config.store} is missing."]
            return replace(standing, state=JobState.MISSING, reason=lost[0]) if lost else standing
        if standing.state != JobState.DONE:
            return standing
        if damage := damage_in(job, study.reported.sound(job), check_header):
            raise damage[0]
        diverged = diverged_seeds(job)
    except UserError as error:
        return replace(standing, state=JobState.FAILED, reason=str(error))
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


def _explain(names: list[str], standing: "JobStatus") -> None:
    """Runs that ended the same way are explained once, by the first of them."""
    print(f"\n{standing.state.capitalize()}: {listed(names, _MOST_NAMES)}")
    print(f"  {standing.reason}")
    if standing.detail:
        print(f"  From {standing.log}:")
        for line in standing.detail.splitlines()[-_TRACEBACK_LINES:]:
            print(f"    {line}")
