"""Seeing that a command has nothing left to do, without planning it, which needs torch.

A command that ends with all its runs done notes a hash of what its plan rested on: its configs,
its data's files, gapscope's source, the installed packages, the study's index and its records. If
a repeat finds the same hash, it would make the same plan and find all of it done.

A command with code of the user's is always planned. Only running that code shows what it builds.
"""

import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..config.compose import Sweep
from ..config.schema import Config, absolute, augmentation_function
from ..data.loading import state_of_data
from ..jobs.destination import study_folder
from ..store.job import Job
from ..store.layout import StudyFolder
from ..support.errors import UserError
from ..support.files import DamagedFile, digest, read_json, reading, state_of, write_json
from ..support.states import files_under, state_of_files, state_of_source


class Repeat:
    """Make it before planning: a file that changes meanwhile then spoils the note."""

    def __init__(self, sweep: Sweep, command: str) -> None:
        self.folder = StudyFolder(study_folder(sweep))
        self._inputs = _inputs(sweep.configs, command)
        self._index: list[int] | None = None

    def is_finished(self) -> bool:
        if self._inputs is not None:
            with suppress(DamagedFile), reading(path := self.folder.finished):
                note = read_json(path)
                return bool(note["key"] == self._key(state_of(self.folder.index), note["records"]))
        return False

    def note_index(self) -> None:
        """Call it once the command is in the study's index, which others may then change."""
        self._index = state_of(self.folder.index)

    def note_finished(self, jobs: Sequence[Job]) -> None:
        if self._inputs is not None:
            records = sorted({str(job.folder.path) for job in jobs})
            key = self._key(self._index, records)
            if all(job.is_done() for job in jobs):
                write_json(self.folder.finished, {"key": key, "records": records}, durable=False)

    def _key(self, index: list[int] | None, records: list[str]) -> str:
        files = state_of_files(path for record in records for path in files_under(record))
        return digest([self._inputs, str(self.folder.path.resolve()), index, files], 32)


def _inputs(configs: Sequence[Config], command: str) -> str | None:
    """A hash of all that a plan reads outside the study and the store, if that is known."""
    launcher = configs[0].launcher
    # A script that has loaded torch would gain little, and may have changed gapscope in memory.
    if "torch" in sys.modules or launcher.name != "local" or launcher.dry_run:
        return None
    if any(map(_has_user_code, configs)):
        return None
    sources = {(each.data.name, each.data.path, each.data.root): each.data for each in configs}
    try:
        data = [state_of_data(source) for source in sources.values()]
    except (UserError, OSError, ValueError):  # planning says what is wrong
        return None
    # Installing or removing a package changes the times of its folder.
    code = state_of_source(), state_of(Path(sysconfig.get_path("purelib")))
    places = str(Path.cwd()), str(absolute(configs[0].store))
    return digest([command, repr(configs), places, data, code], 32)


def _has_user_code(config: Config) -> bool:
    target = str(config.model.get("_target_"))
    return bool(
        config.model.get("name") == "custom"
        or not target.startswith("gapscope.models.")
        or "." in config.train.loss
        or augmentation_function(config)
        or config.data._target_
        or config.optimizer._target_
        or config.plugins
    )
