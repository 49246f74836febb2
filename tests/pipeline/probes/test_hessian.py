import numpy as np
import pytest
from gapscope.pipeline import load, run
from gapscope.pipeline.probes.flatness import part_size
from gapscope.pipeline.reference.curvature import dense_hessian
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_runs import example_losses

TINY = ["model.width=4", "train.epochs=2", "data.label_noise=0.3", "measures=[flatness]"]


def test_the_draws_average_to_the_dense_trace_whatever_the_other_seeds():
    run([*TINY, "seeds=2", "probes.hessian.vectors=300", "out=both"])
    summary = run([*TINY, "seeds=1", "first_seed=1", "probes.hessian.vectors=300", "out=one"])
    both, one = load("both"), load("one")
    draws = both.probe(both.runs[0], "hessian")
    error = draws["test"].std(1, ddof=1) / np.sqrt(300)
    for seed in range(2):
        data = both.data(both.runs[0], seed)
        module = both.model(both.runs[0], seed)
        exact = float(dense_hessian(module, example_losses, data.x_test, data.y_test).trace())
        assert abs(draws["test"][seed].mean() - exact) < 4 * error[seed] < 0.3 * exact
    assert not np.allclose(draws["test"], draws["clean_test"])
    alone = one.probe(one.runs[0], "hessian")
    np.testing.assert_allclose(alone["test"][0], draws["test"][1], atol=1e-2)
    rows = summary[summary.measure == "hessian_trace"].set_index("variant")
    assert rows.loc["standard", "stderr"] == pytest.approx(error[1], rel=1e-3)
    assert rows.loc["published", "mean"] == pytest.approx(alone["clean_test"].mean())


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**5), st.integers(1, 500))
def test_parts_cover_the_test_set_in_whole_passes(examples, vectors):
    size = part_size(examples, vectors)
    assert min(128, examples) <= size <= examples <= size * vectors
    assert size * vectors % examples < vectors
