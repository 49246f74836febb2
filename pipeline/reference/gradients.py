"""Gradients of a batch and of each example, their covariance's statistics, and noised losses.

Per-example gradients are a list with one (examples, size) matrix for each trainable tensor.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from ..engine.attributes import copy_module
from ..engine.network import Loss, Tensors


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def masked(module: nn.Module, masks: Tensors) -> nn.Module:
    """`module` itself, with (batch, ...) `masks` put into its built-in dropout layers."""
    for name, mask in masks.items():
        module.get_submodule(name.removesuffix(".mask")).mask = mask
    return module


def batch_gradient(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
    """The mean loss's gradient as one flat vector, from a copy of `module` in training mode."""
    module = copy_module(module).train()
    mean = loss(module(x), y).mean()
    parts = torch.autograd.grad(mean, trainable(module), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@contextmanager
def extended(module: nn.Module) -> Iterator[nn.Module]:
    """A copy of `module` for `backpack_gradients`."""
    from backpack import extend

    with warnings.catch_warnings(action="ignore"):  # torch's remarks on BackPACK's hooks
        yield extend(copy_module(module).train())


def backpack_gradients(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    """Per-example gradients of an `extended` module, by BackPACK.

    It leaves the gradient of the mean loss in `.grad`.
    """
    from backpack import backpack
    from backpack.extensions import BatchGrad

    module.zero_grad()
    with backpack(BatchGrad()):
        loss(module(x), y).mean().backward()
    # BackPACK's gradients are those of each example's share of the mean.
    return [len(x) * weight.grad_batch.flatten(1) for weight in trainable(module)]  # type: ignore[attr-defined]


def looped_gradients(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, masks: Tensors | None = None
) -> list[Tensor]:
    """Per-example gradients by one backward pass each, which works for any layer."""
    module, each = copy_module(module).train(), []
    for place, (one_x, one_y) in enumerate(zip(x.split(1), y.split(1), strict=True)):
        masked(module, {name: mask[place, None] for name, mask in (masks or {}).items()})
        total = loss(module(one_x.clone()), one_y).sum()
        each.append(torch.autograd.grad(total, trainable(module), materialize_grads=True))
    return [torch.stack(same).reshape(len(x), -1) for same in zip(*each, strict=True)]


def vmap_gradients(module: nn.Module, loss: Loss) -> Callable[[Tensor, Tensor], list[Tensor]]:
    """A function from inputs and labels to their per-example gradients, by `torch.func`."""

    def one_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss(functional_call(module, weights, x[None]), y[None])[0]

    weights = {name: w.detach() for name, w in module.named_parameters() if w.requires_grad}
    mapped = vmap(grad(one_loss), (None, 0, 0))
    return lambda x, y: [each.flatten(1) for each in mapped(weights, x, y).values()]


def half_logdet(gradients: Tensor, scale: float) -> Tensor:
    """½ log det(I + scale·C) for the covariance C of (examples, size) gradients.

    The centred gradients' (examples, examples) Gram matrix has the same determinant.
    """
    centred = gradients - gradients.mean(0)
    gram = (centred @ centred.T).double() * scale / (len(gradients) - 1)
    return torch.linalg.slogdet(gram + torch.eye(len(gram), device=gram.device))[1] / 2


def diagonal_half_logdet(gradients: list[Tensor], scale: float) -> Tensor:
    """½ log det(I + scale·diag C) for the covariance C of per-example gradients."""
    squares = torch.cat([(each - each.mean(0)).square_().sum(0) for each in gradients])
    return (scale / (len(gradients[0]) - 1) * squares).log1p().sum() / 2


def covariance_statistics(gradients: list[Tensor], scale: float) -> dict[str, float]:
    """scale·tr C, and ½ log det(I + scale·C) whole, by tensor and of the diagonal, in float64."""
    tensors = [each.double() for each in gradients]
    whole = torch.cat(tensors, 1)
    return {
        "trace": float(scale * whole.var(0).sum()),
        "logdet": float(half_logdet(whole, scale)),
        "layers": float(sum(half_logdet(each, scale) for each in tensors)),
        "diagonal": float(diagonal_half_logdet(tensors, scale)),
    }


@torch.no_grad()
def noised_losses(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, noises: Iterable[Tensor]
) -> Tensor:
    """(2 × noises, examples) losses, with each flat noise added to the weights and subtracted."""
    found = []
    for noise in noises:
        for sign in (1, -1):
            moved = copy.deepcopy(module).eval()
            weights = trainable(moved)
            parts = noise.split([weight.numel() for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.add_(part.view(weight.shape), alpha=sign)
            found.append(loss(moved(x), y))
    return torch.stack(found)
