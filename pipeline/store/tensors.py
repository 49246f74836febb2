"""Torch tensors to and from the record's files."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ..support.files import reading, replacing
from .arrays import seal, stamp, verify

_PIECE_BYTES = 2**22


class LazyTensors(Mapping[str, Tensor]):
    """Tensors that are made whenever they are asked for, to write a file larger than memory."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any] | None = None
) -> None:
    """A safetensors file, written piece by piece.

    The library's writer needs a contiguous copy of every tensor at once, and the state of a run may
    be on a GPU or larger than memory.
    """
    forms = {name: (value.dtype, value.shape) for name, value in tensors.items()}
    # The widest types come first, which aligns every tensor.
    names = sorted(forms, key=lambda name: (-forms[name][0].itemsize, name))
    entries: dict[str, Any] = {"__metadata__": stamp(path) | {"about": json.dumps(about or {})}}
    start = 0
    for name in names:
        dtype, shape = forms[name]
        end = start + shape.numel() * dtype.itemsize
        entries[name] = {"dtype": _type_name(dtype), "shape": shape, "data_offsets": (start, end)}
        start = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with replacing(path) as temporary:
        try:
            with temporary.open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header)
                for name in names:
                    file.writelines(_pieces(tensors[name].detach()))
            seal(temporary)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        # A store is often shared within a group. Some mounts refuse to change a file's mode.
        with suppress(OSError):
            temporary.chmod(path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors on the CPU. The file is mapped, so unused ones take no memory."""
    verify(path)
    with reading(path):
        return load_file(path)


def _pieces(value: Tensor) -> Iterator[memoryview]:
    """The bytes in row-major order."""
    if value.nbytes <= _PIECE_BYTES:
        flat = value.cpu().contiguous().as_strided((value.numel(),), (1,))
        yield flat.view(torch.uint8).numpy().data
    else:
        rows = _PIECE_BYTES // value[0].nbytes
        for part in value.split(rows) if rows else value:
            yield from _pieces(part)


@cache
def _type_name(dtype: torch.dtype) -> str:
    """As safetensors spells it, such as F32."""
    empty = save({"": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(empty[8:])[""]["dtype"])
