"""Steps that the readers share: resizing images, splitting off a test set, encoding targets."""

import hashlib

import numpy as np

from ...analysis.wording import counted
from ..support.errors import UserError
from .examples import Examples, check_size

# Up to this many different values can always be classes.
_FEW_CLASSES = 20
# Rows of more bytes are compared by their hashes, so that no second copy of the data is held.
_LONGEST_KEY = 256


def check_image_size(images: int, channels: int, height: int, width: int) -> None:
    what = f"{images:,} images of {height}×{width} pixels"
    remedy = "Set a smaller size, such as data.resize=32."
    check_size(images * channels * height * width, what, remedy)


def resize(images: np.ndarray, size: int | None) -> np.ndarray:
    """(images, channels, height, width) -> (images, channels, size, size), as Pillow's NEAREST."""
    if size is None or images.shape[2:] == (size, size):
        return images
    check_image_size(len(images), images.shape[1], size, size)
    rows, columns = (_nearest_pixels(length, size) for length in images.shape[2:])
    return images.take(rows, axis=2).take(columns, axis=3)


def _nearest_pixels(length: int, size: int) -> np.ndarray:
    from PIL import Image

    # Resizing a line of indices gives Pillow's own choices, its rounding of ties included.
    line = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    return np.asarray(line.resize((size, 1), Image.Resampling.NEAREST))[0]


def fixed_order(size: int) -> np.ndarray:
    """A permutation that is the same everywhere: NumPy never changes RandomState's stream."""
    return np.random.RandomState(0).permutation(size)


def fixed_subset(size: int, count: int) -> np.ndarray | slice:
    """An index of `count` rows out of `size`, in their order. Smaller subsets lie within it."""
    return np.sort(fixed_order(size)[:count]) if count < size else slice(None)


def input_groups(*arrays: np.ndarray) -> np.ndarray:
    """For the arrays' rows in turn, int64 numbers that equal rows share, in order of appearance."""
    seen: dict[bytes, int] = {}

    def as_bytes(part: np.ndarray) -> bytes:
        # Adding zero gives -0.0 the bytes of 0.0.
        return (part + 0.0 if part.dtype.kind == "f" else part).tobytes()

    if (width := arrays[0][0].nbytes) > _LONGEST_KEY:
        rows = [
            hashlib.blake2b(as_bytes(row), digest_size=16).digest() for x in arrays for row in x
        ]
    else:
        rows = np.frombuffer(b"".join(map(as_bytes, arrays)), f"V{width}").tolist()
    return np.array([seen.setdefault(row, len(seen)) for row in rows], dtype=np.int64)


def choose_test(x: np.ndarray, y: np.ndarray, fraction: float) -> tuple[np.ndarray, list[str]]:
    """A (rows,) mask of about `fraction` of the rows, and notes for the user.

    Rows with equal inputs fall on one side. Class labels, which are a one-dimensional `y`, keep
    their proportions, and each class keeps an example in the pool.
    """
    groups = input_groups(x)
    _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    strata = y[first] if y.ndim == 1 else np.zeros(len(first), dtype=np.int64)

    # Spread each class's groups evenly over (0, 1), in random order. Any initial stretch of
    # that interval then holds the classes in proportion.
    order = fixed_order(len(first))
    order = order[np.argsort(strata[order], kind="stable")]
    stratum, size = strata[order], sizes[order]
    totals = np.bincount(stratum, weights=size)
    ends = np.cumsum(size) - (np.cumsum(totals) - totals)[stratum]
    spare = ends < totals[stratum]
    position = (ends - size / 2) / totals[stratum]
    queue = order[spare][np.argsort(position[spare], kind="stable")]
    if not len(queue):
        raise UserError(
            f"No test set can be split off {counted(len(x), 'example')} with "
            f"{counted(len(first), 'distinct input')}, since equal inputs stay together and every "
            "class needs a training example. Give more examples or more features."
        )

    chosen = np.zeros(len(first), dtype=bool)
    room = max(1, round(fraction * len(x)))
    for group, count in zip(queue.tolist(), sizes[queue].tolist(), strict=True):
        if count <= room:
            chosen[group] = True
            room -= count
    if not chosen.any():
        chosen[queue[np.argmin(sizes[queue])]] = True
    repeats = len(x) - len(first)
    notes = [f"{counted(repeats, 'repeated input')} kept on one side of the split"]
    return chosen[groups], notes if repeats else []


def split(
    x: np.ndarray, y: np.ndarray, classes: tuple[str, ...], pool: int, fraction: float, *notes: str
) -> Examples:
    """The rows from `pool` on are the test set. If there are none, `fraction` is split off.

    An earlier row that has a test input is left out. `notes` are the reader's so far.
    """
    if pool == len(x):
        test, more = choose_test(x, y, fraction)
        return Examples(x[~test], y[~test], x[test], y[test], classes, notes=(*notes, *more))
    groups = input_groups(x)
    leaked = np.isin(groups[:pool], groups[pool:])
    if leaked.all():
        raise UserError(
            "Every training example also stands in the test set, so there is nothing to train on. "
            "Give a separate test set, or none, and one is split off."
        )
    if leaked.any():
        notes += (f"{counted(leaked.sum(), 'training example')} left out as also in the test set",)
    keep = np.flatnonzero(~leaked)
    if classes and (unseen := np.setdiff1d(y[pool:], y[keep])).size:
        notes += (f"no training example of {', '.join(classes[i] for i in unseen[:5])}",)
    return Examples(
        x[keep], y[keep], x[pool:].copy(), y[pool:], classes, notes=notes, overlap=pool - len(keep)
    )


def encode_targets(y: np.ndarray, task: str, what: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """(rows,) text or numbers -> (rows,) labels and their names, or (rows, 1) floats and none."""
    values, labels = np.unique(y, return_inverse=True)
    text = y.dtype.kind in "USO"
    if text and task == "regression":
        raise UserError(
            f"data.task=regression needs numbers, but {what} holds text such as '{values[0]}'. "
            "Remove data.task, or choose another target."
        )
    if len(values) < 2:
        raise UserError(
            f"Every value of {what} is '{values[0]}', so there is nothing to learn. "
            "Choose another target."
        )
    if not text and not are_classes(y, task):
        return y.astype(np.float64)[:, None], ()
    if len(values) > max(_FEW_CLASSES, len(y) / 2):
        raise UserError(
            f"There are {len(values):,} different values in the {len(y):,} rows of {what}, too "
            "many for classes. Choose another target, or data.task=regression for a quantity."
        )
    if not text:
        return labels.astype(np.int64), tuple(f"{float(value) + 0.0:.15g}" for value in values)
    # Letter case must not decide which class is number 0.
    order = np.argsort(np.char.lower(values.astype(str)), kind="stable")
    return np.argsort(order)[labels].astype(np.int64), tuple(values.astype(str)[order].tolist())


def are_classes(y: np.ndarray, task: str) -> bool:
    """Under `auto`: whole numbers that repeat, and are few or count up from 0 or 1 with no gap."""
    if task != "auto":
        return task == "classification"
    values = np.unique(y).astype(np.float64)
    if (values % 1).any() or len(values) > max(2, len(y) / 2):
        return False
    return len(values) <= _FEW_CLASSES or (values[0] in (0, 1) and (np.diff(values) == 1).all())
