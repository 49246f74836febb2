import copy
import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder
from gapscope.pipeline.config.schema import OptimizerConfig
from gapscope.pipeline.reference.gradients import covariance_statistics, looped_gradients
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from torch import nn, optim

X = torch.randn(60, 1, 4, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, 0, 0] > 0).long()
LOSS, EACH = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="none")
MODELS = {
    "perceptron": lambda: [nn.Flatten(), nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 2)],
    "convolution": lambda: [nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)],
    "layer norm": lambda: [nn.Flatten(), nn.Linear(16, 5), nn.LayerNorm(5), nn.Linear(5, 2)],
    "smaller than a batch": lambda: [nn.AvgPool2d(4), nn.Flatten(), nn.Linear(1, 2)],
}


def start(kind, steps, batch):
    torch.manual_seed(0)
    model = nn.Sequential(*MODELS[kind]())
    optimizer = optim.SGD(model.parameters(), 0.05)
    options = {"epochs": 1, "steps_per_epoch": steps, "batch_size": batch}
    few = ["probes.hessian.vectors=2", "probes.covariance.points=2"]
    options |= {"measures": ["information"], "overrides": few}
    data = (X[:40], Y[:40]), (X[40:], Y[40:])
    return model, optimizer, Recorder("study", model, LOSS, *data, optimizer, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_each_step_is_measured_at_its_own_weights_batch_and_rate(kind):
    sizes = [6] * 70 + [3, 6, 6]
    model, optimizer, recorder = start(kind, len(sizes), 6)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    inputs, labels, expected = X[:6].clone(), Y[:6].clone(), []
    for size in sizes:
        rows = torch.randperm(40)[:size]
        x, y = inputs[:size].copy_(X[rows]), labels[:size].copy_(Y[rows])  # one reused buffer
        gradients = looped_gradients(copy.deepcopy(model).double(), EACH, x.double(), y)
        scale = schedule.get_last_lr()[0] ** 2 / OptimizerConfig().noise_var
        expected.append(covariance_statistics(gradients, scale))
        recorder.observe(x, y)
        optimizer.zero_grad()
        LOSS(model(x), y).backward()
        optimizer.step()
        schedule.step()
    recorder.finish()
    job = open_study(Path("study")).jobs[0]
    found = read_arrays(job.folder.probe(job.probes["batch_gradients"]))
    for name in expected[0]:
        ours = found[name] if name in found else found[f"first_{name}"]
        np.testing.assert_allclose(ours[0], [each[name] for each in expected], 1e-3)


def test_the_memory_held_does_not_grow_with_the_steps():
    def held_after(steps):
        for _ in range(steps):
            recorder.observe(X[:40], Y[:40])
        gc.collect()
        storages = [t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    recorder = start("perceptron", 5000, 40)[2]
    before = held_after(0)
    early = max(held_after(100) for _ in range(4)) - before
    assert held_after(4000) - before < 2 * early
