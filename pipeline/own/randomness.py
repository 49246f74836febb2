"""The global random generators, which a user's code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


def seed_generators(seed: int, device: torch.device = _CPU) -> None:
    """Those of Python, NumPy and torch. `torch.manual_seed` would also reseed every other GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, object]:
    """By library, something that changes whenever its generator draws."""
    own = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
    torchs = [each.get_state().tolist() for each in (torch.default_generator, own) if each]
    _, keys, *rest = np.random.get_state()
    return {"Python": random.getstate(), "NumPy": (keys.tolist(), rest), "torch": torchs}  # type: ignore[attr-defined]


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
def own_randomness(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the generators for a block, and put them back after it."""
    with kept_randomness(device):
        seed_generators(seed, device)
        yield
