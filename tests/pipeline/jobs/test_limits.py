from dataclasses import is_dataclass
from typing import get_type_hints

import pytest
import torch
from gapscope.analysis.ranges import Range
from gapscope.pipeline import Recorder, extend, run
from gapscope.pipeline.config.checks import declaration
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.jobs import limits
from gapscope.pipeline.support.errors import UserError
from torch import nn

VECTORS = "probes.hessian.vectors=10000000"


@pytest.fixture(autouse=True)
def memory_of_16_gb(monkeypatch):
    monkeypatch.setattr(limits, "job_memory", lambda launcher: 16 * 10**9)


def whole_numbers(schema, prefix=""):
    for name, annotation in get_type_hints(schema, include_extras=True).items():
        if is_dataclass(annotation):
            yield from whole_numbers(annotation, f"{prefix}{name}.")
        elif (declared := declaration(annotation))[0] is int:
            yield prefix + name, declared[1]


def test_every_whole_number_of_the_config_has_an_upper_limit():
    ranges = dict(whole_numbers(Config))
    assert {"seeds", "probes.hessian.vectors", "analysis.shuffles"} <= ranges.keys()
    assert not [key for key, r in ranges.items() if not isinstance(r, Range) or 2**32 in r]


def record(*overrides, measures):
    data = torch.randn(40, 4), torch.arange(40) % 3
    parts = [[each[rows] for each in data] for rows in (slice(20), slice(20, 40))]
    optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters(), 0.1)
    options = {"measures": measures, "overrides": overrides, "epochs": 1, "batch_size": 10}
    return Recorder("own", model, nn.CrossEntropyLoss(), *parts, optimizer, **options)


def test_run_extend_and_the_recorder_refuse_a_size_and_a_product_of_sizes(train, tmp_path):
    train()
    before = sorted(tmp_path.rglob("*"))
    for family, key, message in (
        ("flatness", VECTORS, "at most 100,000"),
        ("topology", "probes.iterates.steps=50000", "GB of memory.*sizes under probes.iterates"),
    ):
        with pytest.raises(UserError, match=message):
            run([f"measures=[{family}]", key, "seeds=1", "out=other"])
        with pytest.raises(UserError, match=message):
            extend("study", [f"measures=[{family}]", key])
        with pytest.raises(UserError, match=message):
            record(key, measures=[family])
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "measures=[flatness] probes.perturbation.draws=10000 seeds=10000",
            "examples.*Lower seeds=10000 or the sizes under probes.perturbation",
        ),
        (
            "measures=[flatness] probes.hessian.vectors=100000 probes.along_training=100 "
            "seeds=1000 train.epochs=5",
            "examples.*Lower probes.along_training=100 or seeds=1000 or .* probes.hessian",
        ),
        (
            "measures=[pacbayes] probes.posterior.steps=1000000 seeds=10000",
            "examples.*probes.posterior",
        ),
        (
            "measures=[tails] probes.projections.directions=10000 model.width=10000",
            "memory for the probe projections.*Lower the sizes under probes.projections",
        ),
        (
            "measures=[topology] probes.iterates.dimensions=1000000 model.width=10000 seeds=200",
            "of disk.*seeds=200 or the sizes under probes.iterates",
        ),
        ("analysis.bootstrap=100000 seeds=10000", "analysis.bootstrap to at most 50000"),
    ],
)
def test_sizes_within_their_ranges_are_refused_together(plan, keys, message):
    with pytest.raises(UserError, match=message):
        plan(*keys.split())


def test_the_sizes_of_the_papers_pass_for_many_seeds(plan):
    sizes = "iterates.steps=5000", "hessian.vectors=1000", "gap.points=1000000", "along_training=50"
    families = "measures=[topology,flatness,tails,pacbayes]"
    assert plan(families, "seeds=30", "train.epochs=200", *(f"probes.{s}" for s in sizes)).jobs
