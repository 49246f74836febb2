from dataclasses import dataclass
from functools import partial

import pytest
import torch
from gapscope.pipeline import Recorder, load
from torch import nn, optim

SERIES = ("gradient_series", "frozen_series", "projections", "iterates")
CHEAP = [f"probes.{name}.steps=128" for name in SERIES] + [
    "probes.gradient_series.series=8",
    "probes.gradient_series.keep=true",
    "probes.frozen_series.series=8",
    "probes.hessian.vectors=2",
    "probes.covariance.points=2",
    "probes.noised_losses.points=2",
    "probes.noised_losses.draws=2",
    "optimizer.noise_var=1e-4",
]


@dataclass
class Loop:
    """What one step of a test's loop has to work with."""

    model: nn.Module
    optimizer: optim.Optimizer
    loss: object
    recorder: Recorder
    step: int = 0

    def backward(self, x, y):
        self.optimizer.zero_grad()
        self.loss(self.model(x), y).backward()

    def plain(self, x, y):
        self.recorder.observe(x, y)
        self.backward(x, y)
        self.optimizer.step()


@pytest.fixture
def data():
    """41 training examples and 59 test examples, of three classes."""
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] + x[:, 1] ** 2 > 1).long() + (x[:, 2] > 1).long()
    return (x[:41], y[:41]), (x[41:], y[41:])


@pytest.fixture
def mlp():
    def build(*middle, width=6):
        return nn.Sequential(nn.Linear(4, width), *middle, nn.ReLU(), nn.Linear(width, 3))

    return build


@pytest.fixture
def fit(data, mlp):
    """Records `update` on epochs of five batches, the last of which has one example."""

    def fit(
        seed=0,
        update=Loop.plain,
        build=mlp,
        make=partial(optim.SGD, lr=0.1),  # noqa: B008
        loss=nn.CrossEntropyLoss(),  # noqa: B008
        data=data,
        out="study",
        steps=None,
        split=10,
        overrides=(),
        **options,
    ):
        torch.manual_seed(options.pop("torch_seed", seed))
        model = build()
        optimizer = make(model.parameters())
        options = {"measures": [], "epochs": 2, "batch_size": 10, "seed": seed} | options
        recorder = Recorder(
            out, model, loss, *data, optimizer, overrides=[*CHEAP, *overrides], **options
        )
        loop = Loop(model, optimizer, loss, recorder)
        batches = list(zip(*(part.split(split) for part in data[0]), strict=True))
        for x, y in (batches * options["epochs"])[:steps]:
            update(loop, x, y)
            loop.step += 1
        recorder.finish()
        return model

    return fit


@pytest.fixture
def summary():
    def summary(out="study"):
        table = load(out).summary
        return table[table.variant == "standard"].set_index("measure")

    return summary
