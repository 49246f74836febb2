"""Loops that train alike get the same numbers, in whatever form they have their loss."""

from functools import partial

import numpy as np
import pytest
import torch
from gapscope.pipeline.reference.gradients import covariance_statistics, looped_gradients
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from gapscope.pipeline.support.errors import UserError
from torch import nn, optim

SUMMED = nn.CrossEntropyLoss(reduction="sum")


def probes_of(out):
    job = open_study(out).jobs[0]
    return {name: read_arrays(job.folder.probe(key)) for name, key in job.probes.items()}


def test_any_multiple_of_class_weights_gives_the_loops_own_numbers(fit, summary, data):
    (x, y), test = data
    inverse, traces = 1 / y.bincount(), []

    def with_exact_trace(loop, x, y):
        each = nn.CrossEntropyLoss(loop.loss.weight, reduction="none")
        scale = (0.1 * len(y) / loop.loss.weight[y].sum().item()) ** 2 / 1e-4
        gradients = looped_gradients(loop.model, each, x, y)
        traces.append(covariance_statistics(gradients, scale)["trace"] if len(y) > 1 else 0)
        loop.plain(x, y)

    for out, weights in (("small", inverse), ("large", 1000 * inverse)):
        loss = nn.CrossEntropyLoss(weights)
        model = fit(update=with_exact_trace, loss=loss, out=out, measures=["information"])
        np.testing.assert_allclose(
            probes_of(out)["batch_gradients"]["trace"][0], traces[-10:], 1e-3
        )
    small, large = summary("small"), summary("large")
    gap = loss(model(test[0]), test[1]) - loss(model(x), y)
    assert small["mean"]["loss_gap"] == pytest.approx(gap.item(), 1e-4)
    assert small.status["bound_logdet"] == "ok"
    np.testing.assert_allclose(small["mean"], large["mean"], 2e-3)


def test_examples_with_an_ignored_label_are_not_examples(fit, summary, data):
    (x, y), (x_test, y_test) = data
    ignored = torch.arange(40) % 2 == 1
    labels, test_labels = y[:40].masked_fill(ignored, -100), y_test.clone()
    test_labels[50:] = -100
    options = {"measures": ["information"]}
    fit(data=((x[:40], labels), (x_test, test_labels)), out="ignoring", **options)
    without = (x[:40:2], y[:40:2]), (x_test[:50], y_test[:50])
    fit(data=without, split=5, batch_size=5, **options)
    found, expected = summary("ignoring"), summary()
    assert found.status["bound_logdet"] == "ok" and "ignored label" in found.note["train_error"]
    np.testing.assert_allclose(found["mean"], expected["mean"], 1e-3)


def test_batches_may_have_few_labels_or_none(fit, summary, data):
    (x, y), test = data
    labels = y.clone()
    labels[10:29] = -100
    fit(data=((x, labels), test), measures=["information"])
    assert summary().status["bound_logdet"] == "ok"
    assert np.flatnonzero(probes_of("study")["batch_gradients"]["scale"] == 0).tolist() == [1, 6]
    with pytest.raises(UserError, match="ignores the labels of 59 of the 59 test"):
        fit(data=((x, y), (test[0], torch.full_like(test[1], -100))))


@pytest.mark.parametrize(
    ("kind", "mean", "summed"),
    [
        (partial(optim.SGD, momentum=0.9), (0.05, 0.1), (0.005, 1.0)),
        (optim.Adam, (0.01, 0.1), (0.01, 1.0)),
        (optim.AdamW, (0.01, 0.1), (0.01, 0.1)),
    ],
    ids=["momentum", "adam", "adamw"],
)
def test_a_summed_loss_goes_on_as_the_same_training_on_the_mean_does(fit, data, kind, mean, summed):
    (x, y), test = data
    options = {"data": ((x[:40], y[:40]), test), "measures": ["trajectory", "topology"]}
    fit(make=partial(kind, lr=mean[0], weight_decay=mean[1]), **options)
    fit(make=partial(kind, lr=summed[0], weight_decay=summed[1]), loss=SUMMED, out="sum", **options)
    found, expected = probes_of("sum"), probes_of("study")
    series = [each["gradient_series"]["series"].astype(float) for each in (found, expected)]
    assert np.linalg.norm(series[0] - series[1]) < 0.01 * np.linalg.norm(series[1])
    for name, values in expected["iterates"].items():
        np.testing.assert_allclose(found["iterates"][name], values, 1e-2, 1e-4)


def test_a_summed_loss_counts_as_a_higher_rate_by_each_batchs_size(fit):
    fit(make=partial(optim.SGD, lr=0.01), loss=SUMMED, measures=["information"])
    expected = np.square(0.01 * np.array([10, 10, 10, 10, 1] * 2)) / 1e-4
    np.testing.assert_allclose(probes_of("study")["batch_gradients"]["scale"][0], expected, 1e-6)
