from pathlib import Path

import pytest
import torch
from gapscope.pipeline import cli
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.sbatch import analysis_options, lacks_gpu, run_options
from gapscope.pipeline.config.schema import LauncherConfig
from gapscope.pipeline.launch import local
from gapscope.pipeline.launch.slurm import job_arrays
from gapscope.pipeline.launch.slurm.submitter import sbatch_environment
from hypothesis import given
from hypothesis import strategies as st

SITE = """# @package _global_
launcher:
  partition: gpu
  setup: [module load cuda]
  sbatch: {mail-type: FAIL}
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@given(st.integers(1, 500), st.integers(1, 50), st.none() | st.integers(1, 40))
def test_arrays_keep_within_both_limits_and_waste_neither(runs, most, parallelism):
    sizes = job_arrays.array_sizes(runs, most, parallelism)
    assert all(1 <= size <= most for size in sizes)
    assert sum(sizes) <= runs
    at_once = sum(min(size, parallelism or size) for size in sizes)
    assert at_once == min(runs, parallelism or runs)


def test_a_sweep_leaves_room_in_a_limited_queue():
    assert [job_arrays.jobs_within(room, None) for room in (1, 2, 8, 500)] == [0, 1, 5, 374]
    assert [job_arrays.jobs_within(8, parallelism) for parallelism in (2, 99)] == [2, 7]


@pytest.mark.parametrize(
    ("runs", "analysis", "memory"),
    [
        ({"mem-per-gpu": "8G"}, {}, {"mem": "16384M"}),
        ({"mem-per-cpu": "2G"}, {"mem": "1G"}, {"mem": "1G"}),
        ({}, {"mem_per_cpu": "1G"}, {"mem-per-cpu": "1G"}),
    ],
)
def test_the_analysis_asks_for_memory_in_one_way(runs, analysis, memory):
    options = analysis_options(LauncherConfig(sbatch=runs, analysis_sbatch=analysis))
    assert {key: value for key, value in options.items() if "mem" in key} == memory


def test_a_job_inherits_nothing_about_the_job_that_submits_it(monkeypatch):
    names = {"SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_ARRAY_JOB_ID"}
    for name in (*names, "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    assert sbatch_environment({}).keys() & {*names, "SLURM_CONF"} == {"SLURM_CONF"}


def test_the_analysis_asks_for_no_gpu_and_takes_its_own_options():
    launcher = LauncherConfig(
        partition="gpu", account="lab", gpu_type="a100", constraint="nvlink",
        sbatch={"mem_per_cpu": "2G"}, analysis_sbatch={"partition": "cpu"},
    )  # fmt: skip
    run, analysis = run_options(launcher, False), analysis_options(launcher)
    assert (run["gres"], run["mem-per-cpu"], run["signal"]) == ("gpu:a100:1", "2G", "B:USR2@120")
    assert "mem" not in run
    assert "gres" not in run_options(launcher, True)
    assert (analysis["partition"], analysis["account"]) == ("cpu", "lab")
    assert not {"gres", "constraint"} & analysis.keys()


def test_a_users_dependency_is_kept():
    options = job_arrays.with_dependency({"dependency": "afterok:1"}, ["2", "3"])
    assert options["dependency"] == "afterok:1,afterany:2:3"


def test_a_site_file_sets_cluster_keys_without_choosing_the_cluster(lab):
    write(Path.home() / ".config/gapscope/site/default.yaml", SITE)
    assert compose_sweep([]).configs[0].launcher.name == "local"
    assert lab.run("launcher.dry_run=true") == 0
    launcher = compose_sweep(["launcher=slurm", "launcher.sbatch.nice=5"]).configs[0].launcher
    assert (launcher.partition, launcher.setup) == ("gpu", ["module load cuda"])
    assert launcher.sbatch == {"mail-type": "FAIL", "nice": 5}
    assert compose_sweep(["launcher.partition=x"]).configs[0].launcher.partition == "x"


def test_a_site_file_can_choose_the_cluster_and_a_command_can_overrule_it():
    write("conf/site/default.yaml", SITE + "defaults:\n  - override /launcher: slurm\n")
    assert compose_sweep([], True, "conf").configs[0].launcher.name == "slurm"
    assert compose_sweep(["launcher=local"], True, "conf").configs[0].launcher.name == "local"


@pytest.mark.parametrize(
    ("entry", "key"),
    [("mem_per_cpu", "mem_gb"), ("gpus-per-node", "gpus"), ("time", "timeout_min")],
)
def test_a_site_files_entry_never_overrules_a_typed_key_unnoticed(lab, capsys, entry, key):
    write("conf/site/default.yaml", SITE.replace("mail-type: FAIL", f"{entry}: 900"))
    words = "--config-dir=conf", "launcher=slurm", "launcher.dry_run=true", f"launcher.{key}=2"
    assert lab.run(*words) == 2
    assert f"overruled by launcher.sbatch.{entry}" in capsys.readouterr().err
    assert lab.run(*words, f"launcher.sbatch.{entry}=800") == 0


@pytest.mark.parametrize(("typed", "gpus"), [((), False), (("device=auto",), True)])
def test_extend_keeps_a_study_on_the_cpu_unless_told_otherwise(
    lab, capsys, monkeypatch, typed, gpus
):
    monkeypatch.setenv("PATH", "")
    lab.plan()
    cluster = "launcher=slurm", "launcher.dry_run=true"
    assert cli.main(["extend", "study", "seeds=3", *cluster, *typed]) == 0
    assert ("--gres=gpu:1" in capsys.readouterr().out) == gpus


def test_a_dry_run_shows_both_experiments_grids_and_writes_nothing(lab, capsys, monkeypatch):
    grid = "# @package _global_\nhydra:\n  sweeper:\n    params:\n      {}\n"
    write("conf/experiment/a.yaml", grid.format("model.width: 4,5"))
    write("conf/experiment/b.yaml", grid.format("optimizer.lr: 0.1,0.2,0.3"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("SBATCH_QOS", "mine")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    cluster = ("launcher=slurm", "launcher.dry_run=true", "launcher.qos='a b'")
    assert lab.run("--config-dir=conf", "experiment=a,b", *cluster) == 0
    shown = capsys.readouterr().out
    assert "5 to submit" in shown
    assert "#SBATCH --qos='a b'" in shown
    assert "From your shell: SBATCH_ACCOUNT=lab" in shown
    assert "SBATCH_QOS" not in shown
    assert not Path("study").exists()
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["launcher.partition=gpu"], "Add launcher=slurm"),
        (["launcher.workers=0"], "out of range"),
        (["launcher.checkpoint_seconds=nan"], "out of range"),
        (["launcher=slurm", "launcher.workers=2"], "launcher.parallelism"),
        (["launcher=slurm", "launcher.sbatch.array=1"], "cannot be set"),
        (["launcher=slurm", "launcher.sbatch.parsable=true"], "cannot be set"),
        (["launcher=slurm", "launcher.sbatch.p=gpu"], "long name"),
        (["launcher=slurm", "launcher.account='a\nb'"], "one line"),
        (["launcher=slurm"], "not on the PATH"),
        (["launcher=slurm", "launcher.dry_run=true", "out=a%j"], "pattern"),
        (["launcher=slurm", "launcher.dry_run=true", "launcher.sbatch.mem-per-cpu=4"], "16 MB"),
        (["launcher=slurm", "launcher.dry_run=true", "device=cuda", "launcher.gpus=0"], "for none"),
    ],
)
def test_bad_launcher_keys_are_refused_at_once(lab, capsys, monkeypatch, words, message):
    monkeypatch.setenv("PATH", "")
    assert lab.run(*words) == 2
    assert message in capsys.readouterr().err
    assert not Path("study").exists()


def test_no_gpus_is_accepted_if_sbatch_options_ask_for_one():
    assert lacks_gpu(LauncherConfig(gpus=0))
    assert not lacks_gpu(LauncherConfig(gpus=0, sbatch={"gpus-per-node": 1}))


def test_slots_share_out_the_cores_and_take_a_gpu_each(lab, monkeypatch):
    _, jobs = lab.plan()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(local, "total_memory", lambda device: 2**40)
    threads = {runs: [slot.threads for slot in local.divide(jobs, runs)] for runs in (1, 5, 99)}
    assert threads == {1: [12], 5: [2] * 5, 99: [1] * 12}
    monkeypatch.setattr(local, "total_memory", lambda device: 7 * 2**30)
    assert len(local.divide(jobs, 99)) == 3
    monkeypatch.setattr(local, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert local.divide(jobs, 99) == [local.Slot(6, "3"), local.Slot(6, "5")]
