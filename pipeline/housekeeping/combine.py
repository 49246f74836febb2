"""`gapscope report A B --out BOTH`: a study that has the runs of several others.

It lists their records where they lie, with two exceptions that go into a store of its own. A
Recorder replaces its records as seeds join, and writes only inside its study. And a run's outputs
must lie in one folder, so a record that two stores each have a part of is put together.
"""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.schema import RecordedConfig, absolute
from ..reporting.write import analysis_overrides
from ..store.guards import check_out, check_records
from ..store.job import Job
from ..store.layout import RunFolder, StudyFolder
from ..store.record import mismatch
from ..store.registry import writing
from ..store.study import JOIN, StudyIndex, make_latest, open_study, record_folders_of, write_study
from ..support.errors import UserError
from ..support.files import replacing
from ..support.lock import wait_for


def combine(sources: Sequence[str], out: str, overrides: Sequence[str]) -> None:
    """Add the runs of the studies `sources` to the study `out`, which may be new.

    The sources are not changed. `overrides` are left for the study's report to check and keep.
    """
    if not sources:
        raise UserError("Name the studies to join, as in `gapscope report A B --out BOTH`.")
    given = analysis_overrides(overrides) if overrides else {}
    check_out(out)
    folder = StudyFolder(Path(out).expanduser())
    studies = [open_study(source) for source in sources]
    for study in studies:
        check_records(study)
    settings = _agreed_analysis(studies, folder, given)
    jobs = [job for study in studies for job in study.jobs]
    store, later = absolute(folder.own_store), []
    copies = any(map(_loop_setting, jobs)) or len({job.config.store for job in jobs}) > 1
    with writing(store) if copies else nullcontext(), wait_for(folder.lock):
        before = open_study(out) if folder.index.exists() else StudyIndex(folder)
        _check_alike([*before.jobs, *jobs])
        joined = {job.key: job for job in before.jobs}
        recorded = {_loop_setting(job) for job in before.jobs}
        for job in jobs:
            earlier = joined.get(job.key)
            if isinstance(job.config, RecordedConfig):
                job = _moved_to(store, job, earlier)
                if not earlier and _loop_setting(job) in recorded:
                    later.append(job)
                    continue
                recorded.add(_loop_setting(job))
            joined[job.key] = _united(earlier, job, store) if earlier else job
        commands = _commands(before, studies, JOIN + shlex.join([*sources, "--out", out]))
        write_study(StudyIndex(folder, list(joined.values()), commands, settings))
    if later:
        from ..recorder.saving import add_loops  # it imports torch

        for job in later:
            add_loops(absolute(folder.path), job)
    make_latest(folder.path)


def _commands(before: StudyIndex, sources: Sequence[StudyIndex], joining: str) -> list[str]:
    """Those that the study had, then what each source has gained, and then the `joining` one."""
    commands = list(before.commands)
    for source in sources:
        known = Counter(commands)
        for each in source.commands:
            known[each] -= 1
            commands += [each] * (known[each] < 0)
    return commands if commands[-1:] == [joining] else [*commands, joining]


def _agreed_analysis(
    studies: Sequence[StudyIndex], folder: StudyFolder, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that the study has, and then those of its sources, less those `given` anew."""
    own = open_study(folder.path).analysis if folder.index.exists() else {}
    found: dict[str, tuple[Any, Path]] = {}
    for study in studies:
        for key in study.analysis.keys() - own.keys() - given.keys():
            value = study.analysis[key]
            first, where = found.setdefault(key, (value, study.folder.path))
            if value != first:
                raise UserError(
                    f"analysis.{key} is {first} in {where} and {value} in {study.folder.path}. "
                    f"Choose one for {folder.path}, as in analysis.{key}={value}."
                )
    return {key: value for key, (value, _) in sorted(found.items())} | own


def _check_alike(jobs: Iterable[Job]) -> None:
    """Raise an error if one id stands for two models, as it can in two stores."""
    seen: dict[str, Job] = {}
    for job in jobs:
        first = seen.setdefault(job.id, job)
        if part := mismatch(job.fingerprints, first.fingerprints):
            raise UserError(
                f"{first.folder.path} and {job.folder.path} have one id but different models, as "
                f"the {part} show. Take one of the runs out with `gapscope rm`."
            )


def _loop_setting(job: Job) -> str:
    """Equal for recorded runs whose loops may be seeds of one run."""
    return job.config.setting if isinstance(job.config, RecordedConfig) else ""


def _united(earlier: Job, job: Job, store: Path) -> Job:
    """One entry for a record that two studies have, with all that either asked of it."""
    both = job.with_earlier(earlier)
    for each in (earlier, job):
        there = replace(both, config=replace(both.config, store=each.config.store))
        if earlier.folder == job.folder or there.is_done():
            return there
    return _moved_to(store, both, earlier)


def _moved_to(store: Path, job: Job, earlier: Job | None) -> Job:
    """The job, with the files of its records and of `earlier`'s now also in `store`."""
    for source in record_folders_of([job, *filter(None, [earlier])]):
        for path in RunFolder(source).results():
            if not (target := store / source.name / path.relative_to(source)).exists():
                with replacing(target) as temporary:
                    _share(path, temporary)
    return replace(job, config=replace(job.config, store=str(store)))


def _share(source: Path, target: Path) -> None:
    """A record's files are replaced and never edited, so a hard link is a copy at no cost."""
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
