"""Each family's numbers as a researcher would get them without gapscope: seed after seed.

A way takes a finished run, whose record gives it the schedules and sample sizes, and adds its cost
for all seeds to a stopwatch. It returns the first seed's values of the measures that it finds in
full. The training itself is `Run.training_seconds`.
"""

from collections.abc import Callable

from ..case import Stopwatch
from . import across_seeds, final_weights, further_steps, gap, information
from .run import Run

AFTER_TRAINING = ("norms", "flatness", "tails", "topology", "supersample")
WAYS: dict[str, Callable[[Run, Stopwatch], dict[str, float]]] = {
    "gap": gap.gap,
    "information": information.information,
    "kernel": across_seeds.kernel,
    "trajectory": further_steps.trajectory,
    "norms": final_weights.norms,
    "flatness": final_weights.flatness,
    "tails": further_steps.tails,
    "topology": further_steps.topology,
    "supersample": across_seeds.supersample,
}
