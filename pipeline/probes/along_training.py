"""`probes.along_training`: any probe of one set of weights, taken at several points of training.

Training only writes the weights of each point to a file. Afterwards the probes read these files one
at a time, just as they read the final weights. So memory does not grow with the points, and a probe
that is added later needs no replay.
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...analysis.record import SHARED, Outcome, at_step
from ..builders.setup import Setup
from ..config.measures import ALONG_SUFFIX
from ..engine.loop import TRAINING, Control, PassFailed, Phase
from ..engine.network import Tensors
from ..engine.state import State
from ..store.arrays import read_about, read_arrays, read_shapes, verify
from ..store.layout import RunFolder
from ..store.tensors import LazyTensors, read_tensors, write_tensors
from ..support.errors import UserError
from ..support.files import DamagedFile, digest
from .base import ArraySpec, FinalProbe, Probe, spaced_steps, text_array
from .driver import ProbeSet
from .gap import Gap

log = logging.getLogger("gapscope")

PHASE = "along training"
# Takes some probes through a phase that starts from a state.
RunPhase = Callable[[Phase, State, ProbeSet, Control], None]


def steps_of(setup: Setup) -> list[int]:
    """The steps of the points, from 0 to the last, or none if the run asks for no curves."""
    probes, facts = setup.config.probes, setup.facts
    if probes.along_training is None:
        return []
    # Under a stopping rule the last step is a mere cap, and training may end far below it.
    auto = "linear" if facts.stop_loss is None else "log"
    spacing = auto if probes.along_spacing == "auto" else probes.along_spacing
    return spaced_steps(facts.steps, probes.along_training, None if spacing == "log" else 1)


def along_training(probes: Sequence[Probe]) -> list["AlongTraining"]:
    """A probe along training for the gap, and for each of `probes` that reads the final weights."""
    return [
        along_probe(probe.name + ALONG_SUFFIX, type(probe))(probe.setup)
        for probe in probes
        if isinstance(probe, FinalProbe | Gap) and probe.setup.config.probes.along_training
    ]


def along_probe(name: str, inner: type[Probe]) -> type["AlongTraining"]:
    """The class that takes `inner` along training."""
    inner = _GapAtPoint if inner is Gap else inner
    return type("AlongTraining", (AlongTraining,), {"name": name, "inner_class": inner})


class StepWeights(Probe):
    """Writes the weights and buffers of all seeds at each point between the first and the last.

    A seed that has stopped is there with its last weights. Its own output holds only the steps,
    and the note of a replay that drifted.
    """

    name = "step_weights"
    reads_weights = False

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        super().__init__(setup)
        self.folder, self.steps = folder, steps_of(setup)[1:-1]

    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"steps": torch.tensor(self.steps, dtype=torch.int64)}

    def sync_steps(self) -> list[int]:
        return self.steps

    def on_sync(self, state: State, step: int) -> None:
        write_tensors(self.folder.weights_at(step), State(state.weights, state.buffers).flat())

    def lacks_files(self, check: bool = False) -> bool:
        """Whether training must run to write some. With `check`, a damaged one counts as absent."""
        if not self.folder.final.exists():
            return bool(self.steps)
        try:
            paused = self.folder.checkpoint(TRAINING)
            if paused.exists() and self.key in read_about(paused)["probes"]:
                return True  # only its end shows whether the replay has drifted
            last = read_arrays(self.folder.final, "progress.")["step"].max()
            for path in (self.folder.weights_at(step) for step in self.steps if step < last):
                if not path.exists():
                    return True
                if check:
                    verify(path)
        except DamagedFile as error:
            log.warning("%s is damaged, so its work is repeated", error.path)
            return True
        return False


class _GapAtPoint(Gap):
    """The gap's probe for one set of weights. Its arrays have one point."""

    _blank: Tensors | None = None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.steps = [0]

    def settings(self) -> dict[str, Any]:
        return {}

    def start(self) -> None:
        """Hashing the examples takes longer than measuring a small net, so it is done once."""
        if self._blank is None:
            super().start()
            self._blank = dict(self.arrays)
        self.arrays = {name: value.clone() for name, value in self._blank.items()}


class AlongTraining(Probe):
    """`inner`, at each of `shared.steps` but the last, where its own output gives the final value.

    The array NAME of a point is stored as `STEP.NAME`, or as `shared.STEP.NAME`. `STEP.obstacle`
    says in UTF-8 why `inner` does not apply to the weights of that step, if it does not.
    """

    inner_class: ClassVar[type[Probe]]
    # These arrays, which stay on disk. `measure_points` sets it.
    points: Mapping[str, Tensor]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.inner, self.steps = self.inner_class(setup), steps_of(setup)

    def settings(self) -> dict[str, Any]:
        return {"probe": self.inner.key, "steps": self.steps}

    def phase(self) -> Phase:
        inner = self.inner.phase()
        batch = self.setup.training.batch_size
        return Phase(PHASE, 0, batch, largest_stack=inner.largest_stack if inner else None)

    def obstacle(self) -> str | None:
        return self.inner.obstacle()

    def size(self) -> int:
        """The bytes of one point, which are all that it holds in memory."""
        return self.inner.size()

    def output(self) -> Mapping[str, Tensor]:
        return self.points

    def at_point(self, step: int) -> Probe:
        """`inner`, ready to measure the weights of this step."""
        if not isinstance(self.inner, FinalProbe):
            return self.inner
        probe = type(self.inner)(self.setup)  # a new one, which has cached nothing
        probe.stored_as = self.key, at_step("", step)
        return probe


def disk_bytes(probes: Sequence[Probe], saved: Collection[int] = ()) -> int:
    """What the points add to a record that has the weights of the steps `saved`.

    An output is there twice while it is put together.
    """
    curves = [probe for probe in probes if isinstance(probe, AlongTraining)]
    if not curves:
        return 0
    setup, points = curves[0].setup, len(curves[0].steps)
    model = sum(value.nbytes for group in setup.template for value in group.values())
    outputs = sum(curve.size() for curve in curves)
    return (
        len(set(curves[0].steps[1:-1]).difference(saved)) * model * setup.config.seeds
        + 2 * points * outputs
    )


def measure_points(folder: RunFolder, curves: ProbeSet, run: RunPhase, control: Control) -> None:
    """Take the `AlongTraining` probes in `curves` through their points, and write their outputs.

    Each finished point is a checkpoint of its own, so a pause loses none.
    """
    curves.start()
    setup, final = curves.probes[0].setup, State.from_flat(read_tensors(folder.final))
    steps, last = steps_of(setup)[:-1], int(final.step.max())
    # All points after the last update have the final weights, so the first stands for the others.
    after = next((step for step in steps if step >= last), None)
    sources = {step: step if after is None else min(step, after) for step in steps}
    seconds = 0.0
    for place, step in enumerate(dict.fromkeys(sources.values())):
        due = [c for c in _active(curves) if not _is_measured(folder, c, step)]
        if due:
            point = _Progress(control, place, len(steps))
            seconds += _measure_point(folder, curves, due, step, final, run, point)
    files = [folder.final, *folder.probe("").parent.glob(f"{StepWeights.name}-*")]
    if note := next(filter(None, (read_about(file).get("note") for file in files)), ""):
        curves.notes.update(dict.fromkeys(curves.names, note))
    for curve in _active(curves):
        curve.points = _joined_points(folder, curve, sources)
    curves.write(folder, final.outcome != Outcome.DIVERGED, seconds)
    for curve in _active(curves):
        for step in steps:
            _point_file(folder, curve, step).unlink(missing_ok=True)


def _active(curves: ProbeSet) -> list[AlongTraining]:
    return [probe for probe in curves.active if isinstance(probe, AlongTraining)]


def _measure_point(
    folder: RunFolder,
    curves: ProbeSet,
    due: list[AlongTraining],
    step: int,
    final: State,
    run: RunPhase,
    control: Control,
) -> float:
    """Returns the seconds that it took. A probe that fails here ends in `curves`."""
    phases = [curve.phase() for curve in due]
    largest = min(filter(None, (phase.largest_stack for phase in phases)), default=None)
    phase = replace(phases[0], name=f"{PHASE}, step {step}", largest_stack=largest)
    probes = ProbeSet([curve.at_point(step) for curve in due], step=step)
    started = time.perf_counter()
    try:
        state = _state_at(folder, step, final, due[0].setup)
        run(phase, state, probes, control)
    except (PassFailed, _WeightsGone, DamagedFile) as error:
        curves.end(error)
        return 0.0
    for curve, probe in zip(due, probes.probes, strict=True):
        if failure := probes.failures.get(probe.name):
            curves.failures[curve.name] = failure
            continue
        obstacle = text_array([probes.obstacles.get(probe.name, "")] * len(state.step))
        arrays = probe.arrays | {"measured": state.progress["closed"], "obstacle": obstacle}
        write_tensors(_point_file(folder, curve, step), arrays, {"probes": [curve.key]})
    folder.checkpoint(phase.label).unlink(missing_ok=True)
    return time.perf_counter() - started


class _WeightsGone(UserError):
    pass


def _state_at(folder: RunFolder, step: int, final: State, setup: Setup) -> State:
    """A copy of the weights of a step, in which the seeds that diverged later take no part."""
    path = folder.weights_file(step, int(final.step.max()))
    if not path.exists():
        raise _WeightsGone(f"The weights of step {step} were not saved. Train the run again.")
    saved = State.from_flat(read_tensors(path))
    weights = {name: setup.allocator.keep(saved.weights[name]) for name in setup.traits.shapes}
    buffers = {name: setup.allocator.keep(value) for name, value in saved.buffers.items()}
    state = State.at_start(weights, buffers, {})
    state.outcome[final.outcome == Outcome.DIVERGED] = Outcome.DIVERGED
    return state


@dataclass(frozen=True)
class _Progress:
    """The `Control` of one point, which reports its progress as a part of all `points`."""

    control: Control
    place: int
    points: int

    def pausing(self) -> bool:
        return self.control.pausing()

    def paused(self) -> None:
        self.control.paused()

    def progress(self, phase: str, fraction: float) -> None:
        self.control.progress(PHASE, self.place / self.points)


def _point_file(folder: RunFolder, curve: AlongTraining, step: int) -> Path:
    return folder.checkpoint(f"{digest(curve.key)} {step}")


def _is_measured(folder: RunFolder, curve: AlongTraining, step: int) -> bool:
    try:
        verify(_point_file(folder, curve, step))
    except DamagedFile:
        return False
    return True


def _joined_points(folder: RunFolder, curve: AlongTraining, sources: dict[int, int]) -> LazyTensors:
    """A probe's output, read from the files of its points with one of them open at a time.

    `sources` maps each step to the step whose file holds its arrays.
    """
    read = lru_cache(1)(lambda step: read_tensors(_point_file(folder, curve, step)))
    places = {
        at_step(name, step): (source, name)
        for step, source in sources.items()
        for name in read_shapes(_point_file(folder, curve, source))
    }
    steps = {f"{SHARED}steps": torch.tensor(curve.steps)}

    def array(name: str) -> Tensor:
        return steps[name] if name in steps else read(places[name][0])[places[name][1]]

    return LazyTensors(steps | places, array)
