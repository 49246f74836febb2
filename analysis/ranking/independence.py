"""The conditional-independence score of Jiang et al. 2019, "Fantastic generalization measures".

For ordered pairs of distinct networks let V_c = sign Δc and V_g = sign Δg. Given a set S of axes,
a cell holds the pairs that share the first network's values on S and the second's, and
Î(S) = Σ_cells p·I(V_c; V_g) / Σ_cells p·H(V_g). The score is the least Î(S) over
|S| ≤ min(2, axes − 1). A table counts a cell's pairs by V_g and V_c, each in the order −1, 0, 1.
"""

import itertools

import numpy as np

from ..arrays import Array, ratio
from .correlation import midranks, signs
from .inputs import RankingData, joint_levels

_BLOCK = 2**17  # pairs of networks × measures compared at once
_TABLE_BUDGET = 2**20  # cells × measures held at once
_EXACT_RUNS, _EXACT_NETWORKS = 300, 10_000
_DRAWS, _DRAWN_PAIRS = 1_000, 200  # cells drawn for each S, and pairs read at each draw
_SAMPLED_PAIRS = 10_000
_RESAMPLES = 100
_MOST_CELLS = 2_000  # over all S; with more, the sampled pairs are too few for a cell's table


def is_exact(sweep: RankingData) -> bool:
    """Whether the sweep is small enough for the score to read all pairs of networks."""
    return len(sweep.gaps) <= _EXACT_RUNS and sweep.gaps.size <= _EXACT_NETWORKS


def independence_score(sweep: RankingData, rng: np.random.Generator) -> Array:
    """(measures,) scores, NaN where no cell's gaps differ."""
    partitions, ranks = _partitions(sweep), _network_ranks(sweep)
    if not is_exact(sweep):
        tables = (_sampled_table(ranks, sweep.gaps, groups, rng) for groups in partitions)
        return np.fmin.reduce([_score(table) for table in tables])
    ranks = ranks.reshape(sweep.values.shape)
    step = max(1, _TABLE_BUDGET // sum((groups.max() + 1) ** 2 for groups in partitions))
    scores = [
        np.fmin.reduce([_score(table) for table in _tables(part, sweep.gaps, partitions)])
        for part in np.split(ranks, range(step, len(sweep.measures), step), axis=2)
    ]
    return np.concatenate(scores)


def resampled_scores(sweep: RankingData, weights: Array, rng: np.random.Generator) -> Array:
    """(resamples, measures) scores under the first 100 `weights` (resamples, runs, seeds).

    It reads at most 10,000 pairs, drawn once. With too many cells it returns no resamples.
    """
    partitions = _partitions(sweep)
    ranks, gaps = _network_ranks(sweep), sweep.gaps.ravel()
    networks = np.flatnonzero(np.isfinite(gaps))
    cells = sum((groups.max() + 1) * (groups.max() + 2) // 2 for groups in partitions)
    if cells > _MOST_CELLS or len(networks) < 2 or not len(weights):
        return np.empty((0, ranks.shape[1]))
    first, second = networks[_some_pairs(len(networks), rng)]
    counts = weights[:_RESAMPLES].reshape(-1, len(gaps)).T.astype(np.float32)
    pair_weights = counts[first] * counts[second]
    outcomes = _outcomes(ranks[first], ranks[second])
    gap_signs = signs(gaps[first], gaps[second])
    scores = []
    for groups in partitions:
        size = groups.max() + 1
        group = np.repeat(groups, sweep.gaps.shape[1])
        # Cell (b, a) is the mirror image of cell (a, b), so a pair is filed under a ≤ b only.
        flipped = group[first] > group[second]
        low, high = np.sort([group[first], group[second]], axis=0)
        cell_ids, cell = np.unique(low * size + high, return_inverse=True)
        table = np.zeros((len(cell_ids), 3, 3, counts.shape[1], ranks.shape[1]), dtype=np.float32)
        bins = (cell * 3 + gap_signs + 1) * 2 + flipped
        order = np.argsort(bins, kind="stable")
        for pairs in np.split(order, np.flatnonzero(np.diff(bins[order])) + 1):
            one = pairs[0]
            target = table[cell[one], ::-1, ::-1] if flipped[one] else table[cell[one]]
            target[gap_signs[one] + 1] += pair_weights[pairs].T @ outcomes[:, pairs]
        diagonal = cell_ids // size == cell_ids % size
        table[diagonal] = (table[diagonal] + table[diagonal, ::-1, ::-1]) / 2
        scores.append(_score(table))
    return np.fmin.reduce(scores)


def _partitions(sweep: RankingData) -> list[Array]:
    """For each S, the (runs,) numbers of the groups of runs that agree on it."""
    levels = [axis.levels for axis in sweep.axes]
    sizes = range(min(2, max(len(levels) - 1, 0)) + 1)
    subsets = [subset for size in sizes for subset in itertools.combinations(levels, size)]
    return [joint_levels(list(subset), len(sweep.gaps)) for subset in subsets]


def _network_ranks(sweep: RankingData) -> Array:
    """(networks, measures) ranks: they compare as the values do, in half the memory."""
    return midranks(sweep.values.reshape(sweep.gaps.size, -1), tolerance=0)


def _outcomes(first: Array, second: Array) -> Array:
    """Indicators of first <, = and > second along a new first axis. NaN sets none of them."""
    return np.stack([first < second, first == second, first > second]).astype(np.float32)


def _some_pairs(count: int, rng: np.random.Generator) -> Array:
    if count * (count - 1) // 2 <= _SAMPLED_PAIRS:
        return np.stack(np.triu_indices(count, 1))
    first = rng.integers(count, size=_SAMPLED_PAIRS)
    return np.stack([first, (first + rng.integers(1, count, size=_SAMPLED_PAIRS)) % count])


def _tables(ranks: Array, gaps: Array, partitions: list[Array]) -> list[Array]:
    """For each partition, the (cells, 3, 3, measures) counts of all ordered pairs."""
    runs, seeds, measures = ranks.shape
    sizes = [groups.max() + 1 for groups in partitions]
    members = np.vstack([np.eye(g.max() + 1, dtype=np.float32)[:, g] for g in partitions])
    tables = [np.zeros((n, n, 3, 3, measures)) for n in sizes]
    step = max(1, _BLOCK // (seeds**2 * measures))
    for run in range(runs):
        by_gap = _outcomes(gaps[run, :, None], gaps[run:, None])
        # Adding the mirror image below counts the pairs within this run a second time.
        by_gap[:, 0] *= (1 - np.eye(seeds)) / 2
        by_gap = by_gap.reshape(3, -1, seeds**2).transpose(1, 0, 2)
        later, blocks = ranks[run:], []
        for start in range(0, len(later), step):
            by_measure = _outcomes(ranks[run, :, None], later[start : start + step, None])
            blocks.append(
                by_gap[start : start + step] @ by_measure.reshape(3, -1, seeds**2, measures)
            )
        by_run = np.concatenate(blocks, axis=1).transpose(1, 2, 0, 3).reshape(len(later), -1)
        by_group = np.split(members[:, run:] @ by_run, np.cumsum(sizes)[:-1])
        for table, groups, counts in zip(tables, partitions, by_group, strict=True):
            table[groups[run]] += counts.reshape(-1, 3, 3, measures)
    return [
        (table + table.swapaxes(0, 1)[:, :, ::-1, ::-1]).reshape(-1, 3, 3, measures)
        for table in tables
    ]


def _sampled_table(ranks: Array, gaps: Array, groups: Array, rng: np.random.Generator) -> Array:
    """(cells, 3, 3, measures) counts for a sample of cells, scaled to stand for all of them.

    The fewer pairs of a cell are read, the higher its score comes out. So it is the cells that are
    drawn, in proportion to their pairs, and a small one is read whole.
    """
    group = np.repeat(groups, gaps.shape[1])
    networks = np.flatnonzero(np.isfinite(gaps))
    if not len(networks):
        return np.zeros((1, 3, 3, ranks.shape[1]))
    networks = networks[np.argsort(group[networks], kind="stable")]
    # A shifted Fibonacci lattice covers the square of pairs more evenly than independent draws.
    lattice = (np.outer([1 / _DRAWS, (5**0.5 - 1) / 2], range(_DRAWS)) + rng.random((2, 1))) % 1
    drawn = group[networks[(lattice * len(networks)).astype(np.intp)]]
    (left, right), draws = np.unique(drawn, axis=1, return_counts=True)
    sizes = np.bincount(group[networks])
    starts, pairs = np.cumsum(sizes) - sizes, sizes[left] * sizes[right]
    read = np.minimum(pairs, draws * _DRAWN_PAIRS)

    table = np.zeros((len(draws), 3, 3, ranks.shape[1]))
    for cell, (a, b) in enumerate(zip(left, right, strict=True)):
        chosen = rng.choice(pairs[cell], read[cell], replace=False, shuffle=False)
        first = networks[starts[a] + chosen // sizes[b]]
        second = networks[starts[b] + chosen % sizes[b]]
        for start in range(0, len(first), _SAMPLED_PAIRS):
            i, j = (each[start : start + _SAMPLED_PAIRS] for each in (first, second))
            by_gap = _outcomes(gaps.flat[i], gaps.flat[j]) * (i != j)
            table[cell] += (by_gap @ _outcomes(ranks[i], ranks[j])).swapaxes(0, 1)
    return np.asarray(table * (draws / read)[:, None, None, None])


def _score(table: Array) -> Array:
    """Î = 1 − H(V_g | V_c, cell) / H(V_g | cell), from counts (cells, 3, 3, ...)."""
    return np.clip(1 - ratio(_entropy(table), _entropy(table.sum(axis=2, keepdims=True))), 0, 1)


def _entropy(table: Array) -> Array:
    """−Σ n·ln(n / Σ_{V_g} n): the conditional entropy of V_g, times the number of pairs."""
    tiny = 1e-20
    share = np.maximum(table, tiny) / np.maximum(table.sum(axis=1, keepdims=True), tiny)
    return -np.einsum("cgv...,cgv...->...", table, np.log(share, out=share))
