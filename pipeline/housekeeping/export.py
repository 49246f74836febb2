"""`gapscope export`: a study and its records as one zip file, whose folder works anywhere.

The study is first put together in a temporary folder, from links to its records' files and an
index without this machine's paths. Its tables and page are written there, so they have none either.
"""

import json
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import yaml

from ...analysis.wording import counted, listed
from ..config.schema import RecordedConfig, absolute
from ..reporting.read import with_versions
from ..reporting.write import report
from ..store.guards import check_records
from ..store.job import Job
from ..store.layout import RunFolder, StoreFolder, StudyFolder
from ..store.registry import Registry
from ..store.status_file import JobState, StatusFile, read_status, write_status
from ..store.study import EXTEND, JOIN, REMOVE, StudyIndex, open_study, write_study
from ..support.errors import UserError
from ..support.files import copy_contents, digest, read_json, read_versioned, replacing
from . import own_files
from .disk import size_in_words

# Files that are compressed already, or are floats that would hardly shrink.
_DENSE = (".safetensors", ".parquet", ".png", ".pdf")
# The overrides that say where and on what the sender's jobs ran.
_LOCAL_KEYS = ("out", "store", "data.root", "launcher", "site")
_README = """This is a study of gapscope, with its records in runs/. Open report.html to read it.
From the folder above it:

    gapscope report {name}
    gapscope extend {name} 'measures=[norms]'
    python -c 'from gapscope.pipeline import load; print(load({text}).summary)'
"""


@dataclass(frozen=True)
class Carried:
    """What an export has besides the results. The user's files leave only if asked to."""

    weights: bool = True
    code: bool = False
    data: bool = False


def export_study(out: str, target: str, carried: Carried) -> list[str]:
    """Write the zip file `target`. Returns sentences on what it holds, and on what it lacks."""
    path = Path(target).expanduser()
    if path.suffix.lower() != ".zip" or path.is_dir():
        raise UserError(f"{target} is not the name of a zip file. Give one such as study.zip.")
    study = with_versions(open_study(out))
    check_records(study)
    name, paths = study.folder.path.resolve().name, own_files.data_paths(study)
    own = own_files.code_files(study) if carried.code else {}
    own |= own_files.data_files(study, paths) if carried.data else {}
    with tempfile.TemporaryDirectory() as temporary:
        staged = StudyFolder(Path(temporary).resolve() / name)
        _link_records(study, staged, paths, carried.weights)
        write_study(_portable(study, staged, paths))
        _copy_figures(study.folder, staged)
        incomplete = report(staged.path).incomplete
        notes = _not_carried(study, paths, carried)
        if own:
            beside = listed(sorted({each.parts[0] for each in own}), 20)
            notes[:0] = f"Beside the folder: {beside}.", *own_files.changed_since_training(study)
        if incomplete:
            notes.append(f"Failed or unfinished: {counted(len(incomplete), 'run')}.")
        readme = _README.format(name=shlex.quote(name), text=json.dumps(name))
        _write_zip(path, staged, "\n".join([readme, *notes, ""]), own)
    size = size_in_words(path.stat().st_size)
    return [
        f"Wrote {path} ({size}): the folder {name}, with {counted(len(study.runs), 'run')}.",
        *notes,
    ]


def _without_paths(text: str, paths: Mapping[str, str]) -> str:
    for path, portable in {**paths, f"{Path.cwd()}/": "", f"{Path.home()}/": "~/"}.items():
        text = text if path == "//" else text.replace(path, portable)
    return text


def _link_records(
    study: StudyIndex, staged: StudyFolder, paths: Mapping[str, str], weights: bool
) -> None:
    """Logs, locks and checkpoints stay behind. Of a failure, only the reason goes along."""
    staged.own_store.mkdir(parents=True)
    for folder in study.record_folders():
        source, target = RunFolder(folder), RunFolder(staged.own_store / folder.name)
        # A manifest of release 0.2.0 leaves the seeds' progress to the final weights' file.
        has_progress = source.manifest.exists() and "progress" in read_versioned(source.manifest)
        left_out = (
            set()
            if weights
            else {*source.weights()} - ({source.final} if not has_progress else set())
        )
        for path in source.results():
            link = target.path / path.relative_to(folder)
            if path not in left_out and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                if path == source.config:
                    link.write_text(_portable_config(path, paths), encoding="utf-8")
                else:
                    try:
                        link.symlink_to(path.resolve())
                    except OSError:  # the temporary folder's mount has no links
                        copy_contents(path, link)
        if (status := read_status(source)).failures:
            local = {str(folder.parent): staged.own_store.name, **paths}
            failures = [
                replace(f, reason=_without_paths(f.reason, local), traceback="")
                for f in status.failures
            ]
            write_status(target, StatusFile(JobState.FAILED, failures=failures))


def _portable_config(path: Path, paths: Mapping[str, str]) -> str:
    """A record's `config.yaml`, which is only for a reader."""
    values = yaml.safe_load(path.read_text(encoding="utf-8"))
    if data_path := values["data"].get("path"):  # another study may have read a copy of the file
        values["data"]["path"] = paths.get(data_path, Path(data_path).name)
    values["data"]["root"] = None
    return yaml.safe_dump(values, sort_keys=False)


def _portable(study: StudyIndex, staged: StudyFolder, paths: Mapping[str, str]) -> StudyIndex:
    commands = {each: _portable_command(each, staged, paths) for each in study.commands}
    marks = {digest(old): digest(new) for old, new in commands.items()}

    def portable(job: Job) -> Job:
        config = job.config
        path = config.data.path and paths[str(absolute(config.data.path))]
        config = replace(
            config,
            data=replace(config.data, path=path, root=None),
            stand_in={name: path or other for name, other in config.stand_in.items()},
            store=str(staged.own_store),
        )
        return replace(job, config=config, commands=[marks.get(m, m) for m in job.commands])

    jobs = list(map(portable, study.jobs))
    # Each command now names this study, so none is needed to join studies.
    kept = (commands[each] for each in study.commands if not each.startswith(JOIN))
    return StudyIndex(staged, jobs, [each for each, _ in groupby(kept)], study.analysis)


def _portable_command(command: str, staged: StudyFolder, paths: Mapping[str, str]) -> str:
    """The command that asks the unzipped study for the same runs, from the folder above it."""
    if command.startswith("#"):
        return command
    words, name = shlex.split(command), staged.path.name
    if command.startswith((EXTEND, REMOVE)):
        words[2:3] = [name]
    if "--config-dir" in words:
        place = words.index("--config-dir") + 1
        words[place] = Path(words[place]).name if Path(words[place]).is_absolute() else words[place]
    keys = [word.partition("=")[0].lstrip("+") if "=" in word else "" for word in words]
    is_local = [key in _LOCAL_KEYS or key.startswith("launcher.") for key in keys]
    kept = [_without_paths(w, paths) for w, local in zip(words, is_local, strict=True) if not local]
    if words[1:2] == ["run"]:
        kept += [f"out={name}", f"store={name}/{staged.own_store.name}"]
    return shlex.join(kept)


def _copy_figures(folder: StudyFolder, staged: StudyFolder) -> None:
    """With the cache's stamp, so that a figure which has not changed is not drawn again."""
    if folder.figures.is_dir() and folder.report_stamp.exists():
        copy_contents(folder.figures, staged.figures)
        copy_contents(folder.report_stamp, staged.report_stamp)


def _not_carried(study: StudyIndex, paths: Mapping[str, str], carried: Carried) -> list[str]:
    needs = "`gapscope extend` and `load(...).model` need"
    sentences = []
    if paths and not carried.data:
        files = listed(sorted(paths.values()))
        sentences.append(
            f"The data is not included (--with-data). {needs} {files} in the working folder."
        )
    if (code := own_files.code_names(study)) and not carried.code:
        sentences.append(
            f"The code is not included (--with-code). {needs} to import {listed(code)}."
        )
    if any(isinstance(job.config, RecordedConfig) for job in study.jobs):
        sentences.append("The loops that a Recorder watched, and their data, are not included.")
    if not carried.weights:
        sentences.append("The weights are left out: a new measure trains its runs again.")
    return sentences


def _write_zip(target: Path, staged: StudyFolder, readme: str, own: own_files.Files) -> None:
    """Each file is streamed into the archive, so none has to fit in memory."""
    root, store = staged.path.parent, StoreFolder(staged.own_store)
    index = read_json(staged.index)
    for run in index["runs"]:
        del run["store"]  # the absolute path
    # Only this study can know the new store's records, so `gc` may delete those that it drops.
    Registry(store, tracked={record.path.name for record in store.records()}).write()
    page = staged.report.read_text(encoding="utf-8").replace(f"{root}/", "")
    texts = {staged.index: json.dumps(index, indent=1) + "\n", staged.report: page}
    texts[staged.path / "README.txt"] = readme
    files = [staged.reported, staged.report_stamp, store.registry]
    for folder in (staged.tables, staged.figures, *(record.path for record in store.records())):
        files += sorted(folder.rglob("*"))
    with (
        replacing(target) as temporary,
        ZipFile(temporary, "w", ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for path, text in texts.items():
            path.write_text(text, encoding="utf-8")
        results = {path.relative_to(root): path for path in (*texts, *files) if path.is_file()}
        for name, path in (own | results).items():
            archive.write(path, name, ZIP_STORED if path.suffix in _DENSE else None)
