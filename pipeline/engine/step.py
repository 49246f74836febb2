"""The passes of one training step. SAM and closures make several, with the same batch and draws."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .arithmetic import QueuedArithmetic, cross_entropy
from .backends import FusedPerceptron
from .convnet import FusedConvNet
from .kernels.compiler import Program, Queue
from .kernels.rows import gather
from .network import Gradients, Tensors
from .per_example import forget_grams
from .regularizers import Batch
from .sampling import Split
from .stack import Stack


@dataclass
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


class Recurring(Gradients):
    """Gradients whose very `sums` and `examples` the next step may bring again, with new values.

    So the optimizer and the probes can keep the kernels' calls that they made on them.
    """


class RecordedPass(StepPass):
    """The passes of a stack's steps, as one program of kernels that the first step records.

    As with a CUDA graph, each step overwrites the last one's batch and gradients.
    """

    def __init__(self, stack: Stack, size: int, purpose: str) -> None:
        pool = stack.samples.train.pool
        self._rows, labels = torch.empty((2, len(stack.seeds), size), dtype=torch.int64)
        x = pool.new_empty((*labels.shape, *pool.shape[1:]))
        super().__init__(stack, Batch(x, labels), purpose)
        self._recorded: tuple[Program, Gradients] | None = None

    @staticmethod
    def suits(stack: Stack) -> bool:
        """Whether a step is kernels alone: a fused net's cross-entropy on examples as they are."""
        network, train, changes = stack.network, stack.samples.train, stack.samples.regularizers
        convolves = isinstance(network, FusedConvNet) and network.suits_kernels(train.pool[None])
        return (
            (convolves or isinstance(network, FusedPerceptron))
            and network.loss is cross_entropy
            and train.suits_kernels
            and train.labels.dtype == torch.int64
            and not (changes.augment or changes.mixup or changes.label_smoothing)
            and not network.traits.masks
        )

    def on(self, examples: Split) -> "RecordedPass":
        """Move on to the next step's examples."""
        # Unlike torch, NumPy keeps the interpreter's lock for so small a copy, and need not wait.
        self._rows.numpy()[:] = examples.rows.numpy()
        self.batch.y.numpy()[:] = examples.labels.numpy()
        return self

    def gradients(self, examples: bool = False) -> Gradients:
        if self._recorded and examples == (self._recorded[1].examples is not None):
            program, found = self._recorded
            program()
            forget_grams((found.examples or found.sums).values())
        else:
            stack, x, y = self.stack, self.batch.x, self.batch.y
            assert isinstance(stack.network, FusedPerceptron | FusedConvNet)
            arithmetic = QueuedArithmetic(Queue(len(stack.seeds)))
            gather(arithmetic.queue, x, stack.samples.train.pool, self._rows)
            found = stack.network.gradients_by(arithmetic, stack.weights, {}, x, y, examples)
            whole = arithmetic.finish()
            self._recorded = None if whole is None else (whole, found)
        losses = torch.from_numpy(found.losses.numpy().copy())
        return Recurring(losses, found.sums, found.examples)
