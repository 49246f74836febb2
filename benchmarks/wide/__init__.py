"""Inputs that nothing was tuned to, each against the plain way of getting the same number."""

from . import commands, library, runs
from .case import Times
from .plain import AFTER_TRAINING

_WORST = 5


def compare(only: str | None = None) -> None:
    """Time the cases whose name contains `only`, or else all."""
    cases = runs.CASES | library.CASES | commands.CASES
    names = [name for name in cases if (only or "") in name]
    if not names:
        raise SystemExit(f"No case's name contains '{only}'. They are:\n" + "\n".join(cases))
    print(f"  Runs change: gapscope run {runs.BASE}")
    print("  Plain ways are timed on one seed, one point or a few steps, and scaled up.")
    print("  The bare loop only trains, with BackPACK's batch log-dets under `information`.")
    print("  Start-up is left out, except for the commands.")
    print(f"  Training and the gaps are left out for {', '.join(AFTER_TRAINING)}.")
    width = max(map(len, names))
    print(f"  {'':{width}} {'gapscope':>11} {'plain':>11} {'speed-up':>9} {'over bare':>9}")
    found = {}
    for name in names:
        found[name] = cases[name]()
        print(f"  {name:{width}} {_columns(found[name])}", flush=True)
    ratios = {name: times.plain / times.own for name, times in found.items() if times.plain}
    if ratios:
        print("  The worst cases:")
    for name in sorted(ratios, key=ratios.__getitem__)[:_WORST]:
        print(f"  {name:{width}} {_columns(found[name])}")


def _columns(times: Times) -> str:
    seconds = [f"{each:9.4g} s" for each in (times.own, times.plain) if each]
    ratios = [f"{each / times.own:8.2f}x" for each in (times.plain, times.bare) if each]
    return " ".join(seconds + ratios)
