"""Which bounds come closest to the gap that they bound."""

import pandas as pd

from ..results import STANDARD
from ..verdicts import BOUNDED, CLEAR, gap_of
from ..wording import counted, listed, number, share
from .content import Content


def tightness(content: Content) -> list[str]:
    """Sentences that compare the standard bounds on one gap within each run."""
    numbers, sentences = content.numbers, []
    standard = numbers[numbers["variant"] == STANDARD]
    kinds = standard["measure"].map({name: each.bounds for name, each in content.measures.items()})
    for kind, words in BOUNDED.items():
        if len(rows := standard[kinds == kind]):
            rows = rows.join(_gap(content, kind), on="run")
            runs, total = rows["run"].nunique(), numbers["run"].nunique()
            scope = f" (bounded in {share(runs, total)})" * (runs < total)
            sentences.append(f"On the {words}{scope}, standard variant: {_compare(rows)}")
    return sentences + violations(content)


def violations(content: Content) -> list[str]:
    """One sentence for each variant that has a violated bound."""
    sentences = []
    for variant, rows in content.numbers.groupby("variant", sort=False):
        totals, counts = (each["measure"].value_counts() for each in (rows, rows[rows["violated"]]))
        if names := [f"{name} in {share(count, totals[name])}" for name, count in counts.items()]:
            sentences.append(f"Violated (below the gap), {variant} variant: {listed(names)}.")
    return sentences


def _gap(content: Content, kind: str) -> pd.DataFrame:
    """Each run's standard `gap`, and whether that is `positive` beyond its sampling error."""

    def of(table: pd.DataFrame) -> pd.DataFrame:
        return table[(table["measure"] == gap_of(kind)) & (table["variant"] == STANDARD)]

    gaps = of(content.numbers).set_index("run")
    found = {"gap": gaps["mean"], "positive": gaps["mean"] > CLEAR * gaps["stderr"].fillna(0)}
    if kind == "squared_loss":
        seeds = of(content.tables.seeds)
        found["gap"] = (seeds["value"] ** 2).groupby(seeds["run"]).mean().reindex(gaps.index)
    return pd.DataFrame(found)


def _compare(rows: pd.DataFrame) -> str:
    usable = rows[~rows["violated"] & ~rows["at_null"]]
    if usable.empty:
        return "no bound is both above the gap and off its null."
    nulls = int(rows["at_null"].sum())
    return _winners(usable) + f" This leaves out {counted(nulls, 'value')} at the null." * (
        nulls > 0
    )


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
    clear = rows[rows["positive"].eq(True)]
    remarks = []
    if len(clear):
        ratio = number((clear["mean"] / clear["gap"]).median(), 2)
        where = " where that is clearly positive" * (len(clear) < len(rows))
        remarks.append(f"{'a median of ' * (len(clear) > 1)}{ratio} times the gap{where}")
    if vacuous := int(rows["vacuous"].sum()):
        remarks.append("yet vacuous" + (f" in {vacuous}" if vacuous < len(rows) else ""))
    return f" ({', '.join(remarks)})" if remarks else ""
