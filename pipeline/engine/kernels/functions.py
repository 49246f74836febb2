"""Elementary functions of float32 vectors, each within about two units of the last place."""

import math
from collections.abc import Callable

import numpy as np

from .language import FLOAT, INT32, Value

_MANTISSA = 23  # bits
# ln 2 as a sum. The first part has few bits, so its product with an exponent is exact.
_LN2 = 355 / 512, math.log(2) - 355 / 512
# Below this, eˣ is no normal float32.
_LOWEST_POWER = -87.0


def _fitted(function: Callable, low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that agrees with `function` at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return [float(each.real) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def log(x: Value) -> Value:
    """For positive, finite x. With x = 2ᵉ(1 + f) and 1 + f near 1, it is e·ln 2 + log(1 + f)."""
    bits, root = x.bits_as(INT32), math.sqrt(0.5)
    exponent = (bits - int(np.float32(root).view(np.int32))) & -(1 << _MANTISSA)
    f = (bits - exponent).bits_as(FLOAT) - 1
    series = f.polynomial(_fitted(lambda f: np.log1p(f) / f, root - 1, 2 * root - 1, 8))
    return exponent.to(FLOAT).times_plus(math.log(2) / 2**_MANTISSA, f * series)


def log1p(x: Value) -> Value:
    """For x ≥ 0. Infinity and NaN give NaN. The last term puts back what 1 + x rounded off."""
    total = x + 1
    return log(total) + (x - (total - 1)) / total


def exp(x: Value) -> Value:
    """For x ≤ 0 or NaN. With x = n·ln 2 + r and a whole n, it is 2ⁿeʳ."""
    rounder = 1.5 * 2**_MANTISSA + 127  # adding it leaves n + 127, the exponent of 2ⁿ, in the bits
    shifted = x.times_plus(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.times_plus(-_LN2[1], n.times_plus(-_LN2[0], x))
    series = r.polynomial([1.0, *_fitted(lambda r: np.expm1(r) / r, -0.35, 0.35, 5)])
    power = (shifted.bits_as(INT32) << _MANTISSA).bits_as(FLOAT)
    return x.code.like(x, 0).where(x < _LOWEST_POWER, series * power)


def on_circle(radius: Value, angle: Value) -> tuple[Value, Value]:
    """radius · cos and radius · sin of an int32 `angle`, whose range is one turn."""
    # Dropping the top bit turns the angle into the right half of the circle, and flips both signs.
    flipped = (angle + 2**30) & -(2**31)
    radius = (radius.bits_as(INT32) ^ flipped).bits_as(FLOAT)
    x = (angle << 1).to(FLOAT) * (math.pi / 2**32)
    square, most = x * x, (math.pi / 2) ** 2
    cosine = square.polynomial(_fitted(lambda s: np.cos(s**0.5), 0, most, 4))
    sine = square.polynomial(_fitted(lambda s: np.sin(s**0.5) / s**0.5, 0, most, 4))
    return radius * cosine, radius * x * sine
