import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from gapscope.pipeline import run
from gapscope.pipeline.reporting import figures
from gapscope.pipeline.reporting.write import report

SWEEP = ["data.n_train=40", "data.n_test=40", "model.width=4", "train.batch_size=20", "seeds=3"]
SWEEP += ["train.epochs=2", "measures=[norms]", "optimizer.lr=0.1,0.2", "out=outputs/mine"]


def _undrawn(patch):
    """Drawing takes most of a tiny study's time, so each figure's files just hold its numbers."""

    def write(chart, *paths):
        paths[0].parent.mkdir(exist_ok=True)
        for path in paths:
            path.write_text(chart.numbers.to_csv())

    patch.setattr(figures, "_write", write)


@pytest.fixture
def undrawn(monkeypatch):
    _undrawn(monkeypatch)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("mine")), pytest.MonkeyPatch.context() as patch:
        _undrawn(patch)
        run(SWEEP)
    return folder


@pytest.fixture
def mine(original, undrawn):
    """The report of two runs in outputs/mine, with their store in outputs/runs."""
    shutil.copytree(original, ".", dirs_exist_ok=True)
    return report("outputs/mine")


@pytest.fixture
def sweep():
    """The command that made `mine`."""
    return SWEEP


@pytest.fixture
def contents():
    return lambda folder: {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}
