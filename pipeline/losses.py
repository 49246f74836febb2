"""Building a run's loss from its config."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config.schema import Config
from .data.loading import load_dataset
from .engine.network import Loss
from .errors import UserError, nearest
from .own.importing import explain, own_object
from .own.losses import ExampleLoss


def build_loss(config: Config) -> Loss:
    """The loss of each example."""
    name = config.train.loss
    if "." in name:
        return _weighed_loss(config)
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


def _weighed_loss(config: Config) -> ExampleLoss:
    name, dataset = config.train.loss, load_dataset(config.data)
    loss = ExampleLoss(_own_loss(name), name)
    if dataset.task == "classification":
        classes = torch.arange(dataset.num_outputs)
        loss.weigh(torch.zeros(dataset.num_outputs), dataset.y, classes)
        if ignored := [dataset.classes[label] for label in classes[~loss.counted(classes)]]:
            raise UserError(
                f"train.loss={name} ignores the class {', '.join(ignored)}, whose examples would "
                "still count in the errors and in n. Take them out of the data, or give the class "
                "a weight."
            )
    return loss


def _own_loss(name: str) -> Callable[..., Any]:
    function = own_object(name, "train.loss")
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


def _cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    # With the classes on a slow axis, the softmax is vectorized over examples.
    return functional.cross_entropy(outputs.T[None], labels[None], reduction="none")[0]


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean over outputs. Class labels count as one-hot targets."""
    if not targets.is_floating_point():
        targets = functional.one_hot(targets, outputs.shape[1])
    return (outputs.view(targets.shape) - targets).square().mean(1)


_LOSSES: dict[str, Loss] = {"cross_entropy": _cross_entropy, "squared_error": _squared_error}
