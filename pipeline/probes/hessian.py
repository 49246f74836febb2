"""Hutchinson's draws vᵀHv for the Hessian of the mean test loss, whose mean is its trace."""

import math
import warnings
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..architectures import is_built_in
from ..engine.network import Network, Tensors
from ..engine.numerics import numerics
from ..engine.stack import Stack
from ..engine.streams import signs, stream
from ..instruments.curvature import quadratic_forms, second_derivative_fault
from ..run_setup import Setup
from .base import FinalProbe, Slot

_LEAST_PART = 128


# The runs of a sweep share a few networks between them.
_FAULTS: WeakKeyDictionary[Network, str | None] = WeakKeyDictionary()


class CurvatureProbe(FinalProbe):
    """A probe that needs second derivatives, which a user's model or loss may lack."""

    def obstacle(self) -> str | None:
        setup, network = self.setup, self.setup.network
        if is_built_in(setup.config):
            return None
        if network not in _FAULTS:
            with warnings.catch_warnings(), numerics(setup.device, network.module, exact=True):
                warnings.simplefilter("ignore")
                _FAULTS[network] = second_derivative_fault(setup.trial_stack())
        return _FAULTS[network]


class Hessian(CurvatureProbe):
    """Each Rademacher vector meets its own part of the test set.

    The parts cycle through a random order of the set, so every draw is unbiased, also for a set
    that is sorted by class.
    """

    name = "hessian"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.vectors = setup.config.probes.hessian.vectors
        self.splits = ["test"] + (["clean_test"] if setup.facts.label_noise else [])

    def slots(self) -> dict[str, Slot]:
        return {name: Slot((self.vectors,)) for name in self.splits}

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
            draws.append(quadratic_forms(stack, parts, vector))
        return dict(zip(self.splits, torch.stack(draws, 2), strict=True))


def part_size(examples: int, vectors: int) -> int:
    """The size at which the parts make the fewest whole passes, with 128 examples or more each."""
    passes = math.ceil(_LEAST_PART * vectors / examples)
    return min(examples, math.ceil(passes * examples / vectors))


PROBE = Hessian
