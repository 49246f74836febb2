"""Handing a study's jobs to their launcher: the local pool, or SLURM."""

from contextlib import ExitStack
from pathlib import Path

from ..store.job import Job
from ..store.labels import labels_of
from ..store.layout import StudyFolder
from ..store.registry import writing
from ..store.runs import runs_of
from ..support.terminal import say, show_table
from . import local
from .slurm import job_arrays


def launch(study: StudyFolder, jobs: list[Job]) -> list[tuple[Job, str]] | None:
    """Run the jobs, and return those that failed with the reasons, or None if they are queued."""
    with ExitStack() as held:  # `gc` must keep a waiting job's record, even after `gapscope rm`
        for store in {job.config.store for job in jobs}:
            held.enter_context(writing(Path(store), {job.id for job in jobs}))
        if jobs[0].config.launcher.name == "local":
            return local.launch(study, jobs)
        return job_arrays.launch(study, jobs)


def preview(study: StudyFolder, jobs: list[Job]) -> None:
    """Show what `launch` would do, and write nothing."""
    runs = runs_of(jobs)
    labels = labels_of(runs)
    if len(runs) < len(jobs):  # a line for each record
        labels = [
            label | {"seeds": "-".join(map(str, sorted({job.seeds[0], job.seeds[-1]})))}
            for run, label in zip(runs, labels, strict=True)
            for job in run.jobs
        ]
    rows = (["" if value is None else value for value in label.values()] for label in labels)
    show_table(list(labels[0]), rows)
    if jobs[0].config.launcher.name == "local":
        local.preview(jobs)
    else:
        job_arrays.preview(study, jobs)
    say(f"This was a dry run: nothing was started, and {study.path} was not touched.")
