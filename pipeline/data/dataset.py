"""A data set as training sees it: standardized tensors, and a line that describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...analysis.wording import counted
from .examples import Examples
from .fields import Layout
from .preprocess import fixed_subset, input_groups
from .scaling import input_scaling, plain_scaling, scaling_of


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
    # How many examples were left out for having an input of the other set.
    overlap: int = 0
    # What x is where the data's own value is 0, as in a black pixel. It broadcasts to one example.
    raw_zero: Tensor = field(default_factory=lambda: torch.zeros(()))
    # How x packs the inputs, if they are a mapping.
    layout: Layout | None = None
    # One example's label as a user's loop has it, if y holds it in another shape or type.
    given_label: Tensor | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    @property
    def is_continuous(self) -> bool:
        """Whether all the inputs are floats, so that two examples can be mixed."""
        return self.x.is_floating_point() and not (self.layout and self.layout.integer_columns)

    def unpacked(self, x: Tensor) -> Any:
        """(examples, ...) inputs as the user's code takes them: a tensor, or a dict of tensors."""
        return x if self.layout is None else self.layout.unpack(x)

    def packed(self, x: Any) -> Tensor:
        """The reverse of `unpacked`. It raises ValueError for other fields than the data's."""
        if self.layout is None:
            return x
        if not isinstance(x, Mapping):
            raise ValueError(f"the inputs are a {type(x).__name__}, not a dict of {self.layout}")
        return self.layout.pack(x)

    def as_given(self, x: Tensor, y: Tensor) -> tuple[Any, Tensor]:
        """(examples, ...) inputs and labels as the user's code takes them."""
        if (label := self.given_label) is not None:
            y = y.to(label.dtype).reshape(-1, *label.shape)
        return self.unpacked(x), y

    @cached_property
    def first_copies(self) -> np.ndarray:
        """(pool,) for each example, the first row that has the same input."""
        return _first_copies(self._groups[: len(self.x)])

    @cached_property
    def first_test_copies(self) -> np.ndarray:
        """The same for the test set."""
        return _first_copies(self._groups[len(self.x) :])

    @property
    def repeats(self) -> tuple[int, int]:
        """At most how many of all the examples share their input with another, and of how many."""
        total = len(self._groups) + self.overlap
        repeated = int((np.bincount(self._groups)[self._groups] > 1).sum())
        return min(total, repeated + 2 * self.overlap), total

    @cached_property
    def token_range(self) -> tuple[int, int]:
        """The lowest and highest token of the pool and the test set."""
        parts = self.x, self.x_test
        return min(int(part.min()) for part in parts), max(int(part.max()) for part in parts)

    @cached_property
    def _groups(self) -> np.ndarray:
        return input_groups(self.x.cpu().numpy(), self.x_test.to("cpu", self.x.dtype).numpy())


def _first_copies(groups: np.ndarray) -> np.ndarray:
    _, first, places = np.unique(groups, return_index=True, return_inverse=True)
    return first[places]


@lru_cache(maxsize=4)
def to_dataset(
    name: str, examples: Examples, n_test: int, standardize: bool, mask: bytes | None = None
) -> Dataset:
    """Cut the test set to `n_test`, and standardize by the pool.

    With the bytes of a (pool,) `mask`, the inputs are standardized and filled by its rows alone.
    """
    fit_on = None if mask is None else np.frombuffer(mask, bool)
    if fit_on is not None:
        examples = examples.filled_from(fit_on)
    x, y, kept = examples.x, examples.y, fixed_subset(len(examples.x_test), n_test)
    x_test, y_test = examples.x_test[kept], examples.y_test[kept]
    notes = list(examples.notes)

    if fit_on is None:
        scaling = input_scaling(examples, n_test, standardize)
    else:
        scaling = scaling_of(x[fit_on], x, examples.indicators, standardize)
    if examples.tokens and not standardize:
        inputs = [torch.tensor(part).contiguous() for part in (x, x_test)]
        if examples.layout is None:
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
        overlap=examples.overlap,
        raw_zero=torch.tensor(-scaling.mean / scaling.scale, dtype=torch.float32),
        layout=examples.layout,
    )


def _describe(name: str, examples: Examples, n_test: int, notes: list[str]) -> str:
    shape, classes = examples.x.shape[1:], examples.classes
    features = counted(shape[0], "feature") if len(shape) == 1 else "×".join(map(str, shape))
    features = str(examples.layout or features)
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
