import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.ranking.table import rank_measures
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

pytestmark = pytest.mark.filterwarnings("error")
SIX = ["pearson", "spearman", "kendall", "granulated_kendall"]
SIX += ["conditional_independence", "sign_error"]


def ranked(frame, **options):
    return rank_measures(frame, **options).set_index("measure")


@pytest.fixture
def study(table, grid):
    keys = grid(data__n_train=[100, 400, 1600], model__width=[1, 2, 3])
    rng = np.random.default_rng(0)
    size, width = keys["data.n_train"] ** -0.5, keys["model.width"]
    gap = (4 * size + 0.03 * width)[:, None] + 0.002 * rng.normal(size=(9, 8))
    jittered = size[:, None] + 1e-5 * rng.normal(size=gap.shape)
    outcomes = {"test_error": gap, "max_loss_gap": gap}
    frame = table(keys, gap, good=gap, backwards=-gap, jittered=jittered, **outcomes)
    return frame.assign(status="ok", note="", held_out=False, reached_stop=True)


def test_training_only_measures_come_first_and_outcomes_are_not_ranked(study):
    peek = study[study.measure == "good"].assign(measure="a_peek", held_out=True)
    found = rank_measures(pd.concat([study[study.measure != "jittered"], peek]))
    assert list(found.measure) == ["good", "baseline_sqrt_n", "backwards", "a_peek"]
    assert list(found.columns[:8]) == ["measure", "variant", *SIX]
    assert ranked(study).loc["backwards", ["status", "note"]].tolist() == ["ok", ""]


def test_only_a_measure_that_adds_to_the_training_size_leads_the_baseline(study):
    found = ranked(study)
    assert found.baseline_margin["good"] == approx(9 / 36)
    assert found.baseline_margin_along_n["good"] == 0
    assert found.baseline_margin_low["jittered"] < 0 < found.baseline_margin_high["jittered"]
    assert found.beats_baseline[["baseline_sqrt_n", "backwards"]].tolist() == ["", "no"]
    assert found.beats_baseline_along_n["good"] == "no"


def test_a_given_baseline_equals_the_derived_one(study):
    given = study[study.measure == "good"].assign(
        measure="baseline_sqrt_n", value=lambda rows: rows["data.n_train"] ** -0.5
    )
    pd.testing.assert_frame_equal(rank_measures(pd.concat([study, given])), rank_measures(study))


def test_there_is_no_verdict_at_one_training_size(study):
    found = ranked(study[study["data.n_train"] == 100])
    assert set(found.beats_baseline) == {""} and "baseline_sqrt_n" not in found.index


def test_variants_are_ranked_separately(study):
    published = study[study.measure == "backwards"].assign(measure="good", variant="published")
    found = rank_measures(pd.concat([study, published])).set_index(["measure", "variant"])
    assert found.kendall["good"].to_dict() == {"standard": 1, "published": -1}


def test_intervals_hold_the_estimate_and_follow_the_seed(rough):
    found = rank_measures(rough(1))
    for name in SIX:
        assert (found[f"{name}_low"] <= found[name]).all()
        assert (found[name] <= found[f"{name}_high"]).all()
    pd.testing.assert_frame_equal(found, rank_measures(rough(1)))
    other = rank_measures(rough(1), seed=1)
    assert found[SIX].equals(other[SIX]) and not found.pearson_low.equals(other.pearson_low)


def test_noise_that_a_seed_shares_across_runs_does_not_widen_the_interval(table):
    values = np.arange(6)[:, None] + 100 * np.random.default_rng(0).normal(size=8)
    row = ranked(table({"a.x": range(6)}, values, c=values[:, ::-1])).loc["c"]
    assert row.kendall_low == row.kendall_high == 1


def test_runs_may_have_different_seed_numbers(study):
    shifted = study.assign(seed=study.seed + 100 * pd.factorize(study.run)[0])
    pd.testing.assert_frame_equal(ranked(shifted)[SIX], ranked(study)[SIX])


def test_keys_that_change_together_are_one_axis(table, grid):
    keys = grid(model=["mlp", "cnn"], optimizer__lr=[1, 2])
    keys |= {"data": ["a", "a", "b", "b"], "model.depth": [2, 2, None, np.nan]}
    keys |= {"model.sizes": [[1, 2], [1, 2], [3], [3]], "train.epochs": [5] * 4}
    found = ranked(table(keys, [1, 2, 3, 4], c=[3, 4, 1, 2]))
    along = found.filter(like="kendall[").loc["c"].to_dict()
    assert along == {"kendall[data]": -1, "kendall[optimizer.lr]": 1}
    assert "data changes together with model, model.depth, model.sizes" in found.note["c"]


def test_a_minimal_frame_is_ranked_and_says_that_its_sign_error_is_unweighted(study):
    row = ranked(study[["run", "seed", "measure", "value"]]).loc["good"]
    assert (row.kendall, row["kendall[run]"], row.sign_error) == (1, 1, 0)
    assert "unweighted" in row.note and "one swept key" in row.note


def test_one_seed_gives_estimates_without_intervals(study):
    row = ranked(study[study.seed == 3]).loc["good"]
    assert row.kendall == 1 and row.tracks_gap == "yes" and row.beats_baseline == "unclear"
    assert row.filter(regex="_low|_high|^sign_error").isna().all()
    assert "no intervals" in row.note and "no sign error" in row.note


def test_one_run_gives_an_explained_empty_row(study):
    row = ranked(study[study.run == "run0"]).loc["good"]
    assert row[SIX].isna().all() and row.status == "not_applicable"
    assert "at least 2 runs" in row.note


def test_diverged_and_unstopped_seeds_are_dropped_and_counted(study):
    losses = study[study.measure == "error_gap"].assign(measure="loss_gap")
    study = pd.concat([study, losses], ignore_index=True)
    study.loc[study.run == "run0", ["value", "status", "note"]] = np.nan, "diverged", "Loss is NaN."
    study.loc[(study.run == "run1") & (study.seed == 2), ["value", "reached_stop"]] = 99, False
    row = ranked(study).loc["backwards"]
    assert (row.runs, row.seeds_dropped, row.gap, row.status) == (8, 9, "error_gap", "ok")
    assert row.kendall == -1
    assert row.note == "seeds dropped: 8 diverged (Loss is NaN), 1 missed the stopping rule"


def test_a_sweep_where_all_diverged_says_so(study):
    found = ranked(study.assign(value=np.nan, status="diverged"))
    assert found.status["good"] == "diverged" and found.seeds_dropped["good"] == 72


def test_a_few_values_at_their_null_are_ranked_and_counted(study):
    study.loc[(study.measure == "good") & (study.run == "run0"), "status"] = "at_null"
    row = ranked(study).loc["good"]
    assert (row.kendall, row.status) == (1, "ok") and "8 of the ranked values" in row.note


def test_a_constant_measure_stays_constant_when_seeds_are_missing(study):
    study.loc[study.measure == "good", "value"] = 0.1
    row = ranked(study.drop(index=[0, 1, 9])).loc["good"]
    assert row[["pearson", "spearman", "kendall", "kendall_p"]].isna().all()
    assert (row.granulated_kendall, row.sign_error) == (0, approx(0.5))
    assert row.status == "not_applicable" and "the measure is the same in every run" in row.note


def test_gaps_that_are_equal_but_for_rounding_are_tied(table):
    row = ranked(table({"a.x": [0, 1]}, [0.1 + 0.2, 0.3], c=[1, 2])).loc["c"]
    assert np.isnan(row.pearson) and "the gap is the same in every run" in row.note


def test_huge_bounds_do_not_overflow(study):
    study.loc[study.measure == "good", "value"] *= 1e250
    assert list(ranked(study).loc["good", SIX]) == approx([1, 1, 1, 1, 1, 0])


def test_the_loss_gap_is_used_when_a_run_has_no_error_gap(study):
    losses = study[study.measure == "backwards"].assign(measure="loss_gap")
    frame = pd.concat([study, losses], ignore_index=True)
    assert ranked(frame, gap="loss_gap").kendall["good"] == -1
    frame = frame[(frame.measure != "error_gap") | (frame.run != "run0")]
    assert ranked(frame).loc["good", ["gap", "kendall"]].tolist() == ["loss_gap", -1]


def test_a_sweep_with_only_gaps_gives_an_empty_table(table):
    found = rank_measures(table({"a.x": [0, 1]}, [1, 2]))
    assert found.empty and {"measure", "kendall[a.x]", "note"} <= set(found)


def test_nullable_and_categorical_columns_rank_alike(study):
    study.loc[3, "value"] = np.nan
    typed = study.convert_dtypes().astype(dict.fromkeys(["run", "measure", "status"], "category"))
    pd.testing.assert_frame_equal(rank_measures(typed), rank_measures(study))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 5), st.sampled_from([0, 0.3, 0.9]))
def test_any_ragged_sweep_gives_a_table_that_explains_its_holes(table, seed, runs, seeds, holes):
    rng = np.random.default_rng(seed)
    keys = {key: rng.integers(1, 3, runs) for key in ("data.n_train", "a.x", "a.y")}
    gap, c = rng.integers(0, 3, (2, runs, seeds)) / 10
    frame = table(keys, gap, c=c, flat=np.ones(runs))
    frame.loc[rng.random(len(frame)) < holes, "value"] = rng.choice([np.nan, np.inf])
    frame = frame[(rng.random(len(frame)) > holes / 3) | (frame.index == 0)]
    words = {
        "kendall": "no correlation",
        "granulated_kendall": "no granulated",
        "conditional_independence": "no conditional",
        "sign_error": "no sign error",
    }
    for _, row in rank_measures(frame, bootstrap=20).iterrows():
        for name, word in words.items():
            assert abs(row[name]) <= 1 or word in row.note or "at least 2 runs" in row.note


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda f: f.drop(columns="seed"), {}, "no column seed"),
        (lambda f: f.assign(seed=None), {}, "no run, seed or measure"),
        (lambda f: f.assign(value="x"), {}, "must hold numbers"),
        (lambda f: pd.concat([f, f[:1]]), {}, "two values of error_gap for seed 0"),
        (lambda f: f[:0], {}, "no rows of the measure error_gap or loss_gap"),
        (lambda f: f, {"gap": "eror_gap"}, "no rows of the measure eror_gap"),
        (lambda f: f, {"bootstrap": -1}, "bootstrap is -1"),
    ],
)
def test_bad_input_is_named(study, spoil, options, message):
    with pytest.raises(ValueError, match=message):
        rank_measures(spoil(study), **options)


def test_importing_the_ranking_loads_no_heavy_library():
    code = "import sys, gapscope.analysis.ranking.table; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy.stats", "torch"} & set(loaded)
