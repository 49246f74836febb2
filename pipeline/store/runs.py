"""A study's runs: each is one setting with all its seeds, in however many records they lie.

`study.json` lists records. Which of them are one run is worked out when it is read, so it does not
matter which commands or which release computed them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from ...analysis.record import Facts
from ..config.schema import (
    Config,
    RecordedConfig,
    flatten,
    hashed_fields,
    hashed_model,
    shortest_loss_name,
)
from ..support.files import digest
from .job import Job
from .record import mismatch

# How a version starts if a run of release 0.2.0 did not record it.
UNKNOWN = "unknown_"
# The keys of a user's data that its version does not cover.
_BESIDES_CONTENTS = ("name", "n_train", "n_test", "label_noise", "standardize")


@dataclass(frozen=True)
class Run:
    """A row of the tables. `jobs` has one job for each record, oldest first. They may overlap."""

    jobs: list[Job]

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({seed for job in self.jobs for seed in job.seeds})

    @cached_property
    def merged(self) -> Job:
        """All that the jobs asked for, under the first one's id. It describes no single record."""
        first, count = self.jobs[0], len(self.seeds)
        if len(self.jobs) == 1 and not first.taken:
            return first
        job = reduce(lambda earlier, later: later.with_earlier(earlier), self.jobs)
        config = replace(job.config, seeds=count, first_seed=self.seeds[0])
        facts = replace(job.facts, seeds=count)
        return replace(job, id=first.id, config=config, facts=facts, taken=self.seeds)

    @property
    def config(self) -> Config:
        return self.merged.config

    @property
    def facts(self) -> Facts:
        return self.merged.facts

    @property
    def view(self) -> dict[str, Any]:
        return self.jobs[0].view

    def job_of(self, seed: int) -> Job:
        """The job whose record has the seed, if possible with its weights."""
        holding = [job for job in self.jobs if seed in job.seeds]
        return next((job for job in holding if job.folder.final.exists()), holding[0])


def runs_of(jobs: Iterable[Job]) -> list[Run]:
    """The jobs grouped by their setting, in the order of each group's first job."""
    groups: list[list[Job]] = []
    alike: dict[tuple[str, str], list[list[Job]]] = {}
    for job in jobs:
        candidates = alike.setdefault((_training_key(job), job.key[1]), [])
        builds = (each for each in candidates if _same_build(job, each[0]))
        if (group := next(builds, None)) is None:
            candidates.append(group := [])
            groups.append(group)
        group.append(job)
    return [Run(group) for group in groups]


def trains_alike(first: Job, second: Job) -> bool:
    """Whether a seed would train in one job just as in the other."""
    return _training_key(first) == _training_key(second) and _same_build(first, second)


def training_keys(config: Config) -> dict[str, Any]:
    """The dotted keys that describe how a seed trains, whatever is in the files that they name."""
    groups = {key: hashed_fields(getattr(config, key)) for key in ("data", "optimizer", "train")}
    keys = flatten(groups | {"model": hashed_model(config)})
    del keys["data.root"]
    return keys


def unknown_versions(job: Job) -> dict[str, str]:
    """Stand-ins for versions that were not recorded. The runs of one command share theirs."""
    config = job.config
    if job.versions or isinstance(config, RecordedConfig):
        return {}
    from_user = {
        "data.version": config.data.path is not None,
        "model.version": config.model["name"] == "custom",
        "train.loss.version": "." in config.train.loss,
    }
    mark = job.commands[0][:6] if job.commands else job.id
    return {name: UNKNOWN + mark for name, applies in from_user.items() if applies}


def _training_key(job: Job) -> str:
    """A hash of what the job's id hashes, less the seeds. It reads neither data nor code."""
    if isinstance(job.config, RecordedConfig):  # only the Recorder knows which loops are alike
        return job.id
    keys = training_keys(job.config) | {"train.loss": shortest_loss_name(job.config)}
    if job.config.optimizer.name != "sgld":
        del keys["optimizer.noise_var"]
    if "data.version" in job.versions:
        kept = {f"data.{key}" for key in _BESIDES_CONTENTS}
        keys = {k: v for k, v in keys.items() if k in kept or not k.startswith("data.")}
    sources = {name: version.partition("-")[0] for name, version in job.versions.items()}
    return digest([keys, sources or unknown_versions(job), bool(job.fingerprints)])


def _same_build(first: Job, second: Job) -> bool:
    return first.id == second.id or not mismatch(first.fingerprints, second.fingerprints)
