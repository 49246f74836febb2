"""The summary and the curves, as the JSON from which the page draws its charts and tables.

`assets/study.js` reads it. Every number that a table shows is rounded here. Texts and arrays lie
once each in a `Pool`, and the rest refers to them by their place.
"""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ..bound_kinds import BOUND_KINDS
from ..key_values import is_number, ordered, setting, sort_key
from ..loss_kinds import loss_kinds
from ..results import GAPS, STANDARD
from ..status import PARTIAL_MARK, STATUS_MARKS
from ..tables import targets_of
from ..wording import counted, number
from .content import Content, cells_of
from .naming import label_of, named_by_id, run_name
from .opening import Opening, Series

# The points of all curves together, which take 11 bytes each, and the fewest that a curve keeps.
_MOST_POINTS = 500_000
_FEWEST_POINTS = 12
# They follow the gaps and their main bounds in the first set of columns.
_LEVELS = ("test_error", "train_error", "test_loss", "train_loss")
Json = dict[str, Any]


class Pool:
    """Distinct texts, in the order in which they came."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {"": 0}

    def text(self, text: str) -> int:
        return self.places.setdefault(text, len(self.places))

    def array(self, values: Any, dtype: str) -> int:
        """An array is the text `DTYPE:BASE64`, little-endian."""
        data = np.asarray(values, dtype=f"<{dtype}").tobytes()
        return self.text(f"{dtype}:{b64encode(data).decode()}")

    def texts(self, texts: Iterable[str]) -> int:
        """An array of the places of `texts`."""
        codes, distinct = pd.factorize(np.array(texts, dtype=object))
        places = np.array([self.text(text) for text in distinct], int)[codes]
        return self.array(places, "u2" if len(self.places) < 2**16 else "u4")


def study_data(content: Content, opening: Opening | None, pool: Pool) -> Json:
    index = pd.Index(content.runs["run"])
    curves, thinned = _thinned(content.tables.curves, index)
    series = _final_values(content, index, pool)
    for name, places in _groups(curves).items():
        if name in series:
            series[name]["curves"] = _curves(curves.iloc[places], index, pool)
    places = {name: place for place, name in enumerate(series)}
    for name, each in series.items():
        each["standard"] = places.get(name._replace(variant=STANDARD))
    missing = content.missing[["run", "state", "reason"]].to_numpy()
    return {
        "keys": _keys(content),
        "series": list(series.values()),
        "thinned": thinned,
        "missing": {index.get_loc(run): [state, pool.text(why)] for run, state, why in missing},
        "views": {
            title: [places[name] for name in names]
            for title, names in _views(content, [n for n in series if series[n]["measured"]])
            if names
        },
        "opening": opening
        and {
            "drawn": [places[name] for name in opening.drawn],
            "unit": opening.unit,
            "key": opening.key,
            "inTime": opening.in_time,
            "byId": named_by_id(content),
            "columns": [places[name] for name in opening.columns],
            "runs": index.get_indexer(pd.Index(opening.runs)).tolist(),
        },
    }


def _keys(content: Content) -> list[Json]:
    """Each key that varies, and `run`. The `leading` ones tell the runs apart.

    In a one-at-a-time sweep, a chart calls the runs by their `names`.
    """
    axes = {key: place for place, axis in enumerate(content.axes) for key in axis.keys}
    keys = []
    for name in dict.fromkeys([*content.keys, *axes, "run"]):
        values = ordered(content.runs[name])
        ranks = {setting(value): rank for rank, value in enumerate(values)}
        numbers = [sort_key(value)[1] for value in values if is_number(value)]
        numeric = len(numbers) == len(values) and np.isfinite(np.array(numbers, float)).all()
        keys.append(
            {
                "name": name,
                "leading": name in content.keys,
                "axis": axes.get(name, name),
                "values": list(ranks),
                "numbers": list(map(float, numbers)) if numeric else None,
                "levels": [ranks[setting(value)] for value in content.runs[name]],
            }
        )
        if name == "run" and content.changed:
            keys[-1]["names"] = [run_name(content, run, brief=True) for run in values]
    return keys


def _groups(table: pd.DataFrame) -> dict[Series, Any]:
    """The places of each series' rows, in order of appearance."""
    if table.empty:
        return {}
    found = table.groupby(["measure", "variant", loss_kinds(table)], sort=False).indices
    return {Series(*name): rows for name, rows in sorted(found.items(), key=lambda i: i[1][0])}


def _final_values(content: Content, index: pd.Index, pool: Pool) -> dict[Series, Json]:
    rows = content.tables.summary
    if rows.empty:
        return {}
    seeds = rows["seeds"].to_numpy(int)
    trained = rows["run"].map(content.tables.networks()["run"].value_counts()).to_numpy(float)
    partial = np.where((seeds > 0) & (seeds < trained), PARTIAL_MARK, "").tolist()
    cells = [
        f"{cell.text} {cell.error} {cell.marks}{mark}".rstrip()
        for cell, mark in zip(cells_of(rows), partial, strict=True)
    ]
    runs = index.get_indexer(pd.Index(rows["run"]))
    numbers = {name: rows[name].to_numpy(float) for name in ("mean", "stderr", "null", "p_value")}
    texts = {name: rows[name].to_numpy(object) for name in ("status", "note")}
    found = {}
    for name, places in _groups(rows).items():
        kind = BOUND_KINDS.get(content.bounds.get(name.measure, ""))
        found[name] = name._asdict() | {
            "label": label_of(*name),
            "measured": bool(np.isfinite(numbers["mean"][places]).any()),
            "gap": name.measure in GAPS,
            "bounds": kind and kind.target,
            "runs": pool.array(runs[places], "u4"),
            "cells": pool.text(",".join([cells[place] for place in places.tolist()])),
            "mean": pool.array(numbers["mean"][places], "f8"),
            "stderr": _floats(numbers["stderr"][places], pool),
            "seeds": pool.array(seeds[places], "u4"),
            **{key: pool.texts(column[places]) for key, column in texts.items()},
        }
        for key, digits in (("null", 3), ("p_value", 2)):
            if np.isfinite(values := numbers[key][places]).any():
                found[name][key] = pool.texts([number(each, digits) for each in values.tolist()])
    return found


def _floats(values: Any, pool: Pool) -> int:
    """In single precision, unless that lacks the range: some norms exceed 1e38."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return pool.array(values, "f4" if ((sizes > 1e-37) & (sizes < 1e38)).all() else "f8")


def _thinned(curves: pd.DataFrame, index: pd.Index) -> tuple[pd.DataFrame, str]:
    """At most about `_MOST_POINTS` rows, and a sentence on what that leaves out."""
    if len(curves) <= _MOST_POINTS:
        return curves, ""
    groups = curves.groupby(["run", "measure", "variant"], sort=False)["step"]
    most = max(_MOST_POINTS // groups.ngroups, _FEWEST_POINTS)
    place, last = groups.cumcount().to_numpy(), groups.transform("size").to_numpy() - 1
    # Of `most` even stretches of a curve, each keeps its first point. The last has only the end.
    stretch, before = ((p * (most - 1)) // np.maximum(last, 1) for p in (place, place - 1))
    kept = stretch > before
    limits = [] if kept.all() else [f"at most {most} points of each curve"]
    if (every := int(np.ceil(kept.sum() / _MOST_POINTS))) > 1:
        # A fixed stride could follow one key's values, and so drop all runs with another.
        runs = np.random.default_rng(0).permutation(index.to_numpy())[::every]
        kept &= curves["run"].isin(runs).to_numpy()
        limits.append(f"the curves of {counted(len(runs), 'run')}, picked at random")
    return curves[kept], f"The page holds {' and '.join(limits)}. curves.parquet has all."


def _curves(rows: pd.DataFrame, index: pd.Index, pool: Pool) -> Json:
    """One series' points, run after run."""
    return {
        "runs": pool.array(index.get_indexer(pd.Index(rows["run"])), "u4"),
        "step": pool.array(rows["step"], "f8"),
        **{name: _floats(rows[name].to_numpy(float), pool) for name in ("epoch", "mean", "stderr")},
        "marks": pool.texts(rows["status"].map(STATUS_MARKS).fillna("").to_numpy(object)),
    }


def _views(content: Content, series: list[Series]) -> list[tuple[str, list[Series]]]:
    """The sets of columns that the table of runs offers."""
    if not series:
        return []
    overview = content.tables.overview()
    main = [name for kind, names in overview for name in (*targets_of(kind, names), *names)]
    order = {
        name: place for place, name in enumerate(dict.fromkeys(["test_error", *main, *_LEVELS]))
    }
    series = sorted(series, key=lambda each: order.get(each.measure, len(order)))
    standard = [each for each in series if each.variant == STANDARD]
    bounds = content.bounds.keys() | content.targets
    return [
        ("Errors, gaps and main bounds", [each for each in standard if each.measure in order]),
        ("Gaps and all bounds", [each for each in standard if each.measure in bounds]),
        ("Other measures", [s for s in standard if s.measure not in bounds | order.keys()]),
        ("Published variants", [each for each in series if each.variant != STANDARD]),
        ("Everything", series),
    ]
