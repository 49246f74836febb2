"""MERGED: write this module's docstring."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attributes import has_hooks
from .capture import ConvGeometry
from .per_example import Block, Dense, Factored, product, weight_block

# MERGED: The convolutions at the start of a plain net, with their passes written out for one seed.
# MERGED: Around such small convolutions, autograd and the taps cost a good share of a step, and they hold
# MERGED: the interpreter's lock. A stage is a convolution, perhaps a max-pool, and a ReLU.

_aten = torch.ops.aten


@dataclass(frozen=True)
class ConvBlock:
    weight: str
    bias: str | None
    window: ConvGeometry
    pool: tuple[Any, Any] | None  # its kernel and stride


@dataclass(frozen=True)
class Passed:
    """A stage's values in a forward pass, (batch, channels, rows, columns) each."""

    kernel: Tensor
    inputs: Tensor
    convolved: Tensor
    maxima: Tensor | None
    outputs: Tensor


def leading_stages(layers: Sequence[tuple[str, nn.Module]]) -> tuple[tuple[ConvBlock, ...], int]:
    """The stages that named layers start with, and how many layers those are."""
    stages, used = [], 0
    while used < len(layers) and type(conv := layers[used][1]) is nn.Conv2d:
        after = [layer for _, layer in layers[used + 1 : used + 3]]
        pool = next((layer for layer in after if type(layer) is nn.MaxPool2d), None)
        rest = [layer for layer in after if layer is not pool]
        if not rest or type(rest[0]) is not nn.ReLU or not _is_plain(conv, pool):
            break
        name = layers[used][0]
        window = ConvGeometry.of(conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        bias = None if conv.bias is None else f"{name}.bias"
        sizes = None if pool is None else (pool.kernel_size, pool.stride)
        stages.append(ConvBlock(f"{name}.weight", bias, window, sizes))
        used += 2 if pool is None else 3
    return tuple(stages), used


def _is_plain(conv: nn.Conv2d, pool: nn.MaxPool2d | None) -> bool:
    if pool is not None and (pool.padding, pool.dilation, pool.ceil_mode) != (0, 1, False):
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def forward(stage: ConvBlock, weights: Mapping[str, Tensor], images: Tensor) -> Passed:
    kernel, window = weights[stage.weight][0], stage.window
    bias = weights[stage.bias][0] if stage.bias else None
    convolved = torch.conv2d(images, kernel, bias, window.stride, window.padding, window.dilation)
    pooled, maxima = convolved, None
    if stage.pool is not None:
        pooled, maxima = functional.max_pool2d_with_indices(convolved, *stage.pool)
    return Passed(kernel, images, convolved, maxima, pooled.relu_())


def backward(
    stages: Sequence[ConvBlock], passed: list[Passed], gradient: Tensor, sums: bool, examples: bool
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


# MERGED: The passes of a plain ReLU net, written out: perhaps some `stages`, and then a perceptron.
# MERGED: For such small nets vmap and autograd cost as much as the arithmetic. The survey takes this path
# MERGED: only for a module of exactly this form, and only if it gives the general path's gradients.


@dataclass(frozen=True)
class Chain:
    convolutions: tuple[ConvBlock, ...]
    linear: tuple[str, ...]

    @classmethod
    def of(cls, module: nn.Module) -> "Chain | None":
        """None unless the module is [stages,] [Flatten,] Linear, (ReLU, Linear)*."""
        if type(module).forward is not nn.Sequential.forward or has_hooks(module):
            return None
        # `named_children` would skip a layer that is used again.
        layers: list[Any] = list(module._modules.items())
        convolutions, used = leading_stages(layers)
        if used < len(layers) and type(layers[used][1]) is nn.Flatten:
            used += 1
        kinds = [type(layer) for _, layer in layers[used:]]
        if kinds != [nn.Linear, *[nn.ReLU, nn.Linear] * (len(kinds) // 2)]:
            return None
        return cls(convolutions, tuple(name for name, _ in layers[used::2]))

    def takes(self, x: Tensor) -> bool:
        """A perceptron takes any stack, and convolutions a single seed."""
        return len(x) == 1 or not self.convolutions

    def outputs(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        for stage in self.convolutions:
            x = forward(stage, weights, x[0]).outputs[None]
        return self._activations(weights, x)[-1]

    def backward(
        self,
        weights: Mapping[str, Tensor],
        x: Tensor,
        losses_of: Callable[[Tensor], Tensor],
        sums: bool,
        examples: bool,
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Block]]:
        """The losses, the convolutions' `sums`, and blocks: theirs only with `examples`."""
        passed: list[Passed] = []
        for stage in self.convolutions:
            passed.append(forward(stage, weights, passed[-1].outputs if passed else x[0]))
        *inputs, outputs = self._activations(weights, passed[-1].outputs[None] if passed else x)
        with torch.enable_grad():
            losses = losses_of(outputs.requires_grad_())
            gradient = torch.autograd.grad(losses.sum(), outputs)[0].contiguous()
        blocks: dict[str, Block] = {}
        for layer, before in zip(self.linear[::-1], inputs[::-1], strict=True):
            blocks[f"{layer}.bias"] = after = Dense(gradient)
            blocks[f"{layer}.weight"] = Factored(before, after, 1)
            if layer != self.linear[0] or passed:
                gradient = product(gradient, weights[f"{layer}.weight"])
            if layer != self.linear[0]:
                gradient = torch.ops.aten.threshold_backward.default(gradient, before, 0)
        if not passed:
            return losses.detach(), {}, blocks
        totals, earlier = backward(self.convolutions, passed, gradient, sums, examples)
        return losses.detach(), totals, blocks | earlier

    def _activations(self, weights: Mapping[str, Tensor], x: Tensor) -> list[Tensor]:
        """Each linear layer's input, and then the outputs: (seeds, batch, features) each."""
        values = [x.flatten(2)]
        for layer in self.linear:
            output = product(values[-1], weights[f"{layer}.weight"].mT)
            if (bias := weights.get(f"{layer}.bias")) is not None:
                output += bias[:, None]
            values.append(output if layer == self.linear[-1] else output.relu_())
        return values
