"""The sentences that open the page."""

import itertools

import numpy as np
import pytest
from gapscope.analysis.report.opening import opening


def said(content):
    return {each.title: str(each) for each in opening(content).statements}


def run(keys, error, gap, **others):
    noise = np.random.default_rng(abs(hash((error, gap))) % 2**32).normal(0, 1e-3, 4)
    noise -= noise.mean()
    measures = {"test_error": error + noise, "error_gap": gap + noise, "loss_gap": gap + noise}
    return keys, measures | {name: [value] * 4 for name, value in others.items()}


def test_the_ends_are_quoted_with_their_runs(make_content):
    runs = [run({"a.x": 1}, 0.3, 0.01), run({"a.x": 2}, 0.2, 0.05), run({"a.x": 4}, 0.1, 0.03)]
    text = {title: words.replace("00 ", " ") for title, words in said(make_content(runs)).items()}
    assert text["Test error"].startswith("Over all 3 runs, the test error ranges from 0.1")
    assert text["Test error"].index("(a.x=4)") < text["Test error"].index("(a.x=1)")
    assert text["Gap"].index("(a.x=1)") < text["Gap"].index("(a.x=2)")
    assert text["What moves them"].endswith("error fell with a.x. The error gap peaked at a.x=2.")


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (
            lambda x, y: x + (y == "b"),
            "the test error and the error gap rose with a.x, and came out lower with a.y=a than",
        ),
        (
            lambda x, y: -x + 1e-9 * (y == "b"),
            "fell with a.x, and showed no clear change with a.y.",
        ),
        (lambda x, y: x * (1 if y == "b" else -1), "and moved both ways with a.x"),
    ],
)
def test_each_key_gets_its_direction(make_content, effect, words):
    cells = itertools.product((0, 3), "ab")
    runs = [run({"a.x": x, "a.y": y}, effect(x, y), effect(x, y)) for x, y in cells]
    assert words in said(make_content(runs))["What moves them"]


def test_a_one_at_a_time_sweep_names_each_run_by_its_change(make_content):
    base = {"a.w": 1, "a.x": 0, "a.y": "none", "a.z": 0}
    changes = [({"a.w": 0}, 0.4), ({}, 0.3), ({"a.w": 2}, 0.25), ({"a.y": "crop"}, 0.1)]
    changes += [({"a.x": 1}, 0.2), ({"a.z": 1}, 0.3 + 1e-9)]
    content = make_content([run(base | keys, error, error / 2) for keys, error in changes])
    text = said(content)
    assert "(a.y=crop) to" in text["Test error"] and "(a.w=0)" in text["Test error"]
    assert text["What moves them"] == (
        "Each run changes one key of the base run (a.w=1, a.x=0, a.y=none, a.z=0). Against the "
        "base run, the test error and the error gap fell with a.y=crop, a.x=1 and a.w=2, rose with "
        "a.w=0, and showed no clear change with a.z=1."
    )
    assert opening(content).key == "run"


@pytest.mark.parametrize(
    "cells", [["00", "01", "10", "11"], ["01", "10"], ["00", "01", "11", "12"]]
)
def test_other_sweeps_have_no_base_run(make_content, cells):
    assert not make_content([run({"a.x": x, "a.y": y}, 0.2, 0.1) for x, y in cells]).changed


def test_equal_runs_have_no_range_and_one_run_no_ranking(make_content):
    text = said(make_content([run({"a.x": x}, 0.2, 0.1) for x in "ab"]))
    assert text["What moves them"] == "The test error and the error gap did not change with a.x."
    assert text["Which measure follows the gap"].startswith("Every run has the same gap")
    close = [({"a.x": x}, {"loss_gap": [0.2 + x, 0.4 + x]}) for x in (0, 1e-6)]
    assert said(make_content(close))["Gap"].endswith("is about 0.30 in both runs.")
    one = make_content([({}, {"loss_gap": [1, 2], "norm": [1, np.nan]})])
    assert said(one)["Which measure follows the gap"].endswith("Sweep a key to get them.")


def test_one_seed_gives_no_direction(make_content):
    runs = [({"a.x": x}, {"loss_gap": [x]}) for x in (1, 2)]
    assert "could not be tested" in said(make_content(runs))["What moves them"]


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({}, "risk_a puts an upper limit of 0.25 on the true error (a.x=2), the lowest in both"),
        ({"risk_a": "violated"}, "risk_b puts an upper limit of 0.5 on the true error (a.x=1)"),
        (
            {"risk_a": "violated", "risk_b": "vacuous"},
            "is vacuous (too large to say anything) or violated. The lowest bound on the loss gap "
            "is 0.7 (a.x=2), from bound_c. That is an estimate, not a certificate.",
        ),
        (
            {"risk_a": "vacuous", "risk_b": "vacuous", "bound_c": "at_null"},
            "In both runs, every standard bound is vacuous (too large to say anything) or at its",
        ),
    ],
)
def test_a_marked_bound_is_no_guarantee(make_content, marks, words):
    runs = [
        run({"a.x": 1}, 0.2, 0.1, risk_a=0.3, risk_b=0.5, bound_c=0.9),
        run({"a.x": 2}, 0.1, 0.1, risk_a=0.25, risk_b=0.6, bound_c=0.7),
    ]
    marks = {name: (mark, "") for name, mark in marks.items()}
    content = make_content(runs, marks, bounds={"risk_a": "risk", "risk_b": "risk"})
    assert words in said(content)["Best guarantee"]


def test_losses_of_different_kinds_get_a_sentence_each(make_content):
    cells = itertools.product(("mse", "hinge"), (1, 2))
    runs = [({"train.loss": k, "a.x": x}, {"loss_gap": [x, x + 0.1]}) for k, x in cells]
    content = make_content(runs)
    for rows in (content.tables.summary, content.tables.seeds):
        rows["loss_kind"] = rows["train.loss"]
    for kind in ("mse", "hinge"):
        assert said(content)[f"Gap in {kind}"].startswith(f"Over the 2 runs with train.loss={kind}")
    assert [series.loss_kind for series in opening(content).drawn] == ["mse"]
