"""The ranking's verdicts, in sentences."""

from typing import Any

import pandas as pd

from ..ranking.significance import LEVEL
from ..status import Status
from ..wording import counted, listed, share
from .content import Content


def tracking(content: Content) -> list[str]:
    """The verdicts on each gap in turn, and then the measures that have none."""
    if content.numbers["run"].nunique() < 2:
        return ["Ranking needs at least two runs with a measured gap. Sweep a key to get one."]
    ranked = content.ranking[content.ranking["kendall"].notna()]
    if ranked.empty:
        return ["No measure could be ranked. The notes of the ranking say why."]
    at_null = ranked["status"] == Status.AT_NULL
    judged, too_few = ranked[ranked["tracks_gap"] != ""], ranked["tracks_gap"].eq("") & ~at_null
    allowing = f"allowing for the {counted(int((~at_null).sum()), 'measure')} tried"
    sentences = []
    for gap in judged["gap"].unique():
        rows, words = judged[judged["gap"] == gap], gap.replace("_", " ")
        kind = "bound" if all(map(content.bounded_gap, rows["measure"])) else "measure"
        sentences += _against_luck(rows, kind, words, allowing)
        sentences += _against_baseline(rows, kind, words)
    if too_few.any():
        sentences += _too_few(ranked[too_few], allowing, alone=judged.empty)
    if at_null.any():
        sentences.append(f"At their null, and so without a verdict: {_named(ranked[at_null])}.")
    return sentences


def _against_luck(rows: pd.DataFrame, kind: str, gap: str, allowing: str) -> list[str]:
    held_out, verdict = rows["held_out"].astype(bool), rows["tracks_gap"]
    along, against = verdict == "yes", verdict == "against"
    open_ended = rows[(verdict == "unclear") & (rows["kendall"] > 0)]
    sentences = []
    if (along & ~held_out).any():
        sentences.append(
            f"These order the runs as the {gap} does, by more than luck "
            f"(p < {LEVEL}, {allowing}): {_scored(rows[along & ~held_out])}."
        )
    elif not along.any() or not held_out.all():
        which = f"{kind} of the training data" if along.any() else kind
        sentences.append(f"No {which} is shown to follow the {gap}, {allowing}.")
        sentences += _closest(open_ended[open_ended["carried_by"] == ""])
    sentences += _carried(open_ended, f"the {gap}")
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
    for key, own in compared[compared["lead_rests_on"] != ""].groupby("lead_rests_on", sort=False):
        sentences.append(
            f"A lead over 1/√n rests on the order of {key}'s values, which one of many measures "
            f"can guess: {_named(own)}. Sweep more values of it."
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
        f"right: {_named(own)}."
        for key, own in rows[rows["carried_by"] != ""].groupby("carried_by", sort=False)
    ]


def _named(rows: pd.DataFrame) -> str:
    return listed([f"{name} ({variant})" for name, variant in rows[["measure", "variant"]].values])


def _scored(rows: pd.DataFrame) -> str:
    def describe(row: dict[Any, Any]) -> str:
        facts = [row["variant"], f"τ = {row['kendall']:.2f}"]
        if row["carried_by"]:
            facts.append(f"carried by {row['carried_by']}")
        if row["runs_violated"]:
            facts.append(f"violated as a bound in {share(row['runs_violated'], row['runs'])}")
        return f"{row['measure']} ({', '.join(facts)})"

    return listed([describe(row) for row in rows.to_dict("records")])
