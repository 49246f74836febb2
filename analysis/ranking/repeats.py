"""Networks that a table holds more than once, which a ranking must count once.

One network is in two runs if it was measured under two settings that do not change training, or
was recorded again under other `settings`. Counted twice, it would pass for independent evidence.
"""

import numpy as np
import pandas as pd

from ..results import STANDARD

_NETWORK = ["run", "seed"]
_LOSSES = ["train_loss", "test_loss"]


def each_network_once(seeds: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The table `seeds`, of which `rows` is the checked form, with each network in one run.

    Networks are the same if their seeds and both their losses are, to the last digit. One stays in
    the largest of its runs, and brings along the measures that it lacks there.
    """
    found = rows[rows["measure"].isin(_LOSSES) & (rows["variant"] == STANDARD) & rows["usable"]]
    losses = found.pivot(index=_NETWORK, columns="measure", values="value")
    losses = losses.reindex(columns=_LOSSES).dropna()
    # Rounded losses may agree by chance.
    losses = losses[(losses != losses.round(6)).any(axis=1)].reset_index()
    if not losses.duplicated(["seed", *_LOSSES]).any():
        return seeds
    losses["size"] = losses.groupby("run")["seed"].transform("size")
    losses = losses.sort_values("size", ascending=False, kind="stable")
    losses["home"] = losses.groupby(["seed", *_LOSSES])["run"].transform("first")
    home = rows[_NETWORK].merge(losses, "left", _NETWORK)["home"].fillna(rows["run"]).astype(int)
    placed = rows.assign(run=home, moved=home != rows["run"], unusable=~rows["usable"])
    best = placed.sort_values(["unusable", "moved"], kind="stable")
    kept = np.sort(best.drop_duplicates([*_NETWORK, "measure", "variant"]).index)
    table = seeds.iloc[kept].reset_index(drop=True)
    # A moved row takes on its new run's name and swept keys.
    configs = seeds.drop_duplicates("run")
    for column in ["run", *(name for name in seeds if "." in str(name))]:
        table[column] = configs[column].iloc[home[kept]].reset_index(drop=True)
    return table
