"""Coordinates of the gradient noise during further training, and their Hurst exponent.

The noise is a batch's gradient less the full one (Tan et al., Section 4.1). Take the gradients of
the step's own batch and of a second, independent batch at the same weights. The full gradient
cancels in their difference, which over √2 has the noise's variance and its correlations in time.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...analysis.arrays import Array
from ..engine.network import Gradients, Tensors
from ..engine.samples import Split, epoch_order
from ..engine.stack import Stack
from .gradient_series import GradientSeries
from .series import Reader

# It keys the random streams of the second batches.
SECOND = "second"
# With no size of its own, it has one series for this many of `gradient_series`.
_SHARE = 4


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
        stack.seed_randomness(SECOND, stack.step)
        found = stack.network.gradients(stack.weights, buffers, batch.inputs(), batch.labels, False)
        self._second = self._read(found)["series"]

    def __call__(self, gradients: Gradients) -> Tensors:
        return {"series": self._read(gradients)["series"].sub_(self._second).div_(math.sqrt(2))}


class NoiseSeries(GradientSeries):
    name = "noise_series"
    draw_type = torch.int8

    def settings(self) -> dict[str, Any]:
        probes = self.setup.config.probes
        series = probes.noise_series.series or math.ceil(probes.gradient_series.series / _SHARE)
        return {"steps": probes.gradient_series.steps, "series": series}

    def draw(self, generator: np.random.Generator) -> Array:
        return generator.choice([-1, 1], self.steps)

    def reader(self, stack: Stack) -> Reader:
        return _Difference(super().reader(stack), self.course().batch_size)

    def prepare(self, stack: Stack, lr: float) -> None:
        # Before the step's own pass, since a later one could overwrite that pass's gradients.
        if stack.step < self.steps:
            reader = self._hold(stack).read
            assert isinstance(reader, _Difference)
            reader.take_second_batch(stack)


PROBE = NoiseSeries
