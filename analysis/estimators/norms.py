"""Norm-based bounds and measures of a trained network.

Each of four bounds comes as its leading term, named after its paper, and as `bound_NAME` with the
constants for two layers. The latter bounds the test error minus the margin loss, for a net without
biases. `raw_measures` has the 18 measures of Dziugaite et al. 2020, after Jiang et al. 2019.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array

_DELTA = 0.01


@dataclass(frozen=True)
class NetNorms:
    """A net's norms, (layers, seeds), and the terms of its data, (seeds,). Δ is W − W⁰."""

    examples: int  # m
    classes: int  # K
    rows: Array  # h, (layers,)
    columns: Array  # (layers,)
    parameters: Array  # P, with the biases
    margin: Array  # γ
    spectral: Array  # s = ‖W‖₂
    frobenius: Array  # F = ‖W‖_F
    largest_row_l1: Array  # a
    change_spectral: Array  # ‖Δ‖₂
    change_frobenius: Array  # D = ‖Δ‖_F
    change_row_l2_sum: Array  # r
    input_rms: Array  # B₂
    input_max: Array  # B_max
    input_max_entry: Array  # B_∞
    initial_hidden_rms: Array  # A
    path_norm: Array

    @property
    def depth(self) -> int:
        return len(self.rows)


def margin_at(margins: Array, level: float) -> Array:
    """The ⌊level·m⌋-th smallest of (seeds, m) margins, and at least the smallest."""
    # 0.29 × 100 falls just short of 29 in floating point.
    rank = max(1, int(level * margins.shape[1] + 1e-9))
    return np.partition(margins, rank - 1, axis=1)[:, rank - 1].astype(np.float64)


def margin_excess(margins: Array, margin: Array) -> Array:
    """The margin loss at γ (seeds,) minus the training error, from (seeds, m) margins.

    A tie between two classes counts as no training error, which can only raise a bound.
    """
    return ((margins >= 0) & (margins < margin[:, None])).mean(1)


def bartlett_2002(net: NetNorms) -> Array:
    """B_∞ Π a_i / (γ√m)"""
    return _over_margin_sqrt_n(net, net.input_max_entry, *net.largest_row_l1)


def bartlett_2017(net: NetNorms) -> Array:
    """B₂ Π s_i (Σ (r_i/s_i)^(2/3))^(3/2) / (γ√m)"""
    return _over_margin_sqrt_n(net, net.input_rms, *net.spectral, _covering_term(net))


def neyshabur_2018(net: NetNorms) -> Array:
    """B_max d Π s_i √(Σ h_i D_i²/s_i²) / (γ√m)"""
    return _over_margin_sqrt_n(net, net.input_max * net.depth, *net.spectral, _distance_term(net))


def neyshabur_2019(net: NetNorms) -> Array:
    """√K F₂ (D₁B₂ + A) / (γ√m)"""
    return _over_margin_sqrt_n(net, np.sqrt(net.classes) * net.frobenius[1], _hidden_term(net))


def bound_bartlett_2002(net: NetNorms) -> Array:
    """16 K √(ln 2n₀) · bartlett_2002 + 3 √(ln(m/δ)/m). The L1 ball has 2n₀ corners."""
    m, factor = net.examples, 16 * net.classes * np.sqrt(np.log(2 * net.columns[0]))
    return factor * bartlett_2002(net) + 3 * np.sqrt(np.log(m / _DELTA) / m)


def bound_bartlett_2017(net: NetNorms) -> Array:
    """The covering bound, and the price of a union over margins, input norms and weight norms."""
    m, root = net.examples, np.sqrt(net.examples)
    factor = 144 * np.log(m) * np.log(2 * net.parameters) * (net.input_rms + 1 / root)
    norms = np.concatenate([net.change_frobenius, net.spectral])
    union = 4.5 * np.log(1 / _DELTA) + np.log(2 * m / net.margin)
    union += 2 * np.log(2 + net.input_rms * root) + 2 * np.log(2 + 2 * norms).sum(0)
    return _over_margin_sqrt_n(net, factor, *net.spectral, _covering_term(net)) + np.sqrt(union / m)


def bound_neyshabur_2018(net: NetNorms) -> Array:
    """√(R² + 6 ln(2m/δ)/m), with R = 336 √(ln(8H)/2) · neyshabur_2018 / d"""
    main = 336 * np.sqrt(np.log(8 * net.rows[0]) / 2) * neyshabur_2018(net) / net.depth
    return np.sqrt(main**2 + 6 * np.log(2 * net.examples / _DELTA) / net.examples)


def bound_neyshabur_2019(net: NetNorms) -> Array:
    """3√2 (√(2K) + 1)(F₂ + 1)(A + D₁B₂ + 1)/(γ√m) + 3 √((5H + ln(max(1, γ√m)/δ))/m)"""
    factor = 3 * np.sqrt(2) * (np.sqrt(2 * net.classes) + 1) * (net.frobenius[1] + 1)
    union = 5 * net.rows[0] + np.log(np.maximum(1, net.margin * np.sqrt(net.examples)) / _DELTA)
    main = _over_margin_sqrt_n(net, factor, _hidden_term(net) + 1)
    return main + 3 * np.sqrt(union / net.examples)


def _over_margin_sqrt_n(net: NetNorms, *factors: Array) -> Array:
    """Π factors / (γ√m), summed in log space."""
    return np.exp(np.log(factors).sum(0) - np.log(net.margin) - np.log(net.examples) / 2)


def _covering_term(net: NetNorms) -> Array:
    return ((net.change_row_l2_sum / net.spectral) ** (2 / 3)).sum(0) ** 1.5


def _distance_term(net: NetNorms) -> Array:
    return np.sqrt(net.rows @ np.square(net.change_frobenius / net.spectral))


def _hidden_term(net: NetNorms) -> Array:
    return net.change_frobenius[0] * net.input_rms + net.initial_hidden_rms


def reported(name: str, raw: Array, examples: int) -> Array:
    """√(x/m), or its log for a name that starts with `log_`, whose `raw` is ln x."""
    return (raw - np.log(examples)) / 2 if name.startswith("log_") else np.sqrt(raw / examples)


def raw_measures(net: NetNorms) -> dict[str, Array]:
    """Each measure's x as (seeds,), or ln x for a name that starts with `log_`."""
    log_margin = 2 * np.log(net.margin)
    raw = {
        "params": np.full(len(net.margin), float(net.rows @ net.columns)),
        "inverse_margin": net.margin**-2,
        "fro_over_spec": _squares(net.frobenius / np.where(net.spectral == 0, 1, net.spectral)),
        "fro_dist": _squares(net.change_frobenius),
        "dist_spec_init": _squares(net.change_spectral),
        "param_norm": _squares(net.frobenius),
        "path_norm": net.path_norm,
        "path_norm_over_margin": net.path_norm / net.margin**2,
    }
    for kind, norms in (("spec", net.spectral), ("fro", net.frobenius)):
        log_product = 2 * np.log(norms).sum(0)
        for suffix, value in (("", log_product), ("_over_margin", log_product - log_margin)):
            raw[f"log_prod_of_{kind}{suffix}"] = value
            raw[f"log_sum_of_{kind}{suffix}"] = np.log(net.depth) + value / net.depth
    for kind, norms in (("init", net.change_frobenius), ("orig", net.frobenius)):
        ratios = np.log(_squares(norms / net.spectral))
        raw[f"log_spec_{kind}_main"] = raw["log_prod_of_spec_over_margin"] + ratios
    return raw


def _squares(norms: Array) -> Array:
    return np.square(norms).sum(0)
