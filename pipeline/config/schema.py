"""MERGED: write this module's docstring."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from ...analysis.families import AnalysisSettings, ProbeSettings
from ...analysis.record import Facts

# MERGED: The `data.*` keys. Imports neither torch nor numpy, so that composing a config is quick.

BUILT_IN = ("digits", "synthetic", "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn")
OWN = ("folder", "npz", "table")


@dataclass
class DataConfig:
    """None stands for a default that depends on the data."""

    name: str = "digits"
    root: str | None = None
    path: str | None = None
    target: str | None = None
    n_train: int | None = None
    n_test: int | None = None
    label_noise: float = 0.0
    resize: int | None = None
    task: str = "auto"
    standardize: bool | None = None
    # Own data that comes without a test set.
    test_fraction: float = 0.2
    # Tables.
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    missing: str = "fill"
    drop: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)


def absolute(path: str | Path) -> Path:
    """`path` from the root of the file system, without touching the disk or following links."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def data_root(config: DataConfig) -> Path:
    """Where downloads and decoded image folders are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gapscope"
    return absolute(config.root or os.environ.get("GAPSCOPE_DATA") or cache)


# MERGED: The `launcher.` keys. docs/clusters.md describes each.


@dataclass
class LauncherConfig:
    """One schema for both launchers, so that a site file's cluster keys leave local runs alone."""

    name: str = "local"
    dry_run: bool = False
    checkpoint_seconds: float = 300.0
    # The local pool.
    workers: int | None = None
    # SLURM.
    wait: bool = False
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    cpus: int = 4
    mem_gb: float | None = 16.0
    timeout_min: int = 240
    parallelism: int | None = None
    warning_seconds: int = 120
    max_requeues: int = 50
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)
    analysis_sbatch: dict[str, Any] = field(default_factory=dict)


# MERGED: The typed config of one run. docs/configuration.md describes each key.

T = TypeVar("T")


@dataclass(unsafe_hash=True)
class OptimizerConfig:
    name: str = "sgd"
    lr: float = 0.01
    schedule: str = "constant"
    warmup: float = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0
    noise_var: float = 1e-5


@dataclass
class TrainConfig:
    batch_size: int = 50
    epochs: int = 20
    stop_loss: float | None = None
    shared_init: bool = False
    sampling: str = "shuffle"
    supersample: bool = False
    supersample_seeds: int | None = None
    loss: str = "auto"


@dataclass
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    # `name`, `_target_` and the constructor's arguments, which differ from model to model.
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    seeds: int = 10
    first_seed: int = 0
    measures: list[str] = field(default_factory=lambda: ["information", "kernel", "trajectory"])
    plugins: list[str] = field(default_factory=list)
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    analysis: AnalysisSettings = field(default_factory=AnalysisSettings)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    # For a built-in data set's name, the data that takes its place.
    stand_in: dict[str, str] = field(default_factory=dict)
    # Set by gapscope: the experiments that asked for the run, as `NAME:SCALE`.
    origins: list[str] = field(default_factory=list, compare=False)
    # Set by gapscope: whether a command or a config file gave `optimizer.noise_var`.
    noise_var_fixed: bool = False
    device: str = "auto"
    out: str | None = None
    store: str = "outputs/runs"

    @property
    def seed_numbers(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)


def scales_of(configs: Iterable[Config]) -> dict[str, str]:
    """The experiments that asked for these runs, each with the last scale that it asked at."""
    origins = dict.fromkeys(origin for config in configs for origin in config.origins)
    return dict(origin.rsplit(":", 1) for origin in origins)


def from_dict(schema: type[T], values: Mapping[str, Any]) -> T:
    """Rebuild nested dataclasses from plain values. Keys that are absent take their defaults."""
    arguments = {}
    for item in fields(schema):  # type: ignore[arg-type]
        if item.name in values:
            value = values[item.name]
            if isinstance(item.type, type) and is_dataclass(item.type):
                value = from_dict(item.type, value)
            arguments[item.name] = value
    return schema(**arguments)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differing(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ among the runs that have them, in order of appearance."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({repr(run[key]) for run in runs if key in run}) > 1]


# MERGED: What a study knows about a run that was trained in a user's own loop.

RECORDED = "recorded"


@dataclass(frozen=True)
class RecordedFacts(Facts):
    """A user's epoch may end with a partial batch, so its length is given."""

    batches: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.batches


@dataclass
class RecordedConfig(Config):
    """`setting` is a hash of how a loop trains: its code, sizes and optimizer.

    `loops` names each seed's own record, in the order of `numbers`, which may be any seeds.
    `seeds_of` has, for each setting, the seeds that it is known to train as they were recorded.
    `obstacles` gives the reason for each family that such a loop cannot have.
    """

    setting: str = ""
    numbers: list[int] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    seeds_of: dict[str, list[int]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)

    @property
    def seed_numbers(self) -> list[int]:  # type: ignore[override]
        return self.numbers
