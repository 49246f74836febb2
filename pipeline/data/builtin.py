"""The built-in data sets: their files in torchvision's layout, their download and reading."""

import gzip
import importlib.util
import math
import shutil
import socket
import struct
import tempfile
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from ..config.schema import DataConfig, data_root
from ..support.errors import UserError
from ..support.lock import wait_for
from .examples import Examples
from .preprocess import choose_test, resize

# Seconds without an answer. A firewall that drops packets would otherwise hang the command.
_TIMEOUT = 10
_DIGITS = tuple("0123456789")
_GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_SYNTHETIC_WEIGHTS = (-3, -2, 2, 3, 1, 2, -1, -3, 0, 3)
# Tan et al. pool SVHN's 73,257 training and 26,032 test images, and train on 70,000.
SVHN_TEST_FRACTION = 1 - 70_000 / 99_289


@dataclass(frozen=True)
class Download:
    """`files` lie in ROOT/`folder`. `archive`, if it lies in ROOT, stands in for a download."""

    torchvision_name: str
    folder: str
    files: tuple[str, ...]
    archive: str | None = None
    gzipped: bool = False

    def paths(self, root: Path) -> list[Path]:
        """Where each file lies, or should lie. A `gzipped` one may end in .gz."""
        paths = [root / self.folder / name for name in self.files]
        return [Path(f"{p}.gz") if self.gzipped and not p.is_file() else p for p in paths]

    def is_in(self, root: Path) -> bool:
        return all(path.is_file() for path in self.paths(root))

    def describe(self, root: Path) -> str:
        return f"{', '.join(self.files)} in {root / self.folder}"


_IDX_PARTS = ("images-idx3", "labels-idx1")
_IDX_FILES = tuple(f"{split}-{part}-ubyte" for split in ("train", "t10k") for part in _IDX_PARTS)
SOURCES = {
    "mnist": Download("MNIST", "MNIST/raw", _IDX_FILES, gzipped=True),
    "fashion_mnist": Download("FashionMNIST", "FashionMNIST/raw", _IDX_FILES, gzipped=True),
    "cifar10": Download(
        "CIFAR10",
        "cifar-10-batches-py",
        (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"),
        archive="cifar-10-python.tar.gz",
    ),
    "cifar100": Download(
        "CIFAR100", "cifar-100-python", ("train", "test", "meta"), "cifar-100-python.tar.gz"
    ),
    "svhn": Download("SVHN", "", ("train_32x32.mat", "test_32x32.mat")),
}


def _open_torchvision(source: Download, root: Path, download: bool = False) -> list[Any]:
    """torchvision's training and test sets."""
    from torchvision import datasets

    reader = getattr(datasets, source.torchvision_name)
    splits = ("train", "test") if source.torchvision_name == "SVHN" else (True, False)
    return [reader(root, split, download=download) for split in splits]


def fetch(config: DataConfig) -> Path | None:
    """Download the data set unless it is there. Returns its folder, or None if it needs none."""
    source = SOURCES.get(config.name)
    if source is None:
        return None
    root = data_root(config)
    if not source.is_in(root):
        try:
            root.mkdir(parents=True, exist_ok=True)
            with wait_for(root / f".{config.name}.lock"):
                if not source.is_in(root):
                    _download(source, root)
        except (OSError, RuntimeError, HTTPException) as error:
            raise UserError(_remedy(config.name, source, root, error)) from error
    return root / source.folder


def _download(source: Download, root: Path) -> None:
    """Files get their final names only when whole, so that readers need no lock."""
    prefix = f".{source.torchvision_name}-partial-"
    for left_by_a_kill in root.glob(prefix + "*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=root) as scratch:
        if source.archive and (root / source.archive).is_file():
            shutil.copyfile(root / source.archive, Path(scratch, source.archive))
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_TIMEOUT)
        try:
            _open_torchvision(source, Path(scratch), download=True)
        finally:
            socket.setdefaulttimeout(timeout)
        (root / source.folder).mkdir(parents=True, exist_ok=True)
        for name in source.files:
            Path(scratch, source.folder, name).replace(root / source.folder / name)


def _remedy(name: str, source: Download, root: Path, error: Exception) -> str:
    cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
    files = source.describe(root)
    if source.gzipped:
        files += " (as they are, or as .gz files)"
    if source.archive:
        files += f" (or {source.archive} in {root})"
    return (
        f"The data set {name} is not in {root}, and downloading it there failed: {cause}. "
        f"Run `gapscope fetch data={name}` on a machine that has a network and can write to that "
        f"folder, or put {files}. If you have a copy elsewhere, name its folder in data.root or "
        "$GAPSCOPE_DATA."
    )


def read_builtin(config: DataConfig) -> Examples:
    """A built-in data set whose files are on disk."""
    if config.name == "synthetic":
        return _synthetic()
    if config.name == "modular":
        return _modular_addition(config.modulus)
    classes: tuple[str, ...] = _GARMENTS if config.name == "fashion_mnist" else _DIGITS
    source, root = SOURCES.get(config.name), data_root(config)
    if source is None:
        x, y, x_test, y_test = _digits()
    elif source.gzipped:
        x, y, x_test, y_test = _idx_set(source.paths(root))
    else:
        try:
            # CIFAR's files are pickles, which torchvision opens only if their checksums are right.
            train, test = _open_torchvision(source, root)
        except (RuntimeError, OSError) as error:
            raise _damaged(source.describe(root), "one differs from the published file") from error
        if config.name == "svhn":
            images = np.concatenate([train.data, test.data])
            labels = np.concatenate([train.labels, test.labels])
            x, y, x_test, y_test = _split(images, labels, SVHN_TEST_FRACTION)
        else:
            x, x_test = (part.data.transpose(0, 3, 1, 2) for part in (train, test))
            y, y_test = np.array(train.targets), np.array(test.targets)
            classes = tuple(train.classes)
    x, x_test = resize(x, config.resize), resize(x_test, config.resize)
    return Examples(x, y.astype(np.int64), x_test, y_test.astype(np.int64), classes)


def _synthetic(pool: int = 100_000, test: int = 10_000) -> Examples:
    """Dong et al.'s regression: x_i ~ ½ N(−3, 4) + ½ N(3, 10), y = x·w + N(0, 0.01)."""
    random = np.random.RandomState(0)
    shape = (pool + test, len(_SYNTHETIC_WEIGHTS))
    normal = random.standard_normal(shape)
    x = np.where(random.random_sample(shape) < 0.5, -3 + 2 * normal, 3 + math.sqrt(10) * normal)
    y = (x * _SYNTHETIC_WEIGHTS).sum(1, keepdims=True) + 0.1 * random.standard_normal((len(x), 1))
    return Examples(x[:pool], y[:pool], x[pool:], y[pool:])


def _modular_addition(modulus: int) -> Examples:
    """Every pair of tokens (a, b) below `modulus`, labelled a + b mod it (Power et al., 2022)."""
    order = np.random.RandomState(0).permutation(modulus**2).astype(np.int64)
    x = np.stack(np.divmod(order, modulus), 1)
    y, test = x.sum(1) % modulus, modulus**2 // 5
    return Examples(x[test:], y[test:], x[:test], y[:test], tuple(map(str, range(modulus))))


def _digits() -> list[np.ndarray]:
    # `sklearn.datasets.load_digits` reads this file too, but importing it takes a second.
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise UserError("data=digits comes with scikit-learn. Run `pip install scikit-learn`.")
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    images = table[:, :-1].astype(np.uint8).reshape(-1, 1, 8, 8)
    return _split(images, table[:, -1].astype(np.int64), 500 / len(table))


def _split(x: np.ndarray, y: np.ndarray, fraction: float) -> list[np.ndarray]:
    test, _ = choose_test(x, y, fraction)
    return [x[~test], y[~test], x[test], y[test]]


def _idx_set(paths: list[Path]) -> list[np.ndarray]:
    x, y, x_test, y_test = (_idx(p, axes) for p, axes in zip(paths, (3, 1, 3, 1), strict=True))
    if len(x) != len(y) or len(x_test) != len(y_test):
        raise _damaged(paths[0].parent, "the numbers of images and labels differ")
    return [x[:, None], y, x_test[:, None], y_test]


def _idx(path: Path, axes: int) -> np.ndarray:
    """The IDX format: a magic number and the shape as big-endian integers, then the bytes."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + axes}I", data)
        if magic != 0x800 + axes:
            raise ValueError("not an IDX file")
        return np.frombuffer(data, np.uint8, offset=4 * (1 + axes)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise _damaged(path, str(error)) from error


def _damaged(what: Path | str, cause: str) -> UserError:
    return UserError(
        f"Cannot read {what}: {cause}. Delete the damaged copy and run `gapscope fetch` with the "
        "same data settings."
    )
