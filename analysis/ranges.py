"""The values that a setting may take, declared in the annotation of its dataclass field.

    tolerance: Fraction = 0.01
    points: Count | None = None
    shuffles: Annotated[int, Range(100, 100_000)] = 200
    method: Annotated[str, OneOf("whittle", "rescaled_range")] = "whittle"

`pipeline/config/checks.py` reads these declarations and refuses any other value. A field of type
`int` takes whole numbers only, and None passes where the type allows it.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated


@dataclass(frozen=True)
class Range:
    """Finite numbers. The limits `least` and `most` are included, `above` and `below` are not."""

    least: float = -math.inf
    most: float = math.inf
    _: KW_ONLY
    above: float = -math.inf
    below: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.least <= value <= self.most and self.above < value < self.below

    def __str__(self) -> str:
        """As in "of at least 0 and below 1", to follow "a number"."""
        limits = {
            "of at least": self.least,
            "above": self.above,
            "at most": self.most,
            "below": self.below,
        }
        return " and ".join(f"{word} {x:,}" for word, x in limits.items() if math.isfinite(x))


class OneOf:
    """One of a few names."""

    def __init__(self, *names: str) -> None:
        self.names = names


MAX_COUNT = 10_000_000

Count = Annotated[int, Range(1, MAX_COUNT)]
# A count of things that are compared with each other, or whose spread is taken.
Several = Annotated[int, Range(2, MAX_COUNT)]
Positive = Annotated[float, Range(above=0)]
NotNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(above=0, below=1)]
