"""What a report is made from, and the summary as a grid with runs down and measures across.

The LaTeX and Markdown files and the terminal show such grids.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite, nan
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..bound_kinds import BOUND_KINDS, RISK
from ..key_values import changed_keys, setting
from ..loss_kinds import by_loss_kind
from ..ranking.inputs import Axis, find_axes
from ..results import GAPS, STANDARD, Measure
from ..status import STATUS_MARKS, VACUOUS_MARK, Status
from ..tables import Tables, targets_of
from ..wording import with_error


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: Path


class Advice(NamedTuple):
    """A command to run next, and what it is for."""

    purpose: str
    command: str


@dataclass(frozen=True)
class Origin:
    """What only the page says of a study. `folder` is the study as a command names it."""

    folder: str = "."
    version: str = ""
    date: str = ""
    # The config keys that have one value in all runs, with those of the probes apart.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    probes: Mapping[str, Any] = field(default_factory=dict)
    # How many runs were trained in a user's own loop, and so by none of the commands.
    recorded: int = 0
    advice: Sequence[Advice] = ()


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
    paired: pd.DataFrame = field(default_factory=pd.DataFrame)
    origin: Origin = Origin()

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return find_axes(self.runs)

    @cached_property
    def keys(self) -> list[str]:
        """Columns that tell the runs apart: one of each set of keys that change together."""
        keys = [axis.name for axis in self.axes if axis.name != "run"]
        return keys if keys and not self.runs.duplicated(keys).any() else [*keys, "run"]

    @cached_property
    def key_texts(self) -> pd.DataFrame:
        """By run, the values of `keys` as they are written."""
        runs = self.runs.set_index("run", drop=False)
        return pd.DataFrame({key: list(map(setting, runs[key])) for key in self.keys}, runs.index)

    @cached_property
    def changed(self) -> dict[str, str]:
        """By run, the key that it changes in a one-at-a-time sweep. Empty for any other sweep."""
        keys = changed_keys({key: self.key_texts[key].tolist() for key in self.keys})
        return dict(zip(self.runs["run"], keys, strict=True)) if keys else {}

    @cached_property
    def measured_runs(self) -> pd.Index:
        """The runs that have a number."""
        return pd.Index(self.numbers["run"].unique())

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """The summary's rows that have a number, with the marks `at_null` and `violated`."""
        rows = self.tables.summary[self.tables.summary["mean"].notna()]
        return rows.assign(
            at_null=rows["status"] == Status.AT_NULL, violated=rows["status"] == Status.VIOLATED
        )

    @cached_property
    def bounds(self) -> dict[str, str]:
        """Each bound's kind, by its name."""
        return {name: each.bounds for name, each in self.measures.items() if each.bounds}

    @cached_property
    def targets(self) -> set[str]:
        """The gaps, and any other measure that a bound is compared with."""
        return {
            *GAPS,
            *(t for n, k in self.bounds.items() for t in targets_of(BOUND_KINDS[k], [n])),
        }

    @cached_property
    def certificates(self) -> list[str]:
        """The bounds on the true error."""
        seeds = self.tables.seeds
        return list(seeds["measure"][seeds["bounds"] == RISK].unique())


class Cell(NamedTuple):
    """One value of a grid. `text` is a rounded mean, or the status that says why there is none."""

    text: str
    error: str = ""
    marks: str = ""
    value: float = nan
    note: str = ""
    stderr: float = nan

    def __str__(self) -> str:
        return self.text + (f" ± {self.error}" if self.error else "") + self.marks


@dataclass(frozen=True)
class Grid:
    """Columns by heading, all of one length. `keys` say which run a row is."""

    variant: str
    keys: dict[str, list[str]]
    measures: dict[str, list[Cell]]
    # The kind of loss that its measures are in, if the study has several.
    loss_kind: str = ""

    @property
    def title(self) -> str:
        kind = f", in {self.loss_kind}" if self.loss_kind else ""
        return f"{self.variant.capitalize()} variant{kind}"

    def rows(self) -> Iterator[tuple[tuple[str, ...], tuple[Cell, ...]]]:
        parts = (zip(*columns.values(), strict=True) for columns in (self.keys, self.measures))
        return zip(*parts, strict=True)


def variants(content: Content) -> list[str]:
    """The standard variant, and any other that has a number."""
    return list(dict.fromkeys([STANDARD, *content.numbers["variant"].unique()]))


def measured(content: Content, variant: str) -> list[str]:
    """The measures that have a number in some run.

    Test errors and their certificates come first, then gaps, then bounds, and then the rest.
    """
    names = content.numbers["measure"][content.numbers["variant"] == variant].unique()
    groups = content.targets - {*GAPS}, content.certificates, GAPS, content.bounds
    return sorted(names, key=lambda name: [name not in group for group in groups])


def grids(
    content: Content, variant: str, measures: Sequence[str], keys: Sequence[str]
) -> list[Grid]:
    """One row for each run that has one of `measures`, with or without a number.

    That is one grid, unless the runs' losses differ. Then the measures in units of the loss get a
    grid for each kind of loss, so that no column holds numbers that do not compare.
    """
    summary, found = content.tables.summary, []
    lost = content.missing[~content.missing["run"].isin(content.measured_runs)]
    states = {run: Cell(state) for run, state in zip(lost["run"], lost["state"], strict=True)}
    rows = summary[(summary["variant"] == variant) & summary["measure"].isin(measures)]
    for kind, part in sorted(by_loss_kind(rows), key=lambda each: bool(each[0])):
        places = zip(part["run"].tolist(), part["measure"].tolist(), strict=True)
        cells = dict(zip(places, cells_of(part), strict=True))
        runs = content.runs[content.runs["run"].isin(part["run"])]
        ids, blank, present = runs["run"].tolist(), Cell(""), set(part["measure"].unique())
        columns = {
            name: [cells.get((run, name), states.get(run, blank)) for run in ids]
            for name in measures
            if name in present
        }
        settings = {key: [setting(value) for value in runs[key]] for key in keys}
        found.append(Grid(variant, settings, columns, kind))
    return found


def cells_of(rows: pd.DataFrame) -> list[Cell]:
    """A cell for each of the summary's `rows`."""
    columns = (rows[name].tolist() for name in ("mean", "stderr", "status", "vacuous", "note"))
    return list(map(_cell, *columns))


def _cell(mean: float, stderr: float, status: str, vacuous: bool, note: str) -> Cell:
    if not isfinite(mean):
        return Cell("n/a" if status == Status.NOT_APPLICABLE else status, note=note)
    marks = (VACUOUS_MARK if vacuous else "") + STATUS_MARKS.get(status, "")
    return Cell(*with_error(mean, stderr), marks, mean, note, stderr)


def split_grid(whole: Grid, width: int) -> Iterator[Grid]:
    """Cut a grid into parts of at most `width` characters. Each has the keys and a measure."""

    def size(heading: str, cells: Sequence[object]) -> int:
        return 2 + max(map(len, [*heading.split("\n"), *map(str, cells)]))

    room = width + 2 - sum(size(*column) for column in whole.keys.items())
    taken: dict[str, list[Cell]] = {}
    used = 0
    for name, cells in whole.measures.items():
        needed = size(name, cells)
        if taken and used + needed > room:
            yield replace(whole, measures=taken)
            taken, used = {}, 0
        taken[name] = cells
        used += needed
    if taken:
        yield replace(whole, measures=taken)
