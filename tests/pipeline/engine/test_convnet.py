"""The kernels of a small convolutional net, against autograd in float64."""

import copy
from dataclasses import replace

import pytest
import torch
from gapscope.models.cnn import CNN
from gapscope.pipeline.engine.arithmetic import cross_entropy
from gapscope.pipeline.engine.backends import CapturedNetwork
from gapscope.pipeline.engine.convnet import FusedConvNet, convnet_layers
from gapscope.pipeline.engine.kernels import compiler
from gapscope.pipeline.engine.network import Mask, tensors_of
from gapscope.pipeline.engine.per_example import Dense
from gapscope.pipeline.engine.survey import stacked, survey
from torch import nn


@pytest.fixture(autouse=True)
def one_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=["host", "AVX2"])
def each_processor(request):
    processor = compiler.host()
    if request.param == "AVX2" and processor.has("avx512f"):
        processor = replace(processor, name="haswell", features="+avx,+avx2,+fma")
    library = compiler.Library(processor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "library", lambda: library)
        yield


def setting(shape, width, seeds=2, batch=5):
    torch.manual_seed(0)
    modules = [CNN(shape, 3, width) for _ in range(seeds)]
    for module in modules:
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, 0.05, 0.1)
    x, y = torch.randn(seeds, batch, *shape), torch.randint(3, (seeds, batch))
    x[..., : shape[1] // 2, :] = 0  # a flat background ties the maxima
    network = survey(modules[0], cross_entropy, x[0], y[0])
    assert type(network) is FusedConvNet
    return modules, network, stacked(list(map(tensors_of, modules)), network.traits), x, y


@pytest.mark.parametrize(
    ("shape", "width"),
    [((3, 16, 16), 32), ((1, 14, 14), 3), ((2, 9, 20), 17), ((7, 1, 5), 45), ((1, 35, 33), 6)],
)
@pytest.mark.usefixtures("each_processor")
def test_outputs_and_gradients_are_those_of_autograd(shape, width, monkeypatch):
    modules, network, tensors, x, y = setting(shape, width)
    monkeypatch.setattr(CapturedNetwork, "_call", None)  # the module itself must not run
    with torch.no_grad():
        outputs = network.outputs(*tensors, x, False)
        found, bare = (network.gradients(*tensors, x, y, examples) for examples in (True, False))
    for seed, module in enumerate(copy.deepcopy(each).double() for each in modules):
        losses = cross_entropy(logits := module(x[seed].double()), y[seed])
        torch.testing.assert_close(outputs[seed], logits.float())
        torch.testing.assert_close(found.losses[seed], losses.float())
        each = [torch.autograd.grad(v, module.parameters(), retain_graph=True) for v in losses]
        for name, parts in zip(network.traits.shapes, zip(*each, strict=True), strict=True):
            rows = torch.stack(parts)
            gram = rows.flatten(1) @ rows.flatten(1).T
            assert torch.equal(found.sum(name), bare.sum(name))
            assert (found.sum(name)[seed] - rows.sum(0)).norm() <= 1e-5 * rows.norm(), name
            assert (found.examples[name].gram[seed] - gram).norm() <= 1e-5 * gram.norm(), name


def test_dropout_masks_act_in_the_kernels_as_in_the_module(monkeypatch):
    modules, network, (weights, _), x, y = setting((2, 20, 18), 5)
    dropping = CNN((2, 20, 18), 3, 5, dropout=0.5).double()
    masks = {name: 2.0 * torch.randint(2, (2, 5, 7)) for name in ("12.1.mask", "14.1.mask")}
    traits = replace(network.traits, masks=dict.fromkeys(masks, Mask(torch.Size([7]), 0.5)))
    assert convnet_layers(dropping)
    network = FusedConvNet(dropping, cross_entropy, traits)
    monkeypatch.setattr(CapturedNetwork, "_call", None)
    with torch.no_grad():
        outputs = [network.outputs(weights, masks, x, training)[1] for training in (False, True)]
        found = network.gradients(weights, masks, x, y, True)
    dropping.load_state_dict(modules[1].state_dict())
    dropping[12][1].mask, dropping[14][1].mask = (mask[1] for mask in masks.values())
    for training, ours in zip((False, True), outputs, strict=True):
        logits = dropping.train(training)(x[1].double())
        torch.testing.assert_close(ours, logits.float())
    cross_entropy(logits, y[1]).sum().backward()
    for name, parameter in dropping.named_parameters():
        assert (found.sum(name)[1] - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name


def test_a_diverged_seed_has_no_finite_loss_and_leaves_the_other_alone():
    _, network, (weights, buffers), x, y = setting((1, 8, 8), 4)
    with torch.no_grad():
        before = network.gradients(weights, buffers, x, y, True)
        weights["0.weight"][0, 1, 0, 2, 2] = torch.nan
        after = network.gradients(weights, buffers, x, y, True)
    assert after.losses[0].isnan().all()
    assert all(torch.equal(after.sum(name)[1], before.sum(name)[1]) for name in weights)


@pytest.mark.parametrize(
    ("place", "layer"),
    [
        (0, nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")),
        (0, nn.Conv2d(1, 4, 3, padding=1, bias=False)),
        (0, nn.Conv2d(1, 4, 5, padding=2)),
        (1, nn.AvgPool2d(2)),
        (1, nn.MaxPool2d(2, ceil_mode=True)),
        (1, nn.MaxPool2d(2, 1)),
        (2, nn.Tanh()),
    ],
)
def test_any_other_layer_rules_the_kernels_out(place, layer):
    module = CNN((1, 16, 16), 3, 4)
    assert convnet_layers(module)
    module[place] = layer
    assert not convnet_layers(module)


def test_a_convolution_without_its_pool_goes_through_autograd():
    module = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
    x, y = torch.randn(5, 1, 4, 4), torch.randint(3, (5,))
    network = survey(module, cross_entropy, x, y)
    outputs = network.outputs(*stacked([tensors_of(module)], network.traits), x[None], False)
    torch.testing.assert_close(outputs[0], module(x))


@pytest.mark.parametrize(("batch", "size", "vectors"), [(1, 2048, 1), (7, 2061, 2), (8, 4096, 1)])
@pytest.mark.usefixtures("each_processor")
def test_long_rows_are_summed_and_projected_as_in_float64(batch, size, vectors):
    torch.manual_seed(0)
    block = Dense(torch.randn(2, batch, size + 3)[..., :size])
    weights, directions = torch.randn(2, batch, vectors).mT, torch.randn(2, vectors, size)
    rows = block.values.double()
    for found, expected in (
        (block.total(), rows.sum(1)),
        (block.squares(), rows.square().sum(1)),
        (block.combine(weights), weights.double() @ rows),
        (block.project(directions), directions.double() @ rows.mT),
    ):
        assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()
