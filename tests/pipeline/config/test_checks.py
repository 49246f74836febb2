import math
from dataclasses import dataclass, is_dataclass
from typing import get_type_hints

import numpy as np
import pytest
from gapscope.analysis.ranges import Count, Fraction, Range
from gapscope.pipeline.config.checks import check_config, check_fields, check_value, declaration
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.schema import Config, DataConfig, LauncherConfig
from gapscope.pipeline.support.errors import UserError


def declared(schema, prefix=""):
    for name, annotation in get_type_hints(schema, include_extras=True).items():
        if is_dataclass(annotation):
            yield from declared(annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, *declaration(annotation)[:2]


def check(*overrides):
    check_config(compose_sweep(overrides).configs[0])


def test_every_numeric_key_has_a_range():
    numeric = {key: allowed for key, kind, allowed in declared(Config) if kind in (int, float)}
    assert {"seeds", "data.n_train", "probes.gap.points", "analysis.tau"} <= numeric.keys()
    assert [key for key, allowed in numeric.items() if not isinstance(allowed, Range)] == []


def test_a_probes_settings_may_be_of_any_type():
    @dataclass
    class Settings:
        rho: Fraction = 0.05
        exact: bool = False
        draws: Count | None = None

    check_fields(Settings())
    with pytest.raises(UserError, match=r"Set probes\.new\.rho to a number above 0 and below 1\."):
        check_fields(Settings(rho=1), "probes.new.")


@pytest.mark.parametrize("value", [0, 10**7 + 1, 1.5, "3", True, None, math.nan, math.inf])
def test_a_count_is_a_whole_number_in_its_range(value):
    for good in (1, 10**7, np.int64(3)):
        check_value("draws", good, Count)
    with pytest.raises(UserError, match="whole number of at least 1 and at most 10,000,000"):
        check_value("draws", value, Count)


def test_unusual_values_that_mean_something_are_accepted():
    check("probes.perturbation.draws=1", "model.depth=0", "first_seed=0")
    check("model=custom", "model._target_=my_nets.Net", "model.width=0.5")
    check_fields(DataConfig(separator=";", decimal="comma"))
    check_fields(LauncherConfig(checkpoint_seconds=math.inf))


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        *[
            (f"model={name} model.width=0", "model.width to a whole number of at least 1 ")
            for name in ("mlp", "cnn", "nin", "resnet18", "vgg16")
        ],
        ("model.width=null", "model.width to a whole number"),
        ("model.depth=-1", "model.depth to a whole number of at least 0 "),
        ("model=nin model.depth=0", "model.depth to a whole number of at least 1 "),
        ("model=custom model._target_=gapscope.models.mlp.MLP model.width=0", "model.width to"),
        ("optimizer.lr=inf", "optimizer.lr to a number above 0"),
        ("optimizer.momentum=1", "optimizer.momentum to a number of at least 0 and below 1"),
        ("data.separator=x", "Choose from: comma, pipe, semicolon, space, tab"),
    ],
)
def test_a_value_out_of_range_is_refused_with_its_range(command, remedy):
    with pytest.raises(UserError, match=remedy):
        check(*command.split())
