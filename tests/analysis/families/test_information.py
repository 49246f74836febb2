import numpy as np
import pytest
from gapscope import pipeline
from gapscope.pipeline import load

SYNTHETIC = [
    *("data=synthetic", "data.n_train=100", "model.width=10", "optimizer.lr=0.001"),
    *("optimizer.noise_var=1e-3", "train.batch_size=10", "measures=[information]"),
]
DIGITS = ["data.n_train=200", "data.n_test=200", "model.width=8", "train.batch_size=20"]
DIGITS += ["optimizer.lr=0.05", "measures=[information]"]
CHAIN = ["logdet", "logdet_layers", "logdet_diagonal", "variance", "trace"]

# From an independent implementation, for SGLD and SGD, with the tolerance.
REFERENCE = {
    ("loss_gap", "standard"): (7.0, 1.82, 0.2),
    ("subgaussian_r", "published"): (622, 656, 0.2),
    ("info_logdet", "standard"): (1384, 454, 0.1),
    ("info_variance", "standard"): (2116, 799, 0.1),
    ("info_logdet", "published"): (3232, 1115, 0.1),
    ("info_variance", "published"): (14400, 4380, 0.1),
}


def means(summary):
    return summary.set_index(["measure", "variant"])["mean"]


@pytest.mark.parametrize(("column", "optimizer"), list(enumerate(["sgld", "sgd"])))
def test_the_synthetic_experiment_gives_the_reference_values(run, column, optimizer):
    summary = run([*SYNTHETIC, f"optimizer={optimizer}", "train.epochs=50", "seeds=100"])
    for key, expected in REFERENCE.items():
        assert means(summary)[key] == pytest.approx(expected[column], rel=expected[2]), key
    sums = summary[summary.measure.str.match("info_(logdet|variance|trace)")]
    assert (sums.stderr < 0.02 * sums["mean"]).all()


def test_sglds_bounds_follow_from_the_information_by_the_theorems(run):
    summary = run([*DIGITS, "optimizer=sgld", "train.epochs=3", "seeds=3", "analysis.delta=0.1"])
    for variant in ("standard", "published"):
        mean = means(summary).xs(variant, level="variant")
        information = {name: mean[f"info_{name}"] for name in [*CHAIN, "lipschitz", "dispersion"]}
        if variant == "standard":
            assert mean.info_shift > 0
            for name in CHAIN:
                information[name] = mean[f"info_{name}"] + mean.info_shift
            assert mean.info_total == pytest.approx(information["logdet"])
            information["variance"] = mean.info_dispersion
            del information["trace"]
            linear = mean.bound_trace**2 * 200 / (2 * mean.subgaussian_r**2) - mean.info_trace
            assert mean.info_shift <= linear < 1.1 * mean.info_shift
        for name, nats in information.items():
            bound = np.sqrt(2 * mean.subgaussian_r**2 * nats / 200)
            assert mean[f"bound_{name}"] == pytest.approx(bound), name
        assert mean.bound_error == pytest.approx(np.sqrt(information["logdet"] / 400))
        second = 4 * mean.subgaussian_r**2 * (information["logdet"] + np.log(3)) / 200
        assert mean.bound_second_moment == pytest.approx(second)
        assert mean.bound_high_probability == pytest.approx(np.sqrt(second / 0.1))
        seeds = load("o").seeds.query(f"variant == '{variant}'")
        table = seeds.pivot(index="seed", columns="measure", values="value")
        assert (np.diff(table[[f"info_{name}" for name in CHAIN]]) > 0).all()
        assert (table.info_dispersion >= table.info_variance).all()
        assert (table.info_lipschitz > table.info_variance).all()
        held_out = seeds[seeds.measure.str.startswith("bound_")].groupby("measure").held_out.all()
        assert held_out.drop("bound_dispersion").eq(variant == "standard").all()


def test_sgds_published_bounds_add_the_hessians_term_at_the_given_noise(run):
    found = means(run([*DIGITS, "train.epochs=3", "seeds=3"]))
    mean = found.xs("published", level="variant")
    flat = 30 * 1e-5 * found["hessian_trace", "standard"] / 2
    assert mean.flatness_term == pytest.approx(flat)
    for name in [*CHAIN, "lipschitz", "dispersion"]:
        bound = np.sqrt(2 * mean.subgaussian_r**2 * mean[f"info_{name}"] / 200) + flat
        assert mean[f"bound_{name}"] == pytest.approx(bound)
    assert np.isnan(mean.bound_error)


def test_sums_equal_the_terms_of_every_step_added_up(run):
    summary = run([*DIGITS, "optimizer=sgld", "train.epochs=1", "seeds=2", "out=o"])
    study = load("o")
    batch, whole = (study.probe(study.runs[0], name) for name in ("batch_gradients", "covariance"))
    size, c = study.index.jobs[0].facts.parameters, 0.05**2 / 1e-5
    largest = batch["max_squared_norm"].max(1)
    expected = {
        ("info_logdet", "standard"): whole["logdet"][:, :10].sum(1),
        ("info_logdet_layers", "published"): batch["first_layers"].sum(1),
        ("info_logdet_diagonal", "published"): batch["first_diagonal"].sum(1),
        ("info_variance", "standard"): (size / 2 * np.log1p(batch["trace"] / 20 / size)).sum(1),
        ("info_trace", "standard"): batch["trace"].sum(1) / 40,
        ("info_lipschitz", "standard"): 10 * size / 2 * np.log1p(c * largest / size),
    }
    for key, values in expected.items():
        assert means(summary)[key] == pytest.approx(values.mean()), key


@pytest.mark.parametrize(("seeds", "each"), [(3, 0.05), (20, 0.15)])
def test_the_default_schedule_with_lanczos_covers_the_dense_exact_sum(
    run, seeds, each, monkeypatch
):
    monkeypatch.setattr("gapscope.pipeline.probes.information._LITTLE_WORK", 0)
    common = [*DIGITS, "optimizer=sgld", "train.epochs=20", f"seeds={seeds}"]
    run([*common, "probes.covariance.exact_up_to=0", "out=sparse"])
    run([*common, "probes.covariance.points=50", "probes.covariance.seeds_per_point=99", "out=all"])
    for measure in ("info_logdet", "info_logdet_layers"):
        row = f"measure == '{measure}' and variant == 'standard'"
        sparse, dense = (load(out).seeds.query(row).value.to_numpy() for out in ("sparse", "all"))
        np.testing.assert_allclose(sparse, dense, rtol=each)
        assert (
            abs(sparse.mean() - dense.mean()) < 2 * load("sparse").summary.query(row).stderr.item()
        )
        assert sparse.mean() == pytest.approx(dense.mean(), rel=0.03)


def test_a_stopped_seed_sums_to_its_own_last_step_and_pays_for_the_stopping_time(run):
    common = [*DIGITS, "optimizer=sgld", "seeds=1"]
    stopped = means(run([*common, "train.epochs=40", "train.stop_loss=1.2", "out=stopped"]))
    epochs = int(stopped["epochs_trained", "standard"])
    assert 1 < epochs < 40
    fixed = means(run([*common, f"train.epochs={epochs}"]))
    for key, tolerance in (
        (("info_logdet", "published"), 1e-6),
        (("info_logdet", "standard"), 0.02),
    ):
        assert stopped[key] == pytest.approx(fixed[key] + np.log(40), rel=tolerance)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("optimizer.momentum=0.9", "momentum"),
        ("optimizer=adam", "adam"),
        ("model=nin", "batch norm"),
    ],
)
def test_what_the_theorems_do_not_cover_is_not_applicable(override, reason, capsys):
    summary = pipeline.run([*DIGITS, override, "train.epochs=1", "seeds=1"])
    rows = summary[summary.measure.str.startswith(("info_", "bound_"))]
    assert set(rows.status) == {"not_applicable"}
    assert rows.note.str.contains(reason).all()
    assert reason in capsys.readouterr().out


def test_one_batch_gives_no_published_bound_instead_of_zero(run):
    summary = run([*DIGITS, "optimizer=sgld", "data.n_train=20", "train.epochs=1", "seeds=2"])
    status = summary.set_index(["measure", "variant"]).status["bound_logdet"]
    assert status.to_dict() == {"standard": "ok", "published": "not_applicable"}
