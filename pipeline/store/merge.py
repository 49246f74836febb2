"""How the jobs of a new command join those that a study has: which stay, grow or are replaced."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...analysis.families import ALWAYS, family
from ..config.measures import PluginMeasure
from ..config.schema import Config, RecordedConfig, flatten, hashed_fields, hashed_model
from ..support.files import digest
from .job import Job
from .reported import Reported
from .status_file import read_status


def merge_jobs(
    earlier: Sequence[Job],
    jobs: Sequence[Job],
    command: str,
    reported: Reported,
    replaces_earlier: bool,
) -> list[Job]:
    """A study's jobs after `command` has asked for `jobs`.

    A job that is already there keeps the measures that it had. One whose config is there under
    another id replaces that job: the user's data or code has changed since. With
    `replaces_earlier`, `jobs` also replace those that only this same command asked for before, as
    after an edit of its experiment. A replaced job with a record stays until a successor has one.
    """
    mark = digest(command)
    new = {job.key: replace(job, commands=[mark]) for job in jobs}
    by_id = {job.id: job for job in jobs}
    ids_by_request: dict[str, list[str]] = {}
    for job in jobs:
        for request in _requests(job):
            ids_by_request.setdefault(request, []).append(job.id)
    kept = {}
    for job in earlier:
        key = job.key
        commands = [each for each in job.commands if not (replaces_earlier and each == mark)]
        requests = () if job.id in by_id else _requests(job)
        replacements = {run for request in requests for run in ids_by_request.get(request, ())}
        if key in new:
            shown = reported.runs.get(job.id, {})
            kept[key] = new.pop(key).with_earlier(_without_failed_work(job, shown))
        elif commands and not replacements:
            kept[key] = replace(job, commands=commands)
        elif job.is_trained():
            successors = sorted(replacements or by_id)
            if not any(by_id[each].is_trained() for each in successors):
                kept[key] = replace(job, successors=successors)
    return list((kept | new).values())


def settings_digest(config: Config) -> str:
    """A hash of the keys that describe training, whatever the contents of the files they name."""
    groups = {key: hashed_fields(getattr(config, key)) for key in ("data", "optimizer", "train")}
    settings = flatten(groups | {"model": hashed_model(config)})
    del settings["data.root"]
    return digest([settings, config.seeds, config.first_seed])


def _requests(job: Job) -> set[str]:
    """Hashes of the job's training keys. Two jobs that share one are the same entry of a study."""
    if isinstance(job.config, RecordedConfig):
        return {job.asked}
    return {settings_digest(job.config), job.asked} - {""}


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
