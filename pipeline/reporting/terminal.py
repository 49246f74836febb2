"""The short table and the notices that end `gapscope run` and `gapscope report`."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ...analysis.bound_kinds import BOUND_KINDS
from ...analysis.families import ALWAYS, FAMILIES, MEASURES
from ...analysis.figures.labels import Quantity
from ...analysis.key_values import setting
from ...analysis.loss_kinds import MIXED_LOSSES, loss_kinds
from ...analysis.report.content import Cell, Content, Grid, grids, split_grid
from ...analysis.report.findings import certificates, ranking_verdict, seed_warnings, violations
from ...analysis.report.naming import base_sentence, brief_keys, run_name
from ...analysis.report.over_time import over_time
from ...analysis.results import PUBLISHED, STANDARD, Measure
from ...analysis.status import Status, legend_of
from ...analysis.tables import standard_rows
from ...analysis.wording import PLUS_MINUS, counted, listed, with_interval
from ..support.terminal import console, say, show_table
from .catalog import plugin_measures
from .write import Report

_MOST_ROWS = 40
_MOST_PROBLEMS = 10
_MOST_CHANGES = 12
_LONGEST_MEANING = 160
_CLEAN = f"test_error ({PUBLISHED})"
_CLEAN_MEANING = (
    "The error on the clean test labels. test_error and the gaps use test labels as noisy as the "
    "training labels."
)


def show_report(report: Report) -> int:
    """Print the main results, and what is missing. Returns the exit status."""
    content = replace(report.content(), measures=plugin_measures(report.study))
    if len(content.tables.summary):
        if len(content.runs) == 1:
            _paragraph(f"Run {report.study.titles[content.runs['run'].iloc[0]]}")
        show_results(content)
        _show_paired(report.paired)
        if content.numbers["run"].nunique() > 1:
            _paragraph(ranking_verdict(content))
        for line in over_time(content.tables.over_time)[:1]:
            _paragraph(line)
        if families := main_measures(content.tables.summary):
            _paragraph(
                f"summary.csv has all the measures of {listed(list(families), len(families))}, "
                "and `gapscope measures` explains them."
            )
    for warning in seed_warnings(content):
        _paragraph(warning)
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


def show_results(content: Content) -> None:
    """The test error and the gaps, then the best certificate and each family's main measure."""
    content = _with_clean_error(content)
    summary, measures = content.tables.summary, MEASURES | dict(content.measures)
    gaps, others = _gaps(summary), _others(content, measures)
    meanings = {name: _meaning(content, name, measures) for name in [*gaps, *others]}
    wholes = grids(content, STANDARD, list(meanings), [*content.keys, "run"])
    seeds = standard_rows(summary, "loss_gap").set_index("run")["seeds"]
    if len(content.runs) == 1:
        cells = {name: cell for whole in wholes for name, (cell,) in whole.measures.items()}
        rows = ((name, cell, meanings[name]) for name, cell in cells.items())
        show_table(["measure", "value", "meaning"], rows)
    else:
        for whole in wholes:
            _show_runs(content, whole, gaps, seeds)
        if content.changed:
            _paragraph(base_sentence(content))
        for name in [*[_CLEAN] * (_CLEAN in gaps), *others]:
            _paragraph(f"{name}: {meanings[name]}", "  ")
    say("")
    for sentence in [_legend(wholes, seeds), *certificates(content), *violations(content)]:
        _paragraph(sentence)
    if loss_kinds(summary).any():
        _paragraph(MIXED_LOSSES)
    if (more := summary["run"].nunique() - _MOST_ROWS) > 0:
        say(f"summary.csv has {counted(more, 'more run')}.")


def main_measures(summary: pd.DataFrame) -> dict[str, str]:
    """The main measure of each family that applied to some run, by the family's name."""
    rows = summary[(summary["variant"] == STANDARD) & (summary["status"] != Status.NOT_APPLICABLE)]
    applying, numbered = set(rows["measure"]), set(rows["measure"][rows["mean"].notna()])
    # A measure that two families report does not show which of them applied.
    owners = Counter(measure.name for family in FAMILIES for measure in family.measures)
    found = {}
    for family in FAMILIES:
        names = [*family.main, *(each.name for each in family.measures if owners[each.name] == 1)]
        names = [name for name in names if name in applying]
        if names and family.name != ALWAYS:
            found[family.name] = min(names, key=lambda name: name not in numbered)
    return found


def _with_clean_error(content: Content) -> Content:
    """Under label noise, the published test error becomes a column among the standard ones."""
    summary = content.tables.summary
    clean = Quantity("test_error", PUBLISHED).rows(summary)
    if not (clean["variant"] == PUBLISHED).any():
        return content
    both = pd.concat([summary, clean.assign(measure=_CLEAN, variant=STANDARD)], ignore_index=True)
    return replace(content, tables=replace(content.tables, summary=both))


def _gaps(summary: pd.DataFrame) -> list[str]:
    """The test error, or the test loss of a run that has none, and the gaps."""
    losses, errors = (set(standard_rows(summary, f"test_{k}")["run"]) for k in ("loss", "error"))
    names = ["test_error", _CLEAN, *["test_loss"] * bool(losses - errors), "error_gap", "loss_gap"]
    present = set(summary["measure"].unique())
    return [name for name in names if name in present]


def _others(content: Content, measures: Mapping[str, Measure]) -> list[str]:
    """The certificate that is tightest in most runs, the families' main measures, and plugins."""
    summary, risks = content.tables.summary, content.certificates
    valid = standard_rows(content.numbers, *risks).query("not violated")
    best = valid.sort_values("mean").drop_duplicates("run")["measure"].mode()[:1]
    applying = summary["measure"][summary["status"] != Status.NOT_APPLICABLE].unique()
    plugins = [name for name in applying if name not in MEASURES and name != _CLEAN]
    names: list[str] = []
    for name in [*best, *main_measures(summary).values(), *plugins]:
        # A certificate of another network comes with that network's error.
        target = measures[name].target if name in risks and name in measures else ""
        names += filter(None, [name, target])
    return list(dict.fromkeys(names))


def _meaning(content: Content, name: str, measures: Mapping[str, Measure]) -> str:
    if name in measures:
        return textwrap.shorten(measures[name].meaning, _LONGEST_MEANING, placeholder=" …")
    if name == _CLEAN:
        return _CLEAN_MEANING
    kinds = set(standard_rows(content.tables.seeds, name)["bounds"]) & BOUND_KINDS.keys()
    what = f"bound on the {BOUND_KINDS[kinds.pop()].words}" if kinds else "measure"
    return f"A plugin's {what}."


def _show_runs(content: Content, whole: Grid, gaps: Sequence[str], seeds: pd.Series) -> None:
    """A row for each run. Where the terminal is too narrow, the gaps get a table of their own."""
    if whole.loss_kind:
        say(f"In {whole.loss_kind}:")
    names = {brief: whole.keys[key][:_MOST_ROWS] for key, brief in brief_keys(content.keys).items()}
    if content.changed:
        runs = whole.keys["run"][:_MOST_ROWS]
        names = {"run": [run_name(content, run, brief=True) for run in runs]}
    groups: list[dict[str, list[Cell]]] = [{}, {}]
    if seeds.nunique() > 1:
        counts = seeds.reindex(whole.keys["run"][:_MOST_ROWS], fill_value=0)
        groups[0]["seeds"] = [Cell(str(count)) for count in counts]
    for name, column in whole.measures.items():
        groups[name not in gaps][name.replace(" ", "\n")] = list(map(_tight, column[:_MOST_ROWS]))
    for part in _fitted(names, groups, console().width):
        show_table([*part.keys, *part.measures], (left + right for left, right in part.rows()))
        say("")


def _fitted(
    keys: dict[str, list[str]], groups: list[dict[str, list[Cell]]], width: int
) -> Iterator[Grid]:
    """Tables of at most `width` characters. Keys too wide to repeat give way to row numbers."""
    whole = Grid(STANDARD, keys, groups[0] | groups[1])
    if len(list(split_grid(whole, width))) == 1 and _width(keys) <= width / 2:
        yield whole
        return
    if _width(keys) > width / 2:
        count = len(next(iter(keys.values())))
        numbers = {"#": [str(place + 1) for place in range(count)]}
        settings = {key: list(map(Cell, values)) for key, values in keys.items()}
        keys, groups = numbers, [settings, *groups]
    for group in groups:
        yield from split_grid(Grid(STANDARD, keys, group), width)


def _width(columns: Mapping[str, Sequence[str]]) -> int:
    return sum(2 + max(map(len, [*name.split("\n"), *cells])) for name, cells in columns.items())


def _tight(cell: Cell) -> Cell:
    return cell._replace(text=f"{cell.text}±{cell.error}", error="") if cell.error else cell


def _legend(wholes: Sequence[Grid], seeds: pd.Series) -> str:
    """What the numbers are, with only the marks that occur."""
    cells = [cell for w in wholes for column in w.measures.values() for cell in column[:_MOST_ROWS]]
    counts = seeds.unique()
    over = counted(int(counts[0]), "seed") if len(counts) == 1 else "each run's seeds"
    sentences = [f"Standard variants unless named, from {over}."] if seeds.any() else []
    sentences += [PLUS_MINUS] if any(cell.error for cell in cells) else []
    sentences.append(legend_of("".join(cell.marks for cell in cells)))
    if any(cell.text == "n/a" for cell in cells):
        sentences.append("The notes in summary.csv say why a measure is n/a.")
    return " ".join(filter(None, sentences))


def _show_paired(paired: pd.DataFrame) -> None:
    """How the test error and its gap change along each key, if that takes only a few lines."""
    rows = standard_rows(paired, "test_error", "error_gap")
    rows = standard_rows(paired, "test_loss", "loss_gap") if rows.empty else rows
    rows = rows[rows["difference"].notna() & (loss_kinds(rows) == "")]
    lines: dict[str, dict[str, str]] = {}
    for row in rows.to_dict("records"):
        change = f"{row['key']}: {setting(row['baseline'])} to {setting(row['value'])}"
        size = with_interval(row["difference"], row["low"], row["high"])
        lines.setdefault(change, {})[row["measure"]] = size
    if 0 < len(lines) <= _MOST_CHANGES:
        names = list(rows["measure"].unique())
        say("\nChanges, seed by seed, with [95% intervals]. paired.csv has all measures.")
        show_table(
            ["change", *names], ([c, *(x.get(n, "") for n in names)] for c, x in lines.items())
        )
    say("")


def _paragraph(text: str, indent: str = "") -> None:
    """Broken between words at a terminal's edge. In a log it stays one line, for grep."""
    if (screen := console()).is_terminal:
        text = textwrap.fill(text, screen.width, subsequent_indent=indent, break_on_hyphens=False)
    if text:
        say(text)
