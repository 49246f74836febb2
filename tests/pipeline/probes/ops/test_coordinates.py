import numpy as np
from gapscope.pipeline.probes.ops.coordinates import nested_subset
from hypothesis import given, settings
from hypothesis import strategies as st


@settings(max_examples=30)
@given(st.sampled_from([1, 50, 3000, 10**12]), st.integers(1, 5000), st.integers(1, 5000))
def test_subsets_are_distinct_and_nested_at_any_size(size, first, second):
    counts = sorted(min(size, count) for count in (first, second))
    small, large = (nested_subset(np.random.default_rng(0), size, count) for count in counts)
    assert len(set(large)) == counts[1] and 0 <= large.min() <= large.max() < size
    assert small.tolist() == large[: counts[0]].tolist()
