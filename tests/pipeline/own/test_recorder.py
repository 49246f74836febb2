import copy
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.families import NAMES
from gapscope.pipeline import Recorder, cli, load
from gapscope.pipeline.engine.samples import epoch_order
from gapscope.pipeline.errors import UserError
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


def mlp(*middle, width=6):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.ReLU(), nn.Linear(width, 2))


def fit(seed=0, build=mlp, make=SGD, out="study", steps=10, loss=LOSS, y=Y, **options):
    """Two epochs of five batches, the last of which has one example."""
    torch.manual_seed(seed)
    model = build()
    optimizer = make(model.parameters())
    options = {"measures": [], "overrides": SHORT, "epochs": 2, "batch_size": 10} | options
    data = (X[:41], y[:41]), (X[41:], y[41:])
    recorder = Recorder(out, model, loss, *data, optimizer, seed=seed, **options)
    for x, targets in (list(zip(*(part.split(10) for part in data[0]), strict=True)) * 2)[:steps]:
        recorder.observe(x, targets)
        optimizer.zero_grad()
        loss(model(x), targets).backward()
        optimizer.step()
    recorder.finish()
    return model


def summary(out="study"):
    table = load(out).summary
    return table[table.variant == "standard"].set_index("measure")


class Augmented(Dataset):
    def __len__(self):
        return 41

    def __getitem__(self, row):
        return X[row] + 0.01 * (torch.randn(4) + random.random() + np.random.rand()), int(Y[row])


@pytest.mark.parametrize("middle", [nn.Dropout(), nn.BatchNorm1d(6)], ids=["dropout", "batch norm"])
def test_training_goes_exactly_as_it_would_without_the_recorder(middle):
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


@pytest.mark.parametrize(
    ("name", "make"),
    [("sgd", partial(optim.SGD, lr=0.01)), ("adam", partial(optim.Adam, lr=0.01))],
)
def test_a_loop_that_repeats_a_pipeline_run_gets_its_numbers(train, name, make):
    keys = ["model.width=4", "data.n_train=60", "data.n_test=50", "seeds=1", "first_seed=3"]
    short = [*SHORT, "probes.gradient_series.series=64", "probes.frozen_series.series=64"]
    families = ["information", "trajectory", "norms"]
    keys += [f"optimizer={name}", "optimizer.lr=0.01", f"measures=[{','.join(families)}]"]
    study = train(*keys, *short)
    model, data = study.model(study.runs[0], 3, initial=True), study.data(study.runs[0], 3)
    optimizer = make(model.parameters())
    parts = (data.x_train, data.y_train), (data.x_test, data.y_test)
    options = {"epochs": 1, "batch_size": 20, "seed": 3, "measures": families, "overrides": short}
    recorder = Recorder("loop", model, LOSS, *parts, optimizer, **options)
    for rows in epoch_order("training", "shuffle", [3], 0, 60)[0].split(20):
        recorder.observe(data.x_train[rows], data.y_train[rows])
        optimizer.zero_grad()
        LOSS(model(data.x_train[rows]), data.y_train[rows]).backward()
        optimizer.step()
    recorder.finish()
    expected, found = summary()["mean"], summary("loop")["mean"]
    assert expected.notna().sum() > 15 and np.isfinite(expected["hurst"])
    np.testing.assert_allclose(found[expected.index], expected, 2e-3, 1e-6)


def test_seeds_join_into_runs_that_are_reported_and_ranked():
    gaps = {}
    for seed in (42, 7):
        for width in (2, 4, 8, 16):
            model = fit(
                seed, partial(mlp, width=width), settings={"width": width}, measures=["norms"]
            )
            gaps[width, seed] = (LOSS(model(TEST[0]), TEST[1]) - LOSS(model(X[:41]), Y[:41])).item()
    assert cli.main(["report", "study"]) == 0
    seeds = load("study").seeds.query("measure == 'loss_gap'")
    found = seeds.set_index(["settings.width", "seed"]).value.to_dict()
    assert seeds.run.nunique() == 4 and found == pytest.approx(gaps, abs=1e-5)
    assert "settings.width" in Path("study/tables/ranking.csv").read_text()
    assert len(list(Path("study/runs").glob("[!.]*"))) == 8 + 4


def test_seeds_keep_their_values_in_any_order_and_after_their_run_is_deleted():
    models = {seed: fit(seed) for seed in (5, 1, 9, 3)}
    shutil.rmtree(load("study").index.jobs[0].folder.path)
    models |= {seed: fit(seed) for seed in (4, 0)}
    found = load("study").seeds.query("measure == 'train_loss'").set_index("seed").value.to_dict()
    expected = {seed: LOSS(model(X[:41]), Y[:41]).item() for seed, model in models.items()}
    assert found == pytest.approx(expected, abs=1e-5)


def test_different_loops_are_neither_overwritten_nor_confused():
    def runs():
        return [job.config.seed_numbers for job in load("study").index.jobs]

    fit(0), fit(0), fit(1)
    assert runs() == [[0, 1]]
    fit(0, y=1 - Y)
    fit(2, lambda: mlp(nn.Tanh()))
    fit(3, make=partial(optim.SGD, lr=0.2))
    assert runs() == [[0, 1], [0], [2], [3]]
    assert [label["settings.loop"] for label in load("study").index.labels] == [1, 2, 3, 1]


def test_a_loop_may_end_early_or_diverge():
    model = fit(0, steps=7, measures=["information"])
    fit(1, make=partial(optim.SGD, lr=1e30), out="blown", measures=["information"])
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(LOSS(model(X[:41]), Y[:41]).item(), 1e-5)
    assert table.status["bound_logdet"] == "ok" and "smaller batch" in table.note["bound_logdet"]
    assert load("study").curves.step.max() == 7
    assert set(summary("blown").status) == {"diverged"}


def test_a_summed_loss_counts_as_a_higher_rate():
    options = {"steps": 4, "measures": ["information"]}
    fit(**options)
    summed = nn.CrossEntropyLoss(reduction="sum")
    fit(make=partial(optim.SGD, lr=0.01), loss=summed, out="summed", **options)
    found = [summary(out)["mean"]["info_logdet"] for out in ("study", "summed")]
    assert found[0] == pytest.approx(found[1], 1e-4)


def test_what_an_optimizer_rules_out_is_said(capsys):
    fit(make=optim.RMSprop, measures=["information", "trajectory", "topology"])
    table, said = summary(), capsys.readouterr().out
    assert table.status["hurst"] == table.status["bound_logdet"] == "not_applicable"
    assert "RMSprop" in table.note["hurst"] and "trajectory does not apply" in said
    assert "topology" not in said


def test_one_logit_in_float64_with_a_loader_over_part_of_the_data():
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)).double()
    loss, x, y = nn.BCEWithLogitsLoss(), X.double(), Y.double()
    loader = DataLoader(TensorDataset(x, y), 8, sampler=SubsetRandomSampler(range(30)))
    Recorder("study", model, loss, loader, (x[30:], y[30:])).finish()
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(loss(model(x[:30]), y[:30]).item(), 1e-5)
    assert "train_error" not in table.index and "failed" not in set(table.status)


def test_a_trained_model_gets_the_measures_that_need_no_watching():
    model = fit(measures=["norms"])
    torch.manual_seed(0)
    options = {"measures": ["norms", "information"]}
    Recorder("known", model, LOSS, TRAIN, TEST, initial=mlp().state_dict(), **options).finish()
    Recorder("unknown", model, LOSS, TRAIN, TEST, **options).finish()
    watched, known, unknown = summary(), summary("known"), summary("unknown")
    np.testing.assert_allclose(known["mean"][watched.index], watched["mean"], 1e-6)
    lacking = unknown.note.str.contains("initial weights")
    assert lacking.any() and set(unknown.status[lacking]) == {"not_applicable"}
    assert "already trained" in known.note["bound_logdet"]
    with pytest.raises(UserError, match="deepcopy"):
        Recorder("known", model, LOSS, TRAIN, TEST, initial=model.state_dict())


def test_misuse_is_named():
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
    early.observe(*TRAIN)
    with pytest.raises(UserError, match="Raise its epochs"):
        early.observe(*TRAIN)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(UserError, match="before optimizer"):
        late.observe(*TRAIN)


def test_a_loop_that_skips_observe_is_refused_instead_of_given_a_small_bound():
    x, y = torch.randn(20, 3), torch.arange(20) % 2
    model, loss = torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = Recorder("o", model, loss, (x, y), (-x, y), optimizer, epochs=1, batch_size=10)
    recorder.observe(x[:10], y[:10])
    for batch in torch.arange(20).split(10):
        loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
    with pytest.raises(ValueError, match="made 2 updates, but the Recorder saw only 1"):
        recorder.finish()
