"""Models that take a dict, return more than logits, or have one logit, against plain loops."""

import pytest
import torch
from gapscope.pipeline.support.errors import UserError
from torch.nn import functional

SOURCE = """
from collections import namedtuple
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from gapscope.pipeline import measure

Pair = namedtuple("Pair", "hidden scores")


class Reader(nn.Module):
    def __init__(self, input_shape, outputs=2, result="SimpleNamespace(loss=None, logits=z)"):
        super().__init__()
        self.words, self.result = nn.Embedding(9, 3), result
        self.head = nn.Linear(3 + input_shape["extra"][0], outputs)

    def forward(self, input_ids, attention_mask, extra, labels=None):
        assert labels is None and attention_mask.dtype == torch.bool
        h = (self.words(input_ids) * attention_mask[..., None]).mean(1)
        z = self.head(torch.cat([h, extra], 1))
        return eval(self.result)


class Whole(Reader):
    def forward(self, batch):
        return super().forward(**batch)


def load():
    x = {"input_ids": torch.randint(9, (80, 4)), "attention_mask": torch.rand(80, 4) > 0.3}
    x |= {"extra": (extra := torch.randn(80, 2)), "labels": (extra[:, 0] > 0).float()}
    return [{key: value[row] for key, value in x.items()} for row in range(80)]


def flat():
    return (x := torch.randn(80, 3)), x[:, 0] + x[:, 1] > 0


def picking(output, y):
    return functional.cross_entropy(output.logits, y)


def masked(x, y):
    return x | {"attention_mask": x["attention_mask"] & (x["input_ids"] > 2)}, y


@measure
def own_loss(model, data):
    return data.loss(model(**data.x_train), data.y_train).mean()
"""
KEYS = "data=custom", "data._target_=mine.load", "model=custom", "model._target_=mine.Reader"


@pytest.fixture(autouse=True)
def mine(write):
    write("mine.py", SOURCE)


def bce(z, y):
    return functional.binary_cross_entropy_with_logits(z.flatten(), y.float())


@pytest.mark.parametrize(
    ("keys", "logits", "loss"),
    [
        (
            ["train.loss=mine.picking", "plugins=[mine]", "train.augment=mine.masked"],
            lambda model, x: model(**x).logits,
            functional.cross_entropy,
        ),
        (
            ["model._target_=mine.Whole", "model.result='(z.sum(), z, h)'"],
            lambda model, x: model(x)[1],
            functional.cross_entropy,
        ),
        (
            ["model.outputs=1", "model.result='dict(h=h, score=z.squeeze())'"],
            lambda model, x: model(**x)["score"],
            bce,
        ),
    ],
)
def test_a_seed_equals_a_plain_loop(train, keys, logits, loss):
    study = train(*KEYS, "optimizer.lr=0.5", *keys)
    run = study.runs[0]
    model, data = study.model(run, 1, initial=True), study.data(run, 1)
    assert type(model).__module__ == "mine" and not model._forward_hooks
    for batch in study.batches(run, 1):
        model.zero_grad()
        loss(logits(model, batch.x), batch.y).backward()
        for weight in model.parameters():
            weight.data -= 0.5 * weight.grad
    torch.testing.assert_close(study.model(run, 1).state_dict(), model.state_dict())
    found = study.seeds[study.seeds.seed == 1].set_index("measure").value
    outputs = logits(model, data.x_test)
    predicted = outputs.argmax(1) if outputs.dim() == 2 else outputs > 0
    assert found.test_error == pytest.approx((predicted != data.y_test).float().mean().item())
    assert found.test_loss == pytest.approx(loss(outputs, data.y_test).item(), 1e-4)
    assert found.get("own_loss", found.train_loss) == pytest.approx(found.train_loss, 1e-5)


def test_a_dict_keeps_the_seeds_stacked_and_the_choice_is_said(plan):
    said = " ".join(plan(*KEYS, "model.result='Pair(h, z)'").notices)
    assert "called as model(**x). Of its output, only `scores` is used. Its seeds can be" in said


def test_a_note_names_the_models_own_operation_and_not_the_unpacking(train):
    summary = train(*KEYS, "measures=[norms]").summary.set_index("measure")
    assert "applies 'embedding'" in summary.note["path_norm"]
    assert summary.status["weight_distance"] == "ok"


def test_a_built_in_model_gets_one_logit_for_a_loss_that_needs_it(train):
    keys = "data=custom", "data._target_=mine.flat", "model.width=4", "model.depth=1"
    study = train(*keys, "train.loss=torch.nn.BCEWithLogitsLoss", "measures=[norms,certificates]")
    run = study.runs[0]
    model, data = study.model(run, 0), study.data(run, 0)
    margins = model(data.x_train)[:, 0] * (2 * data.y_train - 1)
    assert study.probe(run, "norms")["margins"][0] == pytest.approx(margins.tolist(), abs=1e-6)
    arrays = study.probe(run, "norms")
    assert not any(arrays[f"obstacle.{need}"].size for need in ("chain", "relu", "two_layers"))
    wrong = (model(data.x_test)[:, 0] > 0) != data.y_test
    assert study.probe(run, "holdout")["errors"][0, 0] == wrong.sum()
    assert study.index.jobs[0].facts.chance_error == 0.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.result='(z, h[:, :2])'"], r"any of item 0 of shape \(5, 2\) and item 1"),
        (["model.result='(z[:, 0], z)'"], "may be any of"),
        (["model.result='dict(loss=z.sum())'"], "are not found"),
        (["model.result=absent"], r"model\(\*\*x\) raised NameError.*never given the labels"),
        (["model.outputs=1", "model.result='z.sigmoid()[:, 0]'"], "BCELoss"),
        (["model.outputs=1", "train.loss=squared_error"], "no loss of one output"),
        (["train.mixup=0.2"], "hold integers"),
    ],
)
def test_what_would_be_a_guess_is_refused(plan, keys, message):
    with pytest.raises(UserError, match=message):
        plan(*KEYS, *keys)


def test_a_built_in_model_refuses_several_inputs(plan):
    with pytest.raises(UserError, match=r"input_ids \(4,\).*takes one tensor"):
        plan(*KEYS[:2])
