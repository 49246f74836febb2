"""What every reader returns: split examples in their own units."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..support.errors import UserError
from ..support.host_memory import memory_limit

if TYPE_CHECKING:
    from .fields import Layout

MAX_BYTES = 64 * 2**30


@dataclass(frozen=True, eq=False)
class Examples:
    """The pool and the whole test set, before standardization.

    x: (pool, ...); four axes are images (pool, channels, height, width).
    y: (pool,) int64 indices into `classes`, or (pool, outputs) floats when there are no classes.
    indicators: how many of the last columns are codes, which are never standardized.
    notes: what the reader did to the data, for the user to read.
    empty: if a table had empty cells of numbers, their (rows, numeric columns) masks in `x` and in
        `x_test`.
    overlap: how many examples were left out for having an input of the other set.
    layout: how `x` packs the inputs, if they are a mapping.
    prepared: whether the user's code has made the inputs ready for a model.
    """

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: tuple[str, ...] = ()
    indicators: int = 0
    notes: tuple[str, ...] = ()
    empty: tuple[np.ndarray, np.ndarray] | None = None
    overlap: int = 0
    layout: "Layout | None" = None
    prepared: bool = False

    def filled_from(self, rows: np.ndarray | slice) -> "Examples":
        """With each empty cell set to its column's median over those `rows` of the pool, or 0."""
        if self.empty is None:
            return self
        numeric = self.empty[0].shape[1]
        known = np.ma.array(self.x[rows, :numeric], mask=self.empty[0][rows])
        medians = np.ma.median(known, axis=0).filled(0)
        x, x_test = self.x.copy(), self.x_test.copy()
        for part, empty in zip((x, x_test), self.empty, strict=True):
            np.copyto(part[:, :numeric], medians, where=empty)
        return replace(self, x=x, x_test=x_test)

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def tokens(self) -> bool:
        return self.x.dtype == np.int64

    @cached_property
    def digest(self) -> str:
        """A hash of what was read, whatever the file's name, place or spelling."""
        digest = hashlib.sha256(repr((self.classes, self.indicators)).encode())
        if self.layout is not None:
            digest.update(repr(self.layout).encode())
        for array in (self.x, self.y, self.x_test, self.y_test):
            digest.update(repr((array.shape, array.dtype.str)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def check_size(values: int, what: str, remedy: str) -> None:
    """Refuse data of `values` float32 numbers before allocating it, if it cannot be held."""
    limit = min(MAX_BYTES, memory_limit())
    if 4 * values > limit:
        raise UserError(
            f"{what} would take {4 * values / 2**30:,.1f} GiB of memory, and the limit here "
            f"is {limit / 2**30:.1f} GiB. {remedy}"
        )
