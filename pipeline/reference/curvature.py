"""The trace and the top eigenvalue of the Hessian of a mean loss, by PyHessian.

Both work on a copy of the module, on the CPU and in evaluation mode. `loss` maps outputs and labels
to each example's loss. The caller's module and random state are left as they were.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..engine.attributes import copy_module
from ..engine.hardware import numerics
from ..engine.network import Loss

_POWER_STEPS = 1000
_POWER_TOLERANCE = 1e-6


def hessian_trace(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, vectors: int
) -> tuple[float, float]:
    """Hutchinson's estimate and its standard error, with each vector on all the examples."""
    with _hessian(module, loss, x, y) as hessian:
        # PyHessian stops early at any larger tolerance, even 0 once its running mean is negative.
        draws = hessian.trace(maxIter=vectors, tol=-math.inf)
    stderr = np.std(draws, ddof=1) / math.sqrt(vectors) if vectors > 1 else math.nan
    return float(np.mean(draws)), float(stderr)


def top_eigenvalue(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> float:
    """The largest algebraic eigenvalue, by power iteration."""

    def dominant(shift: float) -> float:
        with _hessian(module, loss, x, y, shift) as hessian:
            return float(hessian.eigenvalues(_POWER_STEPS, _POWER_TOLERANCE)[0][0]) - shift

    # Power iteration finds the largest magnitude, and a mixture if both ends of the spectrum are
    # about as large. After a shift by that magnitude the top end wins.
    return dominant(abs(dominant(0.0)))


@contextmanager
def _hessian(
    module: nn.Module, loss: Loss, x: Tensor, y: Tensor, shift: float = 0.0
) -> Iterator[Any]:
    """PyHessian's object for H + shift·I. It adds to `.grad`, so each needs a fresh copy."""
    import pyhessian

    module = copy_module(module).cpu()
    module.zero_grad()
    weights = [value for value in module.parameters() if value.requires_grad]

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
