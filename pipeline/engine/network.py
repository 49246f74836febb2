"""Any `nn.Module`, run for a stack of seeds at once.

Weights and buffers come as dictionaries of (seeds, ...) tensors, and data as (seeds, batch, ...).
`Network` is the interface and the most general backend. Its subclasses in `backends.py` are faster
for the modules that allow them, and `survey.py` picks one, once for each module.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from .attributes import copy_module, load_tensors
from .capture import LayerCapture
from .per_example import Block, Dense, Factored, product

Tensors = dict[str, Tensor]
# (examples, outputs) and the examples' labels, to (examples,) losses.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Mask:
    """What a built-in dropout layer needs drawn for each example."""

    shape: torch.Size
    rate: float


@dataclass(frozen=True)
class Traits:
    """What trial passes showed about a module. See `survey.py`."""

    shapes: dict[str, tuple[int, ...]]  # of the trainable tensors
    # Tensors used only as the weight or bias of a linear map or a layer norm, or of a convolution.
    linear: frozenset[str] = frozenset()
    convolutional: frozenset[str] = frozenset()
    coupled: bool = False  # an example's output depends on the rest of its batch
    stochastic: bool = False  # training draws random numbers, as dropout does
    # In call order, by their buffers' names. A training pass gets the masks among its `buffers`, as
    # (seeds, batch, ...), and so built-in dropout does not make a module `stochastic`.
    masks: dict[str, Mask] = field(default_factory=dict)
    stackable: bool = False  # vmap over seeds gives each seed's own gradients
    # That holds only in the contiguous layout, and it runs faster channels-last, a seed at a time.
    stackable_if_contiguous: bool = False
    channels_last: bool = False  # its convolutions' weights are kept in that memory layout
    activations: int = 0  # values that one example keeps for the backward pass
    gradient_size: int = 0  # values in one example's blocks
    output_shape: tuple[int, ...] | None = None  # of one example
    custom: bool = False  # it is the user's, so it may do later what no trial showed
    # Why the module takes the plain path of `plain.py`, if it does.
    plain: str = ""
    # Why a step is not the optimizer's step on the mean of the examples' gradients, if it is not.
    departure: str = ""
    # The layers and attributes that every seed's module must have, if one module serves them all.
    outline: dict[str, str] = field(default_factory=dict, repr=False)
    # By faster way, such as "stacked seeds", why the survey refused it.
    refused: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def captured(self) -> frozenset[str]:
        """The tensors whose per-example gradients follow from their calls. See `capture.py`."""
        return self.linear | self.convolutional

    @property
    def mappable(self) -> bool:
        """Whether vmap over seeds can run it, which shows that no branch depends on the data."""
        return self.stackable or self.stackable_if_contiguous

    @property
    def draws(self) -> bool:
        """Whether a pass may use the global random generators, which threads cannot share."""
        return self.stochastic or bool(self.plain)

    @property
    def size(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())


@dataclass(frozen=True)
class Gradients:
    """The result of a backward pass."""

    losses: Tensor  # (seeds, batch)
    sums: Mapping[str, Tensor | Factored]  # over the batch, not means
    examples: dict[str, Block] | None  # the per-example gradients, if they were asked for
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
    """One module and its loss. It swaps the module's tensors, so each thread needs a `copy`.

    This backend calls the module functionally, and finds per-example gradients by a backward pass
    for each example.
    """

    # Whether per-example gradients take a pass for each example, which is slow.
    loops_over_examples: ClassVar[bool] = True
    # Whether they come from the training step's own pass.
    single_pass: ClassVar[bool] = False

    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        self.module, self.loss, self.traits = module, loss, traits
        self._training: bool | None = None
        tensors = module.state_dict(keep_vars=True).values()
        self._tied = len(set(map(id, tensors))) < len(tensors)

    def copy(self) -> "Network":
        """One for another thread. A module that has run may keep activations, so copy it before."""
        return type(self)(copy.deepcopy(self.module), self.loss, self.traits)

    def tensors_of(self, module: nn.Module, seed: int = 0) -> tuple[Tensors, Tensors]:
        """The weights and buffers that the passes need of one seed's module."""
        return tensors_of(module)

    def module_with(self, tensors: Tensors) -> nn.Module:
        """An ordinary module in evaluation mode, with a copy of one seed's tensors."""
        module = load_tensors(copy_module(self.module), tensors)
        module.train(False)
        return module

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        """(seeds, batch, outputs), not to be differentiated. Training may update `buffers`."""
        return self._forward(weights | buffers, x, training)

    def differentiable_outputs(
        self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool = False
    ) -> tuple[Tensors, Tensor]:
        """Autograd leaves that hold the weights' values, and the outputs as a function of them."""
        leaves = {name: value.detach().requires_grad_() for name, value in weights.items()}
        return leaves, self._forward(leaves | buffers, x, training)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """(seeds, batch)"""
        return self.loss(outputs.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        """A training step's gradients. Asking for `examples` leaves `sums` as they are, exactly."""
        if not examples:
            return self._step_gradients(weights, buffers, x, y)
        # The examples must see the buffers as they were before the step, which may move them.
        before = cloned(buffers)
        gradients = self._step_gradients(weights, buffers, x, y)
        try:
            return replace(gradients, examples=self._blocks(weights, before, x, y))
        except Exception as error:
            raise ExampleGradientsFailed(gradients) from error

    def example_gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> dict[str, Block]:
        """Each trainable tensor's block, in training mode, for a module that is not coupled.

        `buffers` are left as they are.
        """
        return self._blocks(weights, cloned(buffers), x, y)

    def trace(
        self, tensors: Tensors, watched: frozenset[str], x: Tensor, training: bool = True
    ) -> LayerCapture:
        """How one seed's pass on `x` (batch, ...) uses the `watched` tensors."""
        self._set_mode(training)
        tensors = cloned(tensors)
        with torch.no_grad(), LayerCapture({name: tensors[name] for name in watched}) as capture:
            self._call(tensors, x)
        return capture

    @torch.enable_grad()
    def _step_gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> Gradients:
        """The step's gradients without those of the examples. It may update `buffers`."""
        leaves, outputs = self.differentiable_outputs(weights, buffers, x, training=True)
        losses = self.losses(outputs, y)
        found = torch.autograd.grad(losses.sum(), list(leaves.values()), allow_unused=True)
        unused = frozenset(name for name, each in zip(leaves, found, strict=True) if each is None)
        sums = dict(zip(leaves, or_zeros(found, leaves.values()), strict=True))
        return Gradients(losses.detach(), sums, None, unused)

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        """`example_gradients`, but it may update `buffers`."""
        each = []
        for place, pair in enumerate(zip(x.split(1, 1), y.split(1, 1), strict=True)):
            masks = {name: buffers[name][:, place, None] for name in self.traits.masks}
            each.append(self._step_gradients(weights, cloned(buffers | masks), *pair))
        rows = {name: torch.stack([one.sum(name) for one in each], 1) for name in weights}
        return {name: Dense(rows[name].reshape(*y.shape[:2], -1)) for name in self.traits.shapes}

    def _forward(self, tensors: Tensors, x: Tensor, training: bool) -> Tensor:
        self._set_mode(training)
        return over_seeds(self._call, len(x))(tensors, x)

    def _call(self, tensors: Tensors, x: Tensor) -> Tensor:
        """The module with one seed's tensors, on (batch, ...)."""
        outputs = functional_call(self.module, tensors, (x,), tie_weights=self._tied)
        if len(x) == 1 and self.traits.output_shape is not None:
            return outputs.reshape(1, *self.traits.output_shape)  # `squeeze()` drops the batch
        return outputs

    def _set_mode(self, training: bool) -> None:
        if training != self._training:
            self.module.train(training)
            self._training = training


def cloned(tensors: Tensors) -> Tensors:
    return {name: value.clone() for name, value in tensors.items()}


def or_zeros(gradients: Iterable[Tensor | None], variables: Iterable[Tensor]) -> list[Tensor]:
    """Autograd's `gradients`, with zeros for the variables that the pass did not reach."""
    pairs = zip(gradients, variables, strict=True)
    return [torch.zeros_like(variable) if each is None else each for each, variable in pairs]


def over_seeds(function: Callable[..., Any], seeds: int) -> Callable[..., Any]:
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
