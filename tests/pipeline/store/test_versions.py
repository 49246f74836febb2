"""Runs on different versions of the user's data or code are told apart by a column."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gapscope.pipeline import load, run
from gapscope.pipeline.launch import local
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.support.errors import UserError

pytestmark = pytest.mark.usefixtures("undrawn")

TINY = ["seeds=1", "train.epochs=1", "train.batch_size=20", "measures=[]", "out=study"]
NET = """
from torch import nn
def Net(width=3): return nn.Sequential(nn.Linear(4, width), nn.{}(), nn.Linear(width, 2))
"""
READS_ENVIRONMENT = "import os" + NET.replace("nn.{}()", "getattr(nn, os.environ['ACT'])()")
OWN = ["data=npz", "data.path=data.npz", "model=custom", "model._target_=versioned.Net"]


def write_data(version):
    x = np.random.default_rng(version).normal(size=(50, 4))
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))


def write_model(version):
    Path("versioned.py").write_text(NET.format(("ReLU", "Tanh")[version]))


def train(*overrides):
    return run([*TINY, *OWN, *overrides])


def versions(summary):
    """Each version column's values, run by run."""
    return summary.drop_duplicates("run").filter(like=".version").to_dict("list")


def forget_versions():
    """As release 0.2.0 would have written the study."""
    index = json.loads(Path("study/study.json").read_text())
    for entry in index["runs"]:
        del entry["versions"]
    Path("study/study.json").write_text(json.dumps(index))


@pytest.fixture(autouse=True)
def first_versions(scratch_folder, monkeypatch):
    monkeypatch.setattr(
        local, "can_run_in_process", lambda job: True
    )  # no worker has to load torch
    write_data(0)
    write_model(0)


@pytest.mark.parametrize(
    ("edit", "column"), [(write_data, "data.version"), (write_model, "model.version")]
)
def test_an_edit_between_two_commands_gets_a_column_until_both_are_repeated(edit, column):
    assert not versions(train("optimizer.lr=0.1", "model.width=3,4"))
    edit(1)
    ((name, values),) = versions(train("optimizer.lr=0.2")).items()
    assert name == column
    assert values[0] == values[1] != values[2]
    assert not versions(train("optimizer.lr=0.1", "model.width=3,4"))


def test_old_runs_of_several_commands_share_a_version_if_their_files_still_fit():
    train("optimizer.lr=0.1")
    train("optimizer.lr=0.2")
    forget_versions()
    assert not versions(load().summary)
    assert not versions(report(None).tables.summary)
    Path("data.npz").unlink()
    assert not versions(load().summary)  # the report has kept what it found


def test_old_runs_whose_files_have_changed_have_an_unknown_version():
    train("optimizer.lr=0.1,0.3")
    forget_versions()
    write_data(1)
    assert not versions(load().summary)  # one command read the file once
    first, second, new = versions(train("optimizer.lr=0.2"))["data.version"]
    assert first == second != new
    assert first.startswith("unknown")


def test_what_the_code_builds_is_shown_only_if_no_key_explains_it(monkeypatch):
    Path("versioned.py").write_text(READS_ENVIRONMENT)
    monkeypatch.setenv("ACT", "ReLU")
    assert not versions(train("model.width=3,4", "train.shared_init=false,true"))
    monkeypatch.setenv("ACT", "Sigmoid")
    shown = versions(train("model.width=3", "optimizer.lr=0.2"))["model.version"]
    assert shown[0] != shown[-1]


def test_another_models_record_under_the_same_id_is_not_taken_for_the_studys(monkeypatch):
    Path("versioned.py").write_text(READS_ENVIRONMENT)
    monkeypatch.setenv("ACT", "ReLU")
    saved = train()
    shutil.rmtree("outputs/runs")
    monkeypatch.setenv("ACT", "Sigmoid")
    assert set(train("out=other").run) == set(saved.run)
    with pytest.raises(UserError, match="record of another model"):
        report("study")
    study = load("study")
    assert study.summary["mean"].tolist() == pytest.approx(saved["mean"].tolist(), nan_ok=True)
    with pytest.raises(UserError, match="record of another model"):
        study.probe(study.runs[0], "gap")
