"""`gapscope run`"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from .options import add_overrides


def configure(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="accepted: --cfg always resolves")
    parser.add_argument("-h", "--help", action="store_true", help="show the groups and the keys")
    parser.set_defaults(usage=parser.format_help)


def main(arguments: Namespace) -> int:
    if arguments.help or arguments.cfg:
        _show_config(arguments)
        return 0
    from ..sweeping import run_sweep

    report = run_sweep(arguments.overrides, arguments.multirun, arguments.config_dir)
    if report is None:
        return 0
    from ..printing import show_report

    return show_report(report)


def _show_config(arguments: Namespace) -> None:
    import yaml

    from ..config.compose import compose_sweep, config_groups

    configs = compose_sweep(arguments.overrides, True, arguments.config_dir).configs
    if arguments.help:
        print(arguments.usage() + "\nGroups (choose with GROUP=OPTION):")
        for group, options in config_groups(arguments.config_dir).items():
            print(f"  {group}: {', '.join(options)}")
        print("\nKeys (set with KEY=VALUE, as in train.epochs=5):")
        configs = configs[:1]
    print(yaml.safe_dump_all(map(asdict, configs), sort_keys=False), end="")
