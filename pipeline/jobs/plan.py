"""From a sweep's configs to checked jobs, before anything is trained."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from ...analysis.results import join_notes
from ..builders.model import describe, is_custom, model_name
from ..builders.setup import Setup, Surveys, choose_device
from ..config.checks import check_config, check_sizes
from ..config.compose import Sweep
from ..config.measures import families_of, resolve_plugins
from ..config.schema import (
    FULL_BATCH,
    TRAINING_KEYS,
    USER_DATA,
    Config,
    absolute,
    differing,
    flatten,
    scales_of,
)
from ..data import loading
from ..probes import probe_class
from ..probes.along_training import AlongTraining, StepWeights, along_training
from ..probes.base import Probe
from ..store.job import Job
from ..store.layout import OUTPUTS
from ..store.merge import settings_digest
from ..support import importing
from ..support.errors import UserError
from ..support.files import digest
from .identity import run_id, source_id, stored_id, versions_of, with_stored_loss
from .limits import check_free_disk, check_model_size, check_run_size, disk_to_add


@dataclass(frozen=True)
class Plan:
    """`notices` are what the user is told at launch, each with its number of runs."""

    out: Path
    jobs: list[Job]
    notices: dict[str, int]


def plan_sweep(sweep: Sweep) -> Plan:
    """Check every config, fetch its data, and name its run and its probes' outputs."""
    _check_sweep(sweep)
    loading.refresh(call_again=True)
    importing.refresh()
    surveys: Surveys = {}
    by_config = [flatten(asdict(config.probes), "probes.") for config in sweep.configs]
    swept = differing(by_config)
    jobs: dict[tuple[str, str], Job] = {}
    notices: Counter[str] = Counter()
    disk: dict[str, int] = {}
    for config, settings in zip(sweep.configs, by_config, strict=True):
        setup = _checked_setup(config, surveys)
        probes = probes_of(setup)
        check_run_size(setup, probes)
        view = {key: settings[key] for key in swept}
        if config.optimizer.name == "sgd":
            view["optimizer.noise_var"] = config.optimizer.noise_var
        keys = {probe.name: probe.key for probe in probes}
        job = Job(
            stored_id(setup, run_id(setup.config)),
            setup.config,
            setup.facts,
            keys,
            view,
            _asked(config),
            versions=versions_of(setup.config, setup.fingerprints),
            fingerprints=setup.fingerprints,
        )
        if job.key in jobs:
            job = job.with_earlier(jobs[job.key])
        else:
            notices.update(_notices(setup, job, probes))
        jobs[job.key] = job
        disk[job.id] = max(disk.get(job.id, 0), disk_to_add(job, probes))
    check_free_disk(sweep.configs[0].store, sum(disk.values()))
    return Plan(_study_folder(sweep), list(jobs.values()), notices)


def probes_of(setup: Setup) -> list[Probe]:
    """The probes that the run's measures need."""
    names = [
        name
        for each in families_of(setup.config)
        if not each.obstacle(setup.facts)
        for name in each.probes(setup.facts)
    ]
    names += setup.config.probes.requested()
    probes = [probe_class(name)(setup) for name in dict.fromkeys(names)]
    return [*probes, *along_training(probes)]


def obstacle_notices(setup: Setup, of_probes: Mapping[str, str]) -> list[str]:
    """What to say at launch of the families that do not apply, in whole or in part.

    `of_probes` has the obstacles of single probes, by name.
    """
    notices = []
    for family in families_of(setup.config):
        if reason := family.obstacle(setup.facts):
            notices.append(f"The family {family.name} does not apply. {reason}")
        else:
            reasons = [*family.uncovered(setup.facts).values()]
            if reason := join_notes(*reasons, *map(of_probes.get, family.probes(setup.facts))):
                notices.append(f"A part of {family.name} does not apply. {reason}")
    return list(dict.fromkeys(notices))


def _check_sweep(sweep: Sweep) -> None:
    for key, count in sweep.typed.items():
        if count > 1 and key.partition(".")[0] in ("analysis", "launcher", "out", "store", "scale"):
            raise UserError(
                f"{key} cannot be swept: one command has one study, launcher and analysis. Give it "
                "one value. `gapscope report OUT analysis.KEY=VALUE` tries another analysis."
            )
    for config in sweep.configs:
        check_config(config)
    if sweep.configs[0].launcher.name == "local":
        choose_device(sweep.configs[0].device)


def _checked_setup(config: Config, surveys: Surveys) -> Setup:
    data = loading.resolve(config.data)
    dataset = loading.load_dataset(data)
    if config.train.supersample and config.data.n_train is None:
        data.n_train = min(data.n_train or 0, len(dataset.x) // 2)
    store, plugins = str(absolute(config.store)), resolve_plugins(config.plugins)
    config = replace(config, data=data, store=store, plugins=plugins)
    if config.train.batch_size == FULL_BATCH:  # shuffling takes each example once
        config.train = replace(config.train, batch_size=data.n_train, sampling="shuffle")
    check_sizes(config, len(dataset.x))
    check_model_size(config, dataset)
    return Setup.of(with_stored_loss(config), torch.device("cpu"), surveys)


def _asked(config: Config) -> str:
    """A hash of the training keys as they were given. See `Job.asked`."""
    path = config.data.path and str(absolute(config.data.path))
    return settings_digest(replace(config, data=replace(config.data, path=path)))


def _notices(setup: Setup, job: Job, probes: list[Probe]) -> list[str]:
    notices = []
    if setup.config.data.name in USER_DATA:
        notices.append(f"Data: {setup.dataset.description}")
    if is_custom(setup.config):
        notices.append(describe(model_name(setup.config), setup.network))
    if setup.custom_optimizer is not None:
        notices.append(setup.rehearse_optimizer())
    of_probes = {probe.name: reason for probe in probes if (reason := probe.obstacle())}
    notices += obstacle_notices(setup, of_probes)
    if job.id != source_id(job.id) and not job.folder.path.exists():
        notices.append(
            "The store's run with these keys is not known to be that of the model and loss as "
            "they are built now, so a new one is trained."
        )
    if job.is_trained():
        missing = job.missing_probes()
        if missing and not job.folder.final.exists():
            notices.append("Training will be replayed, since the record's weights are gone.")
        elif watching := [p.name for p in probes if p.name in missing and p.phase() is None]:
            notices.append(
                f"Training will be replayed, for probes that watch it: {', '.join(watching)}."
            )
        elif StepWeights(setup, job.folder).lacks_files() and any(
            isinstance(probe, AlongTraining) and probe.name in missing for probe in probes
        ):
            notices.append("Training will be replayed, for the weights of probes.along_training.")
    return notices


def _study_folder(sweep: Sweep) -> Path:
    """`out`, or else a folder named after the experiment, or after the data and the model."""
    first = sweep.configs[0]
    if first.out is not None:
        return Path(first.out).expanduser()
    settings = digest(sorted({settings_digest(config) for config in sweep.configs}), 6)
    scales = scales_of(sweep.configs)
    if not scales:
        return OUTPUTS / f"{first.data.name}-{first.model['name']}-{settings}"
    name = "+".join(scales) + "".join(f"-{s}" for s in set(scales.values()) - {"quick"})
    training = (*TRAINING_KEYS, "task", "stand_in")
    changed = any(key.partition(".")[0] in training and key != "data.root" for key in sweep.typed)
    return OUTPUTS / (f"{name}-{settings}" if changed else name)
