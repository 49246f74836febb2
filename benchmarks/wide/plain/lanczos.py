"""½ log det(I + scale·C) of a gradient covariance C, by Lanczos quadrature with one vector."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd import grad

from .run import losses

_STEPS = 16


def stored_half_logdet(gradients: Tensor, scale: float) -> float:
    """From (examples, size) gradients."""
    return _half_logdet(lambda vector: gradients @ (vector @ gradients), gradients[:, 0], scale)


def half_logdets_by_passes(module: nn.Module, x: Tensor, y: Tensor, scale: float) -> list[float]:
    """Of all tensors together and then of each, without forming any example's gradient."""
    each, weights = losses(module(x), y), list(module.parameters())
    shares = torch.ones_like(each, requires_grad=True)
    # These are linear in `shares`, so a pass back through them multiplies by the Jacobian.
    sums = grad(each, weights, shares, create_graph=True)

    def multiply(part: slice, vector: Tensor) -> Tensor:
        combined = grad(each, weights[part], vector, retain_graph=True)
        return grad(sums[part], shares, combined, retain_graph=True)[0]

    parts = [slice(None), *(slice(place, place + 1) for place in range(len(weights)))]
    return [_half_logdet(partial(multiply, part), each, scale) for part in parts]


def _half_logdet(gram_times: Callable[[Tensor], Tensor], like: Tensor, scale: float) -> float:
    count = len(like)
    basis, images = like.new_zeros(_STEPS + 1, count), like.new_empty(_STEPS, count)
    basis[0] = torch.randn(count, generator=torch.Generator().manual_seed(0)).sign() / count**0.5
    for step in range(_STEPS):
        image = gram_times(basis[step] - basis[step].mean())
        images[step] = rest = (image - image.mean()) * (scale / (count - 1))
        for _ in range(2):  # once leaves too much rounding behind
            rest = rest - basis @ rest @ basis
        basis[step + 1] = rest / rest.norm().clamp(min=1e-30)
    nodes, vectors = torch.linalg.eigh(basis[:-1] @ images.T)
    return float(count * (vectors[0].square() * nodes.clamp(min=0).log1p()).sum() / 2)
