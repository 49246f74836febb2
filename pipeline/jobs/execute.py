"""Completing one job: training if it has no record, then each probe whose output is missing.

Probes that watch training run with it, or with a replay of it. The others start from a copy of the
recorded final state, or train a twin, in phases of their own. Each phase can be paused and resumed.
"""

import logging
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import yaml

from ...analysis.record import Outcome
from ..builders.fingerprints import STRUCTURE
from ..builders.setup import Setup, Surveys, choose_device
from ..config.schema import TRAINING_KEYS
from ..engine.device import device_name
from ..engine.hardware import MemoryPlan, keep_freed_memory, numerics, stack_size
from ..engine.loop import TRAINING, Control, Loop, PassFailed, Phase
from ..engine.optimizers import moments_of
from ..engine.state import State
from ..engine.threads import Workers
from ..probes import probe_class
from ..probes.along_training import AlongTraining, StepWeights, measure_points
from ..probes.base import Probe, TwinProbe
from ..probes.driver import ProbeSet, raise_failures
from ..store.arrays import read_about
from ..store.job import Job
from ..store.layout import RunFolder
from ..store.record import mismatch, progress_entry, read_fingerprints, write_fingerprints
from ..store.tensors import read_tensors, write_tensors
from ..support.default_device import cpu_by_default
from ..support.errors import UserError
from ..support.files import FORMAT, DamagedFile, replacing, write_json
from .identity import has_recorded_loss, run_id, source_id
from .memory import within_memory
from .path import describe_device, describe_path

log = logging.getLogger("gapscope")

_DRIFTED = (
    "Measured on a replay of training that ended at other weights than the recorded run "
    "(another device or rounding, or code of your own that reads something that changed)."
)


class Unattended:
    """The `Control` of a run that nobody pauses or watches."""

    def pausing(self) -> bool:
        return False

    def paused(self) -> None: ...

    def progress(self, phase: str, fraction: float) -> None: ...


def complete(job: Job, control: Control, surveys: Surveys | None = None) -> None:
    """Bring the job's record up to what it asks for. The caller holds the run's lock."""
    if not job.is_done():
        device = choose_device(job.config.device)
        log.info("%s", describe_device(device, job.config.device))
        with cpu_by_default():
            within_memory(job.config, device, partial(_compute, job, control, surveys))
    for path in job.folder.leftovers():
        if not _is_still_needed(path, job.folder):
            path.unlink(missing_ok=True)


def _compute(job: Job, control: Control, surveys: Surveys | None, plan: MemoryPlan) -> None:
    keep_freed_memory()
    folder, config = job.folder, job.config
    setup = Setup.of(config, plan.device, surveys)
    plan.fit(setup.dataset.x.nbytes + setup.dataset.x_test.nbytes)
    plan.seeds = min(plan.seeds, stack_size(setup.traits, config.train.batch_size, plan.device))
    for line in describe_path(setup, plan):
        log.info("%s", line)
    setup = replace(setup, spill=folder.path, initial_file=folder.initial, final_file=folder.final)
    probes = [probe_class(name)(setup) for name in job.missing_probes()]
    _check_unchanged(job, setup, probes)
    write_fingerprints(folder, job.fingerprints)
    if any(isinstance(probe, AlongTraining) for probe in probes):
        keeper = StepWeights(setup, folder)
        probes += [keeper] if keeper.lacks_files(check=True) else []
    watching = ProbeSet([probe for probe in probes if probe.phase() is None])
    has_weights = job.is_trained() and folder.initial.exists() and folder.final.exists()
    # Nets with batch norm have no gradient statistics to protect, so they may use TF32.
    with numerics(setup.device, setup.network.module, exact=not setup.traits.coupled):
        if watching.probes or not has_weights:
            _train(job, setup, watching, control)
        raise_failures([watching, *probe_final_state(folder, setup, probes, control)])


def _train(job: Job, setup: Setup, probes: ProbeSet, control: Control) -> None:
    """Train, or replay the training for probes that watch it or for weights that are gone."""
    folder, state = job.folder, setup.initial_state()
    if not folder.initial.exists():
        _write_config(job)
        write_tensors(folder.initial, State(state.weights, state.buffers).flat())
    if job.is_trained() and folder.final.exists() and not probes.probes:
        return
    runner = PhaseRunner(folder, setup, setup.training, state, probes)
    runner.run(control)
    if folder.final.exists():
        drifted = not _ends_as_recorded(folder, state)
    else:
        drifted = job.is_trained() and not has_recorded_loss(folder, setup, state)
    write_record(job, setup.device, state, probes, runner.seconds, _DRIFTED if drifted else "")
    runner.discard()


def probe_final_state(
    folder: RunFolder, setup: Setup, probes: Sequence[Probe], control: Control
) -> list[ProbeSet]:
    """Run those of `probes` that do not watch training, and write their outputs."""
    curves = ProbeSet([probe for probe in probes if isinstance(probe, AlongTraining)])
    probes = [probe for probe in probes if probe not in curves.probes]
    # Twins go first, as the progress display expects.
    by_phase = _by_phase(sorted(probes, key=lambda probe: not isinstance(probe, TwinProbe)))
    for phase, sharing in by_phase.items():
        runner = _runner(folder, setup, phase, sharing)
        try:
            runner.run(control)
        except PassFailed as error:
            sharing.end(error)
        if note := read_about(folder.final).get("note"):
            sharing.notes.update(dict.fromkeys(sharing.names, note))
        sharing.write(folder, runner.state.progress["closed"], runner.seconds)
        runner.discard()

    def run(phase: Phase, state: State, sharing: ProbeSet, control: Control) -> None:
        PhaseRunner(folder, setup, phase, state, sharing).run(control)

    if curves.probes:
        measure_points(folder, curves, run, control)
    return [*by_phase.values(), curves]


def write_record(
    job: Job,
    device: torch.device,
    state: State,
    probes: ProbeSet,
    seconds: float,
    note: str = "",
    overwrite: bool = False,
) -> None:
    """Write what training produced: the probes' outputs, the final state, and last the manifest.

    `note` goes with all of them. Without `overwrite`, a replay leaves the recorded state as it is.
    """
    folder = job.folder
    if note:
        probes.notes.update(dict.fromkeys(probes.names, note))
    probes.write(folder, state.progress["closed"], seconds)
    if overwrite or not folder.final.exists():
        write_tensors(folder.final, state.flat(), {"note": note} if note else None)
    if overwrite or not folder.manifest.exists():
        manifest = {
            "format": FORMAT,
            "id": job.id,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "device": device_name(device),
            "training_seconds": seconds,
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("gapscope", "torch", "numpy")},
            "facts": asdict(job.facts),
            "progress": progress_entry(folder),
        }
        write_json(folder.manifest, manifest)


@dataclass
class PhaseRunner:
    """Runs the loop through one phase, and resumes it from its checkpoint if there is one."""

    folder: RunFolder
    setup: Setup
    phase: Phase
    state: State
    probes: ProbeSet
    # The time spent on the phase, including that before a pause.
    seconds: float = 0.0

    def run(self, control: Control) -> None:
        setup, phase = self.setup, self.phase
        self.probes.start()
        resumed = self._resume()
        names = ", ".join(self.probes.names)
        log.info(
            "%s %s, with probes: %s", "Resuming" if resumed else "Starting", phase.label, names
        )
        self._started = time.perf_counter() - self.seconds
        seeds = setup.config.seed_numbers
        # Threads cannot share the global generators, from which a user's optimizer may draw.
        limits = phase.largest_stack, phase.custom is not None and phase.custom.draws
        stepping = phase.steps > 0
        with Workers(
            setup.network, len(seeds), phase.batch_size, setup.device, *limits, stepping
        ) as workers:
            loop = Loop(
                phase, self.state, seeds, setup.samples, self.probes, workers, control, self._save
            )
            if phase.name == TRAINING and not resumed:
                loop.set_loss_limits()
            loop.run()
        self.seconds = time.perf_counter() - self._started
        log.info("Finished %s in %.3f s", phase.label, self.seconds)

    def discard(self) -> None:
        """Drop the probes' arrays and the checkpoint, once the outputs are written."""
        self.probes.free_memory()
        self._checkpoint.unlink(missing_ok=True)

    @property
    def _checkpoint(self) -> Path:
        return self.folder.checkpoint(self.phase.label)

    def _save(self) -> None:
        about = {
            "seconds": time.perf_counter() - self._started,
            "steps": self.phase.steps,
            "probes": [probe.key for probe in self.probes.probes],
            "ended": self.probes.ended(),
        }
        write_tensors(self._checkpoint, self.state.flat() | self.probes.tensors(), about)

    def _resume(self) -> bool:
        if not self._checkpoint.exists():
            return False
        try:
            saved, about = read_tensors(self._checkpoint), read_about(self._checkpoint)
        except DamagedFile:
            log.warning("The checkpoint %s is damaged, so its work is repeated", self._checkpoint)
            return False
        same_length = about["steps"] == self.phase.steps
        if not (same_length and self.probes.restore(saved, about.get("ended", {}))):
            log.info("The checkpoint lacks a probe that is now asked for, so its work is repeated")
            return False
        self.state.restore(saved)
        self.seconds = about["seconds"]
        return True


def _check_unchanged(job: Job, setup: Setup, probes: list[Probe]) -> None:
    changed = any(probe.key != job.probes[probe.name] for probe in probes)
    if changed or run_id(job.config) != source_id(job.id):
        function = job.config.data._target_
        raise UserError(
            f"The data or code of run {job.id} has changed since it was launched. Undo the change, "
            "or repeat the command to start a new run."
            + (f" If {function} makes a random generator, give it a seed." if function else "")
        )
    # A module may note the machine that builds it, so its structure is compared at launch only.
    now = {part: value for part, value in setup.fingerprints.items() if part != STRUCTURE}
    part = mismatch(now, job.fingerprints) or mismatch(now, read_fingerprints(job.folder))
    if part:
        raise UserError(
            f"The {part} of run {job.id} differ from those that it was launched with, so the code "
            "reads something that has changed, such as an environment variable or a file. Make "
            "that the same, or repeat the command to start a new run."
        )


def _by_phase(probes: Sequence[Probe]) -> dict[Phase, ProbeSet]:
    """The probes that start from the final state, grouped by the steps that they can share."""
    groups: dict[Phase, list[tuple[int, Probe]]] = {}
    for probe in probes:
        if (phase := probe.phase()) is not None:
            groups.setdefault(replace(phase, steps=0), []).append((phase.steps, probe))
    return {
        replace(phase, steps=max(steps for steps, _ in members)): ProbeSet([p for _, p in members])
        for phase, members in groups.items()
    }


def _runner(folder: RunFolder, setup: Setup, phase: Phase, probes: ProbeSet) -> PhaseRunner:
    """A phase starts from the final state, and a twin's from the initial one."""
    final = State.from_flat(read_tensors(folder.final))
    if isinstance(probe := probes.probes[0], TwinProbe):
        setup = probe.twin()
        state = setup.initial_state()
    else:
        state = _copy_for(phase, final, setup)
    state.outcome[final.outcome == Outcome.DIVERGED] = Outcome.DIVERGED
    return PhaseRunner(folder, setup, phase, state, probes)


def _copy_for(phase: Phase, final: State, setup: Setup) -> State:
    """A copy of the recorded final state, ready for `phase`."""
    with_moments = phase.optimizer is not None and bool(moments_of(phase.optimizer))
    weights = {name: final.weights[name] for name in setup.traits.shapes}  # in the module's order
    groups = weights, final.buffers, final.optimizer if with_moments else {}
    state = State.at_start(*({k: setup.allocator.keep(v) for k, v in g.items()} for g in groups))
    if phase.custom is not None:
        state.instances.update(final.instances)
    state.progress["loss_limit"].copy_(final.progress["loss_limit"])
    return state


def _ends_as_recorded(folder: RunFolder, state: State) -> bool:
    recorded = State.from_flat(read_tensors(folder.final))
    return torch.equal(recorded.outcome, state.outcome) and all(
        torch.allclose(recorded.weights[name][row], value[row].cpu(), 1e-2, 1e-3)
        for name, value in state.weights.items()
        for row in (recorded.outcome != Outcome.DIVERGED).nonzero()[:, 0]
    )


def _write_config(job: Job) -> None:
    """The keys that made the run, for a reader. The analysis takes its config from the study."""
    values = {key: value for key, value in asdict(job.config).items() if key in TRAINING_KEYS}
    with replacing(job.folder.config, durable=False) as temporary:
        temporary.write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")


def _is_still_needed(path: Path, folder: RunFolder) -> bool:
    """Whether it is the checkpoint of another job in this folder, whose probes are unfinished."""
    try:
        keys = [] if path.name.startswith(".") else read_about(path)["probes"]
    except DamagedFile:
        return False
    return not all(folder.probe(key).exists() for key in keys)
