"""Completing one job: training if it has no record, then each probe whose output is missing."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .engine.course import Control, Course
from .engine.loop import PassFailed
from .engine.memory import keep_freed_memory
from .engine.network import Tensors
from .engine.numerics import numerics
from .engine.optimizers import moments_of
from .engine.state import State
from .errors import UserError
from .outcome import Outcome
from .own.fingerprints import STRUCTURE
from .planning import probe_key, run_id
from .probes import probe_class
from .probes.base import Probe
from .probes.guard import Guard, raise_failures
from .record_writing import write_config, write_manifest
from .reuse import has_recorded_loss, source_id
from .run_setup import Setup, Surveys, choose_device
from .stage import Stage
from .store.arrays import read_about
from .store.files import DamagedFile
from .store.fingerprints import mismatch, read_fingerprints, write_fingerprints
from .store.job import Job
from .store.layout import RunFolder
from .store.tensors import read_tensors, write_tensors

_DRIFTED = (
    "Measured on a replay of training that ended at other weights than the recorded run "
    "(another device or rounding, or code of your own that reads something that changed)."
)


class Unattended:
    """The control of a run that nobody pauses or watches."""

    def pausing(self) -> bool:
        return False

    def paused(self) -> None: ...

    def progress(self, stage: str, fraction: float) -> None: ...


def complete(job: Job, control: Control, surveys: Surveys | None = None) -> None:
    """Bring the job's record up to what it asks for. The caller holds the run's lock."""
    if not job.is_done():
        _compute(job, control, surveys)
    for path in job.folder.leftovers():
        if not _is_still_needed(path, job.folder):
            path.unlink(missing_ok=True)


def _is_still_needed(path: Path, folder: RunFolder) -> bool:
    """Whether it is the checkpoint of another job in this folder, whose probes are unfinished."""
    try:
        keys = [] if path.name.startswith(".") else read_about(path)["probes"]
    except DamagedFile:
        return False
    return not all(folder.probe(key).exists() for key in keys)


def _compute(job: Job, control: Control, surveys: Surveys | None) -> None:
    keep_freed_memory()
    folder, config = job.folder, job.config
    setup = Setup.of(config, choose_device(config.device), surveys)
    setup = replace(setup, spill=folder.path, initial_file=folder.initial)
    probes = [probe_class(name)(setup) for name in job.missing_probes()]
    _check_unchanged(job, setup, probes)
    write_fingerprints(folder, job.fingerprints)
    # Nets with batch norm have no gradient statistics to protect, so they may use TF32.
    with numerics(setup.device, setup.network.module, exact=not setup.traits.coupled):
        watching, guards = [probe for probe in probes if probe.course() is None], []
        if watching or not (job.is_trained() and folder.initial.exists() and folder.final.exists()):
            guards = _train(job, setup, watching, control)
        raise_failures(guards + probe_final_state(folder, setup, probes, control))


def _check_unchanged(job: Job, setup: Setup, probes: list[Probe]) -> None:
    changed = any(probe_key(probe) != job.probes[probe.name] for probe in probes)
    if changed or run_id(job.config) != source_id(job.id):
        raise UserError(
            f"The data or code of run {job.id} has changed since it was launched. Undo the change, "
            "or repeat the command to start a new run."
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


def probe_final_state(
    folder: RunFolder, setup: Setup, probes: Sequence[Probe], control: Control
) -> list[Guard]:
    """Run those of `probes` that start from the recorded final state, and write their outputs."""
    guards = []
    for course, sharing in _courses(probes).items():
        stage = Stage(folder, setup, course, _final_state(folder, setup, course), sharing)
        try:
            stage.run(control)
        except PassFailed as error:
            for guard in stage.guards:
                guard.fail(error)
        stage.write_outputs(read_about(folder.final).get("note"))
        guards += stage.guards
    return guards


def _train(job: Job, setup: Setup, probes: list[Probe], control: Control) -> list[Guard]:
    """Train, or replay the training for probes that watch it or for weights that are gone."""
    folder, state = job.folder, setup.initial_state()
    if not folder.initial.exists():
        write_config(job)
        write_tensors(folder.initial, {k: v for k, v in state.flat().items() if _is_model(k)})
    if job.is_trained() and folder.final.exists() and not probes:
        return []
    stage = Stage(folder, setup, setup.training, state, probes)
    stage.run(control)
    if folder.final.exists():
        drifted = not _ends_as_recorded(folder, state)
    else:
        drifted = job.is_trained() and not has_recorded_loss(folder, setup, state.flat())
    stage.write_outputs(_DRIFTED if drifted else None, keep_checkpoint=True)
    if not folder.final.exists():
        write_tensors(folder.final, state.flat(), {"note": _DRIFTED} if drifted else None)
    if not folder.manifest.exists():
        write_manifest(job, setup.device, stage.seconds)
    folder.checkpoint(setup.training.name).unlink(missing_ok=True)
    return stage.guards


def _courses(probes: Sequence[Probe]) -> dict[Course, list[Probe]]:
    """The probes that start from the final state, grouped by the steps that they can share."""
    groups: dict[Course, list[tuple[int, Probe]]] = {}
    for probe in probes:
        if (course := probe.course()) is not None:
            groups.setdefault(replace(course, steps=0), []).append((course.steps, probe))
    return {
        replace(course, steps=max(steps for steps, _ in members)): [probe for _, probe in members]
        for course, members in groups.items()
    }


def _final_state(folder: RunFolder, setup: Setup, course: Course) -> State:
    """A copy of the recorded final state, ready for `course`."""
    flat = read_tensors(folder.final)
    with_moments = course.optimizer is not None and bool(moments_of(course.optimizer))

    def group(prefix: str) -> Tensors:
        names = [name for name in flat if name.startswith(prefix)]
        return {name.removeprefix(prefix): setup.home.keep(flat[name]) for name in names}

    weights = group("weights.")
    weights = {name: weights[name] for name in setup.traits.shapes}
    state = State.at_start(weights, group("buffers."), group("optimizer.") if with_moments else {})
    state.outcome[flat["progress.outcome"] == Outcome.DIVERGED] = Outcome.DIVERGED
    state.progress["loss_limit"].copy_(flat["progress.loss_limit"])
    return state


def _ends_as_recorded(folder: RunFolder, state: State) -> bool:
    recorded = read_tensors(folder.final)
    sound = recorded["progress.outcome"] != Outcome.DIVERGED
    return torch.equal(recorded["progress.outcome"], state.outcome) and all(
        torch.allclose(recorded[f"weights.{name}"][row], value[row].cpu(), 1e-2, 1e-3)
        for name, value in state.weights.items()
        for row in sound.nonzero()[:, 0]
    )


def _is_model(name: str) -> bool:
    return name.startswith(("weights.", "buffers."))
