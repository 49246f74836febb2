"""The stacked passes under torch's real dispatch for CUDA, which needs no GPU."""

from importlib.resources import files

import pytest
import torch
from fake_cuda import CUDA, backward, fake_cuda, survey_as_on_a_gpu
from gapscope.pipeline.builders.fidelity import checked_network
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import survey
from gapscope.pipeline.engine.cuda_graphs import can_be_graphed
from tiny_runs import example_losses
from torch import nn

pytestmark = pytest.mark.skipif(
    not torch.backends.cudnn.is_available(), reason="this build of torch has no CUDA dispatch"
)

# Each model's keys, and whether it keeps the channels-last layout on a GPU.
MODELS = {
    "mlp": ("model.width=4 model.dropout=0.1", False),
    "cnn": ("model.width=4", True),
    "nin": ("model.width=4 model.depth=1", False),
    "resnet18": ("model.width=2", False),
    "vgg16": ("model.width=2", False),
    "transformer": ("data=modular model.width=8 model.heads=2 model.dropout=0.1", False),
}


def with_batch_norm(seed, training=True):
    torch.manual_seed(seed)
    norm = nn.BatchNorm2d(4) if training else FrozenNorm(4).eval()
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


class FrozenNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def examples():
    return torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(5) % 3


def test_every_built_in_model_is_listed():
    names = {file.name for file in (files("gapscope.conf") / "model").iterdir()}
    assert names == {f"{name}.yaml" for name in [*MODELS, "custom"]}


@pytest.mark.parametrize("model", MODELS)
def test_a_built_in_model_is_stacked_and_graphed_on_a_gpu(monkeypatch, model):
    keys, channels_last = MODELS[model]
    survey_as_on_a_gpu(monkeypatch)
    config = compose_sweep([f"model={model}", *keys.split()]).configs[0]
    setup = Setup.of(config, torch.device("cpu"))
    network, traits = setup.network, setup.traits
    assert traits.stackable, traits.refused
    assert traits.coupled or not network.loops_over_examples, traits.refused
    assert traits.channels_last == channels_last
    assert can_be_graphed(network)

    weights, buffers = survey.stacked([setup.template] * 3, traits)
    masks = {name: torch.ones(3, 7, *mask.shape) for name, mask in traits.masks.items()}
    x, y = (part[:21].unflatten(0, (3, 7)) for part in (setup.dataset.x, setup.dataset.y))
    with fake_cuda(network.module, weights, buffers | masks, x, y) as fakes:
        gradients = network.gradients(*fakes, examples=not traits.coupled)
        sums = {name: gradients.sum(name) for name in weights}
        grams = [block.gram for block in (gradients.examples or {}).values()]
    assert {name: each.shape for name, each in sums.items()} == {
        name: each.shape for name, each in weights.items()
    }
    assert [each.shape for each in grams] == [(3, 7, 7)] * (0 if traits.coupled else len(weights))
    assert {each.device for each in (gradients.losses, *sums.values(), *grams)} == {CUDA}


@pytest.mark.parametrize("training", [True, False], ids=["batch norm", "frozen batch norm"])
def test_a_user_s_net_gives_up_channels_last_for_its_stacks_and_says_why(monkeypatch, training):
    def network():
        return checked_network(
            lambda seed: with_batch_norm(seed, training), example_losses, *examples(), "net"
        )

    assert network().traits.channels_last
    survey_as_on_a_gpu(monkeypatch)
    traits = network().traits
    assert traits.stackable
    assert not traits.plain
    assert not traits.channels_last
    assert "is_contiguous inside of vmap" in traits.refused["the channels-last layout"]


def test_a_large_net_keeps_channels_last_and_its_graph(monkeypatch):
    survey_as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(survey, "fills_the_device", lambda traits: True)
    network = checked_network(with_batch_norm, example_losses, *examples(), "net")
    assert network.traits.channels_last
    assert not network.traits.stackable
    assert not network.traits.plain
    network.loss = lambda outputs, y: example_losses(outputs, y)  # a function, as the built-in ones
    assert can_be_graphed(network)


def test_the_fake_backward_pass_is_autograd_s():
    module, (x, y) = with_batch_norm(0), examples()
    parameters = list(module.parameters())
    found, expected = (
        grad(example_losses(module(x), y).sum(), parameters)
        for grad in (backward, torch.autograd.grad)
    )
    torch.testing.assert_close(found, list(expected))
