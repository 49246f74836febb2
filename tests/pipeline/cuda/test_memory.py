"""Planning a GPU's memory, and going on when memory runs out."""

import gc
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline.builders.fidelity import checked_network
from gapscope.pipeline.engine import hardware, survey
from gapscope.pipeline.engine.network import Traits
from gapscope.pipeline.engine.out_of_memory import is_out_of_memory
from gapscope.pipeline.engine.step import RecordedPass, StepPass
from gapscope.pipeline.probes.driver import ProbesFailed
from gapscope.pipeline.probes.information import LossRange
from gapscope.pipeline.probes.norms import Norms
from gapscope.pipeline.probes.ops import eigen
from gapscope.pipeline.probes.ops.weights import spectral_norm
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.given_gpu import GPU_WORKERS
from tiny_runs import PauseAfter, example_losses, finished, stored_arrays
from torch import nn

CUDA, GB = torch.device("cuda", 0), 2**30
RUN = [
    *("seeds=4", "train.epochs=2", "model.width=4", "model.dropout=0.1", "optimizer=sgld"),
    *("measures=[information,norms]", "probes.along_training=3", "probes.gap.points=2"),
    *("probes.covariance.points=2", "device=cpu"),
]


def no_room():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def inject(patch, owner, name, runs_out):
    """Have a method run out of memory whenever `runs_out` says so of its arguments."""
    method = getattr(owner, name)

    def short(*arguments, **options):
        return no_room() if runs_out(*arguments) else method(*arguments, **options)

    patch.setattr(owner, name, short)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-3, 1e-5, err_msg=name)


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """It frees nothing here, and takes longer than these runs."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@pytest.fixture(scope="module")
def undisturbed():
    return stored_arrays(finished(*RUN, "store=undisturbed"))


@pytest.mark.parametrize(
    ("owner", "name", "runs_out", "halvings"),
    [
        (StepPass, "gradients", lambda s, *_: len(s.stack.seeds) > 1 and s.stack.step == 7, 2),
        (Norms, "measure", lambda probe, stack: len(stack.seeds) > 2, 1),
        (Norms, "measure", lambda probe, stack: probe.stored_as and len(stack.seeds) > 2, 1),
    ],
    ids=["training", "a final probe", "a point along training"],
)
def test_a_run_goes_on_with_smaller_stacks_to_the_same_numbers(
    undisturbed, monkeypatch, caplog, owner, name, runs_out, halvings
):
    caplog.set_level(logging.INFO, "gapscope")
    inject(monkeypatch, owner, name, runs_out)
    assert_same(stored_arrays(finished(*RUN)), undisturbed)
    assert caplog.text.count("Memory ran out, so the run goes on") == halvings
    assert ("one seed at a time" if halvings == 2 else "stacks of up to 2 seeds") in caplog.text


def test_a_watching_probe_that_runs_out_resumes_from_the_checkpoint(
    undisturbed, monkeypatch, caplog
):
    with pytest.raises(InterruptedError):
        finished(*RUN, control=PauseAfter(4))
    caplog.set_level(logging.INFO, "gapscope")
    inject(monkeypatch, LossRange, "on_gradients", lambda _, s, *__: s.step == 8 < 4 * len(s.seeds))
    assert_same(stored_arrays(finished(*RUN)), undisturbed)
    assert caplog.text.count("Resuming training") == 2


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer=custom optimizer._target_=gapscope.pipeline.reference.training.Sam "
        "optimizer.base_optimizer=torch.optim.Adam measures=[]",
        "train.mixup=1 train.augment=[crop] measures=[stability]",
    ],
    ids=["a custom optimizer's closure", "a twin"],
)
def test_second_passes_and_twins_go_on_with_smaller_stacks(monkeypatch, keys):
    common, failed = [*keys.split(), "seeds=4", "train.epochs=1", "device=cpu"], []
    whole = finished(*common, "store=whole")

    def runs_out(step, *_):
        trained = any(Path("short").rglob(whole.folder.final.name))
        due = trained if "stability" in keys else step.stack.step == 3
        return due and len(step.stack.seeds) > 2 and not failed.append(step.stack.step)

    inject(monkeypatch, StepPass, "gradients" if "stability" in keys else "repeat", runs_out)
    found, expected = (
        {name: v for name, v in stored_arrays(job).items() if not name.startswith("instances.")}
        for job in (finished(*common, "store=short"), whole)
    )
    assert len(failed) == 1
    assert_same(found, expected)


def test_a_plugin_that_runs_out_once_keeps_no_nan():
    Path("hungry.py").write_text(
        "import os, torch\nfrom gapscope.pipeline import measure\n@measure\ndef one(model, data):\n"
        "    if not os.path.exists('ran'):\n        open('ran', 'w').close()\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory.')\n    return 1.0"
    )
    job = finished("seeds=2", "train.epochs=1", "measures=[]", "plugins=[hungry]", "device=cpu")
    assert Path("ran").exists()
    assert stored_arrays(job)["plugin-hungry.one.value"].tolist() == [1, 1]


def test_a_step_that_never_fits_fails_with_the_way_out(monkeypatch):
    for kind in (StepPass, RecordedPass):
        inject(monkeypatch, kind, "gradients", lambda *_: True)
    with pytest.raises(UserError, match=r"one seed at a time. Lower train.batch_size=20.*2.00 GiB"):
        finished("seeds=2", "measures=[]", "device=cpu")


def test_a_probe_that_never_fits_costs_only_its_own_output(monkeypatch):
    keys = "seeds=2", "train.epochs=1", "measures=[norms]", "device=cpu"
    inject(monkeypatch, Norms, "measure", lambda *_: True)
    with pytest.raises(UserError, match="The probe norms failed") as raised:
        finished(*keys)
    assert isinstance(raised.value.__cause__, ProbesFailed)
    assert {path.name.split("-")[0] for path in Path().rglob("probes/*")} == {"gap", "weight_norms"}


def test_a_survey_takes_no_lack_of_memory_for_a_fault_of_the_model(monkeypatch):
    inject(monkeypatch, survey._Trial, "_use_stacks", lambda trial: True)
    x, y = torch.eye(5), torch.arange(5) % 2
    with pytest.raises(torch.OutOfMemoryError):
        checked_network(lambda seed: nn.Linear(5, 2), example_losses, x, y, "net")


def test_every_library_s_way_to_say_it_is_known():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    wrapped = UserError("The loss raised an error.")
    wrapped.__cause__ = real.value
    texts = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"
    texts += ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",)
    assert all(map(is_out_of_memory, [wrapped, MemoryError(), *map(RuntimeError, texts)]))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


@pytest.mark.parametrize(
    ("workers", "free", "cached", "data", "planned"),
    [
        (0, 15, 0, 1, 16),
        (4, 15, 0, 1, 4),
        (4, 5, 0, 1, 4),  # the other workers have taken their parts
        (0, 5, 0, 1, 4),
        (0, 5, 10, 1, 16),
        (0, 15, 0, 8, 8),
        (0, 0, 0, 1, 1 / 16),
    ],
)
def test_a_plan_fits_what_is_free_and_a_worker_s_part(
    monkeypatch, workers, free, cached, data, planned
):
    monkeypatch.setenv(GPU_WORKERS, str(workers))
    monkeypatch.setattr(hardware, "total_memory", lambda device: 16 * GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GB, 16 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: cached * GB)
    traits = Traits({"weight": (100, 100)}, stackable=True)
    whole = hardware.stack_size(traits, 10, CUDA)
    with hardware.memory_plan(CUDA, seeds=10**4) as plan:
        plan.fit(data * GB)
        assert plan.bytes == planned * GB
        assert hardware.stack_size(traits, 10, CUDA) == int(whole * planned / 16)
        assert 20 * hardware.pending_values(CUDA) <= plan.bytes / 16


def test_a_posterior_does_not_depend_on_the_gpu_s_free_memory(gpu, monkeypatch):
    keys = "seeds=1", "train.epochs=1", "measures=[pacbayes]", "device=cuda"
    keys += "probes.posterior.steps=2", "probes.posterior.draws=50"
    roomy = stored_arrays(finished(*keys, "store=roomy"))
    monkeypatch.setattr(hardware, "GPU_PASS_BUDGET", hardware.Budget(2**-20))
    assert_same(stored_arrays(finished(*keys, "store=tight")), roomy)


def test_the_gpu_s_eigensolver_gets_many_matrices_in_parts(gpu, monkeypatch):
    sizes = []
    for name in ("eigvalsh", "eigh"):
        inject(
            monkeypatch, torch.linalg, name, lambda given: sizes.append(given.shape[:-2].numel())
        )
    # As many as a convolution's frequencies on CIFAR-10, for 100 seeds.
    weights = torch.randn(100, 544, 2, 3, generator=torch.Generator().manual_seed(0)).double()
    expected = np.linalg.norm(weights.numpy(), 2, (2, 3))
    np.testing.assert_allclose(spectral_norm(weights.to(CUDA)).cpu(), expected, 1e-9)
    grams = (weights @ weights.mT)[:3].to(CUDA)
    values, vectors = eigen.eigh(grams)
    torch.testing.assert_close((vectors * values[..., None, :] @ vectors.mT).cpu(), grams.cpu())
    assert sum(sizes) == 103 * 544
    assert max(sizes) <= 1024
