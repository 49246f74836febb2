"""The record of one finished loop, in a folder named after the network that it trained.

Each probe that the loop asked for leaves a file: its arrays, or else the `obstacle` that rules it
out or the `failure` that stopped it. Recording the same network again adds to the folder.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..config.schema import OptimizerConfig
from ..engine.network import Tensors
from ..engine.state import State
from ..own.recorded import RecordedConfig
from ..planning import probe_key, probes_of
from ..probes.guard import Guard
from ..record_writing import device_name, write_manifest, write_probe
from ..run_setup import Setup
from ..runner import Unattended, probe_final_state
from ..store.arrays import read_about, read_arrays, verify
from ..store.files import DamagedFile, digest
from ..store.job import Job
from ..store.tensors import write_tensors
from .identity import contents

OBSTACLE, FAILURE = "obstacle", "failure"


@dataclass(frozen=True)
class FinishedLoop:
    """`watched` are the probes that saw training, and `view` holds the user's settings."""

    setup: Setup
    view: dict[str, Any]
    initial: tuple[Tensors, Tensors] | None
    final: State
    # Of each training example, at the final weights. They show what the weights alone do not.
    losses: Tensor
    watched: Mapping[str, Guard]
    # The rule that goes on from `final` on the mean loss as the loop's optimizer would.
    further: OptimizerConfig
    # By probe, why the loop rules it out.
    obstacles: Mapping[str, str]
    note: str
    seconds: float


def save_loop(loop: FinishedLoop) -> Job:
    """Write the weights and all that is known so far. The other probes count as interrupted."""
    setup, probes = loop.setup, probes_of(loop.setup)
    first, last = State(*loop.initial, {}, {}).flat() if loop.initial else {}, loop.final.flat()
    keys = {probe.name: probe_key(probe) for probe in probes}
    job = Job(_name(loop, first, last), setup.config, setup.facts, keys, loop.view)
    write_tensors(job.folder.initial, first)
    write_tensors(job.folder.final, last)
    for name, key in keys.items():
        path, guard = job.folder.probe(key), loop.watched.get(name)
        if name in loop.obstacles:
            write_absence(path, OBSTACLE, loop.obstacles[name])
        elif guard is not None and not guard.failure:
            about = {"device": device_name(setup.device), "course": "training"}
            about |= {"note": loop.note} if loop.note and name == "gap" else {}
            write_probe(job.folder, guard, loop.final.progress["closed"], loop.seconds, about)
        elif not has_arrays(path):
            reason = guard.failure if guard else f"The probe {name} was interrupted."
            write_absence(path, FAILURE, reason)
    write_manifest(job, setup.device, loop.seconds)
    return job


def probe_saved_loop(loop: FinishedLoop, job: Job) -> None:
    """Run the probes of the final state that the loop's folder has no sound output of."""
    folder = job.folder
    setup = replace(
        loop.setup,
        config=replace(loop.setup.config, optimizer=loop.further),
        spill=folder.path,
        initial_file=folder.initial if loop.initial else None,
    )

    paths = {name: folder.probe(key) for name, key in job.probes.items()}
    probes = [p for p in probes_of(setup) if p.course() and p.name not in loop.obstacles]
    missing = [probe for probe in probes if not _is_sound(paths[probe.name])]
    for guard in probe_final_state(folder, setup, missing, Unattended()):
        if guard.failure:
            write_absence(paths[guard.probe.name], FAILURE, guard.failure)


def with_seed(seed: int, reason: str) -> str:
    return reason if f" seed {seed} " in reason else f"Seed {seed}: {reason}"


def write_absence(path: Path, kind: str, reason: str, seeds: int = 1, **about: Any) -> None:
    """A probe's file that says why it has no arrays. `kind` is `OBSTACLE` or `FAILURE`."""
    write_tensors(path, {"measured": torch.zeros(seeds, dtype=torch.bool)}, {kind: reason, **about})


def about_of(path: Path) -> dict[str, Any] | None:
    """What a probe's file says of itself, or None if it is absent or damaged."""
    try:
        verify(path)
        return read_about(path)
    except (DamagedFile, OSError):
        return None


def has_arrays(path: Path) -> bool:
    about = about_of(path)
    return about is not None and not (about.get(OBSTACLE) or about.get(FAILURE))


def _is_sound(path: Path) -> bool:
    """A plugin that failed has arrays, one of which is its reason."""
    return has_arrays(path) and not np.any(read_arrays(path, "reason").get("", 0))


def _name(loop: FinishedLoop, first: Tensors, last: Tensors) -> str:
    """A hash of all that the probes' outputs depend on, other than their own keys and draws."""
    config, data = cast(RecordedConfig, loop.setup.config), loop.setup.dataset
    seen = [*first.values(), *last.values(), loop.losses, data.x, data.y, data.x_test, data.y_test]
    # Weights that have blown up no longer tell one seed from another.
    seed = None if loop.final.progress["closed"] else config.first_seed
    rules = [asdict(each) for each in (loop.further, config.train, loop.setup.facts)]
    return f"loop-{digest([contents(seen), rules, seed])}"
