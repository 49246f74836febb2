"""The items of a torch `Dataset` as arrays, with a check that reading them again gives the same."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from ..support.errors import UserError
from .examples import check_size
from .fields import inputs_and_target
from .preprocess import fixed_order

# By key, (examples, ...) arrays. An input that is no mapping, and the target, have these keys.
Columns = dict[str, np.ndarray]
INPUT, TARGET = "(input)", "(target)"
# A stream that does not say its length is taken for endless after so many examples.
MOST_STREAMED = 2_000_000
# So many examples are read twice, or all if reading draws from a global generator.
_READ_AGAIN = 256
_FETCHED_AT_ONCE = 256
_FEWER = "Return a Subset of it, or smaller examples."


def read_items(dataset: Any, what: str) -> tuple[Columns, set[str]]:
    """All the examples, and the keys that hold PIL images. `what` names the set in errors."""
    if (stored := _stored(dataset, what)) is not None:
        return stored, set()
    mapped = hasattr(dataset, "__getitem__") and not isinstance(dataset, data.IterableDataset)
    if not (isinstance(dataset, Sized) if mapped else isinstance(dataset, Iterable)):
        raise UserError(
            f"{what} is a {type(dataset).__name__}. Return a Dataset with a length, or an iterable "
            "one. In place of a DataLoader, return its dataset."
        )
    length = len(dataset) if isinstance(dataset, Sized) else None
    with seeded(0):
        before = _states()
        items = _fetched(dataset, range(length or 0)) if mapped else islice(dataset, length)
        columns, images = _stacked(items, length, what)
        has_drawn = _states() != before
    count = len(columns[TARGET])
    with seeded(1):
        if mapped:
            rows = np.sort(fixed_order(count)[: count if has_drawn else _READ_AGAIN])
            again = _stacked(_fetched(dataset, rows.tolist()), len(rows), what)[0]
            _check_same({key: values[rows] for key, values in columns.items()}, again, what)
        elif second := list(islice(map(_arrays_of, islice(dataset, length)), count + 1)):
            again = _joined(second, what)
            if not _same(columns, again):  # a stream may shuffle
                columns = _sorted(columns)
                _check_same(columns, _sorted(again), what)
    return columns, images


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, so that every process reads the same examples."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy)
        random.setstate(python)


def is_array_pair(value: Any) -> bool:
    """Whether it is all the inputs, as an array or a mapping of them, and all the targets."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return is_pair and isinstance(value[1], Tensor | np.ndarray)


def _stored(dataset: Any, what: str) -> Columns | None:
    """The examples of a set that only indexes tensors, without a call for each."""
    fetch = getattr(type(dataset), "__getitem__", None)
    if fetch is data.TensorDataset.__getitem__:
        dataset = dataset.tensors
    if is_array_pair(dataset):
        parts = _parts_of(dataset)
        check_size(sum(int(np.prod(np.shape(v))) for v in parts.values()), what, _FEWER)
        columns = {key: _as_array(value) for key, value in parts.items()}
        if len(lengths := {values.shape[:1] for values in columns.values()}) > 1 or () in lengths:
            shapes = ", ".join(str(values.shape) for values in columns.values())
            raise UserError(f"{what} has the shapes {shapes}. Put one example in each row of all.")
        return columns
    if fetch is data.Subset.__getitem__ and (whole := _stored(dataset.dataset, what)):
        rows = np.asarray(dataset.indices, dtype=np.int64)
        check_size(len(rows) * sum(values[:1].size for values in whole.values()), what, _FEWER)
        return {key: values[rows] for key, values in whole.items()}
    if fetch is data.ConcatDataset.__getitem__:
        sets = [found for each in dataset.datasets if (found := _stored(each, what))]
        if len(sets) == len(dataset.datasets):
            return {key: np.concatenate([each[key] for each in sets]) for key in sets[0]}
    return None


def _fetched(dataset: Any, rows: Sequence[int]) -> Iterator[Any]:
    if not getattr(dataset, "__getitems__", None) or isinstance(dataset, data.Subset):
        yield from (dataset[row] for row in rows)
        return
    for start in range(0, len(rows), _FETCHED_AT_ONCE):
        yield from dataset.__getitems__(list(rows[start : start + _FETCHED_AT_ONCE]))


def _stacked(items: Iterable[Any], length: int | None, what: str) -> tuple[Columns, set[str]]:
    """The first item shows how large all are, before the others are read."""
    examples: list[Columns] = []
    images, values = set(), 0
    for item in items:
        examples.append(_arrays_of(item))
        if len(examples) == 1:
            images = {key for key, v in _parts_of(item).items() if isinstance(v, Image.Image)}
            values = sum(each.size for each in examples[0].values())
            check_size(values * (length or 1), what, _FEWER)
        elif length is None and len(examples) % 1024 == 0:
            check_size(values * len(examples), f"{what} so far", "End the stream earlier.")
            if len(examples) > MOST_STREAMED:
                raise UserError(
                    f"{what} goes on after {MOST_STREAMED:,} examples. End the stream, or give it "
                    "a __len__."
                )
    if not examples:
        raise UserError(f"{what} is empty. Check the function's keys, and the files that it reads.")
    return _joined(examples, what), images


def _joined(examples: list[Columns], what: str) -> Columns:
    first = {key: values.shape for key, values in examples[0].items()}
    for row, example in enumerate(examples):
        if (shapes := {key: values.shape for key, values in example.items()}) != first:
            raise UserError(
                f"{what} has the shapes {first} in its first example, and {shapes} in example "
                f"{row:,}. Give all one shape: pad sequences to one length, and resize images."
            )
    return {key: np.array([example[key] for example in examples]) for key in first}


def _parts_of(item: Any) -> dict[str, Any]:
    if (pair := inputs_and_target(item)) is None:
        parts = f" of {len(item)} parts" if isinstance(item, tuple | list) else ""
        raise UserError(
            f"An example is a {type(item).__name__}{parts}. Give pairs (input, target), with a "
            "dict for several inputs, or dicts with the target under 'labels'."
        )
    inputs, target = pair
    return {**(inputs if isinstance(inputs, Mapping) else {INPUT: inputs}), TARGET: target}


def _arrays_of(item: Any) -> Columns:
    """Copies, since a Dataset may fill one buffer again and again."""
    return {key: _as_array(value).copy() for key, value in _parts_of(item).items()}


def _as_array(value: Any) -> np.ndarray:
    """An image becomes (channels, height, width), and floats become float32."""
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, Image.Image):
        image = value.convert({"P": "RGB", "1": "L"}.get(value.mode, value.mode))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    array = np.asarray(value)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _states() -> tuple[Any, ...]:
    numpy = [np.ravel(part).tolist() for part in np.random.get_state()]
    return random.getstate(), numpy, torch.get_rng_state().tolist()


def _sorted(columns: Columns) -> Columns:
    keys = sorted(columns)
    rows = [b"".join(columns[k][at].tobytes() for k in keys) for at in range(len(columns[TARGET]))]
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return {key: values[order] for key, values in columns.items()}


def _same(first: Columns, second: Columns) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(values, second[key], equal_nan=values.dtype.kind == "f")
        for key, values in first.items()
    )


def _check_same(first: Columns, second: Columns, what: str) -> None:
    if not _same(first, second):
        raise UserError(
            f"{what} gives other examples each time that it is read, as with a random transform. "
            "It is read once, so that would freeze one draw and measure the gap on it. Return the "
            "examples without augmentation, and add 'train.augment=[crop,flip]', or "
            "train.augment=my.augment for your own function of a batch (x, y)."
        )
