"""`gapscope report`: analysing a study, and writing its tables, figures and page."""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from ...analysis.families import AnalysisSettings
from ...analysis.key_values import row_order
from ...analysis.ranking.table import rank_measures
from ...analysis.report.content import Content
from ...analysis.report.exports import latex, markdown, summary_grids, write_csv
from ...analysis.results import Measure
from ...analysis.status import Status
from ...analysis.tables import Tables
from ...analysis.wording import listed, seeds_named
from ..config.checks import check_fields, check_resamples
from ..config.measures import families_of
from ..store.guards import RecordsLost, check_folder, check_records
from ..store.reported import Reported
from ..store.study import StudyIndex, open_study, register_study, update_study
from ..support.errors import UserError
from ..support.files import DamagedFile, copy_contents, read_json, reading, replacing
from ..support.lock import wait_for
from ..support.terminal import say
from .advice import folder_word
from .cache import ReportCache
from .catalog import plugin_measures
from .comparison import check_baseline, paired_of
from .origin import origin_of
from .read import IncompleteRun, analyse, with_versions

_NO_RANKING = ("measure", "variant", "kendall", "runs", "status", "note")


@dataclass(frozen=True)
class Report:
    """The results of a study. `fresh` is False if its files were already up to date."""

    study: StudyIndex
    tables: Tables
    ranking: pd.DataFrame
    paired: pd.DataFrame
    incomplete: list[IncompleteRun]
    fresh: bool = True

    @property
    def failed(self) -> bool:
        return any(run.failed for run in self.incomplete)

    def content(self) -> Content:
        """What the page and the terminal show, less the formulas, which may import plugins."""
        study = self.study
        missing = [
            (r.run, "failed" if r.failed else "unfinished", r.reason) for r in self.incomplete
        ]
        return Content(
            study.folder.path.resolve().name,
            pd.DataFrame([study.labels[place] for place in row_order(study.labels)], dtype=object),
            self.tables,
            self.ranking,
            pd.DataFrame(missing, columns=["run", "state", "reason"], dtype=object),
            commands=_commands(study),
            settings=_settings(study),
            paired=self.paired,
        )


def report(out: str | Path | None, overrides: Sequence[str] = ()) -> Report:
    """Analyse the records and write the results, unless that would lose some.

    The overrides are `analysis.KEY=VALUE` and `store=PATH`. They are kept once the tables are
    written. If records are lost, `RecordsLost` is raised and no file is changed.
    """
    stores = [text.removeprefix("store=") for text in overrides if text.startswith("store=")]
    store = stores[-1] if stores else None
    if store is not None:
        check_folder("store", store)
    overrides = [text for text in overrides if not text.startswith("store=")]
    folder = _checked_study(out, store).folder
    settings = analysis_overrides(overrides) if overrides else {}
    # Not the study's own lock: a command must be able to add runs while figures are drawn.
    with wait_for(folder.report_lock):
        stored = open_study(folder.path, store)
        study = replace(with_versions(stored), analysis=stored.analysis | settings)
        check_baseline(study, settings.get("baseline"))
        check_resamples(settings.get("bootstrap", 0), sum(len(job.seeds) for job in study.jobs))
        changed = stored.moved or study != stored
        cache = ReportCache(study)
        if not changed:
            register_study(study)
        if not changed and (cached := cache.load()):
            return Report(study, *cached, incomplete=[], fresh=False)
        tables, incomplete = analyse(study)
        damage = [error for run in incomplete for error in run.damage]
        check_records(study, damage)
        made = Report(study, tables, _rank(study, tables), paired_of(study, tables), incomplete)
        content = replace(made.content(), measures=_measures(study, tables))
        _keep_replaced_results(study, tables)
        _write_tables(study, content)
        Reported.of_records(study.jobs, (error.path for error in damage)).write(folder)
        if changed:
            update_study(study, settings)
        _write_page(study, content, cache)
        cache.save(tables, made.ranking, made.paired, complete=not incomplete)
        return made


def _checked_study(out: str | Path | None, store: str | None) -> StudyIndex:
    """Refuse a study with lost records before any lock is taken, so that no file changes."""
    study = open_study(out, store)
    try:
        check_records(study)
    except RecordsLost:
        # A Recorder may just have joined a run's seeds into a new record.
        check_records(study := open_study(out, store))
    return study


def _keep_replaced_results(study: StudyIndex, tables: Tables) -> None:
    """Copy the saved results if they have a number that the same run no longer gives.

    That happens when an analysis or a plugin fails, and when a release withdraws a number. No copy
    is made for a number that only new `analysis.` settings withhold: the old ones bring it back.
    """
    folder, keys = study.folder, ["run", "measure", "variant"]
    try:
        with reading(path := folder.table("summary.csv")):
            saved = pd.read_csv(path, usecols=[*keys, "mean"], dtype=str).dropna()[keys]
        with reading(path := folder.table("analysis.json")):
            same_settings = study.analysis.items() <= read_json(path).items()
    except DamagedFile:
        return
    now = tables.summary
    found = saved[saved.run.isin(now.run)].merge(now[[*keys, "mean"]], "left", keys)
    lost = found[found["mean"].isna()]
    failed = now.loc[now.status == Status.FAILED, ["run", "measure"]]
    if (lost if same_settings else lost.merge(failed)).empty:
        return
    copy = folder.earlier_results(f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3])
    for source, target in ((folder.tables, copy.tables), (folder.figures, copy.figures)):
        if source.is_dir():
            copy_contents(source, target)
    if folder.report.exists():
        copy_contents(folder.report, copy.report)
    names = listed(list(lost.measure.unique()), 5)
    say(f"This report lacks numbers of {names}. The last one is kept in {copy.path}.")


def _rank(study: StudyIndex, tables: Tables) -> pd.DataFrame:
    if tables.seeds.empty:
        return pd.DataFrame(columns=list(_NO_RANKING))
    settings = study.analysis_of(study.jobs[-1])
    return rank_measures(tables.seeds, gap=settings.gap, bootstrap=settings.bootstrap)


def _write_tables(study: StudyIndex, content: Content) -> None:
    """No table takes its place before all have been written."""
    tables, grids = content.tables, summary_grids(content)
    seeds = [seeds_named(run.seeds) for run in study.runs]
    by_run = dict(zip((label["run"] for label in study.labels), seeds, strict=True))
    missing = content.runs.assign(seeds=content.runs["run"].map(by_run)).merge(
        content.missing, on="run"
    )
    sheets = {"summary": tables.summary, "ranking": content.ranking, "missing": missing}
    sheets |= {"paired": content.paired, "over_time": tables.over_time}
    texts = {
        "summary.tex": latex(content, grids),
        "summary.md": markdown(content, grids),
        "analysis.json": json.dumps(content.settings, indent=1) + "\n",
    }
    with ExitStack() as files:

        def draft(name: str) -> Path:
            return files.enter_context(replacing(study.folder.table(name), durable=False))

        for name, frame in sheets.items():
            write_csv(frame, draft(f"{name}.csv"))
        for name, frame in (("seeds", tables.seeds), ("curves", tables.curves)):
            frame.to_parquet(draft(f"{name}.parquet"), index=False)
        for name, text in texts.items():
            draft(name).write_text(text, encoding="utf-8")


def _write_page(study: StudyIndex, content: Content, cache: ReportCache) -> None:
    from ...analysis.report.page import page
    from .figures import draw_figures

    pictures = draw_figures(study, content.tables, content.ranking, cache, content.paired)
    with replacing(study.folder.report, durable=False) as temporary:
        text = page(replace(content, origin=origin_of(study, content)), pictures)
        temporary.write_text(text, encoding="utf-8")


def _measures(study: StudyIndex, tables: Tables) -> dict[str, Measure]:
    configs = {(*j.config.measures, "|", *j.config.plugins): j.config for j in study.jobs}
    measures: dict[str, Measure] = {}
    for config in configs.values():
        with suppress(UserError):  # the analysis has already marked such a run as failed
            measures |= {m.name: m for family in families_of(config) for m in family.measures}
    measures |= plugin_measures(study)
    # Whether a plugin reads the test set is known only once it has run.
    held_out = tables.seeds.groupby("measure").held_out.all()
    for name in measures.keys() & set(held_out.index[held_out.astype(bool)]):
        measures[name] = replace(measures[name], held_out=True)
    return measures


def _settings(study: StudyIndex) -> dict[str, Any]:
    """Each setting's value, or its values where experiments give their runs different ones."""
    found = [vars(study.analysis_of(job)) for job in study.jobs]
    values = {key: list(dict.fromkeys(each[key] for each in found)) for key in found[0]}
    return {
        key: seen[0] if len(seen) == 1 else ", ".join(map(str, seen))
        for key, seen in values.items()
    }


def _commands(study: StudyIndex) -> list[str]:
    """The commands that asked for the runs, then the one that gives these tables."""
    overrides = [
        f"analysis.{key}={'null' if value is None else value}"
        for key, value in study.analysis.items()
    ]
    return [*study.commands, shlex.join(["gapscope", "report", folder_word(study), *overrides])]


def analysis_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    from omegaconf import OmegaConf

    from ..config.compose import parse_axes, set_value

    config = OmegaConf.create({"analysis": OmegaConf.structured(AnalysisSettings)})
    axes = parse_axes(overrides)
    for key, axis in axes.items():
        if not key.startswith("analysis.") or len(axis.values) > 1:
            raise UserError(
                f"A report takes only store=PATH and analysis.KEY=VALUE with one value, not "
                f"'{axis.text}'. Other keys need the model: give them to `gapscope run`."
            )
        set_value(config, key, axis.values[0])
    check_fields(AnalysisSettings(**config.analysis), "analysis.")
    return {name: config.analysis[name] for name in (key.partition(".")[2] for key in axes)}
