"""Timing a function, a sample of work or a whole command, and the machine's best rates."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch.nn import functional

T = TypeVar("T")
_LONG, _ENOUGH = 1.0, 0.05  # seconds
_SIDE = 2048
_REPEATS = 10
# A process's peak memory starts at its parent's, so a bare interpreter starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(status, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Times:
    """Seconds of gapscope, of the plain way, and of a loop that only trains."""

    ours: float
    plain: float | None = None
    bare: float | None = None


Case = Callable[[], Times]


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """What one call of `work(*arguments)` takes."""
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


@dataclass
class Stopwatch:
    """Adds up what much work would take, from one timed sample of each part."""

    seconds: float = 0.0

    def add(self, count: float, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work(*arguments)`, and add `count` times what it takes.

        Short work is repeated and its best time counts, so that no first call's cost is scaled up.
        """
        taken: list[float] = []
        while sum(taken) < (_LONG if len(taken) < 2 else _ENOUGH):
            started = time.perf_counter()
            result = work(*arguments)
            taken.append(time.perf_counter() - started)
        self.seconds += count * min(taken)
        return result


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_bytes: int
    output: str


def gapscope(folder: str, *words: str) -> Timed:
    """One command from start-up to its end, in a process of its own."""
    launcher = [sys.executable, "-S", "-c", _LAUNCHER]
    command = [*launcher, sys.executable, "-m", "gapscope.pipeline", *words]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    status, taken, peak = ended.stdout.split()
    if int(status):
        raise SystemExit(f"gapscope {' '.join(words)} failed:\n{ended.stderr[-2000:]}")
    return Timed(float(taken), int(peak) * (1 if sys.platform == "darwin" else 1024), ended.stderr)


def spread(values: Sequence[float], unit: str) -> str:
    """The median, with the range of the repeats."""
    text = f"{statistics.median(values):.4g}{unit}"
    return text + (f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else "")


@cache
def product_rate(device: torch.device) -> float:
    """Float32 operations a second in a large matrix product, by the fastest library at hand."""
    matrix = torch.randn(_SIDE, _SIDE, device=device)
    ways: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if device.type == "cpu":
        image, kernel = matrix.view(1, 64, -1, _SIDE).permute(0, 3, 1, 2), matrix[..., None, None]
        ways += [lambda: matrix.numpy() @ matrix.numpy(), lambda: functional.conv2d(image, kernel)]
    return 2 * _SIDE**3 / min(_fastest(way, device) for way in ways)


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second in reading an array far larger than the caches."""
    values = torch.ones(2**28, device=device)
    return values.nbytes / _fastest(values.sum, device)


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    found = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        found.append(time.perf_counter() - started)
    return min(found)
