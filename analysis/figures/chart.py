"""What a figure shows, as numbers and labels, and the words for keys.

Nothing here imports matplotlib, so finding that a figure is up to date does not load it.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from ..status import NUMBERED
from ..wording import listed

DATA_SETS = {
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
}
_VALUES = {
    "model": {"mlp": "MLP", "cnn": "CNN", "nin": "NiN", "resnet18": "ResNet-18", "vgg16": "VGG-16"},
    "optimizer": {"sgd": "SGD", "sgld": "SGLD", "adam": "Adam", "adamw": "AdamW", "sam": "SAM"},
    "data": {},
}
# Each key's name and unit.
_KEYS = {
    "data.n_train": ("training set size", "examples"),
    "data.label_noise": ("label noise", "share of labels redrawn"),
    "data.resize": ("image side", "pixels"),
    "model.width": ("width", "units or channels"),
    "model.depth": ("depth", "layers or blocks"),
    "optimizer.lr": ("learning rate", ""),
    "optimizer.momentum": ("momentum", ""),
    "optimizer.weight_decay": ("weight decay", ""),
    "optimizer.noise_var": ("noise variance", ""),
    "train.batch_size": ("batch size", "examples"),
    "train.epochs": ("epochs", ""),
    "train.label_smoothing": ("label smoothing", ""),
    "train.mixup": ("mixup α", ""),
    "train.augment": ("augmentation", ""),
    "train.loss": ("loss", ""),
    "model.dropout": ("dropout", ""),
    "optimizer.rho": ("SAM's ρ", ""),
    "optimizer.clip": ("gradient clipping", ""),
}

# The series of a panel's upper limit on useful bounds. It is drawn as a guide, not as data.
VACUOUS = "vacuous above this line"
# The series of a forest plot.
CLEAR, UNCLEAR = "p < 0.05 after Holm's correction", "p ≥ 0.05 after Holm's correction"
UNTESTED = "no test"
# What lies between `low` and `high`. Each has a shape of its own: a thin bar or a band, a thick
# pale bar, and a box.
STANDARD_ERROR, INTERVAL = "standard error", "95% interval"
MIDDLE_HALF = "middle half of the runs"
# With `auto`, the values decide between a linear and a logarithmic axis.
Scale = Literal["auto", "linear", "log", "symlog"]
COLUMNS = ["series", "measure", "variant", "x", "y", "low", "high", "status"]
HEAT_MAPS = ("agreement", "sign_error")


@dataclass(frozen=True)
class Panel:
    """One pair of axes. `rows` has `COLUMNS`: `series` picks the colour and `variant` the dashes.

    | kind | x | y |
    | --- | --- | --- |
    | points | a swept key's value | a final value, between `low` and `high` |
    | curves | the epoch | a value along training, between `low` and `high` |
    | scatter | a measure, between `x_low` and `x_high` | another, between `low` and `high` |
    | forest | a comparison's name | a difference, between `low` and `high` |
    | correlations | a measure's name | a correlation, between `low` and `high` |
    | agreement, sign_error | a measure's name | its cell in the heat map's column `series` |
    | path | with `y` and `z`, a position | at the time `step` |

    If `rows` has a column `style`, that picks the dashes and the marker, by its place in `styles`.
    """

    kind: Literal[
        "points", "curves", "scatter", "forest", "correlations", "agreement", "sign_error", "path"
    ]
    title: str
    xlabel: str
    ylabel: str
    rows: pd.DataFrame
    xscale: Scale = "auto"
    yscale: Scale = "auto"
    styles: tuple[str, ...] = ()
    spread: str = STANDARD_ERROR


@dataclass(frozen=True)
class Chart:
    """`panels` fill a grid of `columns` row by row. `caption` and `footer` are printed under them.

    A chart with neither is for a paper, and its legend tells of the points that have no value.
    With `facets`, the panels share their x axis and only the outer ones are labelled. `width` is
    in inches, and follows from the panels by default. `notes` are for the terminal, and `lead`
    is printed under the title.
    """

    name: str
    title: str
    caption: str
    panels: list[Panel]
    columns: int
    footer: str
    facets: bool = False
    width: float | None = None
    notes: tuple[str, ...] = ()
    lead: str = ""

    @property
    def for_paper(self) -> bool:
        return not (self.caption or self.footer)

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """Every plotted number, under its panel's labels."""
        parts = [
            p.rows.assign(panel=p.title, x_axis=p.xlabel, y_axis=p.ylabel, spread=p.spread)
            for p in self.panels
        ]
        numbers = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
        leading = ["panel", "x_axis", "y_axis"]
        return numbers[[*leading, *numbers.columns.drop(leading)]]

    def fingerprint(self) -> str:
        """Changes when any number or label does."""
        labels = [vars(panel) | {"rows": None} for panel in self.panels]
        text = repr([replace(self, panels=[]), labels]) + self.numbers.to_csv()
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def absences(self) -> str:
        """What the panels leave out for want of a value, by status."""
        absent = self.numbers[self.numbers.y.isna()]
        sentences = []
        for status, rows in absent.groupby("status", sort=False):
            names = listed(list(rows.measure.unique()), 4)
            cause = "undefined" if status in NUMBERED else status
            sentences.append(f"Points left out as {cause}: {names}.")
        return " ".join(sentences)


def key_name(key: str) -> str:
    return _KEYS.get(key, (key, ""))[0]


def key_axis(key: str) -> str:
    name, unit = _KEYS.get(key, (key, ""))
    return f"{name} ({unit})" if unit else name


def value_name(key: str, value: Any) -> str:
    if pd.isna(value):
        return "none"
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    return _VALUES.get(key, {}).get(text, text)


def setting_name(key: str, value: Any) -> str:
    """Such as `SGLD` or `width 64`."""
    name = value_name(key, value)
    return name if key in _VALUES else f"{key_name(key)} {name}"
