"""One course of a run, with its probes and its checkpoint."""

import logging
import time

from .engine.course import Control, Course
from .engine.loop import Loop
from .engine.network import Tensors
from .engine.state import State
from .engine.workers import Workers
from .planning import probe_key
from .probes.base import Probe
from .probes.guard import Guard
from .record_writing import device_name, write_probe
from .run_setup import Setup
from .store.arrays import read_about
from .store.files import DamagedFile
from .store.layout import RunFolder
from .store.tensors import read_tensors, write_tensors

log = logging.getLogger("gapscope")


class Stage:
    def __init__(
        self, folder: RunFolder, setup: Setup, course: Course, state: State, probes: list[Probe]
    ) -> None:
        self.folder, self.setup, self.course = folder, setup, course
        self.state, self.guards = state, list(map(Guard, probes))
        self.checkpoint = folder.checkpoint(course.name)
        self.seconds = 0.0

    def run(self, control: Control) -> None:
        setup, course = self.setup, self.course
        for guard in self.guards:
            guard.start()
        resumed = self._resume()
        names = ", ".join(guard.probe.name for guard in self.guards)
        log.info(
            "%s %s, with probes: %s", "Resuming" if resumed else "Starting", course.name, names
        )
        self.started = time.perf_counter() - self.seconds
        seeds = setup.config.seed_numbers
        with Workers(setup.network, len(seeds), course.batch_size, setup.device) as workers:
            loop = Loop(
                course, self.state, seeds, setup.samples, self.guards, workers, control, self._save
            )
            if course is setup.training and not resumed:
                loop.set_loss_limits()
            loop.run()
        self.seconds = time.perf_counter() - self.started
        log.info("Finished %s in %.3f s", course.name, self.seconds)

    def write_outputs(self, note: str | None = None, keep_checkpoint: bool = False) -> None:
        about = {"device": device_name(self.setup.device), "course": self.course.name}
        about |= {"note": note} if note else {}
        for guard in self.guards:
            write_probe(self.folder, guard, self.state.progress["closed"], self.seconds, about)
            guard.probe.arrays.clear()
            guard.probe.scratch.clear()
        if not keep_checkpoint:
            self.checkpoint.unlink(missing_ok=True)

    def _probe_tensors(self) -> Tensors:
        return {
            f"{probe_key(probe)}.{kind}.{name}": value
            for probe in (guard.probe for guard in self.guards if guard.active)
            for kind, tensors in (("arrays", probe.arrays), ("scratch", probe.scratch))
            for name, value in tensors.items()
        }

    def _save(self) -> None:
        about = {
            "seconds": time.perf_counter() - self.started,
            "steps": self.course.steps,
            "probes": [probe_key(guard.probe) for guard in self.guards],
            "ended": {
                probe_key(g.probe): [g.obstacle, g.failure] for g in self.guards if not g.active
            },
        }
        write_tensors(self.checkpoint, self.state.flat() | self._probe_tensors(), about)

    def _resume(self) -> bool:
        if not self.checkpoint.exists():
            return False
        try:
            saved, about = read_tensors(self.checkpoint), read_about(self.checkpoint)
        except DamagedFile:
            log.warning("The checkpoint %s is damaged, so its work is repeated", self.checkpoint)
            return False
        # A probe that failed before the pause stays failed, or no run with one would ever resume.
        ended = about.get("ended", {})
        wanted = {k: v for k, v in self._probe_tensors().items() if not k.startswith(tuple(ended))}
        if not wanted.keys() <= saved.keys() or about["steps"] != self.course.steps:
            log.info("The checkpoint lacks a probe that is now asked for, so its work is repeated")
            return False
        for guard in self.guards:
            if (key := probe_key(guard.probe)) in ended:
                guard.obstacle, guard.failure = ended[key]
        self.state.restore(saved)
        for name, value in wanted.items():
            value.copy_(saved[name])
        self.seconds = about["seconds"]
        return True
