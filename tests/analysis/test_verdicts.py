from dataclasses import replace

import numpy as np
import pytest
from gapscope.analysis.record import Facts, Record
from gapscope.analysis.results import PUBLISHED, STANDARD, Measure, Result, not_applicable
from gapscope.analysis.status import Status
from gapscope.analysis.verdicts import judged

SEEDS = np.arange(2)
# The test loss of 100 examples has a standard error of 0.2.
RECORD = Record(
    Facts(2, 10, 100, "classification", 2, 1, 1, 1, "sgd", 0.0),
    SEEDS >= 0,
    SEEDS,
    SEEDS,
    {"gap": {"test_loss": np.ones((2, 1)), "test_loss_deviation": np.full((2, 1), 2.0)}},
)
# The loss gap is 1 ± 0.05: 0.03 from the seeds and 0.04 shared.
GAPS = [
    Result("loss_gap", np.array([0.97, 1.03]), shared_error=0.04),
    Result("loss_gap", np.full(2, -1.0), PUBLISHED),
    Result("max_loss_gap", np.full(2, 1.5), shared_error=0.04),
    Result("error_gap", np.full(2, 0.3), shared_error=0.01),
    Result("test_loss", np.array([[2.0, 1.0]] * 2), steps=np.arange(2)),
]


def verdict(values, kind="loss", uniform=False, gaps=GAPS, record=RECORD, **fields):
    bound = Measure("bound", "", "", kind, target="max_loss_gap" if uniform else "")
    result = Result("bound", np.broadcast_to(values, 2).astype(float), **fields)
    return judged([*((Measure(r.measure, "", ""), r) for r in gaps), (bound, result)], record)[-1]


@pytest.mark.parametrize("variant", [STANDARD, PUBLISHED])
@pytest.mark.parametrize(("kind", "edge"), [("loss", 0.9), ("error", 0.28)])
def test_a_bound_is_violated_from_two_whole_errors_below_the_standard_gap(variant, kind, edge):
    assert verdict(edge + 0.001, kind, variant=variant).status == Status.OK
    assert verdict(edge - 0.001, kind, variant=variant).status == Status.VIOLATED


def test_a_bounds_own_error_counts():
    # Its error of 0.12 and the gap's of 0.05 make 0.13.
    assert verdict([0.63, 0.87]).status == Status.OK
    assert verdict([0.61, 0.85]).status == Status.VIOLATED


def test_a_bound_is_held_against_the_seeds_that_it_has_a_value_for():
    assert verdict([0.92, np.nan]).status == Status.OK
    assert verdict([np.nan, 0.92]).status == Status.VIOLATED


def test_a_uniform_bound_is_held_against_the_largest_gap():
    found = verdict(1.2, uniform=True)
    assert found.status == Status.VIOLATED
    assert found.note == "At 1.2 it is below the largest loss gap of 1.50 ± 0.04."


def test_a_squared_gap_is_without_the_variance_of_its_test_set():
    # The mean square is 1.0009 − 0.04, with the errors 0.06 and 0.08.
    assert verdict(0.762, "squared_loss").status == Status.OK
    assert verdict(0.760, "squared_loss").status == Status.VIOLATED


@pytest.mark.parametrize(("kind", "limit"), [("loss", 2), ("squared_loss", 4), ("error", 1)])
def test_a_bound_is_vacuous_above_what_an_untrained_net_gives(kind, limit):
    assert [verdict(limit * factor, kind).vacuous for factor in (0.99, 1.01)] == [False, True]


def test_a_model_that_came_trained_has_no_limit_on_its_loss_bounds():
    assert not verdict(9, record=replace(RECORD, facts=replace(RECORD.facts, epochs=0))).vacuous


@pytest.mark.parametrize("fields", [{}, {"vacuous": True}, {"status": Status.AT_NULL}])
def test_a_violated_bound_is_nothing_else_and_keeps_its_note(fields):
    found = verdict(3, gaps=[Result("loss_gap", np.full(2, 5.0)), GAPS[-1]], note="Hm.", **fields)
    assert (found.status, found.vacuous) == (Status.VIOLATED, False)
    assert found.note == "At 3 it is below the loss gap of 5. Hm."


def test_what_is_no_bound_or_has_no_number_gets_no_verdict():
    assert verdict(0, None).status == verdict(np.nan).status == Status.OK
    absent = not_applicable("bound", "No.")
    assert judged([(Measure("bound", "", "", "loss"), absent)], RECORD) == [absent]
