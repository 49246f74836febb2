"""Tail indices: of SGD's steps (Blumenthal-Getoor), and of the layers' spectra (power law)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..coverage import needs_batch_noise
from ..estimators.power_law import MIN_EIGENVALUES, SMALLEST, fit_power_law
from ..estimators.tail_index import increment_index, iterate_index
from ..ranges import Range, Steps
from ..record import Record
from ..results import (
    PUBLISHED,
    STANDARD,
    CommonSettings,
    Family,
    Measure,
    Result,
    join_notes,
    mean_and_stderr,
    not_applicable,
    where_available,
)
from .shared import where_measured

_MIN_STEPS, _ADVISED_STEPS = 128, 1024
_NO_INDEX = "The weights do not move in the further steps, or sums of their steps do not grow."
_NO_LAYER = f"No layer has {MIN_EIGENVALUES} eigenvalues above {SMALLEST:g} that are not all equal."
_RAW = "Read from iterates, which give about 1 whatever the noise."


@dataclass
class ProjectionSettings:
    steps: Steps = 1024
    directions: Annotated[int, Range(2, 10_000)] = 10


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    variants = STANDARD, PUBLISHED
    if reason := needs_batch_noise(record.facts):
        indices = [not_applicable("bg_index", reason, variant) for variant in variants]
    else:
        indices = where_available(
            lambda: [_bg_index(record.probes["projections"], variant) for variant in variants],
            ["bg_index"],
            *variants,
        )
    return indices + where_available(
        lambda: _power_laws(record.probes["spectra"]), ["pl_alpha", "pl_alpha_hat"]
    )


def _bg_index(probe: Mapping[str, Array], variant: str) -> Result:
    increments, measured = probe["increments"], probe["measured"]
    steps = increments.shape[1]
    if steps < _MIN_STEPS:
        short = f"It needs {_MIN_STEPS} steps, and has {steps}. Raise probes.projections.steps."
        return not_applicable("bg_index", short, variant)
    index = increment_index if variant == STANDARD else iterate_index
    by_tensor = np.median(index(np.moveaxis(increments, 1, -1)), axis=-1)
    note = join_notes(
        _RAW if variant == PUBLISHED else None,
        f"Noisy: from {steps} steps, not {_ADVISED_STEPS:,}." if steps < _ADVISED_STEPS else None,
        _left_out(by_tensor[measured], "weight tensors give no index"),
    )
    result = Result("bg_index", _layer_mean(by_tensor), variant, note=note, undefined=_NO_INDEX)
    return where_measured(result, measured)


def _power_laws(probe: Mapping[str, Array]) -> list[Result]:
    layers = [values for name, values in probe.items() if name.startswith("eigenvalues.")]
    alpha, largest = np.full((2, len(probe["measured"]), len(layers)), np.nan)
    for seed, layer in np.ndindex(alpha.shape):
        if fit := fit_power_law(layers[layer][seed]):
            alpha[seed, layer], largest[seed, layer] = fit.alpha, fit.largest
    note = _left_out(alpha, "layers have too few eigenvalues for a fit")
    return [
        Result(name, _layer_mean(values), note=note, undefined=_NO_LAYER)
        for name, values in (("pl_alpha", alpha), ("pl_alpha_hat", alpha * np.log10(largest)))
    ]


def _layer_mean(values: Array) -> Array:
    """Of the finite ones among `values` (seeds, layers)."""
    return mean_and_stderr(values.T)[0]


def _left_out(values: Array, what: str) -> str:
    """The note on the layers that `_layer_mean` skips, for seeds that keep some."""
    missing = ~np.isfinite(values)
    count = missing[~missing.all(1)].any(0).sum()
    return f"{count} of {values.shape[1]} {what} and are left out." if count else ""


_SYMBOLS = {
    "mean_i": "the mean over the weight matrices and kernels that give a value",
    "median_u": "the median over probes.projections.directions random directions",
    "α": "a series' tail index, where `1/α = median_k (mean log|Y| − mean log|X|)/log k`",
    "X": "the series' values",
    "Y": "the sums of `k` consecutive values",
    "k": "2, 4, 8, 16 or 32",
    "median_k": "the median over those",
    "steps": "a tensor's further steps of plain SGD along one direction, less their median",
    "iterates": "a tensor's positions along one direction in further plain SGD, less their mean",
    "a_i": "the exponent of the power law that best fits the tail of a layer's eigenvalues",
    "λ_i": "a layer's largest eigenvalue. Its eigenvalues are its squared singular values",
}
_measure = partial(Measure, symbols=_SYMBOLS)
_MARTIN = "Martin and Mahoney 2019"

FAMILY = Family(
    "tails",
    (
        _measure(
            "bg_index",
            "mean_i median_u α(steps)",
            "Simsekli et al. 2020",
            meaning=(
                "The Blumenthal-Getoor index of SGD's steps, which is 2 for independent Gaussian "
                "steps and less for heavier tails."
            ),
            published="mean_i median_u α(iterates)",
        ),
        _measure(
            "pl_alpha",
            "mean_i a_i",
            _MARTIN,
            meaning="The power-law index of the layers' spectra, which is less for heavier tails.",
        ),
        _measure(
            "pl_alpha_hat",
            "mean_i a_i·log₁₀ λ_i",
            _MARTIN,
            meaning="The power-law index of the layers' spectra, weighted by each layer's scale.",
        ),
    ),
    probes=lambda facts: ("spectra",) if facts.full_batch else ("projections", "spectra"),
    compute=compute,
    probe_settings={"projections": ProjectionSettings, "spectra": None},
    uncovered=lambda facts: {"bg_index": needs_batch_noise(facts)},
)
