"""The diameter of a set of points, and of a trajectory as it grows."""

from typing import Any

import numpy as np

from ..arrays import Array
from .offsets import offsets_of


def diameter(points: Any) -> float:
    """The largest distance between two rows of `points` (points, dimensions).

    Time grows with the square of the number of points; memory does not.
    """
    return float(running_diameter(points)[-1])


def running_diameter(points: Any) -> Array:
    """Entry k is the largest distance among the first k + 1 of `points` (points, dimensions)."""
    _, values, norms, scale = offsets_of(points)
    count, dimensions = values.shape
    # A block's products fit in the cache, unless larger ones spare more passes over the points.
    block, farthest = max(64, 2**18 // count, min(dimensions, 1024)), np.empty(count)
    for start in range(0, count, block):
        new, places = slice(start, start + block), np.arange(min(block, count - start))
        # Half of each squared distance, less the new point's own share of it.
        among = norms[new] / 2 - values[new] @ values[new].T
        farthest[new] = among.max(1, where=places <= places[:, None], initial=-np.inf)
        if start:
            before = values[new] @ values[:start].T
            np.subtract(norms[:start] / 2, before, out=before)
            np.maximum(farthest[new], before.max(1), out=farthest[new])
    return scale * np.sqrt(np.maximum.accumulate(2 * farthest + norms))
