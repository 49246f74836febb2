import copy
import math
from importlib.resources import files

import pytest
import torch
from gapscope.models.cnn import CNN
from gapscope.models.mlp import MLP
from gapscope.models.nin import NiN
from gapscope.models.resnet import ResNet18
from gapscope.models.vgg import VGG16
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

CONVOLUTIONAL = [CNN, NiN, ResNet18, VGG16]
MODELS = [MLP, *CONVOLUTIONAL]


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("mlp", (1, 14, 14), 26_506),
        ("cnn", (3, 16, 16), 47_642),
        ("nin", (3, 32, 32), 27 * 150 + (9 + 4) * 150**2 + 6 * 300 + 1_510),
        ("resnet18", (3, 32, 32), 11_173_962),
        # The usual 14,728,266, less the 4,224 biases that batch norm cancels.
        ("vgg16", (3, 32, 32), 14_728_266 - 4_224),
    ],
)
def test_default_configs_build_the_papers_models(name, shape, parameters):
    config = OmegaConf.create((files("gapscope.conf") / "model" / f"{name}.yaml").read_text())
    assert config.pop("name") == name
    with torch.device("meta"):
        assert size(instantiate(config, input_shape=shape, num_outputs=10)) == parameters


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (1, 14, 14), (1, 28, 28), (3, 32, 32), (2, 1, 20), (1, 70, 9)]
)
def test_any_image_size_gives_outputs_and_a_gradient_for_every_parameter(model, shape):
    net = model(input_shape=shape, num_outputs=7, width=3)
    outputs = net(torch.randn(4, *shape))
    assert outputs.shape == (4, 7)
    gradients = torch.autograd.grad(outputs.square().sum(), list(net.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("model", MODELS)
def test_a_deep_copy_computes_the_same_function(model):
    net = model(input_shape=(1, 8, 8), num_outputs=3, width=4)
    images = torch.randn(5, 1, 8, 8)
    assert torch.equal(copy.deepcopy(net)(images), net(images))


@pytest.mark.parametrize("model", MODELS)
def test_dropout_keeps_the_tensors_and_acts_only_in_training(model):
    images, nets = torch.randn(5, 1, 8, 8), []
    for rate in (0.0, 0.5):
        torch.manual_seed(0)
        nets.append(model(input_shape=(1, 8, 8), num_outputs=3, width=4, dropout=rate).eval())
    plain, dropping = nets
    torch.testing.assert_close(dropping.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(dropping(images), plain(images))
    assert not torch.equal(dropping.train()(images), plain.train()(images))


@pytest.mark.parametrize("model", [MLP, CNN, NiN, VGG16])
def test_backpack_gives_per_example_gradients(model):
    from backpack import backpack, extend
    from backpack.extensions import BatchGrad

    net = extend(model(input_shape=(1, 8, 8), num_outputs=3, width=4).double().eval())
    with backpack(BatchGrad()):
        net(torch.randn(5, 1, 8, 8).double().requires_grad_()).square().sum().backward()
    for parameter in net.parameters():
        torch.testing.assert_close(parameter.grad_batch.sum(0), parameter.grad)


@pytest.mark.parametrize("model", [MLP, CNN])
def test_weights_are_xavier_uniform_and_biases_zero(model):
    torch.manual_seed(0)
    for layer in model(input_shape=(3, 16, 16), num_outputs=10):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weight = layer.weight
            limit = math.sqrt(6 / (weight[0].numel() + weight[:, 0].numel()))
            assert 0.95 * limit < weight.abs().max() <= limit
            assert not layer.bias.any()


@pytest.mark.parametrize("depth", [0, 1, 4])
def test_mlp_depth_counts_hidden_layers(depth):
    net = MLP(input_shape=(5,), num_outputs=2, width=6, depth=depth)
    assert [layer.out_features for layer in net if isinstance(layer, nn.Linear)] == [
        *[6] * depth,
        2,
    ]


@pytest.mark.parametrize("model", CONVOLUTIONAL)
def test_convolutional_models_refuse_flat_inputs(model):
    with pytest.raises(ValueError, match=r"needs images.*\(10,\).*model=mlp"):
        model(input_shape=(10,), num_outputs=2)
