import numpy as np
import pytest
from gapscope.analysis.report.trends import trends
from scipy import stats


def noise(seed, count=8):
    return np.random.default_rng(seed).normal(0, 0.01, count)


def interval_in(sentence):
    return [float(end) for end in sentence.split("[")[1].split("]")[0].split(", ")]


def along(means, key="model.width", values=None):
    values = values or [2**i for i in range(len(means))]
    return [
        ({key: value}, {"loss_gap": mean + noise(i)})
        for i, (value, mean) in enumerate(zip(values, means, strict=True))
    ]


@pytest.mark.parametrize(
    ("means", "words"),
    [
        ([1, 2, 3], "rose with model.width"),
        ([3, 2, 1], "fell with model.width"),
        ([1, 1, 1], "no clear change with model.width:"),
        ([1, 3, 1], "highest in between, with 3 at 2"),
        ([2, 1, 3], "lowest in between"),
    ],
)
def test_a_trend_names_the_shape_of_the_gap(make_content, means, words):
    assert words in trends(make_content(along(means)))[0]


def test_numbers_are_ordered_by_value_and_names_have_no_direction(make_content):
    assert "fell" in trends(make_content(along([1, 2], values=[128, 32])))[0]
    assert "differs with optimizer" in trends(make_content(along([1, 2], "optimizer", "ab")))[0]


def test_the_interval_is_that_of_a_paired_t_test(make_content):
    shared = np.arange(8.0)  # far more than the change, but the same in both runs
    low, high = shared + noise(0), shared + 0.1 + noise(1)
    runs = [({"a.x": 1}, {"loss_gap": low}), ({"a.x": 2}, {"loss_gap": high})]
    interval = stats.ttest_rel(high, low).confidence_interval()
    (sentence,) = trends(make_content(runs))
    assert "rose" in sentence
    assert interval_in(sentence) == pytest.approx(list(interval), abs=5e-4)
    assert "±" not in sentence


@pytest.mark.parametrize(
    ("key", "train_sets", "test_sets", "paired"),
    [
        ("model.width", (1, 1), (1, 1), True),
        ("data.n_train", (1, 2), (1, 1), True),
        ("data.resize", (1, 2), (1, 2), True),
        ("data.target", (1, 1), (1, 1), True),
        ("settings.augment", (1, 2), (1, 1), True),
        ("data.label_noise", (0, 0), (0, 0), True),
        ("data.path", (1, 2), (1, 1), False),
        ("data.path", (0, 0), (0, 0), False),
        ("settings.fold", (1, 2), (1, 2), False),
    ],
)
def test_the_error_of_the_data_enters_a_comparison_only_where_the_data_differ(
    make_content, key, train_sets, test_sets, paired
):
    runs = along([1, 1.1], key)
    content = make_content(runs, shared=0.1)
    content.tables.seeds[["train_set", "test_set"]] = np.repeat(np.c_[train_sets, test_sets], 8, 0)
    interval = stats.ttest_rel(*(values["loss_gap"] for _, values in runs)).confidence_interval()
    expected = np.hypot((interval.high - interval.low) / 2, 0 if paired else 1.96 * 0.1 * 2**0.5)
    (sentence,) = trends(content)
    assert ("rose" in sentence, "on different data" in sentence) == (paired, not paired)
    assert np.ptp(interval_in(sentence)) / 2 == pytest.approx(expected, rel=0.05)


def test_a_hole_in_the_grid_does_not_pass_off_one_keys_effect_as_anothers(make_content):
    cells = [(1, 1), (2, 1), (2, 2)]
    runs = [({"a.x": x, "a.y": y}, {"loss_gap": y + noise(x + 2 * y)}) for x, y in cells]
    first, second = trends(make_content(runs))
    assert "no clear change with a.x" in first
    assert "rose with a.y" in second


def test_opposite_changes_are_not_reported_as_no_change(make_content):
    cells = [(x, y) for x in (1, 2) for y in (-1, 1)]
    runs = [({"a.x": x, "a.y": y}, {"loss_gap": x * y + noise(x + 3 + y)}) for x, y in cells]
    assert "direction depends on the other keys" in trends(make_content(runs))[0]


def test_one_seed_supports_no_trend(make_content):
    runs = [({"a.x": x}, {"loss_gap": [x]}) for x in (1, 2)]
    assert "One seed cannot tell" in trends(make_content(runs))[0]
