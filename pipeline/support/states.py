"""Hashes that change when files do. They take sizes and times, which is quicker than contents."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ... import analysis, models
from .files import digest, state_of


def state_of_files(paths: Iterable[Path]) -> str:
    return digest({str(path): state_of(path) for path in paths}, 32)


def state_of_source() -> str:
    """Of every file of gapscope's packages, the page's templates included."""
    packages = *analysis.__path__, *models.__path__, str(Path(__file__).parents[1])
    return state_of_files(path for package in packages for path in files_under(package))


def files_under(top: str) -> Iterator[Path]:
    """Without the bytecode that Python writes."""
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield from (Path(folder, name) for name in names)
