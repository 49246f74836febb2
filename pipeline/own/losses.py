"""A user's loss function as the loss of each example."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from ..errors import UserError
from .importing import explain


class ExampleLoss:
    """(examples, ...) outputs and targets to (examples,) losses.

    `function` may return a value for each example, several (which are averaged), or the batch's
    mean or sum. One that only reduces is applied to each example as a batch of one.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name, self.given = name, function
        self.function = _unreduced(function)
        self._way: Callable[[Tensor, Tensor], Tensor] | None = None

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._way is None:
            self._way = self._choose(outputs, targets)
        return self._way(outputs, targets)

    def check(self, outputs: Tensor, targets: Tensor) -> None:
        """Raise an error unless this is a differentiable loss of single examples."""
        shapes = (
            f"outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}"
        )
        outputs = outputs.detach().requires_grad_()
        try:
            losses = self(outputs, targets)
            alone, whole = self._looped(outputs, targets), self.function(outputs, targets)
            torch.autograd.grad(losses.sum(), outputs)
        except Exception as error:
            raise UserError(
                f"The loss {self.name} failed on {shapes} with {explain(error)} It must take "
                "(outputs, targets) and return a differentiable tensor: a loss for each example, "
                "or their mean."
            ) from error
        if not _close(losses, alone) or (
            whole.dim() == 0 and not any(_close(whole, x) for x in (alone.mean(), alone.sum()))
        ):
            raise UserError(
                f"The loss {self.name} of a batch is not the mean of its examples' losses, on "
                f"{shapes}. Check that these shapes do not broadcast against each other, and "
                "return one loss for each example."
            )

    def sums(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether the function as given adds the examples' losses up, instead of averaging them."""
        # Comparing with the sum itself would be fooled by class weights, and by losses near zero.
        once = self.given(outputs, targets)
        twice = self.given(torch.cat([outputs, outputs]), torch.cat([targets, targets]))
        return once.dim() == 0 and bool(twice.abs() > 1.5 * once.abs())

    def _choose(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        if isinstance(self.function, nn.Module):
            self.function.to(outputs.device)
        if self.function(outputs, targets).dim() > 0:
            return self._direct
        try:
            vmap(self._one)(outputs, targets)
        except Exception:  # vmap refuses in many ways, and the loop always works
            return self._looped
        return vmap(self._one)

    def _direct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets).reshape(len(outputs), -1).mean(1)

    def _one(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output[None], target[None]).mean()

    def _looped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self._one(*pair) for pair in zip(outputs, targets, strict=True)])


def _unreduced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's losses with `reduction="none"`, which also keeps their class weights in force."""
    if isinstance(function, nn.Module):
        module = copy.deepcopy(function).float()
        if getattr(module, "reduction", None) == "mean":
            module.reduction = "none"  # type: ignore[assignment]
        return module
    if inspect.isfunction(function) or isinstance(function, partial):
        reduction = inspect.signature(function).parameters.get("reduction")
        if reduction is not None and reduction.default == "mean":
            return partial(function, reduction="none")
    return function


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.double(), second.double(), 1e-3, 1e-6, equal_nan=True)
