"""Sweeps on the real SLURM that local-cluster.sh starts."""

import time
from pathlib import Path

import pandas as pd
from gapscope.pipeline import cli
from gapscope.pipeline.launch.slurm.queue import Queue
from gapscope.pipeline.store.layout import StudyFolder

SLURM = ("launcher=slurm", "launcher.cpus=1", "launcher.mem_gb=4")
HELD = "launcher.sbatch.hold=true"


def queue(out="study"):
    return Queue(StudyFolder(Path(out)))


def task_of(job, out="study"):
    return queue(out).task_of(job).id


def status(capsys, *words):
    capsys.readouterr()
    return cli.main(["status", *words]), capsys.readouterr().out


def test_a_sweep_above_the_array_limit_ends_with_tables_and_no_second_command(lab, slurm, capsys):
    sweep = (*SLURM, "model.width=range(1,31)", "launcher.parallelism=3", "launcher.gpus=1")
    assert lab.run(*sweep) == 0
    (submission,) = queue().submissions
    arrays = {task.partition("_")[0] for task in submission.tasks.values()}
    printed = capsys.readouterr().out
    assert len(arrays) == 2
    assert all(f"job {array}:" in printed for array in arrays)
    assert "gpu:1" in slurm("scontrol", "show", "job", max(arrays))

    assert lab.run(*sweep) == 0
    assert len(queue().submissions) == 1

    running = []

    def over():
        entries = queue().entries
        running.append(sum(entry.state == "RUNNING" for entry in entries.values()))
        time.sleep(0.5)
        return not entries

    lab.until(over, 600)
    assert max(running) <= 3
    summary = pd.read_csv("study/tables/summary.csv")
    assert summary[summary.measure == "loss_gap"].dropna(subset="mean").run.nunique() == 30
    assert "30 done" in status(capsys)[1]


def test_a_preempted_or_warned_job_resumes_to_the_numbers_of_an_undisturbed_one(lab, slurm, capsys):
    config = (*lab.custom_model, "model.fault=crawl", "train.epochs=300", "optimizer=sgld")
    Path("crawl").touch()
    assert lab.run(*config, *SLURM) == 0
    lab.until_training()
    (job,) = lab.jobs()
    task = task_of(job)
    assert "1 running" in status(capsys)[1]

    slurm("sbatch", "-p", "urgent", "-c", "16", "-o", "/dev/null", "--wrap", "true")
    lab.until(lambda: queue().entries[task].waiting)
    assert "stopped by SIGTERM" in lab.log(job)
    assert "Requeued" in status(capsys)[1]
    assert lab.run(*config, *SLURM) == 0
    assert len(queue().submissions) == 1

    # The signal that SLURM sends ahead of the time limit, sent in the same way.
    lab.until(lambda: "Resuming training" in lab.log(job))
    slurm("scancel", "--batch", "--signal=USR2", task)
    lab.until(lambda: "stopped by SIGUSR2" in lab.log(job))
    Path("crawl").unlink()

    assert lab.run(*config, *SLURM, "launcher.wait=true") == 0
    assert len(queue().submissions) == 1
    assert "Restarts=2" in slurm("scontrol", "show", "job", task)
    assert lab.log(job).count("Resuming training") == 2
    assert job.folder.leftovers() == []
    lab.assert_as_undisturbed(*config)


def test_a_run_that_raises_or_dies_is_told_apart_everywhere_and_retried(lab, slurm, capsys):
    sweep = (*lab.custom_model, "model.fault=none,raise,die", *SLURM, "launcher.wait=true")
    Path("raise").touch()
    Path("die").touch()
    assert lab.run(*sweep) == 1
    sound, raising, _ = lab.jobs()
    code, shown = status(capsys)
    assert code == 1
    assert "1 done, 1 failed, 1 interrupted" in shown
    assert "the net broke" in shown
    assert "Traceback" in lab.log(raising)
    assert "ArithmeticError: the net broke" in lab.log(raising)
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", task_of(raising))
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", task_of(sound))

    Path("raise").unlink()
    Path("die").unlink()
    assert lab.run(*sweep) == 0
    assert len(queue().submissions[1].tasks) == 2


def test_awkward_paths_and_values_reach_the_job_unchanged(lab, slurm, monkeypatch):
    folder = Path("""it's a "folder" $HOME `id` 5%x #1""").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    lab.furnish()
    Path("tell").touch()
    text, out = """a "b" $HOME `id` it's; #c""", "my $out 'put'"

    def quoted(value):
        return "'" + value.replace("'", "\\'") + "'"

    words = (f"model.note={quoted(text)}", f"launcher.sbatch.comment={quoted(text)}")
    setup = "launcher.setup=['echo $SLURM_JOB_ID > set-up','cd /']"
    own = (*lab.custom_model, "model.fault=tell", f"out={quoted(out)}")
    assert lab.run(*own, *words, setup, *SLURM, "launcher.wait=true") == 0
    (job,) = lab.jobs(out)
    assert Path("told").read_text() == text
    assert f"Comment={text}" in slurm("scontrol", "show", "job", task_of(job, out))
    assert Path("set-up").read_text().strip() == queue(out).submissions[0].analysis
    assert "It is done" in queue(out).task_of(job).log.read_text()


def test_a_queued_job_keeps_its_config_and_refuses_changed_code(lab, slurm, capsys):
    Path("conf/site").mkdir(parents=True)
    site = Path("conf/site/default.yaml")
    site.write_text("# @package _global_\noptimizer:\n  lr: 0.02\n")
    assert lab.run(*SLURM, HELD, "--config-dir=conf") == 0
    assert lab.run(*SLURM, HELD, *lab.custom_model) == 0
    site.write_text("# @package _global_\noptimizer:\n  lr: 0.5\n")
    net = Path("models/faulty.py")
    net.write_text(net.read_text().replace("x.flatten(1)", "2 * x.flatten(1)"))
    frozen, edited = lab.jobs()
    slurm("scontrol", "release", f"{task_of(frozen)},{task_of(edited)}")
    lab.until(lambda: lab.recorded_states() == ["done", "failed"])
    assert "lr: 0.02" in frozen.folder.config.read_text()
    assert "has changed since it was launched" in status(capsys)[1]


def test_forty_seeds_in_four_jobs_give_the_tables_of_forty_at_once(lab, capsys):
    keys = ("seeds=40", "model.width=8", "measures=[kernel]", "probes.seed_distances.points=4")
    assert lab.run(*keys, *SLURM, "launcher.seeds_per_job=10", "launcher.wait=true") == 0
    (submission,) = queue().submissions
    assert len(set(submission.tasks.values())) == 4
    assert [lab.log(job).count("Starting training") for job in lab.jobs()] == [1] * 4
    assert "4 done" in status(capsys)[1]
    assert lab.run(*keys, "out=once", "store=other") == 0
    split, once = (pd.read_parquet(f"{out}/tables/seeds.parquet") for out in ("study", "once"))
    assert split.run.nunique() == 1
    pd.testing.assert_frame_equal(split.drop(columns="run"), once.drop(columns="run"), rtol=1e-4)


def test_cancel_stops_running_and_queued_jobs_for_good(lab, capsys):
    sweep = (*lab.custom_model, "model.fault=crawl", "train.epochs=300", "first_seed=0,2", *SLURM)
    Path("crawl").touch()
    assert lab.run(*sweep, "launcher.parallelism=1") == 0
    lab.until_training()
    assert "1 pending, 1 running" in status(capsys)[1]
    assert cli.main(["cancel"]) == 0
    assert queue().entries == {}
    assert "2 interrupted" in status(capsys)[1]
    assert len(list(lab.jobs()[0].folder.path.glob("checkpoint-*"))) == 1
    assert lab.run(*sweep, HELD) == 0
    assert len(queue().submissions[1].tasks) == 2


def test_two_commands_at_once_submit_each_run_once(lab):
    commands = [lab.start(*SLURM, HELD, "first_seed=0,2,4") for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    assert len(queue().entries) == 3 + 1


def test_a_refused_submission_gives_slurms_reason(lab, capsys):
    assert lab.run(*SLURM, "launcher.partition=nowhere") == 2
    assert "invalid partition" in capsys.readouterr().err.lower()
    assert "1 pending" in status(capsys)[1]
