"""Each row's status, and the reason for every statistic or verdict that is left empty."""

from collections.abc import Iterator
from math import isnan
from typing import Any

from ..results import BASELINE
from ..status import Status
from ..wording import share
from .independence import is_exact
from .sign_error import MIN_EFFECTIVE_PAIRS, MOST_ENVIRONMENTS
from .sweep import Sweep
from .verdicts import VERDICT_SEEDS

_STEADY_SEEDS = 5


def status(row: dict[str, Any]) -> str:
    """Not applicable without a Kendall correlation; at the null if half the values or more are."""
    if not row["runs"]:
        return str(row["worst_status"])
    if isnan(row["kendall"]):
        return Status.NOT_APPLICABLE.value
    if 2 * row["at_null"] >= row["networks"]:
        return Status.AT_NULL.value
    return (Status.VIOLATED if row["runs_violated"] else Status.OK).value


def note(row: dict[str, Any], sweep: Sweep, bootstrap: int) -> str:
    """All that a reader of `row` should know, as clauses joined by semicolons."""
    clauses = []
    if row["seeds_dropped"]:
        clauses.append(f"seeds dropped: {row['reasons']}")
    if row["at_null"]:
        clauses.append(f"{row['at_null']} of the ranked values cannot be told from their null")
    if row["runs_violated"]:
        clauses.append(
            f"below the gap that it bounds in {share(row['runs_violated'], row['runs'])}"
        )
    if row["runs"] < 2:
        clauses.append(f"ranking needs at least 2 runs, and this measure has {row['runs']}")
    else:
        clauses += [*_verdict(row), *_correlations(row, sweep), *_sign_error(row, sweep)]
        clauses += [*_intervals(row, bootstrap), *_baseline(row)]
    return "; ".join(clauses)


def _verdict(row: dict[str, Any]) -> Iterator[str]:
    if row["status"] == Status.AT_NULL:
        yield "no verdict: the measure is at its null"
    elif row["too_few"]:
        yield f"no verdict: on these {row['runs']} runs even a perfect order could be luck"
    if row["carried_by"]:
        yield f"{row['carried_by']} carries the correlation"


def _correlations(row: dict[str, Any], sweep: Sweep) -> Iterator[str]:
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


def _sign_error(row: dict[str, Any], sweep: Sweep) -> Iterator[str]:
    too_few = f"no environment has {MIN_EFFECTIVE_PAIRS} effective pairs with distinct gaps"
    if row["environments_kept"]:
        if empty := [axis.name for axis in sweep.axes if isnan(row[f"sign_error[{axis.name}]"])]:
            yield f"no sign error along {', '.join(empty)}: {too_few}"
        if large := [axis.name for axis in sweep.axes if axis.pair_count() > MOST_ENVIRONMENTS]:
            yield (
                f"sign error along {', '.join(large)} reads {MOST_ENVIRONMENTS:,} random "
                "environments, so the worst may be higher"
            )
        if not row["weighted"]:
            yield "sign error is unweighted: Hoeffding weights need error_gap and n_test"
    elif not row["environments_dropped"]:
        yield "no sign error: no two runs differ in one key alone"
    elif row["seeds"] ** 2 < MIN_EFFECTIVE_PAIRS:
        yield "no sign error: it needs at least 4 seeds a run"
    else:
        yield f"no sign error: {too_few}; add seeds or held-out examples"


def _intervals(row: dict[str, Any], bootstrap: int) -> Iterator[str]:
    if row["seeds"] < 2:
        yield "no intervals: they need at least 2 seeds a run"
    elif not bootstrap:
        yield "no intervals: bootstrap is 0"
    else:
        if row["seeds"] < _STEADY_SEEDS:
            yield f"intervals from {row['seeds']} seeds are too narrow"
        if isnan(row["conditional_independence_low"]) and row["gap_varies"]:
            yield "no interval for conditional independence: too many cells to resample"


def _baseline(row: dict[str, Any]) -> Iterator[str]:
    if row["measure"] == BASELINE or not row["size_varies"]:
        return
    if isnan(row["baseline_margin"]):
        yield "no baseline comparison: it needs known training sizes and gaps that both vary"
        return
    if isnan(row["baseline_margin_along_n"]):
        yield "no baseline comparison along n: no two gaps differ by data.n_train alone"
    if not row["beats_baseline"]:
        return
    if row["seeds"] < VERDICT_SEEDS:
        yield f"a verdict on the baseline needs at least {VERDICT_SEEDS} seeds"
    elif row["lead_rests_on"]:
        yield (
            f"its lead over 1/√n rests on {row['lead_rests_on']}, where luck does as well with "
            f"p = {row['baseline_p']:.2g}"
        )
