"""What the page opens with: a few sentences, and what the picture and the table beside them show.

Each of the sentences' numbers is a `Quote` of one row of the summary, rounded as the tables round
it, and the table beside them has every quoted row. So the two cannot disagree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pandas as pd

from ..bound_kinds import BOUND_KINDS
from ..key_values import is_number
from ..loss_kinds import by_loss_kind, loss_kinds
from ..results import PUBLISHED, STANDARD
from ..tables import standard_rows
from .content import Content, cells_of
from .findings import ranking_verdict
from .moves import moves, size_of
from .naming import run_name, runs_named
from .trends import Trend, trends_of

# The table beside the sentences has every run of a study of this size, and else the quoted ones.
_MOST_RUNS = 8
# The picture has a line for each run along training, or a place for each run, up to so many.
_MOST_CURVES = 4
_MOST_PLACES = 12


class Series(NamedTuple):
    """A measure in one variant, in the runs whose values compare."""

    measure: str
    variant: str = STANDARD
    loss_kind: str = ""


@dataclass(frozen=True)
class Quote:
    series: Series
    run: str
    text: str


class Aside(str):
    """The name of a quote's run, which the page sets in quieter type."""


Part = str | Quote


@dataclass(frozen=True)
class Statement:
    title: str
    parts: Sequence[Part]

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else part.text for part in self.parts)


@dataclass(frozen=True)
class Opening:
    """The picture has `drawn` against `key`, and the table has `columns` of `runs`.

    With `in_time`, the picture shows training instead, if the runs have curves.
    """

    statements: list[Statement]
    drawn: list[Series]
    unit: str
    key: str
    columns: list[Series]
    runs: list[str]
    in_time: bool


def opening(content: Content) -> Opening | None:
    """None if no run has a gap. It speaks of error rates, or else of losses."""
    what = "error" if len(standard_rows(content.numbers, "error_gap")) else "loss"
    statements: list[Statement] = []
    trends: list[Trend] = []
    drawn: list[Series] = []
    for kind, gaps in by_loss_kind(standard_rows(content.numbers, f"{what}_gap")):
        tests = standard_rows(content.numbers, f"test_{what}")
        tests = tests[tests["run"].isin(gaps["run"])]
        statements += _levels(content, tests, gaps, what, f" in {kind}" if kind else "")
        measured = [rows["measure"].iloc[0] for rows in (tests, gaps) if len(rows)]
        found = {name: trends_of(content, name, kind) for name in measured}
        if sentences := moves(content, found, kind, len(gaps)):
            statements.append(Statement("What moves them", [sentences]))
        if not drawn:
            drawn = [Series(name, STANDARD, kind) for name in measured]
            trends = list(chain.from_iterable(found.values()))
    if not drawn:
        return None
    statements.append(guarantee := Statement("Best guarantee", list(_guarantee(content))))
    statements.append(Statement("Which measure follows the gap", [ranking_verdict(content)]))
    quotes = [part for each in statements for part in each.parts if isinstance(part, Quote)]
    limits = [part.series for part in guarantee.parts if isinstance(part, Quote)]
    drawn += [each for each in limits[:1] if each.measure in content.certificates]
    runs = content.runs["run"]
    if len(runs) > _MOST_RUNS:
        runs = runs[runs.isin([quote.run for quote in quotes])]
    columns = list(dict.fromkeys([*drawn[:2], *(quote.series for quote in quotes)]))
    unit = "error (share of examples)" if what == "error" else drawn[0].loss_kind or "loss"
    in_time = len(content.runs) <= (1 if content.tables.over_time.empty else _MOST_CURVES)
    key = _main_key(content, trends)
    return Opening(statements, drawn, unit, key, columns, list(runs), in_time)


def _quote(rows: pd.DataFrame, place: int) -> Quote:
    row = rows.iloc[[place]]
    series = Series(row["measure"].item(), row["variant"].item(), loss_kinds(row).item())
    return Quote(series, row["run"].item(), cells_of(row)[0].text)


def _ends(rows: pd.DataFrame) -> tuple[Quote, Quote]:
    return _quote(rows, rows["mean"].argmin()), _quote(rows, rows["mean"].argmax())


def _in(content: Content, quote: Quote) -> Aside:
    """The run of a quote, unless the study has no other."""
    return Aside(f" ({run_name(content, quote.run)})" if len(content.runs) > 1 else "")


def _levels(
    content: Content, tests: pd.DataFrame, gaps: pd.DataFrame, what: str, kind: str
) -> Iterator[Statement]:
    """How large the test error and the gap are."""
    named = []
    if len(tests):
        parts, (low, high) = _span(content, tests, f"test {what}{kind}"), _ends(tests)
        named = [low.run, high.run] if low.text != high.text else []
        yield Statement(f"Test {what}{kind}", [*parts, *_on_clean_labels(content, tests)])
    words = f"{what} gap{kind}, which is test minus training {what},"
    yield Statement(f"Gap{kind}", _span(content, gaps, words, named))


def _span(
    content: Content, rows: pd.DataFrame, words: str, named: Sequence[str] = ()
) -> list[Part]:
    """The lowest and the highest of `rows`. The sentence before has `named` two runs."""
    low, high = _ends(rows)
    if len(rows) == 1:
        return [f"The {words} is ", low, _in(content, low), "."]
    if low.text == high.text:
        about = "" if low.run == high.run else "about "
        return [f"The {words} is {about}", low, f" in {runs_named(content, rows['run'])}."]
    if [low.run, high.run] == named:
        return [f"The {words} ranges from ", low, " to ", high, ", in the same two runs."]
    start = f"Over {runs_named(content, rows['run'])}, the {words} ranges from "
    return [start, low, _in(content, low), " to ", high, _in(content, high), "."]


def _on_clean_labels(content: Content, tests: pd.DataFrame) -> list[Part]:
    """Under label noise, the published value of the noisy run that has the highest standard one."""
    rows = content.numbers[content.numbers["measure"] == tests["measure"].iloc[0]]
    clean = rows[(rows["variant"] == PUBLISHED) & rows["run"].isin(tests["run"])]
    if clean.empty:
        return []
    quote = _quote(clean, clean["run"].map(tests.set_index("run")["mean"]).argmax())
    which = "it"
    if len(tests) > 1:
        low, high = _ends(tests)
        last = quote.run == high.run and low.text != high.text
        which = "the latter" if last else run_name(content, quote.run)
    return [f" Label noise changes test labels too: on clean ones, {which} has ", quote, "."]


def _main_key(content: Content, trends: list[Trend]) -> str:
    """The key to draw against: one with a trend, then with numbers, then the largest change."""
    if 0 < len(content.changed) <= _MOST_PLACES:
        return "run"
    sizes: dict[str, float] = {}
    for trend in trends:
        sizes[trend.swept.name] = max(size_of(trend), sizes.get(trend.swept.name, 0))
    numeric = {key for key in content.keys if all(map(is_number, content.key_texts[key].unique()))}
    return max(content.keys, key=lambda key: (key in sizes, key in numeric, sizes.get(key, 0)))


def _guarantee(content: Content) -> Iterator[Part]:
    """The lowest certificate, or else the lowest bound on a gap. A marked one does not count."""
    rows = standard_rows(content.numbers, *content.bounds, *content.certificates)
    sound = rows[~rows["violated"] & ~rows["at_null"]]
    useful = sound[~sound["vacuous"]]
    certificates = useful[useful["measure"].isin(content.certificates)]
    if len(certificates):
        best = _ends(certificates)[0]
        delta = content.settings.get("delta")
        sure = f"{100 * (1 - delta):.10g}%" if isinstance(delta, float) else "its stated"
        among = runs_named(content, certificates["run"])
        yield f"{best.series.measure} puts an upper limit of "
        yield from (best, " on the true error", _in(content, best))
        yield f", the lowest in {among}. " if certificates["run"].nunique() > 1 else ". "
        if certificates["seeds"].iloc[certificates["mean"].argmin()] > 1:
            yield f"That is the mean of the seeds' limits, each with {sure} confidence."
        else:
            yield f"That holds with {sure} confidence."
        return
    start = "No run has a certificate of its true error."
    if len(marked := rows[rows["measure"].isin(content.certificates)]):
        start = f"Every certificate of the true error is {_faults(marked)}."
    for name, kind in sorted(BOUND_KINDS.items(), key=lambda item: item[1].unit is None):
        for _, part in by_loss_kind(useful[useful["measure"].map(content.bounds) == name]):
            best = _ends(part)[0]
            yield f"{start} The lowest bound on the {kind.words} is "
            yield from (best, _in(content, best), f", from {best.series.measure}.")
            yield " That is an estimate, not a certificate."
            return
    if rows.empty:
        yield "None, since no run has a value of a certificate or a bound."
    else:
        what = "certificate" if len(marked) == len(rows) else "standard bound"
        yield f"None. In {runs_named(content, rows['run'])}, every {what} is {_faults(rows)}."


def _faults(rows: pd.DataFrame) -> str:
    faults = {
        "vacuous": "vacuous (too large to say anything)",
        "violated": "violated",
        "at_null": "at its null",
    }
    return " or ".join(words for mark, words in faults.items() if rows[mark].any())
