"""The passes of one training step. SAM and closures make several, with the same batch and draws."""

from dataclasses import dataclass

from torch import Tensor

from .network import Gradients, Tensors
from .regularizers import Batch
from .sampling import Split
from .stack import Stack


@dataclass(frozen=True)
class StepPass:
    """A stack's step on `batch`. `purpose` keys its random draws."""

    stack: Stack
    batch: Batch
    purpose: str

    @classmethod
    def of(cls, stack: Stack, examples: Split, purpose: str) -> "StepPass":
        return cls(stack, stack.training_batch(examples, purpose), purpose)

    def gradients(self, examples: bool = False) -> Gradients:
        """At the stack's weights. With `examples`, the per-example gradients too."""
        return self._run(self.stack.weights, self.stack.buffers, self.batch, examples)

    def repeat(self, weights: Tensors, places: Tensor | slice | None = None) -> Gradients:
        """At other `weights`, for all seeds or those at `places`. It moves their buffers again."""
        if places is None:
            return self._run(weights, self.stack.buffers, self.batch)
        buffers = {name: value[places] for name, value in self.stack.buffers.items()}
        gradients = self._run(weights, buffers, self.batch.map(lambda values: values[places]))
        if isinstance(places, Tensor):  # a slice gave views
            for name, value in buffers.items():
                self.stack.buffers[name][places] = value
        return gradients

    def _run(
        self, weights: Tensors, buffers: Tensors, batch: Batch, examples: bool = False
    ) -> Gradients:
        self.stack.seed_randomness(self.purpose, self.stack.step)
        network = self.stack.network
        return network.gradients(weights, buffers | batch.masks, batch.x, batch.y, examples)
