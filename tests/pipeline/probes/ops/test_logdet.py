import numpy as np
import pytest
import torch
from gapscope.pipeline.engine.capture import ConvGeometry
from gapscope.pipeline.engine.per_example import Dense, Factored
from gapscope.pipeline.probes.ops.batch_logdet import statistics
from gapscope.pipeline.probes.ops.logdet import (
    GramMatrix,
    half_logdet,
    half_logdet_bracket,
    half_logdet_of_diagonal,
    half_logdets_of_diagonal,
    mean_and_diagonal,
    scatter_matrices,
)
from hypothesis import given
from hypothesis import strategies as st

SIZES = st.integers(1, 6)


def random_layer(seed, batch, positions, inputs, outputs):
    """A weight's block, and its gradients multiplied out by einsum."""
    generator = torch.Generator().manual_seed(seed)
    x, g = (
        torch.randn(2, batch, positions, size, generator=generator, dtype=torch.float64)
        for size in (inputs, outputs)
    )
    block = Factored(x.flatten(1, 2), Dense(g.flatten(1, 2)), positions)
    return block, torch.einsum("sbpi,sbpo->sbio", x, g).flatten(2)


@given(st.integers(0, 99), SIZES, SIZES, SIZES, SIZES)
def test_a_factored_block_acts_as_its_dense_matrix(seed, batch, positions, inputs, outputs):
    block, dense = random_layer(seed, batch, positions, inputs, outputs)
    weights = dense[:, :, :1].mT.repeat(1, 1 + seed % 3, 1)
    torch.testing.assert_close(block.dense(), dense)
    torch.testing.assert_close(block.gram, dense @ dense.mT)
    torch.testing.assert_close(block.combine(weights), weights @ dense)
    torch.testing.assert_close(block.project(dense), dense @ dense.mT)
    torch.testing.assert_close(block.total(), dense.sum(1))
    torch.testing.assert_close(block.squares(), dense.square().sum(1))


@given(st.integers(0, 99), st.integers(2, 40) | st.just(128), SIZES, SIZES, st.floats(1e-3, 1e3))
def test_log_dets_equal_the_covariances_and_rise_in_order(seed, batch, inputs, outputs, c):
    (first, a), (second, b) = (random_layer(seed + k, batch, 1, inputs, outputs) for k in (0, 1))
    blocks, scale = [first, second], c / (batch - 1)
    covariance = np.cov(torch.cat([a, b], 2)[0].T)
    size, trace = len(covariance), c * np.trace(covariance)
    products = GramMatrix.of(blocks, batch)
    chain = [
        half_logdet(scatter_matrices([products]), scale)[0, 0],
        sum(statistics([each], [scale])[1, 0, 0] for each in products.by_tensor(blocks, batch)),
        half_logdet_of_diagonal(mean_and_diagonal([(blocks, batch)])[1], scale)[0],
        size / 2 * np.log1p(trace / size),
        trace / 2,
    ]
    assert chain[0] == pytest.approx(np.linalg.slogdet(np.eye(size) + c * covariance)[1] / 2)
    own = [np.atleast_2d(np.cov(each[0].T)) for each in (a, b)]
    layers = sum(np.linalg.slogdet(np.eye(len(each)) + c * each)[1] for each in own) / 2
    assert chain[1] == pytest.approx(layers)
    assert chain[2] == pytest.approx(np.log1p(c * np.diag(covariance)).sum() / 2)
    assert (np.diff(chain) > -1e-9).all()


@given(st.integers(0, 99), st.floats(0, 8))
def test_the_binned_diagonal_is_never_low_and_hardly_high(seed, spread):
    generator = torch.Generator().manual_seed(seed)
    diagonal = (spread * torch.randn(3, 500, generator=generator)).exp()
    diagonal[1, ::2], diagonal[2, 0] = 0, torch.nan
    scales = torch.logspace(-6, 6, 13, dtype=torch.float64).expand(3, -1)
    exact = (scales[..., None] * diagonal[:, None]).log1p().sum(2) / 2
    ratios = half_logdets_of_diagonal(diagonal, scales) / exact
    assert ((ratios[:2] > 1 - 1e-12) & (ratios[:2] < 1.0003)).all()
    assert ratios[2].isnan().all()


@pytest.mark.parametrize("batch", [127, 128])
def test_a_padded_gram_matrix_has_the_same_log_det(batch):
    block, dense = random_layer(0, batch, 1, 20, 10)
    found = half_logdet(scatter_matrices([GramMatrix.of([block], batch)]), 1 / (batch - 1))
    assert found[0, 1] == pytest.approx(np.linalg.slogdet(np.eye(200) + np.cov(dense[1].T))[1] / 2)


PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(PAIRS, PAIRS, PAIRS, PAIRS, st.integers(1, 3))
def test_patches_equal_torch_s_unfold(kernel, stride, padding, dilation, channels):
    images, padding = torch.randn(2, channels, 7, 8), tuple(each - 1 for each in padding)
    expected = torch.nn.functional.unfold(images, kernel, dilation, padding, stride)
    expected = expected.unflatten(1, (channels, -1)).permute(0, 3, 2, 1).flatten(2)
    assert torch.equal(ConvGeometry(kernel, stride, padding, dilation).patches(images), expected)


def test_one_bad_matrix_leaves_the_others_log_dets_alone():
    matrices = torch.eye(3, dtype=torch.float64).repeat(3, 1, 1)
    matrices[1, 0, 0], matrices[2, 0, 0] = torch.nan, -2
    values = half_logdet(matrices, 1.0)
    assert values[0] == pytest.approx(1.5 * np.log(2))
    assert values[1].isnan()
    assert values[2] == pytest.approx(np.log(2))


@pytest.mark.parametrize(("rank", "top"), [(200, 1.0), (200, 1e5), (20, 100.0), (1, 50.0)])
def test_lanczos_covers_the_exact_log_det_within_its_stated_error(rank, top):
    generator = torch.Generator().manual_seed(rank)
    basis = torch.linalg.qr(torch.randn(200, rank, generator=generator))[0]
    spectrum = top / torch.arange(1, rank + 1) ** 1.5
    matrix = basis * spectrum @ basis.T
    start = torch.randint(2, (100, 1, 200), generator=generator) * 2.0 - 1
    traces = spectrum.sum().double().expand(100, 1)
    factors = torch.tensor([1, 0.01, 30.0]).double().expand(100, 3)
    groups = torch.ones(1, 1)
    found = half_logdet_bracket(lambda v: v @ matrix, start, traces, groups, 0.01, factors)
    for place, factor in enumerate(factors[0]):
        exact = float((factor * spectrum).log1p().sum() / 2)
        upper, width, deviation = (each[:, place, 0] for each in vars(found).values())
        errors, slack = upper - exact, 3e-4 * exact
        assert (errors.abs() <= 3 * deviation + width + slack).sum() >= 95
        noise = 3 * errors.std() / 10 + slack
        assert -noise < errors.mean() < noise + width.mean()
    anchored = found.anchored(factors == 1, spectrum.double().log1p().sum().expand(100, 1, 1) / 2)
    assert anchored.upper[:, 0].numpy() == pytest.approx(float(spectrum.log1p().sum() / 2))
    assert not anchored.width[:, 0].any() and not anchored.deviation[:, 0].any()
    assert anchored.upper[:, 2].std() <= found.upper[:, 2].std() + slack
