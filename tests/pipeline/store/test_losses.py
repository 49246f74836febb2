"""No command replaces a study's results with less, or overwrites a file that is not its own."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from gapscope.analysis.families import gap
from gapscope.pipeline import cli, load, run
from gapscope.pipeline.api.sweep import RunsFailed
from gapscope.pipeline.jobs import execute
from gapscope.pipeline.probes import probe_class
from gapscope.pipeline.reporting import figures
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.store.guards import RecordsLost, check_out
from gapscope.pipeline.support.errors import UserError
from PIL import Image

STUDY = Path("outputs/mine")


def numbers(folder=STUDY):
    return pd.read_csv(Path(folder, "tables/summary.csv")).dropna(subset="mean")["mean"].tolist()


def as_release_0_2_0():
    """Take away what that release did not write."""
    index = json.loads((STUDY / "study.json").read_text())
    for entry in index["runs"]:
        del entry["store"]
    (STUDY / "study.json").write_text(json.dumps(index))
    (STUDY / ".cache/reported.json").unlink()


def fail(*arguments, **keywords):
    raise RuntimeError("out of luck")


@pytest.mark.parametrize("old", [False, True])
def test_a_moved_study_finds_its_store_and_remembers_it(mine, old, monkeypatch):
    before = numbers()
    if old:
        as_release_0_2_0()
    STUDY.rename("results")
    assert cli.main(["report", "results"]) == 0
    monkeypatch.chdir("results")
    assert cli.main(["status", "."]) == 0
    assert numbers(".") == before


def test_a_moved_store_is_named_once(mine):
    Path("outputs/runs").rename("elsewhere")
    assert cli.main(["report", str(STUDY), "store=outputs"]) == 2
    assert cli.main(["report", str(STUDY), "store=elsewhere"]) == 0
    assert not report(STUDY).incomplete


@pytest.mark.parametrize(
    ("lose", "old"),
    [
        (lambda job: shutil.rmtree(job.config.store), False),
        (lambda job: shutil.rmtree(job.config.store), True),
        (lambda job: shutil.rmtree(job.folder.path), False),
        (lambda job: job.folder.manifest.unlink(), False),
        (lambda job: job.folder.manifest.write_text("[]"), False),
        (lambda job: job.output("norms").unlink(), False),
        (lambda job: job.output("norms").unlink(), True),
        (lambda job: job.output("gap").write_bytes(b"\0" * 9), False),
    ],
)
def test_with_records_lost_a_report_changes_nothing(mine, lose, old, contents, capsys):
    if old:
        as_release_0_2_0()
    lose(job := mine.study.jobs[1])
    before = contents("outputs")
    assert cli.main(["report", str(STUDY), "analysis.tau=0.3"]) == 1
    assert job.config.store in capsys.readouterr().err
    assert cli.main(["status", str(STUDY)]) == 1
    assert "pending" not in capsys.readouterr().out
    study = load(STUDY)
    for name in ("summary", "seeds", "curves"):
        pd.testing.assert_frame_equal(getattr(study, name), getattr(mine.tables, name))
    assert contents("outputs") == before


def test_a_study_that_lost_its_store_takes_no_new_run_but_can_be_mended(mine, sweep, contents):
    second = [*sweep, "optimizer.lr=0.3"]
    run(second)
    whole = numbers()
    shutil.rmtree("outputs/runs")
    before = contents("outputs")
    with pytest.raises(RecordsLost, match="Nothing was trained"):
        run([*sweep, "optimizer.lr=0.4"])
    assert contents("outputs") == before
    with pytest.raises(RecordsLost, match="results of 1 run"):
        run(sweep)
    assert numbers() == whole
    run(second)
    assert numbers() == pytest.approx(whole)


def test_a_command_adds_to_a_moved_study(mine, sweep):
    STUDY.rename("results")
    assert run([*sweep, "optimizer.lr=0.3", "out=results"]).dropna(subset="mean").run.nunique() == 3


def test_a_report_and_a_repeat_need_no_weights(mine, sweep, monkeypatch):
    for job in mine.study.jobs:
        job.folder.initial.unlink()
        job.folder.final.unlink()
    monkeypatch.setattr(execute, "_train", fail)
    pd.testing.assert_frame_equal(run(sweep), mine.tables.summary)
    assert cli.main(["status"]) == 0
    with pytest.raises(UserError, match=r"weights of run .* are gone"):
        load().model(job.id, 0)


def test_damaged_weights_cost_no_table_and_are_named(mine, sweep, capsys):
    path = mine.study.jobs[0].folder.final
    path.write_bytes(path.read_bytes()[:-5])
    pd.testing.assert_frame_equal(report(STUDY).tables.summary, mine.tables.summary)
    assert cli.main(["status"]) == 1
    assert f"Cannot read {path}" in capsys.readouterr().out
    run(sweep)
    assert cli.main(["status"]) == 0


def test_results_are_kept_when_a_release_withdraws_a_number(mine, contents, monkeypatch):
    def without_last(record, settings):
        return compute(record, settings)[:-1]

    report(STUDY, ["analysis.margin_level=0.9"])
    report(STUDY, ["analysis.margin_level=0.01"])  # the margin is negative, so numbers go
    assert not list(STUDY.glob("results-before-*"))
    saved, compute = contents(STUDY / "tables"), gap.FAMILY.compute
    monkeypatch.setattr(gap, "FAMILY", replace(gap.FAMILY, compute=without_last))
    for _ in range(2):
        (STUDY / ".cache/stamp.json").unlink()
        report(STUDY)
    (kept,) = STUDY.glob("results-before-*")
    assert {kept / p.relative_to(STUDY): v for p, v in saved.items()} == contents(kept / "tables")
    assert (kept / "report.html").exists()


@pytest.mark.parametrize("measures", ["[information]", "[]"])
def test_a_record_of_0_2_0_without_weights_gives_what_its_probes_tell(sweep, undrawn, measures):
    stopping = ["train.epochs=8", "train.stop_loss=1.9", "optimizer.lr=0.4", f"measures={measures}"]
    summary = run([*sweep, *stopping])
    study = load()
    assert study.seeds.query("measure == 'epochs_trained'").value.min() < 8
    folder = study.index.jobs[0].folder
    manifest = json.loads(folder.manifest.read_text())
    manifest.pop("progress", None)
    folder.manifest.write_text(json.dumps(manifest))
    folder.final.unlink()
    if measures == "[]":  # nothing else counts the steps
        with pytest.raises(RecordsLost, match=r"final\.safetensors is missing"):
            report(None)
    else:
        pd.testing.assert_frame_equal(report(None).tables.summary, summary)


def test_an_output_serves_until_its_new_version_exists(mine, sweep, monkeypatch):
    before, probe = numbers(), probe_class("norms")
    monkeypatch.setattr(probe, "version", probe.version + 1)
    with monkeypatch.context() as patch:
        patch.setattr(probe, "measure", fail)
        with pytest.raises(RunsFailed, match="out of luck"):
            run(sweep)
    assert numbers() == before
    note = load().summary.query("measure == 'param_norm'").note.iloc[0]
    assert "earlier version" in note
    assert "out of luck" in note
    assert not run(sweep).note.str.contains("earlier version").any()


def test_a_run_stays_until_the_one_that_replaces_it_is_trained(sweep, undrawn, monkeypatch):
    file = Path("conf/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    command = [*(key for key in sweep if "lr=" not in key), "experiment=mine"]
    file.write_text("# @package _global_\noptimizer: {lr: 0.1}\n")
    run(command, "conf")
    before = numbers()
    file.write_text("# @package _global_\noptimizer: {lr: 0.2}\n")
    with monkeypatch.context() as patch:
        patch.setattr(execute, "_train", fail)
        with pytest.raises(RunsFailed):
            run(command, "conf")
    assert numbers() == before
    run(command, "conf")
    assert [job.config.optimizer.lr for job in load().index.jobs] == [0.2]


def test_a_report_that_crashes_takes_nothing_away(mine, contents, monkeypatch):
    before = contents(STUDY / "tables"), (STUDY / "study.json").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "to_parquet", fail)
        with pytest.raises(RuntimeError):
            report(STUDY, ["analysis.margin_level=0.4"])
    assert (contents(STUDY / "tables"), (STUDY / "study.json").read_bytes()) == before
    files = contents(STUDY / "figures").keys()
    monkeypatch.setattr(figures, "_write", fail)
    (STUDY / ".cache/stamp.json").unlink()
    with pytest.raises(RuntimeError):
        report(STUDY)
    assert contents(STUDY / "figures").keys() == files


@pytest.mark.parametrize(
    "name", ["tables/summary.csv", "figures/curves.png", "report.html", "jobs", ".cache/stamp.json"]
)
def test_a_folder_that_is_no_study_keeps_its_files(name, sweep, contents, capsys):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert cli.main(["run", "-m", *sweep, "out=."]) == 2
    assert "is not a study" in capsys.readouterr().err
    assert contents(".") == {Path(name): b"mine"}


@pytest.mark.parametrize("key", ["out=", "out=' '", "store=", "out=file", "store=file/runs"])
def test_out_and_store_must_be_folders(key, sweep, contents):
    Path("file").write_text("mine")
    with pytest.raises(UserError, match="Name a folder"):
        run([*sweep, key])
    assert contents(".") == {Path("file"): b"mine"}


def test_a_users_files_survive_in_and_beside_a_study(mine, sweep):
    names = ("notes.txt", "tables/mine.csv", "figures/mine.png", "../latest.json")
    for name in names:
        (STUDY / name).write_text("mine")
    check_out(STUDY)
    run([*sweep, "optimizer.lr=0.1", "analysis.tau=0.2"])
    assert {(STUDY / name).read_text() for name in names} == {"mine"}


def test_a_command_writes_nothing_over_or_among_its_own_data(mine, contents):
    for index in range(20):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 10 * index).save(f"images/{index % 2}/{index}.png")
    before, tiny = contents("."), ["seeds=1", "train.batch_size=4", "measures=[]"]
    for key in ("out=images", "store=images/runs"):
        with pytest.raises(UserError, match="would be read as data"):
            run([*tiny, "data=folder", "data.path=images", key])
    table = ["data=table", f"data.path={STUDY}/tables/seeds.parquet", "data.target=seed"]
    with pytest.raises(UserError, match="would replace"):
        run([*tiny, *table, "data.drop=[note]", f"out={STUDY}"])
    assert contents(".") == before
