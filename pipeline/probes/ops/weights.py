"""A stack's weights as the norm measures need them: batch norms folded in, and spectral norms.

Folding a batch norm into the layer before it leaves the net's function in evaluation mode as it
was, and makes the net one of plain layers, for which the measures are defined.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...engine.hardware import pass_values
from ...engine.network import Tensors
from .eigen import eigvalsh
from .layers import Layer


@dataclass(frozen=True)
class Folded:
    """A stack's net without its batch norms. All tensors are (seeds, ...).

    parameters: the folded weights and biases. The bias of a layer with a batch norm is filed under
        the name of that norm's running mean.
    fixed: the module's other tensors. The module still runs its batch norms, and these values make
        each of them do nothing but subtract its running mean, which `tensors` sets to −bias.
    """

    layers: tuple[Layer, ...]
    parameters: Tensors
    fixed: Tensors

    def bias(self, layer: Layer) -> Tensor | None:
        """The layer's folded bias, (seeds, out), if it has one."""
        name = layer.bias if layer.norm is None else layer.norm.mean
        return None if name is None else self.parameters[name]

    def tensors(self, parameters: Tensors) -> Tensors:
        """What the module takes to compute the folded net at these `parameters`."""
        tensors = self.fixed | parameters
        means = [layer.norm.mean for layer in self.layers if layer.norm is not None]
        return tensors | {name: -tensors[name] for name in means}


def fold(layers: tuple[Layer, ...], weights: Tensors, buffers: Tensors) -> Folded:
    """W ← cW and b ← shift + c(b − mean), with c = scale/√(variance + eps) for each channel."""
    tensors = weights | buffers
    # A frozen layer is among the buffers, but is as much a part of the net as any other.
    plain = [name for each in layers if each.plain for name in (each.weight, each.bias) if name]
    names = [*plain, *weights, *(layer.weight for layer in layers)]
    parameters, fixed = {name: tensors[name] for name in names}, dict(buffers)
    for layer in layers:
        if (norm := layer.norm) is None:
            continue
        weight, mean = tensors[layer.weight], tensors[norm.mean]
        scale, shift, bias = (
            tensors[name] if name else default
            for name, default in ((norm.scale, 1), (norm.shift, 0), (layer.bias, 0))
        )
        factor = scale / (tensors[norm.variance] + norm.eps).sqrt()
        parameters[layer.weight] = weight * factor.view(*factor.shape, *[1] * (weight.dim() - 2))
        parameters[norm.mean] = shift + factor * (bias - mean)
        neutral = ((norm.scale, 1), (norm.shift, 0), (layer.bias, 0), (norm.variance, 1 - norm.eps))
        for name, value in neutral:
            if name is not None:
                parameters.pop(name, None)
                fixed[name] = torch.full_like(mean, value)
    return Folded(layers, parameters, {k: v for k, v in fixed.items() if k not in parameters})


def in_float64(tensors: Tensors) -> Tensors:
    return {k: v.double() if v.is_floating_point() else v for k, v in tensors.items()}


def joint_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of (seeds, ...) tensors as one vector, (seeds,) in float64."""
    squares = [each.reshape(len(each), -1).abs().double().square_().sum(1) for each in tensors]
    return torch.stack(squares).sum(0).sqrt()


def spectral_norm(matrices: Tensor) -> Tensor:
    """‖W‖₂ = √λ_max(WWᴴ) for (..., rows, columns) matrices, as (...). NaN if W is not finite.

    It uses the smaller of WWᴴ and WᴴW.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mH
    gram = matrices @ matrices.mH
    finite = gram.diagonal(0, -2, -1).sum(-1).isfinite()
    gram[~finite] = 0
    return eigvalsh(gram)[..., -1].sqrt().where(finite, math.nan)


def circular_norm(kernels: Tensor, layer: Layer) -> Tensor:
    """The operator norm of a convolution with stride 1 and circular padding (Sedghi et al. 2019).

        max_ω ‖Σ_p K_p · exp(2πi ω·p)‖₂,

    where K_p is the out × in matrix at the kernel's offset p, and ω runs over the frequencies of
    the layer's image. Takes float64 (seeds, out, in / groups, *kernel) and returns (seeds,).
    """
    offsets, frequencies = [], []
    for length, size, dilation in zip(kernels.shape[3:], layer.size, layer.dilation, strict=True):
        # Along an axis where the kernel has length 1, all frequencies give the same matrix.
        period = 1 if length == 1 else max(size, dilation * (length - 1) + 1)
        offsets.append(dilation * torch.arange(length, dtype=torch.float64))
        frequencies.append(torch.arange(period, dtype=torch.float64) / period)
    # A real kernel's matrices at opposite frequencies are conjugate.
    frequencies[-1] = frequencies[-1][frequencies[-1] <= 0.5]
    angles = 2 * math.pi * _grid(frequencies) @ _grid(offsets).T
    blocks = kernels.flatten(3).unflatten(1, (layer.groups, -1))
    # The whole transform would take frequencies × out × in values, so it is made in parts.
    count = max(1, pass_values(kernels.device) // (8 * blocks[..., 0].numel()))
    norms = []
    for part in angles.to(kernels.device).split(count):
        matrices = torch.complex(blocks @ part.cos().T, blocks @ part.sin().T).movedim(-1, 1)
        norms.append(spectral_norm(matrices).flatten(1))
    return torch.cat(norms, 1).amax(1)


def _grid(axes: list[Tensor]) -> Tensor:
    """All combinations of one value from each axis, (points, axes)."""
    return torch.cartesian_prod(*axes).view(-1, len(axes))
