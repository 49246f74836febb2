import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path

import gapscope.analysis
import pandas as pd
import pytest
from gapscope.analysis.families import FAMILIES, MEASURES
from gapscope.analysis.results import CommonSettings
from gapscope.pipeline.probes import probe_class

# One process does it all, since most of the time goes on imports.
SESSION = """
import sys
from contextlib import redirect_stdout
from pathlib import Path

from gapscope.pipeline.cli import main
from gapscope.pipeline.config.compose import compose_sweep


def command(name, line):
    with Path(name).open("w") as file, redirect_stdout(file):
        return main(line.split())


KEYS = ["probes.travel.order=1.25", "probes.travel.biases=false"]
compose_sweep(KEYS)
Path("imported.txt").write_text(" ".join(sys.modules))
assert command("measures.txt", "measures") == 0
RUN = (
    "run measures=[travel,supersample] train.supersample=true seeds=4 data.n_train=20 "
    "data.n_test=20 train.batch_size=5 train.epochs=3 optimizer.lr=0.5 model.width=8"
)
assert command("run.txt", f"{RUN} {' '.join(KEYS)} out=study") == 0
assert command("refused.txt", f"{RUN} probes.travel.order=0.5") == 2

import torch
from gapscope.pipeline import Recorder, load

x, y = torch.randn(25, 3), torch.arange(25) % 2
model, loss = torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()
optimizer, initial = torch.optim.SGD(model.parameters(), lr=0.5), model.weight.detach().clone()
recorder = Recorder(
    "loop", model, loss, (x, y), (x + 1, y), optimizer,
    epochs=1, batch_size=25, measures=["travel"], overrides=KEYS,
)
recorder.observe(x, y)
loss(model(x), y).backward()
optimizer.step()
recorder.finish()
expected = (model.weight.detach() - initial).norm(1.25).item() / 5
load("loop").summary.assign(expected=expected).to_csv("loop.csv")
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The folder in which `SESSION` ran, with a copy of the package that has one more family."""
    root, folder = Path(gapscope.analysis.__file__).parents[1], tmp_path_factory.mktemp("toy")
    package = folder / "source" / "gapscope"
    for part in ("analysis", "conf", "models", "pipeline"):
        shutil.copytree(root / part, package / part)
    page = (root / "docs/architecture.md").read_text(encoding="utf-8")
    for path, code in re.findall(
        r"^```python\n# (\S+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE
    ):
        (package / path).write_text(code, encoding="utf-8")
    registry = package / "analysis/families/__init__.py"
    registry.write_text(registry.read_text().replace("NAMES = (\n", 'NAMES = (\n    "travel",\n'))
    (folder / "session.py").write_text(SESSION)
    environment = os.environ | {"PYTHONPATH": str(package.parent), "COLUMNS": "200"}
    subprocess.run([sys.executable, "session.py"], cwd=folder, env=environment, check=True)
    return folder


def test_a_new_family_is_listed_with_its_formula(toy):
    listed = (toy / "measures.txt").read_text()
    assert "Family travel." in listed and "‖w − w⁰‖_p/√n" in listed
    assert "the order of the norm" in listed


def test_headline_bounds_are_in_the_terminal_the_figure_and_the_page_even_if_loose(toy):
    means = pd.read_csv(toy / "study/tables/summary.csv").set_index("measure")["mean"]
    assert means.bound_travel > means.bound_binary_js < means.bound_ecmi
    names = set((toy / "run.txt").read_text().partition("Standard variants")[0].split())
    assert {"bound_travel", "bound_binary_js"} <= names and "bound_fcmi" not in names
    plotted = pd.read_csv(toy / "study/figures/gap_and_bounds.csv")
    assert {"bound_travel", "bound_ecmi", "bound_binary_js"} <= set(plotted.series)
    assert plotted.y[plotted.series == "bound_travel"].item() == pytest.approx(means.bound_travel)
    assert "bound_travel" in (toy / "study/report.html").read_text()


def test_a_new_family_measures_a_recorded_loop_with_its_own_settings(toy):
    row = pd.read_csv(toy / "loop.csv").set_index("measure").loc["bound_travel"]
    assert row["mean"] == pytest.approx(row["expected"], rel=1e-5)


def test_composing_a_config_imports_every_family_and_no_large_library(toy):
    imported = set((toy / "imported.txt").read_text().split())
    assert "gapscope.analysis.families.travel" in imported
    assert not imported & {"torch", "pandas", "scipy", "matplotlib"}


def test_each_declared_probe_is_in_its_familys_module():
    for family in FAMILIES:
        for name in family.probe_settings:
            found = probe_class(name)
            assert (found.name, found.__module__.rpartition(".")[2]) == (name, family.name)


def test_no_two_families_declare_the_same_name():
    common = {key.name for key in fields(CommonSettings)}
    declared = Counter()
    for family in FAMILIES:
        declared.update(("probe", name) for name in family.probe_settings)
        declared.update(filter(None, family.probe_settings.values()))
        declared.update({key.name for key in fields(family.analysis_settings)} - common)
        assert all(MEASURES[measure.name] == measure for measure in family.measures)
    assert set(declared.values()) == {1}
