"""A whole `gapscope run` against plain PyTorch and BackPACK loops over its seeds."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from gapscope.pipeline.builders.model import build_module
from gapscope.pipeline.builders.setup import Setup, choose_device
from gapscope.pipeline.config.compose import Sweep, compose_sweep
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.reporting.read import analyse
from gapscope.pipeline.store.layout import StudyFolder
from gapscope.pipeline.store.study import StudyIndex

from .machine import product_rate
from .operations import operations
from .timing import gapscope, spread

_LOSS = torch.nn.CrossEntropyLoss()


def baseline_seconds(setup: Setup, measure: bool, sample: float = 3.0) -> float:
    """One seed's steps for `sample` seconds after a warm-up, scaled to all steps and seeds."""
    config, facts, split = setup.config, setup.facts, setup.samples.train.of_seeds(slice(1))
    x, y = split.inputs()[0], split.labels[0]

    def seconds(steps: int) -> float:
        module = build_module(config, setup.dataset, 0).to(setup.device)
        batches = torch.randint(len(x), (steps, facts.batch_size), device=setup.device)
        started = time.perf_counter()
        train(module, _LOSS, x, y, config.optimizer, batches, measure)[1].item()
        return (time.perf_counter() - started) / steps

    seconds(3)
    steps = min(facts.steps, max(5, round(sample / seconds(5))))
    return seconds(steps) * facts.steps * facts.seeds


def work_seconds(config: Config, store: str | None = None) -> float:
    """One run's training, probes and tables in this process, so without start-up."""
    with tempfile.TemporaryDirectory() as folder:
        job = plan_sweep(Sweep([replace(config, store=store or folder)], {})).jobs[0]
        started = time.perf_counter()
        complete(job, Unattended())
        analyse(StudyIndex(StudyFolder(Path(folder)), [job]))
        return time.perf_counter() - started


def compare(overrides: Sequence[str], repeats: int) -> None:
    print("  gapscope run", *overrides, flush=True)
    job = plan_sweep(compose_sweep(overrides)).jobs[0]
    config = job.config
    setup = Setup.of(config, choose_device(config.device))
    baselines = {"plain": False} | ({"BackPACK": True} if "information" in config.measures else {})
    ours: list[float] = []
    theirs: dict[str, list[float]] = {name: [] for name in baselines}
    for _ in range(repeats):
        before = {name: baseline_seconds(setup, measure) for name, measure in baselines.items()}
        with tempfile.TemporaryDirectory() as folder:
            timed = gapscope(folder, "run", *overrides)
            size = sum(path.stat().st_size for path in Path(folder, "outputs/runs").rglob("*"))
        ours.append(timed.seconds)
        for name, measure in baselines.items():
            theirs[name].append((before[name] + baseline_seconds(setup, measure)) / 2)
    print(f"  gapscope: {spread(ours, ' s')}", end="; ")
    print(f"peak memory {timed.peak_bytes / 1e9:.2f} GB; record {size / 1e6:.0f} MB")
    for name, seconds in theirs.items():
        ratios = [baseline / own for baseline, own in zip(seconds, ours, strict=True)]
        print(f"  {name} loop: {spread(seconds, ' s')}; gapscope is {spread(ratios, 'x')} as fast")
    work = operations(job, setup)
    share = work / statistics.median(ours) / product_rate(setup.device)
    print(f"  {work / 1e12:.1f} TFLOP in products: {share:.0%} of the machine's rate")
