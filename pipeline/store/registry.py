"""What a store knows of the studies that use it, and of the commands that are writing into it.

A study registers whenever its index changes. A record is **tracked** while every study that may
use it is known to have registered. It becomes so when a study asks for it before it exists, so a
record of release 0.4.0 or earlier never is.

A copy of a study, as by `cp -r`, uses the same records and registers nothing. To notice one, each
study has a canary: a file that gapscope never reads, and whose time of access changes when
anything else does. Once that has happened, or if the file system does not note reads, the records
that the study then had are no longer tracked. A move within a file system keeps the file's inode,
which tells it from a copy.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..config.schema import absolute
from ..support.files import (
    FORMAT,
    DamagedFile,
    read_json,
    read_versioned,
    reading,
    replacing,
    write_json,
)
from ..support.lock import holder_of, wait_for
from .layout import StoreFolder, StudyFolder, WriterFolder

_CANARY = (
    "gapscope gc tells by the time at which this file was read whether the study was copied.\n"
)
# Long enough ago that a file system mounted with `relatime` notes the next read.
_LONG_AGO_NS = 10**18
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


@dataclass
class Registration:
    """A study, by its absolute `path` and its path `from_store`, with the ids of its `records`.

    `canary` is the state of that file when it was set, or None if reads of it go unnoticed.
    """

    path: str
    from_store: str
    records: list[str]
    canary: list[int] | None = None

    def places(self, store: StoreFolder) -> list[StudyFolder]:
        """Where the study may be: it has moved with the store, or it has stayed."""
        paths = absolute(store.path.resolve() / self.from_store), Path(self.path)
        return list(map(StudyFolder, dict.fromkeys(paths)))


@dataclass
class Registry:
    """The content of a store's registry. Whoever changes it holds `store.registry_lock`."""

    store: StoreFolder
    studies: list[Registration] = field(default_factory=list)
    tracked: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, store: StoreFolder) -> "Registry":
        """A missing or damaged file tracks nothing, so no record can be lost by it."""
        with suppress(DamagedFile), reading(store.registry):
            content = read_versioned(store.registry)
            return cls(
                store, [Registration(**each) for each in content["studies"]], {*content["tracked"]}
            )
        return cls(store)

    def write(self) -> None:
        unlisted = self.tracked.difference(*(each.records for each in self.studies))
        self.tracked -= {name for name in unlisted if not (self.store.path / name).exists()}
        content = {"studies": list(map(asdict, self.studies)), "tracked": sorted(self.tracked)}
        write_json(self.store.registry, {"format": FORMAT} | content)

    def note(
        self, study: StudyFolder, records: Collection[str], canary: list[int] | None
    ) -> Registration:
        """Note that the study uses `records` and no others. `canary` is that file's state now."""
        here, store = study.path.resolve(), self.store.path.resolve()
        earlier = [each for each in self.studies if self._is(each, here, canary)]
        # A copy of a study that holds its store has a store of its own.
        if store != StudyFolder(here).own_store:
            for each in earlier:
                if canary is None or each.canary != canary:
                    self.tracked -= {*each.records}
            if not earlier and study.index.exists():  # it is a copy, or may have had some
                self.tracked -= {*records}
        entry = Registration(str(here), os.path.relpath(here, store), sorted(records), canary)
        self.studies = [*(each for each in self.studies if each not in earlier), entry]
        return entry

    def _is(self, entry: Registration, here: Path, canary: list[int] | None) -> bool:
        """Whether `entry` is that of the study at `here`, which may have been moved there."""
        present = [place for place in entry.places(self.store) if os.path.exists(place.index)]  # noqa: PTH110
        if present:
            return present[0].path.resolve() == here
        moved = canary and entry.canary and canary[:2] == entry.canary[:2]
        return bool(moved) or StudyFolder(here) in entry.places(self.store)


def canary_state(study: StudyFolder) -> list[int] | None:
    """The file's inode, its times of writing and of reading, and its links. This does not read it.

    A copy by hard links, as `cp -al` makes one, reads nothing and shows in the last number.
    """
    with suppress(OSError):
        status = study.canary.stat()
        return [status.st_ino, status.st_mtime_ns, status.st_atime_ns, status.st_nlink]
    return None


@contextmanager
def registering(
    study: StudyFolder, records: Iterable[Path], own: Collection[Path] = ()
) -> Iterator[None]:
    """A block that writes the study's index, which names the folders `records`.

    `own` are those that a Recorder wrote, which no other study ever uses. `gc` waits for the block.
    """
    state = canary_state(study)
    # One that is unread stays, since stores that the study no longer uses know it by its state.
    fresh = state if _is_untouched(state) else _set_canary(study)
    with ExitStack() as locks:
        for store, names in _by_store(records).items():
            with _unless_read_only():
                locks.enter_context(wait_for(store.registry_lock))
                registry = Registry.read(store)
                known = {name for each in registry.studies for name in each.records}
                registry.note(study, names, state).canary = fresh
                paths = (store.path / name for name in names - known)
                registry.tracked |= {
                    path.name for path in paths if path in own or not path.exists()
                }
                registry.write()
        yield


def is_registered(study: StudyFolder, records: Iterable[Path]) -> bool:
    """Whether each store of the folders `records` knows the study at its present place."""
    here = str(study.path.resolve())
    return all(
        any(each.path == here for each in Registry.read(store).studies)
        for store in _by_store(records)
    )


@contextmanager
def writing(store: Path, records: Iterable[str] | None = None) -> Iterator[None]:
    """A block that may write the `records`, or any if it is None. `gc` keeps them meanwhile."""
    folder = StoreFolder(store)
    writer = folder.writer(uuid.uuid4().hex)
    with ExitStack() as held:
        with _unless_read_only(), wait_for(folder.registry_lock):
            held.callback(shutil.rmtree, writer.path, ignore_errors=True)
            write_json(writer.records, None if records is None else sorted(records), durable=False)
            held.enter_context(wait_for(writer.lock))
        yield


def active_writers(store: StoreFolder) -> dict[WriterFolder, list[str] | None]:
    """The blocks of `writing` that are open in a living process, each with its records."""
    found: dict[WriterFolder, list[str] | None] = {}
    for writer in store.writers():
        if holder_of(writer.lock):
            found[writer] = None
            with suppress(DamagedFile):
                found[writer] = read_json(writer.records)
    return found


def _by_store(records: Iterable[Path]) -> dict[StoreFolder, set[str]]:
    """The names in each store that exists, in the one order in which their locks are taken."""
    names: dict[Path, set[str]] = {}
    for path in records:
        names.setdefault(path.parent, set()).add(path.name)
    stores: dict[Path, set[str]] = {}
    for store, found in names.items():
        stores.setdefault(store.resolve(), set()).update(found)
    return {StoreFolder(store): stores[store] for store in sorted(stores) if store.is_dir()}


def _set_canary(study: StudyFolder) -> list[int] | None:
    """Write the file anew. Returns its state, or None if a trial read of it goes unnoticed."""
    with suppress(OSError), replacing(study.canary, durable=False) as path:
        path.write_text(_CANARY, encoding="utf-8")
        times = _LONG_AGO_NS, path.stat().st_mtime_ns
        os.utime(path, ns=times)
        path.read_bytes()
        if path.stat().st_atime_ns != _LONG_AGO_NS:
            os.utime(path, ns=times)
        else:  # it must not look unread
            os.utime(path)
    state = canary_state(study)
    return state if _is_untouched(state) else None


def _is_untouched(state: list[int] | None) -> bool:
    return state is not None and state[2:] == [_LONG_AGO_NS, 1]


@contextmanager
def _unless_read_only() -> Iterator[None]:
    """A study may read its records from a store that is not its user's to change."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
