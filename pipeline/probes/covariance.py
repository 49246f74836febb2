"""The gradient covariance over the whole training set, at a few steps.

With V that covariance over the batch size and c = η²/σ², it records c·tr V and ½ log det(I + cV):
whole, by tensor, and of the diagonal. With many seeds, each step takes only some of them.
"""

import math
from functools import partial
from typing import Any

import torch

from ..engine.network import Tensors
from ..engine.samples import random_part
from ..engine.stack import Stack
from ..instruments.quadrature import Bracket
from ..instruments.scatter import half_logdet_of_diagonal, mean_and_diagonal
from ..instruments.set_gradients import SetGradients
from ..run_setup import Setup
from .base import ScheduledProbe, Slot, spaced_steps

# Every seed is measured at every step up to this many seeds, or this much work for them all.
_FEW_SEEDS = 10
_LITTLE_WORK = 10**8
# Lanczos's relative deviation at one point. The sum over 20 points then scatters by under 2%.
_SCATTER = 0.06
_TINY = 10**5  # examples times parameters
_TEST_EXAMPLES = 1000
_NAMES = (
    *("trace", "diagonal", "shift", "logdet", "layers"),
    *("logdet_width", "layers_width", "logdet_deviation", "layers_deviation"),
)


class Covariance(ScheduledProbe):
    name = "covariance"

    def __init__(self, setup: Setup) -> None:
        facts, own = setup.facts, setup.config.probes.covariance
        self.side = min(facts.n_train, facts.parameters)
        self.exact = self.side <= own.exact_up_to
        # Tiny problems fluctuate most and cost least. A seed that stops early needs points too.
        tiny = facts.n_train * facts.parameters <= _TINY
        points = own.points * (3 if tiny else 2 if facts.stop_loss else 1)
        super().__init__(setup, spaced_steps(facts.steps, points, 4 if facts.stop_loss else 2.5))
        work = facts.seeds * facts.n_train * facts.parameters
        all_seeds = facts.seeds <= _FEW_SEEDS or work <= _LITTLE_WORK
        self.stride = 1 if all_seeds else math.ceil(facts.seeds / own.seeds_per_point)
        self._rates: dict[int, float] = {}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"noise_var": self.setup.facts.noise_var}

    def slots(self) -> dict[str, Slot]:
        return dict.fromkeys(_NAMES, Slot((len(self.steps),)))

    def start(self) -> None:
        super().start()
        self.scratch["lr"] = torch.zeros(self.setup.config.seeds, dtype=torch.float64)

    def prepare(self, stack: Stack, lr: float) -> None:
        self._rates[stack.seeds[0]] = lr
        if stack.step in self._places:
            self.flush(stack)
        super().prepare(stack, lr)

    def flush(self, stack: Stack) -> None:
        if stack.seeds[0] in self._rates:
            self.scratch["lr"][stack.rows] = self._rates.pop(stack.seeds[0])

    def record(self, stack: Stack, at: int | slice) -> None:
        point = at if isinstance(at, int) else at.start
        # A seed that stops early is measured there, since no other seed need be near.
        early = isinstance(at, slice) and stack.step < self.steps[-1]
        turn = point * self.stride // len(self.steps) if self.stride > len(self.steps) else point
        places = [p for p, s in enumerate(stack.seeds) if early or (s + turn) % self.stride == 0]
        traits = stack.network.traits
        values = len(stack.samples.train) * (traits.activations + traits.gradient_size)
        values += 8 * self.side**2 if self.exact else 0
        stack.in_groups(partial(super().record, at=at), places, values)

    def measure(self, stack: Stack) -> Tensors:
        facts, train = self.setup.facts, stack.samples.train
        c = float(self.scratch["lr"][stack.rows[0]]) ** 2 / facts.noise_var
        scale = c / facts.batch_size / (len(train) - 1)
        gradients = SetGradients(stack, train)
        mean, diagonal = mean_and_diagonal(gradients)
        if self.exact:
            logdets = gradients.exact_half_logdets(scale)
            found = Bracket(logdets, torch.zeros_like(logdets), torch.zeros_like(logdets))
        else:
            tolerance = self.setup.config.probes.covariance.tolerance
            # Many seeds' values are only wanted as a mean, in which their errors average out.
            scatter = _SCATTER * math.sqrt(facts.seeds / self.stride if self.stride > 1 else 1)
            found = gradients.lanczos_half_logdets(scale, diagonal, tolerance, scatter)
        del gradients
        trace = scale * diagonal.sum(1, dtype=torch.float64)
        of_diagonal = half_logdet_of_diagonal(diagonal, scale)
        shift = c * _squared_shift(stack, mean)
        values = trace, of_diagonal, shift, *found.upper.T, *found.width.T, *found.deviation.T
        return dict(zip(_NAMES, values, strict=True))


def _squared_shift(stack: Stack, train_mean: torch.Tensor) -> torch.Tensor:
    """‖ḡ_train − ḡ_test‖², less the test set's own sampling variance."""
    test = random_part(stack.samples.test, _TEST_EXAMPLES, "dispersion", stack.seeds)
    mean, diagonal = mean_and_diagonal(SetGradients(stack, test, keep=False))
    sampling = diagonal.sum(1, dtype=torch.float64) / max(1, len(test) - 1) / len(test)
    return (train_mean - mean).square().sum(1, dtype=torch.float64) - sampling


PROBE = Covariance
