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
        (lambda x, y: x + (y == "b"), "both rose with a.x, and came out higher with a.y=b than a."),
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


def test_one_seed_gives_no_direction(make_content):
    runs = [({"a.x": x}, {"loss_gap": [x]}) for x in (1, 2)]
    assert "could not be tested" in said(make_content(runs))["What moves them"]


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({}, "risk_a puts an upper limit of 0.25 on the true error (a.x=2), the lowest of both"),
        ({"risk_a": "violated"}, "risk_b puts an upper limit of 0.5 on the true error (a.x=1)"),
        (
            {"risk_a": "violated", "risk_b": "vacuous"},
            "on the loss gap is 0.7 (a.x=2), from bound_c",
        ),
        (
            {"risk_a": "vacuous", "risk_b": "vacuous", "bound_c": "at_null"},
            "have a value in both runs, and every one is vacuous or at its null.",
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
