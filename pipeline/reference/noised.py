"""The losses at perturbed weights, from copies of an ordinary module."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..engine.network import Loss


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
