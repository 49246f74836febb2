"""MERGED: write this module's docstring."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..engine.attributes import copy_module
from ..engine.network import Loss

# MERGED: Per-example gradients by BackPACK, and their statistics in dense float64.


@contextmanager
def extended(module: nn.Module) -> Iterator[nn.Module]:
    """A copy of `module` for `backpack_gradients`."""
    from backpack import extend

    with warnings.catch_warnings(action="ignore"):  # torch's remarks on BackPACK's hooks
        yield extend(copy_module(module).train())


def backpack_gradients(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    """(examples, size) for each trainable tensor of an `extended` module.

    It leaves the gradient of the mean loss in `.grad`.
    """
    from backpack import backpack
    from backpack.extensions import BatchGrad

    module.zero_grad()
    with backpack(BatchGrad()):
        loss(module(x), y).mean().backward()
    # BackPACK's gradients are those of each example's share of the mean.
    return [len(x) * weight.grad_batch.flatten(1) for weight in _trainable(module)]  # type: ignore[attr-defined]


def looped_gradients(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> list[Tensor]:
    """The same by one backward pass for each example, for layers that BackPACK does not know."""
    module = copy_module(module).train()
    each = [
        torch.autograd.grad(
            loss(module(one_x), one_y).sum(), _trainable(module), materialize_grads=True
        )
        for one_x, one_y in zip(x.split(1), y.split(1), strict=True)
    ]
    return [torch.stack(same).reshape(len(x), -1) for same in zip(*each, strict=True)]


def half_logdet(gradients: Tensor, scale: float) -> Tensor:
    """½ log det(I + scale·C) for the covariance C of (examples, size) gradients, by their Gram."""
    centred = gradients - gradients.mean(0)
    gram = (centred @ centred.T).double() * scale / (len(gradients) - 1)
    return torch.linalg.slogdet(gram + torch.eye(len(gram), device=gram.device))[1] / 2


def covariance_statistics(gradients: list[Tensor], scale: float) -> dict[str, float]:
    """scale·tr C, and ½ log det(I + scale·C): whole, by tensor, and of the diagonal."""
    tensors = [each.double() for each in gradients]
    whole = torch.cat(tensors, 1)
    return {
        "trace": float(scale * whole.var(0).sum()),
        "logdet": float(half_logdet(whole, scale)),
        "layers": float(sum(half_logdet(each, scale) for each in tensors)),
        "diagonal": float((scale * whole.var(0)).log1p().sum() / 2),
    }


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


# MERGED: The losses at perturbed weights, from copies of an ordinary module.


@torch.no_grad()
def noised_losses(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, noises: Iterable[Tensor]
) -> Tensor:
    """(2 × noises, examples): with each flat noise added to the weights, and then subtracted."""
    found = []
    for noise in noises:
        for sign in (1, -1):
            moved = copy.deepcopy(module).eval()
            weights = [weight for weight in moved.parameters() if weight.requires_grad]
            for weight, part in zip(
                weights, noise.split([w.numel() for w in weights]), strict=True
            ):
                weight.add_(part.view(weight.shape), alpha=sign)
            found.append(loss(moved(x), y))
    return torch.stack(found)
