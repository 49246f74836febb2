import math

import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.pac_bayes import Ending, search_sigma
from gapscope.analysis.families.flatness import FAMILY, pac_bayes_results
from gapscope.pipeline import load, run
from gapscope.pipeline.engine.hardware import Budget
from gapscope.pipeline.probes import flatness
from gapscope.pipeline.probes.flatness import Perturbation, part_size, weight_sums
from gapscope.pipeline.reference.curvature import dense_hessian
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from tiny_runs import example_losses
from torch import nn

TINY = ["model.width=4", "train.epochs=2", "data.label_noise=0.3", "measures=[flatness]"]
RAW = {
    "pacbayes_init": 23.438879,
    "pacbayes_orig": 52.688879,
    "pacbayes_flatness": 4,
    "pacbayes_mag_init": 36.499612,
    "pacbayes_mag_orig": 40.658493,
    "pacbayes_mag_flatness": 4,
}


def searched(accuracy_at, accuracy=1.0, draws=1):
    search = search_sigma(accuracy, draws)
    asked = next(search)
    try:
        while True:
            asked = search.send(accuracy_at(*asked))
    except StopIteration as end:
        return end.value


def test_the_six_measures_have_their_known_values(net_t):
    case, half = net_t(), torch.tensor([0.5], dtype=torch.float64)
    nets = Perturbation(case.setup).last_and_first(case.stack)
    fixed = weight_sums(*nets, half) | {"sigma": half, "magnitude_sigma": half}
    arrays = case.arrays("perturbation") | {name: value.numpy() for name, value in fixed.items()}
    found = {each.measure: 20 * each.values[0] ** 2 for each in pac_bayes_results(arrays, 20)}
    assert found == pytest.approx(RAW, rel=1e-6)


def test_the_search_lands_on_the_exact_scales():
    sigma, ending = searched(lambda sigma, _: ndtr(1 / (sigma * 2**0.5)))
    assert 0.527 <= sigma <= 0.577 and ending == Ending.MET
    sigma, ending = searched(lambda sigma, _: ndtr(1 / math.sqrt(sigma**2 + 2e-6)))
    assert 0.745 <= sigma <= 0.816 and ending == Ending.MET


def test_a_search_that_misses_the_tolerance_says_how():
    assert searched(lambda sigma, _: 1.0)[1] == Ending.TOO_ROBUST
    assert searched(lambda sigma, _: 0.5)[1] == Ending.TOO_FRAGILE
    assert searched(lambda sigma, _: sigma < 0.3) == (pytest.approx(0.3, abs=1e-4), Ending.JUMPED)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 10))
def test_skipping_draws_never_changes_the_result(seed, draws):
    generator = np.random.default_rng(seed)
    accuracy, floors = generator.random(), generator.random(draws)
    rates = 10 ** generator.uniform(-1, 2, draws)

    def accuracies(sigma):
        return floors + (accuracy - floors) * np.exp(-rates * sigma)

    lower, upper = 0, 2
    for _ in range(15):
        sigma = (lower + upper) / 2
        deviation = abs(accuracies(sigma).mean() - accuracy)
        if abs(deviation - 0.1) < 0.01:
            break
        lower, upper = (lower, sigma) if deviation > 0.1 else (sigma, upper)
    assert searched(lambda at, draw: accuracies(at)[draw], accuracy, draws)[0] == sigma


def test_the_probe_reads_the_noise_scales_as_standard_deviations(bench):
    """Each example meets its own copy of the net [[1], [0]], so a draw holds 1,000 trials."""
    net = nn.Linear(1000, 2, bias=False)
    net.weight.data = torch.tensor([[1.0], [0.0]]).repeat(1, 1000)
    arrays = bench([net], torch.eye(1000), torch.zeros(1000, dtype=int)).arrays("perturbation")
    assert 0.527 <= arrays["sigma"] <= 0.577
    assert 0.745 <= arrays["magnitude_sigma"] <= 0.816


def test_a_seed_depends_on_neither_its_neighbours_nor_memory(bench, monkeypatch):
    x, teacher = torch.randn(200, 5), torch.randn(3, 5)
    y, nets = (x @ teacher.T).argmax(1), [nn.Linear(5, 3) for _ in range(3)]
    for net, scale in zip(nets, (1, 0.02, 0.3), strict=True):
        net.weight.data, net.bias.data = scale * teacher, torch.zeros(3)
    together = bench(nets, x, y).arrays("perturbation")
    assert len(set(together["sigma"])) == 3
    monkeypatch.setattr(flatness, "PERTURBATION_BUDGET", Budget(0))
    for seed, net in enumerate(nets):
        alone = bench([net], x, y, first_seed=seed).arrays("perturbation")
        for name in ("sigma", "magnitude_sigma", "squared_norm"):
            assert alone[name][0] == pytest.approx(together[name][seed])


def test_missing_scales_and_initial_weights_get_reasons(net_t):
    results = net_t([(1, 1), (100, 100)], start=False).results(FAMILY)
    for name in ("pacbayes_init", "pacbayes_mag_init", "pacbayes_mag_orig"):
        assert results[name].values is None and "initial weights" in results[name].note
    assert np.isfinite(results["pacbayes_orig"].values).tolist() == [True, False]
    assert "No noise scale" in results["pacbayes_orig"].undefined[1]


def test_regression_keeps_only_the_hessian_measures(bench):
    results = bench([nn.Linear(2, 1)], torch.randn(9, 2), torch.randn(9, 1)).results(FAMILY)
    assert {name for name, result in results.items() if result.values is None} == set(RAW)


def test_the_draws_average_to_the_dense_trace_whatever_the_other_seeds():
    run([*TINY, "seeds=2", "probes.hessian.vectors=300", "out=both"])
    alone = ["seeds=1", "first_seed=1", "out=one", "store=one-runs"]
    summary = run([*TINY, *alone, "probes.hessian.vectors=300"])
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
