"""Checks of a config that need neither the data nor the model.

`check_fields` enforces the range or the choices that each field declares in its annotation (see
`analysis/ranges.py`). The functions after it add the rules that involve several keys.
"""

import re
import shutil
import sys
from collections.abc import Collection
from dataclasses import is_dataclass
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ...analysis.families import NAMES
from ...analysis.ranges import Examples, OneOf, Range
from ..support.errors import UserError, nearest
from .measures import MAIN, needs_this_process
from .sbatch import RESERVED_OPTIONS, job_memory, lacks_gpu, replacing_entry
from .schema import (
    AUGMENTATIONS,
    DATA_THAT_TAKES,
    FULL_BATCH,
    OPTIMIZERS_THAT_TAKE,
    USER_FILES,
    Config,
    DataConfig,
    LauncherConfig,
    OptimizerConfig,
)

_LOCAL_KEYS = ("name", "dry_run", "checkpoint_seconds", "seeds_per_job", "workers", "wait")
_LEAST_JOB_MEMORY = 10**8
_SLURM_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel")
# The ranking holds a weight for each resample of each network.
MAX_RESAMPLED = 500_000_000
_annotations = cache(partial(get_type_hints, include_extras=True))


def check_fields(settings: Any, prefix: str = "") -> None:
    """Check each field of a dataclass, and of those inside it. `prefix` goes before their keys."""
    schema: type = type(settings)
    for name, annotation in _annotations(schema).items():
        value = getattr(settings, name)
        if is_dataclass(value):
            check_fields(value, f"{prefix}{name}.")
        else:
            check_value(f"{prefix}{name}", value, annotation)


def check_value(key: str, value: Any, annotation: Any) -> None:
    """Raise an error unless `value` is in the `Range` or `OneOf` of `annotation`, if it has one."""
    kind, allowed, optional = declaration(annotation)
    if value is None and optional:
        return
    if isinstance(allowed, OneOf) and value not in allowed.accepted:
        raise UserError(f"{key} cannot be '{value}'. {nearest(str(value), allowed.names)}")
    if isinstance(allowed, Range):
        number: Any = Integral if kind is int else Real
        if isinstance(value, bool) or not isinstance(value, number) or value not in allowed:
            shown = repr(value) if isinstance(value, str) else value
            noun = "whole number" if kind is int else "number"
            raise UserError(f"{key}={shown} is out of range. Set {key} to a {noun} {allowed}.")


@cache
def declaration(annotation: Any) -> tuple[Any, Range | OneOf | None, bool]:
    """An annotation's plain type, the values that it allows, and whether it allows None too."""
    optional = type(None) in get_args(annotation)
    if optional:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is not Annotated:
        return annotation, None, optional
    kind, allowed = get_args(annotation)
    return kind, allowed, optional


def check_config(config: Config) -> None:
    """Raise an error for the first value that is out of range, or that does not fit another."""
    check_fields(config)
    target = str(config.model.get("_target_"))
    if config.model["name"] != "custom" or target.startswith("gapscope.models."):
        # An MLP of depth 0 is a linear model, but a NiN or a transformer needs a block.
        least_depth = 1 if target.endswith((".NiN", ".Transformer")) else 0
        wide = Range(1, 100_000)
        sizes = {"width": wide, "depth": Range(least_depth, 1_000), "heads": wide}
        for key, allowed in sizes.items():
            if key in config.model:
                check_value(f"model.{key}", config.model[key], Annotated[int, allowed])
        _check_dropout(config.model)
    _check_augment(config.train.augment)
    if config.launcher.name == "slurm" and config.device == "cuda" and lacks_gpu(config.launcher):
        raise UserError(
            "device=cuda needs a GPU, and with launcher.gpus=0 the job asks for none. Remove one "
            "of the two. If your partition hands out GPUs unasked, use device=auto."
        )
    if config.launcher.name == "slurm" and needs_this_process(config):
        raise UserError(
            f"plugins=[{MAIN}] names measures of this notebook or script, which a SLURM job cannot "
            "import. Move them to a file and name that, or add them to the finished runs with "
            "launcher=local, which retrains nothing."
        )
    for name in config.measures:
        if name not in NAMES:
            raise UserError(f"There is no family of measures '{name}'. {nearest(name, NAMES)}")
    if config.train.batch_size != FULL_BATCH:
        try:
            check_value("train.batch_size", config.train.batch_size, Examples)
        except UserError as error:
            raise UserError(f"{error} For gradient descent, set it to {FULL_BATCH}.") from None
    _check_optimizer(config.optimizer)


def _check_dropout(model: dict[str, Any]) -> None:
    rate = model.get("dropout", 0.0)
    check_value("model.dropout", rate, Annotated[float, Range(0, below=1)])
    if rate and model.get("depth") == 0:
        raise UserError(
            "model.dropout acts on hidden layers, and model.depth=0 has none. Remove it, or raise "
            "model.depth."
        )


def _check_augment(names: list[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not (name in AUGMENTATIONS or "." in name):
            raise UserError(
                f"There is no train.augment '{name}'. {nearest(str(name), AUGMENTATIONS)} A "
                "function of your own is named with its module, as in my_augment.cutout."
            )
        if names.count(name) > 1:
            raise UserError(f"train.augment lists {name} twice. List it once.")
    if len(own := [name for name in names if name not in AUGMENTATIONS]) > 1:
        raise UserError(
            f"train.augment takes one function of your own, and lists {' and '.join(own)}. Name "
            "one that calls the others."
        )


def _check_optimizer(config: OptimizerConfig) -> None:
    defaults = OptimizerConfig()
    for key, names in OPTIMIZERS_THAT_TAKE.items():
        if config.name not in names and getattr(config, key) != getattr(defaults, key):
            raise UserError(
                f"optimizer.{key} does not apply to {config.name}. Remove it, or use "
                f"{' or '.join(f'optimizer={name}' for name in names)}."
            )
    if config.name == "custom" and not config._target_:
        raise UserError(
            "optimizer=custom needs the optimizer's class. Add optimizer._target_=torch.optim.Muon "
            "for one of torch's, or optimizer._target_=my_optim.Lars for Lars in my_optim.py."
        )
    if config.nesterov and not config.momentum:
        raise UserError("optimizer.nesterov needs a momentum. Add optimizer.momentum=0.9.")
    if len(config.betas) != 2:
        raise UserError("optimizer.betas takes two numbers, as in 'optimizer.betas=[0.9,0.999]'.")
    for place, beta in enumerate(config.betas):
        check_value(f"optimizer.betas[{place}]", beta, Annotated[float, Range(0, below=1)])


def check_data(config: DataConfig) -> None:
    check_fields(config, "data.")
    defaults = DataConfig()
    for key, names in DATA_THAT_TAKES.items():
        if config.name not in names and getattr(config, key) != getattr(defaults, key):
            raise UserError(
                f"data.{key} does not apply to data={config.name}. Remove it, or choose data that "
                f"takes it: {', '.join(f'data={name}' for name in names)}."
            )
    if config.name == "custom" and not config._target_:
        raise UserError(
            "data=custom needs a function that returns a Dataset. Add data._target_=my_data.load "
            "for the function load in the file my_data.py."
        )
    if config.name in USER_FILES and not config.path:
        what = "FOLDER" if config.name == "folder" else "FILE"
        raise UserError(f"data={config.name} reads your own data. Add data.path={what}.")


def check_sizes(config: Config, pool: int) -> None:
    """The checks that need `data.n_train` resolved, and the size of the data's pool."""
    size, batch = config.data.n_train, config.train.batch_size
    assert size is not None
    if batch > size:
        other = ", or raise data.n_train" if size < pool else ""
        raise UserError(
            f"train.batch_size={batch} is larger than the training set of {size:,} examples. Set "
            f"train.batch_size to at most {size}{other}."
        )
    if config.train.supersample and 2 * size > pool:
        raise UserError(
            f"train.supersample needs 2 × data.n_train = {2 * size:,} examples, and the pool has "
            f"{pool:,}. Set data.n_train to at most {pool // 2}."
        )


def check_resamples(bootstrap: int, networks: int) -> None:
    """`networks` counts the seeds of all runs."""
    if bootstrap * networks > MAX_RESAMPLED:
        raise UserError(
            f"analysis.bootstrap={bootstrap} resamples of {networks:,} networks would not fit in "
            f"memory. Set analysis.bootstrap to at most {MAX_RESAMPLED // networks}."
        )


def check_launcher(launcher: LauncherConfig, typed: Collection[str]) -> None:
    """`typed` are the keys on the command line. Only they are refused for the wrong launcher."""
    if sys.platform == "win32":  # it lacks the signals and inherited pipes of both launchers
        raise UserError(
            "gapscope cannot launch runs on Windows itself, so install it in WSL 2 "
            "(`wsl --install`) and repeat the command there."
        )
    check_fields(launcher, "launcher.")
    keys = [key.split(".")[1] for key in typed if key.startswith("launcher.")]
    if launcher.name == "slurm":
        _check_slurm(launcher, keys)
        _check_resources(launcher, typed)
    elif for_slurm := [key for key in keys if key not in _LOCAL_KEYS]:
        raise UserError(
            f"launcher.{for_slurm[0]} is for SLURM, but this command would run on this machine. "
            "Add launcher=slurm, or remove the key."
        )


def check_cluster_path(out: Path) -> None:
    if found := re.search(r"%[jtaA]|[\\\n]", str(out.resolve())):
        raise UserError(
            f"The study's path {out.resolve()} contains {found[0]!r}, which SLURM would read as "
            "a pattern. Choose another folder with out=PATH."
        )


def _check_resources(launcher: LauncherConfig, typed: Collection[str]) -> None:
    for key in typed:
        entry = replacing_entry(launcher, key.removeprefix("launcher."))
        if entry and not {"launcher.sbatch", f"launcher.sbatch.{entry}"} & {*typed}:
            raise UserError(
                f"{key} would be overruled by launcher.sbatch.{entry}, which a config file sets. "
                "Set that entry instead, or remove it from the file."
            )
    if (memory := job_memory(launcher)) < _LEAST_JOB_MEMORY:
        raise UserError(
            f"launcher.sbatch gives a job {memory / 2**20:g} MB of memory, in which Python cannot "
            "start. SLURM reads a number without a unit as MB, so write gigabytes as in 4G."
        )


def _check_slurm(launcher: LauncherConfig, typed: list[str]) -> None:
    if "workers" in typed:
        raise UserError(
            "launcher.workers is for the local pool. To limit how many SLURM jobs run at once, "
            "use launcher.parallelism."
        )
    names = ("partition", "account", "qos", "constraint", "gpu_type")
    values = {name: getattr(launcher, name) for name in names}
    for group in ("sbatch", "analysis_sbatch"):
        for key, value in getattr(launcher, group).items():
            if not re.fullmatch(r"[a-z][a-z0-9_-]+", key):
                raise UserError(
                    f"launcher.{group} has the key '{key}'. Use the long name of an sbatch option "
                    f"without its leading dashes, as in launcher.{group}.mail-type=END."
                )
            if key.replace("_", "-") in RESERVED_OPTIONS:
                raise UserError(
                    f"launcher.{group}.{key} cannot be set: gapscope needs that option to keep "
                    "track of its jobs. Remove it."
                )
            values[f"{group}.{key}"] = value
    for key, value in values.items():
        if isinstance(value, list | dict) or not str(value).isprintable():
            raise UserError(
                f"launcher.{key} is {value!r}, but an sbatch option takes one line of text. Give "
                "several values as one quoted text, with commas between them."
            )
    missing = [name for name in _SLURM_COMMANDS if shutil.which(name) is None]
    if missing and not launcher.dry_run:
        raise UserError(
            f"launcher=slurm needs the {missing[0]} command, which is not on the PATH. Run this on "
            "the cluster's login node, or add launcher.dry_run=true to see what would be submitted."
        )
