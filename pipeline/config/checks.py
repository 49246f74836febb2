"""MERGED: write this module's docstring."""

import math
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...analysis import families
from ...analysis.families import AnalysisSettings
from ..support.errors import UserError, nearest
from .schema import BUILT_IN, OWN, Config, DataConfig, LauncherConfig, flatten

# MERGED: Checks of a config's values that need neither the data nor the model.

MAX_SEEDS = 10_000

Rule = tuple[Callable[[Any], bool], str]


def _whole(least: int, most: float = math.inf) -> Rule:
    text = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    return lambda value: type(value) is int and least <= value <= most, f"a whole number {text}"


_POSITIVE: Rule = (lambda value: 0 < value < math.inf), "a number above 0"
_NOT_NEGATIVE: Rule = (lambda value: 0 <= value < math.inf), "a number of at least 0"
_FRACTION: Rule = (lambda value: 0 < value < 1), "a number between 0 and 1"

_RULES: dict[str, Rule] = {
    "seeds": _whole(1, MAX_SEEDS),
    "first_seed": _whole(0, 2**31),
    "optimizer.lr": _POSITIVE,
    "optimizer.noise_var": _POSITIVE,
    "optimizer.warmup": _NOT_NEGATIVE,
    "optimizer.weight_decay": _NOT_NEGATIVE,
    "optimizer.momentum": ((lambda value: 0 <= value < 1), "at least 0 and below 1"),
    "train.batch_size": _whole(1),
    "train.epochs": _whole(1, 10_000_000),
    "train.stop_loss": _POSITIVE,
    "train.supersample_seeds": _whole(2),
    "analysis.kernel_percentile": ((lambda value: 0 < value <= 100), "above 0 and at most 100"),
    "analysis.renyi_order": _POSITIVE,
    "analysis.shuffles": _whole(100, 100_000),
    "analysis.zeta": _POSITIVE,
    "analysis.beta": _NOT_NEGATIVE,
    "analysis.tau": _FRACTION,
    "analysis.delta": _FRACTION,
    "analysis.margin_level": _FRACTION,
    "analysis.lifetime_power": _POSITIVE,
    "analysis.bootstrap": _whole(0, 100_000),
    "probes.covariance.exact_up_to": _whole(0, 20_000),
}
_BUILT_IN_MODEL_RULES = {"model.width": _whole(1, 100_000), "model.depth": _whole(0, 1_000)}
_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "optimizer.name": ("sgd", "sgld", "adam", "adamw"),
    "optimizer.schedule": ("constant", "cosine", "step"),
    "train.sampling": ("shuffle", "iid"),
    "analysis.published_widths": ("synthetic", "mnist", "cifar10"),
    "analysis.gap": ("auto", "error_gap", "loss_gap"),
    "analysis.hurst_method": ("whittle", "rescaled_range"),
    "analysis.conv_spectral_norm": ("fft", "reshaped"),
}


def check_values(config: Config) -> None:
    """Raise an error for the first value that is out of range."""
    rules = _RULES | (_BUILT_IN_MODEL_RULES if config.model["name"] != "custom" else {})
    _check(flatten(asdict(config)), rules)
    for name in config.measures:
        if name not in families.NAMES:
            raise UserError(
                f"There is no family of measures '{name}'. {nearest(name, families.NAMES)}"
            )
    optimizer = config.optimizer
    if optimizer.momentum and optimizer.name in ("adam", "adamw"):
        raise UserError(
            f"optimizer.momentum does not apply to {optimizer.name}, which keeps its own averages. "
            "Remove it, or use optimizer=sgd."
        )


def check_analysis(settings: AnalysisSettings) -> None:
    _check(flatten({"analysis": asdict(settings)}), _RULES)


def check_sizes(config: Config, pool: int) -> None:
    """The checks that need `data.n_train` resolved, and the size of the data's pool."""
    size, batch = config.data.n_train, config.train.batch_size
    assert size is not None
    if batch > size:
        raise UserError(
            f"train.batch_size={batch} is larger than the training set of {size:,} examples. Set "
            f"train.batch_size to at most {size}{', or raise data.n_train' * (size < pool)}."
        )
    if config.train.supersample and 2 * size > pool:
        raise UserError(
            f"train.supersample needs 2 × data.n_train = {2 * size:,} examples, and the pool has "
            f"{pool:,}. Set data.n_train to at most {pool // 2}."
        )


def _check(values: dict[str, Any], rules: dict[str, Rule]) -> None:
    for key, value in values.items():
        if value is None and not key.startswith("model."):
            continue
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key} cannot be '{value}'. {nearest(value, _CHOICES[key])}")
        rule = rules.get(key) or _probe_rule(key)
        if rule is not None and not rule[0](value):
            raise UserError(f"{key}={value} is out of range. Set {key} to {rule[1]}.")


def _probe_rule(key: str) -> Rule | None:
    if not key.startswith("probes."):
        return None
    return _FRACTION if key.endswith(".tolerance") else _whole(2, 10_000_000)


# MERGED: Checks of the `data.*` keys that need no data.

MAX_RESIZE = 4096
TABLE_KEYS = (
    *("header", "separator", "decimal", "sheet", "missing"),
    *("target", "drop", "keep", "categorical"),
)
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
DECIMALS = {"point": ".", "comma": ","}

_DEFAULTS = DataConfig()
_APPLIES_TO = {
    "path": OWN,
    "test_fraction": OWN,
    "resize": tuple(name for name in BUILT_IN + OWN if name not in ("synthetic", "table")),
} | dict.fromkeys(TABLE_KEYS, ("table",))
_DATA_CHOICES = {
    "name": BUILT_IN + OWN,
    "task": ("auto", "classification", "regression"),
    "missing": ("fill", "drop", "error"),
    "separator": tuple(SEPARATORS),
    "decimal": tuple(DECIMALS),
}
_SYMBOLS = {"separator": SEPARATORS.values(), "decimal": DECIMALS.values()}


def check_keys(config: DataConfig) -> None:
    for key, choices in _DATA_CHOICES.items():
        value = getattr(config, key)
        if value is not None and value not in choices and value not in _SYMBOLS.get(key, ()):
            raise UserError(f"data.{key}={value} is not known. {nearest(value, choices)}")
    for key, names in _APPLIES_TO.items():
        if config.name not in names and getattr(config, key) != getattr(_DEFAULTS, key):
            raise UserError(
                f"data.{key} does not apply to data={config.name}. Remove it, or choose data that "
                f"takes it: {', '.join(f'data={name}' for name in names)}."
            )
    if config.name in OWN and not config.path:
        what = "FOLDER" if config.name == "folder" else "FILE"
        raise UserError(f"data={config.name} reads your own data. Add data.path={what}.")
    for key in ("n_train", "n_test"):
        value = getattr(config, key)
        if value is not None and value < 1:
            raise UserError(f"data.{key}={value} is a number of examples. Set it to 1 or more.")
    if not 0 <= config.label_noise <= 1:
        raise UserError(
            f"data.label_noise={config.label_noise} is a probability. Set it between 0 and 1."
        )
    if not 0 < config.test_fraction < 1:
        raise UserError(
            f"data.test_fraction={config.test_fraction} is a share of the examples. "
            "Set it above 0 and below 1."
        )
    if config.resize is not None and not 1 <= config.resize <= MAX_RESIZE:
        raise UserError(
            f"data.resize={config.resize} is the side of an image in pixels. "
            f"Set it between 1 and {MAX_RESIZE:,}."
        )


# MERGED: Checks of the `launcher.` keys, made before anything is written.

_NAMES = ("local", "slurm")
_LOCAL_KEYS = ("name", "dry_run", "checkpoint_seconds", "workers", "wait")
_RANGES = {
    "checkpoint_seconds": (0.1, math.inf),
    "workers": (1, 512),
    "gpus": (0, 64),
    "cpus": (1, 4096),
    "mem_gb": (0.1, 100_000),
    "timeout_min": (1, 1_000_000),
    "parallelism": (1, 1_000_000),
    "warning_seconds": (1, 65_535),
    "max_requeues": (0, 1_000_000),
}
# Resuming, `status` and `cancel` rest on these.
_RESERVED = ("array", "job-name", "output", "error", "signal", "wrap", "wait", "clusters")


def check_launcher(launcher: LauncherConfig, typed: Iterable[str]) -> None:
    """`typed` are the command's own keys, as opposed to a site file's."""
    if launcher.name not in _NAMES:
        raise UserError(f"There is no launcher '{launcher.name}'. {nearest(launcher.name, _NAMES)}")
    for key, (least, most) in _RANGES.items():
        value = getattr(launcher, key)
        if value is not None and not least <= value <= most:
            limit = f" and at most {most:,}" if most < math.inf else ""
            raise UserError(
                f"launcher.{key}={value} is out of range. Set it to at least {least}{limit}."
            )
    own = [key.split(".")[1] for key in typed if key.startswith("launcher.")]
    if launcher.name == "slurm":
        _check_slurm(launcher, own)
    elif foreign := [key for key in own if key not in _LOCAL_KEYS]:
        raise UserError(
            f"launcher.{foreign[0]} is for SLURM, but this command would run on this machine. Add "
            "launcher=slurm, or remove the key."
        )


def check_cluster_path(out: Path) -> None:
    if found := re.search(r"%[jtaA]|[\\\n]", str(out.resolve())):
        raise UserError(
            f"The study's path {out.resolve()} contains {found[0]!r}, which SLURM would read as "
            "a pattern. Choose another folder with out=PATH."
        )


def _check_slurm(launcher: LauncherConfig, own: list[str]) -> None:
    if "workers" in own:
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
            if key.replace("_", "-") in _RESERVED:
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
    if not launcher.dry_run and shutil.which("sbatch") is None:
        raise UserError(
            "launcher=slurm needs the sbatch command, which is not on the PATH. Run this on the "
            "cluster's login node, or add launcher.dry_run=true to see what would be submitted."
        )
