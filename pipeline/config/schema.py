"""The typed config of one run: each key with its default, and the values that it may take.

docs/configuration.md describes the keys, docs/data.md those of `data`, and docs/clusters.md those
of `launcher`. `checks.py` enforces the ranges. The names of the fields are stored in every study.
This module imports no torch, so that a mistyped key is reported at once.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from ...analysis.families import AnalysisSettings, ProbeSettings
from ...analysis.ranges import Count, Examples, Fraction, NotNegative, OneOf, Positive, Range
from ...analysis.record import Facts

T = TypeVar("T")

# The top-level keys that decide how a run trains. The others say what is measured, and where.
TRAINING_GROUPS = ("data", "model", "optimizer", "train")
TRAINING_KEYS = (*TRAINING_GROUPS, "seeds", "first_seed")

# The values of `data.name`: built-in data sets, the readers of a user's files, and the name that
# the Recorder gives to the data of a user's own loop.
GENERATED = ("synthetic", "modular")
BUILT_IN = ("digits", *GENERATED, "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn")
USER_FILES = ("folder", "npz", "table")
USER_DATA = (*USER_FILES, "custom")
RECORDED = "recorded"

# The built-in values of `optimizer.name`, and the keys that mean the same for a user's optimizer.
OPTIMIZERS = ("sgd", "sgld", "sam", "adam", "adamw")
KEYS_OF_ANY_OPTIMIZER = ("name", "_target_", "schedule", "warmup", "clip", "noise_var")
# For each `optimizer` key that only some optimizers take, their names.
OPTIMIZERS_THAT_TAKE = {
    **dict.fromkeys(("momentum", "nesterov"), ("sgd", "sgld", "sam")),
    **dict.fromkeys(("betas", "eps"), ("adam", "adamw")),
    **dict.fromkeys(("_target_", "arguments"), ("custom",)),
    "rho": ("sam",),
}
# The value of `train.batch_size` for gradient descent.
FULL_BATCH = "full"

# The `data` keys that mean the same for a user's function. All others go to that function.
KEYS_OF_ANY_DATA = (
    *("name", "_target_", "root", "n_train", "n_test", "label_noise"),
    *("task", "standardize", "test_fraction"),
)
# The `data` keys that only `data=table` takes.
TABLE_KEYS = (
    *("header", "separator", "decimal", "sheet", "missing"),
    *("target", "drop", "keep", "categorical"),
)
# For each `data` key that only some data takes, the names of that data.
DATA_THAT_TAKES = {
    "path": USER_FILES,
    "test_fraction": USER_DATA,
    "resize": tuple(name for name in BUILT_IN + USER_FILES if name not in (*GENERATED, "table")),
    "modulus": ("modular",),
    "_target_": ("custom",),
    "arguments": ("custom",),
} | dict.fromkeys(TABLE_KEYS, ("table",))
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
DECIMALS = {"point": ".", "comma": ","}
AUGMENTATIONS = ("crop", "flip")
_AUTO_LOSS = {"classification": "cross_entropy", "regression": "squared_error"}


@dataclass
class DataConfig:
    """None stands for a default that depends on the data."""

    name: Annotated[str, OneOf(*BUILT_IN, *USER_DATA)] = "digits"
    root: str | None = None
    path: str | None = None
    target: str | None = None
    n_train: Examples | None = None
    n_test: Examples | None = None
    label_noise: Annotated[float, Range(0, 1)] = 0.0
    resize: Annotated[int, Range(1, 4096)] | None = None
    task: Annotated[str, OneOf("auto", "classification", "regression")] = "auto"
    standardize: bool | None = None
    # For modular addition.
    modulus: Annotated[int, Range(5, 1_000)] = 47
    # For a user's data that comes without a test set.
    test_fraction: Fraction = 0.2
    # For tables.
    header: bool | None = None
    separator: Annotated[str, OneOf(*SEPARATORS, synonyms=SEPARATORS.values())] | None = None
    decimal: Annotated[str, OneOf(*DECIMALS, synonyms=DECIMALS.values())] | None = None
    sheet: str | None = None
    missing: Annotated[str, OneOf("fill", "drop", "error")] = "fill"
    drop: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    # For `data=custom`: the function, and every given key that is not among `KEYS_OF_ANY_DATA`.
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    def as_typed(self) -> dict[str, Any]:
        """Its keys and values as a command would give them."""
        return _as_typed(self, KEYS_OF_ANY_DATA)


@dataclass(unsafe_hash=True)
class OptimizerConfig:
    name: Annotated[str, OneOf(*OPTIMIZERS, "custom")] = "sgd"
    lr: Positive = 0.01
    schedule: Annotated[str, OneOf("constant", "cosine", "step")] = "constant"
    warmup: NotNegative = 0.0
    momentum: Annotated[float, Range(0, below=1)] = 0.0
    weight_decay: NotNegative = 0.0
    noise_var: Positive = 1e-5
    clip: Positive | None = None
    nesterov: bool = False
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999], hash=False)
    eps: Positive = 1e-8
    rho: NotNegative = 0.05
    # For `optimizer=custom`. Every key that was given and is not among `KEYS_OF_ANY_OPTIMIZER`
    # lies in `arguments`, even `lr`, so that no default above reaches the constructor.
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    def as_typed(self) -> dict[str, Any]:
        """Its keys and values as a command would give them."""
        return _as_typed(self, KEYS_OF_ANY_OPTIMIZER)


def _as_typed(config: DataConfig | OptimizerConfig, common: Sequence[str]) -> dict[str, Any]:
    if config._target_ is None:
        return {k: v for k, v in vars(config).items() if k not in ("_target_", "arguments")}
    keys = {key: getattr(config, key) for key in common}
    return keys | {f"arguments.{k}" if k in keys else k: v for k, v in config.arguments.items()}


@dataclass
class TrainConfig:
    # A whole number, or `FULL_BATCH` until planning knows the size of the training set.
    batch_size: Any = 50
    epochs: Count = 20
    stop_loss: Positive | None = None
    shared_init: bool = False
    sampling: Annotated[str, OneOf("shuffle", "iid")] = "shuffle"
    supersample: bool = False
    supersample_seeds: Annotated[int, Range(2, 10_000)] | None = None
    loss: str = "auto"
    label_smoothing: Annotated[float, Range(0, below=1)] = 0.0
    # The α of the Beta(α, α) distribution of the shares.
    mixup: Annotated[float, Range(0, 1_000)] = 0.0
    # Some of `AUGMENTATIONS`, and at most one dotted name of a user's function.
    augment: list[str] = field(default_factory=list)


@dataclass
class LauncherConfig:
    """One schema for both launchers, so that a site file's cluster keys leave local runs alone."""

    name: Annotated[str, OneOf("local", "slurm")] = "local"
    dry_run: bool = False
    checkpoint_seconds: Annotated[float, Range(0.1, math.inf)] = 300.0
    seeds_per_job: Annotated[int, Range(1, 10_000)] | None = None
    # For the local pool.
    workers: Annotated[int, Range(1, 512)] | None = None
    # For SLURM.
    wait: bool = False
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: Annotated[int, Range(0, 64)] | None = None
    gpu_type: str | None = None
    cpus: Annotated[int, Range(1, 4096)] = 4
    mem_gb: Annotated[float, Range(0.1, 100_000)] | None = 16.0
    timeout_min: Annotated[int, Range(1, 1_000_000)] = 240
    parallelism: Annotated[int, Range(1, 1_000_000)] | None = None
    warning_seconds: Annotated[int, Range(1, 65_535)] = 120
    max_requeues: Annotated[int, Range(0, 1_000_000)] = 50
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)
    analysis_sbatch: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    # `name`, `_target_` and the constructor's arguments, which differ from model to model.
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    seeds: Annotated[int, Range(1, 10_000)] = 10
    first_seed: Annotated[int, Range(0, 2**31)] = 0
    measures: list[str] = field(
        default_factory=lambda: ["certificates", "information", "kernel", "trajectory"]
    )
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
    # Set by gapscope: all the seeds of the run, if this record's are to be compared with others.
    compared_seeds: list[int] = field(default_factory=list)
    device: Annotated[str, OneOf("auto", "cpu", "cuda")] = "auto"
    out: str | None = None
    store: str = "outputs/runs"

    @property
    def seed_numbers(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)


def augmentation_function(config: Config) -> str:
    """The dotted name of the user's function in `train.augment`, or "" if there is none."""
    return next((name for name in config.train.augment if name not in AUGMENTATIONS), "")


def hashed_model(config: Config) -> dict[str, Any]:
    """What an id hashes of `model`. A built-in model's dropout counts only where it has some."""
    keeps_all = config.model["name"] == "custom" or config.model.get("dropout")
    return {key: value for key, value in config.model.items() if keeps_all or key != "dropout"}


def loss_name(config: Config) -> str:
    """`train.loss`, with `auto` replaced by the loss that it stands for. The task must be known."""
    name = config.train.loss
    return _AUTO_LOSS.get(config.data.task, name) if name == "auto" else name


def shortest_loss_name(config: Config) -> str:
    """The reverse of `loss_name`: `auto` wherever that stands for the run's loss."""
    return "auto" if config.train.loss == _AUTO_LOSS.get(config.data.task) else config.train.loss


@dataclass(frozen=True)
class RecordedFacts(Facts):
    """The facts of a run from a user's own loop, whose epoch has `batches` steps.

    That number is stored, since the loop may keep a partial last batch.
    """

    batches: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.batches


@dataclass
class RecordedConfig(Config):
    """The config of a run whose seeds were trained in a user's own loop, under the Recorder.

    `setting` is a hash of how the loop trains: its code, sizes and optimizer.
    `numbers` are the run's seeds, which need not be consecutive.
    `loops` names the record of each of these seeds, in the same order.
    `seeds_of` maps such a hash to the seeds that it is known to train just as they were recorded.
    `obstacles` maps each family that cannot be measured in this loop to the reason.
    """

    setting: str = ""
    numbers: list[int] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    seeds_of: dict[str, list[int]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)

    @property
    def seed_numbers(self) -> list[int]:  # type: ignore[override]
        return self.numbers


# The fields that ids have always hashed.
_FIRST_FIELDS: dict[type, str] = {
    DataConfig: "name root path target n_train n_test label_noise resize task standardize "
    "test_fraction separator decimal sheet missing drop categorical",
    OptimizerConfig: "name lr schedule warmup momentum weight_decay noise_var",
    TrainConfig: "batch_size epochs stop_loss shared_init sampling supersample supersample_seeds "
    "loss",
    RecordedFacts: "seeds n_train n_test task num_outputs parameters batch_size epochs optimizer "
    "noise_var momentum label_noise stop_loss shared_init supersample coupled departure "
    "one_training_set noise_var_fixed weight_decay batches",
}


def hashed_fields(settings: DataConfig | OptimizerConfig | TrainConfig | Facts) -> dict[str, Any]:
    """What an id hashes of `settings`, such that a new field changes no existing id.

    A later key counts where it is not at its default. A later fact never does, since facts follow
    from the keys, the data and the code.
    """
    first = _FIRST_FIELDS[type(settings)].split()
    defaults = vars(settings if isinstance(settings, Facts) else type(settings)())
    return {k: v for k, v in vars(settings).items() if k in first or v != defaults[k]}


def absolute(path: str | Path) -> Path:
    """`path` from the root of the file system, without touching the disk or following links."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def data_root(config: DataConfig) -> Path:
    """Where downloads and decoded image folders are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gapscope"
    return absolute(config.root or os.environ.get("GAPSCOPE_DATA") or cache)


def scales_of(configs: Iterable[Config]) -> dict[str, str]:
    """The experiments that asked for these runs, each with the last scale that it asked at."""
    origins = dict.fromkeys(origin for config in configs for origin in config.origins)
    return dict(origin.rsplit(":", 1) for origin in origins)


def from_dict(schema: type[T], values: Mapping[str, Any]) -> T:
    """Rebuild nested dataclasses from plain values. Keys that are absent take their defaults.

    OmegaConf's `merge` and `to_object` would take 35 ms a config, where this takes 0.1 ms.
    """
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
