"""The array type of the analysis, the conversion to it, and arithmetic that all parts use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def as_float64(values: Any) -> Array:
    """`values` (a NumPy array, a tensor on any device, or nested lists) as a float64 array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
        return np.asarray(values.numpy())
    return np.asarray(values, dtype=np.float64)


def ratio(above: Array, below: Array, otherwise: float = np.nan) -> Array:
    """`above / below`, and `otherwise` where `below` is 0."""
    return np.where(below == 0, otherwise, above / np.where(below == 0, 1, below))


def jackknife_error(estimates: Array) -> Array:
    """The standard error from (groups, ...) estimates, each of which left out one group."""
    # `hypot`, since the estimates can be too large to square.
    return np.hypot.reduce(estimates - estimates.mean(0)) * np.sqrt(1 - 1 / len(estimates))
