"""Gaussian draws: the Box-Muller transform of NumPy's PCG64DXSM stream (O'Neill 2014).

The generator's state follows s ← M·s + c modulo 2¹²⁸, and any number of such steps is one step with
another M and c. So a kernel can start anywhere in a stream, and a vector's lanes can take its words
side by side.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .compiler import Floats, Integer, Integers, Kernel, Queue
from .functions import log, on_circle
from .language import FLOAT, INT32, INT64, INT128, Code, Pointer, Value, Variable

_MULTIPLIER = 0xDA942042E4DD58B5
_HALF = 2**32 - 1


def stream_states(generators: Sequence[np.random.Generator]) -> Tensor:
    """(generators, 4): the state and the increment c of each, as pairs of int64 words."""
    states = [each.bit_generator.state["state"] for each in generators]
    numbers = [state[name] for state in states for name in ("state", "inc")]
    words = np.array([(number % 2**64, number >> 64) for number in numbers], np.uint64)
    return torch.from_numpy(words.view(np.int64).reshape(-1, 4))


def draw_normal(queue: Queue, out: Tensor, states: Tensor, position: Tensor) -> None:
    """Fill (seeds, 2 · pairs) from `pairs` words of each stream, from the (1,) `position` on.

    The words' first half, as 32-bit numbers, gives the radii and their second half the angles. The
    first half of `out` gets the cosines, and the second the sines.
    """
    pairs = out.shape[1] // 2
    streams = queue.rows(states, 1, 4, torch.int64)
    start = queue.matrix(position.expand(queue.seeds, 1), 1, 1, torch.int64)
    queue.add(_draw_normal, *queue.rows(out, 1, 2 * pairs), *streams, *start, pairs, scratch=256)


@Kernel
def _draw_normal(
    code: Code, out: Floats, streams: Integers, position: Integers, pairs: Integer
) -> None:
    words = streams.start
    state, increment = (words[low].to(INT128) | words[low + 1].to(INT128) << 64 for low in (0, 2))
    state = _advanced(code, state, increment, position.start[0])
    # Without vector instructions that multiply 64-bit words, the scalar ones are quicker.
    fill = _words_by_lanes if code.processor.has("avx512dq") else _words_in_turn
    fill(code, out.start.to(INT64), pairs, state, increment)
    for place, mask in code.vectors(pairs, code.lanes):
        halves = out.start + place, out.start + (pairs + place)
        level, angle = (half.to(INT32).load(code.lanes, mask) for half in halves)
        radius = (log((level.to(FLOAT).abs() + 0.5) * 2.0**-31) * -2).sqrt()
        for half, values in zip(halves, on_circle(radius, angle), strict=True):
            half.store(values, mask)


def _advanced(code: Code, start: Value, first_increment: Value, steps: Value) -> Value:
    """The state after `steps` steps, by repeated doubling of the step (Brown 1994)."""
    state, increment = Variable(start), Variable(first_increment)
    multiplier = Variable(code.constant(INT128, _MULTIPLIER))
    for bit in code.range(0, 63):
        moved = state.value * multiplier.value + increment.value
        state.value = moved.where((steps >> bit & 1) > 0, state.value)
        increment.value *= multiplier.value + 1
        multiplier.value *= multiplier.value
    return state.value


def _halves(number: Value) -> tuple[Value, Value]:
    return number.to(INT64), (number >> 64).to(INT64)


def _output(low: Value, high: Value) -> Value:
    """The word that a state gives: DXSM, for "double xorshift multiply"."""
    high = (high ^ high >> 32) * _MULTIPLIER
    return (high ^ high >> 48) * (low | 1)


def _words_in_turn(code: Code, out: Pointer, count: Value, start: Value, increment: Value) -> None:
    state = Variable(start)
    for place in code.range(0, count):
        out[place] = _output(*_halves(state.value))
        state.value = state.value * _MULTIPLIER + increment


def _words_by_lanes(code: Code, out: Pointer, count: Value, state: Value, increment: Value) -> None:
    """Lane k takes every `lanes`th word from the kth on."""
    lanes = code.lanes  # two registers of words, so that neither waits for its own last result
    for lane in range(lanes):
        code.scratch.to(INT64)[lane], code.scratch.to(INT64)[lanes + lane] = _halves(state)
        state = state * _MULTIPLIER + increment
    low, high = (Variable((code.scratch.to(INT64) + at).load(lanes)) for at in (0, lanes))
    m_high, m_low = divmod(pow(_MULTIPLIER, lanes, 2**128), 2**64)
    c_low, c_high = _halves(increment * (sum(_MULTIPLIER**k for k in range(lanes)) % 2**128))
    m0, m1, c0, c1 = m_low & _HALF, m_low >> 32, c_low & _HALF, c_low >> 32
    for place, mask in code.vectors(count, lanes):
        (out + place).store(_output(low.value, high.value), mask)
        # The carry into the high word, by long multiplication in 32-bit digits. No sum of a product
        # and two digits overflows.
        s0, s1 = low.value & _HALF, low.value >> 32
        first = s0 * m0 + c0
        carried = s1 * m0 + (first >> 32) + c1
        second = s0 * m1 + (carried & _HALF)
        top = s1 * m1 + (carried >> 32) + (second >> 32) + low.value * m_high + c_high
        low.value, high.value = low.value * m_low + c_low, high.value * m_low + top
