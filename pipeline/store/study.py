"""A study's `study.json`, which lists the runs that commands asked for: reading and changing it.

The file has two paths to each run's store, so that the records are found after a move: a relative
one, which lets a study move with its store, and the absolute one at the time of writing. A run's id
is a hash of what it trains, so any store that has the id, with the same fingerprints, has the run.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ...analysis.families import ALWAYS, NAMES, AnalysisSettings
from ...analysis.wording import listed
from ..config.measures import PluginMeasure
from ..config.schema import Config, RecordedConfig, absolute
from ..support.errors import UserError, nearest
from ..support.files import (
    FORMAT,
    DamagedFile,
    digest,
    read_json,
    read_versioned,
    reading,
    write_json,
)
from ..support.lock import wait_for
from .job import Job
from .labels import labels_of, titles_of
from .layout import LATEST, RunFolder, StoreFolder, StudyFolder
from .merge import merge_jobs
from .record import differing_part
from .registry import is_registered, registering
from .reported import Reported
from .runs import Run, runs_of

# How the commands start that add to a study's runs, take some out, and join studies.
EXTEND, REMOVE, JOIN = "gapscope extend ", "gapscope rm ", "gapscope report "
_NOT_A_STUDY = (
    "If this folder is a study, restore the file from a copy. Otherwise name another folder: the "
    "same commands with a new out= rebuild a study from its records."
)
_NAME_THE_STUDY = "Name the study's folder in the command."
# What JSON may hold for a field of each type.
_JSON_TYPES: dict[Any, Any] = {int: int | float, float: int | float, bool: int, tuple: list}


@dataclass(frozen=True)
class StudyIndex:
    """The content of `study.json`. `analysis` holds the settings that commands have given.

    `searched` are the other places where a store was looked for, and `moved` says that the file's
    path to a store is out of date.
    """

    folder: StudyFolder
    jobs: list[Job] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    analysis: dict[str, Any] = field(default_factory=dict)
    searched: list[Path] = field(default_factory=list)
    moved: bool = False

    @cached_property
    def runs(self) -> list[Run]:
        return runs_of(self.jobs)

    @cached_property
    def labels(self) -> list[dict[str, Any]]:
        """Each run's leading columns."""
        return labels_of(self.runs)

    @cached_property
    def titles(self) -> dict[str, str]:
        """By each run's name in the tables, that name with the run's settings."""
        return dict(zip((each["run"] for each in self.labels), titles_of(self.labels), strict=True))

    def run_named(self, name: str) -> Run:
        """By its name in the tables, by the id of any of its records, or by an earlier name."""
        if name not in self._names:
            names = [label["run"] for label in self.labels]
            raise UserError(f"The study has no run '{name}'. {nearest(str(name), names)}")
        return self._names[name]

    @cached_property
    def _names(self) -> dict[str, Run]:
        names, seen = {}, Counter[str]()
        for run in self.runs:
            for name in (each for job in run.jobs for each in (job.id, *job.former_ids)):
                seen[name] += 1
                names[name if seen[name] == 1 else f"{name}-{seen[name]}"] = run
        return names | {each["run"]: run for each, run in zip(self.labels, self.runs, strict=True)}

    def record_folders(self) -> set[Path]:
        """Every folder of a store that the study uses, a Recorder's single loops included."""
        return record_folders_of(self.jobs)

    @cached_property
    def reported(self) -> Reported:
        return Reported.read(self.folder, self.jobs)

    def analysis_of(self, job: Job) -> AnalysisSettings:
        """The job's own settings, overruled by those that commands have given."""
        return replace(job.config.analysis, **self.analysis)

    def commands_of(self, jobs: Iterable[Job]) -> list[str]:
        marks = {mark for job in jobs for mark in job.commands}
        return [command for command in self.commands if digest(command) in marks]

    def with_command(
        self, command: str, jobs: Sequence[Job], replaces_earlier: bool
    ) -> "StudyIndex":
        """The study after `command` has asked for `jobs`. Nothing is written."""
        extends = command.startswith(EXTEND)
        replaces = replaces_earlier and not extends
        merged = merge_jobs(self.jobs, jobs, command, self.reported, replaces)
        return replace(self, jobs=merged, commands=self._commands_after(command))

    def _commands_after(self, command: str) -> list[str]:
        """The list must give the study again, so a command stays ahead of what built on it."""
        if command not in self.commands:
            return [*self.commands, command]
        last = max(place for place, each in enumerate(self.commands) if each == command)
        earlier, later = self.commands[:last], self.commands[last + 1 :]
        if any(each.startswith(REMOVE) for each in later):
            return [*self.commands, command]
        if not command.startswith(EXTEND) and any(each.startswith(EXTEND) for each in later):
            return self.commands
        return [*earlier, *later, command]


def record_folders_of(jobs: Iterable[Job]) -> set[Path]:
    return {
        Path(job.config.store, name)
        for job in jobs
        for name in (job.id, *getattr(job.config, "loops", ()))
    }


def open_study(
    out: str | Path | None, store: str | Path | None = None, hints: Iterable[str] = ()
) -> StudyIndex:
    """The study at `out`, or else the latest one.

    Its records are taken from `store`, as far as that has them. If the study has moved away from
    its store, that is looked for where it last was, in `hints` and in the default place.
    """
    folder = find_study(out)
    content = read_versioned(folder.index, _NOT_A_STUDY)
    with reading(folder.index, _NOT_A_STUDY):
        jobs = [Job.from_dict(run) for run in content["runs"]]
        settings = {item.name for item in fields(AnalysisSettings)}
        analysis = {key: value for key, value in content["analysis"].items() if key in settings}
        study = StudyIndex(folder, jobs, content["commands"], analysis)
        _check_content(study)
        last = [run.get("store") and Path(run["store"]) for run in content["runs"]]
    searched, moved = _find_stores(folder, jobs, last, hints)
    if store is not None:
        _use_store(folder, jobs, absolute(store))
    # A job that was replaced leaves the study once one of its successors is trained.
    successors = {name for job in jobs for name in job.successors}
    trained = {job.id for job in jobs if job.id in successors and job.is_trained()}
    current = [job for job in jobs if trained.isdisjoint(job.successors)]
    return replace(study, jobs=current, searched=searched, moved=moved or store is not None)


def add_to_study(
    out: Path,
    jobs: Sequence[Job],
    command: str,
    analysis: dict[str, Any] | None = None,
    replaces_earlier: bool = False,
) -> StudyIndex:
    """Record that `command` asked for `jobs`, as in `merge_jobs`, and make this the latest study.

    `analysis` holds settings for all the study's runs.
    """
    folder, stores = StudyFolder(out), {job.config.store for job in jobs}
    check_unclaimed(folder)
    with wait_for(folder.lock):
        before = open_study(out, hints=stores) if folder.index.exists() else StudyIndex(folder)
        study = before.with_command(command, jobs, replaces_earlier)
        study = replace(study, analysis=study.analysis | (analysis or {}))
        for store in stores:  # so that a store which is absent later is known to be lost
            Path(store).mkdir(parents=True, exist_ok=True)
        _carry_reported(before, jobs)
        write_study(study)
    make_latest(out)
    return study


def update_study(seen: StudyIndex, analysis: dict[str, Any]) -> None:
    """Keep analysis settings for every later report, and the stores and versions that were found.

    Runs that have been added since the study was `seen` stay.
    """
    found = {job.key: job for job in seen.jobs}
    with wait_for(seen.folder.lock):
        study = open_study(seen.folder.path)
        jobs = []
        for job in study.jobs:
            known = found.get(job.key, job)
            if known.folder.path.is_dir():
                job.config.store = known.config.store
            jobs.append(replace(job, versions=job.versions or known.versions))
        write_study(replace(study, jobs=jobs, analysis=study.analysis | analysis))


def check_unclaimed(folder: StudyFolder) -> None:
    """Raise an error if the folder is no study, yet has files where a study keeps its own."""
    taken = [path for path in folder.outputs() if _holds_anything(path)]
    taken += [path for path in (folder.lock, folder.report_lock) if path.is_file()]
    # The index is looked for last, since another command may be starting the study right now.
    if taken and not folder.index.exists():
        raise UserError(
            f"{folder.path} is not a study, but has {listed([str(path) for path in taken])}, where "
            "a study would write its own files. Name a new folder with out=."
        )


def find_study(out: str | Path | None) -> StudyFolder:
    if out is None:
        if not LATEST.exists():
            raise UserError(
                "No study has been run from this folder. Name the study's folder, or start one "
                "with `gapscope run`."
            )
        out = _latest()
    if not str(out).strip():
        raise UserError(f"The study's name is empty. {_NAME_THE_STUDY}")
    folder = StudyFolder(Path(out).expanduser())
    if not folder.index.exists():
        inside = sorted(str(path.parent) for path in folder.path.glob(f"*/{folder.index.name}"))
        raise UserError(
            f"{out} is not a study: it has no study.json. Name the folder that `gapscope run` "
            f"printed, such as {' or '.join(inside[:8]) or 'outputs/demo'}."
        )
    return folder


def _find_stores(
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


def _use_store(study: StudyFolder, jobs: list[Job], store: Path) -> None:
    """Set `config.store` of the jobs whose records are in `store`, which the user has named."""
    present = [job for job in jobs if _has_any(store, [job])]
    if not present:
        raise UserError(
            f"{store} has none of the records of {study.path}. Name the store: the folder that "
            f"holds {jobs[0].id}."
        )
    for job in present:
        job.config.store = str(store)


def _is_elsewhere(stated: Path, earlier: Path | None, jobs: list[Job]) -> bool:
    """Whether the relative path, which now leads to `stated`, no longer finds the jobs' store."""
    # A Recorder writes into the store inside its study, so it must never be given another's.
    if isinstance(jobs[0].config, RecordedConfig) or _has_any(stated, jobs):
        return False
    return not stated.is_dir() or (stated != earlier and _holds_anything(stated))


def _has_any(store: Path, jobs: list[Job]) -> bool:
    folders = ((job, RunFolder(store / job.id)) for job in jobs)
    return any(folder.path.is_dir() and not differing_part(job, folder) for job, folder in folders)


def _holds_anything(path: Path) -> bool:
    if path.is_dir():
        return any(each.name != StoreFolder.BOOKS for each in path.iterdir())
    return path.exists() or path.is_symlink()


def _latest() -> Path:
    with reading(LATEST, _NAME_THE_STUDY):
        return Path(read_json(LATEST, _NAME_THE_STUDY)["study"])


def make_latest(out: Path) -> None:
    """The working folder may be read-only, and a file of this name may be the user's own."""
    with suppress(OSError, DamagedFile):
        if LATEST.exists() and LATEST.stat().st_size:
            _latest()
        write_json(LATEST, {"study": str(out)}, durable=False)


def _check_content(study: StudyIndex) -> None:
    """Raise a `ValueError` for what would fail later, far from the file that caused it."""
    if not study.jobs:
        raise ValueError("it lists no runs")
    if not isinstance(study.commands, list) or not all(isinstance(c, str) for c in study.commands):
        raise ValueError("its commands are not a list of texts")
    _check_types(study.analysis_of(study.jobs[0]))
    for job in study.jobs:
        _check_types(job)
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in (job.id, *job.probes.values())):
            raise ValueError(f"run {job.id} has a name that is not a file's")
        if unknown := set(job.config.measures) - {ALWAYS, *NAMES}:
            raise ValueError(f"there is no family of measures '{unknown.pop()}'")
        if not {"name", "_target_"} <= job.config.model.keys():
            raise ValueError(f"run {job.id} names no model")
        for entry in job.config.plugins:
            PluginMeasure.parse(entry)


def _check_types(value: Any) -> None:
    """Types only: a value that an earlier release allowed may be out of today's range."""
    for item in fields(value):
        found = getattr(value, item.name)
        if is_dataclass(found):
            _check_types(found)
        elif not _fits(found, item.type):
            raise ValueError(f"{item.name} cannot be {found!r}")


def _fits(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is Annotated:
        return _fits(value, get_args(annotation)[0])
    if kind in (Union, UnionType):
        return any(_fits(value, option) for option in get_args(annotation))
    if kind in (str, list, dict, type(None)):
        return isinstance(value, kind)
    return isinstance(value, _JSON_TYPES.get(kind, object))


def _carry_reported(study: StudyIndex, jobs: Sequence[Job]) -> None:
    """Write down what the saved tables were made from, before `jobs` change the index."""
    runs = dict(study.reported.runs)
    for job in jobs:
        if isinstance(job.config, RecordedConfig):  # it takes over the seeds of the run before it
            for earlier in study.jobs:
                if earlier.asked == job.asked and earlier.id in runs:
                    runs.setdefault(job.id, dict.fromkeys(runs[earlier.id]))
    if runs and (runs != study.reported.runs or not study.folder.reported.exists()):
        Reported(runs).write(study.folder)


def write_study(study: StudyIndex) -> None:
    """The caller holds the study's lock."""
    runs = [job.to_dict() for job in study.jobs]
    for run in runs:
        run["store"] = run["config"]["store"]
        run["config"]["store"] = os.path.relpath(run["store"], study.folder.path.resolve())
        del run["config"]["launcher"], run["config"]["out"], run["retry"], run["title"]
    about = {"format": FORMAT, "commands": study.commands, "analysis": study.analysis}
    with _registering(study):
        write_json(study.folder.index, about | {"runs": runs})


def register_study(study: StudyIndex) -> None:
    """Make a study that is older, copied or moved known to its stores, so that `gc` sees it."""
    if not is_registered(study.folder, study.record_folders()):
        with wait_for(study.folder.lock), _registering(open_study(study.folder.path)):
            pass


def _registering(study: StudyIndex) -> AbstractContextManager[None]:
    recorded = [job for job in study.jobs if isinstance(job.config, RecordedConfig)]
    return registering(study.folder, study.record_folders(), record_folders_of(recorded))
