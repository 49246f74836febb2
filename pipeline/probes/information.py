"""MERGED: write this module's docstring."""

import bisect
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...analysis.arrays import Array
from ...analysis.estimators.information import variance_term
from ...analysis.families.information import (
    BatchGradientSettings,
    CovarianceSettings,
    NoisedLossSettings,
)
from ..builders.setup import Setup
from ..engine.network import Gradients, Tensors
from ..engine.rng import GaussianNoise, signs, stream
from ..engine.sampling import Split, random_part
from ..engine.stack import Stack
from ..engine.state import in_layout
from .base import ArraySpec, Probe, ScheduledProbe, spaced_steps
from .ops.hessian import split_vector
from .ops.logdet import (
    Bracket,
    GramMatrix,
    SetGradients,
    half_logdet,
    half_logdet_by_tensor,
    half_logdet_of_diagonal,
    half_logdets_of_diagonal,
    mean_and_diagonal,
    scatter_matrices,
)

# MERGED: Statistics of each step's own batch, gathered in bins of steps.
# MERGED: With C the batch's gradient covariance and c = η²/σ², the log-det and the trace are taken at every
# MERGED: step. The log-dets by tensor and of the diagonal are taken at the first step of each bin.
# MERGED: For SGD it also counts each bin's steps by their scale c/b, at which the whole set's log-dets are
# MERGED: then read.

_SUMS = ("steps", "scale", "trace", "logdet", "variance", "batch_trace", "batch_variance")
_FIRSTS = ("first_logdet", "first_variance", "first_layers", "first_diagonal")
# Steps whose scales c/b are in one octave, or this many octaves apart, are counted together.
_OCTAVES = 16
# How many matrix entries wait to be factored together.
_PENDING_VALUES = {"cpu": 2**18, "cuda": 2**26}


@dataclass(frozen=True)
class _Step:
    bin: int
    scale: float
    products: GramMatrix
    # At a bin's first step: each tensor's products, and the diagonal's log-det.
    by_tensor: list[GramMatrix]
    of_diagonal: Tensor | None


@dataclass
class _Pending:
    """A stack's steps that wait to be factored together."""

    batch: int
    steps: list[_Step] = field(default_factory=list)
    values: int = 0


class BatchGradients(Probe):
    name = "batch_gradients"
    assumes_plain_steps = True
    reads_weights = False
    version = 2
    needs_examples = per_example = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, bins = setup.facts, setup.config.probes.of(BatchGradientSettings).bins
        self.edges = spaced_steps(facts.steps, bins + 1, 3 if facts.stop_loss else 2)
        self._pending: dict[int, _Pending] = {}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"noise_var": self.setup.facts.noise_var}

    def array_specs(self) -> dict[str, ArraySpec]:
        bins = len(self.edges) - 1
        slots = dict.fromkeys(_SUMS + _FIRSTS + ("max_squared_norm",), ArraySpec((bins,), fill=0))
        if self.setup.facts.optimizer == "sgd":
            slots["octave_steps"] = ArraySpec((bins, _OCTAVES), torch.int32, 0)
            slots["octave_scale"] = ArraySpec((bins, _OCTAVES), fill=0)
        return slots

    def start(self) -> None:
        super().start()
        # Each seed's latest batch size, and that batch's tr C.
        self.scratch["latest"] = torch.zeros(self.setup.config.seeds, 2, dtype=torch.float64)

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"edges": torch.tensor(self.edges)}

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        assert gradients.examples is not None
        blocks, batch = list(gradients.examples.values()), gradients.losses.shape[1]
        scale = lr**2 / self.setup.facts.noise_var
        place = bisect.bisect_right(self.edges, stack.step) - 1
        products, by_tensor, of_diagonal = GramMatrix.of(blocks, batch), [], None
        if stack.step == self.edges[place]:
            by_tensor = products.by_tensor(blocks, batch)
            diagonal = mean_and_diagonal([(blocks, batch)])[1]
            of_diagonal = half_logdet_of_diagonal(diagonal, scale / _divisor(batch))
        step = _Step(place, scale, products, by_tensor, of_diagonal)
        key = stack.seeds[0]
        if key in self._pending and self._pending[key].batch != batch:  # a smaller last batch
            self.flush(stack)
        pending = self._pending.setdefault(key, _Pending(batch))
        pending.steps.append(step)
        pending.values += sum(each.matrix.numel() for each in (products, *by_tensor))
        if pending.values >= _PENDING_VALUES[stack.device.type]:
            self.flush(stack)

    @np.errstate(all="ignore")  # a diverged seed is marked, not warned about
    def flush(self, stack: Stack) -> None:
        if (pending := self._pending.pop(stack.seeds[0], None)) is None:
            return
        steps, batch = pending.steps, pending.batch
        rows, bins = stack.rows.numpy()[None], np.array([[step.bin] for step in steps])
        latest = self.scratch["latest"].numpy()
        terms, last = _terms(steps, batch, self.setup.facts.parameters, latest[rows[0]])
        latest[rows[0], 0], latest[rows[0], 1] = batch, last
        if "octave_steps" in self.arrays:
            scales = terms["scale"] / batch
            places = rows, bins, np.frexp(scales)[1] % _OCTAVES
            np.add.at(self.arrays["octave_steps"].numpy(), places, (scales > 0).astype(np.int32))
            np.add.at(self.arrays["octave_scale"].numpy(), places, scales)
        for name, values in terms.items():
            merge = np.add if name in _SUMS else np.maximum
            merge.at(self.arrays[name].numpy(), (rows, bins), values)
        if first := [place for place, step in enumerate(steps) if step.by_tensor]:
            finer = _finer_terms([steps[place] for place in first], batch)
            found = terms["logdet"][first], terms["variance"][first], *finer
            for name, values in zip(_FIRSTS, found, strict=True):
                self.arrays[name].numpy()[rows, bins[first]] = values


def _terms(
    steps: list[_Step], batch: int, parameters: int, before: Array
) -> tuple[dict[str, Array], Array]:
    """Each quantity that is gathered in bins, (steps, seeds), and the last step's tr C.

    `before` is (seeds, 2): the batch size and tr C of the step before these.
    """
    scatter = scatter_matrices([step.products for step in steps])
    scales = np.array([[step.scale] for step in steps])
    squared_norms = torch.stack([step.products.squared_norms for step in steps])
    trace = scatter.diagonal(dim1=2, dim2=3).sum(2)
    logdet = half_logdet(scatter, _covariance_scales(steps, batch, scatter))
    trace, logdet = np.maximum(_rounded(torch.stack([trace, logdet])), 0)
    largest = squared_norms.amax(2).cpu().numpy()
    # One example has no covariance. Its squared norm is at least tr C on average.
    unscaled = trace / (batch - 1) if batch > 1 else largest.astype(float)
    last, trace = unscaled[-1].copy(), trace * scales / _divisor(batch)
    # The few examples that end an epoch tell less about tr C than the batch before them.
    unscaled[0] = np.where(before[:, 0] >= 2 * batch, before[:, 1], unscaled[0])
    batch_trace = unscaled * scales / batch
    terms = {
        "steps": np.ones_like(trace),
        "scale": np.broadcast_to(scales, trace.shape),
        "trace": trace,
        "logdet": logdet,
        "variance": variance_term(trace, parameters),
        "batch_trace": batch_trace,
        "batch_variance": variance_term(batch_trace, parameters),
        "max_squared_norm": largest,
    }
    return terms, last


def _divisor(batch: int) -> int:
    """What turns a scatter matrix into a covariance. That of one example is zero."""
    return max(1, batch - 1)


def _finer_terms(steps: list[_Step], batch: int) -> Array:
    """The log-dets by tensor and of the diagonal, (2, steps, seeds)."""
    diagonal = torch.stack([step.of_diagonal for step in steps if step.of_diagonal is not None])
    scales = _covariance_scales(steps, batch, diagonal)
    layers = half_logdet_by_tensor([step.by_tensor for step in steps], scales)
    return _rounded(torch.stack([layers, diagonal]))


def _covariance_scales(steps: list[_Step], batch: int, like: Tensor) -> Tensor:
    """What turns (steps, seeds, m, m) scatter matrices into cC."""
    return like.new_tensor([step.scale / _divisor(batch) for step in steps]).view(-1, 1, 1, 1)


def _rounded(values: Tensor) -> Array:
    """To float32's precision, so that where a pause happens to cut the bulk leaves no mark."""
    return values.float().double().cpu().numpy()


# MERGED: The gradient covariance over the whole training set, at a few steps.
# MERGED: With V that covariance over the batch size and c = η²/σ², it records c·tr V and ½ log det(I + cV):
# MERGED: whole, by tensor, and of the diagonal. With many seeds, each step takes only some of them.
# MERGED: SGD's bounds choose their σ² afterwards, and a user's loop may change its rate and batch size at
# MERGED: every step. For those it also records each log-det as a function of the scale c/b.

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
    facts, points = setup.facts, setup.config.probes.of(CovarianceSettings).points
    # Tiny problems fluctuate most and cost least. A seed that stops early needs points too.
    tiny = facts.n_train * facts.parameters <= _TINY
    points *= 3 if tiny else 2 if facts.stop_loss else 1
    return spaced_steps(facts.steps, points, 4 if facts.stop_loss else 2.5)


class Covariance(ScheduledProbe):
    name = "covariance"
    assumes_plain_steps = True
    version = 2
    per_example = True

    def __init__(self, setup: Setup) -> None:
        facts, own = setup.facts, setup.config.probes.of(CovarianceSettings)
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

    def array_specs(self) -> dict[str, ArraySpec]:
        slots = dict.fromkeys(_NAMES, ArraySpec((len(self.steps),)))
        if self.by_scale:
            curve = ArraySpec((len(self.steps), len(_FACTORS)), torch.float32)
            slots |= {f"{name}_by_scale": curve for name in _BY_SCALE}
            slots["first_scale"] = ArraySpec((len(self.steps),))
        return slots

    def start(self) -> None:
        super().start()
        self.scratch["lr"] = torch.zeros(self.setup.config.seeds, dtype=torch.float64)

    def before_step(self, stack: Stack, lr: float) -> None:
        self._rates[stack.seeds[0]] = lr
        if stack.step in self._places:
            self.flush(stack)
        super().before_step(stack, lr)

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
            tolerance = self.setup.config.probes.of(CovarianceSettings).tolerance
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


# MERGED: The losses at SGD's weights plus its virtual noise, for a grid of noise variances σ².
# MERGED: After t steps that noise is Gaussian, with variance t·σ² on each weight. A draw is used with both
# MERGED: signs, which cancels the loss's first-order change, and at every σ², so that their order is sound.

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
    assumes_plain_steps = True

    def __init__(self, setup: Setup) -> None:
        self.sizes, fixed = setup.config.probes.of(NoisedLossSettings), setup.facts.noise_var_fixed
        # The information is summed up to the covariance's steps, so these are among them.
        steps = covariance_steps(setup)
        points = self.sizes.points or (len(steps) if fixed else _SEARCHED_POINTS)
        places = np.linspace(0, len(steps) - 1, min(points + 1, len(steps)))
        super().__init__(setup, [steps[round(place)] for place in places])
        self.grid = np.array([setup.facts.noise_var]) if fixed else _GRID

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps, "noise_vars": self.grid.tolist()}

    def array_specs(self) -> dict[str, ArraySpec]:
        names = ("train_rise", "train_rise_error", "test_rise", "test_rise_deviation")
        shape = (len(self.steps), len(self.grid))
        return dict.fromkeys((*names, "lowest", "highest"), ArraySpec(shape, torch.float32))

    def shared(self) -> dict[str, Tensor | ArraySpec]:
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


# MERGED: The smallest and largest losses seen in training, of examples and of batches.

_BINS = 100
_MOST_PENDING = 100


class LossRange(Probe):
    name = "loss_range"
    assumes_plain_steps = True
    reads_weights = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.edges = spaced_steps(setup.facts.steps, _BINS + 1, 3)
        # By each running stack's first seed, the losses of its latest steps.
        self._pending: dict[int, dict[int, Tensor]] = {}

    def array_specs(self) -> dict[str, ArraySpec]:
        """The last axis holds examples, then batch means."""
        shape = (len(self.edges) - 1, 2)
        return {
            "lowest": ArraySpec(shape, fill=math.inf),
            "highest": ArraySpec(shape, fill=-math.inf),
        }

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"edges": torch.tensor(self.edges)}

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        held = self._pending.get(stack.seeds[0])
        if held and (
            len(held) == _MOST_PENDING or next(iter(held.values())).shape != gradients.losses.shape
        ):
            self.flush(stack)
        self._pending.setdefault(stack.seeds[0], {})[stack.step] = gradients.losses

    @np.errstate(all="ignore")  # a diverged seed is marked, not warned about
    def flush(self, stack: Stack) -> None:
        if (held := self._pending.pop(stack.seeds[0], None)) is None:
            return
        losses = torch.stack(list(held.values()), 1).cpu().double().numpy()
        places = stack.rows.numpy()[:, None], np.searchsorted(self.edges, list(held), "right") - 1
        for name, extreme in (("lowest", np.minimum), ("highest", np.maximum)):
            values = np.stack([extreme.reduce(losses, 2), losses.mean(2)], 2)
            extreme.at(self.arrays[name].numpy(), places, values)
