"""The probes of the family `trajectory`: loss vectors, and series of gradient coordinates."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...analysis.arrays import Array
from ...analysis.families.trajectory import (
    IS_CONSTANT,
    READINGS,
    GradientSeriesSettings,
    LossVectorSettings,
    NoiseSeriesSettings,
    series_sizes,
)
from ..builders.setup import Setup
from ..engine.loop import Phase
from ..engine.network import Gradients, Tensors
from ..engine.per_example import Factored
from ..engine.rng import stream
from ..engine.sampling import Split, epoch_order
from ..engine.stack import Stack
from .base import ArraySpec, Reader, ScheduledProbe, SeriesProbe, spaced_steps

# The purpose in the random streams of `NoiseSeries`' second batches.
SECOND = "second"
# By default `NoiseSeries` records one coordinate for this many of `GradientSeries`.
_SHARE = 4
# A matrix product computes about this many entries in the time that it takes to gather one.
_GATHER_COST = 24


class LossVectors(ScheduledProbe):
    """Every training example's loss along training: `losses` is (seeds, points, examples)."""

    name = "loss_vectors"

    def __init__(self, setup: Setup) -> None:
        points = setup.config.probes.of(LossVectorSettings).points
        super().__init__(setup, spaced_steps(setup.facts.steps, points, None))

    def array_specs(self) -> dict[str, ArraySpec]:
        return {"losses": ArraySpec((len(self.steps), self.setup.facts.n_train), torch.float32)}

    def measure(self, stack: Stack) -> Tensors:
        train = stack.samples.train
        return {"losses": stack.losses(train) * train.loss_scale}


class GradientSeries(SeriesProbe):
    """Coordinates of the batch gradient during further training, and their Hurst exponent.

    `series` is (seeds, steps, coordinates), and goes into the record only under the setting `keep`.
    What the analysis needs of it are the arrays of `Reading.summary`.
    """

    name = "gradient_series"
    assumes_plain_steps = True
    draw_type = torch.int32

    def stored_settings(self) -> dict[str, Any]:
        """Without `keep` at its default, so that older outputs, which have the series, serve."""
        return {k: v for k, v in super().stored_settings().items() if k != "keep" or v}

    def phase(self) -> Phase:
        return self.setup.further_steps(self.steps)

    def sampled(self) -> list[str]:
        """The tensors that coordinates are drawn from."""
        return list(self.setup.traits.shapes)

    def draw(self, generator: np.random.Generator) -> Array:
        """The (steps,) random numbers that make one surrogate of a seed's series."""
        return generator.permutation(self.steps)

    def array_specs(self) -> dict[str, ArraySpec]:
        count, surrogates = series_sizes(self.settings()["series"], self.setup.config.seeds)
        count = min(count, sum(math.prod(self.setup.traits.shapes[n]) for n in self.sampled()))
        return dict.fromkeys(READINGS[self.name].methods, ArraySpec((1 + surrogates, count))) | {
            "series": ArraySpec((self.steps, count), torch.float32),
            IS_CONSTANT: ArraySpec((count,), torch.bool, 0),
            "coordinates": ArraySpec((count,), torch.int64, 0),
            READINGS[self.name].draws: ArraySpec((surrogates, self.steps), self.draw_type, 0),
            "median": ArraySpec(),
            "shuffled": ArraySpec((surrogates,)),
            "constant": ArraySpec((), torch.int64, 0),
            "estimated": ArraySpec((), torch.int64, 0),
        }

    def start(self) -> None:
        super().start()
        shapes, sampled = self.setup.traits.shapes, set(self.sampled())
        sizes = np.array([math.prod(shape) for shape in shapes.values()])
        ends = np.cumsum(sizes * [name in sampled for name in shapes])
        skipped = np.cumsum(sizes) - ends
        coordinates = self.arrays["coordinates"].numpy()
        draws = self.arrays[READINGS[self.name].draws].numpy()
        for row, seed in enumerate(self.setup.config.seed_numbers):
            generator = stream(f"{self.name} coordinates", seed)
            drawn = nested_subset(generator, int(ends[-1]), coordinates.shape[1])
            coordinates[row] = drawn + skipped[np.searchsorted(ends, drawn, "right")]
            generator = stream(f"{self.name} shuffles", seed)
            draws[row] = [self.draw(generator) for _ in draws[row]]

    def reader(self, stack: Stack) -> Reader:
        coordinates = self.arrays["coordinates"][stack.rows]
        read = _CoordinateReader(coordinates, self.setup.traits.shapes, stack.device)
        return lambda gradients: {"series": read(gradients)}

    def on_seed_end(self, stack: Stack) -> None:
        reading = READINGS[self.name]

        def summarize(stack: Stack, row: int) -> None:
            rows = slice(row, row + 1)
            arrays = {name: self.arrays[name][rows].numpy() for name in ("series", reading.draws)}
            for name, values in reading.summary(arrays).items():
                self.arrays[name][rows] = torch.from_numpy(values)

        stack.spread(summarize, stack.rows.tolist())

    def output(self) -> Tensors:
        keep = self.settings()["keep"]
        return {name: array for name, array in self.arrays.items() if keep or name != "series"}


def nested_subset(generator: np.random.Generator, size: int, count: int) -> Array:
    """`count` distinct numbers below `size`. A smaller count gives a prefix of a larger one."""
    found, block = np.empty(0, np.int64), 1024
    while len(found) < count:
        draws = np.concatenate([found, generator.integers(size, size=block)])
        found, block = draws[np.sort(np.unique(draws, return_index=True)[1])], 2 * block
    return found[:count]


class _CoordinateReader:
    """Reads some coordinates of a batch's mean gradient.

    `coordinates`, (seeds, count), index the tensors of `shapes`, flattened and joined. A linear
    layer's summed gradient is G = Σ_i δ_i x_iᵀ, with x its inputs and δ its outputs' gradients. If
    few of its entries are wanted, each is computed as G_rc = Σ_i δ_ir x_ic, and G is not formed.
    """

    def __init__(
        self, coordinates: Tensor, shapes: Mapping[str, tuple[int, ...]], device: torch.device
    ) -> None:
        # By tensor: the entries' places in G, and for a matrix those in Gᵀ and in its two factors.
        self._indices: dict[str, tuple[Tensor, ...]] = {}
        seeds = torch.arange(len(coordinates))[:, None].expand_as(coordinates).flatten()
        flat, start, places = coordinates.flatten(), 0, []
        for name, shape in shapes.items():
            size = math.prod(shape)
            inside = ((flat >= start) & (flat < start + size)).nonzero()[:, 0]
            if len(inside):
                seed, entry = seeds[inside], flat[inside] - start
                indices = [seed * size + entry]
                if len(shape) == 2:
                    rows, columns = shape
                    row, column = entry // columns, entry % columns
                    indices.append(seed * size + column * rows + row)
                    if len(coordinates) * size > _GATHER_COST * len(inside):
                        indices += [seed * columns + column, seed * rows + row]
                self._indices[name] = tuple(index.to(device) for index in indices)
                places.append(inside)
            start += size
        self._order = torch.cat(places).argsort().to(device)

    def __call__(self, gradients: Gradients) -> Tensor:
        """The mean gradient at the coordinates, (seeds, count)."""
        parts = []
        for name, indices in self._indices.items():
            total = gradients.sums[name]
            if indices[2:] and isinstance(total, Factored):
                sides = zip((total.inputs, total.outputs.values), indices[2:], strict=True)
                inputs, outputs = (
                    side.mT.flatten(0, 1).contiguous().index_select(0, at) for side, at in sides
                )
                parts.append(inputs.mul_(outputs).sum(1))
            elif (total := gradients.sum(name)).is_contiguous():
                parts.append(total.view(-1).index_select(0, indices[0]))
            elif indices[1:] and total.mT.is_contiguous():
                parts.append(total.mT.view(-1).index_select(0, indices[1]))
            else:  # several times slower
                parts.append(total.take(indices[0]))
        seeds, batch = gradients.losses.shape
        return torch.cat(parts).index_select(0, self._order).div_(batch).view(seeds, -1)


class _Difference:
    """One stack's reader: the step's own coordinates less those of a second batch."""

    def __init__(self, read: Reader, batch_size: int) -> None:
        self._read, self._size = read, batch_size
        self._epoch: Split | None = None
        self._second = Tensor()

    def take_second_batch(self, stack: Stack) -> None:
        train, size = stack.samples.train, self._size
        epoch, place = divmod(stack.step, len(train) // size)
        if self._epoch is None or place == 0:
            self._epoch = train.part(epoch_order(SECOND, "iid", stack.seeds, epoch, len(train)))
        batch = self._epoch.part(slice(place * size, (place + 1) * size))
        # A pass moves batch-norm statistics, so this one gets copies.
        buffers = {name: value.clone() for name, value in stack.buffers.items()}
        taken = stack.training_batch(batch, SECOND)
        stack.seed_randomness(SECOND, stack.step)
        found = stack.network.gradients(
            stack.weights, buffers | taken.masks, taken.x, taken.y, False
        )
        self._second = self._read(found)["series"]

    def __call__(self, gradients: Gradients) -> Tensors:
        return {"series": self._read(gradients)["series"].sub_(self._second).div_(math.sqrt(2))}


class NoiseSeries(GradientSeries):
    """Coordinates of the gradient noise during further training, and their Hurst exponent.

    The noise is a batch's gradient less the full one (Tan et al., Section 4.1). Take the gradients
    of the step's own batch and of a second, independent batch at the same weights. The full
    gradient cancels in their difference, which over √2 has the noise's variance and its
    correlations in time.
    """

    name = "noise_series"
    draw_type = torch.int8

    def settings(self) -> dict[str, Any]:
        probes = self.setup.config.probes
        gradient, noise = probes.of(GradientSeriesSettings), probes.of(NoiseSeriesSettings)
        series = noise.series or math.ceil(gradient.series / _SHARE)
        return {"steps": gradient.steps, "series": series, "keep": gradient.keep}

    def draw(self, generator: np.random.Generator) -> Array:
        return generator.choice([-1, 1], self.steps)

    def reader(self, stack: Stack) -> Reader:
        return _Difference(super().reader(stack), self.phase().batch_size)

    def before_step(self, stack: Stack, lr: float) -> None:
        # Before the step's own pass, since a later one could overwrite that pass's gradients.
        if stack.step < self.steps:
            reader = self._hold(stack).read
            assert isinstance(reader, _Difference)
            reader.take_second_batch(stack)


class FrozenSeries(GradientSeries):
    """Coordinates of the batch gradient at the frozen final weights, as Tan et al. record them.

    Their code cycles through a loader that shuffles each epoch and drops a last partial batch.
    """

    name = "frozen_series"
    assumes_plain_steps = False
    # Version 1 drew independent batches, and so has no `epoch_steps`.
    version = 2

    def phase(self) -> Phase:
        return Phase("frozen steps", self.steps, self.setup.config.train.batch_size, "shuffle")

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"epoch_steps": torch.tensor([self.setup.facts.n_train // self.phase().batch_size])}

    def sampled(self) -> list[str]:
        names = super().sampled()
        return [name for name in names if "bias" not in name.rpartition(".")[2]] or names
