"""VGG-16 (Simonyan and Zisserman 2015) with batch norm, in its form for 32×32 images."""

from torch import nn

from .blocks import GlobalAverage, dropped, halve, image_shape, normed_conv

# Each stage's channels, in units of the width, and its number of convolutions.
STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))


class VGG16(nn.Sequential):
    """Thirteen 3×3 convolutions in five max-pooled stages, then `dropout` and one linear layer.

    `width` is the first stage's channel count, usually 64. A side of length 1 is not pooled, and
    what is left of a large image is averaged. Maps (batch, channels, rows, columns) to
    (batch, num_outputs).
    """

    def __init__(
        self, input_shape: tuple[int, ...], num_outputs: int, width: int = 64, dropout: float = 0.0
    ) -> None:
        channels, rows, columns = image_shape(input_shape, "vgg16")
        layers: list[nn.Module] = []
        for factor, convolutions in STAGES:
            for _ in range(convolutions):
                layers += [*normed_conv(channels, factor * width, 3), nn.ReLU()]
                channels = factor * width
            pool, rows, columns = halve(rows, columns)
            # ReLU commutes with the maximum, and after it has a quarter of the work.
            layers[-1:-1] = pool
        super().__init__(
            *layers, dropped(GlobalAverage(), dropout), nn.Linear(channels, num_outputs)
        )
