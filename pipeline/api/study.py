"""`load`: a study's tables, arrays, models and data, opened from Python."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ...analysis.arrays import Array
from ...analysis.key_values import row_order
from ...analysis.record import SHARED
from ...analysis.results import STANDARD
from ...analysis.tables import Tables, key_frame
from ...analysis.wording import counted, listed, seeds_named
from ..config.schema import USER_DATA, RecordedConfig, differing, flatten
from ..reporting.cache import ReportCache
from ..reporting.comparison import paired_of
from ..reporting.paper_table import PaperTable, paper_table
from ..reporting.read import analyse, saved_tables, with_versions
from ..reporting.selection import Names, Selection, Where, split_names
from ..store.arrays import read_arrays
from ..store.guards import RecordsLost, check_records
from ..store.job import Job
from ..store.joined import arrays_of
from ..store.labels import all_settings
from ..store.record import Fingerprints, check_model, check_probe, mismatch, read_progress
from ..store.study import StudyIndex, open_study
from ..support.default_device import cpu_by_default
from ..support.errors import UserError, nearest
from ..support.terminal import say

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

    from ..builders.measure_data import MeasureData
    from ..engine.sampling import SeedBatch


@dataclass(frozen=True)
class Study:
    """What `load` returns. Its methods name a run as the tables' column `run` does.

    The tables come from the records as they are now. If records have been lost since the last
    report, they are the tables that it saved.
    """

    index: StudyIndex

    def __repr__(self) -> str:
        labels, counts = self.index.labels, sorted({len(run.seeds) for run in self.index.runs})
        seeds = (f"{counts[0]} to " if counts[1:] else "") + counted(counts[-1], "seed")
        keys = [key for key in differing(labels) if key != "run"]
        swept = f", over {listed(keys, 4)}" if keys else ""
        text = f"<Study {self.index.folder.path}: {counted(len(labels), 'run')} of {seeds}{swept}>"
        return " ".join(text.splitlines())

    @property
    def runs(self) -> list[str]:
        labels = self.index.labels
        return [labels[place]["run"] for place in row_order(labels)]

    @cached_property
    def configs(self) -> pd.DataFrame:
        """A row for each run, with a column for every key, swept or not. It reads no record."""
        study = self.index
        rows = [
            keys | flatten(vars(study.analysis_of(run.merged)), "analysis.")
            for run, keys in zip(study.runs, all_settings(study.runs, study.labels), strict=True)
        ]
        columns = dict.fromkeys(key for row in rows for key in row)
        return key_frame([rows[place] for place in row_order(study.labels)], columns)

    @property
    def summary(self) -> pd.DataFrame:
        return self._tables.summary

    @property
    def seeds(self) -> pd.DataFrame:
        return self._tables.seeds

    @property
    def curves(self) -> pd.DataFrame:
        return self._tables.curves

    @cached_property
    def paired(self) -> pd.DataFrame:
        """Each measure against the baseline of each swept key, as in `tables/paired.csv`."""
        return paired_of(self.index, self._tables)

    def table(
        self,
        measures: Names = (),
        *,
        variant: str = STANDARD,
        where: Where = (),
        keys: Names = (),
        labels: Mapping[str, str] | None = None,
        math: bool = False,
        digits: int | None = None,
        numbers: bool = False,
    ) -> pd.DataFrame:
        """A paper's table, with a row for each run. docs/paper.md describes the arguments.

        A cell is text such as `0.071 ± 0.004`, and `attrs["legend"]` explains its marks. With
        `numbers`, each measure has three columns: its unrounded mean, standard error and status.
        """
        options = {"keys": keys, "labels": labels, "math": math, "digits": digits}
        return self._table(measures, where, variant=variant, **options).frame(numbers)

    def table_text(
        self,
        measures: Names = (),
        *,
        format: str = "latex",
        transpose: bool = False,
        **options: Any,
    ) -> str:
        """`table` as `gapscope table` prints it: in `latex`, `markdown` or `csv`."""
        return self._table(measures, **options).text(format, transpose)

    def plot(
        self,
        x: str | None = None,
        y: Names = (),
        *,
        hue: Names | None = None,
        col: str | None = None,
        row: str | None = None,
        logx: bool = False,
        logy: bool | Names = False,
        overlay: bool = False,
        paired: bool = False,
        variant: str = STANDARD,
        where: Where = (),
        labels: Mapping[str, str] | None = None,
        math: bool = False,
        xlabel: str | None = None,
        ylabel: str | list[str] | None = None,
        width: float | None = None,
    ) -> "Figure":
        """A paper's figure: the measures `y` against `epoch`, `step`, a key or another measure.

        With `paired`, it is the forest plot of their paired differences. What the figure marks or
        leaves out is said on standard error. docs/paper.md describes the arguments.
        """
        from ..reporting import paper_plot

        if paired and any([x, hue, col, row, logx, logy, overlay]):
            raise UserError("A forest plot has axes of its own. With --paired, give only --y.")
        if not paired and not (x and split_names(y)):
            raise UserError("Say what to plot, as in --x epoch --y train_error,test_error.")
        chosen = self._selection(where, None if paired else (), x in paper_plot.TIMES)
        quantities, words = chosen.quantities(y, variant), chosen.labels(labels, math, words=True)
        if x:
            layout = hue or (), col, row, logx, logy, overlay
            chart = paper_plot.measures_chart(chosen, x, quantities, *layout, words)
        else:
            chart = paper_plot.paired_chart(chosen, quantities, words)
        return paper_plot.paper_figure(chart, words, math, xlabel, ylabel, width)

    @property
    def over_time(self) -> pd.DataFrame:
        """How well each measure follows the gap along training, as in `tables/over_time.csv`."""
        return self._tables.over_time

    def probe(self, run: str, name: str) -> dict[str, Array]:
        """A probe's arrays. Its family's page under docs/measures/ gives their names and axes."""
        found = self.index.run_named(run)
        for job in found.jobs:
            check_model(job)
        if name not in (names := found.merged.probes):
            raise UserError(f"Run {run} has no probe '{name}'. {nearest(name, names)}")
        if len(found.jobs) > 1 or job.taken:
            arrays = arrays_of(found, name)
        else:
            check_probe(job, path := job.output(name))
            arrays = read_arrays(path)
        return {key.removeprefix(SHARED): value for key, value in arrays.items()}

    @cpu_by_default()
    def model(
        self, run: str, seed: int, initial: bool = False, step: int | None = None
    ) -> "nn.Module":
        """One seed's trained (or initial) model, on the CPU, in evaluation mode.

        With `step`, it is the model after so many updates, at a point of `probes.along_training`.
        A seed that stopped before that step has its last weights.
        """
        from ..builders.convention import as_given
        from ..builders.model import builder
        from ..builders.setup import fingerprints_of
        from ..data.loading import load_dataset
        from ..engine.attributes import load_tensors
        from ..engine.state import State
        from ..store.tensors import read_tensors

        job = self._unchanged_job(run, seed)
        if initial and step is not None:
            raise UserError("initial=True stands for step=0. Give only one of the two.")
        if not (path := _weights_file(job, run, seed, 0 if initial else step)).exists():
            raise UserError(
                f"The weights of run {run} are gone: there is no {path}. Restore the file, or "
                "delete the run's folder and repeat its command to train it again."
            )
        tensors = State.from_flat(read_tensors(path)).model_tensors(seed - job.config.first_seed)
        dataset = load_dataset(job.config.data)
        build = builder(job.config, dataset)
        _check_as_built(run, fingerprints_of(job.config, dataset, build), job)
        module = as_given(load_tensors(build(seed), tensors))
        module.train(False)
        return module

    @cpu_by_default()
    def data(self, run: str, seed: int) -> "MeasureData":
        """One seed's training and test sets, initial model and loss, on the CPU."""
        import torch

        from ..builders.convention import given_loss
        from ..builders.measure_data import measure_data
        from ..builders.samples import draw_samples
        from ..builders.setup import Setup
        from ..data.loading import load_dataset

        job = self._unchanged_job(run, seed)
        one_seed = replace(job.config, seeds=1, first_seed=seed)
        dataset, cpu = load_dataset(one_seed.data), torch.device("cpu")
        return measure_data(
            dataset,
            draw_samples(dataset, one_seed, cpu),
            lambda: self.model(run, seed, initial=True),
            lambda: given_loss(Setup.of(one_seed, cpu).network),
        )

    @cpu_by_default()
    def batches(self, run: str, seed: int, device: str = "cpu") -> "Iterator[SeedBatch]":
        """What each of one seed's training steps took, with its random draws.

        Only a user's augmentation draws other numbers on another `device` than the run's.
        """
        from ..builders.batches import seed_batches
        from ..builders.setup import Setup, choose_device

        job = self._unchanged_job(run, seed)
        setup = Setup.of(replace(job.config, seeds=1, first_seed=seed), choose_device(device))
        _check_as_built(run, setup.fingerprints, job)
        steps = int(read_progress(job)["step"][seed - job.config.first_seed])
        batches = seed_batches(setup, 0, replace(setup.training, steps=steps))
        return iter(cpu_by_default()(lambda: next(batches, None)), None)

    def _table(self, measures: Names, where: Where = (), **options: Any) -> PaperTable:
        chosen = self._selection(where, () if measures else ["measure", "bounds"], False)
        return paper_table(chosen, measures, **options)

    def _selection(self, where: Where, seeds: Sequence[str] | None, curves: bool) -> Selection:
        """Saved tables serve while they are up to date, and only what is needed of them is read."""
        tables = vars(self).get("_tables") or ReportCache(self.index).tables(seeds, curves)
        return Selection.of(self.index, tables or self._tables, where)

    @cached_property
    def _tables(self) -> Tables:
        study = self.index
        try:
            check_records(study)
            tables, incomplete = analyse(study)
            if damage := [error for run in incomplete for error in run.damage]:
                check_records(study, damage)
        except RecordsLost as error:
            if not study.folder.table("summary.csv").exists():
                raise
            say(f"These are the tables that the last report saved. {error}", stderr=True)
            return saved_tables(study.folder)
        return tables

    def _unchanged_job(self, run: str, seed: int) -> Job:
        """The run's job, if its model and data can still be built as they were."""
        from ..builders.model import code_identity
        from ..data import loading
        from ..jobs.identity import run_id, source_id
        from ..support import importing

        job = self._job(run, seed)
        if isinstance(config := job.config, RecordedConfig):
            folder = Path(config.store, config.loops[config.numbers.index(seed)])
            raise UserError(
                f"Run {run} comes from a Recorder, so only your own code can build its model and "
                f"data. The weights of seed {seed} are in {folder}."
            )
        loading.refresh()
        importing.refresh()
        reads_user_files = config.data.name in USER_DATA or code_identity(config)
        if reads_user_files and run_id(config) != source_id(job.id):
            raise UserError(
                f"The data or code of run {run} has changed since it was trained, or this version "
                "of gapscope reads the data differently. Restore it, or repeat the command to "
                "train a new run."
            )
        return job

    def _job(self, run: str, seed: int) -> Job:
        """The job whose record has the seed."""
        found = self.index.run_named(run)
        if seed not in found.seeds:
            choices = seeds_named(found.seeds).partition(" ")[2]
            raise UserError(f"Run {run} has no seed {seed}. Choose from {choices}.")
        check_model(job := found.job_of(seed))
        return job


def _check_as_built(run: str, fingerprints: Fingerprints, job: Job) -> None:
    if part := mismatch(fingerprints, job.fingerprints):
        raise UserError(
            f"The code of run {run} now builds something else than it trained, as the {part} "
            "show. Restore what it reads, such as an environment variable or a file."
        )


def _weights_file(job: Job, run: str, seed: int, step: int | None) -> Path:
    folder = job.folder
    if step is None or step == 0:
        return folder.final if step is None else folder.initial
    if not job.is_trained():
        raise UserError(f"Run {run} has not finished training. Repeat its command to go on.")
    last = int(read_progress(job)["step"][seed - job.config.first_seed])
    saved = [each for each in folder.saved_steps() if each < last]
    if step not in saved and step not in range(last, job.facts.steps + 1):
        raise UserError(
            f"Run {run} has no weights of seed {seed} at step {step!r}. It has the steps "
            f"{', '.join(map(str, [0, *saved, last]))}. probes.along_training=N keeps N of them."
        )
    return folder.weights_file(int(step), last)


def load(out: str | Path | None = None) -> Study:
    """Open the study in the folder `out`, or else the latest one."""
    return Study(with_versions(open_study(out)))
