"""Gradient statistics of many kinds of model against a plain float64 loop over the examples."""

import copy
from functools import partial

import pytest
import torch
from gapscope.pipeline.builders.fidelity import checked_network
from gapscope.pipeline.builders.model import as_built
from gapscope.pipeline.engine.backends import CapturedNetwork, MappedNetwork
from gapscope.pipeline.engine.hardware import numerics
from gapscope.pipeline.engine.network import tensors_of
from gapscope.pipeline.engine.plain import PlainNetwork
from gapscope.pipeline.engine.state import in_layout
from gapscope.pipeline.reference.gradients import looped_gradients
from torch import nn
from torch.nn import functional as F

LOSS = partial(F.cross_entropy, reduction="none")
CPU = torch.device("cpu")
BACKENDS = {CapturedNetwork: "batch", MappedNetwork: "vmap", PlainNetwork: "loop"}
# The survey takes five examples, so sequences of five could be mistaken for its batch.
VECTOR, SEQUENCE, IMAGE, TOKENS = (4,), (5, 4), (2, 5, 5), (5,)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.head = nn.Linear(4, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.function(self, x))


def linear():
    return nn.Linear(4, 4)


def one(layer, function=lambda layer, x: layer(x)):
    return Net(lambda net, x: function(net.layer, x), layer=layer)


def tied():
    net = Net(lambda net, x: net.b(net.a(x).tanh()), a=linear(), b=linear())
    net.b.weight = net.a.weight
    return net


def tied_embedding():
    net = Net(lambda net, x: net.table(x % 3).mean(1), table=nn.Embedding(3, 4))
    net.head.weight = net.table.weight
    return net


def residual(layer, x):
    out = layer(x)
    out += x
    return F.relu(out, inplace=True)


def zero_head(net):
    nn.init.zeros_(net.head.weight)
    return net


def with_random_weights(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def time_first(layer, x):
    return layer(x.transpose(0, 1)).tanh().mean(0)


def shared_table(net, x):
    return (x @ net.layer(net.table).T).tanh() @ net.table


def sorted_batch(layer, x):
    order = x[:, 0].argsort()
    return layer(x[order]).tanh()[order.argsort()]


def branching(net, x):
    return torch.stack([(net.a if row[0] > -0.5 else net.b)(row) for row in x])


def last_state(layer, x):
    outputs, state = layer(x)
    return outputs.mean(1) + (state[0] if isinstance(state, tuple) else state).sum((0, 2))[:, None]


def from_ones(layer, x):
    start = torch.ones(1, len(x), 10, dtype=x.dtype).split([4, 6], 2)
    return layer(x.transpose(0, 1), start)[0][-1]


def pooled(*layers):
    return one(nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def with_table():
    net = Net(shared_table, layer=linear())
    net.register_buffer("table", torch.randn(5, 4))
    return net


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)


# Each kind: how to build it, its input, and the path that it must get.
KINDS = {
    "plain": (lambda: one(linear()), VECTOR, "batch"),
    "layer norm": (lambda: one(nn.Sequential(linear(), nn.LayerNorm(4))), VECTOR, "batch"),
    "layer norm, twice at each position": (
        lambda: one(with_random_weights(nn.LayerNorm(4, 0.1)), lambda f, x: f(f(x).tanh()).mean(1)),
        SEQUENCE,
        "batch",
    ),
    "rms norm": (lambda: one(with_random_weights(nn.RMSNorm(4))), VECTOR, "batch"),
    "layer norm over two axes": (
        lambda: one(nn.LayerNorm(SEQUENCE), lambda f, x: f(x).tanh().mean(1)),
        SEQUENCE,
        "vmap",
    ),
    "convolution": (lambda: pooled(nn.Conv2d(2, 4, 3, 2, 1)), IMAGE, "batch"),
    "group norm": (lambda: pooled(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)), IMAGE, "vmap"),
    "grouped": (lambda: pooled(nn.Conv2d(2, 4, 3, padding="same", groups=2)), IMAGE, "vmap"),
    "embedding": (lambda: one(nn.Embedding(7, 4, 0), lambda f, x: f(x).mean(1)), TOKENS, "vmap"),
    "attention": (lambda: one(encoder(), lambda f, x: f(x)[:, 0]), SEQUENCE, "vmap"),
    "gru": (lambda: one(nn.GRU(4, 4, batch_first=True), last_state), SEQUENCE, "vmap"),
    "deep gru": (lambda: one(nn.GRU(4, 2, 2, False, True, 0, True), last_state), SEQUENCE, "vmap"),
    "lstm": (lambda: one(nn.LSTM(4, 2, 2, True, True, 0, True), last_state), SEQUENCE, "vmap"),
    "projected": (lambda: one(nn.LSTM(4, 6, 1, proj_size=4), from_ones), SEQUENCE, "vmap"),
    "rnn": (lambda: one(nn.RNN(4, 4, 1, "relu", True, True), last_state), SEQUENCE, "vmap"),
    "tied": (tied, VECTOR, "batch"),
    "tied embedding": (tied_embedding, TOKENS, "vmap"),
    "called twice": (lambda: one(linear(), lambda f, x: f(f(x).tanh())), VECTOR, "batch"),
    "bare": (lambda: one(nn.Parameter(torch.randn(4, 4)), lambda w, x: x @ w), VECTOR, "vmap"),
    "in place": (lambda: one(linear(), residual), VECTOR, "batch"),
    "changes its input": (lambda: one(linear(), lambda f, x: f(x.mul_(2))), VECTOR, "batch"),
    "frozen": (lambda: one(linear().requires_grad_(False)), VECTOR, "batch"),
    "unused": (lambda: one(linear(), lambda f, x: x), VECTOR, "vmap"),
    "batch first": (lambda: one(linear(), lambda f, x: f(x).tanh().mean(1)), SEQUENCE, "batch"),
    "time first": (lambda: zero_head(one(linear(), time_first)), SEQUENCE, "vmap"),
    "shared table": (lambda: zero_head(with_table()), VECTOR, "vmap"),
    "sorted batch": (lambda: zero_head(one(linear(), sorted_batch)), VECTOR, "vmap"),
    "branching": (lambda: Net(branching, a=linear(), b=linear()), VECTOR, "loop"),
}


def examples(shape, *size):
    x = torch.randint(7, (*size, *shape)) if shape is TOKENS else torch.randn(*size, *shape)
    return x, torch.randint(3, size)


def surveyed(module, shape):
    x, y = examples(shape, 5)
    x = x[x.flatten(1)[:, 0].argsort()]
    return checked_network(lambda seed: as_built(copy.deepcopy(module), x), LOSS, x, y, "Net")


def engine_gradients(network, modules, x, y):
    weights, buffers = (
        {name: torch.stack([each[name] for each in group]) for name in group[0]}
        for group in zip(*map(tensors_of, modules), strict=True)
    )
    weights = {name: in_layout(name, value, network.traits) for name, value in weights.items()}
    with numerics(CPU, network.module, exact=True), torch.no_grad():
        return network.gradients(weights, buffers, x, y, examples=True)


def looped(module, x, y):
    """Each trainable tensor's (batch, ...) gradients, in float64."""
    module, x = copy.deepcopy(module).double(), x.double() if x.is_floating_point() else x
    shapes = {name: p.shape for name, p in module.named_parameters() if p.requires_grad}
    found = zip(shapes, looped_gradients(module, LOSS, x, y), strict=True)
    return {name: rows.view(len(x), *shapes[name]) for name, rows in found}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_statistics_equal_a_loop_over_the_examples(kind):
    build, shape, path = KINDS[kind]
    torch.manual_seed(0)
    network = surveyed(build(), shape)
    assert (BACKENDS[type(network)], network.traits.stackable) == (path, path != "loop")
    for seeds, batch in [(1, 5), (3, 7)][: 1 + network.traits.stackable]:
        modules = [build() for _ in range(seeds)]
        for module in modules:
            nn.init.normal_(module.head.weight)
        x, y = examples(shape, seeds, batch)
        found = engine_gradients(network, modules, x, y)
        for seed, module in enumerate(modules):
            expected = looped(module, x[seed], y[seed])
            assert list(found.examples) == list(expected)
            for name, rows in expected.items():
                flat, close = rows.flatten(1), partial(torch.allclose, rtol=1e-3, atol=1e-4)
                assert found.examples[name].size == flat.shape[1]
                assert close(found.examples[name].gram[seed].double(), flat @ flat.T), name
                assert close(found.sum(name)[seed].double(), rows.sum(0)), name


def test_dropout_between_recurrent_layers_is_kept():
    network = surveyed(one(nn.GRU(4, 4, 2, True, True, 0.5), last_state), SEQUENCE)
    x, y = (part.expand(1, 2, *part.shape[2:]) for part in examples(SEQUENCE, 1, 1))
    first, second = (
        engine_gradients(network, [network.module], x, y).examples["head.bias"].dense()[0]
    )
    assert BACKENDS[type(network)] == "vmap" and not torch.allclose(first, second)


def test_with_dropout_each_example_has_one_mask_of_its_own_in_all_blocks():
    torch.manual_seed(0)
    module = one(nn.Sequential(linear(), nn.LayerNorm(4), nn.Dropout(0.5)))
    network = surveyed(module, VECTOR)
    assert network.traits.stochastic
    assert (BACKENDS[type(network)], network.traits.stackable) == ("vmap", False)
    x, y = examples(VECTOR, 1, 12)
    blocks = engine_gradients(network, [module], x, y).examples
    masks = blocks["layer.1.bias"].dense()[0] != 0
    assert len(masks.unique(dim=0)) > 4
    module.layer[2] = nn.Identity()
    rows = []
    for place, mask in enumerate(masks):
        module.function = lambda net, x, mask=mask: net.layer(x) * mask * 2
        rows.append(looped(module, x[0, place, None], y[0, place, None]))
    for name, block in blocks.items():
        flat = torch.cat([row[name] for row in rows]).flatten(1)
        assert torch.allclose(block.gram[0].double(), flat @ flat.T, 1e-3, 1e-4), name


def test_a_model_whose_gradients_vmap_gets_wrong_is_not_mapped():
    torch.manual_seed(0)
    table = nn.Parameter(torch.randn(7, 4))
    module = one(table, lambda table, x: F.embedding(x, table, padding_idx=0).mean(1))
    network = surveyed(module, TOKENS)
    seeds = 1 + network.traits.stackable
    x, y = examples(TOKENS, seeds, 9)
    found = engine_gradients(network, [module] * seeds, x, y)
    assert not found.sum("layer")[:, 0].any()
    assert not found.examples["layer"].dense()[:, :, :4].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: one(nn.BatchNorm1d(5), lambda f, x: f(x)[:, 0]),
        lambda: zero_head(one(linear(), lambda f, x: f(x - x.mean(0))[:, 0])),
        lambda: one(nn.GRU(4, 4), lambda f, x: f(x)[0][:, -1]),
    ],
    ids=["batch norm", "hidden behind a zero layer", "a forgotten batch_first"],
)
def test_a_model_that_mixes_its_batch_is_found_out(build):
    torch.manual_seed(0)
    assert surveyed(build(), SEQUENCE).traits.coupled
