"""The library functions against the plain ways: workload D, and the cases of `wide`."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from gapscope import analysis
from gapscope.analysis.arrays import Array
from gapscope.pipeline.reference.trajectory import ball_radius, rescaled_range

from .plain import estimators
from .timing import Case, Stopwatch, Times, bandwidth, seconds, spread

# Workload D
_POINTS, _SERIES, _SAMPLED = 1000, 50_000, 300
# The cases of `wide`
_SAMPLED_SERIES, _SHUFFLES, _RESAMPLES = 20, 200, 200


def hurst_exponents(repeats: int) -> None:
    """Workload D: the Hurst estimators against the hurst package."""
    series = np.random.default_rng(0).standard_normal((_POINTS, _SERIES), np.float32)
    rescaled_range(series[:, :2], "path")
    for kind, method in (
        ("path", "rescaled_range"),
        ("increments", "rescaled_range"),
        ("increments", "whittle"),
    ):
        ours, ratios = [], []
        for _ in range(repeats):
            package = seconds(rescaled_range, series[:, :_SAMPLED], kind)
            ours.append(seconds(analysis.hurst, series, kind, method))
            ratios.append(package * _SERIES / _SAMPLED / ours[-1])
        share = series.nbytes / statistics.median(ours) / bandwidth(torch.device("cpu"))
        print(f"  {method} of {kind}: {spread(ours, ' s')}; {spread(ratios, 'x')} the package")
        print(f"    Reading the series once would take {share:.1%} of that.")
    print(f"  The package is timed on {_SAMPLED} series and scaled up.")


def _best_seconds(work: Callable[..., object], *arguments: object, count: float = 1) -> float:
    watch = Stopwatch()
    watch.add(count, work, *arguments)
    return watch.seconds


def _normal(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape)


def _kernel_entropy(samples: int, features: int) -> Times:
    x = _normal(samples, features)
    plain = _best_seconds(lambda: estimators.entropy(estimators.kernel(x)))
    return Times(_best_seconds(analysis.kernel_entropy, x), plain)


def _kernel_mi(samples: int, features: int) -> Times:
    x, noise = _normal(2, samples, features)
    y = x + noise / 2  # dependent, so that gapscope too takes every shuffle
    plain = _best_seconds(estimators.mutual_information, x, y, _SHUFFLES)
    return Times(_best_seconds(partial(analysis.kernel_mi, shuffles=_SHUFFLES), x, y), plain)


def _hurst(method: str, length: int, count: int) -> Times:
    series = _normal(length, count)
    sample = series[:, :_SAMPLED_SERIES]
    way = estimators.whittle if method == "whittle" else partial(rescaled_range, kind="increments")
    plain = _best_seconds(way, sample, count=count / sample.shape[1])
    return Times(_best_seconds(analysis.hurst, series, "increments", method), plain)


def _diameter(count: int, dimensions: int) -> Times:
    points = _normal(count, dimensions)
    plain = min(_best_seconds(way, points) for way in estimators.DIAMETERS)
    return Times(_best_seconds(analysis.diameter, points), plain)


def _enclosing_ball(count: int, dimensions: int) -> Times:
    points = _normal(count, dimensions)
    way = estimators.ball_radius if count < dimensions else ball_radius
    plain = _best_seconds(way, points) if way(points[:2]) else None  # cyminiball is optional
    return Times(_best_seconds(analysis.enclosing_ball, points), plain)


def _rank_measures(runs: int, measures: int, seeds: int = 8) -> Times:
    """The plain way takes the correlations alone, so it does less than gapscope."""
    values = _normal(1 + measures, runs, seeds) + np.linspace(0, 3, runs)[:, None]
    measure, run, seed = np.indices(values.shape).reshape(3, -1)
    names = np.array(["loss_gap", *(f"measure_{number}" for number in range(measures))])
    columns = {"run": run, "seed": seed, "measure": names[measure], "value": values.ravel()}
    table = pd.DataFrame(columns | {"optimizer.lr": run // 4, "model.width": run % 4})
    gap, first = values[:2].mean(2).reshape(2, -1, 4)
    plain = _best_seconds(estimators.correlations, first, gap, count=measures * (1 + _RESAMPLES))
    return Times(_best_seconds(partial(analysis.rank_measures, bootstrap=_RESAMPLES), table), plain)


_SHAPES = {
    "kernel_entropy": (_kernel_entropy, [(30, 10), (200, 20_000), (2000, 10)]),
    "kernel_mi": (_kernel_mi, [(30, 10), (100, 20_000), (400, 10)]),
    "hurst by Whittle": (partial(_hurst, "whittle"), [(256, 1), (10_000, 2000)]),
    "hurst by R/S": (partial(_hurst, "rescaled_range"), [(256, 1), (10_000, 2000)]),
    "diameter": (_diameter, [(24, 500), (1000, 10_000), (10_000, 3)]),
    "enclosing_ball": (_enclosing_ball, [(24, 500), (24, 50_000), (100_000, 10)]),
    "rank_measures": (_rank_measures, [(8, 5), (200, 50)]),
}
CASES: dict[str, Case] = {
    f"library: {name}, {rows:,} x {columns:,}": partial(case, rows, columns)
    for name, (case, shapes) in _SHAPES.items()
    for rows, columns in shapes
}
