"""`gapscope report`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .options import add_study


def configure(parser: ArgumentParser) -> None:
    add_study(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="an analysis. key, or store=PATH for the study's records; it holds from now on",
    )


def main(arguments: Namespace) -> int:
    from ..printing import show_report
    from ..reporting import report

    out, overrides = arguments.out, arguments.overrides
    if out is not None and "=" in out and not Path(out).is_dir():
        out, overrides = None, [out, *overrides]
    return show_report(report(out, overrides))
