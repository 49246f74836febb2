from functools import partial

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.probes.trajectory import GradientSeries
from torch import nn, optim

LOSS = nn.CrossEntropyLoss()
SHORT = [f"probes.{name}.steps=128" for name in ("gradient_series", "frozen_series")]


def summary(out="study"):
    table = load(out).summary
    return table[table.variant == "standard"].set_index("measure")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", partial(optim.SGD, lr=0.01)),
        (
            "sgd optimizer.momentum=0.9 optimizer.nesterov=true",
            partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
        ),
        (
            "adam optimizer.betas=[0.5,0.9] optimizer.eps=1e-3",
            partial(optim.Adam, lr=0.01, betas=(0.5, 0.9), eps=1e-3),
        ),
    ],
    ids=["sgd", "nesterov", "adam"],
)
def test_a_loop_that_repeats_a_pipeline_run_gets_its_numbers(train, name, make):
    keys = ["model.width=4", "data.n_train=60", "data.n_test=50", "seeds=1", "first_seed=3"]
    short = [*SHORT, "probes.gradient_series.series=64", "probes.frozen_series.series=64"]
    families = ["information", "trajectory", "norms"]
    keys += [*f"optimizer={name}".split(), "optimizer.lr=0.01", f"measures=[{','.join(families)}]"]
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


def test_a_seed_joins_one_whose_record_has_the_series_of_an_earlier_release(monkeypatch):
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    parts = [(part, (part[:, 0] > 0).long()) for part in x.split(40)]

    def record(out, seed):
        torch.manual_seed(seed)
        optimizer = optim.SGD((model := nn.Linear(4, 2)).parameters(), 0.1)
        options = {"epochs": 1, "batch_size": 20, "measures": ["trajectory"], "overrides": SHORT}
        recorder = Recorder(out, model, LOSS, *parts, optimizer, seed=seed, **options)
        for inputs, labels in zip(*(each.split(20) for each in parts[0]), strict=True):
            recorder.observe(inputs, labels)
            optimizer.zero_grad()
            LOSS(model(inputs), labels).backward()
            optimizer.step()
        recorder.finish()

    newer = {"whittle", "rescaled_range", "is_constant"}
    with monkeypatch.context() as patch:
        patch.setattr(
            GradientSeries, "output", lambda p: {k: p.arrays[k] for k in p.arrays.keys() - newer}
        )
        record("mixed", 0)
    for out, seed in (("mixed", 1), ("study", 0), ("study", 1)):
        record(out, seed)
    found, expected = (s.probe(s.runs[0], "noise_series") for s in map(load, ("mixed", "study")))
    assert found["whittle"].shape[0] == 2
    np.testing.assert_equal(found, expected)
