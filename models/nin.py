"""The Network in Network of Tan et al."""

from torch import nn

from .blocks import GlobalAverage, dropped, image_shape, normed_conv


class NiN(nn.Sequential):
    """`depth` blocks of `width` channels, a 1×1 convolution to the outputs, and a global average.

    A block is a 3×3 convolution of stride 2 and two 1×1 convolutions, each with batch norm and
    ReLU, and then `dropout`. Maps (batch, channels, rows, columns) to (batch, num_outputs).
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        width: int = 150,
        depth: int = 2,
        dropout: float = 0.0,
    ) -> None:
        channels, _, _ = image_shape(input_shape, "nin")
        layers: list[nn.Module] = []
        for kernel, stride, rate in [(3, 2, 0.0), (1, 1, 0.0), (1, 1, dropout)] * depth:
            layers += [*normed_conv(channels, width, kernel, stride), dropped(nn.ReLU(), rate)]
            channels = width
        super().__init__(*layers, nn.Conv2d(width, num_outputs, 1), GlobalAverage())
