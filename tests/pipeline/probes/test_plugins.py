from pathlib import Path

import pytest
from gapscope.pipeline import load, measure, run
from gapscope.pipeline.reporting import write as reporting
from gapscope.pipeline.store.arrays import read_about
from gapscope.pipeline.store.status_file import FailedWork, StatusFile, lacking, write_status
from gapscope.pipeline.store.study import add_to_study
from gapscope.pipeline.store.tensors import read_tensors, write_tensors
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.importing import user_object

KEYS = ("plugins=[my_measures]", "model.width=4", "data.n_train=40")
HEAD = "import torch\nfrom gapscope.pipeline import measure\n"


def row(study, name):
    return study.summary.set_index("measure").loc[name]


def test_a_measure_sees_each_seeds_model_and_data_and_spoils_nothing(write, train):
    body = """
@measure
def vandal(model, data):
    for tensor in (*model.parameters(), data.x_test, data.y_test, data.y_train):
        tensor.data.zero_()
    raise KeyError("no such layer")

@measure
def words(model, data):
    return "three"

@measure(held_out=True)
def own_loss(model, data):
    return torch.nn.functional.cross_entropy(model(data.x_test), data.y_test)
"""
    write("my_measures.py", HEAD + body)
    train(*KEYS)
    Path("my_measures.py").unlink()
    study = load("study")
    seeds = study.seeds.set_index("measure")
    assert list(seeds.value["own_loss"]) == pytest.approx(list(seeds.value["test_loss"]), 1e-5)
    assert seeds.held_out["own_loss"].all()
    assert row(study, "vandal").status == row(study, "words").status == "failed"
    assert "KeyError: 'no such layer' (my_measures.py, line 8)" in row(study, "vandal").note
    assert "returned a str" in row(study, "words").note


def test_an_edit_recomputes_the_measure_and_retrains_nothing(write, train):
    job = train(*KEYS[1:]).index.jobs[0]
    written = job.folder.final.stat().st_mtime_ns
    for name, number in (("first", 1), ("first", 2), ("renamed", 2)):
        write("numbers_of_mine.py", f"NUMBER = {number}")
        body = f"@measure\ndef {name}(model, data):\n    import numbers_of_mine as n\n"
        write("my_measures.py", f"{HEAD}{body}    return n.NUMBER")
        study = train(*KEYS)
        assert row(study, name)["mean"] == number
    assert "first" not in set(study.summary.measure)
    assert study.runs == [job.id] and job.folder.final.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("body", "key", "message"),
    [
        ("def plain(model, data): ...", KEYS[0], "Put @measure"),
        ("@measure\ndef loss_gap(model, data): ...", KEYS[0], "already taken"),
        ("", "plugins=[my_measures.py]", "names of modules"),
        ("", "plugins=[my_measure]", "Did you mean 'my_measures'"),
    ],
)
def test_a_faulty_plugin_is_named_before_training(write, plan, body, key, message):
    write("my_measures.py", HEAD + body)
    with pytest.raises(UserError, match=message):
        plan(key)


def test_a_measure_that_reaches_for_the_test_set_is_held_out(write, train):
    ways = {
        "by_name": "data.y_test.sum()",
        "by_vars": "vars(data)['x_test'].sum()",
        "by_tuple": "dataclasses.astuple(data)[2].sum()",
        "by_copy": "copy.copy(data).x_test.sum()",
        "by_pickle": "pickle.loads(pickle.dumps(data)).x_test.sum()",
        "honest": "data.x_train.sum() + data.y_train.sum()",
    }
    functions = (f"@measure\ndef {name}(model, data): return {way}\n" for name, way in ways.items())
    write("my_measures.py", f"{HEAD}import copy, dataclasses, pickle\n{''.join(functions)}")
    study = train(*KEYS)
    seeds = study.seeds[study.seeds.measure.isin(ways)]
    assert set(seeds.status) == {"ok"}
    assert set(seeds.measure[~seeds.held_out]) == {"honest"}

    path = study.index.jobs[0].output("plugin-my_measures.honest")
    unwatched = {name: value for name, value in read_tensors(path).items() if name != "held_out"}
    write_tensors(path, unwatched, read_about(path))
    assert load("study").seeds.query("measure == 'honest'").held_out.all()


def test_a_measure_that_uses_what_another_kept_of_the_test_set_is_held_out(write, train):
    body = """
import functools
CACHE, TRAINING, last = {}, {}, None

def memoized(data):
    if not CACHE:
        CACHE["sum"] = data.x_test.sum()
    return CACHE["sum"]

@functools.cache
def shelf(): return []

@measure
def fills(model, data):
    global last
    last = memoized(data)
    shelf().append(last)
    return last

@measure
def by_dict(model, data): return memoized(data)
@measure
def by_variable(model, data): return last
@measure
def by_cache(model, data): return shelf()[0]
@measure
def honest(model, data): return TRAINING.setdefault("sum", data.x_train.sum())
"""
    write("my_measures.py", HEAD + body)
    names = ["fills", "by_dict", "by_variable", "by_cache", "honest"]
    seeds = train(*KEYS).seeds.query("measure in @names", local_dict={"names": names})
    assert set(seeds.status) == {"ok"} and set(seeds.measure[~seeds.held_out]) == {"honest"}


def test_a_failure_is_logged_and_tried_again_and_successes_are_kept(write, monkeypatch):
    body = """
import os
from pathlib import Path

@measure
def flaky(model, data):
    with Path("calls").open("a") as file:
        file.write("x")
    if Path("calls").read_text() == "xx":
        raise OSError("the server is down")
    return float(os.environ["number".upper()])
"""
    write("my_measures.py", HEAD + body)
    monkeypatch.setattr(reporting, "_write_page", lambda *given: None)
    for number in "123":
        monkeypatch.setenv("NUMBER", number)
        run([*KEYS, "seeds=2", "train.epochs=1", "train.batch_size=20", "measures=[]"])
    study = load()
    assert sorted(study.seeds.query("measure == 'flaky'").value) == [1, 2]
    assert Path("calls").read_text() == "xxx"
    assert 'raise OSError("the server is down")' in study.index.jobs[0].folder.log.read_text()


def test_a_plugin_whose_probe_failed_leaves_the_study_with_it(write, train, plan):
    write("my_measures.py", HEAD + "@measure\ndef one(model, data): return 1")
    train(*KEYS[1:])
    (job,) = add_to_study(Path("study"), plan(*KEYS).jobs, "with the plugin").jobs
    write_status(job.folder, StatusFile(failures=[FailedWork("It was killed.", "", lacking(job))]))
    assert row(load("study"), "one").note == "It was killed."
    assert "one" not in set(train(*KEYS[1:]).summary.measure)


def test_a_measure_gets_the_initial_model_and_the_loss(write, train):
    body = """
import copy

@measure
def first_loss(model, data):
    return data.loss(data.initial(data.x_train), data.y_train).mean()

@measure
def last_loss(model, data):
    return copy.copy(data).loss(model(data.x_train), data.y_train).mean()

@measure
def distance(model, data):
    pairs = zip(model.parameters(), data.initial.parameters())
    return sum((a - b).square().sum() for a, b in pairs)
"""
    write("my_measures.py", HEAD + body)
    study = train(*KEYS, "train.loss=squared_error")
    losses = list(study.curves.query("measure == 'train_loss'")["mean"])
    found = [row(study, name)["mean"] for name in ("first_loss", "last_loss")]
    assert found == pytest.approx([losses[0], losses[-1]], 1e-5)
    rows = study.seeds.query("measure == 'distance'")
    (name,), function = study.runs, user_object("my_measures.distance", "plugins")
    by_hand = [function(study.model(name, seed), study.data(name, seed)).item() for seed in (0, 1)]
    assert list(rows.value) == pytest.approx(by_hand) and not rows.held_out.any()


def test_a_measure_that_declares_itself_a_bound_is_judged_and_shown_as_one(write, train):
    bounds = {"loose": ("error_gap", 7), "tight": ("error_gap", 0.9), "wrong": ("loss_gap", -9)}
    bounds |= {"certain": ("risk", 0.99)}
    functions = (
        f"@measure(bounds={what!r})\ndef {name}(model, data): return {value}\n"
        for name, (what, value) in bounds.items()
    )
    write("my_measures.py", HEAD + "".join(functions))
    study = train(*KEYS)
    assert [row(study, name).vacuous for name in bounds] == [True, False, False, True]
    assert [row(study, name).status for name in bounds] == ["ok", "ok", "violated", "ok"]
    shown = {kind.target: names for kind, names in study._tables.overview()}
    assert shown == {
        "test_error": ["certain"],
        "loss_gap": ["wrong"],
        "error_gap": ["loose", "tight"],
    }
    assert "True error at most 99.0%" in row(study, "certain").note
    with pytest.raises(UserError, match="Did you mean 'error_gap'"):
        measure(bounds="errorgap")
