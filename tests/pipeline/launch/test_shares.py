"""A SLURM job's way through several runs, with a worker that only pretends."""

import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from gapscope.pipeline.launch import status
from gapscope.pipeline.launch.attempt import Requests
from gapscope.pipeline.launch.slurm import on_node
from gapscope.pipeline.launch.slurm.shares import Progress, Share, by_run, deal
from gapscope.pipeline.launch.status import JobStatus, SlurmTask, job_status
from gapscope.pipeline.store.job import Job
from hypothesis import given
from hypothesis import strategies as st

PROGRESS = Path("progress.json")


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=60), st.data())
def test_shares_hold_each_run_once_and_differ_by_one_run_at_most(sizes, data):
    facts = (SimpleNamespace(parameters=n, seeds=1, steps=1, batch_size=1) for n in sizes)
    runs = [[SimpleNamespace(id=str(index), facts=each)] for index, each in enumerate(facts)]
    count = data.draw(st.integers(1, len(runs)))
    shares = deal(runs, count)
    assert len(shares) == count
    assert sorted(int(run[0].id) for share in shares for run in share) == list(range(len(runs)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    work = [sum(run[0].facts.parameters for run in share) for share in shares]
    assert max(work) - min(work) <= max(sizes)


@pytest.fixture
def start(lab, monkeypatch):
    """Starts a job with two runs, whose worker answers with `outcome(run's index, requests)`."""
    _, jobs = lab.plan("model.width=1,2")
    killed = threading.Event()

    def begin(outcome, restarts=0, **keys):
        killed.clear()
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        launcher = replace(jobs[0].config.launcher, **keys)
        own = [replace(job, config=replace(job.config, launcher=launcher)) for job in jobs]
        worker = SimpleNamespace(alive=True, start=bool, close=bool, kill=killed.set)
        worker.run = lambda job, requests: JobStatus(outcome(own.index(job), requests))
        monkeypatch.setattr(on_node, "Worker", lambda *arguments, **named: worker)
        return on_node._Turns(Share(by_run(own)), PROGRESS, "7", Requests())

    begin.jobs, begin.killed = jobs, killed
    return begin


def warned(index, requests):
    requests.stop = "SIGUSR2"
    return "interrupted"


def test_a_run_that_another_process_holds_lets_the_others_go_first(start):
    order = []

    def outcome(index, requests):
        order.append(index)
        return "pending" if order == [0] else "done"

    assert start(outcome).take()
    assert order == [0, 1, 0]


def test_each_run_has_its_own_requeues(start):
    def after_warning(restarts, most=2):
        turns = start(warned, restarts, max_requeues=most)
        assert not turns.take()
        return turns.may_restart(), len(Progress.read(PROGRESS).ended)

    assert after_warning(0, most=0) == (False, 0)
    answers = [after_warning(restarts) for restarts in range(1, 5)]
    assert answers == [(True, 0), (True, 1), (True, 1), (False, 1)]


def test_a_run_that_hangs_is_killed_before_the_limit_and_fails_the_second_time(start):
    def hang(index, requests):
        requests.stop = "SIGUSR2"
        assert start.killed.wait(60)
        return "interrupted"

    for ended in ([], [start.jobs[0].id]):
        turns = start(hang, warning_seconds=0)
        assert not turns.take()
        assert turns.may_restart()
        assert Progress.read(PROGRESS).ended == ended
    assert "launcher.warning_seconds" in job_status(start.jobs[0]).reason


def test_a_run_is_not_called_dead_over_a_stale_view_of_its_folder(lab, monkeypatch):
    _, (job,) = lab.plan()
    opened = []
    monkeypatch.setattr(status, "look_afresh", lambda *folders: opened.extend(folders))
    monkeypatch.setattr(Job, "is_done", lambda job: job.output("gap").parent in opened)
    assert job_status(job, SlurmTask("7", Path("log"), None, True)).state == "done"
