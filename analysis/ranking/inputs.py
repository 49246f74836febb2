"""The per-seed table, checked and arranged as dense arrays, and the axes of its sweep.

A network is one seed of one run. An axis is a swept key, or several that only change together.
"""

from dataclasses import dataclass, replace
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Array
from ..bound_kinds import BOUND_KINDS
from ..families import MEASURES
from ..loss_kinds import LOSS_KIND, kind_of_runs
from ..results import BASELINE, GAPS, LARGEST_GAP, STANDARD
from ..status import NUMBERED, Status
from ..tables import GROUPS, standard_rows
from ..wording import listed

TRAINING_SIZE = "data.n_train"

_NETWORK = ["run", "seed"]
_LOSSES = ["train_loss", "test_loss"]
_OUTCOMES = ("train_loss", "test_loss", "train_error", "test_error", LARGEST_GAP, *GAPS)
_REQUIRED = ("run", "seed", "measure", "value")
_DEFAULTS: dict[str, Any] = {
    "variant": STANDARD,
    "status": Status.OK.value,
    "note": "",
    "n_test": np.nan,
    "held_out": False,
    "reached_stop": True,
    "bounds": "",
    "at_null": False,
    LOSS_KIND: "",
}


@dataclass(frozen=True)
class Axis:
    """Config keys that only ever change together. The first one names the axis.

    `levels` (runs,) numbers each run's value. `groups` holds the sets of runs that agree on
    every other axis and not on this one, as one (members, groups) index array per group size.
    """

    keys: tuple[str, ...]
    levels: Array
    groups: tuple[Array, ...]

    @property
    def name(self) -> str:
        return self.keys[0]

    def pair_count(self) -> int:
        """The number of pairs of runs that share a group."""
        return sum(comb(len(members), 2) * members.shape[1] for members in self.groups)

    def pairs(self, most: int, rng: np.random.Generator) -> Array:
        """The (pairs, 2) runs that differ on this axis alone, or a sample of `most` of them."""
        found, share = [np.empty((0, 2), dtype=np.intp)], most / max(self.pair_count(), 1)
        for members in self.groups:
            count = comb(len(members), 2) * members.shape[1]
            chosen = rng.choice(count, round(share * count), False) if share < 1 else range(count)
            pair, group = np.divmod(chosen, members.shape[1])
            # Pairs are numbered (0, 1), (0, 2), (1, 2), (0, 3), ...
            second = ((1 + np.sqrt(1 + 8 * pair)) // 2).astype(np.intp)
            first = pair - second * (second - 1) // 2
            found.append(np.stack([members[first, group], members[second, group]], axis=1))
        pairs = np.concatenate(found)
        return pairs[self.levels[pairs[:, 0]] != self.levels[pairs[:, 1]]]


def varies(values: Array) -> Array:
    """Whether the values differ down the first axis, NaN aside."""
    return np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)


def joint_levels(levels: list[Array], runs: int) -> Array:
    """(runs,) a number from 0 for each combination of the (runs,) `levels`."""
    joint = np.zeros(runs, dtype=np.intp)
    for level in levels:
        joint = pd.factorize(joint * runs + level)[0]
    return joint


def find_axes(configs: pd.DataFrame) -> tuple[Axis, ...]:
    """The axes of `configs`, which has one row per run. A missing value is a level of its own."""
    leading = [key for key in (*GROUPS, TRAINING_SIZE) if key in configs]
    dotted = [key for key in configs if "." in str(key) and key not in leading]
    # Levels are numbered in order of appearance, so one-to-one columns get the same numbers.
    together: dict[tuple[int, ...], list[str]] = {}
    for key in leading + dotted:
        text = configs[key].map(str).where(configs[key].notna())  # a value may be a list
        level = pd.factorize(text, use_na_sentinel=False)[0]
        if level.any():
            together.setdefault(tuple(level), []).append(key)
    if not together and len(configs) > 1:
        together[tuple(range(len(configs)))] = ["run"]
    levels = [np.array(level) for level in together]
    return tuple(
        Axis(tuple(keys), levels[i], _groups(levels[i], levels[:i] + levels[i + 1 :]))
        for i, keys in enumerate(together.values())
    )


def _groups(level: Array, others: list[Array]) -> tuple[Array, ...]:
    context = joint_levels(others, len(level))
    by_size: dict[int, list[Array]] = {}
    order = np.argsort(context, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(context))[:-1]):
        if np.ptp(level[members]):
            by_size.setdefault(len(members), []).append(members)
    return tuple(np.stack(groups, axis=1) for groups in by_size.values())


@dataclass(frozen=True)
class RankingData:
    """One gap, and the measures ranked against it. NaN marks a network that is dropped or absent.

    `measures` has a row for each measure and variant, with counts of what was used and dropped.
    """

    measures: pd.DataFrame
    values: Array  # (runs, seeds, measures), NaN wherever the gap is
    gaps: Array  # (runs, seeds)
    gap: str
    seed_ids: Array  # (runs, seeds), equal where the seed number is, and -1 in an empty slot
    n_test: Array  # (runs,) held-out sizes, NaN where unknown
    baseline: Array  # (runs,) 1/√n, NaN where unknown
    axes: tuple[Axis, ...]
    # If the gap or the measures are in units of the loss, and the runs' losses differ: the kind of
    # loss whose runs these are.
    loss_kind: str = ""

    @property
    def has_baseline(self) -> bool:
        """Whether the training size is known for every run that has a gap, and varies."""
        baseline = self.baseline[np.isfinite(self.gaps).any(axis=1)]
        return bool(np.isfinite(baseline).all() and varies(baseline))

    def alike(self) -> list[Array]:
        """The measures' columns, in sets that have values for the same networks."""
        present = np.packbits(np.isfinite(self.values).reshape(self.gaps.size, -1), axis=0)
        sets: dict[bytes, list[int]] = {}
        for column, networks in enumerate(present.T):
            sets.setdefault(networks.tobytes(), []).append(column)
        return [np.array(columns) for columns in sets.values()]


def read_sweeps(seeds: pd.DataFrame, gap: str) -> list[RankingData]:
    """Check the long table `seeds`, and arrange it once for each gap that its measures follow.

    `gap` is a measure's name, or "auto". The first sweep has the measures that are no bounds.
    What is in units of the loss, or follows a gap that is, is arranged once for each kind of loss.
    """
    rows = _complete(seeds)
    if (once := _each_network_once(seeds, rows)) is not seeds:
        seeds, rows = once, _complete(once)
    usual = _choose_gap(rows, gap)
    configs = seeds.drop_duplicates("run").reset_index(drop=True)
    baseline = _baseline(rows, configs)
    if varies(baseline) and BASELINE not in rows["measure"].unique():
        rows = _with_baseline(rows, baseline)
    follows = dict.fromkeys(rows["measure"].unique(), usual)
    if gap == "auto":
        built_in = {name: each.bounds for name, each in MEASURES.items() if each.bounds}
        for name, kind in (_bounds(rows) if "bounds" in seeds else built_in).items():
            if name in follows and BOUND_KINDS[kind].target in follows:
                follows[name] = BOUND_KINDS[kind].target
    kinds = kind_of_runs(rows)
    of_loss = set(rows["measure"][rows[LOSS_KIND] != ""].unique())
    followers: dict[tuple[str, str], list[str]] = {(usual, ""): []}
    for name, followed in follows.items():
        if name not in (*_OUTCOMES, usual):
            for kind in kinds.unique() if {name, followed} & of_loss else [""]:
                followers.setdefault((followed, kind), []).append(name)
    axes, sweeps = find_axes(configs), []
    for (followed, kind), names in followers.items():
        part = rows[rows["run"].map(kinds) == kind] if kind else rows
        sweeps.append(replace(_arrange(part, followed, names, baseline, axes), loss_kind=kind))
    return sweeps


def _bounds(rows: pd.DataFrame) -> dict[str, str]:
    """What each bound bounds, by its name."""
    declared = rows.loc[rows["bounds"] != "", ["measure", "bounds"]].drop_duplicates()
    for name, kind in declared.to_numpy():
        if kind not in BOUND_KINDS:
            raise ValueError(
                f"The bounds column says '{kind}' for {name}. Its values are "
                f"{listed(list(BOUND_KINDS))}. Leave it empty for a measure that is no bound."
            )
    return dict(declared.to_numpy())


def _arrange(
    rows: pd.DataFrame, gap: str, names: list[str], baseline: Array, axes: tuple[Axis, ...]
) -> RankingData:
    """The measure `gap` and the measures `names` as arrays, with counts of what was dropped."""
    networks = rows.groupby(["run", "seed"])
    layout = networks.size().index.to_frame(index=False)
    network = networks.ngroup().to_numpy()
    run = rows["run"].to_numpy()
    slot = layout.groupby("run").cumcount().to_numpy()[network]
    seed_ids = np.full((len(baseline), slot.max() + 1), -1)
    seed_ids[run, slot] = rows["seed"]
    stopped = networks["reached_stop"].all().to_numpy()[network]
    usable = rows["usable"].to_numpy() & stopped

    is_gap = (rows["measure"] == gap).to_numpy() & (rows["variant"] == STANDARD).to_numpy()
    gaps = np.full(seed_ids.shape, np.nan)
    gaps[run[is_gap], slot[is_gap]] = np.where(usable, rows["value"], np.nan)[is_gap]
    used = usable & np.isfinite(gaps[run, slot])

    ranked = rows["measure"].isin(names).to_numpy()
    by_measure = rows[ranked].groupby(["measure", "variant"])
    column = by_measure.ngroup().to_numpy()
    values = np.full((*gaps.shape, by_measure.ngroups), np.nan)
    values[run[ranked], slot[ranked], column] = np.where(used, rows["value"], np.nan)[ranked]

    measures = by_measure["held_out"].any().reset_index()
    counts = np.isfinite(values).sum(axis=1)
    measures["runs"] = (counts > 0).sum(axis=0)
    measures["seeds"] = counts.max(axis=0)
    measures["networks"] = counts.sum(axis=0)
    measures["seeds_dropped"] = len(layout) - measures["networks"]
    at_null = used & ((rows["status"] == Status.AT_NULL) | rows["at_null"]).to_numpy()
    measures["at_null"] = np.bincount(column[at_null[ranked]], minlength=len(measures))
    violated = (used & (rows["status"] == Status.VIOLATED).to_numpy())[ranked]
    below = np.zeros(counts.shape, dtype=bool)
    below[run[ranked][violated], column[violated]] = True
    measures["runs_violated"] = below.sum(axis=0)
    lost = ranked & ~used
    dropped = rows[lost].assign(stopped=stopped[lost], column=column[lost[ranked]])
    measures["reasons"], measures["worst_status"] = _explain(dropped, measures, gap)
    n_test = rows.groupby("run")["n_test"].min().reindex(range(len(baseline))).to_numpy(float)
    return RankingData(measures, values, gaps, gap, seed_ids, n_test, baseline, axes)


def _complete(seeds: pd.DataFrame) -> pd.DataFrame:
    """The columns that are read, checked, with defaults, and with runs and seeds from 0."""
    if missing := [name for name in _REQUIRED if name not in seeds]:
        raise ValueError(
            f"The table to rank has no column {', '.join(missing)}. Pass the per-seed table "
            f"(seeds.parquet), or a long frame with the columns {', '.join(_REQUIRED)}."
        )
    rows = seeds[list(_REQUIRED)].reset_index(drop=True)
    if rows[["run", "seed", "measure"]].isna().any(axis=None):
        raise ValueError("Some rows to rank have no run, seed or measure. Fill or remove them.")
    for name, default in _DEFAULTS.items():
        rows[name] = default
        if name in seeds:
            given = seeds[name].reset_index(drop=True)
            if given.hasnans:
                given = given.astype(object).where(given.notna(), default)
            rows[name] = given.astype(type(default))
    try:
        rows["value"] = rows["value"].astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The value column must hold numbers or NaN: {error}.") from None
    rows["measure"] = rows["measure"].astype(str)
    repeated = rows.duplicated(["run", "seed", "measure", "variant"])
    if repeated.any():
        row = rows[repeated].iloc[0]
        raise ValueError(
            f"Run '{row['run']}' has two values of {row['measure']} for seed {row['seed']}. "
            "Keep one row per run, seed, measure and variant."
        )
    rows["run"] = pd.factorize(rows["run"])[0]
    rows["seed"] = pd.factorize(rows["seed"], sort=True)[0]
    rows["usable"] = np.isfinite(rows["value"]) & rows["status"].isin(NUMBERED)
    return rows


def _each_network_once(seeds: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """`seeds` with each network once. `rows` is its checked form.

    A network is in two runs if they differ in a setting that does not change training, and twice in
    one run if the seed changes nothing. Counted twice, it would pass for independent evidence.

    Networks are the same if both their losses are, to the last digit, whatever their seeds. The
    copy in the largest run is kept, and takes over the measures that only other copies have.
    """
    found = standard_rows(rows, *_LOSSES)
    losses = found[found["usable"]].pivot(index=_NETWORK, columns="measure", values="value")
    losses = losses.reindex(columns=_LOSSES).dropna()
    # Rounded losses may agree by chance, and so do those of networks that only guess.
    guessing = losses["train_loss"] == losses["test_loss"]
    losses = losses[(losses != losses.round(6)).any(axis=1) & ~guessing].reset_index()
    if not losses.duplicated(_LOSSES).any():
        return seeds
    losses["size"] = losses.drop_duplicates(["run", *_LOSSES]).groupby("run").transform("size")
    losses = losses.sort_values("size", ascending=False, kind="stable")
    losses[["kept_run", "kept_seed"]] = losses.groupby(_LOSSES)[_NETWORK].transform("first")
    copies = rows[_NETWORK].merge(losses, "left", _NETWORK)
    run, seed = (copies[f"kept_{k}"].fillna(rows[k]).astype(rows[k].dtype) for k in _NETWORK)
    moved = (run != rows["run"]) | (seed != rows["seed"])
    placed = rows.assign(run=run, seed=seed, moved=moved, unusable=~rows["usable"])
    best = placed.sort_values(["unusable", "moved"], kind="stable")
    kept = np.sort(best.drop_duplicates([*_NETWORK, "measure", "variant"]).index)
    table = seeds.iloc[kept].reset_index(drop=True)
    # A moved row takes on its new seed, and its new run's name and swept keys.
    table["seed"] = seed.to_numpy()[kept]
    configs = seeds.drop_duplicates("run")
    for column in ["run", *(name for name in seeds if "." in str(name))]:
        table[column] = configs[column].iloc[run[kept]].reset_index(drop=True)
    return table


def _choose_gap(rows: pd.DataFrame, gap: str) -> str:
    names = ["error_gap", "loss_gap"] if gap == "auto" else [gap]
    found = standard_rows(rows, *names)
    if found.empty:
        raise ValueError(
            f"The table has no rows of the measure {' or '.join(names)} to rank against. "
            "Add them, or set gap to the name of the measure that holds your gap."
        )
    present = [name for name in names if (found["measure"] == name).any()]
    # A run with no gap of either kind (it diverged, say) has no say in the choice.
    usable = found[found["usable"]]
    with_first = usable.loc[usable["measure"] == present[0], "run"]
    return present[0] if with_first.nunique() == usable["run"].nunique() else present[-1]


def _baseline(rows: pd.DataFrame, configs: pd.DataFrame) -> Array:
    given = rows[(rows["measure"] == BASELINE) & rows["usable"]]
    baseline = given.groupby("run")["value"].first().reindex(configs.index)
    if TRAINING_SIZE in configs:
        size = pd.to_numeric(configs[TRAINING_SIZE], errors="coerce").astype(float)
        baseline = baseline.fillna(size.where(size > 0) ** -0.5)
    return np.asarray(baseline, dtype=float)


def _with_baseline(rows: pd.DataFrame, baseline: Array) -> pd.DataFrame:
    added = rows.drop_duplicates(["run", "seed"])
    value = baseline[added["run"]]
    names = "variant", "status", "note", "held_out", "bounds", LOSS_KIND
    plain = {name: _DEFAULTS[name] for name in names}
    added = added.assign(measure=BASELINE, value=value, usable=np.isfinite(value), **plain)
    return pd.concat([rows, added], ignore_index=True)


def _explain(
    dropped: pd.DataFrame, measures: pd.DataFrame, gap: str
) -> tuple[list[str], list[str]]:
    """Per measure, why its networks were dropped, and the worst status among them."""
    causes: list[dict[str, list[str]]] = [{} for _ in range(len(measures))]
    columns = ["column", "status", "note", "usable", "stopped"]
    for column, status, note, usable, stopped in dropped[columns].itertuples(index=False):
        if status not in NUMBERED:
            cause = status
        elif not stopped:
            cause, note = "missed the stopping rule", ""
        else:
            cause, note = (f"without {gap}", "") if usable else ("not finite", note)
        causes[column].setdefault(cause, []).append(note)
    reasons, worst = [], []
    for found, total in zip(causes, measures["seeds_dropped"], strict=True):
        parts = [
            f"{len(notes)} {cause}" + (f" ({notes[0].rstrip('.')})" if notes[0] else "")
            for cause, notes in found.items()
        ]
        if absent := total - sum(map(len, found.values())):
            parts.append(f"{absent} not measured")
        reasons.append(", ".join(parts))
        bad = [status for status in Status if status in found]
        worst.append((bad[-1] if bad else Status.NOT_APPLICABLE).value)
    return reasons, worst
