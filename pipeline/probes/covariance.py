"""The gradient covariance over the whole training set, at a few steps.

With V that covariance over the batch size and c = η²/σ², it records c·tr V and ½ log det(I + cV):
whole, by tensor, and of the diagonal. With many seeds, each step takes only some of them.

SGD's bounds choose their σ² afterwards, and a user's loop may change its rate and batch size at
every step. For those it also records each log-det as a function of the scale c/b.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.network import Tensors
from ..engine.samples import random_part
from ..engine.stack import Stack
from ..engine.streams import signs, stream
from ..instruments.quadrature import Bracket
from ..instruments.scatter import (
    half_logdet_of_diagonal,
    half_logdets_of_diagonal,
    mean_and_diagonal,
)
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
    *("squared_shift", "squared_shift_deviation"),
)
# The values of c·tr V, to within a factor √2, at which the log-dets are recorded by scale.
_FACTORS = 2.0 ** torch.arange(-10, 26, dtype=torch.float64)
_BY_SCALE = ("logdet", "layers", "diagonal", "logdet_width", "layers_width")
# Above this side, Lanczos and one factorization cost less than finding all the eigenvalues.
_EIGENVALUES_UP_TO = 160
# The best σ² seldom leaves c·tr V above this. Past it, anchored Lanczos need not converge.
_USEFUL_TRACE = 128


def covariance_steps(setup: Setup) -> list[int]:
    facts, points = setup.facts, setup.config.probes.covariance.points
    # Tiny problems fluctuate most and cost least. A seed that stops early needs points too.
    tiny = facts.n_train * facts.parameters <= _TINY
    points *= 3 if tiny else 2 if facts.stop_loss else 1
    return spaced_steps(facts.steps, points, 4 if facts.stop_loss else 2.5)


class Covariance(ScheduledProbe):
    name = "covariance"
    version = 2
    per_example = True

    def __init__(self, setup: Setup) -> None:
        facts, own = setup.facts, setup.config.probes.covariance
        self.side = min(facts.n_train, facts.parameters)
        self.exact = self.side <= own.exact_up_to
        optimizer = setup.config.optimizer
        own_loop = optimizer.schedule == "own"
        self.by_scale = facts.optimizer == "sgd" and (own_loop or not facts.noise_var_fixed)
        constant = optimizer.schedule == "constant" and not optimizer.warmup
        # At one rate the sums need one scale exactly, and the others only serve the choice of σ².
        self.anchored = self.exact and self.by_scale and constant and self.side > _EIGENVALUES_UP_TO
        super().__init__(setup, covariance_steps(setup))
        work = facts.seeds * facts.n_train * facts.parameters
        all_seeds = facts.seeds <= _FEW_SEEDS or work <= _LITTLE_WORK
        self.stride = 1 if all_seeds else math.ceil(facts.seeds / own.seeds_per_point)
        self._rates: dict[int, float] = {}

    def settings(self) -> dict[str, Any]:
        noise_var = self.setup.facts.noise_var
        return super().settings() | {"noise_var": noise_var, "by_scale": self.by_scale}

    def slots(self) -> dict[str, Slot]:
        slots = dict.fromkeys(_NAMES, Slot((len(self.steps),)))
        if self.by_scale:
            curve = Slot((len(self.steps), len(_FACTORS)), torch.float32)
            slots |= {f"{name}_by_scale": curve for name in _BY_SCALE}
            slots["first_scale"] = Slot((len(self.steps),))
        return slots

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
        divisor = facts.batch_size * (len(train) - 1)
        gradients = SetGradients(stack, train)
        mean, diagonal = mean_and_diagonal(gradients)
        trace = diagonal.sum(1, dtype=torch.float64)
        scale, factors, own = c / divisor, torch.ones_like(trace)[:, None], 0
        if self.by_scale:
            # Lanczos converges at the first factor, and then at all smaller ones too.
            peak = max(c, self.setup.config.optimizer.lr**2 / facts.noise_var) or 1.0
            last_batch = len(train) - (facts.steps_per_epoch - 1) * facts.batch_size
            peak *= facts.batch_size / last_batch if 0 < last_batch < facts.batch_size else 1
            scale, own = peak / divisor, 1
            unit = (scale * trace).log2().round().neg().nan_to_num(0, 0, 0).exp2()[:, None]
            first = (unit * _USEFUL_TRACE).clamp(max=1) if self.anchored else factors
            factors = torch.cat([first, factors * (c / peak), unit * _FACTORS.to(unit)], 1)
        found = self._half_logdets(gradients, diagonal, scale, factors, own)
        del gradients
        values = {name: value[:, own] for name, value in found.items()}
        if self.by_scale:
            values |= {f"{name}_by_scale": found[name][:, 2:] for name in _BY_SCALE}
            values["first_scale"] = scale * factors[:, 2] * (len(train) - 1)
        values |= self._shifts(stack, mean)
        return values | {"trace": c / divisor * trace, "shift": c * values["shift"]}

    def _shifts(self, stack: Stack, train_mean: Tensor) -> Tensors:
        """‖ḡ_train − ḡ_test‖², less the test set's sampling variance.

        `shift` takes off all of that variance, as for independent examples. A stratified test set
        has none between classes, so `squared_shift` takes off only the part within classes. Its
        deviation is that over draws of the whole test set, which all seeds share.
        """
        test = random_part(stack.samples.test, _TEST_EXAMPLES, "dispersion", stack.seeds)
        gradients = SetGradients(stack, test)
        mean, diagonal = mean_and_diagonal(gradients)
        shift, scatter = train_mean - mean, diagonal.sum(1, dtype=torch.float64)
        within, pairs = scatter, len(test) * max(1, len(test) - 1)
        if self.setup.facts.task == "classification":
            within = (scatter - _between_classes(gradients, mean)).clamp(min=0)
        square = shift.square().sum(1, dtype=torch.float64)
        spread = gradients.projections(shift).double().std(1, correction=0)
        return {
            "shift": square - scatter / pairs,
            "squared_shift": square - within / pairs,
            "squared_shift_deviation": 2 * spread / math.sqrt(len(stack.samples.test)),
        }

    def _half_logdets(
        self, gradients: SetGradients, diagonal: Tensor, scale: float, factors: Tensor, own: int
    ) -> Tensors:
        """Each log-det of the scatter matrix times `scale` times `factors`, (seeds, factors).

        `own` is the place of the step's own factor.
        """
        scales = scale * factors
        if self.exact and not self.anchored:
            logdets = gradients.exact_half_logdets(scales)
            found = Bracket(logdets, torch.zeros_like(logdets), torch.zeros_like(logdets))
        else:
            tolerance = self.setup.config.probes.covariance.tolerance
            # Many seeds' values are only wanted as a mean, in which their errors average out.
            sampled = self.setup.facts.seeds / self.stride if self.stride > 1 else 1
            scatter = math.inf if self.anchored else _SCATTER * math.sqrt(sampled)
            found = gradients.lanczos_half_logdets(scale, factors, diagonal, tolerance, scatter)
            if self.anchored:
                exact = gradients.exact_half_logdets(scales[:, own, None])
                found = found.anchored(factors == factors[:, own, None], exact)
        diagonals = half_logdet_of_diagonal(diagonal, scales[:, own, None].to(diagonal))[:, None]
        if self.by_scale:
            rough = half_logdets_of_diagonal(diagonal, scales)
            diagonals = rough * (diagonals / rough[:, own, None]).nan_to_num(1, 1, 1)
        fields = {"": found.upper, "_width": found.width, "_deviation": found.deviation}
        return {"diagonal": diagonals} | {
            name + suffix: field[..., group]
            for group, name in enumerate(("logdet", "layers"))
            for suffix, field in fields.items()
        }


def _between_classes(gradients: SetGradients, mean: Tensor) -> Tensor:
    """An unbiased estimate of Σ_k n_k‖ḡ_k − ḡ‖² over the classes k, from one random sign each."""
    stack, labels = gradients.stack, gradients.split.labels.cpu()
    classes = (labels - labels.amin(1, keepdim=True)).long()
    counts = torch.zeros(len(labels), int(classes.max()) + 1)
    counts.scatter_add_(1, classes, torch.ones(classes.shape))
    generators = [stream("class signs", seed, stack.step) for seed in stack.seeds]
    weights = (signs(generators, counts.shape[1]) / counts.sqrt()).gather(1, classes).to(mean)
    total = gradients.combination(weights) - weights.sum(1, keepdim=True) * mean
    return total.square().sum(1, dtype=torch.float64)


PROBE = Covariance
