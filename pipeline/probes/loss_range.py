"""The smallest and largest losses seen in training, of examples and of batches."""

import math

import numpy as np
import torch
from torch import Tensor

from ..engine.network import Gradients
from ..engine.stack import Stack
from ..run_setup import Setup
from .base import Probe, Slot, spaced_steps

_BINS = 100
_MOST_PENDING = 100


class LossRange(Probe):
    name = "loss_range"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.edges = spaced_steps(setup.facts.steps, _BINS + 1, 3)
        # By each running stack's first seed, the losses of its latest steps.
        self._pending: dict[int, dict[int, Tensor]] = {}

    def slots(self) -> dict[str, Slot]:
        """The last axis holds examples, then batch means."""
        shape = (len(self.edges) - 1, 2)
        return {"lowest": Slot(shape, fill=math.inf), "highest": Slot(shape, fill=-math.inf)}

    def shared(self) -> dict[str, Tensor | Slot]:
        return {"edges": torch.tensor(self.edges)}

    def observe(self, stack: Stack, gradients: Gradients, lr: float) -> None:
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


PROBE = LossRange
