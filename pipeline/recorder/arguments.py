"""Checking a Recorder's arguments and batches."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..data.dataset import Dataset
from ..errors import UserError
from .joining import LOOP


def check_arguments(
    optimizer: Any, initial: Any, epochs: Any, batch_size: Any, steps_per_epoch: Any, seed: Any
) -> None:
    counts = {"epochs": epochs, "batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
    for name, value in {k: v for k, v in counts.items() if v is not None}.items():
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise UserError(f"The Recorder's {name} is {value!r}. Give a whole number above 0.")
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**63:
        raise UserError(f"The Recorder's seed is {seed!r}. Give a whole number of at least 0.")
    if (epochs or optimizer is not None) and not isinstance(optimizer, Optimizer):
        raise UserError("The Recorder needs the loop's torch optimizer, as its sixth argument.")
    if optimizer is not None and batch_size is None:
        raise UserError(
            "The Recorder needs the loop's batch_size. Give it, or give the DataLoader."
        )
    if epochs and initial is not None:
        raise UserError(
            "`initial` is for a model that is already trained. Remove it, or remove epochs."
        )


def columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings as the tables' columns."""
    view = {}
    for key, value in settings.items():
        value = value.item() if isinstance(value, np.generic) else value
        if f"settings.{key}" == LOOP or key == "seed":
            raise UserError(
                f"'{key}' cannot be one of the Recorder's settings. Rename it, and give the seed "
                "as seed=NUMBER."
            )
        plain = value is None or isinstance(value, bool | int | float | str)
        view[f"settings.{key}"] = value if plain else str(value)
    return view


def check_batch(x: Tensor, y: Tensor, data: Dataset, batch_size: int) -> None:
    alike = x.shape[1:] == data.x.shape[1:] and y.shape == x.shape[:1] + data.y.shape[1:]
    if not alike or not x.dim() or not 0 < x.shape[0] <= batch_size:
        raise UserError(
            f"The batch has the shapes {tuple(x.shape)} and {tuple(y.shape)}, but the Recorder "
            f"expects at most {batch_size} examples out of data of the shapes "
            f"{tuple(data.x.shape)} and {tuple(data.y.shape)}. Give it the batch_size, and the "
            "data as the model and the loss get it."
        )
