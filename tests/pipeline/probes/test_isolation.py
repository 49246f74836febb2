"""One measure's trouble costs only the rows that need it."""

import numpy as np
import pytest
import torch
from gapscope.pipeline import load
from gapscope.pipeline.engine.backends import MappedNetwork
from gapscope.pipeline.engine.rng import signs, stream
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.launch.attempt import Requests, attempt
from gapscope.pipeline.probes.driver import ProbesFailed
from gapscope.pipeline.probes.information import LossRange
from gapscope.pipeline.probes.norms import Norms
from gapscope.pipeline.reference.curvature import dense_hessian
from gapscope.pipeline.store.study import add_to_study
from tiny_runs import PauseAfter, example_losses
from torch import nn

CUSTOM = ("model=custom", "model._target_=my_nets.Net", "data.n_train=60")
NET = """
import torch
from torch import nn

class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        context.slope = 1 - h.tanh() ** 2
        return h.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(64, 4), nn.GroupNorm(1, 4), nn.Linear(4, 10)
        self.register_buffer("coin", torch.rand(()))

    def forward(self, x):
        h = self.norm(self.first(x.flatten(1)))
        {step}
        return self.last(h)
"""
FEW = ("probes.hessian.vectors=4", "probes.perturbation.draws=2")


def statuses(study):
    rows = study.summary
    return rows[rows.variant == "standard"].set_index("measure").status


def broken(*arguments):
    raise ZeroDivisionError("no luck")


def attempted(planned):
    add_to_study(planned.out, planned.jobs, "gapscope run")
    return attempt(planned.jobs[0], Requests(), {}), load(planned.out)


@pytest.mark.parametrize(
    ("step", "keys"),
    [
        ("h = h * h.detach()", ()),
        ("h = Once.apply(h.float()).to(h)", ()),
        ("h = h.float().tanh().to(h)", ("train.loss=torch.nn.MultiMarginLoss",)),
    ],
    ids=["not the gradient", "silently wrong", "raises"],
)
def test_a_missing_second_derivative_is_found_before_training(write, plan, train, step, keys):
    write("my_nets.py", NET.format(step=step))
    keys = (*CUSTOM, *FEW, *keys, "measures=[information,flatness]")
    assert any("second derivative" in notice for notice in plan(*keys).notices)
    found = statuses(train(*keys))
    assert set(found[["hessian_trace", "hessian_top_eigenvalue"]]) == {"not_applicable"}
    assert set(found[["loss_gap", "info_logdet", "bound_logdet"]]) == {"ok"}


FLASH = """with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            h = h.view(-1, 1, 2, 2)
            h = nn.functional.scaled_dot_product_attention(h, h, h).flatten(1)"""


@pytest.mark.parametrize(
    ("step", "plainly"),
    [
        ("h = Once.apply(h).relu()", lambda h: h.tanh().relu()),
        (FLASH, lambda h: (h @ h.mT / 2**0.5).softmax(-1) @ h),
    ],
    ids=["differences", "fused attention"],
)
def test_a_first_derivative_is_enough_for_the_hessian(write, train, step, plainly):
    write("my_nets.py", NET.format(step=step))
    study = train(*CUSTOM, *FEW, "data.n_test=50", "seeds=1", "measures=[flatness]")
    (run,) = study.runs
    model, data = study.model(run, 0), study.data(run, 0)
    layers = model.first, model.norm, nn.Unflatten(1, (2, 2)), Apply(plainly), nn.Flatten()
    net = nn.Sequential(nn.Flatten(), *layers, model.last)
    dense = dense_hessian(net, example_losses, data.x_train, data.y_train)
    top = float(torch.linalg.eigvalsh(dense)[-1])
    assert study.probe(run, "top_eigenvalue")["value"] == pytest.approx([top], rel=1e-4)
    generator = stream("hessian", 0)
    generator.permutation(50)
    vector = signs([generator], len(dense))[0].double()
    form = vector @ dense_hessian(net, example_losses, data.x_test, data.y_test) @ vector
    assert study.probe(run, "hessian")["test"][0, 0] == pytest.approx(float(form), rel=1e-4)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(("probe", "hook"), [(LossRange, "on_gradients"), (Norms, "measure")])
def test_a_probe_that_raises_is_named_and_tried_again(plan, monkeypatch, probe, hook):
    keys = ("data.n_train=60", "optimizer=sgld", "measures=[information,norms,kernel]")
    with monkeypatch.context() as patch:
        patch.setattr(probe, hook, broken)
        result, study = attempted(plan(*keys))
    (job,), before = study.index.jobs, statuses(study)
    assert f"probe {probe.name} failed for seeds 0 and 1" in result.reason
    assert job.missing_probes() == [probe.name] and "in broken" in job.folder.log.read_text()
    assert before["loss_gap"] == before["info_logdet"] == "ok" and "failed" in set(before)
    assert "failed" not in set(statuses(attempted(plan(*keys))[1]))


def test_training_goes_on_without_its_per_example_gradients(write, plan, train, monkeypatch):
    write("my_nets.py", NET.format(step=""))
    expected = train(*CUSTOM, "store=other", "out=other_study").summary.set_index("measure")["mean"]
    (job,), surveys = (
        (planned := plan(*CUSTOM, "optimizer=sgd", *FEW, "measures=[information]")).jobs,
        {},
    )
    add_to_study(planned.out, planned.jobs, "gapscope run")
    complete(plan(*CUSTOM, "first_seed=9").jobs[0], Unattended(), surveys)
    monkeypatch.setattr(MappedNetwork, "_blocks", broken)
    with pytest.raises(ProbesFailed, match=r"batch_gradients failed.*no luck"):
        complete(job, Unattended(), surveys)
    found = load(planned.out).summary.set_index("measure")["mean"]
    assert np.allclose(found["train_loss"], expected["train_loss"])


def test_a_failed_probe_does_not_keep_a_paused_run_from_resuming(plan, monkeypatch):
    monkeypatch.setattr(LossRange, "on_gradients", broken)
    (job,) = plan(
        "data.n_train=60", "train.epochs=5", "optimizer=sgld", "measures=[information]"
    ).jobs
    pauses = 0
    with pytest.raises(ProbesFailed, match="loss_range failed"):
        for pauses in range(40):  # noqa: B007
            try:
                complete(job, PauseAfter(8))
            except InterruptedError:
                continue
    assert pauses > 1 and job.missing_probes() == ["loss_range"]


def test_a_model_that_fails_in_training_names_its_seed_and_line(write, plan):
    step = "assert self.coin.item() >= 0 and len(x) != 20, 'an unlucky batch'"
    write("my_nets.py", NET.format(step=step))
    result, _ = attempted(plan(*CUSTOM, "seeds=1", "first_seed=7"))
    assert "seed 7 failed" in result.reason and "my_nets.py, line 23" in result.reason
