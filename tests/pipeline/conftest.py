"""Fixtures for tiny runs of code that a test writes into its working folder."""

import textwrap
from pathlib import Path

import pytest
from gapscope.pipeline import load
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.study import add_to_study

TINY = ["seeds=2", "train.epochs=1", "train.batch_size=20", "measures=[]", "out=study"]


@pytest.fixture
def write():
    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def plan():
    return lambda *overrides: plan_sweep(compose_sweep([*TINY, *overrides]))


@pytest.fixture
def train(plan):
    """A tiny run and its study, without the figures and the page."""

    def train(*overrides):
        planned = plan(*overrides)
        add_to_study(planned.out, planned.jobs, "gapscope run")
        for job in planned.jobs:
            complete(job, Unattended())
        return load(planned.out)

    return train
