"""The losses at SGD's weights plus its virtual noise.

After t steps that noise is Gaussian, with variance t·σ² on each weight. A draw is used with both
signs, which cancels the loss's first-order change. It is also used at every σ², so that chance does
not decide which σ² looks best.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....analysis.arrays import Array
from ...engine.network import Tensors
from ...engine.rng import GaussianNoise, stream
from ...engine.sampling import Split
from ...engine.stack import Stack
from ...engine.state import in_layout
from .hessian import split_vector

# A seed's search starts at this t·σ². It goes down the grid until its losses change by less than
# the first share of their range, and up until they change by more than the second.
_FIRST_VARIANCE = 2.0**-8
_LEAST_CHANGE, _MOST_CHANGE = 2e-3, 2.0
_MOST_VARIANCE = 1e4


class NoiseDraw:
    """One direction of noise for each seed, with its own part of each data set."""

    def __init__(self, stack: Stack, number: int, examples: int) -> None:
        self.stack, traits = stack, stack.network.traits
        self.splits = [
            _part(split, stack.seeds, number, examples)
            for split in (stack.samples.train, stack.samples.test)
        ]
        # Drawn on the CPU, so that every device has the same noise.
        noise = GaussianNoise("virtual", stack.seeds, traits.size, torch.device("cpu")).at(number)
        self.direction = {
            name: in_layout(name, value.to(stack.weights[name]), traits)
            for name, value in split_vector(noise, stack.weights).items()
        }
        self.plain = self._losses(stack.weights)

    def at(self, noise_var: float) -> Tensors:
        """(seeds,) statistics of the losses' changes at this σ², on the CPU."""
        deviation, weights = math.sqrt(self.stack.step * noise_var), self.stack.weights
        plus, minus = (
            self._losses({n: w.add(self.direction[n], alpha=alpha) for n, w in weights.items()})
            for alpha in (deviation, -deviation)
        )
        changes = (plus + minus) / 2 - self.plain
        train, test = changes.split([len(split) for split in self.splits], 1)
        values = {
            "train_rise": train.mean(1),
            "test_rise": test.mean(1),
            "test_rise_deviation": test.std(1, correction=0),
            "lowest": plus.minimum(minus).amin(1),
            "highest": plus.maximum(minus).amax(1),
            "change": changes.abs().mean(1),
        }
        return dict(zip(values, torch.stack(list(values.values())).cpu(), strict=True))

    def search(self, grid: Array, spread: Tensor) -> dict[int, tuple[Tensors, Tensor]]:
        """The statistics at each useful σ² of `grid`, by its index, and the seeds that want them.

        `spread` is the (seeds,) range of the losses without noise.
        """
        variances = grid * self.stack.step
        start = int(np.abs(np.log(variances / _FIRST_VARIANCE)).argmin())
        tried = {start: (self.at(grid[start]), torch.ones_like(spread, dtype=torch.bool))}
        above = range(start + 1, int(np.searchsorted(variances, _MOST_VARIANCE)))
        for places in (range(start - 1, -1, -1), above):
            found, wanted = tried[start]
            for place in places:
                if place > start:
                    wanted = wanted & (found["change"] <= _MOST_CHANGE * spread)
                else:  # a change that is not finite is too large as well
                    wanted = wanted & ~(found["change"] <= _LEAST_CHANGE * spread)
                if not (wanted := wanted & spread.isfinite()).any():
                    break
                found = self.at(grid[place])
                tried[place] = found, wanted
        return tried

    def _losses(self, weights: Tensors) -> Tensor:
        """(seeds, examples), with the training examples first."""
        stack = replace(self.stack, weights=weights)
        return torch.cat([stack.losses(s).double() * s.loss_scale for s in self.splits], 1)


def _part(split: Split, seeds: list[int], number: int, size: int) -> Split:
    """The examples of draw `number`. Successive draws cycle through a random order of the set."""
    if size >= len(split):
        return split
    orders = np.stack([stream("noised examples", seed).permutation(len(split)) for seed in seeds])
    places = np.arange(number * size, (number + 1) * size) % len(split)
    return split.part(torch.from_numpy(orders[:, places]))
