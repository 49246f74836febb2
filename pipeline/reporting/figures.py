"""A study's figures: which charts it gets, what they need to know of its runs, and their files."""

import re
import shlex
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import pandas as pd

from ...analysis.arrays import Array
from ...analysis.families.trajectory import READINGS, TrajectoryAnalysis
from ...analysis.figures import forest, papers, sweep
from ...analysis.figures.along_training import along_training
from ...analysis.figures.chart import DATA_SETS, Chart
from ...analysis.figures.study import StudyView
from ...analysis.report.content import Picture
from ...analysis.report.exports import write_csv
from ...analysis.tables import Tables
from ..config.schema import TRAINING_KEYS, Config, loss_name, scales_of
from ..store.job import Job
from ..store.joined import joined_arrays, shares_with, side_by_side
from ..store.record import diverged_seeds
from ..store.study import JOIN, REMOVE, StudyIndex
from ..support.collector import loading_libraries
from ..support.files import replacing
from .cache import ReportCache

# An override that makes an experiment's runs differ from the paper's.
_CHANGES_RUNS = re.compile(rf"\+*(?!data\.(root|path))({'|'.join(TRAINING_KEYS)}|task|probes)\b")
_SUFFIXES = (".pdf", ".png", ".csv")
# The keys that the papers' figures are drawn against, even if a study holds one value.
_AXES = ["data.n_train", "optimizer.lr", "optimizer.momentum", "optimizer.weight_decay"]
_AXES += ["train.batch_size"]


def draw_figures(
    study: StudyIndex,
    tables: Tables,
    ranking: pd.DataFrame,
    cache: ReportCache,
    paired: pd.DataFrame | None = None,
) -> list[Picture]:
    """Bring the study's figures up to date. A figure that would not change is not drawn again."""
    folder, charts = study.folder.figures, _charts(study, tables, ranking, paired)
    keys = {chart.name: cache.key_of(chart) for chart in charts}
    unchanged = {name for name, key in keys.items() if cache.figures.get(name) == key}
    # So that an interruption cannot leave a new picture under its old key.
    cache.set_figures(cache.figures | dict.fromkeys(keys.keys() - unchanged, ""))
    for chart in charts:
        paths = [folder / f"{chart.name}{suffix}" for suffix in _SUFFIXES]
        if chart.name not in unchanged or not all(map(Path.exists, paths)):
            _write(chart, *paths)
    # Figures that the study no longer gets go last, so that a failure to draw takes nothing away.
    for path in folder.glob("*"):
        if path.stem in cache.figures.keys() - keys.keys() and path.suffix in _SUFFIXES:
            path.unlink(missing_ok=True)
    cache.set_figures(keys)
    return [Picture(c.title, c.caption, folder / f"{c.name}.png") for c in charts]


def _charts(
    index: StudyIndex, tables: Tables, ranking: pd.DataFrame, paired: pd.DataFrame | None
) -> list[Chart]:
    if tables.summary.empty:
        return []
    study, scales = _view(index, tables), scales_of(job.config for job in index.jobs)
    charts = []
    for name in filter(papers.FIGURES.__contains__, scales):
        view = _view(index, tables, f"{name}:{scales[name]}")
        if view.tables.summary.run.isin(view.runs.index).any():
            for place, part in enumerate(view.by_loss_kind()):
                chart = papers.paper_chart(name, part, _scale(index, scales[name]))
                charts.append(replace(chart, name=f"{name}_loss{place + 1}") if place else chart)
    charts += [sweep.true_error(study), sweep.gap_and_bounds(study), sweep.curves(study)]
    charts.append(along_training(study))
    charts += [] if paired is None else [forest.paired_chart(paired, study.footer)]
    charts += sweep.ranking_charts(ranking, study.footer)
    return [chart for chart in charts if chart.panels]


def _view(index: StudyIndex, tables: Tables, origin: str | None = None) -> StudyView:
    """All runs, or those of one experiment."""
    chosen = [
        (label, run.merged)
        for label, run in zip(index.labels, index.runs, strict=True)
        if origin is None or origin in run.config.origins
    ]
    jobs = {label["run"]: job for label, job in chosen}
    runs = pd.DataFrame(label for label, _ in chosen).set_index("run")
    runs["data"] = [_data_name(job.config) for job in jobs.values()]
    for key in _AXES:
        runs[key] = [attrgetter(key)(job.config) for job in jobs.values()]
    unit = " or ".join(sorted({_loss_unit(job) for job in jobs.values()}))
    footer = _footer([job.config.seeds for job in jobs.values()], runs, tables)
    method = index.analysis_of(chosen[-1][1]).of(TrajectoryAnalysis).hurst_method
    replaced = tuple(dict.fromkeys(name for job in jobs.values() for name in job.config.stand_in))
    exponents = partial(_hurst_exponents, index, method)
    return StudyView(runs, tables, footer, unit, exponents, replaced)


def _loss_unit(job: Job) -> str:
    name = loss_name(job.config)
    if name == "cross_entropy":
        return "nats"
    if name != "squared_error" or job.facts.task == "classification":
        return "loss units"
    return "target variances" if job.config.data.standardize else "squared target units"


def _hurst_exponents(index: StudyIndex, method: str, run: str, probe: str) -> Array:
    shares = shares_with(probe, index.run_named(run).jobs)
    kept = side_by_side(shares, (~diverged_seeds(share.job) for share in shares))
    arrays = joined_arrays(probe, shares, kept)
    return READINGS[probe].with_method(method).exponents(arrays)[0][arrays["measured"], 0]


def _scale(index: StudyIndex, scale: str) -> str:
    """The scale, with the overrides that moved the study's runs away from it."""
    commands = (each for each in index.commands if not each.startswith((REMOVE, JOIN)))
    words = dict.fromkeys(word for command in commands for word in shlex.split(command))
    changes = [word for word in words if _CHANGES_RUNS.match(word)]
    name = "quick (smaller than the paper's)" if scale == "quick" else scale
    return f"Scale: {name}" + (f", changed by {' '.join(changes)}." if changes else ".")


def _data_name(config: Config) -> str:
    data = config.data
    if data.path:
        return f"{Path(data.path).name} ({data.name})"
    name = data._target_ or DATA_SETS.get(data.name, data.name)
    return f"{name} (stand-in)" if config.stand_in else name


def _footer(seeds_of_runs: list[int], runs: pd.DataFrame, tables: Tables) -> str:
    """The data and the seeds, and whatever the means leave out."""
    counts = " to ".join(dict.fromkeys(str(end(seeds_of_runs)) for end in (min, max)))
    sentences = [
        f"Data: {', '.join(runs.data.unique())}.",
        f"{counts} {'seed' if counts == '1' else 'seeds'} per run.",
    ]
    networks = tables.networks()
    networks = networks[networks.run.isin(runs.index)]
    if diverged := networks.diverged.sum():
        sentences.append(f"{diverged} of {len(networks)} seeds diverged and are left out.")
    if missed := networks.missed_stop.sum():
        sentences.append(f"{missed} of {len(networks)} seeds never reached train.stop_loss.")
    if absent := len(runs) - networks.run.nunique():
        sentences.append(f"{absent} of {len(runs)} runs failed or have not finished.")
    return " ".join(sentences)


def _write(chart: Chart, pdf: Path, png: Path, csv: Path) -> None:
    with loading_libraries():
        from ...analysis.figures.render import save

    with replacing(pdf, False) as new_pdf, replacing(png, False) as new_png:
        save(chart, new_pdf, new_png)
    with replacing(csv, False) as new_csv:
        write_csv(chart.numbers, new_csv)
