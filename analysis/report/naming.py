"""How a sentence or a heading names a run, a set of runs and a measure."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..arrays import Array
from ..key_values import BASE_RUN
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


def brief_keys(keys: Sequence[str]) -> dict[str, str]:
    """Each key without its group, unless another would then look the same."""
    short = [key.rpartition(".")[2] for key in keys]
    return {
        k: brief if short.count(brief) == 1 else k for k, brief in zip(keys, short, strict=True)
    }


def named_by_id(content: Content) -> bool:
    return not content.changed and (len(content.keys) > _MOST_KEYS or "run" in content.keys)


def run_name(content: Content, run: str, brief: bool = False) -> str:
    """Such as `optimizer=sgd, data.label_noise=0`, or the one key that the run changes."""
    if named_by_id(content):
        return f"run {run}"
    if content.changed.get(run) == "":
        return BASE_RUN
    return _settings(
        content, run, [content.changed[run]] if content.changed else content.keys, brief
    )


def base_sentence(content: Content) -> str:
    """What the base run of a one-at-a-time sweep is."""
    base = next(run for run, key in content.changed.items() if not key)
    return f"Each run changes one key of the {BASE_RUN} ({_settings(content, base, content.keys)})."


def _settings(content: Content, run: str, keys: Sequence[str], brief: bool = False) -> str:
    names = brief_keys(content.keys) if brief else {}
    return ", ".join(f"{names.get(key, key)}={content.key_texts.at[run, key]}" for key in keys)


def runs_named(content: Content, runs: Iterable[str], among_all: bool = False) -> str:
    """Some of the runs with numbers, or of all runs, by the keys that pick them or else by name."""
    texts = content.key_texts[content.key_texts.index.isin(content.measured_runs) | among_all]
    chosen = texts.index.isin(list(runs))
    count, total = int(chosen.sum()), len(texts)
    if count == total:
        whole = total == len(content.runs)
        return share(count, total) if whole else f"the {counted(total, 'run')} with results"
    conditions = _picking(texts.drop(columns="run", errors="ignore"), chosen) if count > 1 else []
    if len(conditions) != 1:
        for word, part in (("", chosen), ("all but ", ~chosen)):
            if part.sum() <= min(_MOST_RUNS, total / 2):
                return f"{share(count, total)} ({word}{_names(content, texts.index[part])})"
    if 0 < len(conditions) <= _MOST_KEYS:
        return f"the {counted(count, 'run')} with {' and '.join(conditions)}"
    first = _names(content, texts.index[chosen][:_MOST_RUNS])
    more = f"; and {count - _MOST_RUNS:,} more" if count > _MOST_RUNS else ""
    return f"{share(count, total)} ({first}{more})"


def _names(content: Content, runs: Iterable[str]) -> str:
    return "; ".join(run_name(content, run) for run in runs)


def _picking(texts: pd.DataFrame, chosen: Array) -> list[str]:
    """Conditions on the keys that only the `chosen` runs meet, none of them needless. Or none."""
    values = {key: list(texts[key][chosen].unique()) for key in texts}
    meets = {k: texts[k].isin(each) for k, each in values.items() if len(each) <= _MOST_RUNS}

    def pick(keys: Iterable[str]) -> bool:
        passing = np.ones(len(texts), bool)
        for key in keys:
            passing &= meets[key].to_numpy()
        return bool((passing == chosen).all())

    if alone := [key for key in meets if pick([key])]:
        meets = {alone[0]: meets[alone[0]]}
    if not pick(meets):
        return []
    for key in list(meets):
        if pick(meets.keys() - {key}):
            del meets[key]
    return [f"{key}={' or '.join(values[key])}" for key in meets]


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
