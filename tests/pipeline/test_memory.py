import threading
from dataclasses import replace

import psutil
import pytest
import torch
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.sbatch import NODE_MEMORY, job_memory
from gapscope.pipeline.config.schema import DataConfig, LauncherConfig
from gapscope.pipeline.data.loading import resolve
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store import tensors
from gapscope.pipeline.store.arrays import read_about
from gapscope.pipeline.support import host_memory
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.host_memory import memory_limit

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("0::/outside/the/container", {"memory.max": 5000}),
        ("4:memory:/job\n3:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_control_group_and_those_above_it_limit_memory(tmp_path, groups, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory._machine_memory(tmp_path) == 5000


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": 100}, {"MEM_PER_CPU": 25, "CPUS_ON_NODE": 4}])
def test_data_must_fit_the_slurm_job_that_reads_it(monkeypatch, job):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert memory_limit() == 100 * MIB
    with pytest.raises(UserError, match=r"0\.3 GiB.*0\.1 GiB.*data\.resize"):
        resolve(DataConfig(resize=256))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 16 * GIB),
        ({"mem_gb": None}, NODE_MEMORY),
        ({"sbatch": {"mem": "64G"}}, 64 * GIB),
        ({"sbatch": {"mem": 0}}, NODE_MEMORY),
        ({"sbatch": {"mem_per_cpu": 500}, "cpus": 3}, 1500 * MIB),
    ],
)
def test_a_clusters_job_has_the_memory_that_it_asks_for(keys, expected):
    assert job_memory(replace(LauncherConfig("slurm"), **keys)) == expected


def test_a_run_that_outgrows_its_job_is_refused_at_launch():
    keys = ["launcher=slurm", "data=synthetic", "data.n_train=100000", "seeds=100", "measures=[]"]
    plan_sweep(compose_sweep(keys))
    with pytest.raises(UserError, match=r"training sets.*raise launcher\.mem_gb"):
        plan_sweep(compose_sweep([*keys, "launcher.mem_gb=0.2"]))


def test_writing_permuted_weights_takes_little_memory(tmp_path):
    weights = torch.ones(2, 6000, 4000).permute(0, 2, 1)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    callback = threading.Thread(target=watch)
    callback.start()
    try:
        tensors.write_tensors(tmp_path / "weights", {"first": weights})
    finally:
        done.set()
        callback.join()
    assert len(sizes) > 10 and max(sizes) - sizes[0] < weights.nbytes / 4
    assert (tmp_path / "weights").stat().st_size > weights.nbytes
    (tmp_path / "weights").unlink()


def test_tensors_of_any_type_and_layout_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE_BYTES", 16)
    values = torch.arange(105).view(3, 5, 7)
    kinds = (torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64)
    written = {str(kind): values.to(kind).permute(2, 0, 1) for kind in kinds}
    written |= {"all": values, "shared": values[1], "strided": values[0, :1, 0], "none": values[:0]}
    written |= {"scalar": torch.tensor(2.5, requires_grad=True), "ä": torch.ones(1).expand(9)}
    tensors.write_tensors(tmp_path / "a", written, {"step": 3})
    torch.testing.assert_close(tensors.read_tensors(tmp_path / "a"), written, rtol=0, atol=0)
    assert read_about(tmp_path / "a") == {"step": 3}
