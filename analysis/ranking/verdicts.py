"""From p-values and margins to verdicts, and the order of the table's rows."""

import numpy as np
import pandas as pd

from ..arrays import Array
from ..status import Status
from .significance import BASELINE_TESTS, LEVEL, holm

VERDICT_SEEDS = 3
MARGINS = {
    "beats_baseline": "baseline_margin",
    "beats_baseline_along_n": "baseline_margin_along_n",
}
_TESTS = ("kendall_p", *BASELINE_TESTS)
_ROUNDING = 1e-12


def with_verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """`table`, which has each row's statistics and status, with adjusted p-values and verdicts.

    A row at its null is not tested. One is on `too_few` runs if a measure equal to the gap would
    not pass either. Neither gets a verdict.
    """
    tested = (table["kendall"].notna() & (table["status"] != Status.AT_NULL)).to_numpy()
    table = table.assign(**{name: table[name].where(tested) for name in _TESTS})
    adjusted = holm(table["kendall_p"].to_numpy())
    sure = adjusted < LEVEL
    too_few = tested & ~sure & (table["kendall_p_best"] * tested.sum() >= LEVEL).to_numpy()
    direction = np.where(table["kendall"] > 0, "yes", "against")
    table = table.assign(
        kendall_p_holm=adjusted,
        too_few=too_few,
        tracks_gap=np.select([~tested | too_few, sure], ["", direction], "unclear"),
        carried_by=np.where(tested, table["carried_by"], ""),
    )
    return table.assign(**_against_baseline(table))


def _against_baseline(table: pd.DataFrame) -> dict[str, Array]:
    """A `yes` needs a lead that other seeds would keep, and that luck would seldom give.

    A key that a measure orders as well as the gap itself does is not adjusted for the number of
    measures. With few values no measure could pass that, so the key is named instead.
    """
    p, resolved, by_run, along_n = (table[name].to_numpy() for name in BASELINE_TESTS)
    adjusted = np.maximum(p, holm(resolved))
    passes = {
        "beats_baseline": adjusted < LEVEL,
        "beats_baseline_along_n": np.maximum(adjusted, holm(along_n)) < LEVEL,
    }
    found = {"baseline_p_holm": adjusted}
    for verdict, margin in MARGINS.items():
        cases = [
            (table["tracks_gap"] == "") | table[margin].isna(),
            table["seeds"] < VERDICT_SEEDS,
            passes[verdict] & (table[f"{margin}_low"] > _ROUNDING),
            table[f"{margin}_high"] < _ROUNDING,
        ]
        found[verdict] = np.select(cases, ["", "unclear", "yes", "no"], "unclear")
    leads = (found["beats_baseline"] != "") & (table["baseline_margin_low"] > _ROUNDING)
    rests = leads & (holm(by_run) < LEVEL) & (holm(p) >= LEVEL)
    return found | {"lead_rests_on": np.where(rests, table["baseline_key"], "")}


def in_order(table: pd.DataFrame) -> pd.DataFrame:
    """Rows with a verdict first, then those on too few runs, those at their null and the rest.

    Rows that read the same data and follow the same gap stay together, since only they compare.
    """
    unranked = [table["kendall"].isna(), table["status"] == Status.AT_NULL, table["too_few"]]
    keys = {
        "tier": np.select(unranked, [3, 2, 1], 0),
        "held_out": table["held_out"],
        "gap": pd.factorize(table["gap"])[0],
        "unsure": table["tracks_gap"] != "yes",
        # Fewer runs reach a high τ more easily.
        "runs": -table["runs"] * table["too_few"],
        **{name: -table[name] for name in ("kendall", "granulated_kendall", "pearson")},
    }
    return table.loc[pd.DataFrame(keys).sort_values(list(keys)).index].reset_index(drop=True)
