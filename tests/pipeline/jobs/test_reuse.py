"""A record is reused only by the model and loss that made it."""

from pathlib import Path

import pytest
import torch
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.store.tensors import read_tensors
from gapscope.pipeline.support.errors import UserError

KEYS = ("model=custom", "model._target_=my_nets.Net", "data.n_train=40")
NET = """
import os
import time
import torch
from torch import nn
from torch.nn import functional as F

def other():  # by a computed name, so that only what is built can tell
    return os.environ.get("rehto"[::-1].upper()) == "1"

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 4), nn.Linear(4, 10)
        {init}

    def forward(self, x):
        h = self.first(x.flatten(1))
        {step}
        return self.last(h)

def loss(outputs, labels):
    return F.cross_entropy(outputs, labels, label_smoothing=0.05 * other())
"""
ACTIVATION = {
    "init": "self.act = nn.Sigmoid() if other() else nn.ReLU()",
    "step": "h = self.act(h)",
}


@pytest.fixture
def net(write):
    return lambda init="", step="": write("my_nets.py", NET.format(init=init, step=step))


def as_before_fingerprints(job):
    job.folder.fingerprints.unlink()
    return job.id


@pytest.mark.parametrize(
    ("parts", "keys"),
    [
        (ACTIVATION, ()),
        ({"step": "h = h.tanh() if other() else h.relu()"}, ()),
        ({"step": "h = F.dropout(h, 0.5 if other() else 0.2, self.training)"}, ()),
        ({"init": "self.last.weight.data *= 1.1 if other() else 1"}, ()),
        ({"init": "self.first.requires_grad_(not other())"}, ()),
        ({"step": "h = h * 0.5 + h.detach() * 0.5 if other() else h"}, ()),
        ({}, ("train.loss=my_nets.loss",)),
    ],
    ids=["layer", "function", "dropout", "weights", "frozen", "gradient", "loss"],
)
def test_code_that_builds_something_else_gets_a_run_of_its_own(
    net, plan, train, monkeypatch, parts, keys
):
    net(**parts)
    (first,) = train(*KEYS, *keys).runs
    monkeypatch.setenv("OTHER", "1")
    assert train(*KEYS, *keys).runs == [f"{first}v2"]
    monkeypatch.delenv("OTHER")
    (job,) = plan(*KEYS, *keys).jobs
    assert job.id == first and job.is_done()


@pytest.mark.parametrize(
    "limit",
    ['os.environ.get("LIMIT", 50)', 'open("limit.txt").read()', "FILE.read_text()", "LIMIT"],
)
def test_a_value_that_matters_only_later_still_gets_a_run_of_its_own(
    write, plan, train, monkeypatch, limit
):
    top = "import pathlib\nFILE = pathlib.Path('limit.txt')\nLIMIT = os.getenv('LIMIT')\n"
    top = top.replace("os.getenv('LIMIT')", "os.getenv('LIMIT')" if limit == "LIMIT" else "0")
    write("my_nets.py", NET.format(init="", step=f"h = h.clamp(max=float({limit}))") + top)
    ids = []
    for value in ("50", "600", "50"):
        monkeypatch.setenv("LIMIT", value)
        write("limit.txt", value)
        ids += train(*KEYS).runs
    assert ids == [ids[0], f"{ids[0]}v2", ids[0]]


def test_a_file_that_is_written_or_a_job_number_does_not_split_a_run(net, plan, train, monkeypatch):
    log = "print(os.getenv('SLURM_JOB_ID'), file=open('log.txt', 'a')); open('log.txt').read()"
    net(init=log)
    (first,) = train(*KEYS).runs
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert plan(*KEYS).jobs[0].id == first


def test_a_plugin_follows_the_file_that_it_reads(write, train):
    source = "@measure\ndef level(model, data): return float(open('level.txt').read())"
    write("mine.py", f"from gapscope.pipeline import measure\n{source}")
    for level in (3, 40):
        write("level.txt", str(level))
        rows = train("plugins=[mine]", "data.n_train=40").summary
        assert rows[rows.measure == "level"]["mean"].item() == level


def test_two_builds_in_one_table_have_a_column_that_tells_them_apart(net, train, monkeypatch):
    net(**ACTIVATION)
    train(*KEYS)
    assert "model.version" not in train(*KEYS, "optimizer.lr=0.02").summary
    monkeypatch.setenv("OTHER", "1")
    assert train(*KEYS, "optimizer.lr=0.03").summary["model.version"].nunique() == 2


def test_a_time_stamp_or_an_unseeded_start_does_not_split_a_run(net, plan, train):
    unseeded = "torch.Generator().manual_seed(time.time_ns())"
    net(init=f"self.made = time.time(); nn.init.normal_(self.last.bias, generator={unseeded})")
    assert train(*KEYS).runs == [plan(*KEYS).jobs[0].id]


def test_a_job_or_a_loaded_study_refuses_a_model_that_has_changed(net, plan, train, monkeypatch):
    net(**ACTIVATION)
    study, (job,) = train(*KEYS), plan(*KEYS, "measures=[norms]").jobs
    monkeypatch.setenv("OTHER", "1")
    with pytest.raises(UserError, match="environment variable"):
        complete(job, Unattended())
    assert job.missing_probes()
    with pytest.raises(UserError, match="environment variable"):
        study.model(job.id, 0)


def test_a_record_without_fingerprints_is_served_if_it_fits_the_model(
    net, plan, train, monkeypatch
):
    net(**ACTIVATION)
    first = as_before_fingerprints(train(*KEYS).index.jobs[0])
    assert plan(*KEYS).jobs[0].id == first
    monkeypatch.setenv("OTHER", "1")
    assert plan(*KEYS).jobs[0].id == f"{first}v2"


@pytest.mark.parametrize(
    ("init", "keys"),
    [
        ("self.first.weight.register_hook(lambda gradient: 0 * gradient)", ()),
        ("self.last = nn.Sequential(nn.Dropout(), self.last)", ()),
        ("self.spare = nn.Linear(2, 2)", ("optimizer.weight_decay=0.1",)),
    ],
)
def test_it_is_not_served_if_an_unchecked_engine_would_have_erred(net, plan, train, init, keys):
    net(init=init)
    first = as_before_fingerprints(train(*KEYS, *keys).index.jobs[0])
    planned = plan(*KEYS, *keys)
    assert planned.jobs[0].id == f"{first}v2"
    assert any("a new one is trained" in notice for notice in planned.notices)


def test_deleted_weights_are_made_again_for_a_new_measure(train):
    (job,) = train("data.n_train=40").index.jobs
    final, manifest = read_tensors(job.folder.final), job.folder.manifest.read_bytes()
    final = {name: value.clone() for name, value in final.items()}
    for path in Path(job.folder.path).glob("*.safetensors"):
        path.unlink()
    rows = train("data.n_train=40", "measures=[norms]").summary
    assert all(torch.equal(v, final[name]) for name, v in read_tensors(job.folder.final).items())
    assert job.folder.manifest.read_bytes() == manifest
    assert "failed" not in set(rows.status) and not rows.note.str.contains("replay").any()
