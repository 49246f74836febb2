"""The backend that the survey picks, and its gradients against autograd's."""

from functools import partial

import pytest
import torch
from gapscope.models.cnn import CNN
from gapscope.models.mlp import MLP
from gapscope.pipeline.builders.vmap_layers import with_stand_ins
from gapscope.pipeline.engine.backends import CapturedNetwork, FusedPerceptron, MappedNetwork
from gapscope.pipeline.engine.convnet import FusedConvNet
from gapscope.pipeline.engine.network import Network, tensors_of
from gapscope.pipeline.engine.survey import stacked, survey
from torch import nn

LOSS = partial(nn.functional.cross_entropy, reduction="none")
SHAPE = (2, 9, 8)


def with_head(*layers):
    features = nn.Sequential(*layers)(torch.zeros(1, *SHAPE)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 3))


def perceptron(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 4), *middle, nn.Linear(4, 3))


def surveyed(build):
    """The network, its tensors as a stack of one seed, and a batch."""
    torch.manual_seed(0)
    x, y = torch.randn(7, *SHAPE), torch.randint(3, (7,))
    module = with_stand_ins(build())
    x[:, :, :4] = 0  # a flat background ties the maxima
    network = survey(module, LOSS, x, y)
    return network, stacked([tensors_of(module)], network.traits), x[None], y[None]


def hooked():
    module = perceptron(nn.ReLU())
    module[2].register_forward_hook(lambda layer, inputs, output: 1.0001 * output)
    return module


def ending_in_a_reused_relu():
    """Its outputs start out positive, where that ReLU does nothing."""
    module = perceptron(nn.ReLU())
    nn.init.constant_(module[-1].bias, 5)
    return module.append(module[2])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes += self.training
        return x


class Branching(nn.Module):
    def forward(self, x):
        return x if x.abs().sum() > -1 else -x


NETS = {
    "mlp": (lambda: MLP(SHAPE, 3, width=5, depth=2), FusedPerceptron),
    "tanh": (lambda: perceptron(nn.Tanh()), CapturedNetwork),
    "hooked": (hooked, CapturedNetwork),
    "reused ReLU": (ending_in_a_reused_relu, CapturedNetwork),
    "cnn": (lambda: CNN(SHAPE, 3, width=4), FusedConvNet),
    "ReLU first, overlapping pools": (
        lambda: with_head(
            nn.Conv2d(2, 3, (3, 2), padding=(1, 0)), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)
        ),
        CapturedNetwork,
    ),
    "strides, dilation, no pool or bias": (
        lambda: with_head(
            *(nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.ReLU()),
            *(nn.Conv2d(3, 4, 2, dilation=2), nn.ReLU(), nn.Conv2d(4, 2, 1), nn.ReLU()),
        ),
        CapturedNetwork,
    ),
    "layer norm": (lambda: perceptron(nn.LayerNorm(4)), CapturedNetwork),
    "group norm": (lambda: perceptron(nn.GroupNorm(1, 4)), MappedNetwork),
    "branching": (lambda: perceptron(Branching()), Network),
}


@pytest.mark.parametrize("name", NETS)
def test_each_net_gets_its_backend_and_autograd_s_gradients(name):
    build, backend = NETS[name]
    network, tensors, x, y = surveyed(build)
    assert type(network) is type(network.copy()) is backend
    module = network.module
    with torch.no_grad():
        torch.testing.assert_close(network.outputs(*tensors, x, False)[0], module(x[0]))
        ours, bare = (network.gradients(*tensors, x, y, examples) for examples in (True, False))
        looped = Network(module, LOSS, network.traits).example_gradients(*tensors, x, y)
    LOSS(module(x[0]), y[0]).sum().backward()
    for key, parameter in module.named_parameters():
        torch.testing.assert_close(ours.sum(key)[0], parameter.grad)
        torch.testing.assert_close(ours.examples[key].gram, looped[key].gram, rtol=1e-4, atol=1e-5)
        assert torch.equal(ours.sum(key), bare.sum(key))


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.GroupNorm(1, 4), Branching()], ids=str)
def test_only_the_step_itself_moves_the_buffers(layer):
    network, (weights, buffers), x, y = surveyed(lambda: perceptron(Counting(), layer))
    with torch.no_grad():
        network.example_gradients(weights, buffers, x, y)
        assert buffers["2.passes"] == 0
        network.gradients(weights, buffers, x, y, examples=True)
        assert buffers["2.passes"] == 1


@pytest.mark.parametrize(
    ("layer", "way", "reason"),
    [
        (Branching(), "vmap over examples", "RuntimeError"),
        (nn.GroupNorm(1, 4), "a single pass", "2.weight is not"),
    ],
)
def test_the_traits_say_why_a_faster_backend_was_refused(layer, way, reason):
    assert surveyed(lambda: perceptron(layer))[0].traits.refused[way].startswith(reason)
