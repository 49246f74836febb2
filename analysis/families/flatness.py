"""Flatness around the last weights: six PAC-Bayes measures, and two of the Hessian."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..estimators.norms import reported
from ..estimators.pac_bayes import LARGEST_SIGMA, Ending, isotropic, magnitude_aware
from ..ranges import Fraction, Range, Several
from ..record import Facts, Record
from ..results import (
    CommonSettings,
    Family,
    Measure,
    Result,
    not_applicable,
    result_or_reason,
    where_available,
)
from .shared import DZIUGAITE, HESSIAN_TRACE, hessian_trace_results, obstacles_of, unmet

_NO_ACCURACY = "It needs a training accuracy, which only a classifier has."
_NO_SIGMA = {
    Ending.TOO_ROBUST: f"No noise scale up to {LARGEST_SIGMA:g} moves training accuracy by 0.1.",
    Ending.TOO_FRAGILE: "Even the least noise moves training accuracy by more than 0.1.",
}
_JUMPED = (
    "For {} of {} seeds the accuracy jumps over the search's tolerance, and the noise scale is "
    "that of the jump. Raise probes.perturbation.draws."
)
_UNCONVERGED = "The Lanczos iteration did not converge. Raise probes.top_eigenvalue.tolerance."
_MAGNITUDE = "¼ Σ_j log((ε² + (σ′² + 1)·{}/ω)/(ε² + σ′²·(w_j − w⁰_j)²)) + log(n/σ′) + 10"
_SYMBOLS = {
    "w": "the entries of the trained weight matrices, without biases, with batch norm folded in",
    "w⁰": "the initial value of `w`",
    "w_j": "one entry of `w`",
    "w⁰_j": "the same entry of `w⁰`",
    "Σ_j": "the sum over those entries",
    "ω": "the number of entries of `w`",
    "σ": "the scale of Gaussian weight noise at which the training accuracy moves by 0.1",
    "σ′": (
        "the scale at which the training accuracy moves by 0.1 under Gaussian noise of the "
        "variance `σ′²·w_j² + ε²`"
    ),
    "ε": "0.001",
    "λ_max": "the largest eigenvalue, by Lanczos iteration",
    "H": "the Hessian of the mean training loss at the trained weights",
}
_NOISE, _RELATIVE = "weight noise", "noise in proportion to its weights"

# Each measure's raw value x, the probe's array of its noise scale, the properties that it needs of
# the net, and its meaning.
_PAC_BAYES = {
    "pacbayes_init": (
        "‖w − w⁰‖²/(4·σ²) + log(n/σ) + 10",
        "sigma",
        "layers initial",
        f"How far the net has moved, relative to the {_NOISE} that it tolerates.",
    ),
    "pacbayes_orig": (
        "‖w‖²/(4·σ²) + log(n/σ) + 10",
        "sigma",
        "layers",
        f"How large the net is, relative to the {_NOISE} that it tolerates.",
    ),
    "pacbayes_flatness": ("1/σ²", "sigma", "", f"How little {_NOISE} the net tolerates."),
    "pacbayes_mag_init": (
        _MAGNITUDE.format("‖w − w⁰‖²"),
        "magnitude_sigma",
        "layers initial",
        f"How far the net has moved, relative to the {_RELATIVE} that it tolerates.",
    ),
    "pacbayes_mag_orig": (
        _MAGNITUDE.format("‖w‖²"),
        "magnitude_sigma",
        "layers initial",
        f"How large the net is, relative to the {_RELATIVE} that it tolerates.",
    ),
    "pacbayes_mag_flatness": (
        "1/σ′²",
        "magnitude_sigma",
        "",
        f"How little {_RELATIVE} the net tolerates.",
    ),
}
_TOP_EIGENVALUE = Measure(
    "hessian_top_eigenvalue",
    "λ_max(H)",
    "Yao et al. 2020",
    loss_units=True,
    meaning="The sharpness: the training loss's curvature in its most curved direction.",
    symbols=_SYMBOLS,
)


@dataclass
class HessianSettings:
    vectors: Annotated[int, Range(2, 100_000)] = 64


@dataclass
class PerturbationSettings:
    draws: Annotated[int, Range(1, 10_000)] = 10
    examples: Several = 5000


@dataclass
class EigenvalueSettings:
    examples: Several = 5000
    tolerance: Fraction = 0.001


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    if record.facts.task == "classification":
        results = where_available(
            lambda: pac_bayes_results(record.probes["perturbation"], record.facts.n_train),
            _PAC_BAYES,
        )
    else:
        results = [not_applicable(name, _NO_ACCURACY) for name in _PAC_BAYES]
    top = result_or_reason(lambda: _top_eigenvalue(record), _TOP_EIGENVALUE.name)
    return [*results, *hessian_trace_results(record), top]


def pac_bayes_results(probe: Mapping[str, Array], examples: int) -> list[Result]:
    sigma, magnitude_sigma = probe["sigma"], probe["magnitude_sigma"]
    weights = int(probe["shared.rows"] @ probe["shared.columns"])
    raw = {"pacbayes_flatness": sigma**-2, "pacbayes_mag_flatness": magnitude_sigma**-2}
    for origin, square in (("init", probe["squared_distance"]), ("orig", probe["squared_norm"])):
        raw[f"pacbayes_{origin}"] = isotropic(square, sigma, examples)
        raw[f"pacbayes_mag_{origin}"] = magnitude_aware(
            square, probe["log_variances"], weights, magnitude_sigma, examples
        )
    results, obstacles = [], obstacles_of(probe)
    for name, (_, scale, needs, _) in _PAC_BAYES.items():
        if reason := unmet(needs, obstacles):
            results.append(not_applicable(name, reason))
            continue
        endings = probe[f"{scale}_ending"]
        reasons = [_NO_SIGMA.get(ending, "") for ending in endings]
        values = np.where(np.array(reasons) == "", reported(name, raw[name], examples), np.nan)
        jumped = int((endings == Ending.JUMPED).sum())
        note = _JUMPED.format(jumped, len(endings)) if jumped else ""
        results.append(Result(name, values, note=note, undefined=reasons))
    return results


def _top_eigenvalue(record: Record) -> Result:
    probe = record.probes["top_eigenvalue"]
    values = np.where(probe["converged"], probe["value"], np.nan)
    reasons = np.where(np.isfinite(probe["value"]), _UNCONVERGED, "")
    return Result(_TOP_EIGENVALUE.name, values, undefined=list(reasons))


def _probes(facts: Facts) -> tuple[str, ...]:
    perturbation = ("perturbation",) if facts.task == "classification" else ()
    return (*perturbation, "hessian", "top_eigenvalue")


FAMILY = Family(
    "flatness",
    (
        *(
            Measure(name, f"√(({raw})/n)", DZIUGAITE, meaning=meaning, symbols=_SYMBOLS)
            for name, (raw, _, _, meaning) in _PAC_BAYES.items()
        ),
        HESSIAN_TRACE,
        _TOP_EIGENVALUE,
    ),
    probes=_probes,
    compute=compute,
    probe_settings={
        "hessian": HessianSettings,
        "perturbation": PerturbationSettings,
        "top_eigenvalue": EigenvalueSettings,
    },
    main=(_TOP_EIGENVALUE.name,),
)
