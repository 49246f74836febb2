"""Timing whole commands, and printing repeats."""

import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

# A process's peak memory starts at its parent's, so a bare interpreter starts the command.
_WATCH = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(status, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_bytes: int
    output: str


def gapscope(folder: str, *words: str) -> Timed:
    """One command from start-up to its end, in a process of its own."""
    command = [
        sys.executable,
        "-S",
        "-c",
        _WATCH,
        sys.executable,
        "-m",
        "gapscope.pipeline",
        *words,
    ]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    status, seconds, peak = ended.stdout.split()
    if int(status):
        raise SystemExit(f"gapscope {' '.join(words)} failed:\n{ended.stderr[-2000:]}")
    return Timed(
        float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), ended.stderr
    )


def spread(values: Sequence[float], unit: str) -> str:
    """The median, with the range of the repeats."""
    text = f"{statistics.median(values):.4g}{unit}"
    return text + (f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else "")
