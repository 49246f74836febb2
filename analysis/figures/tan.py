"""The fifteen figures of Tan et al. Each function returns its panels and their columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..arrays import Array, jackknife_error
from ..bound_kinds import BOUND_KINDS
from ..estimators.fbm import fractional_brownian_motion
from ..estimators.hurst import hurst
from ..families.trajectory import HURST_PROBES, READINGS
from ..results import STANDARD, mean_and_stderr
from ..status import NUMBERED, Status
from .chart import COLUMNS, Panel, key_axis, key_name, measure_name
from .study import StudyView, by_run, described, final_rows, run_groups, swept

GAP_AND_BOUND = ("error_gap", "bound_fbm")
NORM_BOUNDS = ("bartlett_2002", "bartlett_2017", "neyshabur_2018", "neyshabur_2019")
# The measures of Dziugaite et al. 2020: spectral, Frobenius, flatness, and the rest.
_DZIUGAITE = (
    *("log_spec_init_main", "log_spec_orig_main", "log_prod_of_spec_over_margin"),
    *("log_prod_of_spec", "fro_over_spec", "log_sum_of_spec_over_margin", "log_sum_of_spec"),
    *("dist_spec_init", "log_prod_of_fro_over_margin", "log_prod_of_fro"),
    *("log_sum_of_fro_over_margin", "log_sum_of_fro", "fro_dist", "param_norm"),
    *("pacbayes_init", "pacbayes_orig", "pacbayes_flatness"),
    *("pacbayes_mag_init", "pacbayes_mag_orig", "pacbayes_mag_flatness"),
    *("path_norm", "path_norm_over_margin", "inverse_margin", "params"),
)


def brownian_paths(study: StudyView) -> tuple[list[Panel], int]:
    panels = []
    for exponent in (0.3, 0.5, 0.7):
        path = fractional_brownian_motion(1000, 3, exponent)
        rows = pd.DataFrame(path, columns=["x", "y", "z"]).assign(step=np.arange(1, len(path) + 1))
        rows = rows.assign(series="path", measure="position", variant=STANDARD, status="ok")
        panels.append(Panel("path", f"H = {exponent}", "x", "y", rows))
    return panels, len(panels)


def against(
    study: StudyView, measures: Sequence[str], key: str, facets: Sequence[str] = ()
) -> tuple[list[Panel], int]:
    """A panel for each measure and choice of `facets`, with a line for each choice of the rest."""
    lines = swept(study.runs, [key, *facets])
    parts = list(run_groups(study.runs, facets)) if facets else [("", study.runs)]
    panels = []
    for measure in measures:
        for title, runs in parts:
            rows = by_run(final_rows(study, runs, [measure], key), runs, lines)
            name, unit = measure_name(measure), _unit(study, measure)
            panels.append(Panel("points", title or name, key_axis(key), f"{name} ({unit})", rows))
    return panels, min(len(parts), 4) if facets else min(len(measures), 3)


def architecture_correlations(study: StudyView) -> tuple[list[Panel], int]:
    """Each measure's Pearson correlation with the width at each depth, and the other way round."""
    measures = [*GAP_AND_BOUND, *_DZIUGAITE]
    seeds = study.tables.seeds
    seeds = seeds[seeds.measure.isin(measures)]
    panels = []
    for key in ("model.width", "model.depth"):
        rows = []
        # A key that is not swept has no column, and nothing to correlate with.
        for line, runs in (
            run_groups(study.runs, swept(study.runs, [key])) if key in study.runs else []
        ):
            found = seeds[seeds.run.isin(runs.index)]
            for (measure, variant), part in found.groupby(["measure", "variant"], sort=False):
                values = part.pivot(index="seed", columns="run", values="value")
                sizes = runs[key][values.columns].to_numpy(float)
                r, stderr = pearson(sizes, values.to_numpy(float))
                seen = {Status.OK, *part.status}
                status = next(str(worst) for worst in reversed(NUMBERED) if worst in seen)
                name = f"{measure} ({variant})"
                rows.append([line, measure, variant, name, r, r - stderr, r + stderr, status])
        frame = _frame(rows)
        frame = frame.sort_values("measure", key=lambda m: m.map(measures.index), kind="stable")
        frame[["low", "high"]] = frame[["low", "high"]].clip(-1, 1)
        xlabel = f"Pearson correlation with the {key_name(key)}"
        panels.append(Panel("correlations", key_name(key), xlabel, "", frame))
    return panels, 2


def pearson(sizes: Array, values: Array) -> tuple[float, float]:
    """The correlation of `sizes` (runs,) with the means of `values` (seeds, runs).

    Its standard error is the jackknife's, over seeds. Runs with no value are left out, and fewer
    than three runs give NaN.
    """

    def correlation(rows: Array) -> float:
        means = mean_and_stderr(rows)[0]
        x, y = sizes[np.isfinite(means)], means[np.isfinite(means)]
        if len(y) < 3 or np.ptp(x) == 0 or np.ptp(y) <= 1e-13 * np.abs(y).max():
            return np.nan
        return float(np.corrcoef(x, y)[0, 1])

    without = [correlation(np.delete(values, seed, 0)) for seed in range(len(values))]
    return correlation(values), float(jackknife_error(np.array(without)))


def hurst_by_coordinates(study: StudyView) -> tuple[list[Panel], int]:
    """The median exponent over the first k coordinates, which are a random subset for every k."""
    key = "train.batch_size"
    lines = described(study.runs, swept(study.runs, [key]))
    panels = []
    for title, runs in run_groups(study.runs, [key]):
        final = final_rows(study, runs, ["hurst"], key)
        rows = []
        for run, variant, value, status in final[["run", "variant", "y", "status"]].to_numpy():
            points = [(np.nan, np.nan, np.nan)]
            if np.isfinite(value):
                probe = HURST_PROBES[variant]
                reading = READINGS[probe].with_method(study.hurst_method)
                series = study.gradient_series(run, probe)
                points = prefix_medians(series, reading.kind, reading.method)
            for count, mean, stderr in points:
                band = mean - stderr, mean + stderr
                rows.append([lines[run], "hurst", variant, count, mean, *band, status])
        frame = _frame(rows)
        ylabel = f"{measure_name('hurst')} (no unit)"
        panels.append(Panel("points", title, "number of coordinates", ylabel, frame))
    return panels, len(panels)


def prefix_medians(series: Array, kind: str, method: str) -> list[tuple[float, float, float]]:
    """(k, mean, standard error) over seeds for k = all, a quarter, … of (seeds, steps, all)."""
    estimates = [hurst(each, kind, method) for each in series]
    values = pd.DataFrame([np.where(each.ok, each.value, np.nan) for each in estimates])
    total = series.shape[2]
    counts = [total >> shift for shift in range(0, max(1, total.bit_length() - 2), 2)][::-1]
    medians = np.stack([values.iloc[:, :count].median(axis=1) for count in counts], axis=1)
    return list(zip(counts, *mean_and_stderr(medians), strict=True))


def _frame(rows: list[list]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(["y", "low", "high"], float))


def _unit(study: StudyView, measure: str) -> str:
    units = {"error_gap": BOUND_KINDS["error"].unit, "bound_fbm": study.loss_unit}
    return units.get(measure) or "no unit"
