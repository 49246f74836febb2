"""Which bounds come closest to the gap that they bound."""

import numpy as np
import pandas as pd

from ..results import STANDARD
from ..wording import counted, listed, number, share
from .content import Content

_GAPS = {"loss": "loss gap", "error": "error gap", "squared_loss": "mean squared loss gap"}
_CLEAR = 2  # standard errors


def tightness(content: Content) -> list[str]:
    """Sentences that compare bounds within one run, one gap and one variant only."""
    numbers, sentences = content.numbers, []
    kinds = numbers["measure"].map({name: each.bounds for name, each in content.measures.items()})
    for kind, words in _GAPS.items():
        bounds = numbers[kinds == kind]
        for variant in sorted(bounds["variant"].unique(), key=lambda name: name != STANDARD):
            rows = bounds[bounds["variant"] == variant]
            rows = rows.join(_gap(content, kind, variant), on="run")
            runs, total = rows["run"].nunique(), numbers["run"].nunique()
            scope = f" (bounded in {share(runs, total)})" * (runs < total)
            sentences.append(f"On the {words}{scope}, {variant} variant: {_compare(rows)}")
    return sentences


def _gap(content: Content, kind: str, variant: str) -> pd.DataFrame:
    """Each run's `gap` and `gap_stderr`, in this variant where the gap has one."""
    seeds = content.tables.seeds
    rows = seeds[seeds["measure"] == ("error_gap" if kind == "error" else "loss_gap")]
    own = rows["run"].isin(rows["run"][rows["variant"] == variant])
    rows = rows[rows["variant"] == np.where(own, variant, STANDARD)]
    values = rows["value"] ** (2 if kind == "squared_loss" else 1)
    return values.groupby(rows["run"]).agg(gap="mean", gap_stderr="sem")


def _compare(rows: pd.DataFrame) -> str:
    error = np.hypot(rows["gap_stderr"], rows["stderr"].fillna(0)).fillna(0)
    below = rows["mean"] < rows["gap"] - _CLEAR * error
    usable = rows[~below & ~rows["at_null"]]
    text = _winners(usable) if len(usable) else "no bound is both above the gap and off its null."
    if len(usable) and (nulls := int(rows["at_null"].sum())):
        text += f" This leaves out {counted(nulls, 'value')} at the null."
    if below.any():
        totals = rows["measure"].value_counts()
        counts = rows["measure"][below].value_counts().items()
        names = listed([f"{name} in {share(count, totals[name])}" for name, count in counts])
        text += f" Below the measured gap, and so no bound on it here: {names}."
    return text


def _winners(rows: pd.DataFrame) -> str:
    runs, names = rows["run"].nunique(), rows["measure"].nunique()
    # Equal bounds share the win.
    best = rows[rows["mean"] <= rows.groupby("run")["mean"].transform("min")]
    parts = [
        f"{name} in {share(count, runs)}{_slack(best[best['measure'] == name])}"
        for name, count in best["measure"].value_counts().items()
    ]
    if names == 1:
        return f"the only usable bound is {parts[0]}."
    return f"the tightest of {names} bounds is {listed(parts)}."


def _slack(rows: pd.DataFrame) -> str:
    # A ratio to a gap that may be zero says nothing.
    clear = rows[rows["gap"] > _CLEAR * rows["gap_stderr"].fillna(0)]
    remarks = []
    if len(clear):
        ratio = number((clear["mean"] / clear["gap"]).median(), 2)
        where = " where that is clearly positive" * (len(clear) < len(rows))
        remarks.append(f"{'a median of ' * (len(clear) > 1)}{ratio} times the gap{where}")
    if vacuous := int(rows["vacuous"].sum()):
        remarks.append("yet vacuous" + (f" in {vacuous}" if vacuous < len(rows) else ""))
    return f" ({', '.join(remarks)})" if remarks else ""
