from functools import partial

import pytest
import torch
from gapscope.pipeline.builders.loss import ExampleLoss
from gapscope.pipeline.support.errors import UserError
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

GENERATOR = torch.Generator().manual_seed(0)
OUTPUTS = torch.randn(60, 3, generator=GENERATOR)
LABELS = torch.randint(5, (60,), generator=GENERATOR).clamp(max=2)
SOME_IGNORED = LABELS.where(torch.arange(60) % 4 != 1, -100)
W = torch.tensor([0.02, 0.5, 0.003])
NO_FIRST = torch.tensor([0.0, 1.0, 2.0])


def by_hand(outputs, labels):
    return (W[labels] * cross_entropy(outputs, labels, reduction="none")).sum() / W[labels].sum()


def one_logit(outputs, labels):
    each = binary_cross_entropy_with_logits(outputs[:, 0], labels, reduction="none")
    return ((1 + 4 * labels) * each).sum() / (1 + 4 * labels).sum()


def over_positions(outputs, labels):
    return cross_entropy(torch.stack([outputs, outputs.flip(1)], 2), labels, W)


CASES = {
    "module": (nn.CrossEntropyLoss(W), LABELS),
    "partial": (partial(cross_entropy, weight=W, label_smoothing=0.1), LABELS),
    "inside a function": (lambda o, y: cross_entropy(o, y, W), SOME_IGNORED),
    "in float64": (lambda o, y: cross_entropy(o.double(), y, W.double()), LABELS),
    "by hand": (by_hand, LABELS),
    "one logit": (one_logit, (LABELS == 0).float()),
    "smoothed weight 0": (nn.CrossEntropyLoss(NO_FIRST, label_smoothing=0.1), LABELS),
    "smoothed weight 0 in a function": (
        lambda o, y: cross_entropy(o, y, NO_FIRST, label_smoothing=0.1),
        SOME_IGNORED,
    ),
    "weight 0": (nn.CrossEntropyLoss(NO_FIRST), LABELS),
    "ignored": (nn.CrossEntropyLoss(), SOME_IGNORED),
    "a class ignored": (nn.CrossEntropyLoss(ignore_index=0), LABELS),
    "ignored by a mask": (lambda o, y: cross_entropy(o[y >= 0], y[y >= 0]), SOME_IGNORED),
    "ignored as zeros": (lambda o, y: cross_entropy(o, y, reduction="none").mean(), SOME_IGNORED),
    "sequences": (over_positions, torch.stack([SOME_IGNORED, LABELS], 1)),
    "summed": (nn.CrossEntropyLoss(W, reduction="sum"), SOME_IGNORED),
    "summed plainly": (nn.CrossEntropyLoss(reduction="sum"), LABELS),
    "hinge": (nn.MultiMarginLoss(), LABELS),
}


def weighed(function, labels):
    loss = ExampleLoss(function, "loss")
    loss.weigh(OUTPUTS[0], labels[:40], labels[40:])
    loss.check(OUTPUTS[:8], labels[:8])
    return loss


@pytest.mark.parametrize("case", CASES)
def test_the_examples_losses_give_the_function_s_loss_of_any_batch_or_set(case):
    function, labels = CASES[case]
    loss = weighed(function, labels)
    assert loss.summed == case.startswith("summed")
    assert loss.set_factor(labels[:40]) == pytest.approx(1)
    for rows in (slice(40), slice(40, 60), slice(7, 12)):
        outputs, y = OUTPUTS[rows], labels[rows]
        expected, each = function(outputs, y).item(), loss(outputs, y)
        assert each.sum().item() * loss.batch_factor(y) == pytest.approx(expected, 1e-5)
        if not loss.summed:
            found = each[loss.counted(y)].mean().item() * loss.set_factor(y)
            assert found == pytest.approx(expected, 1e-5)


def test_any_multiple_of_the_weights_in_any_form_gives_the_same_losses():
    expected = weighed(by_hand, LABELS)(OUTPUTS, LABELS)
    for function in (nn.CrossEntropyLoss(1e3 * W), partial(cross_entropy, weight=W.double() / 7)):
        torch.testing.assert_close(weighed(function, LABELS)(OUTPUTS, LABELS), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_sum_is_told_from_a_mean_where_the_loss_is_zero(reduction):
    loss = ExampleLoss(nn.CrossEntropyLoss(reduction=reduction), reduction)
    loss.check(200 * torch.eye(2), torch.arange(2))
    assert loss.summed == (reduction == "sum")


def test_a_root_mean_square_is_refused_for_what_it_is():
    loss = ExampleLoss(lambda o, y: (o - y).square().mean().sqrt(), "rmse")
    with pytest.raises(UserError, match=r"measures need\. Use .* in place of its root"):
        loss.check(OUTPUTS[:8], OUTPUTS[8:16])


def test_a_run_trains_alike_on_any_multiple_of_the_class_weights(write, train, plan):
    write(
        "weighted.py",
        """
        import torch
        weights = torch.arange(1.0, 11.0)
        small = torch.nn.CrossEntropyLoss(weights / 1000)
        def large(outputs, labels):
            return torch.nn.functional.cross_entropy(outputs, labels, weights)
        no_zeros = torch.nn.CrossEntropyLoss(ignore_index=0)
        """,
    )
    found = []
    for name in ("small", "large"):
        study = train(f"train.loss=weighted.{name}", "seeds=1", "data.n_train=1297", f"out={name}")
        found.append(study.summary.set_index("measure")["mean"]["train_loss"])
    model, data = study.model(study.runs[0], 0), study.data(study.runs[0], 0)
    expected = cross_entropy(model(data.x_train), data.y_train, torch.arange(1.0, 11.0)).item()
    assert found == pytest.approx([expected] * 2, 1e-4)
    with pytest.raises(UserError, match="ignores the class 0"):
        plan("train.loss=weighted.no_zeros")
