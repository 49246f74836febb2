"""The page's tables of comparisons, of the ranking, of measures over time and of missing runs.

Each is JSON for `assets/table.js`: its columns, and a caption if it leaves rows out.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..key_values import ordered, setting
from ..status import STATUS_MARKS
from ..wording import number, with_error, with_interval
from .content import Content
from .naming import labels_of
from .page_data import Json, Pool

# The CSV files hold the rest.
_MOST_ROWS = 5_000
_VERDICTS = {"yes": "yes", "against": "moves against it", "unclear": "could be luck"}


def side_tables(content: Content, pool: Pool) -> dict[str, Json]:
    """Those that have a row."""
    columns = _Columns(pool)
    makers = {"paired": _paired, "ranking": _ranking, "over_time": _over_time, "missing": _missing}
    found = {name: make(content, columns) for name, make in makers.items()}
    return {name: table for name, table in found.items() if table}


class _Columns:
    """Makes columns. A `key` stays in view, and one with `options` has a filter."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def text(self, title: str, texts: Iterable[str], kind: str = "text") -> Json:
        return {"title": title, "kind": kind, "texts": self._pool.texts(list(texts))}

    def choice(self, title: str, values: Iterable[object], kind: str = "text") -> Json:
        texts = list(map(setting, values))
        return self.text(title, texts, kind) | {"options": ordered(texts)}

    def measure(self, rows: pd.DataFrame) -> Json:
        names = self._pool.texts(rows["measure"].tolist())
        return self.choice("measure", labels_of(rows), "key") | {"measures": names}

    def numbers(self, title: str, values: pd.Series, texts: Iterable[str] | int = 2) -> Json:
        """`texts` are the cells, or the digits to round `values` to."""
        if isinstance(texts, int):
            texts = [number(value, texts) for value in values.astype(float).tolist()]
        return self.text(title, texts, "number") | {"values": self._pool.array(values, "f8")}

    def counts(self, title: str, values: pd.Series) -> Json:
        return self.numbers(title, values, map(str, values.tolist()))

    def interval(self, title: str, rows: pd.DataFrame, names: Sequence[str]) -> Json:
        """From the columns of an estimate and of its interval's ends."""
        texts = [
            with_interval(*numbers) + STATUS_MARKS.get(status, "")
            if np.isfinite(numbers[0])
            else ""
            for *numbers, status in rows[[*names, "status"]].to_numpy().tolist()
        ]
        return self.numbers(f"{title} [95% interval]", rows[names[0]], texts)

    def with_error(self, title: str, rows: pd.DataFrame, name: str) -> Json:
        pairs = map(with_error, rows[name].tolist(), rows[f"{name}_stderr"].tolist())
        return self.numbers(title, rows[name], [" ± ".join(filter(None, each)) for each in pairs])

    def verdicts(self, title: str, verdicts: pd.Series) -> Json:
        return self.choice(title, (_VERDICTS.get(each, "no verdict") for each in verdicts))

    def held_out(self, rows: pd.DataFrame) -> Json:
        return self.choice("reads held-out data", np.where(rows["held_out"], "yes", "no"))

    def settings(self, content: Content, runs: pd.Series) -> list[Json]:
        return [self.choice(key, runs.map(content.key_texts[key]), "key") for key in content.keys]


def _table(columns: list[Json], rows: pd.DataFrame, file: str) -> Json:
    cut = f"The page has the first {_MOST_ROWS:,} rows, and tables/{file} has all."
    return {"columns": columns, "caption": cut if len(rows) > _MOST_ROWS else ""}


def _paired(content: Content, make: _Columns) -> Json:
    """The rows that have a difference, with those of the gaps and the test error first."""
    if content.paired.empty or (whole := content.paired.dropna(subset="difference")).empty:
        return {}
    later = ~whole["measure"].isin(content.targets | {"test_error"}) * 2
    rows = whole.iloc[(later + (whole["variant"] != "standard")).argsort(kind="stable")]
    rows = rows[:_MOST_ROWS]
    changes = map("{} → {}".format, *(map(setting, rows[end]) for end in ("baseline", "value")))
    columns = [
        make.measure(rows),
        make.choice("key", rows["key"], "key"),
        make.choice("change", changes, "key"),
        make.interval("difference", rows, ["difference", "low", "high"]),
        make.numbers("p", rows["p_value"]),
        make.numbers("p (Holm)", rows["p_holm"]),
        make.counts("seeds", rows["seeds"]),
        make.counts("pairs of runs", rows["pairs"]),
        make.text("note", rows["note"], "note"),
    ]
    return _table(columns, whole, "paired.csv")


def _ranking(content: Content, make: _Columns) -> Json:
    rows = content.ranking
    if not (rows["runs"] > 1).any():
        return {}
    taus = rows[["kendall", "kendall_low", "kendall_high"]].to_numpy(float).tolist()
    texts = [
        "" if np.isnan(tau) else f"{tau:+z.2f}{f' [{low:z.2f}, {high:z.2f}]' * (low == low)}{mark}"
        for (tau, low, high), mark in zip(
            taus, (STATUS_MARKS.get(status, "") for status in rows["status"]), strict=True
        )
    ]
    optional = {"carried by": "carried_by", "beats 1/√n": "beats_baseline"}
    columns = [
        make.measure(rows),
        make.verdicts("follows the gap", rows["tracks_gap"]),
        make.choice("gap", rows["gap"]),
        make.counts("runs", rows["runs"]),
        make.numbers("Kendall τ [95% interval]", rows["kendall"], texts),
        make.numbers("p (Holm)", rows["kendall_p_holm"]),
        make.numbers("granulated τ", rows["granulated_kendall"].round(12)),
        make.numbers("sign error", rows["sign_error"].round(12)),
        *(make.text(t, rows[name]) for t, name in optional.items() if (rows[name] != "").any()),
        make.held_out(rows),
        make.text("note", rows["note"], "note"),
    ]
    return {"columns": columns, "caption": ""}


def _over_time(content: Content, make: _Columns) -> Json:
    whole = content.tables.over_time
    if whole.empty:
        return {}
    order = whole.assign(blank=whole["spearman"].isna(), rank=-whole["spearman"])
    rows = order.sort_values(["blank", "held_out", "rank"], kind="stable")[:_MOST_ROWS]
    columns = [
        make.measure(rows),
        *(make.settings(content, rows["run"]) if len(content.runs) > 1 else ()),
        make.verdicts("changes with the gap", rows["follows_gap"]),
        make.choice("gap", rows["gap"]),
        make.with_error("Spearman ρ", rows, "spearman"),
        make.numbers("ρ of the step count", rows["baseline"]),
        make.numbers("p (Holm)", rows["p_holm"]),
        make.counts("points", rows["points"]),
        make.held_out(rows),
        make.text("note", rows["note"], "note"),
    ]
    return _table(columns, whole, "over_time.csv")


def _missing(content: Content, make: _Columns) -> Json:
    rows = content.missing
    if rows.empty:
        return {}
    columns = [
        *make.settings(content, rows["run"]),
        make.choice("state", rows["state"]),
        make.text("reason", rows["reason"], "prose"),
        *([] if "run" in content.keys else [make.text("run", rows["run"])]),
    ]
    return {"columns": columns, "caption": ""}
