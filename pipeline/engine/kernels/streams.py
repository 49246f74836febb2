"""Products of a matrix too large for the cache with one or two vectors, in one reading of it.

Several rows are read side by side, which keeps the memory busy. BLAS would read the matrix once
for each vector, or else copy it first. With one vector, the second's work repeats the first's.
"""

from torch import Tensor

from .compiler import Floats, Integer, Kernel, Queue
from .language import FLOAT, Code, Value, Variable

MOST_VECTORS = 2
_ROWS = 4
# How many numbers ahead each row is fetched.
_AHEAD = 256


def combine(
    queue: Queue, out: Tensor, weights: Tensor, rows: Tensor, squared: bool = False
) -> None:
    """out += weights rows, for (seeds, vectors, count) `weights`. It may square `rows` first."""
    (_, count, size), vectors = rows.shape, _vectors(weights)
    arguments = *queue.rows(out, vectors, size), *queue.matrix(weights, vectors, count)
    queue.add(_combine, *arguments, *queue.rows(rows, count, size), vectors, count, size, squared)


def project(queue: Queue, out: Tensor, directions: Tensor, rows: Tensor) -> None:
    """out = directions rowsᵀ, for (seeds, vectors, size) `directions`."""
    (_, count, size), vectors = rows.shape, _vectors(directions)
    arguments = *queue.rows(out, vectors, count), *queue.rows(directions, vectors, size)
    queue.add(_project, *arguments, *queue.rows(rows, count, size), vectors, count, size)


def _vectors(tensor: Tensor) -> int:
    if not 0 < tensor.shape[1] <= MOST_VECTORS:
        raise ValueError(f"Expected one or two vectors, and got the shape {tuple(tensor.shape)}")
    return tensor.shape[1]


def _read(code: Code, rows: Floats, row: Value, column: Value, mask: Value | None) -> Value:
    (rows.row(row) + column + _AHEAD).prefetch()
    return (rows.row(row) + column).load(code.lanes, mask)


@Kernel
def _combine(
    code: Code,
    out: Floats,
    weights: Floats,
    rows: Floats,
    vectors: Integer,
    count: Integer,
    size: Integer,
    squared: Integer,
) -> None:
    ends = code.integer(0), vectors - 1
    for first in code.range(0, count, _ROWS):
        # Rows past the end repeat the last one, with the weight 0.
        places = [(first + each).at_most(count - 1) for each in range(_ROWS)]
        factors = [
            [
                weights.part(end, place).start[0].where(first + each < count, 0)
                for each, place in enumerate(places)
            ]
            for end in ends
        ]
        for column, mask in code.vectors(size, code.lanes):
            values = [_read(code, rows, place, column, mask) for place in places]
            values = [(value * value).where(squared > 0, value) for value in values]
            before = [(out.row(end) + column).load(code.lanes, mask) for end in ends]
            for end, old, own in zip(ends, before, factors, strict=True):
                part = values[0] * own[0]
                for value, factor in zip(values[1:], own[1:], strict=True):
                    part = value.times_plus(factor, part)
                (out.row(end) + column).store(old + part, mask)


@Kernel
def _project(
    code: Code,
    out: Floats,
    directions: Floats,
    rows: Floats,
    vectors: Integer,
    count: Integer,
    size: Integer,
) -> None:
    ends = code.integer(0), vectors - 1
    for first in code.range(0, count, _ROWS):
        places = [(first + each).at_most(count - 1) for each in range(_ROWS)]
        sums = [[Variable(code.constant(FLOAT, 0.0, code.lanes)) for _ in ends] for _ in places]
        for column, mask in code.vectors(size, code.lanes):
            factors = [(directions.row(end) + column).load(code.lanes, mask) for end in ends]
            for place, totals in zip(places, sums, strict=True):
                value = _read(code, rows, place, column, mask)
                for total, factor in zip(totals, factors, strict=True):
                    total.value = value.times_plus(factor, total.value)
        for place, totals in zip(places, sums, strict=True):
            for end, total in zip(ends, totals, strict=True):
                out.row(end)[place] = total.value.reduced(Value.__add__).lane(0)
