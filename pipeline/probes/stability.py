"""Each example's loss along training, for the run and for a twin with one example swapped."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...analysis.families.stability import PathLossSettings
from ..builders.setup import Setup
from ..builders.twins import fresh_examples, fresh_from_test, with_swap
from ..engine.network import Tensors
from ..engine.stack import Stack
from .base import ArraySpec, ScheduledProbe, TwinProbe, spaced_steps


class PathLosses(ScheduledProbe):
    """`losses` (seeds, points, n + 1) of the run's training examples, and then the fresh one."""

    name = "path_losses"

    def __init__(self, setup: Setup) -> None:
        points = setup.config.probes.of(PathLossSettings).points
        super().__init__(setup, spaced_steps(setup.facts.steps, points, 2))

    def settings(self) -> dict[str, Any]:
        return asdict(self.setup.config.probes.of(PathLossSettings))

    def array_specs(self) -> dict[str, ArraySpec]:
        return {"losses": ArraySpec((len(self.steps), self.setup.facts.n_train + 1), torch.float32)}

    def start(self) -> None:
        super().start()
        self._sets = self.setup.samples.train, fresh_examples(self.setup)

    def measure(self, stack: Stack) -> Tensors:
        losses = [stack.losses(each.of_seeds(stack.rows)) for each in self._sets]
        return {"losses": torch.cat(losses, 1)}


class SwapTwin(TwinProbe, PathLosses):
    """The twin's `losses` of the same examples, and the `distance` between the final weights."""

    name = "swap_twin"

    def twin(self) -> Setup:
        return with_swap(self.setup)

    def array_specs(self) -> dict[str, ArraySpec]:
        return super().array_specs() | {"distance": ArraySpec()}

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return super().shared() | {"fresh_from_test": torch.tensor([fresh_from_test(self.setup)])}

    def on_seed_end(self, stack: Stack) -> None:
        super().on_seed_end(stack)
        final, _ = self.setup.final_tensors(stack.rows)
        squares = [
            (value - final[name]).flatten(1).square().sum(1, dtype=torch.float64)
            for name, value in stack.weights.items()
        ]
        self.write("distance", stack.rows, torch.stack(squares).sum(0).sqrt())
