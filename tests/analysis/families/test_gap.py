from dataclasses import astuple

import numpy as np
import pytest
import torch
from gapscope.analysis.record import Facts, Record
from gapscope.analysis.sampling_error import overlaps_of
from gapscope.pipeline import Recorder, load, run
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


def test_seeds_share_the_part_of_the_pool_that_they_draw_and_old_records_know_it(run):
    run(["data.n_train=400", "model.width=4", "train.epochs=1", "seeds=12", "measures=[]"])
    study = load("o")
    probe = study.probe(study.runs[0], "gap")
    seeds = np.arange(12)
    facts = Facts(12, 400, 500, "classification", 10, 1, 1, 1, "sgd", 0.0)
    for arrays in (probe, {}):
        found = overlaps_of(Record(facts, seeds >= 0, seeds, seeds, {"gap": arrays}, "digits"))
        assert astuple(found) == pytest.approx((400 / 1297, 1, 0), abs=0.02)


@pytest.mark.parametrize(
    ("data", "shared"),
    [("same", 1 / 100 + 1 / 200), ("augmented", 1 / 100 + 1 / 200), ("resplit", 0), ("fresh", 0)],
)
def test_recorded_loops_share_the_error_of_the_data_that_they_share(data, shared):
    """The outputs are about 0, so the losses are the sizes of the targets."""
    random = torch.Generator().manual_seed(0)
    x, y = torch.zeros(300, 1), torch.randn(300, 1, generator=random)
    x += torch.arange(300)[:, None] * 1e-6
    for seed in range(4):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, seed / 4)
        order = torch.randperm(300, generator=random) if data != "same" else torch.arange(300)
        order = order.sort().values if data == "augmented" else order
        own = x[order] + 1e-3 * seed * (data == "fresh")
        train = own[:100] + 1e-3 * seed * (data == "augmented"), y[order[:100]]
        test = own[100:], y[order[100:]]
        Recorder("o", model, functional.l1_loss, train, test, seed=seed, measures=[]).finish()
    gap = load("o").summary.set_index("measure").loc["loss_gap"]
    expected = shared * float(y.abs().var())
    assert gap.stderr**2 - gap.stderr_seeds**2 == pytest.approx(expected, rel=0.2, abs=2e-4)
