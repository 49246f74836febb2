"""The persistent-homology dimension and the lifetime sum of the iterates after training."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..coverage import needs_batch_noise
from ..estimators.geometry import lifetime_sums, ph_dimension
from ..ranges import Positive, Range, Several
from ..record import Record
from ..results import CommonSettings, Family, Measure, Result, not_applicable
from .shared import where_measured

METRICS = ("euclidean", "loss")

_MIN_ITERATES = 100
_NOT_FINITE = "The distances between iterates are not finite."
_STILL = "The iterates do not move under this distance."
_STEEP = "The lifetime sum grows at least as fast as the number of points, so no dimension fits."


@dataclass
class IterateSettings:
    steps: Annotated[int, Range(2, 50_000)] = 1000
    examples: Several | None = None
    dimensions: Several = 32768


@dataclass
class TopologyAnalysis(CommonSettings):
    lifetime_power: Positive = 1.0


def compute(record: Record, settings: TopologyAnalysis) -> list[Result]:
    probe, power = record.probes["iterates"], settings.lifetime_power
    sizes = probe["shared.sizes"].tolist()
    short = f"It needs {_MIN_ITERATES} iterates, and has {sizes[-1]}. Raise probes.iterates.steps."
    dimensions, totals = [], []
    for metric in METRICS:
        sums = lifetime_sums(probe[f"edges_{metric}"], sizes, power)
        note, width = "", probe["shared.dimensions"].item()
        if metric == "euclidean" and width < record.facts.parameters:
            error = (2 * width) ** -0.5
            note = f"From a sketch in {width:,} dimensions, which moves a distance by {error:.1%}."
        totals.append(
            Result(f"lifetime_sum_{metric}", sums[:, -1], note=note, undefined=_NOT_FINITE)
        )
        if sizes[-1] < _MIN_ITERATES:
            dimensions.append(not_applicable(f"ph_dim_{metric}", short))
            continue
        values = ph_dimension(sums[:, :-1], sizes[:-1], power)
        causes = [np.isnan(sums).any(1), (sums == 0).any(1)]
        reasons = np.select(causes, [_NOT_FINITE, _STILL], _STEEP).tolist()
        dimensions.append(Result(f"ph_dim_{metric}", values, note=note, undefined=reasons))
    return [where_measured(result, probe["measured"]) for result in dimensions + totals]


_DISTANCES = {
    "euclidean": "the Euclidean distance between their weights",
    "loss": "the mean absolute difference of their losses on some training examples",
}


def _measure(name: str, metric: str, formula: str, source: str, meaning: str) -> Measure:
    symbols = {
        "α": "analysis.lifetime_power",
        "b": "the slope of `log E` on the log of the number of iterates, over random subsets",
        "E": "`Σ_e length^α`, for some iterates",
        "Σ_e": (
            "the sum over the edges of the minimum spanning tree of the iterates, which are the "
            "weights in probes.iterates.steps further steps of plain SGD"
        ),
        "length": f"that of an edge between two iterates: {_DISTANCES[metric]}",
    }
    space = "weights" if metric == "euclidean" else "losses"
    return Measure(
        f"{name}_{metric}",
        formula,
        source,
        loss_units=(name, metric) == ("lifetime_sum", "loss"),
        meaning=f"{meaning} that the {space} wander through after training.",
        symbols=symbols,
    )


_DIMENSION, _EXTENT = "The fractal dimension of the set", "The extent of the set"

FAMILY = Family(
    "topology",
    (
        _measure("ph_dim", "euclidean", "α/(1 − b)", "Birdal et al. 2021", _DIMENSION),
        _measure("ph_dim", "loss", "α/(1 − b)", "Dupuis et al. 2023", _DIMENSION),
        *(
            _measure("lifetime_sum", metric, "Σ_e length^α", "Andreeva et al. 2024", _EXTENT)
            for metric in METRICS
        ),
    ),
    probes=lambda facts: ("iterates",),
    compute=compute,
    obstacle=needs_batch_noise,
    probe_settings={"iterates": IterateSettings},
    analysis_settings=TopologyAnalysis,
)
