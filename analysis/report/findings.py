"""What a study found, in sentences."""

from dataclasses import dataclass

import pandas as pd

from ..results import GAPS, STANDARD
from ..status import Status
from ..wording import counted, listed, number, share
from .content import Content
from .tightness import tightness
from .tracking import tracking
from .trends import trends


@dataclass(frozen=True)
class Finding:
    """`hint` says how to read the sentences."""

    title: str
    sentences: list[str]
    hint: str = ""


def findings(content: Content) -> list[Finding]:
    """What the results lack comes first, since it qualifies the rest."""
    found = [Finding("What is missing", [*_missing(content), *seed_warnings(content)])]
    if content.numbers.empty:
        found.append(Finding("The gap", ["No run has a measured gap, so there are no findings."]))
    else:
        moves = trends(content)
        paired = (
            "Standard variant. Changes hold the other keys equal and compare the same seeds; "
            "± gives a 95% interval over seeds, and over the data where runs do not share it."
        )
        found += [
            Finding("The gap", _gaps(content) + moves, paired if moves else ""),
            Finding("Tightest bounds", tightness(content) or ["No bound has a value."]),
            _vacuous(content),
            _at_null(content),
            Finding("Measures that track the gap", tracking(content)),
        ]
    return [finding for finding in found if finding.sentences]


def seed_warnings(content: Content) -> list[str]:
    networks = content.tables.networks()
    diverged, missed = networks["diverged"], networks["missed_stop"]
    return [
        f"{marked.sum():,} of {counted(len(networks), 'seed')}, "
        f"in {counted(networks['run'][marked].nunique(), 'run')}, {what}"
        for marked, what in (
            (diverged, "diverged. They are left out of every mean. Lower optimizer.lr."),
            (missed, "never reached train.stop_loss. They count in means, but not in the ranking."),
        )
        if marked.any()
    ]


def _missing(content: Content) -> list[str]:
    states, summary = content.missing["state"], content.tables.summary
    sentences = [
        f"{state.capitalize()}: {count:,} of {counted(len(content.runs), 'run')}."
        for state in ("failed", "unfinished")
        if (count := int((states == state).sum()))
    ]
    failed = summary[summary["status"] == Status.FAILED]
    if len(failed := failed[~failed["run"].isin(content.missing["run"])]):
        names = listed(list(failed["measure"].unique()))
        sentences.append(
            f"No value came out for {names} in {counted(failed['run'].nunique(), 'run')}."
        )
    return sentences


def _gaps(content: Content) -> list[str]:
    numbers, sentences = content.numbers, []
    for gap in GAPS:
        rows = numbers[(numbers["measure"] == gap) & (numbers["variant"] == STANDARD)]
        name, means = gap.replace("_", " "), rows["mean"]
        if len(rows) > 1:
            span = f"from {number(means.min())} to {number(means.max())}"
            sentences.append(f"Over {counted(len(rows), 'run')}, the {name} ranges {span}.")
        elif len(rows):
            row = rows.iloc[0]
            stderr = number(row["stderr"], 2)
            error = f", with a standard error of {stderr}" if stderr else ""
            seeds = counted(row["seeds"], "seed")
            sentences.append(f"The {name} is {number(row['mean'])} from {seeds}{error}.")
    return sentences


def _vacuous(content: Content) -> Finding:
    numbers = content.numbers
    bounds = numbers[numbers["measure"].isin([n for n, m in content.measures.items() if m.bounds])]
    none = ["No bound is vacuous."] if len(bounds) else []
    return Finding(
        "Vacuous bounds",
        _marked(bounds, "vacuous", "Vacuous") or none,
        "A bound is vacuous above 1 for an error gap, or above the untrained test loss for a loss "
        "gap.",
    )


def _at_null(content: Content) -> Finding:
    numbers = content.numbers
    none = ["No estimate sits at its null."] if numbers["null"].notna().any() else []
    return Finding(
        "Estimates at their null",
        _marked(numbers, "at_null", "At the null") or none,
        "The null is what an estimator reads once the structure that it claims to measure is "
        "shuffled away. A value at the null is no evidence of that structure, and a bound on "
        "that structure inherits the mark. A Hurst exponent of ½ is a valid value, so its bounds "
        "do not.",
    )


def _marked(rows: pd.DataFrame, mark: str, words: str) -> list[str]:
    """The measures that have `mark` in every run, then those that have it in some."""
    counts = rows.groupby(["variant", "measure"], sort=False)[mark].agg(["sum", "size"])
    sentences = []
    for variant, own in counts[counts["sum"] > 0].reset_index().groupby("variant", sort=False):
        always = own["sum"] == own["size"]
        some = [
            f"{name} in {share(count, total)}"
            for name, count, total in own.loc[~always, ["measure", "sum", "size"]].to_numpy()
        ]
        for where, names in ((" wherever measured", list(own["measure"][always])), ("", some)):
            if names:
                sentences.append(f"{words}{where}, {variant} variant: {listed(names)}.")
    return sentences
