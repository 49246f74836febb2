"""Which measures get a verdict, against which gap, and how often luck gets a positive one."""

import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.figures.panels import legend_entries
from gapscope.analysis.figures.sweep import ranking_charts
from gapscope.analysis.ranking.table import rank_measures
from gapscope.analysis.ranking.verdict import verdict
from pytest import approx

pytestmark = pytest.mark.filterwarnings("error")
SIZE, NOISE = "data.n_train", "data.label_noise"
VERDICTS = ["tracks_gap", "beats_baseline", "beats_baseline_along_n"]


def ranked(frame, **options):
    return rank_measures(frame, **{"bootstrap": 50} | options).set_index("measure")


def with_seeds(means, rng, seeds=6):
    return means[:, None] + 0.005 * rng.normal(size=(len(means), seeds))


def expected_gap(keys):
    return 2 * keys[SIZE] ** -0.5 + 0.7 * keys[NOISE]


@pytest.fixture
def square(grid):
    return grid(data__n_train=[100, 200, 400, 800], data__label_noise=[0, 0.1, 0.2, 0.3])


@pytest.fixture
def study(table, square):
    """The loss gap falls where the error gap rises, and every measure follows the error gap."""
    gap = with_seeds(expected_gap(square), np.random.default_rng(0))
    frame = table(square, gap, loss_gap=-gap, on_error=gap, on_loss=gap, on_square=gap, plain=gap)
    kinds = {"on_error": "error", "on_loss": "loss", "on_square": "squared_loss"}
    return frame.assign(bounds=frame.measure.map(kinds), status="ok")


@pytest.mark.parametrize("draws", [1, 6], ids=["once a run", "once a seed"])
@pytest.mark.parametrize("strength", [0.01, 1])
def test_among_noise_only_the_true_measure_beats_the_baseline(table, square, draws, strength):
    rng = np.random.default_rng(draws)
    noise = np.exp(strength * rng.normal(size=(200, 16, draws)))
    blends = {f"m{k}": square[SIZE][:, None] ** -0.5 * each for k, each in enumerate(noise)}
    gap, true = (with_seeds(expected_gap(square), rng) for _ in range(2))
    found = ranked(table(square, gap, true=true, **blends))
    assert list(found.index[found.beats_baseline == "yes"]) == ["true"]
    assert (found.baseline_p[list(blends)] < 0.05).mean() <= 0.05
    assert found.index[0] == "true" and found.tracks_gap["true"] == "yes"


@pytest.mark.parametrize("draws", [1, 6], ids=["once a run", "once a seed"])
def test_among_noise_only_the_true_measure_tracks_the_gap(table, square, draws):
    rng = np.random.default_rng(draws)
    noise = {f"m{k}": rng.normal(size=(16, draws)) for k in range(200)}
    gap, true = (with_seeds(expected_gap(square), rng) for _ in range(2))
    found = ranked(table(square, gap, true=true, **noise), bootstrap=0)
    assert list(found.index[found.tracks_gap != "unclear"]) == ["true"]
    assert (found.kendall_p[list(noise)] < 0.05).mean() <= 0.05


def test_a_coin_toss_on_the_one_key_that_matters_is_luck_and_the_key_is_named(table, grid):
    keys, rng = grid(data__label_noise=[0, 1], model__width=range(8)), np.random.default_rng(0)
    tosses = {f"m{k}": with_seeds(rng.choice([-1, 1]) * keys[NOISE], rng) for k in range(200)}
    found = ranked(table(keys, with_seeds(0.2 * keys[NOISE], rng), **tosses), bootstrap=0)
    assert (found.kendall.abs() > 0.25).mean() > 0.95
    assert (found.kendall_p < 0.05).mean() <= 0.05 and set(found.tracks_gap) == {"unclear"}
    assert (found.carried_by == NOISE).mean() > 0.8 and "model.width" not in set(found.carried_by)
    assert found.note[found.carried_by == NOISE].str.contains(f"{NOISE} carries").all()


def test_a_coin_toss_on_one_key_does_not_beat_the_baseline(table, grid):
    keys = grid(data__n_train=[100, 400], data__label_noise=[0, 0.3], model__width=range(8))
    rng = np.random.default_rng(0)
    lucky = {f"m{k}": with_seeds(expected_gap(keys), rng) for k in range(100)}
    found = ranked(table(keys, with_seeds(expected_gap(keys), rng), **lucky)).loc[list(lucky)]
    assert (found.baseline_margin_low > 0).all() and (found.beats_baseline == "yes").mean() <= 0.05
    assert set(found.lead_rests_on) == {NOISE}


def test_one_key_with_many_values_is_evidence_and_is_named(table, grid):
    keys, rng = grid(data__label_noise=range(8), model__width=[1, 2]), np.random.default_rng(1)
    gap, c = (with_seeds(keys[NOISE], rng) for _ in range(2))
    assert ranked(table(keys, gap, c=c)).loc["c", ["tracks_gap", "carried_by"]].tolist() == [
        "yes",
        NOISE,
    ]


@pytest.mark.parametrize(("values", "p", "verdict"), [(3, 1 / 6, "unclear"), (4, 1 / 24, "yes")])
def test_a_lead_on_one_key_is_as_likely_as_guessing_its_order(table, grid, values, p, verdict):
    keys = grid(data__n_train=[100, 200, 400, 800], data__label_noise=np.arange(values) / 10)
    gap = with_seeds(expected_gap(keys), np.random.default_rng(0))
    row = ranked(table(keys, gap, c=gap, other=-gap)).loc["c"]
    assert (row.baseline_p, row.beats_baseline) == (approx(p), verdict)
    assert row.lead_rests_on == NOISE and f"rests on {NOISE}" in row.note


def test_most_noisy_but_informative_measures_are_found_on_a_grid_of_two_values(table, grid):
    keys = grid(
        data__n_train=[500, 2000],
        data__label_noise=[0, 0.2],
        **dict.fromkeys(["k__a", "k__b", "k__c", "k__d"], (0, 1)),
    )
    rng = np.random.default_rng(0)
    means = expected_gap(keys) + 0.03 * keys["k.a"] + 0.02 * keys["k.b"]
    noisy = {f"m{k}": means + 0.01 * rng.normal(size=64) for k in range(60)}
    found = ranked(table(keys, with_seeds(means, rng), **noisy)).loc[list(noisy)]
    assert (found[["tracks_gap", "beats_baseline"]] == "yes").mean().min() >= 0.9
    assert set(found.carried_by) == {""}


def test_a_lead_along_n_needs_evidence_along_n(table, grid):
    keys = grid(data__n_train=[100, 200, 400], data__label_noise=range(10))
    rng = np.random.default_rng(0)
    unforeseen = 0.1 * rng.normal(size=30)
    lucky = {f"m{k}": keys[NOISE] + 0.1 * rng.normal(size=30) for k in range(100)}
    found = ranked(table(keys, with_seeds(keys[NOISE] + unforeseen, rng), **lucky)).loc[list(lucky)]
    assert set(found.beats_baseline) == {"yes"} and (found.baseline_margin_along_n_low > 0).any()
    assert "yes" not in set(found.beats_baseline_along_n)
    peaked = with_seeds(keys[NOISE] + 0.4 * (keys[SIZE] == 200) + 0.2 * (keys[SIZE] == 400), rng)
    assert ranked(table(keys, peaked, c=peaked)).beats_baseline_along_n["c"] == "yes"


def test_a_violated_bound_at_its_null_has_no_verdict(study):
    study["at_null"] = study.measure == "on_error"
    study.loc[study.at_null, "status"] = "violated"
    row = ranked(study).loc["on_error"]
    assert list(row[VERDICTS]) == ["", "", ""] and row.runs_violated == row.runs


def test_a_measure_at_its_null_has_no_verdict_and_comes_last(study):
    study.loc[(study.measure == "on_error") & (study[SIZE] <= 200), "status"] = "at_null"
    found = ranked(study)
    row = found.iloc[-1]
    assert (row.name, row.kendall, row.status) == ("on_error", 1, "at_null")
    assert list(row[VERDICTS]) == ["", "", ""] and "no verdict" in row.note
    assert row.filter(regex="_p(_holm)?$").isna().all()


def test_a_measure_on_too_few_runs_has_no_verdict_and_follows_those_that_have_one(study):
    found = ranked(study[(study.measure != "on_error") | study.run.isin(["run0", "run1", "run5"])])
    row = found.iloc[-1]
    assert (row.name, row.kendall, row.runs) == ("on_error", 1, 3)
    assert list(row[VERDICTS]) == ["", "", ""] and "even a perfect order" in row.note


def test_each_bound_follows_the_gap_that_it_bounds(study):
    found = ranked(study).drop("baseline_sqrt_n")
    assert found[["gap", "kendall", "tracks_gap"]].T.to_dict("list") == {
        "on_error": ["error_gap", 1, "yes"],
        "plain": ["error_gap", 1, "yes"],
        "on_loss": ["loss_gap", -1, "against"],
        "on_square": ["loss_gap", -1, "against"],
    }
    assert found.baseline_kendall["on_loss"] == -found.baseline_kendall["plain"] < 0


@pytest.mark.parametrize("gap", ["error_gap", "loss_gap"])
def test_a_named_gap_holds_for_bounds_too(study, gap):
    found = ranked(study, gap=gap)
    assert set(found.gap) == {gap} and found.kendall["on_error"] == found.kendall["on_loss"]


def test_a_table_without_the_bounds_column_knows_the_built_in_bounds(study):
    frame = study.drop(columns="bounds").replace({"measure": {"on_loss": "bound_logdet"}})
    assert ranked(frame).gap[["bound_logdet", "on_square"]].tolist() == ["loss_gap", "error_gap"]


def test_an_unknown_kind_of_bound_is_named(study):
    with pytest.raises(ValueError, match="says 'eror' for on_error"):
        rank_measures(study.replace({"bounds": {"error": "eror"}}))


def test_a_violated_bound_keeps_all_its_runs_and_is_marked(study):
    before = ranked(study).loc["on_error"]
    study.loc[(study.measure == "on_error") & (study[SIZE] == 100), "status"] = "violated"
    row = ranked(study).loc["on_error"]
    assert (row.status, row.runs_violated) == ("violated", 4) and "in 4 of 16 runs" in row.note
    marks = ["status", "runs_violated", "note"]
    pd.testing.assert_series_equal(row.drop(marks), before.drop(marks))


def test_figures_keep_the_gaps_apart_and_show_the_verdicts(study):
    study.loc[study.measure == "on_error", "status"] = "at_null"
    ranking, heatmap = ranking_charts(rank_measures(study), "")
    error, loss = ranking.panels
    assert "error_gap" in error.xlabel and "loss_gap" in loss.xlabel
    assert list(zip(error.rows.measure, error.rows.series, strict=True)) == [
        ("plain", "more than luck"),
        ("baseline_sqrt_n", "baseline_sqrt_n"),
        ("on_error", "no verdict"),
    ]
    on_loss = heatmap.numbers[heatmap.numbers.panel.str.contains("loss_gap")]
    assert set(on_loss.measure) == set(loss.rows.measure) == {"on_loss", "on_square"}
    legend = dict(legend_entries(heatmap, {}, clipped=False))
    assert list(legend) == ["° at its null (no more than chance)"]


def test_the_verdict_names_the_followers_and_leads_both_figures(study):
    table = rank_measures(study)
    said = verdict(table)
    assert said.startswith("Over 16 runs, on_error (τ = 1.00)") and "on_loss" not in said
    assert "follow the error gap by more than luck." in said
    assert [chart.lead for chart in ranking_charts(table, "")] == [said, said]
    assert "read held-out data" in verdict(table.assign(held_out=True))
    assert "no measure follows" in verdict(table[table.kendall < 0])


def test_a_perfect_order_of_three_runs_does_not_lead_a_sweep_that_is_too_small():
    rows = [
        {"run": f"r{x}", "a.x": x, "seed": 0, "measure": name, "value": value, "held_out": held_out}
        for x in range(4)
        for name, value, held_out in (("loss_gap", x, True), ("all", x, True), ("few", x, False))
        if name != "few" or x < 3
    ]
    table = rank_measures(pd.DataFrame(rows))
    assert list(table.measure) == ["all", "few"] and set(table.tracks_gap) == {""}
    assert verdict(table).startswith("Too few runs to tell which measure follows the gap: with 4")
    one = rank_measures(pd.DataFrame(rows).query("run == 'r0'"))
    assert "several runs" in verdict(one)
