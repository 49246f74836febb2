"""No output sets a loss of one kind beside a loss of another."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.analysis.families import MEASURES
from gapscope.analysis.figures import sweep
from gapscope.analysis.loss_kinds import MIXED_LOSSES, kind_of_runs
from gapscope.analysis.ranking.table import rank_measures
from gapscope.analysis.report.content import Content
from gapscope.analysis.report.trends import trends
from gapscope.analysis.tables import Tables
from gapscope.analysis.wording import number
from gapscope.pipeline import load
from gapscope.pipeline.builders.loss import ExampleLoss
from gapscope.pipeline.recorder.loss_hash import hash_of_values
from gapscope.pipeline.reporting import figures, write
from gapscope.pipeline.reporting.losses import loss_kinds_of
from gapscope.pipeline.reporting.read import saved_tables
from gapscope.pipeline.reporting.terminal import show_report
from pages import text_of
from tiny_runs import TINY
from torch import nn
from torch.nn import functional

LOSSES = ["cross_entropy", "squared_error"]


def test_a_sweep_of_the_loss_keeps_its_kinds_apart_in_every_output(train, monkeypatch, capsys):
    study = train(*TINY, "train.loss=auto,squared_error", "optimizer.lr=0.01,0.03,0.1")
    monkeypatch.setattr(figures, "_write", lambda chart, *paths: [p.touch() for p in paths])
    study.index.folder.figures.mkdir()
    report = write.report("study")
    folder, summary = report.study.folder, load("study").summary
    saved = saved_tables(folder)
    for table in (saved.summary, saved.seeds, saved.curves):
        marked = table.groupby("measure").loss_kind.agg(lambda kinds: sorted(set(kinds)))
        assert marked["loss_gap"] == marked["train_loss"] == LOSSES and marked["error_gap"] == [""]

    kinds = kind_of_runs(summary)
    view = figures._view(report.study, report.tables)
    for chart in (sweep.gap_and_bounds(view), sweep.curves(view)):
        of_loss = [panel for panel in chart.panels if "loss gap" in panel.ylabel]
        assert {panel.ylabel for panel in of_loss} == {f"loss gap ({kind})" for kind in LOSSES}
        assert all(f"({kinds[run]})" in p.ylabel for p in of_loss for run in p.rows.run)

    page, sheet = text_of(folder.report.read_text()), folder.table("summary.md").read_text()
    show_report(report)
    said = capsys.readouterr().out
    assert "6 runs, the error gap ranges" in page and "6 runs, the loss gap" not in page
    for kind in LOSSES:
        assert f"Over 3 runs, the loss gap in {kind} ranges" in page and f"In {kind}:" in said
        assert f"loss_gap in {kind}" in page and kind in sheet.split("variant, in ", 1)[1]
    assert MIXED_LOSSES in page
    paired = pd.read_csv(folder.table("paired.csv")).dropna(subset="difference")
    assert not any(MEASURES[name].loss_units for name in paired.measure[paired.key == "train.loss"])


def test_a_gap_that_moves_against_the_test_error_quotes_the_errors_of_its_own_runs(train):
    study = train(
        *TINY, "train.loss=auto,squared_error", "optimizer.lr=0.01,0.2", "train.epochs=9", "seeds=5"
    )
    tables = Tables(study.summary, study.seeds, study.curves)
    runs = pd.DataFrame(study.index.labels, dtype=object)
    said = trends(Content("", runs, tables, pd.DataFrame(), pd.DataFrame()))
    errors = study.summary.query("measure == 'test_error' and `train.loss` == 'cross_entropy'")[
        "mean"
    ]
    (sentence,) = [each for each in said if each.startswith("The loss gap in cross_entropy rose")]
    assert "the other way, from {} to {}.".format(*map(number, errors)) in sentence


def test_the_ranking_takes_each_kind_of_loss_by_itself():
    """Within each kind sharpness opposes both gaps. Pooled, its scale would make it follow them."""
    rows = [
        {"run": f"{kind}{step}", "train.loss": kind, "optimizer.lr": step, "seed": seed}
        | {"measure": name, "value": value + seed / 100, "loss_kind": kind * of_loss}
        for kind, offset in zip("ab", (0, 100), strict=True)
        for step in range(4)
        for seed in range(2)
        for name, value, of_loss in [
            ("error_gap", offset + step, False),
            ("loss_gap", offset + step, True),
            ("sharpness", offset - step, True),
            ("norm", offset + step, False),
        ]
    ]
    columns = ["measure", "loss_kind", "runs", "kendall"]
    apart = [["sharpness", kind, 4, -1] for kind in "ab"]
    for gap, of_norm in [
        ("auto", [["norm", "", 8, 1]]),
        ("loss_gap", [["norm", kind, 4, 1] for kind in "ab"]),
    ]:
        table = rank_measures(pd.DataFrame(rows), gap=gap, bootstrap=5).round(9)
        assert sorted(table[columns].to_numpy().tolist()) == of_norm + apart


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.loss=auto,cross_entropy", "train.label_smoothing=0,0.1"], {"cross_entropy"}),
        (["data=digits,synthetic"], set(LOSSES)),
        (
            ["data=digits,synthetic", "train.loss=squared_error"],
            {"squared_error on classes", "squared_error on synthetic"},
        ),
    ],
)
def test_a_kind_is_the_plain_loss_on_one_sort_of_target(plan, overrides, expected):
    assert set(loss_kinds_of(plan("data.n_train=40", *overrides).jobs)) == expected


def test_a_loops_loss_is_known_by_its_values_and_not_by_its_name(plan):
    (job,), labels = plan("data.n_train=40").jobs, torch.arange(9) % 3

    def recorded(function):
        name = getattr(function, "__name__", type(function).__name__)
        found = hash_of_values(ExampleLoss(function, name), torch.zeros(3), labels)
        config = replace(job.config, train=replace(job.config.train, loss=name))
        return replace(job, config=config, facts=replace(job.facts, loss_hash=found))

    functions = [nn.CrossEntropyLoss(), functional.cross_entropy]
    functions += [nn.CrossEntropyLoss(label_smoothing=0.1), nn.CrossEntropyLoss(reduction="sum")]
    kinds = np.array(loss_kinds_of(list(map(recorded, functions))))
    assert (kinds == kinds[0]).tolist() == [True, True, False, True]
