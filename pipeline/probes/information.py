"""The probes of the family `information`: gradient covariances, and what turns them into bounds.

Throughout, c = η²/σ², b is the batch size and C is a sample covariance of per-example gradients.
`analysis/estimators/information.py` sums these arrays over the steps, and each class says what its
arrays hold.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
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
    has_batch_logdets,
)
from ..builders.setup import Setup
from ..engine.hardware import pending_values
from ..engine.network import Gradients, Tensors
from ..engine.stack import Stack
from ..engine.step import Recurring
from .base import ArraySpec, Cost, Probe, ScheduledProbe, spaced_steps
from .ops.batch_logdet import (
    Scatter,
    diagonal_half_logdet,
    scatter_of,
    scatters_by_tensor,
    statistics,
)
from .ops.gradient_shift import gradient_shift
from .ops.logdet import (
    Bracket,
    GramMatrix,
    SetGradients,
    half_logdet_of_diagonal,
    half_logdets_of_diagonal,
    mean_and_diagonal,
)
from .ops.virtual_noise import NoiseDraw

# `BatchGradients`: the arrays that are sums over a bin, and those of a bin's first step.
_SUMS = ("steps", "scale", "trace", "logdet", "variance", "batch_trace", "batch_variance")
_FIRSTS = ("first_logdet", "first_variance", "first_layers", "first_diagonal")
# Steps whose scales c/b are in one octave, or this many octaves apart, are counted together.
_OCTAVES = 16

# `Covariance`: its arrays with a value for each point, and those also kept for each scale.
_BY_POINT = (
    *("trace", "diagonal", "shift", "logdet", "layers"),
    *("logdet_width", "layers_width", "logdet_deviation", "layers_deviation"),
    *("squared_shift", "squared_shift_deviation"),
)
_BY_SCALE = ("logdet", "layers", "diagonal", "logdet_width", "layers_width")
# The values of c·tr V, to within a factor √2, at which the log-dets are recorded by scale.
_FACTORS = 2.0 ** torch.arange(-10, 26, dtype=torch.float64)
# Every seed is measured at every point up to this many seeds, or this much seeds × n × d.
_FEW_SEEDS = 10
_LITTLE_WORK = 10**8
_TINY = 10**5  # n × d
# Lanczos's relative standard deviation at one point. That of a sum over 20 points is under 2%.
_TARGET_REL_STD = 0.06
# Above this side, Lanczos and one factorization cost less than finding all the eigenvalues.
_EIGENVALUES_UP_TO = 160
# The best σ² seldom leaves c·tr V above this. Past it, anchored Lanczos need not converge.
_USEFUL_TRACE = 128

# `NoisedLosses`: the grid of σ², and the default number of points at which it is searched.
_NOISE_VARS = 1e-5 * 2.0 ** np.arange(-40, 32)
_SEARCHED_POINTS = 4

# `LossRange`: its bins, and how many steps' losses wait on the device.
_RANGE_BINS = 100
_MOST_PENDING = 100


@dataclass(frozen=True)
class _Step:
    """One step of a stack, before its statistics are taken. `scale` is its c."""

    bin: int
    scale: float
    whole: Scatter
    # At a bin's first step: each tensor's scatter matrix, and the diagonal's log-det.
    by_tensor: list[Scatter]
    of_diagonal: Tensor | None


@dataclass
class _Pending:
    """A stack's steps that wait to be factored together."""

    batch: int
    steps: list[_Step] = field(default_factory=list)
    values: int = 0
    # The latest step's recurring blocks and its scale, and the function that measures them.
    recorded: tuple[object, float, Callable[[], Scatter]] | None = None

    def scatter(self, gradients: Gradients, scale: float) -> Scatter:
        examples = gradients.examples
        assert examples is not None
        if self.recorded and self.recorded[0] is examples and self.recorded[1] == scale:
            return self.recorded[2]()
        measure = scatter_of(list(examples.values()), self.batch, scale)
        self.recorded = (examples, scale, measure) if isinstance(gradients, Recurring) else None
        return measure()


class BatchGradients(Probe):
    """Statistics of each step's own batch, whose covariance is C. Its arrays are (seeds, bins).

    The sums over a bin's steps:

        steps, scale                  1 and c
        logdet                        ½ log det(I + cC)
        trace, variance               c·tr C, and its variance term
        batch_trace, batch_variance   c·tr C/b, and its variance term

    All come from the batch. The prefix `batch_` means the covariance C/b of the batch's *mean*
    gradient, which the `standard` variant reads. The `published` one reads C itself.

    `first_NAME` is a term at the bin's first step, the only step with the log-dets by tensor
    (`layers`) and of the diagonal. `max_squared_norm` is the bin's largest ‖g_i‖². For SGD,
    `octave_steps` and `octave_scale` sum 1 and c/b by the octave of c/b, so that the whole set's
    log-dets can be read at the scales that the steps had. A large full batch gets no log-dets.
    """

    name = "batch_gradients"
    assumes_plain_steps = True
    reads_weights = False
    version = 2
    needs_examples = per_example = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, bins = setup.facts, setup.config.probes.of(BatchGradientSettings).bins
        self.edges = spaced_steps(facts.steps, bins + 1, 3 if facts.stop_loss else 2)
        self._logdets = has_batch_logdets(facts)
        self._pending: dict[int, _Pending] = {}

    def settings(self) -> dict[str, Any]:
        marker = {} if self._logdets else {"logdets": False}
        return super().settings() | {"noise_var": self.setup.facts.noise_var} | marker

    def array_specs(self) -> dict[str, ArraySpec]:
        bins = len(self.edges) - 1
        specs = dict.fromkeys(_SUMS + _FIRSTS + ("max_squared_norm",), ArraySpec((bins,), fill=0))
        if self.setup.facts.optimizer == "sgd":
            specs["octave_steps"] = ArraySpec((bins, _OCTAVES), torch.int32, 0)
            specs["octave_scale"] = ArraySpec((bins, _OCTAVES), fill=0)
        return specs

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
        factor = scale / _divisor(batch)
        pending = self._pending_of(stack, batch)
        if self._logdets:
            whole = pending.scatter(gradients, factor)
        else:
            whole = GramMatrix.of_trace(blocks, batch)
        by_tensor, of_diagonal = [], None
        if self._logdets and stack.step == self.edges[place]:
            by_tensor = scatters_by_tensor(whole, blocks, batch, factor)
            of_diagonal = diagonal_half_logdet(blocks, batch, factor)
        pending.steps.append(_Step(place, scale, whole, by_tensor, of_diagonal))
        pending.values += sum(each.matrix.numel() for each in (whole, *by_tensor))
        if pending.values >= pending_values(stack.device):
            self.flush(stack)

    def _pending_of(self, stack: Stack, batch: int) -> _Pending:
        key = stack.seeds[0]
        if key in self._pending and self._pending[key].batch != batch:  # a smaller last batch
            self.flush(stack)
        return self._pending.setdefault(key, _Pending(batch))

    @np.errstate(all="ignore")  # a diverged seed is marked, not warned about
    def flush(self, stack: Stack) -> None:
        if (pending := self._pending.pop(stack.seeds[0], None)) is None or not pending.steps:
            return
        steps, batch = pending.steps, pending.batch
        rows, bins = stack.rows.numpy()[None], np.array([[step.bin] for step in steps])
        latest = self.scratch["latest"].numpy()
        terms, last = _terms(steps, batch, self.setup.facts.parameters, latest[rows[0]])
        if not self._logdets:
            terms["logdet"] = np.full_like(terms["logdet"], np.nan)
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
    scales = np.array([[step.scale] for step in steps])
    found = statistics([step.whole for step in steps], _covariance_scales(steps, batch))
    trace, logdet = np.maximum(_rounded(found[:2]), 0)
    largest = found[2].cpu().numpy()
    # One example has no covariance. Its squared norm is at least tr C on average.
    unscaled = trace / (batch - 1) if batch > 1 else largest.copy()
    last, trace = unscaled[-1].copy(), trace * scales / _divisor(batch)
    # A small last batch of an epoch estimates tr C badly, so it takes that of the batch before.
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
    """A scatter matrix over this is a covariance. One example's scatter matrix is zero."""
    return max(1, batch - 1)


def _finer_terms(steps: list[_Step], batch: int) -> Array:
    """The log-dets by tensor and of the diagonal, (2, steps, seeds)."""
    diagonal = torch.stack([step.of_diagonal for step in steps if step.of_diagonal is not None])
    scales, by_tensor = _covariance_scales(steps, batch), [step.by_tensor for step in steps]
    layers = [statistics(same, scales)[1] for same in zip(*by_tensor, strict=True)]
    return _rounded(torch.stack([torch.stack(layers).sum(0), diagonal]))


def _covariance_scales(steps: list[_Step], batch: int) -> list[float]:
    """What turns each step's scatter matrix into cC."""
    return [step.scale / _divisor(batch) for step in steps]


def _rounded(values: Tensor) -> Array:
    """Round to float32, so that results do not depend on where a checkpoint splits the steps."""
    return values.float().double().cpu().numpy()


def _covariance_steps(setup: Setup) -> list[int]:
    facts, points = setup.facts, setup.config.probes.of(CovarianceSettings).points
    # Tiny problems fluctuate most and cost least. A seed that stops early needs points too.
    tiny = facts.n_train * facts.parameters <= _TINY
    points *= 3 if tiny else 2 if facts.stop_loss else 1
    return spaced_steps(facts.steps, points, 4 if facts.stop_loss else 2.5)


class Covariance(ScheduledProbe):
    """V = C/b over the whole training set, at a few steps. Its arrays are (seeds, points).

        logdet, layers, diagonal      ½ log det(I + cV): whole, by tensor, and of the diagonal
        NAME_width, NAME_deviation    Lanczos's bracket and standard deviation, 0 where exact
        trace                         c·tr V
        squared_shift, its _deviation ‖ḡ_train − ḡ_test‖² for `standard`, and its error
        shift                         c times that for `published`

    With many seeds, each point measures only some of them, and the rest stay NaN.

    SGD's bounds choose their σ² afterwards, and a user's loop may change its rate and batch size at
    every step. So for those it also keeps `NAME_by_scale`, (seeds, points, scales), which holds
    the term at c/b = `first_scale`·2^k.
    """

    name = "covariance"
    assumes_plain_steps = True
    version = 2
    per_example = True

    def __init__(self, setup: Setup) -> None:
        facts, settings = setup.facts, setup.config.probes.of(CovarianceSettings)
        self.side = min(facts.n_train, facts.parameters)
        self.exact = self.side <= settings.exact_up_to
        optimizer = setup.config.optimizer
        user_loop = optimizer.schedule == "own"
        self.by_scale = facts.optimizer == "sgd" and (user_loop or not facts.noise_var_fixed)
        constant = optimizer.schedule == "constant" and not optimizer.warmup
        # At a constant rate the sums need only one scale exactly, and the others serve the choice
        # of σ². Lanczos then gives those, corrected by its error at the exact one, the anchor.
        self.anchored = self.exact and self.by_scale and constant and self.side > _EIGENVALUES_UP_TO
        super().__init__(setup, _covariance_steps(setup))
        work = facts.seeds * facts.n_train * facts.parameters
        all_seeds = facts.seeds <= _FEW_SEEDS or work <= _LITTLE_WORK
        self.stride = 1 if all_seeds else math.ceil(facts.seeds / settings.seeds_per_point)
        # By each running stack's first seed, its latest learning rate.
        self._rates: dict[int, float] = {}

    def settings(self) -> dict[str, Any]:
        noise_var = self.setup.facts.noise_var
        return super().settings() | {"noise_var": noise_var, "by_scale": self.by_scale}

    def cost(self) -> Cost:
        examples = super().cost().examples // self.stride
        return Cost(examples, memory=32 * self.side**2 if self.exact else 0)

    def array_specs(self) -> dict[str, ArraySpec]:
        specs = dict.fromkeys(_BY_POINT, ArraySpec((len(self.steps),)))
        if self.by_scale:
            curve = ArraySpec((len(self.steps), len(_FACTORS)), torch.float32)
            specs |= {f"{name}_by_scale": curve for name in _BY_SCALE}
            specs["first_scale"] = ArraySpec((len(self.steps),))
        return specs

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
        # The seeds take turns: a point measures every `stride`th one.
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
        scale, factors, actual = c / divisor, torch.ones_like(trace)[:, None], 0
        if self.by_scale:
            # The factors are the largest that is needed, this step's, and then the grid. Lanczos
            # converges at the first, and so at all smaller ones too.
            peak = max(c, self.setup.config.optimizer.lr**2 / facts.noise_var) or 1.0
            last_batch = len(train) - (facts.steps_per_epoch - 1) * facts.batch_size
            peak *= facts.batch_size / last_batch if 0 < last_batch < facts.batch_size else 1
            scale, actual = peak / divisor, 1
            unit = (scale * trace).log2().round().neg().nan_to_num(0, 0, 0).exp2()[:, None]
            first = (unit * _USEFUL_TRACE).clamp(max=1) if self.anchored else factors
            factors = torch.cat([first, factors * (c / peak), unit * _FACTORS.to(unit)], 1)
        found = self._half_logdets(gradients, diagonal, scale, factors, actual)
        del gradients
        values = {name: value[:, actual] for name, value in found.items()}
        if self.by_scale:
            values |= {f"{name}_by_scale": found[name][:, 2:] for name in _BY_SCALE}
            values["first_scale"] = scale * factors[:, 2] * (len(train) - 1)
        values |= gradient_shift(stack, mean, facts.task == "classification")
        return values | {"trace": c / divisor * trace, "shift": c * values["shift"]}

    def _half_logdets(
        self, gradients: SetGradients, diagonal: Tensor, scale: float, factors: Tensor, actual: int
    ) -> Tensors:
        """Each log-det of the scatter matrix times `scale` times `factors`, (seeds, factors).

        `actual` is the index of the factor that gives this step's c.
        """
        scales = scale * factors
        if self.exact and not self.anchored:
            logdets = gradients.exact_half_logdets(scales)
            found = Bracket(logdets, torch.zeros_like(logdets), torch.zeros_like(logdets))
        else:
            tolerance = self.setup.config.probes.of(CovarianceSettings).tolerance
            # Many seeds' values are only wanted as a mean, in which their errors average out.
            sampled = self.setup.facts.seeds / self.stride if self.stride > 1 else 1
            rel_std = math.inf if self.anchored else _TARGET_REL_STD * math.sqrt(sampled)
            found = gradients.lanczos_half_logdets(scale, factors, diagonal, tolerance, rel_std)
            if self.anchored:
                exact = gradients.exact_half_logdets(scales[:, actual, None])
                found = found.anchored(factors == factors[:, actual, None], exact)
        diagonals = half_logdet_of_diagonal(diagonal, scales[:, actual, None].to(diagonal))[:, None]
        if self.by_scale:
            rough = half_logdets_of_diagonal(diagonal, scales)
            diagonals = rough * (diagonals / rough[:, actual, None]).nan_to_num(1, 1, 1)
        fields = {"": found.upper, "_width": found.width, "_deviation": found.deviation}
        return {"diagonal": diagonals} | {
            name + suffix: field[..., group]
            for group, name in enumerate(("logdet", "layers"))
            for suffix, field in fields.items()
        }


class NoisedLosses(ScheduledProbe):
    """The losses at SGD's weights plus its virtual noise, for a grid of noise variances σ².

    Its arrays are (seeds, points, variances), and NaN at the variances that a seed left out:

        train_rise, train_rise_error     the rise of the mean training loss, its error over draws
        test_rise, test_rise_deviation   that of the test loss, its deviation over examples
        lowest, highest                  the extreme losses of single examples
    """

    name = "noised_losses"
    assumes_plain_steps = True

    def __init__(self, setup: Setup) -> None:
        self.sizes, fixed = setup.config.probes.of(NoisedLossSettings), setup.facts.noise_var_fixed
        # The information is summed up to the covariance's steps, so these are among them.
        steps = _covariance_steps(setup)
        points = self.sizes.points or (len(steps) if fixed else _SEARCHED_POINTS)
        places = np.linspace(0, len(steps) - 1, min(points + 1, len(steps)))
        super().__init__(setup, [steps[round(place)] for place in places])
        self.grid = np.array([setup.facts.noise_var]) if fixed else _NOISE_VARS

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps, "noise_vars": self.grid.tolist()}

    def cost(self) -> Cost:
        facts, most = self.setup.facts, self.sizes.examples
        examples = min(most, facts.n_train) + min(most, facts.n_test)
        # Each draw is taken with both signs, at up to about ten variances.
        return Cost((len(self.steps) + self.sizes.draws) * examples * 2 * min(10, len(self.grid)))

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
        """The last weights get all the draws of the noise, and an earlier point gets one."""
        first = NoiseDraw(stack, 0, self.sizes.examples)
        spread = (first.plain.amax(1) - first.plain.amin(1)).cpu()
        spread = self.scratch["range"][stack.rows] = spread.fmax(self.scratch["range"][stack.rows])
        if stack.step == 0:
            return
        tried = first.search(self.grid, spread)
        draws = [[found for found, _ in tried.values()]]
        del first
        for number in range(1, self.sizes.draws if isinstance(at, slice) else 1):
            draw = NoiseDraw(stack, number, self.sizes.examples)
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


class LossRange(Probe):
    """The `lowest` and `highest` losses that the steps had in each bin of them, for R.

    They are (seeds, bins, 2): of single examples, and of the batches' means.
    """

    name = "loss_range"
    assumes_plain_steps = True
    reads_weights = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.edges = spaced_steps(setup.facts.steps, _RANGE_BINS + 1, 3)
        # By each running stack's first seed, the losses of its latest steps.
        self._pending: dict[int, dict[int, Tensor]] = {}

    def array_specs(self) -> dict[str, ArraySpec]:
        spec = partial(ArraySpec, (len(self.edges) - 1, 2))
        return {"lowest": spec(fill=math.inf), "highest": spec(fill=-math.inf)}

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"edges": torch.tensor(self.edges)}

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        held, losses = self._pending.get(stack.seeds[0]), gradients.losses
        if held and (len(held) == _MOST_PENDING or next(iter(held.values())).shape != losses.shape):
            self.flush(stack)
        self._pending.setdefault(stack.seeds[0], {})[stack.step] = losses

    @np.errstate(all="ignore")  # a diverged seed is marked, not warned about
    def flush(self, stack: Stack) -> None:
        if (held := self._pending.pop(stack.seeds[0], None)) is None:
            return
        losses = torch.stack(list(held.values()), 1).cpu().double().numpy()
        places = stack.rows.numpy()[:, None], np.searchsorted(self.edges, list(held), "right") - 1
        for name, extreme in (("lowest", np.minimum), ("highest", np.maximum)):
            values = np.stack([extreme.reduce(losses, 2), losses.mean(2)], 2)
            extreme.at(self.arrays[name].numpy(), places, values)
