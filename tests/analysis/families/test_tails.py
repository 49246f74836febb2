import numpy as np
import pytest
from gapscope.analysis.families import AnalysisSettings
from gapscope.analysis.families.tails import FAMILY
from gapscope.analysis.record import Facts, ProbeOutputs, Record, Unavailable
from gapscope.analysis.status import Status

FACTS = Facts(1, 100, 100, "classification", 3, 50, 1, 1, "sgd", 1e-5)
SPECTRUM = (1 - np.arange(1000) / 1000) ** -0.5


def results_of(increments, layers, failed=None):
    measured = {"measured": np.ones(1, bool)}
    spectra = {f"eigenvalues.{i}": values[None] for i, values in enumerate(layers)}
    probes = {"projections": {"increments": increments} | measured, "spectra": spectra | measured}
    present = {name: arrays for name, arrays in probes.items() if name != failed}
    probes = ProbeOutputs(present, {failed: Unavailable(Status.FAILED, "It broke.")})
    record = Record(FACTS, np.ones(1, bool), np.zeros(1), np.ones(1), probes)
    with np.errstate(all="ignore"):
        return FAMILY.compute(record, AnalysisSettings())


def test_indices_are_means_over_the_layers_that_have_one():
    generator, shape = np.random.default_rng(0), (1, 4096, 10)
    tensors = [generator.normal(size=shape), generator.standard_cauchy(shape), np.zeros(shape)]
    results = results_of(np.stack(tensors, 2), [SPECTRUM, 100 * SPECTRUM, SPECTRUM[:10]])
    index, raw, alpha, weighted = (each.values[0] for each in results)
    assert (index, raw) == pytest.approx((1.5, 1), abs=0.05)
    assert (alpha, weighted) == pytest.approx((3.008784, 3.008784 * 2.5))
    assert all("1 of 3" in each.note for each in results)


@pytest.mark.parametrize(
    ("failed", "statuses"), [("projections", ["failed", "ok"]), ("spectra", ["ok", "failed"])]
)
def test_a_failed_probe_costs_only_its_own_rows(failed, statuses):
    increments = np.random.default_rng(0).normal(size=(1, 256, 1, 4))
    results = results_of(increments, [SPECTRUM], failed)
    assert [each.status for each in results] == np.repeat(statuses, 2).tolist()


def test_few_steps_and_small_layers_give_reasons():
    index, _, alpha, _ = results_of(np.ones((1, 40, 1, 2)), [SPECTRUM[:10]])
    assert index.status == "not_applicable" and "probes.projections.steps" in index.note
    assert np.isnan(alpha.values[0]) and "50 eigenvalues" in alpha.undefined
