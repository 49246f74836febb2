"""Kernels for small symmetric matrices, on which a call of LAPACK is mostly overhead."""

import torch
from torch import Tensor

from .compiler import Doubles, Floats, Integer, Kernel, Queue, Real
from .language import DOUBLE, FLOAT, Code, Pointer, Value, Variable

# The rows that are eliminated together, so that the rest are read and written less often.
_RANK = 4
# A multiple of `_RANK`, and of any CPU's float64 lanes.
_PADDING = 8


def mirror(queue: Queue, matrices: Tensor) -> None:
    """Copy the part of each (seeds, side, side) matrix below its diagonal to that above it."""
    side = matrices.shape[1]
    queue.add(_mirror, *queue.rows(matrices, side, side), side)


@Kernel
def _mirror(code: Code, matrix: Floats, side: Integer) -> None:
    for row in code.range(0, side):
        for column in code.range(row + 1, side):
            matrix.row(row)[column] = matrix.row(column)[row]


def add_block_sums(queue: Queue, out: Tensor, matrices: Tensor, keep: bool) -> None:
    """`out` gets the sum of each square block of larger symmetric matrices. `keep` adds to it.

    Only the parts on and below the diagonals are read and written.
    """
    side = out.shape[1]
    block = matrices.shape[1] // side
    arguments = *queue.rows(out, side, side), *queue.rows(matrices, side * block, side * block)
    queue.add(_add_block_sums, *arguments, side, block, keep)


@Kernel
def _add_block_sums(
    code: Code, out: Floats, matrix: Floats, side: Integer, block: Integer, keep: Integer
) -> None:
    for row in code.range(0, side):
        for column in code.range(0, row + 1):
            total = Variable(code.constant(FLOAT, 0.0))
            for i in code.range(row * block, (row + 1) * block):
                for j in code.range(column * block, (column + 1) * block):
                    total.value += matrix.row(i.at_least(j))[j.at_most(i)]
            out.row(row)[column] = out.row(row)[column].where(keep > 0, 0) + total.value


def centred_pivots(queue: Queue, out: Tensor, grams: Tensor, scale: float) -> None:
    """Factor I + scale · HGH in float64, with H = I − 11ᵀ/side, for (seeds, side, side) `grams` G.

    `out` is (seeds, 3, side) in float64. Its rows get the pivots, whose product is the determinant,
    the diagonal of HGH, and that of G. Some pivot is not positive if the matrix is not definite.
    """
    side = grams.shape[1]
    arguments = *queue.rows(out, 3, side, torch.float64), *queue.rows(grams, side, side)
    scratch = 8 * (side + 2 * _PADDING) * (side + _PADDING + _RANK + 1)
    queue.add(_centred_pivots, *arguments, side, scale, scratch=scratch)


@Kernel
def _centred_pivots(code: Code, out: Doubles, gram: Floats, side: Integer, scale: Real) -> None:
    lanes, width = code.lanes // 2, (side + _PADDING - 1) & -_PADDING
    stride = width | _PADDING  # an odd number of cache lines, so that rows do not evict each other
    means = code.scratch.to(DOUBLE)
    factors, matrix = means + stride, means + (1 + _RANK) * stride
    zero = code.constant(DOUBLE, 0.0, lanes)

    def entries(row: Value, column: Value, mask: Value | None) -> Value:
        return (gram.row(row) + column).load(lanes, mask).to(DOUBLE)

    # HGH = G − a1ᵀ − 1aᵀ, where a is the rows' means less half the mean of all.
    everything = Variable(zero)
    for column, mask in code.vectors(side, lanes):
        total = Variable(zero)
        for row in code.range(0, side):
            total.value += entries(row, column, mask)
        (means + column).store(total.value / side.to(DOUBLE))
        everything.value += total.value
    middle = everything.value.reduced(Value.__add__) / (2 * side * side).to(DOUBLE)
    for column in code.range(0, side, lanes):
        (means + column).store((means + column).load(lanes) - middle)

    # Only the vectors from the diagonal on are kept. Past `side`, the matrix is the identity.
    for row in code.range(0, width):
        line, first = matrix + row * stride, row & -lanes
        for column in code.range(side.at_least(first) & -lanes, width, lanes):
            (line + column).store(zero)
        with code.when(row < side):
            for offset, mask in code.vectors(side - first, lanes):
                column = first + offset
                centred = entries(row, column, mask) - means[row] - (means + column).load(lanes)
                values = centred * scale
                (line + column).store(values if mask is None else values.where(mask, 0))
            out.row(2)[row] = diagonal = gram.row(row)[row].to(DOUBLE)
            out.row(1)[row] = diagonal - means[row] - means[row]
        line[row] += 1
    _eliminate(code, matrix, factors, side, stride)
    for row in code.range(0, side):
        out.start[row] = matrix[row * stride + row]


def _eliminate(code: Code, matrix: Pointer, factors: Pointer, side: Value, stride: Value) -> None:
    """Gaussian elimination of a symmetric matrix's upper part, which leaves the pivots in place."""
    lanes = code.lanes // 2
    for top in code.range(0, side, _RANK):
        lines = [matrix + (top + place) * stride for place in range(_RANK)]
        # The small block on the diagonal is factored in numbers, and then its rows in vectors.
        block = {(i, j): lines[i][top + j] for i in range(_RANK) for j in range(i, _RANK)}
        inverses, multiples = [], {}
        for i in range(_RANK):
            inverses.append(1 / block[i, i])
            for j in range(i + 1, _RANK):
                multiples[i, j] = block[i, j] * inverses[i] * -1
                for k in range(j, _RANK):
                    block[j, k] = multiples[i, j].times_plus(block[i, k], block[j, k])
        for column in code.range((top + _RANK) & -lanes, side, lanes):
            vectors = [(line + column).load(lanes) for line in lines]
            for (i, j), multiple in multiples.items():
                vectors[j] = vectors[i].times_plus(multiple, vectors[j])
            for i, vector in enumerate(vectors):
                (factors + (i * stride + column)).store(vector * (inverses[i] * -1))
            for row in code.range(top + _RANK, (column + lanes).at_most(side)):
                target = matrix + (row * stride + column)
                values = target.load(lanes)
                for i, vector in enumerate(vectors):
                    values = vector.times_plus(factors[i * stride + row], values)
                target.store(values)
        for i, line in enumerate(lines):
            line[top + i] = block[i, i]
