"""The Hessian of a mean loss: its products with vectors, the dense matrix, and PyHessian's answers.

All but `hessian_product` work on a copy of the module, on the CPU and in evaluation mode, and leave
the caller's module and random state as they were.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..engine.attributes import copy_module
from ..engine.hardware import numerics
from ..engine.network import Loss
from .gradients import trainable

_POWER_STEPS = 1000
_POWER_TOLERANCE = 1e-6


def hessian_product(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """The function v ↦ Hv. Both vectors have one part for each trainable tensor, of its shape."""
    weights, mean = trainable(module), loss(module(x), y).mean()
    gradient = torch.autograd.grad(mean, weights, create_graph=True, materialize_grads=True)
    return lambda vector: torch.autograd.grad(
        gradient, weights, vector, retain_graph=True, materialize_grads=True
    )


def dense_hessian(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
    """(parameters, parameters) in float64, by one product for each row."""
    module = copy_module(module).cpu().double().eval()
    product, weights = hessian_product(module, loss, x.cpu().double(), y.cpu()), trainable(module)
    sizes, rows = [weight.numel() for weight in weights], []
    for unit in torch.eye(sum(sizes), dtype=torch.float64):
        parts = product(list(map(Tensor.view_as, unit.split(sizes), weights)))
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows)


def hessian_trace(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, vectors: int
) -> tuple[float, float]:
    """Hutchinson's estimate and its standard error, with each vector on all the examples."""
    with _pyhessian(module, loss, x, y) as hessian:
        # PyHessian stops early at any larger tolerance, even 0 once its running mean is negative.
        draws = hessian.trace(maxIter=vectors, tol=-math.inf)
    stderr = np.std(draws, ddof=1) / math.sqrt(vectors) if vectors > 1 else math.nan
    return float(np.mean(draws)), float(stderr)


def top_eigenvalue(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> float:
    """The largest algebraic eigenvalue, by power iteration."""

    def dominant(shift: float) -> float:
        with _pyhessian(module, loss, x, y, shift) as hessian:
            return float(hessian.eigenvalues(_POWER_STEPS, _POWER_TOLERANCE)[0][0]) - shift

    # Power iteration finds the largest magnitude, and a mixture if both ends of the spectrum are
    # about as large. After a shift by that magnitude the top end wins.
    return dominant(abs(dominant(0.0)))


@contextmanager
def _pyhessian(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, shift: float = 0.0
) -> Iterator[Any]:
    """PyHessian's object for H + shift·I. It adds to `.grad`, so each needs a fresh copy."""
    import pyhessian

    module = copy_module(module).cpu()
    module.zero_grad()
    weights = trainable(module)

    def criterion(outputs: Tensor, labels: Tensor) -> Tensor:
        # Even at shift 0 this term gives every weight a gradient, without which PyHessian fails.
        squares = torch.stack([value.square().sum() for value in weights]).sum()
        return loss(outputs, labels).mean() + shift / 2 * squares

    with (
        numerics(torch.device("cpu"), module, exact=True),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Using backward\\(\\) with create_graph")
        torch.default_generator.manual_seed(0)
        try:
            yield pyhessian.hessian(module, criterion, data=(x.cpu(), y.cpu()), cuda=False)
        finally:
            module.zero_grad()  # the gradients' graphs refer to the weights, in a cycle
