"""Every training example's loss, along training."""

import torch

from ..engine.network import Tensors
from ..engine.stack import Stack
from ..run_setup import Setup
from .base import ScheduledProbe, Slot, spaced_steps


class LossVectors(ScheduledProbe):
    name = "loss_vectors"

    def __init__(self, setup: Setup) -> None:
        points = setup.config.probes.loss_vectors.points
        super().__init__(setup, spaced_steps(setup.facts.steps, points, None))

    def slots(self) -> dict[str, Slot]:
        return {"losses": Slot((len(self.steps), self.setup.facts.n_train), torch.float32)}

    def measure(self, stack: Stack) -> Tensors:
        train = stack.samples.train
        return {"losses": stack.losses(train) * train.loss_scale}


PROBE = LossVectors
