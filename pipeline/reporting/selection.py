"""The runs, measures and labels that a user chose for one table or figure, checked by name."""

import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import pandas as pd

from ...analysis.families import FAMILIES
from ...analysis.figures.labels import Labels, Quantity
from ...analysis.figures.plot import PARAMETERS
from ...analysis.key_values import is_named, is_number, ordered, row_order, setting
from ...analysis.loss_kinds import LOSS_KIND
from ...analysis.results import PUBLISHED, STANDARD
from ...analysis.tables import Tables
from ...analysis.wording import MATH, counted, listed
from ..store.labels import training_settings
from ..store.runs import Run
from ..store.study import EXTEND, StudyIndex
from ..support.errors import UserError

# Several names, as a list or with commas between them.
Names = str | Sequence[str]
# Conditions such as `model.width>=64`, or each key's wanted value or values.
Where = str | Sequence[str] | Mapping[str, Any]

_CONDITION = re.compile(r"([^<>!=]+)(<=|>=|!=|<|>|=)(.*)", re.DOTALL)
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORMULA = re.compile(r"(?<!\\)\$(.+?)(?<!\\)\$")
# Labels for what is neither a measure nor a key.
_OTHER_NAMES = ("epoch", "step", "seeds", "error", "loss", "value", LOSS_KIND, STANDARD, PUBLISHED)
_WHAT_HAS_LABELS = "Label what the table or the figure shows, as in 'error_gap=Gap'."


@dataclass(frozen=True)
class Selection:
    """Some of a study's runs. `runs` is indexed by run, and has the tables' leading columns."""

    index: StudyIndex
    tables: Tables
    runs: pd.DataFrame

    @classmethod
    def of(cls, index: StudyIndex, tables: Tables, where: Where = ()) -> "Selection":
        """The runs that meet all conditions. Listed values also give the runs their order."""
        labels = [index.labels[place] for place in row_order(index.labels)]
        runs = pd.DataFrame(labels, dtype=object).set_index("run", drop=False)
        chosen = cls(index, tables, runs.rename_axis(None))
        for key, relation, values in _conditions(where):
            chosen = replace(chosen, runs=chosen.runs.loc[chosen._meeting(key, relation, values)])
        if chosen.summary.empty:
            raise UserError(
                "None of these runs has finished. `gapscope status` shows how far they are."
            )
        return chosen

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The summary's rows of the chosen runs."""
        summary = self.tables.summary
        return summary[summary.run.isin(self.runs.index)]

    @cached_property
    def measures(self) -> list[str]:
        return list(self.tables.summary.measure.unique())

    @cached_property
    def seed_counts(self) -> pd.Series:
        """How many seeds each chosen run has, with or without a value."""
        return self._of_runs(lambda run: len(run.seeds))

    def lacks_seeds(self, rows: pd.DataFrame) -> pd.Series:
        """Whether each of the summary's `rows` rests on fewer seeds than its run has."""
        return rows.seeds < rows.run.map(self.seed_counts).astype(float)

    @cached_property
    def _settings(self) -> pd.DataFrame:
        """Every key of the chosen runs, also those that the tables have no column for."""
        rows = self._of_runs(
            lambda run: training_settings(run.config) | {PARAMETERS: run.facts.parameters}
        )
        return pd.DataFrame(list(rows), self.runs.index, dtype=object)

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.runs, *self._settings]))

    def is_key(self, name: str) -> bool:
        return name in self.runs or name in self._settings

    def column(self, key: str) -> pd.Series:
        """Each chosen run's value of a key."""
        if not self.is_key(key):
            raise unknown("key", key, self.keys)
        values = self.runs[key] if key in self.runs else self._settings[key]
        return values.map(lambda v: str(v) if isinstance(v, list | tuple) else v).astype(object)

    def quantities(self, names: Names, variant: str = STANDARD) -> list[Quantity]:
        """`NAME` is in `variant` if the measure has that one, and `NAME:VARIANT` in its own."""
        if variant not in (STANDARD, PUBLISHED):
            raise unknown("variant", variant, (STANDARD, PUBLISHED))
        summary, found = self.tables.summary, []
        for text in split_names(names):
            name, _, wanted = (text, "", "") if text in self.measures else text.partition(":")
            if name not in self.measures:
                raise self._unknown_measure(name)
            offered = list(summary.variant[summary.measure == name].unique())
            if wanted and wanted not in offered:
                raise unknown(f"variant of {name}", wanted, offered)
            found.append(Quantity(name, wanted or (variant if variant in offered else offered[0])))
        return list(dict.fromkeys(found))

    def labels(self, given: Mapping[str, str] | None, math: bool, words: bool) -> Labels:
        """With `math`, what a label has between two dollar signs is a formula."""
        known = {*self.measures, *self.runs, *_OTHER_NAMES}
        given = {str(old): with_math(str(new), math) for old, new in (given or {}).items()}
        if given.keys() - known:
            summary = self.tables.summary[["measure", "variant"]].drop_duplicates()
            known |= {*(summary.measure + ":" + summary.variant), *self.keys}
            # Of all runs, so that one list of labels serves every selection from a study.
            for label in self.index.labels:
                shown = {key: setting(value) for key, value in label.items()}
                known |= {*shown.values(), *(f"{key}:{value}" for key, value in shown.items())}
        for old in given.keys() - known:
            raise unknown("measure, key or value", old, sorted(known), _WHAT_HAS_LABELS)
        labels = Labels(given, words)
        for key, column in self.runs.items() if given else ():
            values = {setting(value): value for value in column}.values()
            if len({labels.value(str(key), value) for value in values}) < len(values):
                raise UserError(f"Two values of {key} have the same label. Give one another.")
        return labels

    def caveats(self, rows: pd.DataFrame) -> list[str]:
        """What a reader of some of the summary's `rows` must know about the runs behind them."""
        sentences = []
        if absent := len(self.runs) - self.summary.run.nunique():
            sentences.append(f"Unfinished: {counted(absent, 'run')}.")
        if missed := rows.run[rows.note.str.contains("never reached train.stop_loss")].nunique():
            sentences.append(f"In {counted(missed, 'run')}, seeds never reached train.stop_loss.")
        return sentences

    def extension(self, override: str) -> str:
        """The command that adds something to all the study's runs."""
        return EXTEND + shlex.join([str(self.index.folder.path), override])

    def _of_runs(self, value: Callable[[Run], Any]) -> pd.Series:
        names = (label["run"] for label in self.index.labels)
        runs = dict(zip(names, self.index.runs, strict=True))
        return pd.Series([value(runs[name]) for name in self.runs.index], self.runs.index)

    def _meeting(self, key: str, relation: str, values: list[str]) -> list[str]:
        column = self.column(key)
        if relation in _COMPARISONS:
            if len(values) != 1 or not is_number(values[0]):
                raise UserError(f"{key}{relation} needs one number, not '{','.join(values)}'.")
            compare, limit = _COMPARISONS[relation], float(values[0])
            runs = [run for run, v in column.items() if is_number(v) and compare(float(v), limit)]
        else:
            runs = []
            for text in values:
                equal = [run for run, value in column.items() if is_named(value, text)]
                if (key, text) == ("train.batch_size", "full"):  # a run holds the number
                    equal = list(column.index[column == self.column("data.n_train")])
                if not equal:
                    raise unknown(f"run with {key}", text, map(setting, ordered(column)))
                runs += equal
            if relation == "!=":
                runs = list(column.index.difference(runs, sort=False))
        if not runs:
            present = listed(list(map(setting, ordered(column))))
            raise UserError(f"No run has {key}{relation}{','.join(values)}. There are {present}.")
        return list(dict.fromkeys(map(str, runs)))

    def _unknown_measure(self, name: str) -> UserError:
        for family in FAMILIES[1:]:
            if any(measure.name == name for measure in family.measures):
                command = self.extension(f"measures=[{family.name}]")
                return UserError(f"The study has not measured {name}. Add it with `{command}`.")
        return unknown("measure", name, self.measures)


def unknown(kind: str, name: str, choices: Iterable[str], otherwise: str = "") -> UserError:
    """The error for a mistyped name, with up to four near misses, or else the choices.

    `otherwise` stands in for choices that are too many to list.
    """
    choices = list(dict.fromkeys(choices))
    close = [each for each in choices if each.rpartition(".")[2] == name]
    close += get_close_matches(name, choices, 4)
    close += [each for each in choices if len(name) > 2 and name.lower() in each.lower()]
    offer = " or ".join(f"'{each}'" for each in list(dict.fromkeys(close))[:4])
    remedy = f"Did you mean {offer}?" if close else otherwise
    remedy = remedy or f"Choose from {listed(choices, 40)}."
    return UserError(f"The study has no {kind} '{name}'. {remedy}")


def split_names(names: Names) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in parts if name.strip()]


def with_math(label: str, math: bool) -> str:
    """The label with `MATH` in place of the dollar signs around its formulas, if `math`."""
    label = label.replace(MATH, "")
    return _FORMULA.sub(rf"{MATH}\1{MATH}", label).replace(r"\$", "$") if math else label


def _conditions(where: Where) -> list[tuple[str, str, list[str]]]:
    if isinstance(where, Mapping):
        several = list | tuple | set | range
        listing = {key: v if isinstance(v, several) else [v] for key, v in where.items()}
        return [(key, "=", list(map(setting, values))) for key, values in listing.items()]
    conditions = []
    for text in [where] if isinstance(where, str) else where:
        if not (found := _CONDITION.fullmatch(text)):
            examples = "optimizer=sgd,adam, data.label_noise!=0 or 'model.width>=64'"
            raise UserError(f"'{text}' is not a condition on a key. Write one such as {examples}.")
        # A comma within brackets belongs to a list, as in train.augment=[crop,flip].
        values = re.split(r",(?![^\[]*\])", found[3])
        conditions.append((found[1].strip(), found[2], [value.strip() for value in values]))
    return conditions
