"""The passes of a small convolutional net, such as the built-in `cnn`, as calls of kernels.

Through autograd, most of such a step goes to copying patches, to pooling, and to products with the
zeros that pooling leaves in a gradient. `kernels/convolutions.py` does without those.
"""

from collections import OrderedDict
from dataclasses import replace

from torch import Tensor, nn

from ...models.blocks import Dropout
from .arithmetic import Arithmetic, QueuedArithmetic
from .attributes import has_hooks
from .backends import CapturedNetwork, FusedPerceptron, perceptron_layers
from .kernels import convolutions
from .kernels.compiler import Queue, suits
from .kernels.convolutions import Images, LayerGradients, Pooled
from .network import Gradients, Loss, Tensors, Traits
from .per_example import Block, Dense, Factored, stays_factored

# In a larger net the products outweigh the rest, and oneDNN's suit the cache better.
_MOST_PARAMETERS = 2**20

Pair = tuple[int, int]


class FusedConvNet(CapturedNetwork):
    """Kernels take the passes on one CPU core. Anywhere else it is a `CapturedNetwork`."""

    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        super().__init__(module, loss, traits)
        self._pools, head = convnet_layers(module), _head(module)
        shapes = {name: traits.shapes[name] for name, _ in head.named_parameters()}
        # The name of the dropout mask on the flattened features, and those of the head.
        self._mask = f"{next(iter(head._modules))}.1.mask"
        masks = {name: mask for name, mask in traits.masks.items() if name != self._mask}
        self._head = FusedPerceptron(head, loss, replace(traits, shapes=shapes, masks=masks))
        self._first_linear = perceptron_layers(head)[0]

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        if not self.suits_kernels(x):
            return super().outputs(weights, buffers, x, training)
        features = self._convolve(queue := Queue(len(x)), weights, x)[1]
        queue.run()
        if training and self._mask in self.traits.masks:
            features *= buffers[self._mask]
        return self._head.outputs(weights, buffers, features, training)

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        if not self.suits_kernels(x):
            return super().gradients(weights, buffers, x, y, examples)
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
        """`gradients`, once `arithmetic` has finished. The inputs must suit the kernels."""
        assert isinstance(arithmetic, QueuedArithmetic)
        layers, features = self._convolve(queue := arithmetic.queue, weights, x)
        mask = masks[self._mask] if self._mask in self.traits.masks else None
        if mask is not None:
            arithmetic.finish()
            features = features * mask
        head = self._head.gradients_by(arithmetic, weights, masks, features, y, True)
        assert head.examples is not None
        sums, blocks = dict(head.sums), dict(head.examples)
        first = blocks[f"{self._first_linear}.weight"]
        assert isinstance(first, Factored)
        weight = weights[f"{self._first_linear}.weight"]
        flat = arithmetic.backward(first.outputs.values, weight, first.inputs, mask)

        last = next(reversed(layers.values())).outputs
        gradient = Images.of(queue, flat.view(last.values.shape))
        for place, (name, layer) in reversed(list(enumerate(layers.items()))):
            factored = examples and _is_factored(layer)
            dense, convolved = examples and not factored, place > 0 or factored
            each = convolutions.gradients(queue, layer, gradient, dense, convolved)
            sums[f"{name}.weight"] = each.weight_sum
            sums[f"{name}.bias"] = arithmetic.total(each.bias)
            if examples:
                blocks[f"{name}.weight"] = _weight_block(queue, layer, each)
                blocks[f"{name}.bias"] = Dense(each.bias)
            if place > 0 and each.convolved is not None:
                gradient = convolutions.backward(queue, each.convolved, weights[f"{name}.weight"])
        ordered = {name: blocks[name] for name in self.traits.shapes} if examples else None
        return Gradients(head.losses, sums, ordered)

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        if not self.suits_kernels(x):
            return super()._blocks(weights, buffers, x, y)
        blocks = self.gradients(weights, buffers, x, y, examples=True).examples
        assert blocks is not None
        return blocks

    def suits_kernels(self, x: Tensor) -> bool:
        """They halve every side that is longer than 1."""
        if not (suits(x) and x.dim() == 5):
            return False
        rows, columns = x.shape[3:]
        for pool in self._pools.values():
            if pool != (min(rows, 2), min(columns, 2)):
                return False
            rows, columns = rows // pool[0], columns // pool[1]
        return True

    def _convolve(
        self, queue: Queue, weights: Tensors, x: Tensor
    ) -> tuple[dict[str, Pooled], Tensor]:
        """The layers by name, and the last one's (seeds, batch, features)."""
        images, layers = Images.of(queue, x), {}
        for name in self._pools:
            weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
            layers[name] = convolutions.forward(queue, images, weight, bias)
            images = layers[name].outputs
        return layers, images.flattened(queue, channels_last=False)


def _is_factored(layer: Pooled) -> bool:
    inputs = layer.inputs
    return stays_factored(9 * inputs.channels, layer.outputs.channels, inputs.rows * inputs.columns)


def _weight_block(queue: Queue, layer: Pooled, found: LayerGradients) -> Block:
    if found.weight is not None:
        return Dense(found.weight)
    assert found.convolved is not None
    inputs, outputs = layer.inputs, found.convolved.flattened(queue, channels_last=True)
    by_position = Dense(outputs.view(queue.seeds, -1, layer.outputs.channels))
    return Factored(inputs.patches(queue), by_position, inputs.rows * inputs.columns)


def convnet_layers(module: nn.Module) -> dict[str, Pair]:
    """If the module is (Conv2d, [MaxPool2d,] ReLU)+ and a perceptron, each convolution's pool.

    The convolutions must be 3×3 and keep their images' size. For any other module it is empty.
    """
    if type(module).forward is not nn.Sequential.forward or has_hooks(module):
        return {}
    head, parameters = _head(module), list(module.parameters())
    shared = len(parameters) < len(list(module.named_parameters(remove_duplicate=False)))
    small = sum(map(Tensor.numel, parameters)) <= _MOST_PARAMETERS
    if shared or not (small and perceptron_layers(head)):
        return {}
    layers, pools = list(module._modules.items())[: -len(head)], {}
    while layers:
        name, convolution = layers.pop(0)
        pools[name] = (1, 1)
        if layers and (pool := _pool(layers[0][1])):
            pools[name] = pool
            del layers[0]
        if not (_is_plain(convolution) and layers and type(layers.pop(0)[1]) is nn.ReLU):
            return {}
    return pools


def _head(module: nn.Module) -> nn.Sequential:
    """The layers from the first `Flatten` of whole examples on, under their own names.

    A built-in dropout layer that comes with that `Flatten` is left out.
    """
    layers = OrderedDict[str, nn.Module]()
    for name, layer in module._modules.items():
        if not layers and type(layer) is nn.Sequential and list(map(type, layer))[1:] == [Dropout]:
            layer = layer[0]
        flattens = type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)
        if layer is not None and (layers or flattens):
            layers[name] = layer
    return nn.Sequential(layers)


def _is_plain(layer: nn.Module | None) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and layer.bias is not None
    )


def _pool(layer: nn.Module | None) -> Pair | None:
    """The window of a max-pool whose windows tile its image."""
    if type(layer) is not nn.MaxPool2d or layer.stride != layer.kernel_size:
        return None
    if (layer.padding, layer.dilation, layer.ceil_mode) != (0, 1, False):
        return None
    size = layer.kernel_size
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
