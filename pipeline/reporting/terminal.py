"""The short table and the notices that end `gapscope run` and `gapscope report`."""

from pathlib import Path

import pandas as pd

from ...analysis.bound_kinds import BOUND_KINDS, RISK
from ...analysis.key_values import setting
from ...analysis.loss_kinds import MIXED_LOSSES, loss_kinds
from ...analysis.report.content import MARKS, Cell, Content, Grid, grids, split_grid
from ...analysis.report.findings import certificates, seed_warnings, violations
from ...analysis.report.over_time import over_time
from ...analysis.results import STANDARD
from ...analysis.tables import standard_rows, targets_of
from ...analysis.wording import number, with_error
from ..support.terminal import console, say, show_table
from .write import Report

# A bound's standard error is printed once it is this share of the bound.
_LARGE_ERROR = 0.25
_MOST_ROWS = 40
_MOST_PROBLEMS = 10
_MOST_CHANGES = 12


def show_report(report: Report) -> int:
    """Print the gaps beside the main bounds, and what is missing. Returns the exit status."""
    content = report.content()
    if len(content.tables.summary):
        _show_gaps_and_bounds(content)
        _show_paired(report.paired)
        for line in over_time(content.tables.over_time)[:1]:
            say(line)
        configs = [job.config for job in report.study.jobs]
        if families := dict.fromkeys(name for config in configs for name in config.measures):
            say(f"The tables hold the families {', '.join(families)}.")
    for warning in seed_warnings(content):
        say(warning)
    problems = sorted(report.incomplete, key=lambda problem: not problem.failed)
    for problem in problems[:_MOST_PROBLEMS]:
        state = "Failed" if problem.failed else "Missing"
        say(f"{state}: run {report.study.titles[problem.run]}, {problem.seeds}. {problem.reason}")
    if len(problems) > _MOST_PROBLEMS:
        say(f"missing.csv lists all {len(problems)} failed or unfinished runs.")
    say("Wrote" if report.fresh else "Up to date:")
    folder = report.study.folder
    for path in filter(Path.exists, (folder.tables, folder.figures, folder.report)):
        say(f"  {path}")
    return int(report.failed)


def _show_gaps_and_bounds(content: Content) -> None:
    """The certificates and what they say, and then a table of the gaps and their bounds."""
    marks, targets, bounds = "", [], []
    for kind, names in content.tables.overview():
        if kind is BOUND_KINDS[RISK]:
            marks += _show_table(content, targets_of(kind, names), names)
            say("\n".join([*certificates(content), ""]))
        else:
            targets.append(kind.target)
            bounds += names
    marks += _show_table(content, targets, bounds)
    say("Standard variants, mean over seeds ± standard error.")
    say("A gap's standard error covers the seeds, the test set and the pool.")
    if loss_kinds(content.tables.summary).any():
        say(MIXED_LOSSES)
    for mark, meaning in MARKS.items():
        if mark in marks:
            say(f"{mark} {meaning}")
    for sentence in violations(content):
        say(sentence)
    if (more := content.tables.summary["run"].nunique() - _MOST_ROWS) > 0:
        say(f"{more} more runs are in summary.csv.")


def _show_paired(paired: pd.DataFrame) -> None:
    """How the test error and its gap change along each key, if that takes only a few lines."""
    rows = standard_rows(paired, "test_error", "error_gap")
    rows = standard_rows(paired, "test_loss", "loss_gap") if rows.empty else rows
    rows = rows[rows["difference"].notna() & (loss_kinds(rows) == "")]
    lines: dict[str, dict[str, str]] = {}
    for row in rows.to_dict("records"):
        change = f"{row['key']}: {setting(row['baseline'])} to {setting(row['value'])}"
        size = with_error(row["difference"], row["high"] - row["difference"])
        sign = "+" if row["difference"] > 0 else ""
        lines.setdefault(change, {})[row["measure"]] = sign + "±".join(filter(None, size))
    if 0 < len(lines) <= _MOST_CHANGES:
        names = list(rows["measure"].unique())
        say("\nChanges, seed by seed, ± their 95% interval. paired.csv has notes and all measures.")
        show_table(
            ["change", *names], ([c, *(x.get(n, "") for n in names)] for c, x in lines.items())
        )
        say("")


def _show_table(content: Content, targets: list[str], bounds: list[str]) -> str:
    """Returns the marks that it printed."""
    wholes = grids(content, STANDARD, targets + bounds, content.keys)
    return "".join(_show_grid(whole, targets) for whole in wholes)


def _show_grid(whole: Grid, targets: list[str]) -> str:
    if whole.loss_kind:
        say(f"\nIn {whole.loss_kind}:")
    short = [key.rpartition(".")[2] for key in whole.keys]
    keys = {
        _stacked(brief if short.count(brief) == 1 else key): cells[:_MOST_ROWS]
        for brief, (key, cells) in zip(short, whole.keys.items(), strict=True)
    }
    measures = {
        _stacked(name): [_brief(cell, name in targets) for cell in cells[:_MOST_ROWS]]
        for name, cells in whole.measures.items()
    }
    for part in split_grid(Grid(STANDARD, keys, measures), console().width):
        show_table([*part.keys, *part.measures], (left + right for left, right in part.rows()))
    return "".join(cell.marks for cells in measures.values() for cell in cells)


def _stacked(name: str) -> str:
    """A heading with a word on each line."""
    return name.replace("_", "\n")


def _brief(cell: Cell, is_target: bool) -> Cell:
    """A bound's small error is left out, so that gaps and bounds fit in 80 columns."""
    if not cell.error:
        return cell
    matters = is_target or cell.stderr >= _LARGE_ERROR * abs(cell.value)
    text = f"{cell.text}±{cell.error}" if matters else number(cell.value)
    return cell._replace(text=text, error="")
