import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from gapscope.analysis.record import Outcome
from gapscope.pipeline import cli
from gapscope.pipeline.launch import dispatch
from gapscope.pipeline.launch.status import QueueEntry, SlurmTask, job_status
from gapscope.pipeline.reporting.read import analyse
from gapscope.pipeline.store.status_file import FailedWork, StatusFile, lacking, write_status
from gapscope.pipeline.store.study import add_to_study, open_study
from gapscope.pipeline.support.lock import Holder


@pytest.mark.parametrize(
    ("entry", "known", "state"),
    [
        (QueueEntry("RUNNING", "None"), True, "running"),
        (QueueEntry("PENDING", "BeginTime"), True, "pending"),
        (None, True, "interrupted"),
        (None, False, "running"),
    ],
)
def test_the_queue_outranks_a_fresh_heartbeat_from_another_node(lab, entry, known, state):
    _, (job,) = lab.plan()
    write_status(job.folder, StatusFile("running", job="7_0"))
    job.folder.lock.mkdir()
    (job.folder.lock / "1").write_text(json.dumps(asdict(Holder("far", job="7_0"))))
    assert job_status(job, SlurmTask("7_0", Path("log"), entry, known)).state == state


def test_a_failure_stays_with_its_job_when_another_in_the_folder_succeeds(lab):
    study, (job,) = lab.plan()
    other = replace(job, probes=job.probes | {"extra": "extra-1"})
    write_status(job.folder, StatusFile("failed", failures=[FailedWork("No.", "", lacking(other))]))
    assert job_status(job).state == "pending"
    assert dispatch.launch(study, [job]) == []
    assert (job_status(job).state, job_status(other).state) == ("done", "failed")


def test_an_unfinished_study_is_analysed_with_what_is_missing_and_why(lab):
    study, jobs = lab.plan("model.width=1,2,3,4")
    dispatch.launch(study, jobs[:1])
    write_status(jobs[1].folder, StatusFile("running", "training", 0.4))
    write_status(
        jobs[2].folder, StatusFile(failures=[FailedWork("It broke.", "", lacking(jobs[2]))])
    )
    tables, problems = analyse(open_study("study"))
    assert set(tables.summary.dropna(subset="mean").run) == {jobs[0].id}
    assert [problem.failed for problem in problems] == [False, True, False]
    for problem, words in zip(problems, ("at training 40%", "It broke.", "waiting"), strict=True):
        assert words in problem.reason


def test_a_truncated_record_is_named_and_harms_no_other_run(lab, capsys):
    study, (cut, intact) = lab.plan("model.width=1,2")
    dispatch.launch(study, [cut, intact])
    cut.folder.manifest.write_bytes(cut.folder.manifest.read_bytes()[:-9])
    intact.folder.status.write_text("{")
    assert cli.main(["status"]) == 1
    shown = capsys.readouterr().out
    assert f"Failed: {cut.id}" in shown
    assert "1 done, 1 failed" in shown
    tables, problems = analyse(open_study("study"))
    assert [problem.run for problem in problems] == [cut.id]
    assert set(tables.summary.dropna(subset="mean").run) == {intact.id}
    cut.folder.manifest.unlink()
    dispatch.launch(study, [cut, intact])
    assert cli.main(["status"]) == 0


def test_a_done_run_says_how_many_of_its_seeds_diverged(lab, capsys):
    study, (intact, mixed, lost) = lab.plan("optimizer.lr=0.125,0.25,1e30")
    dispatch.launch(study, [intact, mixed, lost])
    manifest = json.loads(mixed.folder.manifest.read_text())
    manifest["progress"]["outcome"][0] = Outcome.DIVERGED
    mixed.folder.manifest.write_text(json.dumps(manifest))
    assert cli.main(["status"]) == 0
    rows = capsys.readouterr().out.splitlines()[1:4]
    assert [" ".join(row.split()[2:]) for row in rows] == [
        "done",
        "done 1 of 2 seeds diverged: seed 0.",
        "done Every seed diverged.",
    ]


def test_status_and_cancel_import_neither_torch_nor_pandas(lab):
    study, jobs = lab.plan("optimizer.lr=0.125,0.25")
    dispatch.launch(study, jobs[:1])
    script = (
        "import sys; from gapscope.pipeline.cli import main; main(['status']); main(['cancel']); "
        "print({'torch', 'pandas', 'hydra'} & sys.modules.keys())"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert shown[1].split() == [jobs[0].id, "0.125", "done"]
    assert shown[2].split() == [jobs[1].id, "0.25", "pending"]
    assert shown[-2:] == ["study has nothing queued or running.", "set()"]


def test_status_names_once_a_command_that_was_repeated_elsewhere(lab, capsys):
    folder, jobs = lab.plan()
    commands = ["gapscope run seeds=2 device=cpu", "gapscope run seeds=2 launcher=slurm"]
    for command in commands:
        add_to_study(folder.path, jobs, command)
    cli.main(["status"])
    assert capsys.readouterr().out.endswith(f"repeat:\n  gapscope run\n  {commands[1]}\n")
