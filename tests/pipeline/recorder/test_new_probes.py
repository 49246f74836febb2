"""A new family's probes work in a Recorder, or get a reason, with no change to `recorder/`."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.families import topology as family_module
from gapscope.pipeline import probes
from gapscope.pipeline.probes import topology as probe_module
from gapscope.pipeline.probes.base import ArraySpec, Probe
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from torch import nn, optim


class Toy(Probe):
    """It notes the first layer's weight in both hooks of a step, and that weight's gradient."""

    name = "toy"

    def array_specs(self):
        shape = (self.setup.facts.steps, *self.setup.traits.shapes["0.weight"])
        return dict.fromkeys(("before", "weight", "gradient"), ArraySpec(shape))

    def before_step(self, stack, lr):
        self.write("before", stack.rows, stack.weights["0.weight"], stack.step)

    def on_gradients(self, stack, gradients, lr):
        assert self.arrays["before"][0, :, 0, 0].isfinite().sum() == stack.step + 1
        mean = gradients.sum("0.weight") / gradients.losses.shape[1]
        self.write("weight", stack.rows, stack.weights["0.weight"], stack.step)
        self.write("gradient", stack.rows, mean, stack.step)


@pytest.fixture
def register(monkeypatch):
    """Makes a subclass of `Toy` the only probe of the family `topology`."""

    def register(**members):
        family = replace(
            family_module.FAMILY,
            probes=lambda facts: ("toy",),
            compute=lambda record, settings: record.probes["toy"] and [],
        )
        monkeypatch.setattr(family_module, "FAMILY", family)
        monkeypatch.setitem(probes._MODULES, "toy", "topology")
        toy = type("Toy", (Toy,), {"name": "toy", **members})
        monkeypatch.setattr(probe_module, "Toy", toy, raising=False)

    return register


@pytest.mark.parametrize(
    ("middle", "members", "filled"),
    [
        ((), {}, ["before", "weight", "gradient"]),
        ((nn.BatchNorm1d(6),), {}, ["before", "weight", "gradient"]),
        ((), {"on_gradients": Probe.on_gradients}, ["before"]),
        (
            (nn.LayerNorm(6),),
            {"needs_examples": True, "assumes_plain_steps": True},
            ["before", "weight", "gradient"],
        ),
    ],
    ids=["perceptron", "batch norm", "before_step alone", "checked steps"],
)
def test_a_probe_gets_each_steps_weights_and_gradient(register, fit, mlp, middle, members, filled):
    weights, gradients = [], []

    def update(loop, x, y):
        weights.append(loop.model[0].weight.detach().clone())
        loop.plain(x, y)
        gradients.append(loop.model[0].weight.grad.clone())

    register(**members)
    # Enough steps for the backlog to be emptied on the way.
    options = {"epochs": 23, "batch_size": 15, "split": 15, "measures": ["topology"]}
    fit(0, update, lambda: mlp(*copy.deepcopy(middle)), partial(optim.Adam, lr=0.01), **options)
    job = open_study(Path("study")).jobs[0]
    found = read_arrays(job.output("toy"))
    for name in filled:
        expected = torch.stack(gradients if name == "gradient" else weights)
        np.testing.assert_allclose(found[name][0], expected, 1e-3, 1e-5)


def test_a_probe_that_watches_training_gets_the_initial_weights(register, fit):
    def before_step(self, stack, lr):
        change = stack.weights["0.weight"] - self.setup.initial_tensors(stack.rows)[0]["0.weight"]
        self.write("before", stack.rows, change, stack.step)

    register(before_step=before_step, on_gradients=Probe.on_gradients)
    fit(measures=["topology"])
    changes = read_arrays(open_study(Path("study")).jobs[0].output("toy"))["before"][0]
    assert not changes[0].any() and np.abs(changes[-1]).max() > 0


def clipped(loop, x, y):
    loop.recorder.observe(x, y)
    loop.backward(x, y)
    nn.utils.clip_grad_norm_(loop.model.parameters(), 1e-3)
    loop.optimizer.step()


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"on_sync": lambda self, state, step: None}, "one at a time"),
        ({"needs_all_seeds": True}, "one at a time"),
        ({"needs_supersample": True}, "paired sampling"),
        ({"assumes_plain_steps": True}, "clipping"),
    ],
)
def test_a_probe_that_a_loop_cannot_serve_gets_a_reason(
    register, fit, summary, capsys, members, reason
):
    register(**members)
    fit(update=clipped, measures=["topology"])
    table = summary()
    assert table.status["ph_dim_loss"] == "not_applicable" and reason in table.note["ph_dim_loss"]
    assert reason in capsys.readouterr().out
