"""The values of swept keys: how they are written, how they sort, and how a user names one.

A value is None, a number, a text or a list, and a list may come as its text. This module imports
no pandas.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.IGNORECASE | re.ASCII)
_BRACKETED = re.compile(r"[\[(](.*)[\])]", re.DOTALL)
# A comma before `KEY:`, as opposed to one inside a value.
_NEXT_KEY = re.compile(r",\s*(?=[^,:\[\]]+:)")
# What a run of a one-at-a-time sweep is called if it changes no key.
BASE_RUN = "base run"
# The kinds of value, in the order in which they sort.
_ABSENT, _NUMERIC, _LIST, _TEXT = range(4)


def setting(value: Any) -> str:
    """A config value, in full, so that two runs never look alike."""
    if value is None or value != value:
        return "none"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def sort_key(value: Any) -> tuple[int, Any]:
    """None comes first, then numbers by size, then lists item by item, and then texts."""
    text = setting(value).strip(" '\"")
    if text.lower() in ("none", "null"):
        return _ABSENT, 0
    if isinstance(value, Real) and not isinstance(value, bool):
        return _NUMERIC, value
    if _NUMBER.fullmatch(text):
        return _NUMERIC, int(text) if text.isdecimal() else float(text)
    if inside := _BRACKETED.fullmatch(text):
        return _LIST, [sort_key(item) for item in inside[1].split(",") if item.strip()]
    return _TEXT, text.lower() if text in ("True", "False") else text


def is_number(value: Any) -> bool:
    return sort_key(value)[0] == _NUMERIC


def is_text(value: Any) -> bool:
    return sort_key(value)[0] == _TEXT


def ordered(values: Iterable[Any]) -> list[Any]:
    """The distinct values by `sort_key`, except that texts keep the order in which they came."""
    distinct = {setting(value): value for value in values}.values()
    return sorted(distinct, key=lambda value: (_TEXT, 0) if is_text(value) else sort_key(value))


def row_order(labels: Sequence[Mapping[str, Any]]) -> list[int]:
    """The places of the runs with these leading columns, in the order of a table's rows.

    Each key's values are `ordered`. The key that changes least often from run to run sorts first,
    so a sweep that was typed in ascending order stays as it was.
    """
    columns = []
    for key in dict.fromkeys(key for label in labels for key in label if key != "run"):
        values = [label.get(key) for label in labels]
        ranks = {setting(value): rank for rank, value in enumerate(ordered(values))}
        columns.append([ranks[setting(value)] for value in values])
    columns.sort(key=lambda column: sum(a != b for a, b in pairwise(column)))
    return sorted(range(len(labels)), key=lambda place: [column[place] for column in columns])


def changed_keys(columns: Mapping[str, Sequence[Any]]) -> list[str] | None:
    """In a one-at-a-time sweep, the key that each run changes, which is "" for the base run.

    Such a sweep has several keys, and one run from which every other differs in one of them. Any
    other sweep gives None.
    """
    texts = {key: list(map(setting, column)) for key, column in columns.items()}
    if len(texts) < 2:
        return None
    usual = {key: Counter(column).most_common(1)[0][0] for key, column in texts.items()}
    runs = list(zip(*texts.values(), strict=True))
    changes = [[k for k, text in zip(texts, run, strict=True) if text != usual[k]] for run in runs]
    if len(set(runs)) < len(runs) or min(map(len, changes)) > 0 or max(map(len, changes)) > 1:
        return None
    return ["".join(keys) for keys in changes]


def is_named(value: Any, text: str) -> bool:
    """Whether a user who types `text` means `value`, as `1e-3` means 0.001 and `null` None."""
    return sort_key(value) == sort_key(text)


def baselines_in(text: str | None) -> dict[str, str]:
    """The value of each key in `KEY:VALUE` or `[KEY:VALUE,KEY:VALUE]`. A bare key has ""."""
    text = (text or "").strip()
    items = _NEXT_KEY.split(text[1:-1]) if text.startswith("[") else [text]
    return {key.strip(): value for key, _, value in (i.partition(":") for i in items if i)}
