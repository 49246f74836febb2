"""The values that a setting may take, declared in the annotation of its dataclass field.

    tolerance: Fraction = 0.01
    points: Count | None = None
    shuffles: Annotated[int, Range(100, 100_000)] = 200
    method: Annotated[str, OneOf("whittle", "rescaled_range")] = "whittle"

`pipeline/config/checks.py` reads these declarations and refuses any other value. A field of type
`int` takes whole numbers only, and None passes where the type allows it.

Every `int` needs an upper limit. Set it far above real use, so that it catches a slip of a few
digits. `pipeline/jobs/limits.py` limits the products of sizes.
"""

import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

_LARGEST = sys.float_info.max


@dataclass(frozen=True)
class Range:
    """The limits `least` and `most` are included, and `above` and `below` are not.

    NaN is in no range, and infinity only in one with `most=math.inf`.
    """

    least: float = -_LARGEST
    most: float = _LARGEST
    _: KW_ONLY
    above: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            self.least <= value <= self.most
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        """As in "of at least 0 and below 1", to follow "a number"."""
        words = "of at least", "above", "at most", "below"
        limits = zip(words, (self.least, self.above, self.most, self.below), strict=True)
        return " and ".join(f"{w} {x:,}" for w, x in limits if x is not None and abs(x) < _LARGEST)


class OneOf:
    """One of a few `names`. The `synonyms` are accepted too, but an error does not offer them."""

    def __init__(self, *names: str, synonyms: Iterable[str] = ()) -> None:
        self.names = names
        self.accepted = {*names, *synonyms}


MAX_COUNT = 10_000_000

Count = Annotated[int, Range(1, MAX_COUNT)]
# A count of things that are compared with each other, or whose spread is taken.
Several = Annotated[int, Range(2, MAX_COUNT)]
# A number of steps, or of points among a run's steps.
Steps = Annotated[int, Range(2, 1_000_000)]
Examples = Annotated[int, Range(1, 1_000_000_000)]
Positive = Annotated[float, Range(above=0)]
NotNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(above=0, below=1)]
