"""report.html: one file that needs no network."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined

from ..key_values import ordered
from ..loss_kinds import LOSS_KIND
from ..tables import GROUPS
from ..wording import counted, number
from .content import LEGEND, Cell, Content, Picture, cells_of, grids, measured, setting, variants
from .findings import findings

# Beyond these a browser slows and the file no longer fits an email. The CSV files hold the rest.
_MOST_CELLS = 12_000
_MOST_ROWS = 2_500
_MOST_PAIRED = 500
_RANKING = {
    "kendall": "Kendall τ",
    "kendall_low": "τ low",
    "kendall_high": "τ high",
    "kendall_p_holm": "p (Holm)",
    "granulated_kendall": "granulated τ",
    "sign_error": "sign error",
    "runs": "runs",
}


@dataclass(frozen=True)
class _Table:
    """Columns by heading. Those of `numeric` align right."""

    columns: dict[str, list[Cell]]
    numeric: Sequence[str] = ()
    caption: str = ""

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def page(content: Content, pictures: Sequence[Picture] = ()) -> str:
    """The page's HTML, with its style, script and pictures inside it."""
    template, style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html.jinja", "page.css", "page.js")
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    summary, missing = content.tables.summary, content.missing.merge(content.runs, on="run")
    names = [name for name in summary["measure"].unique() if name in content.measures]
    return environment.from_string(template).render(
        name=content.name,
        about=_about(content),
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        findings=findings(content),
        pictures=[(picture, b64encode(picture.png.read_bytes()).decode()) for picture in pictures],
        legend=LEGEND,
        headlines=[table for v in variants(content) for table in _gaps_and_bounds(content, v)],
        ranges=_ranges(content),
        values=_all_values(content) if len(summary) <= _MOST_ROWS else None,
        value_count=f"{len(summary):,}",
        paired=_paired(content),
        ranking=_ranking(content.ranking),
        measures=[content.measures[name] for name in names],
        missing=_Table(_columns(missing, ["run", *content.keys, "state", "reason"])),
        commands=content.commands,
        settings={key: setting(value) for key, value in content.settings.items()},
    )


def _about(content: Content) -> str:
    seeds = counted(len(content.tables.networks()), "seed")
    parts = [counted(len(content.runs), "run"), f"{seeds} trained"]
    for key in GROUPS:
        parts.append(f"{key}: {', '.join(map(setting, content.runs[key].unique()))}")
    return " · ".join(parts)


def _texts(values: Iterable[Any]) -> list[Cell]:
    """In a column with lists each cell gets its rank, since a browser would sort them as text."""
    texts = list(map(setting, values))
    if not any(text.startswith(("[", "(")) for text in texts):
        return list(map(Cell, texts))
    ranks = {text: rank for rank, text in enumerate(ordered(texts))}
    return [Cell(text, value=ranks[text]) for text in texts]


def _numbers(values: Iterable[float], digits: int = 3) -> list[Cell]:
    return [Cell(number(value, digits), value=value) for value in values]


def _columns(rows: pd.DataFrame, names: Iterable[str]) -> dict[str, list[Cell]]:
    return {name: _texts(rows[name]) for name in names}


def _gaps_and_bounds(content: Content, variant: str) -> Iterator[_Table]:
    wanted = content.targets | content.bounds.keys()
    names = [name for name in measured(content, variant) if name in wanted]
    shown = names[: max(len(content.targets), _MOST_CELLS // len(content.runs) // 2)]
    for wide in grids(content, variant, shown, [*content.keys, "run"]):
        caption = f"Gaps and bounds, {wide.title[0].lower()}{wide.title[1:]}"
        if more := len(names) - len(shown):
            caption += f" (tables/summary.csv has {counted(more, 'more bound')})"
        measures = wide.measures
        if len(content.tables.summary) > _MOST_ROWS:  # the notes would be most of the file
            measures = {n: [c._replace(note="") for c in cells] for n, cells in measures.items()}
        columns = {key: _texts(wide.keys[key]) for key in content.keys} | measures
        columns.setdefault("run", _texts(wide.keys["run"]))
        yield _Table(columns, list(measures), caption)


def _identifying(rows: pd.DataFrame) -> list[str]:
    """The columns that must agree for two rows to compare."""
    return ["measure", "variant", *rows.columns.intersection([LOSS_KIND])]


def _ranges(content: Content) -> _Table:
    """Each measure's range over the runs."""
    rows = content.numbers.groupby(_identifying(content.numbers), sort=False).agg(
        lowest=("mean", "min"),
        median=("mean", "median"),
        highest=("mean", "max"),
        runs=("mean", "size"),
        violated=("violated", "sum"),
        vacuous=("vacuous", "sum"),
        at_null=("at_null", "sum"),
    )
    numeric = list(rows)
    rows = rows.reset_index()
    columns = _columns(rows, _identifying(rows)) | {n: _numbers(rows[n]) for n in numeric[:3]}
    return _Table(columns | _columns(rows, numeric[3:]), numeric)


def _all_values(content: Content) -> _Table:
    rows = content.tables.summary
    columns = _columns(rows, [*_identifying(rows), *content.keys])
    columns["mean"] = [mean._replace(note="") for mean in cells_of(rows)]
    columns |= {"null": _numbers(rows["null"]), "p_value": _numbers(rows["p_value"], 2)}
    columns |= _columns(rows, ["seeds", "status", "note"])
    return _Table(columns, ["mean", "null", "p_value", "seeds"])


def _paired(content: Content) -> _Table:
    """The rows that have a difference, with those of the gaps and the test error first."""
    if content.paired.empty:
        return _Table({})
    rows = content.paired.dropna(subset="difference")
    rows = rows.iloc[(~rows["measure"].isin(content.targets)).argsort(kind="stable")]
    caption = ""
    if len(rows) > _MOST_PAIRED:
        caption = f"The first {_MOST_PAIRED:,} rows (tables/paired.csv has all {len(rows):,})"
        rows = rows[:_MOST_PAIRED]
    numbers = {name: _numbers(rows[name]) for name in ("difference", "low", "high")}
    numbers |= {"p": _numbers(rows["p_value"], 2), "p (Holm)": _numbers(rows["p_holm"], 2)}
    numbers |= _columns(rows, ["seeds", "pairs"])
    columns = _columns(rows, ["key", "value", "baseline", *_identifying(rows)])
    return _Table(columns | numbers | _columns(rows, ["status", "note"]), list(numbers), caption)


def _ranking(rows: pd.DataFrame) -> _Table:
    if not (rows["runs"] > 1).any():
        return _Table({})
    columns = _columns(rows, [*_identifying(rows), "gap"])
    columns |= {title: _numbers(rows[name].round(12), 2) for name, title in _RANKING.items()}
    columns["runs"] = _texts(rows["runs"])
    columns["tracks the gap"] = _texts(rows["tracks_gap"])
    if (rows["carried_by"] != "").any():
        columns["carried by"] = _texts(rows["carried_by"])
    columns["reads held-out data"] = _texts("yes" if each else "no" for each in rows["held_out"])
    if (rows["beats_baseline"] != "").any():
        columns["beats 1/√n"] = _texts(rows["beats_baseline"])
    columns |= _columns(rows, ["status", "note"])
    return _Table(columns, list(_RANKING.values()), "Each row against its gap, standard variant")
