"""The sums of a loop whose steps differ in batch size and rate, against dense log-dets."""

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.reference.gradients import covariance_statistics, vmap_gradients
from sklearn.datasets import load_digits
from tiny_runs import example_losses
from torch import nn
from torch.nn.functional import cross_entropy

SUMS = {"logdet": "info_logdet", "layers": "info_logdet_layers", "diagonal": "info_logdet_diagonal"}


@pytest.mark.parametrize(
    ("size", "rates", "overrides"),
    [
        (100, [0.01], []),
        (97, [0.01], []),
        (97, [0.02, 0.1, 0.005], ["probes.batch_gradients.bins=10"]),
        (100, [0.1], ["probes.covariance.exact_up_to=0"]),
    ],
)
def test_each_step_counts_with_its_own_batch_size_and_rate(size, rates, overrides):
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)[: size + 100]
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    train, test = (x[:size], y[:size]), (x[size:], y[size:])
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))
    optimizer = torch.optim.SGD(model.parameters(), rates[0])
    recorder = Recorder(
        *("study", model, nn.CrossEntropyLoss(), train, test, optimizer),
        epochs=10,
        batch_size=32,
        measures=["information"],
        overrides=["probes.covariance.points=5", "probes.hessian.vectors=2", *overrides],
    )
    terms = []
    for step, batch in enumerate(b for _ in range(10) for b in torch.randperm(size).split(32)):
        rate = optimizer.param_groups[0]["lr"] = rates[step % len(rates)]
        recorder.observe(x[batch], y[batch])
        scale = rate**2 / 1e-5 / len(batch)
        terms.append(covariance_statistics(vmap_gradients(model, example_losses)(*train), scale))
        optimizer.zero_grad()
        cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    recorder.finish()
    found = load("study").summary.query("variant == 'standard'").set_index("measure")
    assert found.status["bound_logdet"] == "ok"
    for name, measure in SUMS.items():
        exact = np.sum([term[name] for term in terms])
        assert found["mean"][measure] == pytest.approx(exact, rel=0.03), name
    exact = np.sum([term["trace"] for term in terms]) / 2
    assert found["mean"]["info_trace"] == pytest.approx(exact, rel=0.06)
