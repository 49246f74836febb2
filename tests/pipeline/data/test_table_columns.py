"""Which columns of a table reach the model, under what names and at what size."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data.loading import identity, load_dataset
from gapscope.pipeline.data.table.features import column_list
from gapscope.pipeline.support.errors import UserError

ROWS = 300
RANDOM = np.random.default_rng(0)
COUNT = np.arange(ROWS)
NOISE = pd.DataFrame(RANDOM.normal(size=(ROWS, 2)).round(4), columns=["a", "b"])
BY_CLASS = NOISE.assign(y=COUNT // 100)
BY_SIZE = NOISE.assign(y=np.sort(RANDOM.normal(size=ROWS)))
UNSORTED = NOISE.assign(y=RANDOM.normal(size=ROWS))


@pytest.fixture
def table(tmp_path):
    numbers = itertools.count()

    def table(frame, target="y", **keys):
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_text(frame if isinstance(frame, str) else frame.to_csv(index=False))
        return DataConfig("table", path=str(path), target=target, **keys)

    return table


def drawn(low, high):
    return low + RANDOM.choice(high - low, ROWS, replace=False)


FLOWERS = pd.DataFrame(
    {"size": COUNT[:30] + 0.5, "site": ["north", "south", "west"] * 10, "y": ["iris", "rose"] * 15}
)
WITH_A_GAP = BY_CLASS.assign(a=BY_CLASS["a"].mask(COUNT == 0))
WORDS = pd.DataFrame(RANDOM.choice(list("pqrs"), (60, 5)), columns=[*"abcd", "y"])


@pytest.mark.parametrize("frame", [FLOWERS, BY_CLASS, BY_SIZE, WITH_A_GAP, WORDS], ids=range(5))
@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}], ids=["comma", "semicolon"])
def test_a_file_without_a_header_gives_all_its_rows(table, frame, style):
    last = f"column{frame.shape[1]}"
    text = frame.to_csv(index=False, header=False, **style)
    for config in (table(text, last), table("Survey of 2024\n\n" + text, last)):
        assert identity(config) == identity(table(frame))
        assert f"named column1 to {last}" in load_dataset(config).description
    for cell in (None, "y", str(frame["y"][0])):
        with pytest.raises(UserError, match=rf"no header row.*data\.target={last}"):
            load_dataset(table(text, cell))


@pytest.mark.parametrize(
    ("names", "keys"),
    [("0 1 2", {}), ("2019 2020 2021", {}), ("400 417 y", {}), ("7 3 5", {"header": True})],
)
def test_a_header_may_hold_numbers(table, names, keys):
    frame = BY_CLASS.set_axis(names.split(), axis=1)
    assert identity(table(frame, frame.columns[-1], **keys)) == identity(table(BY_CLASS))


def test_a_first_row_that_looks_like_a_header_can_be_declared_data(table):
    text = "1,2,3\n" + BY_SIZE.to_csv(index=False, header=False)
    with pytest.raises(UserError, match=r"data\.header=false"):
        load_dataset(table(text, "column3"))
    assert "301 rows" in load_dataset(table(text, "column3", header=False)).description


def test_a_faulty_cell_does_not_make_the_first_row_a_header(table):
    text = "0.5,#DIV/0!,7\n" + BY_SIZE.to_csv(index=False, header=False)
    with pytest.raises(UserError, match="'#DIV/0!' in row 1, column 'column2'"):
        load_dataset(table(text, "column3"))


NUMBERINGS = {
    "from one": COUNT + 1,
    "downward": 5000 - COUNT,
    "shuffled": drawn(1000, 1000 + ROWS),
    "with gaps": RANDOM.integers(1, 9, ROWS).cumsum(),
    "in tens": 10 * COUNT,
    "from ten in tens": 10 + 10 * COUNT,
    "from 1001": 1001 + COUNT,
    "from 100 in tens": 100 + 10 * COUNT,
    "odd from 1001": 1001 + 2 * COUNT,
    "a stamp a minute": 1_700_000_000 + 60 * COUNT,
    "a sample of many": np.sort(drawn(0, 50_000)),
    "a block a class": 7000 * (COUNT // 100) + COUNT,
    "restarting": COUNT % 150,
    "one used twice": np.maximum(COUNT, 1),
    "one missing": pd.Series(COUNT).mask(COUNT == 7),
    "drawn codes": drawn(10**7, 10**8),
    "drawn short codes": drawn(10**4, 10**5),
    "digits first": [f"{1000 + i}-{''.join(RANDOM.choice(list('KQWZD'), 5))}" for i in COUNT],
    "after a hash": [f"#{i}" for i in COUNT],
    "some with a letter": [f"{'C' * (i % 9 == 0)}{536000 + i}" for i in range(ROWS)],
    "hexadecimal": [f"{i:04x}" for i in drawn(0, 2**16)],
}


@pytest.mark.parametrize("kind", NUMBERINGS)
def test_a_column_that_numbers_the_rows_is_left_out_whatever_its_name(table, kind):
    for frame in (BY_CLASS, UNSORTED):
        config = table(frame.assign(mass=NUMBERINGS[kind]))
        assert identity(config) == identity(table(frame))
        assert "left out as" in load_dataset(config).description


def test_row_numbers_that_follow_a_sorting_are_left_out(table):
    by_feature = NOISE.assign(y=NOISE["a"] + NOISE["b"]).sort_values("a")
    blocks = 10**6 * (1 + COUNT // 100) + drawn(0, 10**5)
    for frame, numbers in ((BY_SIZE, COUNT), (by_feature, COUNT), (BY_CLASS, blocks)):
        assert identity(table(frame.assign(No=numbers))) == identity(table(frame))


def test_the_numbers_of_grouped_rows_are_left_out_but_a_time_stays(table):
    level = np.repeat(np.random.default_rng(1).normal(size=30), 10)
    grouped = NOISE.assign(town=level, y=level + NOISE["a"] / 2)
    assert identity(table(grouped.assign(No=COUNT))) == identity(table(grouped))
    assert "measurement" not in load_dataset(table(grouped.assign(n=COUNT))).description
    assert load_dataset(table(grouped.assign(day=COUNT))).input_shape == (4,)
    assert identity(table(BY_CLASS.assign(day=COUNT))) == identity(table(BY_CLASS))


@pytest.mark.parametrize("numbers", [np.arange(3 * ROWS), np.tile(COUNT, 3), "text"], ids=range(3))
def test_a_numbering_does_not_hide_repeated_rows(table, numbers):
    frame = pd.concat([BY_CLASS] * 3)
    if isinstance(numbers, str):
        frame, numbers = frame[frame.index % 2 == 0], [f"p{i}" for i in range(150)] * 3
    assert identity(table(frame.assign(No=numbers))) == identity(table(frame))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("id", COUNT // 2 + 1),
        ("patientID", 7 * (COUNT // 10) ** 2),
        ("user_id", COUNT * 37 % 100),
        ("No", COUNT // 3),
    ],
)
def test_an_identifier_with_several_rows_a_value_is_left_out(table, name, numbers):
    for frame in (BY_CLASS, UNSORTED):
        config = table(frame.assign(**{name: numbers}))
        assert identity(config) == identity(table(frame))
        assert f"keeps one): {name}" in load_dataset(config).description
        assert "read off" not in load_dataset(config).description
    assert load_dataset(table(BY_CLASS.assign(**{name: numbers}), keep=[name])).input_shape == (3,)
    with pytest.raises(UserError, match="no feature beside the target"):
        load_dataset(table(BY_CLASS[["y"]].assign(**{name: numbers})))


def test_a_count_of_groups_is_told_from_a_dose_a_category_and_an_index(table):
    assert identity(table(BY_CLASS.assign(subject=COUNT // 2))) == identity(table(BY_CLASS))
    y = (COUNT + 50 * NOISE["a"] > 150).astype(int)
    frame = NOISE.assign(dose=COUNT // 2, site_id=COUNT % 5, index=COUNT * 37 % 100, y=y)
    assert load_dataset(table(frame)).input_shape == (5,)


@pytest.mark.parametrize(
    ("x", "stays"),
    [(1500 + 10 * COUNT, True), (10 + 10 * COUNT, False), (1001 + COUNT, False)],
    ids=range(3),
)
def test_a_doubtful_sweep_that_the_classes_follow_names_its_remedy(table, x, stays):
    data = load_dataset(table(NOISE.assign(x=x, y=(COUNT + 50 * NOISE["a"] > 150).astype(int))))
    assert data.input_shape == (2 + stays,)
    remedy = "row number in data.drop" if stays else "measurement in data.keep"
    assert remedy in data.description


MEASUREMENTS = {
    "a sweep": 200 + 5 * COUNT,
    "a falling sweep": 998 - 2 * COUNT,
    "a sweep through zero": COUNT - 100,
    "ages": RANDOM.integers(18, 90, ROWS),
    "sorted ages": np.sort(RANDOM.integers(18, 90, ROWS)),
    "one row an age": np.arange(18, 90),
    "one row a year": np.arange(1900, 2020),
    "years of a panel": np.tile(np.arange(1960, 2020), 5),
    "hours": COUNT % 24,
    "incomes": RANDOM.lognormal(11, 0.5, ROWS).round(),
    "sorted incomes": np.sort(RANDOM.lognormal(11, 0.5, ROWS).round()),
    "prices": drawn(200_000, 900_000),
    "grams": RANDOM.normal(4000, 800, ROWS).round(),
    "a grid": np.linspace(0, 1, ROWS),
}


@pytest.mark.parametrize("kind", MEASUREMENTS)
def test_a_measurement_stays(table, kind):
    x = MEASUREMENTS[kind]
    noisy = (x - x.mean()) / x.std() + NOISE["b"][: len(x)] / 2
    for y in (noisy, (noisy > 0).astype(int), (x > np.median(x)).astype(int)):
        assert load_dataset(table(NOISE[: len(x)].assign(x=x, y=y))).input_shape == (3,)


@pytest.mark.parametrize("y", [np.sin(COUNT / 20) + NOISE["b"], COUNT**2 / 7], ids=range(2))
def test_the_x_of_a_curve_stays_with_a_notice(table, y):
    data = load_dataset(table(NOISE.assign(x=COUNT, y=y)))
    assert data.input_shape == (3,) and "different whole number in each row: x" in data.description


def test_a_column_can_be_forced_in(table):
    data = load_dataset(table(BY_CLASS.assign(id=COUNT), keep=["ID"], standardize=False))
    assert sorted(torch.cat([data.x, data.x_test])[:, 2].tolist()) == COUNT.tolist()
    with pytest.raises(UserError, match="both list 'a'"):
        load_dataset(table(BY_CLASS, keep=["a"], drop=["a"]))


@pytest.mark.parametrize(
    ("frame", "copy"),
    [
        (BY_CLASS, BY_CLASS["y"]),
        (BY_CLASS, BY_CLASS["y"].map({0: 7.5, 1: -1, 2: 3})),
        (BY_CLASS, BY_CLASS["y"].map({0: "low", 1: "mid", 2: "high"})),
        (BY_CLASS, BY_CLASS["y"].mask(COUNT % 10 == 0)),
        (UNSORTED, (32 - 1.8 * UNSORTED["y"]).round(2)),
        (UNSORTED, np.exp(UNSORTED["y"])),
    ],
    ids=range(6),
)
def test_a_copy_of_the_target_gets_a_notice_and_a_good_feature_does_not(table, frame, copy):
    frame = frame.assign(good=frame["y"] + NOISE["a"] / 4, rare=(COUNT == 5).astype(int))
    assert "read off" not in load_dataset(table(frame)).description
    assert "read off z alone" in load_dataset(table(frame.assign(z=copy))).description


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("style", [{}, {"dtype": int}, {"dtype": float, "drop_first": True}])
def test_a_one_hot_copy_of_the_target_gets_a_notice(table, task, style):
    frame = NOISE.assign(y=COUNT % 4, other=(COUNT % 5 == 0).astype(int))
    copy = pd.get_dummies(frame["y"], prefix="is", **style)
    data = load_dataset(table(frame.join(copy), task=task))
    assert f"read off {column_list(list(copy))}, as from a one-hot copy" in data.description
    for harmless in (copy.iloc[:, :2], copy.sample(frac=1, random_state=0, ignore_index=True)):
        assert "read off" not in load_dataset(table(frame.join(harmless), task=task)).description


def test_an_empty_cell_in_a_table_of_two_columns_is_filled(table):
    text = WITH_A_GAP[["a", "y"]].to_csv(index=False) + "Source: a survey\n"
    description = load_dataset(table(text)).description
    assert "300 rows" in description and "1 empty cell in a filled" in description


def test_a_lone_number_with_an_exponent_is_an_example_and_no_remark(table):
    for cell in ("1e-05", "1,5e-05"):
        text = UNSORTED[["a", "y"]].to_csv(
            index=False, sep=";", decimal="," if "," in cell else "."
        )
        assert "1 empty cell in a filled" in load_dataset(table(f"{text};{cell}\n")).description


def test_an_ordinary_table_keeps_the_identity_that_stored_runs_have(table):
    text = "a,b,y\n" + "".join(f"{i / 8},{'pq'[i % 2]},{i % 3}\n" for i in range(30))
    stored = {"name": "table", "n_train": 24, "n_test": 6, "standardize": True, "label_noise": 0.0}
    stored["contents"] = "18f885af2d6dd5bcdc16eeffe348ed98148803753841d52c455e2d732e1c2b4f"
    assert identity(table(text)) == stored
