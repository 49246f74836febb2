import copy
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.norms import margin_at
from gapscope.analysis.families.norms import FAMILY
from gapscope.analysis.status import Status
from gapscope.models.resnet import ResNet18
from gapscope.pipeline import load
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.probes.ops import weights as spectral_norms
from gapscope.pipeline.probes.ops.layers import anatomy_of
from gapscope.pipeline.probes.ops.weights import fold
from gapscope.pipeline.store.study import add_to_study
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

RANKED = {
    "bartlett_2002": 0.834799,
    "bartlett_2017": 1.838358,
    "neyshabur_2018": 1.911951,
    "neyshabur_2019": 1.173097,
}
WITH_CONSTANTS = dict(zip(RANKED, (24.0899, 3085.35, 404.907, 21.5103), strict=True))
WITH_CONSTANTS["bartlett_2002"] = (
    32 * 4 * 2.8 * math.log(4) ** 0.5 / 3 + 3 * math.log(2000) ** 0.5
) / 20**0.5
BOUNDS = {f"bound_{name}" for name in RANKED}
RAW = {
    "params": 12,
    "inverse_margin": 1 / 9,
    "log_spec_init_main": 7.25,
    "log_spec_orig_main": 29,
    "log_prod_of_spec_over_margin": 100 / 9,
    "log_prod_of_spec": 100,
    "fro_over_spec": 2.61,
    "log_sum_of_spec_over_margin": 20 / 3,
    "log_sum_of_spec": 20,
    "log_prod_of_fro_over_margin": 170 / 9,
    "log_prod_of_fro": 170,
    "log_sum_of_fro_over_margin": 2 * 170**0.5 / 3,
    "log_sum_of_fro": 2 * 170**0.5,
    "fro_dist": 9.75,
    "dist_spec_init": 7.25,
    "param_norm": 39,
    "path_norm": 55.08,
    "path_norm_over_margin": 6.12,
}
EXPECTED = RANKED | {f"bound_{name}": value for name, value in WITH_CONSTANTS.items()}
EXPECTED |= {n: math.log(x / 20) / 2 if "log_" in n else (x / 20) ** 0.5 for n, x in RAW.items()}
ANY = {"weight_norm": 39**0.5, "weight_distance": 9.75**0.5}
EXPECTED |= ANY
SUMS = {"params", "inverse_margin", "fro_over_spec", "fro_dist", "dist_spec_init", "param_norm"}
SUMS |= set(ANY)
PATHS = {"path_norm", "path_norm_over_margin"}
PRODUCTS = {name for name in RAW if name.startswith("log_")}
DEEP = set(RAW) | set(ANY) | set(RANKED) - {"neyshabur_2019"}
NO_MARGIN = {name for name in RAW if "margin" not in name and "main" not in name} | set(ANY)


def applicable(results):
    for result in results.values():
        assert result.values is not None or (result.status == Status.NOT_APPLICABLE and result.note)
    return {name for name, result in results.items() if result.values is not None}


def test_every_measure_has_its_known_value(net_t):
    found = {name: result.values[0] for name, result in net_t().results(FAMILY).items()}
    assert found == pytest.approx(EXPECTED, rel=3e-6, abs=1e-7)


def test_ranked_bounds_ignore_a_rescaling_that_keeps_the_function(net_t):
    results = net_t([(1, 1), (10, 0.1)]).results(FAMILY)
    for name, value in RANKED.items():
        assert results[name].values == pytest.approx([value, value], rel=3e-6)


def test_a_seed_without_a_positive_margin_gets_a_reason(net_t):
    for name, result in net_t([(1, 1), (1, -1)]).results(FAMILY).items():
        assert np.isfinite(result.values).tolist() == [True, name in NO_MARGIN]
        assert name in NO_MARGIN or "not positive" in result.undefined[1]


def test_without_initial_weights_the_other_measures_keep_their_values(net_t):
    results = net_t(start=False).results(FAMILY)
    needing = {"fro_dist", "dist_spec_init", "log_spec_init_main"}
    kept = set(RAW) - needing | {"bartlett_2002", "bound_bartlett_2002", "weight_norm"}
    assert applicable(results) == kept
    for name in kept:
        assert results[name].values[0] == pytest.approx(EXPECTED[name], rel=3e-6, abs=1e-7)


def two_layers(inputs, hidden, bias):
    return nn.Sequential(nn.Linear(inputs, hidden, bias), nn.ReLU(), nn.Linear(hidden, 3, bias))


def fitted(bench, last, first, x):
    return bench([last], x, last(x).argmax(1), [first])


def test_a_net_with_biases_has_the_bounds_of_the_same_function_without_them(bench):
    def bias_free(net):
        twin = two_layers(5, 7, bias=False)
        first, second = (torch.column_stack([net[i].weight, net[i].bias]) for i in (0, 2))
        twin[0].weight.data, twin[2].weight.data = torch.cat([first, torch.eye(5)[4:]]), second
        return twin

    last, first, x = two_layers(4, 6, True), two_layers(4, 6, True), torch.randn(30, 4) / 5
    padded = functional.pad(x, (0, 1), value=1.0)
    torch.testing.assert_close(bias_free(last)(padded), last(x))
    found = fitted(bench, last, first, x).results(FAMILY)
    expected = fitted(bench, bias_free(last), bias_free(first), padded).results(FAMILY)
    for name in BOUNDS:
        assert found[name].values == pytest.approx(expected[name].values, rel=1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_a_record_without_the_norms_of_biases_gives_all_that_needs_none(bench, bias):
    case = fitted(bench, two_layers(4, 6, bias), two_layers(4, 6, bias), torch.randn(30, 4))
    whole, arrays = case.results(FAMILY), case.arrays
    case.arrays = lambda name: {k: v for k, v in arrays(name).items() if "augmented" not in k}
    older = case.results(FAMILY)
    assert applicable(older) == set(EXPECTED) - (BOUNDS if bias else set())
    for name in applicable(older):
        np.testing.assert_array_equal(older[name].values, whole[name].values)


def test_a_bound_on_the_gap_counts_right_answers_below_the_margin(bench):
    net = nn.Sequential(nn.Linear(1, 1, False), nn.ReLU(), nn.Linear(1, 2, False))
    net[0].weight.data, net[2].weight.data = torch.ones(1, 1), torch.tensor([[1.0], [0]])
    # The margins are −1, −2, 3, 4, …, 100. So γ = 10, and 7 right answers lie below it.
    x, y = torch.arange(1.0, 101)[:, None], (torch.arange(100) < 2).long()
    theorem = 32 * math.log(2) ** 0.5 * 100 / (10 * 10) + 3 * (math.log(1e4) / 100) ** 0.5
    found = bench([net], x, y).results(FAMILY)["bound_bartlett_2002"].values
    assert found == pytest.approx([theorem + 0.07], rel=1e-9)


@pytest.mark.parametrize(("level", "rank"), [(0.1, 10), (0.29, 29), (0.001, 1), (1.0, 100)])
def test_the_margin_is_the_order_statistic_at_the_level(level, rank):
    assert margin_at(np.random.default_rng(0).permutation(100)[None] + 1.0, level) == rank


class Own(nn.Module):
    """Its layers are registered in another order than they are called."""

    def __init__(self, body, extra=None):
        super().__init__()
        self.last, self.extra, self.first, self.body = nn.Linear(6, 3), extra, nn.Linear(4, 6), body

    def forward(self, x):
        return self.last(self.body(self, self.first(x.view(len(x), -1))))


def add_in_place(net, h):
    out = net.extra(h.relu())
    out += h
    return out


def attend(net, h):
    h = h.view(-1, 3, 2)
    return net.extra(h, h, h)[0].flatten(1)


@pytest.mark.parametrize(
    ("body", "extra", "expected"),
    [
        (lambda net, h: functional.relu(h, inplace=True), None, set(EXPECTED)),
        (lambda net, h: net.extra(h).relu(), nn.BatchNorm1d(6), set(EXPECTED)),
        (lambda net, h: net.extra(h.relu()), nn.Dropout(), set(EXPECTED)),
        (lambda net, h: net.extra(h.relu()).relu(), nn.Linear(6, 6), DEEP),
        (lambda net, h: h, None, DEEP),
        (lambda net, h: h.tanh(), None, SUMS | PRODUCTS),
        (add_in_place, nn.Linear(6, 6), SUMS | PATHS),
        (lambda net, h: net.extra(net.extra(h).relu()), nn.Linear(6, 6), SUMS | PATHS),
        (lambda net, h: net.extra(h.relu()), nn.BatchNorm1d(6), SUMS),
        (lambda net, h: net.extra(h) + h, nn.BatchNorm1d(6), SUMS),
        (lambda net, h: net.extra(h), nn.LayerNorm(6), SUMS),
        (lambda net, h: 3 * h.relu(), None, SUMS),
        (attend, nn.MultiheadAttention(2, 1, batch_first=True), SUMS),
        (lambda net, h: functional.linear(h, net.extra.weight.T), nn.Linear(6, 6), SUMS),
        (lambda net, h: net.extra(h), weight_norm(nn.Linear(6, 6)), {"inverse_margin", *ANY}),
    ],
)
def test_only_the_measures_that_fit_a_users_net_have_values(bench, body, extra, expected):
    nets = [Own(body, extra)]
    results = bench(nets, torch.randn(9, 2, 2), torch.arange(9) % 3, nets).results(FAMILY)
    assert applicable(results) == expected


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(7, 4), nn.Parameter(torch.randn(1, 3, 4))
        self.start = nn.Parameter(torch.randn(1, 1, 4))
        self.block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.norm, self.head = nn.LayerNorm((3, 4)), nn.Linear(4, 3)
        self.tokens.requires_grad_(False)

    def forward(self, x):
        return self.head(self.norm(self.block(self.tokens(x) + self.positions + self.start))[:, 0])

    def matrices(self):
        block, attention = self.block, self.block.self_attn
        layers = self.tokens, attention.out_proj, block.linear1, block.linear2, self.head
        found = [self.positions[0], attention.in_proj_weight, *(each.weight for each in layers)]
        return [each.detach().double() for each in found]


def test_a_transformers_measures_are_those_of_its_matrices(bench):
    last, first, x = Encoder().eval(), Encoder(), torch.randint(7, (40, 3))
    case = fitted(bench, last, first, x)
    results = case.results(FAMILY)
    assert applicable(results) == SUMS
    assert all(word in results["bartlett_2017"].note for word in ("skip connections", "ReLU"))
    now, moves = last.matrices(), list(map(torch.sub, last.matrices(), first.matrices()))
    top = partial(torch.linalg.matrix_norm, ord=2)
    raw = {
        "params": sum(each.numel() for each in now),
        "param_norm": sum(each.norm() ** 2 for each in now),
        "fro_over_spec": sum((each.norm() / top(each)) ** 2 for each in now),
        "fro_dist": sum(each.norm() ** 2 for each in moves),
        "dist_spec_init": sum(top(each) ** 2 for each in moves),
    }
    expected = {name: (float(x) / 40) ** 0.5 for name, x in raw.items()}
    w, start = (
        torch.cat([p.detach().flatten() for p in net.parameters() if p.requires_grad]).double()
        for net in (last, first)
    )
    expected |= {"weight_norm": float(w.norm()), "weight_distance": float((w - start).norm())}
    assert {name: results[name].values[0] for name in expected} == pytest.approx(expected)
    case.config.probes.perturbation.draws = 1
    sums = case.arrays("perturbation")
    assert sums["squared_distance"] == pytest.approx([float(raw["fro_dist"])])


def test_a_record_from_before_the_weight_norm_keeps_its_rows_and_is_not_replayed(plan, train):
    keys = "data.n_train=40", "measures=[norms]"
    whole = train(*keys, "store=other", "out=other_study").summary.set_index("measure")
    (job,) = plan(*keys).jobs
    del job.probes["weight_norms"]
    add_to_study(Path("study"), [job], "gapscope run")
    complete(job, Unattended())
    older = load("study").summary.set_index("measure")
    assert set(older.index[older.status != whole.status]) == set(ANY)
    assert not any("replayed" in notice for notice in plan(*keys).notices)
    assert train(*keys).summary.set_index("measure")["mean"].equals(whole["mean"])


def test_layers_come_in_call_order_and_regression_has_no_margin(bench):
    nets = [Own(lambda net, h: h.relu())]
    nets[0].first.requires_grad_(False)
    case = bench(nets, torch.randn(9, 4), torch.randn(9, 3), nets)
    assert case.arrays("norms")["shared.rows"].tolist() == [6, 3]
    assert applicable(case.results(FAMILY)) == NO_MARGIN


def scrambled(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for value in (layer.running_mean, layer.running_var, *layer.parameters()):
                value.data.uniform_(0.5, 1.5)
    return module.eval()


def normed_net(affine=True):
    convolution = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, affine=affine), nn.ReLU(), nn.Flatten()]
    return scrambled(nn.Sequential(*convolution, nn.Linear(12, 3, False), nn.BatchNorm1d(3)))


@pytest.mark.parametrize(
    "make", [normed_net, lambda: normed_net(False), lambda: scrambled(ResNet18((2, 4, 4), 3, 2))]
)
def test_folding_leaves_the_logits_unchanged(bench, make):
    x = torch.randn(6, 2, 4, 4)
    stack = bench([make(), make()], x, torch.arange(6) % 3).stack
    net = fold(anatomy_of(stack.network.module, x).layers, stack.weights, stack.buffers)
    assert len(net.parameters) == 2 * len(net.layers)
    tensors = net.tensors(net.parameters)
    folded = stack.network.outputs(tensors, {}, stack.samples.train.inputs(), False)
    torch.testing.assert_close(folded, stack.outputs(stack.samples.train), rtol=0, atol=1e-5)


def test_a_normed_net_has_the_norms_of_the_net_that_torch_fuses(bench):
    def fused(net):
        first = nn.utils.fuse_conv_bn_eval(net[0], net[1])
        return nn.Sequential(first, net[2], net[3], nn.utils.fuse_linear_bn_eval(net[4], net[5]))

    last, first, data = normed_net(), normed_net(), (torch.randn(6, 2, 4, 4), torch.arange(6) % 3)
    plain = bench([fused(last)], *data, [fused(first)]).arrays("norms")
    found = bench([last], *data, [first]).arrays("norms")
    for name, expected in plain.items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)


def spectral_norms_of(bench, layer, shape):
    net = nn.Sequential(layer, nn.Flatten())
    arrays = bench([net], torch.randn(2, *shape), torch.arange(2)).arrays("norms")
    return arrays["weight.spectral_reshaped"].item(), arrays["weight.spectral_fft"].item()


def test_known_kernels_have_their_spectral_norms(bench):
    ones = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.ones_(ones.weight)
    assert spectral_norms_of(bench, ones, (1, 8, 8)) == pytest.approx((3, 9))
    assert spectral_norms_of(bench, ones, (1, 2, 1)) == pytest.approx((3, 9))
    point = nn.Conv2d(3, 4, 1)
    expected = torch.linalg.matrix_norm(point.weight.flatten(1), 2).item()
    assert spectral_norms_of(bench, point, (3, 5, 5)) == pytest.approx((expected, expected))


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        (nn.Conv2d, (5, 6), {"kernel_size": 3}),
        (nn.Conv2d, (7, 5), {"kernel_size": (3, 1), "dilation": 2}),
        (nn.Conv2d, (4, 5), {"kernel_size": 3, "groups": 2}),
        (nn.Conv1d, (9,), {"kernel_size": 5}),
        (nn.Conv3d, (3, 4, 3), {"kernel_size": 3}),
    ],
)
def test_the_fft_norm_is_that_of_the_circular_matrix(bench, monkeypatch, kind, size, options):
    monkeypatch.setattr(spectral_norms, "pass_values", lambda device: 500)
    layer = kind(4, 2, padding="same", padding_mode="circular", bias=False, **options)
    basis = torch.eye(4 * math.prod(size), dtype=torch.float64).view(-1, 4, *size)
    expected = torch.linalg.matrix_norm(copy.deepcopy(layer).double()(basis).flatten(1), 2).item()
    assert spectral_norms_of(bench, layer, (4, *size))[1] == pytest.approx(expected, rel=1e-10)
