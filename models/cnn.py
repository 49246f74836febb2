"""The small convolutional network of Dong et al. 2023."""

from torch import nn

from .blocks import dropped, halve, image_shape, initialize_xavier


class CNN(nn.Sequential):
    """Four 3×3 convolutions, each with max-pooling and ReLU, then two linear layers.

    At width 32 the convolutions have 32, 32, 48 and 48 channels and the hidden linear layer has
    48 units: 47,642 parameters for 3×16×16 images and 10 classes. Other widths scale them all.
    A side of length 1 is not pooled, and `dropout` comes before both linear layers. Maps
    (batch, channels, rows, columns) to (batch, num_outputs).
    """

    def __init__(
        self, input_shape: tuple[int, ...], num_outputs: int, width: int = 32, dropout: float = 0.0
    ) -> None:
        channels, rows, columns = image_shape(input_shape, "cnn")
        wide = 3 * width // 2
        layers: list[nn.Module] = []
        for out in (width, width, wide, wide):
            pool, rows, columns = halve(rows, columns)
            # ReLU commutes with the maximum, and after it has a quarter of the work.
            layers += [nn.Conv2d(channels, out, 3, padding=1), *pool, nn.ReLU()]
            channels = out
        super().__init__(
            *layers,
            dropped(nn.Flatten(), dropout),
            nn.Linear(channels * rows * columns, wide),
            dropped(nn.ReLU(), dropout),
            nn.Linear(wide, num_outputs),
        )
        initialize_xavier(self)
