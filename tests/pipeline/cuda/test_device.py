"""Which device a run takes, what its log says, and torch's settings around it."""

import inspect
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder, run
from gapscope.pipeline.builders.setup import choose_device
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import cuda_graphs
from gapscope.pipeline.engine.rng import GaussianNoise, keyed_bits
from gapscope.pipeline.engine.survey import survey
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.launch import local
from gapscope.pipeline.launch.attempt import Requests, attempt
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.given_gpu import GPU_WORKERS
from scipy import stats
from tiny_runs import TINY, example_losses, finished
from torch import nn

CUDA = torch.device("cuda", 0)
BRIEF = ["seeds=2", "train.epochs=1", "measures=[]"]
GIVEN = {
    "SLURM_JOB_GPUS": "0",
    "SLURM_STEP_GPUS": "0,1",
    "SLURM_GPUS_ON_NODE": "1",
    GPU_WORKERS: "1",
}


@pytest.fixture
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found 12020). Please go.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    for name in GIVEN:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", GIVEN)
def test_a_job_that_was_given_a_gpu_never_falls_back_to_the_cpu(old_driver, monkeypatch, name):
    assert choose_device("auto").type == "cpu"
    monkeypatch.setenv(name, GIVEN[name])
    with pytest.raises(UserError, match=r"was given a GPU.*too old \(found 12020\)\. .*device=cpu"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("built", "capability", "works"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (7, 0), False),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (8, 9), True),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (12, 1), True),
        ("sm_50 sm_60 sm_70 sm_90", (12, 0), False),
        ("sm_70 sm_90 compute_90", (12, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(gpu, monkeypatch, built, capability, works):
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if works:
        assert choose_device("auto").type == "cuda"
    else:
        with pytest.raises(UserError, match=rf"capability {capability[0]}\.0.*Install a build"):
            choose_device("auto")


def test_workers_are_told_how_many_share_their_gpu(monkeypatch):
    jobs = plan_sweep(compose_sweep([*TINY, *BRIEF, "launcher.workers=3"])).jobs
    monkeypatch.setattr(local, "_gpus", lambda jobs: ["3", "5"])
    slots = local.divide(jobs, 9)
    assert [(slot.gpu, slot.sharing) for slot in slots] == [("3", 2), ("5", 1), ("3", 2)]


def test_every_run_of_a_sweep_logs_its_device_and_path(old_driver):
    Path("branching.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "    def __init__(self, width): super().__init__(64, 10)\n"
        "    def forward(self, x): return super().forward(x.flatten(1)) * (1 if x.max() else 2)"
    )
    model = "model=custom", "model._target_=branching.Net", "optimizer.lr=0.1,0.2"
    surveys = {}
    jobs = plan_sweep(compose_sweep([*TINY, *BRIEF, *model], True)).jobs
    for job in jobs:
        job.folder.path.mkdir(parents=True, exist_ok=True)
        attempt(job, Requests(), surveys)
        log = job.folder.log.read_text()
        assert "Device: cpu, since there is no GPU" in log
        assert "driver on your system is too old" in log
        assert "Path: PlainNetwork, one seed at a time" in log
        assert 'Without stacked seeds: RuntimeError("vmap: ' in log
    assert (len(jobs), len(surveys)) == (2, 1)


def test_a_run_on_a_gpu_logs_why_it_has_no_graph(gpu, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gapscope")
    monkeypatch.setenv("GAPSCOPE_CUDA_GRAPHS", "0")
    finished(*BRIEF)
    assert f"Device: {torch.cuda.get_device_name(CUDA)}, with" in caplog.text
    assert "Path: FusedPerceptron, stacks of up to 2 seeds" in caplog.text
    assert "Without a CUDA graph: GAPSCOPE_CUDA_GRAPHS is 0" in caplog.text


def test_a_capture_that_breaks_off_is_survived_only_for_lack_of_memory(gpu, monkeypatch, caplog):
    def breaking(*arguments, **options):
        raise error

    caplog.set_level(logging.INFO, "gapscope")
    monkeypatch.setattr(cuda_graphs, "_PLAIN_PASSES", 2)
    monkeypatch.setattr(torch.cuda, "graph", breaking)
    error = RuntimeError("CUDA error: operation failed due to a previous error during capture")
    with pytest.raises(UserError, match="GAPSCOPE_CUDA_GRAPHS=0"):
        finished(*BRIEF)
    error = torch.OutOfMemoryError("CUDA out of memory.")
    assert finished(*BRIEF).is_done()
    assert "without a CUDA graph: CUDA out of memory" in caplog.text


def test_a_model_that_draws_on_the_cpu_is_stochastic_on_a_gpu_too(gpu, monkeypatch):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn(x.shape).to(x.device))

    x, y = torch.eye(5).to(CUDA), (torch.arange(5) % 2).to(CUDA)
    traits = survey(Noisy(5, 2).to(CUDA), example_losses, x, y).traits
    assert (traits.stochastic, traits.coupled) == (True, False)


def test_a_gpu_s_noise_is_gaussian_and_the_same_on_every_model_of_gpu(gpu):
    noise = GaussianNoise("sgld", [3, 4], 2**18, CUDA)
    draws = noise.at(7).cpu().double()
    # Box-Muller in float64, on bits from the CPU, for one of the seeds alone.
    bits = keyed_bits(noise.purpose, (4,), 7, range(2**17), torch.device("cpu"))
    first, second = bits.numpy().view(np.int32).reshape(-1, 2).T.astype(float)
    points = np.sqrt(-2 * np.log((abs(first) + 0.5) / 2**31)) * np.exp(1j * np.pi * second / 2**31)
    np.testing.assert_allclose(draws[1], np.concatenate([points.real, points.imag]), atol=1e-3)
    assert stats.kstest(draws.flatten().numpy(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(draws.numpy())[0, 1]) < 0.02


def test_a_scripts_defaults_and_modes_do_not_reach_a_run(request):
    keys = [*TINY, *BRIEF, "device=cpu"]
    expected = run([*keys, "out=plain", "store=plain-runs"])
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        found = run([*keys, "out=o"])
        made = torch.empty(0)
        assert (made.is_meta, made.is_inference(), made.dtype) == (True, True, torch.float64)
        assert torch.is_autocast_enabled("cpu")
    assert found["mean"].notna().any()
    assert found["mean"].equals(expected["mean"])


def test_the_defaults_that_a_users_module_sets_do_not_reach_a_run():
    Path("doubles.py").write_text(
        "import torch\n"
        "torch.set_default_dtype(torch.float64)\n"
        "torch.set_default_device('meta')\n"
        "def make(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    keys = ["seeds=2", "data.n_train=100", "train.epochs=1", "measures=[]", "device=cpu"]
    summary = run([*keys, "model=custom", "model._target_=doubles.make"])
    assert summary["mean"].notna().any()
    assert (torch.empty(0).dtype, torch.empty(0).is_cpu) == (torch.float32, True)


NODES = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
NODES += [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def switches():
    """All that a script can read of them."""

    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "refused"

    cudnn = torch.backends.cudnn
    found = {node: torch._C._get_fp32_precision_getter(*node) for node in NODES}
    return found | {
        "matmul": read(torch.get_float32_matmul_precision),
        "cublas": read(lambda: torch.backends.cuda.matmul.allow_tf32),
        "cudnn": read(lambda: cudnn.allow_tf32),
        "flags": (cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
    }


def inheritance():
    """The switches now, and under each choice at the root, which shows those that follow it."""
    found, root = [switches()], torch.backends.fp32_precision
    for choice in ("ieee", "tf32", root):
        torch.backends.fp32_precision = choice
        found.append(switches())
    return found


SETTINGS = [
    "pass",
    "cuda.matmul.allow_tf32 = True; cudnn.benchmark = True",
    "cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.fp32_precision = 'ieee'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cudnn.conv.fp32_precision = 'tf32'; cuda.matmul.allow_tf32 = True",
]
# Some of these cannot be undone, so each is made in a child of a process of its own.
SCRIPT = """
import contextlib, os, torch
from gapscope.pipeline.engine.hardware import numerics
from torch.backends import cuda, cudnn
torch.random.fork_rng = lambda devices: contextlib.nullcontext()  # it alone needs a GPU
{helpers}
for line in {settings}:
    if os.fork():
        assert os.wait()[1] == 0, line
        continue
    exec(line)
    before, tree = switches(), inheritance()
    for exact in (False, True):
        with numerics(torch.device("cuda", 0), torch.nn.Identity(), exact):
            inside = switches()
            if exact:
                with cudnn.flags(enabled=False):  # as a user's forward may
                    pass
                assert switches() == inside
        assert inside["cudnn"] == (inside["cuda", "conv"] == "tf32") == (not exact)
        assert inside["cuda", "matmul"] == inside["mkldnn", "matmul"] == "ieee"
        assert (inside["cublas"], inside["flags"]) == (False, (True, True, False))
        assert switches() == before
        # Of all that follows the root, only cuDNN's first state cannot be brought back.
        for found, expected in zip(inheritance(), tree, strict=True):
            lost = {{key for key in found if found[key] != expected[key]}}
            assert lost <= {{("cuda", "conv"), ("cuda", "rnn"), "cudnn"}}
            assert not lost or exact or line != "pass"
    os._exit(0)
"""


def test_either_style_of_tf32_setting_is_overruled_and_then_restored():
    helpers = f"NODES = {NODES}\n{inspect.getsource(switches)}\n{inspect.getsource(inheritance)}"
    script = SCRIPT.format(helpers=helpers, settings=SETTINGS)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_run_and_a_recorder_survive_the_newer_tf32_setting(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    before = switches()
    assert finished(*BRIEF, "device=cuda").is_done()
    x, y = torch.eye(8).to(CUDA), (torch.arange(8) % 2).to(CUDA)
    model, loss = nn.Linear(8, 2).to(CUDA), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sizes = {"epochs": 1, "batch_size": 8, "measures": []}
    recorder = Recorder("o", model, loss, (x, y), (-x, y), optimizer, **sizes)
    recorder.observe(x, y)
    assert switches() == before
    loss(model(x), y).backward()
    optimizer.step()
    recorder.finish()
    assert switches() == before
