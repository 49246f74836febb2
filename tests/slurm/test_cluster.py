"""Sweeps on the real SLURM that local-cluster.sh starts."""

import time
from pathlib import Path

import pandas as pd
import pytest
from gapscope.pipeline import cli
from gapscope.pipeline.launch.slurm import job_arrays
from gapscope.pipeline.launch.slurm.queue import Queue
from gapscope.pipeline.store.layout import StudyFolder

SLURM = ("launcher=slurm", "launcher.cpus=1", "launcher.mem_gb=4", "analysis.bootstrap=0")
HELD = "launcher.sbatch.hold=true"
EIGHT_JOBS = "launcher.account=limited"
TWO_JOBS = (EIGHT_JOBS, "launcher.qos=two")
# A command that waits writes the tables itself, so its analysis job need not start Python.
WAIT = "launcher.wait=true"
IDLE_ANALYSIS = (
    "launcher.analysis_sbatch.export='ALL,IDLE=1'",
    "launcher.setup=['test -z $IDLE || exit 0']",
)


def queue(out="study"):
    return Queue(StudyFolder(Path(out)))


def task_of(job, out="study"):
    return queue(out).task_of(job).id


def status(capsys, *words):
    capsys.readouterr()
    return cli.main(["status", *words]), capsys.readouterr().out


@pytest.fixture
def other_job(slurm):
    """Queues a held job of the user's own in the limited account, and returns its id."""

    def submit(*options):
        words = "--parsable", "--hold", "--job-name=other", "--account=limited", "--wrap=true"
        return slurm("sbatch", *options, *words).strip()

    yield submit
    slurm("scancel", "--name=other")


@pytest.fixture
def restart(lab, slurm):
    """Starts a requeued job, which SLURM would keep waiting for two minutes."""

    def start(task):
        lab.until(lambda: queue().entries[task].waiting)
        time.sleep(1.1)  # the node refuses a start in the second in which the last one ended
        slurm("scontrol", "update", f"JobId={task}", "StartTime=now")

    return start


def measured(measure):
    summary = pd.read_csv("study/tables/summary.csv")
    return summary[summary.measure == measure].dropna(subset="mean").run.nunique()


def test_thirty_runs_finish_under_a_limit_of_eight_jobs_and_can_be_extended(
    lab, slurm, other_job, capsys
):
    for _ in range(4):
        other_job()
    sweep = (*SLURM, EIGHT_JOBS, "model.width=range(1,31)")
    assert lab.run(*sweep, "launcher.dry_run=true") == 0
    assert "room for 4 more jobs" in capsys.readouterr().out
    assert lab.run(*sweep) == 0
    assert "2 jobs will work through 30 runs" in capsys.readouterr().out
    assert lab.run(*sweep) == 0
    (submission,) = queue().submissions
    assert len(set(submission.tasks.values())) == 2
    assert cli.main(["gc"]) == 0
    lab.until(lambda: Path("study/report.html").exists() and not queue().entries, 600)
    assert measured("loss_gap") == 30
    assert "30 done" in status(capsys)[1]
    assert [lab.log(job).count("Starting training") for job in lab.jobs()] == [1] * 30

    more = "measures=[norms]", "launcher.parallelism=1", WAIT, *IDLE_ANALYSIS
    assert cli.main(["extend", "study", *SLURM, EIGHT_JOBS, *more]) == 0
    assert len(set(queue().submissions[1].tasks.values())) == 1
    assert all(job.output("norms").exists() for job in lab.jobs())
    assert measured("path_norm") == 30


def test_arrays_fit_the_cluster_and_keep_to_the_parallelism(lab, slurm, capsys):
    sweep = (*SLURM, HELD, "model.width=range(1,24)")
    assert lab.run(*sweep, "launcher.gpus=1") == 0
    (submission,) = queue().submissions
    arrays = {task.partition("_")[0] for task in submission.tasks.values()}
    printed = capsys.readouterr().out
    assert (len(arrays), len(set(submission.tasks.values()))) == (2, 23)
    assert all(f"job {array}:" in printed for array in arrays)
    assert "gpu:1" in slurm("scontrol", "show", "job", max(arrays))
    analysis = slurm("scontrol", "show", "job", submission.analysis)
    assert all(f"afterany:{array}_*" in analysis for array in arrays)
    assert cli.main(["cancel"]) == 0
    assert lab.run(*sweep, "launcher.parallelism=3") == 0
    (array,) = {task.partition("_")[0] for task in queue().submissions[1].tasks.values()}
    assert "ArrayTaskThrottle=3" in slurm("scontrol", "show", "job", array)
    assert "23 pending" in status(capsys)[1]


def test_typed_keys_beat_the_variables_of_a_profile(lab, slurm, monkeypatch):
    profile = {"PARTITION": "urgent", "TIMELIMIT": "7", "JOB_NAME": "mine", "NO_REQUEUE": "1"}
    profile |= {"GRES": "gpu:2", "MEM_PER_CPU": "9", "ARRAY_INX": "0-3", "ACCOUNT": "limited"}
    for name, value in profile.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    assert lab.run(*SLURM, HELD, "launcher.partition=graceful") == 0
    assert len(queue().entries) == 2
    for job in queue().entries:
        shown = slurm("scontrol", "show", "job", job).split()
        assert {"Partition=graceful", "TimeLimit=04:00:00", "Requeue=1"} <= set(shown)
        assert "MinMemoryNode=4G" in shown
        assert not any("gpu:2" in word for word in shown)
        assert "Account=limited" in shown  # no key says otherwise


def test_a_command_waits_for_room_in_a_full_queue(lab, slurm, other_job, monkeypatch, capsys):
    first, _ = other_job("--qos=two"), other_job("--qos=two")
    monkeypatch.setattr(job_arrays, "_pause", lambda started: slurm("scancel", first))
    assert lab.run(*SLURM, *TWO_JOBS, HELD, "first_seed=0,2") == 0
    assert "The queue is full" in capsys.readouterr().out
    assert len(queue().entries) == 1
    assert "2 pending" in status(capsys)[1]


def test_a_preempted_job_resumes_to_the_numbers_of_an_undisturbed_one(lab, slurm, restart, capsys):
    config = (*lab.custom_model, "model.fault=crawl", "train.epochs=300", "optimizer=sgld")
    Path("crawl").touch()
    assert lab.run(*config, *SLURM, *IDLE_ANALYSIS) == 0
    lab.until_training()
    (job,) = lab.jobs()
    task = task_of(job)
    assert "1 running" in status(capsys)[1]

    urgent = "sbatch", "-p", "urgent", "-c", "16", "-o", "/dev/null", "--parsable"
    blocker = slurm(*urgent, "--wrap=sleep 180").strip()
    lab.until(lambda: queue().entries[task].waiting)
    assert "stopped by SIGTERM" in lab.log(job)
    assert "Requeued" in status(capsys)[1]
    assert lab.run(*config, *SLURM) == 0
    assert len(queue().submissions) == 1

    # This partition's grace time is longer than the test's patience, so the job must hear it begin.
    slurm("scontrol", "update", f"JobId={task}", "Partition=graceful")
    slurm("scancel", blocker)
    restart(task)
    lab.until(lambda: "Resuming training" in lab.log(job))
    slurm(*urgent, "--wrap=true")
    lab.until(lambda: lab.log(job).count("stopped by SIGTERM") == 2)
    Path("crawl").unlink()
    restart(task)

    assert lab.run(*config, *SLURM, WAIT) == 0
    assert len(queue().submissions) == 1
    assert "Restarts=2" in slurm("scontrol", "show", "job", task)
    assert lab.log(job).count("Resuming training") == 2
    assert job.folder.leftovers() == []
    lab.assert_as_undisturbed(*config, "analysis.bootstrap=0")


def test_one_job_outlasts_failures_and_its_time_limit_and_writes_the_tables(
    lab, slurm, other_job, restart, capsys
):
    other_job("--qos=two")
    faults = "model.fault=raise,die,crawl,none"
    sweep = (*lab.custom_model, faults, "train.epochs=300", *SLURM, *TWO_JOBS)
    for fault in ("raise", "die", "crawl"):
        Path(fault).touch()
    assert lab.run(*sweep) == 0
    raising, dying, crawling, _ = lab.jobs()
    (task,) = queue().entries
    lab.until(lambda: "Starting training" in lab.log(crawling))
    code, shown = status(capsys)
    assert code == 1
    assert "1 pending, 1 running, 2 failed" in shown
    assert "the net broke" in shown
    assert "a higher launcher.mem_gb" in shown
    assert "ArithmeticError: the net broke" in lab.log(raising)

    # The signal that SLURM sends ahead of the time limit, sent in the same way.
    slurm("scancel", "--batch", "--signal=USR2", task)
    lab.until(lambda: "stopped by SIGUSR2" in lab.log(crawling) and queue().entries[task].waiting)
    assert "2 pending, 2 failed" in status(capsys)[1]
    for fault in ("raise", "die", "crawl"):
        Path(fault).unlink()
    restart(task)
    lab.until(lambda: Path("study/report.html").exists() and not queue().entries)
    assert "2 done, 2 failed" in status(capsys)[1]
    assert measured("loss_gap") == 2
    assert "Resuming training" in lab.log(crawling)
    assert lab.log(dying).count("took the run") == 1
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", task)

    slurm("scancel", "--name=other")  # which makes room for an analysis job
    assert lab.run(*sweep, WAIT, *IDLE_ANALYSIS) == 0
    assert queue().submissions[1].tasks.keys() == {raising.id, dying.id}
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", task_of(raising))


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
    assert lab.run(*own, *words, setup, *SLURM, WAIT) == 0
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
    assert lab.run(*keys, *SLURM, "launcher.seeds_per_job=10", WAIT, *IDLE_ANALYSIS) == 0
    (submission,) = queue().submissions
    assert len(set(submission.tasks.values())) == 4
    assert [lab.log(job).count("Starting training") for job in lab.jobs()] == [1] * 4
    assert "4 done" in status(capsys)[1]
    assert lab.run(*keys, "analysis.bootstrap=0", "out=once", "store=other") == 0
    split, once = (pd.read_parquet(f"{out}/tables/seeds.parquet") for out in ("study", "once"))
    assert split.run.nunique() == 1
    pd.testing.assert_frame_equal(split.drop(columns="run"), once.drop(columns="run"), rtol=1e-4)


def test_cancel_stops_running_and_queued_jobs_for_good(lab, capsys):
    sweep = (*lab.custom_model, "model.fault=crawl", "train.epochs=300", "first_seed=0,2", *SLURM)
    Path("crawl").touch()
    assert lab.run(*sweep, *TWO_JOBS) == 0
    lab.until_training()
    assert "1 pending, 1 running" in status(capsys)[1]
    assert cli.main(["cancel"]) == 0
    assert queue().entries == {}
    assert "2 interrupted" in status(capsys)[1]
    assert len(list(lab.jobs()[0].folder.path.glob("checkpoint-*"))) == 1
    assert lab.run(*sweep, HELD) == 0
    assert len(queue().submissions[1].tasks) == 2


def test_a_job_that_cannot_use_its_gpu_fails(lab, capsys):
    assert lab.run(*SLURM, "device=auto", "launcher.analysis_sbatch.hold=true") == 0
    lab.until(lambda: lab.recorded_states()[0] in ("done", "failed"))
    assert "was given a GPU" in status(capsys)[1]


def test_two_commands_at_once_submit_each_run_once(lab):
    commands = [lab.start(*SLURM, HELD, "first_seed=0,2,4") for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    assert len(queue().entries) == 3 + 1


def test_a_refused_submission_gives_slurms_reason(lab, capsys):
    assert lab.run(*SLURM, "launcher.partition=nowhere") == 2
    assert capsys.readouterr().err.count("invalid partition specified") == 1
    assert "1 pending" in status(capsys)[1]
