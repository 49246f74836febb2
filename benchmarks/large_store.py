"""`ls`, `gc` and `table` as whole commands, on a store of 1,000 runs.

One run is trained. The other records are copies of its files under their own ids, so the commands
read what they would in a real store, and the numbers in the tables mean nothing.
"""

import itertools
import tempfile
import time
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.identity import run_id
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.store.arrays import read_about
from gapscope.pipeline.store.job import Job
from gapscope.pipeline.store.study import add_to_study
from gapscope.pipeline.store.tensors import read_tensors, write_tensors
from gapscope.pipeline.support.files import read_json, write_json

from .timing import gapscope, spread

_RUN = [
    "seeds=4",
    "data.n_train=100",
    "train.epochs=2",
    "model.width=8",
    "measures=[certificates,norms]",
]
_TARGET_SECONDS = 2
_COMMANDS = (
    ("ls",),
    ("gc",),
    ("table", "study", "--measures", "error_gap,risk_twin", "--format", "latex"),
)


def compare(repeats: int, side: int = 10) -> None:
    """The store has `side`³ runs."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with chdir(folder):
            build(side)
        taken = time.perf_counter() - started
        print(f"  Making {side**3:,} records and their report took {taken:.0f} s.")
        for words in _COMMANDS:
            seconds = [gapscope(folder, *words).seconds for _ in range(repeats)]
            verdict = "within" if max(seconds) < _TARGET_SECONDS else "OVER"
            print(
                f"  {words[0]}: {spread(seconds, ' s')}, {verdict} {_TARGET_SECONDS} s", flush=True
            )


def build(side: int) -> None:
    """Make the study `study` in the working folder: a grid over three keys, with its report."""
    (trained,) = plan_sweep(compose_sweep([*_RUN, "out=study"])).jobs
    complete(trained, Unattended())
    jobs = []
    for lr, momentum, decay in itertools.product(range(side), repeat=3):
        keys = {"lr": (1 + lr) / 100, "momentum": momentum / side, "weight_decay": decay / 1000}
        config = replace(trained.config, optimizer=replace(trained.config.optimizer, **keys))
        jobs.append(replace(trained, id=run_id(config), config=config, asked=""))
    add_to_study(Path("study"), jobs, "gapscope run -m")
    _copy_record(trained, [job for job in jobs if job.id != trained.id])
    report("study")


def _copy_record(source: Job, jobs: list[Job]) -> None:
    """Each file of arrays names the run that it was written for, so it is written anew."""
    folder = source.folder
    files = {
        path.relative_to(folder.path): (read_tensors(path), read_about(path))
        for path in folder.path.rglob("*.safetensors")
    }
    manifest = read_json(folder.manifest)
    for job in jobs:
        for name, (tensors, about) in files.items():
            write_tensors(job.folder.path / name, tensors, about)
        write_json(job.folder.manifest, manifest | {"id": job.id}, durable=False)
