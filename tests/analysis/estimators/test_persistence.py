import numpy as np
import pytest
from gapscope.analysis.estimators.geometry import (
    lifetime_sums,
    ph_dimension,
    subset_edges,
    tree_edges,
    tree_sizes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform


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
