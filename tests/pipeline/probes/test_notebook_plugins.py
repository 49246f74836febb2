"""Plugins that a notebook's cell or the running script defines."""

import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
from gapscope.pipeline import load, run
from gapscope.pipeline.launch import local
from gapscope.pipeline.reporting import write as reporting
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.live_code import live_digest

CELL = """
import functools, os, threading
from dataclasses import dataclass
from pathlib import Path
import numpy as np, pandas as pd, torch
import helpers
from gapscope.pipeline import measure

SCALE, NAMES, LOCK, FILE = 2.0, {"a", "b"}, threading.Lock(), "number.txt"
TABLE, WEIGHTS = pd.DataFrame({"a": ["x"], "b": [1]}), torch.ones(2000, dtype=torch.bfloat16)

@dataclass
class Options:
    power: int = 1
    def of(self, x): return x ** self.power

OPTIONS = Options()
OPTIONS.kinds = torch.float32, np.float64, torch.nn.Linear, torch.device("cpu"), np.arange(3)

@functools.cache
def cached(): return 3

@torch.no_grad()
def helper(x, shift=0):
    return [SCALE * x + shift + cached() + helpers.NUMBER for _ in NAMES][0]

@measure
def mine(model, data):
    with LOCK:
        more = len(TABLE.a[0]) + WEIGHTS.sum() + int(Path(FILE).read_text())
        return helper(OPTIONS.of(1)) + more + int(os.environ.get("MORE", 0))
"""


@pytest.fixture
def cell(monkeypatch, write):
    """Runs some code in a `__main__` that has no file."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setitem(sys.modules, "helpers", ModuleType("helpers"))
    sys.modules["helpers"].NUMBER = 1
    write("number.txt", "1")

    def cell(text):
        name = f"cell{id(text)}.txt"
        write(name, text)
        exec(compile(textwrap.dedent(text), Path(name).resolve(), "exec"), vars(main))
        return main

    return cell


@pytest.mark.parametrize(
    "edit",
    [
        "SCALE = 3.0",
        "NAMES.add('c')",
        "WEIGHTS[1000] = 2",
        "TABLE.loc[0, 'a'] = 'y'",
        "OPTIONS.power = 2",
        "Options.of = lambda self, x: x",
        "helpers.NUMBER = 2",
        "Path(FILE).write_text('22')",
        CELL.replace("return 3", "return 4"),
        CELL.replace("shift=0", "shift=1"),
        CELL.replace("x + shift", "x - shift"),
    ],
    ids=lambda edit: edit[:20] if len(edit) < 100 else "cell",
)
def test_the_hash_changes_with_all_that_the_function_reaches_and_with_nothing_else(cell, edit):
    first = live_digest(cell(CELL).mine)
    cell("mine(None, None); unused = 1")
    assert live_digest(cell("# moved\n" + CELL).mine) == first
    assert live_digest(cell(edit).mine) != first


def test_a_sweep_takes_a_cells_measures_and_renews_them_after_an_edit(cell, monkeypatch):
    monkeypatch.setattr(reporting, "_write_page", lambda *given: None)
    monkeypatch.setattr(local, "Worker", None)
    keys = ["plugins=[__main__]", "model.width=3,4", "seeds=1", "measures=[]", "train.epochs=1"]
    keys += ["data.n_train=50", "out=study", "launcher.workers=2"]
    with pytest.raises(UserError, match="Run the cell with @measure first"):
        run(keys)
    cell("""
        from gapscope.pipeline import measure
        calls = []

        @measure
        def width(model, data):
            calls.append(1)
            return FACTOR * len(next(model.parameters()))

        _ = alias = width
    """)
    for factor in (1, 5):
        cell(f"FACTOR = {factor}")
        summary = run(keys)
        assert list(summary["mean"][summary.measure == "width"]) == [3 * factor, 4 * factor]
    assert run(keys).equals(summary) and len(sys.modules["__main__"].calls) == 4
    assert not {"_", "alias"} & set(summary.measure)
    with pytest.raises(UserError, match="SLURM job cannot import"):
        run([*keys[:-1], "launcher=slurm", "launcher.dry_run=true"])
    del sys.modules["__main__"].width
    assert load("study").summary.equals(summary)
