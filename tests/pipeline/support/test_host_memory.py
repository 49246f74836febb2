from dataclasses import replace

import pytest
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.sbatch import NODE_MEMORY, job_memory
from gapscope.pipeline.config.schema import DataConfig, LauncherConfig
from gapscope.pipeline.data.loading import resolve
from gapscope.pipeline.jobs.plan import plan_sweep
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


@pytest.mark.parametrize(
    "job",
    [
        {"MEM_PER_NODE": 100},
        {"MEM_PER_CPU": 25, "CPUS_ON_NODE": 4},
        {"MEM_PER_GPU": 50, "GPUS_ON_NODE": 2, "MEM_PER_CPU": 1},
    ],
)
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
        ({"sbatch": {"mem-per-gpu": "8G"}}, 8 * GIB),
        ({"sbatch": {"mem-per-gpu": "8G"}, "gpus": 2, "gpu_type": "a100"}, 16 * GIB),
        ({"sbatch": {"mem-per-gpu": "8G", "gpus-per-node": "h100:3"}}, 24 * GIB),
        ({"sbatch": {"mem-per-cpu": "1G", "cpus-per-gpu": 6}}, 6 * GIB),
    ],
)
def test_a_clusters_job_has_the_memory_that_it_asks_for(keys, expected):
    assert job_memory(replace(LauncherConfig("slurm"), **keys)) == expected


def test_a_run_that_outgrows_its_job_is_refused_at_launch():
    keys = ["launcher=slurm", "data=synthetic", "data.n_train=100000", "seeds=100", "measures=[]"]
    plan_sweep(compose_sweep(keys))
    with pytest.raises(UserError, match=r"training sets.*raise launcher\.mem_gb"):
        plan_sweep(compose_sweep([*keys, "launcher.mem_gb=0.2"]))
