"""The ranking table: each measure's statistics, its verdicts, and a note on whatever is empty."""

from collections.abc import Iterator
from math import isnan
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Array
from ..loss_kinds import LOSS_KIND
from ..results import BASELINE, mean_and_stderr
from ..status import Status
from ..wording import share
from . import sign_error
from .correlation import agreement, interval, quantiles, seed_weights
from .independence import independence_score, is_exact, resampled_scores
from .inputs import RankingData, read_sweeps, varies
from .sign_error import MIN_EFFECTIVE_PAIRS, MOST_ENVIRONMENTS
from .significance import BASELINE_TESTS, LEVEL, holm, significance

# The fewest seeds for a verdict against the baseline.
_VERDICT_SEEDS = 3
_MARGINS = {
    "beats_baseline": "baseline_margin",
    "beats_baseline_along_n": "baseline_margin_along_n",
}
_TESTS = ("kendall_p", *BASELINE_TESTS)
_ROUNDING = 1e-12

# With fewer seeds, bootstrap intervals are too narrow.
_STEADY_SEEDS = 5
_RANGES = dict.fromkeys(["pearson", "spearman", "kendall", "granulated_kendall"], (-1, 1))
_RANGES |= dict.fromkeys(["conditional_independence", "sign_error"], (0, 1))


def rank_measures(
    seeds: pd.DataFrame, *, gap: str = "auto", bootstrap: int = 200, seed: int = 0
) -> pd.DataFrame:
    """Rank the measures of a sweep by how well they follow the generalization gap.

    `seeds` is a study's per-seed table, or any long frame with the columns `run`, `seed`,
    `measure` and `value` and a dotted column for each swept key. `gap` names the measure to rank
    against. Under "auto" a bound follows the gap that it bounds, and any other measure follows
    `error_gap` if every run has it, else `loss_gap`. `bootstrap` is the number of resamples of the
    seeds (0 for no intervals), and `seed` fixes them.

    Rows with a verdict come first, and among them those that read only training data. A statistic
    that the sweep cannot support is NaN, and `note` says why. docs/ranking.md defines the columns.
    """
    if not isinstance(bootstrap, int | np.integer) or bootstrap < 0:
        raise ValueError(f"bootstrap is {bootstrap!r}. Give a whole number of resamples, or 0.")
    sweeps = read_sweeps(seeds, gap)
    columns = _columns(sweeps[0]) + [LOSS_KIND] * any(sweep.loss_kind for sweep in sweeps)
    by_gap = {(sweep.gap, sweep.loss_kind): sweep for sweep in sweeps if len(sweep.measures)}
    if not by_gap:
        return pd.DataFrame(columns=columns)
    parts = [_rows(sweep, bootstrap, seed) for sweep in by_gap.values()]
    table = _with_verdicts(pd.concat(parts, ignore_index=True))
    rows = table.to_dict("records")
    table["note"] = ["; ".join(_note(r, by_gap[r["gap"], r[LOSS_KIND]], bootstrap)) for r in rows]
    return _in_order(table)[columns]


def _rows(sweep: RankingData, bootstrap: int, seed: int) -> pd.DataFrame:
    found = {**sweep.measures.to_dict("series"), **_statistics(sweep, bootstrap, seed)}
    table = pd.DataFrame(found | {"gap": sweep.gap, LOSS_KIND: sweep.loss_kind})
    return table.assign(status=[_status(row) for row in table.to_dict("records")])


def _columns(sweep: RankingData) -> list[str]:
    per_axis = ("kendall", "sign_error", "environments_kept", "environments_dropped")
    return [
        *("measure", "variant", *_RANGES, "sign_error_mean", "sign_error_p90"),
        *("environments_kept", "environments_dropped", "kendall_p", "kendall_p_holm"),
        *("tracks_gap", "carried_by"),
        *(f"{name}_{end}" for name in _RANGES for end in ("low", "high")),
        *(
            column
            for verdict, margin in _MARGINS.items()
            for column in (verdict, margin, f"{margin}_low", f"{margin}_high")
        ),
        *("baseline_kendall", "baseline_p", "baseline_p_holm", "lead_rests_on"),
        *(f"{name}[{axis.name}]" for name in per_axis for axis in sweep.axes),
        *("held_out", "gap", "runs", "runs_violated", "seeds_dropped", "status", "note"),
    ]


def _statistics(sweep: RankingData, bootstrap: int, seed: int) -> dict[str, Array]:
    """(measures,) values by column name."""
    rng = np.random.default_rng(seed)
    runs, seeds = (sweep.measures[name].to_numpy() for name in ("runs", "seeds"))
    weights = seed_weights(sweep.seed_ids, bootstrap if seeds.max() > 1 else 0, rng)

    # Each entry of `draws` is (1 + resamples, measures), with the estimate first.
    draws = agreement(sweep, weights)
    scores = np.where(runs > 1, independence_score(sweep, np.random.default_rng(seed)), np.nan)
    resampled = resampled_scores(sweep, weights[1:], rng)
    draws["conditional_independence"] = np.vstack([scores, resampled])
    found, draws["sign_error"] = _sign_errors(sweep, weights[1:], np.random.default_rng(seed))
    found |= significance(sweep)
    is_baseline = (sweep.measures["measure"] == BASELINE).to_numpy()
    for margin in _MARGINS.values():
        draws[margin][:, is_baseline] = np.nan
    for test in BASELINE_TESTS:
        found[test][is_baseline] = np.nan

    found |= {name: values[0] for name, values in draws.items()}
    for name, limits in (_RANGES | dict.fromkeys(_MARGINS.values(), (-2, 2))).items():
        ends = np.where(seeds > 1, interval(draws[name], *limits), np.nan)
        found[f"{name}_low"], found[f"{name}_high"] = ends
    return found


def _sign_errors(
    sweep: RankingData, weights: Array, rng: np.random.Generator
) -> tuple[dict[str, Array], Array]:
    """The sign error's summaries by column name, and the maximum followed by its resamples."""
    pairs = [axis.pairs(MOST_ENVIRONMENTS, rng) for axis in sweep.axes]
    environments = np.concatenate([np.empty((0, 2), dtype=np.intp), *pairs])
    errors = sign_error.environment_errors(sweep, environments)
    mean, p90 = mean_and_stderr(errors)[0], quantiles(errors, [0.9])[0]
    found = {"sign_error_mean": mean, "sign_error_p90": p90}
    parts = np.split(errors, np.cumsum([len(along) for along in pairs], dtype=int))[:-1]
    suffixes = [f"[{axis.name}]" for axis in sweep.axes]
    for suffix, part in [("", errors), *zip(suffixes, parts, strict=True)]:
        found[f"sign_error{suffix}"] = np.fmax.reduce(part, initial=np.nan)
        found[f"environments_kept{suffix}"] = np.isfinite(part).sum(axis=0)
        found[f"environments_dropped{suffix}"] = np.isnan(part).sum(axis=0)
    resampled = sign_error.resampled_maximum(sweep, environments, errors, weights)
    return found, np.vstack([found["sign_error"], resampled])


def _with_verdicts(table: pd.DataFrame) -> pd.DataFrame:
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
    """The verdicts against 1/√n. A `yes` needs a margin's interval above 0, and a small p-value.

    Where a measure orders a key's values as well as the gap itself does, that key's p-value gets no
    Holm adjustment, which no measure could pass with few values. `lead_rests_on` names the key.
    """
    p, resolved, by_run, along_n = (table[name].to_numpy() for name in BASELINE_TESTS)
    adjusted = np.maximum(p, holm(resolved))
    passes = {
        "beats_baseline": adjusted < LEVEL,
        "beats_baseline_along_n": np.maximum(adjusted, holm(along_n)) < LEVEL,
    }
    found = {"baseline_p_holm": adjusted}
    for verdict, margin in _MARGINS.items():
        cases = [
            (table["tracks_gap"] == "") | table[margin].isna(),
            table["seeds"] < _VERDICT_SEEDS,
            passes[verdict] & (table[f"{margin}_low"] > _ROUNDING),
            table[f"{margin}_high"] < _ROUNDING,
        ]
        found[verdict] = np.select(cases, ["", "unclear", "yes", "no"], "unclear")
    leads = (found["beats_baseline"] != "") & (table["baseline_margin_low"] > _ROUNDING)
    rests = leads & (holm(by_run) < LEVEL) & (holm(p) >= LEVEL)
    return found | {"lead_rests_on": np.where(rests, table["baseline_key"], "")}


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """Rows with a verdict first, then those on too few runs, those at their null and the rest.

    Of those on too few, the ones on most runs lead. Apart from that, rows that read the same data
    and follow the same gap stay together, since only they compare.
    """
    unranked = [table["kendall"].isna(), table["status"] == Status.AT_NULL, table["too_few"]]
    keys = {
        "tier": np.select(unranked, [3, 2, 1], 0),
        # Fewer runs reach a high τ more easily.
        "runs": -table["runs"] * table["too_few"],
        "held_out": table["held_out"],
        "gap": pd.factorize(table["gap"])[0],
        LOSS_KIND: pd.factorize(table[LOSS_KIND])[0],
        "unsure": table["tracks_gap"] != "yes",
        **{name: -table[name] for name in ("kendall", "granulated_kendall", "pearson")},
    }
    return table.loc[pd.DataFrame(keys).sort_values(list(keys)).index].reset_index(drop=True)


def _status(row: dict[str, Any]) -> str:
    """Not applicable without a Kendall correlation; at the null if half the values or more are."""
    if not row["runs"]:
        return str(row["worst_status"])
    if isnan(row["kendall"]):
        return Status.NOT_APPLICABLE.value
    if 2 * row["at_null"] >= row["networks"]:
        return Status.AT_NULL.value
    return (Status.VIOLATED if row["runs_violated"] else Status.OK).value


def _note(row: dict[str, Any], sweep: RankingData, bootstrap: int) -> Iterator[str]:
    """All that a reader of `row` should know, clause by clause."""
    if sweep.loss_kind:
        yield f"ranked among the runs whose loss is {sweep.loss_kind}"
    if row["seeds_dropped"]:
        yield f"seeds dropped: {row['reasons']}"
    if row["at_null"]:
        yield f"{row['at_null']} of the ranked values cannot be told from their null"
    if row["runs_violated"]:
        yield f"below the gap that it bounds in {share(row['runs_violated'], row['runs'])}"
    if row["runs"] < 2:
        yield f"ranking needs at least 2 runs, and this measure has {row['runs']}"
        return
    if row["status"] == Status.AT_NULL:
        yield "no verdict: the measure is at its null"
    elif row["too_few"]:
        yield f"no verdict: on these {row['runs']} runs even a perfect order could be luck"
    if row["carried_by"]:
        yield f"{row['carried_by']} carries the correlation"
    yield from _on_correlations(row, sweep)
    yield from _on_sign_error(row, sweep)
    yield from _on_intervals(row, bootstrap)
    yield from _on_baseline(row, sweep)


def _on_correlations(row: dict[str, Any], sweep: RankingData) -> Iterator[str]:
    if isnan(row["kendall"]):
        constant = "measure" if row["gap_varies"] else "gap"
        yield f"no correlation: the {constant} is the same in every run"
    for axis in sweep.axes:
        if len(axis.keys) > 1:
            yield f"{axis.name} changes together with {', '.join(axis.keys[1:])}"
    if empty := [axis.name for axis in sweep.axes if isnan(row[f"kendall[{axis.name}]"])]:
        yield (
            f"no granulated Kendall along {', '.join(empty)}: "
            "no two runs with different gaps differ in that key alone"
        )
    if len(sweep.axes) == 1:
        yield "one swept key: granulated Kendall and conditional independence control for nothing"
    if isnan(row["conditional_independence"]):
        yield "no conditional independence: all gaps are equal"
    elif not is_exact(sweep):
        yield "conditional independence is estimated from a sample of the pairs"


def _on_sign_error(row: dict[str, Any], sweep: RankingData) -> Iterator[str]:
    too_few = f"no environment has {MIN_EFFECTIVE_PAIRS} effective pairs with distinct gaps"
    if row["environments_kept"]:
        if empty := [axis.name for axis in sweep.axes if isnan(row[f"sign_error[{axis.name}]"])]:
            yield f"no sign error along {', '.join(empty)}: {too_few}"
        if large := [axis.name for axis in sweep.axes if axis.pair_count() > MOST_ENVIRONMENTS]:
            yield (
                f"sign error along {', '.join(large)} reads {MOST_ENVIRONMENTS:,} random "
                "environments, so the worst may be higher"
            )
        if not sign_error.is_weighted(sweep):
            yield "sign error is unweighted: Hoeffding weights need error_gap and n_test"
    elif not row["environments_dropped"]:
        yield "no sign error: no two runs differ in one key alone"
    elif row["seeds"] ** 2 < MIN_EFFECTIVE_PAIRS:
        yield "no sign error: it needs at least 4 seeds a run"
    else:
        yield f"no sign error: {too_few}; add seeds or held-out examples"


def _on_intervals(row: dict[str, Any], bootstrap: int) -> Iterator[str]:
    if row["seeds"] < 2:
        yield "no intervals: they need at least 2 seeds a run"
    elif not bootstrap:
        yield "no intervals: bootstrap is 0"
    else:
        if row["seeds"] < _STEADY_SEEDS:
            yield f"intervals from {row['seeds']} seeds are too narrow"
        if isnan(row["conditional_independence_low"]) and row["gap_varies"]:
            yield "no interval for conditional independence: too many cells to resample"


def _on_baseline(row: dict[str, Any], sweep: RankingData) -> Iterator[str]:
    if row["measure"] == BASELINE or not varies(sweep.baseline):
        return
    if isnan(row["baseline_margin"]):
        yield "no baseline comparison: it needs known training sizes and gaps that both vary"
        return
    if isnan(row["baseline_margin_along_n"]):
        yield "no baseline comparison along n: no two gaps differ by data.n_train alone"
    if not row["beats_baseline"]:
        return
    if row["seeds"] < _VERDICT_SEEDS:
        yield f"a verdict on the baseline needs at least {_VERDICT_SEEDS} seeds"
    elif row["lead_rests_on"]:
        yield (
            f"its lead over 1/√n rests on {row['lead_rests_on']}, where luck does as well with "
            f"p = {row['baseline_p']:.2g}"
        )
