"""SGLD's Gaussian noise, one stream for each seed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .streams import stream, torch_seed

# Values drawn for one seed at a time. Small models draw many steps at once.
_CPU_BLOCK = 2**14
CUDA_BLOCK = 2**18


class GaussianNoise:
    """Standard normal draws of shape (seeds, size) for any step."""

    def __init__(self, purpose: str, seeds: Sequence[int], size: int, device: torch.device) -> None:
        self.purpose, self.seeds, self.size = f"{purpose} noise", seeds, size
        self.steps = max(1, (_CPU_BLOCK if device.type == "cpu" else CUDA_BLOCK) // size)
        self.pairs = -(-self.steps * size // 2)
        self.values = torch.empty(len(seeds), 2 * self.pairs, device=device)
        self.block: int | None = None
        self.bits: list[np.random.PCG64DXSM] = []

    def at(self, step: int) -> Tensor:
        block, offset = divmod(step, self.steps)
        if block != self.block:
            (self._draw_on_cpu if self.values.device.type == "cpu" else self._draw_on_cuda)(block)
            self.block = block
        return self.values[:, offset * self.size : (offset + 1) * self.size]

    def add(self, step: int, parts: list[Tensor], deviation: float) -> None:
        """Add a step's draws, scaled, to (seeds, size) tensors that share them out in turn."""
        draws = self.at(step).split_with_sizes([part.shape[1] for part in parts], 1)
        torch._foreach_add_(parts, draws, alpha=deviation)

    def _draw_on_cuda(self, block: int) -> None:
        generator = torch.Generator(self.values.device)
        for row, seed in zip(self.values, self.seeds, strict=True):
            row.normal_(generator=generator.manual_seed(torch_seed(self.purpose, seed, block)))

    def _draw_on_cpu(self, block: int) -> None:
        """Box-Muller on 32-bit uniforms. NumPy's vector code beats torch's own sampler here."""
        if self.block != block - 1:
            generators = [stream(self.purpose, seed).bit_generator for seed in self.seeds]
            self.bits = [each.advance(block * self.pairs) for each in generators]  # type: ignore[attr-defined]
        values = self.values.numpy()
        group = max(1, 2**17 // values.shape[1])  # what stays in the cache
        scratch = np.empty((2, group, self.pairs), np.float32)
        for start in range(0, len(values), group):
            rows = values[start : start + group]
            radius, angle = scratch[:, : len(rows)]
            for place, bits in enumerate(self.bits[start : start + group]):
                scratch[:, place] = bits.random_raw(self.pairs).view(np.int32).reshape(2, -1)
            np.abs(radius, out=radius)
            radius += 0.5
            radius *= 2.0**-31
            np.log2(radius, out=radius)
            radius *= -2 * math.log(2)
            np.sqrt(radius, out=radius)
            angle *= math.pi * 2.0**-31
            np.multiply(np.cos(angle), radius, out=rows[:, : self.pairs])
            np.multiply(np.sin(angle, out=angle), radius, out=rows[:, self.pairs :])
