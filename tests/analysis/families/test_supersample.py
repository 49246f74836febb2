from dataclasses import replace

import numpy as np
import pytest
from gapscope.analysis.families import AnalysisSettings
from gapscope.analysis.families.supersample import FAMILY
from gapscope.analysis.record import Facts, Record
from hypothesis import given, settings
from hypothesis import strategies as st

FACTS = Facts(10, 100, 100, "classification", 3, 50, 10, 1, "sgd", 1e-5, supersample=True)


def results_of(predictions, membership, supersample=None):
    runs = len(membership)
    probe = {
        "predictions": predictions,
        "labels": np.zeros_like(predictions),
        "membership": membership,
        "supersample": np.zeros(runs, int) if supersample is None else supersample,
    }
    seeds = np.arange(runs)
    record = Record(FACTS, seeds >= 0, seeds, seeds, {"pair_predictions": probe})
    return {each.measure: each for each in FAMILY.compute(record, AnalysisSettings(shuffles=100))}


@pytest.mark.parametrize(
    ("train", "held_out", "expected"),
    [
        (0, 2, [0.526554, 0.526554, 0.526554, 0.773986, 0.258899, 0.216063, 0.2]),
        (1, 3, [0.354393, 0.354393, 0.354393, 0.509343, 0.275221, 0.230033, 0.2]),
    ],
)
def test_exact_error_rates_give_the_known_bounds(train, held_out, expected):
    bit, first, second = np.indices((2, 10, 10)).reshape(3, -1, 1)
    losses = np.stack([first < train, second < held_out], 2).astype(int)
    results = results_of(np.where(bit[..., None], losses[..., ::-1], losses), bit)
    assert [each.mean for each in results.values()] == pytest.approx(expected, abs=1e-6)
    assert all(each.status == "ok" and each.null < each.mean for each in results.values())


def test_a_bound_is_vacuous_once_it_allows_the_error_of_a_guess():
    bits = np.random.default_rng(0).integers(2, size=(30, 50))
    memorized = np.stack([bits, 1 - bits], 2)
    results = results_of(memorized, bits)
    assert results["bound_binary_kl"].mean < 1 and results["bound_binary_js"].mean < 1
    assert all(each.vacuous and each.p_value == 1 / 101 for each in results.values())
    memorized[:, 5:] = 0
    assert {each.vacuous for each in results_of(memorized, bits).values()} == {False}


def test_constant_predictions_give_zero():
    membership = np.random.default_rng(0).integers(2, size=(12, 20))
    results = results_of(np.zeros((12, 20, 2), int), membership)
    assert {(r.mean, r.status, r.p_value) for r in results.values()} == {(0, "at_null", 1)}


@pytest.mark.parametrize(("runs", "bias"), [(10, 0.43), (30, 0.25), (100, 0.13)])
def test_without_a_gap_the_bound_reads_its_bias_and_is_at_its_null(runs, bias):
    generator = np.random.default_rng(0)
    losses = (generator.random((runs, 500, 2)) < 0.2).astype(int)
    result = results_of(losses, generator.integers(2, size=(runs, 500)))["bound_loss_difference"]
    assert (result.mean, result.null) == pytest.approx((bias, bias), abs=0.025)
    assert result.status == "at_null"


@settings(max_examples=10)
@given(st.integers(4, 20))
def test_coarser_variables_give_smaller_bounds(runs):
    generator = np.random.default_rng(runs)
    found = results_of(
        generator.integers(3, size=(runs, 9, 2)), generator.integers(2, size=(runs, 9))
    )
    chain = [found[f"bound_{name}"].mean for name in ("loss_difference", "ecmi", "fcmi")]
    assert (np.diff([*chain, np.sqrt(2 * np.log(2))]) > -1e-9).all()


def test_supersamples_are_tabulated_apart_and_small_ones_are_left_out():
    generator = np.random.default_rng(0)
    shown, bits = generator.integers(3, size=(14, 9, 2)), generator.integers(2, size=(14, 9))
    result = results_of(shown, bits, np.arange(14) // 6)["bound_fcmi"]
    each = [results_of(shown[s], bits[s])["bound_fcmi"].mean for s in (slice(6), slice(6, 12))]
    np.testing.assert_allclose(result.values, [*np.repeat(each, 6), np.nan, np.nan])
    assert (result.mean, result.stderr) == pytest.approx((np.mean(each), np.ptp(each) / 2))
    assert results_of(shown, bits, np.arange(14) // 2)["bound_fcmi"].status == "not_applicable"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"supersample": False}, "train.supersample=true"),
        ({"task": "regression"}, "classification"),
        ({"seeds": 3}, "4 seeds"),
    ],
)
def test_the_obstacle_names_its_cause(change, cause):
    assert FAMILY.obstacle(FACTS) is None
    assert cause in FAMILY.obstacle(replace(FACTS, **change))
