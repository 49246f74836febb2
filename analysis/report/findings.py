"""What a study found, in detail: the gap, the tightest bounds and the ranking's verdicts."""

from dataclasses import dataclass

import pandas as pd

from ..bound_kinds import BOUND_KINDS, BoundKind
from ..loss_kinds import MIXED_LOSSES, by_loss_kind, loss_kinds
from ..ranking.significance import LEVEL
from ..ranking.verdict import verdict
from ..results import GAPS, PUBLISHED, STANDARD
from ..status import Status
from ..tables import standard_rows
from ..verdicts import CLEAR
from ..wording import counted, listed, number, share
from .content import Content, cells_of
from .naming import labels_of, run_name, runs_named, with_runs
from .trends import trends

_CHOOSING = (
    "A certificate holds for one network, chosen beforehand. To pick the best of k runs or seeds "
    "by it, divide analysis.delta by k."
)
_PAIRED = (
    "Standard variant. A change holds the other keys equal and compares the same seeds. Brackets "
    "give its 95% interval over seeds, and over the data where the runs do not share it."
)


@dataclass(frozen=True)
class Finding:
    """One section of the findings. `hint` says how to read its sentences."""

    title: str
    sentences: list[str]
    hint: str = ""


def findings(content: Content) -> list[Finding]:
    """The sections that have something to say."""
    if content.numbers.empty:
        return []
    moves = trends(content)
    found = [
        Finding("Certified error", certificates(content), _CHOOSING),
        Finding("The gap", _gaps(content) + moves, _PAIRED if moves else ""),
        Finding("Tightest bounds", tightness(content) or ["No bound has a value."]),
        _vacuous(content),
        _at_null(content),
        Finding("Measures that follow the gap", tracking(content)),
    ]
    return [finding for finding in found if finding.sentences]


def seed_warnings(content: Content) -> list[str]:
    """A sentence on the seeds that diverged, and one on those that missed the stopping rule."""
    networks = content.tables.networks()
    diverged, missed = networks["diverged"], networks["missed_stop"]
    return [
        f"{marked.sum():,} of {counted(len(networks), 'seed')}, "
        f"in {runs_named(content, networks['run'][marked], among_all=True)}, {what}"
        for marked, what in (
            (diverged, "diverged. They are left out of every mean. Lower optimizer.lr."),
            (missed, "never reached train.stop_loss. They count in means, but not in the ranking."),
        )
        if marked.any()
    ]


def certificates(content: Content) -> list[str]:
    """What each certificate says of the run in which it is lowest. Its note has the words."""
    sentences = []
    certified = standard_rows(content.numbers, *content.certificates)
    for name, rows in certified.groupby("measure", sort=False):
        best = rows.sort_values(["violated", "vacuous", "mean"], kind="stable").iloc[0]
        label = f"{name} (vacuous)" if best["vacuous"] else str(name)
        if len(content.runs) > 1:
            label += f", {'at its best' if len(rows) > 1 else 'in one run'}"
            label += f" ({run_name(content, best['run'])})"
        sentences.append(f"{label}: {best['note']}")
    return sentences


def ranking_verdict(content: Content) -> str:
    """The ranking's verdict, or what the study lacks for any ranking."""
    gaps = standard_rows(content.numbers, "loss_gap")["mean"]
    if len(content.measured_runs) < 2:
        remedy = " Sweep a key to get them." if len(content.runs) < 2 else ""
        return f"Ranking measures takes several runs with results.{remedy}"
    if len(gaps) > 1 and gaps.nunique() == 1:
        return "Every run has the same gap, so nothing can follow it. Sweep a key that changes it."
    return verdict(content.ranking)


def tightness(content: Content) -> list[str]:
    """Sentences that compare the bounds on one gap within each run."""
    numbers, sentences = content.numbers, []
    standard = numbers[numbers["variant"] == STANDARD]
    kinds = standard["measure"].map(content.bounds)
    for name, kind in BOUND_KINDS.items():
        if len(rows := standard[kinds == name]):
            sentences += _compare(content, rows.join(_bounded(content, kind), on="run"), kind)
    return sentences + violations(content)


def violations(content: Content) -> list[str]:
    """One sentence for each variant that has a violated bound."""
    sentences, violated = [], content.numbers[content.numbers["violated"]]
    for variant, rows in violated.groupby("variant", sort=False):
        what = "what they bound" if rows["measure"].isin(content.certificates).any() else "the gap"
        sentences.append(f"Violated (below {what}), {variant} variant: {with_runs(content, rows)}.")
    return sentences


def _bounded(content: Content, kind: BoundKind) -> pd.DataFrame:
    """By run, the `gap` that `kind` bounds, and whether it is `positive` beyond its error."""
    gaps = standard_rows(content.numbers, kind.target).set_index("run")
    found = {"gap": gaps["mean"], "positive": gaps["mean"] > CLEAR * gaps["stderr"].fillna(0)}
    if kind.squared:
        seeds = standard_rows(content.tables.seeds, kind.target)
        found["gap"] = (seeds["value"] ** 2).groupby(seeds["run"]).mean().reindex(gaps.index)
    return pd.DataFrame(found)


def _compare(content: Content, rows: pd.DataFrame, kind: BoundKind) -> list[str]:
    """Which of the standard bounds in `rows` is the tightest where. Equal ones share the win."""
    usable = rows[~rows["violated"] & ~rows["at_null"]]
    target = "gap" if kind.target in GAPS else kind.words
    if usable.empty:
        where = runs_named(content, rows["run"])
        return [f"In {where}, every standard bound on the {kind.words} is violated or at its null."]
    bounds = usable["measure"].nunique()
    best = usable[usable["mean"] <= usable.groupby("run")["mean"].transform("min")]
    won = {name: best[best["measure"] == name] for name in best["measure"].value_counts().index}
    winners = [
        f"{name} in {runs_named(content, part['run'])}{_slack(content, part, target)}"
        for name, part in won.items()
    ]
    subject = "only standard bound" if bounds == 1 else f"tightest of {bounds} standard bounds"
    unusable = len(rows) - len(usable)
    left_out = f" Violated or at the null, and left out: {counted(unusable, 'value')}."
    return [
        f"The {subject} on the {kind.words} is {listed(winners)}.{left_out if unusable else ''}",
        *filter(None, (_against_published(content, str(name)) for name in won)),
    ]


def _slack(content: Content, rows: pd.DataFrame, target: str) -> str:
    """A remark on how far one bound's `rows` lie above the gap.

    It gives the ratios' whole range. Two bounds win in different runs, so a median for each would
    seem to compare them, and might put the larger bound first.
    """
    # A ratio to a gap that may be zero says nothing.
    clear = rows[rows["positive"].eq(True)]
    remarks = []
    if len(clear):
        ratios = clear["mean"] / clear["gap"]
        span = " to ".join(dict.fromkeys(number(end, 2) for end in (ratios.min(), ratios.max())))
        where = f" in {runs_named(content, clear['run'])}, where that is clearly positive"
        remarks.append(f"{span} times the {target}{where if len(clear) < len(rows) else ''}")
    if len(vacuous := rows["run"][rows["vacuous"]]):
        where = f" in {runs_named(content, vacuous)}" if len(vacuous) < len(rows) else ""
        remarks.append(f"yet vacuous{where}")
    return f" ({', '.join(remarks)})" if remarks else ""


def _against_published(content: Content, name: str) -> str:
    """The two variants of a bound, compared run by run as a figure shows them."""
    rows = content.numbers[content.numbers["measure"] == name]
    both = rows.pivot(index="run", columns="variant", values="mean")
    if PUBLISHED not in both:
        return ""
    sides = {"below": both[PUBLISHED] < both[STANDARD], "above": both[PUBLISHED] > both[STANDARD]}
    found = [
        f"{side} the standard one in {runs_named(content, both.index[chosen])}"
        for side, chosen in sides.items()
        if chosen.any()
    ]
    return f"The published {name} is {', and '.join(found)}." if found else ""


def tracking(content: Content) -> list[str]:
    """The verdicts on each gap in turn, and then the measures that have none."""
    if len(content.measured_runs) < 2 or content.ranking["kendall"].isna().all():
        return [ranking_verdict(content)]
    ranked = content.ranking[content.ranking["kendall"].notna()]
    at_null = ranked["status"] == Status.AT_NULL
    judged, too_few = ranked[ranked["tracks_gap"] != ""], ranked["tracks_gap"].eq("") & ~at_null
    allowing = f"allowing for the {counted(int((~at_null).sum()), 'measure')} tried"
    sentences = []
    for gap in judged["gap"].unique():
        rows, words = judged[judged["gap"] == gap], gap.replace("_", " ")
        kind = "bound" if rows["measure"].isin(content.bounds).all() else "measure"
        sentences += _against_luck(rows, kind, words, allowing)
        sentences += _against_baseline(rows, kind, words)
    if too_few.any():
        sentences += _too_few(ranked[too_few], allowing, alone=judged.empty)
    if at_null.any():
        sentences.append(f"At their null, and so without a verdict: {_named(ranked[at_null])}.")
    return sentences


def _against_luck(rows: pd.DataFrame, kind: str, gap: str, allowing: str) -> list[str]:
    held_out, follows = rows["held_out"].astype(bool), rows["tracks_gap"]
    along, against = follows == "yes", follows == "against"
    undecided = rows[(follows == "unclear") & (rows["kendall"] > 0)]
    sentences = []
    if (along & ~held_out).any():
        sentences.append(
            f"These order the runs as the {gap} does, by more than luck "
            f"(p < {LEVEL}, {allowing}): {_scored(rows[along & ~held_out])}."
        )
    elif not along.any() or not held_out.all():
        which = f"{kind} of the training data" if along.any() else kind
        sentences.append(f"No {which} is shown to follow the {gap}, {allowing}.")
        sentences += _closest(undecided[undecided["carried_by"] == ""])
    sentences += _carried(undecided, f"the {gap}")
    if against.any():
        sentences.append(f"These move against the {gap}: {_scored(rows[against])}.")
    if (along & held_out).any():
        sentences.append(
            f"These follow the {gap} but read held-out data, so they may do so by construction: "
            f"{_scored(rows[along & held_out])}."
        )
    return sentences


def _against_baseline(rows: pd.DataFrame, kind: str, gap: str) -> list[str]:
    compared = rows[~rows["held_out"].astype(bool) & (rows["beats_baseline"] != "")]
    if compared.empty:
        return []
    better = compared[compared["beats_baseline"] == "yes"]
    sentences = [
        f"These follow the {gap} better than 1/√n does: {_scored(better)}."
        if len(better)
        else f"No {kind} of the training data clearly follows the {gap} better than 1/√n does."
    ]
    for key, part in compared[compared["lead_rests_on"] != ""].groupby("lead_rests_on", sort=False):
        sentences.append(
            f"A lead over 1/√n rests on the order of {key}'s values, which one of many measures "
            f"can guess: {_named(part)}. Sweep more values of it."
        )
    return sentences


def _too_few(rows: pd.DataFrame, allowing: str, alone: bool) -> list[str]:
    if not alone:
        return [f"On too few runs for a verdict: {_named(rows)}."]
    runs = counted(int(rows["runs"].max()), "run")
    rising = rows[rows["kendall"] > 0]
    return [
        f"No measure gets a verdict: with {runs}, even a perfect order could be luck, {allowing}.",
        *_closest(rising[rising["carried_by"] == ""]),
        *_carried(rising, "the gap"),
    ]


def _closest(rows: pd.DataFrame) -> list[str]:
    # By p, since a measure that few runs have gets a high τ more easily.
    best = rows[~rows["held_out"].astype(bool)].sort_values("kendall_p", kind="stable").head(3)
    return [f"The closest, which may be chance: {_scored(best)}."] if len(best) else []


def _carried(rows: pd.DataFrame, gap: str) -> list[str]:
    return [
        f"With {key} held fixed these no longer clearly follow {gap}, and luck can get one key "
        f"right: {_named(part)}."
        for key, part in rows[rows["carried_by"] != ""].groupby("carried_by", sort=False)
    ]


def _named(rows: pd.DataFrame) -> str:
    return listed(labels_of(rows))


def _scored(rows: pd.DataFrame) -> str:
    described = []
    for label, row in zip(labels_of(rows), rows.to_dict("records"), strict=True):
        facts = [f"τ = {row['kendall']:.2f} over {counted(row['runs'], 'run')}"]
        if row["carried_by"]:
            facts.append(f"carried by {row['carried_by']}")
        if row["runs_violated"]:
            facts.append(f"violated as a bound in {share(row['runs_violated'], row['runs'])}")
        described.append(f"{label} ({', '.join(facts)})")
    return listed(described)


def missing(content: Content) -> list[str]:
    """Sentences on the runs and values that the tables lack."""
    summary = content.tables.summary
    sentences = [
        f"{str(state).capitalize()}: {runs_named(content, runs, among_all=True)}."
        for state, runs in content.missing.groupby("state")["run"]
    ]
    failed = summary[summary["status"] == Status.FAILED]
    if len(failed := failed[~failed["run"].isin(content.missing["run"])]):
        names = listed(list(failed["measure"].unique()), 3)
        where = runs_named(content, failed["run"], among_all=True)
        sentences.append(f"No value came out for {names} in {where}.")
    return sentences


def _gaps(content: Content) -> list[str]:
    sentences = [MIXED_LOSSES] if loss_kinds(content.numbers).any() else []
    for gap in GAPS:
        for kind, rows in by_loss_kind(standard_rows(content.numbers, gap)):
            name = gap.replace("_", " ") + (f" in {kind}" if kind else "")
            sentences.append(_gap(content, rows, name))
    return sentences


def _gap(content: Content, rows: pd.DataFrame, name: str) -> str:
    """Its lowest and highest value, as the tables round them."""
    ends = rows.iloc[[rows["mean"].argmin(), rows["mean"].argmax()]]
    low, high = (
        f"{cell} ({run_name(content, run)})" if len(content.runs) > 1 else str(cell)
        for cell, run in zip(cells_of(ends), ends["run"], strict=True)
    )
    if len(rows) == 1:
        return f"The {name} is {low}, from {counted(rows['seeds'].item(), 'seed')}."
    if rows["mean"].nunique() == 1:
        return f"The {name} is {cells_of(ends)[0]} in {runs_named(content, rows['run'])}."
    return f"Over {counted(len(rows), 'run')}, the {name} ranges from {low} to {high}."


def _vacuous(content: Content) -> Finding:
    bounds = content.numbers[content.numbers["measure"].isin(content.bounds)]
    kinds = [BOUND_KINDS[kind] for kind in dict.fromkeys(bounds["measure"].map(content.bounds))]
    limits = [f"above {kind.vacuous_words} for the {kind.words}" for kind in kinds]
    none = ["No bound is vacuous."] if len(bounds) else []
    return Finding(
        "Vacuous bounds",
        _marked(content, bounds, "vacuous", "Vacuous") or none,
        f"A bound is vacuous {listed(limits)}.",
    )


def _at_null(content: Content) -> Finding:
    numbers = content.numbers
    none = ["No estimate sits at its null."] if numbers["null"].notna().any() else []
    return Finding(
        "Estimates at their null",
        _marked(content, numbers, "at_null", "At the null") or none,
        "The null is what an estimator reads once the structure that it claims to measure is "
        "shuffled away. A value at the null is no evidence of that structure, and a bound on "
        "that structure inherits the mark. A Hurst exponent of ½ is a valid value, so its bounds "
        "do not.",
    )


def _marked(content: Content, rows: pd.DataFrame, mark: str, words: str) -> list[str]:
    """For each variant, the measures that have `mark`, and in which runs."""
    return [
        f"{words}, {variant} variant: {with_runs(content, part)}."
        for variant, part in rows[rows[mark]].groupby("variant", sort=False)
    ]
