"""Loops with dict inputs, outputs that hold more than logits, one logit, or several optimizers."""

from collections import UserDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.support.errors import UserError
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader


class Reader(nn.Module):
    """It is called, and answers, as a Hugging Face classifier does."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 3), nn.Linear(5, 2)

    def forward(self, input_ids, attention_mask, extra, labels=None):
        pooled = (self.words(input_ids) * attention_mask[..., None]).mean(1)
        logits = self.head(functional.dropout(torch.cat([pooled, extra], 1), 0.2, self.training))
        loss = None if labels is None else functional.cross_entropy(logits, labels)
        return SimpleNamespace(loss=loss, logits=logits, pooled=pooled[:, :2])


def sentences(count, seed):
    torch.manual_seed(seed)
    x = {"input_ids": torch.randint(9, (count, 4)), "attention_mask": torch.rand(count, 4) > 0.3}
    return x | {"extra": (extra := torch.randn(count, 2)), "labels": (extra[:, 0] > 0).long()}


@pytest.mark.parametrize("clipped", [False, True])
def test_a_loop_over_dicts_is_measured_and_checked(summary, clipped):
    train, test, model = sentences(20, 0), sentences(30, 1), Reader()
    items = [UserDict({k: v[row] for k, v in train.items()}, text="a") for row in range(20)]
    loader, optimizer = DataLoader(items, 10), optim.SGD(model.parameters(), 0.1)

    def loss(output, y):
        return functional.cross_entropy(output.logits, y)

    cheap = ["probes.hessian.vectors=2", "probes.covariance.points=2", "optimizer.noise_var=1e-4"]
    options = {"epochs": 1, "measures": ["information"], "overrides": cheap}
    recorder = Recorder("study", model, loss, loader, test, optimizer, **options)
    for batch in loader:
        recorder.observe(batch)
        optimizer.zero_grad()
        model(**{key: value for key, value in batch.items() if key != "text"}).loss.backward()
        # So slight a change shows only if the replay repeats the loop's dropout masks.
        model.head.weight.grad *= 0.98 if clipped else 1
        optimizer.step()
    recorder.finish()
    found, output = summary(), model.eval()(**test)
    assert found["mean"].test_loss == pytest.approx(output.loss.item(), 1e-5)
    wrong = output.logits.argmax(1) != test["labels"]
    assert found["mean"].test_error == pytest.approx(wrong.float().mean().item())
    assert found.note.str.contains("At step 1 the gradient").any() == clipped


def test_a_batch_of_another_form_is_named():
    model, train = Reader(), sentences(20, 0)
    arguments = "study", model, nn.CrossEntropyLoss(), train
    with pytest.raises(UserError, match="the same keys"):
        Recorder(*arguments, train | {"more": train["extra"]})
    optimizer = optim.SGD(model.parameters(), 0.1)
    recorder = Recorder(
        *arguments, sentences(9, 1), optimizer, epochs=1, batch_size=20, measures=[]
    )
    with pytest.raises(UserError, match=r"cannot read a batch.*input_ids \(2,\)"):
        recorder.observe(train | {"input_ids": train["input_ids"][:, :2]})


@pytest.mark.parametrize(
    ("last", "loss", "labels", "threshold"),
    [
        (nn.Identity(), nn.BCEWithLogitsLoss(), lambda y: y.float()[:, None], 0),
        (nn.Flatten(0), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), torch.Tensor.float, 0),
        (nn.Identity(), lambda z, y: (1 - (2 * y - 1) * z[:, 0]).relu().mean(), torch.clone, 0),
        (nn.Sigmoid(), nn.BCELoss(), lambda y: y.float()[:, None], 0.5),
    ],
)
def test_one_output_is_a_classifier(fit, data, summary, last, loss, labels, threshold):
    train, test = ((x, labels((y > 0).long())) for x, y in data)
    model = fit(
        build=lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1), last),
        loss=loss,
        data=(train, test),
        measures=["norms"],
    )
    found, study = summary(), load("study")
    wrong = (model(test[0]).flatten() > threshold) != test[1].flatten()
    assert found["mean"].test_error == pytest.approx(wrong.float().mean().item())
    assert found["mean"].test_loss == pytest.approx(loss(model(test[0]), test[1]).item(), 1e-5)
    margins = (model(train[0]).flatten() - threshold) * (2 * train[1].flatten() - 1)
    recorded = torch.tensor(study.probe(study.runs[0], "norms")["margins"][0])
    torch.testing.assert_close(recorded, margins.detach())


class Several(list):
    """Steps its optimizers from the last to the first, and clears each one's gradients at once."""

    def zero_grad(self):
        pass

    def step(self):
        for each in reversed(self):
            each.step()
            each.zero_grad()


def two(first, second, flipped=False):
    def make(weights):
        weights = list(weights)
        both = [first(weights[::2]), second(weights[1::2])]
        return Several(both[::-1] if flipped else both)

    return make


def test_two_optimizers_of_one_rule_are_measured_as_one(fit, summary):
    sgd, measures = partial(optim.SGD, lr=0.1), ["information", "trajectory"]
    fit(make=sgd, measures=measures, out="one")
    fit(make=two(sgd, sgd), measures=measures)
    assert summary().equals(summary("one").assign(run=summary().run))


def test_muon_with_adamw_is_one_run_in_any_order(fit, summary):
    muon, adamw = partial(optim.Muon, lr=0.02), partial(optim.AdamW, lr=0.01)
    for seed in (0, 1):
        fit(seed, make=two(muon, adamw, seed), measures=["information", "trajectory"])
    found, study = summary(), load("study")
    assert len(study.runs) == 1
    assert set(found.optimizer) == {"adamw+muon"}
    assert found.status.diameter == "ok"
    assert "mix of Muon and AdamW" in found.note.hurst
    assert not found.note.str.contains("updates").any()


class Sam(optim.SGD):
    def step(self, closure):
        closure()
        weights = self.param_groups[0]["params"]
        shifts = [0.1 * weight.grad for weight in weights]
        with torch.no_grad():
            torch._foreach_add_(weights, shifts)
        closure()
        with torch.no_grad():
            torch._foreach_sub_(weights, shifts)
        super().step()


@pytest.mark.parametrize("make", [partial(optim.LBFGS, lr=0.1, max_iter=3), partial(Sam, lr=0.1)])
def test_a_closure_is_one_step_however_often_it_is_called(fit, data, summary, make):
    def update(loop, x, y):
        def closure():
            loop.recorder.observe(x, y)
            loop.backward(x, y)
            return loop.loss(loop.model(x), y).detach()

        loop.optimizer.step(closure)

    optim.SGD([nn.Parameter(torch.zeros(1))])  # after which a subclass runs its hooks twice
    model = fit(make=make, update=update, measures=["information", "trajectory"])
    found, (x, y) = summary(), data[0]
    assert found["mean"].train_loss == pytest.approx(functional.cross_entropy(model(x), y).item())
    assert load("study").curves.step.max() == 10
    assert (found.status.diameter, found.status.hurst) == ("ok", "not_applicable")
    assert not found.note.str.contains("updates|took more").any()


def test_sam_in_two_steps_around_plain_sgd_is_not_taken_for_sgd(fit, summary):
    def update(loop, x, y):
        loop.recorder.observe(x, y)
        loop.backward(x, y)
        weights = [weight.data for weight in loop.model.parameters()]
        start = [weight.clone() for weight in weights]
        torch._foreach_add_(weights, [each.grad for each in loop.model.parameters()], alpha=0.1)
        loop.backward(x, y)
        torch._foreach_copy_(weights, start)
        loop.optimizer.step()

    fit(update=update, measures=["trajectory"])
    assert "At step 1 the gradient that the optimizer got" in summary().note.hurst
