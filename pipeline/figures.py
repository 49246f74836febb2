"""`python -m gapscope.pipeline.figures`: the papers' experiments in one process, a study each."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from ..analysis.figures.papers import FIGURES
from . import cli
from .config.compose import SMALLER_SCALES

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """An experiment that fails does not stop the others, but makes the exit status 1."""
    parser = ArgumentParser("python -m gapscope.pipeline.figures", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every experiment")
    parser.add_argument("--scale", choices=[*SMALLER_SCALES, "paper"], default="quick")
    parser.add_argument("--out", type=Path, help="the folder of the studies")
    parser.add_argument("--only", action="append", choices=FIGURES, metavar="EXPERIMENT")
    arguments = parser.parse_intermixed_args(argv)
    for override in arguments.overrides:
        if (key := override.partition("=")[0]) in ("experiment", "scale", "out"):
            parser.error(f"{key} is set for each figure. Use --only, --scale and --out instead.")
    suffix = "" if arguments.scale == "quick" else f"-{arguments.scale}"
    failed = []
    for name in arguments.only or FIGURES:
        print(f"== {name}", flush=True)
        chosen = [f"experiment={name}", f"scale={arguments.scale}"]
        if arguments.out is not None:
            out = QuotedString(str(arguments.out / f"{name}{suffix}"), Quote.double)
            chosen.append(f"out={out.with_quotes()}")
        status = cli.main(["run", "-m", *chosen, *arguments.overrides])
        if status == _INTERRUPTED:
            return status
        if status:
            failed.append(name)
    if failed:
        print(f"gapscope: not completed: {', '.join(failed)}. See each above.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
