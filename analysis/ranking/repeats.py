"""Networks that a table holds more than once, which a ranking must count once.

One network is in two runs if it was measured under two settings that do not change training, or
was recorded again under other `settings`, and twice in one run if the seed changes nothing.
Counted twice, it would pass for independent evidence.
"""

import numpy as np
import pandas as pd

from ..results import STANDARD

_NETWORK = ["run", "seed"]
_HOME = [f"home_{key}" for key in _NETWORK]
_LOSSES = ["train_loss", "test_loss"]


def each_network_once(seeds: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The table `seeds`, of which `rows` is the checked form, with each network once.

    Networks are the same if both their losses are, to the last digit, whatever their seeds. One
    stays in the largest of its runs, and brings along the measures that it lacks there.
    """
    found = rows[rows["measure"].isin(_LOSSES) & (rows["variant"] == STANDARD) & rows["usable"]]
    losses = found.pivot(index=_NETWORK, columns="measure", values="value")
    losses = losses.reindex(columns=_LOSSES).dropna()
    # Rounded losses may agree by chance, and so do those of networks that only guess.
    guessing = losses["train_loss"] == losses["test_loss"]
    losses = losses[(losses != losses.round(6)).any(axis=1) & ~guessing].reset_index()
    if not losses.duplicated(_LOSSES).any():
        return seeds
    losses["size"] = losses.drop_duplicates(["run", *_LOSSES]).groupby("run").transform("size")
    losses = losses.sort_values("size", ascending=False, kind="stable")
    losses[_HOME] = losses.groupby(_LOSSES)[_NETWORK].transform("first")
    homes = rows[_NETWORK].merge(losses, "left", _NETWORK)
    home, seed = (
        homes[f"home_{key}"].fillna(rows[key]).astype(rows[key].dtype) for key in _NETWORK
    )
    moved = (home != rows["run"]) | (seed != rows["seed"])
    placed = rows.assign(run=home, seed=seed, moved=moved, unusable=~rows["usable"])
    best = placed.sort_values(["unusable", "moved"], kind="stable")
    kept = np.sort(best.drop_duplicates([*_NETWORK, "measure", "variant"]).index)
    table = seeds.iloc[kept].reset_index(drop=True)
    # A moved row takes on its new seed, and its new run's name and swept keys.
    table["seed"] = seed.to_numpy()[kept]
    configs = seeds.drop_duplicates("run")
    for column in ["run", *(name for name in seeds if "." in str(name))]:
        table[column] = configs[column].iloc[home[kept]].reset_index(drop=True)
    return table
