"""The typed config of one run. docs/configuration.md describes each key."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from ...analysis.settings import AnalysisSettings
from ..data.config import DataConfig
from ..launch.config import LauncherConfig
from .probes import ProbeSettings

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
