"""Users run several threads and the other tests run one. The numbers must be the same."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gapscope.analysis.families import NAMES, family
from gapscope.pipeline import load
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import hardware, stack
from gapscope.pipeline.engine import threads as workers
from gapscope.pipeline.engine.network import Traits
from gapscope.pipeline.engine.threads import Division, Team, divide_cores
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.study import add_to_study

CPU = torch.device("cpu")
KEYS = """
    data.n_train=60 data.n_test=100 train.batch_size=10 train.epochs=2 optimizer.lr=0.05
    analysis.beta=0.1 probes.hessian.vectors=4 probes.posterior.steps=5 probes.posterior.draws=50
    probes.perturbation.draws=2 probes.iterates.steps=300 probes.gradient_series.steps=256
    probes.frozen_series.steps=256 probes.projections.steps=256
"""
OTHERS = [name for name in NAMES if name != "supersample"]
# Each run's keys and families. Supersamples rule the family `kernel` out.
RUNS = {
    "mlp": ("model.width=8 seeds=10", OTHERS),
    "cnn": ("model=cnn model.width=2 seeds=4", ["information", "norms", "flatness"]),
    "pairs": ("train.supersample=true seeds=20 train.supersample_seeds=10", ["supersample"]),
}
DIVISIONS = {
    "a stack for each worker": Division(4, Team(3, 1)),
    "helpers for one stack": Division(20, Team(1, 2), Team(3, 1)),
}


def values(model, name):
    run_keys, families = RUNS[model]
    keys = [*KEYS.split(), *run_keys.split(), f"measures=[{','.join(families)}]"]
    plan = plan_sweep(compose_sweep([*keys, f"out={name}/study", f"store={name}/runs"]))
    add_to_study(plan.out, plan.jobs, "gapscope run")
    complete(plan.jobs[0], Unattended())
    study = load(plan.out)
    assert "failed" not in set(study.summary.status)
    return study.summary.set_index(["measure", "variant"])[["mean", "status"]]


@pytest.fixture(scope="module")
def alone():
    found = {}

    def alone(model):
        if model not in found:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(workers, "divide_cores", lambda *_: Division(20, Team(1, 1)))
                found[model] = values(model, "alone")
        return found[model]

    return alone


@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("model", RUNS)
def test_every_family_has_the_numbers_of_one_thread(alone, monkeypatch, model, name):
    expected = alone(model)
    monkeypatch.setattr(workers, "divide_cores", lambda *_: DIVISIONS[name])
    monkeypatch.setattr(stack, "pass_values", lambda device: 2**14)  # so there is work to share
    found = values(model, "shared")
    for each in RUNS[model][1]:
        names = [measure.name for measure in family(each).measures]
        assert expected["mean"][expected.index.isin(names, 0)].notna().any(), each
    assert found.status.equals(expected.status)
    close = np.isclose(found["mean"], expected["mean"], 2e-3, 1e-6, equal_nan=True)
    assert close.all(), found["mean"][~close].compare(expected["mean"][~close])


SMALL = Traits({"w": (10, 64)}, stackable=True, activations=100, gradient_size=100)
LARGE = Traits({"w": (512, 784)}, stackable=True, activations=2000, gradient_size=2000)


@pytest.mark.parametrize(
    ("traits", "seeds", "threads"),
    [
        (SMALL, 10, 1),
        (LARGE, 100, 4),
        (replace(LARGE, stochastic=True, stackable=False), 100, 1),
        (replace(LARGE, plain="it has hooks", stackable=False), 100, 1),
    ],
)
def test_only_a_large_stack_that_draws_nothing_gets_several_workers(
    monkeypatch, traits, seeds, threads
):
    monkeypatch.setattr(hardware, "total_memory", lambda device: 2**35)
    found = divide_cores(traits, seeds, 50, CPU, 4)
    assert found.workers.threads == threads
    assert found.workers.threads * found.workers.cores_each <= 4
    assert found.helpers is None or not traits.draws


@pytest.mark.parametrize(("width", "cores_each"), [(128, 1), (8192, 4)])
def test_a_compiled_perceptron_keeps_to_one_core_a_stack_until_it_is_large(width, cores_each):
    traits = Traits({"weight": (width, 200)}, stackable=True, activations=400, gradient_size=400)
    division = divide_cores(traits, 96, 50, CPU, 32, compiled=True)
    assert division.workers == Team(8, cores_each)
