"""The opening's sentence on what the swept keys do to the test error and the gap."""

from collections.abc import Mapping

import numpy as np

from ..key_values import BASE_RUN
from ..wording import counted, listed
from .content import Content
from .naming import base_sentence, run_name
from .trends import Change, Trend, against_base

_MOST_KEYS = 3
_MOST_RUNS = 4
_UNCLEAR = "showed no clear change with"

# For each verb, the keys or the runs that it is true of.
_Groups = dict[str, list[str]]


def moves(content: Content, trends: Mapping[str, list[Trend]], kind: str, runs: int) -> str:
    """`trends` is by measure, and comes from so many `runs` whose loss is of this `kind`."""
    if content.changed:
        said = {name: _against_base(content, name, kind) for name in trends}
        if any(said.values()):
            return f"{base_sentence(content)} {_sentences(f'Against the {BASE_RUN}, the', said)}"
    named = {name: _largest(found) for name, found in trends.items() if found}
    if not named:
        swept = runs > 1 and content.keys != ["run"]
        return "No two runs differ in one key alone, so no key's effect can be told." * swept
    start = "With the other keys held equal, the" if len(content.keys) > 1 else "The"
    text = _sentences(start, {name: _along_keys(found, runs) for name, found in named.items()})
    if more := max(len(trends[name]) - len(found) for name, found in named.items()):
        text += f" The findings have {counted(more, 'more key')}, with a smaller or unclear effect."
    return text


def size_of(trend: Trend) -> float:
    """The largest clear change along the key."""
    change = trend.change
    means = [change.after] * abs(change.direction) + [mean for _, mean in trend.turns.values()]
    return max((abs(mean - change.before) for mean in means), default=0)


def _sentences(start: str, said: Mapping[str, _Groups]) -> str:
    """One sentence if the keys do the same to every measure, and else one for each."""
    words = {name.replace("_", " "): groups for name, groups in said.items() if groups}
    first, *others = ({verb: set(keys) for verb, keys in each.items()} for each in words.values())
    if all(each == first for each in others):
        words = {" and the ".join(words): next(iter(words.values()))}
    return f"{start} " + " The ".join(f"{name} {_verbs(each)}." for name, each in words.items())


def _verbs(groups: _Groups) -> str:
    phrases = [
        f"{verb} {' or '.join(keys)}"
        if verb == _UNCLEAR and len(keys) <= _MOST_KEYS
        else f"{verb} {listed(keys, _MOST_RUNS)}"
        for verb, keys in groups.items()
    ]
    return ", and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _against_base(content: Content, measure: str, kind: str) -> _Groups:
    """The runs by the direction of their change, with the largest clear changes first."""
    changes, groups = against_base(content, measure, kind), _Groups()
    sizes = {run: abs(c.after - c.before) if c.direction else 0 for run, c in changes.items()}
    for run in sorted(changes, key=lambda run: -sizes[run]):
        groups.setdefault(_verb(changes[run]), []).append(run_name(content, run))
    return groups


def _largest(trends: list[Trend]) -> list[Trend]:
    trends = sorted(trends, key=lambda trend: -size_of(trend))
    if len(trends) <= _MOST_KEYS:
        return trends
    return [trend for trend in trends[:_MOST_KEYS] if size_of(trend)] or trends[:_MOST_KEYS]


def _along_keys(trends: list[Trend], runs: int) -> _Groups:
    groups = _Groups()
    for trend in trends:
        verb, key = _direction(trend)
        fewer = f" (over {trend.runs:,} of the runs)" if trend.runs < runs else ""
        groups.setdefault(verb, []).append(key + fewer)
    return groups


def _verb(change: Change) -> str:
    """It fits one measure or two."""
    if not np.isnan(change.margin):
        return {1: "rose with", -1: "fell with", 0: _UNCLEAR}[change.direction]
    if change.seeds < 2:
        return "could not be tested, on too few seeds, along"
    same = change.after == change.before
    return "did not change with" if same else "changed by the same amount in every seed with"


def _direction(trend: Trend) -> tuple[str, str]:
    """A verb, and the words for the key."""
    key, change = trend.swept.name, trend.change
    for word, (level, _) in trend.turns.items():
        return "peaked at" if word == "highest" else "dipped at", f"{key}={trend.value(level)}"
    if trend.mixed:
        return "moved both ways with", key
    if trend.ordered or not change.direction:
        # Equal ends say nothing of the values between them.
        flat = np.isnan(change.margin) and trend.ordered and len(trend.swept.values) > 2
        ends = f" from {trend.value(trend.first)} to {trend.value(trend.last)}"
        return _verb(change), key + ends * bool(flat and change.seeds > 1)
    low, high = (trend.first, trend.last)[:: change.direction]
    return "came out lower with", f"{key}={trend.value(low)} than with {trend.value(high)}"
