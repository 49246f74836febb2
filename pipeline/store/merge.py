"""How the jobs of a new command join those that a study has: which stay, grow or are replaced."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ...analysis.families import ALWAYS, family
from ..config.measures import PluginMeasure
from ..config.schema import Config, RecordedConfig
from ..support.files import digest
from .job import ALL_SEEDS_PROBE, Job
from .reported import Reported
from .runs import runs_of, training_keys, trains_alike
from .status_file import read_status


def merge_jobs(
    earlier: Sequence[Job],
    jobs: Sequence[Job],
    command: str,
    reported: Reported,
    replaces_earlier: bool,
) -> list[Job]:
    """A study's jobs after `command` has asked for `jobs`.

    A job that is already there keeps the measures that it had, and other seeds of a setting stay.
    One whose keys and seeds are asked for under another version of the user's data or code is
    replaced. With `replaces_earlier`, `jobs` also replace those that only this same command asked
    for before, as after an edit of its experiment. A replaced job with a record stays until a
    successor has one.
    """
    mark = digest(command)
    new = {job.key: replace(job, commands=[mark]) for job in jobs}
    by_id = {job.id: job for job in jobs}
    by_request: dict[str, list[Job]] = {}
    for job in jobs:
        for request in _requests(job):
            by_request.setdefault(request, []).append(job)
    # For each job, those of this command that belong to its run.
    fellows: dict[tuple[str, str], list[Job]] = {}
    for run in runs_of([*jobs, *(job for job in earlier if job.key not in new)]):
        asked = [job for job in run.jobs if job.key in new]
        fellows |= {job.key: asked for job in run.jobs}
    kept = {}
    for job in earlier:
        key = job.key
        job = _without_outdated_comparison(job, fellows[key])
        commands = [each for each in job.commands if not (replaces_earlier and each == mark)]
        replacements = [] if job.id in by_id else _replacements(job, by_request)
        if isinstance(job.config, RecordedConfig):
            for later in (each.key for each in replacements if each.key in new):
                new[later] = replace(new[later], former_ids=[*job.former_ids, job.id])
        if key in new:
            shown = reported.runs.get(job.id, {})
            kept[key] = new.pop(key).with_earlier(_without_failed_work(job, shown))
        elif fellows[key]:
            if job.is_trained() or job.id in reported.runs or not _covers(fellows[key], job):
                kept[key] = job
        elif commands and not replacements:
            kept[key] = replace(job, commands=commands)
        elif job.is_trained():
            successors = sorted({each.id for each in replacements} or by_id)
            if not any(by_id[each].is_trained() for each in successors):
                kept[key] = replace(job, successors=successors)
    return list((kept | new).values())


def settings_digest(config: Config) -> str:
    """A hash of the keys that describe training, whatever the contents of the files they name."""
    return digest([training_keys(config), config.seeds, config.first_seed])


def _requests(job: Job) -> set[str]:
    """Hashes of the job's training keys. Jobs that share one differ at most in version or seeds."""
    if isinstance(job.config, RecordedConfig):
        return {job.asked}
    return {digest(training_keys(job.config)), job.asked, job.asked_setting} - {""}


def _replacements(job: Job, by_request: Mapping[str, list[Job]]) -> list[Job]:
    """The jobs that train all of `job`'s seeds with its keys, on other data or code."""
    asked = [each for request in _requests(job) for each in by_request.get(request, ())]
    if isinstance(job.config, RecordedConfig):
        return asked
    seeds = set(job.seeds)
    found = [
        each for each in asked if not (seeds.isdisjoint(each.seeds) or _is_other_seeds(each, job))
    ]
    return found if _covers(found, job) else []


def _is_other_seeds(new: Job, job: Job) -> bool:
    """Whether they differ only in their seeds. Two ids for one range of seeds differ in more."""
    return new.config.seed_numbers != job.config.seed_numbers and trains_alike(new, job)


def _covers(jobs: Sequence[Job], job: Job) -> bool:
    return set(job.seeds) <= {seed for each in jobs for seed in each.seeds}


def _without_outdated_comparison(job: Job, fellows: Sequence[Job]) -> Job:
    """The job without an unfinished comparison of seeds, if `fellows` now ask for their own."""
    name = ALL_SEEDS_PROBE
    hosts = {each.key for each in fellows if name in each.probes}
    if name in job.probes and hosts and job.key not in hosts and not job.output(name).exists():
        return replace(job, probes={n: key for n, key in job.probes.items() if n != name})
    return job


def _without_failed_work(job: Job, reported: Collection[str]) -> Job:
    """The job without the probes that failed, since the study could else never be complete.

    Their plugins and families go with them, unless the tables show some of a family's results.
    `reported` has the keys of the outputs that the tables were made from.
    """
    if job.is_done() or read_status(job.folder).failure_of(job) is None:
        return job
    outputs = {name: job.output(name).stem for name in job.probes}
    probes = {n: key for n, key in outputs.items() if key in reported or job.output(n).exists()}
    failed = outputs.keys() - probes.keys()
    shown = {name for name, key in probes.items() if key in reported} - {ALWAYS}
    needs = {name: set(family(name).probes(job.facts)) for name in job.config.measures}
    config = replace(
        job.config,
        measures=[name for name, used in needs.items() if not used & failed or used & shown],
        plugins=[each for each in job.config.plugins if PluginMeasure.parse(each).probe in probes],
    )
    return replace(job, config=config, probes=probes)
