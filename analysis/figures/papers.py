"""The figure that each of the papers' experiments gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..results import STANDARD
from . import dong, tan
from .chart import DATA_SETS, Chart, Panel, key_name
from .study import BANDS, StudyView


@dataclass(frozen=True)
class PaperFigure:
    """`data` names the paper's data sets. It is empty for a figure that reads no run."""

    title: str
    caption: str
    data: tuple[str, ...]
    panels: Callable[[StudyView], tuple[list[Panel], int]]


_SIZE, _RATE, _BATCH = "data.n_train", "optimizer.lr", "train.batch_size"
_TWO, _THREE = ("mnist", "cifar10"), ("cifar10", "cifar100", "svhn")
# The papers plot these by their own recipes. No theorem gives the kernel bounds a standard value,
# and Tan's Theorem 13 is another quantity than the plotted one.
_PUBLISHED_ONLY = ("bound_kernel_steps", "bound_kernel_weights", "bound_fbm")
_TERMS = f"Last row: what one step adds to the information behind two of the bounds. {BANDS}"
_RATIOS = f"With no label noise the gap has one variant. {BANDS}"


def _against(
    title: str,
    measures: Sequence[str],
    key: str,
    facets: Sequence[str] = (),
    data: tuple[str, ...] = _THREE,
) -> PaperFigure:
    panels = partial(tan.against, measures=measures, key=key, facets=facets)
    return PaperFigure(title, BANDS, data, panels)


def _gap_and_bound(model: str, key: str) -> PaperFigure:
    return _against(f"{model} by {key_name(key)}", tan.GAP_AND_BOUND, key)


def _architecture(data: str) -> PaperFigure:
    caption = (
        "A measure follows the gap where its correlation has the sign of the first row's. Points "
        "correlate the means over seeds, and lines are ± one jackknife standard error."
    )
    return PaperFigure("width and depth of a NiN", caption, (data,), tan.architecture_correlations)


FIGURES = {
    "dong_fig1": PaperFigure("gap and bounds of SGLD", BANDS, _TWO, dong.main_bounds),
    "dong_fig2": PaperFigure("all bounds in regression", _TERMS, ("synthetic",), dong.all_bounds),
    "dong_fig3": PaperFigure("all bounds on images", _TERMS, _TWO, dong.all_bounds),
    "dong_fig4": PaperFigure("label noise with an MLP", _RATIOS, ("mnist",), dong.tightness),
    "dong_fig5": PaperFigure(
        "information in the weights",
        "The information is one estimate from all seeds, and only its last point is tested against "
        f"the null. {BANDS}",
        ("synthetic",),
        dong.weight_information,
    ),
    "dong_fig6": PaperFigure("label noise with a CNN", _RATIOS, ("cifar10",), dong.tightness),
    "dong_fig7": PaperFigure("width of an MLP", BANDS, ("mnist",), dong.tightness),
    "tan_fig1": PaperFigure(
        "fractional Brownian motion",
        "Simulated paths of 1,000 steps, from purple at the start to yellow at the end. One seed "
        "gives all three their noise. They use no data and are the same at every scale.",
        (),
        tan.brownian_paths,
    ),
    "tan_fig2": PaperFigure(
        "norm bounds of an MLP by training set size",
        f"The norm bounds are without their constants, so only their trends count. {BANDS}",
        _THREE,
        partial(tan.against, measures=[*tan.NORM_BOUNDS, "bound_fbm", "error_gap"], key=_SIZE),
    ),
    "tan_fig3": _gap_and_bound("ResNet-18", _SIZE),
    "tan_fig4": _against("Hurst parameter by training set size", ["hurst"], _SIZE, ["model"]),
    "tan_fig5": _architecture("svhn"),
    "tan_fig6": _gap_and_bound("ResNet-18", _RATE),
    "tan_fig7": _gap_and_bound("ResNet-18", _BATCH),
    "tan_fig8": _against(
        "momentum and weight decay",
        tan.GAP_AND_BOUND,
        _BATCH,
        ["optimizer.weight_decay", "optimizer.momentum"],
        ("cifar10",),
    ),
    "tan_fig9": _against(
        "indicators by training set size", ["bg_index", "pl_alpha", "hurst"], _SIZE
    ),
    "tan_fig10": PaperFigure(
        "Hurst parameter by number of coordinates",
        f"Only the last point is tested against the null. {BANDS}",
        ("cifar10", "cifar100"),
        tan.hurst_by_coordinates,
    ),
    "tan_fig11": _gap_and_bound("VGG-16", _SIZE),
    "tan_fig12": _gap_and_bound("VGG-16", _RATE),
    "tan_fig13": _gap_and_bound("VGG-16", _BATCH),
    "tan_fig14": _architecture("cifar10"),
    "tan_fig15": _architecture("cifar100"),
}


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
        absent = [data for data in wanted if data not in used] or wanted
        footer += f" Stand-in: {', '.join(others)} in place of {', '.join(absent)}."
    return Chart(name, title, figure.caption, *figure.panels(_as_plotted(study)), footer)


def _as_plotted(study: StudyView) -> StudyView:
    tables = {
        name: table[~(table.measure.isin(_PUBLISHED_ONLY) & (table.variant == STANDARD))]
        for name in ("summary", "seeds", "curves")
        for table in [getattr(study.tables, name)]
    }
    return replace(study, tables=replace(study.tables, **tables))
