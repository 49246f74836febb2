from collections import Counter
from pathlib import Path

import pytest
import torch
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.sbatch import analysis_options, run_options
from gapscope.pipeline.config.schema import LauncherConfig
from gapscope.pipeline.launch import local
from gapscope.pipeline.launch.slurm import job_arrays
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
def test_arrays_hold_each_run_once_within_both_limits(runs, most, parallelism):
    arrays = job_arrays.split(runs, most, parallelism)
    assert [run for array in arrays for run in array.runs] == list(range(runs))
    assert all(1 <= array.at_once <= len(array.runs) <= most for array in arrays)
    lanes, widest = [], Counter()
    for index, array in enumerate(arrays):
        lanes.append(index if array.after is None else lanes[array.after])
        widest[lanes[-1]] = max(widest[lanes[-1]], array.at_once)
    followed = [array.after for array in arrays if array.after is not None]
    assert len(followed) == len(set(followed))
    assert widest.total() <= (parallelism or runs)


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


def test_a_dry_run_shows_both_experiments_grids_and_writes_nothing(lab, capsys, monkeypatch):
    grid = "# @package _global_\nhydra:\n  sweeper:\n    params:\n      {}\n"
    write("conf/experiment/a.yaml", grid.format("model.width: 4,5"))
    write("conf/experiment/b.yaml", grid.format("optimizer.lr: 0.1,0.2,0.3"))
    monkeypatch.setenv("PATH", "")
    cluster = ("launcher=slurm", "launcher.dry_run=true", "launcher.qos='a b'")
    assert lab.run("--config-dir=conf", "experiment=a,b", *cluster) == 0
    shown = capsys.readouterr().out
    assert "5 to submit" in shown
    assert "#SBATCH --qos='a b'" in shown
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
        (["launcher=slurm", "launcher.sbatch.p=gpu"], "long name"),
        (["launcher=slurm", "launcher.account='a\nb'"], "one line"),
        (["launcher=slurm"], "not on the PATH"),
        (["launcher=slurm", "launcher.dry_run=true", "out=a%j"], "pattern"),
    ],
)
def test_bad_launcher_keys_are_refused_at_once(lab, capsys, monkeypatch, words, message):
    monkeypatch.setenv("PATH", "")
    assert lab.run(*words) == 2
    assert message in capsys.readouterr().err
    assert not Path("study").exists()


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
