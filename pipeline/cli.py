"""The `gapscope` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from .errors import UserError, nearest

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
    command = import_module(f"{__package__}.commands.{name}")
    parser = argparse.ArgumentParser(
        f"gapscope {name}", description=COMMANDS[name], conflict_handler="resolve"
    )
    command.configure(parser)
    return command.main(parser.parse_intermixed_args(words[1:]))
