import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
from gapscope.pipeline import cli, run
from gapscope.pipeline.reporting import cache, figures, write
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.support import states
from rich.console import Console

TINY = ["model.width=8", "train.epochs=2", "seeds=3", "data.n_train=128", "out=study"]
TABLES = Path("study/tables")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("trained")):
        run([*TINY, "measures=[information]", "optimizer=sgd,sgld", "data.label_noise=0,0.4"])
    return folder


@pytest.fixture
def study(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    return report("study")


def page():
    return Path("study/report.html").read_text(encoding="utf-8")


def test_a_report_writes_every_file(study):
    names = (
        "summary.csv summary.tex summary.md ranking.csv missing.csv seeds.parquet curves.parquet"
    )
    assert {*names.split(), "analysis.json", "paired.csv", "over_time.csv"} == {
        path.name for path in TABLES.iterdir()
    }
    assert pd.read_csv(TABLES / "summary.csv")["mean"].tolist() == pytest.approx(
        study.tables.summary["mean"].tolist(), nan_ok=True
    )
    for words in ("data:image/png", "gapscope run -m", "mean_train ℓ", "tightest of"):
        assert words in page()


def test_a_repeat_gives_the_same_tables_without_analysis(study, monkeypatch):
    monkeypatch.delattr(write, "analyse")
    again = report("study")
    for name in ("summary", "seeds", "curves"):
        pd.testing.assert_frame_equal(getattr(again.tables, name), getattr(study.tables, name))
    pd.testing.assert_frame_equal(again.ranking, study.ranking)


@pytest.fixture
def drawn(study, monkeypatch):
    """The names of the figures drawn from now on, with a file that stands for gapscope's source."""
    names = []
    Path("source.py").touch()
    monkeypatch.setattr(
        cache, "state_of_source", lambda: states.state_of_files([Path("source.py")])
    )
    monkeypatch.setattr(figures, "_write", lambda chart, *paths: names.append(chart.name))
    report("study")
    names.clear()
    return names


def test_an_edit_of_the_source_redraws_the_figures_and_a_renewed_report_does_not(drawn):
    Path("study/report.html").unlink()
    assert report("study").fresh
    assert drawn == []
    Path("source.py").write_text("# another style")
    report("study")
    assert set(drawn) == {path.stem for path in Path("study/figures").glob("*.png")} != set()


def test_the_stamp_covers_the_source_of_every_package(monkeypatch):
    monkeypatch.setattr(states, "state_of_files", list)
    root = Path(cli.__file__).parents[1]
    files = {"analysis/figures/render.py", "analysis/report/assets/page.css", "models/mlp.py"}
    files |= {"pipeline/cli.py", "pipeline/reporting/figures.py", "pipeline/launch/slurm/queue.py"}
    covered = set(map(Path.resolve, cache.state_of_source()))
    assert {(root / name).resolve() for name in files} <= covered


def test_any_change_to_an_input_or_an_output_renews_the_report(study, drawn):
    job = study.study.jobs[0]
    for change in (
        job.folder.probe(job.probes["gap"]).touch,
        Path("source.py").touch,
        Path("study/report.html").unlink,
        (TABLES / "seeds.parquet").touch,
        lambda: Path("study/.cache/stamp.json").write_text("{"),
    ):
        change()
        assert report("study").fresh
        assert not report("study").fresh


def test_a_setting_is_kept_and_shown_in_the_command(study):
    assert cli.main(["report", "study", "analysis.bootstrap=0"]) == 0
    assert report("study").ranking.kendall_low.isna().all()
    assert "gapscope report study analysis.bootstrap=0" in page()
    assert cli.main(["report", "study", "seeds=3"]) == 2


def test_two_reports_at_once_leave_the_files_of_one(study):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: report("study", [f"analysis.bootstrap={n}"]), (0, 20)))
    last = json.loads((TABLES / "analysis.json").read_text())["bootstrap"]
    assert f"analysis.bootstrap={last}<" in page()
    assert pd.read_csv(TABLES / "ranking.csv").kendall_low.isna().all() == (last == 0)


@pytest.mark.parametrize("lost", [1, 4])
def test_unfinished_runs_are_listed(study, lost):
    shutil.rmtree(TABLES)
    for job in study.study.jobs[:lost]:
        shutil.rmtree(job.folder.path)
    assert len(report("study").incomplete) == lost
    assert len(pd.read_csv(TABLES / "missing.csv")) == lost
    assert ("Unfinished: all 4 runs." if lost == 4 else f"Unfinished: {lost} of 4 runs (") in page()
    assert cli.main(["report", "study"]) == 0


@pytest.mark.parametrize("lost", [1, 4])
def test_failed_runs_are_listed_with_their_reason(study, lost):
    shutil.rmtree(TABLES)
    for job in study.study.jobs[:lost]:
        job.folder.manifest.write_text("{")
    assert cli.main(["report", "study"]) == 1
    assert pd.read_csv(TABLES / "missing.csv").state.tolist() == ["failed"] * lost
    assert ("Failed: all 4 runs." if lost == 4 else f"Failed: {lost} of 4 runs (") in page()
    assert "Cannot read" in page()


def test_a_run_whose_seeds_all_diverge_has_a_report(capsys):
    cli.main(["run", *TINY, "measures=[]", "optimizer.lr=1e30"])
    assert "3 of 3 seeds, in the one run, diverged" in capsys.readouterr().out
    assert "No run has a measured gap" in page()


def test_a_sweeps_results_fit_in_80_columns(study, capsys, monkeypatch):
    for module in ("support", "reporting"):
        monkeypatch.setattr(
            f"gapscope.pipeline.{module}.terminal.console",
            lambda stderr=False: Console(width=80, force_terminal=True, color_system=None),
        )
    cli.main(["report", "study"])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.startswith("sgld")]
    assert [(row[1], len(row)) for row in rows] == [("0", 6), ("0.4", 6), ("0", 3), ("0.4", 3)]
    assert max(map(len, lines)) <= 80
    assert "  study/report.html" in lines


def test_a_report_imports_no_torch(study):
    script = (
        "import sys; from gapscope.pipeline import cli; "
        "sys.exit(cli.main(['report', 'study']) or 'torch' in sys.modules)"
    )
    Path("study/figures/curves.png").unlink()
    subprocess.run([sys.executable, "-c", script], check=True)
