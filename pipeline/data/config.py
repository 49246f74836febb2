"""The `data.*` keys. Imports neither torch nor numpy, so that composing a config is quick."""

import os
from dataclasses import dataclass, field
from pathlib import Path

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
