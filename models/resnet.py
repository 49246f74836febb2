"""ResNet-18 (He et al. 2016), in its form for 32×32 images."""

from torch import Tensor, nn

from .blocks import GlobalAverage, dropped, image_shape, normed_conv


class BasicBlock(nn.Module):
    """Two 3×3 convolutions with batch norm, added to the input (projected if its shape changes)."""

    def __init__(self, channels: int, out: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *normed_conv(channels, out, 3, stride), nn.ReLU(), *normed_conv(out, out, 3)
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or channels != out:
            self.shortcut = nn.Sequential(*normed_conv(channels, out, 1))
        self.stride, self.relu = stride, nn.ReLU()

    def forward(self, images: Tensor) -> Tensor:
        # The same as a strided 1×1 convolution, which the CPU cannot always run channels-last.
        sampled = images if self.stride == 1 else images[:, :, :: self.stride, :: self.stride]
        return self.relu(self.residual(images) + self.shortcut(sampled))


class ResNet18(nn.Module):
    """A 3×3 stem, four stages of two basic blocks, a global average, `dropout` and a linear layer.

    The stages have 1, 2, 4 and 8 times `width` channels; the usual width is 64. Maps
    (batch, channels, rows, columns) to (batch, num_outputs).
    """

    def __init__(
        self, input_shape: tuple[int, ...], num_outputs: int, width: int = 64, dropout: float = 0.0
    ) -> None:
        super().__init__()
        channels, _, _ = image_shape(input_shape, "resnet18")
        self.stem = nn.Sequential(*normed_conv(channels, width, 3), nn.ReLU())
        self.blocks = nn.Sequential()
        channels = width
        for factor, stride in ((1, 1), (2, 2), (4, 2), (8, 2)):
            out = factor * width
            self.blocks.extend([BasicBlock(channels, out, stride), BasicBlock(out, out, 1)])
            channels = out
        self.head = nn.Sequential(
            dropped(GlobalAverage(), dropout), nn.Linear(channels, num_outputs)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)))
