"""A user's own model and loss, from the command line's keys to the record."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline.builders.loss import build_loss
from gapscope.pipeline.probes.gap import Gap
from gapscope.pipeline.support.errors import UserError
from torch.nn import functional

CUSTOM = ("model=custom", "model._target_=my_nets.Net")
NET = """
import numpy as np
import torch
from torch import nn
{top}
class Net(nn.Module):
    def __init__(self, num_outputs, hidden=4):
        super().__init__()
        self.first, self.last = nn.Linear(64, hidden), nn.Linear(hidden, num_outputs)
        {init}

    def forward(self, x):
        h = self.first(x.flatten(1))
        {step}
        return {result}
"""


@pytest.fixture
def net(write):
    def net(top="", init="", step="", result="self.last(h.relu())", name="my_nets.py"):
        write(name, NET.format(top=top, init=init, step=step, result=result))

    return net


def value(study, measure, seed=1):
    rows = study.seeds
    return rows[(rows.measure == measure) & (rows.seed == seed)].value.item()


@pytest.mark.parametrize(
    "parts",
    [
        {"init": "self.first = nn.LazyLinear(hidden)"},
        {"init": "self.double()"},
        {"init": "self.drop = nn.Dropout(); self.eval()", "step": "h = self.drop(h)"},
        {"init": "self.mix = torch.tensor(np.random.randn(4, 4))", "step": "h = h @ self.mix"},
        {"step": "self.kept = h"},
        {"step": "h = h * 2 if h.mean().item() > -1e9 else h"},
        {"init": "nn.utils.parametrizations.spectral_norm(self.first)"},
    ],
    ids=["lazy", "float64", "eval mode", "plain tensor", "keeps activations", "item", "spectral"],
)
def test_the_loaded_model_has_the_recorded_loss(net, train, parts):
    net(**parts)
    study = train(*CUSTOM, "data.n_train=60")
    model, data = study.model(study.runs[0], 1), study.data(study.runs[0], 1)
    loss = functional.cross_entropy(model(data.x_train), data.y_train).item()
    assert value(study, "train_loss") == pytest.approx(loss, 1e-4)
    assert not torch.equal(model.last.weight, study.model(study.runs[0], 1, True).last.weight)


@pytest.mark.parametrize(
    ("parts", "keys", "message"),
    [
        ({}, ["model.hiden=3"], "Did you mean 'hidden'"),
        ({}, ["model._target_=null"], "Add model._target_"),
        ({}, ["model._target_=my_net.Net"], "Did you mean 'my_nets'"),
        ({}, ["model._target_=my_nets.Nett"], "Did you mean 'Net'"),
        ({}, ["model._target_=my_nets.py"], "MODULE.NAME"),
        ({}, ["model._target_=torch.nn.Linear"], "model.in_features=VALUE"),
        ({}, ["model.hidden=wide"], "TypeError.*line 9.*model.hidden=wide"),
        ({}, ["model.hidden=1000000000"], "limit.*model.hidden=1000000000"),
        ({"top": "import absent_package"}, [], "absent_package.*my_nets.py, line 5"),
        ({"top": "def ("}, [], "SyntaxError.*line 5"),
        ({"top": "raise SystemExit(2)"}, [], "__main__"),
        ({"init": "self.requires_grad_(False)"}, [], "no trainable parameters"),
        ({"init": "self.all = [nn.PReLU() for _ in range(10**9)]"}, [], "parameter tensors"),
        ({"step": "h = self.first(h)"}, [], r"shape \(5, 1, 8, 8\).*line 14"),
        ({"result": "self.last(h), -self.last(h)"}, [], "any of item 0.*item 1.*`logits`"),
        ({"result": "h"}, [], r"\(5, 4\).*needs \(5, 10\)"),
        ({"result": "self.last(h).mean(0)"}, [], "one row for each example"),
        ({"result": "self.last(h).detach()"}, [], "differentiable"),
        ({}, ["train.loss=mse"], "my_losses.huber"),
        ({"top": "def loss(a, b): return 1.0"}, ["train.loss=my_nets.loss"], "return a diff"),
        ({"top": "def loss(a, b): return a.norm()"}, ["train.loss=my_nets.loss"], "not the mean"),
    ],
)
def test_a_fault_is_one_paragraph_before_training(net, plan, parts, keys, message):
    net(**parts)
    with pytest.raises(UserError, match=message) as error:
        plan(*CUSTOM, *keys)
    assert "\n" not in str(error.value)


def test_a_built_in_model_refuses_data_that_it_cannot_take(plan):
    np.savez("tokens.npz", x=np.arange(600).reshape(100, 6), y=np.arange(100) % 2)
    with pytest.raises(UserError, match="integer tokens"):
        plan("data=npz", "data.path=tokens.npz")
    with pytest.raises(UserError, match="needs images"):
        plan("data=synthetic", "model=cnn")


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({}, "stacked. Per-example gradients: Gram rules for first.weight"),
        ({"init": "self.n = nn.GroupNorm(1, 4)", "step": "h = self.n(h)"}, "func for n.weight"),
        ({"step": "h = nn.functional.dropout(h)"}, "one seed at a time, since it draws"),
        ({"step": "h.sum().item()"}, "a loop over the examples"),
    ],
)
def test_the_path_is_said_at_the_start(net, plan, parts, said):
    net(**parts)
    assert any(said in notice for notice in plan(*CUSTOM).notices)


@pytest.mark.parametrize(
    "source",
    [
        "def loss(a, b): return F.cross_entropy(a, b, reduction='none')",
        "def loss(a, b): return F.cross_entropy(a, b)",
        "def loss(a, b): return F.cross_entropy(a, b, reduction='sum')",
        "def loss(a, b): return F.cross_entropy(a, b) if b.min() >= 0 else None",
        "from torch.nn import CrossEntropyLoss as loss",
        "loss = F.cross_entropy",
    ],
)
def test_a_loss_in_any_form_gives_each_example_its_own(write, plan, source):
    write("my_losses.py", f"from torch.nn import functional as F\n{source}")
    loss = build_loss(plan("train.loss=my_losses.loss").jobs[0].config)
    outputs, labels = torch.randn(7, 10), torch.arange(7)
    expected = functional.cross_entropy(outputs, labels, reduction="none")
    assert torch.allclose(loss(outputs, labels), expected)


def test_a_loss_that_broadcasts_is_refused(write, plan):
    write("my_losses.py", "def loss(a, b): return (a[:, 0] - b).square().mean()")
    with pytest.raises(UserError, match="broadcast"):
        plan("data=synthetic", "train.loss=my_losses.loss")


def test_a_frozen_layer_gets_no_noise(net, train):
    net(init="self.first.requires_grad_(False)")
    study = train(*CUSTOM, "optimizer=sgld", "optimizer.noise_var=1e-2", "data.n_train=60")
    last, first = (study.model(study.runs[0], 0, initial) for initial in (False, True))
    assert torch.equal(last.first.weight, first.first.weight)
    assert (last.last.weight != first.last.weight).all()


def test_memory_stays_flat_over_2000_steps(net, train, monkeypatch):
    net(init="self.n = nn.LayerNorm(4)", step="h = self.n(h)")
    counts = {}

    def on_gradients(self, stack, gradients, lr):
        assert gradients.examples["n.weight"].gram.shape == (1, 4, 4)
        if stack.step in (150, 1950):
            gc.collect()
            counts[stack.step] = sum(type(each) is torch.Tensor for each in gc.get_objects())

    monkeypatch.setattr(Gap, "on_gradients", on_gradients)
    monkeypatch.setattr(Gap, "needs_examples", True)
    train(*CUSTOM, "seeds=1", "data.n_train=80", "train.batch_size=4", "train.epochs=100")
    assert counts[1950] <= counts[150]


@pytest.mark.parametrize(
    ("top", "step", "helper"),
    [
        ("from blocks import SCALE", "", "blocks.py"),
        ("", "from blocks import SCALE", "blocks.py"),
        ("from models.blocks import SCALE", "", "models/blocks.py"),
        ("from pipeline import blocks; SCALE = blocks.SCALE", "", "pipeline/blocks.py"),
        ("import importlib as i; SCALE = i.import_module(f'lib.{\"b\"}').SCALE", "", "lib/b.py"),
        ("import sys; sys.path.append('side'); from far import SCALE", "", "side/far.py"),
    ],
)
def test_an_edit_within_the_same_second_gives_a_new_run(
    net, write, train, monkeypatch, top, step, helper
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    net(top=top, step=step, result="self.last(h) * SCALE")
    write(helper, "SCALE = 1.0")
    before = train(*CUSTOM, "data.n_train=40")
    assert value(before, "train_loss") != pytest.approx(np.log(10))
    stamp = Path(helper).stat().st_mtime_ns
    write(helper, "SCALE = 0.0")
    os.utime(helper, ns=(stamp, stamp))
    after = train(*CUSTOM, "data.n_train=40")
    assert len(after.runs) == 1 and after.runs != before.runs
    assert value(after, "train_loss") == pytest.approx(np.log(10))
    with pytest.raises(UserError, match="has changed since"):
        before.model(before.runs[0], 0)


def test_a_module_that_the_user_imported_before_an_edit_is_reloaded(net, train, monkeypatch):
    net(name="imported_early.py")
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("imported_early")
    net(name="imported_early.py", result="self.last(h) * 0")
    study = train("model=custom", "model._target_=imported_early.Net", "data.n_train=40")
    assert value(study, "train_loss") == pytest.approx(np.log(10))


def test_a_deleted_module_does_not_live_on(net, write, plan):
    net(top="import fleeting")
    write("fleeting.py", "")
    plan(*CUSTOM)
    Path("fleeting.py").unlink()
    with pytest.raises(UserError, match="No module named 'fleeting'"):
        plan(*CUSTOM)


def test_the_id_follows_the_code_and_nothing_else_in_the_folder(net, write, plan, monkeypatch):
    def run_id():
        keys = ["model._target_=models.small.Net", "train.loss=my_losses.loss"]
        return plan("model=custom", *keys).jobs[0].id

    ids = []
    for folder in ("here", "there"):
        net(top="from . import parts", name=f"{folder}/models/small.py")
        write(f"{folder}/models/__init__.py", "")
        write(f"{folder}/models/parts.py", "import yaml")
        write(f"{folder}/my_losses.py", "from torch.nn import CrossEntropyLoss as loss")
        write(f"{folder}/yaml.py", f"raise ImportError('{folder}')")
    for folder in ("here", "../there"):
        monkeypatch.chdir(folder)
        ids.append(run_id())
    assert ids[0] == ids[1]
    for name in ("models/__init__.py", "models/parts.py", "models/small.py", "my_losses.py"):
        write(name, Path(name).read_text() + "\nedited = True\n")
        ids.append(run_id())
    assert len(set(ids)) == 5


def test_more_rows_replace_the_old_run_but_another_test_size_does_not(train):
    x = np.random.default_rng(0).normal(size=(90, 3))
    keys = ("data=npz", "data.path=own.npz")
    runs = []
    for rows in (60, 90):
        np.savez("own.npz", x=x[:rows], y=x[:rows, 0] > 0)
        runs += train(*keys).runs
    assert len(runs) == len(set(runs)) == 2
    assert len(train(*keys, "data.n_test=5").runs) == 2
