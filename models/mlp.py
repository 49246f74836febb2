"""The multilayer perceptron."""

import math

from torch import nn

from .blocks import dropped, initialize_xavier


class MLP(nn.Sequential):
    """`depth` hidden ReLU layers of `width` units on the flattened input. Depth 0 is linear.

    `dropout` follows each hidden layer. Maps (batch, *input_shape) to (batch, num_outputs).
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        width: int = 128,
        depth: int = 1,
        dropout: float = 0.0,
    ) -> None:
        layers: list[nn.Module] = [nn.Flatten()]
        features = math.prod(input_shape)
        for _ in range(depth):
            layers += [nn.Linear(features, width), dropped(nn.ReLU(), dropout)]
            features = width
        super().__init__(*layers, nn.Linear(features, num_outputs))
        initialize_xavier(self)
