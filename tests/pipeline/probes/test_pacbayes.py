"""The stochastic network behind `risk_pacbayes`, against dense Gaussians and known errors."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.probes.ops import posterior as ops
from scipy.stats import ks_2samp
from tiny_runs import TINY, finished, summary_of
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

SHORT = ["measures=[pacbayes]", "probes.gap.points=2", "probes.posterior.draws=2000"]
MODELS = """
from torch import nn

class Twice(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.again = nn.Linear(64, width), nn.Linear(width, width)
        self.norm, self.last = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        return self.last(self.norm(self.again(self.again(self.first(x.flatten(1)).tanh()))))

class Hooked(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 10))
        self[1].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
"""


def rows(*overrides):
    summary = summary_of([*TINY, *SHORT, *overrides])
    return summary[summary.variant == "standard"].set_index("measure")


def moved_posterior(*overrides):
    """A posterior with random parameters, and the stack that it is of."""
    job = finished("seeds=1", "measures=[]", "train.epochs=1", *overrides)
    setup = replace(Setup.of(job.config, torch.device("cpu")), initial_file=job.folder.initial)
    stack = replace(setup.trial_stack(), samples=setup.samples)
    initial = {name: value + 0.1 for name, value in stack.weights.items()}
    posterior = ops.GaussianPosterior(stack, initial, 32)
    torch.manual_seed(0)
    with torch.no_grad():
        for each in posterior._tensors.values():
            each.shift.normal_()
            each.log_ratio.normal_(-0.5, 0.5)
    return posterior, stack


@torch.no_grad()
def test_the_kl_is_that_of_the_gaussian_that_is_drawn_from(monkeypatch):
    monkeypatch.setattr(ops, "_AXES", 5)
    posterior, _ = moved_posterior("model.width=3")
    posterior.round_prior()
    total = 0.0
    for each in posterior._tensors.values():
        size, scale = each.initial.numel(), float(each.log_scale.exp())
        mean = each.draw(torch.zeros_like(each.initial))
        # A draw is affine in its noise, so unit noises give a root of its covariance.
        units = torch.eye(size).view(size, *mean.shape)
        root = torch.stack([each.draw(unit) - mean for unit in units]).flatten(1).double()
        q = MultivariateNormal(mean.flatten().double(), root.T @ root)
        p = MultivariateNormal(each.initial.flatten().double(), scale**2 * torch.eye(size).double())
        total += float(kl_divergence(q, p))
        assert np.isclose(np.geomspace(1e-5, 1e2, ops.GRID_SIZE), scale, rtol=1e-5).any()
    assert float(posterior.kl(torch.float64)) == pytest.approx(total, rel=1e-4)


@torch.no_grad()
def test_drawing_outputs_has_the_law_of_drawing_weights(monkeypatch):
    monkeypatch.setattr(ops, "_AXES", 5)
    posterior, stack = moved_posterior("model.width=6")
    assert posterior.is_perceptron
    x, draws = stack.samples.train.inputs()[0, :1], 6000
    by_output = posterior.outputs(x.expand(draws, *x.shape[1:]))
    weights = {
        name: torch.vmap(each.draw)(torch.randn(draws, *each.initial.shape))
        for name, each in posterior._tensors.items()
    }
    by_weight = stack.network.outputs(weights, {}, x.expand(draws, *x.shape), False)[:, 0]
    spread = by_weight.std(0)
    assert ((by_output.mean(0) - by_weight.mean(0)).abs() < 0.08 * spread).all()
    assert torch.allclose(by_output.std(0), spread, rtol=0.08)


@pytest.mark.parametrize("tensors", [1, 2], ids=["without a bias", "with one"])
def test_the_drawn_outputs_have_the_gradients_of_finite_differences(tensors):
    torch.manual_seed(0)
    shapes = [(4, 5), (3, 2), (3, 2), (), (3,), (3,), ()][: 1 + 3 * tensors]
    values = [(torch.randn(shape).double() / 2).requires_grad_() for shape in shapes]
    noise, axes = torch.randn(4, 3).double(), torch.linalg.qr(torch.randn(5, 2).double()).Q
    assert torch.autograd.gradcheck(
        lambda x, *parameters: ops.DrawnChange.apply(noise, x, axes, *parameters), values
    )


@pytest.mark.parametrize("threads", [1, 2])
@torch.no_grad()
def test_stacked_draws_have_the_law_of_single_ones(threads, request):
    posterior, stack = moved_posterior("model=cnn", "model.width=3")
    assert posterior.stacks_draws and not posterior.is_perceptron
    x, draws = stack.samples.train.inputs()[0, :2], 500
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)  # kernels on one, and vmap on two
    stacked = posterior.outputs_of_draws(x.expand(draws, *x.shape))
    single = torch.stack([posterior.outputs(x) for _ in range(draws)])
    assert ks_2samp(stacked, single).pvalue.min() > 1e-4


def test_the_search_follows_the_gradient_of_the_kl():
    posterior, stack = moved_posterior("model.width=3")
    outputs, backward = posterior.training_outputs(stack.samples.train.inputs()[0])
    backward(0 * outputs.sum(), 0.25)
    for each in posterior._tensors.values():
        kl = kl_divergence(Normal(each.shift, each.log_ratio.exp()), Normal(0, 1)).sum()
        expected = torch.autograd.grad(0.25 * kl, [each.shift, each.log_ratio])
        torch.testing.assert_close((each.shift.grad, each.log_ratio.grad), expected)


def test_only_layers_that_see_each_example_once_have_their_outputs_drawn():
    Path("mine.py").write_text(MODELS)
    posterior, _ = moved_posterior("model=custom", "model._target_=mine.Twice")
    assert not posterior.is_perceptron
    assert posterior._layers.keys() == {"first.weight", "last.weight"}


@pytest.mark.parametrize("model", ["mlp", "cnn", "mine.Twice", "mine.Hooked"])
def test_the_search_tightens_the_bound_of_any_module(model):
    Path("mine.py").write_text(MODELS)
    keys = ["model=custom", f"model._target_={model}"] if "." in model else [f"model={model}"]
    keys += [
        "seeds=1",
        "data.n_train=1200",
        "optimizer=adam",
        "optimizer.lr=0.01",
        "train.epochs=4",
    ]
    keys += ["probes.posterior.draws=300", "model.width=4" if model == "cnn" else "model.width=8"]
    before, after = (rows(*keys, f"probes.posterior.steps={n}", f"out=o{n}") for n in (1, 150))
    assert after["mean"]["pacbayes_test_error"] < after["mean"]["risk_pacbayes"]
    assert after["mean"]["risk_pacbayes"] < before["mean"]["risk_pacbayes"] - 0.02


def test_the_certificate_holds_in_all_but_delta_of_the_seeds():
    """The test set is so large that the stochastic network's test error is its true error."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=80_000)
    np.savez("blobs", x=rng.standard_normal((len(y), 2)) + 1.5 * y[:, None], y=y)
    data = ["data=npz", "data.path=blobs.npz", "data.n_train=200", "data.n_test=16000"]
    search = ["probes.posterior.steps=8", "probes.posterior.draws=8000"]
    found = rows(*data, *search, "model.depth=0", "train.epochs=5", "optimizer.lr=0.3", "seeds=200")
    values = load("o").seeds.pivot(index="seed", columns="measure", values="value")
    assert (values.risk_pacbayes < values.pacbayes_test_error).mean() <= 0.05
    assert found["mean"]["risk_pacbayes"] < 0.5


@pytest.mark.parametrize("copies", [1, 30])
def test_random_labels_get_no_certificate_even_if_rows_are_copied(copies):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((125, 30)), rng.integers(10, size=125)
    np.savez("random", x=np.tile(x, (copies, 1)), y=np.tile(y, copies))
    sizes = [f"data.n_train={99 * copies}", "data.n_test=20", "probes.posterior.steps=150"]
    fit = ["optimizer=adam", "optimizer.lr=0.03", f"train.epochs={60 // copies}", "seeds=1"]
    assert rows("data=npz", "data.path=random.npz", *sizes, *fit)["mean"]["risk_pacbayes"] >= 0.85


def test_batch_norm_is_outside_the_theorem():
    found = rows("model=nin", "model.depth=1", "model.width=2", "seeds=1", "train.epochs=1")
    assert found.status["risk_pacbayes"] == "not_applicable"
    assert "batch norm" in found.note["risk_pacbayes"]


def test_a_recorder_with_the_initial_weights_certifies_without_test_labels():
    torch.manual_seed(0)
    y = torch.randint(2, (900,))
    x, model = torch.randn(900, 3) + 2 * y[:, None], nn.Linear(3, 2)
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(
        {"weight": torch.tensor([[0.0] * 3, [1] * 3]), "bias": torch.tensor([3.0, 0])}
    )
    options = {
        "initial": initial,
        "measures": ["pacbayes"],
        "overrides": ["probes.posterior.steps=100"],
    }
    found = []
    for out, labels in (("true", y[600:]), ("flipped", 1 - y[600:])):
        sets = (x[:600], y[:600]), (x[600:], labels)
        Recorder(out, model, nn.CrossEntropyLoss(), *sets, **options).finish()
        found.append(load(out).summary.set_index("measure"))
    assert found[0]["mean"]["risk_pacbayes"] == found[1]["mean"]["risk_pacbayes"] < 0.25
    assert [each.status["risk_pacbayes"] for each in found] == ["ok", "violated"]
    assert "at most" not in found[1].note["risk_pacbayes"]


@pytest.mark.parametrize("fault", ["equal the final", "lacks means"])
def test_a_prior_that_may_have_seen_the_data_is_refused(fault):
    x, y, model = torch.randn(80, 3), torch.arange(80) % 2, nn.Linear(3, 2)
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    if fault == "lacks means":
        model.register_buffer("means", x.mean(0), persistent=False)
        model.weight.data += 1
    sets = (x[:40], y[:40]), (x[40:], y[40:])
    Recorder(
        "o", model, nn.CrossEntropyLoss(), *sets, initial=initial, measures=["pacbayes"]
    ).finish()
    found = load("o").summary.set_index("measure")
    assert (
        found.status["risk_pacbayes"] == "not_applicable" and fault in found.note["risk_pacbayes"]
    )
