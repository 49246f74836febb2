"""`gapscope gc`: finding the records that no study uses, and deleting them. It imports no pandas.

A record is deleted only if no study that can be read uses it, no job may write it, and nothing
suggests a study that cannot be seen. `store/registry.py` has what a store knows of its studies.
"""

import shlex
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ...analysis.wording import counted, listed
from ..config.schema import absolute
from ..launch.slurm.queue import Queue, Submission
from ..store.layout import RunFolder, StoreFolder, StudyFolder
from ..store.registry import Registration, Registry, active_writers, canary_state
from ..store.study import StudyIndex
from ..support.errors import UserError
from ..support.lock import holder_of, try_claim, wait_for
from .contents import contents_of
from .disk import (
    Studies,
    bytes_in,
    has_study,
    nearby_studies,
    shown,
    size_in_words,
    stores_of,
    studies_under,
)

_WRITING = "A job is writing them, or is about to."
_UNTRACKED = (
    "A study that this store does not know may use them: one of gapscope 0.4.0 or earlier, or a "
    "copy of a study. Add --search FOLDER for each folder that may hold such studies, and "
    "--no-other-studies once there are no others."
)
_MOST_NAMES = 10


@dataclass(frozen=True)
class Assurances:
    """What the user has told `gc` of the studies that it cannot see."""

    # Folders in which to look for studies, at any depth.
    search: Sequence[str] = ()
    # The places of studies that have been deleted.
    forget: Sequence[str] = ()
    no_other_studies: bool = False


@dataclass(frozen=True)
class Survey:
    """A store's records: how many are `used`, those `kept` by their reason, and the `unused`."""

    registry: Registry
    used: int
    kept: dict[str, list[str]]
    unused: list[str]


def collect_garbage(stores: Sequence[str], assurances: Assurances, delete: bool) -> None:
    """Survey the `stores`, or else those of the studies nearby. Only `delete` changes a file."""
    for path in (*stores, *assurances.search):
        if not absolute(path).is_dir():
            raise UserError(f"{path} is not a folder. Check the path.")
    studies, paths = Studies(), nearby_studies()
    folders = [StoreFolder(absolute(each).resolve()) for each in stores]
    folders = folders or stores_of(studies.open(paths).values())
    _check_forgotten(folders, assurances.forget)
    if assurances.no_other_studies and not stores and folders != stores_of([]):
        # A study nearby may come from a store that is shared with others, or another project's.
        choices = listed([shlex.quote(f"store={shown(each.path)}") for each in folders])
        raise UserError(
            "A store may be shared, so name each one that --no-other-studies is true of. The "
            f"studies here use {choices}."
        )
    paths += _searched(assurances.search)
    if not folders:
        print("There is no store in this folder. Name one, as in `gapscope gc store=PATH`.")
    for store in folders:
        # A folder that was named by mistake gets no registry.
        delete_here = delete and bool(store.registry.exists() or store.records())
        # Under the lock no study can start to use a record, so studies are read afresh in it.
        with wait_for(store.registry_lock) if delete_here else nullcontext():
            found = survey(store, paths, Studies() if delete_here else studies, assurances)
            records = (RunFolder(store.path / name) for name in found.unused)
            unused = {r.path.name: (bytes_in(r.path), contents_of(r)) for r in records}
            if delete_here:
                unused = {name: unused[name] for name in _discard(found)}
        if delete_here:
            shutil.rmtree(store.trash, ignore_errors=True)
        _show(found, unused, delete_here)


def _searched(folders: Sequence[str]) -> list[Path]:
    unreadable: list[Path] = []
    found = [p for each in folders for p in studies_under(absolute(each), unreadable=unreadable)]
    if unreadable:
        names = listed(list(map(shown, unreadable)), _MOST_NAMES)
        print(f"These folders cannot be read, so a study in them is not seen: {names}.")
    return found


def survey(
    store: StoreFolder, paths: Iterable[Path], studies: Studies, assurances: Assurances
) -> Survey:
    """`paths` are studies to look at, besides those in the store's registry and beside them."""
    registry, forgotten = Registry.read(store), {absolute(p).resolve() for p in assurances.forget}
    places = [place.path for entry in registry.studies for place in entry.places(store)]
    around = {store.path.parent, *(place.parent for place in places)}
    paths = sorted({*paths, *(p for folder in around for p in studies_under(folder, 1))})
    names = {folder.path.name for folder in store.records()}
    used: set[str] = set()
    for path, study in studies.open(paths).items():
        records, folder = _records_in(store, study, names), StudyFolder(path)
        used |= records
        if records or path in places:
            registry.note(folder, records, canary_state(folder))
    registry.studies = [
        entry
        for entry in registry.studies
        if forgotten.isdisjoint(p.path for p in entry.places(store))
    ]
    free = names - used
    kept: dict[str, list[str]] = {}
    for reason, needed in _reasons_to_keep(registry, paths, studies, free.copy()):
        if found := free.intersection(needed):
            kept.setdefault(reason, []).extend(sorted(found))
            free -= found
    if not assurances.no_other_studies and (untracked := free - registry.tracked):
        kept[_UNTRACKED] = sorted(untracked)
        free -= untracked
    return Survey(registry, len(names & used), kept, sorted(free))


def _records_in(store: StoreFolder, study: StudyIndex, names: Collection[str]) -> set[str]:
    """The study's records in the store, which has `names`.

    A study looks in other stores for a record that its own lacks, so such a record counts too.
    """
    folders = study.record_folders()
    is_here = {parent: parent.resolve() == store.path for parent in {f.parent for f in folders}}
    return {
        folder.name
        for folder in folders
        if is_here[folder.parent] or (folder.name in names and not _is_apart(folder, store))
    }


def _is_apart(record: Path, store: StoreFolder) -> bool:
    """Whether `record` is a folder outside the store, and no link into it."""
    return record.is_dir() and record.resolve().parent != store.path


def _reasons_to_keep(
    registry: Registry, paths: Sequence[Path], studies: Studies, free: set[str]
) -> Iterator[tuple[str, Iterable[str]]]:
    """Each reason with its records. `free` are those that no readable study at `paths` uses."""
    store = registry.store
    for records in active_writers(store).values():
        yield _WRITING, free if records is None else records
    yield _WRITING, [name for name in free if holder_of(RunFolder(store.path / name).lock)]
    for path in paths:
        yield from _queued(StudyFolder(path), store, free)
        if path in studies.errors:
            reason = f"The study {shown(path)} cannot be read. {studies.errors[path]}"
            entries = (each for each in registry.studies if StudyFolder(path) in each.places(store))
            yield reason, [name for each in entries for name in each.records]
            with suppress(OSError):
                text = StudyFolder(path).index.read_text(encoding="utf-8", errors="replace")
                yield reason, [name for name in free if name in text]
    for entry in registry.studies:
        if not any(place.path.resolve() in paths for place in entry.places(store)):
            yield _absent(entry), entry.records


def _absent(entry: Registration) -> str:
    place = shown(Path(entry.path))
    return (
        f"They belong to the study {place}, which cannot be seen. If it has moved, add --search "
        f"FOLDER. If it is deleted and has left no copy, add --forget {shlex.quote(place)}."
    )


def _queued(
    study: StudyFolder, store: StoreFolder, free: set[str]
) -> Iterator[tuple[str, list[str]]]:
    """The records for which the study's SLURM jobs may wait, though it no longer lists them."""
    try:
        if all(free.isdisjoint(Submission.read(each).tasks) for each in study.submissions()):
            return
        queue = Queue(study)
    except UserError as error:
        yield f"The SLURM jobs of {shown(study.path)} are unknown. {error}", list(free)
        return
    for folder, submission in zip(study.submissions(), queue.submissions, strict=False):
        yield _WRITING, [name for name, task in submission.tasks.items() if task in queue.entries]
        if submission.cluster != queue.cluster:
            reason = (
                f"SLURM jobs for them may be queued on '{submission.cluster}', which cannot be "
                f"asked. Run gc there, or delete {shown(folder.path)} once its jobs have ended."
            )
            records = {
                name: RunFolder(store.path / name) for name in free & submission.tasks.keys()
            }
            yield reason, [n for n, r in records.items() if not _has_all(r, submission.probes[n])]


def _has_all(record: RunFolder, probes: Iterable[str]) -> bool:
    return record.manifest.exists() and all(record.probe(key).exists() for key in probes)


def _check_forgotten(stores: Sequence[StoreFolder], forget: Sequence[str]) -> None:
    known = {p.path for s in stores for entry in Registry.read(s).studies for p in entry.places(s)}
    for text in forget:
        path = absolute(text).resolve()
        if has_study(path):
            raise UserError(f"{text} is still a study. --forget is for one that has been deleted.")
        if path not in known:
            raise UserError(
                f"No store here knows a study {text}. `gapscope ls` lists those that are gone."
            )


def _discard(found: Survey) -> list[str]:
    """Move the unused records into the trash, and return their names.

    Each goes by one rename, so a kill leaves it whole or gone. The next `gc` empties the trash.
    """
    registry, moved = found.registry, []
    store = registry.store
    store.trash.mkdir(parents=True, exist_ok=True)
    for name in found.unused:
        record = RunFolder(store.path / name)
        if claim := try_claim(record.lock):
            with claim:
                record.path.rename(store.trash / f"{name}-{uuid.uuid4().hex[:8]}")
            moved.append(name)
    registry.write()
    for writer in {*store.writers()} - active_writers(store).keys():
        shutil.rmtree(writer.path, ignore_errors=True)
    return moved


def _show(found: Survey, unused: dict[str, tuple[int, str]], deleted: bool) -> None:
    """`unused` has the size and the contents of each unused record, or of each deleted one."""
    store = found.registry.store
    print(f"Store {shown(store.path)}: {counted(found.used, 'record')} in use.")
    for reason, names in found.kept.items():
        size = size_in_words(sum(bytes_in(store.path / name) for name in names))
        print(f"Kept {counted(len(names), 'record')} ({size}): {listed(names, _MOST_NAMES)}.")
        print(f"  {reason}")
    freed = size_in_words(sum(count for count, _ in unused.values()))
    total = f"{counted(len(unused), 'record')} ({freed})"
    if not unused:
        print("Nothing to delete.")
    else:
        print(f"Deleted {total}:" if deleted else f"No study uses {total}. Add --delete to delete:")
    for name, (count, contents) in unused.items():
        print(f"  {name}  {size_in_words(count):>6}  {contents}")
