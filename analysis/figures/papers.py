"""The figure that each of the papers' experiments gets: seven of Dong et al., fifteen of Tan et al.

`FIGURES`, at the end, gives each its title, its caption and the function that makes its panels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from ..arrays import Array, jackknife_error
from ..bound_kinds import BOUND_KINDS
from ..estimators.fbm import fractional_brownian_motion
from ..families.trajectory import HURST_PROBES
from ..results import PUBLISHED, STANDARD, mean_and_stderr
from ..status import NUMBERED, Status
from .chart import COLUMNS, DATA_SETS, Chart, Panel, key_axis, key_name
from .study import BANDS, StudyView, curve_rows, described, final_rows, run_groups, swept

_MAIN_BOUNDS = ("loss_gap", "bound_kernel_steps", "bound_variance")
_ALL_BOUNDS = (
    "loss_gap",
    "bound_logdet",
    "bound_variance",
    "bound_kernel_steps",
    "bound_kernel_weights",
    "bound_logdet_layers",
    "bound_lipschitz",
    "bound_dispersion",
)
_TERMS = {"info_logdet": "bound_logdet", "info_variance": "bound_variance"}
_LOGDETS = ("bound_logdet", "bound_logdet_layers")
_MOST_COLUMNS = 4
_GAP_AND_BOUND = ("error_gap", "bound_fbm")
_NORM_BOUNDS = ("bartlett_2002", "bartlett_2017", "neyshabur_2018", "neyshabur_2019")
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
# The papers plot these by their own recipes. No theorem gives the kernel bounds a standard value,
# and Tan's Theorem 13 is another quantity than the plotted one.
_PUBLISHED_ONLY = ("bound_kernel_steps", "bound_kernel_weights", "bound_fbm")

# A figure's panels, and the number of columns that they fill.
Panels = tuple[list[Panel], int]


@dataclass(frozen=True)
class PaperFigure:
    """`data` names the paper's data sets. It is empty for a figure that reads no run."""

    title: str
    caption: str
    data: tuple[str, ...]
    panels: Callable[[StudyView], Panels]


def paper_chart(name: str, study: StudyView, scale: str) -> Chart:
    """The figure of the experiment `name`. `scale` is the sentence that says how it was run."""
    figure = FIGURES[name]
    author, _, number = name.partition("_fig")
    title = f"{author.title()} et al., Figure {number}: {figure.title}"
    footer = f"{scale} {study.footer}" if figure.data else ""
    wanted = [DATA_SETS.get(data, data) for data in figure.data]
    used = list(study.runs.data.unique())
    if wanted and (others := [data for data in used if data not in wanted]):
        title += " (stand-in data)"
        replaced = [DATA_SETS.get(data, data) for data in study.replaced]
        absent = replaced or [data for data in wanted if data not in used] or wanted
        footer += f" Stand-in: {', '.join(others)} in place of {', '.join(absent)}."
    return Chart(name, title, figure.caption, *figure.panels(_as_plotted(study)), footer)


def _as_plotted(study: StudyView) -> StudyView:
    tables = {
        name: table[~(table.measure.isin(_PUBLISHED_ONLY) & (table.variant == STANDARD))]
        for name in ("summary", "seeds", "curves")
        for table in [getattr(study.tables, name)]
    }
    return replace(study, tables=replace(study.tables, **tables))


def _main_bounds(study: StudyView) -> Panels:
    panels = _bounds(study, _MAIN_BOUNDS)
    return panels, min(len(panels), _MOST_COLUMNS)


def _all_bounds(study: StudyView) -> Panels:
    """A row of bounds for each variant, then what a step adds to the information."""
    bounds = _bounds(study, _ALL_BOUNDS)
    panels = [_one_variant(panel, variant) for variant in (STANDARD, PUBLISHED) for panel in bounds]
    for title, runs in run_groups(study.runs, swept(study.runs)):
        rows = per_step(curve_rows(study, runs, list(_TERMS)))
        rows = rows.assign(series=rows.measure.map(_TERMS))
        panels.append(Panel("curves", title, "epoch", "information per step (nats)", rows))
    return panels, min(len(study.runs), _MOST_COLUMNS)


def _tightness(study: StudyView) -> Panels:
    """One line for each run: the gap, three bounds, and how many times tighter the log-dets are."""
    rows = {name: _curve_by_run(study, name) for name in ("loss_gap", *_LOGDETS, "bound_variance")}
    panels = []
    for measure, part in rows.items():
        ylabel = f"{'gap' if measure == 'loss_gap' else 'bound'} ({study.loss_unit})"
        panels.append(Panel("curves", measure, "epoch", ylabel, part))
    for measure in _LOGDETS:
        title = f"bound_variance ÷ {measure}"
        ratios = _ratio_rows(rows["bound_variance"], rows[measure])
        panels.append(Panel("curves", title, "epoch", "ratio of the means", ratios))
    return panels, 3


def _weight_information(study: StudyView) -> Panels:
    panels = []
    for measure, unit in (("info_kernel_weights", "nats"), ("loss_gap", study.loss_unit)):
        # The published widths put the estimate on a scale of its own.
        for variant, part in _curve_by_run(study, measure).groupby("variant", sort=False):
            ylabel = f"{measure}, {variant} ({unit})"
            panels.append(Panel("curves", measure, "epoch", ylabel, part))
    return panels, len(panels)


def _curve_by_run(study: StudyView, measure: str) -> pd.DataFrame:
    rows = curve_rows(study, study.runs, [measure])
    return rows.assign(series=rows.run.map(described(study.runs, swept(study.runs))))


def per_step(rows: pd.DataFrame) -> pd.DataFrame:
    """Running sums as the mean term of the steps between two points, placed midway.

    The tables hold no standard error for a difference, so these have no band.
    """
    before = rows.groupby(["run", "measure", "variant"], sort=False)[["x", "y", "step"]].shift()
    before = before.fillna(0.0)
    terms = (rows.y - before.y) / (rows.step - before.step)
    found = rows.assign(x=(rows.x + before.x) / 2, y=terms, low=np.nan, high=np.nan)
    return found[rows.step != before.step]


def _ratio_rows(above: pd.DataFrame, below: pd.DataFrame) -> pd.DataFrame:
    """`above` over `below`, at the steps after the start that both have."""
    both = above.merge(below, on=["run", "variant", "step"], suffixes=("", "_below"))
    both = both[both.step != 0]
    ratios = both.assign(y=both.y / both.y_below, measure=both.measure + " / " + both.measure_below)
    return ratios.assign(low=np.nan, high=np.nan)[above.columns]


def _one_variant(panel: Panel, variant: str) -> Panel:
    rows = panel.rows[(panel.rows.variant == variant) | (panel.rows.measure == "loss_gap")]
    return replace(panel, title=f"{panel.title}: {variant}", rows=rows)


def _bounds(study: StudyView, measures: Sequence[str]) -> list[Panel]:
    ylabel = f"loss gap ({study.loss_unit})"
    return [
        Panel("curves", title, "epoch", ylabel, curve_rows(study, runs, measures))
        for title, runs in run_groups(study.runs, swept(study.runs))
    ]


def brownian_paths(study: StudyView) -> Panels:
    panels = []
    for exponent in (0.3, 0.5, 0.7):
        path = fractional_brownian_motion(1000, 3, exponent)
        rows = pd.DataFrame(path, columns=["x", "y", "z"]).assign(step=np.arange(1, len(path) + 1))
        rows = rows.assign(series="path", measure="position", variant=STANDARD, status="ok")
        panels.append(Panel("path", f"H = {exponent}", "x", "y", rows))
    return panels, len(panels)


def _against(
    study: StudyView, measures: Sequence[str], key: str, facets: Sequence[str] = ()
) -> Panels:
    """A panel for each measure and choice of `facets`, with a line for each choice of the rest."""
    lines = described(study.runs, swept(study.runs, [key, *facets]))
    parts = run_groups(study.runs, facets) if facets else [("", study.runs)]
    panels = []
    for measure in measures:
        for title, runs in parts:
            rows = final_rows(study, runs, [measure], key)
            rows = rows.assign(series=rows.run.map(lines))
            ylabel = _ylabel(study, measure)
            panels.append(Panel("points", title or measure, key_axis(key), ylabel, rows))
    return panels, min(len(parts), _MOST_COLUMNS) if facets else min(len(measures), 3)


def architecture_correlations(study: StudyView) -> Panels:
    """Each measure's Pearson correlation with the width at each depth, and the other way round."""
    measures = [*_GAP_AND_BOUND, *_DZIUGAITE]
    seeds = study.tables.seeds[study.tables.seeds.measure.isin(measures)]
    panels = []
    for key in ("model.width", "model.depth"):
        rows = []
        # A key that is not swept has no column, and nothing to correlate with.
        lines = run_groups(study.runs, swept(study.runs, [key])) if key in study.runs else []
        for line, runs in lines:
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


def hurst_by_coordinates(study: StudyView) -> Panels:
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
                points = prefix_medians(study.hurst_exponents(run, HURST_PROBES[variant]))
            for count, mean, stderr in points:
                band = mean - stderr, mean + stderr
                rows.append([lines[run], "hurst", variant, count, mean, *band, status])
        ylabel = _ylabel(study, "hurst")
        panels.append(Panel("points", title, "number of coordinates", ylabel, _frame(rows)))
    return panels, len(panels)


def prefix_medians(exponents: Array) -> list[tuple[float, float, float]]:
    """(k, mean, standard error) over seeds for k = all, a quarter, … of (seeds, all) exponents."""
    values, total = pd.DataFrame(exponents), exponents.shape[1]
    counts = [total >> shift for shift in range(0, max(1, total.bit_length() - 2), 2)][::-1]
    medians = np.stack([values.iloc[:, :count].median(axis=1) for count in counts], axis=1)
    return list(zip(counts, *mean_and_stderr(medians), strict=True))


def _frame(rows: list[list]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(["y", "low", "high"], float))


def _ylabel(study: StudyView, measure: str) -> str:
    units = {"error_gap": BOUND_KINDS["error"].unit, "bound_fbm": study.loss_unit}
    return f"{measure} ({units.get(measure, 'no unit')})"


def _figure_against(title: str, measures: Sequence[str], key: str, *facets: str) -> PaperFigure:
    panels = partial(_against, measures=measures, key=key, facets=facets)
    return PaperFigure(title, BANDS, _THREE, panels)


def _gap_and_bound(model: str, key: str) -> PaperFigure:
    return _figure_against(f"{model} by {key_name(key)}", _GAP_AND_BOUND, key)


def _architecture(data: str) -> PaperFigure:
    caption = (
        "A measure follows the gap where its correlation has the sign of the first row's. Points "
        "correlate the means over seeds, and lines are ± one jackknife standard error."
    )
    return PaperFigure("width and depth of a NiN", caption, (data,), architecture_correlations)


_SIZE, _RATE, _BATCH = "data.n_train", "optimizer.lr", "train.batch_size"
_DECAY, _MOMENTUM = "optimizer.weight_decay", "optimizer.momentum"
_TWO, _THREE = ("mnist", "cifar10"), ("cifar10", "cifar100", "svhn")
_LAST_ROW = f"Last row: what one step adds to the information behind two of the bounds. {BANDS}"
_RATIOS = f"With no label noise the gap has one variant. {BANDS}"
FIGURES = {
    "dong_fig1": PaperFigure("gap and bounds of SGLD", BANDS, _TWO, _main_bounds),
    "dong_fig2": PaperFigure("all bounds in regression", _LAST_ROW, ("synthetic",), _all_bounds),
    "dong_fig3": PaperFigure("all bounds on images", _LAST_ROW, _TWO, _all_bounds),
    "dong_fig4": PaperFigure("label noise with an MLP", _RATIOS, ("mnist",), _tightness),
    "dong_fig5": PaperFigure(
        "information in the weights",
        "The information is one estimate from all seeds, and only its last point is tested against "
        f"the null. {BANDS}",
        ("synthetic",),
        _weight_information,
    ),
    "dong_fig6": PaperFigure("label noise with a CNN", _RATIOS, ("cifar10",), _tightness),
    "dong_fig7": PaperFigure("width of an MLP", BANDS, ("mnist",), _tightness),
    "tan_fig1": PaperFigure(
        "fractional Brownian motion",
        "Simulated paths of 1,000 steps, from purple at the start to yellow at the end. One seed "
        "gives all three their noise. They use no data and are the same at every scale.",
        (),
        brownian_paths,
    ),
    "tan_fig2": PaperFigure(
        "norm bounds of an MLP by training set size",
        f"The norm bounds are without their constants, so only their trends count. {BANDS}",
        _THREE,
        partial(_against, measures=[*_NORM_BOUNDS, "bound_fbm", "error_gap"], key=_SIZE),
    ),
    "tan_fig3": _gap_and_bound("ResNet-18", _SIZE),
    "tan_fig4": _figure_against("Hurst parameter by training set size", ["hurst"], _SIZE, "model"),
    "tan_fig5": _architecture("svhn"),
    "tan_fig6": _gap_and_bound("ResNet-18", _RATE),
    "tan_fig7": _gap_and_bound("ResNet-18", _BATCH),
    "tan_fig8": replace(
        _figure_against("momentum and weight decay", _GAP_AND_BOUND, _BATCH, _DECAY, _MOMENTUM),
        data=("cifar10",),
    ),
    "tan_fig9": _figure_against(
        "indicators by training set size", ["bg_index", "pl_alpha", "hurst"], _SIZE
    ),
    "tan_fig10": PaperFigure(
        "Hurst parameter by number of coordinates",
        f"Only the last point is tested against the null. {BANDS}",
        ("cifar10", "cifar100"),
        hurst_by_coordinates,
    ),
    "tan_fig11": _gap_and_bound("VGG-16", _SIZE),
    "tan_fig12": _gap_and_bound("VGG-16", _RATE),
    "tan_fig13": _gap_and_bound("VGG-16", _BATCH),
    "tan_fig14": _architecture("cifar10"),
    "tan_fig15": _architecture("cifar100"),
}
