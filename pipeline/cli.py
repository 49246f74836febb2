"""The `gapscope` command: its subcommands, their arguments, and how errors end the process.

Each subcommand imports what it needs when it runs. So `--help`, `status` and `cancel` load neither
torch nor pandas, `report` loads no torch, and a mistyped key is refused at once.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from io import TextIOWrapper
from pathlib import Path

from .api import housekeeping, paper
from .support.collector import loading_libraries, own_process
from .support.errors import UserError, nearest

_SET_BY_GAPSCOPE = ("origins", "noise_var_fixed", "compared_seeds")


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 for a failed run or lost record, 2 for bad input, 130 after Ctrl-C."""
    if argv is None:
        own_process()
    if isinstance(sys.stdout, TextIOWrapper):  # the locale's own encoding may lack ± and τ
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"gapscope: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # its reader has had enough, as in `gapscope ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        remedy = "Check the path, its permissions and free space."
        print(f"gapscope: {error}. {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gapscope: stopped. Repeat the command to go on.", file=sys.stderr)
        return 130


def _dispatch(words: list[str]) -> int:
    """Not argparse's subparsers, since they cannot mix options among the overrides."""
    if not words or words[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:10}{purpose}" for name, (_, purpose) in _COMMANDS.items())
        print(f"usage: gapscope COMMAND [--help] ...\n\n{listing}")
        return 0
    name = words[0]
    if name == "--version":
        from importlib.metadata import version

        print(version("gapscope"))
        return 0
    if name not in _COMMANDS:
        raise UserError(f"There is no command '{name}'. {nearest(name, _COMMANDS)}")
    execute, purpose = _COMMANDS[name]
    return execute(_parser(name, purpose).parse_intermixed_args(words[1:]))


def _parser(command: str, purpose: str) -> ArgumentParser:
    parser = ArgumentParser(f"gapscope {command}", description=purpose, conflict_handler="resolve")
    add = parser.add_argument
    if command in ("run", "fetch", "verify"):
        add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        add("-m", "--multirun", action="store_true", help="sweep over listed values")
        add("-cd", "--config-dir", help="a folder with config groups of your own")
    if command == "run":
        add("-c", "--cfg", choices=["job"], help="print the config instead of running")
        add("--resolve", action="store_true", help="accepted: --cfg always resolves")
        add("-h", "--help", action="store_true", help="show the groups and the keys")
        parser.set_defaults(usage=parser.format_help)
    if command in ("status", "cancel", "report"):
        add("out", nargs="?", metavar="OUT", help="the study (default: the latest)")
    if command == "extend":
        add("out", nargs="?", metavar="OUT", help="the study (default: the latest)")
        meaning = "measures, plugins, seeds, device, or a probes., analysis. or launcher. key"
        add("overrides", nargs="*", metavar="KEY=VALUE", help=meaning)
        add("-cd", "--config-dir", help="a folder with config groups of your own")
    if command == "report":
        meaning = "an analysis. key, or store=PATH for the study's records; it holds from now on"
        add("overrides", nargs="*", metavar="KEY=VALUE", help=meaning)
        add("--out", dest="both", metavar="BOTH", help="join several studies OUT into this one")
    if command in ("table", "plot"):
        paper.add_arguments(command, parser)
    housekeeping.add_arguments(command, parser)
    if command == "measures":
        add("names", nargs="*", metavar="NAME", help="only these families or measures")
        add("--plugins", nargs="+", default=[], metavar="MODULE", help="your own measures")
    return parser


def _run(arguments: Namespace) -> int:
    if arguments.help or arguments.cfg:
        _show_config(arguments)
        return 0
    with loading_libraries():
        from .api.sweep import run_sweep

    report = run_sweep(arguments.overrides, arguments.multirun, arguments.config_dir)
    if report is None:
        return 0
    from .reporting.terminal import show_report

    return show_report(report)


def _extend(arguments: Namespace) -> int:
    from .api.extend import extend_study

    out, overrides = arguments.out, arguments.overrides
    if out is not None and "=" in out and not Path(out).is_dir():
        out, overrides = None, [out, *overrides]
    if (report := extend_study(out, overrides, arguments.config_dir)) is None:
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
    shown = [asdict(config) | {"optimizer": config.optimizer.as_typed()} for config in configs]
    if arguments.help:
        shown = [{key: value for key, value in shown[0].items() if key not in _SET_BY_GAPSCOPE}]
    print(yaml.safe_dump_all(shown, sort_keys=False), end="")


def _status(arguments: Namespace) -> int:
    from .reporting.status_display import show_status

    return show_status(arguments.out)


def _cancel(arguments: Namespace) -> int:
    from .launch.cancel import cancel

    cancel(arguments.out)
    return 0


def _report(arguments: Namespace) -> int:
    with loading_libraries():
        from .reporting.terminal import show_report
        from .reporting.write import report

    words = [word for word in (arguments.out, *arguments.overrides) if word is not None]
    overrides = [word for word in words if "=" in word and not Path(word).is_dir()]
    outs = [word for word in words if word not in overrides]
    # `out=` names the study that is written, as it does for `run`.
    named = [word.removeprefix("out=") for word in overrides if word.startswith("out=")]
    overrides = [word for word in overrides if not word.startswith("out=")]
    both = next(reversed(named), None) if arguments.both is None else arguments.both
    if both is not None:
        if outs or not named:
            from .housekeeping.combine import combine

            combine(outs, both, overrides)
        outs = [both]
    if outs[1:]:
        raise UserError(
            f"'{outs[1]}' is not of the form KEY=VALUE. If it is a second study, name a folder for "
            "the report on both: `gapscope report A B --out BOTH`."
        )
    return show_report(report(next(iter(outs), None), overrides))


def _fetch(arguments: Namespace) -> int:
    from .config.compose import compose_sweep
    from .data.builtin import fetch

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
        rows = []
        for check in made:
            values = f"{check.ours:.7g}", f"{check.reference:.7g}", f"{check.allowed:.1g}"
            rows.append((check.name, check.library, *values, "ok" if check.passed else "DIFFERS"))
        show_table(("quantity", "library", "gapscope", "reference", "allowed", ""), rows)
        for check in checks:
            if check.skipped:
                say(f"Skipped {check.name} ({check.library}). {check.skipped}")
        failed += sum(not check.passed for check in made)
    say(f"{failed} checks differ." if failed else "All checks agree.")
    return int(failed > 0)


def _measures(arguments: Namespace) -> int:
    from .reporting.catalog import show_measures

    show_measures(arguments.names, arguments.plugins)
    return 0


# For each command, the function that runs it and returns the exit status, and its purpose.
_COMMANDS = {
    "run": (_run, "train and measure a run or a sweep, then write its tables"),
    "extend": (_extend, "add measures, plugins or seeds to every run of a study"),
    "status": (_status, "show each run's state, progress and failure"),
    "cancel": (_cancel, "stop a study's queued and running jobs"),
    "report": (_report, "turn a study's records into tables, figures and report.html"),
    "table": (paper.table, "print one table for a paper, as Markdown, LaTeX or CSV"),
    "plot": (paper.plot, "draw one figure for a paper, as PDF, PNG or SVG"),
    "ls": (housekeeping.ls, "list studies and their runs, with settings, seeds and size"),
    "rm": (housekeeping.rm, "take runs out of a study, and keep their records"),
    "gc": (housekeeping.gc, "list the records that no study uses, or delete them"),
    "export": (housekeeping.export, "pack a study with its records into a zip file"),
    "fetch": (_fetch, "download the data that a config needs"),
    "verify": (_verify, "set a config's numbers beside the reference libraries'"),
    "measures": (_measures, "explain each measure: its meaning, formulas and symbols"),
}
