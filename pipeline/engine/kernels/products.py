"""The matrix product, with the elementwise work that follows it done while it is in registers.

BLAS copies both operands into its own layout first, which for the 50 rows of a batch takes nearly
as long as multiplying them. This kernel reads the left operand where it lies, and the right one too
if its rows are short and contiguous. It takes a product in blocks that fit the cache, a block in
panels of a few vectors' width, and a panel in tiles that fill the registers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .compiler import ABSENT, Floats, Integer, Kernel, Matrix, Queue, Real
from .language import BYTE, FLOAT, Code, Pointer, Value, Variable

# The rows of the widest tile, and of the narrower ones. Each gives enough independent sums to keep
# the multipliers busy, and divides the usual sizes of a batch with little left over.
_SHORT, _TALL = 5, 10
# The numbers in the widest panel of any CPU.
_WIDEST = 64
# Rows that lie further apart than this many numbers evict each other from the cache.
_LONGEST_STRIDE = 256
# The most rows and terms of a block. Its part of the left operand stays in the second-level cache.
_BLOCK_ROWS, _BLOCK_TERMS = 240, 256
# The next block's operands are fetched during this block, if each spans at most this many numbers.
_MOST_PREFETCHED = 2**16
_LINE = 64  # bytes


def can_multiply(left: Tensor, right: Tensor) -> bool:
    """Whether `multiply` takes these operands, or their transposes."""
    return left.dtype == right.dtype == torch.float32 and 1 in right.stride()[-2:]


def multiply(
    queue: Queue,
    out: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    transposed: str = "",
    scale: float = 1.0,
    offset: float = 0.0,
    bias: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    times: Tensor | None = None,
    keep: float = 0.0,
    lower: bool = False,
) -> None:
    """out = relu(keep · out + times ∘ (gate > 0) ∘ (scale · left right + offset + bias)).

    Tensors are (seeds, rows, columns), and `bias` is (seeds, columns). `transposed` names those of
    "out", "left" and "right" whose transpose is meant, which is quicker than making a view. With
    `lower`, the part of `out` above its diagonal may be left as it was.
    """
    _, rows, inner = left.shape
    first = queue.matrix(left, rows, inner)
    if "left" in transposed:
        rows, inner, first = inner, rows, _transposed(first)
    if "right" in transposed:
        columns = right.shape[1]
        second = _transposed(queue.matrix(right, columns, inner))
    else:
        columns = right.shape[2]
        second = queue.matrix(right, inner, columns)
    if "out" in transposed:
        result = _transposed(queue.matrix(out, columns, rows))
    else:
        result = queue.matrix(out, rows, columns)
    if columns > 1 and (result[3] != 1 or (inner > 1 and 1 not in second[2:])):
        raise ValueError("Expected contiguous rows in `out`, and rows or columns in `right`")
    queue.add(
        _multiply,
        *result,
        *first,
        *second,
        *(ABSENT if bias is None else queue.rows(bias, 1, columns)),
        *(ABSENT if gate is None else queue.rows(gate, rows, columns)),
        *(ABSENT if times is None else queue.rows(times, rows, columns)),
        *(rows, inner, columns, relu, lower, scale, offset, keep),
        scratch=4 * _WIDEST * (_BLOCK_TERMS + _WIDEST),
    )


def _transposed(matrix: tuple[int, ...]) -> tuple[int, ...]:
    return matrix[0], matrix[1], matrix[3], matrix[2]


@Kernel
def _multiply(
    code: Code,
    out: Floats,
    left: Floats,
    right: Floats,
    bias: Floats,
    gate: Floats,
    times: Floats,
    rows: Integer,
    inner: Integer,
    columns: Integer,
    relu: Integer,
    lower: Integer,
    scale: Real,
    offset: Real,
    keep: Real,
) -> None:
    # Each block of terms is added to `out`. A product of no terms has one empty block.
    blocks = ((inner + (_BLOCK_TERMS - 1)) // _BLOCK_TERMS).at_least(1)
    depth = Variable(((inner + blocks - 1) // blocks).at_least(1))
    for start in code.range(0, inner.at_least(1), depth):
        terms = (inner - start).at_most(depth.value)
        is_first, is_last = start.equals(0), start + terms >= inner

        def finish(tile: _Tile, is_first: Value = is_first, is_last: Value = is_last) -> None:
            shift, kept = offset.where(is_first, 0).to(FLOAT), keep.where(is_first, 1).to(FLOAT)
            tile.change(lambda value: value.times_plus(scale.to(FLOAT), shift))
            with code.when(bias.is_given & is_first):
                tile.change(lambda value, term: value + term, bias, same_rows=True)
            with code.when(gate.is_given):
                tile.change(lambda value, by: code.like(value, 0).where(by <= 0, value), gate)
            with code.when(times.is_given):
                tile.change(lambda value, factor: value * factor, times)
            with code.when(kept.differs(0)):
                tile.change(lambda value, old: old.times_plus(kept, value), out)
            with code.when((relu > 0) & is_last):
                tile.change(lambda value: value.at_least(0))
            tile.store(out)

        for top in code.range(0, rows, _BLOCK_ROWS):
            bottom = (top + _BLOCK_ROWS).at_most(rows)
            # What comes next: the rows below, or else the next terms, or else the next seed.
            below = bottom < rows
            next_seed = is_last & below.equals(0)
            next_top = bottom.where(below, 0)
            next_start = start.where(below, (start + terms).where(is_last.equals(0), 0))
            ahead = _Prefetcher(code, next_seed)
            ahead.include(right, next_start, 0, terms.where(below.equals(0), 0), columns)
            ahead.include(left, next_top, next_start, bottom - top, terms)
            ahead.include(out, next_top, 0, bottom - top, columns)
            block = _Block(out, left.part(0, start), right.part(start, 0), top, bottom, terms)
            _take_block(code, block, columns, lower > 0, ahead, finish)


@dataclass(frozen=True)
class _Block:
    """The rows from `top` to `bottom` of a product with `terms` terms."""

    out: Matrix
    left: Matrix
    right: Matrix
    top: Value
    bottom: Value
    terms: Value


def _take_block(
    code: Code,
    block: _Block,
    columns: Value,
    lower: Value,
    ahead: "_Prefetcher",
    finish: Callable[["_Tile"], None],
) -> None:
    lanes, widest = code.lanes, code.processor.registers // 8
    step, height = Variable(code.integer(0)), Variable(code.integer(0))
    # Only the narrower tiles may be partly filled. They also follow a diagonal more closely.
    for column in code.range(0, block.bottom.where(lower, columns).at_most(columns), step):
        remaining = columns - column
        vectors = code.integer(2 if widest > 2 else 1).where(remaining > lanes, 1)
        fits = (remaining >= widest * lanes) & (lower.equals(0) | int(widest == 2))
        vectors = code.integer(widest).where(fits, vectors)
        step.value = vectors * lanes
        panel, stride = _panel(code, block.right, column, remaining, block.terms, step.value)
        ahead.next_panel(block.right, column + step.value, columns, vectors * (4 * lanes))
        for row in code.range(column.where(lower, 0).at_least(block.top), block.bottom, height):
            on_diagonal = lower & (row + _TALL <= column + lanes)
            needed = code.integer(1).where(on_diagonal, vectors)
            for width in sorted({1, 2, widest}):
                with code.when(needed.equals(width)):
                    count = _SHORT if width == widest else _TALL
                    height.value = code.integer(count)
                    last = remaining - (width - 1) * lanes
                    mask = None if width == widest else code.first(last, lanes)
                    # Rows past the end repeat the last one, and store the same values again.
                    indices = [(row + place).at_most(block.bottom - 1) for place in range(count)]
                    tile = _Tile(code, indices, column, width, mask)
                    if width == widest:
                        tile.prefetch(block.out)
                    tile.accumulate(block.left, panel, stride, block.terms, ahead)
                    finish(tile)


class _Tile:
    """Some `rows` of `width` vectors of the result, in registers. `mask` is the last vector's."""

    def __init__(
        self, code: Code, rows: list[Value], column: Value, width: int, mask: Value | None
    ) -> None:
        self.code, self.rows, self.column = code, rows, column
        self.masks = [*[None] * (width - 1), mask]
        zero = code.constant(FLOAT, 0.0, code.lanes)
        self.sums = [[Variable(zero) for _ in range(width)] for _ in rows]

    def prefetch(self, out: Matrix) -> None:
        """Fetch the place of a later tile, if the rows are too far apart for the CPU to guess."""
        with self.code.when(out.row_stride > _LONGEST_STRIDE):
            for _, place, _ in self._places(out):
                (place + out.row_stride * (2 * len(self.rows))).prefetch()

    def accumulate(
        self, left: Matrix, panel: Pointer, stride: Value, inner: Value, ahead: "_Prefetcher"
    ) -> None:
        code, lanes = self.code, self.code.lanes
        starts = [left.row(row) for row in self.rows]
        # A tile of one vector is limited by its loads, and has none to spare.
        lines = ahead.next_lines(inner) if len(self.masks) > 1 else None
        for index in code.range(0, inner):
            if lines:
                (lines[0] + index * lines[1]).prefetch()
            line, place = panel + index * stride, index * left.column_stride
            vectors = [(line + each * lanes).load(lanes) for each in range(len(self.masks))]
            for start, sums in zip(starts, self.sums, strict=True):
                factor = start[place].repeated(lanes)
                for vector, total in zip(vectors, sums, strict=True):
                    total.value = vector.times_plus(factor, total.value)

    def change(
        self, function: Callable[..., Value], other: Matrix | None = None, same_rows: bool = False
    ) -> None:
        """Apply a function of each vector, and of the one at its place in `other`."""
        if other is None:
            for total in (total for sums in self.sums for total in sums):
                total.value = function(total.value)
            return
        for total, place, mask in self._places(other, same_rows):
            total.value = function(total.value, place.load(self.code.lanes, mask))

    def store(self, out: Matrix) -> None:
        for total, place, mask in self._places(out):
            place.store(total.value, mask)

    def _places(
        self, matrix: Matrix, same_rows: bool = False
    ) -> Iterator[tuple[Variable, Pointer, Value | None]]:
        for row, sums in zip(self.rows, self.sums, strict=True):
            start = (matrix.start if same_rows else matrix.row(row)) + self.column
            for place, (total, mask) in enumerate(zip(sums, self.masks, strict=True)):
                yield total, start + place * self.code.lanes, mask


def _panel(
    code: Code, right: Matrix, column: Value, remaining: Value, inner: Value, width: Value
) -> tuple[Pointer, Value]:
    """`width` columns of `right` with contiguous rows, and their stride. It may be a copy."""
    lanes, source = code.lanes, right.start + column * right.column_stride
    by_rows = right.column_stride.equals(1) | remaining.equals(1) & right.row_stride.differs(1)
    in_place = by_rows & (remaining >= width) & (right.row_stride <= _LONGEST_STRIDE)
    with code.when(in_place.equals(0)):
        for contiguous_rows in code.either(by_rows):
            if contiguous_rows:
                for index in code.range(0, inner):
                    line, target = source + index * right.row_stride, code.scratch + index * width
                    for place, mask in code.vectors(remaining.at_most(width), lanes):
                        (target + place).store((line + place).load(lanes, mask))
                continue
            for place in code.range(0, width, lanes):
                starts = [
                    source + (place + each).at_most(remaining - 1) * right.column_stride
                    for each in range(lanes)
                ]
                for index, mask in code.vectors(inner, lanes):
                    square = _transpose([(start + index).load(lanes, mask) for start in starts])
                    for each, vector in enumerate(square):
                        (code.scratch + ((index + each) * width + place)).store(vector)
    address = source.address.where(in_place, code.scratch.address)
    return code.pointer(address, FLOAT), right.row_stride.where(in_place, width)


def _transpose(vectors: list[Value]) -> list[Value]:
    """Interleaving the halves of a square, log₂(side) times, transposes it."""
    lanes, half = len(vectors), len(vectors) // 2
    low = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    orders = low, [lane + half for lane in low]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first.shuffled(second, order) for first, second in pairs for order in orders]
    return vectors


class _Prefetcher:
    """Brings what is needed next into the cache, a line for each turn of the innermost loop."""

    def __init__(self, code: Code, next_seed: Value) -> None:
        self.code, self.next_seed = code, next_seed
        # The next address and the end of each stretch. Those of the panel, and its rows' distance.
        self.stretches: list[tuple[Variable, Value]] = []
        self.panel = [Variable(code.integer(0)) for _ in range(3)]

    def include(
        self, matrix: Matrix, row: Value, column: Value | int, rows: Value, columns: Value
    ) -> None:
        """A part of `matrix`, if it lies close together in memory."""
        start = matrix.part(row, column).start + matrix.seed_stride.where(self.next_seed, 0)
        extent = (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1
        is_new = self.next_seed.equals(0) | (matrix.seed_stride > 0)
        wanted = (extent <= _MOST_PREFETCHED) & (rows > 0) & is_new
        self.stretches.append((Variable(start.address), (start + extent.where(wanted, 0)).address))

    def next_panel(self, right: Matrix, column: Value, columns: Value, size: Value) -> None:
        """Before all else, `size` bytes of each row of `right`, if its rows are far apart."""
        wanted = (right.row_stride > _LONGEST_STRIDE) & (column < columns)
        cursor, end, pace = self.panel
        cursor.value = right.part(0, column).start.address
        end.value, pace.value = cursor.value + size.where(wanted, 0), right.row_stride * 4

    def next_lines(self, count: Value) -> tuple[Pointer, Value]:
        """Where the next `count` lines start, and the bytes between them: 0 once all are done."""
        cursor, end, stride = self.panel
        chosen = cursor.value < end.value
        start = cursor.value.where(chosen, self.code.scratch.address)
        pace = stride.value.where(chosen, 0)
        cursor.value += _LINE
        for cursor, stop in self.stretches:
            chosen = pace.equals(0) & (cursor.value < stop)
            start = cursor.value.where(chosen, start)
            pace = self.code.integer(_LINE).where(chosen, pace)
            cursor.value += (count * _LINE).where(chosen, 0)
        return self.code.pointer(start, BYTE), pace
