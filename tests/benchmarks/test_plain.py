"""The plain ways that `make bench ARGS=wide` times must find gapscope's numbers."""

import numpy as np
import pytest
import torch
from gapscope.analysis import diameter, enclosing_ball, hurst, kernel_mi
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.reference.gradients import half_logdet, looped_gradients
from pytest import approx


class Untimed:
    seconds = 0

    def add(self, count, work, *arguments):
        return work(*arguments)


@pytest.mark.parametrize("model", ["model.width=64", "model=cnn model.width=2"])
def test_the_plain_ways_find_the_measures_of_a_run(benchmarks, model, tmp_path):
    plain = benchmarks("plain.families")
    series = ("gradient_series", "frozen_series", "projections", "iterates")
    overrides = [
        *f"{model} seeds=4 data.n_train=60 data.n_test=60 train.epochs=2 optimizer=sgld".split(),
        *("train.supersample=true", "probes.hessian.vectors=2", "probes.perturbation.draws=2"),
        *(f"probes.{name}.steps=32" for name in series),
        f"measures=[{','.join(plain.WAYS).removeprefix('gap,').replace('kernel,', '')}]",
    ]
    config = compose_sweep(overrides).configs[0]
    benchmarks("training").work_seconds(config, str(tmp_path))
    run, found = plain.Run.stored(config, str(tmp_path)), {}
    for name in ("gap", *config.measures):
        found |= plain.WAYS[name](run, Untimed())
    ours = run.study.seeds.query("seed == 0 and variant == 'standard'").set_index("measure").value
    assert len(found) >= 11
    assert found == approx(ours[list(found)].to_dict(), rel=2e-3, abs=1e-6)


def test_the_plain_estimators_agree_with_the_library(benchmarks):
    plain = benchmarks("plain.estimators")
    x, noise = np.random.default_rng(0).standard_normal((2, 20, 201))
    found = kernel_mi(x, x + noise, shuffles=10)
    assert plain.mutual_information(x, x + noise, 10) == approx((found.value, found.null))
    assert [way(x) for way in plain.DIAMETERS] == approx([diameter(x)] * 2)
    assert plain.ball_radius(x) == approx(enclosing_ball(x).radius)
    assert plain.whittle(x.T) == approx(hurst(x.T).value, abs=0.005)


def test_both_plain_quadratures_estimate_the_exact_log_det(benchmarks):
    networks = benchmarks("plain.networks")
    torch.manual_seed(0)
    module = benchmarks("custom_model").Net((100,), 10, 16)
    x, y = torch.randn(300, 100), torch.randint(10, (300,))
    tensors = looped_gradients(module, networks.losses, x, y)
    parts = [torch.cat(tensors, 1), *tensors]
    stored = [networks.stored_half_logdet(part, 2.0) for part in parts]
    assert networks.half_logdets_by_passes(module, x, y, 2.0) == approx(stored, rel=1e-3)
    assert stored[0] == approx(float(half_logdet(parts[0], 2.0)), rel=0.1)
