"""The data of a user's own loop, read once into tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from ..errors import UserError
from ..own.importing import explain


def read_examples(source: Any, part: str) -> tuple[Tensor, Tensor]:
    """A copy of the inputs and targets of an (x, y) pair, a Dataset or a DataLoader.

    A loader is not iterated, which would use up its generator's draws.
    """
    if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "shape"):
        batches = [source]
    else:
        batches = _batches(source, part)
    if not all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in batches):
        raise UserError(
            f"The {part} data must give pairs (input, target). Wrap it in a Dataset that does."
        )
    try:
        x, y = (torch.cat([plain(each).cpu() for each in c]) for c in zip(*batches, strict=True))
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The {part} data does not make one tensor of inputs and one of targets: "
            f"{explain(error)} Give at least two examples, all of one shape."
        ) from error
    if len(x) != len(y) or len(x) < 2:
        raise UserError(
            f"The {part} data has {len(x)} inputs and {len(y)} targets. Give one target for each "
            "input, and at least two of each."
        )
    return x, y


def plain(values: Any) -> Tensor:
    """A tensor outside autograd, in float32 unless it holds whole numbers."""
    tensor = torch.as_tensor(values).detach()
    return tensor.float() if tensor.is_floating_point() else tensor


def _batches(source: Any, part: str) -> list[Any]:
    loader = source if isinstance(source, data.DataLoader) else None
    dataset = source if loader is None else loader.dataset
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"The {part} data is a {type(dataset).__name__}, which cannot be indexed. Give a pair "
            "of tensors (x, y), a Dataset with a length, or a DataLoader of one."
        )
    collate, rows = None, None
    if loader is not None and loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", None)
        collate = loader.collate_fn
        # A sampler may keep part of the data set out, as a split by SubsetRandomSampler does.
        rows = sampler if isinstance(sampler, list | range) else getattr(sampler, "indices", None)
        if rows is None and sampler is not None and len(sampler) < len(dataset):
            raise UserError(
                f"The {part} loader's sampler takes {len(sampler):,} of {len(dataset):,} examples, "
                "and does not say which. Give the examples as a torch.utils.data.Subset."
            )
    order = None if rows is None else [int(row) for row in rows]
    return list(data.DataLoader(dataset, 256, sampler=order, collate_fn=collate))
