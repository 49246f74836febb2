"""`make test-cuda` runs these. Each runs on a real GPU, if there is one, and on a simulated one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.families import NAMES
from gapscope.pipeline import Recorder, load, run
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import cuda_graphs as graphs
from gapscope.pipeline.reference.verify import verify
from tiny_runs import TINY, PauseAfter, finished, stored_arrays
from torch import nn

SMALL = [
    *TINY,
    *("model.width=4", "train.epochs=2", "probes.covariance.points=2", "probes.gap.points=3"),
    *("probes.gradient_series.steps=100", "probes.frozen_series.steps=100"),
    *("probes.projections.steps=100", "probes.iterates.steps=100", "probes.hessian.vectors=4"),
    *("probes.perturbation.draws=2", "probes.seed_distances.points=3"),
    *("probes.posterior.steps=5", "probes.posterior.draws=50"),
]
WATCHED = ["seeds=10", "measures=[information,kernel]"]
OWN_CODE = """
from torch import nn
def plain(width): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Tanh())
class Own(nn.Linear):
    def __init__(self, width): super().__init__(64, 10)
    def forward(self, x): return super().forward(x.flatten(1))
def loss(outputs, labels): return nn.functional.cross_entropy(outputs, labels, reduction="none")
"""


def recorded(*overrides, control=None):
    """Every array of one run's record."""
    return stored_arrays(finished(*SMALL, *overrides, control=control))


def assert_close(found, expected, tolerance):
    """Each array to within a share of its largest value."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        scale = np.abs(values[np.isfinite(values)].astype(float)).max(initial=0)
        np.testing.assert_allclose(found[name], values, 0, tolerance * scale + 1e-6, err_msg=name)


@pytest.fixture
def captures(gpu, monkeypatch):
    """The graphs captured so far. They start after two plain passes."""
    made, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "_PLAIN_PASSES", 2)
    monkeypatch.setattr(graphs, "capture", lambda *given: made.append(capture(*given)) or made[-1])
    return made


def test_the_points_along_training_agree_with_the_cpu(gpu):
    Path("mine.py").write_text(
        "from gapscope.pipeline import measure\n@measure\ndef own(model, data):\n"
        "    assert next(model.parameters()).device == next(data.initial.parameters()).device\n"
        "    return data.loss(data.x_train.flatten(1)[:, :10], data.y_train).mean()"
    )
    keys = ["seeds=2", "measures=[norms]", "plugins=[mine]", "probes.along_training=3"]
    cpu, cuda = (recorded(*keys, f"device={name}", f"store={name}") for name in ("cpu", "cuda"))
    assert np.isfinite(cuda["plugin-mine.own.along-training.5.value"]).all()
    assert_close(cuda, cpu, 0.01)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_the_gpu_agrees_with_the_reference_libraries(gpu, model):
    checks = verify(compose_sweep([*SMALL, f"model={model}", "device=cuda"]).configs[0])
    made = [check for check in checks if not check.skipped]
    assert {check.library for check in checks if check.skipped} <= {"cyminiball"}  # optional
    assert [check.library for check in made].count("BackPACK") == 13
    assert [check for check in made if not check.passed] == []


@pytest.mark.parametrize(
    "overrides", [["model=mlp"], ["model=cnn", "probes.covariance.exact_up_to=0"]], ids=" ".join
)
def test_the_gpu_agrees_with_the_cpu(captures, overrides):
    cpu, cuda = (
        recorded(*WATCHED, *overrides, f"device={name}", f"store={name}")
        for name in ("cpu", "cuda")
    )
    assert captures
    assert_close(cuda, cpu, 0.01)


@pytest.mark.parametrize("noise", [[], ["optimizer.noise_var=1e-4"]], ids=["best", "given"])
def test_sgds_virtual_noise_is_the_same_on_the_gpu(gpu, noise):
    # Enough examples for anchored Lanczos, and for each draw to take its own part of them.
    sizes = "data.n_train=180", "probes.noised_losses.examples=50", "probes.noised_losses.points=2"
    common = [*sizes, *noise, "seeds=2", "train.epochs=1", "measures=[information]"]
    cpu, cuda = (recorded(*common, f"device={name}", f"store={name}") for name in ("cpu", "cuda"))
    assert np.isfinite(cuda["noised_losses.train_rise"][:, -1]).any(1).all()
    assert_close(cuda, cpu, 0.01)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=sgld", "optimizer.schedule=cosine", *WATCHED],
        ["model=cnn", "optimizer.momentum=0.9", "seeds=1", "measures=[trajectory]"],
        ["model=nin", "model.depth=1", "optimizer=adam", "seeds=2", "measures=[]"],
    ],
    ids=["sgld", "one seed", "batch norm"],
)
def test_graphs_change_no_number(captures, monkeypatch, overrides):
    graphed = recorded(*overrides, "device=cuda", "store=graphed")
    assert captures
    captures.clear()
    monkeypatch.setattr(graphs, "_PLAIN_PASSES", 10**9)
    plain = recorded(*overrides, "device=cuda", "store=plain")
    assert not captures
    assert_close(graphed, plain, 1e-4)


def test_regularizers_draw_the_same_under_a_graph_as_on_the_cpu(captures):
    Path("shade.py").write_text("def darker(x, y): return x - 0.1, y")
    methods = "model.dropout=0.3", "train.mixup=1", "train.label_smoothing=0.1"
    common = [*methods, "train.augment=[crop,flip,shade.darker]", "seeds=2", "measures=[]"]
    cpu, cuda = (recorded(*common, f"device={name}", f"store={name}") for name in ("cpu", "cuda"))
    assert captures
    assert_close(cuda, cpu, 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer=sam optimizer.clip=0.5",
        "optimizer=custom optimizer._target_=gapscope.pipeline.reference.training.Sam "
        "optimizer.base_optimizer=torch.optim.Adam",
    ],
    ids=["sam", "custom"],
)
def test_a_second_pass_on_the_gpu_resumes_and_agrees_with_the_cpu(captures, keys):
    common = [*keys.split(), "seeds=3", "measures=[]"]
    with pytest.raises(InterruptedError):
        recorded(*common, "device=cuda", "store=cuda", control=PauseAfter(8))
    cpu, cuda = (recorded(*common, f"device={name}", f"store={name}") for name in ("cpu", "cuda"))
    assert captures
    names = [name for name in cpu if not name.startswith("instances.")]
    assert_close({name: cuda[name] for name in names}, {name: cpu[name] for name in names}, 1e-3)


def test_a_pass_that_waits_for_the_gpu_runs_without_a_graph(captures, monkeypatch):
    common, losses = ["seeds=2", "measures=[]", "device=cuda"], graphs.Network.losses
    graphed = recorded(*common, "store=graphed")
    captures.clear()
    monkeypatch.setattr(
        graphs.Network, "losses", lambda own, outputs, y: losses(own, outputs, y + int(0 * y.min()))
    )
    assert_close(recorded(*common, "store=waiting"), graphed, 1e-4)
    assert not captures


@pytest.mark.parametrize(
    ("overrides", "graphed"),
    [
        (["model=custom", "model._target_=graphed_code.plain"], True),
        (["model=custom", "model._target_=graphed_code.Own"], False),
        (["train.loss=graphed_code.loss"], False),
    ],
)
def test_no_graph_skips_code_of_the_user_s(captures, overrides, graphed):
    Path("graphed_code.py").write_text(OWN_CODE)
    recorded(*overrides, "seeds=2", "measures=[]", "device=cuda")
    assert bool(captures) == graphed


@pytest.mark.parametrize("overrides", [["optimizer=sgld"], ["model=cnn"]], ids=" ".join)
def test_more_steps_wait_no_more_often_for_the_gpu(waits, overrides):
    counts = []
    for batch in (16, 4):
        with waits() as found:
            steps = f"train.batch_size={batch}", "data.n_train=400", "train.epochs=1"
            recorded(*WATCHED, *overrides, *steps, "device=cuda")
        counts.append(len(found))
    assert 0 < counts[1] < counts[0] + 10


@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_resumes_on_the_gpu_and_across_devices(captures, first, then):
    # SGLD's noise differs between devices.
    common = [*WATCHED, "train.epochs=6", f"optimizer={'sgld' if first == then else 'sgd'}"]
    with pytest.raises(InterruptedError):
        recorded(*common, f"device={first}", "store=pieced", control=PauseAfter(20))
    pieced = recorded(*common, f"device={then}", "store=pieced")
    whole = recorded(*common, f"device={then}", "store=whole")
    assert_close(pieced, whole, 1e-4 if first == then else 0.01)


@pytest.mark.parametrize(
    "overrides",
    [["optimizer=sgld", "train.stop_loss=0.1"], ["model=nin", "model.depth=1", "optimizer=adam"]],
    ids=" ".join,
)
def test_every_family_s_probes_run_on_the_gpu(gpu, overrides):
    measures = f"measures=[{','.join(NAMES)}]"
    arrays = recorded(*overrides, "seeds=2", "train.supersample=true", measures, "device=cuda")
    measured = [values for name, values in arrays.items() if name.endswith(".measured")]
    assert len(measured) > 8
    # PAC-Bayes does not cover batch norm.
    unmeasured = [name for name in arrays if name.endswith(".measured") and not arrays[name].all()]
    assert unmeasured == (["posterior.measured"] if "model=nin" in overrides else [])


def test_a_recorder_follows_a_loop_on_the_gpu(gpu):
    summaries = {}
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        x = torch.randn(120, 6).to(device)
        y, loss = (x[:, 0] > 0).long(), nn.CrossEntropyLoss()
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = (x[:60], y[:60]), (x[60:], y[60:])
        recorder = Recorder(
            device, model, loss, *data, optimizer, epochs=2, batch_size=20, measures=["information"]
        )
        for batch in torch.arange(60).view(3, 20).repeat(2, 1):
            recorder.observe(x[batch], y[batch])
            optimizer.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
        recorder.finish()
        summaries[device] = load(device).summary["mean"]
    np.testing.assert_allclose(summaries["cuda"], summaries["cpu"], rtol=0.01, atol=2e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("overrides", [["optimizer=sgld"], ["model=resnet18", "optimizer=adam"]])
def test_a_whole_command_runs_every_family_on_the_gpu(overrides):
    measures = f"measures=[{','.join(NAMES)}]"
    summary = run([*SMALL, *overrides, "train.supersample=true", measures, "device=cuda"])
    assert not summary.status.isin(["failed", "diverged"]).any()
