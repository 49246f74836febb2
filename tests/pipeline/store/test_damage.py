"""A file that is not what its name says is named, and is never read as numbers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from gapscope.analysis.families import norms
from gapscope.pipeline import cli, load, run
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.store.arrays import read_about, read_arrays, verify
from gapscope.pipeline.store.tensors import read_tensors, write_tensors
from gapscope.pipeline.support.files import DamagedFile
from safetensors.numpy import save_file

STUDY = Path("outputs/mine")


def flip(path, place=-30):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def without_checksum(path, change):
    """As release 0.2.0 would have written it."""
    save_file(change(read_arrays(path)), path, {"about": json.dumps(read_about(path))})


DAMAGE = {
    "cut": lambda path, other: path.write_bytes(path.read_bytes()[:-5]),
    "flipped": lambda path, other: flip(path),
    "another run's": lambda path, other: shutil.copy(other.output("gap"), path),
    "another probe's": lambda path, other: (
        without_checksum(other.output("norms"), dict),
        shutil.copy(other.output("norms"), path),
    ),
    "foreign": lambda path, other: save_file(read_arrays(path), path),
    "fewer seeds": lambda path, other: without_checksum(
        path, lambda arrays: {name: array[:2] for name, array in arrays.items()}
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_probe_is_named_and_then_computed_again(mine, sweep, kind, capsys):
    job, other = mine.study.jobs
    DAMAGE[kind](path := job.output("gap"), other)
    for command in ("report", "status"):
        assert cli.main([command]) == 1
        assert f"Cannot read {path}" in "".join(capsys.readouterr())
    with pytest.raises(DamagedFile):
        load().probe(job.id, "gap")
    pd.testing.assert_frame_equal(run(sweep), mine.tables.summary)
    assert job.folder.damaged(path).exists()


def test_an_old_file_that_lacks_an_array_is_named(mine, contents, capsys):
    path = mine.study.jobs[0].output("gap")
    without_checksum(path, lambda arrays: {k: v for k, v in arrays.items() if k != "train_loss"})
    before = contents(STUDY / "tables")
    assert cli.main(["report"]) == 1
    assert f"{path} (it has no array 'train_loss')" in capsys.readouterr().err
    assert contents(STUDY / "tables") == before


def test_no_flipped_bit_changes_what_is_read():
    tensors, path = {"a": torch.arange(3.0), "b": torch.tensor([[1, 2]])}, Path("run/file")
    write_tensors(path, tensors, {"version": 1})
    for place in range(path.stat().st_size):
        flip(path, place)
        try:
            verify(path)
        except DamagedFile:
            pass
        else:  # the name of the checksum itself
            torch.testing.assert_close(read_tensors(path), tensors, rtol=0, atol=0)
            assert read_about(path) == {"version": 1}
        flip(path, place)


def test_another_runs_manifest_is_named_and_written_again(mine, sweep, capsys):
    job, other = mine.study.jobs
    shutil.copy(other.folder.manifest, job.folder.manifest)
    assert cli.main(["report"]) == 1
    assert str(job.folder.manifest) in capsys.readouterr().err
    pd.testing.assert_frame_equal(run(sweep), mine.tables.summary)


def _edited(*keys, to):
    def edit(index):
        entry = index
        for key in keys[:-1]:
            entry = entry[key]
        entry[keys[-1]] = to
        return json.dumps(index)

    return edit


def test_a_foreign_or_malformed_index_is_named_and_left_alone(mine, sweep, capsys):
    path = STUDY / "study.json"
    intact = path.read_text()
    edits = [_edited("runs", to=[]), _edited("runs", to=[3]), _edited("format", to="1")]
    edits += [_edited("commands", to=7), _edited("analysis", to={"tau": "x"})]
    edits += [_edited("runs", 0, "id", to="../x"), _edited("runs", 0, "facts", to={})]
    edits += [_edited("runs", 0, "config", key, to=None) for key in ("seeds", "model", "store")]
    edits += [_edited("runs", 0, "config", "train", "stop_loss", to="x")]
    texts = ["", "[1]", '{"title": "Mice"}', '{"format": 1}']
    for text in texts + [edit(json.loads(intact)) for edit in edits]:
        path.write_text(text)
        for words in (["report"], ["status"], ["cancel"]):
            assert cli.main(words) == 2
            assert f"Cannot read {path}" in capsys.readouterr().err
    assert cli.main(["run", "-m", *sweep]) == 2
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["{", "[]", '{"study": 3}'])
def test_a_malformed_pointer_to_the_latest_study_is_named(text, capsys):
    Path("outputs").mkdir()
    Path("outputs/latest.json").write_text(text)
    assert cli.main(["status"]) == 2
    assert "outputs/latest.json" in capsys.readouterr().err


def test_an_exception_in_a_family_costs_only_its_rows(mine, contents, monkeypatch):
    saved = (STUDY / "tables/summary.csv").read_bytes()
    monkeypatch.setattr(norms, "FAMILY", replace(norms.FAMILY, compute=lambda *given: 1 / 0))
    made = report(STUDY, ["analysis.tau=0.2"])
    status, log = made.tables.summary.set_index("measure").status, made.study.jobs[0].folder.log
    assert (set(status["loss_gap"]), set(status["param_norm"])) == ({"ok"}, {"failed"})
    assert made.failed
    assert (
        f"ZeroDivisionError: division by zero. Its traceback is in {log}"
        in made.incomplete[0].reason
    )
    report(STUDY)
    assert log.read_text().count("1 / 0") == 1
    (kept,) = STUDY.glob("results-before-*")
    assert (kept / "tables/summary.csv").read_bytes() == saved
    assert pd.read_csv(STUDY / "tables/missing.csv").seeds.tolist() == ["seeds 0 to 2"] * 2
