"""A record's safetensors files as NumPy arrays, which need no torch, and the files' checksums.

A file's metadata holds the CRC-32 of the whole file, taken with the checksum's own digits as zeros,
and the run and name that it was written for. Files of release 0.2.0 have neither.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import safe_open

from ...analysis.arrays import Array
from ...analysis.record import SHARED
from ..config.measures import ALONG_SUFFIX
from ..support.files import DamagedFile, reading, state_of
from .layout import RunFolder

_CHECKSUM = re.compile(rb'"crc32:([^"]{8})"')
_ZEROS = b"0" * 8
_CHUNK_BYTES = 2**20


class MissingArray(DamagedFile, KeyError):
    """A probe's file lacks an array. It is a `KeyError` so that `in` and `get` still work."""


def stamp(path: Path) -> dict[str, str]:
    """The metadata for a new file at `path`. `seal` fills in the checksum."""
    return {"checksum": f"crc32:{_ZEROS.decode()}", "place": _place(path)}


def seal(path: Path) -> None:
    """Write the checksum into a complete file that has the metadata of `stamp`."""
    with path.open("rb+") as file:
        digits, checksum = _checksum(file)
        file.seek(digits)
        file.write(checksum)


def verify(path: Path) -> None:
    """Raise `DamagedFile` unless the file is as it was written, and was written for this place."""
    with reading(path):
        _verify(path, *state_of(path) or ())


def check_header(path: Path) -> dict[str, str]:
    """The part of `verify` that reads no array: the file's length and place. Gives the metadata."""
    with reading(path), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    if metadata.get("place") not in (None, _place(path)):
        raise DamagedFile(path, f"it was written as {metadata['place']}")
    return metadata


def read_arrays(path: Path, prefix: str = "") -> dict[str, Array]:
    """The arrays whose names start with `prefix`, without it."""
    with reading(path), safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


def read_shapes(path: Path) -> dict[str, list[int]]:
    with reading(path), safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def read_about(path: Path) -> dict[str, Any]:
    """What a file says about itself. Opening it also checks that it is not cut short."""
    with reading(path), safe_open(path, "numpy") as file:
        return dict(json.loads((file.metadata() or {})["about"]))


class SeedArrays(Mapping[str, Array]):
    """A probe's arrays for the `kept` seeds. Each is read on first use, since most are large.

    It is then kept, unless the file is one along training, whose size grows with its points.
    """

    def __init__(self, path: Path, kept: Array) -> None:
        with reading(path):
            self._file = safe_open(path, "numpy")
        self._path, self._kept = path, kept
        self._read: dict[str, Array | None] = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            remedy = "Restore it from a copy, or delete it and repeat the command that made it."
            raise MissingArray(self._path, f"it has no array '{name}'", remedy)
        array = self._read[name]
        if array is None:
            with reading(self._path):
                array = self._file.get_tensor(name)
            array = array if name.startswith(SHARED) else array[self._kept]
            if ALONG_SUFFIX not in self._path.name:
                self._read[name] = array
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._read

    def __iter__(self) -> Iterator[str]:
        return iter(self._read)

    def __len__(self) -> int:
        return len(self._read)


def _place(path: Path) -> str:
    """`RUN/FILE`, from the names of the run's folder and of the file."""
    above = RunFolder(path.parent.parent)
    is_nested = path == above.probe(path.stem) or path.parent == above.steps
    return f"{(above.path if is_nested else path.parent).name}/{path.name}"


@lru_cache(maxsize=2**16)
def _verify(path: Path, *state: int) -> None:
    """`state` changes with the file, so that a process reads each version of it only once."""
    if (stated := check_header(path).get("checksum")) is not None:
        with path.open("rb") as file:
            if stated != f"crc32:{_checksum(file)[1].decode()}":
                raise DamagedFile(path, "its contents do not match its checksum")


def _checksum(file: BinaryIO) -> tuple[int, bytes]:
    """Where in the file the checksum's digits are, and what they should be."""
    length = file.read(8)
    header = length + file.read(int.from_bytes(length, "little"))
    if (found := _CHECKSUM.search(header)) is None:
        raise ValueError("its checksum is unreadable")
    checksum = zlib.crc32(header[: found.start(1)] + _ZEROS + header[found.end(1) :])
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return found.start(1), b"%08x" % checksum
