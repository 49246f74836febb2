"""What a case finds, and the stopwatch that scales a sample of work up to the whole."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_LONG, _ENOUGH = 1.0, 0.05  # seconds


@dataclass(frozen=True)
class Times:
    """Seconds of gapscope, of the plain way, and of a loop that only trains."""

    own: float
    plain: float | None = None
    bare: float | None = None


Case = Callable[[], Times]


@dataclass
class Stopwatch:
    seconds: float = 0.0

    def times(self, count: float, work: Callable[..., T], *arguments: Any) -> T:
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
