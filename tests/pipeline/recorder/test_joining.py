"""Which loops are seeds of one run, and what a run keeps when a loop lacks something."""

import re
import runpy
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from gapscope.analysis import rank_measures
from gapscope.pipeline import cli, load
from gapscope.pipeline.probes.gap import Gap
from gapscope.pipeline.probes.information import LossRange
from gapscope.pipeline.probes.norms import Norms
from gapscope.pipeline.store.study import open_study
from torch import nn, optim

SCRIPT = """
import torch
from torch import nn
from gapscope.pipeline import Recorder

def train(width, seed):
    torch.manual_seed(0)
    x, y = torch.randn(40, 3), torch.arange(40) % 2
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2))
    loss, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.1)
    recorder = Recorder(
        "study", model, loss, (x[:20], y[:20]), (x[20:], y[20:]), optimizer,
        epochs=2, batch_size=20, seed=seed, settings={"width": width}, measures=[],
    )
    for epoch in range(2):
        recorder.observe(x[:20], y[:20])
        optimizer.zero_grad()
        loss(model(x[:20]), y[:20]).backward()
        optimizer.step()
    recorder.finish()

for width in [2]:
    for seed in [0, 1]:
        train(width, seed)
"""
SUBCLASS = """
from gapscope.pipeline import Recorder

class Own(Recorder):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
"""
PLUGIN = """
from gapscope.pipeline import measure

@measure
def first_weight(model, data):
    return next(model.parameters()).flatten()[0]

@measure
def peek(model, data):
    return model(data.x_test).mean()
"""


def runs():
    return [job.config.seed_numbers for job in open_study("study").jobs]


def run_script(*edits):
    text = SCRIPT
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path("train.py").write_text(text)
    runpy.run_path("train.py", run_name="__main__")


def values(measure):
    return load("study").seeds.query(f"measure == '{measure}'").set_index("seed")


def test_edits_that_cannot_change_training_do_not_split_a_run():
    Path("mine.py").write_text(PLUGIN)
    run_script()
    comment = ("    torch.manual_seed(0)", '    """Why."""\n    torch.manual_seed(0)  # a comment')
    printing = ("        optimizer.step()", "        optimizer.step(); print(epoch)")
    run_script(comment, printing, ("[0, 1]", "[2]"))
    plugin = ("measures=[]", "measures=[], overrides=['plugins=[mine]']")
    run_script(plugin, ("[0, 1]", "range(3, 4)"), ("in [2]", "in [2, 3]"))
    assert runs() == [[0, 1, 2, 3], [3]]


def test_other_code_is_another_run_unless_it_trains_the_same_networks():
    run_script()
    harmless = ("        optimizer.step()", "        optimizer.step(); last = epoch")
    run_script(harmless, ("[0, 1]", "[0, 1, 2]"))
    assert runs() == [[0, 1, 2]]
    run_script((".backward()", ".mul(2).backward()"), ("[0, 1]", "[3]"))
    assert runs() == [[0, 1, 2], [3]]


def test_the_script_counts_when_a_subclass_in_another_file_makes_the_recorder(monkeypatch):
    Path("wrapping.py").write_text(SUBCLASS)
    monkeypatch.syspath_prepend(Path.cwd())
    wrapped = ("from gapscope.pipeline import Recorder", "from wrapping import Own as Recorder")
    run_script(wrapped)
    run_script(wrapped, ("[0, 1]", "[2]"))
    run_script(wrapped, (".backward()", ".mul(2).backward()"), ("[0, 1]", "[3]"))
    assert runs() == [[0, 1, 2], [3]]


def test_a_plugin_joins_seed_by_seed_and_is_held_out_if_it_reads_the_test_set(fit):
    Path("mine.py").write_text(PLUGIN)
    fit(0), fit(1)
    models = {2: fit(2, overrides=["plugins=[mine]"])}
    found = values("first_weight")
    assert found.value.notna().tolist() == [False, False, True]
    assert "not recorded for seed 0" in found.note[0]
    models |= {seed: fit(seed, overrides=["plugins=[mine]"]) for seed in (1, 0)}
    expected = {seed: model[0].weight[0, 0].item() for seed, model in models.items()}
    assert runs() == [[0, 1, 2]] and values("first_weight").value.to_dict() == expected
    assert values("peek").held_out.all() and not values("first_weight").held_out.any()


def test_recording_the_same_networks_again_adds_their_new_measures(fit, summary):
    fit(0), fit(1), fit(0, measures=["norms"])
    assert "not recorded for seed 1" in summary().note["path_norm"]
    fit(1, measures=["norms"])
    assert runs() == [[0, 1]] and summary().seeds["path_norm"] == 2
    fit(2)  # in that run it would take the norms away
    assert runs() == [[0, 1], [2]]


def test_one_network_is_not_two_seeds(fit, capsys):
    fit(0), fit(1, torch_seed=0)
    assert runs() == [[0]] and "the very network of seed 0" in capsys.readouterr().out


def test_seeds_join_into_runs_that_are_ranked_with_each_network_once(fit, mlp, data):
    (train, test), loss, gaps = data, nn.CrossEntropyLoss(), {}
    for seed in (42, 7):
        for width in (2, 4, 8, 16):
            build = partial(mlp, width=width)
            model = fit(seed, build=build, settings={"width": width}, measures=["norms"])
            gaps[width, seed] = (
                loss(model(test[0]), test[1]) - loss(model(train[0]), train[1])
            ).item()
    fit(7, build=build, settings={"width": 16, "again": True}, measures=["norms"])
    study = load("study")
    seeds = study.seeds.query("measure == 'loss_gap'")
    found = seeds.set_index(["settings.width", "seed"]).value.to_dict()
    assert seeds.run.nunique() == 5 and found == pytest.approx(gaps, abs=1e-5)
    assert rank_measures(study.seeds, bootstrap=0).set_index("measure").runs["path_norm"] == 4
    assert len(list(Path("study/runs").glob("[!.]*"))) == 8 + 5


def test_seeds_keep_their_values_in_any_order_and_after_their_run_is_deleted(fit, data):
    models = {seed: fit(seed) for seed in (5, 1, 9, 3)}
    shutil.rmtree(load("study").index.jobs[0].folder.path)
    models |= {seed: fit(seed) for seed in (4, 0)}
    (x, y), loss = data[0], nn.CrossEntropyLoss()
    expected = {seed: loss(model(x), y).item() for seed, model in models.items()}
    assert values("train_loss").value.to_dict() == pytest.approx(expected, abs=1e-5)


def test_different_loops_are_neither_overwritten_nor_confused(fit, mlp, data):
    fit(0), fit(0), fit(1)
    assert runs() == [[0, 1]]
    fit(0, data=[(x, 2 - y) for x, y in data])
    fit(2, build=lambda: mlp(nn.Tanh()))
    fit(3, make=partial(optim.SGD, lr=0.2))
    assert runs() == [[0, 1], [0], [2], [3]]
    assert [label["settings.loop"] for label in load("study").index.labels] == [1, 2, 3, 1]


def fail(*arguments, error=ValueError):
    raise error("no luck")


@pytest.mark.parametrize(
    ("probe", "hook", "family", "measure"),
    [
        (LossRange, "on_gradients", "information", "bound_trace"),
        (Norms, "measure", "norms", "path_norm"),
    ],
    ids=["in the loop", "after it"],
)
def test_a_probe_that_fails_costs_only_its_rows_and_its_seed_is_named(
    fit, summary, monkeypatch, capsys, probe, hook, family, measure
):
    fit(0, measures=[family])
    with monkeypatch.context() as patch:
        patch.setattr(probe, hook, fail)
        fit(1, measures=[family])
    table, said = summary(), f"The probe {probe.name} failed for seed 1 .* no luck"
    assert re.search(said, capsys.readouterr().out)
    assert table.seeds["loss_gap"] == 2
    assert "failed" in set(load("study").summary.query(f"measure == '{measure}'").status)
    assert load("study").summary.note.str.contains(said).any()
    fit(1, measures=[family])
    assert runs() == [[0, 1]] and "failed" not in set(load("study").summary.status)


def test_a_report_after_a_failed_seed_names_it_and_keeps_the_gaps(fit, monkeypatch):
    fit(0, measures=["norms"])
    assert cli.main(["report", "study"]) == 0
    monkeypatch.setattr(Norms, "measure", fail)
    fit(1, measures=["norms"])
    cli.main(["report", "study"])
    assert "failed for seed 1" in Path("study/tables/missing.csv").read_text()
    table = pd.read_csv("study/tables/summary.csv").set_index("measure")
    assert table.seeds["loss_gap"] == 2


def test_an_interrupted_finish_keeps_the_weights_and_what_was_measured(fit, summary, monkeypatch):
    monkeypatch.setattr(Norms, "measure", partial(fail, error=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        fit(measures=["norms"])
    table = summary()
    assert table.status["loss_gap"] == "ok" and "interrupted" in table.note["path_norm"]
    assert list(Path("study/runs").glob("loop-*/final.safetensors"))


def test_a_seed_that_diverges_costs_the_others_nothing(fit, summary, monkeypatch, capsys):
    def blowing_up(loop, x, y):
        loop.optimizer.param_groups[0]["lr"] = 1e30 if torch.initial_seed() == 1 else 0.1
        loop.plain(x, y)

    for seed in range(3):
        with monkeypatch.context() as patch:
            if seed == 1:
                patch.setattr(Gap, "measure", fail)
            fit(seed, blowing_up, measures=["information"])
    assert "Seed 1 diverged" in capsys.readouterr().out
    assert summary().seeds["bound_logdet"] == 2
