"""Saving a user's finished loop, and joining loops, one for each seed, into the runs of a study.

A loop's record is in a folder named after the network that it trained. Each probe that the loop
asked for leaves a file there: its arrays, the `obstacle` that rules it out, or the `failure` that
stopped it. Recording the same network again adds to that folder.

A run's folder holds only its loops' probe outputs, stacked by seed. It is replaced when another
seed joins, and the loops' folders stay.
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ...analysis.families.trajectory import IS_CONSTANT, READINGS
from ...analysis.record import SHARED, Outcome
from ...analysis.wording import seeds_named
from ..builders.setup import Setup
from ..config.measures import PROBE_PREFIX
from ..config.schema import OptimizerConfig, RecordedConfig, hashed_fields
from ..engine.network import Tensors
from ..engine.state import State
from ..jobs.execute import Unattended, probe_final_state, write_record
from ..jobs.plan import probes_of
from ..probes.driver import ProbeSet
from ..store.arrays import read_about, verify
from ..store.guards import check_out
from ..store.job import Job
from ..store.layout import RunFolder, StudyFolder
from ..store.record import FAILURE, OBSTACLE, has_failed_seeds, progress_of
from ..store.registry import writing
from ..store.study import add_to_study, open_study
from ..store.tensors import LazyTensors, read_tensors, write_tensors
from ..support.errors import UserError
from ..support.files import DamagedFile, digest, read_json, write_json
from ..support.lock import wait_for
from ..support.terminal import say
from .identity import contents
from .step_weights import LoopWeights

# The entry that marks a probe which only some of a run's seeds were recorded with.
_PARTIAL = "partial"
# The column that tells apart loops which differ in something that their settings do not show.
LOOP = "settings.loop"


@dataclass(frozen=True)
class FinishedLoop:
    """All that is saved of a loop."""

    setup: Setup
    # The user's settings, as columns.
    view: dict[str, Any]
    # The weights and buffers before training, if they are known.
    initial: tuple[Tensors, Tensors] | None
    final: State
    # Of each training example, at the final weights. They show what the weights alone do not.
    losses: Tensor
    # All that the loop asked for. Those that watch training have finished.
    probes: ProbeSet
    # The rule that goes on from `final` on the mean loss as the loop's optimizer would.
    further: OptimizerConfig
    seconds: float


def check_study(out: Path) -> None:
    """Raise an error now, before training, if a loop could not join the study `out`."""
    check_out(out)
    folder = next(each for each in (out / "runs", out, *out.parents) if each.exists())
    if not os.access(folder, os.W_OK):
        raise UserError(f"The Recorder cannot write into {folder}. Give it another `out`.")


def save(out: Path, loop: FinishedLoop) -> None:
    """Probe the loop's final state. Whatever stops that, the loop joins the study `out`."""
    with writing(Path(loop.setup.config.store)):
        job = _save_loop(loop)
        try:
            _probe_saved_loop(loop, job)
        finally:
            run = _join_study(out, job)
    _say_at_end(out, loop, job, run)


def add_loops(out: Path, run: Job) -> None:
    """Let each loop of another study's `run` join the study `out`, in whose store they now lie."""
    config, view = _config(run), {key: value for key, value in run.view.items() if key != LOOP}
    for name, seed in zip(config.loops, config.numbers, strict=True):
        single = replace(config, seeds=1, first_seed=seed, numbers=[], loops=[], seeds_of={})
        _join_study(out, Job(name, single, replace(run.facts, seeds=1), run.probes, view))
    if all(job.id != run.id for job in _jobs(out)):
        shutil.rmtree(run.folder.path, ignore_errors=True)


def _save_loop(loop: FinishedLoop) -> Job:
    """Write the weights and all that is known so far. The other probes count as interrupted."""
    setup, probes = loop.setup, loop.probes
    first = State(*loop.initial).flat() if loop.initial else {}
    keys = {probe.name: probe.key for probe in probes.probes}
    job = Job(_name(loop, first), setup.config, setup.facts, keys, loop.view)
    write_tensors(job.folder.initial, first)
    for probe in probes.probes:
        if isinstance(probe, LoopWeights):
            probe.move_to(job.folder)
    known = probes.only(lambda probe: probe.phase() is None or probe.name in probes.obstacles)
    for name, key in keys.items():
        lacking = name in probes.failures or name not in known.names
        if lacking and not _has_arrays(path := job.folder.probe(key)):
            reason = probes.failures.get(name, f"The probe {name} was interrupted.")
            _write_absence(path, FAILURE, str(reason))
    write_record(job, setup.device, loop.final, known, loop.seconds, overwrite=True)
    return job


def _probe_saved_loop(loop: FinishedLoop, job: Job) -> None:
    """Run the probes of the final state whose output in the loop's folder is missing or failed."""
    folder = job.folder
    setup = replace(
        loop.setup,
        config=replace(loop.setup.config, optimizer=loop.further),
        spill=folder.path,
        initial_file=folder.initial if loop.initial else None,
        final_file=folder.final,
    )
    paths = {name: folder.probe(key) for name, key in job.probes.items()}
    probes = [p for p in probes_of(setup) if p.phase() and p.name not in loop.probes.obstacles]
    done = {name for name, path in paths.items() if _has_arrays(path)}
    missing = [p for p in probes if p.name not in done or has_failed_seeds(paths[p.name])]
    for each in probe_final_state(folder, setup, missing, Unattended()):
        for name, failure in each.failures.items():
            _write_absence(paths[name], FAILURE, str(failure))


def _join_study(out: Path, loop: Job) -> Job:
    """Add a loop to the run that has its network, or to one that it fits, or as a new run."""
    with wait_for(Path(loop.config.store, ".lock")):
        alike = [job for job in _jobs(out) if _shown(job) == _shown(loop)]
        holding = (job for job in alike if loop.id in _config(job).loops)
        earlier = next(holding, None) or next((job for job in alike if _fits(loop, job)), None)
        if earlier is None:
            view, asked = loop.view | {LOOP: len(alike) + 1}, _config(loop).setting
            empty = replace(_config(loop), numbers=[])
            earlier = replace(loop, id="", config=empty, view=view, asked=f"{asked}-{view[LOOP]}")
        run = _joined(loop, earlier)
        _RunWriter(run, loop, earlier).write()
        add_to_study(out, [run], "# Recorded in a training loop of your own")
        if earlier.id not in ("", run.id) and not any(j.id == earlier.id for j in _jobs(out)):
            shutil.rmtree(earlier.folder.path, ignore_errors=True)
    return run


def _say_at_end(out: Path, loop: FinishedLoop, job: Job, run: Job) -> None:
    """Name a seed that failed, or that did not become the next seed of its run."""
    seed, config = job.config.first_seed, _config(run)
    if not loop.final.progress["closed"]:
        say(f"Seed {seed} diverged.")
    for key in job.probes.values():
        if reason := (_about_of(job.folder.probe(key)) or {}).get(FAILURE):
            say(f"{_with_seed(seed, reason)} The rest of its record is saved.")
    if (first := config.numbers[config.loops.index(job.id)]) != seed:
        say(
            f"Seed {seed} trained the very network of seed {first}, so it adds nothing to {out}. "
            "The Recorder's seed does not seed your loop: call torch.manual_seed with it."
        )
    elif run.view[LOOP] > 1 and config.seeds == 1:
        say(
            f"{out} has another loop with these settings, so this one is {LOOP}={run.view[LOOP]}. "
            "It differs in its code or its measures, or repeats a seed with another result. Give "
            "`settings` or `seed` to say how."
        )


def _jobs(out: Path) -> list[Job]:
    return open_study(out).jobs if StudyFolder(out).index.exists() else []


def _config(job: Job) -> RecordedConfig:
    return cast(RecordedConfig, job.config)


def _shown(job: Job) -> str | None:
    """A hash of what the tables show of a recorded run."""
    if not isinstance(config := job.config, RecordedConfig):
        return None
    view = {key: value for key, value in job.view.items() if key != LOOP}
    sizes = config.data.n_train, config.data.n_test
    rules = hashed_fields(config.optimizer), hashed_fields(config.train)
    return digest([view, config.model, *rules, sizes])


def _fits(loop: Job, run: Job) -> bool:
    """Whether a new network is another seed of `run`, and would cost it no built-in measure."""
    new, config = _config(loop), _config(run)
    if new.first_seed in config.numbers or config.seeds_of.get(new.setting) != config.numbers:
        return False
    return all(
        name.startswith(PROBE_PREFIX) or _PARTIAL in (_about_of(run.folder.probe(key)) or {})
        for name, key in run.probes.items()
        if loop.probes.get(name) != key
    )


def _joined(loop: Job, earlier: Job) -> Job:
    """The run `earlier` with the loop among its seeds, and with all that either asked for."""
    new, old = _config(loop), _config(earlier)
    numbers = {loop.id: new.first_seed} | dict(zip(old.loops, old.numbers, strict=True))
    loops = sorted(numbers, key=numbers.__getitem__)
    confirmed = sorted({*old.seeds_of.get(new.setting, ()), numbers[loop.id]})
    both = loop.with_earlier(earlier)
    config = replace(
        _config(both),
        seeds=len(loops),
        first_seed=min(numbers.values()),
        numbers=sorted(numbers.values()),
        loops=loops,
        seeds_of=old.seeds_of | {new.setting: confirmed},
        obstacles=old.obstacles | new.obstacles,
    )
    folders, probes = [RunFolder(Path(config.store, name)) for name in loops], both.probes
    # A built-in probe's new settings take over once every seed has been recorded with them.
    for name, before in earlier.probes.items():
        is_changed = not name.startswith(PROBE_PREFIX) and probes[name] != before
        if is_changed and not all(each.probe(probes[name]).exists() for each in folders):
            probes[name] = before
    facts = replace(loop.facts, seeds=len(loops))
    # One network under two sets of the user's settings is two runs, each with a folder of its own.
    name = "r" + digest([loops, earlier.view])
    return Job(name, config, facts, probes, earlier.view, earlier.asked)


@dataclass(frozen=True)
class _Part:
    """A folder whose files hold `seeds`, of which `wanted` are taken from it."""

    folder: RunFolder
    seeds: list[int]
    wanted: list[int]

    def rows(self, values: Tensor) -> Tensor:
        return values[[self.seeds.index(seed) for seed in self.wanted]]


class _RunWriter:
    """Writes the folder of `run`, which is the run `earlier` with `loop` among its seeds.

    Reading every loop again for each new seed would be quadratic in the seeds, so the other seeds
    come from the folder of `earlier` wherever that has them.
    """

    def __init__(self, run: Job, loop: Job, earlier: Job) -> None:
        self.run, config, before = run, _config(run), _config(earlier).numbers
        self.loops = [
            _Part(RunFolder(Path(config.store, name)), [seed], [seed])
            for name, seed in zip(config.loops, config.numbers, strict=True)
        ]
        self.new_loop = self.loops[config.loops.index(loop.id)]
        others = [seed for seed in before if seed not in self.new_loop.seeds]
        self.earlier = _Part(earlier.folder, before, others)
        self.is_new, self.has_earlier = others == before, bool(before) and earlier.is_trained()

    def write(self) -> None:
        run, parts = self.run, self._parts(self.has_earlier)
        progress = dict(_side_by_side(parts, [_progress(part.folder) for part in parts]))
        outcomes = zip(_config(run).numbers, progress["outcome"].tolist(), strict=True)
        diverged = {seed for seed, outcome in outcomes if outcome == Outcome.DIVERGED}
        for name, key in run.probes.items():
            self._write_probe(name, key, diverged)
        # The time of a loop that is recorded again is in that of `earlier` already.
        timed = [self.earlier] if self.has_earlier and not self.is_new else parts
        seconds = sum(read_json(part.folder.manifest)["training_seconds"] for part in timed)
        write_tensors(run.folder.initial, {})
        write_tensors(run.folder.final, State({}, {}, {}, progress).flat())
        manifest = read_json(self.new_loop.folder.manifest) | {
            "id": run.id,
            "loops": _config(run).loops,
            "training_seconds": seconds,
            "facts": vars(run.facts),
            "progress": {name: values.tolist() for name, values in progress.items()},
        }
        write_json(run.folder.manifest, manifest)

    def _parts(self, from_earlier: bool) -> list[_Part]:
        return [self.new_loop, self.earlier] if from_earlier else self.loops

    def _write_probe(self, name: str, key: str, diverged: set[int]) -> None:
        """A built-in probe needs every seed that did not diverge. A plugin does without some."""
        path = self.run.folder.probe(key)
        parts = self._parts(self.has_earlier and _has_arrays(self.earlier.folder.probe(key)))
        lacking = [part for part in parts if not _has_arrays(part.folder.probe(key))]
        needed = [part for part in lacking if not diverged.issuperset(part.wanted)]
        if len(lacking) == len(parts) or (needed and not name.startswith(PROBE_PREFIX)):
            kind, reason, about = _absence(needed or lacking, key)
            _write_absence(path, kind, reason, self.run.config.seeds, **about)
            return
        present = {p.folder.path: p.folder.probe(key) for p in parts if p not in lacking}
        files = {folder: read_tensors(file) for folder, file in present.items()}
        if name in READINGS and len({IS_CONSTANT in each for each in files.values()}) > 1:
            files = {folder: _as_exponents(name, each) for folder, each in files.items()}
        like = next(iter(files.values()))
        arrays = [files.get(p.folder.path) or _blank(like, _absence([p], key)[1]) for p in parts]
        abouts = [read_about(file) for file in present.values()]
        about = next((each for each in abouts if "note" in each), abouts[0])
        write_tensors(path, _side_by_side(parts, arrays), about)


def _progress(folder: RunFolder) -> Tensors:
    path = folder.final if folder.final.exists() else folder.manifest
    return {name: torch.from_numpy(values) for name, values in progress_of(folder, path).items()}


def _absence(loops: list[_Part], key: str) -> tuple[str, str, dict[str, Any]]:
    """The kind, reason and marks of a run's file, for a probe that these loops lack."""
    abouts = {loop.seeds[0]: _about_of(loop.folder.probe(key)) or {} for loop in loops}
    for kind in (OBSTACLE, FAILURE):
        if reasons := {seed: about[kind] for seed, about in abouts.items() if about.get(kind)}:
            (first, reason), *others = reasons.items()
            likewise = f" Likewise {seeds_named(seed for seed, _ in others)}." if others else ""
            again = " Run the loop again to add it." if kind == FAILURE else ""
            return kind, _with_seed(first, reason) + likewise + again, {}
    reason = f"It was not recorded for {seeds_named(abouts)}. Run the loop again with it."
    return OBSTACLE, reason, {_PARTIAL: True}


def _as_exponents(probe: str, tensors: Tensors) -> Tensors:
    """An output as it is stored today, even if an earlier release stored its series instead."""
    summary = READINGS[probe].summary({name: value.numpy() for name, value in tensors.items()})
    others = {name: value for name, value in tensors.items() if name != "series"}
    return others | {name: torch.from_numpy(values) for name, values in summary.items()}


def _blank(like: Tensors, reason: str) -> Tensors:
    """The arrays of a seed that has no values. A plugin's hold the reason."""
    blank = {
        name: value
        if name.startswith(SHARED)
        else torch.full_like(value[:1], torch.nan if value.is_floating_point() else 0)
        for name, value in like.items()
    }
    if "reason" in blank:
        text = list(reason.encode()[: blank["reason"].shape[1]])
        blank["reason"][0, : len(text)] = torch.tensor(text)
    return blank


def _side_by_side(parts: list[_Part], arrays: list[Tensors]) -> LazyTensors:
    """The parts' wanted rows, in the order of their seeds."""
    order = torch.tensor([seed for part in parts for seed in part.wanted]).argsort()
    pairs = list(zip(parts, arrays, strict=True))

    def joined(name: str) -> Tensor:
        if name.startswith(SHARED):
            return arrays[0][name]
        return torch.cat([part.rows(each[name]) for part, each in pairs])[order]

    return LazyTensors(arrays[0], joined)


def _with_seed(seed: int, reason: str) -> str:
    return reason if f" seed {seed} " in reason else f"Seed {seed}: {reason}"


def _write_absence(path: Path, kind: str, reason: str, seeds: int = 1, **about: Any) -> None:
    """A probe's file that says why it has no arrays. `kind` is `OBSTACLE` or `FAILURE`."""
    write_tensors(path, {"measured": torch.zeros(seeds, dtype=torch.bool)}, {kind: reason, **about})


def _about_of(path: Path) -> dict[str, Any] | None:
    """What a probe's file says of itself, or None if it is absent or damaged."""
    try:
        verify(path)
        return read_about(path)
    except (DamagedFile, OSError):
        return None


def _has_arrays(path: Path) -> bool:
    about = _about_of(path)
    return about is not None and not (about.get(OBSTACLE) or about.get(FAILURE))


def _name(loop: FinishedLoop, first: Tensors) -> str:
    """A hash of all that the probes' outputs depend on, other than their own keys and draws."""
    config, data, last = loop.setup.config, loop.setup.dataset, loop.final.flat()
    seen = [*first.values(), *last.values(), loop.losses, data.x, data.y, data.x_test, data.y_test]
    # Weights that have blown up no longer tell one seed from another.
    seed = None if loop.final.progress["closed"] else config.first_seed
    rules = [hashed_fields(each) for each in (loop.further, config.train, loop.setup.facts)]
    return f"loop-{digest([contents(seen), rules, seed])}"
