import numpy as np
import pytest
from gapscope.analysis.estimators.rescaled_range import Windows


@pytest.mark.parametrize("length", [1, 2, 7, 16, 37])
@pytest.mark.parametrize(("operation", "neutral"), [(np.add, 0), (np.maximum, -np.inf)])
def test_every_window_reduces_as_its_slice_does(length, operation, neutral):
    values = np.random.default_rng(0).normal(size=(length, 3))
    sizes = range(1, length + 1)
    windows = Windows.tile(length, [np.arange(length - size + 1) for size in sizes], sizes)
    expected = [
        operation.reduce(values[start : start + size])
        for size in sizes
        for start in range(length - size + 1)
    ]
    tree = np.vstack([values, np.full_like(values, np.nan)])
    np.testing.assert_allclose(windows.reduce(operation, neutral, tree), expected, atol=1e-12)
