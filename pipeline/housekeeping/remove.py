"""`gapscope rm`: taking runs out of a study. Their records stay in the store."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from ...analysis.key_values import is_named, ordered, setting
from ...analysis.wording import listed
from ..store.labels import all_settings, titles_of
from ..store.study import EXTEND, JOIN, REMOVE, StudyIndex, find_study, open_study, write_study
from ..support.errors import UserError, nearest
from ..support.lock import wait_for


def remove_runs(out: str, words: Sequence[str]) -> list[str]:
    """Returns the titles of the removed runs. The tables are not written again.

    A word is a run's name or `KEY=VALUE`. The settings together choose the runs that have them all.
    """
    folder = find_study(out)
    with wait_for(folder.lock):
        study = open_study(folder.path)
        chosen = _chosen(study, words)
        if len(chosen) == len(study.runs):
            raise UserError(
                f"That would leave {out} without a run. To give the study up, delete its folder, "
                f"and then free its records with `gapscope gc --forget {out}`."
            )
        gone = {job.key for place in chosen for job in study.runs[place].jobs}
        staying = [job for job in study.jobs if job.key not in gone]
        ids = {job.id for job in staying}
        # A run that was waiting to be replaced by a removed one is current again.
        jobs = [
            replace(job, successors=sorted(ids.intersection(job.successors))) for job in staying
        ]
        command = REMOVE + shlex.join([str(folder.path), *words])
        write_study(replace(study, jobs=jobs, commands=_commands(study, gone, command)))
    titles = titles_of(study.labels)
    return [titles[place] for place in chosen]


def _commands(study: StudyIndex, gone: Collection[tuple[str, str]], removal: str) -> list[str]:
    """The commands that give the study without the jobs whose keys are `gone`."""
    asked = {*study.commands_of(job for job in study.jobs if job.key in gone)}
    needed = {*study.commands_of(job for job in study.jobs if job.key not in gone)}
    shared = any(not each.startswith(EXTEND) for each in asked & needed)
    if shared or any(each.startswith((REMOVE, JOIN)) for each in study.commands):
        return [*study.commands, removal]
    return [each for each in study.commands if each not in asked - needed]


def _chosen(study: StudyIndex, words: Sequence[str]) -> list[int]:
    """The places of the runs that the words name."""
    named = [study.run_named(word) for word in words if "=" not in word]
    chosen = {place for place, run in enumerate(study.runs) if any(run is each for each in named)}
    if conditions := [word for word in words if "=" in word]:
        runs = all_settings(study.runs, study.labels)
        matching = set.intersection(*(_having(runs, each) for each in conditions))
        if not matching:
            raise UserError(f"No run has {listed(conditions)} together. `gapscope ls` lists them.")
        chosen |= matching
    return sorted(chosen)


def _having(runs: Sequence[dict[str, object]], condition: str) -> set[int]:
    key, _, text = condition.partition("=")
    if not (values := ordered(run[key] for run in runs if key in run)):
        keys = {each for run in runs for each in run}
        hint = nearest(key, keys, "`gapscope ls` shows the runs' settings.")
        raise UserError(f"No run has the key '{key}'. {hint}")
    found = {place for place, run in enumerate(runs) if is_named(run.get(key), text)}
    if not found:
        raise UserError(
            f"No run has {condition}. Its values are {listed([*map(setting, values)])}."
        )
    return found
