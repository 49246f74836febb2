import itertools

import numpy as np
import pytest
from gapscope.analysis.report.findings import findings, missing, seed_warnings, tightness, tracking
from gapscope.analysis.report.naming import runs_named


def said(content, title):
    return " ".join(next(each.sentences for each in findings(content) if each.title == title))


def test_bounds_compete_only_on_one_gap_and_in_the_standard_variant(make_content):
    measures = {
        "loss_gap": [1, 1],
        "error_gap": [0.1, 0.1],
        "bound_a": [4, 4],
        "bound_b": [8, 8],
        ("bound_a", "published"): [5, 5],
        ("bound_b", "published"): [2, 2],
        "bound_error": [0.5, 0.5],
    }
    loss, variants, error = tightness(
        make_content([({}, measures)], bounds={"bound_error": "error"})
    )
    assert (
        "of 2 standard bounds on the loss gap is bound_a in the one run (4 times the gap)" in loss
    )
    assert variants == "The published bound_a is above the standard one in the one run."
    assert "bound_error in the one run (5 times the gap)" in error


def test_a_bound_below_the_gap_or_at_its_null_is_not_the_tightest(make_content):
    measures = {"loss_gap": [1, 1], "bound_low": [0, 0], "bound_null": [2, 2], "bound_ok": [9, 9]}
    marks = {"bound_null": ("at_null", ""), "bound_ok": ("vacuous", "")}
    marks["bound_low"] = "violated", ""
    content = make_content([({}, measures)], marks)
    sentence, violated = tightness(content)
    assert "bound_ok in the one run (9 times the gap, yet vacuous)" in sentence
    assert violated.endswith("standard variant: bound_low in the one run.")
    assert said(content, "Vacuous bounds").endswith("standard variant: bound_ok in the one run.")
    assert said(content, "Estimates at their null").endswith(
        "standard variant: bound_null in the one run."
    )


@pytest.mark.parametrize(("count", "sure"), [(3, False), (7, True)])
def test_a_perfect_order_is_more_than_luck_only_with_enough_runs(make_content, count, sure):
    runs = [
        ({"a.x": x}, {"loss_gap": [x, x], "good": [x, x], "peeks": [x, x], "wrong": [-x, -x]})
        for x in range(count)
    ]
    text = said(make_content(runs, held_out=["peeks"]), "Measures that follow the gap")
    assert ("tried): good (τ = 1.00 over 7 runs)." in text) == sure
    assert ("against the loss gap: wrong" in text) == sure
    assert ("by construction: peeks" in text) == sure
    assert ("even a perfect order" in text) != sure
    assert ("may be chance: good" in text) != sure


def test_lost_seeds_and_runs_are_named(make_content):
    runs = [({"a.x": 1}, {"loss_gap": [1, np.nan, 2]}), ({"a.x": 2}, {})]
    content = make_content(runs, missing=[("r1", "failed", "Out of memory.")])
    assert missing(content) == ["Failed: 1 of 2 runs (a.x=2)."]
    assert seed_warnings(content)[0].startswith("1 of 3 seeds, in 1 of 2 runs (a.x=1), diverged")


def test_a_certificate_is_quoted_at_its_best_and_a_vacuous_one_is_called_so(make_content):
    runs = [
        ({"a.x": x}, {"loss_gap": [x, x + 0.25], "risk_a": [risk] * 2, "risk_b": [0.9] * 2})
        for x, risk in enumerate([0.3, 0.1, 0.2])
    ]
    marks = {"risk_a": ("ok", "Low."), "risk_b": ("vacuous", "High.")}
    content = make_content(runs, marks, bounds={"risk_a": "risk", "risk_b": "risk"})
    assert said(content, "Certified error") == (
        "risk_a, at its best (a.x=1): Low. risk_b (vacuous), at its best (a.x=0): High."
    )
    assert "from 0.12 ± 0.12 (a.x=0) to 2.12 ± 0.12 (a.x=2)." in said(content, "The gap")


def test_no_ratio_of_some_runs_passes_for_a_comparison_of_the_variants(make_content):
    """The published bound is the larger only where the gap is small, and so its ratio largest."""
    runs = [
        (
            {"a.x": x},
            {"loss_gap": [gap] * 2, "bound_a": [46] * 2, ("bound_a", "published"): [p] * 2},
        )
        for x, (gap, p) in enumerate([(1, 73), *[(2, 10)] * 5])
    ]
    assert tightness(make_content(runs)) == [
        "The only standard bound on the loss gap is bound_a in all 6 runs "
        "(23 to 46 times the gap).",
        "The published bound_a is below the standard one in 5 of 6 runs (all but a.x=0), and above "
        "the standard one in 1 of 6 runs (a.x=0).",
    ]


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        (range(12), "all 12 runs"),
        ([4, 5, 6, 7], "the 4 runs with a.x=1"),
        ([0, 3, 4, 7, 8, 11], "the 6 runs with a.y=0 or 3"),
        ([1, 6], "2 of 12 runs (a.x=0, a.y=1; a.x=1, a.y=2)"),
        (range(11), "11 of 12 runs (all but a.x=2, a.y=3)"),
        ([0, 1, 4, 5], "the 4 runs with a.x=0 or 1 and a.y=0 or 1"),
        ([0, 1, 2, 5, 10], "5 of 12 runs (a.x=0, a.y=0; a.x=0, a.y=1; a.x=0, a.y=2; and 2 more)"),
    ],
)
def test_a_set_of_runs_is_named_by_what_picks_it(make_content, chosen, words):
    cells = itertools.product(range(3), range(4))
    content = make_content([({"a.x": x, "a.y": y}, {"loss_gap": [x]}) for x, y in cells])
    assert runs_named(content, [f"r{place}" for place in chosen]) == words


def test_each_gap_has_its_own_sentences_and_marks_are_told(make_content):
    runs = [
        ({"a.x": x}, dict.fromkeys(["error_gap", "good", "floor", "bound_low"], (x, x)))
        for x in range(8)
    ]
    for x, (_, measures) in enumerate(runs):
        measures |= {"loss_gap": [-x, -x]} | ({"rare": [x, x]} if x < 3 else {})
    marks = {"floor": ("at_null", ""), "bound_low": ("violated", "")}
    assert tracking(make_content(runs, marks)) == [
        "These order the runs as the error gap does, by more than luck (p < 0.05, allowing for the "
        "3 measures tried): good (τ = 1.00 over 8 runs).",
        "No bound is shown to follow the loss gap, allowing for the 3 measures tried.",
        "These move against the loss gap: bound_low (τ = -1.00 over 8 runs, violated as a bound "
        "in all 8 runs).",
        "On too few runs for a verdict: rare.",
        "At their null, and so without a verdict: floor.",
    ]


def test_one_bit_is_not_more_than_luck_and_its_key_is_named(make_content):
    rng = np.random.default_rng(0)
    runs = [
        ({"a.x": x, "a.y": y}, {name: x + rng.normal(0, 0.01, 3) for name in ("loss_gap", "coin")})
        for x, y in itertools.product(range(2), range(8))
    ]
    text = " ".join(tracking(make_content(runs)))
    assert "more than luck" not in text
    assert "With a.x held fixed" in text and text.endswith("one key right: coin.")
