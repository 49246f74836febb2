"""The way to every data set: check the keys, fetch, read once, and hand out tensors."""

from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..config.checks import check_data
from ..config.schema import TABLE_KEYS, USER_DATA, USER_FILES, DataConfig, absolute, data_root
from ..support.errors import UserError, nearest
from ..support.importing import user_code
from ..support.states import state_of_files
from .builtin import SOURCES, fetch, read_builtin
from .examples import Examples
from .scaling import input_scaling

if TYPE_CHECKING:
    from .dataset import Dataset

_MAX_DEFAULT_N_TRAIN = 5_000
_readings = count()


def load_dataset(config: DataConfig, fit_on: np.ndarray | None = None) -> "Dataset":
    """The pool and the test set. They do not depend on `n_train` or `label_noise`.

    With the (pool,) mask `fit_on`, the inputs are standardized and filled by those rows alone.
    """
    from .dataset import to_dataset  # checking a config and hashing it need no torch

    config = resolve(replace(config, n_train=None, label_noise=0.0))
    examples = _examples(config)
    learns = config.standardize or examples.empty is not None
    mask = fit_on.tobytes() if learns and fit_on is not None else None
    return to_dataset(config.name, examples, config.n_test, config.standardize, mask)


def resolve(config: DataConfig) -> DataConfig:
    """A checked copy of `config` with every default that depends on the data filled in."""
    check_data(config)
    examples = _examples(config)
    pool, test = len(examples.x), len(examples.x_test)
    if config.task not in ("auto", examples.task):
        raise UserError(
            f"data.task={config.task} does not fit data={config.name}, whose task is "
            f"{examples.task}. Remove data.task."
        )
    if config.label_noise and not examples.classes:
        raise UserError(
            f"data.label_noise={config.label_noise} replaces class labels, but the task is "
            "regression. Remove data.label_noise."
        )
    for key, size, part in (("n_train", pool, "training pool"), ("n_test", test, "test set")):
        asked = getattr(config, key)
        if asked is not None and asked > size:
            other = ", or change data.test_fraction if the test set is split off"
            raise UserError(
                f"data.{key}={asked} is more than the {size:,} examples in the {part} of "
                f"{config.path or config._target_ or config.name}. Set data.{key} to at most "
                f"{size}{other if config.name in USER_DATA else ''}."
            )
    if config.standardize and examples.layout and examples.tokens:
        raise UserError(
            f"data.standardize=true changes floats only, and the inputs {examples.layout} have "
            "none. Remove data.standardize."
        )
    n_train = pool if config.name in USER_DATA else min(max(1, pool // 2), _MAX_DEFAULT_N_TRAIN)
    standardize = config.name != "synthetic" and not (examples.tokens or examples.prepared)
    return replace(
        config,
        # A user's function keeps its own default.
        root=None if config._target_ and not config.root else str(data_root(config)),
        path=str(absolute(config.path)) if config.path else None,
        n_train=config.n_train or n_train,
        n_test=config.n_test or test,
        task=examples.task,
        standardize=standardize if config.standardize is None else config.standardize,
    )


def identity(config: DataConfig) -> dict[str, Any]:
    """Everything about the data that changes a run's numbers, and nothing else.

    A user's data is known by a hash of the examples as read and split, which covers the keys that
    steer the reading. Moving the file, or saving the same table another way, keeps the hash.
    """
    config = resolve(config)
    found = {key: getattr(config, key) for key in ("name", "n_train", "n_test", "standardize")}
    examples = _examples(config)
    if examples.classes:
        found["label_noise"] = float(config.label_noise) + 0.0
    if config.name in USER_DATA:
        found["contents"] = examples.digest
        # Named only where limits act, so that other data keeps the ids of its runs.
        has_columns = examples.x.ndim == 2
        if has_columns and input_scaling(examples, config.n_test, config.standardize).limited:
            found["limited"] = True
    elif config.name == "modular":
        found["modulus"] = config.modulus
    elif examples.x.ndim == 4:
        found["resize"] = examples.x.shape[-1]
    return found


def refresh(call_again: bool = False) -> None:
    """Have the next call look at the files again. Between refreshes nothing is checked on disk.

    Which files a user's function reads is not known. It is called again if its code has changed, or
    with `call_again`, which a new command asks for and its runs do not.
    """
    _stamp.cache_clear()
    if call_again:
        _reading.cache_clear()


def state_of_data(config: DataConfig) -> str:
    """A hash that changes when the data set's files do. Nothing is read or fetched."""
    return state_of_files(map(Path, _files(config.name, _place(config))))


def _place(config: DataConfig) -> Path:
    return absolute(config.path) if config.path else data_root(config)


def _examples(config: DataConfig) -> Examples:
    place = _place(config)
    keys = "resize", "modulus", "test_fraction", *TABLE_KEYS
    options = repr([getattr(config, key) for key in keys])
    if config._target_:
        code = user_code(config._target_, "data._target_")
        call = config._target_, config.arguments, bool(config.root)
        options += repr([call, code.digest(), code.inputs(), _reading()])
    by_task = _reads(config.name, place, options, _stamp(config.name, place))
    if config.task not in by_task:
        examples = _read(config, place)
        # Filed under the task that was found too, since the resolved config asks for that.
        by_task[config.task] = by_task[examples.task] = examples
    return by_task[config.task]


@cache
def _reading() -> int:
    """A number that changes when the users' functions are to be called again."""
    return next(_readings)


@lru_cache(maxsize=6)
def _reads(name: str, place: Path, options: str, stamp: int) -> dict[str, Examples]:
    """What has been read from these files with these options, by task. The caller fills it."""
    return {}


def _read(config: DataConfig, path: Path) -> Examples:
    # Imported on demand: pandas alone takes longer to import than most data takes to read.
    if config.name == "table":
        from .table.features import read_table

        return read_table(config, path)
    if config.name == "npz":
        from .npz import read_npz

        return read_npz(config, path)
    if config.name == "folder":
        from .folder import read_folder

        return read_folder(config, path)
    if config.name == "custom":
        from .custom import read_custom

        return read_custom(config)
    return read_builtin(config)


@cache
def _stamp(name: str, place: Path) -> int:
    """A number that changes when the data set's files do. Fetches them if they are missing."""
    try:
        if name in SOURCES:
            fetch(DataConfig(name, root=str(place)))
        stats = ((str(file), file.stat()) for file in _files(name, place))
        return hash(tuple((f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats))
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or place}: {error.strerror}. Check that it exists and "
            "that you may read it."
        ) from error


def _files(name: str, place: Path) -> list[Any]:
    """The paths or folder entries that a data set is read from."""
    if name in SOURCES:
        return SOURCES[name].paths(place)
    if name not in USER_FILES:
        return []
    _check_path(name, place)
    if name == "folder":
        from .folder import list_images

        return list_images(place).files
    return [place]


def _check_path(name: str, path: Path) -> None:
    if not path.exists():
        beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = nearest(path.name, beside, "Check the path, from the working folder on.")
        raise UserError(f"data.path names {path}, which does not exist. {hint}")
    if path.is_dir() != (name == "folder"):
        found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
        raise UserError(
            f"data={name} reads a {wanted}, but data.path names the {found} {path}. Use "
            "data=folder for a folder of images, and data=table or data=npz for one file."
        )
