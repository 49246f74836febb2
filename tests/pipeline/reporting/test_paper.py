import csv
import re
from html import unescape
from io import StringIO
from pathlib import Path

import pytest
from gapscope.pipeline import load
from gapscope.pipeline.api import study as study_module
from gapscope.pipeline.cli import main
from gapscope.pipeline.reporting import figures
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.store.study import add_to_study
from gapscope.pipeline.support.errors import UserError
from markdown_it import MarkdownIt
from tiny_runs import TINY, summary_of
from typesetting import collisions, compiled, labels_on, needs_pdflatex

AWKWARD = ["(a) 5$ & 6$ 50% #1", r"=[x|y]*\input{z}~^_", "<b>η ≥ é ą 漢 --- `q`"]
LABELS = dict(zip(["model.width", "error_gap", "model.width:4"], AWKWARD, strict=True))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Widths 16, 4 and 128, each with a learning rate that trains and one that diverges."""
    folder = tmp_path_factory.mktemp("paper")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(figures, "draw_figures", lambda *_: [])
        sweep = ["model.width=16,4,128", "optimizer.lr=0.1,1e30", "measures=[norms]"]
        kept = [each for each in TINY if "width" not in each]
        summary_of([*kept, *sweep, "seeds=3", "train.epochs=2", f"out={folder}/study"])
        report(folder / "study")
    return str(folder / "study")


def test_a_table_has_the_summarys_numbers_in_the_order_of_its_keys(out):
    study = load(out)
    table = study.table("error_gap,train_loss", numbers=True)
    assert list(table.columns[:3]) == ["model.width", "optimizer.lr", "error_gap"]
    assert list(table["model.width"]) == [4, 4, 16, 16, 128, 128]
    assert list(table["error_gap status"]) == ["ok", "diverged"] * 3
    rows = study.summary.query("measure == 'error_gap'").sort_values(
        ["model.width", "optimizer.lr"]
    )
    assert list(table.error_gap) == pytest.approx(list(rows["mean"]), nan_ok=True)
    cell, diverged = study.table(["error_gap"], digits=4).error_gap[:2]
    assert cell == f"{rows['mean'].iloc[0]:.4f} ± {rows.stderr.iloc[0]:.4f}"
    assert diverged == "diverged"
    assert list(study.table().columns[2:5]) == ["test_error", "loss_gap", "error_gap"]


@pytest.mark.parametrize(
    ("where", "widths"),
    [
        (["optimizer.lr=1e-1", "model.width>4"], [16, 128]),
        (["optimizer.lr!=0.1", "model.width<=16", "data.n_train=100"], [4, 16]),
        ({"optimizer.lr": 0.1, "model.width": [128, 4]}, [4, 128]),
    ],
)
def test_conditions_choose_the_runs_and_so_the_columns(out, where, widths):
    table = load(out).table("loss_gap", where=where)
    assert list(table.columns) == ["model.width", "loss_gap"]
    assert list(table["model.width"]) == widths


def test_marks_are_explained_only_where_they_occur(out):
    study = load(out)
    summary = study.summary
    gaps = summary.index[(summary.measure == "loss_gap") & (summary.status == "ok")]
    summary.loc[gaps[0], "status"], summary.loc[gaps[1], "seeds"] = "violated", 2
    table = study.table("loss_gap", where="optimizer.lr=0.1")
    assert sorted(re.sub(r"[-\d. ±]", "", cell) for cell in table.loss_gap) == ["", "!", "†"]
    assert re.findall("[!*°†]", table.attrs["legend"]) == ["!", "†"]
    assert "ok; some seeds left out" in study.table_text("loss_gap", format="csv")


def test_labels_stay_text_in_markdown_csv_and_figures(out):
    study = load(out)
    text = study.table_text("error_gap", format="markdown", labels=LABELS)
    cells = re.findall(r"<t[hd]\b[^>]*>(.*)</t[hd]>", MarkdownIt().enable("table").render(text))
    assert set(AWKWARD) <= set(map(unescape, cells))
    header, first, *_ = csv.reader(
        StringIO(study.table_text("error_gap", format="csv", labels=LABELS))
    )
    assert (header[0], header[2], first[0]) == (AWKWARD[0], f"'{AWKWARD[1]}", AWKWARD[2])
    with pytest.warns(UserWarning, match="Glyph"):
        figure = study.plot("model.width", "error_gap", labels=LABELS, hue="model.width")
        assert collisions(figure) == []
    assert figure.axes[0].get_xlabel() == AWKWARD[0].replace("$", r"\$")


def test_math_is_set_only_on_request(out):
    study, labels = load(out), {"loss_gap": r"$\hat\Delta_n$ in \$, 5%"}
    assert r"$\hat\Delta_n$ in \$, 5\%" in study.table_text("loss_gap", labels=labels, math=True)
    assert r"\$\textbackslash{}hat" in study.table_text("loss_gap", labels=labels)
    figure = study.plot("parameters", "loss_gap", labels=labels, math=True)
    assert labels["loss_gap"] in [each.get_text() for each in labels_on(figure)]


@needs_pdflatex
def test_the_commands_latex_and_the_summary_compile(out, capsys):
    labels = [f"--label={old}={new}" for old, new in LABELS.items()]
    math = ["--transpose", "--math", r"--label=loss_gap=$\hat\Delta_{|n|}$"]
    tables = []
    for options in (labels, math):
        assert main(["table", out, "--format", "latex", *options]) == 0
        tables.append(rf"\begin{{table}}\centering {capsys.readouterr().out}\end{{table}}")
    assert "Missing character" not in compiled(*tables, rf"\input{{{out}/tables/summary.tex}}")


def test_the_command_writes_each_format_with_fonts_that_journals_accept(out, capsys):
    where = ["--where", "model.width=4", "--logx"]
    for name, start in (("a.pdf", b"%PDF"), ("in/a.svg", b"<?xml"), ("a.PNG", b"\x89PNG")):
        assert main(["plot", out, "--x", "epoch", "--y", "test_error", *where, "-o", name]) == 0
        assert Path(name).read_bytes().startswith(start)
    assert "No value (diverged): test_error, in 1 run" in capsys.readouterr().err
    load(out).plot(y="test_error", paired=True, where="optimizer.lr=0.1").savefig("b.pdf")
    for pdf in (Path("a.pdf").read_bytes(), Path("b.pdf").read_bytes()):
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table --measures eror_gap", "Did you mean 'error_gap'"),
        ("table --measures risk_twin", "'measures=[certificates]'"),
        ("table --measures loss_gap:published", "no variant of loss_gap"),
        ("table --where width=4", "Did you mean 'model.width'"),
        ("table --where model.width=5", "Choose from 4, 16 and 128"),
        ("table --where model.width>999", "No run has model.width>999"),
        ("table --where model.width", "not a condition"),
        ("table --keys model.width", "also differ in optimizer.lr"),
        ("table --label loss_gp=x", "Did you mean 'loss_gap'"),
        ("table --label loss_gap", "OLD=NEW"),
        ("table --label loss_gap=x --label error_gap=x", "Two columns"),
        ("table --label 4=x --label 16=x", "Two values of model.width"),
        ("table --format tex", "Did you mean 'latex'"),
        ("table --digits -1", "from 0 to 15"),
        ("plot --x epochs --y loss_gap", "Did you mean 'train.epochs' or 'epoch'"),
        ("plot --x epoch", "Say what to plot"),
        ("plot --x epoch --y param_norm", "probes.along_training"),
        ("plot --x epoch --y loss_gap -o a.jpg", ".pdf, .png or .svg"),
        ("plot --x optimizer --y loss_gap --logx", "needs numbers"),
        ("plot --x epoch --y loss_gap --col model.width --width 2", "The panels need about"),
        ("plot --x epoch --y loss_gap,test_error --ylabel a", "2 y axes"),
        (r"plot --x epoch --y loss_gap --math --xlabel $\oops$", "cannot set the math"),
        ("plot --paired --x epoch", "forest plot"),
    ],
)
def test_bad_input_names_its_cause_and_remedy(out, capsys, words, message):
    command, *options = words.split()
    assert main([command, out, *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out and not list(Path().iterdir())


def test_a_table_is_written_in_the_format_of_its_file(out, capsys):
    assert main(["table", out, "-o", "paper/gaps.tex"]) == 0
    assert Path("paper/gaps.tex").read_text("utf-8") == load(out).table_text(format="latex")
    assert main(["table", out, "-o", "gaps.xlsx"]) == 2
    assert "must end in .md, .tex or .csv" in capsys.readouterr().err


def test_the_forest_plot_keeps_the_baseline_and_whole_numbers_of_the_paired_table(out):
    figure = load(out).plot(y="test_error", paired=True, where="model.width=4,16")
    assert any(text.get_text().endswith("4 vs 16") for text in labels_on(figure))
    assert "\nmodel.width,4,16," in Path(out, "tables/paired.csv").read_text()


def test_under_label_noise_the_legend_says_which_test_labels_count(train, out):
    study = train("data.label_noise=0.2")
    assert study.table("test_error").attrs["legend"].endswith("as noisy as the training labels.")
    assert "clean" in study.table("test_error:published").attrs["legend"]
    assert "labels" not in study.table("train_error").attrs["legend"]
    assert "labels" not in load(out).table("test_error").attrs["legend"]


def test_a_measure_that_only_other_runs_have_is_shown_as_not_measured(train):
    train("optimizer.lr=0.1", "measures=[norms]")
    study, where = train("optimizer.lr=0.2,0.3"), "optimizer.lr>0.1"
    for names in (["weight_norm"], ["test_error", "weight_norm"]):
        assert study.table(names, where=where).weight_norm.tolist() == ["–", "–"]
        assert "not measured" in study.table_text(names, format="csv", where=where)
        assert study.plot("optimizer.lr", names, where=where).axes


def test_a_study_with_no_finished_run_has_no_table(plan):
    planned = plan()
    add_to_study(planned.out, planned.jobs, "gapscope run")
    with pytest.raises(UserError, match="has finished"):
        load(planned.out).table()


def test_saved_tables_serve_until_a_record_changes(out, monkeypatch):
    analyses = []
    analyse = study_module.analyse
    monkeypatch.setattr(study_module, "analyse", lambda study: analyses.append(1) or analyse(study))
    monkeypatch.setattr(figures, "draw_figures", lambda *_: [])
    report(out)
    monkeypatch.chdir(out)
    Path("tables/mine.tex").write_text(saved := load(".").table_text())
    assert not analyses
    load(out).index.jobs[0].folder.manifest.touch()
    assert load(out).table_text() == saved
    assert analyses
