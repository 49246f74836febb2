"""A model that moves a buffer in each training pass."""

import copy

import pytest
import torch
from gapscope.pipeline import Recorder, load
from torch import nn


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 2)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.passes.add_(1)
        return self.last(self.norm(self.first(x)) * self.passes.clone())


def test_the_examples_meet_the_buffers_that_their_step_meets():
    torch.manual_seed(0)
    inputs, model, loss, rows = torch.randn(80, 6), WarmingUp(), nn.CrossEntropyLoss(), []
    (x, y), test = ((part, (part[:, 0] > 0).long()) for part in inputs.split(40))
    for one_x, one_y in zip(x.split(1), y.split(1), strict=True):
        loss((own := copy.deepcopy(model))(one_x), one_y).backward()
        rows.append(torch.cat([weight.grad.flatten() for weight in own.parameters()]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sizes = {"epochs": 2, "batch_size": 40, "measures": ["information"]}
    recorder = Recorder("study", model, loss, (x, y), test, optimizer, **sizes)
    for _ in range(2):
        recorder.observe(x, y)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    recorder.finish()
    study = load("study")
    probe = study.probe(study.runs[0], "batch_gradients")
    found = probe["trace"][0, 0] / probe["scale"][0, 0]
    assert found == pytest.approx(torch.stack(rows).var(0).sum().item(), 1e-3)
