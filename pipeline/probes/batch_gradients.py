"""Statistics of each step's own batch, gathered in bins of steps.

With C the batch's gradient covariance and c = η²/σ², the log-det and the trace are taken at every
step. The log-dets by tensor and of the diagonal are taken at the first step of each bin.

For SGD it also counts each bin's steps by their scale c/b, at which the whole set's log-dets are
then read.
"""

import bisect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...analysis.arrays import Array
from ...analysis.estimators.information_bounds import variance_term
from ..engine.network import Gradients
from ..engine.stack import Stack
from ..instruments.scatter import (
    Products,
    half_logdet,
    half_logdet_by_tensor,
    half_logdet_of_diagonal,
    mean_and_diagonal,
    scatter_matrices,
)
from ..run_setup import Setup
from .base import Probe, Slot, spaced_steps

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
    products: Products
    # At a bin's first step: each tensor's products, and the diagonal's log-det.
    by_tensor: list[Products]
    of_diagonal: Tensor | None


@dataclass
class _Pending:
    """A stack's steps that wait to be factored together."""

    batch: int
    steps: list[_Step] = field(default_factory=list)
    values: int = 0


class BatchGradients(Probe):
    name = "batch_gradients"
    version = 2
    needs_examples = per_example = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, bins = setup.facts, setup.config.probes.batch_gradients.bins
        self.edges = spaced_steps(facts.steps, bins + 1, 3 if facts.stop_loss else 2)
        self._pending: dict[int, _Pending] = {}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"noise_var": self.setup.facts.noise_var}

    def slots(self) -> dict[str, Slot]:
        bins = len(self.edges) - 1
        slots = dict.fromkeys(_SUMS + _FIRSTS + ("max_squared_norm",), Slot((bins,), fill=0))
        if self.setup.facts.optimizer == "sgd":
            slots["octave_steps"] = Slot((bins, _OCTAVES), torch.int32, 0)
            slots["octave_scale"] = Slot((bins, _OCTAVES), fill=0)
        return slots

    def start(self) -> None:
        super().start()
        # Each seed's latest batch size, and that batch's tr C.
        self.scratch["latest"] = torch.zeros(self.setup.config.seeds, 2, dtype=torch.float64)

    def shared(self) -> dict[str, Tensor | Slot]:
        return {"edges": torch.tensor(self.edges)}

    def observe(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        assert gradients.examples is not None
        blocks, batch = list(gradients.examples.values()), gradients.losses.shape[1]
        scale = lr**2 / self.setup.facts.noise_var
        place = bisect.bisect_right(self.edges, stack.step) - 1
        products, by_tensor, of_diagonal = Products.of(blocks, batch), [], None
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


PROBE = BatchGradients
