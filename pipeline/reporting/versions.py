"""Working out the versions of data and code behind runs that release 0.2.0 put in a study."""

from contextlib import suppress
from dataclasses import replace

from ..store.job import Job
from ..store.labels import UNKNOWN, unknown_versions
from ..store.study import StudyIndex
from ..support.errors import UserError


def with_versions(study: StudyIndex) -> StudyIndex:
    """The study, with the versions of the runs whose data and code are still as they were.

    That takes reading the data and importing the model's module, so it is done only if the tables
    would otherwise show a version as unknown.
    """
    shown = (v for label in study.labels for key, v in label.items() if key.endswith(".version"))
    if not any(str(version).startswith(UNKNOWN) for version in shown):
        return study
    from ..data import loading
    from ..support import importing

    loading.refresh()
    importing.refresh()
    return replace(study, jobs=[_identified(job) for job in study.jobs])


def _identified(job: Job) -> Job:
    """A run's id hashes its data and code, so today's versions are its own if the id still fits."""
    from ..jobs.identity import run_id, versions_of

    if unknown_versions(job):
        with suppress(UserError):  # the files are gone, or are not in this working folder
            if run_id(job.config) == job.id:
                return replace(job, versions=versions_of(job.config))
    return job
