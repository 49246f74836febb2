"""R, and SGD's bounds over its virtual noise, against plain float64 loops."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline import load
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine.rng import GaussianNoise
from gapscope.pipeline.reference.gradients import (
    covariance_statistics,
    looped_gradients,
    noised_losses,
)
from tiny_runs import TINY
from tiny_runs import example_losses as loss

SMALL = [*TINY, "seeds=2", "optimizer.lr=0.1", "train.epochs=4", "measures=[information]"]
SMALL += ["probes.hessian.vectors=2", "probes.covariance.points=2"]
MEMORIZED = ["data.label_noise=0.6", "optimizer.lr=0.3", "train.epochs=100", "model.width=32"]


def standard(summary):
    return summary.query("variant == 'standard'").set_index("measure")


def final(seed, name):
    """Of the study `o`: a seed's net and data in float64, and a probe's last point."""
    study = load("o")
    run, data = study.runs[0], study.data(study.runs[0], seed)
    sets = (data.x_train.double(), data.y_train), (data.x_test.double(), data.y_test)
    arrays = study.probe(run, name)
    arrays = {k: v if v.ndim == 1 else v[seed, -1] for k, v in arrays.items()}
    return study.model(run, seed).double(), sets, arrays


@pytest.mark.parametrize("overrides", [[], ["model=cnn", "model.width=2"], ["train.stop_loss=2.2"]])
def test_the_noised_losses_equal_those_of_perturbed_copies(run, overrides):
    run([*SMALL, "probes.noised_losses.draws=2", *overrides])
    module, sets, found = final(1, "noised_losses")
    steps = load("o").probe(load("o").runs[0], "batch_gradients")["steps"][1].sum()
    assert (steps < 20) == ("train.stop_loss=2.2" in overrides)
    size = sum(weight.numel() for weight in module.parameters())
    source = GaussianNoise("virtual", [1], size, torch.device("cpu"))
    draws = torch.stack([source.at(number)[0].double() for number in range(2)])
    measured = np.flatnonzero(np.isfinite(found["train_rise"]))
    assert len(measured) > 5 and (np.diff(measured) == 1).all()
    for place in measured[[0, 3, -1]]:
        noises = draws * float(np.sqrt(steps * found["noise_vars"][place]))
        train, test = (noised_losses(module, loss, *each, noises) for each in sets)
        with torch.no_grad():
            plain = [loss(module(x), y).mean() for x, y in sets]
        expected = {
            "train_rise": train.mean() - plain[0],
            "test_rise": test.mean() - plain[1],
            "lowest": min(train.min(), test.min()),
            "highest": max(train.max(), test.max()),
        }
        for name, value in expected.items():
            assert found[name][place] == pytest.approx(float(value), rel=1e-4, abs=1e-5), name


def test_a_linear_models_squared_loss_rises_by_its_closed_form(run):
    linear = ["data=synthetic", "model.depth=0", "optimizer.lr=0.001", "optimizer.noise_var=0.5"]
    sizes = ["draws=100", "examples=30", "points=2"]
    summary = run([*SMALL, *linear, *(f"probes.noised_losses.{size}" for size in sizes)])
    inputs = [final(seed, "gap")[1][0][0] for seed in range(2)]
    # The output gains the variance T·σ²·(‖x‖² + 1).
    rise = 20 * 0.5 * (torch.cat(inputs).square().sum(1).mean().item() + 1)
    found = standard(summary)["mean"]
    assert found.flatness_term == pytest.approx(rise, rel=0.1)
    published = summary.query("variant == 'published' and measure == 'flatness_term'")
    assert found.virtual_noise_var == 0.5 and len(published) == 1


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        (["data.n_train=100"], 1e-3),
        (["data.n_train=180", "optimizer.warmup=1"], 1e-3),
        (["data.n_train=180", "probes.covariance.exact_up_to=0"], 0.15),
    ],
    ids=["eigenvalues", "a changing rate", "Lanczos"],
)
def test_the_log_dets_at_every_scale_equal_dense_ones(run, overrides, tolerance):
    run([*SMALL, "train.epochs=2", "seeds=1", *overrides])
    module, (train, _), found = final(0, "covariance")
    gradients = looped_gradients(module, loss, *train)
    for octave in range(0, 19, 3):
        expected = covariance_statistics(gradients, found["first_scale"] * 2**octave)
        assert expected["trace"] == pytest.approx(2 ** (octave - 10), rel=0.42)
        for name in ("logdet", "layers", "diagonal"):
            ours = found[f"{name}_by_scale"][octave]
            assert ours == pytest.approx(expected[name], rel=tolerance), (name, octave)


def test_anchored_lanczos_is_exact_at_the_own_scale_and_unbiased_at_the_others(run, monkeypatch):
    common = [*SMALL, "data.n_train=180", "train.epochs=2", "probes.covariance.points=10"]
    anchored = standard(run(common))["mean"]
    monkeypatch.setattr("gapscope.pipeline.probes.information._EIGENVALUES_UP_TO", 180)
    exact = standard(run([*common, "out=exact", "store=exact/runs"]))["mean"]
    assert anchored.info_logdet == pytest.approx(exact.info_logdet, rel=1e-5)
    assert anchored.info_total == pytest.approx(exact.info_total, rel=0.03)
    ours, theirs = (
        load(out).probe(load(out).runs[0], "covariance")["logdet_by_scale"][..., :19]
        for out in ("o", "exact")
    )
    assert not np.array_equal(ours, theirs)
    np.testing.assert_allclose(ours.mean((0, 1)), theirs.mean((0, 1)), rtol=0.04)


def test_the_shift_is_the_distance_of_the_mean_gradients_less_the_test_sets_scatter(run):
    run([*SMALL, "data=synthetic", "optimizer.lr=0.001", "seeds=1"])
    module, sets, found = final(0, "covariance")
    train, test = (
        torch.cat(looped_gradients(module, lambda o, y: (o - y).square().mean(1), x, y.double()), 1)
        for x, y in sets
    )
    shift = (train.mean(0) - test.mean(0)).square().sum() - test.var(0).sum() / len(test)
    assert found["squared_shift"] == pytest.approx(float(shift), rel=1e-3)


def test_the_bound_takes_the_best_noise_unless_one_is_given(run):
    best = standard(run([*SMALL, "probes.covariance.points=7"]))
    mean, noise_var = best["mean"], best["mean"].virtual_noise_var
    assert f"σ² = {noise_var:.3g}, the best" in best.note.bound_logdet
    bound = np.sqrt(2 * mean.subgaussian_r**2 * mean.info_total / 100) + mean.flatness_term
    assert mean.bound_logdet == pytest.approx(bound)
    for given in (noise_var / 2, noise_var, noise_var * 2):
        typed = [f"optimizer.noise_var={given}", "probes.covariance.points=7", f"out=at{given}"]
        fixed = standard(run([*SMALL, *typed]))
        assert fixed["mean"].virtual_noise_var == pytest.approx(given)
        assert "as optimizer.noise_var gives it" in fixed.note.bound_logdet
        if given == noise_var:
            assert fixed["mean"].bound_logdet == pytest.approx(mean.bound_logdet, rel=0.01)
            own = fixed["mean"].info_logdet + fixed["mean"].info_shift
            assert mean.info_total == pytest.approx(own, rel=0.01)
        else:
            assert fixed["mean"].bound_logdet > mean.bound_logdet


@pytest.mark.parametrize("optimizer", ["sgd", "sgld"])
def test_r_is_a_subgaussian_constant_of_the_test_loss_after_memorizing(run, optimizer):
    r = standard(run([*SMALL, *MEMORIZED, f"optimizer={optimizer}"]))["mean"].subgaussian_r
    slopes = torch.logspace(-2, 1, 50, dtype=torch.float64)
    slopes = torch.cat([slopes, -slopes])
    for seed in range(2):
        module, (_, (x, y)), _ = final(seed, "gap")
        with torch.no_grad():
            losses = loss(module(x), y)
        cumulants = (slopes[:, None] * (losses - losses.mean())).exp().mean(1).log()
        assert (cumulants <= (slopes * r) ** 2 / 2).all()
        assert r >= (losses.max() - losses.min()) / 2 * (1 - 1e-5)


def test_a_model_with_no_second_derivative_keeps_its_bounds(run):
    Path("bag_of_tokens.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.EmbeddingBag(12, 4), nn.Linear(4, 2))\n"
    )
    tokens = np.random.default_rng(0).integers(12, size=(200, 6))
    np.savez("tokens.npz", x=tokens, y=tokens[:, 0] % 2)
    own = ["model=custom", "model._target_=bag_of_tokens.build", "data=npz", "data.path=tokens.npz"]
    summary = run([*own, "seeds=1", "train.epochs=1", "measures=[information]"])
    status = summary.set_index(["measure", "variant"]).status
    assert status["bound_logdet"].to_dict() == {"standard": "ok", "published": "ok"}
    assert status["info_logdet", "published"] == "ok"
    assert "failed" not in set(status)


@pytest.mark.parametrize(
    ("overrides", "noise_var", "fixed"),
    [
        ([], 1e-5, False),
        (["optimizer.noise_var=1e-5"], 1e-5, True),
        (["task=dong_synthetic"], 1e-3, True),
        (["experiment=demo"], 1e-4, False),
    ],
)
def test_only_a_noise_variance_that_is_given_is_fixed(overrides, noise_var, fixed):
    configs = compose_sweep(overrides).configs
    assert {(c.optimizer.noise_var, c.noise_var_fixed) for c in configs} == {(noise_var, fixed)}
