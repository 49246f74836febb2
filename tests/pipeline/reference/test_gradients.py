import pytest
import torch
from gapscope.pipeline.reference import gradients
from tiny_runs import example_losses
from torch import nn


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(6, 4), torch.arange(6) % 2


def test_all_ways_find_the_same_gradients(batch):
    module = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    module[0].bias.requires_grad_(False)
    looped = gradients.looped_gradients(module, example_losses, *batch)
    with gradients.extended(module) as copy:
        torch.testing.assert_close(
            gradients.backpack_gradients(copy, example_losses, *batch), looped
        )
    torch.testing.assert_close(gradients.vmap_gradients(module, example_losses)(*batch), looped)
    mean = gradients.batch_gradient(module, example_losses, *batch)
    torch.testing.assert_close(mean, torch.cat(looped, 1).mean(0))


def test_the_statistics_are_those_of_the_dense_covariance(batch):
    tensors = list(batch[0].double().split([1, 3], 1))
    matrix = torch.eye(4) + 0.5 * batch[0].double().T.cov()
    assert gradients.covariance_statistics(tensors, 0.5) == pytest.approx(
        {
            "trace": float(matrix.trace() - 4),
            "logdet": float(matrix.logdet() / 2),
            "layers": float(matrix[0, 0].log() + matrix[1:, 1:].logdet()) / 2,
            "diagonal": float(matrix.diagonal().log().sum() / 2),
        }
    )
