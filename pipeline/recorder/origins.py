"""Hashes that identify examples: by their values, their index, or what their data set stores."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

_MOST_VALUES = 2**20
_COMPARED = 256


def keys_of(x: Tensor, y: Tensor) -> np.ndarray:
    """(examples,) 64-bit hashes: sums of the values' bits times fixed odd numbers, wrapping."""
    sizes = [math.prod(part.shape[1:]) for part in (x, y)]
    factors = np.random.default_rng(0).integers(2**63, size=sum(sizes)) | 1
    keys = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    for part, own in zip((x, y), torch.from_numpy(factors).split(sizes), strict=True):
        rows, own = max(1, _MOST_VALUES // len(own)), own.to(x.device)
        for values, total in zip(part.split(rows), keys.split(rows), strict=True):
            bits = values.detach().reshape(len(values), -1).to(x.device)
            if bits.is_floating_point():
                bits = bits.float().contiguous().view(torch.int32)
            total += (bits * own).sum(1)
    return keys.cpu().numpy()


def origins_of(dataset: Any, rows: list[Any]) -> np.ndarray:
    """(rows,) hashes of the data set and the index that each row leads to."""
    places = (_located(dataset, row) for row in rows)
    return np.array([hash((id(source), row)) for source, row in places], np.int64)


def stored_keys(dataset: Any, rows: list[Any], x: Tensor, y: Tensor) -> np.ndarray | None:
    """The keys of the augmented examples (x, y) with their inputs as stored, if those are found."""
    sources: dict[int, tuple[Any, list[int], list[Any]]] = {}
    for place, (source, row) in enumerate(_located(dataset, row) for row in rows):
        _, places, own = sources.setdefault(id(source), (source, [], []))
        places.append(place)
        own.append(row)
    keys = np.zeros(len(x), np.int64)
    for source, places, own in sources.values():
        if not all(isinstance(row, int) for row in own):
            return None
        arrays = (each for each in _arrays(source, x.shape[1:]) if len(each) == len(source))
        stored = (torch.as_tensor(each[own]).detach().cpu() for each in arrays)
        found = next((each for each in stored if _goes_with(each, x, places)), None)
        if found is None:
            return None
        keys[places] = keys_of(found, y[places])
    return keys


def _located(dataset: Any, row: Any) -> tuple[Any, Any]:
    """Through every Subset and ConcatDataset."""
    fetch = getattr(type(dataset), "__getitem__", None)
    if not hasattr(row, "__index__"):
        return dataset, row
    row = int(row) + (len(dataset) if row < 0 else 0)
    if fetch is data.Subset.__getitem__:
        return _located(dataset.dataset, dataset.indices[row])
    if fetch is data.ConcatDataset.__getitem__:
        place = bisect_right(ends := dataset.cumulative_sizes, row)
        return _located(dataset.datasets[place], row - (ends[place - 1] if place else 0))
    return dataset, row


def _arrays(holder: Any, shape: torch.Size, depth: int = 3) -> Iterator[Tensor | np.ndarray]:
    """Those with examples of `shape`, among a data set's attributes and those of what it wraps."""
    if isinstance(holder, Tensor | np.ndarray):
        numeric = isinstance(holder, Tensor) or holder.dtype.kind in "fiub"
        if numeric and holder.ndim and holder.shape[1:] == shape:
            yield holder
    elif depth and isinstance(holder, tuple | data.Dataset):
        for part in holder[:8] if isinstance(holder, tuple) else vars(holder).values():
            yield from _arrays(part, shape, depth - 1)


def _goes_with(stored: Tensor, x: Tensor, places: list[int]) -> bool:
    """Whether the inputs at `places` are mostly nearer to their stored row than to another."""
    rows = torch.randperm(len(stored), generator=torch.Generator().manual_seed(0))[:_COMPARED]
    drawn, own = x[torch.tensor(places)[rows]], stored[rows]
    near, far = (
        (drawn.double() - each.double()).reshape(len(rows), -1).norm(dim=1)
        for each in (own, own.roll(1, 0))
    )
    return bool((far - near).sign().sum() > 3.5 * math.sqrt(len(rows)))
