"""Kernels for a 3×3 convolution that keeps its image's size, followed by 2×2 max-pooling and ReLU.

They read images in place, so no patches are copied. The forward pass keeps the four pixels of a
pool in registers, and notes which of them won. Only that one has a gradient, so the weight's
gradient takes a quarter of the usual products.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from .compiler import ABSENT, Floats, Integer, Kernel, Queue
from .language import FLOAT, INT32, INT64, Code, Pointer, Value, Variable
from .rows import copy

# The most lanes of any CPU. A weight matrix's rows are padded to a multiple of it.
_LANES = 16
# The sign bit marks a winner that its ReLU cut off.
_CUT_OFF = -(2**31)
_CORNERS = list(product((0, 1), repeat=2))


@dataclass(frozen=True)
class Images:
    """Channels-last images inside a border, (seeds, batch, height, width, channels).

    The border is a pixel wide, and two after an odd side, so that 2×2 tiles cover the image.
    """

    framed: Tensor
    rows: int
    columns: int

    @classmethod
    def zeros(cls, seeds: int, batch: int, rows: int, columns: int, channels: int) -> "Images":
        sides = rows + 2 + rows % 2, columns + 2 + columns % 2
        return cls(
            torch.zeros((seeds, batch, *sides, channels), dtype=torch.float32), rows, columns
        )

    @classmethod
    def of(cls, queue: Queue, values: Tensor) -> "Images":
        """A copy of (seeds, batch, channels, rows, columns) values."""
        seeds, batch, channels, rows, columns = values.shape
        images = cls.zeros(seeds, batch, rows, columns, channels)
        copy(queue, images.values, values)
        return images

    @property
    def values(self) -> Tensor:
        """A view, (seeds, batch, channels, rows, columns)."""
        return self.framed[:, :, 1 : 1 + self.rows, 1 : 1 + self.columns].permute(0, 1, 4, 2, 3)

    @property
    def batch(self) -> int:
        return self.framed.shape[1]

    @property
    def channels(self) -> int:
        return self.framed.shape[4]

    @property
    def pooled(self) -> tuple[int, int]:
        """Its rows and columns after pooling, which leaves a side of 1 alone."""
        return max(1, self.rows // 2), max(1, self.columns // 2)

    def flattened(self, queue: Queue, channels_last: bool) -> Tensor:
        """A copy without the border, (seeds, batch, values)."""
        values = self.values.movedim(2, -1) if channels_last else self.values
        copy(queue, out := values.new_empty(values.shape), values)
        return out.flatten(2)

    def patches(self, queue: Queue) -> Tensor:
        """(seeds, batch · rows · columns, 3 · 3 · channels)"""
        run, pixels = 3 * self.channels, (*self.framed.shape[:2], self.rows, self.columns)
        out = self.framed.new_empty((*pixels, 3, run))
        for row in range(3):
            lines = self.framed[:, :, row:]
            copy(queue, out[..., row, :], lines.as_strided((*pixels, run), lines.stride()))
        return out.view(len(out), -1, 3 * run)

    def argument(self, queue: Queue, batch: int) -> tuple[int, ...]:
        """A matrix with a row for each example, whose columns are the images' lines."""
        _, _, height, width, channels = self.framed.shape
        start = queue.whole(self.framed, (queue.seeds, batch, height, width, channels))
        line = width * channels
        return start, batch * height * line, height * line, line


@dataclass(frozen=True)
class Pooled:
    """A layer's outputs, and which pixel won each pool.

    `winners` is int32, (seeds, batch, pools · channels). It holds where the winner's patch starts
    in the layer's input.
    """

    inputs: Images
    outputs: Images
    winners: Tensor

    def argument(self, queue: Queue) -> tuple[int, ...]:
        return queue.rows(self.winners, self.inputs.batch, self.winners.shape[2], torch.int32)


def forward(queue: Queue, inputs: Images, weight: Tensor, bias: Tensor) -> Pooled:
    """`weight` is (seeds, outputs, channels, 3, 3), and `bias` is (seeds, outputs)."""
    seeds, count, (rows, columns) = queue.seeds, weight.shape[1], inputs.pooled
    outputs = Images.zeros(seeds, inputs.batch, rows, columns, count)
    winners = torch.empty((seeds, inputs.batch, rows * columns * count), dtype=torch.int32)
    layer = Pooled(inputs, outputs, winners)
    copy(queue, shift := queue.shared(count), bias)
    pooling = *queue.rows(shift, 1, count), *layer.argument(queue)
    taps = _padded(queue, weight.permute(0, 3, 4, 2, 1))
    _add_convolution(queue, outputs, inputs, taps, pooling, rows, columns)
    return layer


def backward(queue: Queue, gradient: Images, weight: Tensor) -> Images:
    """From the gradient at a convolution's outputs, that at its inputs. Its border is not 0."""
    rows, columns = gradient.rows, gradient.columns
    outputs = Images.zeros(queue.seeds, gradient.batch, rows, columns, weight.shape[2])
    taps = _padded(queue, weight.permute(0, 3, 4, 1, 2), flipped=(1, 2))
    tiles = (rows + 1) // 2, (columns + 1) // 2
    _add_convolution(queue, outputs, gradient, taps, ABSENT * 2, *tiles)
    return outputs


def _padded(queue: Queue, taps: Tensor, flipped: tuple[int, ...] = ()) -> Tensor:
    """A copy of (seeds, 3, 3, inputs, outputs) `taps`, with zeros up to a whole vector."""
    count = taps.shape[4]
    matrix = queue.shared(*taps.shape[1:4], count + -count % _LANES)
    if count % _LANES:
        matrix[0].zero_()
    copy(queue, matrix[..., :count], taps, flipped)
    return matrix


def _add_convolution(
    queue: Queue, out: Images, images: Images, taps: Tensor, pooling: tuple[int, ...], *tiles: int
) -> None:
    channels, count, batch = images.channels, out.channels, images.batch
    if taps.shape[:4] != (queue.seeds, 3, 3, channels):
        raise ValueError(f"Expected a 3×3 kernel on {channels} channels, and got {taps.shape}")
    queue.add(
        _convolve,
        *out.argument(queue, batch),
        *images.argument(queue, batch),
        *queue.rows(taps.flatten(1, 3), 9 * channels, count + -count % _LANES),
        *pooling,
        *(batch, images.rows, images.columns, channels, count, *tiles),
    )


def _pixel(images: Floats, example: Value, row: Value, column: Value, channels: Value) -> Pointer:
    """Row and column count the border too."""
    return images.part(example, row).start + column * channels


def _widths(
    code: Code, count: Value, widths: tuple[int, ...]
) -> Iterator[tuple[Value, int, Value]]:
    """A loop over `count` numbers, in steps of the most vectors among `widths` that are needed.

    It yields for each width: the step's offset, the width, and the mask of its last vector.
    """
    step = Variable(code.integer(0))
    for offset in code.range(0, count, step):
        remaining, vectors = count - offset, code.integer(widths[0])
        for width in widths[1:]:
            vectors = code.integer(width).where(remaining > (width - 1) * code.lanes, vectors)
        step.value = vectors * code.lanes
        for width in widths:
            with code.when(vectors.equals(width)):
                yield offset, width, code.first(remaining - (width - 1) * code.lanes, code.lanes)


@Kernel
def _convolve(
    code: Code,
    out: Floats,
    images: Floats,
    taps: Floats,
    bias: Floats,
    winners: Floats,
    batch: Integer,
    rows: Integer,
    columns: Integer,
    channels: Integer,
    count: Integer,
    tile_rows: Integer,
    tile_columns: Integer,
) -> None:
    """With `winners`, each 2×2 tile is pooled. Otherwise all its pixels are stored."""
    lanes, line, run = code.lanes, images.column_stride, 3 * channels
    corners = [line * down + channels * right for down, right in _CORNERS]

    def tile(first: Value, width: int, mask: Value, example: Value, i: Value, j: Value) -> None:
        masks = [*[None] * (width - 1), mask]
        sums = [[Variable(code.constant(FLOAT, 0.0, lanes)) for _ in masks] for _ in corners]
        start = line * (2 * i) + channels * (2 * j)
        for tap_row in code.range(0, 3):
            source = images.row(example) + (start + line * tap_row)
            for term in code.range(0, run):
                row = taps.row(tap_row * run + term) + first
                weights = [(row + place * lanes).load(lanes) for place in range(width)]
                for corner, totals in zip(corners, sums, strict=True):
                    value = (source + corner)[term].repeated(lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = weight.times_plus(value, total.value)
        for pooling in code.either(winners.is_given):
            for place, mask_here in enumerate(masks):
                channel, values = first + place * lanes, [each[place].value for each in sums]
                if not pooling:
                    for (down, right), value in zip(_CORNERS, values, strict=True):
                        pixel = _pixel(out, example, 2 * i + 1 + down, 2 * j + 1 + right, count)
                        (pixel + channel).store(value, mask_here)
                    continue
                shift = (bias.start + channel).load(lanes, mask_here)
                best, winner = values[0] + shift, start.to(INT32).repeated(lanes)
                for (down, right), corner, value in list(
                    zip(_CORNERS, corners, values, strict=True)
                )[1:]:
                    # As in torch, the first of equal values wins, and NaN does too.
                    value = (value + shift).where((rows > down) & (columns > right), best)
                    wins = (value > best) | (value >= value).equals(0)
                    winner = code.like(winner, (start + corner).to(INT32)).where(wins, winner)
                    best = value.where(wins, best)
                (_pixel(out, example, i + 1, j + 1, count) + channel).store(
                    best.at_least(0), mask_here
                )
                noted = winners.row(example).to(INT32) + ((i * tile_columns + j) * count + channel)
                noted.store((winner | _CUT_OFF).where(best <= 0, winner), mask_here)

    for first, width, mask in _widths(code, count, (1, 2, 3)):
        for example in code.range(0, batch):
            for i in code.range(0, tile_rows):
                for j in code.range(0, tile_columns):
                    tile(first, width, mask, example, i, j)


@dataclass(frozen=True)
class LayerGradients:
    """`weight_sum` is (seeds, outputs, channels, 3, 3). The others are each example's.

    `bias` is (seeds, batch, outputs), and `weight` is (seeds, batch, outputs · 3 · 3 · channels).
    `convolved` is the gradient at the convolution's outputs, before pooling.
    """

    weight_sum: Tensor
    bias: Tensor
    weight: Tensor | None
    convolved: Images | None


def gradients(
    queue: Queue, layer: Pooled, gradient: Images, weight: bool, convolved: bool
) -> LayerGradients:
    """From the `gradient` at the layer's outputs. The flags ask for the fields of their names."""
    inputs, seeds = layer.inputs, queue.seeds
    batch, channels, count, (rows, columns) = (
        inputs.batch,
        inputs.channels,
        gradient.channels,
        inputs.pooled,
    )
    if gradient.framed.shape != layer.outputs.framed.shape:
        raise ValueError(f"Expected a gradient of shape {layer.outputs.framed.shape}")
    size, like = count * 9 * channels, inputs.framed
    passed, bias = (
        queue.shared(batch, rows * columns * count),
        like.new_empty((seeds, batch, count)),
    )
    spread = Images.zeros(seeds, batch, inputs.rows, inputs.columns, count) if convolved else None
    total, each = (
        like.new_empty((seeds, size)),
        like.new_empty((seeds, batch, size)) if weight else None,
    )
    common = *queue.rows(passed, batch, passed.shape[2]), *layer.argument(queue)
    queue.add(
        _unpool,
        *common,
        *gradient.argument(queue, batch),
        *queue.rows(bias, batch, count),
        *(ABSENT if spread is None else spread.argument(queue, batch)),
        *(batch, rows, columns, count, channels, like.shape[3] * channels),
    )
    queue.add(
        _weight_gradients,
        *common,
        *inputs.argument(queue, batch),
        *queue.rows(total, 1, size),
        *(ABSENT if each is None else queue.rows(each, batch, size)),
        *(batch, rows * columns, count, channels),
    )
    weight_sum = total.view(seeds, count, 3, 3, channels).permute(0, 1, 4, 2, 3)
    return LayerGradients(weight_sum, bias, each, spread)


@Kernel
def _unpool(
    code: Code,
    passed: Floats,
    winners: Floats,
    gradient: Floats,
    bias: Floats,
    spread: Floats,
    batch: Integer,
    rows: Integer,
    columns: Integer,
    count: Integer,
    channels: Integer,
    line: Integer,
) -> None:
    """`passed` gets what the ReLU lets through, `bias` its sum, and `spread` it at the winners."""
    lanes = code.lanes
    for example in code.range(0, batch):
        for channel, mask in code.vectors(count, lanes):
            total = Variable(code.constant(FLOAT, 0.0, lanes))
            for i in code.range(0, rows):
                for j in code.range(0, columns):
                    place = (i * columns + j) * count + channel
                    winner = (winners.row(example).to(INT32) + place).load(lanes, mask)
                    source = _pixel(gradient, example, i + 1, j + 1, count) + channel
                    value = source.load(lanes, mask).where(winner >= 0, 0)
                    (passed.row(example) + place).store(value, mask)
                    total.value += value
                    with code.when(spread.is_given):
                        for down, right in _CORNERS:
                            row, column = 2 * i + down, 2 * j + right
                            won = winner.equals((row * line + column * channels).to(INT32))
                            pixel = _pixel(spread, example, row + 1, column + 1, count)
                            (pixel + channel).store(value.where(won, 0), mask)
            (bias.row(example) + channel).store(total.value, mask)


@Kernel
def _weight_gradients(
    code: Code,
    passed: Floats,
    winners: Floats,
    images: Floats,
    total: Floats,
    each: Floats,
    batch: Integer,
    pools: Integer,
    count: Integer,
    channels: Integer,
) -> None:
    """An output channel's gradient is the sum of its winners' patches, each times its gradient."""
    lanes, run = code.lanes, 3 * channels
    widths = (1, 2, 3, 6) if code.processor.registers > 16 else (1, 2, 3)
    for example in code.range(0, batch):
        for first, width, mask in _widths(code, run, widths):
            places = list(product(range(3), range(width)))
            masks = [mask if place == width - 1 else None for _, place in places]
            lines = [images.part(example, row).start + first for row in range(3)]
            for channel in code.range(0, count):
                sums = [Variable(code.constant(FLOAT, 0.0, lanes)) for _ in places]
                for pool in code.range(0, pools):
                    index = pool * count + channel
                    factor = passed.row(example)[index].repeated(lanes)
                    start = (winners.row(example).to(INT32)[index] & ~_CUT_OFF).to(INT64)
                    for part, (row, place), only in zip(sums, places, masks, strict=True):
                        patch = (lines[row] + start + place * lanes).load(lanes, only)
                        part.value = patch.times_plus(factor, part.value)
                offsets = [(3 * channel + row) * run + first + at * lanes for row, at in places]
                # All loads come first, since one would wait for a masked store that it overlaps.
                before = [
                    (total.start + o).load(lanes, m) for o, m in zip(offsets, masks, strict=True)
                ]
                for part, old, offset, only in zip(sums, before, offsets, masks, strict=True):
                    (total.start + offset).store(old.where(example > 0, 0) + part.value, only)
                with code.when(each.is_given):
                    for part, offset, only in zip(sums, offsets, masks, strict=True):
                        (each.row(example) + offset).store(part.value, only)
