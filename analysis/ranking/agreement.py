"""Every statistic that reads the runs' means over seeds, for each resample."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from .axes import TRAINING_SIZE
from .correlation import (
    axis_kendall,
    count_pairs,
    count_pairs_along,
    finite_mean,
    midranks,
    pearson,
)
from .resampling import ratio, run_means
from .sweep import Sweep

_BLOCK = 2**18  # means held at once: few enough to stay in the processor's cache
_PAIR_BUDGET = 8_000_000  # runs² × resamples
_FEWEST_RESAMPLES = 50


def paired_means(sweep: Sweep, columns: Array, weights: Array) -> tuple[Array, Array]:
    """(runs, resamples, columns) means of alike measures, and (runs, resamples, 1) gaps."""
    return run_means(sweep.values[..., columns], weights), _gap_means(sweep, columns, weights)


def _gap_means(sweep: Sweep, columns: Array, weights: Array) -> Array:
    gaps = np.where(np.isfinite(sweep.values[..., columns[0]]), sweep.gaps, np.nan)
    return run_means(gaps[..., None], weights)


def has_baseline(sweep: Sweep) -> bool:
    """Whether the training size is known for every run that has a gap, and varies."""
    baseline = sweep.baseline[np.isfinite(sweep.gaps).any(axis=1)]
    return bool(np.isfinite(baseline).all() and np.unique(baseline).size > 1)


def agreement(sweep: Sweep, weights: Array) -> dict[str, Array]:
    """(resamples, measures) values of each statistic, by its column name.

    The granulated Kendall coefficient Ψ (Jiang et al. 2019) is the mean of ψ over the axes. The
    baseline margin is [(C − D) of the measure − (C − D) of 1/√n] / (pairs not tied in the gap).
    A pair tied in the measure counts as a coin toss, so 1/√n neither gains nor loses by its ties.
    """
    runs, _, measures = sweep.values.shape
    weights = weights[: 1 + max(_FEWEST_RESAMPLES, _PAIR_BUDGET // runs**2)]
    found: dict[str, Array] = {}
    for alike in sweep.alike():
        for columns, block in _blocks(sweep, alike, weights):
            for name, values in block.items():
                found.setdefault(name, np.empty((len(weights), measures)))[:, columns] = values
    return found


def _blocks(sweep: Sweep, alike: Array, weights: Array) -> Iterator[tuple[Array, dict[str, Array]]]:
    """The statistics of a few of the measures `alike` at a time. They share the gap's side."""
    gap = _gap_means(sweep, alike, weights)
    g = midranks(gap)
    size = midranks(sweep.baseline) if has_baseline(sweep) else np.zeros(len(g), dtype=g.dtype)
    base = np.where(np.isnan(g), np.nan, size[:, None, None])
    rival = count_pairs(base, g)
    pairs = rival.untied_gap * (rival.untied_measure > 0)
    rivals_along = {
        axis.name: count_pairs_along(axis, base, g)
        for axis in sweep.axes
        if TRAINING_SIZE in axis.keys and has_baseline(sweep)
    }
    step = max(1, _BLOCK // gap.size)
    for columns in np.split(alike, range(step, len(alike), step)):
        measure = run_means(sweep.values[..., columns], weights)
        c = midranks(measure)
        overall = count_pairs(c, g)
        along = {axis.name: count_pairs_along(axis, c, g) for axis in sweep.axes}
        by_axis = {f"kendall[{name}]": axis_kendall(groups) for name, groups in along.items()}
        kendall = overall.tau_b
        found = {
            "pearson": np.where(np.isnan(kendall), np.nan, pearson(measure, gap)),
            "spearman": pearson(c, g),
            "kendall": kendall,
            "granulated_kendall": finite_mean(
                np.reshape([*by_axis.values()], (-1, *kendall.shape))
            ),
            "baseline_kendall": rival.tau_b,
            "baseline_margin": ratio(overall.net - rival.net, pairs),
            "baseline_margin_along_n": np.full(kendall.shape, np.nan),
        }
        for name, along_n in rivals_along.items():
            lead = (along[name].net - along_n.net).sum(axis=0)
            found["baseline_margin_along_n"] = ratio(lead, along_n.untied_gap.sum(axis=0))
        yield columns, found | by_axis
