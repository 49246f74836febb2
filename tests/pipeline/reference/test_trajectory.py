import sys

import numpy as np
import pytest
from gapscope.pipeline.reference.trajectory import ball_radius, rescaled_range


@pytest.mark.filterwarnings("error")
def test_a_series_that_the_package_refuses_is_nan_and_leaves_numpy_as_it_was():
    before = np.geterr()
    walk = np.random.default_rng(0).normal(size=200).cumsum()
    exponents = rescaled_range(np.column_stack([walk, walk * np.nan, np.ones(200)]), "path")
    assert list(np.isnan(exponents)) == [False, True, True]
    assert np.geterr() == before


def test_the_radius_survives_the_reduction_of_dimension():
    pytest.importorskip("cyminiball", reason="the optional extra cyminiball is not installed")
    assert ball_radius(3 * np.eye(4, 5000) + 7) == pytest.approx(3 * np.sqrt(3 / 4))
    assert ball_radius([[1.0, 2.0]]) == 0


def test_there_is_no_radius_without_cyminiball(monkeypatch):
    monkeypatch.setitem(sys.modules, "cyminiball", None)
    assert ball_radius(np.eye(3)) is None
