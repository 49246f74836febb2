"""Trial passes that find the fastest correct way to run a module."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from .fused import Chain
from .hardware import numerics
from .network import Gradients, Loss, Network, Tensors, Traits, tensors_of
from .rng import generator_states, seed_generators
from .state import in_layout


def survey(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Traits:
    """The traits of `module`, from a few examples (batch, ...). The module is left as it was."""
    with warnings.catch_warnings(), numerics(x.device, module, exact=True):
        warnings.simplefilter("ignore")
        return _Trial(copy.deepcopy(module), loss, x, y).traits()


def without_zeros(weights: Tensors) -> Tensors:
    """Tensors that start at zero, such as a last layer or a gate, would hide what lies before."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: value
        if value.any()
        else 0.1 * torch.randn(value.shape, generator=generator).to(value)
        for name, value in weights.items()
    }


def stacked(
    weights: Tensors, buffers: Tensors, traits: Traits, seeds: int = 1
) -> tuple[Tensors, Tensors]:
    """Copies of one seed's tensors, as a stack of `seeds` equal ones."""
    weights, buffers = (
        {name: torch.stack([value] * seeds) for name, value in tensors.items()}
        for tensors in (weights, buffers)
    )
    return {name: in_layout(name, value, traits) for name, value in weights.items()}, buffers


def observe(network: Network, weights: Tensors, buffers: Tensors, x: Tensor) -> Traits:
    """The network's traits with its randomness, the coupling of its examples and its memory."""
    kept: list[int] = []
    sizes = {value.numel() for value in weights.values()}

    def keep(value: Tensor) -> Tensor:
        kept.append(0 if value.numel() in sizes else value.numel())
        return value.detach()

    def outputs(x: Tensor) -> Tensor:
        seed_generators(0, x.device)
        leaves, fixed = stacked(weights, buffers, network.traits)
        leaves = {name: value.requires_grad_() for name, value in leaves.items()}
        kept.clear()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda v: v):
            return network.outputs(leaves, fixed, x[None], training=True)[0].detach().clone()

    first, after = outputs(x), generator_states(x.device)
    seed_generators(0, x.device)
    stochastic = after != generator_states(x.device)
    coupled = mixes_examples(outputs, x) or any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        for layer in network.module.modules()
    )
    return replace(
        network.traits,
        stochastic=stochastic,
        coupled=coupled,
        activations=sum(kept) // len(x) + x[0].numel(),
        output_shape=tuple(first.shape[1:]),
    )


def mixes_examples(outputs: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether an example of the batch `x` has other `outputs` among copies of itself."""
    together = outputs(x)
    # At both ends, since a recurrence along the batch's axis leaves the first example alone.
    alone = torch.stack([outputs(x[end].expand_as(x).contiguous())[end] for end in (0, -1)])
    return bool((together[[0, -1]] - alone).abs().max() > 1e-4 * together.abs().max())


class _Trial:
    def __init__(self, module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
        self.module, self.loss, self.x, self.y = module, loss, x, y
        weights, self.buffers = tensors_of(module)
        self.weights = without_zeros(weights)

    def traits(self) -> Traits:
        traits = Traits({name: tuple(value.shape) for name, value in self.weights.items()})
        network = Network(self.module, self.loss, self._sort_tensors(traits))
        traits = observe(network, self.weights, self.buffers, self.x)
        convolutional = any(len(shape) == 4 for shape in traits.shapes.values())
        if convolutional and not (self.x.is_cpu and _crashes_channels_last(self.module)):
            traits = self._first_working(self._train, traits, replace(traits, channels_last=True))
        if not traits.coupled:
            traits = self._choose_example_path(traits)
        if traits.stochastic:
            return traits
        traits = self._first_working(self._stack, traits, replace(traits, stackable=True))
        direct = replace(traits, chain=Chain.of(self.module))
        if traits.examples != "batch" or direct.chain is None:
            return traits
        return self._first_working(partial(self._same_grams, traits), traits, direct)

    def _same_grams(self, expected: Traits, found: Traits) -> None:
        if self.buffers or not _agree(self._grams(found)[0], self._grams(expected)[0]):
            raise ValueError("The two paths differ.")

    def _sort_tensors(self, traits: Traits) -> Traits:
        network = Network(self.module, self.loss, traits)
        taps = network.survey(self.weights | self.buffers, frozenset(self.weights), self.x)
        roles: dict[str | None, set[tuple[str, bool]]] = {}
        for call in taps.calls:
            roles.setdefault(call.weight, set()).add(("weight", call.window is None))
            roles.setdefault(call.bias, set()).add(("bias", call.window is None))
        is_linear = {
            name: next(iter(found))[1]
            for name, found in roles.items()
            if name is not None and len(found) == 1 and name not in taps.other_uses
        }
        linear = frozenset(name for name in is_linear if is_linear[name])
        return replace(traits, linear=linear, convolutional=frozenset(is_linear) - linear)

    def _choose_example_path(self, traits: Traits) -> Traits:
        """The fastest path whose Gram matrices equal those of a loop over the examples."""
        expected, size = self._grams(traits)
        chosen = replace(traits, gradient_size=size)
        # "batch" is tried only once "vmap" works, which shows that no branch depends on the data.
        for path in ("vmap", "batch"):
            candidate = replace(traits, examples=path)
            try:
                if path == "batch" and not self._has_batch_rules(traits):
                    break
                found, size = self._grams(candidate)
                # In reverse too, in case the module sorts its batch.
                flipped = self._grams(candidate, flipped=True)[0] if path == "batch" else found
            except Exception:  # vmap refuses in many ways, and the loop always works
                break
            # Random masks differ between two passes, so their results cannot be compared.
            if not traits.stochastic and not (
                _agree(found, expected) and _agree(flipped, expected)
            ):
                break
            chosen = replace(candidate, gradient_size=size)
        return chosen

    def _has_batch_rules(self, traits: Traits) -> bool:
        """Whether every tensor has a rule, and each of their calls has the batch's axis first."""
        if traits.stochastic or traits.linear | traits.convolutional != set(traits.shapes):
            return False
        network, tensors = Network(self.module, self.loss, traits), self.weights | self.buffers
        one, many = (
            network.survey(tensors, frozenset(self.weights), x).calls for x in (self.x[:1], self.x)
        )
        return all(call.output_shape[0] == 1 for call in one) and many == [
            replace(call, output_shape=(len(self.x), *call.output_shape[1:])) for call in one
        ]

    def _grams(self, traits: Traits, flipped: bool = False) -> tuple[Tensor, int]:
        """The Gram matrices, (tensors, batch, batch), and the size of an example's blocks."""
        network = Network(self.module, self.loss, traits)
        x, y = (value.flip(0) if flipped else value.clone() for value in (self.x, self.y))
        blocks = network.example_gradients(*self._stacked(traits, 1), x[None], y[None])
        grams = torch.cat([block.gram for block in blocks.values()])
        size = sum(block.stored for block in blocks.values()) // len(self.x)
        return grams.flip(1, 2) if flipped else grams, size

    def _stack(self, traits: Traits) -> None:
        """Raise an error unless a seed has the same gradients in a stack as alone."""
        together, alone = self._train(traits, seeds=2), self._train(traits)
        pairs = [(together.sum(name)[1], alone.sum(name)[0]) for name in traits.shapes]
        errors, sizes = torch.tensor([[(a - b).norm(), b.norm()] for a, b in pairs]).T
        # Batch norm on a few examples magnifies rounding, up to flipping a ReLU.
        tolerance = 0.2 if traits.coupled else 1e-2
        if not (errors <= tolerance * (sizes + 1e-3 * sizes.max())).all():
            raise ValueError("Stacking changes the module's gradients.")

    def _train(self, traits: Traits, seeds: int = 1) -> Gradients:
        network = Network(self.module, self.loss, traits)
        weights, buffers = self._stacked(traits, seeds)
        x, y = (value.expand(seeds, *value.shape).contiguous() for value in (self.x, self.y))
        with torch.no_grad():
            network.outputs(weights, buffers, x, training=False)
        return network.gradients(weights, buffers, x, y, examples=traits.examples != "loop")

    def _stacked(self, traits: Traits, seeds: int) -> tuple[Tensors, Tensors]:
        return stacked(self.weights, self.buffers, traits, seeds)

    @staticmethod
    def _first_working(attempt: Callable[[Traits], object], safe: Traits, fast: Traits) -> Traits:
        try:
            attempt(fast)
        except Exception:  # the safe way reports any fault that is the module's own
            return safe
        return fast


def _crashes_channels_last(module: nn.Module) -> bool:
    """oneDNN (as of torch 2.14) corrupts memory in the backward pass of some strided 1×1 layers."""
    return any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels // layer.groups % 16 != 0
        for layer in module.modules()
    )


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Tensor by tensor, so that a large one hides no other. Some are zero but for rounding."""
    scales = expected.abs().amax((1, 2), keepdim=True)
    return bool(((found - expected).abs() <= 2e-3 * scales + 1e-9 * scales.max()).all())
