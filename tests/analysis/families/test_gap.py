import pytest
import torch
from gapscope.pipeline import load, run
from torch.nn import functional


def test_gaps_equal_the_stored_models_and_one_seed_has_the_error_of_its_data():
    words = ["data.n_train=100", "data.label_noise=0.3", "model.width=8", "train.epochs=3"]
    summary = run([*words, "seeds=1", "measures=[]", "out=o"]).set_index(["measure", "variant"])
    study = load("o")
    model, data = study.model(study.runs[0], 0), study.data(study.runs[0], 0)
    with torch.no_grad():
        train, test = (
            functional.cross_entropy(model(x), y, reduction="none")
            for x, y in ((data.x_train, data.y_train), (data.x_test, data.y_test))
        )
    gap = summary.loc["loss_gap", "standard"]
    assert gap["mean"] == pytest.approx(float(test.mean() - train.mean()), abs=1e-5)
    of_train, of_test = (float(each.var(correction=0)) for each in (train, test))
    assert gap.stderr**2 == pytest.approx(of_test / 500 + max(of_train, of_test) / 100, rel=1e-4)
    assert summary["mean"]["loss_gap", "published"] != gap["mean"]
