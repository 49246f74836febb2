"""Inputs that are a mapping of tensors, packed into the one tensor that the engine works with.

The fields of an example lie side by side in a row. The row is int64 if no field holds floats, and
else float32, which holds every whole number up to 2²⁴ exactly. A single field keeps its shape.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...analysis.wording import listed
from ..support.errors import UserError

# The keys that may hold a mapping's target, in two ranks. One of the second may be an input, if the
# target is given in another way.
_LABEL_KEYS, _OTHER_TARGET_KEYS = ("labels", "label"), ("targets", "target", "y")
_LARGEST_EXACT = 2**24


@dataclass(frozen=True)
class Field:
    """`shape` is one example's. `dtype` is float32 for floats of any precision."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """The fields in the order of their columns: floats first, and then by name."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, batch: Mapping[str, Tensor]) -> "Layout":
        """From (examples, ...) tensors."""
        fields = [
            Field(name, tuple(v.shape[1:]), torch.float32 if v.is_floating_point() else v.dtype)
            for name, v in batch.items()
        ]
        return cls(tuple(sorted(fields, key=lambda f: (not f.dtype.is_floating_point, f.name))))

    def __str__(self) -> str:
        return listed([f"{each.name} {each.shape}" for each in self.fields])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {each.name: each.shape for each in self.fields}

    @cached_property
    def integer_columns(self) -> int:
        """How many of the last columns hold whole numbers or booleans."""
        return sum(each.size for each in self.fields if not each.dtype.is_floating_point)

    def pack(self, batch: Mapping[str, Tensor]) -> Tensor:
        """A new (examples, ...) tensor. It raises ValueError for a batch with other fields."""
        if {name: tuple(value.shape[1:]) for name, value in batch.items()} != self.shapes:
            raise ValueError(f"a batch has the inputs {Layout.of(batch)}, and another {self}")
        if len({value.shape[:1] for value in batch.values()}) > 1:
            raise ValueError(f"the inputs {self} differ in their number of examples")
        dtype = torch.float32 if self.fields[0].dtype.is_floating_point else torch.int64
        parts = []
        for each in self.fields:
            value = batch[each.name]
            if not each.dtype.is_floating_point:
                _check_whole(value, each, dtype)
            parts.append(value.to(dtype).reshape(len(value), each.size))
        rows = torch.cat(parts, 1)
        return rows.unflatten(1, self.fields[0].shape or (1,)) if len(parts) == 1 else rows

    def unpack(self, x: Tensor, floats: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """The reverse of `pack`, as copies. It works under vmap."""
        batch, start = {}, 0
        for each in self.fields:
            value = x if len(self.fields) == 1 else x[:, start : start + each.size]
            value = value.reshape(len(x), *each.shape)
            dtype = floats if each.dtype.is_floating_point else each.dtype
            value = value if value.dtype == dtype else value.to(dtype)
            batch[each.name] = value.clone(memory_format=torch.contiguous_format)
            start += each.size
        return batch


def inputs_and_target(item: Any) -> tuple[Any, Any] | None:
    """Those of an example or a batch: a pair, or a mapping that holds its target. Else None.

    Inputs that are a mapping come back as a dict without their labels and their text.
    """
    if isinstance(item, Mapping):
        keys = [key for key in _LABEL_KEYS if key in item]
        keys = keys or [key for key in _OTHER_TARGET_KEYS if key in item]
        if len(keys) != 1:
            raise UserError(
                f"An example has the keys {listed([*map(str, item)])}, which do not show its "
                "target. Put that under the one key 'labels', or give pairs (inputs, target)."
            )
        item = {key: value for key, value in item.items() if key != keys[0]}, item[keys[0]]
    if not isinstance(item, tuple | list) or len(item) != 2:
        return None
    inputs, target = item
    if isinstance(inputs, Mapping):
        inputs = {k: v for k, v in inputs.items() if k not in _LABEL_KEYS and not _is_text(v)}
        if not inputs or any(isinstance(value, Mapping) for value in inputs.values()):
            raise UserError(
                f"An example's inputs have the keys {listed([*map(str, item[0])]) or 'none'}. Give "
                "a flat mapping with at least one tensor besides the target, and tokenize any text."
            )
    return inputs, target


def _is_text(value: Any) -> bool:
    """Whether it is a string, a batch of them, or None."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first is None or isinstance(first, str)


def _check_whole(value: Tensor, field: Field, dtype: torch.dtype) -> None:
    if value.is_floating_point():
        raise ValueError(f"the input {field.name} is {value.dtype}, and elsewhere {field.dtype}")
    may_round = dtype.is_floating_point and value.itemsize > 2 and value.numel() > 0
    if may_round and (largest := int(value.long().abs().max())) > _LARGEST_EXACT:
        raise ValueError(
            f"the input {field.name} holds {largest:,}, and whole numbers beside floats may reach "
            f"{_LARGEST_EXACT:,}; number them from 0, or leave that input out"
        )
