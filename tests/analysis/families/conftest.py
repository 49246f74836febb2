import pytest
from gapscope.pipeline import load
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.study import add_to_study


@pytest.fixture
def run():
    """The summary of some runs, in the study `o` by default, without the figures and the page."""

    def run(overrides):
        plan = plan_sweep(compose_sweep(["out=o", *overrides]))
        add_to_study(plan.out, plan.jobs, "gapscope run")
        for job in plan.jobs:
            complete(job, Unattended())
        return load(plan.out).summary

    return run
