"""The compiled kernels against float64, for this CPU and for those with narrower vectors."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from gapscope.pipeline.engine.arithmetic import Arithmetic
from gapscope.pipeline.engine.kernels import (
    compiler,
    convolutions,
    noise,
    products,
    rows,
    streams,
    symmetric,
)
from gapscope.pipeline.engine.kernels.compiler import Kernel, Library, Queue
from gapscope.pipeline.engine.kernels.language import Processor
from gapscope.pipeline.engine.per_example import Dense, Factored
from gapscope.pipeline.engine.rng import GaussianNoise, stream
from gapscope.pipeline.probes.ops.batch_logdet import (
    Pivots,
    diagonal_half_logdet,
    scatter,
    statistics,
)
from hypothesis import given, settings
from hypothesis import strategies as st

SEEDS, GUARD = 3, 777.0
SIDES = st.integers(1, 23) | st.sampled_from([31, 32, 33, 50, 64, 65, 100, 130, 300])
HOST = compiler.host()


class ManyNarrowRegisters(Processor):
    """The tiles of Arm's NEON, in instructions that run here."""

    lanes, registers = 4, 32


PROCESSORS = {"host": HOST}
if HOST.has("avx2"):
    PROCESSORS["like Arm"] = ManyNarrowRegisters(HOST.triple, "x86-64", "")
if HOST.has("avx512f"):
    PROCESSORS["AVX2"] = replace(HOST, name="haswell", features="+avx,+avx2,+fma")


@pytest.fixture(scope="module", autouse=True)
def one_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=PROCESSORS)
def each_processor(request):
    library = Library(PROCESSORS[request.param])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "library", lambda: library)
        yield


def run(add, *arguments, seeds=SEEDS, **options):
    queue = Queue(seeds)
    add(queue, *arguments, **options)
    queue.run()


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def guarded(values):
    """A copy of `values` inside a border, and a check that nothing wrote to the border."""
    whole = torch.full([len(values), *(side + 2 for side in values.shape[1:])], GUARD).to(values)
    inner = whole[(slice(None), *[slice(1, -1)] * (values.dim() - 1))]
    inner.copy_(values)
    return inner, lambda: int((whole == GUARD).sum()) == whole.numel() - values.numel()


@settings(max_examples=100)
@given(SIDES, SIDES, SIDES, st.sets(st.sampled_from(["left", "right", "shared", *"brgtk"])))
def test_a_product_and_what_follows_it_equal_float64(each_processor, m, k, n, has):
    left = random(0, SEEDS, k, m).mT if "left" in has else random(0, SEEDS, m, k)
    right = random(1, SEEDS, n, k).mT if "right" in has else random(1, SEEDS, k, n)
    if "shared" in has:
        left = left[:1].expand_as(left)
    bias, gate, times, old = random(2, SEEDS, n), *random(3, 3, SEEDS, m, n)
    out, untouched = guarded(old if "k" in has else old * math.nan)
    expected, options = 0.5 * left.double() @ right.double() + 2, {"scale": 0.5, "offset": 2}
    if "b" in has:
        expected, options["bias"] = expected + bias[:, None], bias
    if "g" in has:
        expected, options["gate"] = expected * (gate > 0), gate
    if "t" in has:
        expected, options["times"] = expected * times, times
    if "k" in has:
        expected, options["keep"] = expected + 0.9 * old, 0.9
    if "r" in has:
        expected, options["relu"] = expected.relu(), True
    run(products.multiply, out, left, right, **options)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=3e-6 * (k + 5))
    assert untouched()


def test_relu_passes_nan_on_and_other_seeds_are_spared(each_processor):
    left, right, out = random(0, SEEDS, 7, 9), random(1, SEEDS, 9, 70), torch.empty(SEEDS, 7, 70)
    left[1, 2, 3] = math.nan
    run(products.multiply, out, left, right, relu=True)
    assert out[1, 2].isnan().all() and out.isnan().sum() == 70
    alone = torch.empty(1, 7, 70)
    run(products.multiply, alone, left[2:], right[2:], relu=True, seeds=1)
    assert torch.equal(alone[0], out[2])


def test_tensors_of_other_shapes_or_types_are_refused():
    out, left, right = torch.empty(SEEDS, 4, 6), random(0, SEEDS, 4, 5), random(1, SEEDS, 5, 6)
    for wrong in (
        (out, left, right[:, 1:]),
        (out[:, 1:], left, right),
        (out, left[1:], right),
        (out, left.double(), right),
        (torch.empty(SEEDS, 6, 4).mT, left, right),
    ):
        with pytest.raises(ValueError, match="Expected"):
            run(products.multiply, *wrong)


@settings(max_examples=30)
@given(SIDES, SIDES, st.sampled_from([0.01, 1, 30, 1e4]))
def test_cross_entropy_and_its_gradient_equal_float64(each_processor, batch, classes, spread):
    logits = random(0, SEEDS, batch, classes) * spread
    labels = torch.randint(classes, (SEEDS, batch), generator=torch.Generator().manual_seed(0))
    (losses, first), (gradients, second) = guarded(logits[..., 0]), guarded(logits)
    run(rows.softmax_loss, losses, gradients, logits, labels)
    exact = logits.double().requires_grad_()
    expected = -exact.log_softmax(2).gather(2, labels[..., None])[..., 0]
    torch.testing.assert_close(losses.double(), expected, rtol=4e-7, atol=4e-7)
    slopes = torch.autograd.grad(expected.sum(), exact)[0]
    torch.testing.assert_close(gradients.double(), slopes, rtol=0, atol=4e-7)
    assert first() and second()


def test_cross_entropy_is_not_finite_where_torchs_is_not(each_processor):
    odd = [[math.nan, 0, 1], [0, math.nan, 1], [math.inf, 0, 1], [0, -math.inf, 1], [0, 1, 2.0]]
    logits, labels = torch.tensor([odd]), torch.tensor([[0, 0, 1, 0, 3]])
    losses, gradients = torch.empty(1, 5), torch.empty(1, 5, 3)
    run(rows.softmax_loss, losses, gradients, logits, labels, seeds=1)
    assert losses[0].isnan().tolist() == [True, True, True, False, True]
    assert losses[0, 3] == pytest.approx(math.log(1 + math.e))


@settings(max_examples=30)
@given(SIDES, SIDES)
def test_gathering_adding_and_summing_equal_torch(each_processor, count, size):
    pool, picked = random(0, 40, size), torch.empty(SEEDS, count, size)
    places = torch.randint(40, (count, SEEDS), generator=torch.Generator().manual_seed(0)).T
    run(rows.gather, picked, pool, places)
    assert torch.equal(picked, pool[places])
    total, untouched = guarded(picked[:, 0])
    run(rows.sum_rows, total, picked)
    run(rows.add_scaled, total, picked[:, 0], 0.25, 2.0)
    expected = 2 * picked.double().sum(1) + picked[:, 0] / 4
    torch.testing.assert_close(total.double(), expected, rtol=1e-5, atol=2e-6 * count)
    assert untouched()
    run(rows.gather, picked, pool, places + 40)
    assert picked.isnan().all()


@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 2, 3, 17]), min_size=1, max_size=4), st.data())
def test_a_copy_between_any_layouts_equals_torchs(each_processor, sizes, data):
    axes = range(1, len(sizes) + 1)
    source = random(0, SEEDS, *sizes).permute(0, *data.draw(st.permutations(axes)))
    flipped = data.draw(st.lists(st.sampled_from(axes), unique=True))
    out, untouched = guarded(torch.zeros(source.shape))
    run(rows.copy, out, source, flipped)
    assert torch.equal(out, source.flip(flipped)) and untouched()
    with pytest.raises(ValueError, match="Expected"):
        run(rows.copy, out, source[..., 1:])


@pytest.mark.parametrize("size", [1, 37])
def test_adams_direction_and_averages_equal_float64(each_processor, size):
    gradient, mean, root = random(0, 3, SEEDS, size)
    corrections = torch.tensor([[0.1, 0.001], [0.5, 0.3], [1, 1]])
    tensors, checks = zip(*map(guarded, (gradient, mean, root**2)), strict=True)
    run(rows.adam, *tensors, corrections, (0.9, 0.999), 1e-3)
    first = 0.9 * mean.double() + 0.1 * gradient.double()
    second = 0.999 * root.double() ** 2 + 0.001 * gradient.double() ** 2
    direction = first / corrections[:, :1] / ((second / corrections[:, 1:]).sqrt() + 1e-3)
    for found, expected in zip(tensors, (direction, first, second), strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-7)
    assert all(check() for check in checks)


def box_muller(seed, position, pairs):
    """The draws as stored runs had them, from NumPy's own generator."""
    bits = stream("test noise", seed).bit_generator.advance(position)
    level, angle = bits.random_raw(pairs).view(np.int32).reshape(2, -1)
    uniform = (np.abs(level.astype(np.float32)) + np.float32(0.5)).astype(float) / 2**31
    radius, angle = np.sqrt(-2 * np.log(uniform)), angle * (np.pi / 2**31)
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])


@settings(max_examples=30)
@given(SIDES | st.just(20_001), st.integers(0, 2**62))
def test_noise_is_box_muller_of_numpys_stream(each_processor, pairs, position):
    out, untouched = guarded(torch.zeros(SEEDS, 2 * pairs))
    states = noise.stream_states([stream("test noise", seed) for seed in range(SEEDS)])
    run(noise.draw_normal, out, states, torch.tensor([position]))
    expected = [box_muller(seed, position, pairs) for seed in range(SEEDS)]
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-6)
    assert untouched()


@pytest.mark.parametrize("size", [7, 5_001, 30_001])
def test_a_steps_noise_has_its_place_in_the_stream(size):
    source, step = GaussianNoise("test", [4, 9], size, torch.device("cpu")), 5
    block, offset = divmod(step, source.steps)
    expected = box_muller(9, block * source.pairs, source.pairs)[offset * size :][:size]
    parts = [torch.ones(2, 3), torch.ones(2, size - 3)]
    source.move_to(step)
    source.add(arithmetic := Arithmetic.on(parts[0]), parts, 0.5)
    arithmetic.finish()
    np.testing.assert_allclose(source.at(step)[1], expected, rtol=0, atol=2e-6)
    np.testing.assert_allclose(torch.cat(parts, 1)[1], 1 + expected / 2, rtol=0, atol=2e-6)


@settings(max_examples=25)
@given(SIDES.filter(lambda side: side < 256), st.floats(1e-4, 10), st.sampled_from([5, 512, 2100]))
def test_a_batchs_log_det_equals_that_of_its_dense_gradients(each_processor, batch, scale, long):
    first, second = Dense(random(0, SEEDS, batch, 20)), Dense(random(1, SEEDS, batch, 3))
    blocks = [Factored(random(2, SEEDS, batch, 37), first, 1), first]
    blocks += [Factored(random(3, SEEDS, batch, 20), second, 1), Dense(random(4, SEEDS, batch, 5))]
    blocks += [Dense(random(5, SEEDS, batch, long) / long**0.5)]
    places = min(4, 256 // batch)  # as a small convolution has
    inputs, outputs = random(6, SEEDS, batch * places, 18), random(7, SEEDS, batch * places, 7)
    blocks.insert(0 if batch % 2 else 2, Factored(inputs, Dense(outputs), places))
    found = scatter(blocks, batch, scale)
    assert isinstance(found, Pivots)
    gradients = torch.cat([block.dense() for block in blocks], 2).double()
    centred = gradients - gradients.mean(1, keepdim=True)
    matrices = torch.eye(batch) + scale * centred @ centred.mT
    expected = (
        centred.square().sum((1, 2)),
        matrices.logdet() / 2,
        gradients.square().sum(2).amax(1),
    )
    torch.testing.assert_close(
        statistics([found], [scale])[:, 0], torch.stack(expected), rtol=2e-6, atol=1e-9
    )
    diagonal = (scale * centred.square().sum(1)).log1p().sum(1) / 2
    # A batch of one has no scatter, and only the rounding of its squares is left.
    rounding = 2**-24 * scale * expected[2].max().item()
    torch.testing.assert_close(
        diagonal_half_logdet(blocks, batch, scale), diagonal, rtol=2e-6, atol=rounding
    )


def test_an_indefinite_or_diverged_seed_spoils_no_other():
    values = random(0, SEEDS, 30, 40)
    values[0] = (values[0, :, :1] * values[0, :1]) * 1e6  # of rank one, and huge
    values[1, 2, 3] = math.inf
    logdets = statistics([scatter([Dense(values)], 30, 1.0)], [1.0])[1, 0]
    alone = statistics([scatter([Dense(values[2:])], 30, 1.0)], [1.0])[1, 0]
    exact = (values[0] - values[0].mean(0)).double().square().sum().log1p() / 2
    assert exact - 1e-3 < logdets[0] < math.inf
    assert diagonal_half_logdet([Dense(values)], 30, 1.0).isnan().tolist() == [False, True, False]
    assert logdets[1].isnan() and logdets[2] == alone[0]


def test_every_kernel_compiles_for_arm():
    arm = Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    try:
        compiler._machine(arm)
    except RuntimeError:
        pytest.skip("this build of LLVM has no Arm target")
    modules = compiler, convolutions, noise, products, rows, streams, symmetric
    for kernel in {v for each in modules for v in vars(each).values() if isinstance(v, Kernel)}:
        assert compiler.machine_code(kernel, arm)[18] == 183  # ELF's number for AArch64


def sums_by(library, monkeypatch):
    monkeypatch.setattr(compiler, "library", lambda: library)
    run(rows.sum_rows, out := torch.empty(SEEDS, 2), torch.ones(SEEDS, 5, 2))
    return out.unique().tolist()


def test_machine_code_is_kept_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPSCOPE_KERNELS", str(tmp_path))
    assert sums_by(Library(HOST), monkeypatch) == [5]
    (path,) = tmp_path.glob("sum_rows-*")
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + bytes(len(whole) - 100))
    assert sums_by(Library(HOST), monkeypatch) == [5] and path.read_bytes() == whole
    monkeypatch.setattr(compiler, "machine_code", None)
    assert sums_by(Library(HOST), monkeypatch) == [5]


def test_kernels_run_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GAPSCOPE_KERNELS", str(tmp_path / "file" / "kernels"))
    assert sums_by(Library(HOST), monkeypatch) == [5]


def test_threads_may_compile_and_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPSCOPE_KERNELS", str(tmp_path))
    library, together = Library(HOST), threading.Barrier(4)
    monkeypatch.setattr(compiler, "library", lambda: library)

    def pivots(number):
        gram, out = torch.eye(60).expand(200, -1, -1) * number, torch.empty(200, 3, 60).double()
        together.wait()
        run(symmetric.centred_pivots, out, gram, 1.0, seeds=200)
        return out[:, 0].log().sum(1)

    for number, found in enumerate(ThreadPoolExecutor(4).map(pivots, range(4))):
        np.testing.assert_allclose(found, 59 * math.log1p(number), atol=1e-9)
