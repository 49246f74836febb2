"""Products of a matrix too large for the cache with one or two vectors, or with its transpose.

Each reads it from memory once. Several rows are read side by side, which keeps the memory busy.
BLAS would read the matrix once for each vector, or else copy it first. With one vector, the
second's work repeats the first's.
"""

from itertools import product

from torch import Tensor

from .compiler import Floats, Integer, Kernel, Queue
from .language import FLOAT, Code, Value, Variable

MOST_VECTORS = 2
_ROWS = 4
# How many numbers ahead each row is fetched.
_AHEAD = 256
# A Gram matrix takes this many numbers of each row at a time, which stay in the cache.
_GRAM_COLUMNS = 1024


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


def add_gram(queue: Queue, out: Tensor, rows: Tensor, keep: bool) -> None:
    """`out` gets rows rowsᵀ, on and below its diagonal at least. `keep` adds to it.

    The rows are read where they lie, and `multiply` would first transpose them.
    """
    _, count, size = rows.shape
    arguments = *queue.rows(out, count, count), *queue.rows(rows, count, size)
    queue.add(_add_gram, *arguments, count, size, keep)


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


@Kernel
def _add_gram(
    code: Code, out: Floats, rows: Floats, count: Integer, size: Integer, keep: Integer
) -> None:
    """A square tile of inner products fills the registers."""
    lanes, side = code.lanes, 5 if code.processor.registers > 16 else 3

    def places(first: Value) -> list[Value]:
        """Rows past the end repeat the last one, and store the same values again."""
        return [(first + each).at_most(count - 1) for each in range(side)]

    for start in code.range(0, size, _GRAM_COLUMNS):
        part, adds = rows.part(0, start), (keep > 0) | (start > 0)
        for top in code.range(0, count, side):
            for left in code.range(0, top + 1, side):
                tile = list(product(places(top), places(left)))
                lines = [[part.row(each) for each in places(first)] for first in (top, left)]
                sums = [Variable(code.constant(FLOAT, 0.0, lanes)) for _ in tile]
                # The tiles of a row take turns to fetch what the next row of tiles begins with.
                coming = part.row(top + side + left * side // (top + side))
                for column, mask in code.vectors((size - start).at_most(_GRAM_COLUMNS), lanes):
                    (coming + column).prefetch()
                    others = [(line + column).load(lanes, mask) for line in lines[1]]
                    for i, line in enumerate(lines[0]):
                        value = (line + column).load(lanes, mask)
                        for total, other in zip(sums[i * side :], others, strict=False):
                            total.value = value.times_plus(other, total.value)
                entries = [out.row(row) + other for row, other in tile]
                before = [entry[0].where(adds, 0) for entry in entries]
                for entry, old, total in zip(entries, before, sums, strict=True):
                    entry[0] = old + total.value.reduced(Value.__add__).lane(0)
