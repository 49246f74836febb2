"""A run's seeds accumulate, whichever commands and jobs compute them."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.pipeline import Recorder, RunsFailed, cli, extend, load, run
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs import execute
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.launch import local
from gapscope.pipeline.probes.trajectory import GradientSeries
from gapscope.pipeline.reporting import write
from gapscope.pipeline.store.record import read_progress
from gapscope.pipeline.store.study import add_to_study, open_study
from gapscope.pipeline.support.errors import UserError
from tiny_runs import PauseAfter, stored_arrays

TINY = ["data.n_train=40", "data.n_test=30", "data.resize=4", "model.width=6", "model.depth=1"]
TINY += ["train.batch_size=20", "train.epochs=2", "measures=[]", "launcher.workers=1"]
TINY += ["analysis.bootstrap=0"]
DEFAULTS = ["measures=[certificates,information,kernel,trajectory]", "analysis.shuffles=100"]
DEFAULTS += ["probes.gradient_series.steps=64", "probes.frozen_series.steps=64"]
DEFAULTS += ["probes.gradient_series.series=1000", "probes.frozen_series.series=1000"]
PLUGIN = """
from gapscope.pipeline import measure
@measure
def total(model, data): return sum(p.sum() for p in model.parameters()).item()
"""


@pytest.fixture(autouse=True)
def phases(monkeypatch):
    """The phases that were run, each with its seeds. There is no ranking, page or worker."""
    seen, original = [], execute.PhaseRunner.run

    def spy(self, control):
        seen.append((self.phase.label, list(self.setup.config.seed_numbers)))
        original(self, control)

    monkeypatch.setattr(execute.PhaseRunner, "run", spy)
    monkeypatch.setattr(write, "_rank", lambda *arguments: pd.DataFrame(columns=write._NO_RANKING))
    monkeypatch.setattr(write, "_write_page", lambda *arguments: None)
    monkeypatch.setattr(local, "can_run_in_process", lambda job: True)
    return seen


def trained(phases):
    """The seeds that were trained since the last call."""
    seeds = sorted(seed for label, some in phases if label == "training" for seed in some)
    phases.clear()
    return seeds


def command(*overrides):
    return run([*TINY, "out=o", *overrides])


def planned(*overrides):
    plan = plan_sweep(compose_sweep([*TINY, "out=o", *overrides]))
    add_to_study(plan.out, plan.jobs, shlex.join(overrides))
    return plan.jobs


def row(summary, measure):
    (found,) = summary.query("measure == @measure and variant == 'standard'").itertuples()
    return found


def assert_same_tables(first, second, rtol=1e-6):
    """Up to float32's last bit, which can depend on a seed's place in its stack."""
    studies = load(first), load(second)
    for name in ("summary", "seeds", "curves"):
        found = (getattr(study, name).drop(columns="run") for study in studies)
        pd.testing.assert_frame_equal(*found, check_exact=False, rtol=rtol, atol=1e-7)


def test_more_seeds_train_only_the_new_ones_and_give_the_tables_of_all_at_once(phases, capsys):
    (name,) = set(command(*DEFAULTS, "seeds=4").run)
    phases.clear()
    command(*DEFAULTS, "seeds=12")
    assert "seeds 0 to 3 will be replayed beside seeds 4 to 11" in capsys.readouterr().out
    assert len(phases) > 3
    assert all(seeds == list(range(4, 12)) for _, seeds in phases)
    command(*DEFAULTS, "seeds=12", "out=once", "store=other")
    assert_same_tables("o", "once")

    study, once = load("o"), load("once")
    assert study.runs == [name]
    for probe in ("gap", "seed_distances", "gradient_series"):
        joined = study.probe(name, probe)
        for key, expected in once.probe(once.runs[0], probe).items():
            np.testing.assert_allclose(joined[key], expected, 1e-6)
    for alias in (job.id for job in study.index.jobs):
        ours, theirs = study.model(alias, 9), once.model(once.runs[0], 9)
        assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    phases.clear()
    command(*DEFAULTS, "seeds=12")
    command(*DEFAULTS, "seeds=4")
    assert not phases


def test_seeds_split_over_jobs_are_compared_even_if_they_stop_at_different_steps(capsys):
    keys = ["measures=[kernel]", "analysis.shuffles=100", "seeds=11", "optimizer.lr=0.5"]
    keys += ["optimizer.momentum=0.5", "train.epochs=8", "train.stop_loss=1.5"]
    command(*keys, "launcher.seeds_per_job=2")
    assert [job.config.seeds for job in open_study("o").jobs] == [2, 2, 2, 2, 2, 1]
    command(*keys, "out=once", "store=other")
    assert_same_tables("o", "once", 1e-4)  # a stack of one seed takes other kernels
    steps = [read_progress(job)["step"].max() for job in open_study("o").jobs]
    assert steps[4] < max(steps)  # the record that compares them is not the last to end
    capsys.readouterr()
    assert cli.main(["status", "o"]) == 0
    assert " 8-9 " in capsys.readouterr().out


def test_a_replay_resumes_from_a_checkpoint():
    keys = "measures=[kernel]", "seeds=10", "launcher.seeds_per_job=5", "optimizer=adam"
    paused, calm = planned(*keys)[1], planned(*keys, "out=calm", "store=calm-runs")[1]
    execute.complete(calm, execute.Unattended())
    with pytest.raises(InterruptedError):
        execute.complete(paused, PauseAfter(6))
    execute.complete(paused, execute.Unattended())
    np.testing.assert_equal(stored_arrays(paused), stored_arrays(calm))


def test_without_a_replay_the_kernel_takes_the_seeds_that_trained_together(capsys):
    keys = "measures=[kernel]", "probes.seed_distances.replay=false", "analysis.shuffles=100"
    command(*keys, "seeds=2")
    found = row(command(*keys, "seeds=12"), "info_kernel_weights")
    assert "replayed beside" not in capsys.readouterr().out
    assert found.seeds == 10
    assert "From seeds 2 to 11 only" in found.note


def test_no_seed_is_trained_or_counted_twice(phases):
    seen = set()
    for first, count in ((2, 3), (8, 2), (0, 4), (3, 1), (0, 11)):
        summary = command(f"first_seed={first}", f"seeds={count}")
        asked = set(range(first, first + count))
        assert trained(phases) == sorted(asked - seen)
        seen |= asked
        assert row(summary, "loss_gap").seeds == len(seen)
    command("first_seed=1", "seeds=3", "out=part")
    assert not trained(phases)
    whole, part = (load(out).seeds.drop(columns="run") for out in ("o", "part"))
    expected = whole.query("1 <= seed <= 3").reset_index(drop=True)
    pd.testing.assert_frame_equal(part, expected, check_exact=True)


def test_overlapping_records_of_an_earlier_release_are_one_row(phases):
    command("seeds=3", "measures=[norms]")
    command("seeds=5", "probes.gap.points=3", "out=more", "store=other")
    index, more = (json.loads(Path(out, "study.json").read_text()) for out in ("o", "more"))
    index["runs"] += more["runs"]
    Path("o/study.json").write_text(json.dumps(index))
    summary = load("o").summary
    assert row(summary, "loss_gap").mean == row(load("more").summary, "loss_gap").mean
    assert (row(summary, "loss_gap").seeds, row(summary, "weight_norm").seeds) == (5, 3)
    assert "From seeds 0 to 2 only" in row(summary, "weight_norm").note
    assert row(extend("o"), "weight_norm").seeds == 5


def test_gaps_that_were_taken_at_other_steps_are_joined_at_the_common_ones():
    command("seeds=2")
    summary = command("first_seed=2", "seeds=2", "probes.gap.points=2")
    assert row(summary, "loss_gap").seeds == 4
    assert load("o").curves.query("measure == 'loss_gap'").step.tolist() == [0, 4]


def test_finished_seeds_show_while_others_are_unfinished_and_a_smaller_split_takes_over(phases):
    command("seeds=2")
    planned("seeds=6")
    report = write.report("o")
    assert row(report.tables.summary, "loss_gap").seeds == 2
    assert "lacks seeds 2 to 5" in row(report.tables.summary, "loss_gap").note
    assert report.incomplete[0].reason.startswith("Seeds 2 to 5: It has not finished")
    assert row(command("seeds=6", "launcher.seeds_per_job=2"), "loss_gap").seeds == 6
    assert [job.seeds for job in open_study("o").jobs] == [[0, 1], [2, 3], [4, 5]]


def test_a_job_that_fails_costs_only_its_own_seeds_and_extend_finishes_it(monkeypatch):
    def failing(job, *arguments):
        if 2 in job.seeds:
            raise MemoryError("no room")
        compute(job, *arguments)

    compute = execute._compute
    with monkeypatch.context() as patch, pytest.raises(RunsFailed, match="Seeds 2 and 3: Memory"):
        patch.setattr(execute, "_compute", failing)
        command("seeds=5", "launcher.seeds_per_job=2")
    assert sorted(set(load("o").seeds.seed)) == [0, 1, 4]
    assert row(extend("o"), "loss_gap").seeds == 5


def test_a_recorded_run_keeps_its_earlier_names_and_is_not_extended():
    names, x = [], torch.linspace(-1, 1, 80).view(40, 2)
    train, test = ((part, (part[:, 0] > 0).long()) for part in (x[::2], x[1::2]))
    for seed in (0, 1):
        torch.manual_seed(seed)
        model, loss = torch.nn.Linear(2, 2), torch.nn.functional.cross_entropy
        Recorder("o", model, loss, train, test, seed=seed, measures=[]).finish()
        names += load("o").runs
    assert [len(load("o").probe(name, "gap")["measured"]) for name in names] == [2, 2]
    with pytest.raises(UserError, match="Run the loop again"):
        extend("o", "seeds=3")


def test_seeds_of_edited_data_are_never_joined_and_are_replaced_together(phases):
    def save(version):
        x = np.random.default_rng(version).normal(size=(100 + version, 4))
        np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))

    keys = "data=npz", "data.path=data.npz", "data.resize=null", "data.n_test=null"
    save(0)
    command(*keys, "seeds=2")
    command(*keys, "seeds=4")
    save(9)
    with pytest.raises(UserError, match="data or code has changed"):
        extend("o", ["seeds=6"])
    command(*keys, "first_seed=4", "seeds=1")
    assert [each.seeds for each in open_study("o").runs] == [[0, 1, 2, 3], [4]]
    command(*keys, "seeds=4")
    assert [each.seeds for each in open_study("o").runs] == [[0, 1, 2, 3, 4]]


def test_extend_adds_to_every_run_and_the_commands_give_the_study_again(phases):
    first = ["optimizer.lr=0.1,0.2", "seeds=2"]
    command(*first)
    Path("extra.py").write_text(PLUGIN)
    phases.clear()
    extend("o", "measures=[norms] plugins=[extra]")
    assert not trained(phases)
    extend("o", "seeds=3")
    assert trained(phases) == [2, 2]
    summary = extend("o", "probes.gap.points=3")
    assert summary.query("measure in ('total', 'weight_norm')").seeds.tolist() == [3] * 4
    phases.clear()
    pd.testing.assert_frame_equal(command(*first), summary)
    assert not phases

    commands = open_study("o").commands
    Path("o").rename("before")
    for each in commands:
        assert cli.main(shlex.split(each)[1:]) == 0
    assert_same_tables("o", "before")


def test_a_moved_study_of_the_first_release_gets_a_plugin_without_training_and_then_a_seed(phases):
    shutil.copytree(Path(__file__).parent / "format-1", "old")
    before = load("old/study").summary
    Path("extra.py").write_text(PLUGIN)
    after = extend("old/study", "plugins=[extra] analysis.bootstrap=0")
    assert not trained(phases)
    assert row(after, "total").seeds == 10
    pd.testing.assert_frame_equal(after.query("measure != 'total'"), before)
    assert not Path("outputs/runs").exists()
    after = extend("old/study", "seeds=11 launcher.workers=1")
    assert {row(after, name).seeds for name in ("total", "hurst", "info_kernel_steps")} == {11}


@pytest.mark.parametrize(
    ("override", "remedy"),
    [("optimizer.lr=1", "gapscope run"), ("mesures=[norms]", "measures"), ("seeds=3,4", "one")],
)
def test_extend_refuses_what_does_not_add(override, remedy):
    planned()
    with pytest.raises(UserError, match=remedy):
        extend("o", [override])


def test_extend_says_that_seeds_is_a_total(capsys):
    command("seeds=3")
    assert row(extend("o", "seeds=2"), "loss_gap").seeds == 3
    assert "seeds=2 is the total to reach" in capsys.readouterr().out


def test_a_dry_run_and_the_progress_name_settings_and_seeds(capsys):
    keys = "optimizer.lr=0.1,0.2", "seeds=3", "launcher.seeds_per_job=2"
    command(*keys, "launcher.dry_run=true")
    assert "0-1" in capsys.readouterr().out
    assert not Path("o").exists()
    command(*keys)
    assert f"{load('o').runs[1]} (optimizer.lr=0.2; seed 2) is done" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["whittle", "rescaled_range"])
def test_stored_exponents_and_an_older_records_series_give_the_same_tables(method, monkeypatch):
    keys = [*DEFAULTS, "measures=[trajectory]", f"analysis.hurst_method={method}"]
    keys += ["probes.gradient_series.steps=128", "probes.frozen_series.steps=128"]
    keys += ["probes.gradient_series.series=256", "probes.frozen_series.series=256"]
    newer = {"whittle", "rescaled_range", "is_constant"}
    with monkeypatch.context() as patch:
        patch.setattr(
            GradientSeries, "output", lambda p: {k: p.arrays[k] for k in p.arrays.keys() - newer}
        )
        command(*keys, "seeds=2")
        older = command(*keys, "seeds=4", "out=older", "store=older_store")
    command(*keys, "seeds=4")
    command(*keys, "seeds=4", "out=once", "store=other")
    assert np.isfinite(row(older, "hurst").mean)
    assert_same_tables("older", "once")
    assert_same_tables("o", "once")

    name = load("once").runs[0]
    assert "series" not in load("once").probe(name, "noise_series")
    extend("once", ["probes.gradient_series.keep=true"])
    kept, expected = (load(out).probe(name, "noise_series") for out in ("once", "older"))
    np.testing.assert_array_equal(kept["series"], expected["series"])
