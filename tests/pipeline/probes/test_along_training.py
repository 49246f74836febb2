"""`probes.along_training`, against plain computations on the models of its points."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.figures.along_training import along_training
from gapscope.analysis.report.over_time import over_time
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.jobs import limits
from gapscope.pipeline.jobs.execute import complete
from gapscope.pipeline.probes.norms import Norms
from gapscope.pipeline.reporting.figures import _view
from gapscope.pipeline.support.errors import UserError
from scipy.stats import spearmanr
from tiny_runs import PauseAfter, stored_arrays
from torch.nn.functional import cross_entropy

SMALL = ("data.n_train=60", "data.n_test=50", "model.width=6", "optimizer.lr=0.3", "train.epochs=4")
ALONG = (*SMALL, "probes.along_training=5")
PLUGIN = """
import torch
from gapscope.pipeline import measure

@measure
def confidence(model, data):
    return model(data.x_train).softmax(1).amax(1).mean()

@measure
def log_drop(model, data):
    before, now = (data.loss(m(data.x_train), data.y_train).mean() for m in (data.initial, model))
    return (before - now).abs().log()
"""
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(64, 6), nn.BatchNorm1d(6), nn.Linear(6, 10)
        self.seen = 0

    def forward(self, x):
        {step}
        return self.last(self.norm(self.first(x.flatten(1))).relu())
"""


def curve(study, measure):
    rows = study.curves.query("measure == @measure and variant == 'standard'")
    return rows.set_index("step")


@torch.no_grad()
def plainly(study, seed, step):
    (name,) = study.runs
    model, data = study.model(name, seed, step=step), study.data(name, seed)
    train, test = model(data.x_train), model(data.x_test)
    errors = [
        (a.argmax(1) != y).double().mean() for a, y in ((test, data.y_test), (train, data.y_train))
    ]
    matrices = [p for p in model.parameters() if p.dim() == 2]
    found = {
        "confidence": train.softmax(1).amax(1).mean(),
        "train_loss": cross_entropy(train, data.y_train),
        "error_gap": errors[0] - errors[1],
        "param_norm": (sum(p.square().sum() for p in matrices) / len(train)).sqrt(),
    }
    return {name: float(value) for name, value in found.items()}


def check_curves(study, steps, seeds=(0, 1), names=("confidence", "train_loss", "error_gap")):
    assert list(curve(study, "confidence").index) == steps
    for step in steps:
        found = [plainly(study, seed, step) for seed in seeds]
        for name in names:
            expected = np.mean([each[name] for each in found])
            assert curve(study, name)["mean"][step] == pytest.approx(expected, 1e-5, 1e-7)
    keys = ["run", "measure", "variant"]
    ends = study.curves.groupby(keys).tail(1).merge(study.summary, on=keys)
    for column in ("mean", "stderr"):
        np.testing.assert_array_equal(ends[f"{column}_x"], ends[f"{column}_y"])


@pytest.fixture(autouse=True)
def plugin(write):
    write("mine.py", PLUGIN)


def test_curves_are_those_of_the_saved_models_and_end_at_the_final_values(train):
    few = ("probes.hessian.vectors=2", "probes.perturbation.draws=2")
    keys = (*few, "measures=[norms,flatness,certificates]", "plugins=[mine]")
    study = train(*ALONG, *keys)
    check_curves(study, [0, 3, 6, 9, 12], names=plainly(study, 0, 0))
    curved = set(study.curves.measure)
    assert {"hessian_top_eigenvalue", "pacbayes_flatness", "risk_holdout"} <= curved
    assert not {"risk_twin", "baseline_sqrt_n"} & curved
    start = curve(study, "log_drop").loc[0]
    assert (start.status, start.seeds) == ("failed", 0) and "returned -inf" in start.note
    assert train(*SMALL, *keys, "out=other", "store=other_runs").summary.equals(study.summary)

    by_seed = [[plainly(study, seed, step) for step in range(0, 13, 3)] for seed in (0, 1)]
    rho = [
        spearmanr(*([point[name] for point in points] for name in ("confidence", "error_gap")))[0]
        for points in by_seed
    ]
    row = study.over_time.set_index("measure").loc["confidence"]
    assert (row.spearman, row.spearman_stderr) == pytest.approx((np.mean(rho), np.ptp(rho) / 2))
    with pytest.raises(UserError, match=r"at step 4. It has the steps 0, 3, 6, 9, 12"):
        study.model(study.runs[0], 0, step=4)


@pytest.mark.parametrize("step", ["", "self.seen += self.training; x = x * (1 + self.seen / 20)"])
def test_a_point_has_the_buffers_of_its_step(write, train, step):
    write("my_nets.py", NET.format(step=step))
    keys = ("model=custom", "model._target_=my_nets.Net", "data.n_train=60", "plugins=[mine]")
    study = train(*keys, "train.epochs=3", "probes.along_training=4")
    check_curves(study, [0, 3, 6, 9])
    early, shorter = study.model(study.runs[0], 1, step=6), train(*keys, "train.epochs=2", "out=o")
    for name, value in shorter.model(shorter.runs[0], 1).state_dict().items():
        assert torch.equal(early.state_dict()[name], value)


def test_a_seed_that_stops_early_keeps_its_last_value(train):
    keys = ("train.stop_loss=0.5", "train.epochs=200", "seeds=4", "probes.along_training=12")
    study = train(*SMALL, *keys, "plugins=[mine]")
    ends = 3 * study.seeds.query("measure == 'epochs_trained'").value
    assert ends.nunique() > 1 and ends.max() < 100
    logarithmic = [0, 1, 2, 5, 9, 17, 32, 58, 104]
    check_curves(study, [*(s for s in logarithmic if s < ends.max()), ends.max()], range(4))


def test_a_seed_that_diverges_is_left_out_of_every_point(write, train):
    write(
        "my_nets.py",
        NET.format(step="self.seen += self.training")
        .replace(
            "self.seen = 0",
            "self.seen = 0; self.register_buffer('doomed', self.last.bias[0].detach() > 0)",
        )
        .replace(".relu())", ".relu()) / float(not (self.doomed and self.seen > 40))"),
    )
    keys = ("model=custom", "model._target_=my_nets.Net", "data.n_train=60", "seeds=4")
    study = train(*keys, "train.epochs=15", "probes.along_training=4", "plugins=[mine]")
    alive = list(study.seeds.query("measure == 'loss_gap' and status == 'ok'").seed)
    assert 0 < len(alive) < 4
    check_curves(study, [0, 15, 30, 45], alive)


def test_training_is_replayed_only_for_weights_that_the_record_lacks(plan, train, monkeypatch):
    def replays(*keys):
        return any("replayed" in notice for notice in plan(*keys).notices)

    folder = train(*SMALL).index.jobs[0].folder
    assert replays(*ALONG)
    train(*ALONG)
    written = [folder.weights_at(step).stat().st_mtime_ns for step in folder.saved_steps()]
    fewer = (*SMALL, "probes.along_training=3", "plugins=[mine]")
    assert not replays(*ALONG, "measures=[norms]") and not replays(*fewer)
    check_curves(train(*fewer), [0, 6, 12])
    assert written == [folder.weights_at(step).stat().st_mtime_ns for step in (3, 6, 9)]
    logarithmic = (*ALONG, "probes.along_spacing=log", "plugins=[mine]")
    assert replays(*logarithmic)
    check_curves(train(*logarithmic), [0, 1, 3, 6, 12])

    Path("mine.py").write_text(PLUGIN + "# edited")
    assert curve(train(*SMALL, "plugins=[mine]"), "confidence").empty
    folder.weights_at(3).write_bytes(b"damaged")
    check_curves(train(*ALONG, "plugins=[mine]"), [0, 3, 6, 9, 12])
    shutil.rmtree(folder.steps)
    assert len(curve(load("study"), "confidence")) == 5


def test_a_run_that_is_paused_again_and_again_gives_the_same_arrays(plan):
    keys = (*ALONG, "measures=[norms]", "plugins=[mine]")
    whole, paused = plan(*keys).jobs[0], plan(*keys, "store=paused").jobs[0]
    complete(whole, PauseAfter(np.inf))
    pauses = 0
    while not paused.is_done():
        try:
            complete(paused, PauseAfter(7))
        except InterruptedError:
            pauses += 1
    assert pauses > 5 and not paused.folder.leftovers()
    np.testing.assert_equal(stored_arrays(paused), stored_arrays(whole))


def test_seeds_from_two_records_make_one_curve(train):
    keys = (*SMALL, "probes.along_training=3", "plugins=[mine]", "optimizer=sam")
    train(*keys)
    check_curves(train(*keys, "first_seed=2", "seeds=1"), [0, 6, 12], range(3))


def test_the_findings_and_the_figure_name_the_measure_that_follows_the_gap(write, train):
    copy = "(model(data.x_{0}).argmax(1) != data.y_{0}).double().mean()"
    gap = f"{copy.format('test')} - {copy.format('train')}"
    write("mine.py", f"{PLUGIN}\n@measure\ndef copy(model, data): return {gap}")
    keys = ("seeds=7", "probes.along_training=7", "probes.along_spacing=log", "plugins=[mine]")
    study = train(*SMALL, *keys, "train.epochs=12")
    row = study.over_time.set_index("measure").loc["copy"]
    assert (row.spearman, row.changes) == pytest.approx((1, 1)) and row.follows_gap == "yes"
    (line,) = over_time(study.over_time)
    assert "with the error gap is highest for" in line and "): copy (held-out)." in line
    chart = along_training(_view(study.index, study._tables))
    assert {"train_error", "error_gap", "copy"} <= set(chart.numbers.measure)
    assert {panel.xscale for panel in chart.panels} == {"log"}


def test_a_probe_that_fails_at_one_point_is_named_and_costs_no_other(plan, train, monkeypatch):
    measure = Norms.measure

    def failing(probe, stack):
        assert probe.stored_as is None or probe.stored_as[1] != "6.", "no luck"
        return measure(probe, stack)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"norms .* at step 6"):
        patch.setattr(Norms, "measure", failing)
        train(*ALONG, "measures=[norms]", "plugins=[mine]")
    study = load("study")
    assert len(curve(study, "confidence")) == 5 and curve(study, "param_norm").empty
    assert "It has no curve" in study.summary.set_index("measure").note["param_norm"]
    assert len(curve(train(*ALONG, "measures=[norms]"), "param_norm")) == 5


def test_the_analysis_holds_one_point_at_a_time(train):
    def peak(points):
        keys = ("data=synthetic", "data.n_train=20000", "train.batch_size=1000", "model.width=2")
        study = train(
            *keys, "measures=[norms]", f"probes.along_training={points}", "data.n_test=50"
        )
        tracemalloc.start()
        assert len(curve(study, "param_norm")) == points
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    margins = 2 * 20_000 * 4
    assert peak(13) - peak(3) < 10 * margins / 2


def test_too_many_points_are_refused_at_once(plan, monkeypatch):
    with pytest.raises(UserError, match=r"probes.along_training=1001 is out of range"):
        plan("probes.along_training=1001")
    with pytest.raises(UserError, match=r"GB of disk.*Lower probes.along_training=1000"):
        plan("probes.along_training=1000", "train.epochs=100", "model.width=2000", "seeds=1000")
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(limits.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="GB free"):
        plan(*ALONG)


def test_a_recorded_loop_has_the_curves_of_its_own_weights():
    x, y = torch.randn(40, 3), torch.arange(40) % 2
    keys = ["probes.along_training=5", "plugins=[mine]"]
    seen = []
    for seed, steps in enumerate((8, 5)):
        model, loss = torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        given = "loop", model, loss, (x, y), (x + 1, y), optimizer
        recorder = Recorder(
            *given, epochs=8, batch_size=40, seed=seed, measures=["norms"], overrides=keys
        )
        seen.append([])
        for step in range(9):
            seen[-1].append(model(x).softmax(1).amax(1).mean().item())
            if step < steps:
                recorder.observe(x, y)
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
        recorder.finish()
    study = load("loop")
    assert list(curve(study, "confidence")["mean"]) == pytest.approx(np.mean(seen, 0)[::2])
    assert len(curve(study, "param_norm")) == 5 and not list(Path("loop/runs").glob(".tmp*"))
    with pytest.raises(UserError, match="needs to watch training"):
        Recorder(*given, batch_size=40, overrides=keys)
