"""Classifiers with one output, and how a user's loss is called.

The engine sees the output z as the two logits (t, z), with the threshold t = 0 for a logit and ½
for a probability. The larger one is then the predicted class, their difference is the margin, and
for t = 0 their cross-entropy is the binary one. A user's loss still gets z alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ..engine.out_of_memory import raise_if_out_of_memory, tolerating
from .convention import Binary, Convention, Shape
from .loss import ExampleLoss, Function

# The shapes of one example's output, if it is one number.
SINGLE: tuple[Shape, ...] = ((), (1,))


def with_loss(convention: Convention, function: Function, outputs: Tensor, y: Tensor) -> Convention:
    """`convention`, knowing whether the loss `function` takes the module's whole output."""
    if convention.places[True] is not None:
        picking = replace(convention, loss_picks=True)
        with tolerating(Exception):  # torch's own losses take tensors only
            ExampleLoss(function, "", picking).of_batch(outputs.detach(), y)
            return picking
    return convention


def as_binary(convention: Convention, function: Function, outputs: Tensor) -> Convention | None:
    """`convention` for (examples,) or (examples, 1) `outputs`, if `function` is a two-class loss.

    That is a loss of the labels 0 and 1, which falls as the output moves to its label's side.
    """
    for tried in _ways_to_call(convention, tuple(outputs.shape[1:])):
        assert tried.binary is not None
        with tolerating(Exception):
            threshold = _threshold(ExampleLoss(function, "", tried), outputs.device)
            if threshold is not None:
                return replace(tried, binary=replace(tried.binary, threshold=threshold))
    return None


def needs_one_output(function: Function) -> bool:
    """Whether it is a two-class loss that cannot take two logits."""
    try:
        ExampleLoss(function, "").of_batch(torch.full((3, 2), 0.5), torch.tensor([0, 1, 1]))
    except Exception as error:
        raise_if_out_of_memory(error)
        return as_binary(Convention(), function, torch.zeros(2, 1)) is not None
    return False


def _ways_to_call(convention: Convention, shape: Shape) -> Iterator[Convention]:
    picks = (False,) if convention.places[True] is None else (True, False)
    for loss_picks, label_shape, floats in product(picks, SINGLE, (True, False)):
        binary = Binary(shape, 0.0, label_shape, floats)
        yield replace(convention, binary=binary, loss_picks=loss_picks)


def _threshold(loss: ExampleLoss, device: torch.device) -> float | None:
    def at(outputs: tuple[float, float], labels: tuple[int, int]) -> float:
        logits = torch.tensor([[0.0, each] for each in outputs], device=device)
        return float(loss.of_batch(logits, torch.tensor(labels, device=device)))

    # Labels of the wrong shape may broadcast, and then their order does not matter.
    if not at((0.25, 0.75), (0, 1)) < at((0.75, 0.25), (0, 1)) - 1e-6:
        return None
    # Outputs beyond 0 and 1 come last, since a loss of probabilities may refuse them.
    if at((0.001, 0.001), (0, 0)) < at((0.5, 0.5), (0, 0)) / 10:
        return 0.5
    return 0.0 if at((-1, 1), (0, 1)) < at((0, 1), (0, 1)) else None
