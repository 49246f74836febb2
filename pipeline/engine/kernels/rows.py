"""Kernels that go along the rows of a matrix: copying, updating, summing, and the loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .compiler import Doubles, Floats, Integer, Integers, Kernel, Queue, Real
from .functions import exp, log, log1p
from .language import DOUBLE, FLOAT, INT32, Code, Value, Variable

# The rows that are on their way from memory while one is copied, and the most numbers of each.
_ROWS_AHEAD, _MOST_AHEAD = 12, 1024
_LINE = 16  # numbers


def gather(queue: Queue, out: Tensor, pool: Tensor, places: Tensor) -> None:
    """out[seed, i] = pool[places[seed, i]], for contiguous float32 tensors `out` and `pool`.

    A place outside the pool gives NaN.
    """
    count, (examples, *shape) = places.shape[1], pool.shape
    size = math.prod(shape)
    target = queue.whole(out, (queue.seeds, count, *shape)), count * size, size, 1
    source = queue.whole(pool, pool.shape), 0, size, 1
    indices = queue.matrix(places, 1, count, torch.int64)
    queue.add(_gather, *target, *source, *indices, count, examples, size)


@Kernel
def _gather(
    code: Code,
    out: Floats,
    pool: Floats,
    places: Integers,
    count: Integer,
    examples: Integer,
    columns: Integer,
) -> None:
    for row in code.range(-_ROWS_AHEAD, count):
        with code.when(row + _ROWS_AHEAD < count):
            coming = pool.row(places.start[(row + _ROWS_AHEAD) * places.column_stride])
            for column in code.range(0, columns.at_most(_MOST_AHEAD) + _LINE - 1, _LINE):
                (coming + column).prefetch()
        with code.when(row >= 0):
            place = places.start[row * places.column_stride]
            inside = (place >= 0) & (place < examples)
            source, target = pool.row(place.where(inside, 0)), out.row(row)
            for column, mask in code.vectors(columns, code.lanes):
                values = (source + column).load(code.lanes, mask)
                (target + column).store(values.where(inside, math.nan), mask)


def copy(queue: Queue, out: Tensor, source: Tensor, flipped: Sequence[int] = ()) -> None:
    """out = source.flip(flipped), for tensors of any layout with up to four axes past the seeds."""
    shape = (queue.seeds, *out.shape[1:])
    target, start = queue.strided(out, shape), queue.strided(source, shape)
    strides = list(source.stride())
    for axis in flipped:
        start += 4 * strides[axis] * (shape[axis] - 1)
        strides[axis] *= -1
    seeds, *axes = zip(shape, out.stride(), strides, strict=True)
    # The innermost loop is the longest of those that are contiguous in the most tensors.
    inner = max(axes, key=lambda axis: (axis[0] > 1, axis[1:].count(1), axis[0]))
    axes.remove(inner)
    *outer, middle = [(1, 0, 0)] * (3 - len(axes)) + axes
    queue.add(
        _copy,
        *(target, seeds[1], middle[1], inner[1]),
        *(start, seeds[2], middle[2], inner[2]),
        *(word for axis in outer for word in axis),
        *(middle[0], inner[0]),
    )


@Kernel
def _copy(
    code: Code,
    out: Floats,
    source: Floats,
    blocks: Integer,
    out_block: Integer,
    source_block: Integer,
    planes: Integer,
    out_plane: Integer,
    source_plane: Integer,
    rows: Integer,
    columns: Integer,
) -> None:
    for contiguous in code.either(out.column_stride.equals(1) & source.column_stride.equals(1)):
        for block in code.range(0, blocks):
            for plane in code.range(0, planes):
                for row in code.range(0, rows):
                    target = out.row(row) + (block * out_block + plane * out_plane)
                    line = source.row(row) + (block * source_block + plane * source_plane)
                    if contiguous:
                        for column, mask in code.vectors(columns, code.lanes):
                            (target + column).store((line + column).load(code.lanes, mask), mask)
                        continue
                    for column in code.range(0, columns):
                        target[column * out.column_stride] = line[column * source.column_stride]


def add_scaled(queue: Queue, out: Tensor, source: Tensor, scale: float, keep: float = 1.0) -> None:
    """out = keep · out + scale · source, for (seeds, size) tensors."""
    size = out.shape[1]
    queue.add(
        _add_scaled, *queue.rows(out, 1, size), *queue.rows(source, 1, size), size, scale, keep
    )


@Kernel
def _add_scaled(
    code: Code, out: Floats, source: Floats, size: Integer, scale: Real, keep: Real
) -> None:
    for place, mask in code.vectors(size, code.lanes):
        old, term = ((each.start + place).load(code.lanes, mask) for each in (out, source))
        (out.start + place).store(term.times_plus(scale.to(FLOAT), old * keep.to(FLOAT)), mask)


def adam(
    queue: Queue,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    corrections: Tensor,
    betas: Sequence[float],
    eps: float,
) -> None:
    """`Arithmetic.adam`, for (seeds, size) tensors."""
    size = gradient.shape[1]
    vectors = [word for each in (gradient, mean, square) for word in queue.rows(each, 1, size)]
    queue.add(
        _adam, *vectors, *queue.rows(corrections, 1, 2), size, 1 - betas[0], 1 - betas[1], eps
    )


@Kernel
def _adam(
    code: Code,
    gradients: Floats,
    means: Floats,
    squares: Floats,
    corrections: Floats,
    size: Integer,
    first_rate: Real,
    second_rate: Real,
    eps: Real,
) -> None:
    first, inverse = corrections.start[0], 1 / corrections.start[1]
    for place, mask in code.vectors(size, code.lanes):
        places = [each.start + place for each in (gradients, means, squares)]
        gradient, mean, square = (each.load(code.lanes, mask) for each in places)
        mean = (gradient - mean).times_plus(first_rate.to(FLOAT), mean)
        square = (gradient * gradient - square).times_plus(second_rate.to(FLOAT), square)
        direction = mean / (((square * inverse).sqrt() + eps.to(FLOAT)) * first)
        for target, values in zip(places, (direction, mean, square), strict=True):
            target.store(values, mask)


def sum_rows(queue: Queue, out: Tensor, values: Tensor) -> None:
    """(seeds, columns) sums of (seeds, rows, columns) values."""
    _, rows, columns = values.shape
    arguments = *queue.rows(out, 1, columns), *queue.rows(values, rows, columns)
    queue.add(_sum_rows, *arguments, rows, columns)


@Kernel
def _sum_rows(code: Code, out: Floats, values: Floats, rows: Integer, columns: Integer) -> None:
    for column, mask in code.vectors(columns, code.lanes):
        total = Variable(code.constant(FLOAT, 0.0, code.lanes))
        for first in code.range(0, rows, 64):  # in two levels, so that less rounding builds up
            part = Variable(code.constant(FLOAT, 0.0, code.lanes))
            for row in code.range(first, (first + 64).at_most(rows)):
                part.value += (values.row(row) + column).load(code.lanes, mask)
            total.value += part.value
        (out.start + column).store(total.value, mask)


def square(queue: Queue, out: Tensor, values: Tensor) -> None:
    """Each entry's square, for (seeds, rows, columns) tensors."""
    _, rows, columns = values.shape
    matrices = *queue.rows(out, rows, columns), *queue.rows(values, rows, columns)
    queue.add(_square, *matrices, rows, columns)


@Kernel
def _square(code: Code, out: Floats, values: Floats, rows: Integer, columns: Integer) -> None:
    for row in code.range(0, rows):
        for column, mask in code.vectors(columns, code.lanes):
            vector = (values.row(row) + column).load(code.lanes, mask)
            (out.row(row) + column).store(vector * vector, mask)


def add_log_scatters(
    queue: Queue, out: Tensor, sums: Tensor, squares: Tensor, count: int, scale: float
) -> None:
    """Add Σ_j log(1 + scale · (squares_j − sums_j²/count)) to a float64 (seeds, 1) `out`."""
    size = sums.shape[1]
    vectors = *queue.rows(sums, 1, size), *queue.rows(squares, 1, size)
    queue.add(
        _add_log_scatters, *queue.rows(out, 1, 1, torch.float64), *vectors, size, count, scale
    )


@Kernel
def _add_log_scatters(
    code: Code,
    out: Doubles,
    sums: Floats,
    squares: Floats,
    size: Integer,
    count: Integer,
    scale: Real,
) -> None:
    total, share = Variable(code.constant(DOUBLE, 0.0, code.lanes)), -1 / count.to(FLOAT)
    for place, mask in code.vectors(size, code.lanes):
        first, second = ((each.start + place).load(code.lanes, mask) for each in (sums, squares))
        scatter = first.times_plus(first * share, second).at_least(0)
        total.value += log1p(scatter * scale.to(FLOAT)).to(DOUBLE)
    out.start[0] += total.value.reduced(Value.__add__).lane(0)


def softmax_loss(
    queue: Queue, losses: Tensor, gradients: Tensor, logits: Tensor, labels: Tensor
) -> None:
    """Each example's cross-entropy, (seeds, batch), and its gradient at the logits.

    `logits` are (seeds, batch, classes). A label that is no class gives the loss NaN.
    """
    _, batch, classes = logits.shape
    queue.add(
        _softmax_loss,
        *queue.rows(losses, 1, batch),
        *queue.rows(gradients, batch, classes),
        *queue.rows(logits, batch, classes),
        *queue.matrix(labels, 1, batch, torch.int64),
        *(batch, classes),
        scratch=4 * batch,
    )


@Kernel
def _softmax_loss(
    code: Code,
    losses: Floats,
    gradients: Floats,
    logits: Floats,
    labels: Integers,
    batch: Integer,
    classes: Integer,
) -> None:
    """A pass over all rows for each stage, so that the CPU works on several rows at once."""
    lanes, totals = code.lanes, code.scratch

    def logits_at(row: Value, column: Value, mask: Value | None) -> Value:
        values = (logits.row(row) + column).load(lanes, mask)
        return values if mask is None else values.where(mask, -math.inf)

    for row in code.range(0, batch):
        largest = Variable(code.constant(FLOAT, -math.inf, lanes))
        for column, mask in code.vectors(classes, lanes):
            largest.value = largest.value.at_least(logits_at(row, column, mask))
        losses.start[row] = largest.value.reduced(Value.at_least).lane(0)
    for row in code.range(0, batch):
        total = Variable(code.constant(FLOAT, 0.0, lanes))
        for column, mask in code.vectors(classes, lanes):
            powers = exp(logits_at(row, column, mask) - losses.start[row])
            (gradients.row(row) + column).store(powers, mask)
            total.value += powers
        totals[row] = total.value.reduced(Value.__add__).lane(0)
    for row in code.range(0, batch):
        label = labels.start[row * labels.column_stride]
        known = (label >= 0) & (label < classes)
        losses.start[row] -= logits.row(row)[label.where(known, 0)].where(known, math.nan)
        for column, mask in code.vectors(classes, lanes):
            shares = (gradients.row(row) + column).load(lanes, mask) / totals[row]
            hit = code.constant(INT32, list(range(lanes)), lanes).equals((label - column).to(INT32))
            (gradients.row(row) + column).store((shares - 1).where(hit, shares), mask)
    for row, mask in code.vectors(batch, lanes):
        sums, margins = ((each + row).load(lanes, mask) for each in (totals, losses.start))
        (losses.start + row).store(log(sums).where(sums >= 1, math.nan) + margins, mask)
