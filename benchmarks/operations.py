"""The arithmetic in a run's matrix products and convolutions."""

from collections.abc import Callable
from functools import partial

import torch
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.engine.stack import Stack
from gapscope.pipeline.probes import probe_class
from gapscope.pipeline.probes.base import ScheduledProbe
from gapscope.pipeline.probes.ops.logdet import GramMatrix
from gapscope.pipeline.store.job import Job
from torch.utils.flop_counter import FlopCounterMode


def _counted(work: Callable[[], object]) -> int:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(2, threads))  # on one thread, products bypass torch
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    torch.set_num_threads(threads)
    return counter.get_total_flops()


def operations(job: Job, setup: Setup) -> float:
    """torch's count for one seed's first step and each probe's first point, scaled up."""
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
