"""`ls`, `rm`, `gc`, `export` and a report over several studies, on tiny real records."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile

import numpy as np
import pandas as pd
import pytest
from gapscope.pipeline import load
from gapscope.pipeline.cli import main
from gapscope.pipeline.housekeeping.remove import remove_runs
from gapscope.pipeline.launch.slurm import queue
from gapscope.pipeline.launch.status import QueueEntry
from gapscope.pipeline.store import registry
from gapscope.pipeline.store.layout import StoreFolder, StudyFolder
from gapscope.pipeline.store.study import add_to_study, open_study
from gapscope.pipeline.support.lock import try_claim

STORE = Path("outputs/runs")
SMALL = "data.n_train=40", "data.n_test=40", "model.width=4"


@pytest.fixture
def gapscope(capsys, undrawn):
    def command(text, status=0):
        capsys.readouterr()
        found = main(text.split())
        out, error = capsys.readouterr()
        assert found == status, error
        return out + error

    return command


@pytest.fixture
def far(tmp_path):
    """A folder in which `gc` does not look by itself."""
    (folder := tmp_path / "far" / "away").mkdir(parents=True)
    return folder


@pytest.fixture
def spare(plan):
    """Makes the study `study`, whose records are stubs, and returns that of its second run."""
    jobs = plan(*SMALL, "optimizer.lr=0.1,0.2").jobs
    add_to_study(Path("study"), jobs, "gapscope run")
    if registry.Registry.read(StoreFolder(STORE)).studies[0].canary is None:
        pytest.skip("This file system does not note when a file is read.")
    for job in jobs:
        job.folder.path.mkdir()
        job.folder.log.write_text("a record")
    return jobs[1].folder.path


def drop(record, out="study"):
    remove_runs(str(out), [record.name])


def test_gc_lists_a_removed_run_and_deletes_it_only_when_told(gapscope, spare, contents):
    (STORE / "notes").mkdir()
    assert "Nothing to delete" in gapscope("gc --delete")
    drop(spare)
    before = contents(STORE)
    assert spare.name in gapscope("gc")
    assert contents(STORE) == before
    assert "Deleted 1 record" in gapscope("gc --delete")
    kept = {path.name for path in STORE.iterdir()}
    assert kept == {".studies", "notes", open_study("study").jobs[0].id}


def test_gc_keeps_what_a_study_in_another_folder_uses_until_that_is_gone(gapscope, spare, far):
    add_to_study(far / "other", open_study("study").jobs, "gapscope run")
    drop(spare)
    assert "2 records in use" in gapscope("gc --delete --no-other-studies")
    assert "still a study" in gapscope(f"gc --forget {far}/other", 2)
    shutil.rmtree(far)  # as an unmounted disk looks
    assert f"--forget {far}/other" in gapscope("gc --delete --no-other-studies")
    assert spare.exists()
    gapscope(f"gc --delete --forget {far}/other")
    assert not spare.exists()


def test_gc_keeps_the_records_of_a_moved_study_and_follows_it(gapscope, spare, far):
    Path("study").rename(far / "moved")
    assert "Kept 2 records" in gapscope("gc --delete")
    assert "2 records in use" in gapscope(f"gc --delete --search {far.parent}")
    drop(spare, far / "moved")
    assert "Deleted 1 record" in gapscope("gc --delete")


@pytest.mark.parametrize(
    "how", ["cp -r study", "cp -a study", "cp -al study", "noatime", "older", "replaced"]
)
def test_gc_keeps_what_an_unseen_study_may_use(gapscope, spare, far, how, monkeypatch):
    jobs = open_study("study").jobs
    if how.startswith("cp"):
        subprocess.run([*how.split(), far], check=True)
    elif how == "replaced":
        Path("study").rename(far / "study")
        add_to_study(Path("study"), jobs, "gapscope run")
    else:
        (far / "study").mkdir()
        shutil.copy("study/study.json", far / "study")
        if how == "older":
            shutil.rmtree(STORE / ".studies")
        else:
            Path("study/canary.txt").unlink()
            read = Path.read_bytes
            monkeypatch.setattr(Path, "read_bytes", lambda p: "canary" in p.name or read(p))
            add_to_study(Path("study"), jobs, "gapscope run")
            assert registry.Registry.read(StoreFolder(STORE)).studies[0].canary is None
    drop(spare)
    assert "--no-other-studies" in gapscope("gc --delete")
    assert "2 records in use" in gapscope(f"gc --delete --no-other-studies --search {far}")
    drop(spare, far / "study")
    assert spare.exists()
    assert "Deleted 1 record" in gapscope("gc --delete --no-other-studies")


def test_a_search_follows_links_also_in_a_circle(gapscope, spare, far):
    (disk := far / "disk" / "study").mkdir(parents=True)
    shutil.copy("study/study.json", disk)
    (home := far / "home").mkdir()
    for name, target in (("outputs", disk.parent), ("up", home), ("loop", home / "loop")):
        (home / name).symlink_to(target)
    drop(spare)
    assert "2 records in use" in gapscope(f"gc --delete --no-other-studies --search {home}")


def test_the_users_word_on_other_studies_holds_only_for_a_store_that_it_names(
    gapscope, spare, plan, far
):
    add_to_study(Path("theirs"), plan(*SMALL, f"store={far}").jobs, "gapscope run")
    (unknown := far / "r0123456789ab").mkdir()
    assert f"store={far}" in gapscope("gc --delete --no-other-studies", 2)
    gapscope(f"gc store={STORE} --delete --no-other-studies")
    assert unknown.exists()


def test_gc_says_what_each_record_holds(gapscope, train):
    study = train(*SMALL, "optimizer.lr=0.1,0.2", "first_seed=4")
    drop(study.index.jobs[1].folder.path)
    (loop := STORE / "loop-0123456789ab").mkdir()
    (loop / "record.json").touch()
    shown = gapscope("gc --no-other-studies")
    assert "seeds 4 and 5 of data=digits data.n_train=40 model=mlp model.width=4" in shown
    assert "optimizer=sgd optimizer.lr=0.2 train." in shown
    assert "only your loop can make it again" in shown


def test_gc_keeps_the_records_of_a_study_that_it_cannot_read(gapscope, spare):
    Path("study/study.json").write_text("{")
    assert "Kept 2 records" in gapscope("gc --delete --no-other-studies")


@pytest.mark.parametrize("who", ["job", "launch", "recorder"])
def test_gc_keeps_a_record_while_it_may_be_written(gapscope, spare, who):
    drop(spare)
    records = [spare.name] if who == "launch" else None
    with try_claim(spare / "lock") if who == "job" else registry.writing(STORE, records):
        assert "A job is writing" in gapscope("gc --delete --no-other-studies")
    assert "Deleted 1 record" in gapscope("gc --delete")


def test_gc_keeps_a_record_that_a_slurm_job_may_wait_for(gapscope, spare, monkeypatch):
    submission = queue.Submission("name", "home", {spare.name: "7_1"}, {spare.name: []})
    submission.write(StudyFolder(Path("study")).submission("name"))
    drop(spare)
    for cluster, queued, words in (
        ("home", {"7_1": QueueEntry("PENDING", "Priority")}, "A job is writing"),
        ("other", {}, "cannot be asked"),
        ("home", {}, "Deleted 1 record"),
    ):
        monkeypatch.setattr(queue, "this_cluster", lambda name=cluster: queue.Cluster(name))
        monkeypatch.setattr(queue, "squeue", lambda names, entries=queued: entries)
        assert words in gapscope("gc --delete")


def test_a_gc_that_is_stopped_leaves_no_part_of_a_record_in_the_store(gapscope, spare, monkeypatch):
    def stop(*arguments, **options):
        raise KeyboardInterrupt

    drop(spare)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", stop)
        gapscope("gc --delete", 130)
    assert not spare.exists()
    assert list(STORE.rglob("trash/*/log.txt"))
    gapscope("gc --delete")
    assert not list(STORE.rglob("trash"))


def test_ls_and_gc_import_neither_torch_nor_pandas(spare):
    code = "from gapscope.pipeline.cli import main; import sys; main(['ls']); main(['gc'])"
    code += "; assert not {'torch', 'pandas'} & sys.modules.keys()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    line = next(line for line in done.stdout.splitlines() if spare.name in line)
    assert line.split() == [spare.name, "0.2", "0-1", "8", "B", "incomplete"]


def test_rm_takes_runs_by_their_settings_and_writes_the_tables_again(gapscope, mine):
    assert "Its values are 0.1 and 0.2" in gapscope("rm outputs/mine optimizer.lr=3", 2)
    assert "without a run" in gapscope("rm outputs/mine model.width=4", 2)
    assert "no run 'r1'" in gapscope("rm outputs/mine r1", 2)
    first, second = mine.study.jobs
    assert f"{first.id} (optimizer.lr=0.1)" in gapscope("rm outputs/mine optimizer.lr=1e-1")
    assert set(pd.read_csv("outputs/mine/tables/summary.csv").run) == {second.id}
    assert first.is_done()


def test_the_commands_give_a_study_again_after_rm_and_a_joint_report(gapscope):
    run = "run -m " + " ".join(SMALL) + " seeds=2 train.epochs=1 train.batch_size=20 measures=[]"
    run += " launcher.workers=1 analysis.bootstrap=0"
    sweep, third = f"{run} optimizer.lr=0.1,0.2 out=a", f"{run} optimizer.lr=0.3 out=a"
    gapscope(sweep)
    assert "(optimizer.lr=0.3) is done" in gapscope(third)
    gapscope("rm a optimizer.lr=0.3")
    assert len(open_study("a").commands) == 1
    for each in ("rm a optimizer.lr=0.1", sweep, "rm a optimizer.lr=0.2"):
        gapscope(each)
    gapscope(f"{run} optimizer.lr=0.3 out=b")
    gapscope("report a b out=both")
    commands = open_study("both").commands
    gapscope("report a b --out both")
    assert open_study("both").commands == commands
    for folder in ("a", "b", "both"):
        shutil.rmtree(folder)
    for each in commands:
        assert main(shlex.split(each)[1:]) == 0
    assert load("both").configs["optimizer.lr"].tolist() == [0.1, 0.3]


def test_an_export_with_code_and_data_is_extended_where_it_is_unzipped(gapscope, train, far):
    Path("nets").mkdir()
    Path("nets/small.py").write_text(
        "import torch\nfrom sizes import FEATURES\n"
        "def make(num_outputs):\n    return torch.nn.Linear(FEATURES, num_outputs)\n"
    )
    Path("sizes.py").write_text("FEATURES = int(open('features.txt').read())")
    Path("features.txt").write_text("3")
    Path("private.py").touch()
    np.savez("mine.npz", x=np.random.default_rng(0).normal(size=(80, 3)), y=np.arange(80) % 2)
    train("data=npz", "data.path=mine.npz", "model=custom", "model._target_=nets.small.make")

    def beside(options):
        shown = gapscope(f"export study s.zip {options}")
        with ZipFile("s.zip") as archive:
            return shown, {name for name in archive.namelist() if not name.startswith("study/")}

    assert beside("")[1] == set()
    assert beside("--with-code")[1] == {"nets/small.py", "sizes.py"}
    shown, files = beside("--with-code --with-data")
    assert files == {"nets/small.py", "sizes.py", "features.txt", "mine.npz"}
    assert "not" not in shown.split()
    shutil.unpack_archive("s.zip", far)
    Path("sizes.py").write_text("FEATURES = 3")
    assert "Trained on earlier data or code" in beside("--with-code")[0]
    shutil.rmtree("nets")
    Path("mine.npz").unlink()
    assert "cannot find nets.small.make" in gapscope("export study s.zip --with-code", 2)
    assert "cannot find" in gapscope("export study s.zip --with-data", 2)
    shutil.rmtree("outputs")
    with chdir(far):
        gapscope("extend study seeds=3")
        assert set(load("study").summary.query("measure == 'loss_gap'").seeds) == {3}


def test_a_report_over_two_stores_has_each_seed_once_and_every_measure(gapscope, train):
    a = train(*SMALL, "out=a", "optimizer.lr=0.2", "measures=[norms]")
    train(*SMALL, "out=b", "store=other", "optimizer.lr=0.2", "measures=[certificates]")
    train(*SMALL, "out=b", "store=other", "optimizer.lr=0.1,0.2", "seeds=3")
    assert "--out BOTH" in gapscope("report a b", 2)
    before = Path("a/study.json").read_bytes()
    for _ in range(2):
        gapscope("report a b --out both")
        both = load("both")
        gaps = both.seeds.query("measure == 'loss_gap'")
        assert gaps[["optimizer.lr", "seed"]].values.tolist() == [
            [lr, s] for lr in (0.1, 0.2) for s in range(3)
        ]
        assert {"risk_twin", *a.summary.measure} <= set(both.summary.measure)
    assert set(both.paired.baseline) == {0.2}
    assert Path("a/study.json").read_bytes() == before
    shutil.rmtree("b")
    gapscope("gc store=other --delete --no-other-studies --forget b")
    gapscope("report both analysis.delta=0.1")


@pytest.mark.parametrize("weights", [True, False])
def test_an_export_works_elsewhere_and_has_no_path_of_the_sender(gapscope, train, far, weights):
    np.savez("mine.npz", x=np.random.default_rng(0).normal(size=(60, 3)), y=np.arange(60) % 2)
    keys = "data=npz", f"data.path={Path.cwd()}/mine.npz", "model.width=4", "optimizer.lr=0.1,0.2"
    sent = train(*keys)
    add_to_study(
        Path("study"), sent.index.jobs, f"gapscope run {' '.join(keys)} out={Path.cwd()}/study"
    )
    summary, sender = sent.summary, os.fsencode(Path.cwd().parent)
    assert "mine.npz in the working folder" in gapscope(
        "export study s.zip" + " --no-weights" * (not weights)
    )
    with ZipFile("s.zip") as archive:
        archive.extractall(far)
        for entry in archive.infolist():
            assert sender not in archive.read(entry), entry.filename
            assert entry.compress_type == ZIP_STORED or not entry.filename.endswith("safetensors")
    shutil.rmtree("outputs")
    shutil.move("mine.npz", far)
    with chdir(far):
        gapscope("report study")
        received = load("study")
        pd.testing.assert_frame_equal(received.summary, summary)
        assert bool(list(far.rglob("final.safetensors"))) == weights
        if weights:
            assert next(received.model(received.runs[0], 1).parameters()).shape == (4, 3)
        command = json.loads(Path("study/study.json").read_text())["commands"][-1]
        assert command.endswith(
            "mine.npz model.width=4 optimizer.lr=0.1,0.2 out=study store=study/runs"
        )
        remove_runs("study", received.runs[:1])
        assert "Deleted 1 record" in gapscope("gc --delete")


def test_a_study_shows_itself_in_a_line_and_its_numbers_sort_as_numbers(gapscope, train):
    study = train(
        *SMALL[1:],
        "data.n_train=100",
        "optimizer=adam",
        "optimizer.betas=[0.5,0.9],[0.25,0.9]",
        "train.batch_size=50,5",
    )
    assert (
        repr(study) == "<Study study: 4 runs of 2 seeds, over optimizer.betas and train.batch_size>"
    )
    configs = study.configs
    assert configs.run.tolist() == study.runs == study.summary.run.unique().tolist()
    assert configs["train.batch_size"].tolist() == [5, 5, 50, 50]
    assert configs["optimizer.betas"].min() == "[0.25, 0.9]"
    assert configs.loc[0, ["train.epochs", "seeds", "analysis.delta"]].tolist() == [1, 2, 0.05]
    assert set(study.paired.baseline) == {"[0.5, 0.9]", "50"}
    assert "Its values are 5 and 50" in gapscope(
        "report study analysis.baseline=train.batch_size:7", 2
    )
    assert "Did you mean 'train.batch_size'" in gapscope(
        "report study analysis.baseline=batch_size:5", 2
    )
    shown = gapscope("report study analysis.baseline=[train.batch_size:5,optimizer.lr:0.001]")
    assert "train.batch_size: 5 to 50" in shown
    shutil.rmtree("outputs")
    saved = load("study").summary
    assert saved["optimizer.betas"].dtype == configs["optimizer.betas"].dtype
