import numpy as np
import pytest
import torch
from gapscope.pipeline.engine import stack
from gapscope.pipeline.engine.hardware import Budget
from gapscope.pipeline.probes.ops import hessian
from gapscope.pipeline.reference.curvature import dense_hessian, hessian_trace, top_eigenvalue
from tiny_runs import example_losses
from torch import nn


@pytest.fixture
def problem(bench):
    def net():
        layers = [nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)]
        module = nn.Sequential(*layers)
        module.unused = nn.Parameter(torch.ones(2))
        return module

    return [net(), net()], torch.randn(40, 1, 3, 3), torch.arange(40) % 3


@pytest.mark.parametrize("scarce", [False, True])
def test_products_equal_the_dense_hessians(bench, problem, monkeypatch, scarce):
    if scarce:
        monkeypatch.setattr(hessian, "HESSIAN_GRAPH_BUDGET", Budget(0))
        monkeypatch.setattr(stack, "pass_values", lambda device: 0)
    nets, x, y = problem
    seeds, dense = (
        bench(*problem).stack,
        torch.stack([dense_hessian(net, example_losses, x, y) for net in nets]),
    )
    product = hessian.hessian_product(seeds, seeds.samples.train)
    for vector in torch.randn(2, 2, dense.shape[1]):
        expected = (dense @ vector.double()[..., None])[..., 0]
        np.testing.assert_allclose(product(vector), expected, atol=1e-5)
        forms = hessian.quadratic_forms(seeds, [seeds.samples.train], vector)
        np.testing.assert_allclose(forms[0], (expected * vector).sum(1), atol=1e-4)


def test_the_probes_agree_with_dense_float64_and_pyhessian(bench, problem):
    nets, x, y = problem
    case = bench(*problem)
    tops, draws = case.arrays("top_eigenvalue"), case.arrays("hessian")["test"]
    assert tops["converged"].all()
    for net, top, forms in zip(nets, tops["value"], draws, strict=True):
        dense = dense_hessian(net, example_losses, x, y)
        exact = torch.linalg.eigvalsh(dense)[-1].item()
        assert top == pytest.approx(exact, rel=1e-4)
        assert top_eigenvalue(net, example_losses, x, y) == pytest.approx(exact, rel=1e-3)
        error = (2 * (dense - dense.diag().diag()).square().sum()).sqrt().item()
        mean, stderr = hessian_trace(net, example_losses, x, y, 200)
        assert stderr == pytest.approx(error / 200**0.5, rel=0.3)
        assert mean == pytest.approx(dense.trace().item(), abs=4 * stderr)
        assert forms.mean() == pytest.approx(
            dense.trace().item(), abs=4 * error / len(forms) ** 0.5
        )


def test_the_references_handle_negative_curvature_and_leave_no_trace(bench):
    net, x, y = nn.Linear(2, 1, bias=False), torch.eye(2), torch.tensor([1.0, -5.0])
    state = torch.get_rng_state()

    def saddle(outputs, signs):
        return signs * outputs[:, 0] ** 2

    with torch.no_grad():
        assert top_eigenvalue(net, saddle, x, y) == pytest.approx(1, rel=1e-4)
        assert hessian_trace(net, saddle, x, y, 5) == pytest.approx((-4, 0))
    assert net.training and net.weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)


def test_lanczos_finds_each_algebraic_top_whatever_the_other_operators(bench):
    line = torch.linspace(0, 1, 300)
    spectra = torch.stack([line, 6 * line**9 - 5, line - 2, 0 * line, line / 0])
    start = torch.randn(5, 300)
    found = hessian.top_eigenvalues(lambda v: spectra * v, start, 1e-3)
    assert found["converged"].tolist() == [True] * 4 + [False]
    np.testing.assert_allclose(found["value"], [1, 1, -1, 0, np.nan], rtol=1e-3)
    alone = hessian.top_eigenvalues(lambda v: spectra[1] * v, start[1:2], 1e-3)
    assert alone["products"] == found["products"][1] < found["products"][0]
    assert alone["value"].item() == pytest.approx(found["value"][1].item(), rel=1e-6)
