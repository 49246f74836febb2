"""`data=custom`: the examples of the `Dataset`s that a user's function returns."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from ..config.schema import KEYS_OF_ANY_DATA, DataConfig, data_root
from ..support.errors import UserError, nearest
from ..support.importing import explain, user_object
from .dependence import MOST_COLUMNS_SEARCHED, leak_notes
from .examples import Examples, check_size
from .fields import Layout
from .items import INPUT, TARGET, Columns, is_array_pair, read_items, seeded
from .npz import check_values, targets_of
from .preprocess import split

_MOST_CLASSES = 100_000


def read_custom(config: DataConfig) -> Examples:
    name = str(config._target_)
    function = user_object(name, "data._target_")
    arguments = _arguments(function, config)
    try:
        with seeded(0):
            sets = _sets(function(**arguments), name)
        read = [read_items(each, f"The {part} set of {name}") for part, each in sets.items()]
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Reading the data of {name} raised {explain(error)} Check that the function runs, "
            "and that its examples can be read in a plain loop."
        ) from error
    columns, images = _joined([each for each, _ in read], name), read[0][1]
    y, classes = _targets(columns.pop(TARGET), config.task, _class_names(sets["training"]), name)
    x, layout = _inputs(columns, images, name)
    notes = []
    if x.ndim == 2 and x.shape[1] <= MOST_COLUMNS_SEARCHED:
        sizes = {each.name: each.size for each in layout.fields} if layout else {"x": x.shape[1]}
        names = [f"{key}[{index}]" for key, size in sizes.items() for index in range(size)]
        notes = leak_notes(dict(zip(names, x.T, strict=True)), y, "remove a copy from the inputs")
    examples = split(x, y, classes, len(read[0][0][TARGET]), config.test_fraction, *notes)
    indicators = layout.integer_columns if layout and x.dtype.kind == "f" else 0
    return replace(examples, layout=layout, indicators=indicators, prepared=not images)


def _arguments(function: Callable[..., Any], config: DataConfig) -> dict[str, Any]:
    """The `data.` keys that go to the function, checked against its signature."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    needed = [key for key, each in named.items() if each.default is each.empty]
    arguments = copy.deepcopy(config.arguments)
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for key in (key for key in arguments if key not in named):
            hint = nearest(key, [*named, *KEYS_OF_ANY_DATA[1:]])
            raise UserError(f"data.{key} is not an argument of {config._target_}. {hint}")
    if "root" in needed or ("root" in named and config.root):
        arguments.setdefault("root", str(data_root(config)))
    if missing := [key for key in needed if key not in arguments]:
        keys = [f"arguments.{key}" if key in KEYS_OF_ANY_DATA else key for key in missing]
        raise UserError(
            f"{config._target_} needs {' and '.join(missing)}. Add "
            f"{' '.join(f'data.{key}=VALUE' for key in keys)}."
        )
    return arguments


def _sets(returned: Any, name: str) -> dict[str, Any]:
    """The training set, and the test set if there is one."""
    if isinstance(returned, Mapping) and "train" in returned:
        others = [key for key in ("test", "validation", "val") if key in returned]
        returned = returned["train"], returned[others[0]] if others else None
    is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(returned) == 2)
    sets = list(returned) if is_several and not is_array_pair(returned) else [returned]
    if len(sets) > 2 or any(isinstance(each, DataLoader | Mapping | str) for each in sets):
        kinds = ", ".join(type(each).__name__ for each in sets)
        raise UserError(
            f"{name} returns {kinds}. Return a training Dataset, or a training and a test one. In "
            "place of a DataLoader, return its dataset."
        )
    has_test = len(sets) == 2 and sets[1] is not None
    return {"training": next(iter(sets), None)} | ({"test": sets[1]} if has_test else {})


def _joined(sets: list[Columns], name: str) -> Columns:
    """The training set's rows, and then the test set's."""
    check_size(
        sum(values.size for each in sets for values in each.values()),
        f"The data of {name}",
        "Return fewer or smaller examples.",
    )
    forms = []
    for part, columns in zip(("training", "test"), sets, strict=False):
        for key, values in columns.items():
            check_values(values, f"{key} of the {part} set of {name}", text=key == TARGET)
        # Integer labels may go with float ones, but pixels cannot go with scaled pixels.
        forms.append(
            {
                key: f"{'' if key == TARGET else values.dtype} {values.shape[1:]}".strip()
                for key, values in columns.items()
            }
        )
    if forms[0] != forms[-1]:
        raise UserError(
            f"The training examples of {name} are {forms[0]}, and its test examples {forms[1]}. "
            "Give both the same transform."
        )
    return {key: np.concatenate([each[key] for each in sets]) for key in sets[0]}


def _inputs(columns: Columns, images: set[str], name: str) -> tuple[np.ndarray, Layout | None]:
    """Whole numbers are tokens, unless they are pixels."""
    if (x := columns.get(INPUT)) is not None:
        x = x[:, None] if x.ndim == 1 else x
        if x.dtype.kind == "f" or (x.dtype == np.uint8 and x.ndim > 2):
            return x, None
        return x.astype(np.float32 if images or x.dtype.kind == "b" else np.int64), None
    batch = {key: torch.from_numpy(values) for key, values in columns.items()}
    batch |= {key: batch[key].float() for key in images}
    layout = Layout.of(batch)
    try:
        return layout.pack(batch).numpy(), layout
    except ValueError as error:
        raise UserError(f"In the data of {name}, {error}.") from error


def _targets(
    y: np.ndarray, task: str, names: tuple[str, ...], name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """As in a PyTorch loop, integers are the numbers of classes, and floats are quantities.

    Floats that are all 0 or 1 are the labels of a single logit.
    """
    what = f"the targets of {name}"
    if y.size > len(y) or y.dtype.kind not in "biuf":
        return targets_of(y, task, what)
    y = y.reshape(-1)
    if task == "auto":
        are_labels = y.dtype.kind != "f" or np.isin(y, (0, 1)).all()
        task = "classification" if are_labels else "regression"
    if task == "regression" or y.min() == y.max() or y.min() < 0 or (y % 1).any():
        return targets_of(y, task, what)
    if (count := int(y.max()) + 1) > max(len(names), min(_MOST_CLASSES, max(1_000, len(y)))):
        raise UserError(
            f"The targets of {name} are integers up to {count - 1:,}, too many for classes. "
            "Number the classes from 0, or add data.task=regression for a quantity."
        )
    return y.astype(np.int64), names if len(names) == count else tuple(map(str, range(count)))


def _class_names(dataset: Any) -> tuple[str, ...]:
    """Those that a torchvision data set has."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", ())
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
