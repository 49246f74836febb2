"""Batch norm folded into the layer before it, which leaves the net's function as it was."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.network import Tensors
from .layers import Layer


@dataclass(frozen=True)
class Folded:
    """A stack's net without its batch norms. All tensors are (seeds, ...).

    `parameters` are its weights and biases. The module still runs its batch norms, so `fixed` makes
    each add a bias and do nothing else: that bias is filed under the name of the running mean.
    """

    layers: tuple[Layer, ...]
    parameters: Tensors
    fixed: Tensors

    def bias(self, layer: Layer) -> Tensor | None:
        name = layer.bias if layer.norm is None else layer.norm.mean
        return None if name is None else self.parameters[name]

    def tensors(self, parameters: Tensors | None = None) -> Tensors:
        """What the module takes to compute the folded net, at its own or other parameters."""
        tensors = self.fixed | (parameters or self.parameters)
        means = [layer.norm.mean for layer in self.layers if layer.norm is not None]
        return tensors | {name: -tensors[name] for name in means}


def fold(layers: tuple[Layer, ...], weights: Tensors, buffers: Tensors) -> Folded:
    """W ← cW and b ← shift + c(b − mean), with c = scale/√(variance + eps) for each channel."""
    tensors = weights | buffers
    # A frozen layer is among the buffers, but is as much a part of the net as any other.
    names = [name for layer in layers for name in (layer.weight, layer.bias) if name]
    parameters, fixed = {name: tensors[name] for name in names} | weights, dict(buffers)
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
