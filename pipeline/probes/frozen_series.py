"""Coordinates of the batch gradient at the frozen final weights, as Tan et al. record them.

Their code cycles through a loader that shuffles each epoch and drops a last partial batch.
"""

import torch
from torch import Tensor

from ..engine.course import Course
from .base import Slot
from .gradient_series import GradientSeries


class FrozenSeries(GradientSeries):
    name = "frozen_series"
    # Version 1 drew independent batches, and so has no `epoch_steps`.
    version = 2

    def course(self) -> Course:
        return Course("frozen steps", self.steps, self.setup.config.train.batch_size, "shuffle")

    def shared(self) -> dict[str, Tensor | Slot]:
        return {"epoch_steps": torch.tensor([self.setup.facts.n_train // self.course().batch_size])}

    def sampled(self) -> list[str]:
        names = super().sampled()
        return [name for name in names if "bias" not in name.rpartition(".")[2]] or names


PROBE = FrozenSeries
