"""Arrays `x` and `y`, and optionally `x_test` and `y_test`, from a NumPy archive."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..config.schema import DataConfig
from ..support.errors import UserError
from .dependence import MOST_COLUMNS_SEARCHED, leak_notes
from .examples import Examples
from .preprocess import encode_targets, resize, split

_CHANNELS = (1, 3, 4)
_HOW_TO_SAVE = "np.savez(FILE, x=x, y=y), adding x_test and y_test if you have a test set"


def read_npz(config: DataConfig, path: Path) -> Examples:
    arrays = _arrays(path)
    x, y = _joined(arrays, "x", path), _joined(arrays, "y", path)
    x, notes = _inputs(x, config, path)
    y, classes = targets_of(y, config.task, f"y in {path}")
    if x.ndim == 2 and x.shape[1] <= MOST_COLUMNS_SEARCHED:
        columns = {f"x[:, {index}]": column for index, column in enumerate(x.T)}
        notes += leak_notes(columns, y, "remove a copy from x")
    return split(x, y, classes, len(arrays["x"]), config.test_fraction, *notes)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    """The archive's arrays under our names. `X` and `x_train` are taken for `x`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            found = archive.files
            names = [name.lower().removesuffix("_train") for name in found]
            tested = "x_test" in names or "y_test" in names
            wanted = ("x", "y", "x_test", "y_test") if tested else ("x", "y")
            arrays = {n: archive[found[names.index(n)]] for n in wanted if names.count(n) == 1}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} as an .npz archive of plain arrays ({error}). Save arrays of "
            f"numbers, not of Python objects, with {_HOW_TO_SAVE}."
        ) from error
    for name in wanted:
        if name not in arrays:
            raise UserError(
                f"{path} needs exactly one array named {name}, and holds "
                f"{', '.join(found) or 'none'}. Save it with {_HOW_TO_SAVE}."
            )
        check_values(arrays[name], f"{name} in {path}", text=name.startswith("y"))
    for x, y in zip(wanted[::2], wanted[1::2], strict=True):
        if len(arrays[x]) != len(arrays[y]):
            raise UserError(
                f"In {path}, {x} has {len(arrays[x]):,} rows but {y} has {len(arrays[y]):,}. "
                "Put one example in each row of both."
            )
    return arrays


def check_values(array: np.ndarray, what: str, text: bool) -> None:
    if array.ndim == 0 or array.size == 0:
        raise UserError(f"The array {what} has shape {array.shape}. Put one example in each row.")
    if array.dtype.kind not in ("biufUS" if text else "biuf"):
        raise UserError(f"The array {what} has type {array.dtype}. Convert it to real numbers.")
    if array.dtype.kind == "f":
        fits = np.abs(array) <= np.finfo(np.float32).max
        if not fits.all():
            index = tuple(int(i) for i in np.unravel_index(fits.argmin(), array.shape))
            raise UserError(
                f"The array {what} holds {array[index]} at index {index}, which is no finite "
                "float32. Remove that example or fill the value in."
            )


def _joined(arrays: dict[str, np.ndarray], name: str, path: Path) -> np.ndarray:
    train, test = arrays[name], arrays.get(f"{name}_test")
    if test is None:
        return train
    kinds = {(a.dtype.kind in "US", a.dtype == np.uint8 and a.ndim > 2) for a in (train, test)}
    if train.shape[1:] != test.shape[1:] or len(kinds) > 1:
        raise UserError(
            f"In {path}, {name} is {train.dtype} of shape {train.shape} but {name}_test is "
            f"{test.dtype} of shape {test.shape}. Give their examples one type and shape."
        )
    return np.concatenate([train, test])


def _inputs(x: np.ndarray, config: DataConfig, path: Path) -> tuple[np.ndarray, list[str]]:
    notes = []
    pixels = x.dtype == np.uint8 and x.ndim in (3, 4)
    if x.ndim == 1 or (pixels and x.ndim == 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        x = x.transpose(0, 3, 1, 2)
        notes.append("last axis read as channels")
    if x.ndim == 4:
        x = resize(x, config.resize)
    elif config.resize is not None:
        raise UserError(
            f"data.resize applies to images, but x in {path} has shape {x.shape}. Remove "
            "data.resize, or save x as (examples, channels, height, width)."
        )
    if x.dtype.kind in "iu" and x.ndim < 4:
        return x.astype(np.int64), notes
    if pixels or x.dtype.kind == "f":
        return x, notes
    return x.astype(np.promote_types(x.dtype, np.float32)), notes


def targets_of(y: np.ndarray, task: str, what: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """`encode_targets`, also for one-hot rows and for several outputs."""
    if y.size == len(y):
        return encode_targets(y.reshape(-1), task, what)
    if y.ndim == 2 and y.dtype.kind in "biuf":
        one_hot = ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
        if one_hot and task != "regression":
            return encode_targets(y.argmax(1), "classification", what)
        if task == "regression" or (task == "auto" and y.dtype.kind == "f"):
            return y.astype(np.float64), ()
    raise UserError(
        f"The array {what} is {y.dtype} of shape {y.shape}. Give one label for each example, or "
        "numbers of shape (examples, outputs) with data.task=regression."
    )
