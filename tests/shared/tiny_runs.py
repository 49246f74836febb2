"""What the tests of several folders use to make small runs and to read them."""

from functools import partial

from gapscope.pipeline import load
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import add_to_study
from torch.nn.functional import cross_entropy

TINY = ["data.n_train=100", "data.n_test=100", "model.width=8", "train.batch_size=20"]
example_losses = partial(cross_entropy, reduction="none")


class PauseAfter(Unattended):
    """Lets a run go on for its first `checks` checks, and then stops it with a checkpoint."""

    def __init__(self, checks):
        self.left = checks

    def pausing(self):
        self.left -= 1
        return self.left < 0

    def paused(self):
        raise InterruptedError

    def progress(self, stage, fraction):
        assert 0 <= fraction <= 1


def finished(*overrides, control=None):
    """The job of one `TINY` run, completed without tables or figures."""
    job = plan_sweep(compose_sweep([*TINY, *overrides])).jobs[0]
    job.folder.path.mkdir(parents=True, exist_ok=True)
    complete(job, control or PauseAfter(float("inf")))
    return job


def stored_arrays(job):
    """The final state's arrays, and each probe's as `PROBE.NAME`."""
    arrays = read_arrays(job.folder.final)
    for name, key in job.probes.items():
        arrays |= {f"{name}.{k}": v for k, v in read_arrays(job.folder.probe(key)).items()}
    return arrays


def summary_of(overrides):
    """The summary of some runs, in the study `o` by default, without the figures and the page."""
    plan = plan_sweep(compose_sweep(["out=o", *overrides]))
    add_to_study(plan.out, plan.jobs, "gapscope run")
    for job in plan.jobs:
        complete(job, Unattended())
    return load(plan.out).summary
