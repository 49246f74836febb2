"""The weights of a user's loop at the points of `probes.along_training`."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from ..builders.setup import Setup
from ..engine.stack import Stack
from ..engine.state import State
from ..probes.along_training import StepWeights, steps_of
from ..probes.base import Probe
from ..store.layout import RunFolder
from ..store.tensors import read_tensors, write_tensors
from ..support.errors import UserError


class LoopWeights(Probe):
    """Writes them into a temporary folder, since a loop's own is named after its final weights."""

    name = StepWeights.name

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.steps = set(steps_of(setup)[1:-1])
        self._folder: RunFolder | None = None

    def settings(self) -> dict[str, Any]:
        return {"steps": sorted(self.steps)}

    def reads_weights_before(self, step: int) -> bool:
        return step in self.steps

    def before_step(self, stack: Stack, lr: float) -> None:
        if stack.step not in self.steps:
            return
        if self._folder is None:
            Path(store := self.setup.config.store).mkdir(parents=True, exist_ok=True)
            self._folder = RunFolder(Path(tempfile.mkdtemp(prefix=".tmp", dir=store)))
            self._remove = weakref.finalize(self, shutil.rmtree, self._folder.path, True)
        tensors = State(stack.weights, stack.buffers).flat()
        write_tensors(self._folder.weights_at(stack.step), tensors)

    def move_to(self, folder: RunFolder) -> None:
        """A file names its place in the store, so each is written anew."""
        if self._folder is None:
            return
        for step in self.steps:
            if (path := self._folder.weights_at(step)).exists():
                write_tensors(folder.weights_at(step), read_tensors(path))
                path.unlink()
        self._remove()


def loop_weights(setup: Setup) -> list[Probe]:
    """The probe, if the loop asks for curves."""
    if setup.config.probes.along_training is None:
        return []
    if not setup.facts.steps:
        raise UserError(
            "probes.along_training needs to watch training. Give the Recorder the optimizer and "
            "epochs before the loop starts, or remove the key. If the loop's length is not known, "
            "give its most epochs, and add probes.along_spacing=log."
        )
    return [LoopWeights(setup)]
