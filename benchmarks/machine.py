"""What the machine can do at best, on all of its cores or on its GPU."""

import time
from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional

_SIDE = 2048
_REPEATS = 10


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    found = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        found.append(time.perf_counter() - started)
    return min(found)


@cache
def product_rate(device: torch.device) -> float:
    """Float32 operations a second in a large matrix product, by the fastest library at hand."""
    matrix = torch.randn(_SIDE, _SIDE, device=device)
    ways: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if device.type == "cpu":
        image, kernel = matrix.view(1, 64, -1, _SIDE).permute(0, 3, 1, 2), matrix[..., None, None]
        ways += [lambda: matrix.numpy() @ matrix.numpy(), lambda: functional.conv2d(image, kernel)]
    return 2 * _SIDE**3 / min(_fastest(way, device) for way in ways)


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second in reading an array far larger than the caches."""
    values = torch.ones(2**28, device=device)
    return values.nbytes / _fastest(values.sum, device)
