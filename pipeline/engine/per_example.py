"""Per-example gradients, as one block for each parameter tensor, and the arithmetic on them.

A block stands for the matrix J of shape (seeds, batch, size), whose rows are the examples'
gradients. The order of its columns is the block's own. A block remembers its Gram matrix, but not
through `cached_property`, which in Python 3.11 lets only one thread compute at a time.

The arithmetic is outside autograd, and on one CPU thread it goes through NumPy. Its BLAS is up to
twice as fast as torch's on AMD processors, halves the work of A Aᵀ and broadcasts without a copy,
and its log1p is vectorized. With AVX-512, large products go to gapscope's own kernel.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .kernels import streams
from .kernels.compiler import Queue, library, on_one_core, suits
from .kernels.products import can_multiply, multiply
from .kernels.symmetric import mirror

# The kernel takes a product with at least this many rows, columns, and multiplications.
_LEAST_SIDE, _LEAST_WORK = 8, 2**20
# The most matrices of one seed that it takes, and the largest A Aᵀ.
_MOST_MATRICES, _LARGEST_SQUARE = 4, 256
# From rows of this many numbers on, the kernels that stream them are the fastest.
_LONG_ROW = 2**9


@dataclass
class Dense:
    """J itself."""

    values: Tensor
    known_gram: Tensor | None = None

    @property
    def size(self) -> int:
        return self.values.shape[2]

    @property
    def stored(self) -> int:
        return self.values.numel()

    def dense(self) -> Tensor:
        return self.values

    @property
    def gram(self) -> Tensor:
        """J Jᵀ, (seeds, batch, batch)."""
        if self.known_gram is None:
            self.known_gram = product(self.values, self.values.mT)
        return self.known_gram

    def squared_norms(self) -> Tensor:
        """The diagonal of `gram`, (seeds, batch), without the rest of it."""
        return torch.linalg.vector_norm(self.values, dim=2).square_()

    def total(self) -> Tensor:
        """The sum over examples, (seeds, size)."""
        return self._sum_of_rows(squared=False) if self._streams() else self.values.sum(1)

    def combine(self, weights: Tensor) -> Tensor:
        """weights J: (seeds, vectors, batch) to (seeds, vectors, size)."""
        return self._combined(weights) if self._streams(weights) else product(weights, self.values)

    def project(self, vectors: Tensor) -> Tensor:
        """vectors Jᵀ: (seeds, vectors, size) to (seeds, vectors, batch)."""
        if not self._streams(vectors):
            return product(vectors, self.values.mT)
        seeds, batch, _ = self.values.shape
        queue, out = Queue(seeds), vectors.new_empty((seeds, vectors.shape[1], batch))
        streams.project(queue, out, vectors.contiguous(), self.values)
        queue.run()
        return out

    @np.errstate(all="ignore")
    def squares(self) -> Tensor:
        """The sum over examples of each squared entry, (seeds, size)."""
        if self._streams():
            return self._sum_of_rows(squared=True)
        if not on_one_core(self.values):
            return self.values.square().sum(1)
        values = self.values.numpy()
        return torch.from_numpy(np.einsum("sbc,sbc->sc", values, values))  # makes no squared copy

    @property
    def has_long_rows(self) -> bool:
        return self.size >= _LONG_ROW and self.values.stride(2) == 1

    def _streams(self, vectors: Tensor | None = None) -> bool:
        """Whether the kernels of `streams.py` suit it, and its product with these vectors."""
        values = self.values
        if not (self.has_long_rows and suits(values)):
            return False
        return vectors is None or (
            vectors.shape[1] <= streams.MOST_VECTORS and len(vectors) == len(values)
        )

    def _combined(self, weights: Tensor, squared: bool = False) -> Tensor:
        queue, out = Queue(len(weights)), weights.new_zeros((*weights.shape[:2], self.size))
        streams.combine(queue, out, weights, self.values, squared)
        queue.run()
        return out

    def _sum_of_rows(self, squared: bool) -> Tensor:
        return self._combined(self.values.new_ones(self.values.shape[:2])[:, None], squared)[:, 0]


@dataclass
class Factored:
    """The weight gradient of a linear map, Σ_p inputs[p] ⊗ outputs[p], never multiplied out.

    `inputs` is (seeds, batch·positions, in), and `outputs` holds the loss's gradient at the map's
    outputs, (seeds, batch·positions, out). With one position, `outputs` is also the bias's block.
    """

    inputs: Tensor
    outputs: Dense
    positions: int
    known_gram: Tensor | None = None

    @property
    def size(self) -> int:
        return self.inputs.shape[2] * self.outputs.size

    @property
    def stored(self) -> int:
        return self.inputs.numel() + self.outputs.stored

    def dense(self) -> Tensor:
        if self.positions == 1:
            return (self.inputs[..., None] * self.outputs.values[:, :, None]).flatten(2)
        by_example = (-1, self.positions)
        inputs = self.inputs.unflatten(1, by_example)
        return product(inputs.mT, self.outputs.values.unflatten(1, by_example)).flatten(2)

    @property
    def gram(self) -> Tensor:
        if self.known_gram is None:
            gram = product(self.inputs, self.inputs.mT).mul_(self.outputs.gram)
            if self.positions > 1:
                by_example = (-1, self.positions)
                gram = gram.unflatten(1, by_example).sum(2).unflatten(2, by_example).sum(3)
            self.known_gram = gram
        return self.known_gram

    def squared_norms(self) -> Tensor:
        if self.positions > 1:
            return Dense(self.dense()).squared_norms()
        return Dense(self.inputs).squared_norms().mul_(self.outputs.squared_norms())

    def total(self) -> Tensor:
        return product(self.inputs.mT, self.outputs.values).flatten(1)

    def combine(self, weights: Tensor) -> Tensor:
        weights = weights.repeat_interleave(self.positions, dim=2)[..., None]
        inputs, outputs = self.inputs[:, None], self.outputs.values[:, None]
        if self._has_fewer_inputs:
            return product((weights * inputs).mT, outputs).flatten(2)
        return product(inputs.mT, weights * outputs).flatten(2)

    def project(self, vectors: Tensor) -> Tensor:
        inputs, outputs = self.inputs[:, None], self.outputs.values[:, None]
        matrices = vectors.unflatten(2, (-1, self.outputs.size))
        if self._has_fewer_inputs:
            terms = product(outputs, matrices.mT).mul_(inputs)
        else:
            terms = product(inputs, matrices).mul_(outputs)
        return terms.view(*vectors.shape[:2], -1, self.positions * terms.shape[3]).sum(3)

    @property
    def _has_fewer_inputs(self) -> bool:
        """The work outside the matrix product is done on the narrower side."""
        return self.inputs.shape[2] < self.outputs.size

    def squares(self) -> Tensor:
        if self.positions > 1:
            return Dense(self.dense()).squares()
        return product(self.inputs.square().mT, self.outputs.values.square()).flatten(1)


Block = Dense | Factored


def weight_block(inputs: Tensor, outputs: Dense, positions: int) -> Block:
    """The form whose Gram matrix is the cheaper to compute."""
    block = Factored(inputs, outputs, positions)
    return (
        block if stays_factored(inputs.shape[2], outputs.size, positions) else Dense(block.dense())
    )


def stays_factored(inputs: int, outputs: int, positions: int) -> bool:
    return positions == 1 or positions**2 * (inputs + outputs) < inputs * outputs


def forget_grams(blocks: Iterable[Block | Tensor]) -> None:
    """For blocks whose values have been overwritten."""
    for block in blocks:
        if isinstance(block, Factored):
            block.known_gram = block.outputs.known_gram = None
        elif isinstance(block, Dense):
            block.known_gram = None


def concatenate(parts: list[Block]) -> Block:
    """One tensor's blocks for several batches, as the block of all their examples."""
    factored = [part for part in parts if isinstance(part, Factored)]
    if len(parts) == 1:
        return parts[0]
    if not factored:
        return Dense(torch.cat([part.dense() for part in parts], 1))
    outputs = Dense(torch.cat([part.outputs.values for part in factored], 1))
    inputs = torch.cat([part.inputs for part in factored], 1)
    return Factored(inputs, outputs, factored[0].positions)


@np.errstate(all="ignore")  # a diverged seed is marked, not warned about
def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`"""
    if not on_one_core(left):
        return left @ right
    if _suits_kernel(left, right):
        return _kernel_product(left, right)
    first, second = left.numpy(), right.numpy()
    if first.shape[:-1] == (1, 2) and second.shape[:-2] == (1,):
        # For two rows BLAS spends longer on packing `right` than on using it. And for so small a
        # result `matmul` would keep the interpreter's lock.
        return torch.from_numpy(np.stack([np.dot(row, second[0]) for row in first[0]])[None])
    return torch.from_numpy(first @ second)


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    """The choice is by one seed's sizes, so that the size of a stack changes no rounding."""
    if not 2 <= left.dim() == right.dim() <= 4 or not can_multiply(left, right):
        return False
    (rows, terms), columns = left.shape[-2:], right.shape[-1]
    return (
        min(rows, columns) >= _LEAST_SIDE
        and rows * terms * columns >= _LEAST_WORK
        and (left.dim() < 4 or max(left.shape[1], right.shape[1]) <= _MOST_MATRICES)
        and (rows <= _LARGEST_SQUARE or not _is_square(left, right))
        # With narrower vectors BLAS is as fast. OpenBLAS does not use these on every CPU with them.
        and library().processor.has("avx512f")
    )


def _is_square(left: Tensor, right: Tensor) -> bool:
    """Whether the product is A Aᵀ."""
    return left.data_ptr() == right.data_ptr() and left.is_set_to(right.mT)


def _kernel_product(left: Tensor, right: Tensor) -> Tensor:
    square, batch = _is_square(left, right), np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = left.new_empty((*batch, left.shape[-2], right.shape[-1]))
    tensors = [each.expand(*batch, -1, -1) for each in (out, left, right)]
    queue = Queue(batch[0] if batch else 1)
    if len(batch) == 2:
        calls = list(zip(*(each.unbind(1) for each in tensors), strict=True))
    else:
        calls = [tuple(each if batch else each[None] for each in tensors)]
    for result, first, second in calls:
        multiply(queue, result, first, second, lower=square)
        if square:
            mirror(queue, result)
    queue.run()
    return out


def add_product(target: Tensor, left: Tensor, right: Tensor, alpha: float) -> None:
    """`target += alpha * left @ right`, for (seeds, rows, columns) tensors."""
    # NumPy cannot add in place, and a huge temporary costs more than its BLAS saves.
    if on_one_core(left) and target.numel() < 2**22:
        target.add_(product(left, right), alpha=alpha)
    else:
        target.baddbmm_(left, right, alpha=alpha)


@np.errstate(all="ignore")
def cholesky_diagonal(matrices: Tensor) -> Tensor:
    """The diagonals of symmetric (..., m, m) matrices' Cholesky factors, or else NaN."""
    matrices = matrices.mT  # the same, in the order that LAPACK wants
    if on_one_core(matrices):
        with suppress(np.linalg.LinAlgError):  # it does not say which matrix failed
            return torch.from_numpy(np.linalg.cholesky(matrices.numpy())).diagonal(0, -2, -1)
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return factors.diagonal(0, -2, -1).where(failed[..., None] == 0, torch.nan)


@np.errstate(all="ignore")
def log1p(values: Tensor) -> Tensor:
    return torch.from_numpy(np.log1p(values.numpy())) if values.is_cpu else values.log1p()
