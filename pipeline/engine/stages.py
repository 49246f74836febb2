"""The convolutions at the start of a plain net, with their passes written out for one seed.

Around such small convolutions, autograd and the taps cost a good share of a step, and they hold
the interpreter's lock. A stage is a convolution, perhaps a max-pool, and a ReLU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .blocks import Block, Dense, weight_block
from .window import Window

_aten = torch.ops.aten


@dataclass(frozen=True)
class Stage:
    weight: str
    bias: str | None
    window: Window
    pool: tuple[Any, Any] | None  # its kernel and stride


@dataclass(frozen=True)
class Passed:
    """A stage's values in a forward pass, (batch, channels, rows, columns) each."""

    kernel: Tensor
    inputs: Tensor
    convolved: Tensor
    maxima: Tensor | None
    outputs: Tensor


def leading_stages(layers: Sequence[tuple[str, nn.Module]]) -> tuple[tuple[Stage, ...], int]:
    """The stages that named layers start with, and how many layers those are."""
    stages, used = [], 0
    while used < len(layers) and type(conv := layers[used][1]) is nn.Conv2d:
        after = [layer for _, layer in layers[used + 1 : used + 3]]
        pool = next((layer for layer in after if type(layer) is nn.MaxPool2d), None)
        rest = [layer for layer in after if layer is not pool]
        if not rest or type(rest[0]) is not nn.ReLU or not _is_plain(conv, pool):
            break
        name = layers[used][0]
        window = Window.of(conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        bias = None if conv.bias is None else f"{name}.bias"
        sizes = None if pool is None else (pool.kernel_size, pool.stride)
        stages.append(Stage(f"{name}.weight", bias, window, sizes))
        used += 2 if pool is None else 3
    return tuple(stages), used


def _is_plain(conv: nn.Conv2d, pool: nn.MaxPool2d | None) -> bool:
    if pool is not None and (pool.padding, pool.dilation, pool.ceil_mode) != (0, 1, False):
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def forward(stage: Stage, weights: Mapping[str, Tensor], images: Tensor) -> Passed:
    kernel, window = weights[stage.weight][0], stage.window
    bias = weights[stage.bias][0] if stage.bias else None
    convolved = torch.conv2d(images, kernel, bias, window.stride, window.padding, window.dilation)
    pooled, maxima = convolved, None
    if stage.pool is not None:
        pooled, maxima = functional.max_pool2d_with_indices(convolved, *stage.pool)
    return Passed(kernel, images, convolved, maxima, pooled.relu_())


def backward(
    stages: Sequence[Stage], passed: list[Passed], gradient: Tensor, sums: bool, examples: bool
) -> tuple[dict[str, Tensor], dict[str, Block]]:
    """The tensors' summed gradients and their blocks, each if asked for. It empties `passed`."""
    totals: dict[str, Tensor] = {}
    blocks: dict[str, Block] = {}
    gradient = gradient.view(passed[-1].outputs.shape)
    for stage in reversed(stages):
        values, window = passed.pop(), stage.window
        gradient = _aten.threshold_backward.default(gradient, values.outputs, 0)
        if stage.bias:
            blocks[stage.bias] = bias = Dense(gradient.sum((2, 3))[None])
            totals[stage.bias] = bias.total()
        if stage.pool is not None:
            gradient = _aten.max_pool2d_with_indices_backward.default(
                gradient, values.convolved, *stage.pool, 0, 1, False, values.maxima
            )
        if examples:
            patches = window.patches(values.inputs)
            after = Dense(gradient.permute(0, 2, 3, 1).reshape(1, -1, gradient.shape[1]))
            before = patches.view(1, -1, patches.shape[2])
            blocks[stage.weight] = weight_block(before, after, patches.shape[1])
        geometry = window.stride, window.padding, window.dilation, False, (0, 0), 1
        if sums or passed:
            gradient, total, _ = _aten.convolution_backward.default(
                gradient, values.inputs, values.kernel, None, *geometry, (bool(passed), sums, False)
            )
        if sums:
            totals[stage.weight] = total[None]
    return totals, blocks
