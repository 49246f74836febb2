"""The probes of the family `flatness`: the Hessian, and noise that the accuracy tolerates."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...analysis.estimators.pac_bayes import EPSILON, Ending, search_sigma
from ...analysis.families.flatness import EigenvalueSettings, HessianSettings, PerturbationSettings
from ...analysis.families.gap import splits_tested
from ...analysis.results import join_notes
from ..builders.model import is_built_in
from ..builders.setup import Setup
from ..engine.hardware import PERTURBATION_BUDGET, trial_numerics
from ..engine.network import Network, Tensors
from ..engine.rng import signs, stream
from ..engine.sampling import Split, random_part
from ..engine.stack import Stack
from ..engine.state import in_layout
from .base import ArraySpec, Cost, FinalProbe
from .norms import LayeredProbe
from .ops.differences import difference_product, differences_hold
from .ops.hessian import (
    hessian_product,
    join_vector,
    quadratic_forms,
    second_derivative_fault,
    split_vector,
    top_eigenvalues,
)
from .ops.weights import Folded, fold

# The fewest test examples on which a draw of the Hessian trace is taken.
_LEAST_PART = 128
# About so many noise scales are tried in a search.
_USUAL_BISECTIONS = 8

# The noise's standard deviation, from σ (seeds, 1) and the parameters (seeds, parameters).
_NoiseStd = Callable[[Tensor, Tensor], Tensor]
# Standard normal values (parameters,) for a seed's number and a draw.
_Noise = Callable[[int, int], Tensor]

_NOISE_STDS: dict[str, _NoiseStd] = {
    "sigma": lambda sigma, values: sigma,
    "magnitude_sigma": lambda sigma, values: (sigma * values).square_().add_(EPSILON**2).sqrt_(),
}

# Whether a network's products come from differences, and why it has none. It is kept, since a
# sweep's runs share a few networks.
_ROUTES: WeakKeyDictionary[Network, tuple[bool, str | None]] = WeakKeyDictionary()
_NO_DIFFERENCES = (
    "Differences of its gradient cannot stand in: they need the loss's own gradient, in float64."
)


class _CurvatureProbe(FinalProbe):
    """A probe of the Hessian. Where autograd lacks it, it comes from differences of gradients."""

    @property
    def by_differences(self) -> bool:
        return self._route()[0]

    def obstacle(self) -> str | None:
        return self._route()[1]

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"by_differences": True} if self.by_differences else {})

    def _route(self) -> tuple[bool, str | None]:
        setup, network = self.setup, self.setup.network
        if is_built_in(setup.config):
            return False, None
        if network not in _ROUTES:
            with trial_numerics(setup.device, network.module):
                fault = second_derivative_fault(setup.trial_stack())
                if fault and not differences_hold(setup.trial_stack()):
                    _ROUTES[network] = False, join_notes(fault, _NO_DIFFERENCES)
                else:
                    _ROUTES[network] = bool(fault), None
        return _ROUTES[network]


class Hessian(_CurvatureProbe):
    """Hutchinson's draws vᵀHv for the mean test loss, (seeds, vectors). Their mean is tr H.

    Each Rademacher vector v is evaluated on a different part of the test set. The parts cycle
    through a random order of the set, so every draw is unbiased, even if it is sorted by class.
    """

    name = "hessian"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.vectors = setup.config.probes.of(HessianSettings).vectors
        self.splits = list(splits_tested(setup.facts).values())

    def array_specs(self) -> dict[str, ArraySpec]:
        return {name: ArraySpec((self.vectors,)) for name in self.splits}

    def cost(self) -> Cost:
        size = part_size(self.setup.facts.n_test, self.vectors)
        return Cost(len(self.splits) * self.vectors * size)

    def measure(self, stack: Stack) -> Tensors:
        splits = [getattr(stack.samples, name) for name in self.splits]
        count, weight = len(splits[0]), next(iter(stack.weights.values()))
        size = part_size(count, self.vectors)
        generators = [stream("hessian", seed) for seed in stack.seeds]
        order = torch.from_numpy(np.stack([each.permutation(count) for each in generators]))
        draws = []
        for draw in range(self.vectors):
            positions = order[:, torch.arange(draw * size, (draw + 1) * size) % count]
            vector = signs(generators, stack.network.traits.size).to(weight)
            parts = [split.part(positions) for split in splits]
            if self.by_differences:
                products = torch.stack([difference_product(stack, part)(vector) for part in parts])
                draws.append((products * vector).sum(2, dtype=torch.float64))
            else:
                draws.append(quadratic_forms(stack, parts, vector))
        return dict(zip(self.splits, torch.stack(draws, 2), strict=True))


def part_size(examples: int, vectors: int) -> int:
    """Examples for each vector: 128 or more, so that the parts cover the set in whole passes."""
    passes = math.ceil(_LEAST_PART * vectors / examples)
    return min(examples, math.ceil(passes * examples / vectors))


class TopEigenvalue(_CurvatureProbe):
    """The largest eigenvalue of the Hessian of the mean training loss, by Lanczos iteration."""

    name = "top_eigenvalue"

    def array_specs(self) -> dict[str, ArraySpec]:
        return {
            "value": ArraySpec(),
            "residual": ArraySpec(),
            "products": ArraySpec((), torch.int64, 0),
            "converged": ArraySpec((), torch.bool, False),
        }

    def measure(self, stack: Stack) -> Tensors:
        settings, size = self.setup.config.probes.of(EigenvalueSettings), stack.network.traits.size
        split = random_part(stack.samples.train, settings.examples, "curvature", stack.seeds)
        draws = [stream(self.name, seed).standard_normal(size, np.float32) for seed in stack.seeds]
        start = torch.from_numpy(np.stack(draws)).to(next(iter(stack.weights.values())))
        product = difference_product if self.by_differences else hessian_product
        return top_eigenvalues(product(stack, split), start, settings.tolerance)


class Perturbation(LayeredProbe):
    """The noise scales of the PAC-Bayes measures, and the sums over weights that go with them.

    `sigma` and `magnitude_sigma` are σ and σ′, and `NAME_ending` is how each search ended.
    """

    name = "perturbation"

    def array_specs(self) -> dict[str, ArraySpec]:
        sums = ("squared_norm", "squared_distance", "log_variances")
        endings = {f"{name}_ending": ArraySpec((), torch.int8, -1) for name in _NOISE_STDS}
        return dict.fromkeys((*_NOISE_STDS, *sums), ArraySpec()) | endings

    def cost(self) -> Cost:
        settings = self.setup.config.probes.of(PerturbationSettings)
        examples = min(settings.examples, self.setup.facts.n_train)
        return Cost(len(_NOISE_STDS) * _USUAL_BISECTIONS * settings.draws * examples)

    def measure(self, stack: Stack) -> Tensors:
        settings = self.setup.config.probes.of(PerturbationSettings)
        split = random_part(stack.samples.train, settings.examples, self.name, stack.seeds)
        nets = _FoldedNets(stack, split, fold(self.anatomy.layers, stack.weights, stack.buffers))
        size = nets.values.shape[1]

        def noise(seed: int, draw: int) -> Tensor:
            values = stream(self.name, seed, draw).standard_normal(size, np.float32)
            return torch.from_numpy(values).to(nets.values)

        draws = cache(noise) if _fits(settings.draws * nets.values.numel(), stack) else noise
        accuracies, values = nets.accuracies(nets.values), {}
        for name, noise_std in _NOISE_STDS.items():
            found = _search(nets, accuracies, noise_std, draws, settings.draws)
            sigmas, endings = zip(*found, strict=True)
            values[name] = torch.tensor(sigmas, dtype=torch.float64)
            values[f"{name}_ending"] = torch.tensor(endings)
        if self.anatomy.obstacles["layers"]:
            return values
        sigma = values["magnitude_sigma"].to(stack.device)
        return values | weight_sums(*self.last_and_first(stack), sigma)


def weight_sums(last: Folded, first: Folded | None, sigma: Tensor) -> Tensors:
    """‖w‖², ‖w − w⁰‖² and Σ_j ln(ε² + σ′²(w_j − w⁰_j)²), over the layers' weights."""

    def weights(net: Folded) -> Tensor:
        return join_vector(net.parameters[layer.weight] for layer in net.layers)

    values = weights(last)
    sums = {"squared_norm": values.square().sum(1)}
    if first is not None:
        squares = values.sub_(weights(first)).square_()
        sums["squared_distance"] = squares.sum(1)
        sums["log_variances"] = squares.mul_(sigma[:, None] ** 2).add_(EPSILON**2).log_().sum(1)
    return sums


class _FoldedNets:
    """The folded nets of some seeds, with their examples gathered once if memory allows."""

    def __init__(self, stack: Stack, split: Split, net: Folded) -> None:
        self.stack, self.split, self.net = stack, split, net
        self.values = join_vector(net.parameters.values())
        self.parts = list(stack.chunks(split))
        small = _fits(split.rows.numel() * split.pool[0].numel(), stack)
        self.inputs = [part.inputs() for part in self.parts] if small else None

    def select(self, places: list[int]) -> "_FoldedNets":
        index = torch.tensor(places)
        parameters, fixed = (
            {name: value[index] for name, value in tensors.items()}
            for tensors in (self.net.parameters, self.net.fixed)
        )
        net = replace(self.net, parameters=parameters, fixed=fixed)
        return _FoldedNets(self.stack.select(places), self.split.of_seeds(index), net)

    def accuracies(self, values: Tensor) -> list[float]:
        """Each seed's accuracy at the parameters `values` (seeds, parameters)."""
        stack, tensors = self.stack, self.net.tensors(split_vector(values, self.net.parameters))
        # The kernels' layout sets the images', and pooling is far slower in the wrong one.
        kernels = {name: value for name, value in tensors.items() if value.dim() == 5}
        tensors |= {name: in_layout(name, kernels[name], stack.network.traits) for name in kernels}
        stack.seed_randomness("evaluation", stack.step)
        inputs = self.inputs or (part.inputs() for part in self.parts)
        correct = [
            (stack.network.outputs(tensors, {}, x, False).max(2).indices == part.labels).sum(1)
            for x, part in zip(inputs, self.parts, strict=True)
        ]
        return [count / len(self.split) for count in torch.stack(correct).sum(0).tolist()]


def _search(
    nets: _FoldedNets, accuracies: list[float], noise_std: _NoiseStd, noise: _Noise, draws: int
) -> list[tuple[float, Ending]]:
    """Each seed's noise scale, and how its bisection ended.

    The seeds search together: one forward pass evaluates the σ and draw that each asks for next.
    """
    seeds = nets.stack.seeds
    searches = {s: search_sigma(each, draws) for s, each in zip(seeds, accuracies, strict=True)}
    asked = {seed: next(search) for seed, search in searches.items()}
    found = {}
    while asked:
        if len(asked) < len(nets.stack.seeds):
            nets = nets.select([nets.stack.seeds.index(seed) for seed in asked])
        sigmas = nets.values.new_tensor([[sigma] for sigma, _ in asked.values()])
        normals = torch.stack([noise(seed, draw) for seed, (_, draw) in asked.items()])
        perturbed = normals.mul_(noise_std(sigmas, nets.values)).add_(nets.values)
        for seed, accuracy in zip(nets.stack.seeds, nets.accuracies(perturbed), strict=True):
            try:
                asked[seed] = searches[seed].send(accuracy)
            except StopIteration as end:
                found[seed] = end.value
                del asked[seed]
    return [found[seed] for seed in seeds]


def _fits(values: int, stack: Stack) -> bool:
    """Whether so many values are few enough to keep between passes."""
    return values < PERTURBATION_BUDGET.values(stack.device)
