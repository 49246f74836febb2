"""Random numbers: keyed streams, the global generators that a user's code draws from, and noise.

Every draw is a function of its purpose, its seed and its place (an epoch, a step). So a seed does
not depend on its neighbours, a probe cannot disturb training, and a checkpoint needs no more than
the step to continue each stream.
"""

import math
import random
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .arithmetic import Arithmetic, QueuedArithmetic
from .kernels.compiler import Queue
from .kernels.noise import draw_normal, stream_states
from .kernels.rows import add_scaled

_CPU = torch.device("cpu")
# The values of noise that are drawn for one seed at a time. Small models draw many steps at once.
_CPU_BLOCK = 2**14
CUDA_BLOCK = 2**18
# The steps whose Beta draws come from one generator.
_BETA_BLOCK = 128
# SplitMix64's increment, and the shift and multiplier of each round (Steele, Lea and Flood 2014).
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# Each step has 2**_STEP_BITS words of a stream to itself.
_STEP_BITS = 32

# Held by a worker thread that seeds, draws from or restores the global generators.
GENERATOR_LOCK = threading.RLock()


def _sequence(purpose: str, *place: int) -> np.random.SeedSequence:
    return np.random.SeedSequence([zlib.crc32(purpose.encode()), len(place), *map(int, place)])


def stream(purpose: str, *place: int) -> np.random.Generator:
    """The generator for one purpose and place, such as ("batches", seed, epoch)."""
    return np.random.Generator(np.random.PCG64DXSM(_sequence(purpose, *place)))


def torch_seed(purpose: str, *place: int) -> int:
    """A seed for a torch generator."""
    return int(_sequence(purpose, *place).generate_state(1, np.uint64)[0] >> np.uint64(1))


def keyed_bits(
    purpose: str, seeds: tuple[int, ...], step: int, words: range, device: torch.device
) -> Tensor:
    """(seeds, words) int64 values of 64 random bits each, the same on every device.

    SplitMix64's output is a hash of its position. So any words of any step are computed for all
    seeds at once, on the device, with no generator to set up or keep.
    """
    start = (step << _STEP_BITS) + words.start
    positions = torch.arange(start, start + len(words), device=device)
    bits = _stream_starts(purpose, seeds, device) + positions.mul_(_signed(_GAMMA))
    for shift, multiplier in _ROUNDS:
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # an unsigned shift
        if multiplier > 1:
            bits *= _signed(multiplier)
    return bits


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


@lru_cache(maxsize=4096)
def _stream_starts(purpose: str, seeds: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([[torch_seed(purpose, seed)] for seed in seeds], device=device)


def beta_draws(
    purpose: str, seeds: tuple[int, ...], step: int, alpha: float, device: torch.device
) -> Tensor:
    """(seeds,) draws from Beta(alpha, alpha), one for each seed's step."""
    block, offset = divmod(step, _BETA_BLOCK)
    return _beta_block(purpose, seeds, block, alpha, device)[offset]


@lru_cache(maxsize=64)
def _beta_block(
    purpose: str, seeds: tuple[int, ...], block: int, alpha: float, device: torch.device
) -> Tensor:
    draws = [stream(purpose, seed, block).beta(alpha, alpha, _BETA_BLOCK) for seed in seeds]
    return torch.tensor(np.stack(draws, 1), dtype=torch.float32, device=device)


def signs(generators: Sequence[np.random.Generator], count: int) -> Tensor:
    """Rademacher draws, (generators, count)."""
    packed = [np.frombuffer(each.bytes(-(-count // 8)), np.uint8) for each in generators]
    return torch.from_numpy(np.unpackbits(np.stack(packed), axis=1, count=count)) * 2.0 - 1


def seed_generators(seed: int, device: torch.device = _CPU) -> None:
    """Seed Python, NumPy and torch. `torch.manual_seed` would also reseed every other GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def libraries_that_drew(seed: int, device: torch.device) -> list[str]:
    """Whose generators have been used since `seed_generators(seed)`. It seeds them again."""

    def states() -> dict[str, object]:
        cuda = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        torchs = [each.get_state().tolist() for each in (torch.default_generator, cuda) if each]
        numpy = [np.ravel(part).tolist() for part in np.random.get_state()]
        return {"Python": random.getstate(), "NumPy": numpy, "torch": torchs}

    now = states()
    seed_generators(seed, device)
    return [library for library, unused in states().items() if now[library] != unused]


@contextmanager
def kept_randomness(device: torch.device = _CPU) -> Iterator[None]:
    """Put the generators back as they were after a block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def fixed_seed(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the generators for a block, and put them back after it."""
    with kept_randomness(device):
        seed_generators(seed, device)
        yield


class GaussianNoise:
    """Standard normal draws of shape (seeds, size) for any step, from one stream for each seed."""

    def __init__(self, purpose: str, seeds: Sequence[int], size: int, device: torch.device) -> None:
        self.purpose, self.seeds, self.size = f"{purpose} noise", seeds, size
        self.steps = max(1, (_CPU_BLOCK if device.type == "cpu" else CUDA_BLOCK) // size)
        self.pairs = -(-self.steps * size // 2)
        self.values = torch.empty(len(seeds), 2 * self.pairs, device=device)
        self.block: int | None = None
        self._step, self._position = 0, np.zeros(1, np.int64)

    def at(self, step: int) -> Tensor:
        block, offset = divmod(step, self.steps)
        if block != self.block:
            (self._draw_on_cpu if self.values.is_cpu else self._draw_on_cuda)(block)
            self.block = block
        return self.values[:, offset * self.size : (offset + 1) * self.size]

    def move_to(self, step: int) -> None:
        """Set the step whose draws `add` takes, also where its kernels are repeated."""
        self._step, self._position[0] = step, step * self.pairs

    def add(self, arithmetic: Arithmetic, parts: list[Tensor], deviation: float) -> None:
        """Add the draws, times `deviation`, to (seeds, ·) parts whose widths sum to `size`."""
        widths = [part.shape[1] for part in parts]
        at_once = self.steps == 1 and all(part.dtype == torch.float32 for part in parts)
        if not (at_once and isinstance(arithmetic, QueuedArithmetic)):
            arithmetic.finish()
            arithmetic.add(parts, self.at(self._step).split_with_sizes(widths, 1), deviation)
            return
        row = arithmetic.queue.shared(2 * self.pairs)
        draw_normal(arithmetic.queue, row, self._streams(), torch.from_numpy(self._position))
        for part, draws in zip(parts, row[:, : self.size].split_with_sizes(widths, 1), strict=True):
            add_scaled(arithmetic.queue, part, draws, deviation)

    def _draw_on_cpu(self, block: int) -> None:
        queue = Queue(len(self.seeds))
        draw_normal(queue, self.values, self._streams(), torch.tensor([block * self.pairs]))
        queue.run()

    def _streams(self) -> Tensor:
        return _stream_states(self.purpose, tuple(self.seeds))

    def _draw_on_cuda(self, block: int) -> None:
        """Box-Muller on keyed bits. torch's own sampler gives other values on each model of GPU."""
        seeds, width = tuple(self.seeds), max(1, 2**22 // len(self.seeds))
        cosines, sines = self.values.split(self.pairs, 1)
        for start in range(0, self.pairs, width):
            words = range(start, min(start + width, self.pairs))
            bits = keyed_bits(self.purpose, seeds, block, words, self.values.device)
            radius, angle = bits.view(torch.int32).unflatten(1, (-1, 2)).float().unbind(2)
            radius = radius.abs().add_(0.5).mul_(2.0**-31).log_().mul_(-2).sqrt_()
            angle = angle * (math.pi * 2.0**-31)
            torch.mul(angle.cos(), radius, out=cosines[:, start : words.stop])
            torch.mul(angle.sin(), radius, out=sines[:, start : words.stop])


@lru_cache(maxsize=1024)
def _stream_states(purpose: str, seeds: tuple[int, ...]) -> Tensor:
    return stream_states([stream(purpose, seed) for seed in seeds])
