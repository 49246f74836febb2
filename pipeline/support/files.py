"""Writing files whole or not at all, and reading them with errors that name them."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .errors import UserError

FORMAT = 1
_RECOMPUTE = "Restore it from a copy, or repeat the command that made it, which computes it again."
# What reading JSON of an unexpected shape raises.
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError)

# The file that makes a folder a study.
STUDY_INDEX = "study.json"


class DamagedFile(UserError):
    """A file of the store or of a study cannot be read, or does not hold what its name says."""

    def __init__(self, path: Path, cause: object, remedy: str = _RECOMPUTE) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return "Cannot read {} ({}). {}".format(*self.args)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary name that becomes `path` if the block succeeds, after an fsync if `durable`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_contents(source: Path, target: Path) -> None:
    """Copy a file, or a folder's files, without the modes and times that some mounts refuse."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            copy_contents(path, target / path.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    with replacing(path, durable) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


@contextmanager
def reading(path: Path, remedy: str = _RECOMPUTE) -> Iterator[None]:
    """A block that reads and interprets `path`. Whatever is wrong with the file is named."""
    try:
        yield
    except UserError:
        raise
    except (OSError, SafetensorError, *_MALFORMED) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise DamagedFile(path, cause, remedy) from error


def read_json(path: Path, remedy: str = _RECOMPUTE) -> Any:
    with reading(path, remedy):
        return json.loads(path.read_text(encoding="utf-8"))


def read_versioned(path: Path, remedy: str = _RECOMPUTE) -> dict[str, Any]:
    content = read_json(path, remedy)
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise DamagedFile(path, "gapscope did not write it", remedy)
    if content["format"] > FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this gapscope reads formats up to "
            f"{FORMAT}. Upgrade gapscope."
        )
    return content


def state_of(path: Path) -> list[int] | None:
    """A file's size and times of change, or None if it is absent."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digest(value: Any, length: int = 12) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
