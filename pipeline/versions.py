"""Working out the versions of data and code behind runs that release 0.2.0 put in a study."""

from .store.study import StudyIndex


def with_versions(study: StudyIndex) -> StudyIndex:
    return study
