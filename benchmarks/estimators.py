"""The Hurst estimators against the hurst package."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gapscope.analysis import hurst
from gapscope.pipeline.reference.trajectory import rescaled_range

from .machine import bandwidth
from .timing import spread

_POINTS, _SERIES, _SAMPLED = 1000, 50_000, 300


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(repeats: int) -> None:
    series = np.random.default_rng(0).standard_normal((_POINTS, _SERIES), np.float32)
    rescaled_range(series[:, :2], "path")
    for kind, method in (
        ("path", "rescaled_range"),
        ("increments", "rescaled_range"),
        ("increments", "whittle"),
    ):
        ours, ratios = [], []
        for _ in range(repeats):
            package = _seconds(partial(rescaled_range, series[:, :_SAMPLED], kind))
            ours.append(_seconds(partial(hurst, series, kind, method)))
            ratios.append(package * _SERIES / _SAMPLED / ours[-1])
        share = series.nbytes / statistics.median(ours) / bandwidth(torch.device("cpu"))
        print(f"  {method} of {kind}: {spread(ours, ' s')}; {spread(ratios, 'x')} the package")
        print(f"    Reading the series once would take {share:.1%} of that.")
    print(f"  The package is timed on {_SAMPLED} series and scaled up.")
