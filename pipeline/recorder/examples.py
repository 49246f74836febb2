"""The examples that a user's data source yields, read once into tensors, and hashes of them.

The user's loader is never iterated. Copies of its samplers are, and every random generator that
reading may draw from is put back afterwards.

An example has up to three hashes: of its values, of the data set and index that it came from, and,
if the data set augments it, of its values as the data set stores them.
"""

import copy
import inspect
import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils import data

from ..data.fields import Layout, inputs_and_target
from ..support.errors import UserError
from ..support.importing import explain

# A custom sampler is tried until each example has come about `_DRAWS_EACH` times, or
# else for `_MOST_DRAWS` draws.
_DRAWS_EACH, _MOST_DRAWS = 14, 4 * 10**6
# About so many examples are read twice, to see what augmentation does.
_READ_AGAIN = 256
# The size of the samples of examples that stand for a whole set.
SAMPLE = 256
_HASHED_AT_ONCE = 2**20
_AS_SUBSET = "Give the examples as a torch.utils.data.Subset, with batch_size and steps_per_epoch."


@dataclass(frozen=True)
class LoopExamples:
    """Each example once, on the CPU, with what their loader says of its epochs."""

    x: Tensor
    y: Tensor
    # How x packs the inputs, if they are a mapping.
    layout: Layout | None = None
    batch_size: int | None = None
    batches: int | None = None
    # Whether some examples are drawn more often than others.
    uneven: bool = False
    # Two readings (x, y) of some examples, if they differ, as they do with random augmentation.
    draws: tuple[tuple[Tensor, Tensor], ...] = ()
    # (examples,) hashes of the data set and the index that each came from, where these are known.
    origins: np.ndarray | None = None
    # (examples,) hashes of augmented examples as their data set stores them, where that is found.
    stored: np.ndarray | None = None
    # The entries of the source that only repeat an example.
    repeats: int = 0
    # A function that counts the examples which the loader gives now and did not give at first.
    added: Callable[[], int] = int

    def __len__(self) -> int:
        return len(self.x)

    @property
    def augmented(self) -> bool:
        return bool(self.draws)

    def where(self, kept: Tensor) -> "LoopExamples":
        if kept.all():
            return self
        origins, stored = (k if k is None else k[kept.numpy()] for k in (self.origins, self.stored))
        return replace(self, x=self.x[kept], y=self.y[kept], origins=origins, stored=stored)

    def with_class_labels(self) -> "LoopExamples":
        """With `class_labels`. Call it after `keys`, whose stored ones hash the labels as given."""
        draws = tuple((x, class_labels(y)) for x, y in self.draws)
        return replace(self, y=class_labels(self.y), draws=draws)

    def keys(self) -> np.ndarray:
        """(examples,) hashes of their values, from before augmentation where that is known."""
        return keys_of(self.x, self.y) if self.stored is None else self.stored

    def once(self, keys: np.ndarray) -> "LoopExamples":
        """The first example with each of the (examples,) `keys`."""
        _, first, counts = np.unique(keys, return_index=True, return_counts=True)
        kept = torch.zeros(len(self), dtype=torch.bool, device=self.x.device)
        kept[first] = True
        uneven = self.uneven or _favours_some(counts, self.batch_size)
        repeats = self.repeats + len(self) - len(first)
        return replace(self.where(kept), uneven=uneven, repeats=repeats)


@dataclass(frozen=True)
class _Draws:
    """The indices that a sampler can give. The sizes are known if it gives batches of them."""

    rows: list[Any]
    uneven: bool = False
    batch_size: int | None = None
    batches: int | None = None


def read_examples(source: Any, part: str, epochs: int = 1) -> LoopExamples:
    """The examples of one whole batch, a Dataset, or a DataLoader that is run for `epochs`."""
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    if isinstance(source, Mapping) or (is_pair and any(hasattr(each, "shape") for each in source)):
        return _joined([source], part)
    is_loader = isinstance(source, data.DataLoader)
    dataset = source.dataset if is_loader else source
    streamed = isinstance(dataset, data.IterableDataset)
    if not isinstance(dataset, Sized) and (streamed or not is_loader):
        raise UserError(
            f"The {part} data is a {type(dataset).__name__}, which has no length. Give a pair of "
            "tensors (x, y), a Dataset with a length, or a DataLoader of one."
        )
    loader = source if is_loader else data.DataLoader(source, 256)
    with _generators_restored(loader):
        draws = _Draws([]) if streamed else _draws(loader, part, epochs)
        size = loader.batch_size or draws.batch_size
        batches = list(_batches(loader, draws, size, part))
        examples = _joined(batches, part)
        twice = () if streamed else _two_readings(loader, draws, size, batches, part)
    examples, x, y = replace(examples, draws=twice), examples.x, examples.y
    if is_loader:
        size = size or max(len(_as_batch(batch, part)[1]) for batch in batches)
        length = draws.batches or len(loader)
        examples = replace(examples, batch_size=size, batches=length, uneven=draws.uneven)
    if len(draws.rows) != len(x):  # a stream, or a collate_fn that drops or adds examples
        return examples
    origins = _origins_of(dataset, draws.rows)
    stored = None
    if twice and isinstance(dataset, Sized):
        stored = _stored_keys(dataset, draws.rows, x, y)
    added = partial(_added, loader, part, epochs, origins)
    return replace(examples, origins=origins, stored=stored, added=added).once(origins)


def as_tensor(values: Any) -> Tensor:
    """Outside autograd. Unlike `torch.as_tensor`, it moves nothing to the default device."""
    return values.detach() if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def detached(values: Any) -> Tensor:
    """A tensor outside autograd, in float32 unless it holds whole numbers."""
    tensor = as_tensor(values)
    return tensor.float() if tensor.is_floating_point() else tensor


def class_labels(y: Tensor) -> Tensor:
    """(examples,) int64, from the labels 0 and 1 of a single output, of any type and shape."""
    return (y.reshape(-1) > 0.5).long()


def sample_rows(count: int) -> Tensor:
    """Up to `SAMPLE` of `count` rows at random, and the same ones at every call."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:SAMPLE]


def is_uneven(counts: np.ndarray, shares: np.ndarray | None = None) -> bool:
    """Whether `counts` stray further from equal `shares` than independent draws ever do."""
    shares = np.ones(len(counts)) if shares is None else shares
    expected = counts.sum() * shares / shares.sum()
    chi_square = ((counts - expected) ** 2 / expected).sum()
    return bool(chi_square > len(counts) + 6 * (2 * len(counts)) ** 0.5 + 20)


def _favours_some(counts: np.ndarray, batch_size: int | None) -> bool:
    """Whether one epoch's `counts` differ by more than the repeats that fill a last batch."""
    return bool((counts - counts.min()).sum() > min(batch_size or 8, len(counts) / 10))


def _two_readings(
    loader: data.DataLoader, draws: _Draws, size: int | None, batches: list[Any], part: str
) -> tuple[tuple[Tensor, Tensor], ...]:
    """Some of `batches` from all over the set, and a second reading of them, if that differs."""
    length = size or 1
    count = min(len(batches), max(8, _READ_AGAIN // length))
    places = np.linspace(0, len(batches) - 1, count).round().astype(int)
    rows = [row for at in places for row in draws.rows[at * length : (at + 1) * length]]
    first = _joined([batches[at] for at in places], part)
    second = _joined(list(_batches(loader, replace(draws, rows=rows), size, part)), part)
    if first.x.shape != second.x.shape or torch.allclose(first.x, second.x, 0, 0, True):
        return ()
    return (first.x, first.y), (second.x, second.y)


def _added(loader: data.DataLoader, part: str, epochs: int, origins: np.ndarray) -> int:
    try:
        with _generators_restored(loader):
            now = _origins_of(loader.dataset, _draws(loader, part, epochs).rows)
    except Exception:  # training has used the sampler up
        return 0
    return len(np.setdiff1d(now, origins))


def _joined(batches: list[Any], part: str) -> LoopExamples:
    try:
        inputs, targets = zip(*(_as_batch(batch, part) for batch in batches), strict=True)
        layout = Layout.of(inputs[0]) if isinstance(inputs[0], dict) else None
        x, y = torch.cat([*map(layout.pack, inputs)] if layout else inputs), torch.cat(targets)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The {part} data does not make one tensor of inputs and one of targets: "
            f"{explain(error)} Give at least two examples, all of one shape: pad all sequences to "
            "one length, not each batch to its own."
        ) from error
    if len(x) != len(y) or len(x) < 2:
        raise UserError(
            f"The {part} data has {len(x)} inputs and {len(y)} targets. Give one target for each "
            "input, and at least two of each."
        )
    return LoopExamples(x, y, layout)


def _as_batch(batch: Any, part: str) -> tuple[Any, Tensor]:
    """The inputs may be a dict. With `batch_size=None` a loader may give single examples."""
    if (pair := inputs_and_target(batch)) is None:
        raise UserError(
            f"The {part} data must give pairs (input, target), or dicts with the target under "
            "'labels'. Wrap it in a Dataset that does."
        )
    x, y = pair[0], detached(pair[1]).cpu()

    def batched(values: Any) -> Tensor:
        return detached(values).cpu() if y.dim() else detached(values).cpu()[None]

    return {k: batched(v) for k, v in x.items()} if isinstance(x, dict) else batched(x), batched(y)


def _batches(loader: data.DataLoader, draws: _Draws, size: int | None, part: str) -> Iterable[Any]:
    """Each example once, fetched and collated as the loader would."""
    dataset, collate, rows = loader.dataset, loader.collate_fn, draws.rows
    if isinstance(dataset, data.IterableDataset):
        stream = _copied(dataset, None, part)
        again = data.DataLoader(stream, size, drop_last=loader.drop_last, collate_fn=collate)
        return islice(again, len(loader))
    if size is not None:
        rows = [rows[start : start + size] for start in range(0, len(rows), size)]
    if loader.batch_sampler is None:
        return data.DataLoader(dataset, None, sampler=rows, collate_fn=collate)
    return data.DataLoader(dataset, batch_sampler=rows, collate_fn=collate)


def _draws(loader: data.DataLoader, part: str, epochs: int) -> _Draws:
    outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    batched = type(outer) is data.BatchSampler
    sampler = outer.sampler if batched else outer
    if (known := _declared_draws(sampler, part)) is not None:
        return replace(known, batch_size=outer.batch_size if batched else None)
    fixed = _observed_draws(outer, loader.dataset, part, set_epoch=False)
    if epochs == 1 or not _with_set_epoch(outer):
        return fixed
    moving = _observed_draws(outer, loader.dataset, part, set_epoch=True)
    if len(fixed.rows) < 0.9 * len(moving.rows):
        raise UserError(
            f"The {part} loader's sampler, a {type(sampler).__name__}, gives {len(fixed.rows):,} "
            f"examples, or {len(moving.rows):,} if the loop calls its set_epoch. {_AS_SUBSET}"
        )
    return moving


def _declared_draws(sampler: Any, part: str) -> _Draws | None:
    """What one of torch's random samplers can give, read from its attributes. None for others."""
    kind = type(sampler)
    if kind is data.RandomSampler:
        return _Draws(list(range(len(sampler.data_source))))
    if kind is data.WeightedRandomSampler:
        rows = sampler.weights.nonzero()[:, 0]
        weights = sampler.weights[rows]
        every_one = not sampler.replacement and sampler.num_samples >= len(rows)
        return _Draws(rows.tolist(), not every_one and not torch.allclose(weights, weights[0]))
    shared = distributed.is_available() and distributed.is_initialized()
    if kind is data.DistributedSampler and shared and part == "training":
        return _Draws(list(range(len(sampler.dataset))))  # the processes train one model together
    return None


def _observed_draws(original: Any, dataset: Any, part: str, set_epoch: bool) -> _Draws:
    """What some epochs of a copy of the sampler give."""
    sampler = _copied(original, dataset, part)
    counts: Counter[Any] = Counter()
    lengths: list[int] = []
    sizes: set[int] = set()
    while (draws := counts.total()) < _MOST_DRAWS:
        for each in _with_set_epoch(sampler) if set_epoch else ():
            each.set_epoch(len(lengths))
        rows, length = _epoch(sampler, dataset, part, sizes)
        lengths.append(length)
        same = len(lengths) == 4 and all(counts[row] == 3 * n for row, n in rows.items())
        counts.update(rows)
        if same and len(rows) == len(counts):
            uneven = _favours_some(np.array([*rows.values()]), max(sizes, default=None))
            break
        enough = len(lengths) > 4 and counts.total() >= _DRAWS_EACH * len(counts)
        if enough and min(counts.values()) > 1:
            uneven = is_uneven(np.array([*counts.values()]))
            break
    else:
        if sum(count == 1 for count in counts.values()) > draws / 1000 and not (
            isinstance(dataset, Sized) and len(counts) == len(dataset)
        ):
            raise UserError(
                f"The {part} loader's sampler, a {type(original).__name__}, still gives new "
                f"examples after {draws:,} draws. {_AS_SUBSET}"
            )
        uneven = is_uneven(np.array([*counts.values()]))
    return _Draws(sorted(counts), uneven, max(sizes, default=None), max(lengths))


def _epoch(sampler: Any, dataset: Any, part: str, sizes: set[int]) -> tuple[Counter[Any], int]:
    """How often each index comes, and the number of batches. Their sizes are added to `sizes`."""
    rows: list[Any] = []
    length = 0
    # An endless sampler has no epochs of its own.
    most = 4 * len(dataset) if isinstance(dataset, Sized) else _MOST_DRAWS
    for item in sampler:
        item = item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item
        length += 1
        if isinstance(item, list | tuple | range):
            sizes.add(len(item))
            rows += (int(row) if hasattr(row, "__index__") else row for row in item)
        else:
            rows.append(item)
        if len(rows) > most and not _has_length(sampler):
            break
    if not rows:
        raise UserError(
            f"The {part} loader's sampler, a {type(sampler).__name__}, gives no examples in some "
            f"epoch. {_AS_SUBSET}"
        )
    return Counter(rows), length


def _has_length(sampler: Any) -> bool:
    return isinstance(sampler, Sized) and isinstance(getattr(sampler, "sampler", ()), Sized)


def _with_set_epoch(sampler: Any) -> list[Any]:
    return [s for s in (sampler, getattr(sampler, "sampler", None)) if hasattr(s, "set_epoch")]


def _copied(source: Any, dataset: Any, part: str) -> Any:
    """A copy that shares `dataset`, which may be large."""
    try:
        return copy.deepcopy(source, {id(dataset): dataset})
    except Exception as error:
        raise UserError(
            f"The {part} loader's sampler or stream, a {type(source).__name__}, cannot be read "
            f"without using it up: {explain(error)} {_AS_SUBSET}"
        ) from error


@contextmanager
def _generators_restored(loader: data.DataLoader) -> Iterator[None]:
    """Put back the generators that the loader's parts hold, or that their code names."""
    with ExitStack() as stack:
        level: list[Any] = [loader.dataset, loader.sampler, loader.batch_sampler, loader.collate_fn]
        seen: dict[int, Any] = {}
        for _ in range(8):
            level = [seen.setdefault(id(each), each) for each in level if id(each) not in seen]
            for each in level:
                if isinstance(each, torch.Generator | np.random.RandomState):
                    stack.callback(each.set_state, each.get_state())  # type: ignore[arg-type]
                elif isinstance(each, np.random.Generator):
                    stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
                elif type(each) is random.Random:
                    stack.callback(each.setstate, each.getstate())
            level = [part for each in level for part in _referents(each)]
        yield


def _referents(value: Any) -> Iterable[Any]:
    """The objects that `value` holds, or that its code names."""
    if isinstance(value, list | tuple | dict):  # a long one holds data
        return islice(value.values() if isinstance(value, dict) else value, 32)
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell for cell in value.__closure__ or () if "empty" not in repr(cell)]
        return named + [cell.cell_contents for cell in cells]
    if inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, Tensor):
        return ()
    methods = (getattr(type(value), name, None) for name in ("__iter__", "__getitem__", "__call__"))
    return [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]


def keys_of(x: Tensor, y: Tensor) -> np.ndarray:
    """(examples,) 64-bit hashes: sums of the values' bits times fixed odd numbers, wrapping."""
    sizes = [math.prod(part.shape[1:]) for part in (x, y)]
    factors = np.random.default_rng(0).integers(2**63, size=sum(sizes)) | 1
    keys = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    for part, factor in zip((x, y), torch.from_numpy(factors).split(sizes), strict=True):
        rows, factor = max(1, _HASHED_AT_ONCE // len(factor)), factor.to(x.device)
        for values, total in zip(part.split(rows), keys.split(rows), strict=True):
            bits = values.detach().reshape(len(values), -1).to(x.device)
            if bits.is_floating_point():
                bits = bits.float().contiguous().view(torch.int32)
            total += (bits * factor).sum(1)
    return keys.cpu().numpy()


def _origins_of(dataset: Any, rows: list[Any]) -> np.ndarray:
    """(rows,) hashes of the data set and the index that each row leads to."""
    places = (_located(dataset, row) for row in rows)
    return np.array([hash((id(source), row)) for source, row in places], np.int64)


def _stored_keys(dataset: Any, rows: list[Any], x: Tensor, y: Tensor) -> np.ndarray | None:
    """The keys of the augmented examples (x, y) with their inputs as stored, if those are found."""
    sources: dict[int, tuple[Any, list[int], list[Any]]] = {}
    for place, (source, row) in enumerate(_located(dataset, row) for row in rows):
        _, places, indices = sources.setdefault(id(source), (source, [], []))
        places.append(place)
        indices.append(row)
    keys = np.zeros(len(x), np.int64)
    for source, places, indices in sources.values():
        if not all(isinstance(row, int) for row in indices):
            return None
        arrays = (each for each in _arrays(source, x.shape[1:]) if len(each) == len(source))
        stored = (as_tensor(each[indices]).cpu() for each in arrays)
        found = next((each for each in stored if _goes_with(each, x, places)), None)
        if found is None:
            return None
        keys[places] = keys_of(found, y[places])
    return keys


def _located(dataset: Any, row: Any) -> tuple[Any, Any]:
    """The data set and index that `row` leads to, through every Subset and ConcatDataset."""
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
    """The arrays of examples of `shape` among the attributes of a data set or of what it wraps."""
    if isinstance(holder, Tensor | np.ndarray):
        numeric = isinstance(holder, Tensor) or holder.dtype.kind in "fiub"
        if numeric and holder.ndim and holder.shape[1:] == shape:
            yield holder
    elif depth and isinstance(holder, tuple | data.Dataset):
        for part in holder[:8] if isinstance(holder, tuple) else vars(holder).values():
            yield from _arrays(part, shape, depth - 1)


def _goes_with(stored: Tensor, x: Tensor, places: list[int]) -> bool:
    """Whether the inputs at `places` are mostly nearer to their stored row than to another."""
    rows = sample_rows(len(stored))
    drawn, originals = x[as_tensor(places)[rows]], stored[rows]
    near, far = (
        (drawn.double() - each.double()).reshape(len(rows), -1).norm(dim=1)
        for each in (originals, originals.roll(1, 0))
    )
    return bool((far - near).sign().sum() > 3.5 * math.sqrt(len(rows)))
