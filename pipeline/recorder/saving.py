"""Writing the record of one finished loop, under a name made from what was trained."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from ..engine.network import Tensors
from ..engine.state import State
from ..own.recorded import RecordedConfig
from ..planning import probe_key, probes_of
from ..probes.base import Probe
from ..probes.guard import Guard
from ..record_writing import device_name, write_manifest, write_probe
from ..run_setup import Setup
from ..runner import Unattended, probe_final_state
from ..store.files import digest
from ..store.job import Job
from ..store.layout import RunFolder
from ..store.tensors import write_tensors
from .identity import contents

_PARTIAL = "The whole-set log-dets count steps on a smaller batch as steps on a full one."


@dataclass(frozen=True)
class FinishedLoop:
    """`watched` are the probes that saw training, and `view` holds the user's settings."""

    setup: Setup
    view: dict[str, Any]
    initial: tuple[Tensors, Tensors] | None
    final: State
    watched: Sequence[Probe]
    peak_rate: float
    had_smaller_batch: bool
    seconds: float


def write_record(loop: FinishedLoop) -> Job:
    """Run the probes of the final state, and write the whole record or nothing."""
    draft = RunFolder(Path(loop.setup.config.store, f".tmp{uuid.uuid4().hex[:8]}"))
    try:
        job = _write(loop, draft)
        try:
            draft.path.rename(job.folder.path)
        except OSError:
            if not job.is_trained():  # or else this very loop has been recorded before
                raise
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return job


def _write(loop: FinishedLoop, folder: RunFolder) -> Job:
    config, device = cast(RecordedConfig, loop.setup.config), loop.setup.device
    for probe in loop.watched:
        about = {"device": device_name(device), "course": "training"}
        about |= {"note": _PARTIAL} if loop.had_smaller_batch and probe.needs_examples else {}
        write_probe(folder, Guard(probe), loop.final.progress["closed"], loop.seconds, about)
    first, last = State(*loop.initial, {}, {}).flat() if loop.initial else {}, loop.final.flat()
    write_tensors(folder.initial, first)
    write_tensors(folder.final, last)

    setup = replace(
        loop.setup,
        config=replace(config, optimizer=replace(config.optimizer, lr=loop.peak_rate)),
        spill=folder.path,
        initial_file=folder.initial if first else None,
    )
    probes = probes_of(setup)
    probe_final_state(folder, setup, probes, Unattended())
    data = setup.dataset
    seen = [*first.values(), *last.values(), data.x, data.y, data.x_test, data.y_test]
    name = f"loop-{digest([config.setting, config.first_seed, contents(seen)])}"
    job = Job(name, config, setup.facts, {p.name: probe_key(p) for p in probes}, loop.view)
    write_manifest(job, device, loop.seconds, folder)
    return job
