"""Points as offsets from the first, so that their inner products give accurate distances."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, as_float64


class Offsets(NamedTuple):
    """The points are `origin + scale * values`, and `norms` the squared lengths of `values`."""

    origin: Array
    values: Array
    norms: Array
    scale: float


@np.errstate(all="ignore")
def offsets_of(points: Any) -> Offsets:
    """Of (points, dimensions). The first k offsets keep their digits, however close they lie."""
    points = as_float64(points)
    if points.ndim != 2 or points.size == 0:
        raise ValueError(
            f"points must have shape (points, dimensions), at least (1, 1), not {points.shape}."
        )
    values = points - points[0]
    norms = np.einsum("ij,ij->i", values, values)
    if 1e-100 < norms.max() < 1e100:  # no square overflows, or vanishes if it matters
        return Offsets(points[0], values, norms, 1.0)
    scale = float(np.abs(values).max())
    if not math.isfinite(scale):
        raise ValueError(
            "The points have non-finite coordinates (NaN or infinity), so their distances are "
            "undefined. Leave those points out."
        )
    values /= scale or 1
    return Offsets(points[0], values, np.einsum("ij,ij->i", values, values), scale)
