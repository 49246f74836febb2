"""A few steps on a few examples, by plain PyTorch and by the engine, and where they differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config.schema import OptimizerConfig
from ..engine.attributes import load_tensors
from ..engine.network import Loss, Network, Tensors, tensors_of
from ..engine.optimizers import Optimizer, initial_moments
from ..engine.out_of_memory import tolerating
from ..engine.rng import seed_generators
from ..engine.state import StateAllocator
from ..engine.survey import stacked, without_zeros
from .model import Build

Modules = dict[int, nn.Module]
# Tensors by their kind as a fault names it, such as "weight", and then by (name, seed, step).
Trace = dict[str, dict[tuple[str | int, ...], Tensor]]

STEPS = 3
_OPTIMIZER = OptimizerConfig(momentum=0.9, weight_decay=0.01)
# The first step's length, as a share of the weights' norm.
_STRIDE = 0.03
# The engine's template is seed 0's module, so other seeds show whatever leaks from it.
SEEDS = (1, 2)


@dataclass(frozen=True)
class Rehearsal:
    """`x` and `y` are (batch, ...). A fault names the first thing that differs, or is "".

    A pass may change a module in ways that no copy would follow, so each trial takes a new one.
    """

    build: Build
    loss: Loss
    x: Tensor
    y: Tensor

    def training_fault(self, network: Network) -> str:
        """A difference in a step's gradients, or in the last weights, buffers and outputs."""
        seeds = SEEDS[: 1 + network.traits.stackable]
        return self._fault(partial(self._engine_steps, network), self._plain_steps, seeds)

    def example_fault(self, network: Network, plain: Network) -> str:
        """A difference in the inner products of the examples' gradients."""
        return self._fault(partial(self._grams, network), partial(self._grams, plain), SEEDS[:1])

    def is_repeatable(self) -> bool:
        """Whether two plain runs agree. A generator that nothing seeds makes them differ."""
        return not self._fault(self._plain_steps, self._plain_steps, SEEDS[:1])

    @cached_property
    def start(self) -> tuple[Tensors, Tensors]:
        """Seed 0's weights, `without_zeros`, and its buffers. They are only to be read."""
        weights, buffers = tensors_of(self.build(0))
        return without_zeros(weights), buffers

    def module_at_start(self) -> nn.Module:
        """A new module with the tensors of `start`."""
        weights, buffers = self.start
        return load_tensors(self.build(0), weights | buffers)

    @torch.enable_grad()
    def backward(self, module: nn.Module, step: int, factors: Tensor | float = 1.0) -> Tensors:
        """The gradients of the mean of the examples' losses, each times its factor."""
        x, y = self._batch(step, module)
        module.zero_grad()
        seed_generators(step, x.device)
        (self.loss(module(x), y) * factors).mean().backward()
        named = module.named_parameters()
        return {name: p.grad.to_dense().clone() for name, p in named if p.grad is not None}

    def _fault(
        self,
        found: Callable[[Modules], Trace],
        expected: Callable[[Modules], Trace],
        seeds: tuple[int, ...],
    ) -> str:
        def compare(dtype: torch.dtype, tolerance: float) -> str:
            ours, theirs = ({seed: self.build(seed).to(dtype) for seed in seeds} for _ in range(2))
            for seed in seeds:  # a constructor that nothing seeds builds other weights each time
                weights, buffers = tensors_of(theirs[seed])
                load_tensors(ours[seed], weights | buffers)
            trace = found(ours)
            for kind, tensors in expected(theirs).items():
                if keys := differing(trace[kind], tensors, tolerance):
                    return f"{kind} {keys[0][0]}".strip()
            return ""

        if not compare(torch.float32, 1e-3):
            return ""
        # Rounding can flip a ReLU, and batch norm on a few examples magnifies it.
        with tolerating(RuntimeError, TypeError):
            return compare(torch.float64, 1e-4)
        return compare(torch.float32, 2e-2)

    def _plain_steps(self, modules: Modules) -> Trace:
        trace: Trace = {}
        for seed, module in modules.items():
            shapes = {name: value.shape for name, value in tensors_of(module)[1].items()}
            velocities: Tensors = {}
            for step in range(STEPS):
                gradients = self.backward(module, step)
                _note(trace, "gradient of", gradients, seed, step)
                self._descend(module, gradients, velocities)
            weights, buffers = tensors_of(module)
            _note(trace, "weight", weights, seed)
            # A buffer that has taken a batch's shape is a log of the last pass, and not state.
            lasting = {name: v for name, v in buffers.items() if v.shape == shapes.get(name)}
            _note(trace, "buffer", lasting, seed)
            module.train(False)
            seed_generators(0, self.x.device)
            with torch.enable_grad():
                _note(trace, "output", {"": module(self._batch(0, module)[0])}, seed)
        return trace

    @torch.no_grad()
    def _descend(self, module: nn.Module, gradients: Tensors, velocities: Tensors) -> None:
        """The step of `torch.optim.SGD`, whose class takes a second to import."""
        for name, weight in module.named_parameters():
            if name in gradients:
                decayed = gradients[name].add(weight, alpha=_OPTIMIZER.weight_decay)
                velocities[name] = _OPTIMIZER.momentum * velocities.get(name, 0) + decayed
                weight.add_(velocities[name], alpha=-self._rate)

    @torch.no_grad()
    def _engine_steps(self, network: Network, modules: Modules) -> Trace:
        """The steps as a run takes them: each after an evaluation, in a `copy` of the network."""
        trace: Trace = {}
        weights, buffers = _stack_of(network, modules)
        moments = initial_moments(_OPTIMIZER, weights, StateAllocator(self.x.device))
        optimizer = Optimizer(_OPTIMIZER, weights, moments, "rehearsal", list(modules))

        def batch(step: int) -> list[Tensor]:
            return [torch.stack([v] * len(modules)) for v in self._batch(step, modules[SEEDS[0]])]

        def note(kind: str, tensors: Tensors, *occasion: int) -> None:
            for place, seed in enumerate(modules):
                _note(trace, kind, {name: v[place] for name, v in tensors.items()}, seed, *occasion)

        for step in range(STEPS):
            copied, (x, y) = network.copy(), batch(step)
            copied.losses(copied.outputs(weights, buffers, x[:, :1], training=False), y[:, :1])
            seed_generators(step, x.device)
            found = copied.gradients(weights, buffers, x, y, examples=False)
            note("gradient of", {name: found.sum(name) / y.shape[1] for name in weights}, step)
            optimizer.step(step, self._rate, found)
        note("weight", weights)
        note("buffer", buffers)
        seed_generators(0, x.device)
        note("output", {"": copied.outputs(weights, buffers, batch(0)[0], training=False)})
        return trace

    @torch.no_grad()
    def _grams(self, network: Network, modules: Modules) -> Trace:
        (module,) = modules.values()
        load_tensors(module, without_zeros(tensors_of(module)[0]))
        # Two ways of passing several examples would share out the random draws differently.
        count = 1 if network.traits.stochastic else len(self.x)
        x, y = (value[None, :count] for value in self._batch(0, module))
        copied, tensors = network.copy(), _stack_of(network, modules)
        seed_generators(0, x.device)
        blocks = copied.example_gradients(*tensors, x, y)
        return {"per-example gradient of": {(name,): block.gram for name, block in blocks.items()}}

    def _batch(self, step: int, module: nn.Module) -> list[Tensor]:
        """A copy of the examples in the step's own order, and in the module's precision."""
        dtype = next(module.parameters()).dtype
        rolled = (value.roll(step, 0) for value in (self.x, self.y))
        return [value.to(dtype) if value.is_floating_point() else value for value in rolled]

    @cached_property
    def _rate(self) -> float:
        weights, gradients = self.start[0], self.backward(self.module_at_start(), 0)
        size, slope = (
            sum(float(value.square().sum()) for value in tensors.values()) ** 0.5
            for tensors in (weights, gradients)
        )
        return _STRIDE * size / slope if slope > 0 else _STRIDE


def differing(found: Mapping[Any, Tensor], expected: Mapping[Any, Tensor], share: float) -> list:
    """The keys whose tensor is missing, or off by more than a `share` of the expected norm."""

    def norm(value: Tensor) -> float:
        return float(value.double().nan_to_num(0, 0, 0).norm())

    floor = 1e-3 * max(map(norm, expected.values()), default=0.0)  # some are zero but for rounding
    return [
        key
        for key, value in expected.items()
        if key not in found
        or found[key].shape != value.shape
        or norm(found[key].double() - value.double()) > share * (norm(value) + floor)
    ]


def _stack_of(network: Network, modules: Modules) -> tuple[Tensors, Tensors]:
    each = [network.tensors_of(module, seed) for seed, module in modules.items()]
    return stacked(each, network.traits)


def _note(trace: Trace, kind: str, tensors: Tensors, *occasion: int) -> None:
    kept = trace.setdefault(kind, {})
    kept |= {(name, *occasion): value.detach().clone() for name, value in tensors.items()}
