"""The arithmetic behind the updates and the gradient statistics, outside autograd.

On one CPU thread it goes through NumPy. Its BLAS is up to twice as fast as torch's on AMD
processors, halves the work of A Aᵀ and broadcasts without a copy, and its log1p is vectorized.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor


def _by_numpy(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch.get_num_threads() == 1


@np.errstate(all="ignore")  # a diverged seed is marked, not warned about
def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`"""
    if not _by_numpy(left):
        return left @ right
    first, second = left.numpy(), right.numpy()
    if first.shape[:-1] == (1, 2) and second.shape[:-2] == (1,):
        # For two rows BLAS spends longer on packing `right` than on using it. And for so small a
        # result `matmul` would keep the interpreter's lock.
        return torch.from_numpy(np.stack([np.dot(row, second[0]) for row in first[0]])[None])
    return torch.from_numpy(first @ second)


def add_product(target: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """`target += alpha * left @ right`, for (seeds, rows, columns) tensors."""
    # NumPy cannot add in place, and a huge temporary costs more than its BLAS saves.
    if _by_numpy(left) and target.numel() < 2**22:
        target.add_(product(left, right), alpha=alpha)
    else:
        target.baddbmm_(left, right, alpha=alpha)


@np.errstate(all="ignore")
def cholesky_diagonal(matrices: Tensor) -> Tensor:
    """The diagonals of symmetric (..., m, m) matrices' factors. NaN where there is none."""
    matrices = matrices.mT  # the same, in the order that LAPACK wants
    if _by_numpy(matrices):
        with suppress(np.linalg.LinAlgError):  # it does not say which matrix failed
            return torch.from_numpy(np.linalg.cholesky(matrices.numpy())).diagonal(0, -2, -1)
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return factors.diagonal(0, -2, -1).where(failed[..., None] == 0, torch.nan)


@np.errstate(all="ignore")
def log1p(values: Tensor) -> Tensor:
    return torch.from_numpy(np.log1p(values.numpy())) if values.is_cpu else values.log1p()


@np.errstate(all="ignore")
def column_squares(values: Tensor) -> Tensor:
    """(seeds, rows, columns) to each column's sum of squares, with no squared copy."""
    if _by_numpy(values):
        return torch.from_numpy(np.einsum("src,src->sc", values.numpy(), values.numpy()))
    return values.square().sum(1)
