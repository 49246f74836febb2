"""Joining the records of a user's loops, one for each seed, into the runs of a study.

A loop's own record is never changed. A run's folder holds only its loops' probe outputs side by
side, and is replaced when another seed joins.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from ...analysis.record import SHARED
from ..engine.network import Tensors
from ..own.recorded import RecordedConfig
from ..store.arrays import read_about
from ..store.claim import wait_for
from ..store.files import digest, read_json, write_json
from ..store.job import Job
from ..store.layout import RunFolder, StudyFolder
from ..store.study import add_to_study, open_study
from ..store.tensors import read_tensors, write_tensors

# The column that tells apart loops which differ in something that their settings do not show.
LOOP = "settings.loop"


def join_study(out: Path, loop: Job) -> Job:
    """Add a loop to the first run of its setting that lacks its seed, or else as a new run."""
    config = _config(loop)
    with wait_for(Path(config.store, ".lock")):
        jobs = open_study(out).jobs if StudyFolder(out).index.exists() else []
        alike = [job for job in jobs if _shown(job) == _shown(loop)]
        same = [job for job in alike if _config(job).setting == config.setting]
        for job in same:
            if loop.id in _config(job).loops and job.is_done():
                return job
        holding = (job for job in same if loop.id in _config(job).loops)
        lacking = (job for job in same if config.first_seed not in _config(job).numbers)
        earlier = next(holding, None) or next(lacking, None)
        loops = {config.first_seed: loop.id}
        if earlier is not None:
            loops |= zip(_config(earlier).numbers, _config(earlier).loops, strict=True)
        number = len(alike) + 1 if earlier is None else earlier.view[LOOP]
        run = _joined(loop, dict(sorted(loops.items())), number)
        parts = [(RunFolder(Path(config.store, name)), [seed]) for seed, name in loops.items()]
        # Reading every loop again for each new seed would be quadratic in the seeds.
        if earlier is not None and earlier.is_done():
            parts[1:] = [(earlier.folder, _config(earlier).numbers)]
        _write(run, parts)
        add_to_study(out, [run], "# Recorded in a training loop of your own")
        if earlier is not None and earlier.id != run.id:
            shutil.rmtree(earlier.folder.path, ignore_errors=True)
    return run


def _config(job: Job) -> RecordedConfig:
    return cast(RecordedConfig, job.config)


def _shown(job: Job) -> str | None:
    """A hash of what the tables show of a recorded run."""
    if not isinstance(config := job.config, RecordedConfig):
        return None
    view = {key: value for key, value in job.view.items() if key != LOOP}
    sizes = config.data.n_train, config.data.n_test
    return digest([view, config.model, vars(config.optimizer), vars(config.train), sizes])


def _joined(last: Job, loops: dict[int, str], number: int) -> Job:
    config = replace(
        _config(last),
        seeds=len(loops),
        first_seed=min(loops),
        numbers=list(loops),
        loops=list(loops.values()),
    )
    facts, view = replace(last.facts, seeds=len(loops)), last.view | {LOOP: number}
    return Job(
        "r" + digest(config.loops), config, facts, last.probes, view, f"{config.setting}-{number}"
    )


def _write(run: Job, sources: list[tuple[RunFolder, list[int]]]) -> None:
    """`sources` are folders with their seeds' numbers. The first gives the manifest."""
    parts = [folder for folder, _ in sources]
    order = torch.tensor([seed for _, seeds in sources for seed in seeds]).argsort()
    for key in run.probes.values():
        paths = [part.probe(key) for part in parts]
        abouts = [read_about(path) for path in paths]
        about = next((each for each in abouts if "note" in each), abouts[0])
        write_tensors(run.folder.probe(key), _side_by_side(paths, order), about)
    write_tensors(run.folder.initial, {})
    finals = [part.final for part in parts]
    write_tensors(run.folder.final, _side_by_side(finals, order, "progress."))
    manifest = read_json(parts[0].manifest)
    seconds = sum(read_json(part.manifest)["training_seconds"] for part in parts)
    manifest |= {"id": run.id, "loops": _config(run).loops, "training_seconds": seconds}
    write_json(run.folder.manifest, manifest | {"facts": vars(run.facts)})


def _side_by_side(paths: list[Path], order: torch.Tensor, prefix: str = "") -> Tensors:
    files = [read_tensors(path) for path in paths]
    return {
        name: value if name.startswith(SHARED) else torch.cat([each[name] for each in files])[order]
        for name, value in files[0].items()
        if name.startswith(prefix)
    }
