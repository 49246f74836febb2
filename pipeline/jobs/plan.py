"""From a sweep's configs to checked jobs, before anything is trained."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch

from ...analysis.families import ProbeSettings
from ...analysis.results import join_notes
from ...analysis.wording import seeds_named
from ..builders.model import describe, is_custom, model_name, with_sizes
from ..builders.setup import Setup, Surveys, choose_device
from ..config.checks import check_config, check_resamples, check_sizes
from ..config.compose import Sweep
from ..config.measures import families_of, resolve_plugins
from ..config.schema import (
    FULL_BATCH,
    USER_DATA,
    Config,
    absolute,
    differing,
    flatten,
    from_dict,
)
from ..data import loading
from ..probes import probe_class
from ..probes.along_training import AlongTraining, StepWeights, along_training
from ..probes.base import Probe
from ..store.job import ALL_SEEDS_PROBE, Job
from ..store.layout import StudyFolder
from ..store.merge import settings_digest
from ..store.runs import training_keys
from ..store.study import open_study
from ..support import importing
from ..support.errors import UserError
from ..support.files import digest
from .destination import study_folder
from .identity import source_id, versions_of, with_stored_loss
from .limits import check_free_disk, check_model_size, check_run_size, disk_to_add
from .seeds import Holdings, comparing_part


@dataclass(frozen=True)
class Plan:
    """`notices` are what the user is told at launch, each with its number among the `runs`."""

    out: Path
    jobs: list[Job]
    notices: dict[str, int]
    runs: int


def plan_sweep(sweep: Sweep, command: str = "") -> Plan:
    """Check every config, fetch its data, and name its records and its probes' outputs."""
    _check_sweep(sweep)
    out = study_folder(sweep)
    planner = Planner(out, sweep.configs[0].store, sweep.typed, command)
    by_config = [flatten(asdict(config.probes), "probes.") for config in sweep.configs]
    swept = differing(by_config)
    # A sweep over seeds asks for one run several times.
    requests, together = [], defaultdict[str, set[int]](set)
    for config, settings in zip(sweep.configs, by_config, strict=True):
        view = {key: settings[key] for key in swept}
        if config.optimizer.name == "sgd":
            view["optimizer.noise_var"] = config.optimizer.noise_var
        seeds = together[digest([training_keys(config), view])]
        seeds.update(config.seed_numbers)
        requests.append((config, view, seeds))
    for config, view, seeds in requests:
        planner.add(planner.setup_of(config), view, set(config.seed_numbers), seeds, _asked(config))
    return planner.plan()


class Planner:
    """Turns a command's runs into jobs, one for each record that holds some of their seeds.

    `typed` has the keys on the command line.
    """

    def __init__(self, out: Path, store: str, typed: Collection[str], command: str) -> None:
        loading.refresh(call_again=True)
        importing.refresh()
        known = open_study(out, hints=[store]).jobs if StudyFolder(out).index.exists() else []
        self._holdings = Holdings(known, follows_stores="store" not in typed)
        self._out, self._typed, self._mark = out, typed, digest(command)
        self._surveys: Surveys = {}
        self._jobs: dict[tuple[str, str], Job] = {}
        self._notices: Counter[str] = Counter()
        self._sizes = defaultdict[str, set[int]](set)  # of the models, by their description
        self._disk: dict[str, dict[str, int]] = {}  # by store, each record's bytes to add
        self._runs = 0

    def plan(self) -> Plan:
        for store, sizes in self._disk.items():
            check_free_disk(store, sum(sizes.values()))
        for job in list(self._jobs.values())[:1]:  # a command has one analysis
            networks = sum(len(each.seeds) for each in self._jobs.values())
            check_resamples(job.config.analysis.bootstrap, networks)
        notices = {
            with_sizes(text, self._sizes[text]) if text in self._sizes else text: count
            for text, count in self._notices.items()
        }
        return Plan(self._out, list(self._jobs.values()), notices, self._runs)

    def setup_of(self, config: Config) -> Setup:
        setup = _checked_setup(replace(config, compared_seeds=[]), self._surveys)
        if (loss := config.train.loss) != setup.config.train.loss:
            # The study may have other seeds under this name of the loss: see `with_stored_loss`.
            train = replace(setup.config.train, loss=loss)
            spelled = replace(setup, config=replace(setup.config, train=train))
            return spelled if self._holdings.jobs_like(spelled) else setup
        return setup

    def add(
        self,
        setup: Setup,
        view: dict[str, Any],
        seeds: set[int],
        together: Collection[int],
        asked: tuple[str, str],
        keys: Mapping[str, Any] | None = None,
        adjust: Callable[[Job], Job] = lambda job: job,
    ) -> None:
        """Ask for `seeds`, while the command as a whole asks for `together`.

        `asked` has `Job.asked` and `Job.asked_setting`. `keys` are the `probes.` keys that
        `gapscope extend` sets, and `adjust` has the last word on each job.
        """
        jobs = [job for job in self._holdings.jobs_like(setup) if job.view == view]
        extended = self._extended(jobs) | dict(keys or {})
        # An unfinished record of some of these seeds is either taken up or given up.
        known = [job for job in jobs if seeds.isdisjoint(job.seeds) or job.is_trained()]
        all_seeds = sorted({*together, *(seed for job in known for seed in job.seeds)})
        if extended or len(all_seeds) != setup.config.seeds:
            config = replace(with_probe_keys(setup.config, extended), seeds=len(all_seeds))
            setup = replace(setup, config=config)
        wanted = probes_of(setup)
        by_seed = {probe.key: probe for probe in wanted if probe.name != ALL_SEEDS_PROBE}
        parts, host = self._holdings.divide(setup, seeds, by_seed), None
        if len(by_seed) < len(wanted):
            watching = [key for key, probe in by_seed.items() if probe.phase() is None]
            host = comparing_part(parts, all_seeds, known, watching)
        jobs, notices = [], _notices(setup, wanted)
        if is_custom(setup.config):
            self._sizes[describe(model_name(setup.config), setup.network)].add(setup.traits.size)
        for part in parts:
            hosts = host is not None and host.id == part.id
            own = host.setup if host is not None and hosts else part.setup
            probes = [
                probe if own is setup else probe_class(probe.name)(own)
                for probe in wanted
                if hosts or probe.name != ALL_SEEDS_PROBE
            ]
            check_run_size(own, probes)
            job = Job(
                part.id,
                own.config,
                own.facts,
                {probe.name: probe.key for probe in probes},
                view,
                asked[0],
                versions=versions_of(own.config, own.fingerprints),
                fingerprints=own.fingerprints,
                taken=part.taken,
                asked_setting=asked[1],
                extended=extended,
            )
            jobs.append(job := adjust(job))
            sizes = self._disk.setdefault(job.config.store, {})
            probes = [probe for probe in probes if probe.name in job.probes]
            sizes[job.id] = max(sizes.get(job.id, 0), disk_to_add(job, probes))
            notices += _record_notices(own, job, probes, len(parts) > 1)
        if any(job.key not in self._jobs for job in jobs):
            self._runs += 1
            self._notices.update(dict.fromkeys([*_reuse_notices(jobs, all_seeds), *notices], 1))
        for job in jobs:
            earlier = self._jobs.get(job.key)
            self._jobs[job.key] = job.with_earlier(earlier) if earlier else job
            self._holdings.add(job)

    def _extended(self, known: list[Job]) -> dict[str, Any]:
        """The keys that `gapscope extend` set. Only a new command that gives one overrules it."""
        repeated = any(self._mark in job.commands for job in known)
        keys = {key: value for job in known for key, value in job.extended.items()}
        return {key: value for key, value in keys.items() if repeated or key not in self._typed}


def with_probe_keys(config: Config, keys: Mapping[str, Any]) -> Config:
    """The config with other values of some dotted `probes.` keys."""
    values = {"probes": asdict(config.probes)}
    for key, value in keys.items():
        *groups, name = key.split(".")
        reduce(getitem, groups, values)[name] = value
    return replace(config, probes=from_dict(ProbeSettings, values["probes"]))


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


def _asked(config: Config) -> tuple[str, str]:
    """Hashes of the training keys as they were given: `Job.asked` and `Job.asked_setting`."""
    path = config.data.path and str(absolute(config.data.path))
    config = replace(config, data=replace(config.data, path=path))
    return settings_digest(config), digest(training_keys(config))


def _notices(setup: Setup, probes: list[Probe]) -> list[str]:
    notices = []
    if setup.config.data.name in USER_DATA:
        notices.append(f"Data: {setup.dataset.description}")
    if is_custom(setup.config):
        notices.append(describe(model_name(setup.config), setup.network))
    if setup.custom_optimizer is not None:
        notices.append(setup.rehearse_optimizer())
    of_probes = {probe.name: reason for probe in probes if (reason := probe.obstacle())}
    return notices + obstacle_notices(setup, of_probes)


def _reuse_notices(jobs: list[Job], all_seeds: list[int]) -> list[str]:
    """Which seeds are trained, if those are not simply the run's."""
    asked = {seed for job in jobs for seed in job.seeds}
    new = {seed for job in jobs if not job.is_trained() for seed in job.seeds}
    notices = []
    if new and new != asked:
        notices.append(f"The store has {seeds_named(asked - new)}. New: {seeds_named(new)}.")
    if (count := sum(not job.is_trained() for job in jobs)) > 1:
        notices.append(f"Training is split over {count} jobs.")
    if len(asked) < len(all_seeds):
        notices.append(f"With the run's other seeds, its rows will hold {seeds_named(all_seeds)}.")
    return notices


def _record_notices(setup: Setup, job: Job, probes: list[Probe], one_of_several: bool) -> list[str]:
    """What is trained although it might seem to be there."""
    notices, missing = [], job.missing_probes()
    training = (
        f"Training of {seeds_named(job.config.seed_numbers)}" if one_of_several else "Training"
    )
    others = set(job.config.compared_seeds).difference(job.config.seed_numbers)
    if others and ALL_SEEDS_PROBE in missing:
        notices.append(
            f"The family kernel needs all seeds at once, so {seeds_named(others)} will be replayed "
            f"beside {seeds_named(job.config.seed_numbers)}, without their probes and twins. With "
            "probes.seed_distances.replay=false it takes only seeds that train together."
        )
    if job.id != source_id(job.id) and not job.folder.path.exists():
        notices.append(
            "The store's run with these keys is not known to be that of the model and loss as "
            "they are built now, so a new one is trained."
        )
    if job.is_trained():
        if missing and not job.folder.final.exists():
            notices.append(f"{training} will be replayed, since the record's weights are gone.")
        elif watching := [p.name for p in probes if p.name in missing and p.phase() is None]:
            notices.append(
                f"{training} will be replayed, for probes that watch it: {', '.join(watching)}."
            )
        elif StepWeights(setup, job.folder).lacks_files() and any(
            isinstance(probe, AlongTraining) and probe.name in missing for probe in probes
        ):
            notices.append(
                f"{training} will be replayed, for the weights of probes.along_training."
            )
    return notices
