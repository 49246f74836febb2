import numpy as np
import pytest
from gapscope.pipeline.data.preprocess import choose_test, resize
from gapscope.pipeline.support.errors import UserError
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50))
def test_resizing_equals_pillows_nearest(height, width, size):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    expected = Image.fromarray(pixels).resize((size, size), Image.Resampling.NEAREST)
    found = resize(pixels.transpose(2, 0, 1)[None], size)[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(found, expected)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), max_size=80), st.floats(0.01, 0.99))
def test_equal_inputs_never_straddle_and_every_class_trains(values, fraction):
    x = np.array([0, 1, 2, 3, *values])
    test, _ = choose_test(x[:, None], x % 3, fraction)
    assert test.any()
    assert not set(x[test]) & set(x[~test])
    assert set(x[~test] % 3) == {0, 1, 2}


def test_rare_classes_keep_their_share():
    y = np.repeat([0, 1, 2], [900, 90, 10])
    test, notes = choose_test(np.arange(1000)[:, None], y, 0.2)
    assert np.bincount(y[test]).tolist() == [180, 18, 2]
    assert notes == []


def test_one_distinct_input_cannot_be_split():
    with pytest.raises(UserError, match="1 distinct input"):
        choose_test(np.array([[0.0], [-0.0], [0.0]]), np.zeros((3, 1)), 0.2)
