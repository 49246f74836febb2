"""The subgaussian constant R, which the bounds of `information` and `kernel` share.

A variable that lies in an interval is subgaussian with half its length (Hoeffding's lemma).
"""

import numpy as np

from ..arrays import Array
from ..record import Record, Unavailable
from ..results import PUBLISHED, Measure
from ..status import Status

NO_RANGE = "The losses seen in training have no range, so R is unknown. Train for more steps."
_NO_TEST_LOSSES = (
    "R needs the range of the test losses, and the run was recorded before that was kept. "
    "Repeat its command to add it."
)
SUBGAUSSIAN_R = Measure(
    "subgaussian_r", "R, half the range of the losses seen", "Dong et al. 2023, Theorem 1"
)


def subgaussian_r(record: Record, steps: Array, variant: str) -> Array:
    """(seeds, points): each seed's own R, from the losses seen until each of `steps`."""
    lowest, highest = loss_range(record, steps, variant)
    return (highest - lowest) / 2


def loss_range(record: Record, steps: Array, variant: str) -> tuple[Array, Array]:
    """The lowest and the highest losses until each of `steps`, (seeds, points).

    Theorem 1 is about the loss of one fresh example, so `standard` takes single examples, held-out
    ones among them. The paper takes the means of training batches.
    """
    batches, kind = record.probes["loss_range"], int(variant == PUBLISHED)
    bins = np.searchsorted(batches["shared.edges"][1:-1], steps)
    ends = []
    for name, extreme in (("lowest", np.minimum), ("highest", np.maximum)):
        end = extreme.accumulate(batches[name][..., kind], 1)[:, bins]
        if variant != PUBLISHED:
            sets = record.probes["gap"]
            if f"test_loss_{name}" not in sets:
                raise Unavailable(Status.NOT_APPLICABLE, _NO_TEST_LOSSES)
            both = extreme(sets[f"train_loss_{name}"], sets[f"test_loss_{name}"])
            points = np.searchsorted(sets["shared.steps"][:-1], steps)
            end = extreme(end, extreme.accumulate(both, 1)[:, points])
        ends.append(end)
    return ends[0], ends[1]
