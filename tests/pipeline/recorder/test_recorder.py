import copy
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.families import NAMES
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.support.errors import UserError
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] ** 2 > 1).long()
TRAIN, TEST, LOSS = (X[:41], Y[:41]), (X[41:], Y[41:]), nn.CrossEntropyLoss()
SGD = partial(optim.SGD, lr=0.1)
SHORT = [
    f"probes.{name}.steps=128"
    for name in ("gradient_series", "frozen_series", "projections", "iterates")
]
SHORT += ["probes.posterior.steps=5", "probes.posterior.draws=50"]


class Augmented(Dataset):
    def __len__(self):
        return 41

    def __getitem__(self, row):
        return X[row] + 0.01 * (torch.randn(4) + random.random() + np.random.rand()), int(Y[row])


@pytest.mark.parametrize("middle", [nn.Dropout(), nn.BatchNorm1d(6)], ids=["dropout", "batch norm"])
def test_training_goes_exactly_as_it_would_without_the_recorder(middle, mlp, summary):
    def train(recording):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = mlp(copy.deepcopy(middle))
        optimizer = SGD(model.parameters())
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        loader = DataLoader(Augmented(), 12, True, generator=torch.Generator().manual_seed(1))
        if recording:
            options = {"epochs": 2, "measures": NAMES, "overrides": SHORT}
            recorder = Recorder("study", model, LOSS, loader, TEST, optimizer, **options)
        for _ in range(2):
            for x, y in loader:
                optimizer.zero_grad()
                LOSS(model(x), y).backward()
                if recording:
                    recorder.observe(x, y)
                optimizer.step()
                schedule.step()
        if recording:
            recorder.finish()
        assert all(layer.training for layer in model.modules())
        draws = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), draws]

    assert all(map(torch.equal, train(True), train(False)))
    table = summary()
    assert "failed" not in set(table.status)
    assert table.status["hurst"] in ("ok", "at_null")
    assert table.note.str.contains("one at a time").any()


def test_a_loop_may_end_early_or_diverge(fit, summary):
    model = fit(0, steps=7, data=(TRAIN, TEST), measures=["information"])
    fit(1, make=partial(optim.SGD, lr=1e30), out="blown", measures=["information"])
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(LOSS(model(X[:41]), Y[:41]).item(), 1e-5)
    assert table.status["bound_logdet"] == "ok"
    assert load("study").curves.step.max() == 7
    assert set(summary("blown").status) == {"diverged"}


def test_what_an_optimizer_rules_out_is_said(fit, summary, capsys):
    fit(make=optim.RMSprop, measures=["information", "trajectory", "topology"])
    table, said = summary(), capsys.readouterr().out
    assert table.status["hurst"] == table.status["bound_logdet"] == "not_applicable"
    assert "RMSprop" in table.note["hurst"] and "trajectory does not apply" in said
    assert table.status["diameter"] == "ok"
    assert "topology" not in said


def test_one_logit_in_float64_with_a_loader_over_part_of_the_data(summary):
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)).double()
    loss, x, y = nn.BCEWithLogitsLoss(), X.double(), Y.double()
    loader = DataLoader(TensorDataset(x, y), 8, sampler=SubsetRandomSampler(range(30)))
    Recorder("study", model, loss, loader, (x[30:], y[30:])).finish()
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(loss(model(x[:30]), y[:30]).item(), 1e-5)
    assert table.status["train_error"] == "ok" and "failed" not in set(table.status)


def test_a_trained_model_gets_the_measures_that_need_no_watching(fit, mlp, summary):
    model = fit(data=(TRAIN, TEST), measures=["norms"])
    torch.manual_seed(0)
    options = {"measures": ["norms", "information"]}
    Recorder("known", model, LOSS, TRAIN, TEST, initial=mlp().state_dict(), **options).finish()
    Recorder("unknown", model, LOSS, TRAIN, TEST, **options).finish()
    watched, known, unknown = summary(), summary("known"), summary("unknown")
    final = watched.index.drop("max_loss_gap")
    np.testing.assert_allclose(known["mean"][final], watched["mean"][final], 1e-6)
    lacking = unknown.note.str.contains("initial weights")
    assert lacking.any() and set(unknown.status[lacking]) == {"not_applicable"}
    assert "already trained" in known.note["bound_logdet"]
    with pytest.raises(UserError, match="deepcopy"):
        Recorder("known", model, LOSS, TRAIN, TEST, initial=model.state_dict())


def test_misuse_is_named(mlp):
    model = mlp()
    optimizer = SGD(model.parameters())
    make = partial(Recorder, "study", model, LOSS, TRAIN, TEST, measures=[], epochs=1)
    for options, message in (
        ({}, "optimizer"),
        ({"optimizer": optimizer}, "batch_size"),
        ({"optimizer": SGD(mlp().parameters()), "batch_size": 41}, "holds none"),
        ({"optimizer": optimizer, "batch_size": 41, "overrides": ["seeds=3"]}, "seeds=3"),
    ):
        with pytest.raises(UserError, match=message):
            make(**options)
    early, late = (make(optimizer=optimizer, batch_size=41) for _ in range(2))
    with pytest.raises(UserError, match="saw no step"):
        early.finish()
    with pytest.raises(UserError, match="at most 41"):
        early.observe(X, Y)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(UserError, match="before optimizer"):
        late.observe(*TRAIN)


def test_a_folder_that_cannot_take_the_record_is_refused_before_training(fit):
    Path("file").write_text("mine")
    Path("mine/tables").mkdir(parents=True)
    Path("mine/tables/summary.csv").write_text("mine")
    for out, message in (
        ("", "folder of a study"),
        ("file/study", "folder"),
        ("mine", "not a study"),
    ):
        with pytest.raises(UserError, match=message):
            fit(out=out, update=lambda *step: pytest.fail("it trained"))


@pytest.mark.parametrize("seen", [0, 1])
def test_a_loop_that_skips_observe_keeps_its_gap_and_gets_no_bound(fit, summary, seen):
    def forgetful(loop, x, y):
        if loop.step < seen:
            loop.recorder.observe(x, y)
        loop.backward(x, y)
        loop.optimizer.step()

    model = fit(update=forgetful, data=(TRAIN, TEST), measures=["information"])
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(LOSS(model(X[:41]), Y[:41]).item(), 1e-5)
    assert table.status["bound_logdet"] == "not_applicable"
    assert f"made 10 updates, but the Recorder saw only {seen}" in table.note["bound_logdet"]


@pytest.mark.parametrize("reason", ["saw only 0", "saw only 2", "at most 10", "Raise its epochs"])
def test_a_loop_that_has_started_is_never_stopped(fit, summary, reason):
    def update(loop, x, y):
        if reason == "at most 10" and loop.step == 3:
            x, y = X[:20], Y[:20]
        if reason != f"saw only {loop.step}":
            loop.recorder.observe(x, y)
        loop.backward(x, y)
        loop.optimizer.step()

    short = reason == "Raise its epochs"
    options = {"measures": ["information", "trajectory"], "steps_per_epoch": 3 if short else 5}
    model = fit(update=update, data=(TRAIN, TEST), **options)
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(LOSS(model(X[:41]), Y[:41]).item(), 1e-5)
    assert table.status["bound_logdet"] == "not_applicable" and reason in table.note["bound_logdet"]
    assert table.status["diameter"] == ("not_applicable" if short else "ok")


def test_a_probe_that_cannot_take_the_model_is_named_before_training(mlp, capsys):
    model = mlp(nn.BatchNorm1d(6))
    options = {"epochs": 1, "batch_size": 10, "measures": ["pacbayes"]}
    Recorder("study", model, LOSS, TRAIN, TEST, SGD(model.parameters()), **options)
    said = " ".join(capsys.readouterr().out.split())
    assert "pacbayes does not apply" in said and "running_mean, as batch norm does" in said
