"""The `data` that a user's measure is given, which also tells what the measure used of it."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from ..data.dataset import Dataset
from ..engine.network import Loss
from ..engine.sampling import Samples, SeedData

_USES = dict.fromkeys(("x_test", "y_test", "__dict__", "__getstate__", "__reduce__"), "test set")
_USES["loss"] = "loss"


class MeasureData(SeedData):
    """One seed's examples, with its untrained model and the run's loss.

    `initial` is in evaluation mode, and is loaded when it is first used. `loss(outputs, y)` gives
    each example's plain loss, whose mean is the tables' `train_loss` or `test_loss`.
    """

    initial: nn.Module
    loss: Loss


def measure_data(
    dataset: Dataset,
    samples: Samples,
    load_initial: Callable[[], nn.Module],
    load_loss: Callable[[], Loss],
    on_use: Callable[[str], None] = lambda what: None,
) -> MeasureData:
    """Copies of the first seed's examples, in the form that the user's own code takes.

    `on_use` is told of the "loss", and of each way to the "test set": by name, `vars` or a copy.
    """
    supplied = {"initial": cache(load_initial), "loss": cache(load_loss)}

    class Watched(MeasureData):
        def __getattribute__(self, name: str) -> Any:
            if name in _USES:
                on_use(_USES[name])
            return supplied[name]() if name in supplied else super().__getattribute__(name)

        def __copy__(self) -> "Watched":
            return Watched(**vars(self))

        def __deepcopy__(self, memo: dict[int, Any]) -> "Watched":
            return Watched(**copy.deepcopy(vars(self), memo))

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return SeedData, tuple(vars(self).values())

    train, test = (
        dataset.as_given(split.inputs()[0], split.labels[0].clone())
        for split in (samples.train, samples.test)
    )
    return Watched(*train, *test)
