import errno
import random
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from gapscope.pipeline import cli
from gapscope.pipeline.jobs import execute
from gapscope.pipeline.launch import attempt, dispatch, progress
from gapscope.pipeline.launch.status import job_status
from gapscope.pipeline.store.status_file import StatusFile
from gapscope.pipeline.support.lock import holder_of, try_claim


def states(lab):
    return [job_status(job).state for job in lab.jobs()]


def test_a_run_that_raises_or_is_killed_fails_alone_and_is_retried(lab, capsys):
    sweep = (*lab.custom_model, "model.fault=die,raise,none", "launcher.workers=1")
    Path("die").touch()
    Path("raise").touch()
    assert lab.run(*sweep) == 1
    assert states(lab) == ["failed", "failed", "done"]
    assert "Traceback" in lab.log(lab.jobs()[1])
    capsys.readouterr()
    assert cli.main(["status"]) == 1
    shown = capsys.readouterr().out
    assert "SIGKILL" in shown
    assert "the net broke" in shown
    Path("die").unlink()
    Path("raise").unlink()
    assert dispatch.launch(*lab.plan(*sweep)) == []
    assert states(lab) == ["done"] * 3
    assert lab.log(lab.jobs()[2]).count("took the run") == 1


def test_sigkill_at_random_moments_changes_no_number(lab):
    sweep = ("first_seed=0,2,4", "train.epochs=250", "optimizer=sgld", "optimizer.momentum=0.5")
    chance, kills = random.Random(0), 0

    def attempts():
        return sum(lab.log(job).count("took the run") for job in lab.jobs())

    while True:
        before = attempts()
        process = lab.start(*sweep, "launcher.checkpoint_seconds=0.1")
        lab.until(lambda: attempts() > before or process.poll() is not None)  # noqa: B023
        try:
            assert process.wait(chance.uniform(0.2, 0.8) if kills < 3 else None) == 0
            break
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            kills += 1
            lab.until(lambda: "running" not in states(lab), 10)
    assert kills > 0
    assert all(job.folder.leftovers() == [] for job in lab.jobs())
    lab.assert_as_undisturbed(*sweep)


def test_signals_checkpoint_every_worker_and_workers_die_with_their_parent(lab):
    sweep = (*lab.custom_model, "model.fault=crawl", "train.epochs=300", "first_seed=0,2")
    sweep += ("launcher.workers=2",)
    Path("crawl").touch()

    def logged(text, times=1):
        return all(lab.log(job).count(text) == times for job in lab.jobs())

    process = lab.start(*sweep)
    lab.until_training(2)
    process.send_signal(signal.SIGUSR2)
    lab.until(lambda: logged("Wrote a checkpoint"))
    assert states(lab) == ["running"] * 2
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert logged("Wrote a checkpoint", 2)
    assert states(lab) == ["interrupted"] * 2

    process = lab.start(*sweep)
    lab.until(lambda: logged("Resuming training"))
    workers = {holder_of(job.folder.lock).pid for job in lab.jobs()}
    assert workers == {child.pid for child in psutil.Process(process.pid).children()}
    process.kill()
    lab.until(lambda: states(lab) == ["interrupted"] * 2, 10)


def test_sigterm_checkpoints_a_single_run_which_resumes_exactly(lab):
    config = (*lab.custom_model, "model.fault=crawl", "train.epochs=100", "optimizer=adam")
    Path("crawl").touch()
    process = lab.start(*config)
    lab.until_training()
    assert holder_of(lab.jobs()[0].folder.lock).pid == process.pid
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    Path("crawl").unlink()
    assert lab.run(*config) == 0
    assert "Resuming training" in lab.log(lab.jobs()[0])
    lab.assert_as_undisturbed(*config)


def test_the_timer_checkpoints_and_cancel_stops_a_sweep_in_another_thread(lab):
    Path("crawl").touch()
    timer = "launcher.checkpoint_seconds=0.1"
    study, (job,) = lab.plan(*lab.custom_model, "model.fault=crawl", "train.epochs=300", timer)
    with ThreadPoolExecutor(1) as thread:
        launched = thread.submit(dispatch.launch, study, [job])
        lab.until(lambda: "Wrote a checkpoint" in lab.log(job))
        assert cli.main(["cancel"]) == 0
        assert isinstance(launched.exception(), KeyboardInterrupt)
    assert "gapscope cancel" in job_status(job).reason


def test_a_run_that_another_command_holds_is_left_for_later(lab):
    study, (held, free) = lab.plan("first_seed=0,2", "launcher.workers=1")
    with ThreadPoolExecutor(1) as thread:
        with try_claim(held.folder.lock):
            launched = thread.submit(dispatch.launch, study, [held, free])
            lab.until(free.is_done)
            assert not held.folder.log.exists()
        assert launched.result() == []
    assert held.is_done()


def test_two_commands_at_once_repeat_no_run(lab):
    commands = [lab.start("first_seed=range(0,24,2)", "launcher.workers=1") for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    assert [lab.log(job).count("Starting training") for job in lab.jobs()] == [1] * 12


def test_a_file_that_the_disk_refuses_fails_its_run_alone(lab):
    study, (wide, narrow) = lab.plan("model.width=512,4", "model.depth=1", "launcher.workers=1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        ((failed, reason),) = dispatch.launch(study, [wide, narrow])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failed == wide
    assert wide.id in reason
    assert "free space" in reason
    assert wide.folder.leftovers() == []
    assert states(lab) == ["failed", "done"]


def test_a_failure_that_cannot_be_written_down_still_fails_the_command(lab, monkeypatch, capsys):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(attempt, "write_status", full)
    monkeypatch.setattr(execute, "write_tensors", full)
    assert lab.run() == 1
    assert "No space left" in capsys.readouterr().out


def test_a_script_needs_no_main_guard(lab):
    words = lab.words(*lab.custom_model, "optimizer.lr=0.1,0.2", "launcher.workers=1")[2:]
    script = f"from gapscope.pipeline import run\nprint('runs:', run({words}).run.nunique())"
    Path("script.py").write_text(script)
    shown = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert shown.count("runs:") == 1
    assert "runs: 2" in shown


def test_a_sweep_leaves_the_process_as_it_was(lab):
    def state():
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
        handlers = [signal.getsignal(number) for number in numbers]
        return handlers, torch.get_num_threads(), threading.enumerate(), psutil.Process().children()

    planned = lab.plan("first_seed=0,2", "launcher.workers=2")
    before = state()
    assert dispatch.launch(*planned) == []
    assert state() == before


@pytest.mark.parametrize(
    ("stop_loss", "estimate"),
    [
        ("null", "About 0:03:20 left."),
        ("0.1", "Up to 0:03:20 left, and less as seeds reach train.stop_loss."),
    ],
)
def test_a_log_gets_a_time_estimate_that_is_an_upper_limit_under_a_stopping_rule(
    lab, monkeypatch, capsys, stop_loss, estimate
):
    _, jobs = lab.plan("model.width=range(1,7)", f"train.stop_loss={stop_loss}")
    clock = iter([0.0, 1.0, 100.0])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.Display(jobs) as display:
        display.update(0, {})
        display.update(2, {jobs[2].id: StatusFile(stage="training")})
    line = f"2 of 6 runs have ended. {estimate} {jobs[2].id} (model.width=3) training 0%.\n"
    assert capsys.readouterr().err == line


def test_the_time_left_counts_the_twin_as_another_training(lab, monkeypatch, capsys):
    _, jobs = lab.plan("measures=[certificates]")
    clock = iter([0.0, 100.0])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.Display(jobs) as display:
        display.update(0, {jobs[0].id: StatusFile(stage="twin", fraction=0.25)})
    assert "About 0:01:40 left." in capsys.readouterr().err


def test_progress_names_a_run_by_its_change_and_writes_numbers_in_short(lab):
    _, grid = lab.plan("optimizer.lr=0.1,1e6", "model.width=2,3")

    def names(jobs):
        return [progress.Display(jobs).title(job).partition(" ")[2] for job in jobs]

    assert names(grid[:1]) == ["(data=digits, model=mlp, optimizer=sgd)"]
    assert names(grid)[3] == "(model.width=3, optimizer.lr=1000000)"
    assert names(grid[:3]) == ["(base run)", "(model.width=3)", "(optimizer.lr=1000000)"]
