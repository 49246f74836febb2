import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.paired import COLUMNS, paired_table
from gapscope.analysis.report.trends import trends
from scipy import stats


@pytest.fixture
def paired(make_content):
    def table(runs, baseline=None, **options):
        content = make_content(runs, **options)
        return paired_table(content.runs, content.tables, baseline)

    return table


def draws(*shape):
    return np.random.default_rng(0).normal(size=shape)


def along(key, values, measure="loss_gap"):
    rows = draws(len(values), 6)
    return [({key: v}, {"loss_gap": x, measure: x}) for v, x in zip(values, rows, strict=True)]


def assert_equals_scipy(row, after, before):
    test = stats.ttest_rel(after, before)
    expected = [np.mean(after - before), *test.confidence_interval(), test.pvalue, len(after)]
    found = row[["difference", "low", "high", "p_value", "seeds"]].tolist()
    assert found == pytest.approx(expected, rel=1e-9)


def test_every_row_of_a_grid_is_scipys_paired_test_and_holm_covers_the_table(paired):
    values, names = draws(3, 2, 2, 7) + np.arange(3)[:, None, None, None], ["loss_gap", "norm"]
    runs = [
        ({"a.x": x, "a.y": y}, dict(zip(names, values[x, y], strict=True)))
        for x, y in np.ndindex(3, 2)
    ]
    table = paired(runs)
    assert list(table) == COLUMNS
    assert len(table) == 6
    for _, row in table.iterrows():
        means = values[:, :, names.index(row.measure)].mean(1 if row.key == "a.x" else 0)
        assert_equals_scipy(row, means[row.value], means[0])
    adjusted = 0
    for rank, (_, row) in enumerate(table.sort_values("p_value").iterrows()):
        adjusted = max(adjusted, min(1, (6 - rank) * row.p_value))
        assert row.p_holm == pytest.approx(adjusted)
    assert set(table.status) == {"ok"}
    assert set(table.note) == {""}


@pytest.mark.parametrize(("seeds", "most"), [((4, 4), 0.965), ((12, 4), 0.98)])
def test_intervals_cover_a_known_effect_at_their_stated_rate(make_content, seeds, most):
    """Each value of a.x is a trial. With unequal seeds the interval may be a little cautious."""
    content = make_content([({"a.x": 0}, {"loss_gap": [0.0]})])
    trials, effects = 3000, (1.0, 3.0)
    noise, parts, labels = draws(5, 12, trials), [], []
    for x, y in np.ndindex(2, 2):
        labels.append({"run": f"r{x}{y}", "a.x": x, "a.y": y})
        values = (5 * noise[4] + noise[2 * x + y] + x * effects[y])[: seeds[y]]
        rows = pd.DataFrame(values).rename_axis("seed").reset_index().melt("seed", None, "measure")
        parts.append(rows.assign(run=f"r{x}{y}", variant="standard", train_set=0, test_set=0))
    rows = pd.concat(parts)
    summary = rows.groupby(["run", "measure", "variant"]).value.agg(["mean", "sem", "size"])
    summary = summary.reset_index().rename(columns={"sem": "stderr", "size": "seeds"})
    summary = summary.assign(stderr_seeds=summary.stderr, status="ok")
    tables = type(content.tables)(summary, rows, pd.DataFrame())
    table = paired_table(pd.DataFrame(labels), tables).query("key == 'a.x'")
    assert 0.935 < ((table.low < 2) & (table.high > 2)).mean() < most
    assert table.difference.mean() == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize(
    ("baseline", "expected", "others"),
    [
        (None, 128, [8, 32]),
        ("model.width:32", 32, [8, 128]),
        ("[a.b:1,model.width:8.0]", 8, [32, 128]),
    ],
)
def test_the_baseline_is_the_first_value_or_the_named_one(paired, baseline, expected, others):
    table = paired(along("model.width", [128, 32, 8]), baseline)
    assert (set(table.baseline), table.value.tolist()) == ({expected}, others)


def test_a_baseline_that_has_left_the_study_is_named(paired):
    (note,) = paired(along("a.x", [1, 2]), "a.x:3").note
    assert note == "No run has the baseline 3."


def test_keys_that_only_change_together_count_as_one_under_the_name_that_the_user_gave(paired):
    runs = [(keys | {"settings.name": "ab"[keys["a.x"]]}, m) for keys, m in along("a.x", [0, 1])]
    assert paired(runs).key.tolist() == ["a.x"]
    row = paired(runs, "settings.name:b").iloc[0]
    assert (row.key, row.value, row.baseline) == ("settings.name", "a", "b")
    assert "together with a.x" in row.note


def test_a_name_brings_its_own_keys_along_and_a_number_does_not(paired):
    def table(values):
        return paired([(k | {"a.y": k["a.x"] == values[2]}, m) for k, m in along("a.x", values)])

    named, numbered = table(["sgd", "sam", "adam"]).iloc[1], table([1, 2, 3]).iloc[1]
    assert (named.value, named.status, named.note) == ("adam", "ok", "These change too: a.y.")
    assert numbered.status == "not_applicable"
    assert "No two runs" in numbered.note


def test_it_says_which_runs_and_seeds_it_used(paired):
    values = draws(2, 3, 6)
    values[1, :, 5] = np.nan
    cells = [cell for cell in np.ndindex(2, 3) if cell != (1, 1)]
    row = paired([({"a.x": x, "a.y": y}, {"loss_gap": values[x, y]}) for x, y in cells]).iloc[0]
    assert_equals_scipy(row, *values[::-1, ::2, :5].mean(1))
    assert row.pairs == 2
    assert "Uses 2 of 3 settings of the other keys: a.y=0 and a.y=2. Uses seeds 0 to 4" in row.note


@pytest.mark.parametrize(
    ("before", "after", "difference", "words"),
    [
        ([1], [3], 2, "One seed"),
        ([0, 0, 0], [0, 0, 0], 0, "same for every seed"),
        (np.float32([0.1, 0.2, 0.7]), np.float32([0.2, 0.3, 0.8]), 0.1, "same for every seed"),
        ([1, np.nan], [np.nan, 2], np.nan, "no seed with a value in common"),
        ([1, 2], [np.nan, np.nan], np.nan, "no value"),
    ],
)
def test_a_row_without_an_interval_says_why(paired, before, after, difference, words):
    runs = [({"a.x": x}, {"loss_gap": list(map(float, v))}) for x, v in enumerate([before, after])]
    row = paired(runs).iloc[0]
    assert row.difference == pytest.approx(difference, nan_ok=True)
    assert row[["low", "high", "p_value", "p_holm"]].isna().all()
    assert row.status == ("not_applicable" if np.isnan(difference) else "ok")
    assert words in row.note


def test_one_estimate_for_all_seeds_gets_the_error_of_both_runs(make_content):
    name = "info_kernel_weights"
    runs = [(k, m | {name: [k["a.x"]] * 6}) for k, m in along("a.x", [1.0, 2.0])]
    content = make_content(runs)
    summary = content.tables.summary
    summary.loc[summary.measure == name, ["stderr", "stderr_seeds"]] = [[0.3, 0.3], [0.4, 0.4]]
    row = paired_table(content.runs, content.tables).iloc[1]
    assert (row.low, row.high) == pytest.approx(stats.t.interval(0.95, 5, 1, 0.5))
    assert "one estimate from all its seeds" in row.note


def test_losses_of_different_kinds_are_not_compared(make_content):
    content = make_content(along("train.loss", ["mse", "cross_entropy", "l1"], "error_gap"))
    for rows in (content.tables.summary, content.tables.seeds):
        rows["loss_kind"] = rows["train.loss"].where(rows.measure == "loss_gap", "")
    table = paired_table(content.runs, content.tables)
    assert table.status.tolist() == ["not_applicable", "ok"] * 2
    assert all("different kinds" in note for note in table.note[::2])
    assert "do not compare" in trends(content)[0]


def test_losses_of_different_kinds_are_not_averaged(make_content):
    effects, noise = {"mse": 1, "cross_entropy": 100}, draws(2, 5)
    content = make_content(
        [
            ({"a.x": x, "train.loss": loss}, {"loss_gap": x * effects[loss] + noise[x] / 100})
            for loss in effects
            for x in (0, 1)
        ]
    )
    for rows in (content.tables.summary, content.tables.seeds):
        rows["loss_kind"] = rows["train.loss"]
    table = paired_table(content.runs, content.tables).query("key == 'a.x'")
    assert dict(zip(table.loss_kind, table.difference.round(), strict=True)) == effects
    assert "loss gap in mse rose with a.x" in trends(content)[0]


def test_the_findings_give_the_tables_interval_also_on_different_data(make_content):
    content = make_content(along("data.path", [1, 2]), shared=0.5)
    row = paired_table(content.runs, content.tables).iloc[0]
    assert "different data" in row.note
    assert f"[{row.low:.1f}, {row.high:.1f}], on different data" in trends(content)[0]


def test_a_trend_says_if_the_test_error_moves_the_other_way(make_content):
    runs = [
        (k, {"loss_gap": m["loss_gap"] - 9 * k["a.x"], "test_error": m["loss_gap"] + 9 * k["a.x"]})
        for k, m in along("a.x", [0, 1])
    ]
    assert "The test error moves the other way" in trends(make_content(runs))[0]
