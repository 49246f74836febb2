"""A user's model, which none of the engine's fast paths was written for."""

import math

from torch import Tensor, nn


class Net(nn.Module):
    """One pre-norm residual block with a GELU, between two linear layers."""

    def __init__(self, input_shape: tuple[int, ...], num_outputs: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(math.prod(input_shape), width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.last = nn.Linear(width, num_outputs)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x.flatten(1))
        return self.last(hidden + self.block(hidden))
