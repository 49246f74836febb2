"""A measure in one variant, and the words that a user's table or figure has for things."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from ..key_values import setting
from ..results import STANDARD
from ..tables import GROUPS
from .chart import DATA_SETS, key_name, value_name


class Quantity(NamedTuple):
    measure: str
    variant: str = STANDARD

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Its rows of the summary or the curves.

        A run has rows of another variant only where that differs, so its standard ones stand in.
        """
        rows = table[table.measure == self.measure]
        own = rows.variant == self.variant
        return rows[own | ((rows.variant == STANDARD) & ~rows.run.isin(rows.run[own].unique()))]


@dataclass(frozen=True)
class Labels:
    """`given` has the user's labels, by measure, MEASURE:VARIANT, key, value or KEY:VALUE.

    The rest keep their names. With `words`, keys and values get those of the default figures.
    """

    given: Mapping[str, str] = field(default_factory=dict)
    words: bool = True

    def quantity(self, quantity: Quantity) -> str:
        name, variant = quantity
        label = self.given.get(name, name)
        if variant != STANDARD:
            label += f" ({self.given.get(variant, variant)})"
        return self.given.get(f"{name}:{variant}", label)

    def key(self, key: str) -> str:
        return self.given.get(key, key_name(key) if self.words else key)

    def value(self, key: str, value: Any) -> str:
        text = setting(value)
        if (label := self._of_value(key, text)) is not None:
            return label
        if not (self.words and isinstance(value, str)):
            return text
        return DATA_SETS.get(text, text) if key == "data" else value_name(key, value)

    def renames(self, key: str, values: Iterable[Any]) -> bool:
        return any(self._of_value(key, setting(value)) is not None for value in values)

    def setting(self, key: str, value: Any) -> str:
        """Such as `SGLD` or `width = 64`. A value that has a label speaks for itself."""
        name = self.value(key, value)
        return name if key in GROUPS or self.renames(key, [value]) else f"{self.key(key)} = {name}"

    def _of_value(self, key: str, text: str) -> str | None:
        return self.given.get(f"{key}:{text}", self.given.get(text))
