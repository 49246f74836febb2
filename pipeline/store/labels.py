"""The leading columns of a study's tables, which tell its runs apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from ...analysis.families import FAMILIES
from ...analysis.key_values import BASE_RUN, changed_keys, setting
from ...analysis.wording import seeds_named
from ..config.schema import (
    OPTIMIZERS_THAT_TAKE,
    Config,
    RecordedConfig,
    differing,
    flatten,
    loss_name,
    shortest_loss_name,
)
from .job import Job
from .runs import Run, runs_of, unknown_versions

# Keys that the columns `data`, `model` and `optimizer` stand for, or that change no number.
_UNSHOWN = {"data.name", "model.name", "optimizer.name", "data.root"}
# Keys that act on the examples after they are read, and so leave the data's version alone.
_AFTER_READING = {"data.n_train", "data.n_test", "data.label_noise", "data.standardize"}
# For each version of the user's code, the key that names that code.
_CODE_KEYS = {
    "model.version": "model._target_",
    "optimizer.version": "optimizer._target_",
    "train.loss.version": "train.loss",
    "train.augment.version": "train.augment",
}


def labels_of(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's name, its groups, the keys that differ, and versions that no key explains."""
    jobs = [run.merged for run in runs]
    settings = [_shown_settings(job) for job in jobs]
    keys = differing(settings)
    if all(job.config.train.batch_size == job.config.data.n_train for job in jobs):
        keys = [key for key in keys if key != "train.batch_size"]  # it is full, whatever the size
    found = [job.versions or unknown_versions(job) for job in jobs]
    names = dict.fromkeys(name for versions in found for name in versions)
    versions = {n: column for n in names if (column := _versions(n, jobs, settings, found))}
    seen: Counter[str] = Counter()
    labels = []
    for place, (job, shown) in enumerate(zip(jobs, settings, strict=True)):
        seen[job.id] += 1
        config = job.config
        label = {
            "run": job.id if seen[job.id] == 1 else f"{job.id}-{seen[job.id]}",
            "data": config.data.name,
            "model": config.model["name"],
            "optimizer": config.optimizer.name,
        }
        if not isinstance(config, RecordedConfig):
            shown["train.loss"] = loss_name(config)  # beside another loss, `auto` would say little
        label |= {key: shown.get(key) for key in keys}
        labels.append(label | {name: column[place] for name, column in versions.items()})
    return labels


def all_settings(runs: Sequence[Run], labels: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Every key of each run that describes its training or what is measured, swept or not."""
    found = []
    for run, label in zip(runs, labels, strict=True):
        config = run.config
        probes = {
            name: vars(each) if is_dataclass(each) else each
            for name, each in vars(config.probes).items()
        }
        measured = {
            "seeds": len(run.seeds),
            "first_seed": run.seeds[0],
            "measures": config.measures,
        }
        measured |= {"plugins": config.plugins} | flatten(probes, "probes.")
        keys = {key: label[key] for key in ("run", "data", "model", "optimizer")}
        keys |= training_settings(config) | measured | _shown_settings(run.merged) | label
        found.append({k: str(v) if isinstance(v, list) else v for k, v in keys.items()})
    return found


def titles_of(labels: Sequence[dict[str, Any]]) -> list[str]:
    """Each run's name for a message, such as `r1a2b3 (optimizer.lr=0.1, model.width=64)`."""
    pairs = zip(labels, _told_apart(labels), strict=True)
    return [f"{label['run']} ({settings})" for label, settings in pairs]


def job_titles(jobs: Sequence[Job]) -> dict[tuple[str, str], str]:
    """By `Job.key`, each job's `title`, or else its run's, with its seeds if it has only some."""
    runs, titles = runs_of(jobs), {}
    labels = labels_of(runs)
    for run, label, settings in zip(runs, labels, _told_apart(labels), strict=True):
        for job in run.jobs:
            seeds = f"; {seeds_named(job.seeds)}" if len(run.jobs) > 1 else ""
            titles[job.key] = job.title or f"{label['run']} ({settings}{seeds})"
    return titles


def _told_apart(labels: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that tell each run from the others, or else its data, model and optimizer.

    In a one-at-a-time sweep that is the one key that the run changes.
    """
    keys = [key for key in differing(labels) if key != "run"] or ["data", "model", "optimizer"]
    columns = {key: [each[key] for each in labels] for key in keys}
    if len(labels) > 1 and (changed := changed_keys(columns)):
        pairs = zip(changed, labels, strict=True)
        return [f"{key}={setting(each[key])}" if key else BASE_RUN for key, each in pairs]
    return [
        ", ".join(f"{key}={setting(each[key])}" for key in keys if each[key] is not None)
        for each in labels
    ]


def training_settings(config: Config) -> dict[str, Any]:
    groups = {"data": config.data.as_typed(), "model": config.model}
    return flatten(groups | {"optimizer": config.optimizer.as_typed(), "train": vars(config.train)})


def _source_of(name: str, config: Config) -> str:
    """The keys that say which data or code has the version `name`."""
    settings = training_settings(config)
    if name in _CODE_KEYS:
        return str(settings.get(_CODE_KEYS[name]))
    unrelated = {*_AFTER_READING, "data.root"}
    return repr({k: v for k, v in settings.items() if k.startswith("data.") and k not in unrelated})


def _versions(
    name: str,
    jobs: Sequence[Job],
    settings: Sequence[dict[str, Any]],
    versions: Sequence[dict[str, str]],
) -> list[str | None] | None:
    """The column of a version, or None if the other columns explain how it differs.

    A version is `SOURCE` or `SOURCE-BUILT`. The second part is a hash of what the code builds,
    which also changes with the model's keys, its initial weights and the data. So it is shown only
    if it differs between runs that agree in all those: a sweep over the width gets no such column.
    """
    sources: dict[str, set[str]] = {}
    builds: dict[str, set[str]] = {}
    for job, shown, found in zip(jobs, settings, versions, strict=True):
        if name in found:
            source, _, built = found[name].partition("-")
            sources.setdefault(_source_of(name, job.config), set()).add(source)
            model = {key: value for key, value in shown.items() if key.startswith("model.")}
            data = _source_of("data.version", job.config), found.get("data.version")
            model["shared_init"] = job.config.train.shared_init
            if name == "train.augment.version":  # it is tried on the run's own batches
                model |= {key: shown[key] for key in ("train.batch_size", "data.standardize")}
            inputs = repr([source, _source_of(name, job.config), model, data])
            builds.setdefault(inputs, set()).update({built} - {""})
    column = [found.get(name) for found in versions]
    if any(len(each) > 1 for each in builds.values()):
        return column
    if any(len(each) > 1 for each in sources.values()):
        return [version and version.partition("-")[0] for version in column]
    return None


def _shown_settings(job: Job) -> dict[str, Any]:
    settings = training_settings(job.config) | job.view
    for family in FAMILIES:
        settings |= family.columns(job.facts, job.probes)
    if job.config.model["name"] != "custom":
        del settings["model._target_"]
        if not isinstance(job.config, RecordedConfig):
            settings["model.dropout"] = float(settings.get("model.dropout", 0))
    settings["train.loss"] = shortest_loss_name(job.config)
    settings["train.augment"] = "+".join(job.config.train.augment) or "none"
    # A key that only other optimizers take has no value here. Momentum has one: 0.
    for key, names in OPTIMIZERS_THAT_TAKE.items():
        if key != "momentum" and job.config.optimizer.name not in (*names, "custom"):
            settings.pop(f"optimizer.{key}", None)
    return {
        key: str(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if key not in _UNSHOWN
    }
