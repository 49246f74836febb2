"""The checks that keep a command from destroying a user's files or a study's results."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...analysis.wording import counted, listed
from ..support.errors import UserError
from ..support.files import DamagedFile
from .job import Job
from .layout import StudyFolder
from .reported import Loss
from .study import StudyIndex, check_unclaimed, open_study

_MOST_FILES = 3


class RecordsLost(UserError):
    """The records hold less than the study's saved tables do."""

    exit_status = 1


def check_folder(key: str, value: str | Path) -> None:
    """Raise an error unless the `value` of `out` or `store` is a folder, or can become one."""
    if not str(value).strip():
        raise UserError(f"{key} is empty. Name a folder, as in {key}=outputs/mine.")
    path = Path(value).expanduser()
    nearest = next(each for each in (path, *path.parents) if each.exists() or each.is_symlink())
    if not nearest.is_dir():
        raise UserError(f"{key}={value} cannot be used: {nearest} is not a folder. Name a folder.")


def check_out(out: str | Path) -> None:
    """Raise an error unless `out` is a study, or can become one without the loss of a file."""
    check_folder("out", out)
    folder = StudyFolder(Path(out).expanduser())
    check_unclaimed(folder)
    if folder.index.exists():
        open_study(folder.path)


def check_records(study: StudyIndex, known: Iterable[DamagedFile] = ()) -> None:
    """Raise `RecordsLost` if a report would now have less than the last one, or has no store."""
    if losses := _losses(study, study.jobs, list(known)):
        raise RecordsLost(_explain(study, losses, "Its tables and figures were left as they are."))
    if not any(Path(job.config.store).is_dir() for job in study.jobs):
        raise RecordsLost(
            f"The study {study.folder.path} has no store, so nothing was changed. "
            + _remedies(study, study.jobs)
        )


def check_addition(out: Path, jobs: Sequence[Job], command: str) -> None:
    """Raise an error if running `jobs` in the study `out` could only end in a loss.

    A command that computes lost records again may always run, even if others remain lost: a study
    of several commands is mended by repeating them one after another.
    """
    check_out(out)
    folder = StudyFolder(out)
    for path in {Path(job.config.data.path) for job in jobs if job.config.data.path}:
        _check_data_is_safe(path.resolve(), folder, Path(jobs[0].config.store))
    if not folder.index.exists():
        return
    before = open_study(out, hints=[job.config.store for job in jobs])
    after = before.with_command(command, jobs, replaces_earlier=True)
    asked = {job.key: job for job in jobs}
    staying = {job.key for job in after.jobs if not job.successors}
    dropped = _losses(before, [job for job in before.jobs if job.key not in staying])
    losses = _losses(before, after.jobs)
    left = [loss for loss in losses if not _mends(asked.get(loss.job.key), loss)]
    mending = len(left) < len(losses) and _losses(before, before.jobs)
    if dropped or (left and not mending):
        outcome = "Nothing was trained or changed. Another out= starts a new study."
        raise RecordsLost(_explain(before, dropped or left, outcome))


def _check_data_is_safe(data: Path, folder: StudyFolder, store: Path) -> None:
    """Raise an error if the command would write over its own data, or into a folder of images."""
    is_table = data.parent == folder.tables.resolve() and data.name in folder.TABLES
    is_figure = data.parent == folder.figures.resolve() and data.with_suffix(".pdf").exists()
    if is_table or is_figure:
        raise UserError(
            f"The report would replace {data}, the data of these runs. Train on a copy of it, or "
            "name another folder with out=."
        )
    for key, path in (("out", folder.path), ("store", store)):
        if path.resolve().is_relative_to(data):
            raise UserError(
                f"{key}={path} lies in {data}, so its files would be read as data. Name a folder "
                f"outside it with {key}=."
            )


def _losses(
    study: StudyIndex, jobs: Sequence[Job], known: Sequence[DamagedFile] = ()
) -> list[Loss]:
    return [loss for job in jobs for loss in study.reported.losses(job, known)]


def _mends(asked: Job | None, loss: Loss) -> bool:
    """Whether the job that a command asks for computes the lost file again."""
    if asked is None:
        return False
    probes = (name for name in loss.job.probes if loss.job.output(name) == loss.path)
    return all(name in asked.probes for name in probes)


def _explain(study: StudyIndex, losses: Sequence[Loss], outcome: str) -> str:
    jobs = list({loss.job.id: loss.job for loss in losses}.values())
    files = list(dict.fromkeys(map(str, losses)))
    if len(files) > _MOST_FILES:
        files[_MOST_FILES:] = [f"The same holds for {len(files) - _MOST_FILES} more."]
    return " ".join(
        [
            f"The study {study.folder.path} has results of {counted(len(jobs), 'run')} whose "
            f"records are missing or damaged. {outcome}",
            *files,
            _remedies(study, jobs),
            "`gapscope.pipeline.load` still reads the saved tables. To give those results up, "
            f"move {study.folder.tables} away.",
        ]
    )


def _remedies(study: StudyIndex, jobs: Sequence[Job]) -> str:
    places = dict.fromkeys([*(job.config.store for job in jobs), *map(str, study.searched)])
    report = shlex.join(["gapscope", "report", str(study.folder.path), "store=PATH"])
    commands = [f"`{each}`" for each in study.commands_of(jobs) if not each.startswith("#")]
    again = listed(commands, 3) if commands else "the loops that recorded them"
    return (
        f"Records were looked for in {listed(list(places))}. If the store is elsewhere, name it: "
        f"`{report}`. To compute them again, repeat {again}, with this study as out."
    )
