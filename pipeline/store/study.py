"""A study: the runs that some commands asked for, and the way to their store."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...analysis.settings import AnalysisSettings
from ..config.schema import Config, differing, flatten
from ..errors import UserError
from ..own.recorded import RecordedConfig
from .claim import wait_for
from .files import FORMAT, digest, read_json, read_versioned, write_json
from .job import Job
from .layout import LATEST, StudyFolder
from .status import read_status

_TRAINING_GROUPS = ("data", "model", "optimizer", "train")
# Keys that the columns `data`, `model` and `optimizer` stand for, or that change no number.
_UNSHOWN = {"data.name", "model.name", "optimizer.name", "data.root"}


@dataclass(frozen=True)
class StudyIndex:
    """The content of `study.json`. `analysis` holds the settings that commands have given."""

    folder: StudyFolder
    jobs: list[Job] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    analysis: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def labels(self) -> list[dict[str, Any]]:
        """Each job's leading columns: its name, its groups, and the keys that differ."""
        settings = [_shown_settings(job) for job in self.jobs]
        keys = differing(settings)
        seen: Counter[str] = Counter()
        labels = []
        for job, own in zip(self.jobs, settings, strict=True):
            seen[job.id] += 1
            config = job.config
            label = {
                "run": job.id if seen[job.id] == 1 else f"{job.id}-{seen[job.id]}",
                "data": config.data.name,
                "model": config.model["name"],
                "optimizer": config.optimizer.name,
            }
            labels.append(label | {key: own.get(key) for key in keys})
        return labels

    def analysis_of(self, job: Job) -> AnalysisSettings:
        """The job's own settings, overruled by those that commands have given."""
        return replace(job.config.analysis, **self.analysis)


def open_study(out: str | Path | None) -> StudyIndex:
    """The study at `out`, or else the latest one."""
    if out is None:
        if not LATEST.exists():
            raise UserError(
                "No study has been run from this folder. Name the study's folder, or start one "
                "with `gapscope run`."
            )
        out = read_json(LATEST)["study"]
    folder = StudyFolder(Path(out))
    if not folder.index.exists():
        inside = sorted(str(path.parent) for path in folder.path.glob(f"*/{folder.index.name}"))
        raise UserError(
            f"{out} is not a study: it has no study.json. Name the folder that `gapscope run` "
            f"printed, such as {' or '.join(inside[:8]) or 'outputs/demo'}."
        )
    content = read_versioned(folder.index)
    jobs = []
    for run in content["runs"]:
        run["config"]["store"] = os.path.normpath(folder.path.resolve() / run["config"]["store"])
        jobs.append(Job.from_dict(run))
    return StudyIndex(folder, jobs, content["commands"], content["analysis"])


def add_to_study(
    out: Path,
    jobs: Sequence[Job],
    command: str,
    analysis: dict[str, Any] | None = None,
    whole: bool = False,
) -> StudyIndex:
    """Record that `command` asked for `jobs`, and make this the latest study.

    A job that is already there keeps the measures that it had. One whose config is there under
    another id replaces it: the user's data or code has changed since. If `jobs` are the `whole` of
    what the command asks for, then runs that only it asked for earlier are dropped too, as after an
    edit of its experiment. `analysis` holds settings for all the study's runs.
    """
    folder, mark = StudyFolder(out), digest(command)
    with wait_for(folder.lock):
        study = open_study(out) if folder.index.exists() else StudyIndex(folder)
        new = {job.key: replace(job, commands=[mark]) for job in jobs}
        ids = {job.id for job in jobs}
        asked = {name for job in jobs for name in _requests(job)}
        merged = {}
        for job in study.jobs:
            key = job.key
            others = [each for each in job.commands if not (whole and each == mark)]
            if key in new:
                merged[key] = new.pop(key).with_earlier(_without_failed_work(job))
            elif others and (job.id in ids or asked.isdisjoint(_requests(job))):
                merged[key] = replace(job, commands=others)
        commands = [*(earlier for earlier in study.commands if earlier != command), command]
        everything = list((merged | new).values())
        study = StudyIndex(folder, everything, commands, study.analysis | (analysis or {}))
        _write(study)
    with suppress(OSError):  # the working folder may be read-only
        write_json(LATEST, {"study": str(out)}, durable=False)
    return study


def set_analysis(out: Path, settings: dict[str, Any]) -> StudyIndex:
    """Keep analysis settings for this and every later report of the study."""
    with wait_for(StudyFolder(out).lock):
        study = open_study(out)
        study = replace(study, analysis=study.analysis | settings)
        _write(study)
    return study


def settings_digest(config: Config) -> str:
    """A hash of the keys that describe training, whatever the contents of the files they name."""
    settings = _training_settings(config)
    del settings["data.root"]
    return digest([settings, config.seeds, config.first_seed])


def _requests(job: Job) -> set[str]:
    """Two jobs that share one of these stand for the same run of a study."""
    if isinstance(job.config, RecordedConfig):
        return {job.asked}
    return {settings_digest(job.config), job.asked} - {""}


def _without_failed_work(job: Job) -> Job:
    """A family whose probes failed is asked for no longer, or the study could never be whole."""
    if job.is_done() or read_status(job.folder).failure_of(job) is None:
        return job
    from ...analysis.families import family

    missing = set(job.missing_probes())
    measures = [m for m in job.config.measures if missing.isdisjoint(family(m).probes(job.facts))]
    probes = {name: key for name, key in job.probes.items() if name not in missing}
    return replace(job, config=replace(job.config, measures=measures), probes=probes)


def _write(study: StudyIndex) -> None:
    runs = [job.to_dict() for job in study.jobs]
    for run in runs:
        # Relative, so that a study and its store can move together.
        run["config"]["store"] = os.path.relpath(
            run["config"]["store"], study.folder.path.resolve()
        )
        del run["config"]["launcher"], run["config"]["out"]
    about = {"format": FORMAT, "commands": study.commands, "analysis": study.analysis}
    write_json(study.folder.index, about | {"runs": runs})


def _training_settings(config: Config) -> dict[str, Any]:
    groups = {group: getattr(config, group) for group in _TRAINING_GROUPS}
    return flatten({name: g if isinstance(g, dict) else vars(g) for name, g in groups.items()})


def _shown_settings(job: Job) -> dict[str, Any]:
    settings = _training_settings(job.config) | job.view
    if job.config.model["name"] != "custom":
        del settings["model._target_"]
    return {
        key: str(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if key not in _UNSHOWN
    }
