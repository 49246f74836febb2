"""Capturing the calls of linear maps, convolutions and layer norms inside any module.

Their per-example weight gradients follow from each call's input and the gradient at its output
(Goodfellow 2015, arXiv:1510.01799), since a convolution is a linear map on its input's patches.
A layer norm's weight is a diagonal linear map on its normalized input.
Calls are seen at the level of torch functions, so a tied weight, a layer called twice and a direct
call to `F.linear` all count alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .per_example import Block, Dense, weight_block

Pair = tuple[int, int]


@dataclass(frozen=True)
class ConvGeometry:
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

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
def _run_starts(geometry: ConvGeometry, count: int, height: int, width: int) -> Tensor:
    """The pixel at which each row of each patch starts."""
    pixels = torch.arange(count * height * width).view(count, height, width, 1)
    return geometry._unfold(pixels)[..., 0, 0].flatten()


@dataclass(frozen=True)
class Normalization:
    """What a layer norm or an RMS norm does to the last axis, before its weight and bias."""

    function: Callable[..., Tensor]
    eps: float | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.function(inputs, inputs.shape[-1:], eps=self.eps)


@dataclass(frozen=True)
class Call:
    """One call that uses a watched weight or bias. `geometry` is None for a linear map."""

    weight: str | None
    bias: str | None
    geometry: ConvGeometry | Normalization | None
    output_shape: tuple[int, ...]

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.geometry, ConvGeometry)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return (input, weight, bias, None) if weight.dim() == 2 else None


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if groups != 1 or isinstance(padding, str):
        return None
    sizes = weight.shape[2:], stride, padding, dilation  # one number for both axes, or one each
    pairs = [(size, size) if isinstance(size, int) else (size[0], size[-1]) for size in sizes]
    return input, weight, bias, ConvGeometry(*pairs)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if len(normalized_shape) != 1:
        return None
    return input, weight, bias, Normalization(functional.layer_norm, eps)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    if len(normalized_shape) != 1:
        return None
    return input, weight, None, Normalization(functional.rms_norm, eps)


# They take the arguments of torch's function, and give its input, weight, bias and geometry, or
# None for a call that they do not cover.
_RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.conv2d: _conv2d,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
}


class LayerCapture(TorchFunctionMode):
    """Records the calls that use `watched` tensors, and adds `zeros[i]` to the output of call i.

    The gradient with respect to those zeros is the gradient at the outputs, whatever the module
    later does to them in place. Without `zeros` the calls are only listed, and `other_uses`
    collects the tensors that also reach a function with no rule.
    """

    def __init__(
        self, watched: Mapping[str, Tensor], zeros: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in watched.items()}
        self.zeros = zeros
        self.calls: list[Call] = []
        self.inputs: list[Tensor] = []
        self.other_uses: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        parsed = _RULES[func](*args, **kwargs) if func in _RULES else None
        if parsed is None:
            if self.zeros is None and _has_tensor(output):
                self._note_uses([*args, *kwargs.values()])
            return output
        inputs, weight, bias, geometry = parsed
        self._note_uses([inputs])
        names = self.names.get(id(weight)), self.names.get(id(bias))
        if names == (None, None):
            return output
        self.inputs.append(inputs)
        if self.zeros is None:
            self.calls.append(Call(*names, geometry, tuple(output.shape)))
            return output
        return output + self.zeros[len(self.inputs) - 1]

    def _note_uses(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note_uses(value)
            elif id(value) in self.names:
                self.other_uses.add(self.names[id(value)])


def _has_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor)


def blocks_of_calls(
    calls: Sequence[Call], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, Block]:
    """Each watched tensor's block, from (seeds, batch, ...) inputs and output gradients."""
    weights: dict[str, list[tuple[Tensor, Dense]]] = {}
    # Of biases and of norms' weights: each position's gradient.
    vectors: dict[str, list[Dense]] = {}
    for call, before, after in zip(calls, inputs, outputs, strict=True):
        seeds, batch = after.shape[:2]
        features = call.output_shape[-3 if call.is_convolution else -1]
        if isinstance(call.geometry, ConvGeometry):
            before = call.geometry.patches(before.reshape(-1, *before.shape[-3:]))
            after = after.movedim(-3, -1)
        gradient = Dense(after.reshape(seeds, -1, features))
        count = gradient.values.shape[1]
        if call.weight is not None and isinstance(call.geometry, Normalization):
            products = call.geometry(before).reshape(seeds, count, -1).mul_(gradient.values)
            vectors.setdefault(call.weight, []).append(Dense(products))
        elif call.weight is not None:
            weights.setdefault(call.weight, []).append((before.reshape(seeds, count, -1), gradient))
        if call.bias is not None:
            vectors.setdefault(call.bias, []).append(gradient)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        """Several calls' positions side by side."""
        return torch.cat([part.unflatten(1, (batch, -1)) for part in parts], 2).flatten(1, 2)

    blocks: dict[str, Block] = {}
    for name, uses in weights.items():
        before, gradient = uses[0]
        if len(uses) > 1:
            before = joined([use[0] for use in uses])
            gradient = Dense(joined([use[1].values for use in uses]))
        blocks[name] = weight_block(before, gradient, before.shape[1] // batch)
    for name, parts in vectors.items():
        blocks[name] = parts[0]
        if len(parts) > 1 or parts[0].values.shape[1] > batch:
            sums = [part.values.unflatten(1, (batch, -1)).sum(2) for part in parts]
            blocks[name] = Dense(sum(sums[1:], sums[0]))
    return blocks
