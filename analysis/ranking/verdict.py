"""What a ranking shows, in the sentence or two that every output puts before its rows."""

import pandas as pd

from ..loss_kinds import LOSS_KIND
from ..results import STANDARD
from ..status import Status
from ..wording import counted, listed

_MOST_NAMED = 3


def verdict(ranking: pd.DataFrame) -> str:
    """Which measures follow the gap, or that none does, or that the sweep is too small to tell."""
    if ranking.empty or (ranking["runs"].max() < 2 and not ranking["seeds_dropped"].any()):
        return "Ranking measures takes several runs. Sweep a key to get them."
    ranked = ranking[ranking["kendall"].notna() & (ranking["status"] != Status.AT_NULL)]
    if ranked.empty:
        return "No measure could be ranked. The notes in ranking.csv say why."
    judged = ranked[ranked["tracks_gap"] != ""]
    if judged.empty:
        return (
            f"Too few runs to tell which measure follows the gap: with {ranked['runs'].max():,} "
            f"runs and {counted(len(ranked), 'measure')} to try, even a perfect order could be "
            "luck. Sweep more values."
        )
    following = judged[judged["tracks_gap"] == "yes"]
    honest = following[~following["held_out"].astype(bool)]
    if len(honest):
        sentences = [_followers(part) for _, part in honest.groupby("gap", sort=False)]
        compared = set(honest["beats_baseline"]) - {""}
        if compared and "yes" not in compared:
            sentences.append("None clearly does better than knowing the training set's size.")
        return " ".join(sentences)
    runs = counted(int(judged["runs"].max()), "run")
    if following.empty:
        return f"Over {runs}, no measure follows the gap by more than luck."
    return (
        f"Over {runs}, only measures that read held-out data follow the gap by more than luck, "
        "and they may do so by construction."
    )


def _followers(rows: pd.DataFrame) -> str:
    """The best of the measures of the training data that follow one gap."""
    most, named = int(rows["runs"].max()), []
    for row in rows.sort_values("kendall", ascending=False, kind="stable").to_dict("records"):
        facts = [row["variant"]] * (row["variant"] != STANDARD)
        facts += [f"in {row[LOSS_KIND]}"] if row.get(LOSS_KIND) else []
        facts += [f"τ = {row['kendall']:.2f}"]
        facts += [counted(row["runs"], "run")] * (row["runs"] < most)
        named.append(f"{row['measure']} ({', '.join(facts)})")
    gap, verb = rows["gap"].iloc[0].replace("_", " "), "follows" if len(rows) == 1 else "follow"
    return (
        f"Over {counted(most, 'run')}, {listed(named, _MOST_NAMED)} {verb} the {gap} by more "
        "than luck."
    )
