"""Finding a study's records, also after the study or its store has moved.

`study.json` has two paths to each run's store: one relative to the study, and the absolute one at
the time of writing. A run's id is a hash of what it trains, so any store that has the id,
with the same fingerprints, has the same run.
"""

from collections.abc import Iterable
from pathlib import Path

from ..config.schema import Config, RecordedConfig, absolute
from ..support.errors import UserError
from .job import Job
from .layout import RunFolder, StudyFolder
from .record import differing_part


def find_stores(
    study: StudyFolder, jobs: list[Job], last: list[Path | None], hints: Iterable[str]
) -> tuple[list[Path], bool]:
    """Set each job's `config.store` to an absolute path. `last` has the stored absolute ones.

    Returns the other places that were searched, and whether the stored paths are out of date.
    """
    groups: dict[tuple[Path, Path | None], list[Job]] = {}
    here = study.path.resolve()
    for job, earlier in zip(jobs, last, strict=True):
        groups.setdefault((absolute(here / job.config.store), earlier), []).append(job)
    searched: list[Path] = []
    moved = False
    for (stated, earlier), group in groups.items():
        store = stated
        if _is_elsewhere(stated, earlier, group):
            places = [absolute(each) for each in (earlier, *hints, Config.store) if each]
            searched += places
            known = earlier if earlier and earlier.is_dir() else stated
            store = next((each for each in places if _has_any(each, group)), known)
        moved |= store != stated or earlier not in (None, stated)
        for job in group:
            job.config.store = str(store)
    return searched, moved


def use_store(study: StudyFolder, jobs: list[Job], store: Path) -> None:
    """Set `config.store` of the jobs whose records are in `store`, which the user has named."""
    present = [job for job in jobs if _has_any(store, [job])]
    if not present:
        raise UserError(
            f"{store} has none of the records of {study.path}. Name the store: the folder that "
            f"holds {jobs[0].id}."
        )
    for job in present:
        job.config.store = str(store)


def holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() or path.is_symlink()


def _is_elsewhere(stated: Path, earlier: Path | None, jobs: list[Job]) -> bool:
    """Whether the relative path, which now leads to `stated`, no longer finds the jobs' store."""
    # A Recorder writes into the store inside its study, so it must never be given another's.
    if isinstance(jobs[0].config, RecordedConfig) or _has_any(stated, jobs):
        return False
    return not stated.is_dir() or (stated != earlier and holds_anything(stated))


def _has_any(store: Path, jobs: list[Job]) -> bool:
    folders = ((job, RunFolder(store / job.id)) for job in jobs)
    return any(folder.path.is_dir() and not differing_part(job, folder) for job, folder in folders)
