"""Statistics of each step's own batch, gathered in bins of steps.

With C the batch's gradient covariance and c = η²/σ², the log-det and the trace are taken at every
step. The log-dets by tensor and of the diagonal are taken at the first step of each bin.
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
    needs_examples = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, bins = setup.facts, setup.config.probes.batch_gradients.bins
        self.edges = spaced_steps(facts.steps, bins + 1, 3 if facts.stop_loss else 2)
        self._pending: dict[int, _Pending] = {}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"noise_var": self.setup.facts.noise_var}

    def slots(self) -> dict[str, Slot]:
        return dict.fromkeys(
            _SUMS + _FIRSTS + ("max_squared_norm",), Slot((len(self.edges) - 1,), fill=0)
        )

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
            of_diagonal = half_logdet_of_diagonal(diagonal, scale / (batch - 1))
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
        terms = _terms(steps, batch, self.setup.facts.parameters)
        rows, bins = stack.rows.numpy()[None], np.array([[step.bin] for step in steps])
        for name, values in terms.items():
            merge = np.add if name in _SUMS else np.maximum
            merge.at(self.arrays[name].numpy(), (rows, bins), values)
        if first := [place for place, step in enumerate(steps) if step.by_tensor]:
            finer = _finer_terms([steps[place] for place in first], batch)
            found = terms["logdet"][first], terms["variance"][first], *finer
            for name, values in zip(_FIRSTS, found, strict=True):
                self.arrays[name].numpy()[rows, bins[first]] = values


def _terms(steps: list[_Step], batch: int, parameters: int) -> dict[str, Array]:
    """Each quantity that is gathered in bins, (steps, seeds)."""
    scatter = scatter_matrices([step.products for step in steps])
    scales = np.array([[step.scale] for step in steps])
    squared_norms = torch.stack([step.products.squared_norms for step in steps])
    trace = scatter.diagonal(dim1=2, dim2=3).sum(2)
    logdet = half_logdet(scatter, _covariance_scales(steps, batch, scatter))
    trace, logdet = np.maximum(_rounded(torch.stack([trace, logdet])), 0)
    trace = trace * scales / (batch - 1)
    return {
        "steps": np.ones_like(trace),
        "scale": np.broadcast_to(scales, trace.shape),
        "trace": trace,
        "logdet": logdet,
        "variance": variance_term(trace, parameters),
        "batch_trace": trace / batch,
        "batch_variance": variance_term(trace / batch, parameters),
        "max_squared_norm": squared_norms.amax(2).cpu().numpy(),
    }


def _finer_terms(steps: list[_Step], batch: int) -> Array:
    """The log-dets by tensor and of the diagonal, (2, steps, seeds)."""
    diagonal = torch.stack([step.of_diagonal for step in steps if step.of_diagonal is not None])
    scales = _covariance_scales(steps, batch, diagonal)
    layers = half_logdet_by_tensor([step.by_tensor for step in steps], scales)
    return _rounded(torch.stack([layers, diagonal]))


def _covariance_scales(steps: list[_Step], batch: int, like: Tensor) -> Tensor:
    """What turns (steps, seeds, m, m) scatter matrices into cC."""
    return like.new_tensor([step.scale / (batch - 1) for step in steps]).view(-1, 1, 1, 1)


def _rounded(values: Tensor) -> Array:
    """To float32's precision, so that where a pause happens to cut the bulk leaves no mark."""
    return values.float().double().cpu().numpy()


PROBE = BatchGradients
