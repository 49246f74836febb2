import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from gapscope.pipeline import cli
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.status_file import read_status
from gapscope.pipeline.store.study import add_to_study, open_study

TINY = ["seeds=2", "data.n_train=100", "train.epochs=2", "measures=[]", "device=cpu"]

# Its faults show only inside a run, and only while a file of their name exists. So a test can
# switch them on and off without changing the run's id or its numbers.
NET = """
import logging, os, signal, time
from pathlib import Path
from torch import nn


def is_training():
    log = Path(logging.getLogger("gapscope").handlers[0].baseFilename).read_text()
    return "with probes" in log.rpartition("took the run")[2]


class Net(nn.Module):
    def __init__(self, fault="none", note=""):
        super().__init__()
        self.fault, self.note, self.layer = fault, note, nn.Linear(64, 10)

    def forward(self, x):
        if logging.getLogger("gapscope").handlers and Path(self.fault).exists():
            if self.fault == "raise":
                raise ArithmeticError("the net broke")
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "tell":
                Path("told").write_text(self.note)
            if self.fault == "crawl" and is_training():
                time.sleep(0.2)
        return self.layer(x.flatten(1))
"""


class Lab:
    """A working folder whose own `models` and `pipeline` packages share names with gapscope's."""

    custom_model = ("model=custom", "model._target_=models.faulty.Net")

    def __init__(self):
        self.started = []

    def furnish(self):
        for package in ("models", "pipeline"):
            Path(package).mkdir()
            Path(package, "__init__.py").touch()
        Path("models/faulty.py").write_text(NET)

    def words(self, *overrides):
        return ["run", "-m", *TINY, "out=study", *overrides]

    def run(self, *overrides):
        return cli.main(self.words(*overrides))

    def plan(self, *overrides):
        plan = plan_sweep(compose_sweep(self.words(*overrides)[2:]))
        return add_to_study(plan.out, plan.jobs, "gapscope run").folder, plan.jobs

    def start(self, *overrides):
        process = subprocess.Popen(
            [sys.executable, "-m", "gapscope.pipeline", *self.words(*overrides)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "2"},
        )
        self.started.append(process)
        return process

    def jobs(self, out="study"):
        return open_study(out).jobs if Path(out, "study.json").exists() else []

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    def until_training(self, count=1):
        """Until that many runs have taken a step or two."""
        self.until(lambda: sum("Starting training" in self.log(j) for j in self.jobs()) >= count)
        time.sleep(1)

    def log(self, job):
        return job.folder.log.read_text() if job.folder.log.exists() else ""

    def recorded_states(self):
        return [read_status(job.folder).state for job in self.jobs()]

    def assert_as_undisturbed(self, *overrides, out="study"):
        assert self.run(*overrides, "out=calm", "store=calm-runs") == 0
        for table in ("seeds", "curves"):
            found, calm = (pd.read_parquet(f"{o}/tables/{table}.parquet") for o in (out, "calm"))
            pd.testing.assert_frame_equal(found, calm, check_exact=True)


@pytest.fixture
def lab(scratch_folder):
    made = Lab()
    made.furnish()
    yield made
    for process in made.started:
        process.kill()
        process.communicate()
