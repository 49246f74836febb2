from dataclasses import replace
from functools import partial

import pytest
import torch
from gapscope.models.cnn import CNN
from gapscope.models.mlp import MLP
from gapscope.pipeline.builders.model import with_stand_ins
from gapscope.pipeline.engine.network import Network
from gapscope.pipeline.engine.state import in_layout
from gapscope.pipeline.engine.survey import survey, tensors_of
from torch import nn

LOSS = partial(nn.functional.cross_entropy, reduction="none")
SHAPE = (2, 9, 8)


def with_head(*layers):
    features = nn.Sequential(*layers)(torch.zeros(1, *SHAPE)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 3))


def surveyed(build):
    torch.manual_seed(0)
    x, y = torch.randn(7, *SHAPE), torch.randint(3, (7,))
    module = with_stand_ins(build())
    x[:, :, :4] = 0  # a flat background ties the maxima
    return module, survey(module, LOSS, x, y), x[None], y[None]


CHAINS = {
    "mlp": lambda: MLP(SHAPE, 3, width=5, depth=2),
    "cnn": lambda: CNN(SHAPE, 3, width=4),
    "ReLU first, overlapping pools": lambda: with_head(
        nn.Conv2d(2, 3, (3, 2), padding=(1, 0)), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)
    ),
    "strides, dilation, no pool or bias": lambda: with_head(
        *(nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.ReLU()),
        *(nn.Conv2d(3, 4, 2, dilation=2), nn.ReLU(), nn.Conv2d(4, 2, 1), nn.ReLU()),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_written_out_passes_equal_autograd_s(name):
    module, traits, x, y = surveyed(CHAINS[name])
    assert traits.chain is not None
    weights = {k: in_layout(k, v[None], traits) for k, v in tensors_of(module)[0].items()}
    direct, general = (
        Network(module, LOSS, each) for each in (traits, replace(traits, chain=None))
    )
    with torch.no_grad():
        torch.testing.assert_close(direct.outputs(weights, {}, x, False)[0], module(x[0]))
        ours, bare = (direct.gradients(weights, {}, x, y, examples) for examples in (True, False))
        expected = general.example_gradients(weights, {}, x, y)
    LOSS(module(x[0]), y[0]).sum().backward()
    for key, parameter in module.named_parameters():
        torch.testing.assert_close(ours.sum(key)[0], parameter.grad)
        torch.testing.assert_close(ours.examples[key].dense(), expected[key].dense())
        assert torch.equal(ours.sum(key), bare.sum(key))


def hooked():
    module = with_head(nn.Conv2d(2, 3, 3), nn.ReLU())
    module[1].register_forward_hook(lambda layer, inputs, output: 1.0001 * output)
    return module


def ending_in_a_reused_relu():
    """Its outputs start out positive, where that ReLU does nothing."""
    module = with_head(nn.Conv2d(2, 3, 3), nn.ReLU())
    nn.init.constant_(module[-1].bias, 5)
    return module.append(module[1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_head(nn.Conv2d(2, 3, 3), nn.Tanh()),
        lambda: with_head(nn.Conv2d(2, 3, 3), nn.AvgPool2d(2), nn.ReLU()),
        lambda: with_head(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
        lambda: with_head(nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), nn.ReLU()),
        lambda: with_head(nn.Conv2d(2, 3, 3), nn.Conv2d(3, 3, 3), nn.ReLU()),
        hooked,
        ending_in_a_reused_relu,
    ],
)
def test_any_other_net_takes_the_general_path(build):
    assert surveyed(build)[1].chain is None
