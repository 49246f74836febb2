"""Any `nn.Module`, run for a stack of seeds at once.

Weights and buffers come as dictionaries of (seeds, ...) tensors, and data as (seeds, batch, ...).
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from .attributes import copy_module, load_tensors
from .capture import Call, LayerCapture, blocks_of_calls
from .fused import Chain
from .per_example import Block, Dense, Factored, product

Tensors = dict[str, Tensor]
# (examples, outputs) and the examples' labels, to (examples,) losses.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Traits:
    """What trial passes showed about a module. See `survey.py`."""

    shapes: dict[str, tuple[int, ...]]  # of the trainable tensors
    # Tensors used only as the weight or bias of a linear map, or only of a convolution.
    linear: frozenset[str] = frozenset()
    convolutional: frozenset[str] = frozenset()
    coupled: bool = False  # an example's output depends on the rest of its batch
    stochastic: bool = False  # training draws random numbers, as dropout does
    stackable: bool = False
    channels_last: bool = False
    # How per-example gradients are found: "batch" (from the training step's own pass), "vmap"
    # (a pass that maps over examples) or "loop".
    examples: str = "loop"
    chain: Chain | None = None  # its layers, if its passes can be written out
    activations: int = 0  # values that one example keeps for the backward pass
    gradient_size: int = 0  # values in one example's blocks
    output_shape: tuple[int, ...] | None = None  # of one example
    own: bool = False  # it is the user's, so it may do later what no trial showed
    # Why the module takes the plain path of `plain.py`, if it does.
    plain: str = ""
    # Why a step is not the optimizer's step on the mean of the examples' gradients, if it is not.
    departure: str = ""
    # The layers and attributes that every seed's module must have, if one module serves them all.
    outline: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def draws(self) -> bool:
        """Whether a pass may use the global random generators, which threads cannot share."""
        return self.stochastic or bool(self.plain)

    @property
    def size(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())


@dataclass(frozen=True)
class Gradients:
    """The result of a backward pass. `sums` are sums over the batch, not means."""

    losses: Tensor
    sums: Mapping[str, Tensor | Factored]
    examples: dict[str, Block] | None
    # The tensors that the pass did not reach. Their sums are zero, and optimizers skip them.
    unused: frozenset[str] = frozenset()

    def sum(self, name: str) -> Tensor:
        """(seeds, ...) in the parameter's shape."""
        value = self.sums[name]
        if isinstance(value, Factored):
            return product(value.inputs.mT, value.outputs.values).mT
        return value


class ExampleGradientsFailed(RuntimeError):
    """A step's pass over single examples raised its `__cause__`. The step itself can be taken."""

    def __init__(self, gradients: Gradients) -> None:
        super().__init__("The per-example gradients failed")
        self.gradients = gradients


def tensors_of(module: nn.Module) -> tuple[Tensors, Tensors]:
    """The trainable tensors, and the rest (buffers and frozen weights). Tied ones appear once."""
    parameters = dict(module.named_parameters())
    weights = {name: value.detach() for name, value in parameters.items() if value.requires_grad}
    others = parameters | dict(module.named_buffers())
    return weights, {name: value.detach() for name, value in others.items() if name not in weights}


class Network:
    """One module and its loss. It swaps the module's tensors, so each thread needs its own."""

    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        self.module, self.loss, self.traits = module, loss, traits
        self._calls: dict[Any, list[Call]] = {}
        self._training: bool | None = None
        tensors = module.state_dict(keep_vars=True).values()
        self._tied = len(set(map(id, tensors))) < len(tensors)

    def copy(self) -> "Network":
        """One for another thread. A module that has run may keep activations, so copy it before."""
        return Network(copy.deepcopy(self.module), self.loss, self.traits)

    def tensors_of(self, module: nn.Module, seed: int = 0) -> tuple[Tensors, Tensors]:
        """The weights and buffers that the passes need of one seed's module."""
        return tensors_of(module)

    def module_with(self, tensors: Tensors) -> nn.Module:
        """An ordinary module in evaluation mode, with a copy of one seed's tensors."""
        module = load_tensors(copy_module(self.module), tensors)
        module.train(False)
        return module

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        """(seeds, batch, outputs). Training may update `buffers`."""
        if (fused := self.traits.chain) and fused.takes(x) and not torch.is_grad_enabled():
            return fused.outputs(weights, x)
        self._set_mode(training)
        return _over_seeds(self._call, len(x))(weights | buffers, x)

    def differentiable_outputs(
        self, weights: Tensors, buffers: Tensors, x: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Leaves that hold the weights' values, and the outputs in evaluation mode."""
        leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
        return leaves, self.outputs(leaves, buffers, x, training=False)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(seeds, batch)"""
        return self.loss(outputs.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        """A training step's gradients. Asking for `examples` leaves `sums` as they are, exactly."""
        traits = self.traits
        if traits.examples != "batch":
            return self._in_two_passes(weights, buffers, x, y, examples)
        watched = traits.linear | traits.convolutional if examples else traits.linear
        losses, plain, blocks = self._backward(
            weights, buffers, x, y, watched, set(traits.convolutional)
        )
        plain = _with_zeros(plain, weights, traits.convolutional)
        linear = {name: _sum(blocks[name], traits.shapes[name]) for name in traits.linear}
        return Gradients(losses, plain | linear, self._ordered(blocks) if examples else None)

    def example_gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> dict[str, Block]:
        """Each trainable tensor's block, in training mode, for a module that is not coupled."""
        watched = self.traits.linear | self.traits.convolutional
        if self.traits.examples == "batch":
            return self._ordered(self._backward(weights, buffers, x, y, watched, set())[2])
        buffers = {name: value.clone() for name, value in buffers.items()}
        if self.traits.examples == "vmap":
            others = set(weights) - watched
            _, dense, blocks = self._backward(weights, buffers, x, y, watched, others, apart=True)
            for name in others - dense.keys():
                dense[name] = weights[name].new_zeros(*y.shape[:2], *self.traits.shapes[name])
        else:
            each = [
                self._step_gradients(
                    weights, {n: v.clone() for n, v in buffers.items()}, one_x, one_y
                )
                for one_x, one_y in zip(x.split(1, 1), y.split(1, 1), strict=True)
            ]
            dense = {name: torch.stack([one.sum(name) for one in each], 1) for name in weights}
            blocks = {}
        for name, value in dense.items():
            blocks[name] = Dense(value.reshape(*y.shape[:2], -1))
        return self._ordered(blocks)

    def survey(self, tensors: Tensors, watched: frozenset[str], x: Tensor) -> LayerCapture:
        """The calls that one seed makes on the batch `x`."""
        self._set_mode(True)
        tensors = {name: value.clone() for name, value in tensors.items()}
        with torch.no_grad(), LayerCapture({name: tensors[name] for name in watched}, None) as taps:
            self._call(tensors, x)
        return taps

    def _in_two_passes(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        if not examples:
            return self._step_gradients(weights, buffers, x, y)
        # The examples must meet the state that the step met, such as spectral_norm's vectors.
        before = {name: value.clone() for name, value in buffers.items()}
        gradients = self._step_gradients(weights, buffers, x, y)
        try:
            return replace(gradients, examples=self.example_gradients(weights, before, x, y))
        except Exception as error:
            raise ExampleGradientsFailed(gradients) from error

    def _step_gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> Gradients:
        losses, sums, _ = self._backward(weights, buffers, x, y, frozenset(), set(weights))
        unused = frozenset(weights.keys() - sums.keys())
        return Gradients(losses, _with_zeros(sums, weights, weights), None, unused)

    def _backward(
        self,
        weights: Tensors,
        buffers: Tensors,
        x: Tensor,
        y: Tensor,
        watched: frozenset[str],
        plain: set[str],
        apart: bool = False,
    ) -> tuple[Tensor, Tensors, dict[str, Block]]:
        """The losses, the gradients of the `plain` tensors, and the blocks of the `watched` ones.

        With `apart`, each example runs as a batch of one with its own view of the plain tensors,
        whose gradients are then (seeds, batch, ...). Plain tensors that go unused are left out.
        """
        if (fused := self.traits.chain) and fused.takes(x):
            examples = watched >= self.traits.convolutional
            return fused.backward(weights, x, partial(self.losses, y=y), bool(plain), examples)
        seeds, batch = x.shape[:2]
        shared = {name: value for name, value in (weights | buffers).items() if name not in plain}
        leaves = {name: value.detach() for name, value in weights.items() if name in plain}
        if apart:
            leaves = {n: v[:, None].expand(-1, batch, *v.shape[1:]) for n, v in leaves.items()}
        calls = self._calls_of(weights | buffers, watched, x)
        zero = torch.zeros((), dtype=next(iter(weights.values())).dtype, device=x.device)
        zeros = [
            zero.expand(seeds, batch, *call.output_shape[0 if apart else 1 :]) for call in calls
        ]
        variables = [value.requires_grad_() for value in (*leaves.values(), *zeros)]

        forward: Callable[..., Any] = partial(self._tapped, watched)
        if apart:
            forward = vmap(forward, in_dims=(None, 0, 0, 0), randomness="different")
            x = x[:, :, None]
        self._set_mode(True)
        with torch.enable_grad():
            outputs, inputs = _over_seeds(forward, seeds)(shared, leaves, zeros, x)
            losses = self.losses(outputs[:, :, 0] if apart else outputs, y)
            found = torch.autograd.grad(losses.sum(), variables, allow_unused=True)
        at_outputs = [
            torch.zeros_like(zero) if gradient is None else gradient
            for zero, gradient in zip(zeros, found[len(leaves) :], strict=True)
        ]
        blocks = blocks_of_calls(calls, [each.detach() for each in inputs], at_outputs)
        pairs = zip(leaves, found, strict=False)
        return losses.detach(), {name: each for name, each in pairs if each is not None}, blocks

    def _tapped(
        self, watched: frozenset[str], shared: Tensors, own: Tensors, zeros: list[Tensor], x: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        tensors = shared | own
        if not watched:
            return self._call(tensors, x), []
        with LayerCapture({name: tensors[name] for name in watched}, zeros) as taps:
            return self._call(tensors, x), taps.inputs

    def _call(self, tensors: Tensors, x: Tensor) -> Tensor:
        outputs = functional_call(self.module, tensors, (x,), tie_weights=self._tied)
        if len(x) == 1 and self.traits.output_shape is not None:
            return outputs.reshape(1, *self.traits.output_shape)  # `squeeze()` drops the batch
        return outputs

    def _calls_of(self, tensors: Tensors, watched: frozenset[str], x: Tensor) -> list[Call]:
        key = watched, x.shape[2:]
        if watched and key not in self._calls:
            first = {name: value[0] for name, value in tensors.items()}
            # The survey must not use up the random numbers of the pass that asked for it.
            with torch.random.fork_rng([x.device] if x.is_cuda else [], self.traits.stochastic):
                self._calls[key] = self.survey(first, watched, x[0, :1]).calls
        return self._calls.get(key, [])

    def _set_mode(self, training: bool) -> None:
        if training != self._training:
            self.module.train(training)
            self._training = training

    def _ordered(self, blocks: dict[str, Block]) -> dict[str, Block]:
        return {name: blocks[name] for name in self.traits.shapes}


def _over_seeds(function: Callable[..., Any], seeds: int) -> Callable[..., Any]:
    """`function` over the first axis. A single seed skips vmap, so any module can run."""
    if seeds > 1:
        return vmap(function)

    def alone(*arguments: Any) -> Any:
        result = function(*_map(lambda tensor: tensor.squeeze(0), arguments))
        return _map(lambda tensor: tensor[None], result)

    return alone


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: function(value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_map(function, branch) for branch in tree]
    return function(tree)


def _with_zeros(sums: Tensors, weights: Tensors, names: Iterable[str]) -> Tensors:
    return {name: sums[name] if name in sums else torch.zeros_like(weights[name]) for name in names}


def _sum(block: Block, shape: tuple[int, ...]) -> Tensor | Factored:
    """The batch's gradient of a linear map's tensor, still factored if its block is."""
    if isinstance(block, Factored):
        return block
    total = block.values.sum(1)
    return total.unflatten(1, shape[::-1]).mT if len(shape) == 2 else total.view(-1, *shape)
