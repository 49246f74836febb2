"""`gapscope table`: one table for a paper, with a row for each run and the chosen measures."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from io import StringIO
from math import isfinite, isnan

import pandas as pd

from ...analysis.explanations import label_noise_note
from ...analysis.figures.study import in_order, swept
from ...analysis.loss_kinds import LOSS_KIND, kind_of_runs
from ...analysis.report.content import Cell, Grid, cells_of
from ...analysis.report.exports import Sheet, latex_table, markdown_table, write_csv
from ...analysis.results import PUBLISHED, STANDARD
from ...analysis.status import PARTIAL_MARK, Status, legend_of
from ...analysis.tables import GROUPS, standard_rows, targets_of
from ...analysis.wording import MATH, listed
from ..support.errors import UserError, nearest
from .selection import Names, Selection, split_names

FORMATS = ("latex", "markdown", "csv")
_MOST_DIGITS = 15
_ON_TEST_LABELS = ("test_error", "test_loss", "error_gap", "loss_gap")
_TEST_LABELS = {
    STANDARD: "Test labels are as noisy as the training labels.",
    PUBLISHED: "The published variants take the clean test labels.",
}
_NO_NUMBER = {
    "n/a": "n/a: not applicable.",
    "–": "–: not measured.",
}


@dataclass(frozen=True)
class PaperTable:
    """`grid` has the printed text. `settings` has its keys' columns, with numbers as numbers."""

    grid: Grid
    settings: pd.DataFrame
    legend: str

    def frame(self, numbers: bool = False) -> pd.DataFrame:
        """Cells as text, or with `numbers` the unrounded mean, standard error and status."""
        columns: dict[str, list] = {}
        for name, cells in self.grid.measures.items():
            if numbers:
                columns[name] = [cell.value for cell in cells]
                columns[f"{name} stderr"] = [cell.stderr for cell in cells]
                columns[f"{name} status"] = [cell.note for cell in cells]
            else:
                columns[name] = list(map(str, cells))
        frame = self.settings.assign(**columns).rename(columns=_with_dollars)
        frame.attrs["legend"] = _with_dollars(self.legend)
        return frame

    def text(self, format: str, transpose: bool = False) -> str:
        if format not in FORMATS:
            raise UserError(f"There is no format '{format}'. {nearest(format, FORMATS)}")
        if format != "csv":
            write = latex_table if format == "latex" else markdown_table
            return write(Sheet.of(self.grid, transpose), self.legend)
        columns = dict(self.grid.keys)
        for name, cells in self.grid.measures.items():
            columns[name] = ["" if isnan(cell.value) else cell.text for cell in cells]
            columns[f"{name} stderr"] = [cell.error for cell in cells]
            columns[f"{name} status"] = [cell.note for cell in cells]
        lines = [[name, *column] for name, column in columns.items()]
        header, *rows = lines if transpose else zip(*lines, strict=True)
        frame = pd.DataFrame(rows, columns=list(map(_with_dollars, header))).map(_with_dollars)
        write_csv(frame, text := StringIO())
        return text.getvalue()


def paper_table(
    chosen: Selection,
    measures: Names = (),
    variant: str = STANDARD,
    keys: Names = (),
    labels: Mapping[str, str] | None = None,
    math: bool = False,
    digits: int | None = None,
) -> PaperTable:
    """docs/paper.md describes the arguments."""
    if digits is not None and digits not in range(_MOST_DIGITS + 1):
        raise UserError(f"digits must be from 0 to {_MOST_DIGITS}, not {digits}.")
    quantities = chosen.quantities(measures or _usual_measures(chosen), variant)
    names = chosen.labels(labels, math, words=False)
    runs = _key_columns(chosen, split_names(keys))
    parts = [quantity.rows(chosen.summary) for quantity in quantities]
    rows, seeds = pd.concat(parts, ignore_index=True), chosen.seed_counts
    caveats = chosen.caveats(rows)
    if LOSS_KIND in rows and len(set(kinds := kind_of_runs(rows)) - {""}) > 1:
        runs[LOSS_KIND] = kinds.reindex(runs.index).replace("", None).astype(object)
        caveats.append("Values in units of the loss compare only within one kind of loss.")
    if label_noise_note(chosen.summary):  # which is too long for a paper
        variants = set(rows.variant[rows.measure.isin(_ON_TEST_LABELS)])
        caveats += [text for name, text in _TEST_LABELS.items() if name in variants]
    if seeds.nunique() > 1:
        runs["seeds"] = seeds.astype(object)
    runs = in_order(runs)
    headings = [*map(names.key, runs), *map(names.quantity, quantities)]
    if twice := [heading for heading in headings if headings.count(heading) > 1]:
        raise UserError(f"Two columns have the heading '{twice[0]}'. Give one another label.")

    shown = {names.key(key): [names.value(key, value) for value in runs[key]] for key in runs}
    columns = {
        names.quantity(quantity): _cells(chosen, part, runs.index, digits)
        for quantity, part in zip(quantities, parts, strict=True)
    }
    settings = pd.DataFrame(index=range(len(runs)))
    for key in runs:
        texts = list(map(_with_dollars, shown[names.key(key)]))
        settings[names.key(key)] = texts if names.renames(key, runs[key]) else list(runs[key])
    legend = " ".join([*_legend(columns, seeds), *caveats])
    return PaperTable(Grid(variant, shown, columns), settings, legend)


def _usual_measures(chosen: Selection) -> list[str]:
    """The test error and the gaps, each with the tightest of its main bounds, which fit a page."""
    names = []
    for kind, bounds in replace(chosen.tables, summary=chosen.summary).overview():
        rows = standard_rows(chosen.summary, *bounds).dropna(subset="mean")
        merits = rows.assign(doubted=rows.status != Status.OK).groupby("measure")
        ranked = merits.agg({"doubted": "any", "mean": "median"}).sort_values(["doubted", "mean"])
        best = list(ranked.index[:1])
        names += [*targets_of(kind, best), *best]
    first = [name for name in ("test_error", "test_loss") if name in chosen.measures][:1]
    return [name for name in (*first, *names) if name in chosen.measures]


def _key_columns(chosen: Selection, wanted: list[str]) -> pd.DataFrame:
    """The wanted keys, or those that vary. `run` is added if they do not tell the runs apart."""
    runs = chosen.runs
    if wanted:
        columns = pd.DataFrame({key: chosen.column(key) for key in wanted})
        if others := swept(runs.drop(columns="run"), given=columns):
            raise UserError(
                f"The runs also differ in {listed(others)}, and a row is never an average over "
                f"runs. Add {others[0]} to the keys, or choose a value with --where."
            )
    else:
        varying = [key for key in runs.columns[1:] if runs[key].nunique(dropna=False) > 1]
        # A key that only some optimizers or models have says nothing more, unless it was swept.
        groups = runs[list(GROUPS)]
        implied = [
            k for k in varying if runs[k].isna().any() and not swept(runs[[k]], given=groups)
        ]
        columns = runs[[key for key in varying if key not in implied]].copy()
    ambiguous = columns.duplicated().any() if len(columns.columns) else len(runs) > 1
    return columns.assign(run=runs.run) if ambiguous else columns


def _cells(chosen: Selection, rows: pd.DataFrame, runs: pd.Index, digits: int | None) -> list[Cell]:
    """A cell for each of `runs`. Its `note` is its status and marks in words, for a CSV file."""
    partial = chosen.lacks_seeds(rows).tolist()
    facts = (rows[name].tolist() for name in ("run", "status", "vacuous"))
    cells = {}
    for cell, run, status, vacuous, lacks_seeds in zip(
        cells_of(rows), *facts, partial, strict=True
    ):
        if isfinite(cell.value):
            status += "; vacuous" * vacuous + "; some seeds left out" * lacks_seeds
            cell = cell._replace(marks=cell.marks + PARTIAL_MARK * lacks_seeds)
            if digits is not None:
                error = cell.error and f"{cell.stderr:.{digits}f}"
                cell = cell._replace(text=f"{cell.value:z.{digits}f}", error=error)
        cells[run] = cell._replace(note=status)
    summary = chosen.summary
    finished = set(summary.run.unique())
    failed = finished - set(summary.run[summary.status != Status.FAILED].unique())

    def absent(run: str) -> Cell:
        state = "failed" if run in failed else "not measured" if run in finished else "unfinished"
        return Cell(state.replace("not measured", "–"), note=state)

    return [cells.get(run) or absent(run) for run in runs]


def _legend(columns: Mapping[str, list[Cell]], seeds: pd.Series) -> list[str]:
    """What the numbers are, and the meaning of only those marks that occur."""
    cells = [cell for column in columns.values() for cell in column]
    counts = " to ".join(dict.fromkeys(map(str, (seeds.min(), seeds.max()))))
    what = "One seed" if counts == "1" else f"Mean over {counts} seeds"
    sentences = [f"{what} ± standard error." if any(c.error for c in cells) else f"{what}."]
    marks, texts = "".join({cell.marks for cell in cells}), {cell.text for cell in cells}
    sentences += filter(None, [legend_of(marks)])
    return sentences + [meaning for text, meaning in _NO_NUMBER.items() if text in texts]


def _with_dollars(text: str) -> str:
    return text.replace(MATH, "$")
