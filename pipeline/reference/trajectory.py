"""Hurst exponents by the package hurst, and the enclosing ball by cyminiball."""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from ...analysis.arrays import Array, as_float64

_PACKAGE_KINDS = {"increments": "change", "path": "random_walk"}


def rescaled_range(series: Any, kind: str) -> Array:
    """`compute_Hc` on each column of `series` (time, series), with NaN where the package gives up.

    `kind` is "increments" or "path". The package gives up on a series that is short, constant or
    non-finite.
    """
    from hurst import compute_Hc

    columns = np.atleast_2d(as_float64(series).T)
    exponents = np.full(len(columns), np.nan)
    # The package makes NumPy's warnings into errors, and leaves them so when it raises.
    with np.errstate(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for index, column in enumerate(columns):
            with suppress(ValueError, FloatingPointError):
                exponents[index] = compute_Hc(column, kind=_PACKAGE_KINDS[kind])[0]
    return exponents


def ball_radius(points: Any) -> float | None:
    """The radius of the smallest ball around `points` (points, dimensions), by cyminiball.

    Returns None if that optional package is not installed. Its time can grow exponentially with
    the number of points on the ball's surface, so keep to a few dozen points in high dimensions.
    """
    try:
        import cyminiball
    except ImportError:
        return None
    points = as_float64(points)
    if not np.isfinite(points).all():
        raise ValueError("The points have non-finite coordinates. Leave those points out.")
    # With offsetsᵀ = QR, the columns of R are the same points in no more dimensions than points.
    reduced = np.transpose(np.linalg.qr((points - points.mean(axis=0)).T, mode="r"))
    _, squared_radius = cyminiball.compute(np.ascontiguousarray(reduced))
    return math.sqrt(squared_radius)
