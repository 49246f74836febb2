"""Class labels or regression targets, from the values that a user's file holds."""

import numpy as np

from ..errors import UserError

FEW_CLASSES = 20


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
    if len(values) > max(FEW_CLASSES, len(y) / 2):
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
    return len(values) <= FEW_CLASSES or (values[0] in (0, 1) and (np.diff(values) == 1).all())
