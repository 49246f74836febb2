"""The plain path: a user's module as its constructor built it, with an ordinary `backward()`.

It takes one seed and one example at a time, so it is slow. In return it runs whatever PyTorch
runs, such as gradient hooks, checkpointed blocks, TorchScript and layers that count their steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..support.errors import UserError
from .attributes import ATTRIBUTE, Attribute, attributes_of, drop_parameter_hooks, load_tensors
from .network import Gradients, Loss, Network, Tensors, Traits, tensors_of
from .per_example import Block, Dense

# The buffer that tells a pass which seed's module to use.
_SEED = f"{ATTRIBUTE}(seed)"


@dataclass(frozen=True)
class Blueprint:
    """How to make the module and call it. `build` gives a seed's module, on the device."""

    build: Callable[[int], nn.Module]
    # The attributes that are kept among each seed's buffers, and so reach checkpoints and records.
    stored: tuple[str, ...] = ()
    # Whether seeds' modules differ in more than their tensors and stored attributes.
    by_seed: bool = False
    # Whether a batch of one example fails, as after `squeeze()`, and is passed twice over instead.
    doubles: bool = False
    # Whether the forward pass takes gradients itself, even in evaluation.
    differentiates: bool = False


@dataclass
class _Instance:
    """The module that was built for `seed`."""

    seed: int
    module: nn.Module
    attributes: dict[str, Attribute]


class PlainNetwork(Network):
    """Each pass copies a seed's tensors into a module. Only a training step copies them back."""

    def __init__(self, blueprint: Blueprint, loss: Loss, traits: Traits, module: nn.Module) -> None:
        """`module` is seed 0's, for others to look at. The passes build their own."""
        super().__init__(module, loss, traits)
        self.blueprint = blueprint
        # The module for steps (False), and one without gradient hooks (True) for second
        # derivatives, which must be those of the loss itself.
        self._instances: dict[bool, _Instance] = {}

    def copy(self) -> "PlainNetwork":
        return PlainNetwork(self.blueprint, self.loss, self.traits, self.module)

    def tensors_of(self, module: nn.Module, seed: int = 0) -> tuple[Tensors, Tensors]:
        weights, buffers = tensors_of(module)
        buffers |= self._stored(attributes_of(module))
        if self.blueprint.by_seed:
            buffers[_SEED] = torch.tensor(seed)
        device = next(iter(weights.values())).device
        return weights, {name: value.to(device) for name, value in buffers.items()}

    def module_with(self, tensors: Tensors) -> nn.Module:
        module = load_tensors(self.blueprint.build(int(tensors.get(_SEED, 0))), tensors)
        module.train(False)  # a user's own `train` often forgets to return the module
        return module

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        module = self._loaded(weights, buffers, training).module
        with torch.set_grad_enabled(self.blueprint.differentiates):
            outputs = self._run(module, x[0])
        return outputs.detach()[None].clone()  # it may be a view of a weight

    def differentiable_outputs(
        self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool = False
    ) -> tuple[Tensors, Tensor]:
        module = self._loaded(weights, buffers, training, hookless=True).module
        leaves = dict(module.named_parameters())
        return {name: leaves[name] for name in weights}, self._run(module, x[0])[None]

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        rows = {name: v.new_zeros(1, x.shape[1], v[0].numel()) for name, v in weights.items()}
        for place, (one_x, one_y) in enumerate(zip(x[0].split(1), y[0].split(1), strict=True)):
            module = self._loaded(weights, buffers, True).module
            for name, gradient in self._mean_gradient(module, one_x, one_y)[1].items():
                rows[name][0, place] = gradient.flatten()
        return {name: Dense(values) for name, values in rows.items()}

    def _step_gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> Gradients:
        instance = self._loaded(weights, buffers, True)
        losses, means = self._mean_gradient(instance.module, x[0], y[0])
        trainable, fixed = tensors_of(instance.module)
        if changed := sorted(trainable.keys() ^ weights.keys()):
            raise UserError(
                f"The model froze, unfroze, added or removed the parameter {changed[0]} during "
                "training. Keep its trainable parameters fixed, and use detach() to hold one back."
            )
        kept = weights | buffers
        for name, value in (trainable | fixed | self._stored(instance.attributes)).items():
            if name in kept and value.shape == kept[name].shape[1:]:
                kept[name][0].copy_(value)
        sums = {
            name: means[name][None] * len(losses) if name in means else torch.zeros_like(weight)
            for name, weight in weights.items()
        }
        return Gradients(losses[None], sums, None, frozenset(weights.keys() - means.keys()))

    @torch.enable_grad()
    def _mean_gradient(self, module: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensors]:
        """The examples' losses, and the gradient of their mean for each tensor that has one."""
        module.zero_grad()
        losses = self.loss(self._run(module, x), y)
        losses.mean().backward()
        named = module.named_parameters()
        return losses.detach(), {n: p.grad.to_dense() for n, p in named if p.grad is not None}

    def _run(self, module: nn.Module, x: Tensor) -> Tensor:
        # A step on one example must fail as it would plainly, if the batch's examples interact.
        if len(x) == 1 and self.blueprint.doubles and not (module.training and self.traits.coupled):
            return module(torch.cat([x, x]))[:1]
        return module(x.clone())  # a batch is used more than once, and the module may change it

    def _loaded(
        self, weights: Tensors, buffers: Tensors, training: bool, hookless: bool = False
    ) -> _Instance:
        """The module of the stack's one seed, holding its tensors, in their precision."""
        tensors = {name: value[0] for name, value in (weights | buffers).items()}
        seed, instance = int(tensors.get(_SEED, 0)), self._instances.get(hookless)
        if instance is None or instance.seed != seed:
            module = self.blueprint.build(seed)
            instance = self._instances[hookless] = _Instance(seed, module, attributes_of(module))
            module.train(training)
            if hookless:
                drop_parameter_hooks(module)
        module, dtype = instance.module, tensors[first := next(iter(self.traits.shapes))].dtype
        if next(p for name, p in module.named_parameters() if name == first).dtype != dtype:
            module.to(dtype)
        if module.training != training:
            module.train(training)
        load_tensors(module, tensors, instance.attributes)
        return instance

    def _stored(self, attributes: dict[str, Attribute]) -> Tensors:
        paths = [path for path in self.blueprint.stored if path in attributes]
        found = {ATTRIBUTE + path: attributes[path].as_tensor() for path in paths}
        return {name: value for name, value in found.items() if value is not None}
