"""Conditional mutual information on a supersample, and the bounds on the error gap that it gives.

A supersample is a set of pairs of examples. Each run trains on one example of each pair, chosen by
a bit U. The bounds take the training error L_n and the mean information I over the pairs, in nats.
"""

import math
from collections.abc import Callable

import numpy as np

from ..arrays import Array
from .certificates import binary_kl

_CHUNK_VALUES = 2**22


def plug_in_information(values: Array, membership: Array, orders: Array) -> Array:
    """I(V_i; U_i) in nats for each pair i, tabulated over the runs, as (orders, pairs).

    `values` (runs, pairs) holds whole numbers from 0, and `membership` (runs, pairs) the bits U.
    Each row of `orders` (orders, runs) says whose bits go with each run's values.
    """
    from scipy.sparse import csr_array
    from scipy.special import xlogy

    runs, pairs = values.shape
    # A cell is a value that occurs at a pair, so K² possible values cost no more than the runs.
    span = int(values.max()) + 1
    keys = (np.arange(pairs) * span + values).ravel()
    cells, cell_of, totals = np.unique(keys, return_inverse=True, return_counts=True)
    tally = csr_array((np.ones(len(keys), np.float32), (cell_of, np.arange(len(keys)))))
    firsts = np.searchsorted(cells, np.arange(pairs) * span)
    x_log_x = xlogy(np.arange(runs + 1), np.arange(runs + 1))

    def entropy(total: Array | int, ones: Array) -> Array:
        """Of a bit that is set `ones` times in `total`, multiplied by `total`."""
        return x_log_x[total] - (x_log_x[ones] + x_log_x[total - ones])

    bits, chunk, parts = membership.astype(np.float32), max(1, _CHUNK_VALUES // len(keys)), []
    for start in range(0, len(orders), chunk):
        shuffled = bits[orders[start : start + chunk]].reshape(-1, len(keys))
        ones = (tally @ shuffled.T).astype(np.intp)
        parts.append(np.add.reduceat(entropy(totals[:, None], ones), firsts).T)
    unconditional = entropy(runs, membership.sum(0, dtype=np.intp))
    return np.maximum(unconditional - np.concatenate(parts), 0) / runs


def binary_js(p: float, q: float) -> float:
    return float(binary_kl(p, (p + q) / 2) + binary_kl(q, (p + q) / 2)) / 2


def binary_kl_bound(error: float, information: float) -> float:
    """max{R ≤ 1: kl(L_n ‖ (L_n + R)/2) ≤ I} − L_n (Hellström and Durisi 2022)."""
    return _invert(lambda risk: binary_kl(error, (error + risk) / 2), error, information)


def binary_js_bound(error: float, information: float) -> float:
    """max{R ≤ 1: js(L_n, R) ≤ I} − L_n (Dong et al. 2025, Theorem 3.6)."""
    return _invert(lambda risk: binary_js(error, risk), error, information)


def fast_rate_bound(error: float, information: float) -> float:
    """The least C₁·L_n + I/C₂ over 0 < C₂ < (ln 2)/2 (Wang and Mao 2023).

    C₁ = −ln(2 − exp(2C₂))/(2C₂) − 1. At L_n = 0 the limit is 2I/ln 2.
    """
    from scipy.optimize import minimize_scalar

    limit = math.log(2) / 2
    if error == 0 or information == 0:
        return information / limit

    def bound(c2: float) -> float:
        return (-math.log1p(-math.expm1(2 * c2)) / (2 * c2) - 1) * error + information / c2

    return float(minimize_scalar(bound, bounds=(0, limit), options={"xatol": 1e-10}).fun)


def _invert(divergence: Callable[[float], float], error: float, information: float) -> float:
    """How far the risk may rise above `error` before `divergence` exceeds `information`."""
    from scipy.optimize import brentq

    if divergence(1) <= information:
        return 1 - error
    return float(brentq(lambda risk: divergence(risk) - information, error, 1)) - error
