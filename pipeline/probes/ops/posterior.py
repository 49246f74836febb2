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
from ...engine.state import in_layout

# The prior's scales come from a geometric grid, fixed in advance, which a union bound pays for.
GRID_SIZE = 1024
_LOG_SCALES = math.log(1e-5), math.log(1e2)
# The principal axes that a linear layer keeps, and the examples that they are found from.
_AXES, _AXIS_EXAMPLES = 192, 2000
# Drawing this many weights of linear layers costs less than the calls of a pass of their own.
_FEW_WEIGHTS = 2**14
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

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.shift, self.log_ratio, self.log_scale

    def draw(self, noise: Tensor) -> Tensor:
        """The tensor, from standard normal `noise` of its shape. Several draws may be stacked."""
        if self.axes is None:
            change = self.shift + self.log_ratio.exp() * noise
        else:
            along = self.shift + self.log_ratio.expm1() * (noise @ self.axes)
            change = noise + along @ self.axes.T
        return self.initial + self.log_scale.exp() * change


class DrawnChange(torch.autograd.Function):
    """What the posterior adds to a linear layer's (batch, outputs) at its initial weights.

    It takes standard normal `noise` of that shape, the layer's inputs, its axes, and the parameters
    of its weight and then of its bias, if any. Autograd would need thrice the operations.
    """

    @staticmethod
    def forward(context: Any, noise: Tensor, x: Tensor, axes: Tensor, *parameters: Any) -> Tensor:
        shift, log_ratio, log_scale, *bias = parameters
        scale, along = log_scale.exp(), x @ axes
        mean, variances = scale * shift, (log_ratio + log_scale).mul_(2).exp_()
        squares = along * along
        # The variance along the axes left over.
        rest = ((x * x).sum(1) - squares.sum(1)).clamp_(min=0).mul_(scale * scale)
        change, variance = along @ mean.T, (squares @ variances.T).add_(rest[:, None] + 1e-20)
        if bias:
            bias_scale = bias[2].exp()
            bias = [bias_scale, bias_scale * bias[0], (bias[1] + bias[2]).mul_(2).exp_()]
            change.add_(bias[1])
            variance.add_(bias[2])
        deviation = variance.sqrt_()
        context.save_for_backward(
            noise, x, axes, along, squares, rest, deviation, scale, mean, variances, *bias
        )
        return change.addcmul_(deviation, noise)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        noise, x, axes, along, squares, rest, deviation, scale, mean, variances, *bias = (
            context.saved_tensors
        )

        def of_tensor(at_mean: Tensor, at_variances: Tensor, *saved: Tensor) -> list[Tensor]:
            at_ratio = at_variances * saved[2]
            return [at_mean * saved[0], at_ratio, (at_mean * saved[1]).sum() + at_ratio.sum()]

        # The gradient at the outputs' mean, and twice that at their variance.
        first, second = gradients[0], (gradients[0] * noise).div_(deviation)
        by_example, at_x = second.sum(1), None
        found = of_tensor(first.T @ along, second.T @ squares, scale, mean, variances)
        found[2] += by_example @ rest
        if bias:
            found += of_tensor(first.sum(0), second.sum(0), *bias)
        if context.needs_input_grad[1]:
            at_rest = (by_example * (scale * scale))[:, None]
            at_along = (first @ mean).addcmul_((second @ variances).sub_(at_rest), along)
            at_x = (at_along @ axes.T).addcmul_(at_rest, x)
        return None, at_x, None, *found


class GaussianPosterior:
    """The stochastic network of a stack's one seed. It starts around the stack's weights.

    A linear layer that sees each example once gives Gaussian outputs, so those are drawn in place
    of its weights (Kingma et al. 2015). Each example then has a draw of its own.
    """

    def __init__(self, stack: Stack, initial: Tensors, batch: int) -> None:
        self._network, self._buffers, self._device = stack.network, stack.buffers, stack.device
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
        traits = stack.network.traits
        few = sum(initial[name].numel() for name in self._by_output) <= _FEW_WEIGHTS
        self.stacks_draws = few and traits.stackable and not traits.draws

    def parameter_groups(self) -> list[tuple[list[Tensor], float]]:
        """Each kind of parameter, with its rate for Adam."""
        return [
            ([getattr(each, part) for each in self._tensors.values()], rate)
            for part, rate in _RATES.items()
        ]

    @torch.no_grad()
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

    @torch.no_grad()
    def outputs_of_draws(self, x: Tensor) -> Tensor:
        """(draws, batch, outputs), with a draw for each batch of `x`.

        The draws are stacked as seeds are. There may be several only if it `stacks_draws`.
        """
        if len(x) == 1:
            return self.outputs(x[0])[None]
        weights = {name: self._drawn(name, len(x)) for name in self._tensors}
        buffers = {k: value.expand(len(x), *value.shape[1:]) for k, value in self._buffers.items()}
        return self._network.outputs(weights, buffers, x, training=False)

    def training_outputs(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor, float], None]]:
        """`outputs`, and a function that sets the parameters' gradients to those of loss + c·KL."""
        drawn, leaves, outputs = self._forward(x)
        parameters = [value for each in self._tensors.values() for value in each.parameters]

        def backward(loss: Tensor, c: float) -> None:
            variables = [*parameters, *(leaves[name] for name in drawn)]
            found = or_zeros(torch.autograd.grad(loss, variables, allow_unused=True), variables)
            for parameter, gradient in zip(parameters, found, strict=False):
                parameter.grad = gradient.contiguous()
            if drawn:  # the network cuts the graph at its weights, so the chain rule crosses it
                pairs = zip(found[len(parameters) :], drawn.values(), strict=True)
                torch.stack([(each.view_as(w) * w).sum() for each, w in pairs]).sum().backward()
            for each in self._tensors.values():
                shift, log_ratio = each.shift, each.log_ratio
                assert shift.grad is not None and log_ratio.grad is not None
                shift.grad.add_(shift.detach(), alpha=c)
                log_ratio.grad.add_((2 * log_ratio.detach()).exp_().sub_(1), alpha=c)

        return outputs, backward

    def _forward(self, x: Tensor) -> tuple[Tensors, Tensors, Tensor]:
        """The tensors that are drawn whole, the network's leaves, and the outputs."""
        whole = (name for name in self._tensors if name not in self._by_output)
        drawn = {name: self._drawn(name, 1)[0] for name in whole}
        weights = {name: drawn.get(name, each.initial) for name, each in self._tensors.items()}
        layers = {weights[name].data_ptr(): names for name, names in self._layers.items()}

        def noised(inputs: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
            tensors = [self._tensors[name] for name in layers.pop(weight.data_ptr(), ())]
            if not tensors:
                return outputs
            parameters = (value for each in tensors for value in each.parameters)
            with torch.autocast(inputs.device.type, enabled=False):
                noise, axes = self._normal(outputs.shape), tensors[0].axes
                return outputs + DrawnChange.apply(noise, inputs.float(), axes, *parameters)

        stacked = {name: value[None] for name, value in weights.items()}
        with _AfterLinear(noised):
            leaves, outputs = self._network.differentiable_outputs(stacked, self._buffers, x[None])
        assert not layers, "A linear layer was not called as in the trial pass."
        return drawn, leaves, outputs[0]

    def _drawn(self, name: str, draws: int) -> Tensor:
        each = self._tensors[name]
        values = each.draw(self._normal((draws, *each.initial.shape)))
        return in_layout(name, values, self._network.traits)

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self._device)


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
