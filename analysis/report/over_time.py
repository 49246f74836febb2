"""The sentences on how well the measures follow the gap along training."""

import pandas as pd

from ..ranking.significance import LEVEL
from ..wording import listed, share

OVER_TIME_HINT = (
    "Spearman's ρ is taken over the points of each seed's training, and then averaged. Any two "
    "curves that rise with training have a ρ of 1, so compare it with the step count's. The test "
    "pairs each seed's changes with those of the other seeds' gaps, which leaves only the trend "
    "that all share. tables/over_time.csv has every measure and run."
)
_MOST_NAMED = 3


def over_time(table: pd.DataFrame) -> list[str]:
    """One line for each gap in a study's `over_time` table, starting with that of most measures."""
    if table.empty:
        return []
    rows = table[table["spearman"].notna()]
    if rows.empty:
        return [f"No measure could be set against the gap over time. {table['note'].iloc[0]}"]
    return [
        f"{_levels(part, gap.replace('_', ' '))} {_changes(part)}"
        for gap in rows["gap"].value_counts().index
        for part in [rows[rows["gap"] == gap]]
    ]


def _levels(rows: pd.DataFrame, gap: str) -> str:
    runs = rows["run"].nunique()
    # Rows that lack some points have another baseline, and a high ρ more easily.
    whole = rows[rows["points"] == rows.groupby("run")["points"].transform("max")]
    baseline = whole.groupby("run")["baseline"].median().mean()
    honest = whole[~whole["held_out"].astype(bool)]
    groups = (honest if len(honest) else whole).groupby(["measure", "variant"], sort=False)
    means = groups[["spearman", "spearman_stderr"]].mean().nlargest(_MOST_NAMED, "spearman")
    best = [
        f"{name} ({rho:z.2f}{f' ± {error:.2f}' if runs == 1 and error == error else ''})"
        for (name, _), rho, error in means.itertuples()
    ]
    which = "" if len(honest) else ", from held-out data,"
    mean = f", on average over {runs:,} runs" if runs > 1 else ""
    return (
        f"Over time, the rank correlation with the {gap} is highest{which} for "
        f"{listed(best)}{mean}. The step count alone has {baseline:z.2f}."
    )


def _changes(rows: pd.DataFrame) -> str:
    judged = rows[rows["follows_gap"] != ""]
    if judged.empty:
        more = "seeds" if rows["changes"].notna().any() else "points"
        return f"Telling a measure from a trend that it shares with the gap takes more {more}."
    runs, sentences = judged["run"].nunique(), []
    for verdict, word in (("yes", "with"), ("against", "against")):
        found = judged[judged["follows_gap"] == verdict]
        names = found["measure"].mask(
            found["held_out"].astype(bool), found["measure"] + " (held-out)"
        )
        counts = found["run"].groupby(names, sort=False).nunique()
        named = [
            f"{name} in {share(count, runs)}" if runs > 1 else str(name)
            for name, count in counts.sort_values(ascending=False, kind="stable").items()
        ]
        if named:
            sentences.append(
                f"Beyond the trend that all seeds share, these change {word} it (p < {LEVEL}, "
                f"allowing for the measures tried): {listed(named, _MOST_NAMED)}."
            )
    return (
        " ".join(sentences) or "None is shown to follow it beyond the trend that all seeds share."
    )
