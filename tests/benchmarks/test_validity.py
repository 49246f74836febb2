"""No `standard` bound is below its gap, in small versions of `make bench ARGS=validity`."""

import pytest

SMALL = (
    "data.n_train=60 data.n_test=200 train.batch_size=20 model.width=32 seeds=10 "
    "probes.covariance.points=3 probes.batch_gradients.bins=5 probes.seed_distances.points=2 "
    "probes.gradient_series.steps=100 probes.gradient_series.series=2 "
    "probes.frozen_series.series=2 probes.noised_losses.points=2 analysis.shuffles=100"
)
MEMORIZED = "data.label_noise=0.6 optimizer.lr=0.3 train.epochs=60"


@pytest.mark.parametrize(
    ("overrides", "least_gap", "families"),
    [
        (f"{MEMORIZED} train.shared_init=true", 2, 4),
        (f"{MEMORIZED} optimizer=sgld", 2, 3),
        ("optimizer.lr=1 train.epochs=10", 0.3, 2),
        ("{hinge} optimizer.lr=0.1 data.label_noise=0.2 optimizer.noise_var=1", 0.1, 2),
    ],
    ids=["memorized from one initialization", "memorized by SGLD", "a large rate", "a hinge loss"],
)
def test_no_standard_bound_is_below_its_gap(benchmarks, overrides, least_gap, families):
    validity = benchmarks("validity")
    words = f"{validity.COMMON} {SMALL} {overrides.format(hinge=validity.HINGE)}".split()
    bounds = validity.bounds_beside_gaps(words)
    assert bounds.gap["bound_logdet"] > least_gap
    assert bounds.status["bound_logdet"] == "ok"
    assert bounds[bounds.status == "ok"].family.nunique() >= families
    assert validity.faults(bounds).empty, validity.faults(bounds)
