"""report.html in a browser, on studies that were trained, and the commands that it prints."""

import io
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.analysis.figures import sweep
from gapscope.pipeline import Recorder, cli, load
from gapscope.pipeline.reporting import figures
from gapscope.pipeline.reporting.write import report
from pages import is_of_run, reading
from tiny_runs import TINY

SHORT = [*TINY, "train.epochs=3"]
DEMO = ["-m", "experiment=demo", *SHORT, "seeds=3", "measures=[certificates,information]"]
DEMO += ["data.label_noise=0,0.4", "analysis.bootstrap=20", "out=demo"]


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    """They take most of a small report's time, and have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "draw_figures", lambda *arguments: [])
        yield


@pytest.fixture(scope="module")
def reader():
    with reading() as found:
        yield found


@pytest.fixture(scope="module")
def trained(reader, no_figures, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("demo")):
        assert cli.main(["run", *DEMO]) == 0
    return folder


@pytest.fixture
def demo(reader, trained, monkeypatch):
    monkeypatch.chdir(trained)
    return reader.open("demo/report.html")


def obey(command):
    return cli.main(shlex.split(command)[1:])


def rows_of(table, label):
    """A run without rows of a variant has its standard ones."""
    measure, _, variant = label.rstrip(")").partition(" (")
    rows = table[table.measure == measure]
    own = rows[rows.variant == (variant or "standard")]
    return pd.concat([own, rows[~rows.run.isin(own.run)]]).dropna(subset="mean")


def test_the_opening_quotes_the_tables_and_names_the_clean_error(demo):
    summary = load("demo").summary
    quotes = demo.check_opening(summary)
    errors = rows_of(summary, "test_error").sort_values("mean", kind="stable")
    assert quotes[0][:2] == [errors.run.iloc[0], "test_error"]
    assert quotes[2][1:3] == ["test_error", "published"]
    assert "on clean ones" in demo.texts(".statements")[0]
    assert "a published gap can be negative" in demo.texts("#results .remark")[0]
    assert set(errors["mean"]) <= {y for _, y in demo.points("#answer")}
    assert {"0.4", "0.8"} <= demo.painted()  # the ticks are round numbers
    assert demo.find("#ranking").text.splitlines()[1].startswith("Too few runs")
    assert "τ" not in demo.find("#ranking").text
    settings = dict(zip(demo.texts("#reproduce dt"), demo.texts("#reproduce dd"), strict=True))
    assert settings["model.width"] == "8" and settings["analysis.bootstrap"] == "20"
    assert not settings.keys() & {"data.label_noise", "optimizer.betas", "data.modulus"}
    demo.check_quiet()


def test_every_measure_is_drawn_against_a_key_and_over_training(demo):
    study = load("demo")
    labels = demo.texts("#explore [name=measure] option")
    assert len(labels) == len(study.summary.dropna(subset="mean").groupby(["measure", "variant"]))
    script = """
    const menu = (name) => document.querySelector(`#explore [name=${name}]`);
    const [measure, against] = [menu("measure"), menu("against")];
    return [...measure.options].map((option) => {
      option.selected = true;
      against.selectedIndex = [...against.options].findIndex((each) => each.text === arguments[0]);
      against.dispatchEvent(new Event("change", {bubbles: true}));
      return Chart.getChart(document.querySelector("#explore canvas")).data.datasets
        .flatMap((each) => each.data).filter((p) => Number.isFinite(p.y)).map((p) => [p.x, p.y]);
    })"""
    for x, table in (("data.label_noise", study.summary), ("step", study.curves)):
        for label, points in zip(labels, demo.run(script, x), strict=True):
            expected = sorted(rows_of(table, label)[[x, "mean"]].to_numpy().tolist())
            np.testing.assert_allclose(sorted(points), expected, rtol=1e-6, err_msg=label)
    demo.check_quiet()


def test_a_measure_is_drawn_against_the_gap_with_its_formula_and_hover_values(demo):
    summary = load("demo").summary
    demo.choose("#explore", {"measure": "bound_logdet", "against": "loss_gap", "optimizer": "sgld"})
    gaps, bounds = (
        rows_of(summary, name).query("optimizer == 'sgld'")["mean"]
        for name in ("loss_gap", "bound_logdet")
    )
    assert demo.points("#explore") == sorted(zip(gaps, bounds, strict=True))
    assert demo.texts(".about .formula small")[:2] == ["standard", "published"]
    assert demo.texts(".about .symbols dt")
    demo.find("#explore canvas").click()
    demo.browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
    cells = [row["bound_logdet"] for row in demo.table("#runs") if row["optimizer"] == "sgld"]
    assert {f"bound_logdet: {cell}" for cell in cells} & demo.painted()


def test_the_commands_give_the_pages_table_and_chart(demo, capsys):
    demo.choose("#runs", {"columns": "Published variants", "optimizer": "sgld"})
    capsys.readouterr()
    assert obey(demo.texts("#results .commands code")[0]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    headings, _, *rows = ([c.strip() for c in x.replace("\\", "").split("|")[1:-1]] for x in lines)
    for cells, shown in zip(rows, demo.table("#runs"), strict=True):
        assert dict(zip(headings, cells, strict=True)).items() <= shown.items()
    assert len(headings) > 10
    demo.choose("#explore", {"measure": "bound_logdet (published)", "beside": "loss_gap"})
    assert obey(demo.texts("#explore .commands code")[0]) == 0
    assert Path("plot.pdf").stat().st_size > 1000


def test_the_commands_regenerate_the_tables_elsewhere(demo, tmp_path):
    commands, before = demo.texts("#reproduce code"), Path("demo/tables").resolve()
    with chdir(tmp_path):
        assert [obey(command) for command in commands] == [0, 0]
    for name in ("summary.csv", "paired.csv", "ranking.csv"):
        assert (tmp_path / "demo/tables" / name).read_text() == (before / name).read_text()


def test_one_run_shows_its_training_and_each_next_command_works(reader, capsys):
    out = "my study's"
    assert (
        cli.main(["run", *SHORT, "seeds=1", "optimizer.lr=0.3", "measures=[]", f'out="{out}"']) == 0
    )
    reader.open(f"{out}/report.html").check_opening(load(out).summary)
    assert {"epoch", "train_error"} <= reader.painted()
    assert reader.table("#values")[0]["measure"] == "train_loss"
    reader.check_quiet()
    for added in ("certificates", "seeds=10", "optimizer.lr=0.075,0.15", "norms"):
        command, table = reader.texts("#next code")
        assert added in command and obey(command) == obey(table) == 0
        reader.open(f"{out}/report.html")
    assert "upper limit" in reader.texts(".statements")[0]
    assert set(load(out).summary.query("measure == 'param_norm'").seeds) == {10}
    assert load(out).summary.query("measure == 'risk_holdout'").seeds.tolist() == [10] * 3


def test_a_one_at_a_time_sweep_is_shown_by_what_each_run_changes(reader, capsys):
    words = [*SHORT, "regularizer=none,sam,smoothing", "measures=[certificates]", "out=o"]
    assert cli.main(["run", "-m", *words]) == 0
    names = {"base run", "optimizer=sam", "label_smoothing=0.1"}
    assert names <= {line.split("  ")[0] for line in capsys.readouterr().out.splitlines()}
    reader.open("o/report.html").check_opening(load("o").summary)
    assert names <= reader.painted()
    assert obey(reader.texts("#explore .commands code")[0]) == 0
    reader.check_quiet()
    found = report("o")
    for panel in sweep.gap_and_bounds(figures._view(found.study, found.tables)).panels:
        assert set(panel.rows.x) == {"base run", "SAM", "label smoothing 0.1"}


def test_a_study_of_training_opens_with_its_curves(reader):
    words = [*SHORT, "optimizer.lr=0.1,0.2", "measures=[norms]", "probes.along_training=4", "out=o"]
    assert cli.main(["run", "-m", *words]) == 0
    curves = load("o").curves.query("measure in ('test_error', 'train_error')")
    points = reader.open("o/report.html").points("#answer")
    np.testing.assert_allclose(points, sorted(curves[["epoch", "mean"]].values.tolist()), rtol=1e-6)


def test_the_next_command_refines_a_sweep_that_is_too_small_to_rank(reader):
    words = [*SHORT, "measures=[certificates]", "optimizer.lr=0.01,0.16", 'out="a (b)"']
    assert cli.main(["run", "-m", *words]) == 0
    assert obey(reader.open("a (b)/report.html").texts("#next code")[0]) == 0
    assert list(load("a (b)").summary["optimizer.lr"].unique()) == [0.01, 0.04, 0.16]


@pytest.mark.parametrize("lost", [1, 4])
def test_failed_runs_come_first_and_keep_their_rows(reader, trained, lost, capsys):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    shutil.rmtree("demo/tables")
    for job in load("demo").index.jobs[:lost]:
        job.folder.manifest.write_text("{")
    summary = report("demo").tables.summary
    reader.open("demo/report.html")
    which = "all 4 runs" if lost == 4 else "1 of 4 runs (optimizer=sgd, data.label_noise=0)"
    assert reader.find("#answer").text.startswith(f"Failed: {which}.")
    missing = reader.table("#missing")
    assert len(missing) == lost and all("Cannot read" in row["reason"] for row in missing)
    assert reader.texts("#next code")[0] == "gapscope status demo"
    if lost < 4:
        reader.check_opening(summary)
        assert "Over the 3 runs with results" in reader.texts(".statements")[0]
        failed = summary[summary.status == "failed"].iloc[0]
        (row,) = [row for row in reader.table("#runs") if is_of_run(row, failed)]
        assert row["test_error"] == row["loss_gap"] == "failed"
        assert reader.texts("#answer figcaption")[0].count("no point for 1 of 4 runs") == 1
        cli.main(["report", "demo"])
        assert re.search(r"(?m)^sgd +0 +0( +failed){4}", capsys.readouterr().out)
    reader.check_quiet()


def test_a_recorded_regression_joined_to_other_losses(reader, trained):
    inputs = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    train, test = ((part, part.sum(1, keepdim=True)) for part in inputs.split(30))
    model, loss = torch.nn.Linear(3, 1), torch.nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 30)
    recorder = Recorder("loop", model, loss, loader, test, optimizer, epochs=1, measures=[])
    recorder.observe(*train)
    loss(model(train[0]), train[1]).backward()
    optimizer.step()
    recorder.finish()
    assert cli.main(["report", "loop"]) == 0
    reader.open("loop/report.html").check_opening(load("loop").summary)
    assert reader.texts("#next code") == ["gapscope table loop --format latex"]
    assert "optimizer.schedule" not in reader.texts("#reproduce dt")
    reader.check_quiet()

    assert cli.main(["report", "loop", str(trained / "demo"), "--out", "both"]) == 0
    reader.open("both/report.html").check_opening(load("both").summary)
    first, second = [text for text in reader.table("#runs")[0] if text.startswith("loss_gap in ")]
    reader.choose("#explore", {"measure": first, "against": "run"})
    assert len(reader.points("#explore")) in (1, 4)
    assert second in reader.texts("#explore [name=beside] option:disabled")
    reader.find("#runs .save").click()
    saved = pd.read_csv(io.StringIO(reader.saved_text()))
    assert (saved[[first, second]].notna().sum(axis=1) == 1).all()
    reader.check_quiet()
