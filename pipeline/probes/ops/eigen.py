"""Eigenvalues of any number of symmetric or Hermitian matrices, on any device.

cuSOLVER's batched solver is reported to refuse more than about 32,000 matrices, and to take a
megabyte of workspace for each, however small they are. So a GPU gets them in parts.
"""

import torch
from torch import Tensor

from ...engine.hardware import pass_values

_MOST_MATRICES = 1024
_WORKSPACE_VALUES = 2**18


def eigvalsh(matrices: Tensor) -> Tensor:
    """As `torch.linalg.eigvalsh`: from (..., m, m) to ascending (..., m)."""
    values = [torch.linalg.eigvalsh(part) for part in _parts(matrices)]
    return _joined(values, matrices.shape[:-1])


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.linalg.eigh`: the eigenvalues, and (..., m, m) with an eigenvector a column."""
    values, vectors = zip(*map(torch.linalg.eigh, _parts(matrices)), strict=True)
    return _joined(list(values), matrices.shape[:-1]), _joined(list(vectors), matrices.shape)


def _parts(matrices: Tensor) -> tuple[Tensor, ...]:
    if matrices.is_cpu or matrices.dim() == 2:
        return (matrices,)
    fitting = pass_values(matrices.device) // _WORKSPACE_VALUES
    return matrices.flatten(0, -3).split(max(1, min(_MOST_MATRICES, fitting)))


def _joined(parts: list[Tensor], shape: torch.Size) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).reshape(shape)
