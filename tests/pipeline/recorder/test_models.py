"""Modules that cannot be called functionally, against plain PyTorch on the live model."""

import numpy as np
import pytest
import torch
from gapscope.pipeline.reference.gradients import covariance_statistics
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:None of the inputs")


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)


class Bagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(6, 3, sparse=True)

    def forward(self, x):
        return self.bag((x + 3).long().clamp(0, 5))


class Scaled(nn.Linear):
    """Its `scale` grows with each training pass if it is `counting`."""

    def __init__(self, counting):
        super().__init__(4, 3)
        self.counting, self.scale = counting, 1.0

    def forward(self, x):
        self.scale += 0.1 * (self.counting and self.training)
        return self.scale * super().forward(x)


def hooked(model, hook):
    model[0].weight.register_hook(hook)
    return model


def weight_normed(model):
    nn.utils.weight_norm(model[0])
    return model


MODELS = {
    "checkpoint": lambda model: Checkpointed(*model),
    "gradient hook": lambda model: hooked(model, lambda gradient: 3 * gradient),
    "TorchScript": torch.jit.script,
    "weight_norm": weight_normed,
    "EmbeddingBag": lambda model: Bagged(),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_gradients_are_those_of_a_plain_backward(fit, mlp, summary, data, kind):
    traces = []

    def with_exact_trace(loop, x, y):
        rows = []
        for example in zip(x.split(1), y.split(1), strict=True):
            loop.backward(*example)
            rows.append([each.grad.to_dense().flatten() for each in loop.model.parameters()])
        gradients = [torch.stack(each) for each in zip(*rows, strict=True)]
        traces.append(covariance_statistics(gradients, 0.1**2 / 1e-4)["trace"])
        loop.plain(x, y)

    options = {"measures": ["information"], "epochs": 1, "steps": 3}
    model = fit(update=with_exact_trace, build=lambda: MODELS[kind](mlp()), **options)
    job = open_study("study").jobs[0]
    found = read_arrays(job.folder.probe(job.probes["batch_gradients"]))["trace"][0, :3]
    np.testing.assert_allclose(found, traces, 1e-3)
    table, (x, y) = summary(), data[1]
    assert table["mean"]["test_loss"] == pytest.approx(cross_entropy(model(x), y).item(), 1e-5)
    assert table.status["bound_logdet"] == "ok", table.note["bound_logdet"]


def test_a_hook_that_clips_gets_no_bound(fit, mlp, summary):
    fit(build=lambda: hooked(mlp(), lambda g: g.clamp(-0.01, 0.01)), measures=["information"])
    assert "hook clips" in summary().note["bound_logdet"]


def test_an_attribute_that_the_model_changes_is_followed(fit, summary, data):
    model, (x, y) = fit(build=lambda: Scaled(True), measures=["information"]).eval(), data[1]
    table = summary()
    assert table["mean"]["test_loss"] == pytest.approx(cross_entropy(model(x), y).item(), 1e-5)
    assert table.status["bound_logdet"] == "ok"


@pytest.mark.parametrize(("name", "status"), [("scale", "not_applicable"), ("label", "ok")])
def test_an_attribute_that_the_loop_changes_is_named_if_it_matters(fit, summary, name, status):
    def setting(loop, x, y):
        setattr(loop.model, name, 1.0 + loop.step)
        loop.plain(x, y)

    fit(update=setting, build=lambda: Scaled(False))
    row = summary().loc["loss_gap"]
    assert row.status == status and (status == "ok" or "model's scale" in row.note)
