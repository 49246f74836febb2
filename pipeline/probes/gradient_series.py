"""Coordinates of the batch gradient during further training, and their Hurst exponent."""

import math

import numpy as np
import torch

from ...analysis.arrays import Array
from ...analysis.families.trajectory import READINGS
from ..engine.course import Course
from ..engine.stack import Stack
from ..engine.streams import stream
from ..instruments.coordinates import CoordinateReader, nested_subset
from .base import Slot
from .series import Reader, SeriesProbe

_LEAST_SERIES = 64
# The test against the null gets at least this many degrees of freedom, however few the seeds.
_FREEDOM = 8


class GradientSeries(SeriesProbe):
    name = "gradient_series"
    draw_type = torch.int32

    def course(self) -> Course:
        return self.setup.further_steps(self.steps)

    def sampled(self) -> list[str]:
        """The tensors that coordinates are drawn from."""
        return list(self.setup.traits.shapes)

    def draw(self, generator: np.random.Generator) -> Array:
        """The (steps,) random numbers that make one surrogate of a seed's series."""
        return generator.permutation(self.steps)

    def slots(self) -> dict[str, Slot]:
        seeds, series = self.setup.config.seeds, self.settings()["series"]
        size = sum(math.prod(self.setup.traits.shapes[name]) for name in self.sampled())
        count = min(size, max(_LEAST_SERIES, math.ceil(series / seeds)))
        surrogates = 1 + math.ceil(_FREEDOM / seeds)
        return {
            "series": Slot((self.steps, count), torch.float32),
            "coordinates": Slot((count,), torch.int64, 0),
            READINGS[self.name].draws: Slot((surrogates, self.steps), self.draw_type, 0),
            "median": Slot(),
            "shuffled": Slot((surrogates,)),
            "constant": Slot((), torch.int64, 0),
            "estimated": Slot((), torch.int64, 0),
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
        read = CoordinateReader(coordinates, self.setup.traits.shapes, stack.device)
        return lambda gradients: {"series": read(gradients)}

    def finish(self, stack: Stack) -> None:
        # Estimated once here, since every report would otherwise spend most of its time on it.
        reading = READINGS[self.name]
        own = {name: self.arrays[name][stack.rows].numpy() for name in ("series", reading.draws)}
        for name, values in reading.estimate(own)._asdict().items():
            self.write(name, stack.rows, torch.from_numpy(values))


PROBE = GradientSeries
