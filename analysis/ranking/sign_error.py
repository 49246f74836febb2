"""The robust sign error of Dziugaite et al. 2020, "In search of robust measures of generalization".

An environment is a pair of runs that differ on one axis. Over all pairs of one network from each,
its error is Σ κ·(1 − sign Δc · sign Δg)/2 / Σ κ. It is kept if (Σ κ)²/Σ κ² ≥ 12.
"""

import numpy as np

from ..arrays import Array, ratio
from .correlation import signs
from .inputs import RankingData

MIN_EFFECTIVE_PAIRS = 12
MOST_ENVIRONMENTS = 50_000  # along one axis; beyond that, a random sample is read
_BLOCK = 2**20  # pairs of networks × measures held at once
_WORST = 64  # environments that a measure's interval resamples


def hoeffding_weight(difference: Array, n_test: Array) -> Array:
    """κ = max(0, χ − ½), where χ = max(0, 1 − 2·exp(−n_test·Δg²/2))².

    χ bounds from below the chance that the held-out set orders the two gaps correctly.
    """
    confidence = np.maximum(0, 1 - 2 * np.exp(-n_test * difference**2 / 2)) ** 2
    return np.maximum(0, confidence - 0.5)


def is_weighted(sweep: RankingData) -> bool:
    """Whether Hoeffding's inequality applies: 0-1 errors on held-out sets of known size."""
    sizes = sweep.n_test[np.isfinite(sweep.gaps).any(axis=1)]
    return sweep.gap in ("error_gap", "test_error") and bool((sizes > 0).all())


def environment_errors(sweep: RankingData, environments: Array) -> Array:
    """(environments, measures) errors for (environments, 2) runs, NaN where one is not kept."""
    _, seeds, measures = sweep.values.shape
    errors = np.full((len(environments), measures), np.nan)
    present = np.isfinite(sweep.values).astype(float)
    step = max(1, _BLOCK // (seeds**2 * measures))
    for start in range(0, len(environments), step):
        first, second = environments[start : start + step].T
        signed = _signed_weights(sweep, first, second)
        total, squares = (
            np.einsum("esm,esm->em", present[first], weight @ present[second])
            for weight in (np.abs(signed), signed**2)
        )
        order = signs(sweep.values[first, :, None], sweep.values[second, None])
        net = (signed.reshape(len(first), 1, -1) @ order.reshape(len(first), -1, measures))[:, 0]
        kept = total**2 >= MIN_EFFECTIVE_PAIRS * squares * (1 - 1e-9)
        errors[start : start + step] = _error(net, total * kept)
    return errors


def resampled_maximum(
    sweep: RankingData, environments: Array, errors: Array, weights: Array
) -> Array:
    """(resamples, measures) largest errors under `weights` (resamples, runs, seeds).

    Each measure resamples the 64 kept environments where it does worst, since only those stand a
    fair chance of being the maximum. Which environments are kept is not decided anew.
    """
    maxima = np.full((len(weights), errors.shape[1]), np.nan)
    by_run = np.ascontiguousarray(weights.transpose(1, 2, 0), dtype=np.float32)
    for column, error in enumerate(errors.T):
        worst = np.argsort(-error, kind="stable")[: min(_WORST, np.isfinite(error).sum())]
        if not worst.size or not len(weights):
            continue
        first, second = environments[worst].T
        signed = _signed_weights(sweep, first, second).astype(np.float32)
        left, right = sweep.values[first, :, None, column], sweep.values[second, None, :, column]
        terms = signed * signs(left, right), np.abs(signed) * ~(np.isnan(left) | np.isnan(right))
        rows, columns = by_run[first], by_run[second]
        net, total = (np.einsum("esb,esb->eb", rows, term @ columns) for term in terms)
        maxima[:, column] = np.fmax.reduce(_error(net, total))
    return maxima


def _error(net: Array, total: Array) -> Array:
    return np.clip((1 - ratio(net, total)) / 2, 0, 1).round(12)


def _signed_weights(sweep: RankingData, first: Array, second: Array) -> Array:
    """(environments, seeds, seeds) κ·sign Δg, with κ = 1 where Hoeffding does not apply."""
    difference = np.nan_to_num(sweep.gaps[first, :, None] - sweep.gaps[second, None])
    if not is_weighted(sweep):
        return np.sign(difference)
    n_test = np.nan_to_num(np.minimum(sweep.n_test[first], sweep.n_test[second]))
    return np.sign(difference) * hoeffding_weight(difference, n_test[:, None, None])
