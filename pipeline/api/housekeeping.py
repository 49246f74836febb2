"""The arguments of `gapscope ls`, `rm`, `gc` and `export`, and what they print.

Each command imports what it needs when it runs, so that `--help` stays quick.
"""

from argparse import ArgumentParser, Namespace

from ..support.errors import UserError


def add_arguments(command: str, parser: ArgumentParser) -> None:
    add = parser.add_argument
    if command == "ls":
        add("outs", nargs="*", metavar="OUT", help="the studies (default: all that can be found)")
    if command in ("rm", "export"):
        add("out", metavar="OUT", help="the study")
    if command == "rm":
        meaning = "a run's id, or KEY=VALUE for the runs that have all such settings"
        add("runs", nargs="+", metavar="RUN", help=meaning)
    if command == "export":
        add("target", metavar="FILE.zip", help="the file to write")
        add("--no-weights", action="store_true", help="leave out the weights, which no table needs")
        add(
            "--with-code", action="store_true", help="add the modules of yours that the runs import"
        )
        add("--with-data", action="store_true", help="add the data files of yours that they read")
    if command == "gc":
        meaning = "a store (default: outputs/runs, and those of the studies nearby)"
        add("stores", nargs="*", metavar="store=PATH", help=meaning)
        add("--delete", action="store_true", help="delete the records, instead of listing them")
        meaning = "also look for studies anywhere in this folder"
        add("--search", action="append", default=[], metavar="FOLDER", help=meaning)
        meaning = "this study has been deleted, and has left no copy"
        add("--forget", action="append", default=[], metavar="OUT", help=meaning)
        meaning = "no copies or older studies exist, besides those that gc finds"
        add("--no-other-studies", action="store_true", help=meaning)


def ls(arguments: Namespace) -> int:
    from ..housekeeping.listing import show_studies

    return show_studies(arguments.outs)


def rm(arguments: Namespace) -> int:
    from ..housekeeping.remove import remove_runs

    for title in remove_runs(arguments.out, arguments.runs):
        print(f"Removed {title}")
    print(
        "The records stay in the store. `gapscope gc` lists those that no study uses.\n", flush=True
    )
    from ..reporting.terminal import show_report
    from ..reporting.write import report

    show_report(report(arguments.out))
    return 0


def gc(arguments: Namespace) -> int:
    from ..housekeeping.garbage import Assurances, collect_garbage

    for word in arguments.stores:
        if not word.removeprefix("store=") or not word.startswith("store="):
            raise UserError(f"gc takes only stores, as in store=outputs/runs, and not '{word}'.")
    stores = [word.removeprefix("store=") for word in arguments.stores]
    assurances = Assurances(arguments.search, arguments.forget, arguments.no_other_studies)
    collect_garbage(stores, assurances, arguments.delete)
    return 0


def export(arguments: Namespace) -> int:
    from ..housekeeping.export import Carried, export_study

    carried = Carried(not arguments.no_weights, arguments.with_code, arguments.with_data)
    print(*export_study(arguments.out, arguments.target, carried), sep="\n")
    return 0
