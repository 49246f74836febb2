"""Spectral norms of a stack of linear maps or convolutions."""

import math

import torch
from torch import Tensor

from ..engine.memory import pass_values
from .layers import Layer


def spectral_norm(matrices: Tensor) -> Tensor:
    """The top singular values of (..., rows, columns), from the smaller Gram matrix."""
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mH
    gram = matrices @ matrices.mH
    finite = gram.diagonal(0, -2, -1).sum(-1).isfinite()
    gram[~finite] = 0
    return torch.linalg.eigvalsh(gram)[..., -1].sqrt().where(finite, math.nan)


def circular_norm(kernels: Tensor, layer: Layer) -> Tensor:
    """The operator norm of a convolution with stride 1 and circular padding (Sedghi et al. 2019).

    It is the largest singular value, over all frequencies, of the out × in matrix of the kernels'
    Fourier transforms. Takes float64 (seeds, out, in / groups, *kernel) and returns (seeds,).
    """
    taps, frequencies = [], []
    for length, size, dilation in zip(kernels.shape[3:], layer.size, layer.dilation, strict=True):
        # Along an axis with one tap, all frequencies give the same matrix.
        period = 1 if length == 1 else max(size, dilation * (length - 1) + 1)
        taps.append(dilation * torch.arange(length, dtype=torch.float64))
        frequencies.append(torch.arange(period, dtype=torch.float64) / period)
    # A real kernel's matrices at opposite frequencies are conjugate.
    frequencies[-1] = frequencies[-1][frequencies[-1] <= 0.5]
    angles = 2 * math.pi * _grid(frequencies) @ _grid(taps).T
    blocks = kernels.flatten(3).unflatten(1, (layer.groups, -1))
    # The whole transform would take frequencies × out × in values, so it is made in parts.
    count = max(1, pass_values(kernels.device) // (8 * blocks[..., 0].numel()))
    norms = []
    for part in angles.to(kernels.device).split(count):
        matrices = torch.complex(blocks @ part.cos().T, blocks @ part.sin().T).movedim(-1, 1)
        norms.append(spectral_norm(matrices).flatten(1))
    return torch.cat(norms, 1).amax(1)


def _grid(axes: list[Tensor]) -> Tensor:
    """(points, axes)"""
    return torch.cartesian_prod(*axes).view(-1, len(axes))
