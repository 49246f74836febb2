"""Algorithmic stability: how training changes when one example is swapped for a fresh one."""

from dataclasses import dataclass

import numpy as np

from ..ranges import Steps
from ..record import Record
from ..results import CommonSettings, Family, Measure, Result
from .shared import without_diverged_twins

_NOT_FINITE = "An example's loss is not finite."


@dataclass
class PathLossSettings:
    points: Steps = 24


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    twin = record.probes["swap_twin"]
    distance = Result("stability_distance", twin["distance"], held_out=_reads_test_set(record))
    return [loss_change(record), without_diverged_twins(distance, twin["measured"])]


def loss_change(record: Record) -> Result:
    """The largest change of an example's loss so far, at each point of training."""
    network, twin = record.probes["path_losses"], record.probes["swap_twin"]
    pairs = zip(network["losses"], twin["losses"], strict=True)
    largest = np.array([np.abs(first - second).max(1) for first, second in pairs], np.float64)
    result = Result(
        "stability_loss",
        np.maximum.accumulate(largest, 1),
        steps=network["shared.steps"],
        undefined=_NOT_FINITE,
        held_out=_reads_test_set(record),
    )
    return without_diverged_twins(result, twin["measured"])


def _reads_test_set(record: Record) -> bool:
    return bool(record.probes["swap_twin"]["shared.fresh_from_test"].item())


_SYMBOLS = {
    "w′": "the weights of the twin: the same seed, with one training example swapped for a new one",
    "ℓ′": "the same example's loss at the same point in the training of `w′`",
    "max_t": "the largest value at the probes.path_losses.points recorded points of training",
    "max_z": "the largest value over the examples that either network trains on",
}

FAMILY = Family(
    "stability",
    (
        Measure(
            "stability_loss",
            "max_t max_z |ℓ − ℓ′|",
            "Tan et al., Theorem 13",
            loss_units=True,
            meaning="The most that any loss changes when one training example is swapped.",
            symbols=_SYMBOLS,
        ),
        Measure(
            "stability_distance",
            "‖w − w′‖",
            "Hardt et al. 2016",
            meaning="How far the trained weights move when one training example is swapped.",
            symbols=_SYMBOLS,
        ),
    ),
    probes=lambda facts: ("path_losses", "swap_twin"),
    compute=compute,
    probe_settings={"path_losses": PathLossSettings, "swap_twin": None},
)
