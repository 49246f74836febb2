"""`gapscope run` with all defaults: its time, its record, and the time of repeating it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from .timing import gapscope, seconds, spread


def compare(repeats: int, release: str | None = None) -> None:
    """`release` is a folder that holds another release's source as `gapscope/`, to time as well."""
    if release is not None and not Path(release, "gapscope/pipeline").is_dir():
        raise SystemExit(f"{release} must hold a release's source as gapscope/.")
    found: dict[str, list[float]] = {}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            times = {"the run": gapscope(folder, "run").seconds}
            times["its repeat"] = gapscope(folder, "run").seconds
            size = sum(path.stat().st_size for path in Path(folder, "outputs/runs").rglob("*"))
        times["import torch"] = seconds(
            subprocess.check_call, [sys.executable, "-c", "import torch"]
        )
        if release is not None:
            with tempfile.TemporaryDirectory() as folder:
                # Python finds a package in the working folder first.
                Path(folder, "gapscope").symlink_to(Path(release, "gapscope").resolve())
                times["the other release"] = gapscope(folder, "run").seconds
        for name, value in times.items():
            found.setdefault(name, []).append(value)
    for name, values in found.items():
        print(f"  {name}: {spread(values, ' s')}")
    for ours, theirs in (("the run", "the other release"), ("its repeat", "import torch")):
        if theirs in found:
            shares = [a / b for a, b in zip(found[ours], found[theirs], strict=True)]
            print(f"  {ours} takes {spread(shares, '')} of the time of {theirs}")
    print(f"  the record: {size / 1e6:.1f} MB")
