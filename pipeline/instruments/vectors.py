"""A stack's tensors as one (seeds, parameters) vector, flattened and laid end to end."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..engine.network import Tensors


def join_vector(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([value.reshape(len(value), -1) for value in tensors], 1)


def split_vector(vector: Tensor, like: Tensors) -> Tensors:
    """Views of `vector` with the names and shapes in `like`."""
    parts = vector.split([value[0].numel() for value in like.values()], 1)
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}
