"""The weights' norm, norm-based bounds, and the measures of Dziugaite et al. 2020."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from ..arrays import Array
from ..estimators import norms as norm_bounds
from ..estimators.norms import NetNorms, margin_at, margin_excess, raw_measures, reported
from ..ranges import Fraction, OneOf
from ..record import Record
from ..results import CommonSettings, Family, Result, not_applicable, where_available
from .norms_measures import NEEDS, OF_ANY_MODULE
from .shared import obstacles_of, unmet

_NO_CLASSES = "It needs a margin, which only a classifier has."
_NO_MARGIN = (
    "The training margin at analysis.margin_level={:g} is not positive. Train for longer, or "
    "raise the level."
)
_NO_BIAS_NORMS = (
    "The theorem needs the sizes of the net's biases, which this record lacks. Repeat the command "
    "to measure them."
)


@dataclass
class NormsAnalysis(CommonSettings):
    margin_level: Fraction = 0.1
    conv_spectral_norm: Annotated[str, OneOf("fft", "reshaped")] = "fft"


def compute(record: Record, settings: NormsAnalysis) -> list[Result]:
    return [
        *where_available(lambda: _of_layers(record, settings), (m.name for m in NEEDS)),
        *where_available(lambda: _of_any_module(record), (m.name for m in OF_ANY_MODULE)),
    ]


def _of_any_module(record: Record) -> list[Result]:
    probe = record.probes["weight_norms"]
    norm = Result("weight_norm", probe["norm"])
    if reason := obstacles_of(probe)["initial"]:
        return [norm, not_applicable("weight_distance", reason)]
    return [norm, Result("weight_distance", probe["distance"])]


def _of_layers(record: Record, settings: NormsAnalysis) -> list[Result]:
    probe = record.probes["norms"]
    obstacles = obstacles_of(probe) | {"margin": "" if "margins" in probe else _NO_CLASSES}
    net = _net_norms(record, settings)
    bias_free = _without_biases(net, probe)
    obstacles["biases"] = "" if bias_free else _NO_BIAS_NORMS
    raw = raw_measures(net)
    no_margin = np.where(np.isnan(net.margin), _NO_MARGIN.format(settings.margin_level), "")
    results = []
    for measure, needs in NEEDS.items():
        name = measure.name
        if reason := unmet(needs, obstacles):
            results.append(not_applicable(name, reason))
            continue
        if name in raw:
            values = reported(name, raw[name], net.examples)
        elif measure.bounds and bias_free:
            values = getattr(norm_bounds, name)(bias_free)
            values = values + margin_excess(probe["margins"], net.margin)
        else:
            values = getattr(norm_bounds, name)(net)
        results.append(Result(name, values, undefined=[*no_margin] if "margin" in needs else None))
    return results


def _net_norms(record: Record, settings: NormsAnalysis) -> NetNorms:
    """The margin is NaN where it is not positive."""
    probe = record.probes["norms"]
    margin = np.full(len(record.seeds), np.nan)
    if "margins" in probe:
        margin = margin_at(probe["margins"], settings.margin_level)
    return NetNorms(
        examples=record.facts.n_train,
        classes=record.facts.num_outputs,
        rows=probe["shared.rows"],
        columns=probe["shared.columns"],
        parameters=probe["parameters"],
        margin=np.where(margin > 0, margin, np.nan),
        input_rms=probe["input_rms"],
        input_max=probe["input_max"],
        input_max_entry=probe["input_max_entry"],
        initial_hidden_rms=probe["initial_hidden_rms"],
        path_norm=probe["path_norm"],
        **_layer_norms(probe, "", settings.conv_spectral_norm),
    )


def _layer_norms(probe: Mapping[str, Array], prefix: str, kind: str) -> dict[str, Any]:
    """The fields of `NetNorms` that are (layers, seeds)."""
    arrays = {
        "spectral": f"weight.spectral_{kind}",
        "frobenius": "weight.frobenius",
        "largest_row_l1": "weight.largest_row_l1",
        "change_spectral": f"change.spectral_{kind}",
        "change_frobenius": "change.frobenius",
        "change_row_l2_sum": "change.row_l2_sum",
    }
    return {field: probe[prefix + array].T for field, array in arrays.items()}


def _without_biases(net: NetNorms, probe: Mapping[str, Array]) -> NetNorms | None:
    """A two-layer net of the same function and no biases, as the theorems need.

    Its input and its hidden layer each have one more unit, which is always 1, and the weights from
    those units are the biases. None for a net with biases in a record that lacks their norms.
    """
    if net.depth != 2 or not (net.parameters > net.rows @ net.columns).any():
        return net
    if "augmented.weight.frobenius" not in probe:
        return None
    rows, columns = net.rows + np.array([1, 0]), net.columns + 1
    return replace(
        net,
        rows=rows,
        columns=columns,
        parameters=np.full_like(net.parameters, rows @ columns),
        input_rms=np.hypot(net.input_rms, 1),
        input_max=np.hypot(net.input_max, 1),
        input_max_entry=np.maximum(net.input_max_entry, 1),
        initial_hidden_rms=np.hypot(net.initial_hidden_rms, 1),
        **_layer_norms(probe, "augmented.", "reshaped"),
    )


FAMILY = Family(
    "norms",
    (*NEEDS, *OF_ANY_MODULE),
    probes=lambda facts: ("norms", "weight_norms"),
    compute=compute,
    probe_settings={"norms": None, "weight_norms": None},
    analysis_settings=NormsAnalysis,
    main=("weight_norm",),
)
