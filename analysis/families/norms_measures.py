"""The measures of the family `norms`: their words, formulas and symbols, and what each needs."""

from functools import partial
from typing import NamedTuple

from ..results import Measure
from .shared import DZIUGAITE

_SYMBOLS = {
    "γ": (
        "the training margin at the quantile analysis.margin_level. An example's margin is the "
        "output for its class less the largest other output"
    ),
    "L": "the number of layers",
    "Σ_i": "the sum over the layers",
    "Π_i": "the product over the layers",
    "s_i": "the spectral norm of a layer's weight matrix",
    "F_i": "the Frobenius norm of a layer's weight matrix",
    "D_i": "the Frobenius norm of a layer's change since initialization",
    "E_i": "the spectral norm of a layer's change since initialization",
    "a_i": "the largest sum of absolute weights in a row of a layer",
    "r_i": "the sum of the Euclidean norms of the rows of a layer's change since initialization",
    "h_i": "the number of a layer's outputs",
    "F₂": "the Frobenius norm of the second layer's weight matrix",
    "D₁": "the Frobenius norm of the first layer's change since initialization",
    "B₂": "the root mean square of the training inputs' Euclidean norms",
    "B_max": "the largest Euclidean norm of a training input",
    "B_∞": "the largest absolute entry of a training input",
    "A": "the root mean square norm of the hidden layer's outputs at the initial weights",
    "H": "the number of hidden units",
    "n₀": "the number of the network's inputs",
    "P": "the number of weights in the layers' matrices",
    "Φ": "the sum of the outputs on an input of ones, with every weight and bias squared",
    "δ": "0.01, the chance that the bound fails",
    "M": (
        "the share of training margins from 0 up to `γ`. In this bound, biases count as the "
        "weights from one more input and one more hidden unit, which are always 1"
    ),
}
_measure = partial(Measure, symbols=_SYMBOLS)

# What a measure needs of the net, as space-separated names. `Anatomy`, in
# `pipeline/probes/ops/layers.py`, defines them, but for "margin", "initial" and "biases".
_CHAIN = "layers chain"


class _Bound(NamedTuple):
    """`needs` is what the leading term needs besides a margin and a chain of ReLU layers."""

    read_from: str  # in words
    leading: str
    with_constants: str
    source: str
    needs: str


_COVERING = "Π_i s_i·(Σ_i (r_i/s_i)^(2/3))^(3/2)"
_DISTANCE = "Π_i s_i·√(Σ_i h_i·D_i²/s_i²)"
_BOUNDS = {
    "bartlett_2002": _Bound(
        "the layers' largest sums of absolute weights",
        "B_∞·Π_i a_i",
        "16·K·√(log(2·n₀))·B_∞·Π_i a_i/(γ·√n) + 3·√(log(n/δ)/n)",
        "Bartlett and Mendelson 2002",
        "",
    ),
    "bartlett_2017": _Bound(
        "the layers' spectral norms and how far their rows have moved",
        f"B₂·{_COVERING}",
        f"144·log n·log(2·P)·(B₂ + 1/√n)·{_COVERING}/(γ·√n) + √((4.5·log(1/δ) + log(2·n/γ) "
        "+ 2·log(2 + B₂·√n) + 2·Σ_i log((2 + 2·D_i)·(2 + 2·s_i)))/n)",
        "Bartlett et al. 2017",
        "initial",
    ),
    "neyshabur_2018": _Bound(
        "the layers' spectral norms and their distances from initialization",
        f"B_max·L·{_DISTANCE}",
        f"√((336·B_max·{_DISTANCE}/γ)²·log(8·H)/(2·n) + 6·log(2·n/δ)/n)",
        "Neyshabur et al. 2018",
        "initial",
    ),
    "neyshabur_2019": _Bound(
        "the top layer's norm and how far the hidden layer has moved",
        "√K·F₂·(D₁·B₂ + A)",
        "3·√2·(√(2·K) + 1)·(F₂ + 1)·(D₁·B₂ + A + 1)/(γ·√n) + 3·√((5·H + log(max(1, γ·√n)/δ))/n)",
        "Neyshabur et al. 2019",
        "two_layers initial",
    ),
}

_SPECTRAL, _FROBENIUS = "the layers' spectral norms", "the layers' Frobenius norms"
_OVER = "relative to the margin"
# Each measure's raw value x, its needs, and x in words.
_RAW = {
    "params": ("P", "layers", "the number of weights"),
    "inverse_margin": ("1/γ²", "margin", "how narrowly the training examples are classified"),
    "log_spec_init_main": (
        "Π_i s_i²·(Σ_i D_i²/s_i²)/γ²",
        f"margin {_CHAIN} initial",
        "the spectral margin bound's main term, with distances from initialization",
    ),
    "log_spec_orig_main": (
        "Π_i s_i²·(Σ_i F_i²/s_i²)/γ²",
        f"margin {_CHAIN}",
        "the spectral margin bound's main term, with distances from zero",
    ),
    "log_prod_of_spec_over_margin": (
        "Π_i s_i²/γ²",
        f"margin {_CHAIN}",
        f"the product of {_SPECTRAL}, {_OVER}",
    ),
    "log_prod_of_spec": ("Π_i s_i²", _CHAIN, f"the product of {_SPECTRAL}"),
    "fro_over_spec": ("Σ_i F_i²/s_i²", "layers", "the sum of the layers' stable ranks"),
    "log_sum_of_spec_over_margin": (
        "L·(Π_i s_i²/γ²)^(1/L)",
        f"margin {_CHAIN}",
        f"the sum of {_SPECTRAL} once they are balanced, {_OVER}",
    ),
    "log_sum_of_spec": (
        "L·(Π_i s_i²)^(1/L)",
        _CHAIN,
        f"the sum of {_SPECTRAL} once they are balanced",
    ),
    "log_prod_of_fro_over_margin": (
        "Π_i F_i²/γ²",
        f"margin {_CHAIN}",
        f"the product of {_FROBENIUS}, {_OVER}",
    ),
    "log_prod_of_fro": ("Π_i F_i²", _CHAIN, f"the product of {_FROBENIUS}"),
    "log_sum_of_fro_over_margin": (
        "L·(Π_i F_i²/γ²)^(1/L)",
        f"margin {_CHAIN}",
        f"the sum of {_FROBENIUS} once they are balanced, {_OVER}",
    ),
    "log_sum_of_fro": (
        "L·(Π_i F_i²)^(1/L)",
        _CHAIN,
        f"the sum of {_FROBENIUS} once they are balanced",
    ),
    "fro_dist": ("Σ_i D_i²", "layers initial", "how far the layers moved, in Frobenius norm"),
    "dist_spec_init": ("Σ_i E_i²", "layers initial", "how far the layers moved, in spectral norm"),
    "param_norm": ("Σ_i F_i²", "layers", "the size of the layers' weights"),
    "path_norm": ("Φ", "layers relu", "the size of the weights along all paths through the net"),
    "path_norm_over_margin": (
        "Φ/γ²",
        "margin layers relu",
        f"the size of the weights along all paths through the net, {_OVER}",
    ),
}


def _of_layers() -> dict[Measure, str]:
    leading, full, others = {}, {}, {}
    relu_chain = f"margin {_CHAIN} relu"
    for name, bound in _BOUNDS.items():
        meaning = f"The trend of a margin bound, without its constants, from {bound.read_from}."
        measure = _measure(name, f"{bound.leading}/(γ·√n)", bound.source, meaning=meaning)
        leading[measure] = f"{relu_chain} {bound.needs}"
        meaning = f"An upper bound on a two-layer net's error gap, from {bound.read_from}."
        formula = f"M + {bound.with_constants}"
        measure = _measure(f"bound_{name}", formula, bound.source, "error", meaning=meaning)
        full[measure] = f"{relu_chain} two_layers {bound.needs} biases"
    for name, (raw, needs, words) in _RAW.items():
        is_log = name.startswith("log_")
        formula = f"{'log ' * is_log}√(({raw})/n)" if len(raw) > 1 else f"√({raw}/n)"
        meaning = f"A complexity measure{' on a log scale' * is_log}: {words}."
        others[_measure(name, formula, DZIUGAITE, meaning=meaning)] = needs
    return leading | full | others


# The measures that read the net layer by layer, each with its needs.
NEEDS = _of_layers()
OF_ANY_MODULE = (
    Measure(
        "weight_norm",
        "‖w‖",
        "definition",
        meaning="The Euclidean norm of all trainable parameters together.",
    ),
    Measure(
        "weight_distance",
        "‖w − w⁰‖",
        "definition",
        meaning="How far training has moved all trainable parameters, in Euclidean distance.",
    ),
)
