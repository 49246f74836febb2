"""The estimators on plain arrays, straight from NumPy, SciPy and scikit-learn."""

import numpy as np
from gapscope.analysis.arrays import Array
from gapscope.analysis.estimators.fbm import noise_autocovariance
from scipy import stats
from scipy.cluster.hierarchy import linkage
from scipy.optimize import minimize, minimize_scalar
from scipy.spatial.distance import pdist, squareform
from scipy.special import entr
from sklearn.metrics import pairwise_distances_chunked

# Either can be the faster, and the faster counts.
DIAMETERS = (
    lambda points: pdist(points).max(),
    lambda points: max(part.max() for part in pairwise_distances_chunked(points, working_memory=8)),
)


def ball_radius(points: Array) -> float:
    """By SLSQP on the dual. It suits a few points in many dimensions, where cyminiball is slow."""
    centred = points - points.mean(0, dtype=np.float64)
    gram = centred @ centred.T
    gram /= (scale := gram.max())
    found = minimize(
        lambda w: (w @ gram @ w - w @ gram.diagonal(), 2 * gram @ w - gram.diagonal()),
        np.full(len(gram), 1 / len(gram)),
        jac=True,
        bounds=[(0, 1)] * len(gram),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        tol=1e-12,
    )
    return np.sqrt(-found.fun * scale)


def kernel(x: Array) -> Array:
    """The Gaussian kernel of the rows, whose width is the 15th percentile of their distances."""
    distances = pdist(x)
    return np.exp(squareform(-((distances / np.percentile(distances, 15)) ** 2) / 2))


def entropy(kernel: Array) -> float:
    return entr(np.linalg.eigvalsh(kernel).clip(0) / len(kernel)).sum()


def mutual_information(x: Array, y: Array, shuffles: int) -> tuple[float, float]:
    """The value and its shuffled null."""
    of_x, of_y, generator = kernel(x), kernel(y), np.random.default_rng(0)
    orders = [generator.permutation(len(y)) for _ in range(shuffles)]
    null = np.mean([entropy(of_x * of_y[order][:, order]) for order in orders])
    marginals = entropy(of_x) + entropy(of_y)
    return marginals - entropy(of_x * of_y), marginals - null


def pair_information(values: Array, membership: Array) -> Array:
    """(pairs,) mutual information of two (seeds, pairs) arrays, from tables of counts."""
    (seeds, pairs), span = values.shape, values.max() + 1
    cells = (2 * values + membership) * pairs + np.arange(pairs)
    counts = np.bincount(cells.ravel(), minlength=2 * span * pairs).reshape(span, 2, pairs)
    terms = entr(np.arange(seeds + 1) / seeds)
    marginals = terms[counts.sum(0)].sum(0) + terms[counts.sum(1)].sum(0)
    return np.maximum(marginals - terms[counts].sum((0, 1)), 0)


def whittle(series: Array) -> Array:
    """H for each column of (time, series), by Brent's method on the debiased likelihood."""
    length = len(series)
    taper = 1 - np.arange(length) / length

    def misfit(hurst: float, periodogram: Array) -> float:
        spectrum = 2 * np.fft.rfft(taper * noise_autocovariance(length, hurst)).real[1:] - 1
        return np.mean(periodogram / spectrum) * np.exp(np.log(spectrum).mean())

    periodograms = np.abs(np.fft.rfft(series.T)[:, 1:]) ** 2
    search = {"bounds": (0.01, 0.99), "options": {"xatol": 1e-4}}
    return np.array([minimize_scalar(misfit, args=(each,), **search).x for each in periodograms])


def power_law_alpha(eigenvalues: Array) -> float:
    """The exponent of the tail, of 10 values or more, whose fit has the least KS distance."""
    values, fits = np.sort(eigenvalues[eigenvalues > 1e-5]), []
    for start in range(len(values) - 9):
        tail = values[start:] / values[start]
        alpha = 1 + 1 / np.log(tail).mean()
        fits.append((abs(1 - tail ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max(), alpha))
    return min(fits)[1]


def lifetime_sums(distances: Array, sizes: Array) -> list[float]:
    """The length of the minimum spanning tree of a random subset of each size."""
    square, sums = squareform(distances), []
    for size in sizes:
        chosen = np.sort(np.random.default_rng(size).choice(len(square), size, replace=False))
        subset = squareform(square[chosen][:, chosen], checks=False)
        sums.append(linkage(subset, "single")[:, 2].sum())
    return sums


def correlations(measure: Array, gap: Array) -> dict[str, float]:
    """Of the runs' means on a grid of two keys, both (rows, columns)."""
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}
    found = {name: test(measure.ravel(), gap.ravel()).statistic for name, test in tests.items()}
    by_key = [
        np.mean([stats.kendalltau(*line).statistic for line in zip(*grids, strict=True)])
        for grids in ((measure, gap), (measure.T, gap.T))
    ]
    return found | {"granulated_kendall": np.mean(by_key)}
