"""A convolution's input as patches, on which it is a linear map."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """The geometry of a 2-D convolution."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    @classmethod
    def of(cls, *sizes: Any) -> "Window":
        """From sizes as torch takes them: one number for both axes, or one for each."""
        return cls(*((s, s) if isinstance(s, int) else (s[0], s[-1]) for s in sizes))

    def patches(self, images: Tensor) -> Tensor:
        """(images, channels, height, width) to (images, positions, kernel·channels)."""
        top, left = self.padding
        padded = functional.pad(images.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
        count, height, width, channels = padded.shape
        run = self.kernel[1] * channels
        if not (images.is_cpu and self.dilation[1] == 1):
            return self._unfold(padded).reshape(count, -1, self.kernel[0] * run)
        # A kernel's row is one run in memory, and whole runs are copied twice as fast as values.
        runs = padded.reshape(-1).unfold(0, run, channels)
        starts = _run_starts(self, count, height, width)
        return runs.index_select(0, starts).view(count, -1, self.kernel[0] * run)

    def _unfold(self, padded: Tensor) -> Tensor:
        """Channels-last images to a view (images, rows, columns, kernel..., channels)."""
        for axis in (0, 1):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            padded = padded.unfold(1 + axis, span, self.stride[axis])
        return padded[..., :: self.dilation[0], :: self.dilation[1]].permute(0, 1, 2, 4, 5, 3)


@lru_cache(maxsize=32)
def _run_starts(window: Window, count: int, height: int, width: int) -> Tensor:
    """The pixel at which each row of each patch starts."""
    pixels = torch.arange(count * height * width).view(count, height, width, 1)
    return window._unfold(pixels)[..., 0, 0].flatten()
