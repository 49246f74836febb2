"""How a sentence or a heading names a run, a set of runs and a measure."""

from collections.abc import Iterable

import pandas as pd

from ..loss_kinds import loss_kinds
from ..results import STANDARD
from ..wording import counted, listed, share
from .content import Content

# A run that needs more keys than this goes by its id.
_MOST_KEYS = 3
_MOST_RUNS = 3
_MOST_GROUPS = 6


def label_of(measure: str, variant: str = STANDARD, loss_kind: str = "") -> str:
    """Such as `bound_logdet`, `bound_logdet (published)` or `loss_gap in cross_entropy`."""
    label = measure if variant == STANDARD else f"{measure} ({variant})"
    return f"{label} in {loss_kind}" if loss_kind else label


def labels_of(rows: pd.DataFrame) -> list[str]:
    """The `label_of` each row of a table."""
    columns = rows["measure"], rows["variant"], loss_kinds(rows)
    return list(map(label_of, *(column.tolist() for column in columns)))


def run_name(content: Content, run: str) -> str:
    """Such as `optimizer=sgd, data.label_noise=0`."""
    if len(content.keys) > _MOST_KEYS or "run" in content.keys:
        return f"run {run}"
    return ", ".join(f"{key}={text}" for key, text in content.key_texts.loc[run].items())


def runs_named(content: Content, runs: Iterable[str], among_all: bool = False) -> str:
    """Some of the runs with numbers, or of all runs. Many that no key picks are only counted."""
    texts = content.key_texts[content.key_texts.index.isin(content.measured_runs) | among_all]
    chosen = texts.index.isin(list(runs))
    count, total = int(chosen.sum()), len(texts)
    if count == total:
        whole = total == len(content.runs)
        return share(count, total) if whole else f"the {counted(total, 'run')} with results"
    for key in texts.columns.drop("run", errors="ignore") if count > 1 else ():
        values = list(texts[key][chosen].unique())
        if len(values) <= _MOST_RUNS and texts[key].isin(values).sum() == count:
            return f"the {counted(count, 'run')} with {key}={' or '.join(values)}"
    for word, part in (("", chosen), ("all but ", ~chosen)):
        if part.sum() <= min(_MOST_RUNS, total / 2):
            names = "; ".join(run_name(content, run) for run in texts.index[part])
            return f"{share(count, total)} ({word}{names})"
    return share(count, total)


def with_runs(content: Content, rows: pd.DataFrame) -> str:
    """The measures of some rows of the summary, each with its runs. Equal runs are named once."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, runs in rows["run"].groupby(rows["measure"], sort=False):
        groups.setdefault(tuple(runs.tolist()), []).append(str(name))
    found = sorted(groups.items(), key=lambda group: -len(group[0]))
    parts = [
        f"{listed(names)} in {runs_named(content, runs)}" for runs, names in found[:_MOST_GROUPS]
    ]
    if more := sum(len(names) for _, names in found[_MOST_GROUPS:]):
        parts.append(f"{more} more, each in no more runs than those")
    return "; ".join(parts)
