"""Numbers, counts and lists as a reader sees them."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import floor, isfinite, log10

# It stands for the dollar signs around a formula in a label that a user meant as math. Unicode
# reserves this code point for a program's own use, so every other dollar sign stays a dollar sign.
MATH = "\ufdd0"

# The one meaning of ±, and of an error bar or band. A 95% interval is written by `with_interval`.
PLUS_MINUS = (
    "Values are means over seeds ± one standard error. That of a loss, an error rate or a gap "
    "covers the sampling of the data too."
)


def number(value: float, digits: int = 3) -> str:
    """Rounded to significant digits, with no exponent from 0.0001 to a million. NaN is blank."""
    if not isfinite(value):
        return ""
    text = f"{value:.{digits}g}"
    mantissa, _, exponent = text.partition("e")
    if not exponent:
        return text
    return f"{float(text):.0f}" if 0 < int(exponent) < 6 else f"{mantissa}e{int(exponent)}"


def with_error(mean: float, stderr: float) -> tuple[str, str]:
    """Both to the same decimal place, unless that takes many digits. The error may be blank."""
    # A value that is the same for every seed leaves only rounding as its error.
    if not (isfinite(stderr) and stderr > 1e-12 * abs(mean)):
        return number(mean), ""
    large, small = floor(log10(max(abs(mean), stderr))), floor(log10(stderr))
    places = max(min(2 - large, 1 - small), -small, 0)
    if places > 5 or large > 4 or large - small > 4:
        return number(mean), number(stderr, 2)
    return f"{mean:z.{places}f}", f"{stderr:.{places}f}"


def with_interval(estimate: float, low: float, high: float) -> str:
    """A signed estimate and its 95% interval, as '+0.021 [0.008, 0.034]'. Never with a ±."""
    sign = "+" if estimate > 0 else ""
    text, half = with_error(estimate, (high - low) / 2)
    if not half:
        return sign + text
    if "e" in text + half:
        return f"{sign}{text} [{number(low)}, {number(high)}]"
    places = len(half.partition(".")[2])
    return f"{sign}{text} [{low:z.{places}f}, {high:z.{places}f}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(count: int, total: int) -> str:
    """Such as '3 of 8 runs', 'both runs' or 'all 8 runs'."""
    if count == total:
        return {1: "the one run", 2: "both runs"}.get(total, f"all {counted(total, 'run')}")
    return f"{count:,} of {counted(total, 'run')}"


def listed(items: Sequence[str], most: int = 8) -> str:
    """'a, b and c', cut short where a sentence would become a table."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def seeds_named(numbers: Iterable[int]) -> str:
    """'seed 3', 'seeds 3 and 7', 'seeds 0 to 9' or 'seeds 0 to 9 and 20 to 29'."""
    seeds, words = sorted(map(int, numbers)), []
    for _, pairs in groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]):
        row = [str(seed) for _, seed in pairs]
        words += [f"{row[0]} to {row[-1]}"] if len(row) > 2 else row
    return f"{'seed' if len(seeds) == 1 else 'seeds'} {listed(words)}"
