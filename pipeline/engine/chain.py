"""The passes of a plain ReLU net, written out: perhaps some `stages`, and then a perceptron.

For such small nets vmap and autograd cost as much as the arithmetic. The survey takes this path
only for a module of exactly this form, and only if it gives the general path's gradients.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import stages
from .blocks import Block, Dense, Factored
from .hooks import has_hooks
from .products import product


@dataclass(frozen=True)
class Chain:
    convolutions: tuple[stages.Stage, ...]
    linear: tuple[str, ...]

    @classmethod
    def of(cls, module: nn.Module) -> "Chain | None":
        """None unless the module is [stages,] [Flatten,] Linear, (ReLU, Linear)*."""
        if type(module).forward is not nn.Sequential.forward or has_hooks(module):
            return None
        # `named_children` would skip a layer that is used again.
        layers: list[Any] = list(module._modules.items())
        convolutions, used = stages.leading_stages(layers)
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
            x = stages.forward(stage, weights, x[0]).outputs[None]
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
        passed: list[stages.Passed] = []
        for stage in self.convolutions:
            passed.append(stages.forward(stage, weights, passed[-1].outputs if passed else x[0]))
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
        totals, earlier = stages.backward(self.convolutions, passed, gradient, sums, examples)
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
