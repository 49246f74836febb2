import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.geometry import (
    diameter,
    enclosing_ball,
    lifetime_sums,
    ph_dimension,
    running_diameter,
    solve_dual,
    subset_edges,
    tree_edges,
    tree_sizes,
)
from gapscope.pipeline.reference.trajectory import ball_radius
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform

pytestmark = pytest.mark.filterwarnings("error")


def gaussian(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_smallest(points):
    """Weak duality: a weighted variance of the points is at most the true squared radius."""
    ball = enclosing_ball(points)
    reach = np.linalg.norm(points - ball.center, axis=1).max()
    gram = (points - points[0]) @ (points - points[0]).T
    weights, _ = solve_dual(gram.diagonal(), gram.__getitem__)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    spread = math.sqrt(weights @ np.square(points - weights @ points).sum(axis=1))
    assert [reach, spread] == pytest.approx([ball.radius] * 2, rel=1e-9, abs=1e-12)


ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)
CLOSED_FORMS = {
    "one point": ([[1, 2, 3]], [1, 2, 3], 0, 0),
    "one point repeated": ([[0.1, 0.7]] * 5, [0.1, 0.7], 0, 0),
    "two points repeated": ([[0, 0], [6, 8]] * 4, [3, 4], 5, 10),
    "collinear": (np.outer([2, 0, 7, 10, 3], [3, 4]), [15, 20], 25, 50),
    "obtuse triangle": ([[0, 1], [-2, 0], [2, 0]], [0, 0], 2, 4),
    "acute triangle": ([[0, 5], [-3, -4], [3, -4]], [0, 0], 5, math.sqrt(90)),
    "circle": (np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]), [0, 0], 1, 2),
    "cube": (list(itertools.product([0, 2], repeat=4)), [1] * 4, 2, 4),
    "simplex": (np.eye(40), [1 / 40] * 40, math.sqrt(39 / 40), math.sqrt(2)),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name):
    points, center, radius, width = CLOSED_FORMS[name]
    ball = enclosing_ball(points)
    np.testing.assert_allclose(ball.center, center, atol=1e-12)
    assert ball.radius == pytest.approx(radius, rel=1e-12)
    assert diameter(points) == pytest.approx(width, rel=1e-12)


@pytest.mark.parametrize("shape", [(2, 1), (50, 2), (10_000, 3), (200, 10), (20, 2000)])
@pytest.mark.parametrize("walk", [False, True])
def test_radius_equals_cyminiballs(shape, walk):
    pytest.importorskip("cyminiball", reason="the optional extra cyminiball is not installed")
    points = gaussian(*shape).cumsum(axis=0) if walk else gaussian(*shape)
    assert enclosing_ball(points).radius == pytest.approx(ball_radius(points), rel=1e-9)


def test_200_points_in_50000_dimensions_get_the_smallest_ball():
    assert_smallest(gaussian(200, 50_000))


@pytest.mark.parametrize("jitter", [0, 1e-13, 1e-10, 1e-7, 1e-4])
@pytest.mark.parametrize("dimensions", [2, 3, 12])
def test_nearly_cospherical_points_in_a_subspace_get_the_smallest_ball(dimensions, jitter):
    points = gaussian(150, dimensions)
    points = np.pad(points / np.linalg.norm(points, axis=1, keepdims=True), ((0, 0), (0, 5)))
    assert_smallest(points + jitter * gaussian(*points.shape))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    grid=arrays(int, st.tuples(st.integers(1, 25), st.integers(1, 6)), elements=st.integers(-2, 2)),
    jitter=st.sampled_from([0, 1e-12, 1e-8, 1e-3]),
)
def test_degenerate_points_get_the_smallest_ball_and_the_true_diameter(grid, jitter):
    points = grid + jitter * gaussian(*grid.shape)
    assert_smallest(points)
    assert diameter(points) == pytest.approx(pdist(points).max(initial=0), rel=1e-12)


def test_the_diameter_is_found_across_blocks_of_points():
    points = gaussian(2000, 4)
    assert diameter(points) == pytest.approx(pdist(points).max(), rel=1e-12)


def test_many_points_need_no_square_matrix():
    points = gaussian(10_000, 3)
    tracemalloc.start()
    radius, width = enclosing_ball(points).radius, diameter(points)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6
    assert width / 2 <= radius * (1 + 1e-12) <= width * math.sqrt(3 / 8)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e8)])
def test_sizes_follow_the_units_and_ignore_an_offset(scale, shift):
    points = gaussian(12, 30)
    moved = torch.tensor(points * scale + shift, requires_grad=True)
    assert diameter(moved) / scale == pytest.approx(diameter(points), rel=1e-7)
    assert enclosing_ball(moved).radius / scale == pytest.approx(enclosing_ball(points).radius)


@settings(max_examples=25)
@given(st.integers(1, 1200), st.integers(0, 100))
def test_each_entry_of_the_running_diameter_is_that_of_the_points_so_far(count, seed):
    points = 1e3 + np.random.default_rng(seed).normal(size=(count, 3)).cumsum(0)
    distances = squareform(pdist(points))
    expected = [distances[:k, :k].max() for k in range(1, count + 1)]
    np.testing.assert_allclose(running_diameter(points), expected, rtol=1e-9)


def test_the_running_diameter_keeps_the_digits_of_a_tiny_start():
    points = 5 + gaussian(24, 100) * np.geomspace(1e-9, 1, 24)[:, None]
    expected = [pdist(points[:count]).max(initial=0) for count in range(1, 25)]
    np.testing.assert_allclose(running_diameter(points), expected)


@pytest.mark.parametrize("function", [diameter, enclosing_ball])
@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([[0, 1], [np.nan, 2]], "non-finite"),
        ([[np.inf]], "non-finite"),
        (np.empty((0, 3)), "shape"),
        ([1, 2, 3], "shape"),
    ],
)
def test_bad_points_are_refused(function, points, message):
    with pytest.raises(ValueError, match=message):
        function(points)


def dimension_of(points, power=1.0):
    sizes = tree_sizes(len(points))[:-1]
    edges = subset_edges(pdist(points), sizes, np.random.default_rng(0))
    return ph_dimension(lifetime_sums(edges, sizes, power), sizes, power)


@pytest.mark.parametrize("line", [[0, 1, 3, 7], [0, 1, 3, 3, 7]])
def test_points_on_a_line_give_the_known_sums_even_when_repeated(line):
    edges = tree_edges(pdist(np.array(line)[:, None]))
    assert [lifetime_sums(edges, [len(line)], power)[0] for power in (1, 2)] == [7, 21]


@settings(max_examples=20)
@given(st.integers(2, 40), st.floats(0.01, 100), st.floats(0.5, 2))
def test_sums_equal_kruskals_and_scale_as_a_power(count, scale, power):
    distances = pdist(np.random.default_rng(count).normal(size=(count, 3)))
    expected = (minimum_spanning_tree(squareform(distances)).data ** power).sum() * scale**power
    assert lifetime_sums(tree_edges(scale * distances), [count], power) == pytest.approx(expected)


def test_subset_sizes_are_the_published_ones():
    assert tree_sizes(1000) == list(range(200, 1001, 50))
    assert tree_sizes(5000) == list(range(1000, 5001, 200))


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_a_cube_has_its_dimension_at_any_scale(k):
    points = np.random.default_rng(k).random((1000, k))
    assert dimension_of(points) == pytest.approx(k, rel=0.2)
    assert dimension_of(37 * points) == pytest.approx(dimension_of(points))


def test_a_random_walk_reads_a_little_above_two():
    walk = np.random.default_rng(0).normal(size=(1000, 200)).cumsum(0)
    assert dimension_of(walk) == pytest.approx(2.25, abs=0.08)


def test_zero_or_steep_sums_have_no_dimension():
    assert np.isnan(ph_dimension(np.array([[0, 1, 2], [1, 4, 9]]), [10, 20, 30])).all()
