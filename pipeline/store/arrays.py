"""The record's files as NumPy arrays, for the analysis, which needs no torch."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ...analysis.arrays import Array
from ...analysis.record import SHARED
from ..outcome import Outcome
from .files import reading
from .layout import RunFolder


def read_arrays(path: Path, prefix: str = "") -> dict[str, Array]:
    """The arrays whose names start with `prefix`, without it."""
    with reading(path), safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


def diverged_seeds(folder: RunFolder) -> Array:
    """(seeds,) whether each blew up in training."""
    return read_arrays(folder.final, "progress.outcome")[""] == Outcome.DIVERGED


class SeedArrays(Mapping[str, Array]):
    """A probe's arrays for the `kept` seeds. Each is read on first use, since most are large."""

    def __init__(self, path: Path, kept: Array) -> None:
        with reading(path):
            self._file = safe_open(path, "numpy")
        self._kept = kept
        self._read: dict[str, Array | None] = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> Array:
        array = self._read[name]
        if array is None:
            array = self._file.get_tensor(name)
            array = self._read[name] = array if name.startswith(SHARED) else array[self._kept]
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._read)

    def __len__(self) -> int:
        return len(self._read)


def read_about(path: Path) -> dict[str, Any]:
    """What a file says about itself. Opening it also checks that it is whole."""
    with reading(path), safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["about"])
