"""The losses at SGD's weights plus its virtual noise, for a grid of noise variances σ².

After t steps that noise is Gaussian, with variance t·σ² on each weight. A draw is used with both
signs, which cancels the loss's first-order change, and at every σ², so that their order is sound.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.network import Tensors
from ..engine.noise import GaussianNoise
from ..engine.samples import Split
from ..engine.stack import Stack
from ..engine.state import in_layout
from ..engine.streams import stream
from ..instruments.vectors import split_vector
from ..run_setup import Setup
from .base import ScheduledProbe, Slot
from .covariance import covariance_steps

_GRID = 1e-5 * 2.0 ** np.arange(-40, 32)
# A seed starts at this t·σ². It goes down the grid until its losses change by less than the first
# share of their range, and up until they change by more than the second.
_FIRST_VARIANCE = 2.0**-8
_LEAST_CHANGE, _MOST_CHANGE = 2e-3, 2.0
_MOST_VARIANCE = 1e4
_SEARCHED_POINTS = 4


class NoisedLosses(ScheduledProbe):
    """Its arrays are (seeds, points, variances), and NaN at the variances that a seed left out."""

    name = "noised_losses"

    def __init__(self, setup: Setup) -> None:
        self.sizes, fixed = setup.config.probes.noised_losses, setup.facts.noise_var_fixed
        # The information is summed up to the covariance's steps, so these are among them.
        steps = covariance_steps(setup)
        points = self.sizes.points or (len(steps) if fixed else _SEARCHED_POINTS)
        places = np.linspace(0, len(steps) - 1, min(points + 1, len(steps)))
        super().__init__(setup, [steps[round(place)] for place in places])
        self.grid = np.array([setup.facts.noise_var]) if fixed else _GRID

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps, "noise_vars": self.grid.tolist()}

    def slots(self) -> dict[str, Slot]:
        names = ("train_rise", "train_rise_error", "test_rise", "test_rise_deviation")
        shape = (len(self.steps), len(self.grid))
        return dict.fromkeys((*names, "lowest", "highest"), Slot(shape, torch.float32))

    def shared(self) -> dict[str, Tensor | Slot]:
        return super().shared() | {"noise_vars": torch.tensor(self.grid)}

    def start(self) -> None:
        super().start()
        # The widest range of each seed's losses without noise, at the points so far.
        self.scratch["range"] = torch.zeros(self.setup.config.seeds, dtype=torch.float64)

    def record(self, stack: Stack, at: int | slice) -> None:
        """The last weights get all the draws, and a point of the curve gets one."""
        first = _Draw(stack, 0, self.sizes.examples)
        spread = (first.plain.amax(1) - first.plain.amin(1)).cpu()
        spread = self.scratch["range"][stack.rows] = spread.fmax(self.scratch["range"][stack.rows])
        if stack.step == 0:
            return
        tried = self._search(first, spread)
        draws = [[found for found, _ in tried.values()]]
        del first
        for number in range(1, self.sizes.draws if isinstance(at, slice) else 1):
            draw = _Draw(stack, number, self.sizes.examples)
            draws.append([draw.at(self.grid[place]) for place in tried])
        found = {
            name: torch.stack([torch.stack([each[name] for each in draw], 1) for draw in draws])
            for name in draws[0][0]
        }
        values = {name: found[name].mean(0) for name in ("train_rise", "test_rise")}
        deviation = found["train_rise"].std(0, correction=min(1, len(draws) - 1))
        values["train_rise_error"] = deviation / math.sqrt(len(draws))
        values["test_rise_deviation"] = found["test_rise_deviation"].mean(0)
        values |= {"lowest": found["lowest"].amin(0), "highest": found["highest"].amax(0)}
        wanted = torch.stack([seeds for _, seeds in tried.values()], 1)
        for name, value in values.items():
            whole = torch.full((len(stack.seeds), len(self.grid)), torch.nan, dtype=value.dtype)
            whole[:, list(tried)] = value.where(wanted, torch.nan)
            self.write(name, stack.rows, whole, at)

    def _search(self, draw: "_Draw", spread: Tensor) -> dict[int, tuple[Tensors, Tensor]]:
        """By place in the grid, the draw's statistics and which of the seeds want them."""
        variances = self.grid * draw.stack.step
        start = int(np.abs(np.log(variances / _FIRST_VARIANCE)).argmin())
        tried = {start: (draw.at(self.grid[start]), torch.ones_like(spread, dtype=torch.bool))}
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
                found = draw.at(self.grid[place])
                tried[place] = found, wanted
        return tried


class _Draw:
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
        """Each seed's statistics, on the CPU."""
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

    def _losses(self, weights: Tensors) -> Tensor:
        """(seeds, examples), with the training examples first."""
        stack = replace(self.stack, weights=weights)
        return torch.cat([stack.losses(s).double() * s.loss_scale for s in self.splits], 1)


def _part(split: Split, seeds: list[int], number: int, size: int) -> Split:
    """Successive parts cycle through a random order of the set."""
    if size >= len(split):
        return split
    orders = np.stack([stream("noised examples", seed).permutation(len(split)) for seed in seeds])
    places = np.arange(number * size, (number + 1) * size) % len(split)
    return split.part(torch.from_numpy(orders[:, places]))


PROBE = NoisedLosses
