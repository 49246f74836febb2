"""The smallest ball that encloses a set of points, from their inner products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array
from .offsets import offsets_of


@dataclass(frozen=True)
class Ball:
    """A ball with its `center`, shaped (dimensions,)."""

    center: Array
    radius: float


def enclosing_ball(points: Any) -> Ball:
    """The smallest ball that holds every row of `points` (points, dimensions).

    Twice its radius lies between the diameter and √2 times the diameter (Jung's theorem).

    >>> enclosing_ball([[0, 0], [6, 8], [3, 3]]).radius
    5.0
    """
    origin, offsets, norms, scale = offsets_of(points)
    if len(offsets) <= offsets.shape[1]:
        weights, radius = solve_dual(norms, (offsets @ offsets.T).__getitem__)
    else:
        # The Gram matrix would outgrow the points, and few of its rows are needed.
        weights, radius = solve_dual(norms, lambda point: offsets @ offsets[point])
    return Ball(origin + scale * (weights @ offsets), scale * radius)


def solve_dual(norms: Array, gram_row: Callable[[int], Array]) -> tuple[Array, float]:
    """The weights w whose mean of the points is the centre, and the radius.

    It maximizes Σ w_i·G_ii − wᵀGw over the simplex, by an active-set method. The support is a set
    of affinely independent points at one distance from the centre, and each round brings in the
    farthest point outside that sphere. The objective bounds the squared radius from below and the
    farthest point from above, so the loop ends when they meet.
    """
    tolerance = 1e-13 * norms.max()
    support = np.array([norms.argmax()])
    rows = gram_row(support[0])[None]
    weights = np.ones(1)
    # The objective rises every round, so no support returns. The cap only guards against rounding.
    for _ in range(1000 + 10 * len(norms)):
        products = weights @ rows
        distances = norms - 2 * products + weights @ products[support]
        point = int(distances.argmax())
        excess = distances[point] - distances[support].max()
        if excess <= tolerance:
            spread = np.bincount(support, weights, minlength=len(norms))
            return spread, math.sqrt(max(0, distances[point]))
        support, rows = np.append(support, point), np.vstack([rows, gram_row(point)])
        kept, weights = _admit_last(rows[:, support], np.append(weights, 0), excess)
        if len(kept) < len(support):
            support, rows = support[kept], rows[kept]
    raise ArithmeticError("The enclosing ball did not converge.")


def _admit_last(gram: Array, weights: Array, excess: float) -> tuple[Array, Array]:
    """Shift weight to the last point until it lies on the others' sphere.

    `excess` is how far its squared distance exceeds theirs. The centre moves at a right angle to
    the others' affine hull, so they stay at one distance, and one whose weight runs out leaves
    (the step of Goldfarb and Idnani 1983). A last point inside that hull always pushes one out,
    so no system here is singular. Returns the indices of the points that stay, and their weights.
    """
    kept = np.arange(len(weights))
    while True:
        anchored = gram - gram[0] - (gram[:, :1] - gram[0, 0])
        along = np.linalg.solve(anchored[1:-1, 1:-1], anchored[1:-1, -1])
        squared_height = anchored[-1, -1] - along @ anchored[1:-1, -1]
        direction = np.concatenate([[along.sum() - 1], -along, [1]])
        falling = np.flatnonzero(direction < 0)
        room = weights[falling] / -direction[falling]
        step = room.min()
        if 2 * squared_height * step > excess:
            return kept, np.maximum(weights + excess / (2 * squared_height) * direction, 0)
        excess -= 2 * squared_height * step
        stay = np.arange(len(kept)) != falling[room.argmin()]
        weights = np.maximum(weights + step * direction, 0)[stay]
        kept, gram = kept[stay], gram[stay][:, stay]
