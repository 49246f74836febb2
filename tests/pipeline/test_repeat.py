"""A finished command is not planned again, unless anything that its plan rested on has changed."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from gapscope.pipeline import cli, load, run
from gapscope.pipeline.api import repeat
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs import plan
from gapscope.pipeline.reporting import write

TINY = ["data=npz", "data.path=d.npz", "model.width=3", "seeds=2", "train.epochs=1"]
TINY += ["train.batch_size=10", "measures=[]", "analysis.bootstrap=0", "out=o", "+mine=a"]


def save_data(seed):
    generator = np.random.default_rng(seed)
    np.savez("d.npz", x=generator.normal(size=(40, 3)), y=generator.integers(2, size=40))


def save_config(rate):
    Path("conf/mine").mkdir(parents=True, exist_ok=True)
    Path("conf/mine/a.yaml").write_text(f"# @package _global_\noptimizer:\n  lr: {rate}\n")


@pytest.fixture
def is_planned(monkeypatch):
    """Repeats the command as a process without torch would. It has run once."""
    plans, original = [], plan.plan_sweep
    monkeypatch.setattr(plan, "plan_sweep", lambda *given: plans.append(1) or original(*given))
    monkeypatch.setattr(repeat, "sys", SimpleNamespace(modules={}))
    monkeypatch.setattr(write, "_write_page", lambda *arguments: None)
    monkeypatch.setattr(repeat.sysconfig, "get_path", lambda name: "packages")

    def is_planned():
        plans.clear()
        run(TINY, "conf")
        return bool(plans)

    save_data(0)
    save_config(0.1)
    assert is_planned()
    return is_planned


def test_any_change_has_the_command_planned_once_more(is_planned, monkeypatch):
    def record():
        return load("o").index.jobs[-1].folder

    changes = {
        "data": lambda: save_data(1),
        "config file": lambda: save_config(0.2),
        "lost probe": lambda: next(record().path.glob("probes/*")).unlink(),
        "damaged weights": lambda: record().final.write_bytes(b"no tensors"),
        "lost store": lambda: shutil.rmtree("outputs/runs"),
        "other command": lambda: cli.main(["report", "o", "analysis.tau=0.1"]),
        "new package": Path("packages").mkdir,
        "new source": lambda: monkeypatch.setattr(repeat, "state_of_source", lambda: "edited"),
    }
    for name, change in changes.items():
        change()
        assert is_planned(), name
        assert not is_planned(), name
    fresh = run([*TINY, "out=fresh", "store=other"], "conf")
    pd.testing.assert_frame_equal(load("o").summary, load("fresh").summary)
    assert len(fresh)


def test_a_repeat_restores_a_table_and_makes_its_study_the_latest(is_planned):
    Path("o/tables/summary.csv").unlink()
    Path("outputs/latest.json").unlink()
    assert not is_planned()
    assert Path("o/tables/summary.csv").exists() and Path("outputs/latest.json").exists()


@pytest.mark.parametrize(
    "keys",
    [
        "model=custom model._target_=mine.Net",
        "train.loss=mine.loss",
        "train.augment=[mine.blur]",
        "data=custom data._target_=mine.data",
        "optimizer=custom optimizer._target_=torch.optim.SGD",
        "plugins=[mine]",
    ],
)
def test_code_of_the_user_is_always_looked_at(keys, monkeypatch):
    monkeypatch.setattr(repeat, "sys", SimpleNamespace(modules={}))
    for words, finished in (([], True), (keys.split(), False)):
        command = repeat.Repeat(compose_sweep(words), "gapscope run")
        command.note_finished([])
        assert command.is_finished() == finished


def test_a_repeat_loads_no_torch_and_prints_the_same_results():
    script = (
        "import sys; from gapscope.pipeline.cli import main; main(); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "run", "seeds=1", "train.epochs=1", "measures=[]"]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2)
    )
    assert first.endswith("True\n") and second.endswith("False\n")
    assert first.partition("Wrote")[0] == second.partition("Up to date")[0]
