"""The largest eigenvalue of each of a stack of symmetric operators."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_STEPS = 200
# A top eigenvalue under this share of the operator's norm is judged against that share.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Eigenvalues:
    """(seeds,) each. An eigenvalue lies within `residual` of `value`, which is NaN on overflow."""

    value: Tensor
    residual: Tensor
    products: Tensor
    converged: Tensor


def top_eigenvalues(
    product: Callable[[Tensor], Tensor], start: Tensor, tolerance: float
) -> Eigenvalues:
    """Lanczos from `start` (seeds, size), until the residual is `tolerance` times the value.

    Each seed keeps the value of the step at which it converged, whatever the others still need.
    Lost orthogonality only repeats converged values (Paige 1980), so no basis is kept.
    """
    seeds = len(start)
    tridiagonal = torch.zeros(seeds, _MOST_STEPS + 1, _MOST_STEPS + 1, dtype=torch.float64)
    value, residual = torch.full((2, seeds), torch.nan, dtype=torch.float64)
    products = torch.zeros(seeds, dtype=torch.int64)
    converged, running = torch.zeros(seeds, dtype=torch.bool), torch.ones(seeds, dtype=torch.bool)
    vector, carried = start / start.norm(dim=1, keepdim=True), torch.zeros_like(start)
    for step in range(_MOST_STEPS):
        image = product(vector) - carried
        alpha = (image * vector).sum(1, keepdim=True)
        image -= alpha * vector
        beta = image.square().sum(1, keepdim=True).sqrt()
        vector, carried = (image / beta).nan_to_num_(0, 0, 0), beta * vector

        entries = torch.cat([alpha, beta], 1).to("cpu", torch.float64)
        overflowed = running & ~entries.isfinite().all(1)
        value[overflowed] = torch.nan
        running &= ~overflowed
        tridiagonal[running, step : step + 2, step] = entries[running]
        values, vectors = torch.linalg.eigh(tridiagonal[running, : step + 1, : step + 1])
        value[running] = values[:, -1]
        residual[running] = entries[running, 1] * vectors[:, -1, -1].abs()
        products[running] = step + 1
        scale = torch.maximum(values[:, -1].abs(), _NEGLIGIBLE * values[:, 0].abs())
        converged[running] = residual[running] <= tolerance * scale
        running &= ~converged
        if not running.any():
            break
    return Eigenvalues(value, residual, products, converged)
