"""The ranking table: one row per measure and variant."""

import numpy as np
import pandas as pd

from ..arrays import Array
from ..results import BASELINE
from . import notes
from .agreement import agreement
from .correlation import finite_mean
from .independence import independence_score, resampled_scores
from .resampling import interval, quantiles, seed_weights
from .sign_error import MOST_ENVIRONMENTS, environment_errors, is_weighted, resampled_maximum
from .significance import BASELINE_TESTS, significance
from .sweep import Sweep, read_sweeps
from .verdicts import MARGINS, in_order, with_verdicts

_RANGES = {
    "pearson": (-1, 1),
    "spearman": (-1, 1),
    "kendall": (-1, 1),
    "granulated_kendall": (-1, 1),
    "conditional_independence": (0, 1),
    "sign_error": (0, 1),
}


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
    columns = _columns(sweeps[0])
    by_gap = {sweep.gap: sweep for sweep in sweeps if len(sweep.measures)}
    if not by_gap:
        return pd.DataFrame(columns=columns)
    parts = [_rows(sweep, bootstrap, seed) for sweep in by_gap.values()]
    table = with_verdicts(pd.concat(parts, ignore_index=True))
    rows = table.to_dict("records")
    table["note"] = [notes.note(row, by_gap[row["gap"]], bootstrap) for row in rows]
    return in_order(table)[columns]


def _rows(sweep: Sweep, bootstrap: int, seed: int) -> pd.DataFrame:
    found = {**sweep.measures.to_dict("series"), **_statistics(sweep, bootstrap, seed)}
    sizes = np.unique(sweep.baseline[np.isfinite(sweep.baseline)])
    table = pd.DataFrame(
        {**found, "gap": sweep.gap, "weighted": is_weighted(sweep), "size_varies": len(sizes) > 1}
    )
    return table.assign(status=[notes.status(row) for row in table.to_dict("records")])


def _columns(sweep: Sweep) -> list[str]:
    per_axis = ("kendall", "sign_error", "environments_kept", "environments_dropped")
    return [
        *("measure", "variant", *_RANGES, "sign_error_mean", "sign_error_p90"),
        *("environments_kept", "environments_dropped", "kendall_p", "kendall_p_holm"),
        *("tracks_gap", "carried_by"),
        *(f"{name}_{end}" for name in _RANGES for end in ("low", "high")),
        *(
            column
            for verdict, margin in MARGINS.items()
            for column in (verdict, margin, f"{margin}_low", f"{margin}_high")
        ),
        *("baseline_kendall", "baseline_p", "baseline_p_holm", "lead_rests_on"),
        *(f"{name}[{axis.name}]" for name in per_axis for axis in sweep.axes),
        *("held_out", "gap", "runs", "runs_violated", "seeds_dropped", "status", "note"),
    ]


def _statistics(sweep: Sweep, bootstrap: int, seed: int) -> dict[str, Array]:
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
    for margin in MARGINS.values():
        draws[margin][:, is_baseline] = np.nan
    for test in BASELINE_TESTS:
        found[test][is_baseline] = np.nan

    found |= {name: values[0] for name, values in draws.items()}
    for name, limits in (_RANGES | dict.fromkeys(MARGINS.values(), (-2, 2))).items():
        ends = np.where(seeds > 1, interval(draws[name], *limits), np.nan)
        found[f"{name}_low"], found[f"{name}_high"] = ends
    return found


def _sign_errors(
    sweep: Sweep, weights: Array, rng: np.random.Generator
) -> tuple[dict[str, Array], Array]:
    """The sign error's summaries by column name, and the maximum followed by its resamples."""
    pairs = [axis.pairs(MOST_ENVIRONMENTS, rng) for axis in sweep.axes]
    environments = np.concatenate([np.empty((0, 2), dtype=np.intp), *pairs])
    errors = environment_errors(sweep, environments)
    found = {"sign_error_mean": finite_mean(errors), "sign_error_p90": quantiles(errors, [0.9])[0]}
    parts = np.split(errors, np.cumsum([len(along) for along in pairs], dtype=int))[:-1]
    suffixes = [f"[{axis.name}]" for axis in sweep.axes]
    for suffix, part in [("", errors), *zip(suffixes, parts, strict=True)]:
        found[f"sign_error{suffix}"] = np.fmax.reduce(part, initial=np.nan)
        found[f"environments_kept{suffix}"] = np.isfinite(part).sum(axis=0)
        found[f"environments_dropped{suffix}"] = np.isnan(part).sum(axis=0)
    resampled = resampled_maximum(sweep, environments, errors, weights)
    return found, np.vstack([found["sign_error"], resampled])
