"""Writing a study's tables, figures and report."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.ranking.table import rank_measures
from ..analysis.report import typeset
from ..analysis.report.content import MISSING_COLUMNS, Content, Picture
from ..analysis.report.exports import write_csv
from ..analysis.results import Measure
from ..analysis.settings import AnalysisSettings
from ..analysis.tables import Tables
from .analysing import Problem, analyse
from .config.checks import check_analysis
from .errors import UserError
from .measures import families_of
from .report_cache import ReportCache
from .store.claim import wait_for
from .store.files import replacing, write_json
from .store.study import StudyIndex, open_study, set_analysis

_NO_RANKING = ("measure", "variant", "kendall", "runs", "status", "note")


@dataclass(frozen=True)
class Report:
    """`fresh` is False if the study's files were already up to date."""

    study: StudyIndex
    tables: Tables
    ranking: pd.DataFrame
    problems: list[Problem]
    fresh: bool = True

    @property
    def failed(self) -> bool:
        return any(problem.failed for problem in self.problems)

    @property
    def written(self) -> list[Path]:
        folder = self.study.folder
        return [path for path in (folder.tables, folder.figures, folder.report) if path.exists()]

    def content(self) -> Content:
        """Without the measures' formulas, since those may import a user's plugins."""
        study = self.study
        missing = [(p.run, "failed" if p.failed else "unfinished", p.reason) for p in self.problems]
        return Content(
            study.folder.path.resolve().name,
            pd.DataFrame(study.labels, dtype=object),
            self.tables,
            self.ranking,
            pd.DataFrame(missing, columns=list(MISSING_COLUMNS), dtype=object),
            commands=_commands(study),
            settings=_settings(study),
        )


def report(out: str | Path | None, overrides: Sequence[str] = ()) -> Report:
    """Analyse the records, with any `analysis.KEY=VALUE` overrides, and write the results."""
    folder = open_study(out).folder
    settings = _analysis_overrides(overrides) if overrides else {}
    # Not the study's own lock: a command must be able to add runs while figures are drawn.
    with wait_for(folder.report_lock):
        study = set_analysis(folder.path, settings) if settings else open_study(folder.path)
        cache = ReportCache(study)
        if standing := cache.load():
            return Report(study, *standing, problems=[], fresh=False)
        tables, problems = analyse(study)
        made = Report(study, tables, _rank(study, tables), problems)
        content = replace(made.content(), measures=_measures(study))
        _write_tables(study, content)
        _write_page(study, content)
        if not problems:  # a job can die or start without a change to its record
            cache.save(tables, made.ranking)
        return made


def _rank(study: StudyIndex, tables: Tables) -> pd.DataFrame:
    if tables.seeds.empty:
        return pd.DataFrame(columns=list(_NO_RANKING))
    settings = study.analysis_of(study.jobs[-1])
    return rank_measures(tables.seeds, gap=settings.gap, bootstrap=settings.bootstrap)


def _write_tables(study: StudyIndex, content: Content) -> None:
    folder, tables = study.folder.tables, content.tables
    missing = content.runs.merge(content.missing, on="run")
    sheets = {"summary": tables.summary, "ranking": content.ranking, "missing": missing}
    for name, frame in sheets.items():
        with replacing(folder / f"{name}.csv", durable=False) as temporary:
            write_csv(frame, temporary)
    for name, frame in (("seeds", tables.seeds), ("curves", tables.curves)):
        with replacing(folder / f"{name}.parquet", durable=False) as temporary:
            frame.to_parquet(temporary, index=False)
    grids = typeset.summary_grids(content)
    _write_text(folder / "summary.tex", typeset.latex(content, grids))
    _write_text(folder / "summary.md", typeset.markdown(content, grids))
    write_json(folder / "analysis.json", content.settings, durable=False)


def _write_page(study: StudyIndex, content: Content) -> None:
    from ..analysis.report.page import page
    from .drawing import draw_figures

    drawn = draw_figures(study, content.tables, content.ranking)
    pictures = [Picture(each.title, each.caption, each.png.read_bytes()) for each in drawn]
    _write_text(study.folder.report, page(content, pictures))


def _write_text(path: Path, text: str) -> None:
    with replacing(path, durable=False) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _measures(study: StudyIndex) -> dict[str, Measure]:
    configs = {(*j.config.measures, "|", *j.config.plugins): j.config for j in study.jobs}
    measures: dict[str, Measure] = {}
    for config in configs.values():
        with suppress(UserError):  # the analysis has already marked such a run as failed
            measures |= {m.name: m for family in families_of(config) for m in family.measures}
    return measures


def _settings(study: StudyIndex) -> dict[str, Any]:
    """Each setting's value, or its values where experiments give their runs different ones."""
    found = [vars(study.analysis_of(job)) for job in study.jobs]
    values = {key: list(dict.fromkeys(each[key] for each in found)) for key in found[0]}
    return {
        key: own[0] if len(own) == 1 else ", ".join(map(str, own)) for key, own in values.items()
    }


def _commands(study: StudyIndex) -> list[str]:
    """The commands that asked for the runs, then the one that gives these tables."""
    overrides = [
        f"analysis.{key}={'null' if value is None else value}"
        for key, value in study.analysis.items()
    ]
    return [*study.commands, shlex.join(["gapscope", "report", str(study.folder.path), *overrides])]


def _analysis_overrides(overrides: Sequence[str]) -> dict[str, object]:
    from omegaconf import OmegaConf

    from .config.overrides import parse_axes, set_value

    config = OmegaConf.create({"analysis": OmegaConf.structured(AnalysisSettings)})
    axes = parse_axes(overrides)
    for key, axis in axes.items():
        if not key.startswith("analysis.") or len(axis.values) > 1:
            raise UserError(
                f"A report takes only analysis.KEY=VALUE with one value, not '{axis.text}'. Other "
                "keys need the model: give them to `gapscope run`."
            )
        set_value(config, key, axis.values[0])
    check_analysis(AnalysisSettings(**config.analysis))
    return {name: config.analysis[name] for name in (key.partition(".")[2] for key in axes)}
