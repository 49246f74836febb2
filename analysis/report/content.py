"""Everything that a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from ..ranking.axes import Axis, find_axes
from ..results import Measure
from ..status import Status
from ..tables import Tables

MISSING_COLUMNS = ("run", "state", "reason")


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Content:
    """A study's results.

    `runs` has the leading columns of every run, finished or not, and `missing` the `run`, `state`
    (failed or unfinished) and `reason` of those that the tables lack in whole or in part.
    """

    name: str
    runs: pd.DataFrame
    tables: Tables
    ranking: pd.DataFrame
    missing: pd.DataFrame
    measures: Mapping[str, Measure] = field(default_factory=dict)
    commands: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return find_axes(self.runs)

    @cached_property
    def keys(self) -> list[str]:
        """Columns that tell the runs apart: one of each set of keys that change together."""
        keys = [axis.name for axis in self.axes if axis.name != "run"]
        return keys if keys and not self.runs.duplicated(keys).any() else [*keys, "run"]

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """The summary's rows that have a number, with the marks `at_null` and `violated`."""
        rows = self.tables.summary[self.tables.summary["mean"].notna()]
        return rows.assign(
            at_null=rows["status"] == Status.AT_NULL, violated=rows["status"] == Status.VIOLATED
        )

    def bounded_gap(self, measure: str) -> str | None:
        return self.measures[measure].bounds if measure in self.measures else None
