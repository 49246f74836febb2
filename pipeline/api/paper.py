"""The arguments of `gapscope table` and `gapscope plot`, which are those of `Study`'s methods."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..support.errors import UserError

_MEASURES = "measures with commas between them; NAME:published picks that variant"
_FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv"}


def add_arguments(command: str, parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("out", nargs="?", metavar="OUT", help="the study (default: the latest)")
    if command == "table":
        add("--measures", default=(), help=f"{_MEASURES} (default: the gaps and the main bounds)")
        add("--format", help="markdown, latex or csv (default: that of FILE, or else markdown)")
        output = "a .md, .tex or .csv file (default: print the table)"
        add("-o", "--output", type=Path, metavar="FILE", help=output)
        add("--keys", default=(), help="the keys' columns, in order (default: those that vary)")
        add("--digits", type=int, help="decimal places (default: they follow the standard error)")
        add("--transpose", action="store_true", help="a row for each measure")
    else:
        add("--x", help="epoch, step, a key, parameters or a measure")
        add("--y", default=(), help=_MEASURES)
        add("--paired", action="store_true", help="in place of --x: the forest plot of --y")
        add("--hue", default=(), metavar="KEYS", help="a colour for each value")
        add("--col", metavar="KEY", help="a column of panels for each value, or for each 'measure'")
        add("--row", metavar="KEY", help="a row of panels for each value, or for each 'measure'")
        add("--logx", action="store_true", help="a logarithmic x axis")
        logy = "a logarithmic y axis for these measures, or for all"
        add("--logy", nargs="?", const=True, default=False, metavar="MEASURES", help=logy)
        add("--overlay", action="store_true", help="one y axis, even for different units")
        add("--xlabel", help="the words under the x axis")
        add("--ylabel", action="append", help="the words beside a y axis; once for each axis")
        add("--width", type=float, metavar="INCHES", help="such as 3.25 for one column of a paper")
        output = "a .pdf, .png or .svg file (default: plot.pdf)"
        add("-o", "--output", type=Path, default="plot.pdf", metavar="FILE", help=output)
    add("--variant", default="standard", help="standard (the default) or published")
    where = "only these runs, as in optimizer=sgd,adam or 'model.width>=64'; may be repeated"
    add("--where", action="append", default=[], metavar="CONDITION", help=where)
    label = "your words for a measure, a key, a value or KEY:VALUE; may be repeated"
    add("--label", action="append", default=[], metavar="OLD=NEW", help=label)
    add("--math", action="store_true", help="set what your labels have between $ signs as math")


def table(arguments: Namespace) -> int:
    options = _options(arguments)
    path = options.pop("output")
    options["format"] = options["format"] or _FORMATS.get(path.suffix.lower() if path else ".md")
    if not options["format"]:
        raise UserError(f"{path} must end in .md, .tex or .csv, or else give --format.")
    from ..support.files import replacing
    from .study import load

    text = load(arguments.out).table_text(**options)
    if path is None:
        sys.stdout.write(text)
    else:
        with replacing(path.expanduser()) as temporary:
            temporary.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")
    return 0


def plot(arguments: Namespace) -> int:
    options = _options(arguments)
    from ..reporting.paper_plot import format_of, save
    from .study import load

    format_of(path := options.pop("output").expanduser())
    save(load(arguments.out).plot(**options), path)
    print(f"Wrote {path}")
    return 0


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name != "out"}
    labels = {}
    for text in options.pop("label"):
        old, equals, labels[old] = text.partition("=")
        if not (old and equals):
            raise UserError(f"--label needs OLD=NEW, as in 'error_gap=Gap', not '{text}'.")
    return options | {"labels": labels}
