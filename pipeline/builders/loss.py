"""A run's loss, built in or the user's own, as the loss of each example.

A batch's loss is Σℓ_i/Σd_i. In a plain mean every divisor d_i is 1. With class weights torch
divides by the batch's total weight instead, and an ignored label has d_i = 0. The d_i are read from
the function's own gradients, so it does not matter how it came by them. The examples' losses are
ℓ_i/d̄, with d̄ the training set's mean of d: their mean over that set is its loss, for any multiple
of the weights.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn import functional

from ..config.schema import Config, augmentation_function
from ..data.loading import load_dataset
from ..engine.arithmetic import cross_entropy
from ..engine.network import Loss
from ..engine.out_of_memory import raise_if_out_of_memory, tolerating
from ..support.errors import UserError, nearest
from ..support.importing import explain, user_object
from .convention import Convention

Function = Callable[..., Any]
# Float targets with no more values than this may be classes, as the 0 and 1 of a single logit are.
_MOST_FLOAT_LABELS = 16


def build_loss(
    config: Config, labels: Tensor | None = None, convention: Convention | None = None
) -> Loss:
    """The loss of each example. Class weights are averaged over `labels`, by default the pool's.

    `convention` is the model's, and says how a user's loss is called.
    """
    name = config.train.loss
    if "." in name:
        return _weighed_loss(config, labels, convention)
    if name == "auto":
        name = "cross_entropy" if config.data.task == "classification" else "squared_error"
    if name not in _LOSSES:
        raise UserError(
            f"There is no train.loss '{name}'. {nearest(name, _LOSSES)} A loss of your own is "
            "named with its module, as in my_losses.huber."
        )
    if name == "cross_entropy" and config.data.task == "regression":
        raise UserError(
            "train.loss=cross_entropy needs classes, but the task is regression. Remove train.loss."
        )
    return _LOSSES[name]


def loss_identity(config: Config) -> float | None:
    """The pool's mean class weight, for a loss that has them. Its source alone does not show it."""
    if "." not in config.train.loss or not (loss := _weighed_loss(config)).weighted:
        return None
    return float(f"{loss.mean_weight:.4g}")


@dataclass(frozen=True)
class _Labels:
    """The sorted `values` of the targets, with each one's d and whether the loss counts it."""

    values: Tensor
    divisors: Tensor
    counted: Tensor

    def of(self, table: Tensor, targets: Tensor) -> Tensor:
        """(examples, labels of an example) entries of `table`."""
        values = self.values.to(targets.device)
        places = torch.searchsorted(values, targets.to(values.dtype).contiguous())
        return table.to(targets.device)[places.clamp(max=len(values) - 1)].reshape(len(targets), -1)


class ExampleLoss:
    """(examples, ...) outputs and targets to (examples,) losses.

    `function` may return a value for each example, several (which are averaged), or the batch's
    mean or sum. One that only reduces is applied to each example as a batch of one. Call `weigh`
    first if it may have class weights or ignore a label.
    """

    def __init__(self, function: Function, name: str, convention: Convention | None = None) -> None:
        self.name, self._arguments = name, (convention or Convention()).loss_arguments
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).float()
        self._given, self._unreduced = function, _unreduced(function)
        self._dtype: torch.dtype | None = None
        self._losses: Callable[[Tensor, Tensor], Tensor] | None = None
        self._labels: _Labels | None = None
        # If float targets are soft labels, the most classes that one of them can have a share of.
        self.soft_classes = 0
        # Whether the function adds the examples' losses up, instead of averaging them.
        self.summed = False
        # Whether it divides by the total weight of the batch's labels.
        self.weighted = False
        # Whether some label has a loss although its d is 0.
        self._has_weightless = False
        # The mean divisor d̄: relative to the d of the first label that counts, and as a weight.
        self._mean_divisor = self.mean_weight = 1.0

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.soft_classes and targets.is_floating_point():
            # The expected loss under soft labels p, Σ_c p_c·ℓ(outputs, c), suits any loss.
            shares, labels = targets.topk(self.soft_classes, 1)
            each = self(outputs.repeat_interleave(self.soft_classes, 0), labels.flatten())
            return (each.view(shares.shape).where(shares != 0, 0) * shares).sum(1)
        if self._losses is None:
            self._losses = self._choose(outputs, targets)
        return self._losses(outputs, targets)

    def of_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean of what the function itself returns."""
        self._settle(outputs, targets)
        return self._apply(self._given, outputs, targets).mean()

    def weigh(self, output: Tensor, train: Tensor, test: Tensor) -> None:
        """Find what the function divides by, from one example's output and all the targets."""
        generator = torch.Generator().manual_seed(0)
        # Between ¼ and ¾ suits logits and probabilities alike, and is within a hinge's margin.
        output = (0.25 + torch.rand(output.shape, generator=generator) / 2).to(output.device)[None]
        train, test = train.to(output.device), test.to(output.device)
        # A function that fails on made-up examples is left to `check`, which tries real ones.
        with tolerating(Exception), torch.enable_grad():
            self._settle(output, train[:1])
            values = torch.cat([train.unique(), test.unique()]).unique()
            few = len(values) <= _MOST_FLOAT_LABELS and bool(values.isfinite().all())
            if few or not values.is_floating_point():
                self._labels = self._read_labels(output, values, train[:1])
        if self._labels is None or not self.counted(train).any():
            return
        if not self.summed:
            self._mean_divisor = self.mean_weight = self._divisor_for_each(train)
        first = torch.full_like(train[:1], self._first_label)
        each = self._apply(self._unreduced, output, first)
        if self.weighted and each.dim():
            self.mean_weight *= float(each.mean() / self._apply(self._given, output, first))

    def check(self, outputs: Tensor, targets: Tensor) -> None:
        """Raise an error unless this is a differentiable loss of single examples."""
        shapes = (
            f"outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}"
        )
        outputs = outputs.detach().requires_grad_()
        try:
            losses = self(outputs, targets)
            pairs = zip(outputs.split(1), targets.split(1), strict=True)
            alone = torch.cat([self(*pair) for pair in pairs])
            whole = self._apply(self._given, outputs, targets)
            torch.autograd.grad(losses.sum(), outputs)
            if whole.dim() == 0 and self._labels is None:
                self.summed = self._doubles(outputs.detach(), targets)
        except Exception as error:
            raise UserError(
                f"The loss {self.name} failed on {shapes} with {explain(error)} It must take "
                "(outputs, targets) and return a differentiable tensor: a loss for each example, "
                "or their mean."
            ) from error
        expected = losses.sum() * self.batch_factor(targets)
        is_comparable = whole.dim() == 0 and self.batch_factor(targets) != 0
        if not _close(losses, alone) or (is_comparable and not _close(whole, expected)):
            remedy = "Use a loss that is, such as the mean square in place of its root."
            # Broadcasting compares every output with every target, in whatever order.
            if _close(self._apply(self._given, outputs, targets.roll(1, 0)).mean(), whole.mean()):
                remedy = f"Check that {shapes} do not broadcast against each other in it."
            raise UserError(
                f"The loss {self.name} of a batch is not the mean or the sum of its examples' "
                f"losses, which the measures need. {remedy}"
            )

    def counted(self, targets: Tensor) -> Tensor:
        """(examples,) whether each has a label that the loss does not ignore."""
        if self._labels is None:
            return torch.ones(len(targets), dtype=torch.bool, device=targets.device)
        return self._labels.of(self._labels.counted, targets).any(1)

    @property
    def is_plain(self) -> bool:
        """Whether every label counts, and counts once in the divisor."""
        return self._labels is None

    def batch_factor(self, targets: Tensor) -> float:
        """What the sum of a batch's examples' losses is multiplied by, to give the function's."""
        if self.summed:
            return 1.0
        if self._labels is None:
            return 1 / len(targets)
        total = float(self._divisors(targets).sum(dtype=torch.float64))
        return self._mean_divisor / total if total else 0.0

    def set_factor(self, targets: Tensor) -> float:
        """What the counted examples' mean loss is multiplied by, to give a whole set's loss."""
        if self.summed or self._labels is None:
            return 1.0
        return self._mean_divisor / self._divisor_for_each(targets)

    def _divisor_for_each(self, targets: Tensor) -> float:
        return float(self._divisors(targets).sum(dtype=torch.float64) / self.counted(targets).sum())

    def _divisors(self, targets: Tensor) -> Tensor:
        assert self._labels is not None
        return self._labels.of(self._labels.divisors, targets).mean(1)

    @property
    def _first_label(self) -> float:
        assert self._labels is not None
        return self._labels.values[self._labels.counted & (self._labels.divisors > 0)][0].item()

    def _read_labels(self, output: Tensor, values: Tensor, like: Tensor) -> _Labels | None:
        """Each label is tried alone, and in a batch of two with the first label that counts."""
        targets = [torch.full_like(like, value) for value in values.tolist()]
        counted = [self._counts(output, target) for target in targets]
        first = targets[counted.index(True)]
        twice = torch.cat([output, output])

        def share(in_pair: Tensor, target: Tensor) -> float:
            """An example's gradient in a pair, as a multiple of its gradient alone."""
            alone = self._gradient(output, target)[0]
            return float((in_pair * alone).sum() / alone.square().sum())

        summed = share(self._gradient(twice, torch.cat([first, first]))[0], first) > 0.75
        divisors = torch.ones(len(values))
        for place, target in enumerate(() if summed else targets):
            at_label, other = self._gradient(twice, torch.cat([target, first]))
            if counted[place]:
                divisors[place] = share(at_label, target) / share(other, first)
            else:
                divisors[place] = round(1 / share(other, first) - 1, 4)
                # With label smoothing, a class of weight 0 has a loss, but no batch of its own.
                counted[place] = bool(at_label.nan_to_num(0, 0, 0).any())
        weighted = not torch.allclose(divisors, torch.ones(()), 1e-5)
        if (all(counted) and not weighted) or not divisors.isfinite().all():
            return None
        self.summed, self.weighted = summed, weighted
        self._has_weightless = bool((divisors[counted] == 0).any())
        return _Labels(values, divisors, torch.tensor(counted))

    def _counts(self, output: Tensor, target: Tensor) -> bool:
        """Whether the label has a gradient. A hinge may have none at `output`, but far from it."""
        for shift in (0.0, 30.0, -30.0):
            # A loss that takes only probabilities raises an error for the shifted outputs.
            with tolerating(RuntimeError) if shift else nullcontext():
                if self._gradient(output * (1 + shift), target).nan_to_num(0, 0, 0).any():
                    return True
        return False

    def _gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = outputs.detach().requires_grad_()
        loss = self._apply(self._given, outputs, targets).mean()
        if not loss.requires_grad:
            return torch.zeros_like(outputs)
        return torch.autograd.grad(loss, outputs, materialize_grads=True)[0].double()

    def _doubles(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether a batch that is given twice has twice the loss. A fitted batch may have none."""
        for tried in (outputs, outputs.flip(-1), torch.full_like(outputs, 0.5)):
            if once := self._apply(self._given, tried, targets).abs():
                pair = torch.cat([tried, tried]), torch.cat([targets, targets])
                return bool(self._apply(self._given, *pair).abs() > 1.5 * once)
        return False

    def _settle(self, outputs: Tensor, targets: Tensor) -> None:
        """Move to the outputs' device, and to float64 if the function's own tensors need it."""
        for function in (self._given, self._unreduced):
            if isinstance(function, nn.Module):
                function.to(outputs.device)
        try:
            self._apply(self._given, outputs, targets)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            self._dtype = torch.float64
            try:
                self._apply(self._given, outputs, targets)
                return
            except RuntimeError:
                self._dtype = None
            raise

    def _apply(self, function: Function, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._dtype is None:
            return function(*self._arguments(outputs, targets))
        targets = targets.to(self._dtype) if targets.is_floating_point() else targets
        return function(*self._arguments(outputs.to(self._dtype), targets)).to(outputs.dtype)

    def _choose(self, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The fastest way to the examples' losses: unreduced, by vmap, or in a loop."""
        self._settle(outputs, targets)
        if self._apply(self._unreduced, outputs, targets).dim() > 0:
            return self._direct
        try:
            vmap(self._one)(outputs, targets)
        except Exception as error:  # vmap refuses in many ways, and the loop always works
            raise_if_out_of_memory(error)
            return partial(self._one_by_one, self._looped)
        return partial(self._one_by_one, vmap(self._one))

    def _direct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._apply(self._unreduced, outputs, targets).reshape(len(outputs), -1).mean(1)
        return losses if self._labels is None else losses / self.mean_weight

    def _one_by_one(self, each: Function, outputs: Tensor, targets: Tensor) -> Tensor:
        """From `each` example's loss as a batch of one.

        There its class weight cancels and an ignored label gives 0/0, so both are put back.
        """
        if self._labels is None:
            return each(outputs, targets)
        counted = self.counted(targets)
        known = targets.where(counted.view(-1, *[1] * (targets.dim() - 1)), self._first_label)
        losses, divisors = each(outputs, known.to(targets.dtype)), self._divisors(targets)
        if self._has_weightless:
            of_first = each(outputs, torch.full_like(targets, self._first_label))
            return counted * (losses * (divisors + 1) - of_first) / self._mean_divisor
        return losses * (counted * divisors / self._mean_divisor)

    def _one(self, output: Tensor, target: Tensor) -> Tensor:
        if self._has_weightless:  # beside a label with d = 1, nothing is divided by 0
            pair = torch.stack([target, torch.full_like(target, self._first_label)])
            return self._apply(self._unreduced, torch.stack([output, output]), pair).mean()
        return self._apply(self._unreduced, output[None], target[None]).mean()

    def _looped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self._one(*pair) for pair in zip(outputs, targets, strict=True)])


def _unreduced(function: Function) -> Function:
    """Torch's losses with `reduction="none"`, which also keeps their class weights in force."""
    if isinstance(function, nn.Module) and getattr(function, "reduction", None) == "mean":
        module = copy.deepcopy(function)
        module.reduction = "none"  # type: ignore[assignment]
        return module
    if inspect.isfunction(function) or isinstance(function, partial):
        reduction = inspect.signature(function).parameters.get("reduction")
        if reduction is not None and reduction.default == "mean":
            return partial(function, reduction="none")
    return function


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.double(), second.double(), 1e-3, 1e-6, equal_nan=True)


def _weighed_loss(
    config: Config, labels: Tensor | None = None, convention: Convention | None = None
) -> ExampleLoss:
    name, dataset = config.train.loss, load_dataset(config.data)
    loss = ExampleLoss(user_loss(name), name, convention)
    if dataset.task == "classification":
        classes = torch.arange(dataset.num_outputs)
        any_class = config.train.label_smoothing or augmentation_function(config)
        loss.soft_classes = len(classes) if any_class else 2
        loss.weigh(
            torch.zeros(dataset.num_outputs), dataset.y if labels is None else labels, classes
        )
        if ignored := [dataset.classes[label] for label in classes[~loss.counted(classes)]]:
            raise UserError(
                f"train.loss={name} ignores the class {', '.join(ignored)}, whose examples would "
                "still count in the errors and in n. Take them out of the data, or give the class "
                "a weight."
            )
    return loss


def user_loss(name: str) -> Callable[..., Any]:
    function = user_object(name, "train.loss")
    if inspect.isclass(function):
        try:
            function = function()
        except Exception as error:
            raise UserError(
                f"Building train.loss={name} raised {explain(error)} Give its arguments defaults, "
                "or name an instance of it."
            ) from error
    if isinstance(function, nn.Module) and any(p.requires_grad for p in function.parameters()):
        raise UserError(
            f"train.loss={name} has trainable parameters, which would not be trained. Move them "
            "into the model."
        )
    return function


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean over outputs. Class labels count as one-hot targets."""
    if not targets.is_floating_point():
        targets = functional.one_hot(targets, outputs.shape[1])
    return (outputs.view(targets.shape) - targets).square().mean(1)


_LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "squared_error": _squared_error}
