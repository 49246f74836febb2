"""Two seeds of a config, trained for two short epochs through the real pipeline."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ...analysis.arrays import Array
from ...analysis.record import SHARED
from ..config import probes as sizes
from ..config.compose import Sweep
from ..config.schema import Config
from ..planning import plan_sweep
from ..run_setup import Setup
from ..runner import Unattended, complete
from ..store.arrays import read_arrays
from ..store.job import Job

SERIES = 32
VECTORS = 64
DRAWS = 2
_STEPS_PER_EPOCH = 8
_EXAMPLES = 500
_SKIPPED_PROBES = ("perturbation", "frozen_series")


def short_jobs(config: Config, store: Path) -> list[Job]:
    """One finished run, once with the exact whole-set log-det and once with Lanczos's."""

    def planned(config: Config) -> Job:
        job = plan_sweep(Sweep([config], {})).jobs[0]
        return replace(
            job, probes={n: k for n, k in job.probes.items() if n not in _SKIPPED_PROBES}
        )

    config = replace(config, store=str(store), seeds=2, plugins=[], launcher=Config().launcher)
    data, batch = planned(replace(config, measures=[])).config.data, config.train.batch_size
    assert data.n_train and data.n_test
    n_train = min(data.n_train, _STEPS_PER_EPOCH * batch, max(_EXAMPLES, batch))
    config = replace(
        config,
        data=replace(data, n_train=n_train, n_test=min(data.n_test, _EXAMPLES)),
        train=replace(config.train, epochs=2, stop_loss=None),
        measures=["information", "trajectory", "flatness"],
    )
    probes = sizes.ProbeSettings(
        snapshots=sizes.SnapshotSettings(2 * _STEPS_PER_EPOCH + 1),
        gradient_series=sizes.GradientSeriesSettings(128, SERIES),
        hessian=sizes.HessianSettings(VECTORS),
        noised_losses=sizes.NoisedLossSettings(2, DRAWS, max(n_train, _EXAMPLES)),
    )
    jobs = [
        planned(
            replace(
                config,
                probes=replace(probes, covariance=sizes.CovarianceSettings(exact_up_to=side)),
            )
        )
        for side in (20_000, 0)
    ]
    for job in jobs:
        complete(job, Unattended())
    return jobs


class ShortRun:
    """The second seed of a finished job, on the CPU."""

    def __init__(self, job: Job) -> None:
        self.job, self.setup = job, Setup.of(job.config, torch.device("cpu"))
        samples = self.setup.samples.of_seeds(slice(1, 2))
        self.train, self.test = (
            (s.inputs()[0], s.labels[0]) for s in (samples.train, samples.test)
        )

    def probe(self, name: str, job: Job | None = None) -> dict[str, Array]:
        job = job or self.job
        arrays = read_arrays(job.folder.probe(job.probes[name]))
        return {name: v if name.startswith(SHARED) else v[1] for name, v in arrays.items()}

    def module(self, step: int | None = None) -> nn.Module:
        """At a step, or with the final weights and buffers."""
        final = read_arrays(self.job.folder.final)
        tensors = {n: v[1] for n, v in final.items() if n.startswith(("weights.", "buffers."))}
        if step is not None:
            tensors |= {n: v[step] for n, v in self.probe("snapshots").items() if n in tensors}
        named = {name.partition(".")[2]: torch.tensor(value) for name, value in tensors.items()}
        return self.setup.network.module_with(named)
