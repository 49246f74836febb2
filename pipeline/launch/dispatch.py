"""Handing a study's jobs to their launcher."""

from types import ModuleType

from ..store.job import Job
from ..store.layout import StudyFolder
from ..store.study import StudyIndex
from ..support.terminal import say, show_table


def launch(study: StudyFolder, jobs: list[Job]) -> list[tuple[Job, str]] | None:
    """Run the jobs, and return those that failed with the reasons, or None if they are queued."""
    return _launcher(jobs).launch(study, jobs)


def preview(study: StudyFolder, jobs: list[Job]) -> None:
    """Show what `launch` would do, and write nothing."""
    labels = StudyIndex(study, jobs).labels
    show_table(
        list(labels[0]), (["" if v is None else v for v in each.values()] for each in labels)
    )
    _launcher(jobs).preview(study, jobs)
    say(f"This was a dry run: nothing was started, and {study.path} was not touched.")


def _launcher(jobs: list[Job]) -> ModuleType:
    if jobs[0].config.launcher.name == "local":
        from . import local

        return local
    from .slurm import job_arrays

    return job_arrays
