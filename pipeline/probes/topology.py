"""The probe of the family `topology`: distances between the iterates of SGD after training."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...analysis.estimators.geometry import subset_edges, tree_sizes
from ...analysis.families.topology import METRICS, IterateSettings
from ..builders.setup import Setup
from ..engine.hardware import STATE_BUDGET
from ..engine.network import Tensors
from ..engine.per_example import product
from ..engine.rng import signs, stream
from ..engine.sampling import random_part
from ..engine.stack import Stack
from ..engine.state import StateAllocator
from .base import ArraySpec, Cost, MoveProbe, Moves, Reader

# Every step evaluates the loss on some examples: by default a tenth, within these limits.
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 50, 200
# Above this many dimensions the moves are kept in bfloat16. That halves the memory, and the
# coordinates' rounding errors average out in a distance.
_FULL_PRECISION_UP_TO = 4096


class _Sketch:
    """A count sketch: coordinates get random signs, and are summed in `width` random groups.

    Squared lengths are unbiased, and a length has a relative deviation of at most 1/√(2·width).
    """

    def __init__(self, size: int, width: int, device: torch.device) -> None:
        generator, padded = stream("iterate sketch"), math.ceil(size / width) * width
        order = torch.from_numpy(generator.permutation(padded))
        self._signs = (signs([generator], padded) * (order < size)).view(-1, width).to(device)
        self._order = order.clamp(max=size - 1).to(device)

    def __call__(self, vectors: Tensor) -> Tensor:
        """(seeds, size) to (seeds, width)."""
        grouped = vectors.index_select(1, self._order).unflatten(1, self._signs.shape)
        return grouped.mul_(self._signs).sum(1)


def path_distances(moves: Tensor) -> Tensor:
    """The condensed distances between the running sums of `moves` (steps, dimensions).

    It takes the Gram matrix of the moves, and sums that in float64. A float32 Gram matrix of the
    iterates themselves would lose the short distances, which are those that a spanning tree uses.
    """
    gram = product(moves, moves.T).cpu().double().cumsum_(0).cumsum_(1)
    norms = gram.diagonal().clone()
    first, second = torch.triu_indices(len(gram), len(gram), 1)
    return gram.mul_(-2).add_(norms).add_(norms[:, None])[first, second].clamp_(min=0).sqrt_()


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, spill: Path | None) -> Tensor:
    """In memory where they fit, and otherwise in a file under `spill`."""
    cpu = torch.device("cpu")
    size = math.prod(shape) * dtype.itemsize
    if size > STATE_BUDGET.bytes(cpu):
        return StateAllocator(cpu, spill).zeros(shape, dtype)
    # NumPy's zeros take no memory until they are written.
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)


class Iterates(MoveProbe):
    """For each metric, the condensed `distances_METRIC` between plain SGD's iterates.

    `edges_METRIC` joins the edge lengths of minimum spanning trees over random subsets of the
    iterates, whose sizes are in `shared.sizes`.
    """

    name = "iterates"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, n = setup.config.probes.of(IterateSettings), setup.facts.n_train
        default = min(max(n // 10, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        self.examples = min(n, settings.examples or default)
        self.width = min(setup.traits.size, settings.dimensions)
        self.sizes = tree_sizes(self.steps)

    def array_specs(self) -> dict[str, ArraySpec]:
        pairs, edges = math.comb(self.steps, 2), sum(self.sizes) - len(self.sizes)
        return {
            f"{kind}_{metric}": ArraySpec((length,), torch.float32)
            for kind, length in (("distances", pairs), ("edges", edges))
            for metric in METRICS
        }

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"sizes": torch.tensor(self.sizes), "dimensions": torch.tensor(self.width)}

    def cost(self) -> Cost:
        # `path_distances` holds a seed's moves in float32, and about 24 bytes for each two steps.
        return Cost(
            super().cost().examples + self.steps * self.examples,
            memory=self.steps * (4 * (self.width + self.examples) + 24 * self.steps),
            disk=self.steps * (2 * self.width + 4 * self.examples),
        )

    def start(self) -> None:
        super().start()
        setup = self.setup
        steps = setup.config.seeds, self.steps
        dtype = torch.bfloat16 if self.width > _FULL_PRECISION_UP_TO else torch.float32
        self.scratch["moves"] = _zeros((*steps, self.width), dtype, setup.spill)
        self.scratch["losses"] = _zeros((*steps, self.examples), torch.float32, setup.spill)
        exact = self.width == setup.traits.size
        self._sketch = None if exact else _Sketch(setup.traits.size, self.width, setup.device)

    def reader(self, stack: Stack) -> Reader:
        moves = Moves(list(stack.weights.values()))
        # A copy can stay in evaluation mode. Switching at every step would slow small nets.
        network = stack.network.copy()
        subset = random_part(stack.samples.train, self.examples, "iterate examples", stack.seeds)
        inputs = [part.inputs() for part in stack.chunks(subset)]
        # When a step is read, the next batch may already have moved the running statistics.
        buffers = {name: value.clone() for name, value in stack.buffers.items()}

        def read() -> Tensors:
            stack.seed_randomness("evaluation", stack.step)
            outputs = [network.outputs(stack.weights, buffers, x, False) for x in inputs]
            for name, value in buffers.items():
                value.copy_(stack.buffers[name])
            return {
                "moves": moves() if self._sketch is None else self._sketch(moves()),
                "losses": network.losses(torch.cat(outputs, 1), subset.labels),
            }

        return read

    def on_seed_end(self, stack: Stack) -> None:
        for row, seed in zip(stack.rows.tolist(), stack.seeds, strict=True):
            euclidean = path_distances(self.scratch["moves"][row].to(stack.device).float())
            loss = torch.pdist(self.scratch["losses"][row], 1) / self.examples
            for metric, distances in zip(METRICS, (euclidean.float(), loss), strict=True):
                self.arrays[f"distances_{metric}"][row] = distances
                if distances.isfinite().all():
                    # The trees depend on no analysis setting, and would slow every report.
                    generator = stream("iterate subsets", seed)
                    edges = subset_edges(distances.numpy(), self.sizes, generator)
                    self.arrays[f"edges_{metric}"][row] = torch.from_numpy(edges)
