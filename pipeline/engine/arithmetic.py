"""The operations that a perceptron's passes and the optimizers are written in.

`Arithmetic` does each at once, with torch, on any device. On one CPU core, `QueuedArithmetic`
collects them as calls of the kernels in `kernels/`, and makes them all at `finish`. So a result may
be passed to further operations, but nothing else may read it before `finish`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .kernels import rows
from .kernels.compiler import Program, Queue, suits
from .kernels.products import can_multiply, multiply
from .network import Network
from .per_example import Factored, add_product, product
from .state import as_stored


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """The built-in loss of each example. Float `labels` are soft ones, (examples, classes)."""
    # With the classes on a slow axis, the softmax is vectorized over examples.
    return functional.cross_entropy(outputs.T[None], labels.t()[None], reduction="none")[0]


class Arithmetic:
    """Every tensor has the seeds as its first axis. A `weight` is (seeds, outputs, inputs)."""

    @staticmethod
    def on(tensor: Tensor) -> "Arithmetic":
        """The fastest kind for tensors like this one."""
        return QueuedArithmetic(Queue(tensor.shape[0])) if suits(tensor) else Arithmetic()

    def finish(self) -> Program | None:
        """Complete the operations so far. If kernels did all since the start, return their calls.

        Code that works on the tensors in any other way calls this first.
        """
        return None

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, mask: Tensor | None
    ) -> Tensor:
        """A linear layer's outputs, after its ReLU and its dropout mask if it has them."""
        outputs = product(x, weight.mT)
        if bias is not None:
            outputs += bias[:, None]
        if relu:
            outputs.relu_()
        return outputs if mask is None else outputs.mul_(mask)

    def evaluate(self, x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor:
        """The outputs of linear layers with ReLUs between them, from each weight and bias."""
        for place, (weight, bias) in enumerate(layers, 1):
            x = self.forward(x, weight, bias, place < len(layers), None)
        return x

    def backward(self, gradient: Tensor, weight: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        """From the gradient at a linear layer's outputs, that before the ReLU that gave its `x`."""
        gradient = torch.ops.aten.threshold_backward.default(product(gradient, weight), x, 0)
        return gradient if mask is None else gradient.mul_(mask)

    def loss(self, network: Network, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The (seeds, batch) losses, and the gradient of each at its outputs."""
        with torch.enable_grad():
            losses = network.losses(outputs.requires_grad_(), y)
            return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0].contiguous()

    def total(self, values: Tensor) -> Tensor:
        """The sum over the batch, of (seeds, batch, size) values."""
        return values.sum(1)

    def add(
        self,
        targets: Sequence[Tensor],
        terms: Sequence[Tensor | Factored],
        scale: float,
        keep: float = 1.0,
    ) -> None:
        """target = keep · target + scale · term. A factored term is multiplied straight into it."""
        if keep != 1:
            torch._foreach_mul_(list(targets), keep)
        dense, sources = [], []
        for target, term in zip(targets, terms, strict=True):
            if isinstance(term, Factored):
                add_product(target.mT, term.inputs.mT, term.outputs.values, scale)
            else:
                dense.append(target)
                sources.append(term)
        if dense:
            torch._foreach_add_(dense, sources, alpha=scale)

    def adam(
        self,
        gradient: Tensor,
        mean: Tensor,
        square: Tensor,
        corrections: Tensor,
        betas: Sequence[float],
        eps: float,
    ) -> None:
        """Move Adam's two averages toward `gradient`, and overwrite it with the step's direction.

        `corrections` are (seeds, 2): 1 − βᵗ for each of the `betas`.
        """
        first, second = corrections.T.reshape(2, -1, *[1] * (gradient.dim() - 1))
        mean.lerp_(gradient, 1 - betas[0])
        square.lerp_(gradient.square_(), 1 - betas[1])
        scale = torch.div(square, second, out=gradient).sqrt_().add_(eps).mul_(first)
        torch.div(mean, scale, out=gradient)


class QueuedArithmetic(Arithmetic):
    """What no kernel takes, such as an unusual layout or loss, goes to torch in its turn."""

    def __init__(self, queue: Queue) -> None:
        self.queue, self._is_whole = queue, True

    def finish(self) -> Program | None:
        program, was_whole, self._is_whole = self.queue.run(), self._is_whole, False
        return program if was_whole else None

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, mask: Tensor | None
    ) -> Tensor:
        if not (can_multiply(x, weight) and _has_contiguous_rows(bias, mask)):
            self.finish()
            return super().forward(x, weight, bias, relu, mask)
        out = x.new_empty((*x.shape[:2], weight.shape[1]))
        multiply(self.queue, out, x, weight, transposed="right", bias=bias, relu=relu, times=mask)
        return out

    def evaluate(self, x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor:
        if not all(can_multiply(x, weight) and _has_contiguous_rows(b) for weight, b in layers):
            return super().evaluate(x, layers)
        for weight, bias in layers[:-1]:
            hidden = self.queue.shared(x.shape[1], weight.shape[1])
            multiply(self.queue, hidden, x, weight, transposed="right", bias=bias, relu=True)
            x = hidden
        return self.forward(x, *layers[-1], False, None)

    def backward(self, gradient: Tensor, weight: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        if not (can_multiply(gradient, weight) and _has_contiguous_rows(x, mask)):
            self.finish()
            return super().backward(gradient, weight, x, mask)
        out = x.new_empty(x.shape)
        multiply(self.queue, out, gradient, weight, gate=x, times=mask)
        return out

    def loss(self, network: Network, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if network.loss is not cross_entropy or y.dtype != torch.int64:
            self.finish()
            return super().loss(network, outputs, y)
        losses, gradient = outputs.new_empty(y.shape), outputs.new_empty(outputs.shape)
        rows.softmax_loss(self.queue, losses, gradient, outputs, y)
        return losses, gradient

    def total(self, values: Tensor) -> Tensor:
        if not _has_contiguous_rows(values):
            self.finish()
            return super().total(values)
        out = values.new_empty(values.shape[::2])
        rows.sum_rows(self.queue, out, values)
        return out

    def add(
        self,
        targets: Sequence[Tensor],
        terms: Sequence[Tensor | Factored],
        scale: float,
        keep: float = 1.0,
    ) -> None:
        for target, term in zip(targets, terms, strict=True):
            if not self._queued(target, term, scale, keep):
                self.finish()
                super().add([target], [term], scale, keep)

    def adam(
        self,
        gradient: Tensor,
        mean: Tensor,
        square: Tensor,
        corrections: Tensor,
        betas: Sequence[float],
        eps: float,
    ) -> None:
        if (vectors := _as_vectors(mean, square, gradient)) is None:
            self.finish()
            super().adam(gradient, mean, square, corrections, betas, eps)
        else:
            rows.adam(self.queue, vectors[2], vectors[0], vectors[1], corrections, betas, eps)

    def _queued(self, target: Tensor, term: Tensor | Factored, scale: float, keep: float) -> bool:
        if target.dtype != torch.float32:
            return False
        if isinstance(term, Factored):
            x, gradient = term.inputs, term.outputs.values
            if target.stride(1) != 1 or not can_multiply(x, gradient):
                return False
            transposed = "out left"
            multiply(self.queue, target, x, gradient, transposed=transposed, scale=scale, keep=keep)
            return True
        if (vectors := _as_vectors(target, term)) is None:
            return False
        rows.add_scaled(self.queue, vectors[0], vectors[1], scale, keep)
        return True


def _as_vectors(first: Tensor, *others: Tensor) -> list[Tensor] | None:
    """(seeds, size) views with like entries at like places, if the layouts allow them.

    `first` is a weight or a moment, so it has no gaps.
    """
    tensors = [first, *others]
    if first.dim() != 2:
        if any(t.stride()[1:] != first.stride()[1:] or t.shape != first.shape for t in others):
            return None
        shape = as_stored(first).shape
        tensors = [each.as_strided(shape, (each.stride(0), 1)) for each in tensors]
    return tensors if _has_contiguous_rows(*tensors) else None


def _has_contiguous_rows(*tensors: Tensor | None) -> bool:
    return all(
        each is None or (each.stride()[-1] == 1 and each.dtype == torch.float32) for each in tensors
    )
