"""Finding studies on the disk, and the room that their files take."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

from ..config.schema import Config, absolute
from ..store.layout import OUTPUTS, StoreFolder, StudyFolder, is_record_name
from ..store.study import StudyIndex, find_study, open_study
from ..support.errors import UserError

# How many folders down a study is looked for without being asked to.
_NEARBY = 2


class Studies:
    """Opens each study once. `errors` says, by path, why one could not be opened."""

    def __init__(self) -> None:
        self._opened: dict[Path, StudyIndex] = {}
        self.errors: dict[Path, str] = {}

    def open(self, paths: Iterable[Path]) -> dict[Path, StudyIndex]:
        """Those of the studies at the resolved `paths` that can be read."""
        wanted = dict.fromkeys(paths)
        for path in wanted.keys() - self._opened.keys() - self.errors.keys():
            try:
                self._opened[path] = open_study(path)
            except (UserError, OSError) as error:
                self.errors[path] = str(error)
        return {path: self._opened[path] for path in wanted if path in self._opened}


def nearby_studies() -> list[Path]:
    """The studies in and near the working folder, and the latest one, as resolved paths."""
    found = [*studies_under(Path(), _NEARBY), *studies_under(OUTPUTS, _NEARBY)]
    with suppress(UserError):
        found.append(find_study(None).path.resolve())
    return sorted({*found})


def studies_under(
    folder: Path, depth: float = inf, unreadable: list[Path] | None = None
) -> Iterator[Path]:
    """The resolved paths of the studies at most `depth` folders below `folder`.

    Links are followed, since `outputs` is often one to a larger disk. A folder that cannot be
    listed is added to `unreadable`.
    """
    level, seen = {folder.resolve()}, set[Path]()
    while level:
        yield from filter(has_study, sorted(level))
        seen |= level
        parents, level, depth = level if depth > 0 else (), set(), depth - 1
        for parent in parents:
            try:
                with os.scandir(parent) as entries:
                    level |= {
                        Path(entry).resolve() if entry.is_symlink() else Path(entry)
                        for entry in entries
                        if not is_record_name(entry.name) and _is_folder(entry)
                    }
            except OSError:
                if unreadable is not None:
                    unreadable.append(parent)
        level -= seen


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a link that leads in a circle, or where this user may not look
        return entry.is_dir()
    return False


def has_study(folder: Path) -> bool:
    """False also for a folder that this user may not look into."""
    return os.path.isfile(StudyFolder(folder).index)  # noqa: PTH113


def stores_of(studies: Iterable[StudyIndex]) -> list[StoreFolder]:
    """The default store and those of the `studies`, as far as they exist."""
    named = {Config.store, *(job.config.store for study in studies for job in study.jobs)}
    paths = sorted({absolute(each).resolve() for each in named})
    return [StoreFolder(path) for path in paths if path.is_dir()]


def bytes_in(folder: Path | str) -> int:
    """The size of all files below `folder`. One that a job removes meanwhile counts as empty."""
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                inner = entry.is_dir(follow_symlinks=False)
                total += (
                    bytes_in(entry.path) if inner else entry.stat(follow_symlinks=False).st_size
                )
    return total


def size_in_words(count: float) -> str:
    """Such as `730 kB` or `1.2 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{int(unit != 'B' and count < 9.95)}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def shown(path: Path) -> str:
    """The resolved `path` from the working folder, if it lies in that."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
