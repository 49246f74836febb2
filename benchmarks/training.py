"""Workloads A to C, which set a run beside plain loops and JAX, and each family's cost."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from gapscope.analysis.tables import Tables
from gapscope.pipeline.builders.model import build_module
from gapscope.pipeline.builders.setup import Setup, choose_device
from gapscope.pipeline.config.compose import Sweep, compose_sweep
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.engine.stack import Stack
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.probes import probe_class
from gapscope.pipeline.probes.base import ScheduledProbe
from gapscope.pipeline.probes.ops.logdet import GramMatrix
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.reporting.read import analyse
from gapscope.pipeline.store.job import Job
from gapscope.pipeline.store.layout import StudyFolder
from gapscope.pipeline.store.study import StudyIndex
from torch.utils.flop_counter import FlopCounterMode

from .peer import Jax
from .timing import gapscope, product_rate, spread

# Eight of the 64 runs, in which each key takes each value four times and every pair is balanced.
_LEADERBOARD_RUNS = (0b000000, 0b001011, 0b010101, 0b011110, 0b100110, 0b101101, 0b110011, 0b111000)
# These measure along the training, so that a stored run cannot serve them.
_DURING_TRAINING = ("information", "kernel", "trajectory")


def compare(overrides: Sequence[str], repeats: int, jax: bool = False) -> None:
    print("  gapscope run", *overrides, flush=True)
    job = plan_sweep(compose_sweep(overrides)).jobs[0]
    config = job.config
    setup = Setup.of(config, choose_device(config.device))
    baselines = {"plain loop": False}
    if "information" in config.measures:
        baselines["BackPACK loop"] = True
    ours: list[float] = []
    theirs: dict[str, list[float]] = {name: [] for name in baselines}
    peer = Jax(setup) if jax and setup.device.type == "cpu" else None
    for _ in range(repeats):
        before = {name: baseline_seconds(setup, measure) for name, measure in baselines.items()}
        with tempfile.TemporaryDirectory() as folder:
            timed = gapscope(folder, "run", *overrides)
            size = sum(path.stat().st_size for path in Path(folder, "outputs/runs").rglob("*"))
        ours.append(timed.seconds)
        for name, measure in baselines.items():
            theirs[name].append((before[name] + baseline_seconds(setup, measure)) / 2)
        for name, seconds in peer.seconds().items() if peer else ():
            theirs.setdefault(name, []).append(seconds)
    print(f"  gapscope: {spread(ours, ' s')}", end="; ")
    print(f"peak memory {timed.peak_bytes / 1e9:.2f} GB; record {size / 1e6:.0f} MB")
    for name, seconds in theirs.items():
        ratios = [baseline / taken for baseline, taken in zip(seconds, ours, strict=True)]
        print(f"  {name}: {spread(seconds, ' s')}; gapscope is {spread(ratios, 'x')} as fast")
    work = operations(job, setup)
    share = work / statistics.median(ours) / product_rate(setup.device)
    print(f"  {work / 1e12:.1f} TFLOP in products: {share:.0%} of the machine's rate")


def baseline_seconds(
    setup: Setup, measure: bool, sample: float = 3.0, augment: Callable | None = None
) -> float:
    """One seed's steps for `sample` seconds after a warm-up, scaled to all steps and seeds."""
    config, facts, split = setup.config, setup.facts, setup.samples.train.of_seeds(slice(1))
    x, y = split.inputs()[0], split.labels[0]
    loss = torch.nn.CrossEntropyLoss(label_smoothing=config.train.label_smoothing)

    def seconds(steps: int) -> float:
        module = build_module(config, setup.dataset, 0).to(setup.device)
        batches = torch.randint(len(x), (steps, facts.batch_size), device=setup.device)
        started = time.perf_counter()
        train(module, loss, x, y, config.optimizer, batches, measure, augment)[1].item()
        return (time.perf_counter() - started) / steps

    seconds(3)
    steps = min(facts.steps, max(5, round(sample / seconds(5))))
    return seconds(steps) * facts.steps * facts.seeds


def tables_of(jobs: list[Job], folder: str) -> Tables:
    """Complete the jobs in this process, and analyse them as a study in `folder`."""
    for job in jobs:
        complete(job, Unattended())
    return analyse(StudyIndex(StudyFolder(Path(folder)), jobs))[0]


def work_seconds(config: Config, store: str | None = None) -> float:
    """One run's training, probes and tables in this process, so without start-up."""
    with tempfile.TemporaryDirectory() as folder:
        job = plan_sweep(Sweep([replace(config, store=store or folder)], {})).jobs[0]
        started = time.perf_counter()
        tables_of([job], folder)
        return time.perf_counter() - started


def family_costs() -> None:
    """What each family of measures adds to training, on the leaderboard's grid."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context) as pool:
        found = list(pool.map(_family_seconds, _LEADERBOARD_RUNS))
    totals = {name: sum(each[name] for each in found) for name in found[0]}
    for name, total in totals.items():
        print(f"  {name}: {total / len(found):.2f} s a run, {total / totals['training']:.2f}x")


def _family_seconds(run: int) -> dict[str, float]:
    """Seconds on one thread, as in the local pool. A family's cost includes its analysis."""
    torch.set_num_threads(1)
    config = compose_sweep(["experiment=leaderboard"]).configs[run]
    work_seconds(replace(config, measures=[], seeds=1, train=replace(config.train, epochs=1)))
    with tempfile.TemporaryDirectory() as store:
        costs = {"training": work_seconds(replace(config, measures=[]), store)}
        for name in config.measures:
            alone = replace(config, measures=[name])
            if name in _DURING_TRAINING:
                costs[name] = work_seconds(alone) - costs["training"]
            else:
                costs[name] = work_seconds(alone, store)
    return costs | {"all together": work_seconds(config) - costs["training"]}


def operations(job: Job, setup: Setup) -> float:
    """The floating-point operations in a run's matrix products and convolutions.

    torch counts them in one seed's first step and each probe's first point, which are scaled up.
    """
    network, facts, state = setup.network, setup.facts, setup.initial_state()
    weights, buffers = (
        {name: value[:1].to(setup.device) for name, value in tensors.items()}
        for tensors in (state.weights, state.buffers)
    )
    samples = setup.samples.of_seeds(slice(1))
    stack = Stack(torch.arange(1), [0], 0, weights, buffers, samples, network)
    batch = samples.train.part(slice(facts.batch_size))

    def step(examples: bool) -> None:
        found = network.gradients(weights, buffers, batch.inputs(), batch.labels, examples)
        for name in weights:
            found.sum(name)
        if found.examples is not None:
            GramMatrix.of(list(found.examples.values()), facts.batch_size)

    probes = [probe_class(name)(setup) for name in job.probes]
    total = facts.steps * _counted(partial(step, any(probe.needs_examples for probe in probes)))
    phases = {phase for probe in probes if (phase := probe.phase()) is not None}
    total += sum(phase.steps for phase in phases) * _counted(partial(step, False))
    for probe in probes:
        if isinstance(probe, ScheduledProbe):
            probe.start()
            point = _counted(partial(probe.before_step, stack, setup.config.optimizer.lr))
            total += point * len(probe.steps) / getattr(probe, "stride", 1)
    return total * facts.seeds


def _counted(work: Callable[[], object]) -> int:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(2, threads))  # on one thread, products bypass torch
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    torch.set_num_threads(threads)
    return counter.get_total_flops()
