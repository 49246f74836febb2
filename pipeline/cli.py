"""The `gapscope` command: its subcommands, their arguments, and how errors end the process.

Each subcommand imports what it needs when it runs. So `--help`, `status` and `cancel` load neither
torch nor pandas, `report` loads no torch, and a mistyped key is refused at once.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from .support.errors import UserError, nearest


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
    """Not argparse's subparsers, since they cannot mix options among the overrides."""
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:10}{each.purpose}" for name, each in _COMMANDS.items())
        print(f"usage: gapscope COMMAND [--help] ...\n\n{listing}")
        return 0
    name = words[0]
    if name == "--version":
        from importlib.metadata import version

        print(version("gapscope"))
        return 0
    if name not in _COMMANDS:
        raise UserError(f"There is no command '{name}'. {nearest(name, _COMMANDS)}")
    command = _COMMANDS[name]
    parser = ArgumentParser(
        f"gapscope {name}", description=command.purpose, conflict_handler="resolve"
    )
    command.add_arguments(parser)
    return command.execute(parser.parse_intermixed_args(words[1:]))


def _sweep_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over listed values")
    parser.add_argument("-cd", "--config-dir", help="a folder with config groups of your own")


def _study_argument(parser: ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", metavar="OUT", help="the study (default: the latest)")


def _run_arguments(parser: ArgumentParser) -> None:
    _sweep_arguments(parser)
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="accepted: --cfg always resolves")
    parser.add_argument("-h", "--help", action="store_true", help="show the groups and the keys")
    parser.set_defaults(usage=parser.format_help)


def _report_arguments(parser: ArgumentParser) -> None:
    _study_argument(parser)
    meaning = "an analysis. key, or store=PATH for the study's records; it holds from now on"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=meaning)


def _measures_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="only these families")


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


def _status(arguments: Namespace) -> int:
    from .reporting.status_display import show_status

    return show_status(arguments.out)


def _cancel(arguments: Namespace) -> int:
    from .launch.cancel import cancel

    cancel(arguments.out)
    return 0


def _report(arguments: Namespace) -> int:
    from .reporting.terminal import show_report
    from .reporting.write import report

    out, overrides = arguments.out, arguments.overrides
    if out is not None and "=" in out and not Path(out).is_dir():
        out, overrides = None, [out, *overrides]
    return show_report(report(out, overrides))


def _fetch(arguments: Namespace) -> int:
    from .config.compose import compose_sweep
    from .data.loading import fetch

    configs = compose_sweep(arguments.overrides, True, arguments.config_dir).configs
    for data in {(config.data.name, config.data.root): config.data for config in configs}.values():
        place = fetch(data)
        print(f"{data.name}: " + (f"in {place}" if place else "nothing to download"))
    return 0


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


def _measures(arguments: Namespace) -> int:
    from ..analysis.families import ALWAYS, NAMES, family
    from ..analysis.record import Facts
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


class _Command(NamedTuple):
    execute: Callable[[Namespace], int]  # returns the exit status
    add_arguments: Callable[[ArgumentParser], None]
    purpose: str


_COMMANDS = {
    "run": _Command(
        _run, _run_arguments, "train and measure a run or a sweep, then write its tables"
    ),
    "status": _Command(_status, _study_argument, "show each run's state, progress and failure"),
    "cancel": _Command(_cancel, _study_argument, "stop a study's queued and running jobs"),
    "report": _Command(
        _report, _report_arguments, "turn a study's records into tables, figures and report.html"
    ),
    "fetch": _Command(_fetch, _sweep_arguments, "download the data that a config needs"),
    "verify": _Command(
        _verify, _sweep_arguments, "set a config's numbers beside the reference libraries'"
    ),
    "measures": _Command(
        _measures, _measures_arguments, "list each measure with its formula, source and needs"
    ),
}
