"""The backends that find per-example gradients faster than a loop over the examples.

From the most general to the fastest: `MappedNetwork`, `CapturedNetwork` and `FusedPerceptron`. The
survey takes the fastest one that gives the loop's results.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from ...models.blocks import Dropout
from .arithmetic import Arithmetic
from .attributes import has_hooks
from .capture import Call, LayerCapture, blocks_of_calls
from .network import Gradients, Loss, Network, Tensors, Traits, or_zeros, over_seeds
from .per_example import Block, Dense, Factored
from .rng import GENERATOR_LOCK, kept_randomness

# Added to each captured call's output, so that autograd gives the gradient there.
_Zeros = list[Tensor]


class _CapturingNetwork(Network):
    """Makes the blocks of linear maps and convolutions from their calls. See `capture.py`."""

    loops_over_examples = False

    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        super().__init__(module, loss, traits)
        self._calls: dict[Any, list[Call]] = {}

    def _backward(
        self, tensors: Tensors, watched: frozenset[str], leaves: Tensors, x: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensors, dict[str, Block]]:
        """The losses, autograd's gradients at `leaves`, and the blocks of the `watched` tensors.

        `leaves` take the place of the `tensors` of their names.
        """
        calls = self._calls_of(tensors, watched, x)
        zero = next(iter(tensors.values())).new_zeros(())
        zeros = [zero.expand(*x.shape[:2], *self._example_shape(call)) for call in calls]
        leaves = {name: value.detach() for name, value in leaves.items()}
        variables = [value.requires_grad_() for value in (*leaves.values(), *zeros)]
        others = {name: value for name, value in tensors.items() if name not in leaves}
        forward = over_seeds(partial(self._capture, watched), len(x))
        self._set_mode(True)
        with torch.enable_grad():
            outputs, inputs = forward(others, leaves, zeros, x)
            losses = self.losses(outputs, y)
            found = torch.autograd.grad(losses.sum(), variables, allow_unused=True)
        gradients = or_zeros(found, variables)
        blocks = blocks_of_calls(calls, [v.detach() for v in inputs], gradients[len(leaves) :])
        return losses.detach(), dict(zip(leaves, gradients, strict=False)), blocks

    def _example_shape(self, call: Call) -> tuple[int, ...]:
        """One example's part of the call's output."""
        return call.output_shape[1:]

    def _capture(
        self, watched: frozenset[str], others: Tensors, leaves: Tensors, zeros: _Zeros, x: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """One seed's outputs, and the input of each call that uses a watched tensor."""
        tensors = others | leaves
        if not watched:
            return self._call(tensors, x), []
        with LayerCapture({name: tensors[name] for name in watched}, zeros) as capture:
            return self._call(tensors, x), capture.inputs

    def _calls_of(self, tensors: Tensors, watched: frozenset[str], x: Tensor) -> list[Call]:
        """The calls of a pass on one example, which are traced once."""
        key = watched, x.shape[2:]
        if watched and key not in self._calls:
            first = {k: value[0] for k, value in tensors.items() if k not in self.traits.masks}
            # The trace must not use up the random numbers of the pass that asked for it.
            with GENERATOR_LOCK, kept_randomness(x.device):
                self._calls[key] = self.trace(first, watched, x[0, :1]).calls
        return self._calls.get(key, [])


class MappedNetwork(_CapturingNetwork):
    """Per-example gradients from a second pass, in which vmap runs each example as a batch of one.

    Each example gets its own view of the tensors that no capture rule covers, such as GroupNorm's,
    so autograd's gradients at those views are (seeds, batch, ...).
    """

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        views = {
            name: value[:, None].expand(-1, x.shape[1], *value.shape[1:])
            for name, value in weights.items()
            if name not in self.traits.captured
        }
        _, rows, blocks = self._backward(weights | buffers, self.traits.captured, views, x, y)
        blocks |= {name: Dense(value.reshape(*y.shape[:2], -1)) for name, value in rows.items()}
        return {name: blocks[name] for name in self.traits.shapes}

    def _capture(
        self, watched: frozenset[str], others: Tensors, leaves: Tensors, zeros: _Zeros, x: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        axes = {name: 0 if name in self.traits.masks else None for name in others}, 0, 0, 0
        each = vmap(partial(super()._capture, watched), axes, randomness="different")
        outputs, inputs = each(others, leaves, zeros, x[:, None])
        return outputs[:, 0], inputs

    def _example_shape(self, call: Call) -> tuple[int, ...]:
        return call.output_shape


class CapturedNetwork(_CapturingNetwork):
    """One pass gives the step and its examples, if capture rules cover all the weights.

    A linear map's gradient is never multiplied out. A convolution's comes from autograd, which is
    faster than summing its block.
    """

    single_pass = True

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        traits = self.traits
        watched = traits.captured if examples else traits.linear
        kernels = {name: value for name, value in weights.items() if name in traits.convolutional}
        losses, sums, blocks = self._backward(weights | buffers, watched, kernels, x, y)
        linear = {name: _sum(blocks[name], traits.shapes[name]) for name in traits.linear}
        ordered = {name: blocks[name] for name in traits.shapes} if examples else None
        return Gradients(losses, sums | linear, ordered)

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        blocks = self._backward(weights | buffers, self.traits.captured, {}, x, y)[2]
        return {name: blocks[name] for name in self.traits.shapes}


class FusedPerceptron(CapturedNetwork):
    """The passes of a ReLU perceptron, written out as matrix products.

    For such small nets, vmap and autograd cost as much as the arithmetic. On one CPU core a whole
    pass is one call of compiled kernels. See `arithmetic.py`.
    """

    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        super().__init__(module, loss, traits)
        self._layers = perceptron_layers(module)
        # By linear layer, the name of the dropout mask on its ReLU's output.
        self._masks = dict(zip(self._layers, traits.masks, strict=False))

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        arithmetic = Arithmetic.on(x)
        if training:
            outputs = self._activations(arithmetic, weights, buffers, x)[-1]
        else:
            layers = [self._tensors_of(layer, weights) for layer in self._layers]
            outputs = arithmetic.evaluate(x.flatten(2), layers)
        arithmetic.finish()
        return outputs

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        arithmetic = Arithmetic.on(x)
        gradients = self.gradients_by(arithmetic, weights, buffers, x, y, examples)
        arithmetic.finish()
        return gradients

    def gradients_by(
        self,
        arithmetic: Arithmetic,
        weights: Tensors,
        masks: Tensors,
        x: Tensor,
        y: Tensor,
        examples: bool,
    ) -> Gradients:
        """`gradients`, once `arithmetic` has finished."""
        losses, blocks = self._passes(arithmetic, weights, masks, x, y)
        sums = {
            name: block if isinstance(block, Factored) else arithmetic.total(block.values)
            for name, block in blocks.items()
        }
        return Gradients(losses, sums, blocks if examples else None)

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        arithmetic = Arithmetic.on(x)
        blocks = self._passes(arithmetic, weights, buffers, x, y)[1]
        arithmetic.finish()
        return blocks

    def _passes(
        self, arithmetic: Arithmetic, weights: Tensors, masks: Tensors, x: Tensor, y: Tensor
    ) -> tuple[Tensor, dict[str, Block]]:
        """The losses and the blocks, by a forward and a backward pass."""
        *inputs, outputs = self._activations(arithmetic, weights, masks, x)
        losses, gradient = arithmetic.loss(self, outputs, y)
        blocks: dict[str, Block] = {}
        for place in reversed(range(len(inputs))):
            layer, before = self._layers[place], inputs[place]
            blocks[f"{layer}.bias"] = after = Dense(gradient)
            blocks[f"{layer}.weight"] = Factored(before, after, 1)
            if place:
                mask = masks[self._masks[self._layers[place - 1]]] if self._masks else None
                gradient = arithmetic.backward(gradient, weights[f"{layer}.weight"], before, mask)
        return losses, {name: blocks[name] for name in self.traits.shapes}

    def _activations(
        self, arithmetic: Arithmetic, weights: Tensors, masks: Tensors, x: Tensor
    ) -> list[Tensor]:
        """Each linear layer's input, and then the outputs: (seeds, batch, features) each."""
        values = [x.flatten(2)]
        for layer in self._layers:
            weight, bias = self._tensors_of(layer, weights)
            mask = masks[self._masks[layer]] if layer in self._masks else None
            relu = layer != self._layers[-1]
            values.append(arithmetic.forward(values[-1], weight, bias, relu, mask))
        return values

    @staticmethod
    def _tensors_of(layer: str, weights: Tensors) -> tuple[Tensor, Tensor | None]:
        return weights[f"{layer}.weight"], weights.get(f"{layer}.bias")


def perceptron_layers(module: nn.Module) -> list[str]:
    """The linear layers' names if the module is [Flatten,] Linear, (ReLU, Linear)*, or else [].

    Either every ReLU or none has a built-in dropout layer after it.
    """
    if type(module).forward is not nn.Sequential.forward or has_hooks(module):
        return []
    # `named_children` would skip a layer that is used again.
    names, kinds = list(module._modules), [_kind(layer) for layer in module._modules.values()]
    if kinds[:1] == [nn.Flatten]:
        del names[0], kinds[0]
    for hidden in (nn.ReLU, (nn.ReLU, Dropout)):
        if kinds == [nn.Linear, *[hidden, nn.Linear] * (len(kinds) // 2)]:
            return names[::2]
    return []


def _kind(layer: nn.Module | None) -> object:
    return tuple(map(type, layer)) if type(layer) is nn.Sequential else type(layer)


def _sum(block: Block, shape: tuple[int, ...]) -> Tensor | Factored:
    """The batch's gradient of a linear map's tensor, still factored if its block is."""
    if isinstance(block, Factored):
        return block
    total = block.values.sum(1)
    return total.unflatten(1, shape[::-1]).mT if len(shape) == 2 else total.view(-1, *shape)
