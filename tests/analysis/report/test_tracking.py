import itertools

import numpy as np
from gapscope.analysis.report.findings import tracking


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
        "3 measures tried): good (standard, τ = 1.00).",
        "No bound is shown to follow the loss gap, allowing for the 3 measures tried.",
        "These move against the loss gap: bound_low (standard, τ = -1.00, violated as a bound in "
        "all 8 runs).",
        "On too few runs for a verdict: rare (standard).",
        "At their null, and so without a verdict: floor (standard).",
    ]


def test_one_bit_is_not_more_than_luck_and_its_key_is_named(make_content):
    rng = np.random.default_rng(0)
    runs = [
        ({"a.x": x, "a.y": y}, {name: x + rng.normal(0, 0.01, 3) for name in ("loss_gap", "coin")})
        for x, y in itertools.product(range(2), range(8))
    ]
    text = " ".join(tracking(make_content(runs)))
    assert "more than luck" not in text
    assert "With a.x held fixed" in text and text.endswith("one key right: coin (standard).")
