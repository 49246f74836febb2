from pathlib import Path

import numpy as np
import pytest
from gapscope.analysis.families import flatness, norms
from gapscope.pipeline import load, run
from gapscope.pipeline.jobs import execute
from gapscope.pipeline.reference.curvature import top_eigenvalue
from torch import nn

TINY = ["seeds=2", "train.epochs=2", "data.n_train=100", "data.n_test=50", "optimizer.lr=0.1"]
BOTH = ["measures=[norms,flatness]", "probes.hessian.vectors=2", "probes.perturbation.draws=2"]
BOTH += ["probes.top_eigenvalue.tolerance=0.05", "analysis.margin_level=0.99"]
NAMES = [measure.name for family in (norms, flatness) for measure in family.FAMILY.measures]


def rows(summary):
    return summary.set_index("measure").loc[NAMES]


@pytest.mark.parametrize("model", ["mlp", "cnn", "nin", "resnet18"])
def test_each_measure_has_a_number_or_a_reason(model):
    found = rows(run([f"model={model}", "model.width=4", *TINY, *BOTH]))
    ok = found.status == "ok"
    assert np.isfinite(found["mean"][ok]).all()
    assert (found.status[~ok] == "not_applicable").all() and (found.note[~ok] != "").all()
    assert ok[["param_norm", "path_norm", "fro_dist", "hessian_top_eigenvalue"]].all()
    assert ok["neyshabur_2019"] == (model == "mlp")
    assert ok["log_prod_of_spec"] == (model != "resnet18")
    assert ("skip connections" in found.note["bartlett_2017"]) == (model == "resnet18")


def test_a_finished_run_gains_the_families_and_new_settings_without_training(monkeypatch):
    model = ["model=cnn", "model.width=4", *TINY]
    run([*model, "measures=[]"])
    monkeypatch.setattr(execute, "_train", lambda *_: pytest.fail("It trained again."))
    before = rows(run([*model, *BOTH]))["mean"]
    files = {path: path.stat().st_mtime_ns for path in Path("outputs/runs").rglob("*.safetensors")}
    changed = [*BOTH[:-1], "analysis.margin_level=0.97", "analysis.conv_spectral_norm=reshaped"]
    after = rows(run([*model, *changed]))["mean"]
    assert files and all(path.stat().st_mtime_ns == time for path, time in files.items())
    assert after["log_prod_of_spec"] < before["log_prod_of_spec"]
    assert after["inverse_margin"] > before["inverse_margin"]
    assert after["param_norm"] == before["param_norm"]


@pytest.mark.parametrize("model", ["cnn", "nin"])
def test_the_top_eigenvalue_of_a_trained_stack_is_pyhessians(model):
    run([f"model={model}", "model.width=4", *TINY, *BOTH[:3]])
    study = load()
    found = study.probe(study.runs[0], "top_eigenvalue")["value"][1]
    module, data = study.model(study.runs[0], 1), study.data(study.runs[0], 1)
    loss = nn.CrossEntropyLoss(reduction="none")
    assert found == pytest.approx(top_eigenvalue(module, loss, data.x_train, data.y_train), 2e-3)
