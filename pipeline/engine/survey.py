"""Trial passes that find a module's traits, and the fastest backend that runs it correctly.

Each faster way is tried on a few examples and compared with the one before it. The traits keep
the reason why one was refused, for the log of each run.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .backends import CapturedNetwork, FusedPerceptron, MappedNetwork, perceptron_layers
from .convnet import FusedConvNet, convnet_layers
from .hardware import fills_the_device, trial_numerics
from .network import Gradients, Loss, Network, Tensors, Traits, tensors_of
from .out_of_memory import raise_if_out_of_memory
from .rng import libraries_that_drew, seed_generators
from .state import in_layout

_CHANNELS_LAST, _STACKS = "the channels-last layout", "stacked seeds"


def survey(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Network:
    """The network for `module`, from a few examples (batch, ...). The module is left as it was."""
    with trial_numerics(x.device, module):
        trial = _Trial(copy.deepcopy(module), loss, x, y)
        trial.run(channels_last=True)
        if trial.traits.channels_last and trial.raised:
            # vmap refuses some layers in that layout alone, such as cuDNN's batch norm.
            contiguous = _Trial(copy.deepcopy(module), loss, x, y)
            contiguous.run(channels_last=False)
            trial = _faster(trial, contiguous)
    return trial.backend(module, loss, replace(trial.traits, refused=trial.refused))


def without_zeros(weights: Tensors) -> Tensors:
    """`weights`, with random values for the tensors that are all zero.

    Such a last layer or gate would hide the layers before it from a trial.
    """
    generator = torch.Generator().manual_seed(0)
    return {
        name: value
        if value.any()
        else 0.1 * torch.randn(value.shape, generator=generator).to(value)
        for name, value in weights.items()
    }


def stacked(seeds: Sequence[tuple[Tensors, Tensors]], traits: Traits) -> tuple[Tensors, Tensors]:
    """A stack's weights and buffers, from copies of each seed's."""
    weights, buffers = (
        {name: torch.stack([tensors[name] for tensors in group]) for name in group[0]}
        for group in zip(*seeds, strict=True)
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
        tensors = stacked([(weights, buffers)], network.traits)
        kept.clear()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda v: v):
            found = network.differentiable_outputs(*tensors, x[None], training=True)[1]
        return found[0].detach().clone()

    first = outputs(x)
    stochastic = bool(libraries_that_drew(0, x.device))
    coupled = mixes_examples(outputs, x, first) or any(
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


def mixes_examples(outputs: Callable[[Tensor], Tensor], x: Tensor, together: Tensor) -> bool:
    """Whether an example's output changes in a batch of its copies. `together` is `outputs(x)`."""
    # At both ends, since a recurrence along the batch's axis leaves the first example alone.
    alone = torch.stack([outputs(x[end].expand_as(x).contiguous())[end] for end in (0, -1)])
    return bool((together[[0, -1]] - alone).abs().max() > 1e-4 * together.abs().max())


class _Refused(Exception):
    """Its text says why a faster way does not suit the module."""


class _Trial:
    """`backend` and `traits` start as those that suit any module, and `run` improves on them."""

    def __init__(self, module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
        self.module, self.loss, self.x, self.y = module, loss, x, y
        weights, self.buffers = tensors_of(module)
        self.weights = without_zeros(weights)
        self.backend: type[Network] = Network
        # By faster way, why it was refused; and the ways that raised an error.
        self.refused: dict[str, str] = {}
        self.raised: list[str] = []
        self.traits = Traits({name: tuple(value.shape) for name, value in self.weights.items()})

    def run(self, channels_last: bool) -> None:
        self._sort_tensors()
        self.traits = observe(self._network(), self.weights, self.buffers, self.x)
        if channels_last and any(len(shape) == 4 for shape in self.traits.shapes.values()):
            self._try(_CHANNELS_LAST, self._use_channels_last)
        if not self.traits.coupled:
            looped, size = self._grams(Network)
            self.traits = replace(self.traits, gradient_size=size)
            # A single pass is tried only once vmap works, which shows that no branch depends on
            # the data.
            if self._try("vmap over examples", self._use_backend, MappedNetwork, looped):
                self._try("a single pass", self._use_captured, looped)
        self._try(_STACKS, self._use_stacks)
        if self.backend is CapturedNetwork and not self.buffers and (fused := _fused(self.module)):
            captured = self._grams(CapturedNetwork)[0]
            self._try("written-out passes", self._use_backend, fused, captured)

    def _try(self, way: str, use: Callable[..., None], *arguments: object) -> bool:
        try:
            use(*arguments)
        except _Refused as error:
            self.refused[way] = str(error)
        except Exception as error:  # the slower way reports any fault that is the module's own
            raise_if_out_of_memory(error)
            self.refused[way] = repr(error)
            self.raised.append(way)
        return way not in self.refused

    def _sort_tensors(self) -> None:
        """Find the tensors that have one role only, in a linear map, a norm or a convolution."""
        tensors = self.weights | self.buffers
        capture = self._network().trace(tensors, frozenset(self.weights), self.x)
        roles: dict[str | None, set[tuple[str, bool]]] = {}
        for call in capture.calls:
            roles.setdefault(call.weight, set()).add(("weight", not call.is_convolution))
            roles.setdefault(call.bias, set()).add(("bias", not call.is_convolution))
        is_linear = {
            name: next(iter(found))[1]
            for name, found in roles.items()
            if name is not None and len(found) == 1 and name not in capture.other_uses
        }
        linear = frozenset(name for name in is_linear if is_linear[name])
        convolutional = frozenset(is_linear) - linear
        self.traits = replace(self.traits, linear=linear, convolutional=convolutional)

    def _use_channels_last(self) -> None:
        if self.x.is_cpu and _crashes_channels_last(self.module):
            raise _Refused("oneDNN would crash on its strided 1×1 convolution")
        traits = replace(self.traits, channels_last=True)
        self._step(traits, seeds=1)
        self.traits = traits

    def _use_captured(self, looped: Tensor) -> None:
        if self.traits.stochastic:
            raise _Refused("it draws random numbers")
        if others := [name for name in self.weights if name not in self.traits.captured]:
            raise _Refused(f"{others[0]} is not just a linear map's, a convolution's or a norm's")
        network, tensors = self._network(), self.weights | self.buffers
        one, many = (
            network.trace(tensors, self.traits.captured, x).calls for x in (self.x[:1], self.x)
        )
        batched = [replace(c, output_shape=(len(self.x), *c.output_shape[1:])) for c in one]
        if many != batched or any(call.output_shape[0] != 1 for call in one):
            raise _Refused("a layer does not have the batch as its first axis")
        if not _agree(self._grams(CapturedNetwork, flipped=True)[0], looped):
            raise _Refused("its per-example gradients depend on the order of the batch")
        self._use_backend(CapturedNetwork, looped)

    def _use_backend(self, backend: type[Network], expected: Tensor) -> None:
        found, size = self._grams(backend)
        # Random masks differ between two passes, so their results cannot be compared.
        if not self.traits.stochastic and not _agree(found, expected):
            raise _Refused("its per-example gradients would differ")
        self.backend, self.traits = backend, replace(self.traits, gradient_size=size)

    def _use_stacks(self) -> None:
        """If a seed has the same gradients in a stack as alone."""
        if self.traits.stochastic:
            raise _Refused("it draws random numbers")
        traits = replace(self.traits, stackable=True)
        together, alone = self._step(traits, seeds=2), self._step(traits, seeds=1)
        pairs = [(together.sum(name)[1], alone.sum(name)[0]) for name in traits.shapes]
        errors, sizes = torch.tensor([[(a - b).norm(), b.norm()] for a, b in pairs]).T
        # Batch norm on a few examples magnifies rounding, up to flipping a ReLU.
        tolerance = 0.2 if traits.coupled else 1e-2
        if not (errors <= tolerance * (sizes + 1e-3 * sizes.max())).all():
            raise _Refused("its gradients would differ")
        self.traits = traits

    def _grams(self, backend: type[Network], flipped: bool = False) -> tuple[Tensor, int]:
        """The Gram matrices, (tensors, batch, batch), and the size of an example's blocks.

        With `flipped` the batch is passed in reverse, which shows a module that sorts it.
        """
        network = backend(self.module, self.loss, self.traits)
        x, y = (value.flip(0) if flipped else value.clone() for value in (self.x, self.y))
        tensors = stacked([(self.weights, self.buffers)], self.traits)
        blocks = network.example_gradients(*tensors, x[None], y[None])
        grams = torch.cat([block.gram for block in blocks.values()])
        size = sum(block.stored for block in blocks.values()) // len(self.x)
        return grams.flip(1, 2) if flipped else grams, size

    def _step(self, traits: Traits, seeds: int) -> Gradients:
        """An evaluation and a training pass, for a stack of equal seeds."""
        network = self.backend(self.module, self.loss, traits)
        weights, buffers = stacked([(self.weights, self.buffers)] * seeds, traits)
        x, y = (value.expand(seeds, *value.shape).contiguous() for value in (self.x, self.y))
        with torch.no_grad():
            network.outputs(weights, buffers, x, training=False)
        return network.gradients(weights, buffers, x, y, not network.loops_over_examples)

    def _network(self) -> Network:
        return self.backend(self.module, self.loss, self.traits)


def _fused(module: nn.Module) -> type[Network] | None:
    """The backend whose passes are written out for nets of this form, if there is one."""
    if perceptron_layers(module):
        return FusedPerceptron
    return FusedConvNet if convnet_layers(module) else None


def _faster(channels_last: _Trial, contiguous: _Trial) -> _Trial:
    """Of two trials of one module. The layout gains less than any way that it would rule out."""
    gained = [way for way in channels_last.raised if way not in contiguous.refused]
    if gained == [_STACKS] and fills_the_device(contiguous.traits):
        channels_last.traits = replace(channels_last.traits, stackable_if_contiguous=True)
        channels_last.refused[_STACKS] = "a net of this size runs faster alone, channels-last"
    elif gained:
        why = f"it rules out {gained[0]}, with {channels_last.refused[gained[0]]}"
        contiguous.refused[_CHANNELS_LAST] = why
        return contiguous
    return channels_last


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
    """Whether (tensors, batch, batch) Gram matrices agree, each on its own scale.

    A large tensor then hides no other. The floor is for those that are zero but for rounding.
    """
    scales = expected.abs().amax((1, 2), keepdim=True)
    return bool(((found - expected).abs() <= 2e-3 * scales + 1e-9 * scales.max()).all())
