"""The user's own code and data behind a study's runs, which an export names or carries."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...analysis.wording import listed
from ..config.measures import PluginMeasure
from ..config.schema import RecordedConfig, absolute
from ..store.job import Job
from ..store.labels import training_settings
from ..store.study import StudyIndex
from ..support.errors import UserError
from ..support.sources import Source, read_code

# Files on this machine, by their paths from the folder in which an export is unzipped.
Files = dict[Path, Path]


def data_paths(study: StudyIndex) -> dict[str, str]:
    """For each path of the user's data, the one from the working folder that the export has."""
    paths = {absolute(job.config.data.path) for job in study.jobs if job.config.data.path}
    outside = [path.parent for path in paths if not path.is_relative_to(Path.cwd())]
    common = os.path.commonpath(outside) if outside else ""
    return {
        str(path): str(path.relative_to(Path.cwd() if path.is_relative_to(Path.cwd()) else common))
        for path in sorted(paths, reverse=True)  # so that a folder comes after what lies in it
    }


def code_names(study: StudyIndex) -> list[str]:
    """The dotted names of the user's modules, classes and functions that the runs import."""
    return sorted({name for job in study.jobs for name in _own_code(job)})


def code_files(study: StudyIndex) -> Files:
    """The local modules behind `code_names`, with all the local modules that they import."""
    for name in code_names(study):
        code = read_code(name)
        if not code.sources and not code.versions:
            raise UserError(
                f"--with-code cannot find {name}. Export from the folder that has your code."
            )
    return {_module_path(each): Path(each.path) for each in _sources(study).values()}


def data_files(study: StudyIndex, paths: Mapping[str, str]) -> Files:
    """The files at `paths`, and those in the working folder that the code reads by name."""
    files: Files = {}
    for text, portable in paths.items():
        if not (path := Path(text)).exists():
            raise UserError(f"--with-data cannot find {path}. Restore it, or leave the option out.")
        files |= {portable / each.relative_to(path): each for each in _files_at(path)}
    for source in _sources(study).values():
        for name, _ in source.inputs:
            for file in (absolute(Path(source.path).parent / name), absolute(name)):
                if file.is_file() and file.is_relative_to(Path.cwd()):
                    files[file.relative_to(Path.cwd())] = file
    return files


def changed_since_training(study: StudyIndex) -> list[str]:
    """A sentence on the runs that today's data and code would not train again, if there are any."""
    from ..data import loading  # these import torch
    from ..jobs.identity import run_id, source_id
    from ..support import importing

    def has_changed(job: Job) -> bool:
        try:
            return run_id(job.config) != source_id(job.id)
        except UserError:  # what is not to be sent need not be here
            return False

    loading.refresh()
    importing.refresh()
    runs = zip(study.runs, study.titles.values(), strict=True)
    titles = [title for run, title in runs if run.jobs[0].versions and has_changed(run.jobs[0])]
    sentence = f"Trained on earlier data or code, so not to be extended: {listed(titles, 3)}."
    return [sentence] if titles else []


def _own_code(job: Job) -> Iterator[str]:
    config = job.config
    if isinstance(config, RecordedConfig):
        return
    targets = [v for key, v in training_settings(config).items() if key.endswith("._target_")]
    plugins = [PluginMeasure.parse(entry).module for entry in config.plugins]
    dotted = [
        name
        for name in (*targets, config.train.loss, *config.train.augment)
        if name and "." in name
    ]
    others = ("gapscope.", "torch.", "__main__")
    yield from (name for name in (*dotted, *plugins) if not name.startswith(others))


def _sources(study: StudyIndex) -> dict[str, Source]:
    return read_code(*code_names(study)).sources


def _module_path(source: Source) -> Path:
    """Where the module is found from a working folder, wherever it lies now."""
    return Path(*filter(None, source.package.split(".")), Path(source.path).name)


def _files_at(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for each in sorted(path.iterdir()):
            yield from _files_at(each)
    elif path.is_file():
        yield path
