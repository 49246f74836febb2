"""The jobs that add measures, plugins or seeds to the runs that a study has."""

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...analysis.wording import counted, listed
from ..builders.setup import Setup, choose_device
from ..config.compose import Sweep
from ..config.measures import PROBE_PREFIX, PluginMeasure, resolve_plugins
from ..config.schema import Config, RecordedConfig, flatten
from ..store.job import ALL_SEEDS_PROBE, Job
from ..store.labels import titles_of
from ..store.record import mismatch
from ..store.runs import Run
from ..store.study import StudyIndex
from ..support.errors import UserError
from .identity import ids_by_seeds, source_id
from .plan import Plan, Planner, probes_of, with_probe_keys

_RECORDED = (
    "It comes from a Recorder, and only your loop can build its model and data. Run the loop again "
    "with the Recorder's measures, plugins or seed: its results join the run. `gapscope report` "
    "takes analysis. keys."
)
_CHANGED = (
    "Its data or code has changed since it was trained. Restore that, or repeat its command to "
    "train it anew."
)


def plan_extension(study: StudyIndex, sweep: Sweep, command: str) -> Plan:
    """`sweep` has the command's one config. A run that cannot be extended is named and left."""
    (given,), typed = sweep.configs, sweep.typed
    if given.launcher.name == "local" and "device" in typed:
        choose_device(given.device)
    planner = Planner(study.folder.path, given.store, typed, command)
    resolve_plugins(given.plugins)
    values = flatten(asdict(given.probes), "probes.")
    keys = {k: v for k, v in values.items() if any(f"{k}.".startswith(f"{t}.") for t in typed)}
    left: dict[str, list[str]] = {}
    notices: Counter[str] = Counter()
    for run, title in zip(study.runs, titles_of(study.labels), strict=True):
        if swept := keys.keys() & run.view.keys():
            raise UserError(
                f"The study's runs differ in {swept.pop()}, so extend cannot set it for all. Give "
                "the new value to `gapscope run`."
            )
        modules, unusable = _plugin_modules(run, given.plugins)
        notices.update(unusable)
        try:
            setup = _setup(planner, run, _config(run, given, typed, modules))
        except UserError as error:
            left.setdefault(str(error), []).append(title)
            continue
        _add(planner, run, setup, given, typed, keys)
    plan = planner.plan()
    reasons = [f"Not extended: {listed(runs, 3)}. {why}" for why, runs in left.items()]
    if not plan.jobs:
        raise UserError(" ".join(reasons))
    enough = sum(len(run.seeds) > given.seeds for run in study.runs)
    if enough and "seeds" in typed and "first_seed" not in typed:
        reasons.append(
            f"seeds={given.seeds} is the total to reach. It is already exceeded in "
            f"{counted(enough, 'run')}, and no seed is removed."
        )
    return replace(plan, notices={**notices, **plan.notices} | dict.fromkeys(reasons, plan.runs))


def _plugin_modules(run: Run, added: list[str]) -> tuple[list[str], list[str]]:
    """The modules of the run's plugins and of the `added` ones, and why any is left out."""
    modules, notices = [], []
    for module in dict.fromkeys(PluginMeasure.parse(entry).module for entry in run.config.plugins):
        try:
            if module not in added:
                resolve_plugins([module])
                modules.append(module)
        except UserError as error:
            notices.append(f"The plugin {module} keeps its values and gets no new ones. {error}")
    return modules + added, notices


def _config(run: Run, given: Config, typed: Collection[str], plugins: list[str]) -> Config:
    """The run's config, with what is added and with the places and the launcher of today.

    A run that was kept to the CPU stays there. One that asked for a GPU need not find one now.
    """
    config, data = run.config, run.config.data
    if isinstance(config, RecordedConfig):
        raise UserError(_RECORDED)
    if "data.root" in typed or not Path(data.root or "").is_dir():
        data = replace(data, root=given.data.root)
    if "data.path" in typed and data.path:
        data = replace(data, path=given.data.path)
    added = given.measures if "measures" in typed else []
    return replace(
        config,
        data=data,
        measures=list(dict.fromkeys([*config.measures, *added])),
        plugins=plugins,
        launcher=given.launcher,
        device="cpu" if config.device == "cpu" and "device" not in typed else given.device,
        store=given.store if "store" in typed else config.store,
    )


def _setup(planner: Planner, run: Run, config: Config) -> Setup:
    """Raises a `UserError` unless the run's data and code are still the same."""
    setup, job = planner.setup_of(config), run.jobs[0]
    same = ids_by_seeds(setup.config)(job.config.seed_numbers) == source_id(job.id)
    if not same or mismatch(setup.fingerprints, job.fingerprints):
        raise UserError(_CHANGED)
    return setup


def _add(
    planner: Planner,
    run: Run,
    setup: Setup,
    given: Config,
    typed: Collection[str],
    keys: dict[str, Any],
) -> None:
    """`keys` are the `probes.` keys that the command sets."""
    seeds = set(run.seeds)
    if "seeds" in typed or "first_seed" in typed:
        first = given.first_seed if "first_seed" in typed else run.seeds[0]
        seeds.update(range(first, first + (given.seeds if "seeds" in typed else len(run.seeds))))
    before, setup = setup, replace(setup, config=with_probe_keys(setup.config, keys))
    # With new seeds, or with nothing named, all that the run asks for is brought up to date.
    named = None
    if len(seeds) == len(run.seeds) and (keys or "measures" in typed or "plugins" in typed):
        only = replace(
            setup.config,
            measures=given.measures if "measures" in typed else [],
            plugins=resolve_plugins(given.plugins),
        )
        earlier = {probe.key for probe in probes_of(before)}
        changed = {probe.name for probe in probes_of(setup) if probe.key not in earlier}
        named = changed, {probe.name for probe in probes_of(replace(setup, config=only))}
    asked = run.merged.asked, run.merged.asked_setting
    planner.add(setup, run.view, seeds, seeds, asked, keys, partial(_adjusted, run, named))


def _adjusted(run: Run, named: tuple[set[str], set[str]] | None, job: Job) -> Job:
    """The job with only the work that the command names, if it names some.

    `named` has the probes whose settings it changes, and those of the measures that it adds. Other
    outputs stay as they are, even those of an earlier release.
    """
    earlier = next((each for each in run.jobs if each.id == job.id and each.is_trained()), None)
    if named is None or earlier is None:
        return job
    (changed, added), probes = named, {}
    for name, key in job.probes.items():
        is_new = name in changed or (name in added and name.startswith(PROBE_PREFIX))
        if not is_new and name in earlier.probes and earlier.output(name).exists():
            current = name in added and job.folder.probe(key).exists()
            renewed = name == ALL_SEEDS_PROBE and name in added
            probes[name] = key if current or renewed else earlier.output(name).stem
        elif is_new or name in added or name in earlier.probes:
            probes[name] = key
    return replace(job, probes=probes)
