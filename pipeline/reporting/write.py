"""MERGED: write this module's docstring."""

import inspect
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from ...analysis.families import AnalysisSettings
from ...analysis.ranking.table import rank_measures
from ...analysis.report import exports as typeset
from ...analysis.report.content import MISSING_COLUMNS, Content, Picture
from ...analysis.report.exports import write_csv
from ...analysis.results import Measure
from ...analysis.status import Status
from ...analysis.tables import Tables
from ...analysis.wording import listed, seeds_named
from ..config.checks import check_fields
from ..config.measures import families_of
from ..store.guards import RecordsLost, check_folder, check_records
from ..store.layout import StudyFolder
from ..store.reported import Reported
from ..store.study import StudyIndex, open_study, update_study
from ..support.errors import UserError
from ..support.files import DamagedFile, digest, read_json, reading, replacing, state_of, write_json
from ..support.lock import wait_for
from ..support.terminal import say
from .read import IncompleteRun, analyse
from .versions import with_versions

# MERGED: A study's last report: its saved tables, and whether it still stands.

_KEPT = ("summary", "ranking")
_SHARED = ("seeds", "curves")


class ReportCache:
    """Make it before reading the records: one that changes meanwhile then spoils the stamp."""

    def __init__(self, study: StudyIndex) -> None:
        self._folder = study.folder
        self._own = study.folder.report_cache
        self._stamp = self._own / "stamp.json"
        asked = [study.jobs, study.commands, study.analysis]
        place = [str(study.folder.path), str(study.folder.path.resolve())]
        self._inputs = digest(
            [repr(asked), place, _states(_records(study)), _states(_source())], 32
        )

    def load(self) -> tuple[Tables, pd.DataFrame] | None:
        """The tables and the ranking, if the last report still stands."""
        try:
            if read_json(self._stamp) != self._current():
                return None
        except DamagedFile:
            return None
        summary, ranking = (pd.read_parquet(self._own / f"{n}.parquet") for n in _KEPT)
        seeds, curves = (pd.read_parquet(self._folder.tables / f"{n}.parquet") for n in _SHARED)
        return Tables(summary, seeds, curves), ranking

    def save(self, tables: Tables, ranking: pd.DataFrame) -> None:
        # CSV would not give back the columns' types.
        for name, frame in zip(_KEPT, (tables.summary, ranking), strict=True):
            with replacing(self._own / f"{name}.parquet", durable=False) as temporary:
                frame.to_parquet(temporary, index=False)
        write_json(self._stamp, self._current(), durable=False)

    def _current(self) -> dict[str, str]:
        outputs = [*_outputs(self._folder), *(self._own / f"{n}.parquet" for n in _KEPT)]
        return {"inputs": self._inputs, "outputs": digest(_states(outputs), 32)}


def saved_tables(folder: StudyFolder) -> Tables:
    """The tables as the last report wrote them, with the types that the analysis gave them."""
    remedy = "Restore it from a copy, or restore the study's records and run `gapscope report`."
    shared = []
    for path in (folder.table(f"{name}.parquet") for name in _SHARED):
        with reading(path, remedy):
            shared.append(pd.read_parquet(path))
    seeds, curves = shared
    with reading(path := folder.table("summary.csv"), remedy):
        return Tables(_read_summary(path, seeds), seeds, curves)


def _read_summary(path: Path, seeds: pd.DataFrame) -> pd.DataFrame:
    """CSV has no types, so the columns that the table of seeds has too take theirs from it."""
    leading = list(seeds.columns[: list(seeds.columns).index("seed")])
    texts = ["measure", "variant", "status", "note"]
    texts += [name for name in leading if pd.api.types.is_string_dtype(seeds[name].dropna())]
    types = dict.fromkeys(texts, str)
    summary = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    for name in texts:  # `write_csv` guards text that a spreadsheet would take for a formula
        summary[name] = summary[name].str.replace(r"^'(?=[\t\r]|\s*[=+\-@])", "", regex=True)
    return summary.fillna({"note": ""})


def _records(study: StudyIndex) -> Iterator[Path]:
    for job in study.jobs:
        folder = job.folder
        yield from (folder.manifest, folder.initial, folder.final)
        yield from map(folder.probe, job.probes.values())


def _source() -> Iterator[Path]:
    for package in (Path(inspect.getfile(Tables)).parent, Path(__file__).parents[1]):
        for folder, inner, names in os.walk(package):
            inner[:] = [name for name in inner if name != "__pycache__"]
            yield from (Path(folder, name) for name in names)


def _outputs(folder: StudyFolder) -> list[Path]:
    return [folder.report, *folder.tables.glob("*"), *folder.figures.glob("*")]


def _states(paths: Iterable[Path]) -> dict[str, list[int] | None]:
    return {str(path): state_of(path) for path in paths}


# MERGED: Writing a study's tables, figures and report.

_NO_RANKING = ("measure", "variant", "kendall", "runs", "status", "note")


@dataclass(frozen=True)
class Report:
    """`fresh` is False if the study's files were already up to date."""

    study: StudyIndex
    tables: Tables
    ranking: pd.DataFrame
    incomplete: list[IncompleteRun]
    fresh: bool = True

    @property
    def failed(self) -> bool:
        return any(problem.failed for problem in self.incomplete)

    @property
    def written(self) -> list[Path]:
        folder = self.study.folder
        return [path for path in (folder.tables, folder.figures, folder.report) if path.exists()]

    def content(self) -> Content:
        """Without the measures' formulas, since those may import a user's plugins."""
        study = self.study
        missing = [
            (p.run, "failed" if p.failed else "unfinished", p.reason) for p in self.incomplete
        ]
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
    settings = _analysis_overrides(overrides) if overrides else {}
    # Not the study's own lock: a command must be able to add runs while figures are drawn.
    with wait_for(folder.report_lock):
        stored = open_study(folder.path, store)
        study = replace(with_versions(stored), analysis=stored.analysis | settings)
        changed = stored.moved or study != stored
        cache = ReportCache(study)
        if not changed and (standing := cache.load()):
            return Report(study, *standing, incomplete=[], fresh=False)
        tables, incomplete = analyse(study)
        damage = [error for problem in incomplete for error in problem.damage]
        check_records(study, damage)
        made = Report(study, tables, _rank(study, tables), incomplete)
        content = replace(made.content(), measures=_measures(study, tables))
        _keep_replaced_results(study, tables)
        _write_tables(study, content)
        Reported.of_records(study.jobs, (error.path for error in damage)).write(folder)
        if changed:
            update_study(study, settings)
        _write_page(study, content)
        if not incomplete:  # a job can die or start without a change to its record
            cache.save(tables, made.ranking)
        return made


def _checked_study(out: str | Path | None, store: str | None) -> StudyIndex:
    """It is checked before any lock is taken, so that a refusal leaves no trace."""
    study = open_study(out, store)
    try:
        check_records(study)
    except RecordsLost:
        # A Recorder may just have joined a run's seeds into a new record.
        check_records(study := open_study(out, store))
    return study


def _keep_replaced_results(study: StudyIndex, tables: Tables) -> None:
    """Copy the saved results if they have a number that the same run no longer gives.

    That happens when an analysis or a plugin fails, and when a release withdraws a number. What
    merely does not apply under new `analysis.` settings comes back with the old ones.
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
    for own, copied in ((folder.tables, copy.tables), (folder.figures, copy.figures)):
        if own.is_dir():
            shutil.copytree(own, copied)
    if folder.report.exists():
        shutil.copy2(folder.report, copy.report)
    names = listed(list(lost.measure.unique()), 5)
    say(f"This report lacks numbers of {names}. The last one is kept in {copy.path}.")


def _rank(study: StudyIndex, tables: Tables) -> pd.DataFrame:
    if tables.seeds.empty:
        return pd.DataFrame(columns=list(_NO_RANKING))
    settings = study.analysis_of(study.jobs[-1])
    return rank_measures(tables.seeds, gap=settings.gap, bootstrap=settings.bootstrap)


def _write_tables(study: StudyIndex, content: Content) -> None:
    """No table takes its place before all have been written."""
    tables, grids = content.tables, typeset.summary_grids(content)
    seeds = [seeds_named(job.config.seed_numbers) for job in study.jobs]
    missing = content.runs.assign(seeds=seeds).merge(content.missing, on="run")
    sheets = {"summary": tables.summary, "ranking": content.ranking, "missing": missing}
    texts = {
        "summary.tex": typeset.latex(content, grids),
        "summary.md": typeset.markdown(content, grids),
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


def _write_page(study: StudyIndex, content: Content) -> None:
    from ...analysis.report.page import page
    from .figures import draw_figures

    drawn = draw_figures(study, content.tables, content.ranking)
    pictures = [Picture(each.title, each.caption, each.png.read_bytes()) for each in drawn]
    with replacing(study.folder.report, durable=False) as temporary:
        temporary.write_text(page(content, pictures), encoding="utf-8")


def _measures(study: StudyIndex, tables: Tables) -> dict[str, Measure]:
    configs = {(*j.config.measures, "|", *j.config.plugins): j.config for j in study.jobs}
    measures: dict[str, Measure] = {}
    for config in configs.values():
        with suppress(UserError):  # the analysis has already marked such a run as failed
            measures |= {m.name: m for family in families_of(config) for m in family.measures}
    # Whether a plugin reads the test set is known only once it has run.
    reading = tables.seeds.groupby("measure").held_out.all()
    for name in measures.keys() & set(reading.index[reading.astype(bool)]):
        measures[name] = replace(measures[name], held_out=True)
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
