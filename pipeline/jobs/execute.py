"""MERGED: write this module's docstring."""

import logging
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from ...analysis.record import Outcome
from ..builders.fingerprints import STRUCTURE
from ..builders.setup import Setup, Surveys, choose_device
from ..config.schema import TRAINING_KEYS
from ..engine.hardware import keep_freed_memory, numerics
from ..engine.loop import Control, Loop, PassFailed, Phase
from ..engine.network import Tensors
from ..engine.optimizers import moments_of
from ..engine.state import State
from ..engine.threads import Workers
from ..probes import probe_class
from ..probes.base import Probe
from ..probes.driver import Guard, raise_failures
from ..store.arrays import progress_entry, read_about
from ..store.job import Job
from ..store.layout import RunFolder
from ..store.record import mismatch, read_fingerprints, write_fingerprints
from ..store.tensors import read_tensors, write_tensors
from ..support.errors import UserError
from ..support.files import FORMAT, DamagedFile, replacing, write_json
from .identity import has_recorded_loss, run_id, source_id

# MERGED: Writing a run's config, its probes' outputs and its manifest.


def write_probe(
    folder: RunFolder, guard: Guard, measured: torch.Tensor, seconds: float, about: dict[str, str]
) -> None:
    """A probe that failed leaves no file, so that the next command tries it again."""
    if guard.failure:
        return
    probe, arrays = guard.probe, guard.probe.arrays | {"measured": measured}
    if guard.obstacle:
        arrays, about = (
            {"measured": torch.zeros_like(measured)},
            about | {"obstacle": guard.obstacle},
        )
    details = {"settings": probe.stored_settings(), "version": probe.version, "seconds": seconds}
    write_tensors(folder.probe(probe.key), arrays, details | about)


def write_config(job: Job) -> None:
    """The keys that made the run, for a reader. The analysis takes its config from the study."""
    values = {key: value for key, value in asdict(job.config).items() if key in TRAINING_KEYS}
    with replacing(job.folder.config, durable=False) as temporary:
        temporary.write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")


def write_manifest(job: Job, device: torch.device, seconds: float) -> None:
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "id": job.id,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device_name(device),
        "training_seconds": seconds,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("gapscope", "torch", "numpy")},
        "facts": asdict(job.facts),
        "progress": progress_entry(job.folder),
    }
    write_json(job.folder.manifest, manifest)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


# MERGED: One phase of a run, with its probes and its checkpoint.

log = logging.getLogger("gapscope")


class PhaseRunner:
    def __init__(
        self, folder: RunFolder, setup: Setup, phase: Phase, state: State, probes: list[Probe]
    ) -> None:
        self.folder, self.setup, self.phase = folder, setup, phase
        self.state, self.guards = state, list(map(Guard, probes))
        self.checkpoint = folder.checkpoint(phase.name)
        self.seconds = 0.0

    def run(self, control: Control) -> None:
        setup, phase = self.setup, self.phase
        for guard in self.guards:
            guard.start()
        resumed = self._resume()
        names = ", ".join(guard.probe.name for guard in self.guards)
        log.info("%s %s, with probes: %s", "Resuming" if resumed else "Starting", phase.name, names)
        self.started = time.perf_counter() - self.seconds
        seeds = setup.config.seed_numbers
        with Workers(setup.network, len(seeds), phase.batch_size, setup.device) as workers:
            loop = Loop(
                phase, self.state, seeds, setup.samples, self.guards, workers, control, self._save
            )
            if phase is setup.training and not resumed:
                loop.set_loss_limits()
            loop.run()
        self.seconds = time.perf_counter() - self.started
        log.info("Finished %s in %.3f s", phase.name, self.seconds)

    def write_outputs(self, note: str | None = None, keep_checkpoint: bool = False) -> None:
        about = {"device": device_name(self.setup.device), "course": self.phase.name}
        about |= {"note": note} if note else {}
        for guard in self.guards:
            write_probe(self.folder, guard, self.state.progress["closed"], self.seconds, about)
            guard.probe.arrays.clear()
            guard.probe.scratch.clear()
        if not keep_checkpoint:
            self.checkpoint.unlink(missing_ok=True)

    def _probe_tensors(self) -> Tensors:
        return {
            f"{probe.key}.{kind}.{name}": value
            for probe in (guard.probe for guard in self.guards if guard.active)
            for kind, tensors in (("arrays", probe.arrays), ("scratch", probe.scratch))
            for name, value in tensors.items()
        }

    def _save(self) -> None:
        about = {
            "seconds": time.perf_counter() - self.started,
            "steps": self.phase.steps,
            "probes": [guard.probe.key for guard in self.guards],
            "ended": {g.probe.key: [g.obstacle, g.failure] for g in self.guards if not g.active},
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
        if not wanted.keys() <= saved.keys() or about["steps"] != self.phase.steps:
            log.info("The checkpoint lacks a probe that is now asked for, so its work is repeated")
            return False
        for guard in self.guards:
            if (key := guard.probe.key) in ended:
                guard.obstacle, guard.failure = ended[key]
        self.state.restore(saved)
        for name, value in wanted.items():
            value.copy_(saved[name])
        self.seconds = about["seconds"]
        return True


# MERGED: Completing one job: training if it has no record, then each probe whose output is missing.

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
        watching, guards = [probe for probe in probes if probe.phase() is None], []
        if watching or not (job.is_trained() and folder.initial.exists() and folder.final.exists()):
            guards = _train(job, setup, watching, control)
        raise_failures(guards + probe_final_state(folder, setup, probes, control))


def _check_unchanged(job: Job, setup: Setup, probes: list[Probe]) -> None:
    changed = any(probe.key != job.probes[probe.name] for probe in probes)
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
    for phase, sharing in _phases(probes).items():
        stage = PhaseRunner(folder, setup, phase, _final_state(folder, setup, phase), sharing)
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
    stage = PhaseRunner(folder, setup, setup.training, state, probes)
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


def _phases(probes: Sequence[Probe]) -> dict[Phase, list[Probe]]:
    """The probes that start from the final state, grouped by the steps that they can share."""
    groups: dict[Phase, list[tuple[int, Probe]]] = {}
    for probe in probes:
        if (phase := probe.phase()) is not None:
            groups.setdefault(replace(phase, steps=0), []).append((phase.steps, probe))
    return {
        replace(phase, steps=max(steps for steps, _ in members)): [probe for _, probe in members]
        for phase, members in groups.items()
    }


def _final_state(folder: RunFolder, setup: Setup, phase: Phase) -> State:
    """A copy of the recorded final state, ready for `phase`."""
    flat = read_tensors(folder.final)
    with_moments = phase.optimizer is not None and bool(moments_of(phase.optimizer))

    def group(prefix: str) -> Tensors:
        names = [name for name in flat if name.startswith(prefix)]
        return {name.removeprefix(prefix): setup.allocator.keep(flat[name]) for name in names}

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
