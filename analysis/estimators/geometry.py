"""The geometry of a set of points: its diameter, its enclosing ball and its persistent homology.

The homology is that of degree 0, whose finite lifetimes are the edges of the minimum spanning tree.
Its functions take condensed distances, as `scipy.spatial.distance.pdist` gives them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, as_float64


@np.errstate(all="ignore")
def offsets_of(points: Any) -> tuple[Array, Array, Array, float]:
    """(points, dimensions) as origin + scale · offsets: (origin, offsets, ‖offsets‖², scale).

    The origin is the first point. Distances computed from the offsets' inner products then stay
    accurate for points that lie close together and far from 0, as a trajectory's first steps do.
    """
    points = as_float64(points)
    if points.ndim != 2 or points.size == 0:
        raise ValueError(
            f"points must have shape (points, dimensions), at least (1, 1), not {points.shape}."
        )
    values = points - points[0]
    norms = np.einsum("ij,ij->i", values, values)
    if 1e-100 < norms.max() < 1e100:  # no square overflows, or vanishes if it matters
        return points[0], values, norms, 1.0
    scale = float(np.abs(values).max())
    if not math.isfinite(scale):
        raise ValueError(
            "The points have non-finite coordinates (NaN or infinity), so their distances are "
            "undefined. Leave those points out."
        )
    values /= scale or 1
    return points[0], values, np.einsum("ij,ij->i", values, values), scale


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
        # Half of each squared distance, less half the new point's squared norm.
        among = norms[new] / 2 - values[new] @ values[new].T
        farthest[new] = among.max(1, where=places <= places[:, None], initial=-np.inf)
        if start:
            before = values[new] @ values[:start].T
            np.subtract(norms[:start] / 2, before, out=before)
            np.maximum(farthest[new], before.max(1), out=farthest[new])
    return scale * np.sqrt(np.maximum.accumulate(2 * farthest + norms))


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
    farthest point from above, so the loop ends when the two agree.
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
        max_steps = weights[falling] / -direction[falling]
        step = max_steps.min()
        if 2 * squared_height * step > excess:
            return kept, np.maximum(weights + excess / (2 * squared_height) * direction, 0)
        excess -= 2 * squared_height * step
        stay = np.arange(len(kept)) != falling[max_steps.argmin()]
        weights = np.maximum(weights + step * direction, 0)[stay]
        kept, gram = kept[stay], gram[stay][:, stay]


def tree_edges(distances: Array) -> Array:
    """The lengths of the minimum spanning tree's edges, (points − 1,).

    SciPy's single linkage is Prim's algorithm on the dense distances. Unlike the sparse-graph
    routines, it takes a distance of zero for an edge.
    """
    from scipy.cluster.hierarchy import linkage

    return linkage(distances, "single")[:, 2]


def tree_sizes(points: int) -> list[int]:
    """The sizes of the subsets, and last that of the whole set.

    They are 200, 250, …, 950 of 1,000 points and 1,000, 1,200, …, 4,800 of 5,000.
    """
    step = max(1, points // (20 if points < 5000 else 25))
    return [*range(max(2, points // 5), points, step), points]


def subset_edges(distances: Array, sizes: Sequence[int], generator: np.random.Generator) -> Array:
    """The `tree_edges` of a random subset of each size, one tree after another."""
    from scipy.spatial.distance import squareform

    square, edges = squareform(distances, checks=False), []
    for size in sizes:
        chosen = np.sort(generator.choice(len(square), size, replace=False))
        edges.append(tree_edges(squareform(square.take(chosen, 0).take(chosen, 1), checks=False)))
    return np.concatenate(edges)


def lifetime_sums(edges: Array, sizes: Sequence[int], power: float = 1.0) -> Array:
    """E_α = Σ length^α of each tree in `edges` (..., edges), as (..., sizes)."""
    counts = np.subtract(sizes, 1)
    return np.add.reduceat(edges.astype(np.float64) ** power, counts.cumsum() - counts, axis=-1)


def ph_dimension(sums: Array, sizes: Sequence[int], power: float = 1.0) -> Array:
    """α/(1 − b), with b the slope of ln E_α on ln n (Birdal et al. 2021).

    `sums` is (..., sizes). The result is NaN if b ≥ 1 or any sum is 0.
    """
    centred = np.log(sizes) - np.log(sizes).mean()
    slope = np.log(np.where(sums > 0, sums, np.nan)) @ centred / (centred @ centred)
    return power / np.where(slope < 1, 1 - slope, np.nan)
