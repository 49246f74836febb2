import numpy as np
from gapscope.pipeline.data.preprocess import resize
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
