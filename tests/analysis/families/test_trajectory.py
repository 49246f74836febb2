from dataclasses import replace

import numpy as np
import pytest
from gapscope.analysis import fractional_noise
from gapscope.analysis.families import AnalysisSettings
from gapscope.analysis.families.trajectory import FAMILY, READINGS
from gapscope.analysis.record import Facts, ProbeOutputs, Record, Unavailable
from gapscope.analysis.status import Status

FACTS = Facts(3, 3, 100, "classification", 3, 50, 1, 1, "sgd", 1e-5)
# An equilateral triangle with sides of 2√2.
LOSSES = np.tile(2 * np.eye(3, dtype=np.float32), (3, 1, 1))
BUILT = [(m, v) for m in ("rademacher_fbm", "bound_fbm") for v in ("standard", "published")]


def noise(hurst, steps=1000):
    return np.stack(np.split(fractional_noise(steps, 48, hurst=hurst), 3, 1)).astype(np.float32)


def probes_of(series, losses=LOSSES, measured=(True, True, True)):
    """The largest loss is the second seed's test loss of 7."""
    generator, order = np.random.default_rng(0), np.tile(np.arange(series.shape[1]), (3, 4, 1))
    arrays = {
        "series": series,
        "orders": generator.permuted(order, axis=2),
        "signs": generator.choice(np.int8([-1, 1]), order.shape),
        "coordinates": np.zeros((3, 16)),
        "measured": np.array(measured),
        "shared.epoch_steps": np.array([3]),
    }
    gap = {f"{split}_loss_lowest": np.zeros((3, 2)) for split in ("train", "test")}
    gap["train_loss_highest"] = np.full((3, 2), 2.0)
    gap["test_loss_highest"] = np.array([[2.0, 5], [7, 4], [2, 3]])
    gap["shared.steps"] = np.array([0, 3])
    batches = {"lowest": np.zeros((3, 2, 2)), "highest": np.ones((3, 2, 2))}
    probes = {
        "gap": gap,
        "loss_range": batches | {"shared.edges": np.array([0, 1, 3])},
        "loss_vectors": {"losses": losses, "shared.steps": np.arange(3)},
    }
    return probes | {name: arrays | r.estimate(arrays)._asdict() for name, r in READINGS.items()}


def results_of(probes, facts=FACTS, beta=0.1, **settings):
    absent = dict.fromkeys(FAMILY.probes(facts), Unavailable(Status.FAILED, "It has no output."))
    outputs = ProbeOutputs(probes, absent)
    record = Record(facts, np.ones(3, bool), np.arange(3), np.full(3, 2), outputs)
    results = FAMILY.compute(record, AnalysisSettings(beta=beta, **settings))
    return {(each.measure, each.variant): each for each in results}


def without_numbers(results):
    return {row for row, result in results.items() if result.values is None}


@pytest.fixture
def white():
    return probes_of(noise(0.5))


@pytest.mark.parametrize(
    ("lowest", "given", "zeta"), [(0, None, 7), (-1.5, None, 8.5), (0, 20, 20)]
)
def test_the_standard_bound_is_theorem_13_with_a_zeta_over_all_losses(lowest, given, zeta):
    probes = probes_of(noise(0.8))
    probes["gap"]["train_loss_lowest"][0, 0] = lowest
    results = results_of(probes, zeta=given)
    assert results["diameter", "standard"].values[0] == pytest.approx([0, 8**0.5, 8**0.5])
    hurst = results["hurst", "standard"].values
    assert hurst == pytest.approx(0.8, abs=0.03)
    complexity = 12 * 8**0.5 / 3 * np.sqrt(np.log(4) / hurst)
    assert results["rademacher_fbm", "standard"].values == pytest.approx(complexity)
    whole = 2 * zeta * complexity + (zeta + 2 * 0.1 * 3) * np.sqrt(np.log(20) / 6)
    assert results["bound_fbm", "standard"].values == pytest.approx(whole)
    assert results["bound_fbm", "standard"].held_out == (given is None)


def test_zeta_covers_a_spike_between_the_recorded_points(white):
    white["loss_range"]["highest"][2, 0, 0] = 40
    assert "ζ = 40 " in results_of(white)["bound_fbm", "standard"].note


def test_the_published_bound_is_the_plotted_quantity(white):
    results = results_of(white, beta=None)
    plotted = (
        24 * 2 * (8 / 3) ** 0.5 / 3 * np.sqrt(np.log(4) / results["hurst", "published"].values)
    )
    assert results["bound_fbm", "published"].values == pytest.approx(plotted)
    assert results["rademacher_fbm", "published"].values == pytest.approx(plotted / 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"beta": None}, "analysis.beta"),
        ({"zeta": 6}, "losses reach 7"),
        ({"facts": replace(FACTS, momentum=0.9)}, "plain SGD"),
        ({"facts": replace(FACTS, weight_decay=1e-4)}, "plain SGD"),
        ({"facts": replace(FACTS, optimizer="adam")}, "plain SGD"),
        ({"facts": replace(FACTS, optimizer="sgld")}, "plain SGD"),
    ],
)
def test_an_unmet_assumption_costs_only_the_standard_bound(white, changes, cause):
    results = results_of(white, **changes)
    assert without_numbers(results) == {("bound_fbm", "standard")}
    assert results["bound_fbm", "standard"].status == "not_applicable"
    assert cause in results["bound_fbm", "standard"].note


@pytest.mark.parametrize(("hurst", "status"), [(0.3, "ok"), (0.5, "at_null"), (0.8, "ok")])
def test_only_memory_leaves_the_null_and_no_bound_inherits_it(hurst, status):
    results = results_of(probes_of(noise(hurst)))
    for measure in ("hurst", "hurst_gradient"):
        assert results[measure, "standard"].null == pytest.approx(0.5, abs=0.01)
    assert results["hurst", "published"].null == pytest.approx(0.153, abs=0.02)
    for reading in READINGS.values():
        result = results[reading.measure, reading.variant]
        assert result.status == status and (result.p_value > 0.01) == (status == "at_null")
    assert {results[row].status for row in BUILT} == {"ok"}


def test_the_method_changes_only_the_standard_variant():
    probes = probes_of(noise(0.9))
    whittle, other = (results_of(probes, hurst_method=m) for m in ("whittle", "rescaled_range"))
    for row in (("hurst", "standard"), ("hurst_gradient", "standard")):
        assert other[row].values.mean() < whittle[row].values.mean()
    assert (other["hurst", "published"].values == whittle["hurst", "published"].values).all()


@pytest.mark.parametrize(
    ("probe", "lost"),
    [
        ("noise_series", {("hurst", "standard"), *BUILT[::2]}),
        ("frozen_series", {("hurst", "published"), *BUILT[1::2]}),
        ("gradient_series", {("hurst_gradient", "standard")}),
        ("loss_range", {("bound_fbm", "standard")}),
        ("loss_vectors", {("diameter", "standard"), ("diameter", "published"), *BUILT}),
    ],
)
def test_a_probe_without_output_costs_only_its_own_rows(white, probe, lost):
    del white[probe]
    results = results_of(white)
    assert without_numbers(results) == lost
    assert {results[row].note for row in lost} == {"It has no output."}


def test_only_shuffled_epochs_of_several_batches_are_the_authors_recipe(white):
    whole = results_of(white, replace(FACTS, batch_size=3))
    del white["frozen_series"]["shared.epoch_steps"]
    for results, cause in ((whole, "whole training set"), (results_of(white), "independent")):
        assert without_numbers(results) == {("hurst", "published"), *BUILT[1::2]}
        assert cause in results["bound_fbm", "published"].note


def test_short_series_name_the_setting_to_raise():
    result = results_of(probes_of(noise(0.5, 40)))["bound_fbm", "standard"]
    assert result.status == "not_applicable" and "probes.gradient_series.steps" in result.note


def test_each_seed_without_a_bound_has_its_own_reason():
    series, losses = noise(0.5), LOSSES.copy()
    series[0], series[1, 7], losses[2, 1, 1] = 0, np.inf, np.nan
    results = results_of(probes_of(series, losses))
    assert "16 of 48 coordinates are constant" in results["hurst", "standard"].note
    result = results["bound_fbm", "standard"]
    assert np.isnan(result.values).all()
    for reason, cause in zip(result.undefined, ("constant", "No series", "loss"), strict=True):
        assert cause in reason


def test_seeds_that_diverge_in_the_further_steps_are_marked():
    some = results_of(probes_of(noise(0.5), measured=(True, False, True)))["bound_fbm", "standard"]
    assert np.isnan(some.values).tolist() == [False, True, False]
    assert some.diverged.tolist() == [False, True, False]
    none = results_of(probes_of(noise(0.5), measured=(False,) * 3))
    assert none["bound_fbm", "standard"].status == "diverged"
    assert none["diameter", "standard"].status == "ok"
