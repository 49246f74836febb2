import numpy as np
import pytest
from gapscope.analysis.estimators.geometry import subset_edges, tree_sizes
from gapscope.analysis.families import AnalysisSettings
from gapscope.analysis.families.topology import FAMILY
from gapscope.analysis.record import Facts, Record
from scipy.spatial.distance import pdist

FACTS = Facts(3, 100, 100, "classification", 3, 5000, 1, 1, "sgd", 1e-5)


def results_of(points, dimensions=5000, **settings):
    """Of seeds that walk along a line, stand still and diverge."""
    sizes = tree_sizes(points)
    line = subset_edges(pdist(2.0 * np.arange(points)[:, None]), sizes, np.random.default_rng(0))
    edges = np.stack([line, 0 * line, np.nan * line])
    probe = {
        "edges_euclidean": edges,
        "edges_loss": edges,
        "shared.sizes": np.array(sizes),
        "shared.dimensions": np.array(dimensions),
        "measured": np.array([True, True, False]),
    }
    record = Record(FACTS, np.ones(3, bool), np.arange(3), np.ones(3), {"iterates": probe})
    return {each.measure: each for each in FAMILY.compute(record, AnalysisSettings(**settings))}


def test_a_line_has_dimension_one_and_other_seeds_have_reasons():
    result = results_of(400)["ph_dim_loss"]
    np.testing.assert_allclose(result.values, [1, np.nan, np.nan], atol=0.03)
    assert "do not move" in result.undefined[1] and result.diverged.tolist() == [False, False, True]


@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_the_lifetime_sum_takes_the_power_from_the_settings(power):
    result = results_of(20, lifetime_power=power)["lifetime_sum_euclidean"]
    np.testing.assert_allclose(result.values, [19 * 2**power, 0, np.nan])


def test_few_iterates_and_a_sketch_are_named():
    results = results_of(20, dimensions=200)
    assert "probes.iterates.steps" in results["ph_dim_loss"].note
    assert "5.0%" in results["lifetime_sum_euclidean"].note
    assert results["lifetime_sum_loss"].note == ""
