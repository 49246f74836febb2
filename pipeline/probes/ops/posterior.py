"""A stochastic network for a PAC-Bayes bound: Gaussian weights, and their KL divergence.

Each trainable tensor has the prior N(w₀, s²I) around its initial value, with a scale s of its own.
The posterior is kept in units of that prior, so that its KL does not depend on s:

    w = w₀ + s·(shift + exp(log_ratio)·ε),  KL = ½ Σ (shift² + exp(2·log_ratio) − 1 − 2·log_ratio)

For a linear layer, `shift` and `log_ratio` act along the principal axes of the layer's inputs, and
the posterior equals the prior along the axes left over. The prior looks the same in any basis, so
this costs nothing, and only the few axes along which inputs vary need a small variance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...engine.network import Tensors, or_zeros
from ...engine.rng import torch_seed
from ...engine.stack import Stack

# The prior's scales come from a geometric grid, fixed in advance, which a union bound pays for.
GRID_SIZE = 1024
_LOG_SCALES = math.log(1e-5), math.log(1e2)
# The principal axes that a linear layer keeps, and the examples that they are found from.
_AXES, _AXIS_EXAMPLES = 192, 2000
_RATES = {"shift": 0.05, "log_ratio": 0.02, "log_scale": 0.03}


@dataclass
class _Gaussian:
    """One tensor's prior and posterior. `axes` is (inputs, axes), with orthonormal columns."""

    initial: Tensor
    axes: Tensor | None
    shift: Tensor
    log_ratio: Tensor
    log_scale: Tensor

    @classmethod
    def around(cls, final: Tensor, initial: Tensor, axes: Tensor | None) -> "_Gaussian":
        change = final - initial if axes is None else (final - initial) @ axes
        scale = change.square().mean().sqrt().clamp(min=1e-3)
        values = change / scale, torch.full_like(change, -1.0), scale.log()
        return cls(initial, axes, *(value.contiguous().requires_grad_() for value in values))

    def mean(self) -> Tensor:
        shift = self.shift if self.axes is None else self.shift @ self.axes.T
        return self.initial + self.log_scale.exp() * shift

    def draw(self, noise: Tensor) -> Tensor:
        """The tensor, from standard normal `noise` of its shape."""
        if self.axes is None:
            change = self.shift + self.log_ratio.exp() * noise
        else:
            along = self.shift + self.log_ratio.expm1() * (noise @ self.axes)
            change = noise + along @ self.axes.T
        return self.initial + self.log_scale.exp() * change

    def output_variance(self, inputs: Tensor) -> Tensor:
        """What it adds to the variance of its linear layer's (batch, outputs)."""
        variance = (2 * (self.log_scale + self.log_ratio)).exp()
        if self.initial.dim() == 1:
            return variance
        if self.axes is None:
            return inputs.square() @ variance.T
        along = (inputs @ self.axes).square()
        rest = (inputs.square().sum(1, keepdim=True) - along.sum(1, keepdim=True)).clamp(min=0)
        return along @ variance.T + rest * (2 * self.log_scale).exp()


class GaussianPosterior:
    """The stochastic network of a stack's one seed. It starts around the stack's weights.

    A linear layer that sees each example once gives Gaussian outputs, so those are drawn in place
    of its weights (Kingma et al. 2015). Each example then has a draw of its own.
    """

    def __init__(self, stack: Stack, initial: Tensors, batch: int) -> None:
        self._network, self._buffers = stack.network, stack.buffers
        self.generator = torch.Generator(stack.device)
        self.generator.manual_seed(torch_seed("posterior", stack.seeds[0]))
        self._layers, inputs = _single_linear_layers(stack, batch)
        axes = {name: _principal_axes(values) for name, values in inputs.items()}
        self._tensors = {
            name: _Gaussian.around(final[0], initial[name][0], axes.get(name))
            for name, final in stack.weights.items()
        }
        self._by_output = {name for names in self._layers.values() for name in names}
        # Whether every tensor is of such a layer, so that a batch's examples share no draw.
        self.is_perceptron = self._by_output == self._tensors.keys()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For Adam."""
        return [
            {"params": [getattr(each, part) for each in self._tensors.values()], "lr": rate}
            for part, rate in _RATES.items()
        ]

    def kl(self, dtype: torch.dtype = torch.float32) -> Tensor:
        shift, log_ratio = (
            torch.cat([getattr(each, part).flatten() for each in self._tensors.values()]).to(dtype)
            for part in ("shift", "log_ratio")
        )
        return (shift.square() + (2 * log_ratio).expm1() - 2 * log_ratio).sum() / 2

    @torch.no_grad()
    def round_prior(self) -> None:
        """Move each scale to the grid. The posterior moves with it, so the KL stays as it is."""
        lowest, highest = _LOG_SCALES
        spacing = (highest - lowest) / (GRID_SIZE - 1)
        for each in self._tensors.values():
            place = ((each.log_scale - lowest) / spacing).round().clamp(0, GRID_SIZE - 1)
            each.log_scale.copy_(lowest + spacing * place)

    def outputs(self, x: Tensor) -> Tensor:
        """(batch, outputs) of one draw, or of a draw for each example if it `is_perceptron`."""
        return self._forward(x)[2]

    def training_outputs(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        """`outputs`, and a function that sets the parameters' gradients to those of a loss."""
        weights, leaves, outputs = self._forward(x)
        parameters = [each for group in self.parameter_groups() for each in group["params"]]

        def backward(loss: Tensor) -> None:
            # The network cuts the graph at its weights, so the chain rule is applied across it.
            variables = [*parameters, *(leaves[name] for name in weights)]
            found = or_zeros(torch.autograd.grad(loss, variables, allow_unused=True), variables)
            for parameter, gradient in zip(parameters, found, strict=False):
                parameter.grad = gradient.contiguous()
            at_weights = zip(found[len(parameters) :], weights.values(), strict=True)
            torch.autograd.backward(
                list(weights.values()), [each.view_as(weight) for each, weight in at_weights]
            )

        return outputs, backward

    def _forward(self, x: Tensor) -> tuple[Tensors, Tensors, Tensor]:
        weights = {
            name: each.mean() if name in self._by_output else each.draw(self._normal(each.initial))
            for name, each in self._tensors.items()
        }
        layers = {weights[name].data_ptr(): names for name, names in self._layers.items()}

        def noised(inputs: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
            names = layers.pop(weight.data_ptr(), ())
            if not names:
                return outputs
            variance = sum(self._tensors[name].output_variance(inputs) for name in names)
            return outputs + torch.sqrt(variance + outputs.new_tensor(1e-20)) * self._normal(
                outputs
            )

        stacked = {name: value[None] for name, value in weights.items()}
        with _AfterLinear(noised):
            leaves, outputs = self._network.differentiable_outputs(stacked, self._buffers, x[None])
        assert not layers, "A linear layer was not called as in the trial pass."
        return weights, leaves, outputs[0]

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, device=like.device)


class _AfterLinear(TorchFunctionMode):
    """Passes each linear map's inputs, weight and outputs to a function that gives new outputs."""

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if func is not functional.linear:
            return outputs
        named = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
        return self._function(named["input"], named["weight"], outputs)


@torch.no_grad()
def _single_linear_layers(stack: Stack, batch: int) -> tuple[dict[str, list[str]], Tensors]:
    """The linear layers that are called once, on one vector of each example, in evaluation mode.

    By the name of each one's weight: the tensors that only this call uses, and (examples, features)
    inputs that it gets from the training set.
    """
    linear = frozenset() if stack.network.traits.plain else stack.network.traits.linear
    if not linear:
        return {}, {}
    tensors = {name: value[0] for name, value in (stack.weights | stack.buffers).items()}
    passes = []
    for x in stack.samples.train.part(slice(_AXIS_EXAMPLES)).inputs()[0].split(batch):
        capture = stack.network.trace(tensors, linear, x, training=False)
        uses = [name for call in capture.calls for name in (call.weight, call.bias)]
        once = {name for name in linear if uses.count(name) == 1} - capture.other_uses
        passes.append(
            {
                call.weight: ([name for name in (call.weight, call.bias) if name in once], inputs)
                for call, inputs in zip(capture.calls, capture.inputs, strict=True)
                if call.weight in once and call.geometry is None and inputs.shape[:-1] == (len(x),)
            }
        )
    names = [name for name in passes[0] if all(name in each for each in passes)]
    inputs = {name: torch.cat([each[name][1] for each in passes]) for name in names}
    return {name: passes[0][name][0] for name in names}, inputs


def _principal_axes(inputs: Tensor) -> Tensor:
    """(features, axes): the leading right singular vectors of (examples, features)."""
    return torch.linalg.svd(inputs.double(), full_matrices=False).Vh[:_AXES].T.float().contiguous()
