"""A data set as training sees it: standardized tensors, and a line that describes them."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ...analysis.wording import counted
from .examples import Examples
from .preprocess import fixed_subset
from .scaling import input_scaling, plain_scaling


@dataclass(frozen=True)
class Dataset:
    """The pool that seeds draw their training sets from, and the test set.

    The tensors are shared between runs, so nothing may change them in place.

    x: (pool, ...) float32, or int64 for tokens. Images are (pool, channels, height, width).
    y: (pool,) int64 for classification, (pool, outputs) float32 for regression.
    classes: the name of each label; empty for regression.
    raw_scale: broadcasts to one example. A difference of x times it is in the data's own units.
    """

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    task: str
    num_outputs: int
    classes: tuple[str, ...]
    raw_scale: Tensor
    description: str

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])


@lru_cache(maxsize=4)
def to_dataset(name: str, examples: Examples, n_test: int, standardize: bool) -> Dataset:
    """Cut the test set to `n_test`, and standardize by the pool."""
    x, y, kept = examples.x, examples.y, fixed_subset(len(examples.x_test), n_test)
    x_test, y_test = examples.x_test[kept], examples.y_test[kept]
    notes = list(examples.notes)

    scaling = input_scaling(examples, n_test, standardize)
    if examples.tokens and not standardize:
        inputs = [torch.tensor(part).contiguous() for part in (x, x_test)]
        notes.append("integers kept as tokens (data.standardize=true reads them as numbers)")
    else:
        inputs = [torch.from_numpy(scaling.apply(part)) for part in (x, x_test)]
    if scaling.limited:
        notes.append(
            f"{counted(scaling.limited, 'column')} nearly constant or with far outliers, held "
            "within limits when standardized"
        )

    if examples.classes:
        targets = [torch.tensor(part) for part in (y, y_test)]
    else:
        of_targets = plain_scaling(y, standardize)
        targets = [torch.from_numpy(of_targets.apply(part)) for part in (y, y_test)]
        if standardize:
            notes.append("targets standardized, so losses are in units of their variance")

    return Dataset(
        x=inputs[0],
        y=targets[0],
        x_test=inputs[1],
        y_test=targets[1],
        task=examples.task,
        num_outputs=len(examples.classes) or y.shape[1],
        classes=examples.classes,
        raw_scale=torch.tensor(scaling.scale, dtype=torch.float32),
        description=_describe(name, examples, n_test, notes),
    )


def _describe(name: str, examples: Examples, n_test: int, notes: list[str]) -> str:
    shape, classes = examples.x.shape[1:], examples.classes
    features = counted(shape[0], "feature") if len(shape) == 1 else "×".join(map(str, shape))
    if classes:
        shown = ", ".join(classes[:10]) + (", …" if len(classes) > 10 else "")
        task = f"classification into {len(classes):,} classes ({shown})"
    else:
        task = f"regression on {counted(examples.y.shape[1], 'output')}"
    rows = "rows" if name == "table" else "images" if len(shape) == 3 else "examples"
    pool = len(examples.x)
    size = f"{pool + len(examples.x_test):,} {rows} of {features}"
    parts = [f"{name}: {size}", task, f"{pool:,} in the training pool, {n_test:,} for testing"]
    return " ".join("; ".join(parts + notes).split())
