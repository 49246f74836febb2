"""The layers, the input check and the initialization that several architectures share."""

from torch import Tensor, nn


def image_shape(input_shape: tuple[int, ...], model: str) -> tuple[int, int, int]:
    """`input_shape` as (channels, rows, columns), or a ValueError that names `model`."""
    if len(input_shape) != 3:
        raise ValueError(
            f"The model '{model}' needs images of shape (channels, height, width), but each "
            f"example has shape {tuple(input_shape)}. Use model=mlp, or give the data as images."
        )
    channels, rows, columns = input_shape
    return channels, rows, columns


def halve(rows: int, columns: int) -> tuple[list[nn.Module], int, int]:
    """A max-pool that halves each side longer than 1 (no layer if none is), and the new sides."""
    kernel = (min(rows, 2), min(columns, 2))
    if kernel == (1, 1):
        return [], rows, columns
    return [nn.MaxPool2d(kernel)], rows // kernel[0], columns // kernel[1]


class GlobalAverage(nn.Module):
    """(batch, channels, rows, columns) to (batch, channels).

    Unlike `nn.AdaptiveAvgPool2d`, it needs no loop over seeds under vmap.
    """

    def forward(self, images: Tensor) -> Tensor:
        return images.mean((2, 3))


class Dropout(nn.Dropout):
    """Dropout that in training multiplies by its buffer `mask`, (batch, ...), if it is given one.

    The engine draws the masks of many seeds at once, and passes them in. So a pass must call each
    such layer once, on a tensor whose first axis is the batch. Without a mask it is `nn.Dropout`.
    """

    mask: Tensor | None

    def __init__(self, rate: float) -> None:
        super().__init__(rate)
        self.register_buffer("mask", None, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.mask is not None:
            return input * self.mask
        return super().forward(input)


def dropped(layer: nn.Module, rate: float) -> nn.Module:
    """A layer without tensors, then dropout. In that layer's place, it renames no tensor."""
    return nn.Sequential(layer, Dropout(rate)) if rate else layer


def normed_conv(channels: int, out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    """The two layers, padded so that stride 1 keeps the image's size.

    The convolution has no bias: batch norm would cancel it, leaving a parameter whose gradient
    is nothing but rounding error.
    """
    convolution = nn.Conv2d(channels, out, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out)]


def initialize_xavier(model: nn.Module) -> None:
    """Give each linear and convolutional layer Xavier-uniform weights and zero biases.

    This is the initialization of Dong et al. 2023.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
